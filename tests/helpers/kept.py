"""Traces, checkpoints and bundles that outlive a run, for as long as what made them is the same."""

import shutil
from hashlib import sha256
from importlib.metadata import version

from filelock import FileLock

from tests import ROOT

_RUNTIME = ("bundle", "backends", "media", "inputs", "runners", "executor", "*.py")
_TRACES = ("mmexport/graphs", "mmexport/export/portable/trace.py")
_CHECKPOINTS = ("tests/helpers", "tests/references/[!t]*.py", "tests/stand_ins/driver")
_BUILDS = ("mmexport/calibration", "mmexport/export", "tests/conftest.py")
# For each kind of thing: the source and the libraries that it depends on.
DEPENDENCIES = {
    "traces": (_TRACES, ("torch", "onnxscript", "onnx-ir")),
    "checkpoints": (_CHECKPOINTS, ("torch", "transformers", "tokenizers")),
    "bundles": (
        (*_TRACES, *_CHECKPOINTS, *_BUILDS, *(f"mmexport/runtime/{each}" for each in _RUNTIME)),
        ("torch", "transformers", "onnxscript", "onnx-ir", "onnxruntime", "tensorrt-rtx"),
    ),
}


def key_of(patterns, libraries):
    digest = sha256(" ".join(map(version, libraries)).encode())
    for found in (path for pattern in patterns for path in sorted(ROOT.glob(pattern))):
        for path in sorted(found.rglob("*")) if found.is_dir() else [found]:
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Kept:
    """One kind of thing. What an earlier state of the source made is deleted."""

    def __init__(self, root, kind):
        self.folder = root / f"{kind}-{key_of(*DEPENDENCIES[kind])}"
        self.folder.mkdir(exist_ok=True)
        for stale in set(root.glob(f"{kind}-*")) - {self.folder}:
            shutil.rmtree(stale, ignore_errors=True)

    def __call__(self, name, make):
        """`make` fills a folder, which is then moved: nothing may depend on where it was made."""
        first, moved = self.folder / f"{name}.first", self.folder / f"{name} moved é"
        with FileLock(self.folder / f"{name}.lock"):
            if not moved.exists():
                shutil.rmtree(first, ignore_errors=True)
                first.mkdir()
                make(first)
                first.rename(moved)
        return moved
