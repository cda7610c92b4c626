"""Finds and opens media files, decodes their streams, and states the limits on their size."""

import base64
import errno
import io
import os
import re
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
from mmexport.runtime.media.io.containers import bytes_held, is_short, read_at
from mmexport.runtime.utils import version_numbers

MOST_PIXELS = 250_000_000  # in one image: the largest cameras in phones have 200 million
MOST_PIXELS_IN_ALL = 4 * MOST_PIXELS  # in one request's images, which are held together
MOST_FRAME_PIXELS = 8192 * 8192
MOST_FRAMES = 500_000  # in a file: over four hours at 30 a second
MOST_AUDIO_HOURS = 24
MOST_PARTS = 20_000  # in one request: its messages and parts, and the pages and frames in those

MediaSource = Path | bytes

# A playlist could otherwise make FFmpeg open other files and addresses.
_NO_LINKS = {"protocol_whitelist": "none"}
_OPTIONS: dict[str, Any] = {"options": {"max_pixels": str(MOST_FRAME_PIXELS)}}
# Earlier ones refuse a tag that is not UTF-8. PyAV 19, which needs Python 3.12, has no such option.
if version_numbers(av.__version__) < (19,):
    _OPTIONS["metadata_errors"] = "ignore"
FRAME_LIMIT = f"a frame may have {MOST_FRAME_PIXELS:,} pixels: scale it down"
MAX_DAMAGED_SHARE = 0.1
# In formats whose timestamps may jump, a gap of more seconds than this is closed, as in ffplay.
LONGEST_STEP = 10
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
            # FFmpeg rates no track that starts too late for it to have seen a packet.
            stream = box.streams.best(kind) or next(iter(getattr(box.streams, kind)), None)
            if stream is None:
                raise too_short(file) or ValueError(f"it has no {kind} track")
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


def open_container(file: IO[bytes]) -> Any:
    # FFmpeg takes a streamed WAV's length of 0 as unknown, but a streamed RF64's as true.
    is_streamed = re.match(rb"(?s)RF64.{8}ds64.{12}\0{8}", read_at(file, 0, 36))
    unbounded = {"ignore_length": "1"} if is_streamed else {}
    file.seek(0)
    return av.open(file, "r", container_options=_NO_LINKS | unbounded, **_OPTIONS)


def _opened(file: IO[bytes], kind: str) -> Any:
    try:
        return open_container(file)
    except (av.FFmpegError, OSError) as error:
        reason = f"it is empty, cut short, or no {kind} file ({error.strerror})"
        raise too_short(file) or ValueError(reason) from error


def too_short(file: IO[bytes]) -> ValueError | None:
    """The error for a file that cannot be opened, if that is because its end is missing."""
    reason = f"it is cut short: it holds {bytes_held(file)}, too few to open it"
    return ValueError(reason) if is_short(file) else None


def _limit_frame_size(stream: Any) -> None:
    """Limits the frame size in the decoder too, as oversized streams may state no size."""
    if stream.width * stream.height > MOST_FRAME_PIXELS:
        raise ValueError(f"it is {stream.width} x {stream.height}, and {FRAME_LIMIT}")
    stream.codec_context.options |= _OPTIONS["options"]


def packets_of(stream: Any, is_partial: bool, all_streams: bool = False) -> Iterator[Any]:
    """Demuxes a file. Some demuxers fail where one breaks off, which ends a partial one."""
    try:
        yield from stream.container.demux(*([] if all_streams else [stream]))
    except IndexError:  # PyAV's, after the last packet, if a broadcast has gained a track
        return
    except av.FFmpegError:
        if not is_partial:
            raise
        (empty := av.Packet()).stream = stream  # drains the decoder, as at the end of a whole file
        yield empty


def video_packets(stream: Any, is_partial: bool = False) -> Iterator[Any]:
    """A stream's non-empty packets, from the next keyframe on."""
    packets = dropwhile(lambda each: not each.is_keyframe, packets_of(stream, is_partial))
    return (packet for packet in packets if packet.size)


def decoded_frames(stream: Any, packets: Iterable[Any], is_partial: bool = False) -> Iterator[Any]:
    """Decodes a stream, skipping a few invalid packets, such as tags or padding, as players do.

    A None among `packets` drains the decoder and resets it.
    """
    good = bad = 0
    for packet in packets:
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            bad += 1
            frames = []
        except av.FFmpegError as error:
            if stream.type == "video" and error.errno == errno.EINVAL:  # how max_pixels fails
                raise ValueError(
                    f"its decoder refuses it, most likely because {FRAME_LIMIT}"
                ) from error
            if not is_partial:
                raise
            frames = []
        else:
            good += 1
        if packet is None:
            stream.codec_context.flush_buffers()
        yield from frames
    if bad > good * MAX_DAMAGED_SHARE and not is_partial:
        raise ValueError(f"it is damaged: {bad} of its {good + bad} packets cannot be decoded")
