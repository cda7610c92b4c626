"""Reads a checkpoint's configs and tensors, without executing or unpickling anything."""

import math
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mmexport.export.checkpoint.files import (
    INDEX_FILE,
    SINGLE_FILE,
    is_present,
    lacking,
    read_config,
    read_json,
)
from mmexport.export.checkpoint.packed import PackedTensor, is_idle
from mmexport.export.checkpoint.shards import (
    PRECISIONS,
    ShardReader,
    StoredTensor,
    read_folder,
    without_copies,
)
from mmexport.graphs.blocks import Weight
from mmexport.graphs.definition import unsupported
from mmexport.graphs.llama import HEADS
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError

_HEADS = [f"{name}.weight" for name in HEADS]
_LAYER = re.compile(r"(.+?\.(?:layers?|blocks))\.(\d+)\.")


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a convolution's weight has its channels last, as MLX stores it."""
    # An image kernel is square, and an audio kernel has fewer taps than channels.
    if len(shape) == 3:
        return 1 < shape[1] < shape[2]
    return len(shape) > 3 and shape[-1] != shape[-2]


def _listing(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + more


def _layer_counts(names: Iterable[str]) -> dict[str, int]:
    layers = sorted((found[1], int(found[2])) for n in names if (found := _LAYER.match(n)))
    return {stack: number + 1 for stack, number in layers}


def _mismatch(missing: Collection[str], left_over: Collection[str]) -> MMExportError:
    """Why the stored tensors are not those that the config describes."""
    if unmerged := [name for name in left_over if ".lora_" in name]:
        return MMExportError(
            f"left-over tensor {_listing(unmerged)}: the model was saved with an adapter that is "
            "not merged; call peft's merge_and_unload before saving it"
        )
    if not missing:
        return MMExportError(
            f"left-over tensor {_listing(left_over)}: the model in config.json has no use for it, "
            "and ignoring it could change the answers; use the config that was saved with it, or "
            "merge or remove it"
        )
    if left_over:
        why = f"the checkpoint has {_listing(left_over)} instead, so its names are another model's"
    elif set(missing) <= set(_HEADS):
        why = "the checkpoint is incomplete, or config.json should set tie_word_embeddings to true"
    else:
        why = "the checkpoint is incomplete, or its config.json is another model's"
    return MMExportError(f"missing tensor {_listing(missing)}: {why}")


class Checkpoint:
    def __init__(self, folder: Path, settings: Path | None = None) -> None:
        """`settings` is another folder to read the tokenizer and the other settings from."""
        self.weights_folder, self.folder = folder, settings or folder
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
        """The precision of the largest tensor, since configs often misstate the dtype.

        Quantised matrices come first, so that their scales are not rounded.
        """
        largest = max(
            self.stored.values(),
            key=lambda each: (isinstance(each, PackedTensor), math.prod(each.shape)),
        )
        return PRECISIONS[largest.dtype]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.stored[name].shape

    def tensor(self, name: str) -> torch.Tensor:
        return self.stored[name].read()

    def attach(self, sibling: str) -> dict[str, Any]:
        """Add a sibling folder's tensors, named `sibling/KEY`, and return its config."""
        folder = self.weights_folder.absolute().parent / sibling
        if not (config := read_json(folder / "config.json")):
            raise MMExportError(
                f"{folder / 'config.json'} is missing: this model needs the {sibling} folder "
                "that is published beside it"
            )
        tensors = read_folder(folder, self._reader)
        self.stored |= {f"{sibling}/{key}": each for key, each in tensors.items()}
        return config

    def check_tensors(self, weights: Iterable[Weight], unused: Collection[str]) -> None:
        """Require the stored tensors to be exactly those of the model that the config describes."""
        weights = list(weights)
        exact = {weight.sources[0] for weight in weights if weight.convert}
        wanted = {
            source: shape
            for weight in weights
            for source, shape in zip(weight.sources, weight.shapes, strict=True)
            if source is not None
        }
        without_copies((_HEADS[0], self.stored[name]) for name in _HEADS if name in self.stored)
        described, held = _layer_counts(wanted), _layer_counts(self.stored.keys() - set(unused))
        for stack in sorted(described.keys() & held.keys()):
            if described[stack] != held[stack]:
                raise MMExportError(
                    f"config.json describes {described[stack]} of {stack}, and the weights hold "
                    f"{held[stack]}: use the config that was saved with them"
                )
        missing = wanted.keys() - self.stored.keys()
        others = self.stored.keys() - wanted.keys() - set(unused)
        left_over = [name for name in others if not is_idle(name, self.stored)]
        if missing or left_over:
            raise _mismatch(missing, left_over)
        for name, shape in wanted.items():
            stored = self.stored[name]
            if stored.dtype not in PRECISIONS:
                raise MMExportError(
                    f"tensor {name} is {stored.dtype}, not fp32, fp16 or bf16: "
                    "use the unquantised release"
                )
            flat = stored.shape
            if len(flat) > 2 and name not in exact:
                flat = (flat[0], math.prod(flat[1:]))
            if flat != shape:
                raise MMExportError(
                    f"tensor {name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(shape)}: use the config that was saved with it"
                )
            if name not in exact and _is_channels_last(stored.shape):
                raise MMExportError(
                    f"tensor {name} has shape {list(stored.shape)}, with its channels last, as in "
                    "a conversion for MLX: use the release that it was converted from"
                )

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        return read_folder(self.weights_folder, self._reader)
