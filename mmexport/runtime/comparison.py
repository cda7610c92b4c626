"""Deciding whether two results agree."""

from dataclasses import dataclass

import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.choices import Choice

# The largest relative error of any row, by the dtype that did the computing.
# docs/verification.md gives the measured errors that these leave room for.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


class Verdict(Choice):
    PASSED = "passed"
    NEAR_TIE = "near tie"
    FAILED = "FAILED"
    NOT_EXECUTED = "not executed"


@dataclass(frozen=True)
class Check:
    subject: str
    verdict: Verdict
    detail: str
    inputs: dict[str, Array] | None = None  # what reproduces a failure

    @property
    def failed(self) -> bool:
        return self.verdict == Verdict.FAILED

    def __str__(self) -> str:
        return f"{self.subject}: {self.verdict} ({self.detail})"


def relative_error(actual: Array, expected: Array) -> float:
    """The worst row's distance over its length. Unlike a cosine, it sees a lost scale factor."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    lengths = np.linalg.norm(expected, axis=-1)
    # A row that is nearly zero is held to the typical length, not to its own.
    lengths = np.maximum(lengths, max(float(np.median(lengths)), 1e-12))
    return float((np.linalg.norm(actual - expected, axis=-1) / lengths).max())


def judge(subject: str, error: float, tolerance: float) -> Check:
    verdict = Verdict.PASSED if error <= tolerance else Verdict.FAILED
    return Check(subject, verdict, f"relative error {error:.1e}, tolerance {tolerance:.0e}")
