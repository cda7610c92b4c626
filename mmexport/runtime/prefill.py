"""Feeding a prompt's rows to a decoder, a chunk at a time."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from mmexport.runtime.backends.memory import Array, Tensor
from mmexport.runtime.cache import KVCache
from mmexport.runtime.components import Profile
from mmexport.runtime.positions import RotaryAngles
from mmexport.runtime.prompt import Prompt
from mmexport.runtime.runner import Runner

PREFILL = "prefill"


def chunk_inputs(
    prompt: Prompt, rows: range, profile: Profile, angles: RotaryAngles
) -> Iterator[dict[str, Array]]:
    size = profile["sequence"].max
    starts = list(rows[::size])
    # A lone row takes other kernels, and some take rows in pairs: neither may depend on the cuts.
    if len(starts) > 1 and starts[-1] == rows.stop - 1 and size > 3:
        starts[-1] -= 2
    for start, stop in pairwise([*starts, rows.stop]):
        chunk = slice(start, stop)
        yield {
            "token_ids": prompt.token_ids[None, chunk],
            "merge_index": prompt.merge_index[None, chunk],
            "angles": angles(prompt.positions[:, chunk])[None],
            "past_lengths": np.array([start]),
        }


def run_chunks(
    runner: Runner,
    prompt: Prompt,
    rows: range,
    angles: RotaryAngles,
    slot: tuple[KVCache, int],
    media: Tensor | None,
    constants: Mapping[str, Array],
) -> Iterator[Mapping[str, Tensor]]:
    """Yields each chunk's tensors. `constants` are inputs that every chunk gets."""
    cache, index = slot
    given = {} if media is None else {"media_rows": media}
    for inputs in chunk_inputs(prompt, rows, runner.component.profiles[PREFILL], angles):
        sizes = {"batch": 1, "sequence": inputs["token_ids"].size, "media": 1}
        slots = cache.slots(index, 1, inputs["past_lengths"].item(), sizes["sequence"])
        binding = runner.binding(runner.profile_for(PREFILL, sequence=sizes["sequence"]))
        binding.bind(sizes, given, slots)
        inputs |= constants
        yield binding.run({name: inputs[name] for name in inputs if name in runner.ports})


def expert_runs(prompt: Prompt) -> list[tuple[bool, range]]:
    """The prompt, cut where a media decoder starts or stops: it takes media rows but the last."""
    is_media = prompt.merge_index >= 0
    is_taken = is_media & np.append(is_media[1:], False)
    bounds = [0, *(np.flatnonzero(np.diff(is_taken)) + 1), len(prompt)]
    return [(bool(is_taken[run.start]), run) for run in map(range, bounds, bounds[1:])]
