"""Options that several commands share, their parsing, and progress and missing-extra messages."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError, install_hint

if TYPE_CHECKING:
    from rich.progress import Progress

    from mmexport.runtime.options import LoadOptions

FILE_LISTS = ("--image", "--video", "--audio")


def _files(flag: str, help: str) -> Any:
    return Option(flag, metavar="FILE...", help=f"{help} Or a .safetensors file from `encode`.")


BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `build` wrote.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of a hub id.")]
Images = Annotated[list[Path] | None, _files("--image", "One or more images or PDFs.")]
Videos = Annotated[list[Path] | None, _files("--video", "One or more videos.")]
Audio = Annotated[list[Path] | None, _files("--audio", "One or more recordings.")]
Fps = Annotated[float | None, Option(help="Video frames to take per second. Default: the model's.")]
MaxFrames = Annotated[int | None, Option(min=1, help="The most frames to take from each video.")]
AllowPartial = Annotated[
    bool, Option("--allow-partial", help="Take what there is of a file that was cut short.")
]
Pages = Annotated[
    str | None, Option(metavar="1-3,7", help="The pages to take of each PDF or TIFF. Default: all.")
]
TranslateTo = Annotated[
    str | None, Option(metavar="LANGUAGE", help="Translate the audio: a name or ISO 639-1 code.")
]
Language = Annotated[
    str | None, Option(help="The audio's language, for a model that would detect it.")
]
Template = Annotated[
    str | None, Option(help="Another of the model's templates, such as CogVLM2's vqa.")
]
Thinking = Annotated[
    bool | None, Option("--thinking/--no-thinking", help="Whether a model reasons first.")
]
JsonSchema = Annotated[
    Path | None, Option(metavar="FILE", help="Answer in JSON that fits this schema.")
]
Choices = Annotated[
    list[str] | None, Option(metavar="TEXT", help="Answer with one of these. Repeatable.")
]
MaxNewTokens = Annotated[int | None, Option(help="Longest answer, in tokens.")]
Temperature = Annotated[float | None, Option(help="0 is greedy.")]
TopK = Annotated[int | None, Option(help="Draw from this many tokens; 0 for all.")]
RepetitionPenalty = Annotated[float | None, Option(help="1 is none.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
System = Annotated[str | None, Option(help="System message.")]
OneTarget = Annotated[Target | None, Option(help="Default: the bundle's fastest usable one.")]
TowerBackend = Annotated[Target | None, Option(help="The tower's, in place of --target.")]
DecoderBackend = Annotated[Target | None, Option(help="The decoder's, in place of --target.")]
Devices = Annotated[
    str | None, Option(metavar="0,1", help="GPUs to spread the stages over, in order.")
]
PrefixCache = Annotated[
    str | None, Option(metavar="SIZE", help="For the KV rows of earlier prompts (256MB), or 0.")
]
TowerCache = Annotated[
    str | None, Option(metavar="SIZE", help="For the tower's earlier outputs (256MB), or 0.")
]
DraftTokens = Annotated[
    int | None,
    Option(metavar="N", help="The most guessed tokens to check in one pass (7), or 0 for none."),
]
Adapters = Annotated[
    list[str] | None,
    Option(
        "--adapter", metavar="NAME=PATH", help="A LoRA adapter for requests to name. Repeatable."
    ),
]
ModelOrBundle = Annotated[
    str, Argument(metavar="BUNDLE", help="A bundle, or a checkpoint to build into a cache.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
SamplePrompt = Annotated[
    str | None, Option(help="With neither this nor any media, a built-in request is used.")
]


@dataclass(frozen=True)
class MediaOptions:
    images: list[Path] | None = None
    videos: list[Path] | None = None
    audio: list[Path] | None = None
    fps: float | None = None
    max_frames: int | None = None
    allow_partial: bool = False
    pages: str | None = None

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The media as message content parts: images first, then videos, then audio."""
        if not self.videos and (self.fps, self.max_frames) != (None, None):
            raise MMExportError("--fps and --max-frames need --video")
        if self.pages is not None:
            from mmexport.runtime.media.io.page_ranges import PageRanges

            PageRanges.parse(self.pages, "--pages")  # so that an error names the option
            if not self.images:
                raise MMExportError("--pages needs --image")
        frames = {"fps": self.fps, "max_frames": self.max_frames}
        parts: list[dict[str, Any]] = [
            *({"image": path, "pages": self.pages} for path in self.images or []),
            *({"video": path, **frames} for path in self.videos or []),
            *({"audio": path} for path in self.audio or []),
        ]
        if self.allow_partial and not parts:
            raise MMExportError(
                "--allow-partial needs --image, --video or --audio. In a request, put "
                '"allow_partial": true in the content part'
            )
        return [part | {"allow_partial": self.allow_partial} for part in parts]


def spread_files(arguments: list[str]) -> list[str]:
    """`--image a b` becomes `--image a --image b`, since the parser takes one value at a time."""
    spread: list[str] = []
    for argument in arguments:
        before, last = ["", "", *spread][-2:]
        joined_flag, equals, _ = last.partition("=")
        flag = joined_flag if equals and joined_flag in FILE_LISTS else before
        if flag in FILE_LISTS and not argument.startswith("-") and not Path(argument).is_dir():
            spread.append(flag)
        spread.append(argument)
    return spread


def load_options(
    target: Target | None,
    tower_backend: Target | None,
    decoder_backend: Target | None,
    devices: str | None,
    adapters: list[str] | None = None,
    **sizes: int | str | None,
) -> "LoadOptions":
    from mmexport.runtime.options import LoadOptions, parse_adapters, parse_devices

    return LoadOptions.of(
        target=target,
        tower_backend=tower_backend,
        decoder_backend=decoder_backend,
        devices=parse_devices(devices),
        adapters=parse_adapters(adapters),
        **sizes,
    )


def bundle_for(
    model: str, revision: str | None, options: "LoadOptions", max_batch: int | None = None
) -> Path:
    """The bundle that `model` is, or the one in the cache that was built from it."""
    from mmexport.runtime.bundle.folder import is_or_was_bundle
    from mmexport.runtime.bundle.manifest import Source

    if is_or_was_bundle(Path(model)):
        if revision is not None:
            raise MMExportError(f"{model} is a bundle, and --revision is for a hub id")
        return Path(model)
    with needs("export", f"{model} is not a bundle, and building it"):
        from mmexport.export.auto_build import cached_bundle

        return cached_bundle(Source(model=model, revision=revision), options, progress, max_batch)


def byte_size(option: str, text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        size = ByteSize(0)
    if not size or not text.strip()[-1].isalpha():
        raise MMExportError(f"{option} is {text!r}: give a size and its unit, as in 6GB")
    return int(size)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress_bar(transient: bool = False) -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    is_hidden = transient and not console.is_terminal  # or it would leave a blank line in a log
    return Progress(*columns, console=console, transient=transient, disable=is_hidden)


def printable(text: str) -> str:
    """The text with its control characters written out, but for tabs and newlines.

    A terminal obeys them, and they may come from a file's name, or from a model that saw an image.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def reasoning_effort(thinking: bool | None) -> str | None:
    return None if thinking is None else "medium" if thinking else "none"


@contextmanager
def needs(extra: str, task: str = "this command") -> Iterator[None]:
    """Turn a missing module inside the `with` block into an error that names the pip extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MMExportError(f"{task} needs {error.name}: {install_hint(extra)}") from error
