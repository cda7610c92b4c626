"""Caches engines and kernel timings between builds, keyed by everything they depend on."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from mmexport.export.options import Progress
from mmexport.export.workspace import flush, link, locked
from mmexport.runtime.bundle.components import Engine
from mmexport.runtime.disk_cache import engine_cache_root, matches_digest
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import key_of, replacing


def find_engine(key: str) -> tuple[Engine, Path] | None:
    """The cached engine's record and file, or None if absent or the file's digest has changed."""
    if (root := engine_cache_root()) is None:
        return None
    entry = root / "engines" / key
    with suppress(OSError, ValidationError):
        engine = Engine.model_validate_json((entry / "record.json").read_bytes())
        if engine.key == key and matches_digest(entry / "engine", engine.digest):
            return engine, entry / "engine"
    return None


def cached_engine(key: str, path: Path, build: Callable[[], Engine], progress: Progress) -> Engine:
    """Put the engine at `path`: from the cache, or by calling `build`, which writes it there."""
    if (root := engine_cache_root()) is None:
        return build()
    entry = root / "engines" / key
    if (found := find_engine(key)) is None:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MMExportError(
                f"cannot write to the engine cache ({error}): set TRT_CACHE_PATH to another "
                "folder, or TRT_CACHE_ENABLED=0"
            ) from error
        waiting = f"waiting for another build of {path.name}"
        with locked(entry.with_suffix(".lock"), progress, waiting):
            if (found := find_engine(key)) is None:
                engine = build()
                _store(entry, engine, path)
                return engine
    progress(f"{path.name} is in the cache")
    link(found[1], path)
    return found[0].model_copy(update={"file": path.name})


def _store(entry: Path, engine: Engine, path: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)  # whatever a killed build left
    with replacing(entry / "engine") as partial:
        link(path, partial)
    with replacing(entry / "record.json") as partial:
        partial.write_text(engine.model_dump_json(), encoding="utf-8")


@contextmanager
def timing_cache(private: Path, *identity: object) -> Iterator[Path | None]:
    """Yield a copy of the timing cache, kept on success, so a killed builder damages nothing."""
    if (root := engine_cache_root()) is None:
        yield None
        return
    shared = root / "timings" / key_of(*identity)
    if shared.exists():
        shutil.copyfile(shared, private)
    yield private
    if private.exists():
        with replacing(shared) as partial:
            shutil.copyfile(private, partial)
            flush(partial)
