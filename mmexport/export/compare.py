"""`verify --against`: a bundle beside transformers, stage by stage, on one request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mmexport.export.reference import Reference, Trace
from mmexport.export.verify import backends_to_check
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.comparison import Check, Verdict, judge, relative_error
from mmexport.runtime.decoder import Prediction
from mmexport.runtime.manifest import Source
from mmexport.runtime.messages import Turn
from mmexport.runtime.model import LoadedModel
from mmexport.runtime.probes import tolerance_of
from mmexport.runtime.prompt import Prompt, Prompter
from mmexport.runtime.template import load_tokenizer

PIXEL_TOLERANCE = 1e-5  # far below one level of 255
FEATURE_TOLERANCE = 1e-3  # transformers' fp32 spectrum is noisy in the quietest bins


def compare(
    bundle: Bundle,
    source: Source,
    turns: Sequence[Turn],
    max_new_tokens: int,
    targets: Sequence[Target],
) -> Iterator[Check]:
    """Each stage feeds the next, so a caller should stop at the first that fails."""
    manifest = bundle.manifest
    prompt = Prompter(manifest, load_tokenizer(bundle.file(TOKENIZER_FILE)))(turns)
    new_tokens = min(max_new_tokens, manifest.limits.max_context - len(prompt))
    expected = Reference(source, manifest).trace(turns, new_tokens)
    yield _check_tower_input(prompt, expected, is_audio=manifest.media.audio is not None)
    yield _check_prompt(prompt, expected)
    for target in targets:
        for label, backend in backends_to_check(bundle, target):
            if isinstance(backend, str):
                yield Check(
                    f"tower rows, logits and tokens, {label}", Verdict.NOT_EXECUTED, backend
                )
                continue
            for check in _check_graphs(LoadedModel(bundle, backend), prompt, expected):
                yield replace(check, subject=f"{check.subject}, {label}")


def _check_each_item(
    subject: str, prompt: Prompt, ours: Sequence[Array], theirs: Array, tolerance: float
) -> Check:
    """`ours` has each item's rows, and `theirs` all of them joined. The worst item decides."""
    bounds = np.cumsum([len(rows) for rows in ours])[:-1]
    errors = list(map(relative_error, ours, np.split(theirs, bounds)))
    check = judge(subject, max(errors), tolerance)
    worst = prompt.media[int(np.argmax(errors))]
    return replace(check, inputs=next(worst.tower_batches(1))) if check.failed else check


def _check_tower_input(prompt: Prompt, expected: Trace, is_audio: bool) -> Check:
    name, tolerance = ("features", FEATURE_TOLERANCE) if is_audio else ("pixels", PIXEL_TOLERANCE)
    if expected.tower_input is None:
        return Check(name, Verdict.NOT_EXECUTED, "the request has no media")
    width = expected.tower_input.shape[-1]
    theirs = expected.tower_input.reshape(-1, width)
    ours = [np.concatenate([b[name] for b in item.tower_batches(1)]) for item in prompt.media]
    total = sum(values.size for values in ours)
    if is_audio:  # transformers also prepares a last window that is too short to give a token
        theirs = theirs[: total // width]
    if total != theirs.size:
        detail = f"{total:,} values, transformers has {theirs.size:,}: the resizing differs"
        return Check(name, Verdict.FAILED, detail, next(prompt.media[0].tower_batches(1)))
    rows = [values.reshape(-1, width) for values in ours]
    return _check_each_item(name, prompt, rows, theirs, tolerance)


def _check_prompt(prompt: Prompt, expected: Trace) -> Check:
    ours, theirs = prompt.token_ids, expected.prompt_ids
    if np.array_equal(ours, theirs):
        return Check("prompt", Verdict.PASSED, f"{len(ours):,} ids are equal")
    shared = min(len(ours), len(theirs))
    first = int(np.append(ours[:shared] != theirs[:shared], True).argmax())
    detail = (
        f"from id {first}: {ours[first : first + 4].tolist()}, "
        f"transformers has {theirs[first : first + 4].tolist()}"
    )
    return Check("prompt", Verdict.FAILED, detail, {"token_ids": ours[None]})


def _check_graphs(model: LoadedModel, prompt: Prompt, expected: Trace) -> Iterator[Check]:
    decoder = model.decoder
    tolerance = tolerance_of(model.tower.runner, decoder.runner)
    media = model.tower.encode(prompt.media, require_finite=False)
    if media is None:
        yield Check("tower rows", Verdict.NOT_EXECUTED, "the request has no media")
    else:
        bounds = np.cumsum([item.tokens for item in prompt.media])[:-1]
        rows = np.split(model.memory.read(media)[0], bounds)
        yield _check_each_item("tower rows", prompt, rows, expected.media_rows, tolerance)
    prediction = decoder.prefill(prompt, media)
    logits = judge("logits", relative_error(prediction.logits(), expected.logits[0]), tolerance)
    yield replace(logits, inputs=decoder.runner.last_inputs()) if logits.failed else logits
    yield _check_tokens(model, prediction, expected, tolerance)


def _check_tokens(
    model: LoadedModel, prediction: Prediction, expected: Trace, tolerance: float
) -> Check:
    """Follows transformers' tokens, so that a near tie does not derail the rest."""
    ties = []
    for step, (token, logits) in enumerate(zip(expected.token_ids, expected.logits, strict=True)):
        if step:
            (prediction,) = model.decoder.decode([expected.token_ids[step - 1]])
        ours = int(prediction.top_ids[0])
        margin = logits[token] - logits[ours] if prediction.finite else np.inf
        if margin > tolerance * np.std(logits):
            detail = f"token {step} is {ours}, transformers has {token}, ahead by {margin:.3g}"
            return Check("tokens", Verdict.FAILED, detail, model.decoder.runner.last_inputs())
        if ours != token:
            ties.append(step)
    count = len(expected.token_ids)
    if ties:
        detail = (
            f"{count - len(ties)} of {count} are equal; at {ties} the scores are within rounding"
        )
        return Check("tokens", Verdict.NEAR_TIE, detail)
    return Check("tokens", Verdict.PASSED, f"{count} greedy tokens are equal")
