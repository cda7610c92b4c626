"""Finds and reads the files in a checkpoint's folder, and explains any that are missing."""

import json
import os
from codecs import BOM_UTF8
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmexport.runtime.adapters.peft import ADAPTER_WEIGHTS
from mmexport.runtime.errors import MMExportError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NAMED_TEMPLATES = "additional_chat_templates"  # a folder
# Older quantisers leave config.json as it was.
QUANTISER_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# In an image pipeline's repository: the language model's folder, and other files that it needs.
NESTED_MODEL = "mllm"
NESTED_COMPANIONS = ["mlp/config.json", f"mlp/{SINGLE_FILE}"]
_LFS_POINTER = b"version https://git-lfs"


def is_present(path: Path) -> bool:
    """Whether a file exists. Raises for a broken link, an unreadable file or a Git LFS pointer."""
    if not os.path.lexists(path):
        return False
    if not path.exists():
        raise MMExportError(
            f"{path} is a broken link to {path.readlink()}: download it again, "
            "or copy it out of the hub cache with cp -rL"
        )
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise MMExportError(f"cannot read {path} ({error.strerror}): make it readable") from error
    if start == _LFS_POINTER:
        raise MMExportError(
            f"{path} is a Git LFS pointer, not the file itself: run git lfs pull in {path.parent}"
        )
    return True


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty dict if the file is absent."""
    if not is_present(path):
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MMExportError(
            f"{path} is not valid JSON ({error}): correct it, or download it again"
        ) from error
    if not isinstance(fields, dict):
        raise MMExportError(f"{path} should hold a JSON object: download it again")
    return fields


def copy_without_bom(source: Path, folder: Path) -> None:
    """Copy a file into `folder` without its byte order mark."""
    # transformers fails on the mark in a config, and puts a template's mark into the prompt.
    if source.suffix != ".json":
        (folder / source.name).write_bytes(source.read_bytes().removeprefix(BOM_UTF8))
    elif fields := read_json(source):
        (folder / source.name).write_text(json.dumps(fields))


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    for name, method in QUANTISER_FILES.items():
        if config.get("quantization_config") is None and (settings := read_json(folder / name)):
            config["quantization_config"] = {"quant_method": method} | settings | {"file": name}
    return config


def model_folder(root: Path) -> Path:
    nested = root / NESTED_MODEL
    return nested if is_present(nested / "config.json") else root


def source_files(*roots: Path) -> list[Path]:
    """Every file of a checkpoint or an adapter that a build could read."""
    paths = []
    for folder in map(model_folder, roots):
        paths += [*sorted(folder.iterdir()), *sorted(folder.glob(f"{NAMED_TEMPLATES}/*"))]
        paths += [folder.parent / name for name in NESTED_COMPANIONS]
    return [path for path in paths if path.is_file()]


def weight_files(folder: Path) -> list[str]:
    """The weights files' names. A single file may be older or newer than shards beside it."""
    if not is_present(folder / INDEX_FILE):
        return [SINGLE_FILE]
    if is_present(folder / SINGLE_FILE):
        shards = _indexed_files(folder) if any(folder.glob("model-*.safetensors")) else []
        return [SINGLE_FILE, *(name for name in shards if is_present(folder / name))]
    return _indexed_files(folder)


def _indexed_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise MMExportError(f"{folder / INDEX_FILE} has no weight_map: download it again")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        # The hub client would take `*?[` as a pattern.
        if Path(name).name != name or not name.endswith(".safetensors") or set(name) & set("*?["):
            raise MMExportError(
                f"{folder / INDEX_FILE} names {name!r}, which is outside its folder or not a "
                "safetensors file: correct the index, or download it again"
            )
    return names


def lacking(place: object, wanted: str, files: Iterable[Path]) -> MMExportError:
    """The error for a folder or repository that lacks `wanted`, with a remedy based on `files`."""
    paths = sorted(path for path in files if path.name != ADAPTER_WEIGHTS)
    by_suffix = {path.suffix: path.name for path in reversed(paths)}
    pickles = (path.name for path in paths if path.suffix in (".bin", ".pt", ".pth", ".ckpt"))
    pickled = next((name for name in pickles if "model" in name), None)  # not training_args.bin
    if ".gguf" in by_suffix:
        why = f"{by_suffix['.gguf']} is GGUF, which is not read; use the safetensors release"
    elif wanted != SINGLE_FILE:
        why = "give the folder or the hub id that holds it and the weights"
    elif ".safetensors" in by_suffix:
        why = f"rename {by_suffix['.safetensors']}, or add {INDEX_FILE} if that is a shard"
    elif pickled:
        why = (
            f"{pickled} is a pickle, which could run code and is never read; if you trust it, "
            "load it with transformers and save it with save_pretrained"
        )
    else:
        why = "download the safetensors weights"
    return MMExportError(f"{place} has no {wanted}: {why}")
