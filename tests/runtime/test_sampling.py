"""Sampling, against transformers' own processors, and the request fields that set it."""

from types import SimpleNamespace
from typing import get_type_hints

import numpy as np
import pytest
import torch
import transformers
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from mmexport import MMExportError
from mmexport.runtime.bundle.manifest import SamplingDefaults
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.sampling.params import params_from_json, resolve_params
from mmexport.runtime.sampling.sampler import Sampler, distribution

DEFAULTS = SamplingDefaults(
    max_new_tokens=9, temperature=1, top_k=50, top_p=1, repetition_penalty=1, end_token_ids=(2,)
)
LOGITS = torch.randn(500, generator=torch.Generator().manual_seed(0)) * 2
TOP = LOGITS.topk(64)
PREDICTION = SimpleNamespace(
    top_logits=TOP.values.numpy(), top_ids=TOP.indices.numpy(), logits=lambda: LOGITS.numpy().copy()
)
VOCABULARY = SimpleNamespace(size=500, controls={})


def expected_probabilities(temperature, top_k, top_p, min_p=0):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    scores = transformers.TopKLogitsWarper(top_k or 500)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize(("top_p", "min_p"), [(0.001, 0), (0.8, 0), (1, 0), (1, 0.05), (0.8, 0.3)])
@pytest.mark.parametrize("top_k", [0, 5, 64, 65, 9999])
@pytest.mark.parametrize("temperature", [0.3, 1.7])
def test_distribution_equals_transformers(temperature, top_k, top_p, min_p):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling = resolve_params(DEFAULTS, settings)
    ids, cumulative = distribution(PREDICTION, sampling)
    ours = np.zeros(500)
    ours[ids] = np.diff(cumulative, prepend=0) / cumulative[-1]
    np.testing.assert_allclose(ours, expected_probabilities(**settings), atol=1e-6)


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


TOOL = {"type": "function", "function": {"name": "f"}}
# For each of OpenAI's fields: a value, and the setting that it gives. None changes no setting.
ACCEPTED = {
    "reasoning_effort": ("high", {"reasoning_effort": "high"}),
    "frequency_penalty": (0.5, {"frequency_penalty": 0.5}),
    "logit_bias": ({"3": 5}, {"logit_bias": {3: 5}}),
    "logprobs": (True, {"logprobs": 0}),
    "max_completion_tokens": (3, {"max_new_tokens": 3}),
    "max_tokens": (3, {"max_new_tokens": 3}),
    "presence_penalty": (0.5, {"presence_penalty": 0.5}),
    "response_format": ({"type": "json_object"}, {"json_schema": {"type": "object"}}),
    "seed": (4, {"seed": 4}),
    "stop": ("x", {"stop": ["x"]}),
    "temperature": (0.5, {"temperature": 0.5}),
    "top_p": (0.5, {"top_p": 0.5}),
    "n": (2, {"n": 2}),
    "tools": ([TOOL], {"tools": [TOOL]}),
}
WITHOUT_EFFECT = {
    "function_call": "none",
    "functions": [],
    "messages": [],
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "model": "any",
    "n": 1,
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "A cat."},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "s",
    "service_tier": "auto",
    "store": False,
    "stream": True,
    "stream_options": {"include_usage": True},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "user": "me",
    "verbosity": "medium",
}
REFUSED = {
    "audio": {"format": "wav", "voice": "alloy"},
    "function_call": {"name": "f"},
    "functions": [{"name": "f"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "m"},
    "verbosity": "low",
    "web_search_options": {},
}


@pytest.mark.parametrize("name", get_type_hints(CompletionCreateParamsStreaming))
def test_each_of_openais_chat_fields_is_applied_harmless_or_refused(name):
    assert name in ACCEPTED | WITHOUT_EFFECT | REFUSED
    unchanged = resolve_params(DEFAULTS, {})
    assert params_from_json({name: None}, DEFAULTS) == unchanged
    if name in ACCEPTED:
        value, settings = ACCEPTED[name]
        assert params_from_json({name: value}, DEFAULTS) == resolve_params(DEFAULTS, settings)
    if name in WITHOUT_EFFECT:
        assert params_from_json({name: WITHOUT_EFFECT[name]}, DEFAULTS) == unchanged
    if name in REFUSED:
        with pytest.raises(MMExportError, match=f"^{name} is .* not supported"):
            params_from_json({name: REFUSED[name]}, DEFAULTS)


@pytest.mark.parametrize("order", [1, -1])
def test_max_completion_tokens_comes_before_the_older_name(order):
    fields = dict([("max_completion_tokens", 2), ("max_tokens", 6)][::order])
    assert params_from_json(fields, DEFAULTS).max_new_tokens == 2


@pytest.mark.parametrize("call", [{"tool_calls": [{"id": "1"}]}, {"function_call": {"name": "f"}}])
def test_a_call_that_cannot_be_written_is_not_dropped(call):
    answer = {"role": "assistant", "content": "Let me look."}
    assert read_messages([answer | dict.fromkeys(call)]) == read_messages([answer])
    with pytest.raises(MMExportError, match=next(iter(call))):
        read_messages([answer | call])


RED, ANY_JSON = {"enum": ["red"]}, {"type": "json_object"}


@pytest.mark.parametrize(
    ("fields", "schema"),
    [
        ({"response_format": ANY_JSON, "json_schema": RED}, RED),
        ({"response_format": ANY_JSON, "guided_json": '{"enum": ["red"]}'}, RED),
        ({"response_format": ANY_JSON | {"schema": RED}}, RED),
        ({"response_format": ANY_JSON | {"json_schema": {"name": "c", "schema": RED}}}, RED),
        ({"response_format": {"type": "json_schema", "json_schema": RED}, "guided_json": RED}, RED),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "c"}}},
            {"type": "object"},
        ),
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": ANY_JSON | {"json_schema": {"title": "c", "schema": RED}}}, RED),
        ({"response_format": ANY_JSON | {"schema": RED, "regex": None}}, RED),
    ],
)
def test_a_schema_counts_wherever_it_is_given(fields, schema):
    assert params_from_json(fields, DEFAULTS).json_schema == schema


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": RED, "guided_json": {"enum": ["blue"]}}, "different schemas"),
        ({"response_format": ANY_JSON | {"properties": {}}}, "has 'properties'"),
        ({"json_schema": {"name": "c", "schema": [RED]}}, "must be an object"),
    ],
)
def test_no_schema_is_dropped(fields, message):
    with pytest.raises(MMExportError, match=message):
        params_from_json(fields, DEFAULTS)


def test_a_batchs_line_adds_to_its_commands_schema_and_variables():
    command = resolve_params(
        DEFAULTS, {"json_schema": RED, "chat_template_kwargs": {"a": 1, "b": 1}}
    )
    line = params_from_json(
        {"response_format": ANY_JSON, "chat_template_kwargs": {"b": 2}}, command
    )
    assert (line.json_schema, line.chat_template_kwargs) == (RED, {"a": 1, "b": 2})


def record(count, prefix="p", value=None):
    return {"properties": {f"{prefix}{n}": value or {} for n in range(count)}}


REFERENCE = {"$ref": "#/$defs/big"}
BIG = {"$defs": {"big": record(800)}}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (record(10_000), "1,000 properties in one object"),
        ({"allOf": [record(600, "a"), record(600, "b")]}, "1,000 properties in one object"),
        (record(100, value=record(50)), "5,000 properties"),
        (BIG | record(9, value=REFERENCE | {"required": ["p1"]}), "5,000 properties"),
        (record(800) | {"anyOf": [{"required": [f"p{n}"]} for n in range(9)]}, "5,000 properties"),
        ({"patternProperties": {f"^{n}_": {} for n in range(101)}}, "100 patternProperties"),
        ({"allOf": [record(1, value={"pattern": f"a{n}"}) for n in range(15)]}, "14 patterns"),
        ({"enum": [*range(25_000)]}, "25,000 values"),
        ({"const": "x" * 250_000}, "250,000 characters"),
    ],
)
def test_a_schema_that_is_slow_to_compile_is_refused_first(schema, limit):
    with pytest.raises(MMExportError, match=f"has over {limit}"):
        resolve_params(DEFAULTS, {"json_schema": schema})


@pytest.mark.parametrize(
    "schema",
    [
        record(1000),
        BIG | record(500, value=REFERENCE | {"description": "x" * 1000}),
        {"$defs": {"big": record(3, value=REFERENCE | {"type": "object"})}, **REFERENCE},
    ],
)
def test_shared_definitions_and_descriptions_cost_nothing(schema):
    assert resolve_params(DEFAULTS, {"json_schema": schema}).json_schema == schema


def test_a_reference_is_followed_once_however_often_it_is_used():
    reads = []

    class Definitions(dict):
        def get(self, name):
            reads.append(name)
            return super().get(name)

    schema = {"$defs": Definitions(big=REFERENCE), "allOf": [{**REFERENCE} for _ in range(50)]}
    resolve_params(DEFAULTS, {"json_schema": schema})
    assert reads.count("big") == 1
