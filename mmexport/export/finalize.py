"""The half of a build that needs no torch: lowers graphs, builds engines and checks the bundle."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from mmexport.export.engines.builder import EngineJob
from mmexport.export.engines.cache import cached_engine, find_engine
from mmexport.export.lowering.kernels import is_batch_invariant, takes_kernels
from mmexport.export.lowering.lower import allow_batches_of_drafts, lower, ports_of, stage_graph
from mmexport.export.lowering.weights import share_derived, write_derived
from mmexport.export.options import BuildOptions, Progress
from mmexport.export.plan.budget import check_built
from mmexport.export.plan.limits import stage_profiles
from mmexport.export.plan.stages import StagePlan, StagePlans
from mmexport.export.verify.probes import check_probes
from mmexport.export.workspace import check_disk, flush, link
from mmexport.runtime.bundle.components import Component, Engine, Quality, Stage
from mmexport.runtime.bundle.contract import VERIFY
from mmexport.runtime.bundle.folder import TOKENIZER_FILE, Bundle, write_manifest
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.memory_estimate import ENGINE_OVER_WEIGHTS
from mmexport.runtime.disk_cache import digest_of, engine_cache_root, matches_digest
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.runners.tolerances import Check

Stages = dict[tuple[str, Target], list[Stage]]  # by component name and target


def finalize(
    bundle: Bundle,
    plans: StagePlans,
    earlier: Bundle | None,
    options: BuildOptions,
    progress: Progress,
    assess: Callable[[Bundle], Quality] | None = None,
) -> list[Check]:
    """Write and check each target's files and the manifest, reusing the `earlier` bundle's."""
    components = {component.name: component for component in bundle.manifest.components}
    stages: Stages = {}
    jobs: list[tuple[list[Stage], int, EngineJob]] = []
    changed: dict[Target, None] = {}
    for (name, target), plan in plans.items():
        component = components[name]
        if kept := _kept_stages(earlier, bundle, component, target, plan, progress):
            stages[name, target] = kept
            continue
        progress(f"lowering the {name} for {target} ({plan.lowering} ops)")
        changed[target] = None
        stages[name, target] = lowered = lower_stages(bundle, component, target, plan)
        for index, stage in enumerate(lowered if plan.builds_engines else ()):
            jobs.append((lowered, index, EngineJob(bundle, target, component, stage)))
    _check_disk(bundle, [job for *_, job in jobs], earlier)
    for lowered, index, job in jobs:
        engine = _engine_for(job, earlier, progress)
        lowered[index] = job.stage.model_copy(update={"engine": engine})

    write_manifest(manifest := _with_stages(bundle, stages), bundle.folder)
    wanted = [t for t in changed if any(r.is_wanted for (_, of), r in plans.items() if of == t)]
    check_built(manifest, wanted, options.memory_budget)
    progress("checking the probes")
    checks = list(check_probes(Bundle.open(bundle.folder), list(changed), remembers=True))
    if failed := next((check for check in checks if check.failed), None):
        raise MMExportError(f"the new bundle was discarded, because {failed}")
    if assess is not None:
        quality = assess(Bundle.open(bundle.folder))
        manifest = manifest.model_copy(update={"quality": quality})
        write_manifest(manifest, bundle.folder)
    _check_quality(manifest.quality, options.quantization.max_kl)
    for path in bundle.folder.iterdir():
        if path.is_file():
            flush(path)
    return checks


def lower_stages(
    bundle: Bundle, component: Component, target: Target, plan: StagePlan
) -> list[Stage]:
    """Cut a component's portable graph into the planned stages, and write each for `target`."""
    portable, stages = ir.load(bundle.file(component.portable_graph)), []
    precision = bundle.manifest.precision
    for index, layers in enumerate(plan.stages):
        name = f"{component.name}.{index}" if len(plan.stages) > 1 else component.name
        model = stage_graph(portable, layers)
        lower(model, component, target, plan.lowering, precision)
        own_weights = bundle.folder / f"{name}.{target}.weights"
        stage = Stage(
            name=name,
            inputs=ports_of(list(model.graph.inputs), component),
            outputs=ports_of(list(model.graph.outputs), component),
            first_layer=layers.start,
            layer_count=len(layers),
            graph=f"{name}.{target}.onnx",
            own_weights=own_weights.name if write_derived(model, own_weights) else None,
            lowering=plan.lowering,
            profiles=tuple(stage_profiles(component, target, plan.lowering).items()),
        )
        _save(model, bundle.folder / stage.graph)
        is_batched = VERIFY in component.profiles and bundle.manifest.limits.max_batch > 1
        if is_batched and allow_batches_of_drafts(model):
            stage = stage.model_copy(update={"batch_graph": f"{name}.{target}.batch.onnx"})
            _save(model, bundle.folder / str(stage.batch_graph))
        if takes_kernels(component, target, precision):
            fused, file = stage_graph(portable, layers), f"{name}.{target}.kernels.onnx"
            lower(fused, component, target, plan.lowering, precision, with_kernels=True)
            share_derived(fused, model)
            _save(fused, bundle.folder / file)
            is_invariant = is_batch_invariant(fused, component)
            stage = stage.model_copy(
                update={"kernel_graph": file, "is_batch_invariant": is_invariant}
            )
        stages.append(stage)
    return stages


def _save(model: ir.Model, path: Path) -> None:
    path.unlink(missing_ok=True)  # it may be a hard link
    ir.save(model, path)


def _kept_stages(
    earlier: Bundle | None,
    bundle: Bundle,
    component: Component,
    target: Target,
    plan: StagePlan,
    progress: Progress,
) -> list[Stage]:
    """The earlier stages to reuse. Engines that are not rebuilt are kept while they match."""
    if earlier is None or plan.builds_engines or target not in component.targets:
        return []
    if not any(stage.engine for stage in component.targets[target]):
        return [] if plan.is_wanted else _linked(earlier, bundle, component, target, plan)
    if not (kept := _linked(earlier, bundle, component, target, plan)):
        progress(f"note: the {component.name}'s {target} engines no longer fit, and are left out")
    return kept


def _linked(
    earlier: Bundle, bundle: Bundle, component: Component, target: Target, plan: StagePlan
) -> list[Stage]:
    (before,) = (each for each in earlier.manifest.components if each.name == component.name)
    is_same = StagePlan.from_stages(before, target) == replace(plan, is_wanted=False)
    if not is_same or before.profiles != component.profiles:
        return []
    engines = [stage.engine for stage in before.targets[target] if stage.engine]
    if not all(matches_digest(earlier.folder / engine.file, engine.digest) for engine in engines):
        return []
    for stage in before.targets[target]:
        for name in stage.files:
            link(earlier.file(name), bundle.folder / name)
    return list(before.targets[target])


def _earlier_engine(earlier: Bundle | None, key: str) -> Engine | None:
    """The earlier bundle's engine with this key. A copied bundle's may not be in the cache."""
    if earlier is None or engine_cache_root() is None:
        return None
    targets = (each for c in earlier.manifest.components for each in c.targets.values())
    for engine in (stage.engine for stages in targets for stage in stages):
        if (
            engine
            and engine.key == key
            and matches_digest(earlier.folder / engine.file, engine.digest)
        ):
            return engine
    return None


def _engine_for(job: EngineJob, earlier: Bundle | None, progress: Progress) -> Engine:
    if earlier and (engine := _earlier_engine(earlier, job.key)):
        progress(f"{job.path.name} is up to date")
        link(earlier.folder / engine.file, job.path)
        return engine.model_copy(update={"file": job.path.name})

    def build() -> Engine:
        progress(f"building the {job.target} engine for {job.stage.name}")
        return job.build()

    return cached_engine(job.key, job.path, build, progress)


def _check_disk(bundle: Bundle, jobs: list[EngineJob], earlier: Bundle | None) -> None:
    missing = [j for j in jobs if not (_earlier_engine(earlier, j.key) or find_engine(j.key))]
    weights = sum(job.component.dimensions.bytes_of(job.stage.layers) for job in missing)
    check_disk(bundle.folder, 0, round(ENGINE_OVER_WEIGHTS * weights))


def _with_stages(bundle: Bundle, stages: Stages) -> Manifest:
    manifest = bundle.manifest
    large = [component.weights for component in manifest.components]
    large += [name for each in stages.values() for stage in each for name in stage.files[1:]]
    for component in manifest.components:
        targets = {t: tuple(each) for (name, t), each in stages.items() if name == component.name}
        manifest = manifest.with_component(component, targets=targets)
    sizes = {name: (bundle.folder / name).stat().st_size for name in large}
    names = [name for component in manifest.components for name in component.exported_files]
    names += [name for each in stages.values() for stage in each for name in stage.files]
    names += [TOKENIZER_FILE] if manifest.decoders else []
    digests = {name: digest_of(bundle.folder / name) for name in names}
    return manifest.model_copy(update={"file_sizes": sizes, "digests": digests})


def _check_quality(quality: Quality | None, max_kl: float | None) -> None:
    if quality and quality.kl is not None and max_kl is not None and quality.kl > max_kl:
        raise MMExportError(
            f"the new bundle was discarded, because its KL is {quality.kl:.4g} (top-1 agreement "
            f"{quality.top_1:.3f}) and --max-kl is {max_kl:g}: use more bits, more --calibration "
            "samples, or --tower-quantize none"
        )
