"""Generation results, whole and streamed. `docs/python.md` describes the fields."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
    language: str | None = None


@dataclass(frozen=True)
class Logprob:
    token_id: int
    token: str
    logprob: float
    rank: int
    top: list["Logprob"]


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
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    preprocess_seconds: float = 0
    tower_seconds: float = 0
    queue_seconds: float = 0
    reasoning: str = ""
    language: str | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Delta(NamedTuple):
    """One streamed token, with the text that became final with it, which may be empty."""

    text: str
    logprob: Logprob | None
    prompt_tokens: int  # the length of its request's prompt
    reasoning: str = ""


Answer = Generator[Delta, None, Result]


def finish(answer: Answer, on_delta: Callable[[Delta], object] | None = None) -> Result:
    """Run an answer to its end and return the result, passing each token to `on_delta`."""
    with closing(answer):
        while True:
            try:
                delta = next(answer)
            except StopIteration as end:
                result: Result = end.value
                return result
            if on_delta:
                on_delta(delta)
