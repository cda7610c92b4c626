"""The command line. Imports are local, so `--help` is quick and a command needs only its own."""

import io
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mmexport import __version__, cli_build, cli_run, cli_serve
from mmexport.cli_options import (
    AsJson,
    Audio,
    BundlePath,
    DecoderBackend,
    Devices,
    Fps,
    Images,
    MaxFrames,
    MediaOptions,
    OneTarget,
    Revision,
    SamplePrompt,
    System,
    TowerBackend,
    Videos,
    device_numbers,
    needs,
    progress,
    spread_files,
)
from mmexport.runtime.choices import Choice, Target
from mmexport.runtime.errors import MMExportError

_TO_ASK = "One or more, to ask about."
app = typer.Typer(
    help="Export a multimodal LLM to ONNX and TensorRT, check it against its source, and run it.",
    epilog="Example: mmexport run HuggingFaceTB/SmolVLM-256M-Instruct --image cat.png "
    '--prompt "What is this?"',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmexport {__version__}")
        raise typer.Exit


class Baseline(Choice):
    TRANSFORMERS = "transformers"


app.command(epilog=cli_build.EXAMPLE)(cli_build.build)
app.command(epilog=cli_run.EXAMPLE)(cli_run.run)
app.command(epilog=cli_serve.SERVE_EXAMPLE)(cli_serve.serve)
app.command(epilog=cli_serve.TRITON_EXAMPLE)(cli_serve.triton)


@app.command(epilog="Example: mmexport encode smolvlm --image cat.png -o cat.safetensors")
def encode(
    bundle: BundlePath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.safetensors", help="File to write.")
    ],
    prompt: Annotated[str, Option(help="For a model that gives hidden states.")] = "",
    images: Images = None,
    videos: Videos = None,
    audio: Audio = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    system: System = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
) -> None:
    """Write the tower's rows, which `run` takes in place of the media, and any hidden states."""
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.choosing import Wishes, choose
    from mmexport.runtime.loading import load_model
    from mmexport.runtime.media.embeddings import check_destination, save_arrays
    from mmexport.runtime.messages import read_messages, single_question

    check_destination(output)
    media = MediaOptions(images, videos, audio, fps, max_frames)
    if not prompt and not media.parts:
        raise MMExportError(
            "there is nothing to encode: give --image, --video, --audio or --prompt"
        )
    turns = read_messages(single_question(prompt, media.parts, system))
    opened = Bundle.open(bundle)
    wishes = Wishes(target, tower_backend, decoder_backend, device_numbers(devices))
    chosen = choose(opened, wishes, decoder=opened.manifest.gives_states)
    arrays = load_model(opened, chosen, turns).encode(turns)
    save_arrays(arrays, output)
    print(
        *(f"{name}: {array.dtype} {list(array.shape)}" for name, array in arrays.items()), sep="\n"
    )


@app.command(
    epilog="Example: mmexport verify smolvlm --against HuggingFaceTB/SmolVLM-256M-Instruct "
    "--image cat.png --save-inputs inputs.json"
)
def verify(
    bundle: BundlePath,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Also compare with this model in transformers.")
    ] = None,
    revision: Revision = None,
    lora: Annotated[
        str | None, Option(metavar="ADAPTER", help="Apply this to MODEL, with peft.")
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
    from itertools import chain

    from mmexport.export.sample import request_or_sample
    from mmexport.export.verify import (
        built_targets,
        check_files,
        check_probes,
        report,
        require_executable,
    )
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.manifest import Source
    from mmexport.runtime.messages import read_messages

    opened = Bundle.open(bundle)
    if numbers := device_numbers(devices):
        opened = Bundle(
            opened.folder, opened.manifest.model_copy(update={"devices": tuple(numbers)})
        )
    targets = built_targets(opened, target)
    check_files(opened)
    checks = check_probes(opened, targets)
    if against is not None:
        media = MediaOptions(images, audio=audio).parts
        turns = read_messages(request_or_sample(opened.manifest.media, prompt, media, system))
        with needs("export"):
            from mmexport.export.compare import compare
        source = Source(model=against, revision=revision, lora=lora)
        checks = chain(checks, compare(opened, source, turns, max_new_tokens, targets))
    elif prompt or images or audio or system or revision or lora:
        raise MMExportError("a request, --revision and --lora need --against MODEL")
    report(checks, save_inputs)
    if target is not None:
        require_executable(opened, target)


@app.command(epilog="Example: mmexport inspect smolvlm")
def inspect(bundle: BundlePath) -> None:
    """Show a bundle's components, shapes, limits, sizes, engines and memory needs."""
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.summary import describe

    print(describe(Bundle.open(bundle)))


@app.command(epilog="Example: mmexport bench smolvlm --baseline transformers")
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
    runs: Annotated[int, Option(min=1, help="Timed runs, after one warm-up.")] = 5,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
    as_json: AsJson = False,
) -> None:
    """Time each stage, and compare with a baseline and with what this machine can do."""
    from mmexport.export.bench import bench
    from mmexport.export.bench_table import lines_of
    from mmexport.export.sample import request_or_sample
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.choosing import Wishes, choose
    from mmexport.runtime.manifest import Source

    opened = Bundle.open(bundle)
    source = None
    if model and baseline is None:
        raise MMExportError("--model needs --baseline transformers")
    if baseline is not None:
        with needs("export"):
            import mmexport.export.reference  # noqa: F401
        source = opened.manifest.source
        source = Source(model=model, lora=source.lora) if model else source
    messages = request_or_sample(
        opened.manifest.media, prompt, MediaOptions(images, videos, audio).parts
    )
    chosen = choose(opened, Wishes(target, tower_backend, decoder_backend, device_numbers(devices)))
    report = bench(opened, chosen, messages, max_new_tokens, runs, source, progress)
    print(json.dumps(report) if as_json else "\n".join(lines_of(report)))


@app.command(epilog="Example: mmexport doctor")
def doctor() -> None:
    """List the GPUs, backends and versions here, and why anything cannot be used."""
    from mmexport.export.doctor import diagnosis

    print(*diagnosis(), sep="\n")


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    # So that a terminated build removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page lacks most characters
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    if "--help" not in sys.argv:
        from mmexport.runtime.media.limits import lift_pillows_limit

        lift_pillows_limit()
    logger = logging.getLogger("mmexport")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(spread_files(sys.argv[1:]), prog_name="mmexport")
    except (MMExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
