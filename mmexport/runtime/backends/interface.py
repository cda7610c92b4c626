"""What the runtime needs from ONNX Runtime, TensorRT or torch: load, allocate, bind, run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmexport.runtime.backends.memory import Memory, Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.components import Component, Port, Stage

Work = Callable[[], None]


class Execution(ABC):
    """A loaded stage in one profile. It remembers its tensors between runs."""

    @abstractmethod
    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Attach a tensor to every port. The caller keeps the tensors alive."""

    @abstractmethod
    def run(self) -> None:
        """Queue one run. `Memory.read` waits for it."""

    def is_capturable(self) -> bool:
        return False


class Program(ABC):
    """A loaded stage."""

    @abstractmethod
    def open(self, profile: str, captured: bool) -> Execution:
        """One that will be `captured` is bound only once."""


class Backend(ABC):
    memory: Memory
    identity: str  # the library and the device: a probe that passed on one says nothing of another
    remedy = ""  # what to try when its results are wrong
    compiles_eagerly = False  # for a benchmark: a new shape waits for its own kernels
    rounds_inputs = False  # of quantised weights' matmuls, where the graph does not ask for it

    @abstractmethod
    def stages_of(self, component: Component) -> tuple[Stage, ...]: ...

    @abstractmethod
    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program: ...

    def capture(self, work: Work) -> Work:
        """A quicker way to repeat `work`, which has run once and has only capturable executions."""
        return work

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        """Overridden by the reference backends, which compute 16-bit graphs in fp32."""
        return np.dtype(port.dtype)


@dataclass(frozen=True)
class LoadedStage:
    stage: Stage
    backend: Backend
    program: Program
