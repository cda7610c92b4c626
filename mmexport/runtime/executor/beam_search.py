"""Beam search, as transformers does it by default: no sampling, and no early stopping."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmexport.runtime.executor.request import Request
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.drafts import DraftToken


class Hypothesis(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities, or if it has ended, that penalised
    token_ids: list[int]


class Beam(Request):
    """One slot of a search. It holds a hypothesis, and only at the end an answer."""

    is_slot_its_answer = False
    score = 0.0
    candidates: Sequence[Hypothesis] = ()  # this one with each of the likeliest next tokens

    @property
    def slots(self) -> int:
        return self.settings.num_beams

    @property
    def penalty(self) -> float:
        return 1  # it applies to log-probabilities here, and in the graph to logits

    def propose(self, most: int) -> list[DraftToken]:
        return []

    def advance(self, prediction: Prediction, drafted: int | None = None) -> None:
        settings = self.settings
        if not self.token_ids:
            self.first_token_at = time.perf_counter()
        count = max(len(settings.end_token_ids) + 1, 2) * settings.num_beams  # so enough go on
        ids, scores = prediction.top_ids, prediction.top_logits - prediction.log_sum_exp
        if settings.repetition_penalty != 1 or count > len(ids):
            scores = prediction.logits() - prediction.log_sum_exp
            scores[[*{*self.prompt.token_ids.tolist(), *self.token_ids}]] *= (
                settings.repetition_penalty
            )
            ids = np.argpartition(-scores, min(count, len(scores) - 1))[:count]
            scores = scores[ids]
        self.candidates = [
            Hypothesis(self.score + score, [token_id])
            for token_id, score in zip(ids[:count].tolist(), scores.tolist(), strict=False)
        ]


class BeamSearch:
    def __init__(self, beams: Sequence[Beam]) -> None:
        self.beams, self._settings = beams, beams[0].settings
        self._ended: list[Hypothesis] = []  # best first
        for beam in beams:
            beam.drafts.give_up()

    def step(self) -> list[tuple[Beam, Beam]]:
        """Extend the hypotheses. Returns each beam whose slot must become a copy of another's."""
        count, length = len(self.beams), len(self.beams[0].token_ids) + 1
        weight = length**self._settings.length_penalty
        ranked = [(each, beam) for beam in self.beams for each in beam.candidates]
        ranked.sort(key=lambda pair: -pair[0].score)
        going: list[tuple[Hypothesis, Beam]] = []
        for rank, ((score, (token_id,)), beam) in enumerate(ranked):
            if len(going) == count or (rank >= count and length == beam.budget):
                break
            token_ids = [*beam.token_ids, token_id]
            if not beam.is_end(token_id) and length < beam.budget:
                going.append((Hypothesis(score, token_ids), beam))
            elif rank < count:
                self._ended.append(Hypothesis(score / weight, token_ids))
        self._ended = sorted(self._ended, key=lambda each: -each.score)[:count]
        is_settled = len(self._ended) == count and (
            not going or going[0][0].score / weight <= self._ended[-1].score
        )
        if is_settled or len(going) < count:
            self._finish()
            return []
        return self._assign(going)

    def _assign(self, going: Sequence[tuple[Hypothesis, Beam]]) -> list[tuple[Beam, Beam]]:
        """A beam's best continuation stays in its slot. Others take those of beams that died."""
        unclaimed = {parent for _, parent in going}
        free, copies = [beam for beam in self.beams if beam not in unclaimed], []
        for hypothesis, parent in going:
            beam = parent if parent in unclaimed else free.pop()
            unclaimed.discard(parent)
            beam.score, beam.token_ids = hypothesis
            if beam is not parent:
                copies.append((beam, parent))
        return copies

    def _finish(self) -> None:
        for index, beam in enumerate(self.beams):
            beam.token_ids = []
            if index >= self._settings.n:
                beam.is_spare = True
                continue
            score, token_ids = self._ended[index]
            for token_id in token_ids:
                if not beam.done:  # a stop string cuts the text, though it did not steer the search
                    beam.append(token_id, score=score)
