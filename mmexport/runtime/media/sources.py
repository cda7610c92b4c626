"""Where a message says that an encoded file is, and opening it."""

import base64
import io
import os
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmexport.runtime.errors import MMExportError

Encoded = Path | bytes


def locate(source: object, other_forms: str) -> Encoded:
    """Raises OSError or ValueError, for the caller to add what it was reading."""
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


def file_of(source: Encoded) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def ends_of(source: Encoded, size: int) -> bytes:
    """The first and the last `size` bytes, joined. All of a source that is no longer than that."""
    with file_of(source) as file:
        head = file.read(size)
        file.seek(max(len(head), file.seek(0, io.SEEK_END) - size))
        return head + file.read()


def label_of(source: object, kind: str, where: str) -> str:
    """What an error calls it."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5] != "data:"):
        return f"{kind} {os.fspath(source):.300}"
    return f"the {kind} in {where}"


def unreadable(label: str, error: Exception) -> MMExportError:
    reason = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
    if isinstance(error, MemoryError):
        reason = "there is not enough memory for it: scale it down"
    return MMExportError(f"cannot read {label}: {reason}")
