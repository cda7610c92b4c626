"""What the runtime needs from ONNX Runtime, TensorRT or torch: load, allocate, bind, run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmexport.runtime.backends.memory import Memory, Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.manifest import Component, Port, Stage


class Program(ABC):
    """A loaded stage. Each profile remembers its own bindings between runs."""

    @abstractmethod
    def bind(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        """Attach a tensor to every port. The caller keeps the tensors alive."""

    @abstractmethod
    def run(self, profile: str) -> None:
        """Queue one execution. `Memory.read` waits for it."""


class Backend(ABC):
    memory: Memory

    @abstractmethod
    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program: ...

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        """Overridden by the reference backends, which compute 16-bit graphs in fp32."""
        return np.dtype(port.dtype)
