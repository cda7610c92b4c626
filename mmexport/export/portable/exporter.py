"""The half of a build that needs torch: each component's weights, portable graph and probe."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import onnx_ir as ir
from pydantic import ValidationError

from mmexport.export.options import Progress
from mmexport.export.portable.calibrate import Calibration, Written
from mmexport.export.portable.imported import Import
from mmexport.export.portable.record_probe import record_probe, rounding_error
from mmexport.export.portable.source_model import SourceModel, describe_component
from mmexport.export.portable.trace import assemble
from mmexport.export.portable.weights import WeightStore, input_changes, write_restored
from mmexport.export.workspace import Workspace, link
from mmexport.graphs.blocks import weights_of
from mmexport.graphs.plugins import plugin_keys, source_key
from mmexport.graphs.torch_backend import Modules
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.disk_cache import digest_of, engine_cache_root, matches_digest
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import key_of, replacing


@cache
def _own_code() -> str:
    return key_of(source_key("mmexport"), plugin_keys())


class Exporter:
    """Exports each component into the workspace's `kept`, where a resumed build finds it."""

    def __init__(
        self,
        model: SourceModel,
        manifest: Manifest,
        workspace: Workspace,
        earlier: Bundle | None,
        calibration: Calibration | None,
        imports: Mapping[str, Import],
    ) -> None:
        self._model, self._manifest, self._calibration = model, manifest, calibration
        self._workspace, self._folder = workspace, workspace.kept
        self._imports = imports
        calibrated = calibration and calibration.key
        self._key = key_of(
            model.stamps,
            str(manifest.precision),
            _own_code(),
            calibrated,
            [*imports],
            bool(manifest.adapters),
        )
        found = {each.name: self._find(each, earlier) for each in manifest.components}
        self._found = {name: each for name, each in found.items() if each}
        self._quality = None
        if earlier and all(each and each[1] == earlier.folder for each in found.values()):
            self._quality = earlier.manifest.quality

    @property
    def missing(self) -> list[Component]:
        return [each for each in self._manifest.components if each.name not in self._found]

    def export(self, progress: Progress) -> Manifest:
        """Export or reuse each component. A quality report is kept only if nothing changed."""
        manifest = self._manifest.model_copy(update={"quality": self._quality})
        for planned in manifest.components:
            if planned.name in self._found:
                progress(f"the {planned.name}'s weights and graph are up to date")
                component, source = self._found[planned.name]
            else:
                component, source = self._export(planned, progress), self._folder
            for name in component.exported_files:
                link(source / name, self._workspace.bundle / name)
            manifest = manifest.with_component(component, profiles=planned.profiles, targets={})
        return manifest

    def _record_of(self, component: Component) -> Path:
        return self._folder / f"{component.name}.json"

    def _find(self, planned: Component, earlier: Bundle | None) -> tuple[Component, Path] | None:
        candidates = []
        with suppress(OSError, ValidationError):
            component = Component.model_validate_json(self._record_of(planned).read_bytes())
            candidates.append((component, self._folder))
        for each in earlier.manifest.components if earlier else ():
            if earlier and each.name == planned.name:
                candidates.append((each, earlier.folder))
        for component, folder in candidates if engine_cache_root() else ():
            files = component.export.digests.items()
            if component.export.key == self._key and all(
                matches_digest(folder / n, d) for n, d in files
            ):
                return component, folder
        return None

    def _export(self, planned: Component, progress: Progress) -> Component:
        folder, precision, name = self._folder, self._manifest.precision, planned.name
        for file in planned.exported_files:
            (folder / file).unlink(missing_ok=True)  # it may be a hard link
        written = self._write_weights(planned, progress)
        component = describe_component(
            name, written.steps, precision, written.store.size_of, self._manifest.adapters
        )
        component = component.model_copy(update={"profiles": planned.profiles})
        progress(f"tracing the {name}")
        model = assemble(component, written.steps, written.store.tensors, precision)
        ir.save(model, folder / component.portable_graph)
        progress(f"recording the {name}'s probe")
        changes = self._record_probe(component, written)
        digests = {file: digest_of(folder / file) for file in component.exported_files}
        export = written.export.model_copy(update={"key": self._key, "digests": digests, **changes})
        component = component.model_copy(update={"export": export})
        with replacing(self._record_of(component)) as record:
            record.write_text(component.model_dump_json(), encoding="utf-8")
        return component

    def _write_weights(self, component: Component, progress: Progress) -> Written:
        path = self._folder / component.weights
        store, imported = (
            WeightStore(path, self._manifest.precision),
            self._imports.get(component.name),
        )
        written = Written(store, self._model.definition.components[component.name])
        if (
            self._calibration
        ):  # an imported component takes from it only its peaks and any rescaling
            written = self._calibration.write(component, path)
        else:
            progress(f"writing the {component.name}'s weights")
            if imported is None:
                store.write(weights_of(written.steps), self._model.checkpoint)
        if imported is None:
            return written
        if written.export.is_widened and imported.rounds_inputs:
            raise MMExportError(
                f"the {component.name}'s activations come too near fp16's 65,504, and its fixed "
                "input scales rule out rescaling them: build with --dtype bf16"
            )
        export = written.export.model_copy(update={"quantization": imported.write(store)})
        return Written(store, written.steps, export)

    def _record_probe(self, component: Component, written: Written) -> dict[str, object]:
        """Record the probe, and return the `ExportInfo` fields that set its tolerance."""
        bundle, precision = Bundle(self._workspace.bundle, self._manifest), self._manifest.precision
        steps = self._model.definition.components[component.name]
        store = floats = written.store
        if quantization := written.export.quantization:
            floats = write_restored(store, steps, self._workspace.scratch)
        exact = Modules(steps, floats.read, partial(input_changes, store, "none"))
        calls = record_probe(bundle, component, exact, self._folder)
        error_of, fields = partial(rounding_error, bundle, component, calls), dict[str, object]()
        if precision != Precision.FP32:
            fields["rounding_error"] = error_of(exact._replace(steps=written.steps), precision)
        if quantization:
            in_graph = exact._replace(changes=partial(input_changes, store, "graph"))
            block = self._manifest.kernel_block(component, quantization.scheme)
            block = max(block, quantization.block)  # the kernel follows wider blocks of weights
            in_kernels = exact._replace(changes=partial(input_changes, store, block))
            errors = {"kernel_error": error_of(in_kernels, Precision.FP32)}
            if quantization.scheme.rounds_inputs:
                errors["input_error"] = error_of(in_graph, Precision.FP32)
            fields["quantization"] = quantization.model_copy(update=errors)
            floats.path.unlink()
        return fields
