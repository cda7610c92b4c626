"""Finds and opens media files, decodes their streams, and states the limits on their size."""

import base64
import errno
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import urlsplit
from urllib.request import url2pathname

import av
from PIL import Image

from mmexport.runtime.errors import MMExportError

MOST_PIXELS = 250_000_000  # in one image: the largest cameras in phones have 200 million
MOST_PIXELS_IN_ALL = 4 * MOST_PIXELS  # in one request's images, which are held together
MOST_FRAME_PIXELS = 8192 * 8192
MOST_FRAMES = 500_000  # in a file: over four hours at 30 a second
MOST_AUDIO_HOURS = 24

MediaSource = Path | bytes

_OPTIONS: dict[str, Any] = {
    # A playlist could otherwise make FFmpeg open other files and addresses.
    "container_options": {"protocol_whitelist": "none"},
    "options": {"max_pixels": str(MOST_FRAME_PIXELS)},
    "metadata_errors": "ignore",
}
_FRAME_LIMIT = f"a frame may have {MOST_FRAME_PIXELS:,} pixels: scale it down"
MAX_DAMAGED_SHARE = 0.1
Opened = AbstractContextManager[Any]  # what `open_stream` returns


def lift_pillows_limit() -> None:
    """Raises Pillow's pixel limit to ours. The setting is global, so call it only in our process.

    By default Pillow warns from 89 million pixels, and refuses from 179 million.
    """
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)


def locate(source: object, other_forms: str) -> MediaSource:
    """Resolves bytes, a path, or a `data:` or `file:` URL to bytes or a path.

    Raises OSError or ValueError, to which the caller adds what it was reading.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        if source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if source.startswith(("http://", "https://")):
            raise ValueError("mmexport fetches no URLs; download it and pass its path or bytes")
        if source.startswith("file:/"):
            source = url2pathname(urlsplit(source).path)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return path.read_bytes() if path.is_fifo() else path  # a pipe can be read only once
    raise ValueError(f"got {type(source).__name__}, not a path, bytes, {other_forms}")


def file_of(source: MediaSource) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def label_of(source: object, kind: str, where: str) -> str:
    """The name that errors give a source: its path, or else its place in the request."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5] != "data:"):
        return f"{kind} {os.fspath(source):.300}"
    return f"the {kind} in {where}"


def unreadable(label: str, error: Exception) -> MMExportError:
    reason = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
    if isinstance(error, MemoryError):
        reason = "there is not enough memory for it: scale it down"
    return MMExportError(f"cannot read {label}: {reason}")


@contextmanager
def open_stream(source: MediaSource, kind: Literal["video", "audio"], label: str) -> Iterator[Any]:
    """Opens a file's main video or audio stream. Errors while decoding it name the file too."""
    try:
        # Pass a file object, since FFmpeg would read `:` in a path as a protocol.
        with file_of(source) as file, _opened(file, kind) as box:
            if (stream := box.streams.best(kind)) is None:
                raise ValueError(f"it has no {kind} track")
            if stream.codec_context is None or stream.codec_context.name == "webp":
                raise ValueError(f"its {kind} is in a codec that cannot be decoded: convert it")
            if kind == "video":
                _limit_frame_size(stream)
            yield stream
    except av.error.PatchWelcomeError as error:
        reason = ValueError("it is in a form that FFmpeg cannot decode: convert it, part by part")
        raise unreadable(label, reason) from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise unreadable(label, error) from error


def _opened(file: IO[bytes], kind: str) -> Any:
    try:
        return av.open(file, "r", **_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"it is empty, cut short, or no {kind} file ({error.strerror})") from error


def _limit_frame_size(stream: Any) -> None:
    """Limits the frame size in the decoder too, as oversized streams may state no size."""
    if stream.width * stream.height > MOST_FRAME_PIXELS:
        raise ValueError(f"it is {stream.width} x {stream.height}, and {_FRAME_LIMIT}")
    stream.codec_context.options |= _OPTIONS["options"]


def video_packets(stream: Any) -> Iterator[Any]:
    """A stream's non-empty packets, from the next keyframe on."""
    packets = dropwhile(lambda each: not each.is_keyframe, stream.container.demux(stream))
    return (packet for packet in packets if packet.size)


def decoded_frames(stream: Any, packets: Iterable[Any] | None = None) -> Iterator[Any]:
    """Decodes a stream, skipping a few invalid packets, such as tags or padding, as players do.

    A None among `packets` drains the decoder and resets it.
    """
    good = bad = 0
    for packet in stream.container.demux(stream) if packets is None else packets:
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            bad += 1
            frames = []
        except av.FFmpegError as error:
            if stream.type == "video" and error.errno == errno.EINVAL:  # how max_pixels fails
                raise ValueError(
                    f"its decoder refuses it, most likely because {_FRAME_LIMIT}"
                ) from error
            raise
        else:
            good += 1
        if packet is None:
            stream.codec_context.flush_buffers()
        yield from frames
    if bad > good * MAX_DAMAGED_SHARE:
        raise ValueError(f"it is damaged: {bad} of its {good + bad} packets cannot be decoded")
