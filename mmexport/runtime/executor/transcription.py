"""Transcribes or translates audio piece by piece: on a long prompt, models drop and repeat text."""

import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.request import Request
from mmexport.runtime.inputs.languages import language_name
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.media.io.audio import Recording
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.processors.audio import AudioProcessor
from mmexport.runtime.media.processors.registry import Media
from mmexport.runtime.result import Answer, Result, Segment
from mmexport.runtime.utils import Array

_SUMMED = (
    "prompt_tokens",
    "cached_tokens",
    "preprocess_seconds",
    "tower_seconds",
    "queue_seconds",
    "drafted_tokens",
    "accepted_tokens",
)

SEARCH_SHARE = 1 / 3  # the share at a window's end that is searched for a pause
QUIET_SECONDS = 0.2  # longer than the silence inside a word
LEAST_SECONDS = 1.0  # the least audio that a cut leaves for the last piece
GAP_SECONDS = 2.0  # a shorter gap in a recording is filled with silence, and ends no piece


def lacks_instruction(turn: Turn) -> bool:
    """Whether a turn is a user's media with no text."""
    has_text = any(isinstance(part, str) and part.strip() for part in turn.parts)
    return turn.role == "user" and bool(turn.media) and not has_text


def instruction_for(audio: AudioProcessor[Any], translate_to: str | None) -> tuple[str, ...]:
    """The text that follows each piece, if the model takes any."""
    if translate_to is None:
        return (audio.transcribe,) if audio.transcribe else ()
    if audio.translate is None:
        raise MMExportError("this model only transcribes, and cannot translate")
    return (audio.translate.replace("{language}", language_name(translate_to)),)


@dataclass(frozen=True)
class Piece:
    recording: int
    start: float
    end: float
    audio: Media


def cut_recordings(
    processor: AudioProcessor[Any], recordings: Iterable[Media], context: int
) -> Iterator[Piece]:
    rate, items = processor.spec.sampling_rate, processor.piece_items(context)
    for number, whole in enumerate(recordings):
        if isinstance(whole, Recording):
            window = min(items * processor.item_samples, round(whole.segment_seconds * rate))
            for at, samples, padding in _sounding_pieces(whole, window, rate):
                audio = Recording(np.pad(samples, (0, padding)), whole.label)
                yield Piece(number, at / rate, (at + len(samples)) / rate, audio)
        elif isinstance(whole, Embedded):  # embeddings are independent only between windows
            step, seconds = items * processor.item_tokens, processor.token_seconds
            for at in range(0, len(whole.rows), step):
                rows = whole.rows[at : at + step]
                end = (at + len(rows)) * seconds
                yield Piece(number, at * seconds, end, replace(whole, rows=rows))


def _sounding_pieces(whole: Recording, window: int, rate: int) -> Iterator[tuple[int, Array, int]]:
    """Yields each piece's start, samples and padding, leaving out a late start and long gaps.

    Models make up words for silence. A scrap of sound beside a gap is padded to be long enough.
    """
    blocks = whole.timed_blocks(rate)
    upcoming = next(blocks, None)

    def until_gap(end: int) -> Iterator[Array]:
        nonlocal upcoming
        while upcoming is not None and (gap := upcoming[0] - end) < GAP_SECONDS * rate:
            start, block = upcoming
            yield np.pad(block, (gap, 0)) if gap else block
            end, upcoming = start + len(block), next(blocks, None)

    while True:
        first = at = upcoming[0] if upcoming else 0
        for samples in cut_at_pauses(until_gap(at), window, rate):
            least = int(LEAST_SECONDS * rate) if first or upcoming else 0
            yield at, samples, max(least - len(samples), 0)
            at += len(samples)
        if upcoming is None:
            return


def transcribe(upcoming: Iterator[Piece], submit: Callable[[Media], Request], batch: int) -> Answer:
    """Streams the pieces' transcripts in order as one answer, decoding up to `batch` at once."""
    started = time.perf_counter()
    pending: deque[tuple[Piece, Request]] = deque()
    segments: list[Segment] = []
    results: list[Result] = []
    sent, gap, first_token_at = [""], "", started
    while True:
        pending += [(each, submit(each.audio)) for each in islice(upcoming, batch - len(pending))]
        if not pending:
            break
        piece, request = pending.popleft()
        if segments:
            gap = "\n" if piece.recording != segments[-1].recording else gap or " "
        for delta in request.group.stream():
            if delta.text:
                sent.append(separator(sent[-1], gap, delta.text) + delta.text)
                delta, gap = delta._replace(text=sent[-1]), ""
            yield delta
        assert request.result is not None
        results.append(result := request.result)
        first_token_at = first_token_at if segments else request.first_token_at
        timing = piece.recording, piece.start, piece.end
        cut_off = result.finish_reason == "length"
        segments.append(Segment(*timing, result.text, result.token_ids, cut_off, result.language))
    token_ids = [token for result in results for token in result.token_ids]
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in results) for name in _SUMMED}
    return Result(
        text="".join(sent),
        token_ids=token_ids,
        finish_reason="length" if any(segment.cut_off for segment in segments) else "stop",
        first_token_seconds=first_token_at - started,
        decode_tokens_per_second=(len(token_ids) - 1) / (time.perf_counter() - first_token_at),
        segments=segments,
        language=_main_language(segments),
        logprobs=[logprob for result in results for logprob in result.logprobs],
        **sums,
    )


def _main_language(segments: Iterable[Segment]) -> str | None:
    seconds: dict[str, float] = defaultdict(float)
    for segment in segments:
        if segment.language:
            seconds[segment.language] += segment.end - segment.start
    return max(seconds, key=seconds.__getitem__, default=None)


def separator(before: str, gap: str, after: str) -> str:
    """The text between two transcripts: `gap`, unless it is a space that they do not need."""
    if gap != " ":
        return gap
    ends = before[-1:] + after[:1]
    return "" if len(ends.strip()) < 2 or all(map(_is_written_without_spaces, ends)) else " "


def _is_written_without_spaces(character: str) -> bool:
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide and "HANGUL" not in unicodedata.name(character, "")


def cut_at_pauses(blocks: Iterable[Array], window: int, rate: int) -> Iterator[Array]:
    """Cuts audio at pauses into one or more pieces of up to `window` samples, losing none."""
    least = int(LEAST_SECONDS * rate)
    held, length = [np.empty(0, np.float32)], 0
    for block in blocks:
        held.append(block)
        length += len(block)
        while length >= window + least:
            samples = np.concatenate(held)
            cut = _quietest(samples[:window], rate)
            yield samples[:cut]
            held, length = [samples[cut:]], length - cut
    samples = np.concatenate(held)
    if length > window:
        cut = _quietest(samples[: length - least], rate)
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def _quietest(samples: Array, rate: int) -> int:
    """The index of the middle of the quietest stretch near the end. Ties go to the latest."""
    start, span = int(len(samples) * (1 - SEARCH_SHARE)), int(QUIET_SECONDS * rate)
    energy = np.cumsum(np.square(samples[start:], dtype=np.float64))
    latest_first = (energy[span:] - energy[:-span])[::-1]
    return len(samples) - int(latest_first.argmin()) - span // 2
