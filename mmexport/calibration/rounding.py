"""Quantised matrices and inputs, in the symmetric forms that TensorRT takes."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.runtime.bundle.components import LEAST_ROW_PEAK
from mmexport.runtime.bundle.contract import BLOCK

Kind = Literal["int8", "int4", "fp8"]

# 8-bit weights stop at 119, so that each is the sum of two 4-bit ones: 16 x 7 + 7.
WEIGHT_RANGES: dict[Kind, tuple[int, int]] = {
    "int8": (-128, 119),
    "int4": (-8, 7),
    "fp8": (-448, 448),
}
INPUT_RANGES: dict[Kind, tuple[int, int]] = {"int8": (-128, 127), "fp8": (-448, 448)}
_LEAST_SCALE = 2.0**-24  # fp16's smallest: TensorRT refuses a scale of zero


@dataclass(frozen=True)
class QuantizedTensor:
    """Quantised matrices, [..., inputs, outputs]. The leading axis, if any, indexes experts."""

    kind: Kind
    values: Tensor  # with int4, the inputs are padded to whole blocks
    scales: Tensor  # [..., blocks, outputs]; int8 has one block; fp8, one scale per matrix

    def dequantize(self, inputs: int) -> Tensor:
        by_block = torch.unflatten(self.values.float(), -2, (self.scales.shape[-2], -1))
        return by_block.mul_(self.scales.unsqueeze(-2)).flatten(-3, -2)[..., :inputs, :]


@dataclass(frozen=True)
class InputRounding:
    """How a matmul's input is quantised.

    The scale is fixed, and int8 divides each row by its own peak, so no request affects another.
    """

    kind: Kind
    scale: Tensor | None  # if None, the input is not rounded, only multiplied by the factors
    factors: Tensor | None = None  # SmoothQuant's, per channel; the weights are divided by them

    def clipped(self, x: Tensor) -> Tensor:
        x = x if self.factors is None else x * self.factors.to(x)
        if self.scale is None or self.kind == "int8":
            return x
        limit = INPUT_RANGES[self.kind][1] * self.scale.item()
        return x.clamp(-limit, limit)

    def rounded(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return self.clipped(x)
        wide, scale = self.clipped(x).float(), self.scale.to(x.device).float()
        if self.kind == "int8":
            scale = scale * wide.abs().amax(dim=-1, keepdim=True).clamp(min=LEAST_ROW_PEAK)
        return (nearest(wide / scale, self.kind) * scale).to(x.dtype)


def rounded_in_blocks(x: Tensor, size: int = BLOCK) -> Tensor:
    """Round activations to int8 in blocks, as ONNX Runtime's kernel for quantised weights does."""
    blocks = x.split(size, dim=-1)
    steps = [block.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
    return torch.cat([(b / step).round() * step for b, step in zip(blocks, steps, strict=True)], -1)


def nearest(levels: Tensor, kind: Kind) -> Tensor:
    """Round `levels`, which must be within the kind's range. May overwrite `levels`."""
    return levels.to(torch.float8_e4m3fn).float() if kind == "fp8" else levels.round_()


def weight_levels(weight: Tensor, scales: Tensor, kind: Kind) -> Tensor:
    return nearest((weight / scales).clamp_(*WEIGHT_RANGES[kind]), kind)


def as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the bundle's dtype, so that values are quantised with the stored scales."""
    return scales.clamp(min=_LEAST_SCALE).to(dtype).float()


def padded(weight: Tensor, kind: Kind) -> Tensor:
    spare = -weight.shape[-2] % BLOCK if kind == "int4" else 0
    return functional.pad(weight, (0, 0, 0, spare)) if spare else weight


def in_blocks(weight: Tensor, kind: Kind) -> Tensor:
    """Reshape a weight to [..., blocks, block size, outputs]. Only int4 has several blocks."""
    return torch.unflatten(
        padded(weight, kind), -2, (-1, BLOCK if kind == "int4" else weight.shape[-2])
    )


def full_scales(blocks: Tensor, kind: Kind) -> Tensor:
    """The smallest scales that clip no weight."""
    low, high = WEIGHT_RANGES[kind]
    scales = torch.maximum(blocks.amin(dim=-2) / low, blocks.amax(dim=-2) / high)
    return scales.amax(dim=-1, keepdim=True) if kind == "fp8" else scales


def storage_type(kind: Kind) -> torch.dtype:
    return torch.float8_e4m3fn if kind == "fp8" else torch.int8


def round_to_nearest(weight: Tensor, kind: Kind, dtype: torch.dtype) -> QuantizedTensor:
    blocks = in_blocks(weight.float(), kind)
    scales = as_stored(full_scales(blocks, kind), dtype)
    levels = weight_levels(blocks, scales.unsqueeze(-2), kind).flatten(-3, -2)
    return QuantizedTensor(kind, levels.to(storage_type(kind)), scales)
