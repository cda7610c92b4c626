"""Makes the memory that large media used go back to the system.

glibc unmaps a freed block only above a threshold, which rises to as much as 32 MB as such blocks
are freed. Smaller ones stay in the heap of the thread that made them, and there are many threads.
"""

import ctypes
import platform

from PIL import Image

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_LARGE = 4 << 20  # above what a decode step allocates, which would be slower in fresh pages


def keep_images_whole() -> None:
    """Has Pillow take one block for an image. Its usual blocks of 16 MB would stay in the heap."""
    Image.core.set_block_size(1 << 30)  # type: ignore[attr-defined]


def unmap_large_blocks() -> None:
    """Fixes glibc's thresholds. They are global, so call this only in a process of our own."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE)


def share_one_heap() -> None:
    """Gives new threads no heaps of their own, which fragment over a long run. Global too."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Returns the free pages between the heap's live blocks, such as a video's frames leave."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
