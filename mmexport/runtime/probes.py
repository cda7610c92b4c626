"""Replaying a component's probe, and judging the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.binding import Binding
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.cache import KVCache
from mmexport.runtime.comparison import (
    Check,
    Verdict,
    judge,
    relative_error,
    row_errors,
    ties_explain,
    tolerance_for,
)
from mmexport.runtime.components import use_of
from mmexport.runtime.decode_step import DECODE, DecodeStep
from mmexport.runtime.probe_file import Call, load_probe
from mmexport.runtime.runner import Runner, axis_sizes

# How near each row came to another choice of experts. It explains differences, and is not judged.
MARGIN = "routing_margin"
_KERNEL_ALLOWANCE = 2  # torch's imitation of ONNX Runtime's integer kernels leaves out the head


def play(runner: Runner, calls: Sequence[Call], cache: KVCache | None = None) -> Iterator[Binding]:
    """Yields each call once it has run, as a request would run it. A cache may be lent."""
    component = runner.component
    if cache is None and component.cache_ports:
        cache = runner.new_cache(1)
    for call in calls:
        inputs = {
            port.name: call.arrays[port.name] for port in component.inputs if not port.is_cache
        }
        sizes = call.axes | axis_sizes(runner.ports, inputs)
        past = inputs["past_lengths"].item() if cache else 0
        if cache and use_of(call.profile) == DECODE:
            least = runner.profiles[call.profile]["window"].min
            step = DecodeStep(
                runner, call.profile, 1, cache.slots(0, 1, max(past, least - 1)), inputs, {}
            )
            for name, values in inputs.items():
                step.inputs[name][...] = values
            step.run()
            yield step.binding
        else:
            rows = {"sequence": sizes["sequence"]} if cache else {}
            binding = runner.binding(runner.profile_for(call.profile, **rows))
            binding.bind(sizes, {}, cache.slots(0, 1, past, sizes["sequence"]) if cache else None)
            binding.run(inputs)
            yield binding


def outputs_of(runner: Runner, binding: Binding) -> dict[str, Array]:
    names = [port.name for port in runner.component.outputs if not port.is_cache]
    return {name: binding.tensors[name].read() for name in names}


def tolerance_of(*runners: Runner) -> float:
    """For a result that passed through all of `runners`."""
    rounding_error = sum(runner.component.export.rounding_error for runner in runners)
    return tolerance_for(runners[-1].dtype.name, rounding_error, sum(map(_input_error, runners)))


def _input_error(runner: Runner) -> float:
    if (quantization := runner.component.export.quantization) is None:
        return 0
    rounds_all = runner.stages[0].backend.rounds_inputs
    return _KERNEL_ALLOWANCE * quantization.kernel_error if rounds_all else quantization.input_error


def replay(runner: Runner, bundle: Bundle, subject: str, cache: KVCache | None = None) -> Check:
    """A failure names the first call that differs, and the stage where that begins."""
    calls = [
        replace(call, profile=name)  # each profile has kernels of its own
        for call in load_probe(bundle.file(runner.component.probe))
        for name in (runner.profiles_for(DECODE) if call.profile == DECODE else [call.profile])
    ]
    tolerance = tolerance_of(runner)
    worst, failure, played = 0.0, None, []
    for call, binding in zip(calls, play(runner, calls, cache), strict=True):
        played.append(outputs := outputs_of(runner, binding))
        for name, error in output_errors(outputs, call.arrays).items():
            worst = max(worst, error)
            if failure is None and (check := judge(subject, error, tolerance)).failed:
                index = _first_to_differ(runner, binding, call.between, tolerance)
                origin = f", from {runner.stages[index].stage.name} on" * (len(runner.stages) > 1)
                detail = f"{name} in {call.profile}{origin}: {check.detail}"
                detail = "; ".join(filter(None, [detail, runner.stages[index].backend.remedy]))
                failure = replace(check, detail=detail, inputs=binding.inputs_of(index))
    # Rounded inputs move a router's scores as much as the coarsest dtype does.
    coarseness = "bfloat16" if _input_error(runner) else runner.dtype.name
    if failure and not _is_near_tie(played, calls, coarseness, tolerance):
        return failure
    check = judge(subject, worst, tolerance)
    if failure:
        return Check(subject, Verdict.NEAR_TIE, f"{check.detail}, in rows where experts nearly tie")
    return check


def _first_to_differ(
    runner: Runner, binding: Binding, between: Mapping[str, Array], tolerance: float
) -> int:
    for index, loaded in enumerate(runner.stages):
        for port in loaded.stage.outputs:
            if port.name in between:
                last_row = binding.tensors[port.name].read()[:, -1]
                if relative_error(last_row, between[port.name]) > tolerance:
                    return index
    return len(runner.stages) - 1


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
