"""Builds a checkpoint for every GPU backend, checks it against the CPU bundle, and times it."""

import argparse
import json
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from benchmarks.commands import scratch_folder
from benchmarks.gpu import report
from benchmarks.gpu.environment import ROOT, obstacle, pip_install
from benchmarks.gpu.job import Job
from benchmarks.gpu.steps import Outcome, Steps
from mmexport.runtime.backends import extras
from mmexport.runtime.backends.availability import hopeless_reason
from mmexport.runtime.backends.cuda import Gpu
from mmexport.runtime.enums import Precision, Target

TARGETS = [target for target in Target if target != Target.CPU]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)

    def option(name: str, default: object, meaning: str = "", **settings: object) -> None:
        text = f"{meaning}; default: %(default)s".lstrip("; ")
        parser.add_argument(name, default=default, help=text, **{"type": positive} | settings)

    option("--checkpoint", MODEL, "a folder or a hub id", type=str)
    parser.add_argument("--image", type=Path, help="default: scikit-image's photo of a cat")
    parser.add_argument("--backend", action="append", type=Target, choices=TARGETS)
    option("--dtype", Precision.FP16, type=Precision, choices=list(Precision))
    option("--max-image-tokens", 320)
    option("--max-context", [1024, 8192], "a bundle is built for each", nargs="+")
    option("--batch", [1, 16], nargs="+")
    option("--new-tokens", 64)
    option("--runs", 5, "timed, after one warm-up")
    option("--timeout", 3600, "seconds for each step")
    option("--output", ROOT / "build" / "gpu", "the folder for the report and logs", type=Path)
    parser.add_argument("--scratch", help="where to put the bundles meanwhile")
    parser.add_argument("--install", action="store_true", help="pip install the extras that fit")
    parser.add_argument("--json", action="store_true", help="print each step's facts instead")
    options = parser.parse_args(arguments)
    if options.new_tokens < 2:
        parser.error("--new-tokens must be at least 2")
    if options.image is None and (package := find_spec("skimage")):
        options.image = Path(package.origin).with_name("data") / "chelsea.png"
    if options.image is None or not options.image.is_file():
        parser.error(f"{options.image or 'the default photo'} is not there: give --image FILE")
    return options


def job_of(options: argparse.Namespace, scratch: Path) -> Job:
    """Paths are made absolute, since steps run in the repository's folder."""
    folder = Path(options.checkpoint)
    return Job(
        checkpoint=str(folder.resolve()) if folder.exists() else options.checkpoint,
        image=options.image.resolve(),
        dtype=options.dtype,
        max_image_tokens=options.max_image_tokens,
        contexts=sorted(set(options.max_context)),
        batches=sorted(set(options.batch)),
        new_tokens=options.new_tokens,
        runs=options.runs,
        scratch=scratch,
    )


def install(steps: Steps, targets: Sequence[Target], gpu: Gpu) -> Iterator[Outcome]:
    """One extra at a time, so that the others are installed if one cannot be."""

    def add(extra: str) -> Outcome:
        return steps.run(f"installing {extra}", pip_install(sys.executable, extra))

    for target in TARGETS:
        # The CPU bundle runs on either ONNX Runtime, and the two would overwrite each other.
        if target == Target.CUDA or (target in targets and not hopeless_reason(target, gpu)):
            yield add(extras.fitting_extra(target, gpu))
    if not extras.installed_distributions(Target.CUDA):
        yield add("cpu")


def measure(steps: Steps, targets: Sequence[Target]) -> Iterator[Outcome]:
    yield steps.call(report.MACHINE, "machine.describe")
    yield (exported := steps.call(report.EXPORT, "references.export"))
    if exported.failed:
        return
    yield steps.call(report.BASELINE, "references.transformers")
    for target in targets:
        for context in steps.job.contexts:
            yield (outcome := steps.call(f"{target} {context}", "backend.measure", target, context))
            shutil.rmtree(steps.job.scratch / f"{target}-{context}", ignore_errors=True)
            if "not_executed" in outcome.facts:
                break


def succeeded(outcomes: Sequence[Outcome], all_must_run: bool) -> bool:
    """A backend that is not there is no failure, unless it was named or no other ran."""
    is_missing = all_must_run and any("not_executed" in each.facts for each in outcomes)
    has_run = any("checks" in each.facts for each in outcomes)
    return has_run and not is_missing and not any(each.failed for each in outcomes)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    if (gpu := extras.machine_gpu()) is None:
        sys.exit(f"error: {obstacle(gpu)}")
    targets = [target for target in TARGETS if target in (options.backend or TARGETS)]
    options.output.mkdir(parents=True, exist_ok=True)
    path, outcomes = options.output / "report.md", {}
    with scratch_folder(Path(options.scratch or options.output).resolve()) as scratch:
        steps = Steps(job := job_of(options, scratch), options.output, options.timeout)
        installs = install(steps, targets, gpu) if options.install else ()
        for outcome in chain(installs, measure(steps, targets)):
            outcomes[outcome.name] = outcome
            # After each step, so that a run that is interrupted leaves one too.
            path.write_text(report.markdown(job, outcomes, is_whole=False), encoding="utf-8")
    path.write_text(text := report.markdown(job, outcomes, is_whole=True), encoding="utf-8")
    print(json.dumps(list(map(asdict, outcomes.values()))) if options.json else text)
    print(f"the report is in {path}", file=sys.stderr)
    return int(not succeeded(list(outcomes.values()), all_must_run=bool(options.backend)))


if __name__ == "__main__":
    # So that a terminated run ends its step, and removes its bundles.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
