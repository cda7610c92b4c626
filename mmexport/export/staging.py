"""Writing a bundle so that it appears whole or not at all."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmexport.runtime.bundle import is_bundle
from mmexport.runtime.errors import MMExportError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path) -> None:
    if os.path.ismount(destination):
        raise MMExportError(
            f"{destination} is a mount point, which cannot be replaced: choose a folder inside it"
        )
    is_empty = destination.is_dir() and not any(destination.iterdir())
    if destination.exists() and not is_empty and not is_bundle(destination):
        raise MMExportError(
            f"{destination} exists and is not a bundle, so it was left alone: choose another -o"
        )


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to fill, which takes the destination's place only if the block succeeds."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", dir=destination.parent))
    try:
        folder = workspace / "new"  # a level down, since mkdtemp's own folder is private
        folder.mkdir()
        yield folder
        check_destination(destination)
        _swap_in(folder, destination)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _swap_in(folder: Path, destination: Path) -> None:
    if not destination.exists():
        folder.rename(destination)
    elif not _exchange(folder, destination):
        old = folder.with_name("old")
        try:
            destination.rename(old)
            folder.rename(destination)
        finally:
            if not destination.exists():
                old.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return bool(rename(*paths, _RENAME_EXCHANGE) == 0)
