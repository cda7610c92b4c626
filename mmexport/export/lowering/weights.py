"""Reads and appends tensors in weights files, and re-encodes quantised weights for a target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from typing_extensions import Buffer

from mmexport.export.lowering.editing import Editor, inputs_of
from mmexport.runtime.utils import Array

PAGE = 4096  # ONNX Runtime maps tensors straight from the file
FP4_LEVELS = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by code


@dataclass(frozen=True)
class StoredQuantized:
    """The constant values, scales and zero points that a DequantizeLinear node reads."""

    values: ir.TensorProtocol
    scales: ir.TensorProtocol
    zeros: ir.TensorProtocol | None = None

    @classmethod
    def from_value(cls, value: ir.Value | None) -> "StoredQuantized | None":
        """The quantised weight behind `value`, looking through any Transpose, or None."""
        node = value.producer() if value else None
        if node is not None and node.op_type == "Transpose":
            return cls.from_value(node.inputs[0])
        if node is None or node.op_type != "DequantizeLinear":
            return None
        values, scales, *zeros = (each.const_value for each in inputs_of(node))
        return None if values is None or scales is None else cls(values, scales, *zeros)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape.numpy())

    @property
    def block(self) -> int | None:
        """How many inputs share a scale, or None if the scales are only by output."""
        scales = self.scales.shape.numpy()
        return self.shape[-2] // scales[-2] if len(scales) > 1 else None


def unpack_int4(packed: Array) -> Array:
    """Unpack each int8 byte into two signed 4-bit values, the low one first."""
    return np.stack([packed << 4 >> 4, packed >> 4], axis=1)


def append_tensor(
    path: Path, name: str, dtype: ir.DataType, shape: Sequence[int], pieces: Iterable[Buffer]
) -> ir.ExternalTensor:
    """Append a tensor to a weights file, at the next page boundary."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % PAGE))
        offset = file.tell()
        file.writelines(pieces)
        place = path.name, offset, file.tell() - offset
    return ir.ExternalTensor(*place, dtype, shape=ir.Shape(shape), name=name, base_dir=path.parent)


def array_of(tensor: ir.TensorProtocol, rows: range | None = None) -> Array:
    """A tensor's values, with int4 as int8 and fp4 as fp32. onnx-ir refuses hard-linked files."""
    if not isinstance(tensor, ir.ExternalTensor):
        array = tensor.numpy()
        return array.astype(np.int8) if tensor.dtype == ir.DataType.INT4 else array
    count, *shape = tensor.shape.numpy() or (1,)
    rows, size = rows or range(count), tensor.nbytes
    start = (tensor.offset or 0) + size * rows.start // count
    raw = np.memmap(tensor.path, np.int8, "r", start, size * len(rows) // count)
    if tensor.dtype == ir.DataType.INT4:
        return unpack_int4(raw).reshape(len(rows), *shape)
    if tensor.dtype == ir.DataType.FLOAT4E2M1:
        return np.array(FP4_LEVELS, np.float32)[unpack_int4(raw)].reshape(len(rows), *shape)
    return raw.view(tensor.dtype.numpy()).reshape(len(rows), *shape)


def split_sizes(node: ir.Node) -> list[int]:
    """The parts that a node splits [batch, tokens, width] into by width, if it does."""
    if node.op_type != "Split" or node.attributes.get_int("axis") not in (-1, 2):
        return []
    sizes = inputs_of(node)[-1].const_value
    return [] if sizes is None else [*map(int, array_of(sizes))]


def seen_as(
    edit: Editor, tensor: ir.TensorProtocol, dtype: ir.DataType, shape: Sequence[int]
) -> ir.Value:
    """A new initializer over the same bytes of the weights file, with this dtype and shape."""
    assert isinstance(tensor, ir.ExternalTensor)
    place = tensor.location, tensor.offset, tensor.length
    return edit.initializer(
        ir.ExternalTensor(*place, dtype, shape=ir.Shape(shape), name=edit.name("view"))
    )


def derived(
    edit: Editor, compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]
) -> ir.Value:
    """An initializer that is computed only as it is written."""

    def tensor() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(compute(), dtype.numpy()).reshape(shape))

    return edit.initializer(
        ir.LazyTensor(tensor, dtype, ir.Shape(shape), name=edit.name("derived"))
    )


def write_derived(model: ir.Model, path: Path) -> bool:
    """Write the graph's `derived` initializers to `path`. Returns whether there were any."""
    values = [
        v for v in model.graph.initializers.values() if isinstance(v.const_value, ir.LazyTensor)
    ]
    if not values:
        return False
    path.unlink(missing_ok=True)  # it may be a hard link
    for value in values:
        lazy = value.const_value
        assert lazy is not None
        name, shape = str(value.name), lazy.shape.numpy()
        value.const_value = append_tensor(path, name, lazy.dtype, shape, [lazy.tobytes()])
    return True


def share_derived(model: ir.Model, written: ir.Model) -> None:
    """Point `derived` initializers at those of the same name, which another graph has written."""
    for name, value in model.graph.initializers.items():
        if isinstance(value.const_value, ir.LazyTensor):
            value.const_value = written.graph.initializers[name].const_value


def halves_of(values: Array) -> list[Array]:
    """Split int8 values into `high` and `low`, each from -8 to 7, as 16 * high + low."""
    raised = values + np.int8(8)
    return [raised >> 4, (raised & 15) - 8]
