"""One request's draft tokens, each with the chance that it will be accepted.

They come from a grammar that forces them, from an earlier place in the text that ends as the text
now does, or from the model's own drafter. The chances are learnt from the request itself. A guess
is scored whether or not a pass tried it, so drafting stops and resumes at no cost.
"""

import math
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.vocabulary import Grammar

# The chance at first that a match of 1, 2, 3 and more tokens goes on as it did before.
_MATCH_PRIORS = (0.15, 0.25, 0.35, 0.45, 0.55, 0.6, 0.65, 0.75)
# The same for the drafter's guess, by the fifth that its own probability lies in.
_GUESS_PRIORS = (0.3, 0.4, 0.55, 0.7, 0.9)
_PRIOR_WEIGHT = 3  # in guesses
_MEMORY = 0.95  # a record's weight after each later guess of its kind
_FORCED = 0.99  # a tokenizer may spell the text in another way
_NO_TOKEN = -1


class DraftToken(NamedTuple):
    token_id: int
    chance: float  # if all before it are accepted


class HitRate:
    """How often one kind of guess has lately been right."""

    def __init__(self, prior: float, peers: "_Luck | None" = None) -> None:
        self._prior, self._hits, self._tries, self._peers = prior, 0.0, 0.0, peers

    @property
    def chance(self) -> float:
        prior = self._prior * (self._peers.share if self._peers else 1)
        return (self._hits + _PRIOR_WEIGHT * prior) / (self._tries + _PRIOR_WEIGHT)

    def add(self, is_hit: bool) -> None:
        self._hits, self._tries = _MEMORY * self._hits + is_hit, _MEMORY * self._tries + 1
        if self._peers:
            self._peers.add(is_hit, self._prior)


class _Luck:
    """How far several kinds of guess fall short of their priors. Rare kinds learn from the rest."""

    def __init__(self) -> None:
        self._hits = self._expected = 0.0

    @property
    def share(self) -> float:
        return min((self._hits + 1) / (self._expected + 1), 1)

    def add(self, is_hit: bool, prior: float) -> None:
        self._hits, self._expected = _MEMORY * self._hits + is_hit, _MEMORY * self._expected + prior


class _Guess(NamedTuple):
    token_id: int
    rate: HitRate


class Drafts:
    def __init__(self, prompt: Prompt, room: int) -> None:
        """`room` is the most tokens that the answer may have."""
        text = np.where(prompt.merge_index < 0, prompt.token_ids, _NO_TOKEN)
        self._tokens, self._count = np.pad(text, (0, room)), len(text)
        luck = _Luck()
        self._by_match = [HitRate(prior, luck) for prior in _MATCH_PRIORS]
        self._by_probability = [*map(HitRate, _GUESS_PRIORS)]
        self.drafter_rate = HitRate(0.7)  # of its first guesses
        self._matched: list[_Guess] = []
        self._guessed: list[_Guess] = []

    def add(self, token_id: int) -> None:
        """Take the answer's next token, and score the guesses at it."""
        self._tokens[self._count] = token_id
        self._count += 1
        for guesses in filter(None, (self._matched, self._guessed)):
            guess = guesses.pop(0)
            guess.rate.add(is_hit := guess.token_id == token_id)
            if guesses is self._guessed:
                self.drafter_rate.add(is_hit)
            if not is_hit:
                guesses.clear()

    def forget_guesses(self) -> None:
        self._guessed.clear()

    def add_guess(self, guess: Prediction) -> float:
        """Take the drafter's next guess, and return the chance that all so far are right."""
        if not guess.finite:
            return 0
        probability, rates = math.exp(guess.top_logits[0] - guess.log_sum_exp), self._by_probability
        rate = rates[min(int(probability * len(rates)), len(rates) - 1)]
        self._guessed.append(_Guess(int(guess.top_ids[0]), rate))
        return math.prod(each.rate.chance for each in self._guessed)

    def propose(self, most: int, grammar: Grammar | None) -> list[DraftToken]:
        """The likeliest draft, of up to `most` tokens that the grammar allows."""
        forced = grammar.forced()[:most] if grammar else []
        self._tokens[self._count : self._count + len(forced)] = forced
        matched = self._after_match(self._count + len(forced), most - len(forced))
        self._matched = [] if forced else matched
        start = [DraftToken(each, _FORCED) for each in forced]
        drafts = [
            before + [DraftToken(each.token_id, each.rate.chance) for each in guesses]
            for before, guesses in ((start, matched), ([], self._guessed[:most]))
        ]
        if grammar:
            drafts = [each[: grammar.count_allowed([t.token_id for t in each])] for each in drafts]
        return max(drafts, key=lambda draft: sum(chances_of(draft)))

    def _after_match(self, count: int, most: int) -> list[_Guess]:
        """What followed the longest earlier match of the text up to `count`, or the latest such."""
        tokens, longest = self._tokens, len(self._by_match)
        ends, length = np.flatnonzero(tokens[: count - 1] == tokens[count - 1]), 1
        if not most or not len(ends):
            return []
        while length < longest:
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[count - 1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        following = tokens[ends[-1] + 1 : count][:most].tolist()
        following = (following * most)[:most]  # a match that runs into the end has a period
        if _NO_TOKEN in following:
            del following[following.index(_NO_TOKEN) :]
        return [
            _Guess(token_id, self._by_match[min(length + index, longest) - 1])
            for index, token_id in enumerate(following)
        ]


def chances_of(draft: list[DraftToken]) -> list[float]:
    """The chance that each token is accepted, together with those before it."""
    return [*accumulate((each.chance for each in draft), mul)]
