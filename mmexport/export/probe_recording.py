"""Records what a reference backend computes from each stage's probe inputs."""

from collections.abc import Callable

import numpy as np

from mmexport.export.probe_inputs import decoder_calls, tower_calls
from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.probes import (
    MARGIN,
    Call,
    output_errors,
    play,
    save_probe,
    stage_runner,
    state_errors,
)
from mmexport.runtime.runner import Runner


def record_probes(bundle: Bundle, reference: Callable[[Precision], Backend]) -> Bundle:
    """Outputs are computed in fp32. A 16-bit run then shows how far a correct engine may stray."""
    manifest, precision = bundle.manifest, bundle.manifest.precision
    tower_rows = np.empty(0)
    for component, stage in bundle.manifest.stages:
        is_tower = component is bundle.manifest.tower
        calls = (
            tower_calls(manifest) if is_tower else decoder_calls(manifest, component, tower_rows)
        )
        exact = stage_runner(reference(Precision.FP32), bundle, component, stage)
        calls = [
            Call(call.profile, call.arrays | outputs)
            for call, outputs in zip(calls, play(exact, calls), strict=True)
        ]
        save_probe(bundle.folder / stage.probe, calls)
        if is_tower:
            tower_rows = calls[0].arrays["media_rows"][0]
        if precision != Precision.FP32:
            rounded = stage_runner(reference(precision), bundle, component, stage)
            manifest = manifest.with_stage(stage, rounding_error=_rounding_error(rounded, calls))
    return Bundle(bundle.folder, manifest)


def _rounding_error(runner: Runner, calls: list[Call]) -> float:
    played = list(play(runner, calls))
    worst = max(
        max(output_errors(outputs, call.arrays).values())
        for call, outputs in zip(calls, played, strict=True)
    )
    if not np.isfinite(worst):  # ONNX Runtime's CPU provider would hide this
        raise non_finite_error(runner.component.name)
    # The worst row of a routed stage has picked another expert, which is no measure of rounding.
    return float(np.median(state_errors(played, calls))) if MARGIN in runner.ports else worst
