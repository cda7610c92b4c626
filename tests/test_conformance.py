"""Every lowering, in every precision, gives the source model's numbers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mmexport.runtime.messages import read_messages
from tests import source_model
from tests.executions import EXECUTIONS
from tests.support import CAT, FAMILIES, ROCKET, ask, photo, shared_reference

pytestmark = pytest.mark.parametrize("execution", EXECUTIONS)

CONVERSATIONS = {
    "text": ask("What differs?"),
    "one pixel": ask("Describe the picture.", photo(CAT, (1, 1))),
    "wide and tall": ask("What differs?", photo(ROCKET, (257, 27)), photo(CAT, (90, 400))),
    # The first prefill chunk ends inside the second image.
    "several turns": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *ask("Describe the picture.", photo(CAT, (40, 30))),
        {"role": "assistant", "content": [{"type": "text", "text": "{filler}"}]},
        *ask("And this?", photo(ROCKET)),
    ],
}


def prefill(model, messages):
    prompt = model.prompter(read_messages(messages))
    return model.decoder.prefill(prompt, model.tower.encode(prompt.images))


def with_chunk_boundary_in_last_image(model, messages):
    def filled(count):
        text = [{"type": "text", "text": "~" * count}]
        return [*messages[:2], {"role": "assistant", "content": text}, *messages[3:]]

    last_media_row = np.flatnonzero(model.prompter(read_messages(filled(1))).merge_index >= 0)[-1]
    messages = filled(1 + 512 + 2 - last_media_row)
    assert (model.prompter(read_messages(messages)).merge_index[511:513] >= 0).all()
    return messages


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_equal_transformers(load, checkpoint, family, execution):
    model = load(family, execution)
    for name, messages in CONVERSATIONS.items():
        if name == "several turns":
            messages = with_chunk_boundary_in_last_image(model, messages)
        expected = source_model.answer(checkpoint(family), messages, 6)
        assert model.prompter(read_messages(messages)).token_ids.tolist() == expected.prompt_ids
        logits = [prefill(model, messages).logits()]
        logits += [model.decoder.decode([token])[0].logits() for token in expected.token_ids[:-1]]
        model.decoder.release(0)
        execution.assert_close(logits, expected.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_batch_equals_its_rows_run_alone(load, family, execution):
    model = load(family, execution)
    decoder = model.decoder
    requests = [CONVERSATIONS[name] for name in ("wide and tall", "text", "one pixel")]
    tokens = np.arange(40, 52).reshape(3, 4).tolist()
    alone = []
    for messages, row in zip(requests, tokens, strict=True):
        prefill(model, messages)
        alone.append([decoder.decode([token])[0].logits() for token in row])
        decoder.release(0)

    for messages in requests:
        prefill(model, messages)
    for step, slots in enumerate([[0, 1, 2], [0, 1, 2], [2, 1], [1]]):
        if step >= 2:
            decoder.release(0)  # the last sequence moves into the gap
        predictions = decoder.decode([tokens[row][step] for row in slots])
        together = [prediction.logits() for prediction in predictions]
        execution.assert_close(together, [alone[row][step] for row in slots])


@pytest.mark.parametrize("name", ["text", "image", "two_images"])
def test_qwen2_vl_reference_case(load, name, execution):
    root = shared_reference()
    cases = json.loads((root / "qwen2_vl" / "cases.json").read_bytes())
    (case,) = (case for case in cases if case["name"] == name)
    expected = load_file(root / "qwen2_vl" / "expected.safetensors")
    model = load("shared_qwen2_vl", execution)

    def assert_matches(actual, key, fp32_tolerance):
        execution.assert_close(actual, expected[f"{name}.{key}"])
        if execution.computes_in == "fp32":
            np.testing.assert_allclose(actual, expected[f"{name}.{key}"], 0, fp32_tolerance)

    messages = ask(case["prompt"], *(root / image for image in case["images"]))
    prompt = model.prompter(read_messages(messages))
    assert prompt.token_ids.tolist() == case["input_ids"]
    np.testing.assert_array_equal(prompt.positions, expected[f"{name}.position_ids"])
    media = model.tower.encode(prompt.images)
    if case["images"]:
        assert_matches(model.memory.read(media)[0], "media_embeds", 2e-4)
    prediction = model.decoder.prefill(prompt, media)
    assert_matches(prediction.logits(), "logits", 1e-3)
    tokens = [int(prediction.top_ids[0])]
    while len(tokens) < len(case["token_ids"]):
        tokens.append(int(model.decoder.decode(tokens[-1:])[0].top_ids[0]))
    assert tokens == case["token_ids"]
