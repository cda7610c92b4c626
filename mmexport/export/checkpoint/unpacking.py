"""Unpacks one quantised matrix from each tool's layout, with its integers and scales unchanged."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.calibration.rounding import (
    LEAST_FP8,
    InputRounding,
    Kind,
    QuantizedTensor,
    QuantizedWeight,
)
from mmexport.export.checkpoint.quantized import REMEDY, Format
from mmexport.export.checkpoint.shards import PRECISIONS, StoredTensor
from mmexport.runtime.bundle.components import FP4_BLOCK
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import round_up

_BLOCKS = (128, 64, 32, 16)  # those that ONNX Runtime and TensorRT-RTX have kernels for
_FP4_LEVELS = torch.tensor([sign * n for sign in (1, -1) for n in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs is


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of words along the last axis, the lowest first, as bytes."""
    raw = words.contiguous().view(torch.uint8)
    return raw if bits == 8 else torch.stack([raw & 15, raw >> 4], dim=-1).flatten(-2)


def _signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


class PackedMatrix:
    """A module's tensors, by the last parts of their names. Only `unpack` reads the large ones."""

    def __init__(self, module: str, format_: Format, parts: Mapping[str, StoredTensor]) -> None:
        self.module, self.format, self._parts = module, format_, parts
        self._values = self._part("qweight", "weight_packed", "weight")
        self.scales = self._part("scales", "weight_scale", "weight_scale_inv")
        if len(self._values.shape) != 2:
            raise self._refusal(f"it has shape {list(self._values.shape)}, and is not a matrix")
        self._stored_kind, self.shape = self._layout()
        self._shared = self._sharing()
        # FP4 weights are fast only on FP4 inputs. Twice their values are 8-bit integers.
        is_widened = self._stored_kind == "fp4" and self._input_scale is None
        self.kind: Kind = "int8" if is_widened else self._stored_kind
        self.block = self._block()
        group = self._shared[1] if self._shared in format_.groups else None
        if (self.kind, group) in format_.asymmetric:
            self._part("weight_zero_point")

    @property
    def keeps_input_rounding(self) -> bool:
        return self._input_scale is not None

    @property
    def is_widened(self) -> bool:
        return self.kind != self._stored_kind

    def unpack(self) -> QuantizedWeight:
        outputs, inputs = self.shape
        values, (scales, global_scale) = self._levels(), self._scales()
        zeros = self._zeros(len(scales))
        if self.is_widened:
            values, scales, global_scale = (values.float() * 2).to(torch.int8), scales / 2, None
        if (order := self._order()) is not None:
            values = values.view(torch.int8)[order].view(values.dtype)
        if self.block:
            rows = round_up(inputs, max(self.block, BLOCK))
            padded = functional.pad(values.view(torch.int8), (0, 0, 0, rows - inputs))
            groups = (torch.arange(0, rows, self.block) // self._shared[1]).clamp(
                max=len(scales) - 1
            )
            values, scales = padded.view(values.dtype), scales.expand(-1, outputs)[groups]
            zeros = None if zeros is None else zeros[groups]
        rounded = _with_positive_scales(
            QuantizedTensor(self.kind, values, scales, zeros, global_scale)
        )
        return QuantizedWeight(rounded, self._rounding(), order)

    def _part(self, *names: str) -> StoredTensor:
        if (part := self._optional(*names)) is None:
            raise self._refusal(f"it has no {' or '.join(names)}")
        return part

    def _optional(self, *names: str) -> StoredTensor | None:
        return next((self._parts[name] for name in names if name in self._parts), None)

    def _refusal(self, why: str) -> MMExportError:
        return MMExportError(
            f"{self.module} is quantised ({self.format.name}) in a way that cannot be kept, since "
            f"{why}: {REMEDY}"
        )

    def _layout(self) -> tuple[Kind, tuple[int, int]]:
        """The kind of the values, and the matrix's (outputs, inputs)."""
        (rows, columns), dtype, name = self._values.shape, self._values.dtype, self.format.name
        if dtype == "I32" and name in ("GPTQ", "AWQ"):
            outputs = self.scales.shape[-1]
            bits = 32 * self._part("qzeros").shape[-1] / outputs
            if name == "AWQ" and (bits, 8 * columns) == (4, outputs):
                return "int4", (outputs, rows)
            if name == "GPTQ" and bits in (4, 8) and columns == outputs:
                return "int4" if bits == 4 else "int8", (outputs, int(32 * rows / bits))
        elif dtype == "I32" and "weight_packed" in self._parts:
            outputs, inputs = self._part("weight_shape").read().tolist()
            if rows == outputs and columns in (math.ceil(inputs / 8), math.ceil(inputs / 4)):
                return "int4" if columns == math.ceil(inputs / 8) else "int8", (outputs, inputs)
        elif dtype == "U8" and self.scales.dtype == "F8_E4M3":
            return "fp4", (rows, 2 * columns)
        elif self.scales.dtype not in PRECISIONS:
            raise self._refusal(f"its scales are {self.scales.dtype}")
        elif dtype == "U8" and name == "ModelOpt":
            return "int4", (2 * rows, columns)
        elif dtype in ("I8", "F8_E4M3"):
            return "int8" if dtype == "I8" else "fp8", (rows, columns)
        raise self._refusal(
            f"{dtype} {[rows, columns]} with scales {list(self.scales.shape)} is no known layout"
        )

    def _sharing(self) -> tuple[int, int]:
        """How many outputs and inputs share a scale."""
        (outputs, inputs), count = self.shape, math.prod(self.scales.shape)
        stated = [(1, FP4_BLOCK)] if self._stored_kind == "fp4" else self.format.groups
        found = [
            (min(down, outputs), min(across, inputs))
            for down, across in (*stated, (1, inputs), (outputs, inputs))
            if math.ceil(outputs / down) * math.ceil(inputs / across) == count
        ]
        if not found:
            raise self._refusal(
                f"its scales {list(self.scales.shape)} fit none of the config's group sizes"
            )
        return found[0]

    def _block(self) -> int | None:
        """How many inputs share a scale in the bundle, or None for all of them."""
        group = self._shared[1]
        if self._stored_kind == "fp4":
            return FP4_BLOCK
        if group == self.shape[1]:
            return (
                BLOCK if self.kind == "int4" or (self.kind == "int8" and self._has_zeros) else None
            )
        if group % _BLOCKS[-1]:
            raise self._refusal(f"its groups of {group} are not a multiple of {_BLOCKS[-1]}")
        return next(size for size in _BLOCKS if group % size == 0)

    @property
    def _has_zeros(self) -> bool:
        """Whether it may have zero points, which the kernels take only by block."""
        is_stored = self._optional("qzeros", "weight_zero_point") is not None
        return is_stored or bool((self.scales.read() < 0).any())

    @property
    def _bits(self) -> int:
        return 4 if self._stored_kind == "int4" else 8

    def _levels(self) -> Tensor:
        """The signed values, as [inputs, outputs]."""
        stored, bits = self._values.read(), self._bits
        if self._stored_kind == "fp4":
            return _FP4_LEVELS[_fields(stored, 4).int()].to(torch.float8_e4m3fn).T
        if self.format.name == "AWQ":
            return self._by_output(stored)
        if stored.dtype == torch.uint8:  # ModelOpt pairs outputs, in two's complement
            return _signed(_fields(stored.T, 4) ^ 8, 4)
        if stored.dtype == torch.int32:
            by_row = stored.T if self.format.name == "GPTQ" else stored
            return _signed(_fields(by_row, bits), bits).T[: self.shape[1]]
        return stored.T

    def _by_output(self, words: Tensor) -> Tensor:
        fields = _fields(words, self._bits)
        if self.format.name == "AWQ":
            fields = torch.unflatten(fields, 1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
        return _signed(fields, self._bits)[:, : self.shape[0]]

    def _scales(self) -> tuple[Tensor, Tensor | None]:
        """The scales as [groups, outputs] or [1, 1], and the global one, which they include."""
        (outputs, _), (down, _), scales = self.shape, self._shared, self._finite(self.scales)
        if "scales" not in self._parts:
            scales = scales.reshape(math.ceil(outputs / down), -1).T
            if scales.numel() > 1:
                scales = scales.repeat_interleave(down, dim=1)[:, :outputs]
        if self._stored_kind != "fp4":
            return scales, None
        global_scale = self._scalar(self._part("weight_scale_2", "weight_global_scale"))
        return scales * global_scale, global_scale

    def _finite(self, stored: StoredTensor) -> Tensor:
        if not (tensor := stored.read().float()).isfinite().all():
            raise MMExportError(
                f"tensor {stored.key} holds NaN or infinity: the checkpoint is damaged"
            )
        return tensor

    def _scalar(self, stored: StoredTensor) -> Tensor:
        if (scale := self._finite(stored)).numel() != 1 or scale <= 0:
            raise self._refusal(f"{stored.key} is not one positive number")
        # compressed-tensors divides by its global scales.
        return (1 / scale if stored.key.endswith("_global_scale") else scale).reshape(())

    def _zeros(self, groups: int) -> Tensor | None:
        """The signed zero points, as [groups, outputs], or None if all are 0."""
        if (stored := self._optional("qzeros", "weight_zero_point")) is None:
            return None
        zeros = stored.read()
        if zeros.dtype != torch.int32:
            zeros = zeros.float().reshape(-1, groups).T.expand(-1, self.shape[0])
        elif "qzeros" not in self._parts:
            zeros = self._by_output(zeros.T)
        else:
            zeros = self._by_output(self._raised(zeros) if self.format.lowered_zeros else zeros)
        if zeros.shape != (groups, self.shape[0]):
            raise self._refusal(f"its zero points {list(stored.shape)} do not fit its scales")
        if self.kind in ("fp8", "fp4") and zeros.any():
            raise self._refusal("its floats have zero points")
        return zeros.to(torch.int8) if zeros.any() else None

    def _raised(self, words: Tensor) -> Tensor:
        wrapped = _fields(words, self._bits) == (1 << self._bits) - 1
        if self.format.lowered_zeros == "each" and wrapped.any():
            raise self._refusal("a zero point of 0 was stored as -1, and overwrote its neighbours")
        return words + (0x11111111 if self._bits == 4 else 0x01010101)

    def _order(self) -> Tensor | None:
        """The inputs sorted by their groups, or None if they are in that order."""
        if (stored := self._optional("g_idx", "weight_g_idx")) is None:
            return None
        groups, plain = stored.read().long(), torch.arange(self.shape[1]) // self._shared[1]
        if torch.equal(groups, plain) or bool((groups == -1).all()):  # -1 stands for not set
            return None
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, plain):
            raise self._refusal(f"its g_idx does not make groups of {self._shared[1]}")
        return order

    @property
    def _input_scale(self) -> StoredTensor | None:
        """The fixed scale of a float input. No kernel of ours takes one for integers."""
        stored = self._optional("input_scale", "input_global_scale", "activation_scale")
        return stored if self._stored_kind in ("fp8", "fp4") else None

    def _rounding(self) -> InputRounding | None:
        scale = self._scalar(self._input_scale) if self._input_scale else None
        stored = self._optional("pre_quant_scale")
        factors = self._finite(stored).reshape(-1) if stored else None
        if factors is not None and len(factors) != self.shape[1]:
            raise self._refusal(f"its pre_quant_scale has {len(factors)} values")
        return (
            None if scale is None and factors is None else InputRounding(self.kind, scale, factors)
        )


def _with_positive_scales(matrix: QuantizedTensor) -> QuantizedTensor:
    """The same matrix without zero or negative scales, which TensorRT refuses."""
    scales, values, zeros = matrix.scales, matrix.values, matrix.zeros
    if bool((scales > 0).all()):
        return matrix
    signs = scales.sign().to(torch.int8)
    by_value = signs.repeat_interleave(matrix.block, dim=0)
    if values.is_floating_point():
        values = (values.float() * by_value).to(values.dtype)
    else:  # -q may be out of range, but -q - 1 is not, and the zero point takes up the difference
        zeros = torch.zeros_like(signs) if zeros is None else zeros
        values = values * by_value - (by_value < 0).to(torch.int8)
        zeros = zeros * signs - (signs < 0).to(torch.int8)
    fill = scales.abs().max() if matrix.global_scale is None else LEAST_FP8 * matrix.global_scale
    scales = scales.abs().where(scales != 0, fill if fill else 1)
    zeros = zeros if zeros is not None and zeros.any() else None
    return QuantizedTensor(matrix.kind, values, scales, zeros, matrix.global_scale)
