"""The command line. Imports are local, so `--help` is quick and a command needs only its own."""

import io
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mmexport.runtime.choices import Choice, Precision, Target
from mmexport.runtime.errors import MMExportError, install_hint

if TYPE_CHECKING:
    from mmexport.runtime.messages import Messages

app = typer.Typer(
    help="Export a multimodal LLM to ONNX and TensorRT, check it against its source, and run it.",
    epilog="Example: mmexport run HuggingFaceTB/SmolVLM-256M-Instruct --image cat.png "
    '--prompt "What is this?"',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Baseline(Choice):
    TRANSFORMERS = "transformers"


BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `build` wrote.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of a hub id.")]
Images = Annotated[
    list[Path] | None, Option("--image", metavar="FILE...", help="One or more image files.")
]
System = Annotated[str | None, Option(help="System message.")]
OneTarget = Annotated[Target | None, Option(help="Default: the bundle's fastest usable one.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
SamplePrompt = Annotated[
    str | None, Option(help="With neither this nor --image, a built-in request is used.")
]


@app.command(
    epilog="Example: mmexport build HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm "
    "--target tensorrt-rtx --dtype fp16 --max-context 4096"
)
def build(
    model: Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder or a hub id.")],
    output: Annotated[Path, Option("--output", "-o", metavar="BUNDLE", help="Folder to write.")],
    revision: Revision = None,
    target: Annotated[
        list[Target] | None, Option(help="Repeatable. Default: the fastest that runs here.")
    ] = None,
    dtype: Annotated[
        Precision | None, Option(help="Default: fp32 with cpu, else the checkpoint's.")
    ] = None,
    max_context: Annotated[
        int | None,
        Option(min=1, help="Tokens of prompt and answer. Default: 8192, more for large images."),
    ] = None,
    max_batch: Annotated[int, Option(min=1, help="Answers decoded at once.")] = 1,
    max_image_tokens: Annotated[
        int | None,
        Option(min=1, help="Shrink each image to this many. For SmolVLM, 64 is one tile."),
    ] = None,
) -> None:
    """Export a checkpoint to a bundle of ONNX graphs and engines, and check it."""
    with _needs("export"):
        from mmexport.export.build import BuildOptions, build
        from mmexport.export.limits import WantedLimits
    from mmexport.runtime.manifest import Source
    from mmexport.runtime.summary import describe

    limits = WantedLimits(max_context, max_batch, max_image_tokens)
    options = BuildOptions(target or (), dtype, limits)
    bundle, checks = build(Source(model=model, revision=revision), output, options, _progress)
    print(describe(bundle, with_shapes=False), "", *checks, sep="\n")


@app.command(
    epilog='Example: mmexport run smolvlm --image a.png b.jpg --prompt "How do they differ?"'
)
def run(
    bundle: Annotated[
        str, Argument(metavar="BUNDLE", help="A bundle, or a checkpoint to build into a cache.")
    ],
    prompt: Annotated[str, Option(help="The question.")],
    images: Images = None,
    system: System = None,
    max_new_tokens: Annotated[int | None, Option(help="Longest answer, in tokens.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    target: OneTarget = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Stream an answer. Sampling defaults come from the checkpoint's generation config."""
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.messages import single_question
    from mmexport.runtime.model import choose_target, load_model
    from mmexport.runtime.sampling import Settings, override

    # Decoded first, so that a bad image is not reported only after a long build.
    messages = single_question(prompt, images or [], system)
    opened = Bundle.open(_bundle_for(bundle, revision, target))
    settings = Settings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or None,
    )
    sampling = override(opened.manifest.sampling, settings)
    target = choose_target(opened, target)
    _progress(f"running on {target}")
    model = load_model(opened, target)
    request = model.request(messages, sampling)
    if as_json:
        print(json.dumps(asdict(model.complete(request))))
        return
    for text in model.stream(request):
        print(text, end="", flush=True)
    print()
    if request.result and request.result.finish_reason == "length":
        _progress("the answer was cut off by --max-new-tokens or the bundle's --max-context")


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
    prompt: SamplePrompt = None,
    images: Images = None,
    system: System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="Greedy tokens to compare.")] = 32,
    target: Annotated[Target | None, Option(help="Default: all of the bundle's.")] = None,
    save_inputs: Annotated[
        Path | None, Option(metavar="FILE", help="Write a failing stage's inputs for Polygraphy.")
    ] = None,
) -> None:
    """Replay the bundle's probes. Names the first stage that differs, and exits with 1."""
    from itertools import chain

    from mmexport.export.verify import check_probes, report
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.manifest import Source
    from mmexport.runtime.messages import read_messages
    from mmexport.runtime.model import built_targets, choose_target

    opened = Bundle.open(bundle)
    targets = built_targets(opened, target)
    checks = check_probes(opened, targets)
    if against is not None:
        turns = read_messages(_request_or_sample(prompt, images, system))
        with _needs("export"):
            from mmexport.export.compare import compare
        source = Source(model=against, revision=revision)
        checks = chain(checks, compare(opened, source, turns, max_new_tokens, targets))
    elif prompt or images or system or revision:
        raise MMExportError("--prompt, --image, --system and --revision need --against MODEL")
    report(checks, save_inputs)
    if target is not None:
        choose_target(opened, target)  # a target that was named must have been executed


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
    max_new_tokens: Annotated[int, Option(min=2, help="Always generated in full.")] = 64,
    runs: Annotated[int, Option(min=1, help="Timed runs, after one warm-up.")] = 5,
    target: OneTarget = None,
    as_json: AsJson = False,
) -> None:
    """Time the first token and decoding."""
    from mmexport.export.bench import bench, format_report
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.manifest import Source
    from mmexport.runtime.model import choose_target

    opened = Bundle.open(bundle)
    source = None
    if baseline is not None:
        with _needs("export"):
            import mmexport.export.reference  # noqa: F401
        source = Source(model=model) if model else opened.manifest.source
    messages = _request_or_sample(prompt, images, None)
    target = choose_target(opened, target)
    report = bench(opened, target, messages, max_new_tokens, runs, source, _progress)
    print(json.dumps(report) if as_json else format_report(report))


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def _needs(extra: str, task: str = "this command") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MMExportError(f"{task} needs {error.name}: {install_hint(extra)}") from error


def _bundle_for(model: str, revision: str | None, target: Target | None) -> Path:
    from mmexport.runtime.bundle import is_bundle
    from mmexport.runtime.manifest import Source

    if is_bundle(Path(model)):
        return Path(model)
    with _needs("export", f"{model} is not a bundle, and building it"):
        from mmexport.export.build_cache import cached_bundle

        return cached_bundle(Source(model=model, revision=revision), target, _progress)


def _request_or_sample(
    prompt: str | None, images: list[Path] | None, system: str | None
) -> "Messages":
    from mmexport.export import sample
    from mmexport.runtime.messages import single_question

    if prompt is None:
        return single_question(sample.PROMPT, images or [sample.sample_image()], system)
    return single_question(prompt, images or [], system)


def spread_images(arguments: list[str]) -> list[str]:
    """`--image a b` becomes `--image a --image b`, since the parser takes one value at a time."""
    spread: list[str] = []
    for argument in arguments:
        follows_image = spread[-2:-1] == ["--image"] or "".join(spread[-1:]).startswith("--image=")
        if follows_image and not argument.startswith("-") and not Path(argument).is_dir():
            spread.append("--image")
        spread.append(argument)
    return spread


def main() -> None:
    # So that a terminated build removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page lacks most characters
        sys.stdout.reconfigure(errors="replace")
    try:
        app(spread_images(sys.argv[1:]), prog_name="mmexport")
    except (MMExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
