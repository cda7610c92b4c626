"""Run multimodal LLMs that `mmexport build` exported to ONNX and TensorRT."""

from typing import TYPE_CHECKING, Any

from mmexport.runtime import __version__ as __version__
from mmexport.runtime.errors import (
    CancelledError,
    MMExportError,
    QueueFullError,
    RequestTimeoutError,
)

if TYPE_CHECKING:
    from mmexport.runtime.executor.calls import CancelToken
    from mmexport.runtime.pipeline import Pipeline
    from mmexport.runtime.result import Logprob, Result, Segment, ToolCall
    from mmexport.runtime.tower import Tower, TowerOutput

__all__ = [
    "CancelToken",
    "CancelledError",
    "Logprob",
    "MMExportError",
    "Pipeline",
    "QueueFullError",
    "RequestTimeoutError",
    "Result",
    "Segment",
    "ToolCall",
    "Tower",
    "TowerOutput",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that `mmexport --help` does not wait for numpy and the tokenizer.
    if name in __all__:
        from mmexport.runtime import pipeline, tower

        return getattr(pipeline if name in pipeline.__all__ else tower, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
