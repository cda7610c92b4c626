"""`--quantize nvfp4`: its rounding against compressed-tensors', its engines, and where it runs."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from mmexport import MMExportError
from mmexport.calibration.gptq import gptq
from mmexport.calibration.rounding import InputRounding, round_to_nearest
from mmexport.export.lowering.fp4 import quantize_inputs_in_tensorrt
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.fp4_emulation import emulate_fp4
from mmexport.runtime.backends.selection import SelectedBackends
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Lowering, Scheme, Target
from mmexport.runtime.executor.executor import Executor
from tests.helpers import kernel_lists, restored
from tests.helpers.executions import RELATIVE_TOLERANCES, RTX
from tests.helpers.families import short_answers
from tests.helpers.imported import built_from, rounded_by_compressed_tensors, usual_distance
from tests.helpers.running import on_cpu

FLOAT = ir.DataType.FLOAT


def uneven(*shape):
    """Blocks of very unlike sizes, of which one is all zeros."""
    torch.manual_seed(0)
    x = torch.randn(shape) * torch.logspace(-4, 1, shape[-1])
    x[..., 0, 16:32] = 0
    return x


def emulated(x, scale):
    source, constant = ir.val("x", FLOAT, x.shape), ir.tensor(scale.numpy(), name="scale")
    inputs = [source, ir.val("scale", const_value=constant)]
    outputs = [ir.val("y", FLOAT, x.shape)]
    node = ir.node("RoundToFP4", inputs, outputs=outputs, name="round")
    graph = ir.Graph(
        [source], outputs, nodes=[node], initializers=inputs[1:], opset_imports={"": 23}
    )
    model = ir.Model(graph, ir_version=11)
    quantize_inputs_in_tensorrt(model, FLOAT)
    emulate_fp4(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": x.numpy()})[0]


@pytest.mark.slow
@pytest.mark.parametrize("peak", [4, 400])  # the first clips, and the second loses small blocks
def test_torch_and_the_emulation_round_inputs_as_compressed_tensors_does(peak):
    x, scale = uneven(2, 9, 256), torch.tensor(peak / 6 / 448)
    expected = rounded_by_compressed_tensors(x, "NVFP4", scale)
    np.testing.assert_allclose(InputRounding("fp4", scale).rounded(x), expected, rtol=1e-6)
    np.testing.assert_allclose(emulated(x, scale), expected, rtol=1e-6)


@pytest.mark.slow
def test_weights_are_rounded_as_compressed_tensors_does_and_better_by_gptq():
    torch.manual_seed(0)
    weight, rows = torch.randn(128, 48), torch.randn(512, 16) @ torch.randn(16, 128)
    rows += torch.randn(512, 128)
    plain = round_to_nearest(weight, "fp4", torch.float16).dequantize(128)
    expected = rounded_by_compressed_tensors(weight.T[None], "NVFP4", weight.abs().max() / 6 / 448)
    np.testing.assert_allclose(plain, expected[0].T, rtol=1e-6)
    better = gptq(weight, rows.T @ rows, "fp4", torch.float16)
    assert (rows @ (better.dequantize(128) - weight)).norm() < (rows @ (plain - weight)).norm() / 2
    assert set(better.values.float().abs().unique().tolist()) == {0, 0.5, 1, 1.5, 2, 3, 4, 6}
    in_fp8 = (better.scales / better.global_scale).to(torch.float8_e4m3fn).float()
    assert torch.equal(in_fp8 * better.global_scale, better.scales)


@pytest.fixture
def nvfp4(checkpoint, samples, once):
    def get(precision):
        wanted = {"decoder": Scheme.NVFP4, "calibration": samples("qwen2_vl")}

        def make(folder):
            with short_answers():
                built_from(
                    checkpoint("qwen2_vl"), folder, [RTX], precision, precision != "fp32", **wanted
                )

        return Bundle.open(once(f"qwen2_vl-nvfp4-{precision}", make))

    return get


@pytest.mark.slow
def test_the_graph_equals_the_source_model_rounding_alike(nvfp4, tmp_path):
    built = nvfp4("fp32")
    restored.round_inputs(built, folder := restored.write_restored(built, tmp_path / "restored"))
    assert usual_distance(on_cpu(built, RTX), folder) < RELATIVE_TOLERANCES["fp32"]


@pytest.mark.slow
@pytest.mark.parametrize("lowering", Lowering)
def test_an_engine_multiplies_in_fp4_and_is_for_blackwell_alone(nvfp4, tmp_path, lowering):
    built, _ = rebuild(
        nvfp4("bf16").folder, tmp_path / "new", BuildOptions(lowering=lowering), print
    )
    tower, decoder = built.manifest.components
    assert (tower.scheme, decoder.scheme, built.manifest.format_version) == ("int8", "nvfp4", 2)
    assert built.manifest.quality.measured_on == "torch with the bundle's weights"
    kernel_lists.check_decoder(decoder)
    engine = decoder.targets[RTX][0].engine
    assert engine.gpu == "SM120, SM121"
    assert b"accelerators={sm120 " in built.file(engine.file).read_bytes()
    (note,) = decoder.export.quantization.notes
    for kernels in kernel_lists.kernels_by_profile(decoder).values():
        in_fp4 = [k for k in kernels if "FP4E2M1" in {c.dtype for c in k.operands("Constants")}]
        assert note == f"{12 - len(in_fp4)} of 12 matrices kept at 8 bits"
        assert all(k.kind == "gemm" and k.operands("Inputs")[0].dtype == "FP4E2M1" for k in in_fp4)


@pytest.mark.slow
def test_an_older_gpu_neither_builds_nor_loads_it(nvfp4, request, tmp_path):
    built = nvfp4("bf16")
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    message = "nvfp4 needs a GPU of SM100 or later, and Stand-in GPU is SM89"
    with pytest.raises(MMExportError, match=message):
        Executor.load_on(built, SelectedBackends(RTX, RTX, (0,)))
    with pytest.raises(MMExportError, match=message):
        rebuild(built.folder, tmp_path / "new", BuildOptions(), print)


@pytest.mark.parametrize(
    ("target", "has_samples", "message"),
    [
        (Target.CPU, True, "the cpu target has no FP4 kernel: use --quantize int8 or int4"),
        (Target.CUDA, True, "the cuda target has no FP4 kernel"),
        (RTX, False, "nvfp4 sets its scales from samples"),
    ],
)
def test_other_targets_refuse_it_and_it_needs_samples(
    checkpoint, tmp_path, target, has_samples, message
):
    wanted = {"decoder": Scheme.NVFP4, "calibration": tmp_path if has_samples else None}
    with pytest.raises(MMExportError, match=message):
        built_from(checkpoint("qwen2_vl"), tmp_path / "bundle", [target], **wanted)
