"""Real TensorRT-RTX engines. These tests build them; only the `gpu` tests execute them."""

import shutil
import sys

import onnx_ir as ir
import pytest
import tensorrt_rtx as trt

from mmexport.export import engines
from mmexport.export.build import BuildOptions, build
from mmexport.export.limits import WantedLimits
from mmexport.export.profiles import decoder_profiles
from mmexport.export.targets import add_target, choose_targets, default_precision
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Source
from mmexport.runtime.summary import describe
from tests import published
from tests.executions import PRECISIONS
from tests.families import FAMILIES
from tests.support import copy_of, error_of, mmexport

RTX = Target.TENSORRT_RTX


def engine_of(component):
    return component.stages[0].targets[RTX].engine


def rebuilt_with_context(bundle, context):
    """From the portable graphs alone."""
    limits = bundle.manifest.limits.model_copy(update={"max_context": context})
    decoder = bundle.manifest.decoder.model_copy(update={"profiles": decoder_profiles(limits)})
    manifest = bundle.manifest.model_copy(
        update={"limits": limits, "decoder": decoder, "file_sizes": {}}
    )
    return add_target(Bundle(bundle.folder, manifest), RTX, print)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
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
    ("model", "layers", "precision"),
    [("SmolVLM-256M", 4, Precision.FP16), ("Qwen2-VL-2B", 2, Precision.BF16)],
)
def test_at_real_widths_weights_are_stored_once_and_decode_memory_is_flat(
    tmp_path, model, layers, precision
):
    source = Source(model=str(published.write(model, tmp_path / "checkpoint", layers)))
    options = BuildOptions([RTX], precision, WantedLimits())
    built, _ = build(source, tmp_path / "bundle", options, print)
    for component in built.manifest.components:
        engine = engine_of(component)
        assert engine.fused_attention
        size = built.file(engine.file).stat().st_size
        assert size < 1.1 * built.file(component.weights).stat().st_size
    assert built.manifest.limits.max_context >= 8192
    short = rebuilt_with_context(built, 1024)
    long_decode = engine_of(built.manifest.decoder).activation_bytes["decode"]
    assert long_decode <= engine_of(short.manifest.decoder).activation_bytes["decode"]
    shutil.rmtree(tmp_path)


def test_without_engines_a_bundle_is_checked_but_says_that_it_cannot_run(checkpoint, tmp_path):
    output = tmp_path / "bundle"
    process = mmexport("build", checkpoint("glm_asr"), "-o", output, "--no-engines")
    assert "tensorrt (no engines)" in process.stdout
    assert "decoder probe, tensorrt: not executed (built with --no-engines)" in process.stdout
    assert "decoder probe, tensorrt graph on the CPU: passed" in process.stdout
    assert not list(output.glob("*.engine"))
    assert "built with --no-engines" in error_of(mmexport("run", output, "--prompt", "Say."))


def test_a_context_too_long_for_the_fused_kernel_builds_and_says_so(bundle, tmp_path):
    long = rebuilt_with_context(
        Bundle.open(copy_of(bundle("qwen2_vl", "fp16").folder, tmp_path)), 32768
    )
    assert not engine_of(long.manifest.decoder).fused_attention
    assert "attention is not fused" in describe(long)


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
    tower = built.manifest.tower
    with pytest.raises(MMExportError, match=r"tower engine.*Unused Input.*spare"):
        engines.build_engine(graph, RTX, Precision.FP16, tower, tower.stages[0])


def test_a_graph_that_does_not_parse_gives_the_parsers_message(bundle, tmp_path):
    graph = tmp_path / "broken.onnx"
    graph.write_bytes(b"not a graph")
    tower = bundle("idefics3", "fp16").manifest.tower
    with pytest.raises(MMExportError, match=r"could not build the tower engine.*(?i:parse)"):
        engines.build_engine(graph, RTX, Precision.FP16, tower, tower.stages[0])


@pytest.mark.parametrize(
    ("exit_code", "log", "expected"),
    [
        (-11, "", "died of SIGSEGV"),
        (-9, "", "times the weights in RAM"),
        (0, "[W] Profile kMAX values are not self-consistent.", "not self-consistent"),
    ],
)
def test_crashes_and_fatal_warnings_are_failures(exit_code, log, expected):
    assert expected in engines.build_failure(exit_code, log)


def test_on_a_turing_gpu_the_engine_is_built_for_it(bundle, tmp_path, monkeypatch):
    built = Bundle.open(copy_of(bundle("idefics3", "fp16").folder, tmp_path))
    tower, graph = built.manifest.tower, built.file("tower.tensorrt-rtx.onnx")
    for_ampere = built.file(engine_of(tower).file).stat().st_size
    monkeypatch.setattr(engines, "compute_capability", lambda: 75)
    engine = engines.build_engine(graph, RTX, Precision.FP16, tower, tower.stages[0])
    assert 0 < (built.folder / engine.file).stat().st_size != for_ampere


@pytest.mark.parametrize(
    ("capability", "target", "precision"),
    [((7, 5), RTX, "fp16"), ((8, 9), RTX, "bf16"), ((9, 0), Target.CUDA, "bf16")],
)
def test_defaults_suit_the_gpu(stand_in_gpu, monkeypatch, capability, target, precision):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", trt)
    stand_in_gpu.device.compute_capability = capability
    assert choose_targets([], None) == [target]
    assert default_precision([target], Precision.BF16) == precision
