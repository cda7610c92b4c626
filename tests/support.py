"""Small helpers that several test files use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir
import pytest
import skimage
from PIL import Image

PHOTOS = Path(skimage.data_dir)
CAT, ROCKET = PHOTOS / "chelsea.png", PHOTOS / "rocket.jpg"
FAMILIES = ["idefics3", "qwen2_vl"]


def shared_reference():
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is not there")
    return folder


def photo(path, size=None):
    image = Image.open(path).convert("RGB")
    return image.resize(size) if size else image


def ask(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def mmexport(*arguments, **options):
    command = [sys.executable, "-m", "mmexport", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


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


def edit_json(path, change):
    fields = json.loads(path.read_bytes())
    change(fields)
    path.write_text(json.dumps(fields))


def overwrite_weight(bundle_folder, component, name, change):
    """Replaces a stored tensor's values with `change(values)`."""
    graph = ir.load(bundle_folder / f"{component}.portable.onnx").graph
    (tensor,) = (value.const_value for key, value in graph.initializers.items() if name in key)
    values = tensor.numpy().copy()
    with (bundle_folder / tensor.location).open("r+b") as file:
        file.seek(tensor.offset)
        file.write(change(values).astype(values.dtype).tobytes())
