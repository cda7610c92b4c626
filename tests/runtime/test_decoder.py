"""The decoder's other outputs, and its cache."""

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from mmexport.runtime.inputs.messages import read_messages
from tests.helpers.executions import CPU
from tests.helpers.support import CAT, ROCKET, ask


def prompt_of(model, *question):
    return model.prompt_builder(read_messages(ask(*question)))


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_candidates_and_normaliser_follow_the_penalty(load, penalty):
    model = load("qwen2_vl", CPU)
    prompt = prompt_of(model, "Describe the picture.")
    model.decoder.prefill(prompt, None)
    model.decoder.prefill(prompt, None, penalty)
    plain, penalised = model.decoder.decode([7, 7])

    seen = torch.tensor([[*prompt.token_ids.tolist(), 7]])
    scores = RepetitionPenaltyLogitsProcessor(penalty)(seen, torch.tensor(plain.logits())[None])[0]
    np.testing.assert_allclose(penalised.logits(), scores, atol=1e-5)
    assert penalised.top_ids.tolist() == scores.topk(64).indices.tolist()
    np.testing.assert_allclose(penalised.top_logits, scores.topk(64).values, atol=1e-5)
    assert penalised.log_sum_exp == pytest.approx(scores.logsumexp(0).item(), abs=1e-5)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl"])
def test_one_image_does_not_change_another(load, family):
    model = load(family, CPU)
    (first,) = prompt_of(model, "", CAT).media
    (second,) = prompt_of(model, "", ROCKET).media
    alone = model.tower.encode([first]).read()
    after = model.tower.encode([second, first]).read()
    np.testing.assert_array_equal(after[second.tokens :], alone)


def test_a_full_slot_is_not_written_past(load):
    model = load("qwen2_vl", CPU)
    filler = 699 - len(prompt_of(model, ""))
    model.decoder.prefill(prompt_of(model, "~" * filler), None)
    assert model.decoder.decode([1])[0].finite
    with pytest.raises(ValueError, match="already holds 700 rows"):
        model.decoder.decode([1])
