"""The bundles that `mmexport run` builds when it is given a checkpoint."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from mmexport.export.hub import NESTED_COMPANIONS, locate_settings, model_folder
from mmexport.export.targets import Progress, choose_targets
from mmexport.runtime.bundle import is_bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.manifest import Source


def _files_of(root: Path) -> list[Path]:
    folder = model_folder(root)
    paths = [*sorted(folder.iterdir()), *(folder.parent / name for name in NESTED_COMPANIONS)]
    return [path for path in paths if path.is_file()]


def cached_bundle(source: Source, target: Target | None, progress: Progress) -> Path:
    """Builds with the defaults, unless these very files have been built before."""
    (target,) = choose_targets([target] if target else [], None)
    folder, pinned = locate_settings(source)
    # A commit never changes, and its folder grows when the weights arrive.
    files = [] if pinned.revision else _files_of(folder)
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    identity = repr((version("mmexport"), str(target), pinned.model, pinned.revision, stamps))
    root = Path(os.environ.get("MMEXPORT_CACHE") or user_cache_path("mmexport"))
    destination = root / "bundles" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not is_bundle(destination):
        from mmexport.export.build import BuildOptions, build  # torch takes seconds to import

        progress(f"building {source.model} into {destination}")
        build(pinned, destination, BuildOptions(targets=[target]), progress)
    return destination
