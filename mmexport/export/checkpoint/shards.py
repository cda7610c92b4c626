"""Lists the tensors in safetensors files, by their names in the model, and reads them singly."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mmexport.export.checkpoint.files import SINGLE_FILE, is_present, lacking, weight_files
from mmexport.runtime.adapters.peft import model_name
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError

PRECISIONS = {"F32": Precision.FP32, "F16": Precision.FP16, "BF16": Precision.BF16}
_VALUES_PER_MAPPING = 1 << 26
_SERIES = re.compile(r"-\d+(?=-of-\d+\.safetensors$)")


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

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and torch.equal(self.read().float(), other.read().float())


def read_headers(path: Path, reader: ShardReader) -> list[StoredTensor]:
    try:
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(reader, path, key, tuple(header.get_shape()), header.get_dtype())
                for key, header in headers.items()
            ]
    except SafetensorError as error:
        raise MMExportError(
            f"{path} is not a whole safetensors file ({error}): download it again"
        ) from error


def without_copies(named: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Tensors by name. Two of one name must be equal, since either could be the right one."""
    tensors: dict[str, StoredTensor] = {}
    for name, stored in named:
        first = tensors.setdefault(name, stored)
        if first is not stored and not first.equals(stored):
            raise MMExportError(
                f"tensor {name} is stored twice with different values, as {first.key} in "
                f"{first.file} and as {stored.key} in {stored.file.name}: keep only the files of "
                "one save, or save the model again"
            )
    return tensors


def read_folder(folder: Path, reader: ShardReader) -> dict[str, StoredTensor]:
    names = weight_files(folder)
    for name in names:
        if not is_present(folder / name):
            if name == SINGLE_FILE or _has_only_pickles(folder):
                raise lacking(folder, SINGLE_FILE, folder.iterdir())
            raise MMExportError(f"missing shard {name}: {folder} is incomplete, download it again")
    series = {_SERIES.sub("", name) for name in names}  # an index may leave out one of its shards
    paths = sorted(path for path in folder.iterdir() if _SERIES.sub("", path.name) in series)
    stored = (each for path in paths for each in read_headers(path, reader))
    return without_copies((model_name(each.key), each) for each in stored)


def _has_only_pickles(folder: Path) -> bool:
    return any(folder.glob("*model*.bin")) and not any(folder.glob("*.safetensors"))
