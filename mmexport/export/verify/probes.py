"""Checks a bundle's files, replays its probes on each target, and reports the results."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from mmexport.runtime.backends.availability import unusable_reason
from mmexport.runtime.backends.base import Backend
from mmexport.runtime.backends.selection import Placement, place
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.folder import TOKENIZER_FILE, Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError, install_hint
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.probe import cached_check, check_probe
from mmexport.runtime.runners.tolerances import Check, Verdict
from mmexport.runtime.utils import Array


def built_targets(bundle: Bundle, wanted: Target | None) -> list[Target]:
    """The wanted target alone, or else all of the bundle's, fastest first."""
    built = bundle.manifest.targets
    if targets := [target for target in built if wanted in (None, target)]:
        return targets
    raise MMExportError(f"this bundle was built for {', '.join(built)}, not {wanted}")


def require_executable(bundle: Bundle, target: Target) -> None:
    """Raise if `target` cannot run here: a CPU check cannot stand in for a named target."""
    for component in bundle.manifest.components:
        if target in component.targets and (reason := _obstacle(bundle, component, target)):
            raise MMExportError(f"{target} cannot run here: {reason}")


def executable_target(bundle: Bundle, component: Component) -> Target | None:
    return next((t for t in component.built_targets if not _obstacle(bundle, component, t)), None)


def _obstacle(bundle: Bundle, component: Component, target: Target) -> str | None:
    if component.lacks_engines(target):
        return "it has no engines"
    return unusable_reason(target, bundle.manifest.devices[0])


def placements_to_check(
    bundle: Bundle, tower: Target | None, decoder: Target | None
) -> Iterator[tuple[str, Placement | str]]:
    """Yield (label, placement) pairs, with a reason instead of a placement that cannot run.

    If a GPU target cannot run here, its graphs are also tried on the CPU, under their own label.
    """
    manifest = bundle.manifest
    targets = zip(manifest.components, chain([tower], repeat(decoder)), strict=False)
    reason = next(filter(None, (t and _obstacle(bundle, c, t) for c, t in targets)), None)
    label = " and ".join(dict.fromkeys(filter(None, (tower, decoder))))
    yield label, reason or place(manifest, tower, decoder, manifest.devices)
    if reason is not None and label != Target.CPU:
        label += " graph on the CPU"
    elif reason is None and label == Target.CPU and manifest.is_quantized:
        # The fast kernels need a tolerance that could hide a fault.
        label += " graph with exact kernels"
    else:
        return
    try:
        from mmexport.export.verify.cpu_backend import CpuCheckBackend, outdated_reason
    except ImportError as error:
        yield label, f"{error}: {install_hint('cpu,engines')}"
    else:
        backends = ([CpuCheckBackend(target)] if target else [] for target in (tower, decoder))
        yield label, outdated_reason() or Placement(*backends)


def check_files(bundle: Bundle) -> None:
    """Check every present file's digest afresh. A deleted file fails only where it is needed."""
    for name in bundle.manifest.digests:
        if (bundle.folder / name).exists():
            bundle.file(name, afresh=True)


def check_probes(
    bundle: Bundle, targets: Sequence[Target], remembers: bool = False
) -> Iterator[Check]:
    """Replay the probes. `remembers` skips those that passed on the same files and devices."""
    manifest = bundle.manifest
    if manifest.decoders:
        bundle.file(TOKENIZER_FILE)
    for target in targets:
        components = [each for each in manifest.components if target in each.targets]
        for stage in (stage for each in components for stage in each.targets[target]):
            for name in stage.files:
                bundle.file(name)  # must be intact even if the target cannot run here
        tower = target if components[0] is manifest.tower else None
        decoder = target if components[-1] is not manifest.tower else None
        for label, placement in placements_to_check(bundle, tower, decoder):
            for component in components:
                subject = f"{component.name} probe, {label}"
                if isinstance(placement, str):
                    yield Check(subject, Verdict.NOT_EXECUTED, placement)
                    continue
                backends = placement.tower if component is manifest.tower else placement.decoder
                backends = backends[-1:] if component is manifest.drafter else backends
                run = partial(_replay, bundle, component, backends, subject)
                yield (
                    cached_check(bundle, component, backends, subject, run) if remembers else run()
                )


def _replay(bundle: Bundle, component: Component, on: Sequence[Backend], subject: str) -> Check:
    return check_probe(ComponentRunner(bundle, component, on), bundle, subject)


def report(checks: Iterable[Check], inputs_file: Path | None) -> None:
    """Print checks as they finish. Raises at the first failure, or if no check could run."""
    executed = False
    for check in checks:
        print(check, flush=True)
        executed |= check.verdict != Verdict.NOT_EXECUTED
        if check.failed:
            saved = ""
            if inputs_file is not None and check.inputs is not None:
                save_inputs(check.inputs, inputs_file)
                saved = f"; its inputs are in {inputs_file}"
            raise MMExportError(f"the first stage that differs is {check.subject}{saved}")
    if not executed:
        raise MMExportError("nothing was verified: no check could be executed here")


def save_inputs(inputs: dict[str, Array], path: Path) -> None:
    """Save inputs for `polygraphy run GRAPH --load-inputs PATH`, whose format has no bf16."""
    try:
        from polygraphy.json import to_json
    except ImportError as error:
        raise MMExportError(f"--save-inputs needs Polygraphy: {install_hint('engines')}") from error
    arrays = {
        name: array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for name, array in inputs.items()
    }
    path.write_text(to_json([arrays]), encoding="utf-8")
