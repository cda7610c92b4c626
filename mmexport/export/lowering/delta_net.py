"""Lowers the gated delta net, and the states that its layers keep, for each kind of target."""

import math

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import FLOAT, Editor, inputs_of, nodes_of, producer_of
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import DECODE, FORM, FORM_SIZES, NEW_STATE, PREFILL, VERIFY

CHUNK = 64  # tokens whose effect on a state is found together
_SWAP = [0, 1, 2, 4, 3]


def fuse_delta_nets(model: ir.Model) -> None:
    """Replace GatedDelta with ONNX Runtime's LinearAttention, which updates the state in place."""
    for node in nodes_of(model, "GatedDelta"):
        edit = Editor(node)
        fused = edit.add(
            "com.microsoft::LinearAttention",
            node.inputs,
            2,
            update_rule="gated_delta",
            q_num_heads=node.attributes["key_heads"].as_int(),
            kv_num_heads=_state_shape(inputs_of(node)[3])[0],
        )
        edit.replace(fused)


def _state_shape(state: ir.Value) -> tuple[int, ...]:
    assert state.shape is not None
    return tuple(size for size in state.shape[1:] if isinstance(size, int))


def expand_delta_nets(model: ir.Model, component: Component, in_place: bool) -> None:
    """Replace GatedDelta with plain ops, in a form for one token, for a few and for many.

    The length of the input `FORM`, which each profile fixes, gives every sequence to one form. The
    builder then drops the others from that profile.
    """
    if not (nodes := nodes_of(model, "GatedDelta")):
        return
    model.graph.inputs.append(form := ir.val(FORM, ir.DataType.INT32, [FORM]))
    most, few = (component.profiles[use]["sequence"].max for use in (PREFILL, VERIFY))
    for node in nodes:
        edit, inputs = Editor(node), inputs_of(node)
        zero, batch = edit.constant([0]), edit("Shape", inputs[0], end=1)
        net = _DeltaNet(edit, node.attributes["key_heads"].as_int(), *_state_shape(inputs[3]))
        counts = {use: edit("Mul", batch, _is_form(edit, form, use)) for use in FORM_SIZES}
        own = {use: [edit("Slice", x, zero, n, zero) for x in inputs] for use, n in counts.items()}
        chunked = {
            PREFILL: net.in_chunks(math.ceil(most / CHUNK), CHUNK, *own[PREFILL]),
            VERIFY: net.in_one_chunk(few, *own[VERIFY]),
        }
        query, *others = own[DECODE]
        many, states = zip(*chunked.values(), strict=True)
        state = edit("Concat", net.step(*others), *states, axis=0)
        if in_place:
            state = edit("TensorScatter", inputs[3], state, edit("Expand", zero, batch))
            many = tuple(
                net.after(output, edit("Slice", state, zero, counts[use], zero))
                for use, (output, _) in chunked.items()
            )
        # Reading the state only once it is written saves a copy of it.
        one = net.output(query, edit("Slice", state, zero, counts[DECODE], zero))
        one = edit("Expand", one, edit("Shape", others[1]))
        edit.replace([edit("Concat", one, *many, axis=0), state])


def _is_form(edit: Editor, form: ir.Value, use: str) -> ir.Value:
    """1 in the profile of `use` and 0 in others, in the integer arithmetic that shapes allow."""
    gap = edit("Sub", edit("Shape", form), edit.constant([FORM_SIZES[use]]))
    one = edit.constant([1])
    return edit("Sub", one, edit("Min", edit("Mul", gap, gap), one))


class _DeltaNet:
    """All forms take GatedDelta's inputs and give its outputs, for a batch that may be empty."""

    def __init__(
        self, edit: Editor, key_heads: int, heads: int, key_dim: int, value_dim: int
    ) -> None:
        self._edit, self._key_heads, self._heads = edit, key_heads, heads
        self._key_dim, self._value_dim = key_dim, value_dim

    def step(self, *inputs: ir.Value) -> ir.Value:
        """The state after one token. Mul and ReduceSum take half of MatMul's kernels."""
        edit, heads, (key, value, state, log_decay, beta) = self._edit, self._heads, inputs
        key, value = self._column(key), self._first(value, heads, 1, self._value_dim)
        state = edit("Mul", state, edit("Exp", self._first(log_decay, heads, 1, 1)))
        miss = edit(
            "Mul", edit("Sub", value, self._read(state, key)), self._first(beta, heads, 1, 1)
        )
        return edit("Add", state, edit("Mul", key, miss))

    def output(self, query: ir.Value, state: ir.Value) -> ir.Value:
        read = self._read(state, self._column(self._scaled(query)))
        return self._reshaped(read, 1, self._heads * self._value_dim)

    def after(self, x: ir.Value, state: ir.Value) -> ir.Value:
        """`x`, once a state is written. TensorRT-RTX 1.7 crashes on scatters that none reads."""
        edit = self._edit
        corner = edit("Slice", state, *(edit.constant(n) for n in ([0] * 3, [1] * 3, [1, 2, 3])))
        return edit("Add", x, edit("Mul", self._reshaped(corner, 1, 1), edit.constant(0, FLOAT)))

    def _first(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._reshaped(self._slice(x, 0, 1, axis=1), *shape)

    def _column(self, x: ir.Value) -> ir.Value:
        return self._for_each_head(self._first(x, self._key_heads, self._key_dim, 1))

    def _read(self, state: ir.Value, at: ir.Value) -> ir.Value:
        return self._edit("ReduceSum", self._edit("Mul", state, at), self._edit.constant([2]))

    def in_one_chunk(self, size: int, *inputs: ir.Value) -> tuple[ir.Value, ir.Value]:
        """More tokens than `size` come only in an empty batch, whose shapes must still agree."""
        edit, state = self._edit, inputs[3]
        first = [x if x is state else self._slice(x, 0, size, axis=1) for x in inputs]
        output, state = self.in_chunks(1, size, *first)
        rows, taken = (edit("Shape", x, start=1, end=2) for x in (inputs[0], output))
        return edit("Pad", output, self._pads(edit("Sub", rows, taken))), state

    def _pads(self, spare: ir.Value) -> ir.Value:
        edit = self._edit
        return edit("Concat", edit.constant([0] * 4), spare, edit.constant([0]), axis=0)

    def in_chunks(self, count: int, size: int, *inputs: ir.Value) -> tuple[ir.Value, ir.Value]:
        """As `ops.gated_delta` does it. Tokens of zeros fill the chunks, and change no state."""
        edit, heads, (query, key, value, state, log_decay, beta) = self._edit, self._heads, inputs
        rows = edit("Shape", query, start=1, end=2)
        pads = self._pads(edit("Sub", edit.constant([count * size]), rows))

        def chunked(x: ir.Value, heads: int, dim: int) -> ir.Value:
            """As [batch, heads, chunks, tokens, dim]."""
            split = self._reshaped(edit("Pad", x, pads), count, size, heads, dim)
            return edit("Transpose", split, perm=[0, 3, 1, 2, 4])

        query, key = (
            self._for_each_head(chunked(x, self._key_heads, self._key_dim))
            for x in (self._scaled(query), key)
        )
        value, beta = chunked(value, heads, self._value_dim), chunked(beta, heads, 1)
        lower = edit.constant(np.tri(size), FLOAT)
        so_far = edit("MatMul", lower, chunked(log_decay, heads, 1))
        between = edit("Mul", edit("Sub", so_far, edit("Transpose", so_far, perm=_SWAP)), lower)
        decays, kept = edit("Mul", edit("Exp", between), lower), edit("Exp", so_far)
        turned, total = edit("Transpose", key, perm=_SWAP), self._slice(so_far, size - 1, size, 3)
        strong = edit("Mul", key, beta)
        inverse = self._inverse(edit("Mul", edit("MatMul", strong, turned), decays), size)
        terms = (
            edit("MatMul", inverse, edit("Mul", value, beta)),
            edit("MatMul", inverse, edit("Mul", strong, kept)),
            edit("Mul", query, kept),
            edit("Mul", edit("MatMul", query, turned), decays),
            edit(
                "Transpose", edit("Mul", key, edit("Exp", edit("Sub", total, so_far))), perm=_SWAP
            ),
            edit("Exp", total),
        )
        outputs = []
        for index in map(edit.constant, range(count)):
            values, keys, queries, scores, fading, decay = (
                edit("Gather", each, index, axis=2) for each in terms
            )
            writes = edit("Sub", values, edit("MatMul", keys, state))
            earlier, own = edit("MatMul", queries, state), edit("MatMul", scores, writes)
            outputs.append(edit("Add", earlier, own))
            state = edit("Add", edit("Mul", state, decay), edit("MatMul", fading, writes))
        joined = edit.join_heads(edit("Concat", *outputs, axis=2), heads * self._value_dim)
        return edit("Slice", joined, edit.constant([0]), rows, edit.constant([1])), state

    def _inverse(self, overlaps: ir.Value, size: int) -> ir.Value:
        """The inverse of I plus the part below the diagonal, in blocks that double in size."""
        edit, (row, column) = self._edit, np.indices((size, size))
        inverse = edit.constant(np.eye(size), FLOAT)
        for power in range(size.bit_length() - 1):
            is_corner = ((row >> power) % 2 == 1) & (column >> power == (row >> power) - 1)
            corners = edit("Mul", overlaps, edit.constant(is_corner, FLOAT))
            if power:
                corners = edit("MatMul", edit("MatMul", inverse, corners), inverse)
            inverse = edit("Sub", inverse, corners)
        return inverse

    def _scaled(self, query: ir.Value) -> ir.Value:
        return self._edit("Mul", query, self._edit.constant(self._key_dim**-0.5, FLOAT))

    def _for_each_head(self, x: ir.Value) -> ir.Value:
        if self._key_heads == self._heads:
            return x
        owners = np.arange(self._heads) // (self._heads // self._key_heads)
        return self._edit("Gather", x, self._edit.constant(owners), axis=1)

    def _reshaped(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._edit("Reshape", x, self._edit.constant([0, *shape]))

    def _slice(self, x: ir.Value, start: int, stop: int, axis: int) -> ir.Value:
        return self._edit("Slice", x, *(self._edit.constant([n]) for n in (start, stop, axis)))


def output_new_states(model: ir.Model, component: Component) -> None:
    """Give each state that is not written in place an output, for the runtime to copy over it.

    That is always so for the convolutions' few rows. Nothing would read their scatter, and a copy
    costs the same one launch.
    """
    for value in model.graph.outputs:
        port = component.ports.get(str(value.name))
        if port and port.is_state and producer_of(value).op_type != "TensorScatter":
            value.name = f"{NEW_STATE}{port.updates}"
