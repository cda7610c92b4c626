"""The `build` command: export a checkpoint to a bundle, or change an existing bundle."""

from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from mmexport.commands.options import Revision, byte_size, needs, progress
from mmexport.runtime.enums import Choice, Lowering, Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError

BUILD_EXAMPLE = (
    "Example: mmexport build HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm "
    "--target tensorrt-rtx --dtype fp16 --max-context 4096"
)

MOST_ADAPTERS, MOST_RANK = 64, 512

Value = TypeVar("Value")


class Part(Choice):
    TOWER = "tower"


def _once(option: str, values: list[Value] | None, remedy: str) -> Value | None:
    """The value of an option that seems repeatable, where the parser would keep only the last."""
    if len(set(values or ())) > 1:
        given = " and ".join(map(str, values or ()))
        raise MMExportError(f"{option} takes one value, and was given {given}: {remedy}")
    return values[0] if values else None


def build(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A checkpoint folder, a hub id, or a bundle to change.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="BUNDLE", help="Folder to write. For a bundle: itself."),
    ] = None,
    revision: Revision = None,
    target: Annotated[
        list[Target] | None, Option(help="Repeatable. Default: the fastest that runs here.")
    ] = None,
    tower_backend: Annotated[list[Target] | None, Option(help="The tower's own target.")] = None,
    decoder_backend: Annotated[
        list[Target] | None, Option(help="The decoder's own target.")
    ] = None,
    only: Annotated[Part | None, Option(help="Leave out the decoder.")] = None,
    dtype: Annotated[
        Precision | None, Option(help="Default: fp32 with cpu, else the checkpoint's.")
    ] = None,
    quantize: Annotated[
        Scheme | None,
        Option(help="Store weights in fewer bits. A quantised checkpoint keeps its own."),
    ] = None,
    tower_quantize: Annotated[
        Scheme | None, Option(help="The tower's own. Default: the same, but int8 for 4 bits.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A folder of media, or a JSONL file of requests."),
    ] = None,
    calibration_samples: Annotated[
        int, Option(min=1, help="The most to use. A quarter are held out for the report.")
    ] = 64,
    max_kl: Annotated[
        float | None, Option(min=0, help="Fail if the report's KL divergence is above this.")
    ] = None,
    max_context: Annotated[
        int | None,
        Option(min=1, help="Tokens of prompt and answer. Default: 8192, more for large images."),
    ] = None,
    max_batch: Annotated[
        int | None,
        Option(min=1, help="Answers decoded at once (1). With --only tower, images at once (2)."),
    ] = None,
    max_image_tokens: Annotated[
        int | None,
        Option(min=1, help="Shrink each image to this many. For SmolVLM, 64 is one tile."),
    ] = None,
    max_adapters: Annotated[
        int | None,
        Option(min=1, max=MOST_ADAPTERS, help="LoRA adapters that can be loaded at start (none)."),
    ] = None,
    max_adapter_rank: Annotated[
        int | None, Option(min=1, max=MOST_RANK, help="The highest rank among them (64).")
    ] = None,
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Refuse if running would need more, as in 6GB.")
    ] = None,
    stages: Annotated[
        int | None, Option(min=1, help="Cut the decoder into so many. Default: what the RAM needs.")
    ] = None,
    tower_stages: Annotated[int | None, Option(min=1, help="The same for the tower.")] = None,
    devices: Annotated[
        list[str] | None, Option(metavar="0,1", help="GPUs to spread the stages over, in order.")
    ] = None,
    lowering: Annotated[
        Lowering | None, Option(help="TensorRT's ops. Default: what the installed version takes.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        Option(
            metavar="ADAPTER",
            help="Merge this PEFT adapter: a folder, or a hub ID[@REVISION]. Repeatable.",
        ),
    ] = None,
    no_engines: Annotated[
        bool, Option("--no-engines", help="Stop at a TensorRT target's ONNX graphs.")
    ] = False,
) -> None:
    """Export a checkpoint to a bundle of graphs and engines, or change a bundle, and check it."""
    from mmexport.diagnostics.summary import describe
    from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
    from mmexport.runtime.bundle.folder import is_or_was_bundle
    from mmexport.runtime.bundle.manifest import Source
    from mmexport.runtime.options import parse_devices

    samples = _once("--calibration", calibration, "list all the samples in one JSONL file")
    options = BuildOptions(
        targets=target or (),
        precision=dtype,
        limits=LimitOptions(
            max_context, max_batch, max_image_tokens, max_adapters, max_adapter_rank
        ),
        engines=not no_engines,
        tower_backend=_once("--tower-backend", tower_backend, "repeat --target for several"),
        decoder_backend=_once("--decoder-backend", decoder_backend, "repeat --target for several"),
        only_tower=only is not None,
        lowering=lowering,
        stages=stages,
        tower_stages=tower_stages,
        devices=parse_devices(",".join(devices) if devices else None),
        memory_budget=None
        if memory_budget is None
        else byte_size("--memory-budget", memory_budget),
        quantization=QuantizationOptions(
            quantize, tower_quantize, samples, calibration_samples, max_kl
        ),
    )
    if is_or_was_bundle(Path(model)):
        if revision or lora:
            raise MMExportError(f"--revision and --lora need a checkpoint, and {model} is a bundle")
        with needs("engines"):
            from mmexport.export.rebuild import rebuild
        bundle, checks = rebuild(Path(model), output, options, progress)
    elif output is None:
        raise MMExportError(f"{model} is not a bundle: to build it as a checkpoint, give -o BUNDLE")
    else:
        with needs("export"):
            from mmexport.export.build import build
        source = Source(model=model, revision=revision).with_loras(lora or ())
        bundle, checks = build(source, output, options, progress)
    print(describe(bundle, with_shapes=False), "", *checks, sep="\n")
