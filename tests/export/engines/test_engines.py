"""Real TensorRT-RTX engines. These tests build them; only the `gpu` tests execute them."""

import shutil
import sys

import onnx_ir as ir
import pytest
import tensorrt_rtx as trt

from mmexport import Pipeline
from mmexport.diagnostics.summary import describe
from mmexport.export.build import build
from mmexport.export.engines import builder
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.plan.targets import named_targets, settle_precision, with_defaults
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.cuda import Gpu
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Target
from mmexport.runtime.errors import MMExportError
from tests.helpers import published, source_model
from tests.helpers.coverage import has_engines, pairs
from tests.helpers.executions import PRECISIONS
from tests.helpers.families import FAMILIES
from tests.helpers.kernel_lists import check_decoder, kernels_by_profile, window_copies
from tests.helpers.support import ask, copy_of, error_of, mmexport, mmexport_here

pytestmark = pytest.mark.slow

RTX = Target.TENSORRT_RTX


def engine_of(component):
    (stage,) = component.targets[RTX]
    return stage.engine


def rebuilt_with_context(bundle, context):
    return rebuild(bundle.folder, None, BuildOptions([RTX], limits=LimitOptions(context)), print)[0]


def build_tower(bundle):
    tower = bundle.manifest.tower
    return builder.EngineJob(bundle, RTX, tower, tower.targets[RTX][0]).build()


@pytest.mark.parametrize(("family", "kind"), pairs(["staged", "primitive"]))
def test_every_stage_gets_an_engine(variant, family, kind):
    built = variant(family, "fp16", kind)
    for component in built.manifest.components:
        first, second = (stage.engine for stage in component.targets[RTX])
        assert first.digest != second.digest
        for engine in (first, second):
            assert built.file(engine.file).stat().st_size > engine.weights_bytes > 0
            assert engine.activation_bytes.keys() == component.profiles.keys()


@pytest.mark.parametrize(("family", "precision"), [p for p in pairs(PRECISIONS) if has_engines(*p)])
def test_every_component_gets_an_engine(bundle, family, precision):
    built = bundle(family, precision)
    for component in built.manifest.components:
        engine = engine_of(component)
        assert built.file(engine.file).suffix == ".engine"
        assert built.file(engine.file).stat().st_size > engine.weights_bytes > 0
        assert engine.builder_version == trt.__version__
        assert engine.activation_bytes.keys() == component.profiles.keys()
        assert engine.fused_attention == (precision != "fp32")


@pytest.mark.parametrize(
    ("model", "layers", "precision", "prefill_bytes"),
    [("SmolVLM-256M", 4, Precision.FP16, 25e6), ("Qwen2-VL-2B", 2, Precision.BF16, 100e6)],
)
def test_at_real_widths_weights_are_stored_once_and_prefill_copies_little(
    tmp_path, monkeypatch, model, layers, precision, prefill_bytes
):
    monkeypatch.setenv("TRT_CACHE_PATH", str(tmp_path / "cache"))
    source = Source(model=str(published.write(model, tmp_path / "checkpoint", layers)))
    options = BuildOptions([RTX], precision, LimitOptions())
    built, _ = build(source, tmp_path / "bundle", options, print)
    for component in built.manifest.components:
        engine = engine_of(component)
        assert engine.fused_attention
        size, weights = (
            built.file(each).stat().st_size for each in (engine.file, component.weights)
        )
        assert engine.weights_bytes < 1.01 * weights
        assert size < (1 + 0.05 * len(component.profiles)) * weights  # each has its own kernels
    assert built.manifest.limits.max_context >= 8192
    decoder = built.manifest.decoder
    check_decoder(decoder)
    by_profile = kernels_by_profile(decoder)
    copies = {name: sum(map(window_copies, kernels)) for name, kernels in by_profile.items()}
    is_long = built.manifest.limits.max_context > 16384
    last = {"decode/short": 2 * layers} if is_long else {"decode/whole": 0}
    assert copies == dict.fromkeys(("prefill", "verify", "decode"), 2 * layers) | last
    for kernels in by_profile.values():  # one thread block runs each row of a top-k
        widths = [k.operands("Inputs")[0].shape[-1] for k in kernels if "Topk" in k.name]
        assert 0 < max(widths) <= 8192
    assert engine_of(decoder).activation_bytes["prefill"] <= prefill_bytes
    shutil.rmtree(tmp_path)


def test_without_engines_a_bundle_is_checked_but_says_that_it_cannot_run(checkpoint, tmp_path):
    output = tmp_path / "bundle"
    process = mmexport_here("build", checkpoint("glm_asr"), "-o", output, "--no-engines")
    assert "tensorrt (no engines)" in process.stdout
    assert "decoder probe, tensorrt: not executed (it has no engines)" in process.stdout
    assert "decoder probe, tensorrt graph on the CPU: passed" in process.stdout
    assert not list(output.glob("*.engine"))
    assert "has no engines yet" in error_of(mmexport("run", output, "--prompt", "Say."))


def test_a_long_context_builds_with_fused_attention_and_answers(
    bundle, checkpoint, tmp_path, request
):
    folder = copy_of(bundle("qwen2_vl", "fp16").folder, tmp_path)
    long = rebuilt_with_context(Bundle.open(folder), 32768)
    assert engine_of(long.manifest.decoder).fused_attention
    check_decoder(long.manifest.decoder)
    attention = {
        name: {kernel.name[:9] for kernel in kernels if kernel.is_fused_attention}
        for name, kernels in kernels_by_profile(long.manifest.decoder).items()
    }
    assert attention["decode/short"] == {"_gemv_mha"}  # which is made for one row
    request.getfixturevalue("stand_in_gpu").accept_engines_of(long)
    pipeline = Pipeline(folder)
    expected = source_model.answer(checkpoint("qwen2_vl"), ask("Say."), 5).token_ids
    assert pipeline.generate(ask("Say."), max_new_tokens=5).token_ids == expected
    runner = pipeline._executor.decoder.runner
    chosen = [runner.profile_for("decode", window=rows) for rows in (16384, 32768)]
    assert chosen == ["decode/short", "decode"]


def test_unfused_attention_is_never_silent(bundle, request, logged):
    built = bundle("qwen2_vl", "fp32")
    assert describe(built).count("attention is not fused") == 2
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    Pipeline(built.folder)
    assert logged().count("attention is not fused") == 2


def test_the_parser_reads_attention_as_our_local_function_defines_it(bundle):
    """ONNX Runtime runs the function and TensorRT does not, so this ties the two together."""
    logger = trt.Logger(trt.Logger.ERROR)
    network = trt.Builder(logger).create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(bundle("qwen2_vl", "fp16").file("decoder.tensorrt-rtx.onnx")))
    graph = ir.load(bundle("qwen2_vl", "fp16").file("decoder.tensorrt-rtx.onnx")).graph
    nodes = [node for node in graph if node.op_type == "TRT_Attention"]
    layers = [layer for layer in network if layer.type == trt.LayerType.ATTENTION_INPUT]
    assert len(layers) == len(nodes) == 3
    for layer, node in zip(layers, nodes, strict=True):
        layer.__class__ = trt.IAttentionInputLayer
        assert layer.attention.causal_kind == trt.CausalMaskKind.LOWER_RIGHT
        assert layer.attention.key_value_lengths is not None
        # Straight from the graph: the parser adds no scaling of its own.
        assert [layer.get_input(n).name for n in range(3)] == [v.name for v in node.inputs[:3]]
    assert sum(layer.type == trt.LayerType.KV_CACHE_UPDATE for layer in network) == 6


def test_an_input_that_the_builder_ignores_fails_the_build(bundle, tmp_path):
    built = Bundle.open(copy_of(bundle("idefics3", "fp16").folder, tmp_path))
    graph = built.file("tower.tensorrt-rtx.onnx")
    model = ir.load(graph)
    model.graph.inputs.append(ir.val("spare", ir.DataType.FLOAT, [1]))
    ir.save(model, graph)
    with pytest.raises(MMExportError, match=r"tower engine.*Unused Input.*spare"):
        build_tower(built)


def test_a_graph_that_does_not_parse_gives_the_parsers_message(bundle, tmp_path):
    built = Bundle.open(copy_of(bundle("idefics3", "fp16").folder, tmp_path))
    built.file("tower.tensorrt-rtx.onnx").write_bytes(b"not a graph")
    with pytest.raises(MMExportError, match=r"could not build the tower engine.*(?i:parse)"):
        build_tower(built)


@pytest.mark.parametrize(
    ("exit_code", "log", "expected"),
    [
        (-11, "", "died of SIGSEGV"),
        (-9, "", "weights in RAM: raise --stages"),
        (1, "[E] [defaultAllocator.cpp] Cuda Runtime (out of memory)", "raise --stages"),
        (0, "[W] Profile kMAX values are not self-consistent.", "not self-consistent"),
    ],
)
def test_crashes_and_fatal_warnings_are_failures(exit_code, log, expected):
    assert expected in builder.build_failure(exit_code, log)


def test_on_a_turing_gpu_the_engine_is_built_for_it(bundle, tmp_path, monkeypatch):
    built = Bundle.open(copy_of(bundle("idefics3", "fp16").folder, tmp_path))
    tower = built.manifest.tower
    for_ampere = built.file(engine_of(tower).file).stat().st_size
    monkeypatch.setattr(builder, "find_gpu", lambda _: Gpu("T4", 75, "", 0))
    engine = build_tower(built)
    assert 0 < (built.folder / engine.file).stat().st_size != for_ampere


@pytest.mark.parametrize(
    ("capability", "target", "precision"),
    [((7, 5), RTX, "fp16"), ((8, 9), RTX, "bf16"), ((9, 0), Target.CUDA, "bf16")],
)
def test_defaults_suit_the_gpu(stand_in_gpu, monkeypatch, capability, target, precision):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", trt)
    stand_in_gpu.device.compute_capability = capability
    options = BuildOptions()
    assert with_defaults(named_targets(options, only_tower=False), options).all == [target]
    assert settle_precision([target], None, Precision.BF16) == precision


@pytest.mark.parametrize("family", [n for n in FAMILIES if "moe" not in n and n != "qwen3_5"])
def test_q_k_v_and_gate_up_are_one_matmul_each(bundle, family):
    built = bundle(family, "fp16")
    for component in built.manifest.components:
        nodes = ir.load(built.file(component.targets[RTX][0].graph)).graph
        assert sum(n.op_type == "MatMul" and n.name.startswith("layers.0/") for n in nodes) == 4
