"""Builds and caches a bundle when `run` or `serve` is given a checkpoint."""

from importlib.metadata import version
from pathlib import Path

from mmexport.export.checkpoint.files import source_files
from mmexport.export.checkpoint.hub import locate_settings
from mmexport.export.options import BuildOptions, LimitOptions, Progress
from mmexport.export.plan.targets import builder_version, named_targets, with_defaults
from mmexport.graphs.plugins import plugin_keys
from mmexport.runtime.backends.compatibility import gpu_kind
from mmexport.runtime.backends.cuda import find_gpu
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.disk_cache import own_cache_root
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.utils import key_of


def cached_bundle(
    source: Source, load: LoadOptions, progress: Progress, max_batch: int | None = None
) -> Path:
    """The cached bundle of this checkpoint for this machine, built if absent or damaged."""
    target, tower, decoder = (
        n and Target(n) for n in (load.target, load.tower_backend, load.decoder_backend)
    )
    options = BuildOptions(
        targets=[target] if target else [],
        tower_backend=tower or None,
        decoder_backend=decoder or None,
        devices=load.devices,
        limits=LimitOptions(max_batch=max_batch, max_adapters=len(load.adapters) or None),
    )
    wanted = with_defaults(named_targets(options, only_tower=False), options)
    devices = options.devices or [0]
    builders = [
        (builder_version(target), gpu_kind(target, find_gpu(devices[0])))
        for target in wanted.all
        if target.has_engines
    ]
    folder, pinned, adapters = locate_settings(source)
    # A hub commit identifies its files, whose list would change once the weights are downloaded.
    local = [] if pinned.revision else [folder]
    local += [
        path for path, name in zip(adapters, pinned.loras, strict=True) if Path(name).is_dir()
    ]
    stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in source_files(*local)]
    key = key_of(
        version("mmexport"),
        wanted,
        builders,
        devices,
        options.limits,
        pinned,
        stamps,
        *plugin_keys(),
    )
    destination = own_cache_root() / "bundles" / key[:16]
    if _is_whole(destination):
        progress(f"{source.model} is already built, in {destination}")
    else:
        from mmexport.export.build import build  # torch takes seconds to import

        progress(f"building {source.model} into {destination}")
        build(pinned, destination, options, progress)
    return destination


def _is_whole(folder: Path) -> bool:
    try:
        bundle = Bundle.open(folder)
        for name in bundle.manifest.digests:
            bundle.file(name)
    except MMExportError:
        return False
    return True
