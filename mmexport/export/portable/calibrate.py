"""Calibrates the model during a build, writes its weights and measures the bundle's quality."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from mmexport.calibration.calibrator import Calibrator
from mmexport.calibration.evaluate import ANSWER_TOKENS, batch_that_fits, measure
from mmexport.calibration.layerwise import TensorStore
from mmexport.calibration.quantizer import Quantizer
from mmexport.calibration.samples import Sample, hold_out, read_samples, request_or_sample
from mmexport.calibration.synthetic import synthetic_samples
from mmexport.export.options import LimitOptions, Progress, QuantizationOptions
from mmexport.export.plan.limits import with_images_within, with_limits
from mmexport.export.portable.source_model import SourceModel
from mmexport.export.portable.weights import (
    WeightStore,
    input_changes,
    restored_precision,
    write_quantized,
    write_restored,
)
from mmexport.export.verify.probes import executable_target
from mmexport.export.workspace import Workspace
from mmexport.graphs.blocks import Step, weights_of
from mmexport.graphs.fp16_overflow import check_fixable, is_hot, widened
from mmexport.graphs.torch_backend import Modules, TorchBackend, torch_dtype
from mmexport.runtime.backends.selection import Placement, place
from mmexport.runtime.bundle.components import Component, ExportInfo, Quality
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Precision, Scheme
from mmexport.runtime.errors import ShortageError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.media.processors.registry import Processors
from mmexport.runtime.utils import key_of

MOST_IMAGE_TOKENS = 1280


@dataclass(frozen=True)
class Written:
    """A component's weights once they are written, with the steps to trace."""

    store: WeightStore
    steps: list[Step]
    export: ExportInfo = ExportInfo()  # noqa: RUF009  (it is frozen)


def _torch_device(number: int) -> torch.device:
    """The device to calibrate on. The bundle's GPU number may exist only on another machine."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", number if number < torch.cuda.device_count() else 0)


@contextmanager
def _borrowing_the_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ShortageError(
            "the GPU has too little free memory to calibrate: free some, or set "
            "CUDA_VISIBLE_DEVICES= to calibrate on the CPU, with --no-engines"
        ) from error
    finally:
        torch.cuda.empty_cache()  # for the engine builder


class Calibration:
    """One build's calibration: runs the samples once, then writes each component's weights."""

    def __init__(
        self,
        model: SourceModel,
        manifest: Manifest,
        wanted: QuantizationOptions,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._wanted = model.checkpoint, wanted
        self._steps = {c.name: model.definition.components[c.name] for c in manifest.components}
        self._workspace, self._progress = workspace, progress
        self._device = _torch_device(manifest.devices[0])
        self._floats = {
            each.name: WeightStore(workspace.scratch / each.weights, manifest.precision)
            for each in manifest.components
        }
        self._modules = {n: Modules(self._steps[n], self._floats[n].read) for n in self._steps}
        self._manifest = manifest = self._for_samples(manifest)
        # Plain rounding is good at 8 bits, but not at 4.
        schemes = map(wanted.scheme_of, self._steps)
        self._improvises = wanted.calibration is None and Scheme.INT4 in schemes
        self._calibration_set, self._held_out = self._read_samples()
        self._scratch, self._expected = (
            TensorStore(workspace.scratch / "activations"),
            TensorStore(workspace.kept / "expected"),
        )
        self._calibrator = Calibrator(
            self._modules,
            self._calibration_set,
            self._held_out,
            self._scratch,
            self._device,
            progress,
            self._improvises,
        )
        self._calibrator.read_samples(self._in_torch(self._modules, manifest))
        # Keyed by the samples' content, since file names and times do not identify it.
        self.key = key_of(
            replace(wanted, calibration=None, max_kl=None),
            bool(wanted.calibration),
            self._calibrator.digest,
        )

    @property
    def disk_bytes(self) -> int:
        """Scratch space for activations, unquantised weights, and quantised ones at a byte each."""
        weights = [w for steps in self._steps.values() for w in set(weights_of(steps))]
        size = torch_dtype(restored_precision(self._manifest.precision).dtype).itemsize + 1
        return size * sum(math.prod(w.shape) for w in weights) + self._calibrator.disk_bytes

    def write(self, component: Component, path: Path) -> Written:
        name, quantizer = component.name, self._quantizers.get(component.name)
        steps, peaks, store = self._steps[name], self._calibrator.peaks[name], self._floats[name]
        is_widened = self._manifest.precision == Precision.FP16 and any(map(is_hot, peaks.values()))
        if is_widened:
            check_fixable(name, steps, peaks)
        export = ExportInfo(
            peaks={step: max(map(max, each.values())) for step, each in peaks.items()},
            score_peak=self._calibrator.score_peaks[name],
            is_widened=is_widened,
            quantization=quantizer.settle() if quantizer else None,
        )
        self._progress(f"writing the {name}'s weights")
        if quantizer:
            floats, store = store, WeightStore(path, self._manifest.precision)
            write_quantized(store, weights_of(steps), quantizer, floats.read)
            floats.path.unlink()
        else:
            store.path = store.path.replace(path)
        return Written(store, widened(steps, peaks) if is_widened else steps, export)

    def assess(self, bundle: Bundle) -> Quality:
        """Measure quality on the bundle's graphs, or in torch on its weights if they cannot run."""
        manifest = self._for_samples(bundle.manifest)
        tower, *decoders = targets = [
            executable_target(bundle, each) for each in manifest.components
        ]
        if all(targets):
            label = " and ".join(dict.fromkeys(map(str, targets)))
            placement = place(manifest, tower, decoders[0] if decoders else None, manifest.devices)
            model = Executor(Bundle(bundle.folder, manifest), placement)
        else:
            label = "torch with the bundle's weights"
            modules = {each.name: self._simulated(bundle, each) for each in manifest.components}
            model = self._in_torch(modules, self._batched(manifest))
        self._progress(f"measuring the quality on {label}")
        with _borrowing_the_gpu():
            figures = measure(model, self._held_out, self._expected)
        samples = len(self._held_out) if self._wanted.calibration else 0
        return Quality.model_validate(figures | {"measured_on": label, "samples": samples})

    @cached_property
    def _quantizers(self) -> dict[str, Quantizer]:
        """Each quantised component's quantiser. First use runs calibration on the whole model."""
        quantizers = {}
        for name, store in self._floats.items():
            self._progress(f"reading the {name}'s weights")
            store.write(weights_of(self._steps[name]), self._checkpoint)
            if (scheme := self._wanted.scheme_of(name)) != Scheme.NONE:
                is_fitted = self._wanted.calibration or scheme == Scheme.INT4
                samples = len(self._calibration_set) if is_fitted and name != "drafter" else 0
                modules = self._modules[name]
                quantizers[name] = Quantizer(
                    name, modules, scheme, samples, store.dtype, self._scratch
                )
        self._expected.clear()
        model = self._in_torch(self._modules, self._batched(self._manifest))
        with _borrowing_the_gpu():
            self._calibrator.run(model, quantizers, self._expected)
        if drafter := quantizers.get("drafter"):
            drafter.round_unobserved()
        return quantizers

    def _for_samples(self, manifest: Manifest) -> Manifest:
        """Drop the drafter, and cap images to bound memory and to fit the built-in sample."""
        manifest = manifest.model_copy(update={"drafter": None})
        if self._wanted.calibration is None:
            return with_images_within(manifest, min(manifest.limits.max_context // 4, 256))
        if (image := Processors(manifest.media).image) and image.splits_images:
            return manifest
        return with_images_within(manifest, MOST_IMAGE_TOKENS)

    def _read_samples(self) -> tuple[list[Sample], list[Sample]]:
        wanted, specs = self._wanted, self._manifest.media
        if wanted.calibration is None:
            how = (
                "are fitted to the model's own text" if self._improvises else "are rounded plainly"
            )
            self._progress(f"note: without --calibration, weights {how}")
            own = [Sample("the built-in request", partial(request_or_sample, specs, None, []))]
            return synthetic_samples(specs) if self._improvises else own, own
        samples = read_samples(wanted.calibration, specs, wanted.samples)
        return hold_out(samples) if wanted.quantizes else (samples, [])

    def _batched(self, manifest: Manifest) -> Manifest:
        """The manifest with the largest batch that fits, since no engine's limits bind torch."""
        if not manifest.decoders or not manifest.writes_text:
            return manifest
        longest = max(map(len, self._calibrator.prompts)) + ANSWER_TOKENS
        context = min(longest, manifest.limits.max_context)
        batched = with_limits(manifest, LimitOptions(context, batch_that_fits(manifest, context)))
        # The context also sets how much of a video or a recording is taken.
        limits = batched.limits.model_copy(update={"max_context": manifest.limits.max_context})
        return batched.model_copy(update={"limits": limits, "tower": manifest.tower})

    def _in_torch(self, modules: dict[str, Modules], manifest: Manifest) -> Executor:
        backend = TorchBackend(modules, Precision.FP32, self._device)
        return Executor(Bundle(self._workspace.bundle, manifest), Placement.on(backend))

    def _simulated(self, bundle: Bundle, component: Component) -> Modules:
        steps, precision = self._steps[component.name], bundle.manifest.precision
        store = WeightStore.from_graph(
            bundle.file(component.portable_graph), bundle.file(component.weights), precision
        )
        if component.export.quantization is None:
            return Modules(steps, store.read)
        restored = write_restored(store, steps, self._workspace.scratch)
        return Modules(steps, restored.read, partial(input_changes, store, "graph"))
