"""Replaces each matmul with stored weights, and the small ops around it, by our Linear op."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from mmexport.export.lowering.editing import FLOAT, LAYER, Editor, inputs_of, nodes_of, producer_of
from mmexport.export.lowering.ort_quantized import unrounded_input
from mmexport.export.lowering.weights import StoredQuantized, array_of, split_sizes
from mmexport.runtime.bundle.adapters import MASK_PORTS
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import BLOCK, KERNELS
from mmexport.runtime.utils import round_up

_LEAST_BLOCK, _MOST_BLOCK = 16, 1 << 16  # of inputs that the kernel rounds together
_INTEGERS = ir.DataType.INT8, ir.DataType.INT4
_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # tanh(x) = 2 sigmoid(2x) - 1

Attributes = dict[str, int | float]


@dataclass
class _Linear:
    """The op as it grows outwards from a matmul: `x` moves up the graph, and `y` down."""

    x: ir.Value
    y: ir.Value
    attributes: Attributes
    norm: list[ir.Value | None] = field(default_factory=lambda: [None, None])
    factors: ir.Value | None = None
    bias: ir.Value | None = None
    residual: ir.Value | None = None
    adapters: tuple[ir.Value, ...] = ()


def fuse_linears(model: ir.Model, component: Component) -> None:
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        if linear := _matmul(node, component):
            _take_padding(linear)
            _take_factors(linear)
            _take_adapters(linear)
            _take_norm(linear)
            _take_bias(linear)
            if not _take_activation(linear):
                _take_gate(linear)
            _take_residual(linear, component.dimensions.width)
            inputs = linear.x, *linear.norm, linear.factors, linear.bias, linear.residual
            edit = Editor(producer_of(linear.y))
            y = edit(f"{KERNELS}::Linear", *inputs, *linear.adapters, **linear.attributes)
            edit.replace([y])


def _matmul(node: ir.Node, component: Component) -> _Linear | None:
    x, weight, *bias = inputs_of(node)
    is_transposed = bool(node.attributes.get_int("transB"))
    if bias or not (attributes := _matrix(weight, is_transposed, component.weights)):
        return None
    linear = _Linear(x, node.outputs[0], attributes)
    if unrounded := unrounded_input(node):
        (by_peaks,) = node.successors()
        linear.x, linear.y = unrounded, by_peaks.outputs[0]
        # A decoder waits for memory, so it can afford the usual blocks, which round more finely.
        if not component.cache_ports and not attributes["block"]:
            whole = round_up(int(attributes["input_width"]), _LEAST_BLOCK)
            attributes["input_block"] = min(whole, _MOST_BLOCK)
    return linear


def _matrix(weight: ir.Value, is_transposed: bool, file: str) -> Attributes | None:
    """A weight's form and place in `file`, or None if the kernel cannot read it."""
    stored = StoredQuantized.from_value(weight)
    tensors = {"weights": weight.const_value}
    if stored and producer_of(weight).op_type == "DequantizeLinear":
        tensors = {"weights": stored.values, "scales": stored.scales}
        tensors |= {"zeros": stored.zeros} if stored.zeros is not None else {}
    attributes: Attributes = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, ir.ExternalTensor) or tensor.location != file:
            return None
        attributes[f"{name}_at"] = tensor.offset or 0
    values = tensors["weights"]
    assert values is not None
    if values.dtype not in (_INTEGERS if stored else [FLOAT]) or len(values.shape) != 2:
        return None
    inputs, outputs = values.shape.numpy()[:: -1 if is_transposed else 1]
    attributes |= {"type": int(values.dtype), "input_width": inputs, "output_width": outputs}
    attributes |= {"is_transposed": int(is_transposed)}
    if stored is None:
        return attributes
    block = stored.block or 0
    if block % _LEAST_BLOCK or stored.scales.shape.numpy()[-1:] != (outputs,):
        return None
    form = {"block": block, "input_block": math.gcd(block, BLOCK)}
    return attributes | form | {"has_zeros": int(stored.zeros is not None)}


def _users(value: ir.Value) -> list[ir.Node]:
    """The nodes that read `value`. There are none to fuse with if the graph gives it out."""
    return [] if value.is_graph_output() else list(value.consumers())


def _sole_user(value: ir.Value, op_type: str) -> ir.Node | None:
    users = _users(value)
    return users[0] if [user.op_type for user in users] == [op_type] else None


def _other_input(node: ir.Node, known: ir.Value) -> ir.Value:
    first, second = inputs_of(node)
    return second if first is known else first


def _is_vector(value: ir.Value, size: float | None = None) -> bool:
    """Whether this is a constant with one axis, which is not there only to be broadcast."""
    shape = value.const_value.shape.numpy() if value.const_value is not None else ()
    return len(shape) == 1 and shape[0] > 1 and size in (None, shape[0])


def _source(linear: _Linear, *op_types: str) -> ir.Node | None:
    """The node that makes `x`. If others read `x` too, the node stays for them."""
    node = linear.x.producer()
    return node if node is not None and node.op_type in op_types else None


def _take_padding(linear: _Linear) -> None:
    """The kernel takes rows that are narrower than its matrix as padded with zeros."""
    if (pad := _source(linear, "Pad")) and len(inputs := inputs_of(pad)) == 3:
        x, *constants = inputs
        amounts, axes = (each.const_value for each in constants)
        if amounts is None or axes is None:
            return
        if (array_of(amounts)[0], *array_of(axes)) == (0, -1):
            linear.x = x


def _take_factors(linear: _Linear) -> None:
    if (product := _source(linear, "Mul")) and _is_vector(inputs_of(product)[1]):
        linear.x, linear.factors = inputs_of(product)


def _take_adapters(linear: _Linear) -> None:
    """The nodes that `add_adapters` puts beside the matmul, if they read the same `x`."""
    if not (add := _sole_user(linear.y, "Add")):
        return
    value, operands = _other_input(add, linear.y), []
    for op_type in ("MatMul", "Mul", "MatMul"):
        if (node := value.producer()) is None or node.op_type != op_type:
            return
        value, operand = inputs_of(node)
        operands.append(operand)
    up, mask, down = operands
    if value is linear.x and str(mask.name).startswith(MASK_PORTS):
        linear.y, linear.adapters = add.outputs[0], (down, up, mask)


def _take_norm(linear: _Linear) -> None:
    norm = _source(linear, "RMSNormalization", "LayerNormalization")
    if norm and norm.attributes.get_int("axis", -1) == -1:
        x, scale, *bias = inputs_of(norm)
        linear.x, linear.norm = x, [scale, bias[0] if bias else None]
        linear.attributes["centres"] = int(norm.op_type == "LayerNormalization")
        linear.attributes["epsilon"] = norm.attributes.get_float("epsilon", 1e-5)


def _take_bias(linear: _Linear) -> None:
    add = _sole_user(linear.y, "Add")
    if add and _is_vector(bias := _other_input(add, linear.y), linear.attributes["output_width"]):
        linear.y, linear.bias = add.outputs[0], bias


def _activation_of(x: ir.Value) -> tuple[ir.Value, Attributes] | None:
    """The result and the form of the activation that is the only reader of `x`."""
    if gelu := _sole_user(x, "Gelu"):
        if gelu.attributes.get_string("approximate") != "tanh":
            return gelu.outputs[0], {"is_exact_gelu": 1}
        return gelu.outputs[0], {"slope": _GELU_SLOPE, "cubic": _GELU_SLOPE * _GELU_CUBIC}
    if len(users := _users(x)) != 2:
        return None
    for first, last in (users, users[::-1]):  # x * sigmoid(x), or x * sigmoid(x * slope)
        sigmoid, slope = first, 1.0
        if first.op_type == "Mul" and (factor := _other_input(first, x).const_value) is not None:
            if factor.size != 1 or not (scaled := _sole_user(first.outputs[0], "Sigmoid")):
                continue
            sigmoid, slope = scaled, array_of(factor).item()
        if sigmoid.op_type == "Sigmoid" and _sole_user(sigmoid.outputs[0], "Mul") is last:
            return last.outputs[0], {"slope": slope}
    return None


def _take_activation(linear: _Linear) -> bool:
    if found := _activation_of(linear.y):
        linear.y = found[0]
        linear.attributes |= found[1]
    return bool(found)


def _take_gate(linear: _Linear) -> None:
    split, half = _sole_user(linear.y, "Split"), linear.attributes["output_width"] / 2
    if not split or split_sizes(split) != [half, half]:
        return
    gate, up = split.outputs
    found, product = _activation_of(gate), _sole_user(up, "Mul")
    if found and product and _sole_user(found[0], "Mul") is product:
        linear.y = product.outputs[0]
        linear.attributes |= found[1] | {"is_gated": 1}


def _take_residual(linear: _Linear, width: int) -> None:
    """Outside the layers, what is added may be broadcast, as position embeddings are."""
    add = _sole_user(linear.y, "Add")
    if add and LAYER.match(str(add.name)) and linear.attributes["output_width"] == width:
        linear.y, linear.residual = add.outputs[0], _other_input(add, linear.y)
