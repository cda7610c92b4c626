"""Run multimodal LLMs that `mmexport build` exported to ONNX and TensorRT."""

from typing import TYPE_CHECKING, Any

from mmexport.runtime.errors import MMExportError, QueueFullError

if TYPE_CHECKING:
    from mmexport.runtime.pipeline import Logprob, Pipeline, Result, Segment
    from mmexport.runtime.standalone_tower import Tower, TowerOutput

__version__ = "0.2.0"
__all__ = [
    "Logprob",
    "MMExportError",
    "Pipeline",
    "QueueFullError",
    "Result",
    "Segment",
    "Tower",
    "TowerOutput",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that `mmexport --help` does not wait for numpy and the tokenizer.
    if name in __all__:
        from mmexport.runtime import pipeline, standalone_tower

        return getattr(pipeline if name in pipeline.__all__ else standalone_tower, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
