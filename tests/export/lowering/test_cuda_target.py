"""The numbers of the `cuda` target's own forms, and what it refuses."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.export.plan.targets import settle_precision
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.selection import SelectedBackends
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.runners.tolerances import Verdict
from tests.helpers.cuda_bundles import lowered_as_released, relowered
from tests.helpers.executions import RELATIVE_TOLERANCES, RTX
from tests.helpers.families import conversations
from tests.helpers.running import (
    TOLERANCES,
    distance,
    distance_from_source,
    graph_of,
    on_cpu,
    outputs_of,
    prompt_of,
)

pytestmark = pytest.mark.slow

CUDA = Target.CUDA
ON_GPU = SelectedBackends(CUDA, CUDA, (0,))


@pytest.fixture
def gpu_with(request, monkeypatch):
    """Called once the bundles are built, since a build checks on what it finds."""

    def install(version=onnxruntime.__version__):
        monkeypatch.setattr(onnxruntime, "__version__", version)
        return request.getfixturevalue("stand_in_gpu").device

    return install


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen2_vl", "int8"), ("qwen2_5_vl", "int4"), ("idefics3", "int4"), ("cogvlm2", "int8")],
)
def test_packed_matrices_hold_the_portable_graphs_weights(
    quantized, tmp_path, family, scheme, batch
):
    """TensorRT-RTX's graph restores them with ONNX's own DequantizeLinear."""
    original = quantized(family, scheme)
    models = on_cpu(relowered(original, tmp_path / "new", batch), CUDA), on_cpu(original, RTX)
    prompt = prompt_of(models[0], conversations(family)[1])
    results = (outputs_of(model, prompt, [5, 6]) for model in models)
    assert distance(*results) < RELATIVE_TOLERANCES["fp16"]


def test_a_quantised_bundle_can_be_bf16(quantized, checkpoint, tmp_path):
    built = quantized("qwen2_vl", "int4", "bf16")
    assert distance_from_source(on_cpu(built, CUDA), checkpoint, "qwen2_vl") < TOLERANCES["int4"]
    _, checks = rebuild(built.folder, tmp_path / "new", BuildOptions([RTX], engines=False), print)
    assert [check.verdict for check in checks].count(Verdict.PASSED) == 2


def test_quantising_keeps_a_checkpoints_bf16(checkpoint, tmp_path):
    options = BuildOptions([CUDA], quantization=QuantizationOptions(Scheme.INT8), only_tower=True)
    built, _ = build(Source(model=str(checkpoint("qwen2_vl"))), tmp_path / "new", options, print)
    assert built.manifest.precision == Precision.BF16


def test_a_bf16_tower_pads_in_a_type_that_tritons_onnx_runtime_has(bundle):
    built = bundle("glm_asr", "bf16")
    pads = [node for node in graph_of(built, built.manifest.tower, CUDA) if node.op_type == "Pad"]
    sources = [node.inputs[0].producer() for node in pads]
    assert {(each.op_type, each.attributes.get_int("to")) for each in sources} == {
        ("Cast", ir.DataType.FLOAT)
    }


@pytest.mark.parametrize("family", ["qwen2_vl", "ming_image"])
def test_a_released_graph_answers_as_the_source_does(
    bundle, checkpoint, gpu_with, tmp_path, family
):
    """On Turing and Python 3.10's ONNX Runtime, where today's experts would be refused."""
    built = lowered_as_released(bundle(family, "fp16"), tmp_path / "old")
    device = gpu_with("1.23.2")
    device.compute_capability = (7, 5)
    error = distance_from_source(Executor.load_on(built, ON_GPU), checkpoint, family)
    assert error < RELATIVE_TOLERANCES["fp16"]
    assert not device.calls["instantiate"]


@pytest.mark.parametrize(
    ("version", "precision", "is_captured"),
    [("1.23.2", "fp16", False), ("1.26.0", "bf16", False), ("1.28.0", "bf16", True)],
)
def test_a_step_is_captured_only_where_no_op_is_on_the_host(
    bundle, checkpoint, gpu_with, version, precision, is_captured
):
    built, device = bundle("qwen2_vl", precision), gpu_with(version)
    error = distance_from_source(Executor.load_on(built, ON_GPU), checkpoint, "qwen2_vl")
    assert error < RELATIVE_TOLERANCES[precision]
    assert bool(device.calls["launch"]) == is_captured


@pytest.mark.parametrize(
    ("family", "precision", "version", "message"),
    [
        ("qwen2_vl", "bf16", "1.23.2", "it is bf16, and ONNX Runtime is 1.23.2: .* --dtype fp16"),
        ("qwen2_vl", "fp32", "1.23.2", "it is fp32, and ONNX Runtime is 1.23.2: .* --dtype fp16"),
        ("ming_image", "fp16", "1.26.0", "too old for its experts: use --target tensorrt or cpu"),
    ],
)
def test_what_an_old_onnx_runtime_cannot_run_is_refused_at_build_and_load(
    bundle, gpu_with, tmp_path, family, precision, version, message
):
    built, said = bundle(family, precision), []
    gpu_with(version)
    with pytest.raises(MMExportError, match=message):
        rebuild(built.folder, tmp_path / "new", BuildOptions([CUDA]), said.append)
    assert not said
    with pytest.raises(MMExportError, match=message):
        Executor.load_on(built, ON_GPU)


@pytest.mark.parametrize(("version", "precision"), [("1.23.2", "fp16"), ("1.26.0", "bf16")])
def test_the_default_dtype_is_one_that_onnx_runtime_has(gpu_with, version, precision):
    gpu_with(version)
    assert settle_precision([CUDA], None, Precision.BF16) == precision


@pytest.mark.parametrize(
    ("family", "changes", "version", "message"),
    [
        ("qwen2_vl", {"scheme": Scheme.FP8}, None, "slower than fp16: use --quantize int8 or int4"),
        ("qwen2_vl", {"precision": Precision.FP32}, None, "in fp32: use --max-batch 4, or --dtype"),
        ("qwen2_vl", {}, "1.26.0", "on ONNX Runtime 1.26.0: use --max-batch 1, or install"),
        ("ming_image", {"precision": Precision.FP32}, None, "experts have no fp32 kernel"),
    ],
)
def test_a_build_that_could_only_be_slower_than_fp16_is_refused_before_any_work(
    checkpoint, samples, gpu_with, tmp_path, family, changes, version, message
):
    source, said, changes = Source(model=str(checkpoint(family))), [], dict(changes)
    wanted = QuantizationOptions(changes.pop("scheme", Scheme.INT8), calibration=samples(family))
    limits = LimitOptions(max_batch=1 if family == "ming_image" else 5)
    options = BuildOptions([CUDA], Precision.FP16, limits, quantization=wanted)
    if version:
        gpu_with(version)
    with pytest.raises(MMExportError, match=message):
        build(source, tmp_path / "new", replace(options, **changes), said.append)
    assert said == [f"reading {source.model}"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_beyond_the_window_are_not_read(bundle, precision):
    model = on_cpu(bundle("qwen2_vl", precision), CUDA)
    prompt = prompt_of(model, conversations("qwen2_vl")[0])
    expected = outputs_of(model, prompt, [5, 6])
    tensors = model.decoder.cache.decoding(1, len(prompt) + 2).tensors(0)
    (window,) = tensors.pop("cache_rows").shape
    for tensor in tensors.values():
        rows = tensor.read()
        assert rows.shape[2] > window
        rows[:, :, window:] = np.nan
        tensor.fill(rows)
    np.testing.assert_array_equal(outputs_of(model, prompt, [5, 6]), expected)
