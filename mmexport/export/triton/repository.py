"""Adds and selects versions in a Triton model repository, which a running server may be polling."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmexport import __path__ as package
from mmexport.export.options import Progress
from mmexport.export.triton import container
from mmexport.export.triton.deployment import (
    Deployment,
    TritonOptions,
    plan_deployment,
    python_config,
    serving_only,
    tower_config,
)
from mmexport.export.workspace import check_disk, flush, locked
from mmexport.runtime.adapters.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mmexport.runtime.bundle.folder import MANIFEST_FILE, TOKENIZER_FILE, Bundle, is_bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.serving.triton.protocol import (
    ADAPTERS,
    BUNDLE,
    CONTENTS_FILE,
    FRONT_SUFFIX,
    TOWER_SUFFIX,
    Contents,
)
from mmexport.runtime.utils import copy_permissions

CONFIG_FILE = "config.pbtxt"  # each version also keeps its own, for going back to it
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_MODEL_PY = '''"""Serves the bundle beside this file, with this folder's own mmexport runtime."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.dont_write_bytecode = True  # a polling server would take it for a change, and load again
sys.path.insert(0, str(HERE))

from mmexport.runtime.serving.triton.model import BundleModel


class TritonPythonModel(BundleModel):
    folder = HERE
'''


def default_name(bundle: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", bundle.resolve().name).strip("_.-") or "model"


def add_version(
    bundle: Bundle,
    repository: Path,
    name: str,
    version: int | None,
    options: TritonOptions,
    progress: Progress,
) -> list[str]:
    """Add and select a version, by default the next. Returns the commands that serve it."""
    repository, deployment = repository.resolve(), plan_deployment(bundle, options)
    native = deployment.contents.native_tower
    _check_place(repository, name)
    model, tower = repository / name, repository / (name + TOWER_SUFFIX)
    with _staging(repository, progress) as staging:
        version = version or max([0, *_versions(model), *_versions(tower)]) + 1
        _check_free(model, version)
        _check_ours(front := repository / (name + FRONT_SUFFIX))
        if any(front.glob(f"*/{CONTENTS_FILE}")):
            raise MMExportError(f"{front} is another bundle's model: choose another --name")
        if native:
            _check_ours(tower)
            with suppress(FileNotFoundError):  # an interrupted run may have left only the tower
                (tower / str(version)).rename(staging / "orphan")
        files = _bundle_files(bundle, native)
        size = sum(path.stat().st_size for path in bundle.folder.iterdir())
        check_disk(staging, size, 0)
        progress(f"writing version {version} of {name}")
        _write_model(staging / "model" / str(version), bundle, files, deployment)
        if native:
            _write_tower(staging / "tower" / str(version), bundle, native, deployment)
        if bundle.manifest.writes_text:
            _write_front(staging / "front" / str(version), bundle)
        for path in filter(Path.is_file, staging.rglob("*")):
            flush(path)
        repository.mkdir(exist_ok=True)
        if native:
            _publish(staging / "tower", tower, version, staging, _served(model))
        _publish(staging / "model", model, version, staging)
        if bundle.manifest.writes_text and version not in _versions(front):
            _publish(staging / "front", front, version, staging)
        return _finish(model, version, progress)


def serve_version(repository: Path, name: str, version: int, progress: Progress) -> None:
    """Select a version that the repository already has, whether older or newer."""
    repository = repository.resolve()
    _check_place(repository, name)
    model, tower = repository / name, repository / (name + TOWER_SUFFIX)
    with _staging(repository, progress) as staging:
        if not (model / str(version) / CONTENTS_FILE).is_file():
            found = ", ".join(map(str, sorted(_versions(model)))) or "none"
            raise MMExportError(
                f"{model} has no version {version}, only {found}: to add it, give its BUNDLE"
            )
        if version in _versions(tower):
            _select(tower, version, staging, _served(model))
        _select(model, version, staging)
        if version in _versions(front := repository / (name + FRONT_SUFFIX)):
            _select(front, version, staging)
        _finish(model, version, progress)


def _versions(model: Path) -> list[int]:
    return [int(path.name) for path in model.glob("*") if re.fullmatch(r"[1-9][0-9]*", path.name)]


def _check_place(repository: Path, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise MMExportError(f"--name is {name!r:.140}: use letters, digits and _ . -")
    if name.endswith(TOWER_SUFFIX):
        raise MMExportError(f"the name {name} is kept for a native tower: choose another --name")
    if name.endswith(FRONT_SUFFIX) and not any((repository / name).glob(f"*/{CONTENTS_FILE}")):
        raise MMExportError(f"the name {name} is kept for plain inference: choose another --name")
    if any(map(is_bundle, (repository, *repository.parents))):
        raise MMExportError(f"{repository} lies in a bundle: choose another -o")
    _check_ours(repository / name)


def _check_ours(model: Path) -> None:
    is_ours = any((model / str(each) / CONFIG_FILE).is_file() for each in _versions(model))
    if model.exists() and not is_ours:
        raise MMExportError(
            f"{model} is not a model that mmexport wrote, so it was left alone: choose another "
            "--name or -o"
        )


def _check_free(model: Path, version: int) -> None:
    if version in (versions := _versions(model)):
        raise MMExportError(
            f"{model} has a version {version} already: add --version {max(versions) + 1}, or "
            "leave out BUNDLE to serve that one again"
        )


@contextmanager
def _staging(repository: Path, progress: Progress) -> Iterator[Path]:
    """Yield a locked staging folder, outside the repository if possible."""
    # Triton takes any folder inside the repository for a model.
    repository.parent.mkdir(parents=True, exist_ok=True)
    is_beside = not os.path.ismount(repository) and os.access(repository.parent, os.W_OK)
    root = (repository.parent if is_beside else repository) / f".{repository.name}.adding"
    with locked(root / "lock", progress, f"waiting for another change to {repository}"):
        shutil.rmtree(staging := root / "new", ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                (root / "lock").unlink()
                root.rmdir()


def _bundle_files(bundle: Bundle, native_tower: Target | None) -> list[Path]:
    """The bundle's files to copy: all, so that it can be rebuilt, except a native tower's."""
    names = [MANIFEST_FILE, TOKENIZER_FILE, bundle.manifest.tower.probe]
    for component in bundle.manifest.components[bool(native_tower) :]:
        names += component.exported_files
        names += [name for each in component.targets.values() for s in each for name in s.files]
    return [bundle.file(name) for name in dict.fromkeys(names)]


def _write_model(folder: Path, bundle: Bundle, files: list[Path], deployment: Deployment) -> None:
    (folder / BUNDLE).mkdir(parents=True)
    for path in files:
        shutil.copyfile(path, folder / BUNDLE / path.name)
    for name, source in deployment.adapters.items():
        (folder / ADAPTERS / name).mkdir(parents=True)
        for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(source / file, folder / ADAPTERS / name / file)
    ours = Path(package[0])
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ours / "runtime", folder / "mmexport" / "runtime", ignore=ignored)
    shutil.copyfile(ours / "__init__.py", folder / "mmexport" / "__init__.py")
    config = python_config(bundle.manifest, deployment.instances, deployment.parameters)
    contents = deployment.contents.model_dump_json(indent=1)
    for name, text in {"model.py": _MODEL_PY, CONFIG_FILE: config, CONTENTS_FILE: contents}.items():
        (folder / name).write_text(text, encoding="utf-8")
    # Python writes model.py's bytecode before running it, unless `__pycache__` is a plain file.
    (folder / "__pycache__").touch()


def _write_front(folder: Path, bundle: Bundle) -> None:
    folder.mkdir(parents=True)
    shutil.copyfile(
        Path(package[0], "runtime", "serving", "triton", "front.py"), folder / "model.py"
    )
    config = python_config(bundle.manifest, 1, {}, streams=False)
    (folder / CONFIG_FILE).write_text(config, encoding="utf-8")
    (folder / "__pycache__").touch()


def _write_tower(folder: Path, bundle: Bundle, target: Target, deployment: Deployment) -> None:
    tower = bundle.manifest.tower
    (stage,) = tower.targets[target]
    files = {stage.graph: "model.onnx"} | {n: n for n in (tower.weights, stage.own_weights) if n}
    home = folder if stage.engine else folder / "model.onnx"  # Triton's form for external data
    home.mkdir(parents=True)
    for source, name in ({stage.engine.file: "model.plan"} if stage.engine else files).items():
        shutil.copyfile(bundle.file(source), home / name)
    config = tower_config(bundle.manifest, target, deployment.first_device)
    (folder / CONFIG_FILE).write_text(config, encoding="utf-8")


def _served(model: Path) -> int:
    """The version that a model serves, or 0 if the model does not exist yet."""
    config = (model / CONFIG_FILE).read_bytes() if (model / CONFIG_FILE).is_file() else b""
    chosen = re.search(rb"versions: \[(\d+)", config)
    return int(chosen[1]) if chosen else max(_versions(model), default=0)


def _publish(staged: Path, model: Path, version: int, staging: Path, earlier: int = 0) -> None:
    if model.exists():
        (staged / str(version)).rename(model / str(version))
        _select(model, version, staging, earlier)
    else:
        _select(staged, version, staging)
        staged.rename(model)


def _select(model: Path, version: int, staging: Path, earlier: int = 0) -> None:
    """Serve `version`. A tower also keeps `earlier`, which is called until the new model loads."""
    own, other = (model / str(each) / CONFIG_FILE for each in (version, earlier))
    config = own.read_text(encoding="utf-8")
    is_alike = other.is_file() and other.read_bytes() == own.read_bytes()
    served = sorted({version, earlier} if is_alike else {version})
    if served != [max(_versions(model))]:
        config += serving_only(served)
    (staging / CONFIG_FILE).write_text(config, encoding="utf-8")
    flush(staging / CONFIG_FILE)
    if (model / CONFIG_FILE).exists():
        copy_permissions(model / CONFIG_FILE, staging / CONFIG_FILE)
    (staging / CONFIG_FILE).replace(model / CONFIG_FILE)


def _finish(model: Path, version: int, progress: Progress) -> list[str]:
    own = model / str(version) / CONTENTS_FILE
    others = sorted(set(model.parent.glob(f"*/*/{CONTENTS_FILE}")) - {own})
    newest, *rest = (Contents.model_validate_json(path.read_bytes()) for path in (own, *others))
    dockerfile = container.write_dockerfile(model.parent, newest, rest, progress)
    progress(f"{model.parent} now serves version {version} of {model.name}")
    return container.commands(dockerfile, any(each.uses_gpu for each in (newest, *rest)))
