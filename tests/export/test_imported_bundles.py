"""Bundles of checkpoints that were already quantised, against transformers on restored weights."""

import shutil
from functools import partial

import onnx_ir as ir
import onnxruntime
import peft
import pytest
import torch
import transformers

from mmexport import MMExportError
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.against import compare
from mmexport.export.verify.cpu_backend import CpuCheckBackend
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement
from mmexport.runtime.enums import Lowering, Scheme, Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.runners.tolerances import TIE_MARGINS, Verdict
from tests.helpers import kernel_lists
from tests.helpers.cuda_bundles import relowered
from tests.helpers.executions import RELATIVE_TOLERANCES, RTX
from tests.helpers.families import conversations, short_answers
from tests.helpers.imported import (
    answer_of,
    built_from,
    bundle_of,
    input_scales,
    round_inputs,
    usual_distance,
    written_by_tools,
)
from tests.helpers.running import TOLERANCES, distance_from, on_cpu
from tests.helpers.support import copy_of, merge_shards
from tests.runtime.backends.test_cuda_provider import (  # noqa: F401
    INTEGER_MATMULS,
    RESTORING,
    assert_captured,
    provider,
    run_well,
)
from tests.stand_ins.driver.provider import captures, count

pytestmark = pytest.mark.slow

CPU, CUDA = Target.CPU, Target.CUDA
EVERY = [CPU, CUDA, RTX]
# By checkpoint: its targets, its precision, and whether it gets engines.
BUILDS = {
    "gptq": (EVERY, "fp16", True),
    "gptq-8": (EVERY, "fp32", False),
    "awq": (EVERY, "fp32", False),
    "mixed": (EVERY, "fp16", True),
    "floats": ([CPU], "fp32", False),
    "nvfp4": ([CPU, RTX], "fp16", True),
    "nvfp4-weights": (EVERY, "fp16", True),
    "experts": (EVERY, "fp16", True),
    "modelopt-fp8": ([RTX], "fp16", True),
    "modelopt-int8": (EVERY, "fp32", False),
    "modelopt-awq": (EVERY, "fp32", False),
    "modelopt-nvfp4": ([CPU, RTX], "fp32", False),
}
ROUNDING_INPUTS = ("floats", "nvfp4", "modelopt-fp8", "modelopt-nvfp4")


@pytest.fixture
def written(kept):
    return written_by_tools(kept)


@pytest.fixture
def imported(kept, once):
    return lambda name: bundle_of(kept, once, name, *BUILDS[name])


def family_of(name):
    return "qwen3_5_moe" if name == "experts" else "qwen2_vl"


def exactly(built, target):
    return Executor(built, Placement.on(CpuCheckBackend(target)))


@pytest.mark.parametrize(
    "name", [name for name in BUILDS if "fp8" not in name and name != "floats"]
)
def test_the_logits_are_those_of_the_restored_weights(imported, written, name):
    built, family = imported(name), family_of(name)
    answer = answer_of(written / name / "restored", family)
    for target in [CPU] if name in ROUNDING_INPUTS else EVERY:  # the CPU leaves FP4's inputs whole
        error = distance_from(exactly(built, target), *answer)
        assert error < RELATIVE_TOLERANCES[built.manifest.precision], target
    fused = OrtBackend(CPU, uses_kernels=False)
    fused.rounds_inputs = False
    error = distance_from(Executor(built, Placement.on(fused)), *answer)
    assert error < RELATIVE_TOLERANCES[built.manifest.precision]
    # By default its kernels also round each input to 8 bits, which may choose another expert.
    if answer[1].margins_so_far.min() > TIE_MARGINS["bfloat16"]:
        assert distance_from(on_cpu(built, CPU), *answer) < TOLERANCES["int8"]


@pytest.mark.parametrize(
    ("name", "preset", "target"),
    [("floats", "FP8", CPU), ("modelopt-fp8", "FP8", RTX), ("modelopt-nvfp4", "NVFP4", RTX)],
)
def test_inputs_are_rounded_with_the_checkpoints_scales(
    kept, once, written, tmp_path, name, preset, target
):
    targets = BUILDS[name][0]
    folder = shutil.copytree(written / name / "restored", tmp_path / "restored")
    round_inputs(folder, preset, input_scales(written / name / "checkpoint"))
    built = bundle_of(kept, once, name, targets, "fp32", engines=False)
    assert usual_distance(exactly(built, target), folder) < RELATIVE_TOLERANCES["fp32"]


@pytest.mark.parametrize(
    ("name", "kind", "bits", "gpus"),
    [
        ("gptq", "Int4", 4.7, "SM80"),
        ("mixed", "Int4", 7, "SM80"),
        ("nvfp4-weights", "Int4", 10.3, "SM80"),
        ("modelopt-fp8", "FP8", 8.3, "SM89"),
        ("nvfp4", "FP4E2M1", 5, "SM120"),
    ],
)
def test_an_engine_keeps_the_weights_packed(imported, name, kind, bits, gpus):
    built = imported(name)
    decoder, tables = built.manifest.decoder, 2 * 320 * 256
    kernel_lists.check_any(built.manifest.tower)
    kernel_lists.check_any(decoder)
    (stage,) = decoder.targets[RTX]
    in_layers = decoder.export.quantization.parameters - tables
    assert 8 * (stage.engine.weights_bytes - 2 * tables) / in_layers < bits
    assert stage.engine.gpu.startswith(gpus)
    for kernels in kernel_lists.kernels_by_profile(decoder).values():
        reading = [k for k in kernels if kind in {c.dtype for c in k.operands("Constants")}]
        assert len(reading) >= 8
        assert {each.kind for each in reading} <= {"gemm", "runtime_fusion"}


def test_zero_points_lose_nothing_to_bf16(kept, once, written):
    """The build checks these graphs in fp32, so it would notice an offset rounded to bf16."""
    built = bundle_of(kept, once, "awq", [CUDA, RTX], "bf16", engines=False)
    error = distance_from(on_cpu(built, RTX), *answer_of(written / "awq/restored"))
    assert error < RELATIVE_TOLERANCES["bf16"]


def test_an_engine_keeps_routed_experts_packed(imported):
    decoder = imported("experts").manifest.decoder
    kernel_lists.check_any(decoder)
    assert decoder.export.quantization.block == 32


@pytest.mark.parametrize("name", ["mixed", "modelopt-int8", "experts"])
def test_primitive_graphs_hold_all_of_int8s_range_in_halves(imported, written, tmp_path, name):
    options = BuildOptions([RTX], lowering=Lowering.PRIMITIVE, stages=2, engines=False)
    built, _ = rebuild(imported(name).folder, tmp_path / "new", options, print)
    for stage in built.manifest.decoder.targets[RTX]:
        restoring = [n for n in ir.load(built.file(stage.graph)).graph if "Dequant" in n.op_type]
        assert {(n.inputs[0].dtype.name, len(n.inputs)) for n in restoring} == {("INT4", 2)}
    error = distance_from(
        on_cpu(built, RTX), *answer_of(written / name / "restored", family_of(name))
    )
    assert error < RELATIVE_TOLERANCES[built.manifest.precision]


@pytest.mark.parametrize("name", ["gptq", "gptq-8", "mixed", "modelopt-awq", "modelopt-nvfp4"])
def test_the_cpu_restores_no_matrix(imported, tmp_path, name):
    built = imported(name)
    options = OrtBackend(CPU).session_options(built, built.manifest.decoder)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(built.file("decoder.cpu.onnx"), options)
    ops = [node.op_type for node in ir.load(tmp_path / "optimised.onnx").graph]
    assert ops.count("MatMulNBits") >= 8
    assert "DequantizeLinear" not in ops


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("gptq", None),
        ("experts", None),
        ("mixed", "8 bits with zero points"),
        ("nvfp4-weights", "groups of 16"),
    ],
)
def test_no_step_on_cuda_restores_a_matrix(provider, imported, tmp_path, name, refused):  # noqa: F811
    bundles, larger = [imported(name)], partial(relowered, imported(name), tmp_path / "new", 8)
    if refused:
        with pytest.raises(MMExportError, match=f"which has {refused}: use --max-batch 4"):
            larger()
    else:
        bundles.append(larger())
    for built, report in zip(bundles, run_well(provider, *bundles, only="decoder"), strict=True):
        assert_captured(built, report)
        for calls in captures(report["prepare"]):
            assert not count(calls, RESTORING)
            assert count(calls, *INTEGER_MATMULS) >= 8


def test_the_manifest_records_the_format_and_the_block_in_format_2(imported):
    for name, scheme, block, origin in [
        ("gptq", "int4", 128, "GPTQ"),
        ("mixed", "int4", 32, "compressed-tensors"),
        ("modelopt-nvfp4", "nvfp4", 16, "ModelOpt"),
    ]:
        manifest = imported(name).manifest
        own = manifest.decoder.export.quantization
        assert (own.scheme, own.block, own.imported) == (scheme, block, origin)
        assert (manifest.format_version, manifest.quality) == (2, None)
        assert manifest.tower.scheme == ("int4" if name == "mixed" else "none")
    notes = str(imported("modelopt-fp8").manifest.decoder.export.quantization)
    assert "scales are rounded to fp16; its KV cache is fp16" in notes


def test_verify_compares_an_import_as_closely_as_an_unquantised_bundle(imported, written):
    built, turns = imported("awq"), read_messages(conversations("qwen2_vl")[1])
    source = built.manifest.source.model_copy(update={"model": str(written / "awq/checkpoint")})
    checks = {each.subject: each for each in compare(built, source, turns, 2, [RTX])}
    logits = checks["logits, tensorrt-rtx graph on the CPU"]
    assert (logits.verdict, logits.detail[-17:]) == (Verdict.PASSED, "tolerance 1.0e-03")


def test_a_plain_tower_can_be_quantised_beside_an_imported_decoder(imported, written, tmp_path):
    with short_answers():
        built = built_from(written / "awq/checkpoint", tmp_path / "a", [CPU], tower=Scheme.INT8)
    manifest, alone = built.manifest, imported("awq").manifest
    assert (manifest.tower.scheme, manifest.tower.is_imported) == ("int8", False)
    assert manifest.digests["decoder.weights"] == alone.digests["decoder.weights"]
    assert 0 < manifest.quality.rows_error < 0.05


def test_an_adapter_is_merged_only_into_restored_weights(written, tmp_path):
    restored = written / "awq/restored"
    model = transformers.AutoModelForMultimodalLM.from_pretrained(restored, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(restored, tmp_path / "merged")
    model.merge_and_unload().save_pretrained(merged)
    make = partial(built_from, written / "awq/checkpoint", loras=[str(tmp_path / "adapter")])
    with pytest.raises(
        MMExportError, match=r"changes \S+v_proj, which is quantised.*quantize none"
    ):
        make(tmp_path / "bundle", [CPU])
    built = make(tmp_path / "bundle", [CPU], decoder=Scheme.NONE)
    assert not built.manifest.is_quantized
    assert distance_from(on_cpu(built, CPU), *answer_of(merged)) < RELATIVE_TOLERANCES["fp32"]


@pytest.mark.parametrize(
    ("name", "target", "wanted", "message"),
    [
        ("gptq", CPU, {"decoder": Scheme.INT8}, r"\(GPTQ, int4\), and --quantize int8 would round"),
        ("mixed", CPU, {"tower": Scheme.INT8}, "--tower-quantize int8 would round it twice"),
        ("floats", RTX, {}, "FP8 weights with a scale for each block"),
        ("modelopt-fp8", CUDA, {}, "slower than fp16: use --quantize none"),
        ("nvfp4", CUDA, {}, "the cuda target has no FP4 kernel"),
        ("experts-fp8", CPU, {}, "routed experts at .*experts.0.gate_proj.* cannot be kept"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_any_work(
    written, tmp_path, name, target, wanted, message
):
    with pytest.raises(MMExportError, match=message):
        built_from(written / name / "checkpoint", tmp_path / "bundle", [target], **wanted)
    assert not list(tmp_path.iterdir())


def test_fp8_blocks_get_no_engine_from_a_bundle_either(imported, tmp_path):
    with pytest.raises(
        MMExportError, match="the decoder has FP8 weights with a scale for each block"
    ):
        rebuild(imported("floats").folder, tmp_path / "new", BuildOptions([RTX]), print)


def test_scales_that_fp16_cannot_hold_are_refused(written, tmp_path):
    folder = copy_of(written / "modelopt-awq/checkpoint", tmp_path)
    merge_shards(folder, lambda t: t["model.layers.0.mlp.down_proj.weight_scale"].mul_(1e-5))
    with pytest.raises(MMExportError, match=r"scales of \S+down_proj, .* leave fp16's range"):
        built_from(folder, tmp_path / "bundle", [CPU], "fp16")
