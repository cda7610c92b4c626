"""What a build does for the GPU at hand: its flags, its stages, its profiles and its refusals."""

import sys

import pytest

from mmexport import Pipeline
from mmexport.export.engines import builder
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.plan import stages
from mmexport.export.rebuild import rebuild
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError, ShortageError
from tests.helpers import source_model
from tests.helpers.support import ask, copy_of, overwrite_weight

pytestmark = pytest.mark.slow

TENSORRT, RTX = Target.TENSORRT, Target.TENSORRT_RTX
FLAGS = "-peep:fc_h_fusion=off -peep:match_dual_gemm=off"


@pytest.fixture
def folder(bundle, tmp_path):
    return copy_of(bundle("qwen2_vl", "fp16").folder, tmp_path)


@pytest.fixture
def gpu(folder, stand_in_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_CACHE_PATH", str(tmp_path / "cache"))
    stand_in_gpu.install_tensorrt("11.1.0", tmp_path)
    return stand_in_gpu


@pytest.fixture
def failing_builder(monkeypatch):
    """The environment of each run, which ends as if the GPU were full."""
    environments = []

    def run(command, env, **_):
        environments.append(env)
        log = (
            "[W] Tactic Device request: 9MB\n[E] Error Code 2: OutOfMemory (no further information)"
        )
        return builder.subprocess.CompletedProcess(command, 1, log)

    monkeypatch.setattr(builder.subprocess, "run", run)
    return environments


def build_for(target, folder, progress=print, **options):
    return rebuild(folder, None, BuildOptions([target], **options), progress)[0]


@pytest.mark.parametrize(
    ("capability", "own", "flags"),
    [((11, 0), None, FLAGS), ((10, 0), "-x", f"{FLAGS} -x"), ((9, 0), None, None)],
)
def test_from_blackwell_on_faulty_fusions_are_off(
    folder, gpu, failing_builder, monkeypatch, capability, own, flags
):
    gpu.device.compute_capability = capability
    monkeypatch.setenv("__LUNOWUD", own) if own else monkeypatch.delenv("__LUNOWUD", False)
    with pytest.raises(ShortageError, match=r"OutOfMemory.*raise --stages"):
        build_for(TENSORRT, folder)
    assert failing_builder[0].get("__LUNOWUD") == flags


def test_a_failed_probe_names_those_flags(folder, stand_in_gpu):
    overwrite_weight(folder, "decoder", "layers.1.self_attn.o_proj", lambda values: -values)
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    with pytest.raises(MMExportError, match=f"wrong results.*__LUNOWUD='{FLAGS}'"):
        Pipeline(folder)


@pytest.mark.parametrize(
    ("is_integrated", "ram_per_weight", "gpu_per_weight", "is_cut"),
    [(False, 3.2, 9, False), (True, 3.2, 9, True), (False, 3.0, 9, True), (False, 9, 1.5, True)],
)
def test_stages_fit_a_builder_that_uses_the_gpu(
    folder, gpu, failing_builder, monkeypatch, is_integrated, ram_per_weight, gpu_per_weight, is_cut
):
    weights, said = Bundle.open(folder).manifest.decoder.dimensions.weights_bytes, []
    gpu.device.is_integrated = is_integrated
    gpu.device.capacity = round(gpu_per_weight * weights / 0.75)
    monkeypatch.setattr(stages, "total_memory", lambda: (3e9 + ram_per_weight * weights) / 0.75)
    with pytest.raises(ShortageError):
        build_for(TENSORRT, folder, said.append)
    assert any("the decoder is cut into 2 stages" in line for line in said) == is_cut


def test_a_lone_request_gets_kernels_that_were_timed_for_it(folder, gpu, checkpoint):
    built = build_for(TENSORRT, folder, limits=LimitOptions(2048, max_batch=16))
    (stage,) = built.manifest.decoder.targets[TENSORRT]
    assert stage.engine.weights_bytes < 1.1 * built.manifest.decoder.dimensions.weights_bytes
    gpu.accept_engines_of(built)
    pipeline = Pipeline(folder)
    expected = source_model.answer(checkpoint("qwen2_vl"), ask("Say."), 5).token_ids
    assert pipeline.generate(ask("Say."), max_new_tokens=5).token_ids == expected
    runner = pipeline._executor.decoder.runner
    for batch, window, usual in ((1, 128, 1), (1, 2048, 16), (4, 128, 16), (16, 2048, 16)):
        profile = runner.profiles[runner.profile_for("decode", batch=batch, window=window)]
        assert profile["batch"].opt == usual
        assert (profile["window"].min == 2048) == (window == 2048), "only that one makes no copy"


@pytest.mark.parametrize(("scheme", "targets"), [("int8", [RTX]), ("int4", [RTX]), ("int4", [])])
def test_turing_is_refused_quantised_engines_before_any_work(
    quantized, tmp_path, request, scheme, targets
):
    folder, said = copy_of(quantized("qwen2_vl", scheme).folder, tmp_path), []
    request.getfixturevalue("stand_in_gpu").device.compute_capability = (7, 5)
    with pytest.raises(MMExportError, match=r"SM80 or later, .* is SM75: .*without --quantize"):
        rebuild(folder, None, BuildOptions(targets), said.append)
    assert not said


def test_a_gpu_that_tensorrt_has_dropped_is_refused_before_any_work(folder, gpu):
    gpu.device.compute_capability, said = (7, 0), []
    with pytest.raises(MMExportError, match="engines need SM75 or later"):
        build_for(TENSORRT, folder, said.append)
    assert not said


def test_a_target_is_judged_on_the_gpu_that_will_run_it(folder, stand_in_gpu):
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    stand_in_gpu.device.other_capabilities = {0: (9, 0)}
    assert [Pipeline(folder, devices=[each]).target for each in (0, 1)] == ["cuda", RTX]
    assert build_for(RTX, folder, devices=[1]).manifest.devices == (1,)
    stand_in_gpu.device.other_capabilities = {1: (9, 0)}
    assert Pipeline(folder).target == "cuda"


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (8, 7)])
def test_tensorrt_rtx_is_passed_over_on_a_gpu_that_it_does_not_support(
    folder, stand_in_gpu, monkeypatch, capability
):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    stand_in_gpu.device.compute_capability = capability
    assert Pipeline(folder).target == "cuda"
    with pytest.raises(MMExportError, match=r"supports only SM75, .*use --target tensorrt or cuda"):
        Pipeline(folder, target=RTX)
