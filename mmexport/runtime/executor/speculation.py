"""Speculative decoding: decides which drafts are worth a wider pass, and runs a decode step.

Costs are fixed shares of a one-token pass, not timings, so that a request always takes the same
passes. Every token is sampled from the decoder's own scores, as it is without drafts.
"""

from collections.abc import Sequence
from itertools import islice
from operator import mul
from statistics import fmean
from typing import NamedTuple

from mmexport.runtime.backends.base import HOST, Backend, magnifies_differences
from mmexport.runtime.bundle.contract import ROUTING_MARGIN
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Scheme
from mmexport.runtime.errors import MMExportError, non_finite_error
from mmexport.runtime.executor.request import Request
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.drafts import Drafts, DraftToken, chances_of

# A drafter that misses still runs once in this many steps, to see whether it has got better.
DRAFTER_RETRY_STEPS = 64


def draft_tokens_for(manifest: Manifest, backends: Sequence[Backend], wanted: int | None) -> int:
    """The most draft tokens in a pass, for a decoder on `backends`."""
    most = manifest.limits.max_draft_tokens
    if not backends or not manifest.writes_text:
        return 0
    if wanted and not most:
        raise MMExportError(
            f"draft_tokens is {wanted}, and this bundle's decoder scores one token at a time: "
            "build it again from its checkpoint"
        )
    if wanted is not None:
        return wanted
    return 0 if magnifies_differences(manifest.decoder, backends[0]) else most


class PassCost(NamedTuple):
    """What a pass costs beyond one token's: for being wider at all, and for each further token."""

    start: float
    token: float

    def of(self, tokens: int) -> float:
        return 1 + self.start * (tokens > 1) + self.token * (tokens - 1)


def pass_cost(decoder: DecoderRunner) -> PassCost:
    """The CPU's figures are from `benchmarks.drafting`. A GPU's are estimates."""
    component, loaded = decoder.runner.component, decoder.runner.stages[0]
    is_quantized = component.scheme != Scheme.NONE
    if loaded.backend.is_batch_invariant(component):  # our own CPU kernels
        cost = PassCost(0.03, 0.07 if is_quantized else 0.04)
    elif loaded.backend.memory is HOST:
        # A float decoder's start is 0.15. The margin keeps free text from taking long shots.
        cost = PassCost(0.05, 0.12) if is_quantized else PassCost(0.25, 0.07)
    else:  # ONNX Runtime's kernels for quantised weights are made for one token
        cost = PassCost(0.1, 0.25 if is_quantized and not loaded.stage.engine else 0.02)
    if ROUTING_MARGIN in component.ports:  # each token reads experts of its own
        cost = cost._replace(token=cost.token + 0.3)
    if decoder.is_recurrent:  # states are copied, and tokens before a rejection are taken again
        cost = PassCost(cost.start + 0.05, cost.token * 1.5)
    return cost


def guess_cost(decoder: DecoderRunner) -> float:
    """What a run of the drafter costs, as a share of a one-token pass."""
    if decoder.drafter is None:
        return 0
    ours, theirs = (each.runner.component.dimensions for each in (decoder.drafter, decoder))
    return ours.weights_bytes / theirs.weights_bytes


class Speculator:
    def __init__(self, decoder: DecoderRunner, draft_tokens: int) -> None:
        self._decoder, self._most = decoder, draft_tokens
        self._cost, self._steps = pass_cost(decoder), 0
        self._guess_cost = guess_cost(decoder)

    def step(self, requests: Sequence[Request]) -> None:
        """Run one pass for the requests that are decoding, which are listed by slot."""
        decoder, self._steps = self._decoder, self._steps + 1
        runs, width = self._plan(requests) if self._most else ([], 1)
        if runs:
            scored = decoder.verify(runs, width)
            decoder.keep([*map(self._accept, requests, runs, scored)])
        else:
            predictions = decoder.decode([request.token_ids[-1] for request in requests])
            for request, prediction in zip(requests, predictions, strict=True):
                self.advance(request, prediction)
        if decoder.drafter:
            self._guess(requests)

    def advance(self, request: Request, prediction: Prediction, drafted: int | None = None) -> None:
        """Give a request its next token. A failure is that request's alone."""
        try:
            if not prediction.finite:
                raise non_finite_error(self._decoder.runner.component.name)
            request.advance(prediction, drafted)
        except BaseException as error:
            request.fail(error)

    def _plan(self, requests: Sequence[Request]) -> tuple[list[list[int]], int]:
        """Each request's newest token and drafts, and the pass's width. None for a plain step."""
        decoder, behind = self._decoder, self._decoder.behind
        widest = min(decoder.most_width, self._most + 1)
        drafts = [
            request.propose(widest - late - 1) if widest > late + 1 else []
            for request, late in zip(requests, behind, strict=True)
        ]
        width = self._best_width(drafts, behind, widest) if any(drafts) or any(behind) else 1
        if width == 1 and not any(behind):
            return [], 1
        width = decoder.padded_width(width, widest)
        return [
            [request.token_ids[-1], *(each.token_id for each in draft[: max(width - late - 1, 0)])]
            for request, draft, late in zip(requests, drafts, behind, strict=True)
        ], width

    def _best_width(
        self, drafts: Sequence[list[DraftToken]], behind: Sequence[int], widest: int
    ) -> int:
        """The width that gives the most tokens for its cost, among those that let all catch up."""
        chances = [
            [0.0] * late + [1.0, *chances_of(draft)]
            for draft, late in zip(drafts, behind, strict=True)
        ]

        def rate(width: int) -> float:
            tokens = len(drafts) * self._decoder.padded_width(width, widest)
            return sum(sum(each[:width]) for each in chances) / self._cost.of(tokens)

        return max(range(min(max(behind) + 1, widest), widest + 1), key=rate)

    def _accept(self, request: Request, run: Sequence[int], scored: Sequence[Prediction]) -> int:
        """Advance a request while its drafts come true. Returns how many tokens it got."""
        request.drafted_tokens += len(run) - 1
        for count, prediction in enumerate(scored, 1):
            drafted = run[count] if count < len(run) else None
            self.advance(request, prediction, drafted)
            if request.done or request.token_ids[-1] != drafted:
                return count
        return 0

    def _guess(self, requests: Sequence[Request]) -> None:
        """Have the drafter guess on from the last pass, while its guesses pay for themselves."""
        decoder, count = self._decoder, len(requests)
        for request in requests:
            request.drafts.forget_guesses()
        # The mean chance at which one more guess for each request is worth making and verifying.
        price = self._guess_cost + self._cost.token * count / self._cost.of(count)
        rates = [request.drafts.drafter_rate.chance for request in requests]
        if fmean(rates) <= price and self._steps % DRAFTER_RETRY_STEPS:
            return
        guesses = decoder.guesses([request.token_ids[-1] for request in requests])
        for each in islice(guesses, min(self._most, decoder.most_width - 1)):
            chances = map(Drafts.add_guess, (request.drafts for request in requests), each)
            if fmean(map(mul, chances, rates)) <= price:
                return
