"""Chooses the next token: penalties and a schema apply first, then temperature, top-k and top-p."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from mmexport.runtime.bundle.manifest import SamplingDefaults
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.vocabulary import Vocabulary
from mmexport.runtime.utils import Array

_LEAST_TEMPERATURE = 1e-200  # in effect greedy, yet no fp32 logit gap overflows divided by it


class Scores(Protocol):
    """Next-token scores: the best candidates, which may be none, and all the logits on demand."""

    @property
    def top_ids(self) -> Array: ...
    @property
    def top_logits(self) -> Array: ...
    def logits(self) -> Array: ...


@dataclass(frozen=True)
class _Adjusted:
    top_ids: Array
    top_logits: Array
    _prediction: Prediction
    _allowed: Array | None
    _offsets: Mapping[int, float]

    def logits(self) -> Array:
        logits = self._prediction.logits()
        logits[list(self._offsets)] += list(self._offsets.values())
        return logits if self._allowed is None else np.where(self._allowed, logits, -np.inf)


def distribution(scores: Scores, sampling: SamplingDefaults) -> tuple[Array, Array]:
    """The tokens that may be drawn, likeliest first, and the running sum of their weights."""
    top_k = sampling.top_k
    if 0 < top_k <= len(scores.top_ids):
        ids, logits = scores.top_ids[:top_k], scores.top_logits[:top_k]
    else:  # the graph's candidates are too few
        logits = scores.logits()
        ids = np.arange(len(logits))
        if 0 < top_k < len(logits):
            ids = np.argpartition(-logits, top_k)[:top_k]
        ids = ids[np.argsort(-logits[ids])]
        logits = logits[ids]
    gaps = np.subtract(logits, logits[0], dtype=np.float64)
    cumulative = np.exp(gaps / max(sampling.temperature, _LEAST_TEMPERATURE)).cumsum()
    kept = cumulative.searchsorted(sampling.top_p * cumulative[-1]) + 1
    return ids[:kept], cumulative[:kept]


class Sampler:
    """One request's sampler. Its own generator keeps a seeded answer independent of others."""

    def __init__(self, settings: SamplingParams, vocabulary: Vocabulary, begun: str = "") -> None:
        self._settings, self._size = settings, vocabulary.size
        self._generator = np.random.default_rng(settings.seed)
        self._offsets = defaultdict(float, settings.logit_bias or {})
        self._seen: set[int] = set()
        if (last := max(self._offsets, default=0)) >= vocabulary.size:
            raise MMExportError(
                f"logit_bias has token {last}, and the last is {vocabulary.size - 1}"
            )
        schema = settings.json_schema
        self.grammar = None if schema is None else vocabulary.grammar(schema, begun)
        if settings.logprobs is not None:
            _ = vocabulary.tokens  # slow the first time, so keep it off the loop's thread

    @cached_property
    def _all_but_ends(self) -> Array:
        return ~np.isin(np.arange(self._size), self._settings.end_token_ids)

    @property
    def is_complete(self) -> bool:
        """Whether the schema allows nothing more."""
        return self.grammar is not None and self.grammar.is_complete

    def __call__(self, prediction: Prediction, is_reasoning: bool = False) -> int:
        """A schema leaves reasoning free, except that an answer must follow it."""
        settings, token_id = self._settings, self._draw(self._adjusted(prediction, is_reasoning))
        if self.grammar and not is_reasoning:
            self.grammar.accept(token_id)
        if settings.presence_penalty or settings.frequency_penalty:
            is_new = token_id not in self._seen
            penalty = settings.frequency_penalty + is_new * settings.presence_penalty
            self._offsets[token_id] -= penalty
            self._seen.add(token_id)
        return token_id

    def _adjusted(self, prediction: Prediction, is_reasoning: bool) -> Scores:
        """Applies the schema's mask, the penalties and the biases to a prediction.

        A mask keeps the order of the graph's best candidates. Offsets do not, and need all logits.
        """
        if not self.grammar and not self._offsets:
            return prediction
        allowed = None
        if self.grammar:
            allowed = self._all_but_ends if is_reasoning else self.grammar.allowed()
        kept = slice(0) if self._offsets or allowed is None else allowed[prediction.top_ids]
        candidates = prediction.top_ids[kept], prediction.top_logits[kept]
        return _Adjusted(*candidates, prediction, allowed, self._offsets)

    def _draw(self, scores: Scores) -> int:
        if self._settings.temperature == 0 or self._settings.top_k == 1:
            return int(scores.top_ids[0] if len(scores.top_ids) else scores.logits().argmax())
        ids, cumulative = distribution(scores, self._settings)
        return int(ids[cumulative.searchsorted(self._generator.random() * cumulative[-1])])
