"""What a finished answer holds. `docs/python.md` describes the fields."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Segment:
    """One piece of a transcript."""

    recording: int
    start: float
    end: float
    text: str
    token_ids: list[int]
    cut_off: bool


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    first_token_seconds: float
    decode_tokens_per_second: float
    image_sizes: list[tuple[int, int]] = field(default_factory=list)
    video_sizes: list[tuple[int, int, int]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


Answer = Generator[str, None, Result]


def finish(answer: Answer, on_text: Callable[[str], object] = len) -> Result:
    while True:
        try:
            on_text(next(answer))
        except StopIteration as end:
            result: Result = end.value
            return result
