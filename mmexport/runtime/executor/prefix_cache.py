"""Keeps the KV cache of earlier prompts in blocks, for later prompts with the same prefix."""

import hashlib
import logging
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.kv_cache import CacheLocation, KVCache
from mmexport.runtime.runners.states import States
from mmexport.runtime.utils import size_text

BLOCK_TOKENS = 16
SLAB_BLOCKS = 64  # blocks allocated together, each time the cache grows

logger = logging.getLogger("mmexport")


def block_keys(prompt: Prompt, known: Sequence[bytes] = ()) -> list[bytes]:
    """A key for each whole block: the hash of its tokens, positions, media and the previous key.

    The first follows the adapter's number, so that no adapter gets another's keys and values.
    """
    keys, ends = list(known), np.cumsum([item.tokens for item in prompt.media])
    for start in range(len(keys) * BLOCK_TOKENS, len(prompt) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        rows = slice(start, start + BLOCK_TOKENS)
        index = prompt.merge_index[rows]
        content = np.vstack([prompt.token_ids[rows], index, prompt.positions[:, rows]])
        digest = hashlib.sha256(
            (keys[-1] if keys else str(prompt.adapter).encode())
            + content.astype(np.int64).tobytes()
        )
        for item in np.unique(np.searchsorted(ends, index[index >= 0], "right")):
            digest.update(prompt.media[item].digest)
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """KV blocks by key. Evicts the least recently used, and a prompt's last blocks first.

    With recurrent layers, a prefix also needs the states at its end, which get half of the room.
    """

    def __init__(self, cache: KVCache, nbytes: int) -> None:
        self._cache = cache
        state_bytes = cache.states.slot_bytes
        self.needs_states = state_bytes > 0
        self._most_states = (
            max(nbytes // 2 // state_bytes, nbytes > state_bytes) if state_bytes else 0
        )
        if 0 < nbytes <= state_bytes:
            logger.warning(
                "the prefix cache is off: one prefix needs over %s", size_text(state_bytes)
            )
        nbytes -= self._most_states * state_bytes
        self._unallocated = nbytes // (BLOCK_TOKENS * cache.row_bytes)
        self.is_on = self._unallocated > 0 and self.needs_states <= self._most_states
        self._states: OrderedDict[bytes, States] = OrderedDict()  # by the last block's key
        self._blocks: OrderedDict[bytes, CacheLocation] = OrderedDict()
        self._free: list[CacheLocation] = []
        self._holds: Counter[bytes] = Counter()

    def find(self, keys: Sequence[bytes]) -> list[bytes]:
        """The longest prefix of `keys` whose blocks are cached."""
        return list(takewhile(self._blocks.__contains__, keys))

    def can_resume_after(self, key: bytes) -> bool:
        return key in self._states or not self.needs_states

    def hold(self, keys: Sequence[bytes]) -> None:
        """Protects blocks from eviction until `let_go`."""
        self._holds.update(keys)

    def let_go(self, keys: Sequence[bytes]) -> None:
        self._holds -= Counter(keys)

    def restore(self, keys: Sequence[bytes], slot: int) -> None:
        for index, key in enumerate(keys):
            self._cache.fill(slot, index * BLOCK_TOKENS, self._blocks[key], BLOCK_TOKENS)
        if keys and self.needs_states:
            self._cache.prefill_states.fill(0, self._states[keys[-1]])
            self._states.move_to_end(keys[-1])

    def keep_states(self, key: bytes, earlier: Collection[bytes]) -> None:
        """Copies the states of the prefill under way, which has just finished the block `key`.

        It evicts none of `earlier`: a start that prompts are known to share outlasts their ends.
        """
        if key not in self._states and (states := self._spare_states(earlier)):
            states.fill(0, self._cache.prefill_states)
            self._states[key] = states

    def _spare_states(self, kept: Collection[bytes]) -> States | None:
        if len(self._states) < self._most_states:
            try:
                return self._cache.states.like(1)
            except (MMExportError, OSError) as error:
                logger.warning("the prefix cache stops growing: %s", error)
                self._most_states = len(self._states)
        oldest = next((k for k in self._states if k not in self._holds and k not in kept), None)
        return None if oldest is None else self._states.pop(oldest)

    def keep(self, keys: Sequence[bytes], slot: int) -> None:
        """Copies a slot's new blocks into the cache while there is room, and marks all as used."""
        own = set(keys)
        for index, key in enumerate(keys):
            if key not in self._blocks:
                if (block := self._spare_block(own)) is None:
                    break
                source = CacheLocation(self._cache, slot, index * BLOCK_TOKENS)
                block.cache.fill(block.slot, 0, source, BLOCK_TOKENS)
                self._blocks[key] = block
        for key in filter(self._blocks.__contains__, reversed(keys)):
            self._blocks.move_to_end(key)

    def _spare_block(self, needed: set[bytes]) -> CacheLocation | None:
        if not self._free and self._unallocated:
            self._grow()
        if self._free:
            return self._free.pop()
        unused = (key for key in self._blocks if key not in needed and key not in self._holds)
        oldest = next(unused, None)
        return None if oldest is None else self._blocks.pop(oldest)

    def _grow(self) -> None:
        count = min(self._unallocated, SLAB_BLOCKS)
        self._unallocated -= count
        try:
            slab = self._cache.like(count, BLOCK_TOKENS)
        except (MMExportError, OSError) as error:
            logger.warning("the prefix cache stops growing: %s", error)
            self._unallocated = 0
        else:
            self._free += [CacheLocation(slab, slot) for slot in range(count)]
