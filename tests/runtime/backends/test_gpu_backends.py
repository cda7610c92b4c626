"""The TensorRT and CUDA executors, against the stand-ins."""

import gc
import logging
import sys

import numpy as np
import pytest
from cuda.bindings.runtime import cudaMemcpyKind

from mmexport import MMExportError, Pipeline
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.inputs.messages import read_messages
from tests.helpers import source_model
from tests.helpers.executions import Execution
from tests.helpers.support import CAT, ask, copy_of, overwrite_weight
from tests.stand_ins import tensorrt_runtime
from tests.stand_ins.cuda_runtime import CudaRuntime, Status

pytestmark = pytest.mark.slow

RTX = Execution(Target.TENSORRT_RTX, "fp16", "stand-in")
CUDA = Execution(Target.CUDA, "fp16", "stand-in")


@pytest.fixture
def built(bundle):
    """Asked for before the stand-ins are in place, since a build checks on what it finds."""
    return bundle("qwen2_vl", "fp16")


def test_the_fastest_target_is_chosen_and_answers(built, stand_in_gpu, checkpoint):
    stand_in_gpu.accept_engines_of(built)
    pipeline = Pipeline(built.folder)
    messages = ask("Describe the picture.", CAT)
    expected = source_model.answer(
        checkpoint("qwen2_vl"), ask("Describe the picture.", str(CAT)), 5
    )
    assert pipeline.target == "tensorrt-rtx"
    assert pipeline.generate(messages, max_new_tokens=5).token_ids == expected.token_ids


@pytest.mark.parametrize("execution", [RTX, CUDA])
def test_rows_and_cache_stay_on_the_device(built, load, stand_in_gpu, execution):
    model = load("qwen2_vl", execution)
    device = stand_in_gpu.device

    def traffic(work):
        before, allocations = dict(device.bytes_moved), set(device.allocations)
        work()
        model.decoder.runner.last_memory.synchronize()
        moved = {kind: count - before[kind] for kind, count in device.bytes_moved.items()}
        return moved, set(device.allocations) - allocations

    model.prepare()
    steps = []
    for text in ("", "~" * 600):
        prompt = model.prompt_builder(read_messages(ask(text, CAT)))
        moved, _ = traffic(lambda p=prompt: model.decoder.prefill(p, model.tower.encode(p.media)))
        assert moved[cudaMemcpyKind.cudaMemcpyDeviceToHost] < 600  # 64 candidates and two flags
        steps.append(traffic(lambda: model.decoder.decode([5])))
        model.decoder.release(0)
    (short, short_allocations), (long, long_allocations) = steps
    assert short == long
    assert sum(long.values()) < 700
    assert not short_allocations | long_allocations


def test_profile_bounds_hold_and_one_more_is_refused(built, load):
    runner = load("qwen2_vl", RTX).tower.runner
    most = runner.component.profiles["encode"]["tokens"].max
    binding = runner.binding("encode")
    for tokens in (1, most):
        binding.bind({"items": 1, "patches": 4 * tokens, "tokens": tokens}, {})
        rows = binding.run({"pixels": 0.5, "angles": 0})["media_rows"].read()
        assert rows.shape == (1, tokens, 96)
        assert np.isfinite(rows).all()
    sizes = {"items": 1, "patches": 4 * most + 4, "tokens": most + 1}
    larger = {
        name: runner.last_memory.allocate(port.shape_at(sizes), port.dtype)
        for name, port in runner.ports.items()
    }
    with pytest.raises(MMExportError, match="of pixels is outside the encode profile"):
        binding.bind(sizes, larger)


@pytest.mark.parametrize(("profile", "axis"), [("prefill", "sequence"), ("decode", "batch")])
def test_the_decoders_profiles_hold_at_their_bounds_and_no_further(built, load, profile, axis):
    runner = load("qwen2_vl", RTX).decoder.runner
    bounds = runner.component.profiles[profile]

    def bind(size):
        sizes = {name: each.min for name, each in bounds.items()} | {axis: size}
        given = {
            name: runner.last_memory.allocate(port.shape_at(sizes), port.dtype)
            for name, port in runner.ports.items()
        }
        runner.binding(profile).bind(sizes, given)

    bind(bounds[axis].min)
    bind(bounds[axis].max)
    with pytest.raises(MMExportError, match=f"is outside the {profile} profile"):
        bind(bounds[axis].max + 1)


def test_an_output_buffer_of_the_wrong_size_is_refused(built, load):
    runner = load("qwen2_vl", RTX).tower.runner
    with pytest.raises(MMExportError, match=r"media_rows has shape \(1, 4, 96\)"):
        runner.binding("encode").bind({"items": 1, "patches": 16, "tokens": 3}, {})


@pytest.mark.parametrize(
    ("owner", "method", "result", "message"),
    [
        ("RtxEngine", "create_execution_context", None, "no execution context"),
        ("ICudaEngine", "get_tensor_dtype", tensorrt_runtime.DataType.BF16, "not the manifest's"),
        ("ICudaEngine", "get_tensor_location", tensorrt_runtime.TensorLocation.HOST, "host memory"),
        ("IExecutionContext", "set_optimization_profile_async", False, "could not be selected"),
        ("IExecutionContext", "set_input_shape", False, "outside the encode profile"),
        ("IExecutionContext", "set_tensor_address", False, "was refused"),
        ("IExecutionContext", "execute_async_v3", False, "could not be queued"),
    ],
)
def test_every_tensorrt_result_is_checked(built, load, monkeypatch, owner, method, result, message):
    monkeypatch.setattr(getattr(tensorrt_runtime, owner), method, lambda *_: result)
    with pytest.raises(MMExportError, match=f"failed in tower: .*{message}"):
        load("qwen2_vl", RTX)


@pytest.mark.parametrize(
    "function",
    [
        "cudaStreamCreateWithFlags",
        "cudaEventCreateWithFlags",
        "cudaGetDevice",
        "cudaGraphLaunch",
        "cudaHostAlloc",
        "cudaMalloc",
        "cudaMemsetAsync",
        "cudaMemcpyAsync",
        "cudaStreamSynchronize",
    ],
)
def test_every_cuda_status_is_checked(built, load, monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(CudaRuntime, function, lambda *_: (Status.cudaErrorIllegalAddress,))
        with pytest.raises(MMExportError, match=f"{function} failed with cudaErrorIllegalAdd") as _:
            load("qwen2_vl", RTX)


def test_running_out_of_gpu_memory_names_the_limits(stand_in_gpu):
    stand_in_gpu.device.capacity = 1000
    with pytest.raises(MMExportError, match=r"4,096 bytes.*--max-context"):
        CudaMemory().allocate((1024,), np.float32)


@pytest.mark.parametrize(
    ("version", "capability", "here"),
    [("1.9.0", (8, 9), r"1\.9\.0 on Stand-in GPU"), (None, (7, 5), r"Stand-in GPU \(SM75\)")],
)
def test_an_engine_from_elsewhere_gives_both_sides_and_the_command(
    built, stand_in_gpu, version, capability, here
):
    stand_in_gpu.accept_engines_of(built)
    builder = built.manifest.tower.targets[RTX.target][0].engine.builder_version
    sys.modules["tensorrt_rtx"].__version__ = version or builder
    stand_in_gpu.device.compute_capability = capability
    message = f"{builder} for SM80, SM86, .*SM121.*{here}.*build '.*' --target tensorrt-rtx$"
    with pytest.raises(MMExportError, match=message):
        Pipeline(built.folder)


def test_an_engine_that_tensorrt_refuses_is_named(built, stand_in_gpu):
    with pytest.raises(MMExportError, match=r"tower.tensorrt-rtx.engine.*cannot be loaded"):
        Pipeline(built.folder)


def test_probes_and_kernels_are_remembered_for_one_gpu_and_one_bundle(
    built, stand_in_gpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRT_CACHE_PATH", str(tmp_path / "cache"))
    folder, calls = copy_of(built.folder, tmp_path), stand_in_gpu.device.calls
    stand_in_gpu.accept_engines_of(Bundle.open(folder))

    def work_of_loading(**options):
        calls.clear()
        pipeline = Pipeline(folder, **options)
        replayed = calls["launch"]
        pipeline.generate(ask("", CAT), max_new_tokens=2)
        return replayed, calls["compile"]

    assert work_of_loading() == (2, 2)  # the decode and verify probes each replay a captured graph
    assert work_of_loading() == (0, 0)
    assert work_of_loading(devices=[1]) == (2, 0)
    with monkeypatch.context() as patch:
        patch.setenv("TRT_CACHE_ENABLED", "0")
        assert work_of_loading() == (2, 2)
    overwrite_weight(folder, "decoder", "layers.1.self_attn.o_proj", lambda values: -values)
    for _ in range(2):
        with pytest.raises(MMExportError, match="wrong results on this GPU"):
            Pipeline(folder)


@pytest.mark.parametrize("use", ["verify", "decode"])
def test_a_fault_in_decoding_alone_fails_the_probe(built, load, monkeypatch, use):
    broken = [*built.manifest.decoder.profiles].index(use)
    execute = tensorrt_runtime.IExecutionContext.execute_async_v3
    monkeypatch.setattr(
        tensorrt_runtime.IExecutionContext,
        "execute_async_v3",
        lambda self, stream: self._profile == broken or execute(self, stream),
    )
    with pytest.raises(MMExportError, match=rf"wrong results.* in {use}"):
        load("qwen2_vl", RTX)


@pytest.mark.parametrize(("layer", "stage"), [(0, "decoder.0"), (2, "decoder.1")])
def test_a_failed_probe_names_the_stage(variant, tmp_path, request, layer, stage):
    folder = copy_of(variant("qwen2_vl", "fp16", "staged").folder, tmp_path)
    overwrite_weight(folder, "decoder", f"layers.{layer}.self_attn.o_proj", lambda values: -values)
    request.getfixturevalue("stand_in_gpu").accept_engines_of(Bundle.open(folder))
    with pytest.raises(MMExportError, match=f"in prefill, from {stage} on"):
        Pipeline(folder)


def test_each_batch_size_is_captured_once_and_then_only_launched(built, load, stand_in_gpu):
    model, calls = load("qwen2_vl", RTX), stand_in_gpu.device.calls
    prompt, captures = model.prompt_builder(read_messages(ask("Say."))), []
    for batch in (1, 2, 3, 2, 1):
        while len(model.decoder._slots) < batch:
            model.decoder.prefill(prompt, None)
        while len(model.decoder._slots) > batch:
            model.decoder.release(0)
        calls.clear()
        model.decoder.decode([5] * batch)
        captures.append(calls["instantiate"])
        calls.clear()
        model.decoder.decode([6] * batch)
        assert calls == {"launch": 1, "synchronize": 1}
    assert captures == [1, 1, 1, 0, 0]


def test_a_step_that_cannot_be_captured_runs_directly_and_says_so(
    built, load, stand_in_gpu, checkpoint, monkeypatch
):
    execute, warnings = tensorrt_runtime.IExecutionContext.execute_async_v3, []

    def never_warm(self, stream):
        self._warm_shapes = None
        return execute(self, stream)

    monkeypatch.setattr(tensorrt_runtime.IExecutionContext, "execute_async_v3", never_warm)
    monkeypatch.setattr(logging.getLogger("mmexport"), "warning", lambda *a: warnings.append(a[0]))
    stand_in_gpu.accept_engines_of(built)
    expected = source_model.answer(checkpoint("qwen2_vl"), ask("Say."), 5).token_ids
    assert Pipeline(built.folder).generate(ask("Say."), max_new_tokens=5).token_ids == expected
    assert "without CUDA graphs" in warnings[0]
    assert not stand_in_gpu.device.graphs


def test_non_finite_output_names_the_component_and_spoils_no_later_answer(variant, request):
    built = variant("qwen2_vl", "fp16", "primitive")
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    pipeline = Pipeline(built.folder)
    expected = pipeline.generate(ask("Say."), max_new_tokens=5).token_ids
    pipeline._executor.decoder.cache.prefilling(0, 1, 1).tensors(0)["past_value.0"].fill(np.nan)
    with pytest.raises(MMExportError, match="the decoder produced NaN"):
        pipeline.generate(ask("Say."), max_new_tokens=5)
    assert pipeline.generate(ask("Say."), max_new_tokens=5).token_ids == expected


def test_a_gpu_that_fails_the_probes_does_not_answer(built, stand_in_gpu, tmp_path):
    folder = copy_of(built.folder, tmp_path)
    overwrite_weight(folder, "decoder", "layers.1.self_attn.o_proj", lambda values: -values)
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    with pytest.raises(MMExportError, match=r"wrong results on this GPU.*decoder probe"):
        Pipeline(folder)


def test_device_memory_is_returned(built, stand_in_gpu):
    stand_in_gpu.accept_engines_of(built)
    pipeline = Pipeline(built.folder)
    counts, loop = [], pipeline._executor.loop
    for _ in range(4):
        pipeline.generate(ask("", CAT), max_new_tokens=2)
        loop.call(gc.collect)  # once the last step has returned
        counts.append(len(stand_in_gpu.device.allocations))
    assert len(set(counts[1:])) == 1
    del pipeline, loop
    gc.collect()
    device = stand_in_gpu.device
    assert not (device.allocations | device.pinned | device.graphs | device.streams | device.events)
