"""The Linear operator, against torch in fp64."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch.nn import functional

from mmexport.calibration.rounding import rounded_in_blocks

TYPES = {32: TensorProto.FLOAT, 8: TensorProto.INT8, 4: TensorProto.INT4}
ACTIVATIONS = {
    None: ({}, lambda x: x),
    "silu": ({"slope": 1.0}, functional.silu),
    "gelu": ({"is_exact_gelu": 1}, functional.gelu),
    "tanh": (
        {"slope": 1.59576912, "cubic": 0.07135482},
        partial(functional.gelu, approximate="tanh"),
    ),
}
X, RESIDUAL, DOWN, MASK = 0, 5, 6, 8  # places among the inputs


@dataclass(frozen=True)
class Case:
    bits: int
    inputs: int
    outputs: int
    rows: tuple[int, int] = (1, 7)
    width: int | None = None  # of a row, where the matrix is padded
    block: int = 0
    input_block: int = 64
    has_zeros: bool = False
    is_transposed: bool = False
    norm: str | None = None
    is_full: bool = False  # with factors, a bias and a residual
    activation: str | None = None
    is_gated: bool = False
    rank: int = 0

    @cached_property
    def weights(self):
        """Levels, scales and zero points."""
        random, shape = np.random.default_rng(0), (self.inputs, self.outputs)
        if self.bits == 32:
            return [random.standard_normal(shape, np.float32) / self.inputs**0.5]
        top, blocks = 1 << self.bits - 1, self.inputs // (self.block or self.inputs)
        levels, zeros = (
            random.integers(-top, top, s, np.int8) for s in (shape, (blocks, shape[1]))
        )
        scales = random.uniform(-2, 2, zeros.shape).astype(np.float32) / top / self.inputs**0.5
        return [levels, scales, *[zeros] * self.has_zeros]

    @cached_property
    def arrays(self):
        random, width = np.random.default_rng(1), self.width or self.inputs

        def normal(wanted, *shape):
            return random.standard_normal(shape, np.float32) if wanted else None

        arrays = [normal(True, *self.rows, width) + 0.5]
        arrays += [normal(self.norm, width), normal(self.norm == "layer", width)]
        arrays += [normal(self.is_full, width), normal(self.is_full, self.outputs)]
        arrays += [normal(self.is_full, *self.rows, self.outputs // (1 + self.is_gated))]
        if self.rank:
            down, up = normal(True, width, self.rank) / width, normal(True, self.rank, self.outputs)
            up[::2, : self.outputs // 2] = 0
            owners = np.arange(self.rank) % 3 + 1  # the first sequence has no adapter
            mask = np.arange(self.rows[0])[:, None, None] == owners
            arrays += [down, up, mask.astype(np.float32)]
        return arrays

    def load(self, node, **changes):
        content, places = b"odd", {}
        for name, array in zip(("weights", "scales", "zeros"), self.weights, strict=False):
            array = array.T if self.is_transposed and name == "weights" else array
            if self.bits == 4 and name != "scales":
                array = array.astype("int4")
            places[f"{name}_at"] = len(content)
            content += numpy_helper.from_array(array).raw_data
        flags = ("block", "input_block", "has_zeros", "is_transposed", "is_gated")
        attributes = places | {name: int(getattr(self, name)) for name in flags}
        attributes |= {"input_width": self.inputs, "output_width": self.outputs}
        attributes |= {"type": TYPES[self.bits], "centres": int(self.norm == "layer")}
        attributes |= {"epsilon": 0.01, **ACTIVATIONS[self.activation][0]}
        return node("Linear", self.arrays, attributes | changes, content)

    def expected(self):
        given = (None if x is None else torch.from_numpy(x).double() for x in self.arrays)
        x, scale, shift, factors, bias, residual, *adapters = given
        if self.norm == "layer":
            x = functional.layer_norm(x, x.shape[-1:], scale, shift, 0.01)
        elif self.norm:
            x = functional.rms_norm(x, x.shape[-1:], scale, 0.01)
        change = (x @ adapters[0] * adapters[2]) @ adapters[1] if adapters else 0
        x = functional.pad(x * factors if self.is_full else x, (0, self.inputs - x.shape[-1]))
        matrix, *by_block = (torch.from_numpy(each).double() for each in self.weights)
        if by_block:
            scales, *zeros = (b.repeat_interleave(self.block or self.inputs, 0) for b in by_block)
            x, matrix = rounded_in_blocks(x, self.input_block), (matrix - sum(zeros)) * scales
        y, activation = x @ matrix + change + (bias if self.is_full else 0), self.activation
        gates, *gated = y.chunk(1 + self.is_gated, dim=-1)
        y = ACTIVATIONS[activation][1](gates) * (gated[0] if gated else 1)
        return (y + residual if self.is_full else y).numpy()


FUSED = {"norm": "rms", "is_full": True, "activation": "silu", "is_gated": True}
CASES = [
    Case(32, 1, 1),
    Case(32, 37, 45, is_transposed=True),
    Case(32, 500, 70, (2, 101), norm="layer", is_full=True, activation="gelu"),
    Case(32, 64, 2 * 21, (4, 5), rank=41, **FUSED),
    Case(32, 64, 600, width=50, activation="tanh"),
    Case(8, 100, 33, is_transposed=True),
    Case(8, 1700, 96, (1, 200), input_block=1712, norm="layer", is_full=True, activation="tanh"),
    Case(8, 1700, 2 * 40, (3, 3), rank=5, **FUSED),
    Case(8, 256, 47, block=128, has_zeros=True),
    Case(8, 48, 17, has_zeros=True),
    Case(4, 128, 35, block=32, input_block=32, has_zeros=True, width=99, norm="layer"),
    Case(4, 3328, 2 * 72, (2, 9), block=64, rank=16, **FUSED),
    Case(4, 96, 31, block=48, input_block=16, activation="gelu"),
    Case(4, 75, 33, is_transposed=True),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c.bits}-{c.inputs}-{c.outputs}")


@each_case
def test_results_equal_torchs(node, case):
    (actual,), expected = case.load(node)(), case.expected()
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    # In fp32 an input can fall on the other side of a rounding boundary.
    assert np.mean(errors > 2e-6) <= (0.1 if case.bits < 32 else 0)
    assert errors.max() < 5e-3


@each_case
def test_a_row_has_the_same_bits_among_any_others(node, case):
    case = replace(case, rows=(case.rows[0], 110))
    run = case.load(node)
    (whole,) = run()
    for count in (*range(1, 10), 97):
        arrays, rows = [*case.arrays], (slice(-1, None), slice(-count, None))
        arrays[X] = arrays[X][rows]
        if case.is_full:
            arrays[RESIDUAL] = arrays[RESIDUAL][rows]
        if case.rank:
            arrays[MASK] = arrays[MASK][-1:]
        np.testing.assert_array_equal(run(arrays)[0], whole[rows])


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_products_do_not_saturate(node, bits):
    case, top = Case(bits, 4096, 2, (1, 2), input_block=4096), 1 << bits - 1
    levels, scales = case.weights
    levels[:], scales[:], case.arrays[X][:] = [-top, top - 1], 1, [[127], [-127]]
    expected = np.outer([127, -127], [-top, top - 1]) * 4096
    np.testing.assert_array_equal(case.load(node)()[0][0], expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("bits", TYPES)
def test_a_bad_input_spoils_its_own_row_and_no_other(node, bits, value):
    case = Case(bits, 128, 40, activation="silu")
    case.arrays[X][0, 2, 70], case.arrays[X][0, 4] = value, 0
    (y,) = case.load(node)()
    assert np.isfinite(y[0]).all(axis=-1).tolist() == [True, True, False, True, True, True, True]
    assert not y[0, 4].any()


def test_an_adapter_that_overflows_spoils_no_other_sequence(node):
    case = Case(32, 64, 40, (3, 2), rank=6)
    case.arrays[DOWN][:, 0] = 3e38
    assert np.isfinite(case.load(node)()[0]).all(axis=(1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights_at": 1 << 20}, "cannot be read"),
        ({"scales_at": -1}, "cannot be read"),
        ({"output_width": 0}, "bad size"),
        ({"input_block": 24}, "bad blocks"),
        ({"block": 192}, "bad blocks"),
        ({"type": TensorProto.FLOAT16}, "unknown type"),
        ({"input_width": 64}, "do not fit the matrix"),
        ({"output_width": 8}, "wrong size"),
    ],
)
def test_a_node_that_does_not_fit_its_weights_is_an_error(node, changes, message):
    with pytest.raises(Exception, match=message):
        Case(8, 128, 16, is_full=True).load(node, **changes)()


def test_adapters_other_than_those_of_the_first_run_are_refused(node):
    case = Case(32, 64, 40, (3, 2), rank=6)
    (run := case.load(node))()
    with pytest.raises(Exception, match="adapters have changed"):
        run([None if x is None else x.copy() for x in case.arrays])
