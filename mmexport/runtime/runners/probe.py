"""Probes: a few stored calls of a component, which a backend must reproduce to be trusted."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mmexport.runtime import __version__
from mmexport.runtime.adapters.loaded import NO_ADAPTER
from mmexport.runtime.backends.base import HOST, Backend
from mmexport.runtime.bundle.adapters import ADAPTER_PORTS, MASK_PORTS
from mmexport.runtime.bundle.components import Component, use_of
from mmexport.runtime.bundle.contract import DECODE, PREFILL, ROUTING_MARGIN, TOKEN_MASK, VERIFY
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.disk_cache import DiskCacheEntry
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.runners.component import Binding, ComponentRunner, axis_sizes
from mmexport.runtime.runners.kv_cache import KVCache
from mmexport.runtime.runners.step import DecodeStep
from mmexport.runtime.runners.tolerances import (
    LEAST_TOLERANCES,
    TIE_MARGINS,
    Check,
    Verdict,
    judge,
    relative_error,
    row_errors,
    ties_explain,
    tolerance_for,
)
from mmexport.runtime.utils import Array, stamp_of

_KERNEL_ALLOWANCE = 2  # torch's imitation of ONNX Runtime's integer kernels omits the LM head


@dataclass(frozen=True)
class ProbeCall:
    """One recorded run of a component. Calls share one slot, so their order matters."""

    profile: str
    arrays: dict[str, Array] = field(default_factory=dict)  # inputs and outputs, by port name
    axes: dict[str, int] = field(default_factory=dict)  # sizes that no input shows
    # The last token's hidden state after each layer, by the port of a stage that would end there.
    between: dict[str, Array] = field(default_factory=dict)


def save_probe(path: Path, calls: Sequence[ProbeCall]) -> None:
    arrays = {
        f"{index}/{call.profile}/{part}/{name}": np.ascontiguousarray(values)
        for index, call in enumerate(calls)
        for part in ("arrays", "axes", "between")
        for name, values in getattr(call, part).items()
    }
    path.write_bytes(save(arrays))


def load_probe(path: Path) -> list[ProbeCall]:
    calls: dict[int, ProbeCall] = {}
    try:
        for key, array in load_file(path).items():
            index, profile, part, name = key.split("/")
            call = calls.setdefault(int(index), ProbeCall(profile))
            getattr(call, part)[name] = array.item() if part == "axes" else array
    except (SafetensorError, ValueError) as error:
        raise MMExportError(f"{path} is damaged ({error}): rebuild the bundle") from error
    return [calls[index] for index in sorted(calls)]


def that_fit(calls: Sequence[ProbeCall], component: Component) -> list[ProbeCall]:
    """Leaves out a chunk that is longer than a bundle's context, which a rebuild may lower."""
    if PREFILL not in component.profiles:
        return list(calls)
    most = component.profiles[PREFILL]["sequence"].max
    return [call for call in calls if call.arrays["merge_index"].shape[1] <= most]


def _in_every_profile(runner: ComponentRunner, calls: Sequence[ProbeCall]) -> Iterator[ProbeCall]:
    """Each decode profile has kernels of its own, so it repeats each run of steps."""
    fitting = that_fit(calls, runner.component)
    for are_steps, group in groupby(fitting, lambda call: call.profile in (DECODE, VERIFY)):
        for name, call in product(runner.profiles_for(DECODE) if are_steps else [""], group):
            yield replace(call, profile=name) if call.profile == DECODE else call


def run_probe(
    runner: ComponentRunner, calls: Sequence[ProbeCall], cache: KVCache | None = None
) -> Iterator[Binding]:
    """Run each call as a request would, and yield its binding. Uses `cache` if given."""
    component = runner.component
    if cache is None and component.cache_ports:
        cache = runner.new_cache(1)
    decoded = -1  # the sequence's length after the last call, if that was a decode step
    for call in calls:
        inputs = {
            port.name: call.arrays[port.name]
            for port in component.inputs
            if not port.is_in_slot and not port.name.startswith((ADAPTER_PORTS, MASK_PORTS))
        } | runner.adapters.masks([NO_ADAPTER])
        sizes = call.axes | axis_sizes(runner.ports, inputs)
        past = inputs["past_lengths"].item() if cache else 0
        if cache and not past:
            cache.prefill_states.zero(0)
        if cache and use_of(call.profile) in (DECODE, VERIFY):
            least = runner.profiles[call.profile]["window"].min
            slots = cache.decoding(1, max(past, least - 1), sizes["sequence"])
            step = DecodeStep(runner, call.profile, sizes, slots, inputs, {})
            for name, values in inputs.items():
                step.inputs[name][...] = values
            before = cache.states.like(1)
            before.fill(0, cache.states if past == decoded else cache.prefill_states)
            for _ in range(1 if runner.last_memory is HOST else 2):  # the second is the capture's
                cache.states.fill(0, before)
                step.run()
            decoded = past + round(inputs.get(TOKEN_MASK, np.ones(sizes["sequence"])).sum())
            yield step.binding
        else:
            rows = {"sequence": sizes["sequence"]} if cache else {}
            binding = runner.binding(runner.profile_for(call.profile, **rows))
            binding.bind(sizes, {}, cache.prefilling(0, past, sizes["sequence"]) if cache else None)
            binding.run(inputs)
            decoded = -1
            yield binding


def outputs_of(runner: ComponentRunner, binding: Binding) -> dict[str, Array]:
    names = [port.name for port in runner.component.outputs if not port.is_in_slot]
    return {name: binding.tensors[name].read() for name in names}


def tolerance_of(*runners: ComponentRunner) -> float:
    """The tolerance for a result that passed through all of `runners`."""
    rounding_error = sum(runner.component.export.rounding_error for runner in runners)
    return tolerance_for(runners[-1].dtype.name, rounding_error, sum(map(_input_error, runners)))


def _input_error(runner: ComponentRunner) -> float:
    if (quantization := runner.component.export.quantization) is None:
        return 0
    rounds_all = runner.stages[0].backend.rounds_inputs
    return _KERNEL_ALLOWANCE * quantization.kernel_error if rounds_all else quantization.input_error


def check_probe(
    runner: ComponentRunner,
    bundle: Bundle,
    subject: str,
    cache: KVCache | None = None,
    recorded: Sequence[ProbeCall] = (),
) -> Check:
    """Run and judge a probe. A failure names the first call and stage that differ."""
    calls = list(
        _in_every_profile(runner, recorded or load_probe(bundle.file(runner.component.probe)))
    )
    tolerance = tolerance_of(runner)
    worst, failure, played = 0.0, None, []
    for call, binding in zip(calls, run_probe(runner, calls, cache), strict=True):
        played.append(outputs := outputs_of(runner, binding))
        for name, error in output_errors(outputs, call.arrays).items():
            worst = max(worst, error)
            if failure is None and (check := judge(subject, error, tolerance)).failed:
                index = _first_to_differ(runner, binding, call.between, tolerance)
                origin = (
                    f", from {runner.stages[index].stage.name} on" if len(runner.stages) > 1 else ""
                )
                detail = f"{name} in {call.profile}{origin}: {check.detail}"
                detail = "; ".join(filter(None, [detail, runner.stages[index].backend.remedy]))
                failure = replace(check, detail=detail, inputs=binding.inputs_of(index))
    # Quantised activations move a router's scores as much as the coarsest dtype does.
    coarseness = "bfloat16" if _input_error(runner) else runner.dtype.name
    if failure and not _is_near_tie(played, calls, coarseness, tolerance):
        return failure
    check = judge(subject, worst, tolerance)
    if failure:
        return Check(subject, Verdict.NEAR_TIE, f"{check.detail}, in rows where experts nearly tie")
    return check


def _first_to_differ(
    runner: ComponentRunner, binding: Binding, between: Mapping[str, Array], tolerance: float
) -> int:
    for index, loaded in enumerate(runner.stages):
        for port in loaded.stage.outputs:
            if port.name in between:
                last_row = binding.tensors[port.name].read()[:, -1]
                if relative_error(last_row, between[port.name]) > tolerance:
                    return index
    return len(runner.stages) - 1


def _is_near_tie(
    played: Sequence[dict[str, Array]], calls: Sequence[ProbeCall], dtype: str, tolerance: float
) -> bool:
    if ROUTING_MARGIN not in calls[0].arrays:
        return False
    if "logits" in calls[0].arrays:
        return _ties_explain_logits(played, calls, dtype, tolerance)
    margins = np.concatenate([call.arrays[ROUTING_MARGIN][0] for call in calls])
    return ties_explain(
        state_errors(played, calls), np.minimum.accumulate(margins), dtype, tolerance
    )


def _ties_explain_logits(
    played: Sequence[dict[str, Array]], calls: Sequence[ProbeCall], dtype: str, tolerance: float
) -> bool:
    """A call shows only its last token. A fault spoils every call of some kind, and ties do not."""
    least, close, kind = 1.0, dict[tuple[str, bool], bool](), ("", False)
    # A router's scores are as far off as the logits are, which may be far more than the dtype says.
    tie = TIE_MARGINS[dtype] + (tolerance if dtype != "float32" else 0)
    for call, error in zip(calls, state_errors(played, calls), strict=True):
        is_continued = bool(call.arrays["past_lengths"].item())
        least = min(least if is_continued else 1, float(call.arrays[ROUTING_MARGIN].min()))
        if not (error <= tolerance or (least < tie and np.isfinite(error))):
            return False
        kind = call.profile, is_continued and call.profile == kind[0]
        close[kind] = close.get(kind, False) or error <= max(tolerance, *LEAST_TOLERANCES.values())
    return all(close.values())


def state_errors(played: Sequence[dict[str, Array]], calls: Sequence[ProbeCall]) -> Array:
    """The largest error of each token that the calls show, for a component with routed experts."""
    if "logits" in calls[0].arrays:
        pairs = zip(played, calls, strict=True)
        return np.array([max(output_errors(each, call.arrays).values()) for each, call in pairs])
    errors = []
    for outputs, call in zip(played, calls, strict=True):
        by_row = (name for name, array in outputs.items() if array.ndim == 3)
        errors += [np.max([row_errors(outputs[n], call.arrays[n])[0] for n in by_row], axis=0)]
    return np.concatenate(errors)


def output_errors(outputs: dict[str, Array], expected: dict[str, Array]) -> dict[str, float]:
    errors = {
        name: relative_error(actual, expected[name])
        for name, actual in outputs.items()
        if name != ROUTING_MARGIN
    }
    if (logits := expected.get("logits")) is not None:
        # Near-equal logits may swap places, so ids are judged by the logits that they point at.
        picked = np.take_along_axis(logits, outputs["top_ids"] % logits.shape[1], axis=1)
        # These outputs can be near zero by chance, so errors are relative to the logits' spread.
        scale = float(logits.std())
        for name, actual, wanted in (
            ("top_ids", picked, expected["top_logits"]),
            ("top_logits", outputs["top_logits"], expected["top_logits"]),
            ("log_sum_exp", outputs["log_sum_exp"], expected["log_sum_exp"]),
        ):
            errors[name] = relative_error(actual, wanted, scale * wanted.size**0.5)
    return errors


def require_probe(runner: ComponentRunner, bundle: Bundle, cache: KVCache | None = None) -> None:
    """Replay a probe, unless the build is sure to have checked the kernels that run here."""
    if (is_on_cpu := runner.last_memory is HOST) and not runner.stages[0].stage.kernel_graph:
        return
    subject = f"{runner.component.name} probe"
    backends = [loaded.backend for loaded in runner.stages]
    check = cached_check(
        bundle,
        runner.component,
        backends,
        subject,
        lambda: check_probe(runner, bundle, subject, cache),
    )
    if check.failed:
        raise MMExportError(
            f"this bundle gives wrong results on this {'CPU' if is_on_cpu else 'GPU'}, so it will "
            f"not answer: {check}"
        )


def cached_check(
    bundle: Bundle,
    component: Component,
    backends: Sequence[Backend],
    subject: str,
    run_check: Callable[[], Check],
) -> Check:
    """Run a check, unless the disk cache shows that it passed with these files and backends."""
    stages = backends[0].stages_of(component)
    small = [component.probe, *(stage.graph for stage in stages)]
    large = [component.weights, *(name for stage in stages for name in stage.files[1:])]
    memo = DiskCacheEntry(
        "proofs",
        __version__,
        [backend.identity_for(component) for backend in backends],
        (component.profiles, component.export, stages),
        [hashlib.sha256(bundle.file(name).read_bytes()).digest() for name in small],
        # Engines hold their own weights, so a device may have dropped that file.
        [stamp_of(path) for name in large if (path := bundle.folder / name).exists()],
    )
    verdict, _, detail = memo.read().decode(errors="replace").partition("\n")
    if verdict in (Verdict.PASSED, Verdict.NEAR_TIE):
        return Check(subject, Verdict(verdict), f"{detail}; checked before, and unchanged")
    check = run_check()
    if not check.failed:
        memo.write(f"{check.verdict}\n{check.detail}".encode())
    return check
