"""The torch modules as a backend that holds its weights, on the CPU or on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from mmexport.graphs.blocks import Step, Weight, weights_of
from mmexport.graphs.torch_execution import StepExecution, StepProgram, StepRunner, whole_stage
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.interface import Backend, Program, Work
from mmexport.runtime.backends.memory import Memory
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.components import Component, Stage


def _run_step(
    weights: Mapping[Weight, torch.Tensor], step: Step, inputs: tuple[torch.Tensor, ...]
) -> Any:
    own = {name: weights[weight] for name, weight in step.weights.items()}
    return torch.func.functional_call(step.block, own, inputs)


class _StreamExecution(StepExecution):
    def __init__(
        self, steps: Sequence[Step], stage: Stage, run_step: StepRunner, stream: Any
    ) -> None:
        super().__init__(steps, stage, run_step)
        self._stream = stream

    def run(self) -> None:
        on_stream: AbstractContextManager[Any] = nullcontext()
        with torch.cuda.stream(self._stream) if self._stream else on_stream:
            super().run()

    def is_capturable(self) -> bool:
        return self._stream is not None


class ResidentBackend(Backend):
    """`steps` is by component, and `read` gives each weight in the bundle's dtype."""

    def __init__(
        self,
        steps: Mapping[str, Sequence[Step]],
        read: Callable[[Weight], torch.Tensor],
        memory: Memory,
    ) -> None:
        self.memory = memory
        self.identity = f"torch {torch.__version__}"
        self._steps, self._read = steps, read
        self._device, self._stream, self._pool = torch.device("cpu"), None, None
        if isinstance(memory, CudaMemory):
            self._device = torch.device("cuda", memory.device)
            self._stream = torch.cuda.ExternalStream(memory.stream, self._device)
            self._pool = torch.cuda.graph_pool_handle()  # captures run in turn, and keep nothing

    def stages_of(self, component: Component) -> tuple[Stage, ...]:
        return (whole_stage(component),)

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        steps = self._steps[component.name]
        weights = {each: self._read(each).to(self._device) for each in set(weights_of(steps))}
        if self._stream:
            torch.cuda.synchronize(self._device)
        run_step = partial(_run_step, weights)
        return StepProgram(partial(_StreamExecution, steps, stage, run_step, self._stream))

    def capture(self, work: Work) -> Work:
        """Through torch, whose allocator must know which memory a capture has taken."""
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            work()

        def replay() -> None:
            with torch.cuda.stream(stream):
                graph.replay()

        return replay
