"""Frees a library's memory from the files that it mapped, so that they can be overwritten.

ONNX Runtime maps every tensor of a weights file, and goes on reading those that it does not pack,
such as the embedding table. Handing it the weights in memory instead would double the peak.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mmexport.runtime.errors import MMExportError

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_PIECE = 1 << 24
_locks: dict[Path, threading.Lock] = {}


@contextmanager
def copying_mappings(paths: Sequence[Path]) -> Iterator[None]:
    """On Linux, replace each mapping of `paths` that the block leaves behind with a copy."""
    if sys.platform != "linux":
        yield
        return
    paths = [path.resolve() for path in paths]
    # Two loads of one file take turns, or one would replace mappings that the other is dropping.
    with _locks.setdefault(paths[0], threading.Lock()):
        before = _mappings_of(paths)
        yield
        try:
            for addresses in _mappings_of(paths) - before:
                _replace_with_copy(addresses)
        except OSError as error:
            raise MMExportError(
                f"cannot hold {paths[0]} in memory ({error.strerror}): free some, and check that "
                "nothing is writing to the file"
            ) from error


def file_in_memory(name: str) -> int:
    """The descriptor of a new, empty file. Conda's Python is built without os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mappings_of(paths: Sequence[Path]) -> set[range]:
    names = {os.fsencode(path).replace(b"\n", rb"\012") for path in paths}
    found = set()
    for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
        fields = line.split(maxsplit=5)  # addresses, access, offset, device, inode, path
        if fields[5:] and fields[5] in names and fields[1].endswith(b"p"):
            found.add(range(*(int(address, 16) for address in fields[0].split(b"-"))))
    return found


def _replace_with_copy(addresses: range) -> None:
    """Copy the pages to a file in memory, and map that at the same addresses."""
    # Writing to each page would not do: truncating a file drops its private copies too.
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_size_t
    map_at.argtypes = *[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    with os.fdopen(file_in_memory("weights"), "wb") as copy:
        for start in addresses[::_PIECE]:  # in pieces, so that little is in memory twice
            size = min(_PIECE, addresses.stop - start)
            copy.write((ctypes.c_char * size).from_address(start))
            copy.flush()
            if map_at(start, size, access, flags, copy.fileno(), start - addresses.start) != start:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
