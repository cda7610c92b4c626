"""Inside the engines that build here, and the arithmetic that TensorRT is asked for."""

import re
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from mmexport.export.build import build
from mmexport.export.engines.builder import is_attention_fused
from mmexport.export.lowering.editing import Editor, find_best_by_groups
from mmexport.export.lowering.tensorrt import look_up_words
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.plan.limits import with_limits
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.bundle.memory_estimate import estimated_needs
from mmexport.runtime.enums import Precision
from tests.helpers import qwen3_checkpoints
from tests.helpers.coverage import pairs
from tests.helpers.kernel_lists import QUANTISED, RTX, check_any, check_decoder, kernels_by_profile
from tests.helpers.running import TOLERANCES

pytestmark = pytest.mark.slow

KINDS = ["fp16", "bf16", "primitive", *TOLERANCES]


@pytest.fixture
def built(bundle, variant, quantized):
    def get(family, kind):
        if kind in TOLERANCES:
            return quantized(family, kind)
        return variant(family, "fp16", kind) if kind == "primitive" else bundle(family, kind)

    return get


@pytest.mark.parametrize(("family", "kind"), pairs(KINDS))
def test_attention_is_fused_and_neither_cache_nor_weights_are_copied(built, family, kind):
    manifest = built(family, kind).manifest
    check_any(manifest.tower)
    for decoder in manifest.decoders:
        check_decoder(decoder)
    for component in manifest.components:
        stages = component.targets[RTX]
        layers = [stage.layers for stage in stages]
        needs = estimated_needs(manifest, component, RTX, stages[0].lowering, layers)
        for stage in stages:
            assert stage.engine.fused_attention
            assert max(stage.engine.activation_bytes.values()) <= needs["activations"]
        kernels = [each for own in kernels_by_profile(component).values() for each in own]
        types = {weight.dtype for each in kernels for weight in each.operands("Constants")}
        assert bool(types & QUANTISED) == (kind in TOLERANCES)


def test_the_estimate_counts_a_window_for_each_answer_of_a_batch(built):
    manifest = built("qwen2_vl", "fp16").manifest
    _, heads, _, dim = manifest.decoder.cache_ports[0].shape

    def activations(batch):
        wider = with_limits(manifest, LimitOptions(2048, batch))
        return estimated_needs(wider, wider.decoder, RTX, "native", [range(3)])["activations"]

    assert activations(64) - activations(32) == 32 * 2 * heads * 2048 * dim * 2


def test_primitive_attention_that_one_profile_leaves_unfused_is_reported(built):
    kernels = kernels_by_profile(built("qwen2_vl", "primitive").manifest.decoder)
    prefill, decode = kernels["prefill"], kernels["decode"]
    assert is_attention_fused(prefill + decode)
    assert not is_attention_fused(prefill + [k for k in decode if not k.is_fused_attention])
    assert is_attention_fused([replace(each, kind="Myelin") for each in prefill]) is None


@pytest.mark.parametrize("kind", ["fp16", "primitive"])
def test_fp16_matmuls_sum_in_fp32(built, kind):
    """The engine's file says so in plain text, where 2 is fp32 and 0 leaves the choice open."""
    bundle = built("qwen2_vl", kind)
    for stage in (stage for each in bundle.manifest.components for stage in each.targets[RTX]):
        content = bundle.file(stage.engine.file).read_bytes()
        assert set(re.findall(rb"accumulation_type=(\d)", content)) == {b"2"}


@pytest.mark.parametrize("kind", ["fp16", "int8", "int4"])
def test_a_few_rows_read_only_the_experts_that_they_chose(built, kind):
    def dense(kernels):
        """Matmuls that give 16 experts' gates and ups at once."""
        matmuls = (each for each in kernels if each.kind in ("gemm", "runtime_fusion"))
        return sum(each.operands("Outputs")[0].shape[-1] == 16 * 2 * 24 for each in matmuls)

    def gathering(kernels):
        return sum(bool(re.search(r"Gath.*Mul.*Sum", each.name)) for each in kernels)

    many, few = kernels_by_profile(built("ming_image", kind).manifest.decoder).values()
    assert (dense(many), dense(few)) == (3, 0)
    assert gathering(few) - gathering(many) >= 3


def test_experts_are_stored_once_beside_a_shared_one(built):
    """A matmul that the builder joined from two has a matrix of its own."""
    by_profile = kernels_by_profile(built("qwen3_5_moe", "fp16").manifest.decoder)
    widths = [o.shape[-1] for k in by_profile["prefill"] for o in k.operands("Outputs") if o.shape]
    assert (widths.count(8 * 2 * 48) >= 3, 8 * 2 * 48 + 2 * 64 in widths) == (True, False)


def test_an_engine_holds_many_delta_nets(tmp_path):
    """The builder's crash on unread scatters needs more than the other tests' two."""
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 2
    text = {"layer_types": kinds, "num_hidden_layers": 8, "linear_num_value_heads": 2}
    source = Source(model=str(qwen3_checkpoints.qwen3_5(tmp_path / "source", text)))
    options = BuildOptions([RTX], Precision.BF16, LimitOptions(18432))
    check_decoder(build(source, tmp_path / "bundle", options, print)[0].manifest.decoder)


def run(model, **inputs):
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, inputs)


@pytest.mark.parametrize("size", [49280, 151936, 20001])
def test_top_k_by_groups_finds_the_best_wherever_they_lie(size):
    model = ir.from_onnx_text(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        best (float[3, {size}] x) => (float[3, {size}] scores, float[3, 64] top, int64[3, 64] ids)
        <int64[1] k = {{64}}>
        {{ scores = Identity(x)  top, ids = TopK(scores, k) }}
    """)
    find_best_by_groups(model)
    assert sum(node.op_type == "TopK" for node in model.graph) == 2
    scores = np.random.default_rng(0).permutation(3 * size).reshape(3, size).astype(np.float32)
    scores[1, -70:] += 1e6  # all in the last groups
    scores[2] -= 1e7  # below any padding of zeros
    _, top, ids = run(model, x=scores)
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :64])
    np.testing.assert_array_equal(top, -np.sort(-scores)[:, :64])


def divide_in_fp32(model):
    """As TensorRT 10.7 does, whose Mod is then wrong above 2^24."""
    for node in [each for each in model.graph if each.op_type in ("Mod", "Div")]:
        edit, (left, right) = Editor(node), node.inputs
        wide = (edit("Cast", each, to=ir.DataType.FLOAT) for each in node.inputs)
        quotient = edit("Cast", edit("Floor", edit("Div", *wide)), to=ir.DataType.INT32)
        is_mod = node.op_type == "Mod"
        edit.replace([edit("Sub", left, edit("Mul", quotient, right)) if is_mod else quotient])


@pytest.mark.parametrize("width", [64, 1536])
def test_a_quantised_table_is_read_exactly_where_integers_divide_in_fp32(tmp_path, width):
    random = np.random.default_rng(0)
    table, scales = random.integers(-119, 120, (50, width), np.int8), random.random(50, np.float32)
    model = ir.from_onnx_text(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        look_up (int32[1, 50] ids, int8[50, {width}] table, float[50] scales)
        => (float[1, 50, {width}] rows)
        {{ whole = DequantizeLinear <axis = 0> (table, scales)  rows = Gather(whole, ids) }}
    """)
    for values in (scales, table):
        weight = model.graph.inputs.pop()
        weight.const_value = ir.tensor(values, name=weight.name)
        model.graph.register_initializer(weight)
    ir.save(model, tmp_path / "graph", external_data="weights", size_threshold_bytes=0)
    model = ir.load(tmp_path / "graph")
    look_up_words(model)
    divide_in_fp32(model)
    ir.save(model, tmp_path / "lowered")
    ids = np.arange(50, dtype=np.int32)[None]
    (rows,) = onnxruntime.InferenceSession(tmp_path / "lowered").run(None, {"ids": ids})
    np.testing.assert_array_equal(rows[0], table * scales[:, None])
