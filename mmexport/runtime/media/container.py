"""Opening a video or audio file with PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import av

from mmexport.runtime.media.sources import Encoded, unreadable

# A playlist could otherwise make FFmpeg open other files and addresses.
_THIS_FILE_ONLY = {"protocol_whitelist": "none"}
MAX_DAMAGED_SHARE = 0.1


@contextmanager
def open_stream(source: Encoded, kind: Literal["video", "audio"], label: str) -> Iterator[Any]:
    """The file's main stream of that kind. Errors while decoding it name the file too."""
    try:
        # A file object, since FFmpeg would read `:` in a path as a protocol.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            av.open(file, "r", container_options=_THIS_FILE_ONLY, metadata_errors="ignore") as box,
        ):
            if (stream := box.streams.best(kind)) is None:
                raise ValueError(f"it has no {kind} track")
            yield stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise unreadable(label, error) from error


def decoded_frames(stream: Any) -> Iterator[Any]:
    """Passes over the odd packet that is not media, such as a tag or padding, as players do."""
    good = bad = 0
    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            bad += 1
            continue
        good += len(frames)
        yield from frames
    if bad > good * MAX_DAMAGED_SHARE:
        raise ValueError(f"it is damaged: {bad} of its {good + bad} packets cannot be decoded")
