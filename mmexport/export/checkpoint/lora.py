"""Merges a PEFT LoRA adapter into tensors as they are read, and refuses unsupported settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt
from tokenizers import Tokenizer

from mmexport.export.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_present, read_json
from mmexport.export.checkpoint.reader import Checkpoint, ShardReader, StoredTensor, read_headers
from mmexport.graphs.definition import ModelDefinition, parse
from mmexport.graphs.llama import HEADS
from mmexport.runtime.errors import MMExportError

# Settings that affect only training, or only which tensors the file holds.
_HARMLESS_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "use_dora", "ensure_weight_tying"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("loraplus_lr_ratio", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save)\.")
_KEY = re.compile(
    r"(?P<module>.+)\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.weight|(?P<bias>\.bias))?"
)


class AdapterConfig(BaseModel):
    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}  # the ranks are read from the tensors instead
    alpha_pattern: dict[re.Pattern[str], float] = {}
    # Other methods, such as PiSSA, change the base weights in ways the adapter does not record.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True


@dataclass
class Change:
    """An adapter's update to one base tensor. `parts` holds the adapter's tensors by role."""

    alpha: float
    use_rslora: bool
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    weight_change: "Change | None" = None  # for a bias, whose scale is that of its weight

    @property
    def factors(self) -> tuple[StoredTensor, StoredTensor] | None:
        for kind in ("lora", "lora_embedding"):
            if {f"{kind}_A", f"{kind}_B"} <= self.parts.keys():
                return self.parts[f"{kind}_A"], self.parts[f"{kind}_B"]
        return None

    @property
    def scale(self) -> float:
        factors = (self.weight_change or self).factors
        assert factors is not None
        return float(self.alpha / factors[0].shape[0] ** (0.5 if self.use_rslora else 1))

    @property
    def is_whole(self) -> bool:
        halves = [role for role in self.parts if role.startswith("lora_")]
        needs_factors = halves or "bias" in self.parts
        return not needs_factors or (self.weight_change or self).factors is not None

    def apply(self, base: torch.Tensor) -> torch.Tensor:
        """The merged tensor, in fp32. Raises RuntimeError if the shapes do not match."""
        parts = {role: stored.read().float() for role, stored in self.parts.items()}
        tensor = parts.get("replacement", base).to(torch.float32, copy=True)
        if "bias" in parts:
            tensor += self.scale * parts["bias"]
        if self.factors is None:
            return tensor
        kind = "lora" if "lora_A" in parts else "lora_embedding"
        by_output = tensor.flatten(1) if kind == "lora" else tensor.T  # a view in both cases
        by_output.addmm_(
            parts[f"{kind}_B"].flatten(1), parts[f"{kind}_A"].flatten(1), alpha=self.scale
        )
        if (magnitudes := parts.get("lora_magnitude_vector")) is not None:  # DoRA
            by_output *= magnitudes.reshape(-1, 1) / by_output.norm(dim=1, keepdim=True)
        return tensor


def read_adapter(folder: Path) -> dict[str, Change]:
    """An adapter's changes, keyed by each tensor's name in the model that was trained."""
    fields = read_json(folder / ADAPTER_CONFIG)
    if not fields or not is_present(folder / ADAPTER_WEIGHTS):
        raise MMExportError(
            f"{folder} is not an adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} "
            "(a pickled adapter_model.bin is never read)"
        )
    config = parse(AdapterConfig, fields, ADAPTER_CONFIG)
    for name in sorted(fields.keys() - _HARMLESS_SETTINGS - AdapterConfig.model_fields.keys()):
        if fields[name]:
            raise unmergeable(f"it sets {name} to {fields[name]!r:.80}")
    changes: dict[str, Change] = {}

    def change_of(module: str, kind: str) -> Change:
        matching = (a for p, a in config.alpha_pattern.items() if _names_module(p, module))
        alpha = next(matching, config.lora_alpha)
        return changes.setdefault(f"{module}.{kind}", Change(alpha, config.use_rslora))

    for key, stored in read_headers(folder / ADAPTER_WEIGHTS, ShardReader()).items():
        name = key.removeprefix("base_model.model.")
        if (found := _KEY.fullmatch(name)) is None:  # modules_to_save, biases and saved embeddings
            if ".original_module." in name:  # the base module that a saved module replaced
                continue
            module, _, kind = _WRAPPER.sub(".", name).rpartition(".")
            change_of(module, kind).parts["replacement"] = stored
        elif found["bias"]:
            change = change_of(found["module"], "bias")
            change.parts["bias"] = stored
            change.weight_change = change_of(found["module"], "weight")
        else:
            change_of(found["module"], "weight").parts[found["role"]] = stored
    if not changes:
        raise MMExportError(f"{folder / ADAPTER_WEIGHTS} holds no tensors")
    if broken := next((name for name, change in changes.items() if not change.is_whole), None):
        raise MMExportError(f"the adapter is incomplete: it lacks lora_A or lora_B for {broken}")
    return changes


def _names_module(pattern: re.Pattern[str], module: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern.pattern})", module) is not None


def added_tokens(folder: Path) -> set[str]:
    """The added tokens of the tokenizer that trainers save beside an adapter."""
    records = [
        *read_json(folder / "tokenizer.json").get("added_tokens", []),
        *read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {}).values(),
    ]
    return {record["content"] for record in records} | set(read_json(folder / "added_tokens.json"))


def unmergeable(reason: str) -> MMExportError:
    return MMExportError(
        f"the adapter cannot be merged here, because {reason}: merge it with peft's "
        "merge_and_unload, save the model with its processor, and build from that folder"
    )


class MergedCheckpoint(Checkpoint):
    """A checkpoint whose tensors are read with a LoRA adapter merged in."""

    def __init__(self, base: Checkpoint, definition: ModelDefinition, adapter: Path) -> None:
        super().__init__(base.folder)
        self.stored = dict(base.stored)
        self._same_modules = definition.same_modules
        self._store_tied_head(definition)
        self._changes = {}
        for name, change in read_adapter(adapter).items():
            target = next((each for each in self._spellings(name) if each in self.stored), None)
            if target is None:
                raise MMExportError(
                    f"the adapter changes {name}, which this checkpoint lacks: "
                    "build from the model that the adapter was trained on"
                )
            shape, replacement = self.stored[target].shape, change.parts.get("replacement")
            if replacement is not None and replacement.shape != shape:
                raise unmergeable(
                    f"it resizes {name} from {list(shape)} to {list(replacement.shape)}, "
                    "as added tokens do"
                )
            self._changes[target] = change

    def tensor(self, name: str) -> torch.Tensor:
        base = super().tensor(name)
        try:
            return self._changes[name].apply(base) if name in self._changes else base
        except RuntimeError as error:
            raise MMExportError(
                f"the adapter does not fit {name} {list(base.shape)} ({error}): "
                "build from the model that the adapter was trained on"
            ) from error

    def _store_tied_head(self, definition: ModelDefinition) -> None:
        """List a tied embedding and head separately, since an adapter may untie them."""
        embedding, head = (definition.decoder[n].weights.get("tokens.weight") for n in (0, -1))
        if embedding is None or embedding != head:
            return
        shared, heads = self.stored[embedding.name], [f"{name}.weight" for name in HEADS]
        if embedding.name in heads:  # only the head is stored: use the final norm's prefix
            root = definition.decoder[-1].weights["norm.weight"].name.removesuffix("norm.weight")
            self.stored[f"{root}embed_tokens.weight"] = shared
        elif not any(name in self.stored for name in heads):
            self.stored[heads[0]] = shared

    def _spellings(self, name: str) -> Iterator[str]:
        """A tensor's possible names. Each transformers version renames modules differently."""
        yield name
        for roots in self._same_modules:
            for root in roots:
                if name.startswith(f"{root}."):
                    yield from (other + name.removeprefix(root) for other in roots)


def check_vocabulary(adapter: Path, tokenizer: Tokenizer) -> None:
    new = sorted(token for token in added_tokens(adapter) if tokenizer.token_to_id(token) is None)
    if new:
        raise unmergeable(f"its tokenizer has added tokens ({', '.join(new[:3])})")
