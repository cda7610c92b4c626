"""What every target's passes share: finding and replacing nodes, and a top-k for GPUs."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mmexport.runtime.bundle.contract import CACHE_ROWS, KERNELS

OWN_DOMAIN = "mmexport"
LAYER = re.compile(r"layers\.(\d+)/")  # how the names of a layer's nodes begin
FLOAT = ir.DataType.FLOAT
TENSOR_SCATTER_OPSET, TENSOR_SCATTER_IR_VERSION = 24, 12
TOP_K_GROUP = 128  # scores in each group of the two-step top-k


def nodes_of(model: ir.Model, op_type: str) -> list[ir.Node]:
    """The nodes of this type, but for those that already call our CPU kernels."""
    return [node for node in model.graph if node.op_type == op_type and node.domain != KERNELS]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def producer_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def cache_heads_and_dim(cache: ir.Value) -> tuple[int, int]:
    assert cache.shape is not None
    _, heads, _, dim = cache.shape
    assert isinstance(heads, int) and isinstance(dim, int)  # noqa: PT018
    return heads, dim


def add_cache_rows(model: ir.Model) -> ir.Value:
    """Add an input of 0, 1, 2 and so on, whose length is the window of the KV cache to read."""
    model.graph.inputs.append(numbers := ir.val(CACHE_ROWS, ir.DataType.INT32, ["window"]))
    return numbers


class Editor:
    """Inserts nodes before `node`, named after it, and can then replace `node` with them."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self._graph = node.graph
        self._node = node
        self._count = 0

    def add(
        self, op: str, inputs: Iterable[ir.Value | None], outputs: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Insert a node and return its outputs. `op` may have a domain: `trt::TRT_Attention`."""
        domain, _, op_type = op.rpartition("::")
        name = self.name(op_type)
        node = ir.node(
            op_type, list(inputs), attributes, domain=domain, num_outputs=outputs, name=name
        )
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.insert_before(self._node, node)
        return node.outputs

    def __call__(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.add(op, inputs, 1, **attributes)[0]

    def constant(self, values: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        assert dtype is not None
        name = self.name("constant")
        return self.initializer(ir.tensor(np.array(values, dtype.numpy()), name=name))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def padded(self, x: ir.Value | None, spare: int) -> ir.Value:
        """`x` with `spare` zeros appended to its last axis."""
        assert x is not None
        return self("Pad", x, self.constant([0, spare]), None, self.constant([-1])) if spare else x

    def front(self, x: ir.Value, size: int, spare: int) -> ir.Value:
        """The first `size` values of the last axis of `x`, dropping `spare` values of padding."""
        return self("Slice", x, *(self.constant([n]) for n in (0, size, -1))) if spare else x

    def split_heads(self, x: ir.Value, heads: int, dim: int) -> ir.Value:
        """Rearrange [batch, tokens, heads x dim] into [batch, heads, tokens, dim]."""
        by_head = self("Reshape", x, self.constant([0, 0, heads, dim]))
        return self("Transpose", by_head, perm=[0, 2, 1, 3])

    def join_heads(self, x: ir.Value, width: int) -> ir.Value:
        return self(
            "Reshape", self("Transpose", x, perm=[0, 2, 1, 3]), self.constant([0, 0, width])
        )

    def scaled(self, x: ir.Value, factor: float, dtype: ir.DataType | None) -> ir.Value:
        """`x` times `factor`, in fp32, since a rounded factor would bias every value alike."""
        wide = self("Cast", x, to=ir.DataType.FLOAT)
        return self("Cast", self("Mul", wide, self.constant(factor, ir.DataType.FLOAT)), to=dtype)

    def total_lengths(self, cached_attention: ir.Node) -> ir.Value:
        """Each KV cache slot's length once the new tokens are added, as [batch] int32."""
        query, *_, past_lengths = inputs_of(cached_attention)
        rows = self("Cast", self("Shape", query, start=1, end=2), to=ir.DataType.INT32)
        return self("Add", past_lengths, rows)

    def replace(self, outputs: Sequence[ir.Value]) -> None:
        """Replace the node's first outputs with `outputs`, and remove it. Others must be unused."""
        old = self._node.outputs[: len(outputs)]
        ir.convenience.replace_all_uses_with(old, outputs, replace_graph_outputs=True)
        self._graph.remove(self._node, safe=True)
        for before, after in zip(old, outputs, strict=True):
            after.name, after.type, after.shape = before.name, before.type, before.shape

    def name(self, kind: str) -> str:
        self._count += 1
        return f"{self._node.name}/{kind}_{self._count}"


def find_best_by_groups(model: ir.Model) -> None:
    """Split the TopK over the vocabulary in two, since one thread block runs each row of a TopK.

    The k best scores lie in the k groups with the highest maxima, so only those are searched.
    """
    for node in nodes_of(model, "TopK"):
        scores, k = inputs_of(node)
        if not scores.is_graph_output():  # an expert router has few scores
            continue
        size, count = _last_size(scores), _last_size(node.outputs[0])
        groups = math.ceil(size / TOP_K_GROUP)
        if groups <= 2 * count:
            continue
        edit = Editor(node)
        if spare := groups * TOP_K_GROUP - size:
            lowest = edit.constant(FLOAT.min, FLOAT)
            scores = edit("Pad", scores, edit.constant([0, spare]), lowest, edit.constant([-1]))
        grouped = edit("Reshape", scores, edit.constant([0, groups, TOP_K_GROUP]))
        maxima = edit("ReduceMax", grouped, edit.constant([2]), keepdims=0)
        _, best = edit.add("TopK", [maxima, k], 2)
        starts = edit(
            "Unsqueeze", edit("Mul", best, edit.constant(TOP_K_GROUP)), edit.constant([2])
        )
        ids = edit("Flatten", edit("Add", starts, edit.constant(range(TOP_K_GROUP))), axis=1)
        values, places = edit.add("TopK", [edit("GatherElements", scores, ids, axis=1), k], 2)
        edit.replace([values, edit("GatherElements", ids, places, axis=1)])


def _last_size(value: ir.Value) -> int:
    assert value.shape is not None
    size = value.shape[-1]
    assert isinstance(size, int)
    return size
