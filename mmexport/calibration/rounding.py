"""Quantised matrices and inputs, and rounding to the symmetric forms that TensorRT takes."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.runtime.bundle.components import FP4_BLOCK, LEAST_ROW_PEAK
from mmexport.runtime.bundle.contract import BLOCK

Kind = Literal["int8", "int4", "fp8", "fp4"]

# 8-bit weights stop at 119, so that each is the sum of two 4-bit ones: 16 x 7 + 7.
WEIGHT_RANGES: dict[Kind, tuple[int, int]] = {
    "int8": (-128, 119),
    "int4": (-8, 7),
    "fp8": (-448, 448),
    "fp4": (-6, 6),
}
# An fp4 value is multiplied by its block's scale, which is fp8.
INPUT_RANGES: dict[Kind, tuple[int, int]] = {
    "int8": (-128, 127),
    "fp8": (-448, 448),
    "fp4": (-6 * 448, 6 * 448),
}
BLOCKS: dict[Kind, int] = {"int4": BLOCK, "fp4": FP4_BLOCK}
_LEAST_SCALE = 2.0**-24  # fp16's smallest: TensorRT refuses a scale of zero
LEAST_FP8 = 2.0**-9


@dataclass(frozen=True)
class QuantizedTensor:
    """Quantised matrices, [..., inputs, outputs]. The leading axis, if any, indexes experts."""

    kind: Kind
    values: Tensor  # a byte each; where there are blocks, the inputs are padded to whole ones
    scales: Tensor  # [..., blocks, outputs], or [1, 1] for one scale in all
    zeros: Tensor | None = None  # shaped as the scales; only imported integers have them
    global_scale: Tensor | None = None  # of fp4: each scale is this times an fp8 number

    @property
    def block(self) -> int:
        return self.values.shape[-2] // self.scales.shape[-2]

    def dequantize(self, inputs: int) -> Tensor:
        by_block = torch.unflatten(self.values.float(), -2, (self.scales.shape[-2], -1))
        if self.zeros is not None:
            by_block -= self.zeros.unsqueeze(-2)
        return by_block.mul_(self.scales.unsqueeze(-2)).flatten(-3, -2)[..., :inputs, :]


@dataclass(frozen=True)
class InputRounding:
    """How a matmul's input is quantised.

    The scale is fixed. int8 also divides each row by its own peak, and fp4 each block of a row, so
    no request affects another.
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
        if self.kind == "fp4":
            return _rounded_to_fp4(wide, scale).to(x.dtype)
        if self.kind == "int8":
            scale = scale * wide.abs().amax(dim=-1, keepdim=True).clamp(min=LEAST_ROW_PEAK)
        return (nearest(wide / scale, self.kind) * scale).to(x.dtype)


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight and its input's rounding. A token table is [outputs, inputs], for row look-up."""

    rounded: QuantizedTensor
    rounding: InputRounding | None = None
    order: Tensor | None = None  # the input that each row of values takes, after GPTQ's act-order

    def dequantize(self, inputs: int) -> Tensor:
        """The matrix with its rows in the inputs' order. The input's factors are not in it."""
        matrix = self.rounded.dequantize(inputs)
        return matrix if self.order is None else matrix[self.order.argsort()]


def _rounded_to_fp4(x: Tensor, global_scale: Tensor) -> Tensor:
    blocks = torch.unflatten(functional.pad(x, (0, -x.shape[-1] % FP4_BLOCK)), -1, (-1, FP4_BLOCK))
    peaks = blocks.abs().amax(dim=-1, keepdim=True)
    scales = weight_levels(peaks / 6, global_scale, "fp8") * global_scale
    levels = weight_levels(blocks, scales.where(scales > 0, 1), "fp4")
    return (levels * scales).flatten(-2)[..., : x.shape[-1]]


def rounded_in_blocks(x: Tensor, size: int = BLOCK) -> Tensor:
    """Round activations to int8 in blocks, as ONNX Runtime's kernel for quantised weights does."""
    blocks = x.split(size, dim=-1)
    steps = [block.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
    return torch.cat([(b / step).round() * step for b, step in zip(blocks, steps, strict=True)], -1)


def nearest(levels: Tensor, kind: Kind) -> Tensor:
    """Round `levels`, which must be within the kind's range. May overwrite `levels`."""
    if kind == "fp4":  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6
        steps = (levels.abs() / 2).floor_().clamp_(0.5, 2)
        return levels.div_(steps).round_().mul_(steps)
    return levels.to(torch.float8_e4m3fn).float() if kind == "fp8" else levels.round_()


def weight_levels(weight: Tensor, scales: Tensor, kind: Kind) -> Tensor:
    return nearest((weight / scales).clamp_(*WEIGHT_RANGES[kind]), kind)


def as_stored(scales: Tensor, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
    """Round scales as the bundle stores them, so that values are quantised with those scales."""
    if global_scale is not None:
        return weight_levels(scales, global_scale, "fp8").clamp(min=LEAST_FP8) * global_scale
    return scales.clamp(min=_LEAST_SCALE).to(dtype).float()


def padded(weight: Tensor, kind: Kind) -> Tensor:
    spare = -weight.shape[-2] % BLOCK if kind in BLOCKS else 0
    return functional.pad(weight, (0, 0, 0, spare)) if spare else weight


def in_blocks(weight: Tensor, kind: Kind) -> Tensor:
    """Reshape a weight to [..., blocks, block size, outputs]. 8-bit kinds have one block."""
    return torch.unflatten(padded(weight, kind), -2, (-1, BLOCKS.get(kind, weight.shape[-2])))


def full_scales(blocks: Tensor, kind: Kind) -> Tensor:
    """The smallest scales that clip no weight."""
    low, high = WEIGHT_RANGES[kind]
    scales = torch.maximum(blocks.amin(dim=-2) / low, blocks.amax(dim=-2) / high)
    return scales.amax(dim=-1, keepdim=True) if kind == "fp8" else scales


def global_scale_of(scales: Tensor, kind: Kind) -> Tensor | None:
    """The factor that lets fp4's block scales use the whole range of fp8."""
    return (scales.max() / WEIGHT_RANGES["fp8"][1]).clamp(min=1e-30) if kind == "fp4" else None


def storage_type(kind: Kind) -> torch.dtype:
    return torch.float8_e4m3fn if kind in ("fp8", "fp4") else torch.int8


def round_to_nearest(weight: Tensor, kind: Kind, dtype: torch.dtype) -> QuantizedTensor:
    blocks = in_blocks(weight.float(), kind)
    full = full_scales(blocks, kind)
    scales = as_stored(full, dtype, global_scale := global_scale_of(full, kind))
    levels = weight_levels(blocks, scales.unsqueeze(-2), kind).flatten(-3, -2)
    return QuantizedTensor(kind, levels.to(storage_type(kind)), scales, None, global_scale)
