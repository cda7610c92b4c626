"""Writes the weights of a component that is already quantised, with its own integers and scales."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from mmexport.calibration.rounding import (
    InputRounding,
    Kind,
    QuantizedTensor,
    QuantizedWeight,
    as_stored,
)
from mmexport.export.checkpoint.lora import MergedCheckpoint
from mmexport.export.checkpoint.packed import CACHE_SCALES, PackedTensor
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.export.checkpoint.unpacking import PackedMatrix
from mmexport.export.options import QuantizationOptions
from mmexport.export.portable.weights import WeightStore, pieces_of, segment_name, write_encoded
from mmexport.graphs.blocks import Step, Weight, weights_of
from mmexport.runtime.bundle.components import Quantization
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.enums import Scheme
from mmexport.runtime.errors import MMExportError

# A component of several kinds is named after the first, which asks the most of a GPU.
_SCHEMES: dict[Kind, Scheme] = {
    "fp4": Scheme.NVFP4,
    "fp8": Scheme.FP8,
    "int4": Scheme.INT4,
    "int8": Scheme.INT8,
}
_MOST_SCALE_ERROR = 2.0**-8  # that of rounding to bf16: more means that it left the dtype's range


class Import:
    """One component's quantised matrices. Making it reads no large tensor."""

    def __init__(self, name: str, steps: Sequence[Step], checkpoint: Checkpoint) -> None:
        self.name, self._steps, self._checkpoint = name, steps, checkpoint
        self._kept: dict[Weight, list[PackedMatrix | None]] = {}
        self._restored: set[Weight] = set()
        self._is_rounded = False
        for step in steps:
            for parameter, weight in step.weights.items():
                if any(parts := [self._matrix(source) for source in weight.sources]):
                    if parameter in step.matrices or len(weight.shape) == 3:
                        self._kept[weight] = parts
                    else:
                        self._restored.add(weight)
        self.matrices = [each for parts in self._kept.values() for each in parts if each]
        # A layer's two stacks of experts share one block size.
        routed = (m for w, parts in self._kept.items() if len(w.shape) == 3 for m in parts if m)
        self._experts_block = min([BLOCK, *(each.block or BLOCK for each in routed)])

    @property
    def scheme(self) -> Scheme:
        kinds = {each.kind for each in self.matrices}
        return next(scheme for kind, scheme in _SCHEMES.items() if kind in kinds)

    @property
    def has_fp8_blocks(self) -> bool:
        return any(each.kind == "fp8" and each.block for each in self.matrices)

    @property
    def rounds_inputs(self) -> bool:
        return any(each.keeps_input_rounding for each in self.matrices)

    def size_of(self, weight: Weight) -> int | None:
        """About how many bytes a weight takes, or None if it is stored as floats."""
        if weight not in self._kept:
            return None
        bits = (
            (4 if m.kind in ("int4", "fp4") else 8) + 36 / (m.block or m.shape[1]) if m else 32
            for m in self._kept[weight]
        )
        return round(sum(b * math.prod(s) for b, s in zip(bits, weight.shapes, strict=True)) / 8)

    def check(self) -> None:
        """Refuse what would not be the checkpoint's own integers, or has no kernel."""
        merged = self._checkpoint
        for matrix in self.matrices:
            if isinstance(merged, MergedCheckpoint) and merged.is_adapted(
                f"{matrix.module}.weight"
            ):
                raise self._refusal(f"an adapter changes {matrix.module}, which is quantised")
        for weight, parts in self._kept.items():
            is_small = all(m and m.kind == "int4" and m.block in (32, 64, 128) for m in parts)
            if len(weight.shape) == 3 and not (is_small and weight.shape[2] % BLOCK == 0):
                raise self._experts_refusal(weight)

    def write(self, store: WeightStore) -> Quantization:
        for weight in dict.fromkeys(weights_of(self._steps)):
            if weight not in self._kept:
                store.write([weight], self._checkpoint)
            elif len(weight.shape) == 3:
                write_encoded(store, weight.name, self._experts(weight, store.dtype))
            else:
                self._write_matrix(store, weight)
        weights = set(weights_of(self._steps))
        in_layers = weights_of([step for step in self._steps if step.block.widths])
        matrices = [each for each in in_layers if len(each.shape) > 1]
        bits = 8 * sum(map(store.size_of, matrices)) / sum(math.prod(m.shape) for m in matrices)
        blocks = (
            self._experts_block if len(w.shape) == 3 else m.block
            for w, p in self._kept.items()
            for m in p
            if m
        )
        return Quantization(
            scheme=self.scheme,
            samples=0,
            parameters=sum(math.prod(weight.shape) for weight in weights),
            layer_bits=bits,
            notes=tuple(self._notes(store)),
            worst={},
            block=min(filter(None, blocks), default=BLOCK),
            imported=self.matrices[0].format.name,
        )

    def _matrix(self, source: str | None) -> PackedMatrix | None:
        stored = self._checkpoint.stored.get(source or "")
        return stored.matrix if isinstance(stored, PackedTensor) else None

    def _refusal(self, why: str) -> MMExportError:
        flag = "--tower-quantize" if self.name == "tower" else "--quantize"
        return MMExportError(
            f"{why}: give {flag} none, which restores the {self.name}'s weights to floats, or "
            "build from the unquantised release"
        )

    def _experts_refusal(self, weight: Weight) -> MMExportError:
        return self._refusal(
            f"the routed experts at {weight.sources[0]} cannot be kept, since the kernels take "
            f"only symmetric int4 in groups of a multiple of 32, in widths that are multiples of "
            f"{BLOCK}, without act-order or input factors"
        )

    def _write_matrix(self, store: WeightStore, weight: Weight) -> None:
        """Write a matmul's parts, such as Q, K and V. Alike neighbours make one segment."""
        parts = [self._unpack(each, store.dtype) if each else None for each in self._kept[weight]]
        runs = groupby(range(len(parts)), lambda index: _likeness(parts[index]))
        for number, run in enumerate(list(indices) for _, indices in runs):
            name, own = segment_name(weight.name, number), slice(run[0], run[-1] + 1)
            if alike := [each for each in parts[own] if each]:
                write_encoded(store, name, _side_by_side(alike))
                continue
            shape = weight.shape[0], sum(outputs for outputs, _ in weight.shapes[own])
            plain = Weight(weight.sources[own], weight.shapes[own], shape, "transposed")
            store.add(name, shape, pieces_of(plain, self._checkpoint, store.dtype))

    def _experts(self, weight: Weight, dtype: torch.dtype) -> QuantizedWeight:
        values, scales, inputs, block = [], [], weight.shape[2], self._experts_block
        for matrix in filter(None, self._kept[weight]):
            own = self._unpack(matrix, dtype)
            if own.rounding or own.order is not None or own.rounded.zeros is not None:
                raise self._experts_refusal(weight)
            values.append(own.rounded.values[:inputs])
            repeated = own.rounded.scales.repeat_interleave(own.rounded.block // block, dim=0)
            scales.append(repeated[: inputs // block])

        def stacked(parts: list[Tensor]) -> Tensor:
            if weight.layout != "paired":
                return torch.stack(parts)
            return torch.stack([torch.stack(parts[n::2]) for n in (0, 1)], dim=-1).flatten(-2)

        return QuantizedWeight(QuantizedTensor("int4", stacked(values), stacked(scales)))

    def _unpack(self, matrix: PackedMatrix, dtype: torch.dtype) -> QuantizedWeight:
        """A matrix whose scales the bundle's dtype can hold. fp4's stay in fp8 and fp32."""
        weight = matrix.unpack()
        rounding = weight.rounding or InputRounding(matrix.kind, None)
        scales = weight.rounded.scales
        # A scale far below the others belongs to weights that count for as little.
        parts = {"pre_quant_scale": (rounding.factors, 0.0)}
        if matrix.kind != "fp4":
            parts |= {
                "scales": (scales, scales.median().item()),
                "input scale": (rounding.scale, 0),
            }
        for part, (exact, floor) in parts.items():
            if exact is None or not (errors := (exact.to(dtype).float() - exact).abs()).any():
                continue
            self._is_rounded = True
            if (errors > _MOST_SCALE_ERROR * exact.abs().clamp(min=floor)).any():
                least, most = exact.abs().aminmax()
                raise MMExportError(
                    f"the {part} of {matrix.module}, from {least:.3g} to {most:.3g}, would leave "
                    "fp16's range: build with --dtype bf16 or fp32"
                )
        if matrix.kind == "fp4":
            return weight
        return replace(weight, rounded=replace(weight.rounded, scales=as_stored(scales, dtype)))

    def _notes(self, store: WeightStore) -> Iterator[str]:
        if self._is_rounded:
            yield f"its scales are rounded to {store.precision}"
        if self._restored:
            yield f"{len(self._restored)} tables or gates are restored to {store.precision}"
        if any(each.is_widened for each in self.matrices):
            yield "FP4 weights without input scales are stored in 8 bits"
        if self.matrices[0].format.rounds_inputs and not self.rounds_inputs:
            yield "its inputs are left unrounded"
        if self.name != "tower" and any(n.endswith(CACHE_SCALES) for n in self._checkpoint.stored):
            yield f"its KV cache is {store.precision}, without the checkpoint's scales"


def imports_of(
    components: Mapping[str, Sequence[Step]], checkpoint: Checkpoint, wanted: QuantizationOptions
) -> dict[str, Import]:
    """The components to keep as they are quantised. A scheme of `none` restores them instead."""
    imports = {}
    for name, steps in components.items():
        if not (found := Import(name, steps, checkpoint)).matrices:
            continue
        flag, named = "--quantize", wanted.decoder
        if name == "tower":
            flag, named = "--tower-quantize", wanted.tower or (named if named == "none" else None)
        if named is None:
            found.check()
            imports[name] = found
        elif named != Scheme.NONE:
            raise MMExportError(
                f"the {name} is already quantised ({found.matrices[0].format.name}, "
                f"{found.scheme}), and {flag} {named} would round it twice: leave that out"
            )
    return imports


def _likeness(part: QuantizedWeight | None) -> object:
    """What parts must have in common to be one matmul."""
    if part is None:
        return None
    own, rounding = part.rounded, part.rounding or InputRounding(part.rounded.kind, None)
    shared = part.order, rounding.scale, rounding.factors, own.global_scale
    return own.kind, len(own.values), own.block, [x if x is None else x.tolist() for x in shared]


def _side_by_side(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    first, matrices = parts[0], [part.rounded for part in parts]
    values = torch.cat([each.values for each in matrices], dim=1)
    scales = [each.scales.expand(-1, each.values.shape[1]) for each in matrices]
    zeros = [
        torch.zeros_like(own, dtype=torch.int8) if each.zeros is None else each.zeros
        for each, own in zip(matrices, scales, strict=True)
    ]
    joined = torch.cat(scales, dim=1)
    if first.rounded.kind == "fp8" and len(joined) == 1 and bool((joined == joined[0, 0]).all()):
        joined = joined[:, :1]
    all_zeros = torch.cat(zeros, dim=1) if any(each.any() for each in zeros) else None
    return replace(
        first, rounded=replace(first.rounded, values=values, scales=joined, zeros=all_zeros)
    )
