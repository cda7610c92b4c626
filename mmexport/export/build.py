"""`mmexport build`: from a checkpoint to a checked bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from mmexport.export.assembly import assemble
from mmexport.export.checkpoint import Checkpoint
from mmexport.export.hub import locate, locate_adapter
from mmexport.export.limits import WantedLimits, settle
from mmexport.export.merging import MergedCheckpoint, check_vocabulary
from mmexport.export.probe_recording import record_probes
from mmexport.export.profiles import decoder_profiles, tower_profiles
from mmexport.export.staging import check_destination, staged
from mmexport.export.targets import Progress, add_target, choose_targets, default_precision
from mmexport.export.text_assets import TextAssets
from mmexport.export.verify import check_probes
from mmexport.export.weights import WeightStore
from mmexport.graphs.blocks import Step, Weight, outer_ports
from mmexport.graphs.families import family_of
from mmexport.graphs.families.definition import ModelDefinition
from mmexport.graphs.torch_backend import TorchBackend
from mmexport.runtime.bundle import MANIFEST_FILE, TOKENIZER_FILE, Bundle
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.comparison import Check
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Component, Manifest, Profile, Source, Stage


@dataclass(frozen=True)
class BuildOptions:
    targets: Sequence[Target] = ()
    precision: Precision | None = None
    limits: WantedLimits = WantedLimits()  # noqa: RUF009  (it is frozen)
    engines: bool = True


def build(
    source: Source, destination: Path, options: BuildOptions, progress: Progress
) -> tuple[Bundle, list[Check]]:
    """Any failure, a failed probe included, leaves the destination as it was."""
    destination = destination.resolve()  # "." would vanish when its folder is replaced
    check_destination(destination)
    targets = choose_targets(options.targets, options.precision, options.engines)
    progress(f"reading {source.model}")
    source, checkpoint, definition, text = _read(source)
    precision = options.precision or default_precision(targets, checkpoint.precision)
    manifest = _plan(source, definition, text, precision, options)
    limits = manifest.limits
    if limits.max_image_tokens and limits.max_image_tokens >= limits.max_context:
        progress(
            f"note: an image may take {limits.max_image_tokens:,} tokens and the context holds "
            f"{limits.max_context:,}, so large ones are refused; --max-image-tokens shrinks them"
        )

    with staged(destination) as workspace:
        bundle = Bundle(workspace, manifest)
        text.tokenizer.save(str(workspace / TOKENIZER_FILE), pretty=False)
        bundle = _export(bundle, definition, checkpoint, progress)
        for target in targets:
            progress(f"lowering for {target}")
            bundle = add_target(bundle, target, progress, options.engines)
        _write_manifest(bundle)
        progress("checking the probes")
        checks = list(check_probes(Bundle.open(workspace), targets))
        if failed := next((check for check in checks if check.failed), None):
            raise MMExportError(f"the new bundle was discarded, because {failed}")
    return Bundle.open(destination), checks


def _read(source: Source) -> tuple[Source, Checkpoint, ModelDefinition, TextAssets]:
    """Refuses all that can be seen without reading the weights."""
    adapter, lora = (None, None) if source.lora is None else locate_adapter(source.lora)
    folder, source = locate(source, check_config=family_of)
    checkpoint = Checkpoint(folder)
    define = family_of(checkpoint.config)
    definition = define(checkpoint)
    steps = [step for each in definition.components.values() for step in each]
    checkpoint.check_tensors(_weights_of(steps), definition.unused_tensors)
    text = TextAssets(checkpoint, definition.text)
    if adapter is not None:
        checkpoint = MergedCheckpoint(checkpoint, definition, adapter)
        check_vocabulary(adapter, text.tokenizer)
        definition = define(checkpoint)  # the head may no longer be tied
    return source.model_copy(update={"lora": lora}), checkpoint, definition, text


def _write_manifest(bundle: Bundle) -> None:
    large = [path for path in bundle.folder.iterdir() if path.suffix in (".weights", ".engine")]
    sizes = {path.name: path.stat().st_size for path in sorted(large)}
    manifest = bundle.manifest.model_copy(update={"file_sizes": sizes})
    (bundle.folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _weights_of(steps: Sequence[Step]) -> list[Weight]:
    return [weight for step in steps for weight in step.weights.values()]


def _plan(
    source: Source,
    definition: ModelDefinition,
    text: TextAssets,
    precision: Precision,
    options: BuildOptions,
) -> Manifest:
    settled, media = settle(options.limits, definition.media, definition.max_context)
    writes_text = definition.queries is None
    if settled.max_batch > 1 and not writes_text:
        raise MMExportError("--max-batch does not apply: this model decodes no text")

    def component(name: str, steps: Sequence[Step], profiles: dict[str, Profile]) -> Component:
        inputs, outputs = outer_ports(steps, precision)
        stage = Stage(
            name=name,
            inputs=inputs,
            outputs=outputs,
            portable_graph=f"{name}.portable.onnx",
            probe=f"{name}.probe.safetensors",
        )
        return Component(name=name, weights=f"{name}.weights", profiles=profiles, stages=(stage,))

    media_decoder = None
    if steps := definition.media_decoder:
        media_decoder = component("media_decoder", steps, decoder_profiles(settled, decodes=False))
    return Manifest(
        mmexport_version=version("mmexport"),
        source=source,
        family=definition.family,
        precision=precision,
        limits=settled,
        media=media,
        prompt=text.prompt,
        positions=definition.positions,
        sampling=text.sampling,
        tower=component("tower", definition.tower, tower_profiles(media, settled)),
        decoder=component("decoder", definition.decoder, decoder_profiles(settled, writes_text)),
        media_decoder=media_decoder,
        queries=definition.queries,
    )


def _export(
    bundle: Bundle, definition: ModelDefinition, checkpoint: Checkpoint, progress: Progress
) -> Bundle:
    """Writes all that needs torch: weights, portable graphs and probes."""
    precision = bundle.manifest.precision
    steps = definition.components
    store = WeightStore(bundle.folder, precision)
    for component in bundle.manifest.components:
        progress(f"writing the {component.name}'s weights")
        store.write(component.weights, _weights_of(steps[component.name]), checkpoint)
        for stage in component.stages:
            progress(f"tracing the {stage.name}")
            model = assemble(stage, steps[stage.name], store.tensors, precision)
            ir.save(model, bundle.folder / stage.portable_graph)
    progress("recording probes")
    return record_probes(bundle, partial(TorchBackend, steps, store.read))
