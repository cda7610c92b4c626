"""TensorRT's messages, which its own logger would print on stdout, among our results."""

import logging
from functools import cache
from typing import Any

logger = logging.getLogger("mmexport")


@cache
def log_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the whole process."""

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self._last_error = message.strip()
            is_routine = int(severity) > int(trt.ILogger.WARNING)
            logger.log(logging.DEBUG if is_routine else logging.WARNING, "TensorRT: %s", message)

        def with_cause(self, failure: str) -> str:
            """Each error explains one failure."""
            cause, self._last_error = self._last_error, ""
            return f"{failure} ({cause})" if cause else failure

    return Log()
