"""Small helpers that several test files use."""

import json
import os
import platform
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import skimage
import torch
from hypothesis import settings
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mmexport import cli
from mmexport.commands.options import spread_files
from mmexport.runtime.bundle.folder import OWN_DIGEST, digest_of_fields
from tests import ROOT

PHOTOS = Path(skimage.data_dir)
seeded = settings(derandomize=True, deadline=None, database=None)
CAT, ROCKET = PHOTOS / "chelsea.png", PHOTOS / "rocket.jpg"
NO_SHARED = "the recorded reference cases are not in ../shared/reference"
needs_kernels = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no CPU kernels of our own"
)


def required(folder, reason):
    """A folder without which a test is skipped, or in CI fails."""
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


def shared_reference():
    folder = ROOT.parent / "shared" / "reference"
    return required(folder, NO_SHARED)


def photo(path, size=None):
    image = Image.open(path).convert("RGB")
    return image.resize(size) if size else image


def pan(frames, size):
    """[frames, height, width, 3], moving across a photo."""
    whole = np.asarray(photo(CAT))
    return np.stack([whole[90:, 9 * n :][: size[1], : size[0]] for n in range(frames)])


def speech(seconds):
    """At 16 kHz: a wandering tone in noise, with no pauses."""
    times = np.arange(round(seconds * 16000)) / 16000
    noise = np.random.default_rng(len(times)).normal(0, 0.03, len(times))
    return np.float32(0.3 * np.sin(5000 * times + 900 * np.sin(3 * times)) + noise)


def ask(text, *media):
    """Each of `media` is an image, or a part such as {"video": ...}."""
    parts = [part if isinstance(part, dict) else {"image": part} for part in media]
    parts = [{"type": next(iter(part)), **part} for part in parts]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def say(text, role="assistant"):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def mmexport(*arguments, **options):
    command = [sys.executable, "-m", "mmexport", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


def mmexport_here(*arguments):
    """In this process, which has imported torch and shares its traces. An error is raised."""
    arguments = spread_files([*map(str, arguments)])
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    torch.set_num_threads(1)  # `bench` gives it every core, which the other worker needs
    assert result.exit_code == 0, result.stderr
    return result


def error_of(process):
    """The one message of a command that failed cleanly."""
    assert process.returncode == 1, process.stderr
    assert "Traceback" not in process.stderr
    *progress, last = process.stderr.splitlines()
    assert last.startswith("error: ")
    assert not any("error" in line.lower() for line in progress)
    return last


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "copy"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, change):
    fields = json.loads(path.read_bytes())
    change(fields)
    path.write_text(json.dumps(fields))


def edit_manifest(bundle_folder, change):
    """As if a build had written it so."""

    def sealed(fields):
        change(fields)
        del fields[OWN_DIGEST]
        fields[OWN_DIGEST] = digest_of_fields(fields)

    edit_json(bundle_folder / "manifest.json", sealed)


def reseal(bundle_folder):
    """As if a faulty build had written the files that are there now."""

    def update(manifest):
        for name in manifest["digests"]:
            manifest["digests"][name] = sha256((bundle_folder / name).read_bytes()).hexdigest()

    edit_manifest(bundle_folder, update)


def overwrite_weight(bundle_folder, component, name, change, reseals=True):
    """Replaces a stored tensor's values with `change(values)`."""
    graph = ir.load(bundle_folder / f"{component}.portable.onnx").graph
    (tensor,) = (value.const_value for key, value in graph.initializers.items() if name in key)
    values = tensor.numpy().copy()
    with (bundle_folder / tensor.location).open("r+b") as file:
        file.seek(tensor.offset)
        file.write(change(values).astype(values.dtype).tobytes())
    if reseals:
        reseal(bundle_folder)


def merge_shards(folder, change=lambda tensors: None):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
