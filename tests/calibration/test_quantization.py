"""Quantised bundles of every family, against the unquantised source model."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from mmexport import MMExportError, Pipeline
from mmexport.export.build import build
from mmexport.export.lowering import ort_quantized
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.cpu_backend import CpuCheckBackend
from mmexport.export.verify.probes import check_probes
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement, SelectedBackends
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Lowering, Scheme, Target
from mmexport.runtime.executor.executor import Executor
from tests.export.lowering.test_primitive import check_published
from tests.helpers import checkpoints, families, restored
from tests.helpers.coverage import having, pairs
from tests.helpers.executions import RELATIVE_TOLERANCES, RTX
from tests.helpers.families import conversations
from tests.helpers.running import (
    TOLERANCES,
    distance,
    distance_from,
    distance_from_source,
    graph_of,
    on_cpu,
    outputs_of,
    prompt_of,
)
from tests.helpers.support import ask, copy_of, overwrite_weight

pytestmark = pytest.mark.slow

every_scheme = pytest.mark.parametrize("scheme", TOLERANCES)


@pytest.mark.parametrize(("family", "scheme"), pairs(TOLERANCES))
def test_every_scheme_gets_engines_and_stays_near_the_source(quantized, checkpoint, family, scheme):
    built = quantized(family, scheme)
    for component in built.manifest.components:
        (stage,) = component.targets[RTX]
        assert built.file(stage.engine.file).stat().st_size > stage.engine.weights_bytes > 0
        is_tower_of_int4 = (component.name, scheme) == ("tower", "int4")
        assert component.scheme == ("int8" if is_tower_of_int4 else scheme)
    for target in built.manifest.targets:
        assert distance_from_source(on_cpu(built, target), checkpoint, family) < TOLERANCES[scheme]


def answer_of(folder, family):
    messages = conversations(family)[1]
    return messages, families.expected(family, lambda _: folder, messages, 6)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(
            (each, "int4") for each in having("int4") if each != "tarsier2"
        ),  # which transformers lacks
        ("qwen2_vl", "int8"),
        ("ming_image", "int8"),
    ],
)
def test_kernels_equal_the_source_model_given_the_stored_weights(
    quantized, tmp_path, family, scheme
):
    built = quantized(family, scheme)
    answer = answer_of(restored.write_restored(built, tmp_path / "restored"), family)
    for target in built.manifest.targets:
        exact = Executor(built, Placement.on(CpuCheckBackend(target)))
        assert distance_from(exact, *answer) < RELATIVE_TOLERANCES["fp16"], target
    # The CPU's fast kernels also round each input to 8 bits.
    assert distance_from(on_cpu(built, Target.CPU), *answer) < TOLERANCES["int8"]


@pytest.mark.parametrize(("scheme", "tolerance"), [("w8a8", 0.01), ("fp8", 0.02)])
def test_rounded_inputs_equal_those_of_the_source_model_rounding_alike(
    quantized, tmp_path, scheme, tolerance
):
    """In fp32, where only the odd input lies so near a step that it rounds the other way."""
    original = quantized("qwen2_vl", scheme, "fp32")
    folder = restored.write_restored(original, tmp_path / "restored")
    restored.round_inputs(original, folder)
    built, _ = rebuild(original.folder, tmp_path / "new", BuildOptions([RTX], engines=False), print)
    assert distance_from(on_cpu(built, RTX), *answer_of(folder, "qwen2_vl")) < tolerance


@every_scheme
def test_the_portable_graph_has_the_forms_that_tensorrt_takes(quantized, scheme):
    built = quantized("qwen2_vl", scheme)
    nodes = list(graph_of(built, built.manifest.decoder))
    restored = [n for n in nodes if n.op_type == "DequantizeLinear" and n.inputs[0].const_value]
    assert all(len(node.inputs) == 2 for node in restored)  # no zero point
    types = {node.inputs[0].dtype.name for node in restored}
    assert types == {"INT8", {"int4": "INT4", "fp8": "FLOAT8E4M3FN"}.get(scheme, "INT8")}
    for node in restored:
        if node.inputs[0].dtype == ir.DataType.INT4:
            assert [node.attributes.get_int(name) for name in ("axis", "block_size")] == [0, 64]
    rounded = [node for node in nodes if node.op_type == "QuantizeLinear"]
    assert bool(rounded) == (scheme in ("w8a8", "fp8"))
    for _, scale, zero in (node.inputs for node in rounded):
        assert scale.const_value.size == 1
        assert zero.const_value.numpy() == 0
    for reader in (node for node in nodes if node.op_type in ("MatMul", "Gemm")):
        assert reader.inputs[1].producer() in restored
    tables = [node for node in restored if node.successors()[0].op_type == "Gather"]
    assert [node.inputs[0].dtype.name for node in tables] == ["INT8"]


@pytest.mark.parametrize(
    ("scheme", "kernel"),
    [("int8", "MatMulNBits"), ("int4", "MatMulNBits"), ("w8a8", "MatMulIntegerToFloat")],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cpu_runs_every_matmul_on_an_integer_kernel(
    quantized, tmp_path, scheme, kernel, precision
):
    class Saving(OrtBackend):
        def session_options(self, *arguments):
            options = super().session_options(*arguments)
            options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
            return options

    built = quantized("qwen2_vl", scheme, precision)
    ops = {}
    for each in built.manifest.components:
        Saving(Target.CPU, uses_kernels=False).load(built, each, each.targets[Target.CPU][0])
        ops[each.name] = {node.op_type for node in ir.load(tmp_path / "optimised.onnx").graph}
    assert kernel in ops["tower"]
    assert "MatMulNBits" in ops["decoder"]
    assert not ops["decoder"] & {"MatMul", "FusedMatMul", "Gemm", "DequantizeLinear"}
    assert not ops["tower"] & {"If", "BitwiseXor", "DequantizeLinear"}
    if precision == "fp32":
        nodes = ir.load(tmp_path / "optimised.onnx").graph
        assert "SkipSimplifiedLayerNormalization" in ops["decoder"]
        read = "".join(x.name for node in nodes for x in node.inputs if x)
        assert "down_proj.weight/factors" not in read


def test_a_tied_head_runs_on_an_integer_kernel_too(tmp_path):
    source = Source(model=str(checkpoints.qwen2_vl(tmp_path / "tied", tied=True)))
    wanted = BuildOptions([Target.CPU], quantization=QuantizationOptions(Scheme.INT8))
    built, _ = build(source, tmp_path / "bundle", wanted, print)
    options = OrtBackend(Target.CPU).session_options(built, built.manifest.decoder)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(built.file("decoder.cpu.onnx"), options)
    assert "DequantizeLinear" not in {n.op_type for n in ir.load(tmp_path / "optimised.onnx").graph}


def test_large_matmuls_are_rounded_by_rows_alike_with_and_without_vnni(
    quantized, tmp_path, monkeypatch
):
    """ONNX Runtime takes the branch for signed weights only where that kernel is exact."""
    original, results = quantized("qwen2_vl", "w8a8", "fp32"), []
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")
    monkeypatch.setattr(ort_quantized, "_SMALL_MATRIX", 0)
    for try_signed in (ort_quantized._try_signed, lambda edit: edit.constant(0, ir.DataType.BOOL)):
        monkeypatch.setattr(ort_quantized, "_try_signed", try_signed)
        built, _ = rebuild(original.folder, tmp_path / "new", BuildOptions(), print)
        assert "If" in {n.op_type for n in graph_of(built, built.manifest.decoder, Target.CPU)}
        model = on_cpu(built, Target.CPU)
        prompts = [prompt_of(model, messages) for messages in conversations("qwen2_vl")[:2]]
        results.append(alone := [outputs_of(model, prompt, [5])[1] for prompt in prompts])
        for prompt in prompts:
            model.decoder.prefill(prompt, model.tower.encode(prompt.media))
        np.testing.assert_array_equal([p.logits() for p in model.decoder.decode([5, 5])], alone)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("family", "scheme"), [*(("qwen2_vl", each) for each in TOLERANCES), ("ming_image", "int8")]
)
def test_a_primitive_decoder_has_weight_only_matmuls_in_int4_blocks_alone(
    quantized, tmp_path, family, scheme
):
    original = quantized(family, scheme)
    options = BuildOptions([RTX], lowering=Lowering.PRIMITIVE, stages=2)
    built, _ = rebuild(original.folder, tmp_path / "new", options, print)
    for stage in (stage for each in built.manifest.components for stage in each.targets[RTX]):
        assert stage.engine
        nodes = check_published(built.file(stage.graph), opset=21)
        for node in (n for n in nodes if n.op_type == "DequantizeLinear"):
            if (weight := node.inputs[0]).const_value is None:
                continue
            (matmul,) = node.successors()
            (matmul,) = matmul.successors() if matmul.op_type == "Cast" else [matmul]
            assert matmul.op_type == "MatMul"
            source = matmul.inputs[0].producer()
            source = source.inputs[0].producer() if source.op_type == "Cast" else source
            if not stage.cache_ports:  # halves would take twice fp16's arithmetic
                assert weight.dtype != ir.DataType.INT4
            elif source is None or source.op_type != "DequantizeLinear":
                assert weight.dtype == ir.DataType.INT4
                assert node.attributes.get_int("block_size") in (64, 128)
    models = on_cpu(built, RTX), on_cpu(original, RTX)
    prompt = prompt_of(models[0], conversations(family)[1])
    same = 0.01 if scheme in ("int8", "int4") else TOLERANCES[scheme]  # rounded inputs may flip
    assert distance(*(outputs_of(model, prompt, [5, 6]) for model in models)) < same


@pytest.mark.parametrize("target", [Target.CUDA, RTX])
def test_the_gpu_executors_take_a_quantised_bundle(quantized, checkpoint, request, target):
    built = quantized("qwen2_vl", "w8a8")
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    model = Executor.load_on(built, SelectedBackends(target, target, (0,)))
    assert distance_from_source(model, checkpoint, "qwen2_vl") < TOLERANCES["w8a8"]


def test_one_corrupted_int4_scale_fails_the_probes(quantized, tmp_path):
    built = quantized("qwen2_vl", "int4")
    assert not any(check.failed for check in check_probes(built, built.manifest.targets))
    weights = graph_of(built, built.manifest.decoder).initializers
    name = next(name for name in [*weights][::-1] if weights[name].dtype == ir.DataType.INT4)

    def corrupt(scales):
        scales[0, 7] *= 4
        return scales

    folder = copy_of(built.folder, tmp_path)
    overwrite_weight(folder, "decoder", f"{name}/scales", corrupt)
    with pytest.raises(MMExportError, match="discarded, because decoder probe, cuda"):
        rebuild(folder, None, BuildOptions([Target.CUDA]), print)  # which repacks the weights
    for target in (Target.CPU, RTX):
        failed = [c.subject for c in check_probes(Bundle.open(folder), [target]) if c.failed]
        assert failed
        assert all(subject.startswith("decoder probe") for subject in failed)


@pytest.mark.parametrize("scheme", ["int8", "w8a8", "int4"])
def test_a_request_is_not_affected_by_its_neighbours(quantized, scheme, monkeypatch):
    """On ONNX Runtime's kernels. Our own are held to more, in test_kernel_graphs.py."""
    built = quantized("qwen2_vl", scheme, "fp32")
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")
    model = on_cpu(built, Target.CPU)
    prompts = [prompt_of(model, messages) for messages in conversations("qwen2_vl")[:3]]
    alone = [outputs_of(model, prompt, [5, 6])[1:] for prompt in prompts]
    for prompt in prompts:
        model.decoder.prefill(prompt, model.tower.encode(prompt.media))
    steps = [[each.logits() for each in model.decoder.decode([token] * 3)] for token in (5, 6)]
    np.testing.assert_array_equal(np.swapaxes(steps, 0, 1), alone)


def test_with_wider_blocks_an_answer_is_not_affected_by_the_prefix_cache(
    quantized, tmp_path, monkeypatch
):
    options = BuildOptions(limits=LimitOptions(max_batch=1))
    built, _ = rebuild(
        quantized("qwen2_vl", "w8a8", "fp32").folder, tmp_path / "new", options, print
    )
    assert built.manifest.kernel_block(built.manifest.decoder, Scheme.W8A8) == 128
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")
    cold, warm = Pipeline(built.folder, prefix_cache=0), Pipeline(built.folder)
    others = warm.generate(ask("~" * 40), max_new_tokens=1).prompt_tokens - 40
    for length in (100, 101, 512, 513, 514, 531):  # odd and even, and around the end of a chunk
        first, again = (
            each.generate(ask("~" * (length - others)), max_new_tokens=3, logprobs=3)
            for each in (cold, warm)
        )
        assert (first.prompt_tokens, again.logprobs) == (length, first.logprobs)
        assert again.cached_tokens
