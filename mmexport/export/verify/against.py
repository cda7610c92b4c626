"""`verify --against`: compares a bundle with transformers on one request, step by step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmexport.export.verify.probes import placements_to_check
from mmexport.export.verify.reference import Reference, Trace
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest, Source
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.control_tokens import tokenizer_of
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.inputs.prompt import Prompt, PromptBuilder, media_and_prompt
from mmexport.runtime.media.processors.audio import ChunkedAudio
from mmexport.runtime.media.processors.base import PlannedMedia
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.runners.probe import tolerance_of
from mmexport.runtime.runners.tolerances import (
    GREATEST_TOLERANCE,
    Check,
    Verdict,
    judge,
    relative_error,
)
from mmexport.runtime.utils import Array

PIXEL_TOLERANCE = 1e-5  # far below one level of 255
FEATURE_TOLERANCE = 1e-3  # transformers' fp32 spectrum is noisy in the quietest bins

Media = Sequence[PlannedMedia]


def compare(
    bundle: Bundle,
    source: Source,
    turns: Sequence[Turn],
    max_new_tokens: int,
    targets: Sequence[Target],
) -> Iterator[Check]:
    """Yield checks in pipeline order. Errors carry forward, so stop at the first failure."""
    manifest = bundle.manifest
    builder = None
    if manifest.decoders:
        builder = PromptBuilder(manifest, tokenizer_of(bundle))
    media, prompt = media_and_prompt(manifest, turns, builder)
    new_tokens = min(max_new_tokens, manifest.limits.max_context - len(prompt)) if prompt else 1
    expected = Reference(as_built(source, manifest.source), manifest).trace(turns, new_tokens)
    yield _check_tower_input(media, expected, is_audio=manifest.media.audio is not None)
    if prompt is not None:
        yield _check_prompt(prompt, expected)
    for pair in dict.fromkeys(_pair_with(manifest, target) for target in targets):
        for label, placement in placements_to_check(bundle, *pair):
            if isinstance(placement, str):
                subject = "tower rows, logits and tokens" if prompt else "tower rows"
                yield Check(f"{subject}, {label}", Verdict.NOT_EXECUTED, placement)
                continue
            for check in check_graphs(Executor(bundle, placement), media, prompt, expected):
                yield replace(check, subject=f"{check.subject}, {label}")


def as_built(source: Source, built: Source) -> Source:
    """Where `source` names what the bundle was built from, take the same commits and adapters."""
    commits = {name.partition("@")[0]: name for name in built.loras if not Path(name).is_absolute()}
    loras = [commits.get(name, name) for name in source.loras]
    if built.model not in (source.model, str(Path(source.model).expanduser().resolve())):
        return source.with_loras(loras)
    pinned = Source(model=source.model, revision=source.revision or built.revision)
    return pinned.with_loras(loras or built.loras)


def _pair_with(manifest: Manifest, target: Target) -> tuple[Target, Target | None]:
    """The tower's and decoder's targets. A component that lacks `target` uses its fastest."""
    tower, *decoders = (
        target if target in each.targets else each.built_targets[0] for each in manifest.components
    )
    return tower, decoders[0] if decoders else None


def _check_each_item(
    subject: str, media: Media, ours: Sequence[Array], theirs: Array, tolerance: float
) -> Check:
    """Judge the worst media item. `ours` has an array per item, and `theirs` has them joined."""
    bounds = np.cumsum([len(rows) for rows in ours])[:-1]
    errors = list(map(relative_error, ours, np.split(theirs, bounds)))
    check = judge(subject, max(errors), tolerance)
    worst = media[int(np.argmax(errors))]
    return replace(check, inputs=next(worst.tower_batches(1))) if check.failed else check


def _check_tower_input(media: Media, expected: Trace, is_audio: bool) -> Check:
    name, tolerance = ("features", FEATURE_TOLERANCE) if is_audio else ("pixels", PIXEL_TOLERANCE)
    if expected.tower_input is None:
        return Check(name, Verdict.NOT_EXECUTED, "the request has no media")
    if isinstance(media[0], ChunkedAudio):  # transformers leaves its chunks side by side
        chunks = [b[name] for item in media for b in item.tower_batches(1)]
        joined = np.hstack([chunk for batch in chunks for chunk in batch[0]])
        return judge(name, relative_error(joined, expected.tower_input[0]), tolerance)
    width = expected.tower_input.shape[-1]
    theirs = expected.tower_input.reshape(-1, width)
    ours = [np.concatenate([b[name] for b in item.tower_batches(1)]) for item in media]
    total = sum(values.size for values in ours)
    if is_audio:  # transformers also prepares a last window that is too short to give a token
        theirs = theirs[: total // width]
    if total != theirs.size:
        detail = f"{total:,} values, transformers has {theirs.size:,}: the resizing differs"
        return Check(name, Verdict.FAILED, detail, next(media[0].tower_batches(1)))
    rows = [values.reshape(-1, width) for values in ours]
    return _check_each_item(name, media, rows, theirs, tolerance)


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


def check_graphs(
    model: Executor, media: Media, prompt: Prompt | None, expected: Trace
) -> Iterator[Check]:
    """Compare the tower's embeddings, the first logits and the greedy tokens with `expected`."""
    tolerance = tolerance_of(model.tower.runner, *([model.decoder.runner] if prompt else []))
    # Our own quantisation differs by design. An import is compared with its own restored weights.
    if any(c.export.quantization and not c.is_imported for c in model.manifest.components):
        tolerance = GREATEST_TOLERANCE
    encoded = model.tower.encode(media, require_finite=False)
    if encoded is None:
        yield Check("tower rows", Verdict.NOT_EXECUTED, "the request has no media")
    else:
        rows = np.split(encoded.read(), np.cumsum([item.tokens for item in media])[:-1])
        yield _check_each_item("tower rows", media, rows, expected.media_rows, tolerance)
    if prompt is None:
        return
    decoder = model.decoder
    prediction = decoder.prefill(prompt, encoded)
    logits = judge("logits", relative_error(prediction.logits(), expected.logits[0]), tolerance)
    yield replace(logits, inputs=decoder.last_binding.inputs_of(0)) if logits.failed else logits
    yield _check_tokens(model, prediction, expected, tolerance)


def _check_tokens(
    model: Executor, prediction: Prediction, expected: Trace, tolerance: float
) -> Check:
    """Compare greedy tokens, feeding back transformers' own so a near tie cannot derail them."""
    ties = []
    for step, (token, logits) in enumerate(zip(expected.token_ids, expected.logits, strict=True)):
        if step:
            (prediction,) = model.decoder.decode([expected.token_ids[step - 1]])
        ours = int(prediction.top_ids[0])
        margin = logits[token] - logits[ours] if prediction.finite else np.inf
        if margin > tolerance * np.std(logits):
            detail = f"token {step} is {ours}, transformers has {token}, ahead by {margin:.3g}"
            return Check("tokens", Verdict.FAILED, detail, model.decoder.last_binding.inputs_of(0))
        if ours != token:
            ties.append(step)
    count = len(expected.token_ids)
    if ties:
        detail = (
            f"{count - len(ties)} of {count} are equal; at {ties} the scores are within rounding"
        )
        return Check("tokens", Verdict.NEAR_TIE, detail)
    return Check("tokens", Verdict.PASSED, f"{count} greedy tokens are equal")
