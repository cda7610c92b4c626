"""Feeds a prompt to a decoder in chunks, for its next token or for its hidden states."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.components import Profile
from mmexport.runtime.bundle.contract import FIRST_QUERY_ROW, PREFILL, TOKEN_MASK
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.kv_cache import KVCache
from mmexport.runtime.runners.step import last_rows
from mmexport.runtime.utils import Array


def chunk_inputs(
    prompt: Prompt, rows: range, profile: Profile, angles: RotaryAngles
) -> Iterator[dict[str, Array]]:
    size = profile["sequence"].max
    starts = list(rows[::size])
    # Results must not depend on the cuts. A one-token chunk would use other kernels, and some
    # kernels take tokens in pairs, so the last cut moves back by two.
    if len(starts) > 1 and starts[-1] == rows.stop - 1 and size > 3:
        starts[-1] -= 2
    for start, stop in pairwise([*starts, rows.stop]):
        chunk = slice(start, stop)
        yield {
            "token_ids": prompt.token_ids[None, chunk],
            "merge_index": prompt.merge_index[None, chunk],
            "angles": angles(prompt.positions[:, chunk])[None],
            "past_lengths": np.array([start]),
            TOKEN_MASK: np.ones((1, stop - start)),
            **last_rows([stop - start], stop - start),
        }


def run_chunks(
    runner: ComponentRunner,
    prompt: Prompt,
    rows: range,
    angles: RotaryAngles,
    slot: tuple[KVCache, int],
    media: Tensor | None,
    constants: Mapping[str, Array | Tensor],
) -> Iterator[Mapping[str, Tensor]]:
    """Prefill the positions `rows`, yielding each chunk's tensors.

    `constants` are inputs that every chunk gets.
    """
    cache, index = slot
    given = {} if media is None else {"media_rows": media}
    for inputs in chunk_inputs(prompt, rows, runner.component.profiles[PREFILL], angles):
        sizes = {"batch": 1, "sequence": inputs["token_ids"].size, "scored": 1, "media": 1}
        slots = cache.prefilling(index, inputs["past_lengths"].item(), sizes["sequence"])
        binding = runner.binding(runner.profile_for(PREFILL, sequence=sizes["sequence"]))
        binding.bind(sizes, given, slots)
        own = {**inputs, **constants, **runner.adapters.masks([prompt.adapter])}
        yield binding.run({name: own[name] for name in own if name in runner.ports})


def expert_runs(prompt: Prompt) -> list[tuple[bool, range]]:
    """Split a prompt into (uses the media decoder, positions) spans.

    The media decoder takes every token of a run of media tokens except the last.
    """
    is_media = prompt.merge_index >= 0
    is_taken = is_media & np.append(is_media[1:], False)
    bounds = [0, *(np.flatnonzero(np.diff(is_taken)) + 1), len(prompt)]
    return [(bool(is_taken[run.start]), run) for run in map(range, bounds, bounds[1:])]


class StateRunner:
    """Runs a decoder that returns hidden states instead of text."""

    def __init__(self, runner: ComponentRunner, manifest: Manifest) -> None:
        self.runner = runner
        self.cache = runner.new_cache(1)
        self._angles = RotaryAngles(manifest.positions.rotary)

    def states(
        self, prompt: Prompt, media: Tensor | None, check: Callable[[], None] = lambda: None
    ) -> dict[str, Array]:
        """`check` is called after each chunk, and raises to stop the run."""
        runner, rows, slot = self.runner, range(len(prompt)), (self.cache, 0)
        finals, directs = [], []
        try:
            for tensors in run_chunks(runner, prompt, rows, self._angles, slot, media, {}):
                names = ("final_states", "direct_states", "finite")
                final, direct, finite = runner.last_memory.read(*(tensors[name] for name in names))
                if not finite.all():
                    raise non_finite_error(runner.component.name)
                finals.append(final[0])
                directs.append(direct[0])
                check()
        except BaseException:
            self.cache.wipe(0)
            raise
        final, direct = (np.concatenate(rows).astype(np.float32) for rows in (finals, directs))
        is_query = prompt.merge_index <= FIRST_QUERY_ROW
        opener = int(is_query.argmax()) - 1
        return {
            "query_states": final[is_query],
            "direct_states": direct[:opener],
            "final_hidden_states": final,
        }
