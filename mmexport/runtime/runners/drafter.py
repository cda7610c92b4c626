"""Runs a checkpoint's multi-token-prediction head, which guesses the tokens after the next.

Its entry at position i is made from the decoder's hidden state there and from token i + 1. So it
repeats each of the decoder's passes, in the same slots, with the tokens shifted by one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.contract import HIDDEN_STATES, PREFILL, SOURCE_STATES, TEXT_ROW
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.kv_cache import KVCache
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.runners.prefill import run_chunks
from mmexport.runtime.runners.step import Rows, Steps


class DrafterRunner:
    def __init__(
        self,
        runner: ComponentRunner,
        cache: KVCache,
        angles: RotaryAngles,
        penalties: Tensor,
        max_context: int,
    ) -> None:
        self.runner = runner
        self._cache, self._angles, self._max_context = cache, angles, max_context
        self._steps = Steps(runner, cache, angles, penalties)

    def prepare(self, rows: Rows) -> None:
        self.runner.open_shared(PREFILL)
        self._steps.run(rows, [1] * len(rows.lengths))

    def prefill(
        self,
        prompt: Prompt,
        start: int,
        slot: int,
        media: Tensor | None,
        chunk: Mapping[str, Tensor],
    ) -> None:
        """Follow the decoder's `chunk`. The answer's first token is taken to be the likeliest."""
        rows = range(start, start + chunk[HIDDEN_STATES].shape[1])
        first = chunk["top_ids"].read()[0, 0] if rows.stop == len(prompt) else 0
        shifted = replace(
            prompt,
            token_ids=np.append(prompt.token_ids[1:], first),
            merge_index=np.append(prompt.merge_index[1:], TEXT_ROW),
        )
        given = {SOURCE_STATES: chunk[HIDDEN_STATES], "penalties": chunk["penalties"]}
        list(
            run_chunks(self.runner, shifted, rows, self._angles, (self._cache, slot), media, given)
        )

    def guesses(
        self, rows: Rows, shifted: Sequence[Sequence[int]], states: Tensor
    ) -> Iterator[list[Prediction]]:
        """Follow the decoder's pass over `rows`. Each later guess builds on the one before.

        `shifted` has the token after each one that stands, for every slot that is not padding.
        """
        count, padding = len(shifted), rows.token_ids[len(shifted) :]
        sources = [states[slot] for slot in range(len(rows.lengths))]
        while True:
            rows = rows._replace(token_ids=[*shifted, *padding])
            binding, guesses = self._steps.run(rows, [*map(len, rows.token_ids)], sources)
            yield guesses[:count]
            added = [*map(len, shifted), *[0] * len(padding)]
            lengths, positions = (np.add(each, added).tolist() for each in rows[-2:])
            if max(lengths) >= self._max_context or not all(
                each.finite for each in guesses[:count]
            ):
                return
            own = binding.tensors[HIDDEN_STATES]
            sources = [own[slot][len(ids) - 1] for slot, ids in enumerate(rows.token_ids)]
            shifted = [[int(each.top_ids[0])] for each in guesses[:count]]
            rows = rows._replace(width=1, lengths=lengths, positions=positions)
