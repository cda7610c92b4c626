"""Chooses how each weight of one component is quantised, and encodes the weights."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmexport.calibration.gptq import gptq, quantize_experts
from mmexport.calibration.layerwise import LayerPass, TensorStore
from mmexport.calibration.observers import MatrixStatistics, StepStatistics, output_error
from mmexport.calibration.rounding import (
    BLOCKS,
    InputRounding,
    Kind,
    QuantizedTensor,
    QuantizedWeight,
    round_to_nearest,
)
from mmexport.calibration.smoothquant import fp4_input, fp8_input, int8_input, scaled_input
from mmexport.graphs.blocks import Step, Weight, weights_of
from mmexport.graphs.decoder import Layer
from mmexport.graphs.fp16_overflow import SAFE_PEAK
from mmexport.graphs.layers import ExpertStack
from mmexport.graphs.torch_backend import PIECE, Modules, changing_inputs
from mmexport.runtime.bundle.components import Quantization
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.enums import Scheme

SHARE_AT_8_BITS = 1 / 4  # of the layers' weights in a calibrated 4-bit component
# The squared relative error that rounding one matmul's input may cause in its layer's result.
MOST_INPUT_SENSITIVITY = 1e-4
# Rounding these decoder inputs costs more than one layer's output shows: an error in the first
# cached token reaches every later token, and the product in a gated MLP has heavy tails.
_DELICATE = ("qkv", "mlp.down", "mlp.shared.down")
WORST_SHOWN = 5
_SMALL_KINDS: dict[Scheme, Kind] = {Scheme.INT4: "int4", Scheme.NVFP4: "fp4"}


@dataclass(frozen=True)
class _Choice:
    label: str
    kind: Kind
    error: float
    rounding: InputRounding | None = None
    is_stored: bool = False  # in the tensor store; otherwise `encode` rounds to nearest
    sensitivity: float = 0
    error_at_8_bits: float = 0


class Quantizer:
    """Quantises one component: `observe` each step, then `settle`, then `encode` each weight."""

    def __init__(
        self,
        name: str,
        modules: Modules,
        scheme: Scheme,
        samples: int,
        dtype: torch.dtype,
        store: TensorStore,
    ) -> None:
        self._name, self._steps, self._read = name, modules.steps, modules.read
        self._scheme, self._samples, self._dtype, self._store = scheme, samples, dtype, store
        self._choices: dict[Weight, _Choice] = {}
        self._experts: Counter[str] = Counter()
        tables = (step.weights.get("tokens.weight") for step in self._steps)
        self._tables = {table for table in tables if table and table.shape[1] % 4 == 0}

    def statistics(self, step: Step) -> StepStatistics:
        """The statistics to gather for a step. Only layers get a Hessian, for GPTQ.

        A tower's first matmuls are small and stay unquantised. Its projector gets plain int8.
        """
        with_hessian = bool(self._samples and step.block.widths)
        return StepStatistics(step is not self._steps[0], with_hessian)

    def observe(self, layer: LayerPass, seen: StepStatistics) -> None:
        step = layer.steps[self._name]
        for module, statistics in seen.matrices.items():
            is_hot = max(seen.peaks[module]) > SAFE_PEAK and self._dtype == torch.float16
            choice = self._choose(layer, module, statistics, is_hot)
            self._choices[step.weights[f"{module}.weight"]] = choice
            statistics.hessian = None
        self._round_experts(
            step, layer.weights[self._name], seen.routed.rows if seen.routed else None
        )

    def round_unobserved(self) -> None:
        """Round every matrix to 8 bits, for a component that no sample reaches."""
        for step in self._steps:
            for parameter, weight in step.matrices.items():
                self._choices[weight] = _Choice(f"{step.name} {parameter}", "int8", 0)
            self._round_experts(
                step, {n: self._read(w) for n, w in step.weights.items() if len(w.shape) == 3}, None
            )

    def _round_experts(
        self, step: Step, weights: Mapping[str, Tensor], rows: Tensor | None
    ) -> None:
        stacks = [name for name, m in step.block.named_modules() if isinstance(m, ExpertStack)]
        if not stacks:
            return
        gate_up, down = (weights[f"{module}.weight"] for module in stacks)
        is_small = self._scheme in _SMALL_KINDS  # no kernel routes fp4, so those take int4
        results, unseen = quantize_experts(gate_up, down, rows, is_small, self._dtype)
        self._experts.update(all=len(down), unseen=unseen if self._samples else 0)
        for module, (rounded, error) in zip(stacks, results, strict=True):
            weight = step.weights[f"{module}.weight"]
            label = f"{step.name} experts.{module}"
            self._choices[weight] = _Choice(label, rounded.kind, error, is_stored=True)
            self._save(weight, rounded)

    def settle(self) -> Quantization:
        """Fix each weight's width in bits and summarise. Call after observing every step."""
        layers = weights_of([step for step in self._steps if step.block.widths])
        sizes = {w: math.prod(w.shape) for w in layers if w in self._choices}
        self._promote(sizes)
        bits = sum(self._bits(weight) for weight in sizes) / sum(sizes.values())
        worst = sorted(self._choices.values(), key=lambda choice: -choice.error)[:WORST_SHOWN]
        return Quantization(
            scheme=self._scheme,
            samples=self._samples,
            parameters=sum(math.prod(weight.shape) for weight in set(weights_of(self._steps))),
            layer_bits=bits,
            block=BLOCKS["fp4" if self._scheme == Scheme.NVFP4 else "int4"],
            notes=tuple(self._notes([self._choices[w] for w in sizes if len(w.shape) == 2])),
            worst={choice.label: choice.error for choice in worst if choice.error},
        )

    def encode(self, weight: Weight) -> QuantizedWeight | None:
        """The quantised form of a weight, or None if the weight stays unquantised."""
        if weight in self._tables:
            rows = self._read(weight).split(max(PIECE // weight.shape[1], 1))
            parts = [round_to_nearest(each.T, "int8", self._dtype) for each in rows]
            values = torch.cat([part.values.T for part in parts])
            scales = torch.cat([part.scales for part in parts], dim=1)
            return QuantizedWeight(QuantizedTensor("int8", values, scales))
        if (choice := self._choices.get(weight)) is None:
            return None
        if choice.is_stored:
            return QuantizedWeight(
                QuantizedTensor(choice.kind, **self._store[self._name, weight]), choice.rounding
            )
        return QuantizedWeight(round_to_nearest(self._read(weight), choice.kind, self._dtype))

    def _choose(
        self, layer: LayerPass, module: str, seen: MatrixStatistics, is_hot: bool
    ) -> _Choice:
        step, parameter = layer.steps[self._name], f"{module}.weight"
        weight, label = layer.weights[self._name][parameter].float(), f"{step.name} {module}"
        is_small = self._scheme in _SMALL_KINDS and step.block.widths and weight.shape[1] % 2 == 0
        kind: Kind = _SMALL_KINDS[self._scheme] if is_small else "int8"

        def plain_error(kind: Kind) -> float:
            return output_error(seen.rows, weight, round_to_nearest(weight, kind, self._dtype))

        if seen.hessian is None:
            return _Choice(label, kind, plain_error(kind))
        if kind == "fp4" and is_hot:  # its input will be rescaled, and fp4 weights alone are slow
            return _Choice(label, "int8", plain_error("int8"))
        rounding = None if is_hot else self._input_rounding(layer, module, weight, seen, kind)
        scaled, hessian = weight, seen.hessian
        if rounding and (factors := rounding.factors) is not None:
            scaled, hessian = (
                weight / factors[:, None],
                hessian.mul_(factors).mul_(factors[:, None]),
            )
        rounded = gptq(scaled, hessian, rounding.kind if rounding else kind, self._dtype)
        self._save(step.weights[parameter], rounded)
        error = output_error(seen.rows, weight, rounded, rounding)
        choice = _Choice(label, rounded.kind, error, rounding, is_stored=True)
        if not is_small:
            return choice
        restored = {parameter: rounded.dequantize(len(weight))}
        with changing_inputs(step.block, {module: rounding.rounded} if rounding else {}):
            sensitivity = layer.sensitivity(self._name, restored)
        return replace(choice, sensitivity=sensitivity, error_at_8_bits=plain_error("int8"))

    def _input_rounding(
        self, layer: LayerPass, module: str, weight: Tensor, seen: MatrixStatistics, kind: Kind
    ) -> InputRounding | None:
        if self._scheme == Scheme.FP8:
            return fp8_input(seen, self._dtype)
        if self._scheme in _SMALL_KINDS:
            return fp4_input(seen) if kind == "fp4" else None
        block = layer.steps[self._name].block
        is_delicate = module in _DELICATE and isinstance(block, Layer)
        if self._scheme == Scheme.W8A8 and not is_delicate:
            rounding = int8_input(weight, seen, self._dtype)
            assert rounding.factors is not None
            scaled = {f"{module}.weight": weight / rounding.factors[:, None]}
            with changing_inputs(block, {module: rounding.rounded}):
                if layer.sensitivity(self._name, scaled) <= MOST_INPUT_SENSITIVITY:
                    return rounding
        return scaled_input(weight, seen, self._dtype)

    def _promote(self, sizes: dict[Weight, int]) -> None:
        """Raise to 8 bits the 4-bit matrices with the highest sensitivity for their size."""
        room = SHARE_AT_8_BITS * sum(size for w, size in sizes.items() if len(w.shape) == 2)
        for weight in sorted(
            sizes, key=lambda each: -self._choices[each].sensitivity / sizes[each]
        ):
            if (choice := self._choices[weight]).sensitivity and sizes[weight] <= room:
                self._choices[weight] = _Choice(choice.label, "int8", choice.error_at_8_bits)
                room -= sizes[weight]

    def _bits(self, weight: Weight) -> int:
        *stack, inputs, outputs = weight.shape
        if stack:
            inputs, outputs = outputs, inputs
        scale, kind = 8 * self._dtype.itemsize, self._choices[weight].kind
        scales = 8 * BLOCK // BLOCKS[kind] if kind == "fp4" else scale
        per_output = (
            math.ceil(inputs / BLOCK) * (4 * BLOCK + scales) if kind in BLOCKS else 8 * inputs
        )
        return math.prod(stack) * outputs * (per_output + (scale if kind == "int8" else 0))

    def _notes(self, matrices: Sequence[_Choice]) -> Iterator[str]:
        total = len(matrices)
        if self._scheme in _SMALL_KINDS and (kept := sum(c.kind == "int8" for c in matrices)):
            yield f"{kept} of {total} matrices kept at 8 bits"
        kept = sum(not c.rounding or c.rounding.scale is None for c in matrices)
        if self._scheme in (Scheme.W8A8, Scheme.FP8) and kept:
            yield f"{kept} of {total} matmuls have inputs too sensitive to round"
        if unseen := self._experts["unseen"]:
            yield f"{unseen} of {self._experts['all']} experts saw no row, and were rounded plainly"

    def _save(self, weight: Weight, rounded: QuantizedTensor) -> None:
        parts = vars(rounded).items()
        self._store[self._name, weight] = {n: each for n, each in parts if isinstance(each, Tensor)}
