"""Options that several commands share, their parsing, and progress and missing-extra messages."""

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
    from mmexport.runtime.options import LoadOptions

FILE_LISTS = ("--image", "--video", "--audio")


def _files(flag: str, help: str) -> Any:
    return Option(flag, metavar="FILE...", help=f"{help} Or a .safetensors file from `encode`.")


BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `build` wrote.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of a hub id.")]
Images = Annotated[list[Path] | None, _files("--image", "One or more images.")]
Videos = Annotated[list[Path] | None, _files("--video", "One or more videos.")]
Audio = Annotated[list[Path] | None, _files("--audio", "One or more recordings.")]
Fps = Annotated[float | None, Option(help="Video frames to take per second. Default: the model's.")]
MaxFrames = Annotated[int | None, Option(min=1, help="The most frames to take from each video.")]
AllowPartial = Annotated[
    bool, Option("--allow-partial", help="Take what there is of a file that was cut short.")
]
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

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The media as message content parts: images first, then videos, then audio."""
        if not self.videos and (self.fps, self.max_frames) != (None, None):
            raise MMExportError("--fps and --max-frames need --video")
        frames = {"fps": self.fps, "max_frames": self.max_frames}
        parts: list[dict[str, Any]] = [
            *({"image": path} for path in self.images or []),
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
    **sizes: int | str | None,
) -> "LoadOptions":
    from mmexport.runtime.options import LoadOptions, parse_devices

    return LoadOptions.of(
        target=target,
        tower_backend=tower_backend,
        decoder_backend=decoder_backend,
        devices=parse_devices(devices),
        **sizes,
    )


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


@contextmanager
def needs(extra: str, task: str = "this command") -> Iterator[None]:
    """Turn a missing module inside the `with` block into an error that names the pip extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MMExportError(f"{task} needs {error.name}: {install_hint(extra)}") from error
