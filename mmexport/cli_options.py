"""Options that several commands share, and the messages that they make."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mmexport.runtime.choices import Target
from mmexport.runtime.errors import MMExportError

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
System = Annotated[str | None, Option(help="System message.")]
OneTarget = Annotated[Target | None, Option(help="Default: the bundle's fastest usable one.")]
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

    @property
    def parts(self) -> list[dict[str, Any]]:
        """Images first, then videos, then audio."""
        if not self.videos and (self.fps, self.max_frames) != (None, None):
            raise MMExportError("--fps and --max-frames need --video")
        frames = {"fps": self.fps, "max_frames": self.max_frames}
        return [
            *({"image": path} for path in self.images or []),
            *({"video": path, **frames} for path in self.videos or []),
            *({"audio": path} for path in self.audio or []),
        ]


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
