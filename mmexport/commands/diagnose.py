"""The `verify`, `inspect`, `bench` and `doctor` commands, which examine a bundle or the machine."""

import json
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from mmexport.commands.options import (
    AsJson,
    Audio,
    BundlePath,
    DecoderBackend,
    Devices,
    Images,
    MediaOptions,
    OneTarget,
    Revision,
    SamplePrompt,
    System,
    TowerBackend,
    Videos,
    load_options,
    needs,
    progress,
)
from mmexport.runtime.enums import Choice, Target
from mmexport.runtime.errors import MMExportError

VERIFY_EXAMPLE = (
    "Example: mmexport verify smolvlm --against HuggingFaceTB/SmolVLM-256M-Instruct "
    "--image cat.png --save-inputs inputs.json"
)
INSPECT_EXAMPLE = "Example: mmexport inspect smolvlm"
BENCH_EXAMPLE = "Example: mmexport bench smolvlm --baseline transformers"
DOCTOR_EXAMPLE = "Example: mmexport doctor"
_TO_ASK = "One or more, to ask about."


class Baseline(Choice):
    TRANSFORMERS = "transformers"


def verify(
    bundle: BundlePath,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Also compare with this model in transformers.")
    ] = None,
    revision: Revision = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="ADAPTER", help="Apply this to MODEL, with peft. Repeatable."),
    ] = None,
    prompt: SamplePrompt = None,
    images: Annotated[list[Path] | None, Option("--image", metavar="FILE...", help=_TO_ASK)] = None,
    audio: Annotated[list[Path] | None, Option(metavar="FILE...", help=_TO_ASK)] = None,
    system: System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="Greedy tokens to compare.")] = 32,
    target: Annotated[Target | None, Option(help="Default: all of the bundle's.")] = None,
    devices: Devices = None,
    save_inputs: Annotated[
        Path | None, Option(metavar="FILE", help="Write a failing stage's inputs for Polygraphy.")
    ] = None,
) -> None:
    """Replay the bundle's probes. Names the first stage that differs, and exits with 1."""

    from mmexport.calibration.samples import request_or_sample
    from mmexport.export.verify import probes
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.bundle.manifest import Source
    from mmexport.runtime.inputs.messages import read_messages
    from mmexport.runtime.options import parse_devices

    opened = Bundle.open(bundle, allow_edited=True)
    opened = opened.on_devices(parse_devices(devices) or opened.manifest.devices)
    targets = probes.built_targets(opened, target)
    probes.check_files(opened)
    checks = probes.check_probes(opened, targets)
    if against is not None:
        media = MediaOptions(images, audio=audio).parts
        turns = read_messages(request_or_sample(opened.manifest.media, prompt, media, system))
        with needs("export"):
            from mmexport.export.verify.against import compare
        source = Source(model=against, revision=revision).with_loras(lora or ())
        checks = chain(checks, compare(opened, source, turns, max_new_tokens, targets))
    elif prompt or images or audio or system or revision or lora:
        raise MMExportError("a request, --revision and --lora need --against MODEL")
    probes.report(checks, save_inputs)
    opened.require_unedited()  # last, since a stage that differs says more
    if target is not None:
        probes.require_executable(opened, target)


def inspect(bundle: BundlePath) -> None:
    """Show a bundle's components, shapes, limits, sizes, engines and memory needs."""
    from mmexport.diagnostics.summary import describe
    from mmexport.runtime.bundle.folder import Bundle

    print(describe(opened := Bundle.open(bundle, allow_edited=True)))
    opened.require_unedited()


def bench(
    bundle: BundlePath,
    baseline: Annotated[Baseline | None, Option(help="Time this too, in the same run.")] = None,
    model: Annotated[
        str | None, Option(help="The baseline's checkpoint. Default: the bundle's source.")
    ] = None,
    prompt: SamplePrompt = None,
    images: Images = None,
    videos: Videos = None,
    audio: Audio = None,
    max_new_tokens: Annotated[int, Option(min=2, help="Always generated in full.")] = 64,
    draft_tokens: Annotated[
        int, Option(metavar="N", help="Off, since text past an answer's end repeats itself.")
    ] = 0,
    runs: Annotated[int, Option(min=1, help="Timed runs, after one warm-up.")] = 5,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
    as_json: AsJson = False,
) -> None:
    """Time each stage, and compare with a baseline and with what this machine can do."""
    from mmexport.calibration.samples import request_or_sample
    from mmexport.diagnostics.bench import bench, report_lines
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.bundle.manifest import Source

    opened = Bundle.open(bundle)
    source = None
    if model and baseline is None:
        raise MMExportError("--model needs --baseline transformers")
    if baseline is not None:
        with needs("export"):
            import mmexport.export.verify.reference  # noqa: F401
        source = opened.manifest.source
        source = Source(model=model).with_loras(source.loras) if model else source
    messages = request_or_sample(
        opened.manifest.media, prompt, MediaOptions(images, videos, audio).parts
    )
    options = load_options(
        target, tower_backend, decoder_backend, devices, draft_tokens=draft_tokens
    )
    report = bench(opened, options, messages, max_new_tokens, runs, source, progress)
    print(json.dumps(report) if as_json else "\n".join(report_lines(report)))


def doctor() -> None:
    """List the GPUs, backends and versions here, and why anything cannot be used."""
    from mmexport.diagnostics.doctor import diagnosis

    print(*diagnosis(), sep="\n")
