"""A GPU's results beside the CPU bundle's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.probe import tolerance_of
from mmexport.runtime.runners.tolerances import Check, Verdict, judge, relative_error
from mmexport.runtime.utils import Array


class Expected(NamedTuple):
    """Greedy decoding, which goes on past an end token."""

    media_rows: Array
    logits: Array  # [tokens, vocabulary]

    @property
    def token_ids(self) -> list[int]:
        return self.logits.argmax(axis=1).tolist()


def record(model: Executor, prompt: Prompt, tokens: int) -> Expected:
    rows = model.tower.encode(prompt.media)
    logits = [model.decoder.prefill(prompt, rows).logits().copy()]
    while len(logits) < tokens:
        (prediction,) = model.decoder.decode([int(logits[-1].argmax())])
        logits.append(prediction.logits().copy())
    model.decoder.release(0)
    return Expected(rows.read(), np.stack(logits))


def check_graphs(
    model: Executor, prompt: Prompt, expected: Expected, batches: Sequence[int]
) -> Iterator[Check]:
    tolerance = _tolerance(model)
    rows = model.tower.encode(prompt.media, require_finite=False)
    yield judge("tower rows", relative_error(rows.read(), expected.media_rows), tolerance)
    for batch in batches:
        errors, picks = [], []
        for step, logits, token in _follow(model.decoder, prompt, rows, expected.token_ids, batch):
            errors.append(relative_error(logits, expected.logits[step]))
            picks.append((step, token))
        yield judge(f"logits, batch {batch}", max(errors), tolerance)
        yield _check_tokens(f"tokens, batch {batch}", picks, expected, tolerance)


def check_answer(model: Executor, token_ids: Sequence[int], expected: Expected) -> Check:
    """Up to its first other token, after which the two have different contexts."""
    same = [ours == theirs for ours, theirs in zip(token_ids, expected.token_ids, strict=False)]
    comparable = token_ids[: [*same, False].index(False) + 1]
    return _check_tokens("answer", list(enumerate(comparable)), expected, _tolerance(model))


def _tolerance(model: Executor) -> float:
    return tolerance_of(model.tower.runner, model.decoder.runner)


def _follow(
    decoder: DecoderRunner, prompt: Prompt, rows: Tensor, token_ids: Sequence[int], batch: int
) -> Iterator[tuple[int, Array, int]]:
    """Feeds `token_ids` to each slot, and yields every row's step, logits and best token.

    Slots start a step apart, so that a row that reads another's cache shows.
    """
    steps: list[int] = []  # by slot
    while not steps or steps[0] < len(token_ids) - 1:
        if len(steps) < batch:
            prediction = decoder.prefill(prompt, rows)
            steps.append(0)
            yield 0, prediction.logits(), int(prediction.top_ids[0])
        predictions = decoder.decode([token_ids[step] for step in steps])
        steps = [step + 1 for step in steps]
        for step, prediction in zip(steps, predictions, strict=True):
            yield step, prediction.logits(), int(prediction.top_ids[0])
    for slot in reversed(range(len(steps))):
        decoder.release(slot, tainted=True)


def _check_tokens(
    subject: str, picks: Sequence[tuple[int, int]], expected: Expected, tolerance: float
) -> Check:
    """`picks` has steps and their tokens. A near tie is judged as `mmexport verify` does."""
    wanted = expected.token_ids
    others = [(step, token) for step, token in picks if token != wanted[step]]
    for step, token in others:
        logits = expected.logits[step]
        margin = logits.max() - logits[token] if 0 <= token < len(logits) else np.inf
        if margin > tolerance * logits.std():
            detail = f"token {step} is {token}, the CPU has {wanted[step]}, ahead by {margin:.3g}"
            return Check(subject, Verdict.FAILED, detail)
    if not others:
        return Check(subject, Verdict.PASSED, f"{len(picks):,} greedy tokens are equal")
    equal, ties = len(picks) - len(others), sorted({step for step, _ in others})
    detail = f"{equal:,} of {len(picks):,} are equal; at {ties} the scores are within rounding"
    return Check(subject, Verdict.NEAR_TIE, detail)
