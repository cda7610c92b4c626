"""Opening a video or audio file with PyAV."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import dropwhile
from typing import IO, Any, Literal

import av

from mmexport.runtime.media.limits import MOST_FRAME_PIXELS
from mmexport.runtime.media.sources import Encoded, file_of, unreadable

_OPTIONS: dict[str, Any] = {
    # A playlist could otherwise make FFmpeg open other files and addresses.
    "container_options": {"protocol_whitelist": "none"},
    "options": {"max_pixels": str(MOST_FRAME_PIXELS)},
    "metadata_errors": "ignore",
}
_FRAME_LIMIT = f"a frame may have {MOST_FRAME_PIXELS:,} pixels: scale it down"
MAX_DAMAGED_SHARE = 0.1
Opened = AbstractContextManager[Any]  # gives the stream


@contextmanager
def open_stream(source: Encoded, kind: Literal["video", "audio"], label: str) -> Iterator[Any]:
    """The file's main stream of that kind. Errors while decoding it name the file too."""
    try:
        # A file object, since FFmpeg would read `:` in a path as a protocol.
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
    """A stream whose frames were too large to probe may state no size."""
    if stream.width * stream.height > MOST_FRAME_PIXELS:
        raise ValueError(f"it is {stream.width} x {stream.height}, and {_FRAME_LIMIT}")
    stream.codec_context.options |= _OPTIONS["options"]


def video_packets(stream: Any) -> Iterator[Any]:
    """From the next keyframe on."""
    packets = dropwhile(lambda each: not each.is_keyframe, stream.container.demux(stream))
    return (packet for packet in packets if packet.size)


def decoded_frames(stream: Any, packets: Iterable[Any] | None = None) -> Iterator[Any]:
    """Passes over the odd packet that is not media, such as a tag or padding, as players do.

    Among `packets`, None ends a run, after which the decoder starts afresh.
    """
    good = bad = 0
    for packet in stream.container.demux(stream) if packets is None else packets:
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            bad += 1
            frames = []
        except av.FFmpegError as error:
            if stream.type == "video" and error.errno == errno.EINVAL:  # as it takes max_pixels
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
