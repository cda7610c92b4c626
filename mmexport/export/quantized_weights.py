"""Writing quantised weights as ONNX holds them, and reading them back for torch."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor

from mmexport.calibration.encoding import InputRounding, Kind, Rounded, rounded_in_blocks
from mmexport.calibration.quantizer import Encoded, Quantizer
from mmexport.export.qdq import FACTORS, INPUT_SCALE, SCALES
from mmexport.export.weights import WeightStore
from mmexport.graphs.blocks import Step, Weight, weights_of
from mmexport.graphs.torch_backend import PIECE, InputChanges, WeightReader
from mmexport.runtime.choices import Precision

_TYPES: dict[Kind, ir.DataType] = {
    "int8": ir.DataType.INT8,
    "int4": ir.DataType.INT4,
    "fp8": ir.DataType.FLOAT8E4M3FN,
}
_KINDS = {dtype: kind for kind, dtype in _TYPES.items()}


def write_quantized(
    store: WeightStore, weights: Iterable[Weight], quantizer: Quantizer, read: WeightReader
) -> None:
    for weight in dict.fromkeys(weights):
        if encoded := quantizer.encode(weight):
            _write(store, weight.name, encoded)
        else:
            store.add(weight.name, weight.shape, [read(weight)])


def _write(store: WeightStore, name: str, encoded: Encoded) -> None:
    kind, values, scales = encoded.rounded.kind, encoded.rounded.values, encoded.rounded.scales
    packed = values.contiguous().view(torch.uint8).flatten()
    if kind == "int4":
        packed = packed[0::2] & 15 | packed[1::2] << 4
    store.add(name, values.shape, [packed], _TYPES[kind])
    others = {SCALES: scales.squeeze() if kind == "fp8" else scales}
    if kind == "int8" and values.ndim == 2:
        others[SCALES] = scales.squeeze(-2)
    if rounding := encoded.rounding:
        parts = {INPUT_SCALE: rounding.scale, FACTORS: rounding.factors}
        others |= {part: tensor for part, tensor in parts.items() if tensor is not None}
    for part, tensor in others.items():
        store.add(f"{name}/{part}", tensor.shape, [tensor.cpu().to(store.dtype)])


def restored_precision(precision: Precision) -> Precision:
    """A bf16 graph is checked in fp32, where a level times its scale is not rounded."""
    return Precision.FP32 if precision == Precision.BF16 else precision


def write_restored(quantized: WeightStore, steps: Sequence[Step], folder: Path) -> WeightStore:
    """From the bytes that were stored, so that what torch computes reflects them."""
    store = WeightStore(folder / quantized.path.name, restored_precision(quantized.precision))
    for weight in dict.fromkeys(weights_of(steps)):
        store.add(weight.name, weight.shape, _restored(quantized, weight, store.dtype))
    return store


def _restored(store: WeightStore, weight: Weight, dtype: torch.dtype) -> Iterator[Tensor]:
    stored = store.tensors[weight.name]
    if (kind := _KINDS.get(stored.dtype)) is None:
        yield store.read(weight).to(dtype)
        return
    values, shape = store.raw(weight.name).view(torch.int8), stored.shape.numpy()
    if kind == "int4":
        values = torch.stack([values << 4 >> 4, values >> 4], dim=1)
    values = values.view(torch.float8_e4m3fn if kind == "fp8" else torch.int8).reshape(shape)
    scales = store.named(f"{weight.name}/{SCALES}").float()
    if len(shape) == 3:
        for own, own_scales in zip(values, scales, strict=True):
            yield (
                Rounded(kind, own, torch.atleast_2d(own_scales))
                .restored(weight.shape[2])
                .T.to(dtype)
            )
    elif weight.layout == "transposed":
        yield Rounded(kind, values, torch.atleast_2d(scales)).restored(weight.shape[0]).to(dtype)
    else:
        rows = max(PIECE // shape[1], 1)
        for own, own_scales in zip(values.split(rows), scales.split(rows), strict=True):
            yield (own * own_scales[:, None]).to(dtype)


def input_changes(
    store: WeightStore, rounds: Literal["none", "graph"] | int, step: Step
) -> InputChanges:
    """`rounds` is which inputs: none, the graph's, or also the others, in blocks of that size.

    Those that the graph rounds are clipped in any case.
    """
    changes: InputChanges = {}
    for parameter, weight in step.weights.items():
        if weight.layout != "transposed" or f"{weight.name}/{SCALES}" not in store.tensors:
            continue
        scale, factors = (_part(store, weight.name, part) for part in (INPUT_SCALE, FACTORS))
        rounding = InputRounding(_KINDS[store.tensors[weight.name].dtype], scale, factors)
        change = rounding.clipped if rounds == "none" else rounding.rounded
        if isinstance(rounds, int) and scale is None:
            changes[parameter.removesuffix(".weight")] = partial(_in_kernel, rounding, rounds)
        else:
            changes[parameter.removesuffix(".weight")] = change
    return changes


def _part(store: WeightStore, name: str, part: str) -> Tensor | None:
    return store.named(f"{name}/{part}") if f"{name}/{part}" in store.tensors else None


def _in_kernel(rounding: InputRounding, block: int, x: Tensor) -> Tensor:
    return rounded_in_blocks(rounding.clipped(x), block)
