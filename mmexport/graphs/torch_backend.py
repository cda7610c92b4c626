"""A backend that runs the torch blocks themselves, for probes and for calibration."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

from mmexport.graphs.blocks import Block, Step, Weight
from mmexport.runtime.backends.base import HOST, Backend, ExecutionContext, Session, Tensor
from mmexport.runtime.backends.dlpack import DLPackTensor
from mmexport.runtime.bundle.components import Component, Port, Stage
from mmexport.runtime.bundle.contract import CACHE_ROWS
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Precision
from mmexport.runtime.utils import Array

StepRunner = Callable[[Step, tuple[torch.Tensor, ...]], Sequence[torch.Tensor]]

WeightReader = Callable[[Weight], torch.Tensor]
InputChanges = dict[str, Callable[[torch.Tensor], torch.Tensor]]  # by module name

# Elements converted at a time. Allocating for a whole large weight costs ten times the conversion.
PIECE = 1 << 21
# Weights with more elements keep their stored dtype, and ops convert only the parts they read.
LARGE = 1 << 22
CPU = torch.device("cpu")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def whole_stage(component: Component) -> Stage:
    """A component as one stage. Its `CACHE_ROWS` input limits attention to the cache in use."""
    window = [Port(name=CACHE_ROWS, dtype="int32", shape=("window",))]
    return Stage(
        name=component.name,
        inputs=(*component.inputs, *(window if component.cache_ports else [])),
        outputs=component.outputs,
        first_layer=0,
        layer_count=len(component.dimensions.layer_bytes),
        graph=component.portable_graph,
    )


class StepExecution(ExecutionContext):
    def __init__(self, steps: Sequence[Step], stage: Stage, run_step: StepRunner) -> None:
        self._steps, self._stage, self._run_step = steps, stage, run_step

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._bound = {name: from_dlpack(DLPackTensor(tensors[name])) for name in self._stage.ports}
        for port in self._stage.cache_ports:
            rows = len(self._bound[CACHE_ROWS]) + self._bound["merge_index"].shape[1]
            self._bound[port.name] = self._bound[port.name][:, :, :rows]

    @torch.inference_mode()
    def run(self) -> None:
        values = {port.name: self._bound[port.name] for port in self._stage.inputs}
        for step in self._steps:
            inputs = tuple(values[step.port_name(name)] for name in step.block.inputs)
            names = map(step.port_name, step.block.outputs)
            values.update(zip(names, self._run_step(step, inputs), strict=True))
        for port in self._stage.outputs:
            if not port.updates:
                self._bound[port.name].copy_(values[port.name])


class StepProgram(Session):
    def __init__(self, new_execution: Callable[[], ExecutionContext]) -> None:
        self._new_execution = new_execution

    def open(self, profile: str, captured: bool) -> ExecutionContext:
        return self._new_execution()


class _AccumulateInFp32(TorchFunctionMode):
    """Accumulates matmuls in fp32, as a GPU does. The CPU's 16-bit matmuls are also far slower."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding:
            return func(*args, **kwargs or {}).to(self._dtype)
        if func in (torch.Tensor.matmul, functional.linear):
            x, weight = args[0].float(), args[1] if func is functional.linear else args[1].T
            if weight.dtype == torch.float32:
                return func(x, *args[1:]).to(args[0].dtype)
            pieces = weight.split(max(PIECE // weight.shape[1], 1))
            return torch.cat([x @ piece.float().T for piece in pieces], dim=-1).to(args[0].dtype)
        if func is functional.scaled_dot_product_attention:
            wide = [x.float() if x.is_floating_point() else x for x in args]
            return func(*wide, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class Modules(NamedTuple):
    """A component in torch: its steps, a reader of weights, and any changes to module inputs."""

    steps: Sequence[Step]
    read: WeightReader
    changes: Callable[[Step], InputChanges] = lambda _: {}


@contextmanager
def changing_inputs(block: Block, changes: InputChanges) -> Iterator[None]:
    def apply(module: str, _: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return changes[module](*inputs)

    with ExitStack() as hooks:
        for name in changes:
            hook = block.get_submodule(name).register_forward_pre_hook(partial(apply, name))
            hooks.enter_context(hook)
        yield


def call_step(
    step: Step,
    weights: dict[str, torch.Tensor],
    inputs: tuple[torch.Tensor, ...],
    dtype: torch.dtype,
    watching: AbstractContextManager[None] | None = None,
) -> Sequence[torch.Tensor]:
    """Run a step's block on the given weights. The `watching` context sees each op as called."""
    with _AccumulateInFp32(dtype), watching or nullcontext():
        outputs: Sequence[torch.Tensor] = torch.func.functional_call(step.block, weights, inputs)
    return outputs


class TorchBackend(Backend):
    """Runs components in torch, in `precision` whatever dtype the weights are stored in.

    Each step's weights are read as it is reached, so the largest step sets the memory needed.
    Between steps, all tensors are on the host.
    """

    def __init__(
        self, components: Mapping[str, Modules], precision: Precision, device: torch.device = CPU
    ) -> None:
        self.memory = HOST
        self.identity = f"torch {torch.__version__}"
        self.between: dict[str, Array] = {}  # the last token's state by layer, in the latest run
        self._components, self._precision, self._device = components, precision, device

    def stages_of(self, component: Component) -> tuple[Stage, ...]:
        return (whole_stage(component),)

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Session:
        modules = self._components[component.name]
        run_step = partial(self._run_step, modules)
        return StepProgram(lambda: StepExecution(modules.steps, stage, run_step))

    def _run_step(
        self, modules: Modules, step: Step, inputs: tuple[torch.Tensor, ...]
    ) -> Sequence[torch.Tensor]:
        dtype, device = torch_dtype(self._precision.dtype), self._device
        weights = {name: modules.read(each).to(device) for name, each in step.weights.items()}
        for name, tensor in weights.items():
            if tensor.numel() <= LARGE:
                weights[name] = tensor.to(dtype)
        with changing_inputs(step.block, modules.changes(step)):
            results = call_step(step, weights, tuple(x.to(device) for x in inputs), dtype)
        outputs, by_name = (
            [x.cpu() for x in results],
            dict(zip(step.block.inputs, inputs, strict=True)),
        )
        for spec, output in zip(step.block.outputs.values(), outputs, strict=True):
            if spec.updates and output is not by_name[spec.updates]:
                by_name[spec.updates].copy_(output)
        if step.block.widths:
            self.between[step.value_name("hidden")] = outputs[0][:, -1].float().clone().numpy()
        return outputs

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        is_16_bit = port.dtype in ("float16", "bfloat16")
        return np.dtype(self._precision.dtype if is_16_bit else port.dtype)
