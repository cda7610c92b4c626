"""Runs a GPU target's graphs on the CPU, which checks their numbers but not the GPU's."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mmexport.export.lowering.retype import widen_bf16
from mmexport.export.segments import SegmentedProgram
from mmexport.runtime.backends.interface import Program
from mmexport.runtime.backends.ort import OrtBackend, OrtProgram
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.components import Component, Port, Stage

SEGMENT_BYTES = 1 << 29


def outdated_reason() -> str | None:
    """1.24 lacks TensorScatter, and fails the probe of a correct fp16 tower."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 25):
        return f"needs onnxruntime 1.25 or newer, found {ort.__version__}"
    return None


def _is_large(bundle: Bundle, component: Component) -> bool:
    return bundle.file(component.weights).stat().st_size > 2 * SEGMENT_BYTES


@cache
def _share_one_arena() -> None:
    """Fresh memory for each part's converted weights would cost more than running the part."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, None)


class CpuCheckBackend(OrtBackend):
    """The file's own nodes run: bf16 is retyped to fp32, and a large graph is taken in parts."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.rounds_inputs = False
        self.identity += " without optimisations"

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        is_large = _is_large(bundle, component)
        if bundle.manifest.precision != Precision.BF16 and not is_large:
            return super().load(bundle, component, stage)
        graph = bundle.file(stage.graph)
        model, open_session = ir.load(graph), partial(self.open_session, bundle, component, graph)
        widen_bf16(model)
        if is_large:
            return SegmentedProgram(model, SEGMENT_BYTES, open_session)
        session = open_session(ir.to_proto(model).SerializeToString())
        return OrtProgram(session, self.memory, stage)

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        return np.dtype(port.dtype.replace("bfloat16", "float32"))

    def session_options(self, bundle: Bundle, component: Component) -> Any:
        options = super().session_options(bundle, component)
        # Folding, prepacking or the default order would hold an fp32 copy of every weight at once.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        if any(map(partial(_is_large, bundle), bundle.manifest.components)):
            _share_one_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(bundle.folder)
        )
        return options
