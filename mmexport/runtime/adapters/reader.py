"""Reads a PEFT adapter as LoRA factors for a bundle's matmuls. Any other change is refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from mmexport.runtime.adapters import peft
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import MMExportError, first_problem
from mmexport.runtime.inputs.json_requests import listed, parse_object
from mmexport.runtime.utils import Array

_FLOATS = ("float32", "float16", "bfloat16")
_MERGE = "merge it instead, with mmexport build --lora"
# Each version of transformers writes these differently, and they change no pixel.
_NOT_PIXELS = ("image_processor_type", "processor_class", "feature_extractor_type")


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to one module's output: `x @ a @ b`."""

    a: Array
    b: Array


class AdapterReader:
    def __init__(self, name: str, folder: Path, manifest: Manifest) -> None:
        assert manifest.adapters is not None
        self._name, self._folder, self._manifest = name, folder, manifest
        self._spec = manifest.adapters
        if not all(
            (folder / each).is_file() for each in (peft.ADAPTER_CONFIG, peft.ADAPTER_WEIGHTS)
        ):
            raise self._refusal(
                f"it needs {peft.ADAPTER_CONFIG} and {peft.ADAPTER_WEIGHTS}",
                "give the folder that peft's save_pretrained wrote",
            )

    def factors(self) -> dict[str, Factors]:
        """By the bundle's names for the modules."""
        config, pairs = self._config(), dict[str, dict[str, Array]]()
        for module, role, values in self._tensors():
            if pairs.setdefault(module, {}).setdefault(role, values) is not values:
                raise self._refusal(f"it has {role} for {module} twice", "save it again")
        if not pairs:
            raise self._refusal("it holds no tensors", "save it again")
        shapes = {
            module: (int(component.ports[matmul.factors[0]].shape[0]), outputs)
            for component in self._manifest.components
            for matmul in self._spec.matmuls.get(component.name, ())
            for module, outputs in matmul.modules
        }
        factors = {}
        for module, pair in pairs.items():
            spellings = peft.spellings(module, self._spec.same_modules)
            if (own := next(filter(shapes.__contains__, spellings), None)) is None:
                raise self._refusal(f"it changes {module}, which takes no adapter in this bundle")
            if own in factors:
                raise self._refusal(f"it changes {own} under two names", "save it again")
            factors[own] = self._checked(module, pair, config, shapes[own])
        return factors

    def check_settings(self, tokenizer: Tokenizer) -> None:
        """Trainers save the base model's settings too. Only changed ones cannot be applied."""
        words = self._json("tokenizer_config.json")
        processor = self._json("processor_config.json")
        jinja = self._folder / "chat_template.jinja"
        templates: list[object] = (
            [jinja.read_text("utf-8-sig", errors="replace")] if jinja.is_file() else []
        )
        templates += [
            each.get("chat_template")
            for each in (processor, self._json("chat_template.json"), words)
        ]
        template = next(filter(None, templates), None)
        known = _texts([*self._manifest.prompt.templates.values()])
        if _texts(template) - known - _texts(self._spec.tokenizer["chat_template"]):
            raise self._refusal("it has a chat template of its own")
        added = {
            each["content"]: int(n) for n, each in words.get("added_tokens_decoder", {}).items()
        }
        added |= self._json("added_tokens.json")
        added |= {
            each["content"]: each["id"]
            for each in self._json("tokenizer.json").get("added_tokens", ())
        }
        if new := [token for token, n in added.items() if tokenizer.token_to_id(token) != n]:
            raise self._refusal(f"its tokenizer adds {new[0]!r:.80}")
        ends = listed(self._json("generation_config.json").get("eos_token_id"))
        end = words.get("eos_token") or self._json("special_tokens_map.json").get("eos_token")
        changed = _texts(end) - _texts(self._spec.tokenizer["eos_token"])
        ends = [*ends, *map(tokenizer.token_to_id, changed)]
        if others := [each for each in ends if each not in self._manifest.sampling.end_token_ids]:
            raise self._refusal(f"it ends answers with token {others[0]} too")
        theirs = _flat(processor.get("image_processor") or self._json("preprocessor_config.json"))
        ours = _defaults(self._manifest) | _flat(self._spec.processor)
        for key in sorted(theirs.keys() & ours.keys()):
            if theirs[key] != ours[key]:
                raise self._refusal(f"its processor has {key} {theirs[key]!r:.80}, not {ours[key]}")

    def _refusal(self, problem: str, remedy: str = _MERGE) -> MMExportError:
        return MMExportError(
            f"the adapter {self._name} ({self._folder}) cannot be applied, "
            f"because {problem}: {remedy}"
        )

    def _json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return parse_object(path.read_bytes(), str(path)) if path.is_file() else {}

    def _config(self) -> peft.AdapterConfig:
        fields = self._json(peft.ADAPTER_CONFIG)
        unfit = ("use_dora", "modules_to_save", "target_parameters", "trainable_token_indices")
        for name in (*peft.unknown_settings(fields), *filter(fields.get, unfit)):
            raise self._refusal(f"it sets {name} to {fields[name]!r:.80}")
        try:
            return peft.AdapterConfig.model_validate(
                {k: v for k, v in fields.items() if v is not None}
            )
        except ValidationError as error:
            raise self._refusal(first_problem(error), "merge it with peft") from error

    def _tensors(self) -> Iterator[tuple[str, str, Array]]:
        """Each tensor's module and role, and its values."""
        if strays := peft.stray_weights(self._folder):
            raise self._refusal(f"{strays[0].name} may hold trained weights", "merge it with peft")
        try:
            with safe_open(self._folder / peft.ADAPTER_WEIGHTS, "np") as file:
                for key in file.keys():  # noqa: SIM118
                    found = peft.KEY.fullmatch(peft.model_name(key))
                    if (
                        not found
                        or found["role"] not in ("lora_A", "lora_B")
                        or found["kind"] == ".bias"
                    ):
                        raise self._refusal(f"{key} is no LoRA factor of a linear layer")
                    yield found["module"], found["role"], file.get_tensor(key)
        except (SafetensorError, TypeError, AttributeError) as error:
            raise self._refusal(f"its weights cannot be read ({error})", "save it again") from error

    def _checked(
        self,
        module: str,
        pair: Mapping[str, Array],
        config: peft.AdapterConfig,
        shape: tuple[int, int],
    ) -> Factors:
        if len(pair) < 2 or any(
            x.ndim < 2 or not x.size or x.dtype.name not in _FLOATS for x in pair.values()
        ):
            raise self._refusal(f"it lacks lora_A or lora_B for {module}", "save it again")
        a, b = (
            pair[role].reshape(len(pair[role]), -1).T.astype(np.float32)
            for role in ("lora_A", "lora_B")
        )
        if (len(a), b.shape[1]) != shape or a.shape[1] != len(b):
            remedy = "build from the model that it was trained on"
            raise self._refusal(f"its factors for {module} do not fit {list(shape[::-1])}", remedy)
        if (rank := len(b)) > (most := self._manifest.limits.max_adapter_rank):
            remedy = f"rebuild the bundle with --max-adapter-rank {rank}"
            raise self._refusal(f"{module} has rank {rank}, and the most is {most}", remedy)
        if config.rank_of(module) not in (None, rank):
            problem = f"r is {config.rank_of(module)}, and {module} has rank {rank}"
            raise self._refusal(problem, "use the config that was saved with its weights")
        b *= config.scale_of(module, rank)
        if not all(
            np.isfinite(each.astype(self._manifest.precision.dtype)).all() for each in (a, b)
        ):
            raise self._refusal(
                f"its values for {module} are not finite in {self._manifest.precision}"
            )
        return Factors(a, b)


def _texts(setting: object) -> set[str]:
    """A tokenizer's token or templates, each of which is saved as text or inside an object."""
    return {
        str(each.get("content", each.get("template")) if isinstance(each, dict) else each).strip()
        for each in listed(setting)
    }


def _defaults(manifest: Manifest) -> dict[str, object]:
    """The processor's settings that a checkpoint may leave out, and a trainer then spells out."""
    if (image := manifest.ceilings.media.image) is None:
        return {}
    pixels, sizes = image.pixels, image.model_dump(include={"patch_size", "merge_size"})
    colours = {"image_mean": list(pixels.mean), "image_std": list(pixels.std)}
    return sizes | colours | {"resample": pixels.resample}


def _flat(settings: Mapping[str, Any]) -> dict[str, object]:
    """A processor's settings, under one name each."""
    flat: dict[str, object] = {}
    for key, value in settings.items():
        flat |= (
            {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        )
    for old, new in (("min_pixels", "size.shortest_edge"), ("max_pixels", "size.longest_edge")):
        flat[new] = flat.pop(old, None) or flat.pop(f"size.{old}", None) or flat.get(new)
    return {
        key: value for key, value in flat.items() if value is not None and key not in _NOT_PIXELS
    }
