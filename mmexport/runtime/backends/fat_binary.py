"""Which GPUs a CUDA library has code for, read from the headers of its fat binaries."""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # with the header's version and length
SIZE = struct.Struct("<Q")  # of the entries that follow
ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header bytes, code bytes, capability, flags
PTX = 1
ARCH_SPECIFIC = 1 << 20  # as in sm_90a


class Code(NamedTuple):
    capability: int
    is_ptx: bool
    is_specific: bool

    def runs_on(self, capability: int) -> bool:
        """The driver compiles PTX for any later GPU. Machine code keeps to its major version."""
        if self.is_specific:
            return capability == self.capability
        is_same_major = capability // 10 == self.capability // 10
        return capability >= self.capability and (self.is_ptx or is_same_major)


def code_in(library: Path) -> Iterator[Code]:
    with (
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        at, last = 0, len(content) - ENTRY.size
        while 0 <= (at := content.find(MAGIC, at)) <= last:
            (size,) = SIZE.unpack_from(content, at + len(MAGIC))
            at += len(MAGIC) + SIZE.size
            end = min(at + size, last + 1)
            while at < end:
                kind, header, code, capability, flags = ENTRY.unpack_from(content, at)
                yield Code(capability, kind == PTX, bool(flags & ARCH_SPECIFIC))
                at = min(at + max(header, ENTRY.size) + code, len(content))


def capabilities_if_unfit(library: Path, capability: int) -> list[int]:
    """Those that it was compiled for. Empty if some of its code fits, or it cannot be read."""
    found = set()
    try:
        for code in code_in(library):
            if code.runs_on(capability):
                return []
            found.add(code.capability)
    except (OSError, ValueError):  # loading it will say what is wrong
        return []
    return sorted(found)
