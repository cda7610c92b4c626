"""Every family, in every lowering and precision, gives the source model's numbers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from tests.helpers.coverage import has_engines, is_covered
from tests.helpers.executions import CPU, EXECUTIONS, WITHOUT_STAND_INS
from tests.helpers.families import FAMILIES, TEXT_FAMILIES, answered_conversations, conversations
from tests.helpers.running import loaded, outputs_of, prefill, prompt_of
from tests.helpers.support import ask, shared_reference
from tests.stand_ins.gpu import StandInGpu

STATES = ("query_states", "direct_states", "final_hidden_states")
RECORDED = ("qwen2_vl", "qwen2_5_vl", "tarsier2", "glm4v", "cogvlm2", "glm_asr", "ming_image")


def is_tested(family, execution):
    needs_engines = execution.where == "stand-in" and execution.target.has_engines
    is_built = not needs_engines or has_engines(family, execution.precision)
    return is_built and is_covered(family, execution.precision, execution.variant)


def runs(families, executions):
    """`make quick` takes every family on the CPU in fp32, and Qwen2-VL in every execution."""
    return [
        pytest.param(family, *run.values, id=f"{family}-{run.id}", marks=[*run.marks, *slow])
        for run in executions
        for family in families
        if run.values[0].where == "gpu" or is_tested(family, *run.values)
        for slow in [() if family == "qwen2_vl" or run.values == (CPU,) else (pytest.mark.slow,)]
    ]


def check_against_source(model, checkpoint, family, execution):
    routed = []
    for messages, expected in answered_conversations(family, checkpoint):
        prompt = prompt_of(model, messages)
        assert prompt.token_ids.tolist() == expected.prompt_ids
        if model.manifest.writes_text:
            logits = outputs_of(model, prompt, expected.token_ids[:-1])
            if family.endswith("_moe"):
                routed.append((logits, expected.logits, expected.margins_so_far))
            else:
                execution.assert_close(logits, expected.logits)
            continue
        arrays = model.encode(read_messages(messages))
        # The first two are parts of the last, and too few rows to outweigh a near tie.
        for name in STATES if execution.computes_in == "fp32" else STATES[-1:]:
            execution.assert_close(arrays[name], getattr(expected, name), expected.margins)
    if routed:
        execution.assert_close_but_for_ties(*map(np.concatenate, zip(*routed, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_the_same_without_our_cpu_kernels(bundle, checkpoint, family):
    model = Executor(bundle(family), Placement.on(OrtBackend(Target.CPU, uses_kernels=False)))
    check_against_source(model, checkpoint, family, CPU)


@pytest.fixture(scope="class")
def model(variant, family, execution):
    """Loading takes longer than most checks, so a class's tests share it. Each frees its slots."""
    with pytest.MonkeyPatch.context() as patch:
        yield loaded(variant, family, execution, lambda: StandInGpu(patch))


class AnyFamily:
    def test_results_equal_the_source_models(self, model, checkpoint, family, execution):
        check_against_source(model, checkpoint, family, execution)

    def test_chunked_prefill_equals_whole_prefill(
        self, model, checkpoint, family, execution, monkeypatch
    ):
        """Chunks of 7 end inside every image, and leave one row over now and then."""
        prompt = prompt_of(model, conversations(family)[-1])
        assert len(prompt) <= 512
        whole = outputs_of(model, prompt, [5])
        for component in model.manifest.decoders:
            profile = component.profiles["prefill"]
            monkeypatch.setitem(
                profile, "sequence", profile["sequence"].model_copy(update={"max": 7})
            )
        _, expected = answered_conversations(family, checkpoint)[-1]
        margins = getattr(expected, "margins", None)
        execution.assert_close(outputs_of(model, prompt, [5]), whole, margins)


@pytest.mark.parametrize(
    ("family", "execution"), runs(sorted({*FAMILIES} - {*TEXT_FAMILIES}), EXECUTIONS), scope="class"
)
class TestStates(AnyFamily):
    pass


@pytest.mark.parametrize(("family", "execution"), runs(TEXT_FAMILIES, EXECUTIONS), scope="class")
class TestText(AnyFamily):
    def test_cached_decoding_equals_a_full_recompute(self, model, family, execution):
        prompt, tokens = prompt_of(model, conversations(family)[-1]), [5, 6, 7]
        longer = replace(
            prompt,
            token_ids=np.append(prompt.token_ids, tokens),
            merge_index=np.append(prompt.merge_index, [-1] * 3),
            positions=np.hstack([prompt.positions, prompt.positions[:, -1:] + np.arange(1, 4)]),
        )
        execution.assert_close(outputs_of(model, prompt, tokens)[-1:], outputs_of(model, longer))

    def test_ragged_batch_equals_its_rows_run_alone(self, model, family, execution):
        decoder = model.decoder
        prompts = [prompt_of(model, conversations(family)[index]) for index in (-1, 0, 1)]
        tokens = np.arange(40, 52).reshape(3, 4).tolist()
        alone = [outputs_of(model, *pair)[1:] for pair in zip(prompts, tokens, strict=True)]

        for prompt in prompts:
            prefill(model, prompt)
        for step, slots in enumerate([[0, 1, 2], [0, 1, 2], [2, 1], [1]]):
            if step >= 2:
                decoder.release(0)  # the last sequence moves into the gap
            predictions = decoder.decode([tokens[row][step] for row in slots])
            together = [prediction.logits() for prediction in predictions]
            execution.assert_close(together, [alone[row][step] for row in slots])
        decoder.release(0)

    def test_verified_drafts_equal_tokens_decoded_singly(self, model, family, execution):
        """Runs of unlike lengths, each cut short by a rejection, alone and then in a batch."""
        decoder, tokens = model.decoder, np.arange(40, 58).reshape(3, 6).tolist()
        prompts = [prompt_of(model, conversations(family)[index]) for index in (-1, 0, 1)]
        alone = [outputs_of(model, *pair)[1:] for pair in zip(prompts, tokens, strict=True)]
        for passes in ([[2], [1], [3]], [[3, 1, 1], [1, 1, 3], [2, 4, 2]]):
            done, actual, expected = [0] * len(passes[0]), [], []
            for prompt in prompts[: len(done)]:
                prefill(model, prompt)
            for number, counts in enumerate(passes):
                runs = [
                    tokens[slot][done[slot] :][:count] + [9] * ((slot + number) % 3 != 1)
                    for slot, count in enumerate(counts)
                ]
                for slot, scored in enumerate(decoder.verify(runs, 7)):
                    actual += [each.logits() for each in scored[: counts[slot]]]
                    expected += alone[slot][done[slot] :][: counts[slot]]
                    done[slot] += counts[slot]
                decoder.keep(counts)
            for _ in done:
                decoder.release(0)
            if family.endswith("_moe") and execution.computes_in != "fp32":
                execution.assert_close_but_for_ties(np.array(actual), np.array(expected), 0)
            else:
                execution.assert_close(actual, expected)


def reference_runs():
    """The cases are in fp32. One family's also stand for the 16-bit types, to save builds."""
    return [
        pytest.param(family, *run.values, id=f"{family}-{run.id}", marks=run.marks)
        for family in RECORDED
        for run in WITHOUT_STAND_INS
        if family == "qwen2_vl" or run.values[0].precision == "fp32"
        if is_covered(family, run.values[0].variant)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "execution"), reference_runs())
def test_every_reference_case(load, family, execution):
    root = shared_reference()
    cases = json.loads((root / family / "cases.json").read_bytes())
    stored = load_file(root / family / "expected.safetensors")
    model = load(f"shared_{family}", execution)
    assert cases
    for case in cases:
        prefix = f"{case['name']}."
        expected = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        keys = {"image": "images", "video": "video", "audio": "audio"}
        media = [{kind: root / path} for kind, key in keys.items() for path in case[key]]
        turns = read_messages(ask(case["prompt"], *media))
        prompt = model.prompt_builder(turns)
        assert prompt.token_ids.tolist() == case["input_ids"]
        np.testing.assert_array_equal(prompt.positions.squeeze(), expected.pop("position_ids"))
        actual = model.encode(turns) if media or not model.manifest.writes_text else {}
        if model.manifest.writes_text:
            logits = outputs_of(model, prompt, case["token_ids"][:-1])
            actual["logits"] = logits[0]
            assert np.argmax(logits, axis=-1).tolist() == case["token_ids"]
        for name, values in expected.items():
            execution.assert_close(actual[name], values)
            if execution.computes_in == "fp32":
                tolerance = 2e-4 if name == "media_embeds" else 1e-3
                np.testing.assert_allclose(actual[name], values, 0, tolerance)
