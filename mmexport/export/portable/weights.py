"""A component's weights file, plain or quantised, and the same weights as torch uses them."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mmexport.calibration.quantizer import Quantizer
from mmexport.calibration.rounding import (
    InputRounding,
    Kind,
    QuantizedTensor,
    QuantizedWeight,
    rounded_in_blocks,
)
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.export.lowering.weights import append_tensor, array_of
from mmexport.graphs.blocks import Step, Weight, weights_of
from mmexport.graphs.torch_backend import PIECE, InputChanges, WeightReader, torch_dtype
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError

_TYPES: dict[Kind, ir.DataType] = {
    "int8": ir.DataType.INT8,
    "int4": ir.DataType.INT4,
    "fp8": ir.DataType.FLOAT8E4M3FN,
    "fp4": ir.DataType.FLOAT4E2M1,
}
_KINDS = {dtype: kind for kind, dtype in _TYPES.items()}

# The tensors that accompany a quantised weight are stored as `WEIGHT/SUFFIX`, with these suffixes.
SCALES, INPUT_SCALE, FACTORS = "scales", "input_scale", "factors"
ZEROS, GLOBAL_SCALE, ORDER = "zeros", "global_scale", "order"


def segment_name(weight: str, index: int) -> str:
    """Parts of a fused matrix that were quantised unalike are stored apart, as segments."""
    return f"{weight}/{index}" if index else weight


def segments_of(weight: str, stored: Container[str]) -> list[str]:
    """The names of a weight's segments, or none if it is one plain tensor."""
    names = list(takewhile(stored.__contains__, (segment_name(weight, n) for n in count())))
    return names if len(names) > 1 or f"{weight}/{SCALES}" in stored else []


class WeightStore:
    """One component's weights file, and the place of each tensor in it."""

    def __init__(self, path: Path, precision: Precision) -> None:
        self.path, self.precision = path, precision
        self.dtype = torch_dtype(precision.dtype)
        self._onnx_dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
        self.tensors: dict[str, ir.ExternalTensor] = {}

    @classmethod
    def from_graph(cls, graph: Path, path: Path, precision: Precision) -> "WeightStore":
        store = cls(path, precision)
        for name, value in ir.load(graph).graph.initializers.items():
            if isinstance(value.const_value, ir.ExternalTensor):
                store.tensors[name] = value.const_value
        return store

    def write(self, weights: Iterable[Weight], checkpoint: Checkpoint) -> None:
        for weight in dict.fromkeys(weights):  # a tied weight is stored once
            self.add(weight.name, weight.shape, pieces_of(weight, checkpoint, self.dtype))

    def add(
        self,
        name: str,
        shape: Sequence[int],
        pieces: Iterable[torch.Tensor],
        dtype: ir.DataType | None = None,
    ) -> None:
        if not self.tensors:
            self.path.unlink(missing_ok=True)  # it may be a hard link
        raw = (piece.contiguous().reshape(-1).view(torch.uint8).numpy().data for piece in pieces)
        self.tensors[name] = append_tensor(self.path, name, dtype or self._onnx_dtype, shape, raw)

    def size_of(self, weight: Weight) -> int:
        """A weight's stored bytes, including its scales."""
        segments = segments_of(weight.name, self.tensors) or [weight.name]
        names = (name + part for name in segments for part in ("", f"/{SCALES}", f"/{ZEROS}"))
        return sum(self.tensors[name].nbytes for name in names if name in self.tensors)

    def read(self, weight: Weight) -> torch.Tensor:
        """Read a weight back from the file, so that probes reflect what was stored."""
        return self.named(weight.name)

    def named(self, name: str) -> torch.Tensor:
        stored = self.tensors[name]
        dtype = torch_dtype(stored.dtype.numpy().name)
        return self.raw(name).view(dtype).reshape(stored.shape.numpy())

    def raw(self, name: str) -> torch.Tensor:
        """A tensor's bytes, memory-mapped so that experts no token is routed to never load."""
        stored = self.tensors[name]
        return torch.from_numpy(
            np.memmap(self.path, np.uint8, "c", stored.offset or 0, stored.nbytes)
        )


def pieces_of(weight: Weight, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yield a weight in storage order, in pieces no larger than its layout needs."""
    parts = (
        _convert(source, checkpoint, dtype) if source else torch.zeros(shape, dtype=dtype)
        for source, shape in zip(weight.sources, weight.shapes, strict=True)
    )
    if weight.convert:
        yield from weight.convert(next(parts))
    elif weight.layout == "transposed":
        inputs = max(PIECE // weight.shape[1], 1)
        for columns in zip(*(part.flatten(1).split(inputs, dim=1) for part in parts), strict=True):
            yield torch.cat([each.T for each in columns], dim=1)
    elif weight.layout == "paired":
        yield from (torch.stack(pair, dim=1) for pair in zip(parts, parts, strict=True))
    else:
        yield from parts


def _convert(name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> torch.Tensor:
    stored = checkpoint.tensor(name)
    tensor = stored.to(dtype)
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise MMExportError(
            f"tensor {name} has values beyond fp16's 65,504: build with --dtype bf16"
            if stored.isfinite().all()
            else f"tensor {name} holds NaN or infinity: the checkpoint is damaged"
        )
    return tensor


def write_quantized(
    store: WeightStore, weights: Iterable[Weight], quantizer: Quantizer, read: WeightReader
) -> None:
    for weight in dict.fromkeys(weights):
        if encoded := quantizer.encode(weight):
            write_encoded(store, weight.name, encoded)
        else:
            store.add(weight.name, weight.shape, [read(weight)])


def write_encoded(store: WeightStore, name: str, encoded: QuantizedWeight) -> None:
    matrix, rounding = (
        encoded.rounded,
        encoded.rounding or InputRounding(encoded.rounded.kind, None),
    )
    kind, scales = matrix.kind, matrix.scales
    for part, levels in ((name, matrix.values), (f"{name}/{ZEROS}", matrix.zeros)):
        if levels is not None:
            store.add(part, levels.shape, [_packed(levels, kind)], _TYPES[kind])
    if kind in ("int8", "fp8") and scales.shape[:-1] == (1,) and matrix.zeros is None:
        scales = scales.squeeze() if kind == "fp8" else scales.squeeze(0)
    of_scales = of_input = store.dtype
    if matrix.global_scale is not None:
        scales, of_scales, of_input = (
            scales / matrix.global_scale,
            torch.float8_e4m3fn,
            torch.float32,
        )
    others = {
        SCALES: (scales, of_scales),
        GLOBAL_SCALE: (matrix.global_scale, torch.float32),
        INPUT_SCALE: (rounding.scale, of_input),
        FACTORS: (rounding.factors, store.dtype),
        ORDER: (encoded.order, torch.int32),
    }
    for part, (tensor, dtype) in others.items():
        if tensor is not None:
            onnx_dtype = ir.DataType.from_numpy(np.dtype(str(dtype).removeprefix("torch.")))
            store.add(f"{name}/{part}", tensor.shape, [tensor.cpu().to(dtype)], onnx_dtype)


def _packed(levels: Tensor, kind: Kind) -> Tensor:
    raw = levels.contiguous().view(torch.uint8).flatten()
    if kind == "fp4":
        numbers = raw.numpy().view(_TYPES["fp8"].numpy())
        raw = torch.from_numpy(numbers.astype(_TYPES["fp4"].numpy()).view(np.uint8))
    return raw[0::2] & 15 | raw[1::2] << 4 if kind in ("int4", "fp4") else raw


def restored_precision(precision: Precision) -> Precision:
    """The precision of dequantised weights. bf16 graphs are checked in fp32, without rounding."""
    return Precision.FP32 if precision == Precision.BF16 else precision


def write_restored(quantized: WeightStore, steps: Sequence[Step], folder: Path) -> WeightStore:
    """Dequantise the stored weights into `folder`, so that torch computes with the same values."""
    store = WeightStore(folder / quantized.path.name, restored_precision(quantized.precision))
    for weight in dict.fromkeys(weights_of(steps)):
        names = segments_of(weight.name, quantized.tensors)
        if len(names) > 1:  # `input_changes` gives each segment a copy of the input
            whole = torch.block_diag(*(_matrix(quantized, n, weight.shape[0]) for n in names))
            store.add(weight.name, whole.shape, [whole.to(store.dtype)])
        else:
            pieces = _restored(quantized, weight) if names else [quantized.read(weight)]
            store.add(weight.name, weight.shape, (each.to(store.dtype) for each in pieces))
    return store


def _restored(store: WeightStore, weight: Weight) -> Iterator[Tensor]:
    if weight.layout == "transposed":
        yield _matrix(store, weight.name, weight.shape[0])
        return
    kind = _KINDS[store.tensors[weight.name].dtype]
    values, scales = _levels(store, weight.name), store.named(f"{weight.name}/{SCALES}").float()
    if values.ndim == 3:
        for own, own_scales in zip(values, scales, strict=True):
            yield QuantizedTensor(kind, own, own_scales).dequantize(weight.shape[2]).T
    else:
        rows = max(PIECE // values.shape[1], 1)
        for own, own_scales in zip(values.split(rows), scales.split(rows), strict=True):
            yield own * own_scales[:, None]


def _matrix(store: WeightStore, name: str, inputs: int) -> Tensor:
    if (scales := _part(store, name, SCALES)) is None:
        return store.named(name).float()
    scales = torch.atleast_2d(scales.float())
    if (global_scale := _part(store, name, GLOBAL_SCALE)) is not None:
        scales = scales * global_scale
    zeros = _levels(store, f"{name}/{ZEROS}") if f"{name}/{ZEROS}" in store.tensors else None
    matrix = QuantizedTensor(_KINDS[store.tensors[name].dtype], _levels(store, name), scales, zeros)
    return QuantizedWeight(matrix, order=_part(store, name, ORDER)).dequantize(inputs)


def _levels(store: WeightStore, name: str) -> Tensor:
    stored = store.tensors[name]
    return torch.from_numpy(array_of(stored)) if stored.dtype.bitwidth == 4 else store.named(name)


def input_changes(
    store: WeightStore, rounds: Literal["none", "graph"] | int, step: Step
) -> InputChanges:
    """The scaling and rounding to apply in torch to the inputs of a step's quantised matmuls.

    `rounds` selects the inputs to round: "none", those that the "graph" rounds, or, given a block
    size, also the others in blocks of that size. Those that the graph rounds are always clipped.
    """
    changes: InputChanges = {}
    for parameter, weight in step.weights.items():
        if weight.layout == "transposed" and (names := segments_of(weight.name, store.tensors)):
            each = [_input_change(store, rounds, name) for name in names]
            changes[parameter.removesuffix(".weight")] = partial(_side_by_side, each)
    return changes


def _input_change(store: WeightStore, rounds: str | int, name: str) -> Callable[[Tensor], Tensor]:
    if (kind := _KINDS.get(store.tensors[name].dtype)) is None:
        return lambda x: x
    scale, factors = (_part(store, name, part) for part in (INPUT_SCALE, FACTORS))
    rounding = InputRounding(kind, scale, factors)
    if isinstance(rounds, int) and scale is None:
        return partial(_in_kernel, rounding, rounds)
    return rounding.clipped if rounds == "none" else rounding.rounded


def _side_by_side(changes: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return torch.cat([change(x) for change in changes], dim=-1)


def _part(store: WeightStore, name: str, part: str) -> Tensor | None:
    return store.named(f"{name}/{part}") if f"{name}/{part}" in store.tensors else None


def _in_kernel(rounding: InputRounding, block: int, x: Tensor) -> Tensor:
    return rounded_in_blocks(rounding.clipped(x), block)
