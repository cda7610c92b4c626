"""Probes: a few calls of one stage, stored with the outputs that torch computed for them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Array, Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.comparison import (
    Check,
    Verdict,
    judge,
    relative_error,
    row_errors,
    ties_explain,
    tolerance_for,
)
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Component, Stage, largest_sizes
from mmexport.runtime.runner import Runner, axis_sizes

# How near each row came to another choice of experts. It explains differences, and is not judged.
MARGIN = "routing_margin"


@dataclass(frozen=True)
class Call:
    """Arrays by port name: inputs and, once recorded, outputs. Calls share one cache slot."""

    profile: str
    arrays: dict[str, Array]


def save_probe(path: Path, calls: Sequence[Call]) -> None:
    arrays = {
        f"{index}/{call.profile}/{name}": np.ascontiguousarray(array)
        for index, call in enumerate(calls)
        for name, array in call.arrays.items()
    }
    path.write_bytes(save(arrays))


def load_probe(path: Path) -> list[Call]:
    calls: dict[int, Call] = {}
    try:
        for key, array in load_file(path).items():
            index, profile, name = key.split("/")
            calls.setdefault(int(index), Call(profile, {})).arrays[name] = array
    except (SafetensorError, ValueError) as error:
        raise MMExportError(f"{path} is damaged ({error}): rebuild the bundle") from error
    return [calls[index] for index in sorted(calls)]


def stage_runner(backend: Backend, bundle: Bundle, component: Component, stage: Stage) -> Runner:
    return Runner(backend, bundle, component.model_copy(update={"stages": (stage,)}))


def play(
    runner: Runner, calls: Sequence[Call], cache: Mapping[str, Tensor] | None = None
) -> Iterator[dict[str, Array]]:
    """The outputs of each call, apart from the cache: one slot, which may be lent."""
    (stage,) = runner.component.stages
    one_slot = largest_sizes(runner.component.profiles[calls[0].profile]) | {"batch": 1}
    cache = cache or {
        port.name: runner.memory.allocate(port.shape_at(one_slot), runner.backend.dtype_of(port))
        for port in runner.component.cache_ports
    }
    names = [port.name for port in stage.outputs if not port.updates]
    for call in calls:
        runner.bind(call.profile, axis_sizes(runner.ports, call.arrays), cache)
        inputs = {
            port.name: call.arrays[port.name] for port in stage.inputs if port.name not in cache
        }
        tensors = runner.run(call.profile, inputs)
        yield dict(zip(names, runner.memory.read(*(tensors[n] for n in names)), strict=True))


def _dtype_of(runner: Runner) -> str:
    return runner.backend.dtype_of(runner.ports["media_rows"]).name


def tolerance_of(*runners: Runner) -> float:
    """For a result that passed through all of `runners`."""
    stages = [stage for runner in runners for stage in runner.component.stages]
    return tolerance_for(_dtype_of(runners[-1]), sum(stage.rounding_error for stage in stages))


def replay(
    runner: Runner, bundle: Bundle, subject: str, cache: Mapping[str, Tensor] | None = None
) -> Check:
    """Compares one stage with its probe. A failure names the first call that differs."""
    (stage,) = runner.component.stages
    calls = load_probe(bundle.file(stage.probe))
    tolerance = tolerance_of(runner)
    worst, failure, played = 0.0, None, []
    for call, outputs in zip(calls, play(runner, calls, cache), strict=True):
        played.append(outputs)
        for name, error in output_errors(outputs, call.arrays).items():
            worst = max(worst, error)
            if failure is None and (check := judge(subject, error, tolerance)).failed:
                detail = f"{name} in {call.profile}: {check.detail}"
                failure = replace(check, detail=detail, inputs=runner.last_inputs())
    if failure and not _is_near_tie(played, calls, _dtype_of(runner), tolerance):
        return failure
    check = judge(subject, worst, tolerance)
    if failure:
        return Check(subject, Verdict.NEAR_TIE, f"{check.detail}, in rows where experts nearly tie")
    return check


def _is_near_tie(
    played: Sequence[dict[str, Array]], calls: Sequence[Call], dtype: str, tolerance: float
) -> bool:
    if MARGIN not in calls[0].arrays:
        return False
    margins = np.concatenate([call.arrays[MARGIN][0] for call in calls])
    return ties_explain(state_errors(played, calls), margins, dtype, tolerance)


def state_errors(played: Sequence[dict[str, Array]], calls: Sequence[Call]) -> Array:
    """The error of each row of a routed stage's calls."""
    errors = []
    for outputs, call in zip(played, calls, strict=True):
        by_row = (name for name, array in outputs.items() if array.ndim == 3)
        errors += [np.max([row_errors(outputs[n], call.arrays[n])[0] for n in by_row], axis=0)]
    return np.concatenate(errors)


def output_errors(outputs: dict[str, Array], expected: dict[str, Array]) -> dict[str, float]:
    errors = {
        name: relative_error(actual, expected[name])
        for name, actual in outputs.items()
        if name != MARGIN
    }
    if (logits := expected.get("logits")) is not None:
        # Near-equal logits may swap places, so ids are judged by the logits that they point at.
        picked = np.take_along_axis(logits, outputs["top_ids"] % logits.shape[1], axis=1)
        # These can be near zero by chance, so they are held to the scale of all the logits.
        scale = float(logits.std())
        for name, actual, wanted in (
            ("top_ids", picked, expected["top_logits"]),
            ("top_logits", outputs["top_logits"], expected["top_logits"]),
            ("log_sum_exp", outputs["log_sum_exp"], expected["log_sum_exp"]),
        ):
            errors[name] = relative_error(actual, wanted, scale * wanted.size**0.5)
    return errors
