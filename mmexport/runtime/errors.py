"""The exceptions that users are meant to see, and helpers that word their messages."""

import shlex
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class MMExportError(Exception):
    """A failure whose message gives the cause and, where there is one, the remedy."""


class ShortageError(MMExportError):
    """Memory or disk ran short. The work that a build has done so far is still valid."""


class ContextLengthError(MMExportError):
    """The prompt, with its media, does not fit the bundle's context."""


class UnknownModelError(MMExportError):
    """A request names a model or an adapter that is not loaded."""


class QueueFullError(MMExportError):
    """The request queue is full. The same request may succeed later."""


class CancelledError(MMExportError):
    """The request was cancelled, or its model was closed, before it ended."""

    def __init__(self, message: str = "the request was cancelled") -> None:
        super().__init__(message)


class RequestTimeoutError(MMExportError, TimeoutError):
    """The request did not end within its timeout, and was stopped."""


class ModelFault(MMExportError):
    """A failure of the model or its device, and not of the request."""


def as_fault(error: BaseException) -> Exception:
    """Turn a plain `MMExportError` or a non-`Exception` into a `ModelFault`.

    A panic in a Rust library is not an `Exception`, and would otherwise end its thread.
    """
    if isinstance(error, Exception) and type(error) is not MMExportError:
        return error
    fault = ModelFault(str(error))
    fault.__cause__ = error
    return fault


def install_hint(extra: str) -> str:
    """Advice to install an extra. pip keeps the installed mmexport and adds what is missing."""
    return f"run {shlex.join([sys.executable, '-m', 'pip', 'install', f'mmexport[{extra}]'])}"


def first_problem(error: "ValidationError") -> str:
    """The first problem in pydantic's multi-line report, as one line."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    if not field:
        return problem["msg"]
    if problem["type"] == "missing":
        return f"{field} is missing"
    return f"{field} is {problem['input']!r:.80}: {problem['msg']}"


def non_finite_error(component: str) -> MMExportError:
    return ModelFault(
        f"the {component} produced NaN or infinity: if this bundle is fp16, it has overflowed, "
        "so rebuild with --calibration PATH, or with --dtype bf16 or fp32"
    )
