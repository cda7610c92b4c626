"""What applications ask of the server, through OpenAI's client and held against its types."""

import json
import logging
import re
from functools import partial

import jsonschema
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from starlette.testclient import TestClient

from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.serving.openai.app import create_app
from tests.helpers import source_model
from tests.helpers.adapters import adaptable, adapters_of, pefts_answer
from tests.helpers.servers import image_part
from tests.helpers.support import CAT, ask, photo
from tests.helpers.tools import NAMED, PET, TOOLS, dictate, with_tools
from tests.runtime.serving.test_openai_types import events, valid
from tests.runtime.test_tools import CALLS, Model, calling, read

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

PICTURE = photo(CAT, (120, 80))
QUESTION = ask("Describe.", image_part(PICTURE))
URL = image_part(PICTURE)["image_url"]["url"]
PARTS = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Describe."}]
INPUT = [{"role": "user", "content": PARTS}]
FLAT_TOOLS = [{"type": "function", "strict": True, **each["function"]} for each in TOOLS]


def client_of(folder, **options):
    model = Executor.load(Bundle.open(folder), LoadOptions.of(target="cpu", **options))
    server = TestClient(create_app(model, "tiny", None, 10**8))
    client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=server)
    client.direct = server
    return client


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("qwen2_vl")


@pytest.fixture(scope="module")
def client(once, base):
    folders = adapters_of(once, base, "qwen2_vl")
    return client_of(adaptable(once, base, "qwen2_vl").folder, adapters=folders)


@pytest.fixture
def caller(once, checkpoint, monkeypatch):
    """A client of a model that says something and then makes `CALLS`."""
    source, folder = with_tools(once, checkpoint, "qwen3_vl")
    model = Model(source, folder)
    dictate(monkeypatch, model.tokenizer.encode(model.written(calling(CALLS, "So:"))))
    return client_of(folder, draft_tokens=0)


@pytest.fixture(scope="module")
def expected(base):
    return source_model.text_of(base, pefts_answer(base, None, ask("Describe.", PICTURE), 9)[0])


def test_model_picks_an_adapter_and_an_unknown_one_gets_404(client, once, base):
    folders = adapters_of(once, base, "qwen2_vl")
    assert [each.id for each in client.models.list()] == ["tiny", *folders]
    for name in ("tiny", *folders):
        answer = client.chat.completions.create(model=name, messages=QUESTION, max_tokens=9)
        tokens, _ = pefts_answer(base, folders.get(name), ask("Describe.", PICTURE), 9)
        assert answer.choices[0].message.content == source_model.text_of(base, tokens)
        assert answer.model == name
    for create, fields in (
        (client.chat.completions.create, {"messages": QUESTION}),
        (client.completions.create, {"prompt": "A"}),
        (client.responses.create, {"input": "A"}),
    ):
        with pytest.raises(openai.NotFoundError, match="no model 'other'") as refusal:
            create(model="other", **fields)
        assert refusal.value.code == "model_not_found"


def test_several_answers_are_the_same_whole_and_streamed(client):
    fields = {"model": "tiny", "messages": QUESTION, "max_tokens": 7, "n": 3}
    fields |= {"temperature": 1, "seed": 5}
    whole = valid(ChatCompletion, client.direct.post("/v1/chat/completions", json=fields).text)
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [[each.message.content for each in own.choices] for own in (whole, streamed)]
    assert texts[0] == texts[1]
    assert (len({*texts[0]}), whole.usage.completion_tokens) == (3, 21)


def test_chat_streams_parallel_calls(caller):
    fields = {"model": "any", "messages": QUESTION, "tools": TOOLS, "max_tokens": 900}
    whole = valid(ChatCompletion, caller.direct.post("/v1/chat/completions", json=fields).text)
    with caller.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert read(each.function for each in choice.message.tool_calls) == CALLS
        assert (choice.message.content, choice.finish_reason) == ("So:", "tool_calls")
    lines = events(caller.direct.post("/v1/chat/completions", json=fields | {"stream": True}))
    assert sum(bool(valid(ChatCompletionChunk, x).choices[0].delta.tool_calls) for x in lines) > 20


def response_events(client, **fields):
    reply = client.direct.post("/v1/responses", json={"model": "tiny", "stream": True} | fields)
    pairs = re.findall(r"event: (.*)\ndata: (.*)\n\n", reply.text)
    typed = [valid(ResponseStreamEvent, data) for _, data in pairs]
    assert [(e.sequence_number, e.type) for e in typed] == [*enumerate(name for name, _ in pairs)]
    return typed


def test_a_response_is_the_source_models_answer_whole_and_streamed(client, expected):
    fields = {"model": "tiny", "input": INPUT, "max_output_tokens": 9}
    whole = valid(Response, client.direct.post("/v1/responses", json=fields).text)
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (
        expected,
        "incomplete",
        9,
    )
    with client.responses.stream(**fields) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
    assert "".join(deltas) == response_events(client, **fields)[-1].response.output_text == expected


def test_a_response_keeps_to_a_format_and_a_named_tool(client):
    form = {
        "format": {
            "type": "json_schema",
            "name": "pet",
            "schema": PET | {"additionalProperties": False},
        }
    }
    answer = client.responses.create(
        model="tiny", input="Say.", text=form, instructions="Be brief."
    )
    jsonschema.validate(json.loads(answer.output_text), PET)
    choice = {"type": "function", "name": NAMED["function"]["name"]}
    answer = client.responses.create(
        model="tiny", input="Go.", tools=FLAT_TOOLS, tool_choice=choice
    )
    jsonschema.validate(json.loads(answer.output[0].arguments), PET)


def test_responses_make_calls_and_take_them_back_as_chat_does(caller):
    fields = {"model": "any", "tools": FLAT_TOOLS, "max_output_tokens": 900}
    with caller.responses.stream(input=INPUT, **fields) as stream:
        streamed = stream.get_final_response()
    whole = caller.responses.create(input=INPUT, **fields)
    for each in (streamed, whole, response_events(caller, input=INPUT, **fields)[-1].response):
        assert (each.output_text, read(each.output[1:]), each.status) == ("So:", CALLS, "completed")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
        for call in whole.output[1:]
    ]
    later = caller.responses.create(input=[*INPUT, *whole.output, *results], **fields)
    turns = [calling(CALLS, "So:", as_text=True), *[{"role": "tool", "content": "Done."}] * 3]
    nested = [{"type": each.pop("type"), "function": each} for each in map(dict, FLAT_TOOLS)]
    chat = caller.chat.completions.create(
        model="any", messages=[*QUESTION, *turns], tools=nested, max_tokens=1
    )
    assert later.usage.input_tokens == chat.usage.prompt_tokens


def test_a_completion_goes_on_from_its_prompt_as_the_source_model_does(client, base):
    inputs = source_model.processor_of(base).tokenizer("The cat", return_tensors="pt")
    output = source_model.model_of(base).generate(**inputs, max_new_tokens=16, do_sample=False)
    expected = source_model.text_of(base, output[0, -16:].tolist())
    fields = {"model": "tiny", "prompt": "The cat"}
    whole = valid(
        Completion, client.direct.post("/v1/completions", json=fields | {"logprobs": 2}).text
    )
    assert (whole.choices[0].text, len(whole.choices[0].logprobs.tokens)) == (expected, 16)
    chunks = client.completions.create(stream=True, echo=True, **fields)
    assert "".join(each.choices[0].text for each in chunks) == f"The cat{expected}"


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        ("responses", "previous_response_id", "resp_1"),
        ("responses", "store", True),
        ("responses", "background", True),
        ("responses", "truncation", "auto"),
        ("responses", "include", ["file_search_call.results"]),
        ("responses", "tools", [{"type": "web_search"}]),
        ("responses", "input", [{"type": "item_reference", "id": "a"}]),
        ("responses", "verbosity", "low"),
        ("responses", "reasoning_effort", "high"),
        ("responses", "unheard_of", 1),
        ("completions", "use_beam_search", True),
        ("completions", "suffix", "end"),
        ("completions", "best_of", 3),
        ("completions", "prompt", [[1, 2]]),
        ("completions", "unheard_of", 1),
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, route, name, value):
    fields = {"input" if route == "responses" else "prompt": "A", name: value}
    reply = client.direct.post(f"/v1/{route}", json=fields)
    assert (reply.status_code, name in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+é"}, r"\d{3}/[a-c]+é"),
        ({"guided_regex": "(yes|no)\n"}, "(yes|no)\n"),
        ({"structured_outputs": {"choice": ['a "cat"', "dog.*"]}}, r'a "cat"|dog\.\*'),
        ({"guided_choice": ["<|im_end|>"]}, r"<\|im_end\|>"),
    ],
)
def test_an_answer_keeps_to_a_pattern_or_a_choice(client, fields, pattern):
    answer = client.chat.completions.create(
        model="tiny", messages=QUESTION, n=6, temperature=1, seed=0, extra_body=fields
    )
    assert all(re.fullmatch(pattern, each.message.content) for each in answer.choices)


def test_each_request_logs_one_line_without_its_content(client, logged, request):
    logger = logging.getLogger("mmexport")
    request.addfinalizer(partial(logger.setLevel, logger.level))
    logger.setLevel(logging.INFO)
    answer = client.chat.completions.create(model="tiny", messages=ask("Secret."), max_tokens=4)
    client.direct.post("/v1/chat/completions", json={"messages": [{"role": "Secret"}]})
    first, second = logged().splitlines()
    figures = dict(each.split("=") for each in first.split()[1:])
    assert (figures["id"], figures["outcome"], figures["generated_tokens"]) == (
        answer.id,
        "ok",
        "4",
    )
    assert int(figures["prompt_tokens"]) == answer.usage.prompt_tokens
    assert 0 < float(figures["first_token_seconds"]) <= float(figures["seconds"])
    assert "outcome=invalid" in second
    assert "Secret" not in logged()
