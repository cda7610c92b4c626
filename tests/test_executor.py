"""The TensorRT and CUDA executors, against the stand-ins."""

import gc

import numpy as np
import pytest
from cuda.bindings.runtime import cudaMemcpyKind

from mmexport import MMExportError, Pipeline
from mmexport.runtime.backends.cuda import CudaMemory
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.messages import read_messages
from tests import source_model
from tests.executions import Execution
from tests.stand_ins import tensorrt_runtime
from tests.stand_ins.cuda_runtime import CudaRuntime, Status
from tests.support import CAT, ask, copy_of, overwrite_weight

RTX = Execution(Target.TENSORRT_RTX, "fp16", "stand-in")
CUDA = Execution(Target.CUDA, "fp16", "stand-in")


@pytest.fixture
def built(bundle):
    """Asked for before the stand-ins are in place, since a build checks on what it finds."""
    return bundle("qwen2_vl", "fp16")


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx"])
def test_the_fastest_target_is_chosen_and_answers(
    built, stand_in_gpu, checkpoint, tmp_path, target
):
    folder = copy_of(built.folder, tmp_path)
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"tensorrt-rtx":', f'"{target}":'))
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    pipeline = Pipeline(folder)
    messages = ask("Describe the picture.", CAT)
    expected = source_model.answer(
        checkpoint("qwen2_vl"), ask("Describe the picture.", str(CAT)), 5
    )
    assert pipeline.target == target
    assert pipeline.generate(messages, max_new_tokens=5).token_ids == expected.token_ids


@pytest.mark.parametrize("execution", [RTX, CUDA])
def test_rows_and_cache_stay_on_the_device(built, load, stand_in_gpu, execution):
    model = load("qwen2_vl", execution)
    device = stand_in_gpu.device

    def traffic(work):
        before, allocations = dict(device.bytes_moved), set(device.allocations)
        work()
        moved = {kind: count - before[kind] for kind, count in device.bytes_moved.items()}
        return moved, set(device.allocations) - allocations

    steps = []
    for text in ("", "~" * 600):
        prompt = model.prompter(read_messages(ask(text, CAT)))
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
    for tokens in (1, most):
        runner.bind("encode", {"items": 1, "patches": 4 * tokens, "tokens": tokens}, {})
        (rows,) = runner.memory.read(
            runner.run("encode", {"pixels": 0.5, "angles": 0})["media_rows"]
        )
        assert rows.shape == (1, tokens, 96)
        assert np.isfinite(rows).all()
    sizes = {"items": 1, "patches": 4 * most + 4, "tokens": most + 1}
    larger = {
        name: runner.memory.allocate(port.shape_at(sizes), port.dtype)
        for name, port in runner.ports.items()
    }
    with pytest.raises(MMExportError, match="of pixels is outside the encode profile"):
        runner.bind("encode", sizes, larger)


def test_an_output_buffer_of_the_wrong_size_is_refused(built, load):
    runner = load("qwen2_vl", RTX).tower.runner
    with pytest.raises(MMExportError, match=r"media_rows has shape \(1, 4, 96\)"):
        runner.bind("encode", {"items": 1, "patches": 16, "tokens": 3}, {})


@pytest.mark.parametrize(
    ("owner", "method", "result", "message"),
    [
        ("ICudaEngine", "create_execution_context", None, "no execution context"),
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
        "cudaMalloc",
        "cudaMemsetAsync",
        "cudaMemcpyAsync",
        "cudaStreamSynchronize",
    ],
)
def test_every_cuda_status_is_checked(built, load, monkeypatch, function):
    monkeypatch.setattr(CudaRuntime, function, lambda *_: (Status.cudaErrorIllegalAddress,))
    with pytest.raises(MMExportError, match=f"{function} failed with cudaErrorIllegalAddress"):
        load("qwen2_vl", RTX)


def test_running_out_of_gpu_memory_names_the_limits(stand_in_gpu):
    stand_in_gpu.device.capacity = 1000
    with pytest.raises(MMExportError, match=r"4,096 bytes.*--max-context"):
        CudaMemory().allocate((1024,), np.float32)


def test_an_engine_from_elsewhere_gives_both_versions_and_the_command(built, stand_in_gpu):
    version = built.manifest.tower.stages[0].targets[Target.TENSORRT_RTX].engine.builder_version
    command = (
        "mmexport build .* --dtype fp16 --max-context 700 --max-batch 3 .*--target tensorrt-rtx"
    )
    with pytest.raises(MMExportError, match=f"0.0-stand-in.*{version}.*{command}"):
        Pipeline(built.folder)


def test_a_gpu_that_fails_the_probes_does_not_answer(built, stand_in_gpu, tmp_path):
    folder = copy_of(built.folder, tmp_path)
    overwrite_weight(folder, "decoder", "layers.1.self_attn.o_proj", lambda values: -values)
    stand_in_gpu.accept_engines_of(Bundle.open(folder))
    with pytest.raises(MMExportError, match=r"wrong results on this GPU.*decoder probe"):
        Pipeline(folder)


def test_device_memory_is_returned(built, stand_in_gpu):
    stand_in_gpu.accept_engines_of(built)
    pipeline = Pipeline(built.folder)
    counts = []
    for _ in range(3):
        pipeline.generate(ask("", CAT), max_new_tokens=2)
        counts.append(len(stand_in_gpu.device.allocations))
    assert len(set(counts)) == 1
    del pipeline
    gc.collect()
    assert not stand_in_gpu.device.allocations
