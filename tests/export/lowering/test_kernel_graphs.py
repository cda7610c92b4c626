"""The graphs for our CPU kernels. The conformance tests check their numbers."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from mmexport import Pipeline
from mmexport.export.lowering.editing import LAYER
from mmexport.export.lowering.kernels import is_batch_invariant
from mmexport.export.lowering.lower import lower
from mmexport.export.workspace import copy_users_files
from mmexport.runtime.enums import Lowering, Precision, Target
from tests.helpers.families import FAMILIES, TEXT_FAMILIES, conversations
from tests.helpers.running import on_cpu, outputs_of, prefill, prompt_of
from tests.helpers.support import ask, needs_kernels

SCHEMES = ["none", "int8", "w8a8", "int4"]


@pytest.fixture
def built(bundle, quantized, family, scheme):
    return bundle(family) if scheme == "none" else quantized(family, scheme, "fp32")


def graph_of(built, component):
    return ir.load(built.file(component.targets[Target.CPU][0].kernel_graph)).graph


@pytest.mark.parametrize("family", FAMILIES)
def test_no_matmul_with_stored_weights_is_left_to_onnx_runtime(bundle, family):
    built = bundle(family)
    for component in built.manifest.components:
        products = [n for n in graph_of(built, component) if n.op_type in ("MatMul", "Gemm")]
        stored = (n.inputs[1].const_value for n in products)
        assert not [each.name for each in stored if isinstance(each, ir.ExternalTensor)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_dense_layer_is_five_nodes(built):
    for component in built.manifest.components:
        layers = len(component.dimensions.layer_bytes)
        ops = Counter(n.op_type for n in graph_of(built, component) if LAYER.match(n.name))
        assert ops == {"Linear": 4 * layers, "Attention": layers}


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"),
    [*((family, "none") for family in TEXT_FAMILIES), *(("qwen2_vl", s) for s in SCHEMES[1:])],
)
def test_drafts_and_neighbours_change_no_bit_where_the_manifest_says_so(built, family):
    (stage,) = built.manifest.decoder.targets[Target.CPU]
    assert stage.is_batch_invariant == (not family.startswith("qwen3_5") and "moe" not in family)
    if not stage.is_batch_invariant:
        return
    model, runs = on_cpu(built, Target.CPU), np.arange(40, 55).reshape(3, 5).tolist()
    prompts = [prompt_of(model, conversations(family)[index]) for index in (-1, 0, 1)]
    alone = [outputs_of(model, *pair)[1:] for pair in zip(prompts, runs, strict=True)]
    for prompt in prompts:
        prefill(model, prompt)
    together = [[each.logits() for each in own] for own in model.decoder.verify(runs, 5)]
    np.testing.assert_array_equal(together, alone)


def test_attention_that_is_left_to_onnx_runtime_is_not_called_invariant(bundle):
    """As for a head size that GroupQueryAttention refuses, which gets other ports."""
    built = bundle("qwen2_vl")
    decoder, model = built.manifest.decoder, ir.load(built.file("decoder.portable.onnx"))
    odd = decoder.dimensions.model_copy(update={"head_dim": 12})
    decoder = decoder.model_copy(update={"dimensions": odd})
    lower(model, decoder, Target.CPU, Lowering.NATIVE, Precision.FP32, with_kernels=True)
    assert not is_batch_invariant(model, decoder)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w8a8", "int4"])
def test_a_quantised_decoder_caches_its_answers_and_changes_no_score(quantized, scheme):
    folder, letters = quantized("qwen2_vl", scheme, "fp32").folder, {"logit_bias": {65: 100}}
    warm, cold = Pipeline(folder), Pipeline(folder, prefix_cache=0)
    first = warm.generate(ask("Go."), max_new_tokens=64, **letters)
    turns = [*ask("Go."), {"role": "assistant", "content": first.text}, *ask("Again.")]
    ours, expected = (each.generate(turns, max_new_tokens=4, logprobs=5) for each in (warm, cold))
    assert ours.cached_tokens > first.prompt_tokens + 32
    assert ours.logprobs == expected.logprobs


def test_no_graph_is_taken_for_a_users_file_and_kept_over_a_new_one(bundle, tmp_path):
    copied = []
    copy_users_files(bundle("qwen2_vl").folder, tmp_path, lambda source, _: copied.append(source))
    assert not copied
