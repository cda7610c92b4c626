"""Reads which tool quantised a checkpoint from its config, and refuses what cannot be kept."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from mmexport.graphs.definition import Json, either, parse
from mmexport.runtime.errors import MMExportError

REMEDY = "build from the unquantised release, with --quantize if it must be small"
# It quantises plain weights as it loads them, so its settings stay in a merged QLoRA's config.
ON_LOADING = "bitsandbytes"
_MODELOPT_ALGORITHMS = {
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16", "W8A8_SQ_PER_CHANNEL"),
    *("W4A16_AWQ", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"),
}
_COMPRESSED_FORMATS = {
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision", "dense"),
}


@dataclass(frozen=True)
class Format:
    """What a config says that the tensors do not. Their types and shapes tell the rest."""

    name: Literal["GPTQ", "AWQ", "FP8", "compressed-tensors", "ModelOpt"]
    # The (outputs, inputs) that may share a scale. Shapes leave that open if the last are fewer.
    groups: tuple[tuple[int, int], ...] = ()
    # GPTQ's first format stores zero points less one: each by itself, or as whole words.
    lowered_zeros: Literal["each", "words"] | None = None
    rounds_inputs: bool = False
    # The (kind, group size) of matrices that must have zero points. Some versions saved none.
    asymmetric: Collection[tuple[str, int | None]] = ()


class _Refused(Exception):
    """Names the setting that cannot be kept."""


def _require(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in list(allowed):
        raise _Refused(f"{name} {value!r:.80}")


def _groups(*sizes: int | None) -> tuple[tuple[int, int], ...]:
    return tuple((1, size) for size in sizes if size and size > 0)


class _Gptq(BaseModel):
    bits: int = 4
    group_size: int = -1
    format: str = either("gptq", "checkpoint_format", "format")
    pack_dtype: str = "int32"
    is_marlin_format: bool = False
    rotation: object = None
    adapter: object = None
    meta: dict[str, object] = {}
    dynamic: dict[str, dict[str, Any] | bool] = {}  # other settings for some modules


def _gptq(settings: Json, place: str) -> Format:
    own = parse(_Gptq, settings, place)
    others = [each for each in own.dynamic.values() if isinstance(each, dict)]
    for bits in (own.bits, *(each.get("bits", own.bits) for each in others)):
        _require("bits", bits, (4, 8))
    _require("format", "marlin" if own.is_marlin_format else own.format, ("gptq", "gptq_v2"))
    _require("pack_dtype", own.pack_dtype, ["int32"])
    _require("rotation", own.rotation, [None])
    _require("adapter", own.adapter, [None, {}])
    groups = _groups(own.group_size, *(each.get("group_size") for each in others))
    if own.format == "gptq_v2":
        return Format("GPTQ", groups)
    return Format("GPTQ", groups, "words" if "gptqmodel" in str(own.meta).lower() else "each")


class _Awq(BaseModel):
    bits: int = either(4, "bits", "w_bit")
    group_size: int = either(128, "group_size", "q_group_size")
    version: str = either("gemm", "version", "checkpoint_format", "format")
    backend: str = "autoawq"
    zero_point: bool = True


def _awq(settings: Json, place: str) -> Format:
    own = parse(_Awq, settings, place)
    _require("bits", own.bits, [4])
    _require("version", own.backend if own.backend == "llm-awq" else own.version.lower(), ["gemm"])
    return Format("AWQ", _groups(own.group_size))


class _Fp8(BaseModel):
    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _fp8(settings: Json, place: str) -> Format:
    own = parse(_Fp8, settings, place)
    _require("fmt", own.fmt, ["e4m3"])
    return Format("FP8", (own.weight_block_size,) if own.weight_block_size else (), None, True)


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Group(BaseModel):
    weights: _Weights | None = None
    input_activations: object = None
    format: str | None = None


class _Compressed(BaseModel):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    transform_config: dict[str, object] = {}
    sparsity_config: dict[str, object] = {}


def _compressed_tensors(settings: Json, place: str) -> Format:
    own, groups = parse(_Compressed, settings, place), list[tuple[int, int]]()
    forms: dict[bool, set[tuple[str, int | None]]] = {True: set(), False: set()}
    if own.transform_config:
        raise _Refused("a transform_config, which rotates activations")
    _require("the sparse format", own.sparsity_config.get("format", "dense"), ["dense"])
    for group in own.config_groups.values():
        _require("format", group.format or own.format, _COMPRESSED_FORMATS)
        if weights := group.weights:
            kind = f"{weights.type}{weights.num_bits}"
            _require("weights of type", kind, ("int4", "int8", "float4", "float8"))
            size = weights.group_size if _groups(weights.group_size) else None
            forms[weights.symmetric].add((kind, size))
            groups += [*_groups(weights.group_size), *filter(None, [weights.block_structure])]
    rounds_inputs = any(group.input_activations for group in own.config_groups.values())
    return Format(
        "compressed-tensors", tuple(groups), None, rounds_inputs, forms[False] - forms[True]
    )


class _ModelOpt(BaseModel):
    quant_algo: str | None = None
    group_size: int = 128
    quantized_layers: dict[str, "_ModelOpt"] = {}


def _modelopt(settings: Json, place: str) -> Format:
    nested = settings.get("quantization")  # as hf_quant_config.json has them
    own = parse(_ModelOpt, nested if isinstance(nested, Mapping) else settings, place)
    layers = list(own.quantized_layers.values()) if own.quant_algo == "MIXED_PRECISION" else [own]
    groups = set()
    for each in layers:
        _require("quant_algo", each.quant_algo, _MODELOPT_ALGORITHMS)
        if each.quant_algo in ("FP8_PB_WO", "W4A16_AWQ"):
            groups.add((each.group_size if each.quant_algo == "FP8_PB_WO" else 1, each.group_size))
    rounds_inputs = any("A16" not in (a := str(e.quant_algo)) and "WO" not in a for e in layers)
    return Format("ModelOpt", tuple(sorted(groups)), None, rounds_inputs)


_READERS: dict[str, Callable[[Json, str], Format]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}


@dataclass(frozen=True)
class Claim:
    """Where a config says that the weights are quantised, and by which method."""

    place: str
    method: str
    settings: Json

    def format(self) -> Format:
        if (read := _READERS.get(self.method)) is None:
            raise MMExportError(
                f"{self.place} says that this checkpoint is already quantised ({self.method}), and "
                f"only GPTQ, AWQ, FP8, compressed-tensors and ModelOpt are read: {REMEDY}; if its "
                "weights are not quantised, remove that from a local copy"
            )
        try:
            return read(self.settings, self.place)
        except _Refused as setting:
            raise MMExportError(
                f"{self.place} has {self.method} with {setting}, and that cannot be kept exactly: "
                f"use a release in int4, int8, FP8 or NVFP4, or {REMEDY}"
            ) from None


def claim_of(config: Json) -> Claim | None:
    return next(_claims(config), None)


def _claims(config: Json) -> Iterator[Claim]:
    for part in (config, *(each for each in config.values() if isinstance(each, Mapping))):
        if isinstance(part.get("quantization"), Mapping):
            yield Claim("quantization in config.json", "MLX", {})
        if (settings := part.get("quantization_config")) is not None:
            settings = settings if isinstance(settings, Mapping) else {}
            unnamed = "modelopt" if "quant_algo" in settings else "an unnamed method"
            method = str(settings.get("quant_method") or unnamed)
            if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
                method = ON_LOADING
            yield Claim(
                settings.get("file", "quantization_config in config.json"), method, settings
            )
        if bits := part.get("quantization_bit"):
            yield Claim("quantization_bit in config.json", f"{bits} bits", {})


def check_before_download(config: Json, names: Collection[str]) -> None:
    """`names` are the tensors that an index lists, if there is one."""
    check_not_bitsandbytes(names)
    if (claim := claim_of(config)) and claim.method != ON_LOADING:
        claim.format()


def check_not_bitsandbytes(names: Collection[str]) -> None:
    for name in names:
        if name.endswith((".absmax", ".SCB")):
            raise MMExportError(
                f"this checkpoint is already quantised (bitsandbytes, going by {name}): {REMEDY}"
            )
