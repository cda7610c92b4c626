"""The files that PEFT saves for a LoRA adapter: their names, settings and tensor keys."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, PositiveInt

Value = TypeVar("Value")

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS_PATTERNS = ["*.safetensors", "*.bin", "*.pt", "*.pth"]
# Beside an adapter, these add nothing to it: a trainer's state, other forms of it, a whole model.
BESIDE_ADAPTERS = [
    *("training_args.bin", "optimizer*", "scheduler*", "scaler.pt", "rng_state*", "random_states*"),
    *("adapter_model.bin", "model.safetensors", "model-*-of-*", "pytorch_model*"),
]
# Settings that affect only training, which tensors the file holds, or which base model is fetched.
_HARMLESS_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("loraplus_lr_ratio", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
ROLE = r"lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta"
# A state dict that peft did not save still has the adapter's name, usually `default`.
KEY = re.compile(
    rf"(?P<module>.+)\.(?P<role>{ROLE})(?:\.(?P<adapter>[^.]+))??(?P<kind>\.weight|\.bias)?"
)
# What torch.compile, DDP, FSDP, activation checkpointing and PEFT add to a name, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|(?:_fsdp_wrapped_|_checkpoint_wrapped_)?module|base_model\.model)\."
)


class AdapterConfig(BaseModel):
    peft_type: Literal["LORA"]
    peft_version: str = "0"
    r: PositiveInt | None = None
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], int] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    modules_to_save: tuple[str, ...] = ()
    target_parameters: tuple[str, ...] = ()
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    # Other methods, such as PiSSA, change the base weights in ways the adapter does not record.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal", "mica", "nora"] = True

    def rank_of(self, module: str) -> int | None:
        return _for(module, self.rank_pattern, self.r)

    def scale_of(self, module: str, rank: int) -> float:
        alpha = _for(module, self.alpha_pattern, self.lora_alpha)
        return alpha / float(rank ** (0.5 if self.use_rslora else 1))


def _for(module: str, patterns: Mapping[re.Pattern[str], Value], default: Value) -> Value:
    found = (v for p, v in patterns.items() if re.fullmatch(rf"(.*\.)?({p.pattern})", module))
    return next(found, default)


def unknown_settings(fields: Mapping[str, object]) -> list[str]:
    """The settings that are switched on, and whose effect on the model is not known here."""
    names = fields.keys() - _HARMLESS_SETTINGS - AdapterConfig.model_fields.keys()
    return sorted(filter(fields.get, names))


def stray_weights(adapter: Path) -> list[Path]:
    """The files beside an adapter's own in which its trainer may have saved more of the model."""
    paths = sorted(path for pattern in WEIGHTS_PATTERNS for path in adapter.glob(pattern))
    known = [ADAPTER_WEIGHTS, *BESIDE_ADAPTERS]
    return [path for path in paths if not any(fnmatchcase(path.name, each) for each in known)]


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def model_name(key: str) -> str:
    """A stored tensor's name in the model, without the wrappers of the model or of its layer."""
    return re.sub(r"\.(?:token_adapter|base_layer)(?=\.)", "", unwrapped(key))


def spellings(name: str, same_modules: Iterable[Sequence[str]]) -> Iterator[str]:
    """A tensor's possible names. Each transformers version renames modules differently."""
    yield name
    for roots in same_modules:
        for root in roots:
            if name.startswith(f"{root}."):
                yield from (other + name.removeprefix(root) for other in roots)
