"""Reads a checkpoint's configs and tensors, without executing or unpickling anything."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mmexport.export.checkpoint.files import (
    INDEX_FILE,
    SINGLE_FILE,
    is_present,
    lacking,
    read_config,
    read_json,
    weight_files,
)
from mmexport.graphs.blocks import Weight
from mmexport.graphs.definition import already_quantised, unsupported
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError

_VALUES_PER_MAPPING = 1 << 26
_PRECISIONS = {"F32": Precision.FP32, "F16": Precision.FP16, "BF16": Precision.BF16}
# The quantisation method that the last part of a tensor's name reveals.
_QUANTISED = {
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors",
    "weight_scale": "fp8 or int8",
    "weight_scale_inv": "fp8",
}


class ShardReader:
    """Reads tensors from safetensors files, keeping a file open for a few consecutive reads.

    A file left mapped would keep every page resident, but each reopening parses the whole header.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._values = 0

    def read(self, path: Path, key: str) -> torch.Tensor:
        if path != self._path:
            self._path, self._file, self._values = path, safe_open(path, "pt"), 0
        tensor: torch.Tensor = self._file.get_tensor(key)
        self._values += tensor.numel()
        if self._values > _VALUES_PER_MAPPING:
            self._path = self._file = None
        return tensor


@dataclass(frozen=True)
class StoredTensor:
    reader: ShardReader
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> torch.Tensor:
        return self.reader.read(self.file, self.key)


def read_headers(path: Path, reader: ShardReader) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: StoredTensor(reader, path, key, tuple(header.get_shape()), header.get_dtype())
                for key, header in headers.items()
            }
    except SafetensorError as error:
        raise MMExportError(
            f"{path} is not a whole safetensors file ({error}): download it again"
        ) from error


def _read_folder(folder: Path, reader: ShardReader) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        if not is_present(folder / name):
            if name == SINGLE_FILE or _has_only_pickles(folder):
                raise lacking(folder, SINGLE_FILE, folder.iterdir())
            raise MMExportError(f"missing shard {name}: {folder} is incomplete, download it again")
        tensors |= read_headers(folder / name, reader)
    _check_unquantised(tensors)
    return tensors


def _has_only_pickles(folder: Path) -> bool:
    return any(folder.glob("*model*.bin")) and not any(folder.glob("*.safetensors"))


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a convolution's weight has its channels last, as MLX stores it."""
    # An image kernel is square, and an audio kernel has fewer taps than channels.
    if len(shape) == 3:
        return 1 < shape[1] < shape[2]
    return len(shape) > 3 and shape[-1] != shape[-2]


def _check_unquantised(tensors: dict[str, StoredTensor]) -> None:
    for name, stored in tensors.items():
        module, _, kind = name.rpartition(".")
        method = _QUANTISED.get(kind)
        if kind == "qweight":  # GPTQ packs a matrix's inputs, and AWQ its outputs
            scales = tensors.get(f"{module}.scales", stored)
            method = "GPTQ" if scales.shape[-1:] == stored.shape[-1:] else "AWQ"
        if method:
            raise already_quantised(f"{method}, going by {name}")


def _listing(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + more


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not is_present(folder / "config.json"):
            raise lacking(folder, "config.json", folder.iterdir())
        self.config = read_config(folder)
        if (name := self.config.get("transformers_weights")) not in (None, SINGLE_FILE, INDEX_FILE):
            problem = (
                f"transformers_weights is {name!r}, and only {SINGLE_FILE} or its index is read"
            )
            raise unsupported("config.json", problem)
        self._reader = ShardReader()

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    @property
    def image_processor(self) -> dict[str, Any]:
        nested = self.json("processor_config.json").get("image_processor")
        settings: dict[str, Any] = nested or self.json("preprocessor_config.json")
        if not settings:
            raise MMExportError(
                f"{self.folder} has no preprocessor_config.json: copy it from the base model"
            )
        return settings

    @property
    def video_processor(self) -> dict[str, Any]:
        """The video processor's settings, searched for in the same order as transformers."""
        nested = self.json("processor_config.json").get("video_processor")
        return nested or self.json("video_preprocessor_config.json") or self.image_processor

    @property
    def tensor_names(self) -> Collection[str]:
        return self.stored.keys()

    @property
    def precision(self) -> Precision:
        """The precision of the largest tensor, since configs often misstate the dtype."""
        largest = max(self.stored.values(), key=lambda stored: math.prod(stored.shape))
        return _PRECISIONS[largest.dtype]

    def tensor(self, name: str) -> torch.Tensor:
        return self.stored[name].read()

    def attach(self, sibling: str) -> dict[str, Any]:
        """Add a sibling folder's tensors, named `sibling/KEY`, and return its config."""
        folder = self.folder.absolute().parent / sibling
        if not (config := read_json(folder / "config.json")):
            raise MMExportError(
                f"{folder / 'config.json'} is missing: this model needs the {sibling} folder "
                "that is published beside it"
            )
        tensors = _read_folder(folder, self._reader)
        self.stored |= {f"{sibling}/{key}": each for key, each in tensors.items()}
        return config

    def check_tensors(self, weights: Iterable[Weight], unused: Collection[str]) -> None:
        """Require the stored tensors to be exactly those of the model that the config describes."""
        wanted = {
            source: shape
            for weight in weights
            for source, shape in zip(weight.sources, weight.shapes, strict=True)
            if source is not None
        }
        if missing := wanted.keys() - self.stored.keys():
            raise MMExportError(
                f"missing tensor {_listing(missing)}: the checkpoint is incomplete, "
                "or its config.json is another model's"
            )
        if left_over := self.stored.keys() - wanted.keys() - set(unused):
            raise MMExportError(
                f"left-over tensor {_listing(left_over)}: the model in config.json has no use for "
                "it, and ignoring it could change the answers; merge or remove it"
            )
        for name, shape in wanted.items():
            stored = self.stored[name]
            flat = stored.shape
            if len(flat) > 2:
                flat = (flat[0], math.prod(flat[1:]))
            if flat != shape:
                raise MMExportError(
                    f"tensor {name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(shape)}: use the config that was saved with it"
                )
            if _is_channels_last(stored.shape):
                raise MMExportError(
                    f"tensor {name} has shape {list(stored.shape)}, with its channels last, as in "
                    "a conversion for MLX: use the release that it was converted from"
                )
            if stored.dtype not in _PRECISIONS:
                raise MMExportError(
                    f"tensor {name} is {stored.dtype}, not fp32, fp16 or bf16: "
                    "use the unquantised release"
                )

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        return _read_folder(self.folder, self._reader)
