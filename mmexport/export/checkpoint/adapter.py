"""Reads a PEFT LoRA adapter as changes to named tensors, and refuses what cannot be merged."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mmexport.export.checkpoint.files import is_present, read_json
from mmexport.export.checkpoint.shards import (
    PRECISIONS,
    ShardReader,
    StoredTensor,
    read_headers,
    without_copies,
)
from mmexport.graphs.definition import parse
from mmexport.runtime.adapters.peft import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY,
    ROLE,
    AdapterConfig,
    model_name,
    stray_weights,
    unknown_settings,
    unwrapped,
)
from mmexport.runtime.errors import MMExportError

# peft wraps a module once for each of these that it tunes, in this order.
_STACKS = ("gate_up_proj", "down_proj")
_ON_STACK = re.compile(r"(?<=\.experts)(?P<inner>\.base_layer)?(?=\.lora_[AB]\.)")
MAGNITUDES, ROWS, REPLACEMENT = "lora_magnitude_vector", "trainable_tokens_delta", "replacement"


@dataclass
class Change:
    """An adapter's update to one base tensor. `parts` holds the adapter's tensors by role."""

    parts: dict[str, StoredTensor] = field(default_factory=dict)
    scale: float = 1
    rank: int = 1
    token_ids: tuple[int, ...] = ()  # the rows that `ROWS` replaces
    is_own_copy: bool = False  # in `modules_to_save`, and so not tied to another tensor

    @property
    def factors(self) -> tuple[StoredTensor, StoredTensor] | None:
        for kind in ("lora", "lora_embedding"):
            if {f"{kind}_A", f"{kind}_B"} <= self.parts.keys():
                return self.parts[f"{kind}_A"], self.parts[f"{kind}_B"]
        return None

    def apply(self, base: torch.Tensor) -> torch.Tensor:
        """The merged tensor, in fp32. Raises RuntimeError or IndexError if they do not fit."""
        parts = {role: stored.read().float() for role, stored in self.parts.items()}
        tensor = parts.get(REPLACEMENT, base).to(torch.float32, copy=True)
        if ROWS in parts:  # despite peft's name for them, these are whole rows
            tensor.index_copy_(0, torch.tensor(self.token_ids, dtype=torch.long), parts[ROWS])
        if "bias" in parts:
            tensor += self.scale * parts["bias"].reshape(tensor.shape)
        if self.factors is None:
            return tensor
        kind = "lora" if "lora_A" in parts else "lora_embedding"
        by_output = tensor.flatten(1) if kind == "lora" else tensor.T  # a view in both cases
        by_output.addmm_(
            parts[f"{kind}_B"].flatten(1), parts[f"{kind}_A"].flatten(1), alpha=self.scale
        )
        if (magnitudes := parts.get(MAGNITUDES)) is not None:  # DoRA
            by_output *= magnitudes.reshape(len(by_output), 1) / by_output.norm(dim=1, keepdim=True)
        return tensor


class Adapter:
    """`tensors` has the names that peft saves, and `changes` those in the model that was tuned."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self._read_config()
        self.tensors = self._read_tensors()
        self.changes: dict[str, Change] = {}
        pairs = ((model_name(self._with_stack(key)), each) for key, each in self.tensors.items())
        named = without_copies(pairs)
        for key, stored in named.items():
            name, role = target_of(key)
            self.changes.setdefault(name, Change()).parts[role] = stored
        for name, change in self.changes.items():
            self._complete(name, change)
        if self.config.trainable_token_indices and not any(ROWS in key for key in self.tensors):
            raise self.incomplete("the rows of trainable_token_indices")

    def unmergeable(self, reason: str) -> MMExportError:
        return MMExportError(
            f"the adapter {self.folder} cannot be merged here, because {reason}: merge it with "
            "peft's merge_and_unload, save the model with its processor, and build from that folder"
        )

    def incomplete(self, what: str) -> MMExportError:
        return MMExportError(
            f"the adapter {self.folder} is incomplete: it lacks {what}; save it again"
        )

    def _contradicts(self, problem: str) -> MMExportError:
        return MMExportError(
            f"{self.folder / ADAPTER_CONFIG} does not fit its tensors: {problem}; "
            "use the config that was saved with them"
        )

    def _read_config(self) -> AdapterConfig:
        fields = read_json(self.folder / ADAPTER_CONFIG)
        if not fields or not is_present(self.folder / ADAPTER_WEIGHTS):
            raise MMExportError(
                f"{self.folder} is not an adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} "
                "(a pickled adapter_model.bin is never read)"
            )
        for name in unknown_settings(fields):
            raise self.unmergeable(f"it sets {name} to {fields[name]!r:.80}")
        config = parse(AdapterConfig, fields, str(self.folder / ADAPTER_CONFIG))
        known = (*_STACKS, "gate.weight")
        if others := [name for name in config.target_parameters if not name.endswith(known)]:
            raise self.unmergeable(
                f"target_parameters has {others[0]}, not experts or their router"
            )
        return config

    def _read_tensors(self) -> dict[str, StoredTensor]:
        if strays := stray_weights(self.folder):
            raise MMExportError(
                f"{strays[0]} may hold trained weights, and only {ADAPTER_WEIGHTS} is merged: "
                "merge the adapter with the tool that trained it, or move that file away if the "
                "model does not need it"
            )
        stored = read_headers(self.folder / ADAPTER_WEIGHTS, ShardReader())
        if not stored:
            raise MMExportError(f"{self.folder / ADAPTER_WEIGHTS} holds no tensors")
        names = {found["adapter"] for each in stored if (found := KEY.fullmatch(each.key))}
        if len(names := names - {None}) > 1:
            raise MMExportError(
                f"{self.folder / ADAPTER_WEIGHTS} holds several adapters "
                f"({', '.join(sorted(names))}): save each with peft's save_pretrained"
            )
        if packed := next((each for each in stored if each.dtype not in PRECISIONS), None):
            raise self.unmergeable(f"{packed.key} is {packed.dtype}, not fp32, fp16 or bf16")
        own = names.pop() if names else "default"
        # `original_module` is the base model's, which a saved module replaced.
        used = (each for each in stored if ".original_module." not in each.key)
        return without_copies((_as_saved(each.key, own), each) for each in used)

    def _with_stack(self, key: str) -> str:
        """A key that names the stack of experts which it changes, as peft's own do not."""
        if (found := _ON_STACK.search(key)) is None:
            return key
        module = key[: found.start()]
        stacks = [s for s in _STACKS if f"{module}.{s}".endswith(self.config.target_parameters)]
        if len(stacks) <= bool(found["inner"]):
            raise self._contradicts(f"target_parameters does not account for {key}")
        return f"{module}.{stacks[0 if found['inner'] else -1]}{key[found.end() :]}"

    def _complete(self, name: str, change: Change) -> None:
        """Add to a change what only the config says, and check that the two agree."""
        config, module = self.config, name.rpartition(".")[0]
        change.is_own_copy = module.endswith(config.modules_to_save)
        if ROWS in change.parts:
            indices = config.trainable_token_indices
            if isinstance(indices, dict):
                indices = next((ids for key, ids in indices.items() if module.endswith(key)), [])
            change.token_ids = tuple(indices)
            if change.parts[ROWS].shape[:1] != (len(indices),):
                raise self._contradicts(f"trainable_token_indices has {len(indices)} for {module}")
        if change.parts.keys() <= {ROWS, REPLACEMENT}:
            return
        weight = self.changes.get(f"{module}.weight", Change())
        if weight.factors is None:
            raise self.incomplete(f"lora_A or lora_B for {module}")
        if any(len(each.shape) < 2 or 0 in each.shape for each in weight.factors):
            raise self.incomplete(
                f"values for {module}, as when ZeRO-3 or FSDP did not gather them"
            )
        rank, stated = weight.factors[0].shape[0], config.rank_of(module)
        if module.endswith(tuple(f".experts.{each}" for each in _STACKS)):
            if not stated or rank % stated:
                raise self._contradicts(f"r is {stated}, and {module} has {rank} rows in all")
            rank = stated
        if stated not in (None, rank):
            raise self._contradicts(f"r is {stated}, and {module} has rank {rank}")
        if config.use_dora != (MAGNITUDES in weight.parts):
            has = "lacks" if config.use_dora else "has"
            raise self._contradicts(f"use_dora is {config.use_dora}, and {module} {has} magnitudes")
        change.scale, change.rank = config.scale_of(module, rank), rank


def target_of(key: str) -> tuple[str, str]:
    """The tensor that one of an adapter's tensors changes, and its role in that."""
    name = model_name(key)
    if (found := KEY.fullmatch(name)) is None:  # modules_to_save, biases and saved embeddings
        return name, REPLACEMENT
    if found["kind"] == ".bias":
        return f"{found['module']}.bias", "bias"
    return f"{found['module']}.weight", found["role"]


def _as_saved(key: str, adapter: str) -> str:
    own = rf"(?:\.{re.escape(adapter)}(?![^.]))?"
    key = re.sub(rf"\.modules_to_save{own}", "", unwrapped(key))
    return re.sub(rf"(\.(?:{ROLE})){own}", r"\1", key)
