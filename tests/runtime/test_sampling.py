"""Sampling, against transformers' own processors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from mmexport import MMExportError
from mmexport.runtime.bundle.manifest import SamplingDefaults
from mmexport.runtime.sampling.params import resolve_params
from mmexport.runtime.sampling.sampler import Sampler, distribution

DEFAULTS = SamplingDefaults(
    max_new_tokens=9, temperature=1, top_k=50, top_p=1, repetition_penalty=1, end_token_ids=(2,)
)
LOGITS = torch.randn(500, generator=torch.Generator().manual_seed(0)) * 2
TOP = LOGITS.topk(64)
PREDICTION = SimpleNamespace(
    top_logits=TOP.values.numpy(), top_ids=TOP.indices.numpy(), logits=lambda: LOGITS.numpy().copy()
)
VOCABULARY = SimpleNamespace(size=500)


def expected_probabilities(temperature, top_k, top_p):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    scores = transformers.TopKLogitsWarper(top_k or 500)(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize("top_p", [0.001, 0.8, 1.0])
@pytest.mark.parametrize("top_k", [0, 5, 64, 65, 9999])
@pytest.mark.parametrize("temperature", [0.3, 1.7])
def test_distribution_equals_transformers(temperature, top_k, top_p):
    sampling = resolve_params(
        DEFAULTS, {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    )
    ids, cumulative = distribution(PREDICTION, sampling)
    ours = np.zeros(500)
    ours[ids] = np.diff(cumulative, prepend=0) / cumulative[-1]
    np.testing.assert_allclose(ours, expected_probabilities(temperature, top_k, top_p), atol=1e-6)


def test_draws_follow_the_distribution():
    sampler = Sampler(resolve_params(DEFAULTS, {"top_k": 4, "seed": 0}), VOCABULARY)
    shares = np.bincount([sampler(PREDICTION) for _ in range(4000)], minlength=500) / 4000
    np.testing.assert_allclose(shares, expected_probabilities(1.0, 4, 1.0), atol=0.03)


def test_penalties_and_biases_follow_openais_formula():
    settings = {"presence_penalty": 0.7, "frequency_penalty": 0.2, "logit_bias": {3: 4.5}}
    sampler = Sampler(resolve_params(DEFAULTS, settings | {"temperature": 0}), VOCABULARY)
    counts, bias = np.zeros(500), 4.5 * (np.arange(500) == 3)
    for _ in range(200):
        expected = np.argmax(LOGITS.numpy() + bias - 0.2 * counts - 0.7 * (counts > 0))
        assert sampler(PREDICTION) == expected
        counts[expected] += 1
    assert counts[3]


@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_a_cold_temperature_is_greedy(temperature):
    sampler = Sampler(resolve_params(DEFAULTS, {"temperature": temperature}), VOCABULARY)
    assert sampler(PREDICTION) == LOGITS.argmax()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_k", -1),
        ("max_new_tokens", 0),
        ("repetition_penalty", 0),
        ("seed", -1),
        ("stop", ""),
        ("stop", ["x"] * 65),
        ("logprobs", 21),
        ("presence_penalty", 3),
        ("logit_bias", {1: float("inf")}),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(MMExportError, match=f"^{name}"):
        resolve_params(DEFAULTS, {name: value})


def test_a_misspelt_setting_is_not_ignored():
    with pytest.raises(TypeError, match=r"'max_tokens'.*max_new_tokens"):
        resolve_params(DEFAULTS, {"max_tokens": 3})
