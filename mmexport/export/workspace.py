"""Replaces a bundle atomically, with helpers for locks, free disk space, hard links and fsync."""

import ctypes
import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from mmexport.export.options import Progress
from mmexport.runtime.bundle.folder import is_bundle
from mmexport.runtime.disk_cache import engine_cache_root
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError, ShortageError
from mmexport.runtime.utils import copy_permissions, size_text

RESUMABLE_DAYS = 7
_OURS = re.compile(
    r"(manifest|tokenizer)\.json|(tower|decoder|media_decoder|drafter)\.(weights|portable\.onnx"
    rf"|probe\.safetensors|(\d+\.)?({'|'.join(Target)})\.(weights|(batch\.|kernels\.)?onnx|engine))"
)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path) -> None:
    if os.path.ismount(destination):
        raise MMExportError(
            f"{destination} is a mount point, which cannot be replaced: choose a folder inside it"
        )
    if (cache := engine_cache_root()) and cache.resolve().is_relative_to(destination):
        raise MMExportError(
            f"the engine cache {cache} lies in {destination}, which a build replaces: set "
            "TRT_CACHE_PATH to another folder"
        )
    is_empty = destination.is_dir() and not any(destination.iterdir())
    if destination.exists() and not is_empty and not is_bundle(destination):
        raise MMExportError(
            f"{destination} exists and is not a bundle, so it was left alone: choose another -o"
        )
    if destination.exists() and not os.access(destination, os.W_OK):
        raise MMExportError(
            f"{destination} is write-protected, so it was left alone: allow writing, or choose "
            "another -o"
        )


@dataclass(frozen=True)
class Workspace:
    """The temporary folders of one build."""

    bundle: Path  # the new bundle, empty at first
    kept: Path  # finished components, which survive an interruption
    scratch: Path  # holds `bundle` and other temporary files, and is always deleted


@contextmanager
def staged(destination: Path, progress: Progress, uses_kept: bool = True) -> Iterator[Workspace]:
    """Lock `destination` and yield a workspace, whose `bundle` replaces it on success."""
    root = destination.with_name(f".{destination.name}.building")
    scratch, kept, lock = root / "scratch", root / "kept", root / "lock"
    for other in destination.parent.glob(".*.building"):
        if other != root:
            _sweep(other)
    with locked(lock, progress, f"waiting for another build of {destination}"):
        _clear_scratch(root)
        workspace = Workspace(scratch / "new", kept, scratch)
        workspace.bundle.mkdir(parents=True)
        kept.mkdir(exist_ok=True)
        spares_kept = not uses_kept and any(kept.glob("*.json"))
        try:
            yield workspace
            check_destination(destination)
            if destination.exists():
                copy_users_files(destination, workspace.bundle, link)
                _keep_permissions(destination, workspace)
            holds_the_shell = destination.is_dir() and destination.samefile(os.curdir)
            _swap_in(workspace.bundle, destination)
            spares_kept = False
            if holds_the_shell:
                progress("note: the current folder was replaced; run `cd .` to see the new one")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise MMExportError(
                f"cannot finish {destination} ({error.strerror}): make room, or choose another -o"
            ) from error
        except (KeyboardInterrupt, SystemExit, ShortageError):
            if any(kept.glob("*.json")):
                progress(f"the next build resumes from {root}, which can also be deleted")
                spares_kept = True
            raise
        finally:
            for folder in [scratch] if spares_kept else [scratch, kept]:
                _remove(folder)
            with suppress(OSError):  # `root` may still hold `kept`, or the next build's lock
                lock.unlink()
                root.rmdir()


def copy_users_files(bundle: Path, folder: Path, copy: Callable[[str, str], object]) -> None:
    """Copy the files in a bundle's folder that no build wrote, such as a README or .git."""

    def ignored(parent: str, names: list[str]) -> list[str]:
        return list(filter(_OURS.fullmatch, names if Path(parent) == bundle else ()))

    shutil.copytree(bundle, folder, True, ignored, copy, dirs_exist_ok=True)


def make_writable(folder: Path) -> None:
    """Let the owner change a folder and those in it. Files are left, as they may be hard links."""
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(Path(parent).stat().st_mode | stat.S_IWUSR)


def _remove(folder: Path) -> None:
    make_writable(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _keep_permissions(earlier: Path, workspace: Workspace) -> None:
    """Give the new bundle and its files the permissions of those that they replace."""
    for new in list(workspace.bundle.iterdir()):
        old = earlier / new.name
        if _OURS.fullmatch(new.name) and old.is_file() and _access_to(old) != _access_to(new):
            if new.suffix == ".engine":  # the cache and other bundles share it by hard links
                Path(shutil.copyfile(new, workspace.scratch / new.name)).replace(new)
                flush(new)
            copy_permissions(old, new)
    copy_permissions(earlier, workspace.bundle)


def _access_to(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_mode, status.st_uid, status.st_gid


def _clear_scratch(root: Path) -> None:
    old, bundle = root / "scratch" / "old", root.with_name(root.stem[1:])
    if old.exists() and not bundle.exists():  # a build was killed in `_swap_in`
        old.rename(bundle)
    _remove(root / "scratch")


def _sweep(root: Path) -> None:
    """Clean up after a killed build of another bundle, which may never be built again."""
    if (root / "kept").is_dir():
        with suppress(OSError), FileLock(root / "lock", timeout=0):  # a Timeout is an OSError
            _clear_scratch(root)
            age = time.time() - (root / "kept").stat().st_mtime
            if age > RESUMABLE_DAYS * 24 * 3600 or not any(root.glob("kept/*.json")):
                shutil.rmtree(root)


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
    """Swap two folders atomically. Returns False if the OS or the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return bool(rename(*paths, _RENAME_EXCHANGE) == 0)


def check_disk(folder: Path, weights_bytes: int, engine_bytes: int) -> None:
    """Require enough free space. An engine cache on another disk needs its own copy of engines."""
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


@contextmanager
def locked(path: Path, progress: Progress, waiting: str) -> Iterator[None]:
    """Hold a file lock, which the OS releases even if this process is killed."""
    lock, has_waited = FileLock(path), False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=float(has_waited))
        except Timeout:
            if not has_waited:
                progress(waiting)
            has_waited = True
        except FileNotFoundError:  # the lock's last holder removed the folder
            path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        lock.release()


def link(source: Path | str, destination: Path | str) -> None:
    """Hard-link a file, or copy it if that fails. Neither path may be written to afterwards."""
    Path(destination).unlink(missing_ok=True)
    try:
        os.link(Path(source).resolve(), destination)
    except OSError:
        shutil.copyfile(source, destination)


def flush(path: Path) -> None:
    """Fsync a file, or a power cut after a rename could keep its name and lose its content."""
    with path.open("rb" if os.name == "posix" else "r+b") as file:
        os.fsync(file.fileno())
