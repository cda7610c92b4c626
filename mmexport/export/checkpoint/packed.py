"""Finds a checkpoint's quantised matrices, and lists each as one tensor, `MODULE.weight`.

So a family sees the same names and shapes as in the unquantised model.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mmexport.calibration.rounding import QuantizedWeight
from mmexport.export.checkpoint.quantized import (
    ON_LOADING,
    REMEDY,
    check_not_bitsandbytes,
    claim_of,
)
from mmexport.export.checkpoint.shards import PRECISIONS, StoredTensor
from mmexport.export.checkpoint.unpacking import PackedMatrix
from mmexport.graphs.definition import Json
from mmexport.runtime.errors import MMExportError

_VALUES = ("qweight", "weight_packed", "weight")
_SCALES = ("scales", "weight_scale", "weight_scale_inv")
_PARTS = {
    *_VALUES,
    *_SCALES,
    *("qzeros", "weight_zero_point", "g_idx", "weight_g_idx", "weight_shape"),
    *("weight_global_scale", "weight_scale_2", "pre_quant_scale"),
    *("input_scale", "input_global_scale", "activation_scale", "input_zero_point"),
    *("output_scale", "output_zero_point"),
}
# For a quantised KV cache. The bundle's is not, so it loses nothing without them.
CACHE_SCALES = tuple(
    f".{part}" for part in ("kv_scale", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias")
)


@dataclass(frozen=True)
class PackedTensor(StoredTensor):
    """A quantised matrix. Reading it gives the floats that it stands for."""

    matrix: PackedMatrix

    def read(self) -> torch.Tensor:
        return _restored(self.matrix.unpack(), self.shape[1]).T.contiguous()


def _restored(weight: QuantizedWeight, inputs: int) -> torch.Tensor:
    matrix, factors = (
        weight.dequantize(inputs),
        weight.rounding.factors if weight.rounding else None,
    )
    return matrix if factors is None else matrix * factors[:, None]


def with_packed(config: Json, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with a `PackedTensor` in place of each quantised matrix's parts."""
    check_not_bitsandbytes(tensors)
    claim, modules = claim_of(config), _quantized_modules(tensors)
    if claim is None and modules:
        raise MMExportError(
            f"{min(modules)} is already quantised, and config.json has no quantization_config to "
            f"say how: use the config that was saved with it, or {REMEDY}"
        )
    is_plain = not modules and all(each.dtype in PRECISIONS for each in tensors.values())
    if claim is None or (is_plain and claim.method == ON_LOADING):
        return dict(tensors)
    format_, result = claim.format(), dict(tensors)
    if is_plain:  # some methods also rotate or round what a layer is given
        raise MMExportError(
            f"{claim.place} says that this checkpoint is already quantised ({format_.name}), but "
            "its tensors are all plain floats: remove that if they were merged or restored to full "
            "precision"
        )
    for module, parts in modules.items():
        for part in parts:
            del result[f"{module}.{part}"]
    for name, stored in result.items():
        if stored.dtype not in PRECISIONS and not name.endswith(CACHE_SCALES):
            raise MMExportError(
                f"tensor {name} is {stored.dtype} {list(stored.shape)}, which is not a layout of "
                f"{format_.name} that is read, as stacked experts are not: {REMEDY}"
            )
    dtype = max(result.values(), key=lambda each: math.prod(each.shape)).dtype
    for module, parts in modules.items():
        matrix = PackedMatrix(module, format_, parts)
        scales = matrix.scales
        own = scales.dtype if scales.dtype in ("F16", "BF16") else dtype
        place = scales.reader, scales.file, scales.key
        result[f"{module}.weight"] = PackedTensor(*place, matrix.shape, own, matrix)
    return result


def _quantized_modules(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, stored in tensors.items():
        module, _, part = name.rpartition(".")
        if part in _PARTS:
            modules[module][part] = stored
    return {
        module: parts
        for module, parts in modules.items()
        if parts.keys() & _VALUES and parts.keys() & {*_SCALES, *_VALUES[:2]}
    }


def is_idle(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether a quantiser added this tensor, and the model computes the same without it."""
    module, _, part = name.rpartition(".")
    if part == "bias":  # AutoGPTQ gives every layer one
        is_packed = isinstance(tensors.get(f"{module}.weight"), PackedTensor)
        return is_packed and not tensors[name].read().any()
    return name.endswith(CACHE_SCALES) and any(
        isinstance(t, PackedTensor) for t in tensors.values()
    )
