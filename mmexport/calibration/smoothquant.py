"""Choosing how a matmul's input is scaled and rounded, after SmoothQuant (Xiao et al., 2022)."""

import torch
from torch import Tensor

from mmexport.calibration.observers import MatrixStatistics, spread
from mmexport.calibration.rounding import (
    INPUT_RANGES,
    InputRounding,
    as_stored,
    round_to_nearest,
    rounded_in_blocks,
)

FP8_HEADROOM = 2  # for inputs above the samples' peak; a float loses no relative precision by it
_QUIETEST = 1 / 16  # floor, over the median energy: a channel quiet in the samples may not stay so
_OUTPUTS_TRIED = 1024


def fp8_input(seen: MatrixStatistics, dtype: torch.dtype) -> InputRounding:
    scale = FP8_HEADROOM * seen.peak / INPUT_RANGES["fp8"][1]
    return InputRounding("fp8", as_stored(torch.tensor(scale), dtype))


def fp4_input(seen: MatrixStatistics) -> InputRounding:
    scale = FP8_HEADROOM * max(seen.peak, 1e-20) / INPUT_RANGES["fp4"][1]
    return InputRounding("fp4", torch.tensor(scale))


def int8_input(weight: Tensor, seen: MatrixStatistics, dtype: torch.dtype) -> InputRounding:
    """SmoothQuant's channel factors, with int8 rounding that is scaled for each token.

    One scale for all tokens would lose five times as much on SmolVLM, and clip unseen media.
    """
    scale = as_stored(torch.tensor(1 / INPUT_RANGES["int8"][1]), dtype)
    return InputRounding("int8", scale, as_stored(_balancing_factors(weight, seen), dtype))


def scaled_input(
    weight: Tensor, seen: MatrixStatistics, dtype: torch.dtype
) -> InputRounding | None:
    """Channel scaling for an input that only a CPU kernel rounds, or None if no scaling helps."""
    tried, rows = weight[:, :: max(weight.shape[1] // _OUTPUTS_TRIED, 1)], seen.rows
    exact, full = rows @ tried, _balancing_factors(weight, seen)

    def error(factors: Tensor | None) -> float:
        factors = torch.ones_like(full) if factors is None else factors
        restored = round_to_nearest(tried / factors[:, None], "int8", dtype).dequantize(len(weight))
        return spread(rounded_in_blocks(rows * factors) @ restored, exact)

    best = min([None, as_stored(full.sqrt(), dtype), as_stored(full, dtype)], key=error)
    return None if best is None else InputRounding("int8", None, best)


def _balancing_factors(weight: Tensor, seen: MatrixStatistics) -> Tensor:
    """Per-channel factors that balance each channel's energy between inputs and weights."""
    assert seen.hessian is not None
    ours, theirs = (
        energy.clamp(min=max(_QUIETEST * energy.median().item(), 1e-8 * energy.max().item(), 1e-30))
        for energy in (seen.hessian.diagonal(), weight.square().sum(dim=1))
    )
    factors = theirs**0.25 / ours**0.25
    return factors / factors.median()
