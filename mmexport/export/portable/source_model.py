"""Opens a checkpoint, and plans its bundle's manifest before any weight is read."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from mmexport import __version__
from mmexport.export.checkpoint.files import INDEX_FILE, read_config, read_json, source_files
from mmexport.export.checkpoint.hub import locate
from mmexport.export.checkpoint.model import open_model
from mmexport.export.checkpoint.quantized import check_before_download
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.export.checkpoint.tokenizer import TextAssets
from mmexport.export.options import LimitOptions, QuantizationOptions
from mmexport.export.plan.limits import with_limits
from mmexport.export.portable.imported import Import
from mmexport.graphs.blocks import Step, Weight, by_layer, outer_ports, weights_of
from mmexport.graphs.definition import ModelDefinition
from mmexport.graphs.families import family_of
from mmexport.runtime.bundle.components import Component, Dimensions
from mmexport.runtime.bundle.manifest import Limits, Manifest, Source, SourceLimits
from mmexport.runtime.enums import Precision, Scheme
from mmexport.runtime.utils import stamp_of


@dataclass(frozen=True)
class SourceModel:
    source: Source
    checkpoint: Checkpoint
    definition: ModelDefinition
    text: TextAssets
    stamps: object  # changes whenever a source file does


def read_source(source: Source) -> SourceModel:
    """Open a checkpoint and any adapters, making every check that needs no weight values."""
    folder, source, adapters = locate(source, partial(_check_settings, source))
    files = source_files(folder, *adapters)
    # Unlike mtime, ctime cannot be set back.
    stamps = [(path.name, stamp_of(path), path.stat().st_ctime_ns) for path in files]
    with open_model(folder, adapters) as model:
        text = TextAssets(model.checkpoint, model.definition.text)
        model = model.with_tokenizer(text.tokenizer)
    return SourceModel(source, model.checkpoint, model.definition, text, stamps)


class _NeedsWeights(Exception):
    pass


class _Settings(Checkpoint):
    """A checkpoint whose weights are not downloaded yet."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.stored = {}

    def shape_of(self, name: str) -> NoReturn:
        raise _NeedsWeights

    tensor = attach = shape_of  # type: ignore[assignment]


def _check_settings(source: Source, folder: Path) -> None:
    define = family_of(config := read_config(folder))
    names = read_json(folder / INDEX_FILE).get("weight_map")
    check_before_download(config, names if isinstance(names, dict) else ())
    if not source.loras:  # an adapter may bring settings of its own
        with suppress(_NeedsWeights):
            define(_Settings(folder))


def plan_manifest(
    model: SourceModel,
    precision: Precision,
    limits: LimitOptions,
    only_tower: bool = False,
    quantization: QuantizationOptions | None = None,
    imports: Mapping[str, Import] | None = None,
) -> Manifest:
    definition, scheme_of = model.definition, (quantization or QuantizationOptions()).scheme_of
    components = {
        name: describe_component(
            name, steps, precision, _estimate(precision, scheme_of(name), (imports or {}).get(name))
        )
        for name, steps in definition.components.items()
        if name == "tower" or not only_tower
    }
    unlimited = Manifest(
        mmexport_version=__version__,
        source=model.source,
        family=definition.family,
        precision=precision,
        limits=Limits(max_context=definition.max_context, max_batch=1, max_image_tokens=None),
        ceilings=SourceLimits(context=definition.max_context, media=definition.media),
        media=definition.media,
        prompt=model.text.prompt,
        positions=definition.positions,
        sampling=model.text.sampling,
        tower=components.pop("tower"),
        drafter=components.pop("drafter", None),
        decoders=tuple(components.values()),
        queries=definition.queries,
        file_sizes={},
        digests={},
    )
    return with_limits(unlimited, limits)


def _estimate(
    precision: Precision, scheme: Scheme, imported: Import | None
) -> Callable[[Weight], int]:
    """A function that estimates a weight's stored bytes."""
    # Calibration picks which 4-bit matrices stay at 8 bits, so 5.4 bits is the highest average.

    def size(weight: Weight) -> int:
        if imported and (packed := imported.size_of(weight)):
            return packed
        bits: float = 8 * np.dtype(precision.dtype).itemsize
        if scheme != Scheme.NONE and len(weight.shape) > 1:
            is_table = len(weight.shape) == 2 and weight.layout == "joined"
            bits = 5.4 if scheme in (Scheme.INT4, Scheme.NVFP4) and not is_table else 8.1
        return round(math.prod(weight.shape) * bits / 8)

    return size


def describe_component(
    name: str, steps: Sequence[Step], precision: Precision, size: Callable[[Weight], int]
) -> Component:
    inputs, outputs = outer_ports(steps, precision)
    return Component(
        name=name,
        inputs=inputs,
        outputs=outputs,
        weights=f"{name}.weights",
        portable_graph=f"{name}.portable.onnx",
        probe=f"{name}.probe.safetensors",
        dimensions=_dimensions(steps, size),
        profiles={},
    )


def _dimensions(steps: Sequence[Step], size: Callable[[Weight], int]) -> Dimensions:
    def bytes_of(some: Sequence[Step]) -> int:
        return sum(map(size, set(weights_of(some))))

    widths = (step.block.widths for step in steps if step.block.widths)
    return Dimensions(
        weights_bytes=bytes_of(steps),
        layer_bytes=tuple(map(bytes_of, by_layer(steps))),
        **max(widths, key=lambda each: each.widest)._asdict(),
    )
