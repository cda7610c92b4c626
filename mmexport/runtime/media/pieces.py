"""Cutting a recording of any length at quiet points, into pieces of at most one window."""

from collections.abc import Iterable, Iterator

import numpy as np

from mmexport.runtime.backends.memory import Array

SEARCH_SHARE = 1 / 3  # of a window, at its end
QUIET_SECONDS = 0.2  # longer than the silence inside a word
LEAST_SECONDS = 1.0  # left for the last piece


def pieces(blocks: Iterable[Array], window: int, rate: int) -> Iterator[Array]:
    """The pieces join to the whole recording. There is always at least one."""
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
    """The middle of the quietest moment near the end; of equally quiet ones, the last."""
    start, span = int(len(samples) * (1 - SEARCH_SHARE)), int(QUIET_SECONDS * rate)
    energy = np.cumsum(np.square(samples[start:], dtype=np.float64))
    latest_first = (energy[span:] - energy[:-span])[::-1]
    return len(samples) - int(latest_first.argmin()) - span // 2
