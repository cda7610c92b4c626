"""Makes up each stage's probe inputs, and records what a reference backend computes from them."""

from collections.abc import Callable

import numpy as np

from mmexport.export.sample import sample_image
from mmexport.runtime import decoder, tower
from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.manifest import Manifest, Tiles
from mmexport.runtime.media import patches, plan_image
from mmexport.runtime.positions import RotaryAngles
from mmexport.runtime.probes import Call, output_errors, play, save_probe, stage_runner
from mmexport.runtime.runner import Runner

# A first chunk, a chunk with a past, and a decode step: each takes its own path in a kernel.
_DECODER_CALLS = ((decoder.PREFILL, 7), (decoder.PREFILL, 4), (decoder.DECODE, 1))
_MEDIA_ROWS = 3


def record_probes(bundle: Bundle, reference: Callable[[Precision], Backend]) -> Bundle:
    """Outputs are computed in fp32. A 16-bit run then shows how far a correct engine may stray."""
    manifest, precision = bundle.manifest, bundle.manifest.precision
    calls = _tower_calls(manifest)
    for component, stage in bundle.manifest.stages:
        if component is bundle.manifest.decoder:  # real tower rows have the scale that it expects
            calls = _decoder_calls(manifest, calls[0].arrays["media_rows"][0])
        exact = stage_runner(reference(Precision.FP32), bundle, component, stage)
        calls = [
            Call(call.profile, call.arrays | outputs)
            for call, outputs in zip(calls, play(exact, calls), strict=True)
        ]
        save_probe(bundle.folder / stage.probe, calls)
        if precision != Precision.FP32:
            rounded = stage_runner(reference(precision), bundle, component, stage)
            manifest = manifest.with_stage(stage, rounding_error=_worst_error(rounded, calls))
    return Bundle(bundle.folder, manifest)


def _worst_error(runner: Runner, calls: list[Call]) -> float:
    worst = max(
        max(output_errors(outputs, call.arrays).values())
        for call, outputs in zip(calls, play(runner, calls), strict=True)
    )
    if not np.isfinite(worst):  # ONNX Runtime's CPU provider would hide this
        raise non_finite_error(runner.component.name)
    return worst


def _tower_calls(manifest: Manifest) -> list[Call]:
    """One item, as small as the tower takes."""
    spec = manifest.image
    if isinstance(spec, Tiles):
        spec, size = spec.model_copy(update={"split": False}), (spec.tile_size, spec.tile_size)
    else:
        size = (4 * patches.token_edge(spec), 3 * patches.token_edge(spec))
        spec = spec.model_copy(update={"min_pixels": 1, "max_pixels": size[0] * size[1]})
    image = plan_image(spec, sample_image(size))
    # The output's shape is what tells `play` the number of tokens.
    rows = manifest.tower.ports["media_rows"].shape_at({"items": 1, "tokens": image.tokens})
    return [Call(tower.PROFILE, image.tower_inputs() | {"media_rows": np.zeros(rows)})]


def _decoder_calls(manifest: Manifest, tower_rows: Array) -> list[Call]:
    random = np.random.default_rng(0)
    angles = RotaryAngles(manifest.positions.rotary)
    vocabulary = manifest.decoder.ports["logits"].shape_at({"batch": 1})[1]
    calls, past = [], 0
    for profile, rows in _DECODER_CALLS:
        media = tower_rows[: _MEDIA_ROWS if past == 0 else 1]
        merge_index = np.full((1, rows), -1, np.int32)
        if past == 0:
            merge_index[0, 2 : 2 + len(media)] = np.arange(len(media))
        # The axes differ, so that mixing them up changes the result.
        positions = past + np.arange(rows) + np.arange(angles.axis_count)[:, None]
        inputs = {
            "token_ids": random.integers(0, vocabulary, (1, rows), np.int32),
            "media_rows": media,
            "merge_index": merge_index,
            "angles": angles(positions)[None],
            "past_lengths": np.array([past], np.int32),
            "penalties": random.choice(np.array([1, 1.5], np.float32), (1, vocabulary)),
        }
        calls.append(Call(profile, inputs))
        past += rows
    return calls
