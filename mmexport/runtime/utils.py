"""Small helpers that know nothing of models: files, sizes, versions and threads."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, TypeVar

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import psutil
from numpy.typing import NDArray
from packaging.version import Version
from pydantic import TypeAdapter, ValidationError

from mmexport.runtime.errors import MMExportError

_BOOLEAN = TypeAdapter(bool)

Part = TypeVar("Part")
Value = TypeVar("Value")
MOST_THREADS = 8  # more threads would only wait for memory
LEAST_PIXELS = 1 << 18  # the fewest pixels that are worth a thread

Array = NDArray[Any]


def env_flag(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "").strip()
    try:
        return _BOOLEAN.validate_python(text) if text else default
    except ValidationError as error:
        raise MMExportError(f"{name} is {text!r}: set it to 1 or 0") from error


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def even_runs(weights: Sequence[int], count: int) -> list[range]:
    """Split `weights` into `count` non-empty index ranges, minimising the largest sum."""
    totals = [0, *accumulate(weights)]

    @cache
    def best(start: int, runs: int) -> tuple[list[int], list[range]]:
        """The best split from `start` on: its sums, largest first, and its ranges."""
        if runs == 1:
            return [totals[-1] - totals[start]], [range(start, len(weights))]
        options = []
        for stop in range(start + 1, len(weights) - runs + 2):
            loads, rest = best(stop, runs - 1)
            loads = sorted([totals[stop] - totals[start], *loads], reverse=True)
            options.append((loads, [range(start, stop), *rest]))
        return min(options, key=lambda option: option[0])

    return best(0, count)[1]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compute_threads() -> int:
    """The thread count for matmuls, which gain nothing from hyper-threading."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def shares_of(count: int, pixels: int) -> list[range]:
    """Split `count` rows, columns or tiles, of `pixels` in all, into one range per thread."""
    threads = max(min(usable_cores(), MOST_THREADS, pixels // LEAST_PIXELS, count), 1)
    return [range(count * n // threads, count * (n + 1) // threads) for n in range(threads)]


def in_parallel(work: Callable[[Part], Value], parts: Sequence[Part]) -> list[Value]:
    if len(parts) == 1:
        return [work(parts[0])]
    with ThreadPoolExecutor(min(len(parts), usable_cores(), MOST_THREADS)) as threads:
        return list(threads.map(work, parts))


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def stamp_of(path: Path) -> tuple[int, ...]:
    """A file's fingerprint, which changes on a write or replacement but not a link or move."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def strict_stamp_of(path: Path) -> tuple[int, ...]:
    """A fingerprint that also changes on a copy that sets the time back, and so on a link too."""
    return *stamp_of(path), path.stat().st_ctime_ns


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}")  # within 255 bytes
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def overwriting(path: Path) -> Iterator[IO[bytes]]:
    """Write a user's file atomically, through any symbolic link, and keeping its permissions."""
    with replacing(real := path.resolve()) as partial:
        partial.touch(0o600 if real.exists() else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            copy_permissions(real, partial)


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy a file's mode and access lists and, as far as this user may, its group and owner."""
    theirs, ours = source.stat(), destination.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(destination, -1, theirs.st_gid)
            os.chown(destination, theirs.st_uid, -1)
    with suppress(PermissionError):  # some file systems, such as FAT, have no modes
        shutil.copystat(source, destination)
        os.utime(destination, ns=(ours.st_atime_ns, ours.st_mtime_ns))


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"


def version_numbers(version: str) -> tuple[int, ...]:
    return Version(version).release
