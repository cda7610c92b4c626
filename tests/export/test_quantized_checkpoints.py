"""Reading checkpoints that are already quantised: each gives its tool's weights, or is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file

from mmexport import MMExportError
from mmexport.export.checkpoint.packed import PackedTensor
from mmexport.export.checkpoint.quantized import check_before_download
from tests.helpers import quantizers
from tests.helpers.imported import written_by_tools
from tests.helpers.reading import read, refusal, setting
from tests.helpers.support import copy_of, edit_json, merge_shards

pytestmark = pytest.mark.slow

UP = "model.layers.1.mlp.up_proj"
ONES = 0x11111111  # in each of a word's eight fields


@pytest.fixture
def written(kept):
    return written_by_tools(kept)


@pytest.fixture
def altered(written, tmp_path):
    def make(name, change=lambda tensors: None, **settings):
        merge_shards(folder := copy_of(written / name / "checkpoint", tmp_path), change)
        setting("config:quantization_config", **settings)(folder)
        return folder

    return make


def assert_reads_as(folder, restored, tolerance=0.0):
    checkpoint, expected = read(folder).checkpoint, load_file(restored / "model.safetensors")
    packed = [name for name, each in checkpoint.stored.items() if isinstance(each, PackedTensor)]
    assert len(packed) >= 14
    for name in packed:
        actual = checkpoint.tensor(name)
        torch.testing.assert_close(actual, expected[name], rtol=tolerance, atol=tolerance / 2**14)


@pytest.mark.parametrize("name", quantizers.WRITERS)
def test_every_matrix_is_the_one_that_its_tool_restores(written, name):
    # compressed-tensors rounds what it restores: NVFP4 to bf16, and others to their scales' fp16.
    rounding = 2**-8 if name.startswith("nvfp4") else 2**-11 * name.startswith(("mixed", "experts"))
    assert_reads_as(written / name / "checkpoint", written / name / "restored", rounding)


def with_zeros_raised(tensors):
    tensors |= {name: each + ONES for name, each in tensors.items() if name.endswith("qzeros")}


def test_gptqs_second_format_has_its_zero_points_as_they_are(written, altered):
    folder = altered("gptq", with_zeros_raised, checkpoint_format="gptq_v2")
    assert_reads_as(folder, written / "gptq/restored")


def test_a_zero_point_of_0_in_gptqs_first_format_is_read_only_where_it_survives(written, altered):
    """GPTQModel lowers whole words, which borrows from the next field and can be undone."""
    original = load_file(written / "gptq/checkpoint/model.safetensors")
    word = original[f"{UP}.qzeros"][0, 0] + ONES
    expected = load_file(written / "gptq/restored/model.safetensors")[f"{UP}.weight"]
    expected[0, original[f"{UP}.g_idx"] == 0] += (word & 15) * original[f"{UP}.scales"][
        0, 0
    ].float()
    folder = altered("gptq", lambda t: t[f"{UP}.qzeros"][0, 0].copy_((word & ~15) - ONES))
    with pytest.raises(MMExportError, match="a zero point of 0 was stored as -1"):
        read(folder).checkpoint.tensor(f"{UP}.weight")
    setting("config:quantization_config", meta={"quantizer": ["gptqmodel:4.0.0"]})(folder)
    assert torch.equal(read(folder).checkpoint.tensor(f"{UP}.weight"), expected)


@pytest.mark.parametrize(("name", "part"), [("awq", "scales"), ("modelopt-int8", "weight_scale")])
def test_negative_and_zero_scales_become_positive_ones_of_the_same_matrix(
    written, altered, name, part
):
    signs = torch.tensor([-1, 0, 1, 1]).repeat(80)
    folder = altered(name, lambda tensors: tensors[f"{UP}.{part}"].mul_(signs))
    stored = read(folder).checkpoint.stored[f"{UP}.weight"]
    expected = load_file(written / name / "restored/model.safetensors")[f"{UP}.weight"]
    assert torch.equal(stored.read(), expected * signs[:, None])
    matrix = stored.matrix.unpack().rounded
    assert (matrix.scales > 0).all()
    assert matrix.zeros is None or matrix.block in (64, 128)  # as the kernels need


@pytest.mark.parametrize(
    ("name", "file", "older"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt-awq", "hf_quant_config.json", None),
    ],
)
def test_the_settings_may_be_in_a_file_of_their_own(written, altered, name, file, older):
    edit_json((folder := altered(name)) / "config.json", lambda c: c.pop("quantization_config"))
    if older:
        (folder / file).write_text(json.dumps(older))
    assert_reads_as(folder, written / name / "restored")


def test_transformers_own_fp8_has_other_names_for_the_same_scales(written, altered):
    def rename(tensors):
        for name in [*tensors]:
            new = name.replace("weight_scale", "weight_scale_inv")
            tensors[new.replace("input_scale", "activation_scale")] = tensors.pop(name)

    folder = altered("floats", rename, quant_method="fp8", weight_block_size=[128, 128])
    assert_reads_as(folder, written / "floats/restored")


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        ({"quant_method": "gptq", "dynamic": {".*mlp": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "format 'marlin'"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with version 'gemv'"),
        (compressed(num_bits=6), "weights of type 'int6'"),
        (compressed() | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "rotates activations"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "MXFP8",
        ),
        ({"quant_method": "hqq"}, r"already quantised \(hqq\), and only GPTQ"),
    ],
)
def test_a_config_alone_shows_most_of_what_cannot_be_kept(settings, named):
    with pytest.raises(MMExportError, match=f"{named}.*the unquantised release"):
        check_before_download({"quantization_config": settings}, ())


def test_no_config_that_a_tool_wrote_is_refused_before_downloading(written):
    configs = [json.loads(path.read_bytes()) for path in written.glob("*/checkpoint/config.json")]
    assert [check_before_download(each, ()) for each in configs] == [None] * len(quantizers.WRITERS)


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("gptq", lambda t: t.pop(f"{UP}.qzeros"), {}, f"{UP} is quantised (GPTQ)"),
        ("gptq", lambda t: t[f"{UP}.bias"].fill_(1), {}, f"left-over tensor {UP}.bias"),
        ("gptq", lambda t: None, {"group_size": 32}, "fit none of the config's group sizes"),
        ("gptq", lambda t: None, {"quant_method": "awq"}, "is no known layout"),
        ("mixed", lambda t: t.pop(f"{UP}.weight_zero_point"), {}, "no weight_zero_point"),
        ("modelopt-fp8", lambda t: t.pop(f"{UP}.weight_scale"), {}, f"{UP}.weight is F8_E4M3"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(altered, name, change, settings, message):
    assert message in refusal(altered(name, change, **settings))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [("g_idx", 0, "g_idx does not make groups of 128"), ("scales", torch.nan, "holds NaN")],
)
def test_damaged_parts_are_refused(altered, part, value, message):
    checkpoint = read(altered("gptq", lambda t: t[f"{UP}.{part}"].fill_(value))).checkpoint
    with pytest.raises(MMExportError, match=message):
        checkpoint.tensor(f"{UP}.weight")
