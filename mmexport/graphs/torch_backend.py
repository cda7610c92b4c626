"""The torch modules as a backend: the reference that probes are recorded from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mmexport.graphs.blocks import Step, Weight
from mmexport.runtime.backends.interface import Backend, Program
from mmexport.runtime.backends.memory import HostMemory, Tensor, host_view
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision
from mmexport.runtime.manifest import Component, Port, Stage

WeightReader = Callable[[Weight], torch.Tensor]

# Values converted at once. Fresh memory for a whole large weight costs ten times the conversion.
PIECE = 1 << 21
# Larger weights stay as stored, until the ops below convert what they read of them.
LARGE = 1 << 22


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _as_torch(tensor: Tensor) -> torch.Tensor:
    raw = torch.from_numpy(host_view(tensor).view(np.uint8))  # torch takes no numpy bfloat16
    return raw.view(torch_dtype(tensor.dtype.name))


class _AccumulateInFp32(TorchFunctionMode):
    """Matmuls as a GPU does them. The CPU's own 16-bit ones are also far slower."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding:
            return func(*args, **kwargs or {}).to(self._dtype)
        if func in (torch.Tensor.matmul, functional.linear):
            x, weight = args[0].float(), args[1] if func is functional.linear else args[1].T
            pieces = weight.split(max(PIECE // weight.shape[1], 1))
            return torch.cat([x @ piece.float().T for piece in pieces], dim=-1).to(args[0].dtype)
        if func is functional.scaled_dot_product_attention:
            wide = [x.float() if x.is_floating_point() else x for x in args]
            return func(*wide, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class TorchProgram(Program):
    """Reads each step's weights as it reaches it, so memory follows the largest step."""

    def __init__(
        self, steps: Sequence[Step], stage: Stage, read: WeightReader, dtype: torch.dtype
    ) -> None:
        self._steps = steps
        self._stage = stage
        self._read = read
        self._dtype = dtype
        self._bound: dict[str, Mapping[str, Tensor]] = {}

    def bind(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        self._bound[profile] = tensors

    @torch.inference_mode()
    def run(self, profile: str) -> None:
        bound = self._bound[profile]
        values = {port.name: _as_torch(bound[port.name]) for port in self._stage.inputs}
        for step in self._steps:
            values |= self._run_step(step, values)
        for port in self._stage.outputs:
            if not port.updates:
                _as_torch(bound[port.name]).copy_(values[port.name])

    def _run_step(self, step: Step, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        weights = {name: self._read(weight) for name, weight in step.weights.items()}
        for name, tensor in weights.items():
            if tensor.numel() <= LARGE:
                weights[name] = tensor.to(self._dtype)
        inputs = tuple(values[step.port_name(name)] for name in step.block.inputs)
        with _AccumulateInFp32(self._dtype):
            outputs = torch.func.functional_call(step.block, weights, inputs)
        return dict(zip(map(step.port_name, step.block.outputs), outputs, strict=True))


class TorchBackend(Backend):
    """Computes in `precision`, whatever the bundle's weights are stored in."""

    def __init__(
        self,
        stages: Mapping[str, Sequence[Step]],
        read: WeightReader,
        precision: Precision,
    ) -> None:
        self.memory = HostMemory()
        self._stages = stages
        self._read = read
        self._precision = precision

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        dtype = torch_dtype(self._precision.dtype)
        return TorchProgram(self._stages[stage.name], stage, self._read, dtype)

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        is_16_bit = port.dtype in ("float16", "bfloat16")
        return np.dtype(self._precision.dtype if is_16_bit else port.dtype)
