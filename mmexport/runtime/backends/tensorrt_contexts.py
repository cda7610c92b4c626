"""Creating execution contexts, which is where TensorRT and TensorRT-RTX differ."""

import logging
from contextlib import suppress
from typing import Any

from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.cache_folder import Memo
from mmexport.runtime.errors import MMExportError

# Every prompt length adds kernels, and NVIDIA warns that a cache of 100 MB is slow to load.
MOST_KERNEL_BYTES = 64 << 20

logger = logging.getLogger("mmexport")


class Contexts:
    """Owns an engine. Activation memory is always ours, so that contexts can share it."""

    def __init__(self, trt: Any, cuda: Cuda, engine: Any) -> None:
        self._cuda, self._engine = cuda, engine
        self._allocation = trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def create(self, eager: bool) -> Any:
        return self._engine.create_execution_context(self._allocation)

    def is_capturable(self, context: Any, stream: int) -> bool:
        return True

    def count_run(self) -> None:
        """One that may have compiled kernels. TensorRT's engines have theirs already."""

    def save(self) -> None:
        """Keeps those kernels for the next process."""

    def close(self) -> None:
        """Destructors free memory on whichever GPU is current."""
        with self._cuda.current():
            del self._engine


class RtxContexts(Contexts):
    """TensorRT-RTX compiles kernels for the GPU at hand, and its runtime cache holds them.

    An eager context waits for each shape's own. A lazy one runs general kernels meanwhile.
    """

    def __init__(self, trt: Any, cuda: Cuda, engine: Any, kernels: Memo) -> None:
        super().__init__(trt, cuda, engine)
        self._kernels, self._runs = kernels, 0
        self._configs = {eager: engine.create_runtime_config() for eager in (False, True)}
        self._cache = self._configs[False].create_runtime_cache()
        stored = kernels.read()
        self._saved_bytes = len(stored) if stored and self._cache.deserialize(stored) else 0
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        for eager, config in self._configs.items():
            config.set_execution_context_allocation_strategy(self._allocation)
            strategy = strategies.EAGER if eager else strategies.LAZY
            config.dynamic_shapes_kernel_specialization_strategy = strategy
            if not config.set_runtime_cache(self._cache):
                logger.warning("TensorRT-RTX refused its runtime cache, so loading is slower")

    def create(self, eager: bool) -> Any:
        return self._engine.create_execution_context(self._configs[eager])

    def is_capturable(self, context: Any, stream: int) -> bool:
        if not (capturable := bool(context.is_stream_capturable(stream))):
            logger.warning("decoding without CUDA graphs, which TensorRT-RTX cannot use here")
        return capturable

    def count_run(self) -> None:
        """Saves after runs 1, 2, 4, 8 and so on, for a process that is killed."""
        self._runs += 1
        if self._runs.bit_count() == 1:
            self.save()

    def save(self) -> None:
        if self._saved_bytes > MOST_KERNEL_BYTES:
            return
        with suppress(MMExportError), self._cuda.current():  # at exit, the GPU may have failed
            serialized = self._cache.serialize()
            if serialized is not None and len(content := bytes(serialized)) != self._saved_bytes:
                if len(content) <= MOST_KERNEL_BYTES:
                    self._kernels.write(content)
                self._saved_bytes = len(content)

    def close(self) -> None:
        with self._cuda.current():
            del self._configs, self._cache, self._engine
