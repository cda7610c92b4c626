"""Whether this machine has the memory and the disk for a build."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from mmexport.runtime.backends.cuda import Gpu
from mmexport.runtime.cache_folder import engine_cache_root
from mmexport.runtime.errors import ShortageError
from mmexport.runtime.summary import size_text

BUILDER_RAM_PER_WEIGHT = 3.1
BUILDER_BASE_RAM, GPU_BUILDER_BASE_RAM = 10**9, 3 * 10**9
# Of all the RAM and not of what is free, so that a machine always cuts a model the same way.
USABLE_SHARE = 0.75
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _container_limits() -> Iterator[int]:
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            yield int(text)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_container_limits()])


def largest_buildable_weights(gpu: Gpu | None = None) -> float:
    """`gpu` is the one that TensorRT builds on. It holds the weights too, and kernels to time."""
    room = USABLE_SHARE * total_memory()
    if gpu is None:
        return (room - BUILDER_BASE_RAM) / BUILDER_RAM_PER_WEIGHT
    in_ram = (room - GPU_BUILDER_BASE_RAM) / (BUILDER_RAM_PER_WEIGHT + gpu.is_integrated)
    return min(in_ram, USABLE_SHARE * gpu.memory / 2)


def check_disk(folder: Path, weights_bytes: int, engine_bytes: int) -> None:
    """An engine is stored once where the cache and the bundle share a disk, and else on both."""
    needs = [(folder, weights_bytes + engine_bytes)]
    cache = engine_cache_root() if engine_bytes else None
    if cache is not None and _existing(cache).stat().st_dev != _existing(folder).stat().st_dev:
        needs.append((cache, engine_bytes))
    for path, needed in needs:
        if (free := shutil.disk_usage(_existing(path)).free) < needed:
            other = "set TRT_CACHE_PATH" if path is cache else "choose another -o"
            old_engines = f"; old engines in {cache} can be deleted" if cache else ""
            raise ShortageError(
                f"this build needs {size_text(needed)} in {path}, and {size_text(free)} is free: "
                f"make room, or {other}{old_engines}"
            )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
