"""What ONNX Runtime's real CUDA provider does with our graphs, over stand-in CUDA libraries."""

import shutil

import pytest

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.bundle.memory_estimate import needs_of
from mmexport.runtime.enums import Precision, Scheme, Target
from tests.helpers import checkpoints
from tests.helpers.coverage import is_covered
from tests.helpers.cuda_bundles import lowered_as_released, relowered
from tests.helpers.executions import PRECISIONS
from tests.helpers.families import FAMILIES
from tests.helpers.support import required
from tests.stand_ins.driver.provider import WHEEL, Provider, captures, count, sizes

pytestmark = pytest.mark.slow

SHAPE_ARITHMETIC = {"Add", "Cast", "Concat", "Div", "Mul", "Reshape", "Slice", "Squeeze"}
FLASH, EFFICIENT = "flash_fwd", "attention_kernel_batched"
FUSED = "flash_fwd_kernel", "flash_fwd_splitkv_kernel", EFFICIENT, "kernel_mha"  # the last is XQA
RESTORING = "Dequantize"
INTEGER_MATMULS = "MatMulFloat", "GemmFpAIntB", "fpA_intB_gemv"
ONE_REPLAY = ["replay", "wait 0"]


@pytest.fixture(scope="session")
def provider(once):
    required(WHEEL, "make test installs onnxruntime-gpu")
    return Provider(once("cuda libraries", lambda folder: Provider(folder).build()))


@pytest.fixture(scope="session")
def wide(once):
    """Qwen2-VL's tower at its published width and limit, and a decoder that needs no padding."""
    rope = {"rope_type": "default", "rope_theta": 50, "mrope_section": [8, 12, 12]}
    text = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 1, "vocab_size": 20032, "rope_parameters": rope}
    vision = {"embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4}

    def make(folder):
        source = checkpoints.qwen2_vl(folder / "source", text, vision, max_pixels=16384 * 28 * 28)
        wanted = QuantizationOptions(Scheme.INT8, tower=Scheme.NONE)
        limits = LimitOptions(18432, max_batch=8)
        options = BuildOptions([Target.CUDA], Precision.FP16, limits, quantization=wanted)
        build(Source(model=str(source)), folder / "bundle", options, print)

    return Bundle.open(once("wide tower", make) / "bundle")


def layers_of(component):
    """Those with attention."""
    return len(component.dimensions.layer_bytes) - len(component.state_ports) // 2


def run_well(provider, *bundles, **options):
    reports = provider.run(*({"folder": each.folder, **options} for each in bundles))
    assert [(each["error"], each["warnings"]) for each in reports] == [(None, [])] * len(bundles)
    return reports


def assert_on_device(built, report):
    assert set(report["on_cpu"]) <= SHAPE_ARITHMETIC
    for component in built.manifest.components:
        calls = report[component.name]
        assert not count(calls, "upload", "download", "stray"), component.name
        assert count(calls, *FUSED) == layers_of(component), component.name


def assert_captured(built, report):
    """A graph copies the step's inputs and four results, and the least window no cache."""
    _, heads, _, dim = built.manifest.decoder.cache_ports[0].shape
    assert report["step"] == ONE_REPLAY
    assert not count(report["prompts"], "free")  # the graphs hold addresses in the arena
    steps = captures(report["prepare"])
    assert max(sizes(steps[0], "copy"), default=0) < heads * 128 * dim * 2
    inputs = 6 + ("token_mask" in built.manifest.decoder.ports)
    for calls in steps:
        assert [len(sizes(calls, kind)) for kind in ("upload", "download")] == [inputs, 4]
        assert not count(calls, "wait", "allocate", "callback", "stray")
        assert count(calls, *FUSED) == layers_of(built.manifest.decoder)
        assert count(calls, "TopK")


@pytest.mark.parametrize("family", FAMILIES)
def test_only_shapes_are_on_the_cpu_and_attention_is_fused_and_a_step_is_one_launch(
    provider, bundle, family
):
    bundles = [bundle(family, each) for each in PRECISIONS if is_covered(family, each)]
    for built, report in zip(bundles, run_well(provider, *bundles), strict=True):
        assert_on_device(built, report)
        if built.manifest.writes_text:
            assert_captured(built, report)
        if built.manifest.precision != Precision.FP32:  # only a window's mask rules flash out
            assert not count(report["decoder"], EFFICIENT)
            assert count(report["tower"], FLASH)


def test_a_step_of_several_stages_is_one_launch(provider, variant):
    built = variant("qwen2_vl", "fp16", "staged")
    (report,) = run_well(provider, built)
    assert_on_device(built, report)
    assert_captured(built, report)


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_no_gpu_plans_attention_for_each_length(provider, bundle, wide, capability):
    bundles = bundle("qwen2_5_vl", "bf16"), bundle("ming_image", "fp16"), wide
    reports = run_well(provider, *bundles, capability=capability)
    for built, report in zip(bundles, reports, strict=True):
        assert_on_device(built, report)
        assert not count(report["tower"] + report["decoder"], "cudnnBackend")


@pytest.mark.parametrize(
    ("scheme", "precision"),
    [("int8", "fp16"), ("w8a8", "fp16"), ("int4", "fp16"), ("int4", "bf16")],
)
def test_no_step_restores_a_matrix_at_any_batch(provider, quantized, tmp_path, scheme, precision):
    original = quantized("qwen2_vl", scheme, precision)
    bundles = [relowered(original, tmp_path / str(batch), batch) for batch in (1, 4, 5, 32)]
    for built, report in zip(bundles, run_well(provider, *bundles), strict=True):
        assert_on_device(built, report)
        assert_captured(built, report)
        assert not count(report["tower"] + report["prompts"], "QuantizeLinear")
        for calls in captures(report["prepare"]):
            assert not count(calls, RESTORING, "cublasGemm")
            assert count(calls, *INTEGER_MATMULS) == 4 * layers_of(built.manifest.decoder) + 1


def test_a_bias_restores_no_matrix_and_a_large_vocabulary_is_searched_by_groups(provider, wide):
    (report,) = run_well(provider, wide, only="decoder")
    assert_captured(wide, report)
    steps = captures(report["prepare"])
    assert len(steps) == 4 * 9  # batches, and windows from 128
    for calls in steps:
        assert not count(calls, RESTORING)
        assert count(calls, "TopK") == 2


def test_only_the_chosen_experts_are_computed(provider, bundle, quantized):
    bundles = [bundle("ming_image", precision) for precision in PRECISIONS]
    bundles += [quantized("ming_image", scheme) for scheme in ("int8", "int4", "w8a8")]
    for built, report in zip(bundles, run_well(provider, *bundles), strict=True):
        assert_on_device(built, report)
        routed = layers_of(built.manifest.decoder) - 1  # the first is dense
        assert count(report["decoder"], "MoeFCGemm") == 2 * routed


def test_a_towers_memory_does_not_grow_on_the_next_image_and_is_within_its_estimate(
    provider, wide, tmp_path
):
    for built in (wide, relowered(wide, tmp_path / "small", max_image_tokens=1280)):
        most = built.manifest.limits.max_image_tokens
        rising = [most * tenths // 10 for tenths in range(1, 11)]
        same, varied = provider.run(
            *({"folder": built.folder, "tokens": each} for each in ([most] * 3, rising * 2))
        )
        estimate = needs_of(built.manifest, built.manifest.tower, Target.CUDA)["activations"]
        assert len(set(same["held"])) == 1
        for report in (same, varied):
            assert estimate / 2 < report["held"][-1] <= estimate


def test_running_out_of_memory_names_the_limits(provider, wide):
    job = {"folder": wide.folder, "tokens": [16384]}
    loading, running = provider.run(job | {"capacity": 10**6}, job | {"capacity": 10**9})
    assert loading["error"].startswith("ONNX Runtime cannot load")
    assert running["error"].startswith("ONNX Runtime failed in tower")
    for report in (loading, running):
        assert "GPU 0 is out of memory" in report["error"]
        assert report["error"].endswith("--max-context, --max-batch or --max-image-tokens")


def test_a_missing_library_is_an_error_and_prints_nothing_on_stdout(provider, bundle, tmp_path):
    shutil.copytree(provider.libraries, tmp_path / "some", ignore=shutil.ignore_patterns("*blas*"))
    (report,) = Provider(tmp_path / "some").run({"folder": bundle("qwen2_vl", "fp16").folder})
    assert "could not start CUDAExecutionProvider" in report["error"]


def test_what_is_slow_or_impossible_on_turing_is_said(provider, bundle):
    names = ("qwen2_vl", "fp32"), ("qwen2_vl", "fp16"), ("qwen2_vl", "bf16"), ("ming_image", "fp16")
    fp32, fp16, bf16, routed = provider.run(
        *({"folder": bundle(*each).folder, "capability": 75} for each in names)
    )
    assert (fp32["warnings"], fp32["step"]) == ([], ONE_REPLAY)
    assert count(fp16["decoder"], "Ungroup")
    (warning,) = fp16["warnings"]
    assert "copies the whole cache in every step: lower --max-context" in warning
    assert not count(bf16["tower"] + bf16["decoder"], FLASH, EFFICIENT)
    assert ["no fused attention in bf16" in each for each in bf16["warnings"]] == [True, True]
    assert "its experts need SM80, and Stand-in GPU is SM75" in routed["error"]


def test_heads_that_no_fused_kernel_takes_are_warned_of(provider, tmp_path):
    source = Source(model=str(checkpoints.qwen2_vl(tmp_path / "in", vision={"embed_dim": 24})))
    options = BuildOptions([Target.CUDA], Precision.FP16, only_tower=True)
    built, _ = build(source, tmp_path / "out", options, print)
    (report,) = provider.run({"folder": built.folder, "only": "tower"})
    assert not count(report["tower"], FLASH, EFFICIENT)
    (warning,) = report["warnings"]
    assert "its attention is not fused, since its heads have 12 values" in warning


def test_a_released_graph_runs_without_capture_and_says_how_to_get_it(provider, bundle, tmp_path):
    built = lowered_as_released(bundle("qwen2_vl", "fp16"), tmp_path / "old")
    (report,) = provider.run({"folder": built.folder})
    assert report["error"] is None
    assert not captures(report["prepare"])
    assert count(report["step"], *FUSED) == layers_of(built.manifest.decoder)
    (warning,) = report["warnings"]
    assert warning.endswith(f"run {built.rebuild_command(Target.CUDA)}")
