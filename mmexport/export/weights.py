"""Streams a checkpoint's tensors into the files that all of a bundle's graphs share."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from mmexport.export.checkpoint import Checkpoint
from mmexport.graphs.blocks import Weight
from mmexport.graphs.torch_backend import torch_dtype
from mmexport.runtime.choices import Precision
from mmexport.runtime.errors import MMExportError

PAGE = 4096  # ONNX Runtime maps tensors straight from the file


class WeightStore:
    def __init__(self, folder: Path, precision: Precision) -> None:
        self._folder = folder
        self._dtype = torch_dtype(precision.dtype)
        self._onnx_dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
        self.tensors: dict[Weight, ir.ExternalTensor] = {}

    def write(self, file_name: str, weights: Iterable[Weight], checkpoint: Checkpoint) -> None:
        with (self._folder / file_name).open("wb") as file:
            for weight in dict.fromkeys(weights):  # a tied weight is stored once
                tensor = self._convert(weight, checkpoint)
                offset = file.seek(-file.tell() % PAGE, os.SEEK_CUR)
                length = file.write(tensor.view(torch.uint8).numpy().data)
                self.tensors[weight] = ir.ExternalTensor(
                    file_name,
                    offset,
                    length,
                    self._onnx_dtype,
                    shape=ir.Shape(tensor.shape),
                    name=weight.name,
                    base_dir=self._folder,
                )

    def read(self, weight: Weight) -> torch.Tensor:
        """Back from the bundle's file, so that probes reflect what was stored."""
        stored = self.tensors[weight]
        raw = np.fromfile(stored.path, np.uint8, stored.nbytes, offset=stored.offset or 0)
        return torch.from_numpy(raw).view(self._dtype).reshape(stored.shape.numpy())

    def _convert(self, weight: Weight, checkpoint: Checkpoint) -> torch.Tensor:
        parts = [checkpoint.tensor(source) for source in weight.sources]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if weight.transposed:
            joined = joined.flatten(1).T
        tensor = joined.contiguous().to(self._dtype)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            too_large = joined.isfinite().all()
            raise MMExportError(
                f"tensor {weight.name} has values beyond fp16's 65,504: build with --dtype bf16"
                if too_large
                else f"tensor {weight.name} holds NaN or infinity: the checkpoint is damaged"
            )
        return tensor
