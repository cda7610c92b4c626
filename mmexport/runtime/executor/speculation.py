"""Speculative decoding: decides which drafts are worth a wider pass, and runs a decode step.

Costs are fixed shares of a one-token pass, not timings, so that a request always takes the same
passes. Every token is sampled from the decoder's own scores, as it is without drafts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mmexport.runtime.backends.base import HOST
from mmexport.runtime.bundle.contract import ROUTING_MARGIN
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Scheme
from mmexport.runtime.errors import MMExportError, non_finite_error
from mmexport.runtime.executor.request import Request
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.drafts import DraftToken, chances_of

# A drafter that misses still runs once in this many steps, to see whether it has got better.
DRAFTER_RETRY_STEPS = 64


def draft_tokens_for(manifest: Manifest, wanted: int | None) -> int:
    most = manifest.limits.max_draft_tokens
    if wanted and not most and manifest.decoders and manifest.writes_text:
        raise MMExportError(
            f"draft_tokens is {wanted}, and this bundle's decoder scores one token at a time: "
            "build it again from its checkpoint"
        )
    return most if wanted is None else min(wanted, most)


class PassCost(NamedTuple):
    """What a pass costs beyond one token's: for being wider at all, and for each further token."""

    start: float
    token: float

    def of(self, tokens: int) -> float:
        return 1 + self.start * (tokens > 1) + self.token * (tokens - 1)


def pass_cost(decoder: DecoderRunner) -> PassCost:
    """The CPU's figures are from `benchmarks.drafting`. A GPU's are estimates."""
    component, backend = decoder.runner.component, decoder.runner.stages[0].backend
    is_quantized = component.scheme != Scheme.NONE
    if backend.memory is HOST:
        cost = PassCost(0.1, 0.25) if is_quantized else PassCost(0.1, 0.08)
    else:  # ONNX Runtime's kernels for quantised weights are made for one token
        cost = PassCost(0.1, 0.25 if is_quantized and not backend.verifies_batches else 0.02)
    if ROUTING_MARGIN in component.ports:  # each token reads experts of its own
        cost = cost._replace(token=cost.token + 0.3)
    if decoder.is_recurrent:  # states are copied, and tokens before a rejection are taken again
        cost = PassCost(cost.start + 0.05, cost.token * 1.5)
    return cost


class Speculator:
    def __init__(self, decoder: DecoderRunner, draft_tokens: int) -> None:
        self._decoder, self._most = decoder, draft_tokens
        self._cost, self._steps = pass_cost(decoder), 0
        self._guess_cost = 0.0
        if decoder.drafter:
            ours, theirs = (each.runner.component.dimensions for each in (decoder.drafter, decoder))
            self._guess_cost = ours.weights_bytes / theirs.weights_bytes

    def step(self, running: Sequence[Request]) -> None:
        """Add a token or more to every request. `running` is by slot."""
        decoder, slots = self._decoder, range(len(running))
        self._steps += 1
        if len(running) > 1 and not decoder.verifies_batches:
            # A sequence gets a pass of its own if that gives tokens faster than the batch does.
            rate = len(running) / self._cost.of(len(running))
            alone = (range(slot, slot + 1) for slot in slots if not decoder.is_recurrent)
            passes = [self._verify(running, each, rate) for each in alone]
            if (passes and all(passes)) or any(request.done for request in running):
                return
        if self._verify(running, slots, 0):
            return
        predictions = decoder.decode([request.token_ids[-1] for request in running])
        for request, prediction in zip(running, predictions, strict=True):
            self.advance(request, prediction)
        self._guess(running, slots)

    def advance(self, request: Request, prediction: Prediction, drafted: int | None = None) -> None:
        """Give a request its next token. A failure is that request's alone."""
        try:
            if not prediction.finite:
                raise non_finite_error(self._decoder.runner.component.name)
            request.advance(prediction, drafted)
        except BaseException as error:
            request.fail(error)

    def _verify(self, running: Sequence[Request], slots: range, rate: float) -> bool:
        """Run the best pass, unless it is a plain step or gives tokens no faster than `rate`."""
        if not self._most:
            return False
        decoder, requests = self._decoder, running[slots.start : slots.stop]
        widest, behind = (
            min(decoder.most_width(slots), self._most + 1),
            [*map(decoder.behind, slots)],
        )
        drafts = [
            request.propose(widest - late - 1) if widest > late + 1 else []
            for request, late in zip(requests, behind, strict=True)
        ]
        if not any(drafts) and not any(behind):
            return False
        width, own_rate = self._best_width(drafts, behind, widest)
        if own_rate <= rate or (width == 1 and not any(behind)):
            return False
        runs = [
            [request.token_ids[-1], *(each.token_id for each in draft[: max(width - late - 1, 0)])]
            for request, draft, late in zip(requests, drafts, behind, strict=True)
        ]
        scored = decoder.verify(slots, runs, decoder.padded_width(width, widest))
        decoder.keep([*map(self._accept, requests, runs, scored)])
        self._guess(requests, slots)
        return True

    def _best_width(
        self, drafts: Sequence[list[DraftToken]], behind: Sequence[int], widest: int
    ) -> tuple[int, float]:
        """The width that gives the most tokens for its cost, and that ratio."""
        chances = [
            [0.0] * late + [1.0, *chances_of(d)] for d, late in zip(drafts, behind, strict=True)
        ]
        rates = {}
        for width in range(min(max(behind) + 1, widest), widest + 1):
            tokens = len(drafts) * self._decoder.padded_width(width, widest)
            # Catching up gives no token, and must be done all the same.
            rates[width] = max(sum(sum(each[:width]) for each in chances), 1e-9) / self._cost.of(
                tokens
            )
        return max(rates.items(), key=lambda each: each[1])

    def _accept(self, request: Request, run: Sequence[int], scored: Sequence[Prediction]) -> int:
        """Advance a request while its drafts come true. Returns how many tokens it got."""
        request.drafted_tokens += len(run) - 1
        for count, (prediction, drafted) in enumerate(
            zip(scored, [*run[1:], None], strict=False), 1
        ):
            self.advance(request, prediction, drafted)
            if request.done or request.token_ids[-1] != drafted:
                return count
        return len(scored)

    def _guess(self, requests: Sequence[Request], slots: range) -> None:
        """Have the drafter guess on from the last pass, while its guesses pay for themselves."""
        decoder = self._decoder
        if decoder.drafter is None:
            return
        for request in requests:
            request.drafts.forget_guesses()
        # What one more token of each draft must gain, as a share of the step's tokens.
        price = self._guess_cost + self._cost.token * len(requests) / self._cost.of(len(requests))
        widest = decoder.most_width(slots if decoder.verifies_batches else slots[:1])
        rates = [request.drafts.drafter_rate.chance for request in requests]
        pays = sum(rates) / len(rates) > price or not self._steps % DRAFTER_RETRY_STEPS
        if not pays or widest == 1 or any(request.error for request in requests):
            return
        newest = [request.token_ids[-1] for request in requests]
        for _, guesses in zip(
            range(min(self._most, widest - 1)), decoder.guesses(newest), strict=False
        ):
            chances = [
                r.drafts.add_guess(g) * rate
                for r, g, rate in zip(requests, guesses, rates, strict=True)
            ]
            if sum(chances) / len(chances) <= price:
                return
