"""Replays a bundle's probes on each of its targets."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.backends.selection import open_backend, unusable_reason
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.comparison import Check, Verdict
from mmexport.runtime.errors import MMExportError, install_hint
from mmexport.runtime.probes import replay, stage_runner
from mmexport.runtime.template import load_tokenizer


def backends_to_check(bundle: Bundle, target: Target) -> Iterator[tuple[str, Backend | str]]:
    """Labelled backends, or the reason that one cannot run.

    Where the target itself cannot, its graphs are tried on the CPU under a label of their own.
    """
    lacks_engines = bundle.manifest.lacks_engines(target)
    reason = "built with --no-engines" if lacks_engines else unusable_reason(target)
    yield str(target), reason or open_backend(target)
    if reason is None or target == Target.CPU:
        return
    label = f"{target} graph on the CPU"
    try:
        from mmexport.export.cpu_check import CpuCheckBackend, outdated_reason
    except ImportError as error:
        yield label, f"{error}: {install_hint('cpu,engines')}"
    else:
        yield label, outdated_reason() or CpuCheckBackend(target)


def check_probes(bundle: Bundle, targets: Sequence[Target]) -> Iterator[Check]:
    load_tokenizer(bundle.file(TOKENIZER_FILE))
    for target in targets:
        for _, stage in bundle.manifest.stages:
            if engine := stage.targets[target].engine:
                bundle.file(engine.file)  # it should be whole even where it cannot be executed
        for label, backend in backends_to_check(bundle, target):
            for component, stage in bundle.manifest.stages:
                subject = f"{stage.name} probe, {label}"
                if isinstance(backend, str):
                    yield Check(subject, Verdict.NOT_EXECUTED, backend)
                else:
                    yield replay(stage_runner(backend, bundle, component, stage), bundle, subject)


def report(checks: Iterable[Check], inputs_file: Path | None) -> None:
    """Prints checks as they finish. Raises at the first that fails, or if none could run."""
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
    """For `polygraphy run GRAPH --load-inputs PATH`, whose format has no bf16."""
    try:
        from polygraphy.json import to_json
    except ImportError as error:
        raise MMExportError(f"--save-inputs needs Polygraphy: {install_hint('engines')}") from error
    arrays = {
        name: array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for name, array in inputs.items()
    }
    path.write_text(to_json([arrays]), encoding="utf-8")
