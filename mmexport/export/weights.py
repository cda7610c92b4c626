"""Streams a checkpoint's tensors into the files that all of a bundle's graphs share."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from mmexport.export.checkpoint import Checkpoint
from mmexport.graphs.blocks import Weight
from mmexport.graphs.torch_backend import PIECE, torch_dtype
from mmexport.runtime.choices import Precision
from mmexport.runtime.errors import MMExportError

PAGE = 4096  # ONNX Runtime maps tensors straight from the file


class WeightStore:
    def __init__(self, folder: Path, precision: Precision) -> None:
        self._folder = folder
        self._dtype = torch_dtype(precision.dtype)
        self._onnx_dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
        # A weight that two components share points into the file that was written last.
        self.tensors: dict[Weight, ir.ExternalTensor] = {}

    def write(self, file_name: str, weights: Iterable[Weight], checkpoint: Checkpoint) -> None:
        with (self._folder / file_name).open("wb") as file:
            for weight in dict.fromkeys(weights):  # a tied weight is stored once
                offset = file.seek(-file.tell() % PAGE, os.SEEK_CUR)
                for piece in self._pieces(weight, checkpoint):
                    file.write(piece.contiguous().view(torch.uint8).numpy().data)
                self.tensors[weight] = ir.ExternalTensor(
                    file_name,
                    offset,
                    file.tell() - offset,
                    self._onnx_dtype,
                    shape=ir.Shape(weight.shape),
                    name=weight.name,
                    base_dir=self._folder,
                )

    def read(self, weight: Weight) -> torch.Tensor:
        """Back from the bundle's file, so that probes reflect what was stored.

        It is mapped, so the experts that no row is routed to are never loaded.
        """
        stored = self.tensors[weight]
        raw = np.memmap(stored.path, np.uint8, "c", stored.offset or 0, stored.nbytes)
        return torch.from_numpy(raw).view(self._dtype).reshape(weight.shape)

    def _pieces(self, weight: Weight, checkpoint: Checkpoint) -> Iterator[torch.Tensor]:
        """In the order of the file, and no more at once than the layout needs."""
        parts = (
            self._convert(source, checkpoint) if source else torch.zeros(shape, dtype=self._dtype)
            for source, shape in zip(weight.sources, weight.shapes, strict=True)
        )
        if weight.layout == "transposed":
            inputs = max(PIECE // weight.shape[1], 1)
            for columns in zip(
                *(part.flatten(1).split(inputs, dim=1) for part in parts), strict=True
            ):
                yield torch.cat([each.T for each in columns], dim=1)
        elif weight.layout == "paired":
            yield from (torch.stack(pair, dim=1) for pair in zip(parts, parts, strict=True))
        else:
            yield from parts

    def _convert(self, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        stored = checkpoint.tensor(name)
        tensor = stored.to(self._dtype)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise MMExportError(
                f"tensor {name} has values beyond fp16's 65,504: build with --dtype bf16"
                if stored.isfinite().all()
                else f"tensor {name} holds NaN or infinity: the checkpoint is damaged"
            )
        return tensor
