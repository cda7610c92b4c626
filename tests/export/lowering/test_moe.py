"""Mixtures of experts: their lowerings, and probes whose routing nearly ties."""

import numpy as np
import onnx_ir as ir
import pytest

from mmexport import MMExportError, Pipeline
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.cpu_backend import CpuCheckBackend
from mmexport.export.verify.probes import check_probes
from mmexport.runtime.backends.selection import Placement
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.runners.probe import load_probe, save_probe
from mmexport.runtime.runners.tolerances import Verdict, ties_explain
from tests.helpers import families
from tests.helpers.support import CAT, ask, copy_of, overwrite_weight, photo, reseal

pytestmark = pytest.mark.slow

RTX = Target.TENSORRT_RTX


@pytest.fixture
def folder(bundle, tmp_path):
    return copy_of(bundle("ming_image").folder, tmp_path)


def states(bundle, target, messages):
    return Executor(bundle, Placement.on(CpuCheckBackend(target))).encode(read_messages(messages))


def test_the_cpu_graph_has_one_routed_op_for_each_layer_of_experts(bundle):
    graph = ir.load(bundle("ming_image").file("decoder.cpu.onnx")).graph
    assert [node.attributes.get_int("k") for node in graph if node.op_type == "MoE"] == [3] * 3


def test_blocks_that_do_not_divide_the_experts_lose_none(folder, checkpoint, monkeypatch):
    monkeypatch.setattr("mmexport.export.lowering.tensorrt_moe.BLOCK", 6)
    lowered, _ = rebuild(folder, None, BuildOptions([RTX], engines=False, stages=2), print)
    messages = ask("Say.", photo(CAT))
    expected = families.expected("ming_image", checkpoint, messages, 0).final_hidden_states
    np.testing.assert_allclose(
        states(lowered, RTX, messages)["final_hidden_states"], expected, atol=1e-3
    )


@pytest.mark.parametrize("target", [Target.CPU, RTX])
def test_an_expert_that_is_not_chosen_cannot_spoil_a_row(folder, target):
    def never_first(bias):
        return np.where(np.arange(16) == 0, -9, bias)

    def overflow_first(stack):
        stack[0] = 3e38
        return stack

    for router in ("gate", "image_gate"):
        overwrite_weight(folder, "decoder", f"layers.1.mlp.{router}.expert_bias", never_first)
    expected = states(Bundle.open(folder), target, ask("Say."))["query_states"]
    overwrite_weight(folder, "decoder", "layers.1.mlp.experts.0.gate_proj", overflow_first)
    np.testing.assert_array_equal(
        states(Bundle.open(folder), target, ask("Say."))["query_states"], expected
    )


def test_non_finite_states_raise(folder, unprobed):
    overwrite_weight(folder, "decoder", "query_tokens", lambda values: values * np.nan)
    with pytest.raises(MMExportError, match="the decoder produced NaN"):
        Pipeline(folder, target="cpu").encode(ask("Say."))


@pytest.mark.parametrize(("margin", "verdict"), [(1e-7, Verdict.NEAR_TIE), (1e-3, Verdict.FAILED)])
def test_a_row_that_differs_passes_only_as_a_near_tie(folder, margin, verdict):
    probe = folder / "decoder.probe.safetensors"
    calls = load_probe(probe)
    assert min(call.arrays["routing_margin"].min() for call in calls) > 1e-5
    calls[1].arrays["final_states"][0, 2] *= 1.1
    calls[1].arrays["routing_margin"][0, 2] = margin
    save_probe(probe, calls)
    reseal(folder)
    _, decoder = check_probes(Bundle.open(folder), [Target.CPU])
    assert decoder.verdict == verdict


@pytest.mark.parametrize(
    ("errors", "explained"),
    [
        ([0, 0.3, 0.01, 0.01, 0], True),
        ([0.3, 0, 0, 0, 0], False),  # before the tie
        ([0, 1.2, 0, 0, 0], True),
        ([0, np.inf, 0, 0, 0], False),
        ([0, 0.2, 0.2, 0.2, 0.2], False),  # a lost factor
    ],
)
def test_what_a_tie_can_explain(errors, explained):
    margins = np.array([1, 0, 0, 0, 0])  # the narrowest so far
    assert ties_explain(np.array(errors), margins, "float32", 1e-3) == explained
