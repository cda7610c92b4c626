"""Tool loops about an image, by clients that are not ours, against `serve` with trained weights."""

import json

import pytest
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from PIL import Image, ImageDraw
from pydantic import BaseModel
from pydantic_ai import Agent, ImageUrl
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.helpers.servers import http_server, image_part
from tests.helpers.support import ask
from tests.runtime.serving.test_http import client_of

pytestmark = pytest.mark.slow

QUESTION = "Look up the order number in this image. In which room is that order?"


def label():
    """Only the image holds the number. It is a strip, which is few tiles."""
    image = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(image).text((60, 90), "Order number: 48213", "black", font_size=64)
    return image_part(image)


class Order(BaseModel):
    order_number: int


@pytest.fixture(scope="module")
def server(smolvlm, tmp_path_factory):
    with http_server(smolvlm, tmp_path_factory.mktemp("serve") / "log") as running:
        yield running


def test_openais_client_completes_a_tool_loop(server):
    function = {"name": "room_of", "parameters": Order.model_json_schema()}
    fields = {
        "model": "any",
        "tools": [{"type": "function", "function": function}],
        "temperature": 0,
    }
    create, messages = client_of(server).chat.completions.create, ask(QUESTION, label())
    message = create(messages=messages, tool_choice="required", **fields).choices[0].message
    call = message.tool_calls[0]
    assert json.loads(call.function.arguments) == {"order_number": 48213}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "the kitchen"}]
    answer = create(messages=messages, tool_choice="none", max_tokens=30, **fields)
    assert "kitchen" in answer.choices[0].message.content.lower()


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_completes_a_tool_loop(server, api):
    direct, asked = DefaultAsyncHttpxClient(trust_env=False), []
    client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct)
    model = api("any", provider=OpenAIProvider(openai_client=client))

    def settings(context):
        """So small a model must be told when to use its tool, and when to answer."""
        choice = "none" if asked else ["room_of"]
        return {"temperature": 0, "max_tokens": 30, "tool_choice": choice}

    agent = Agent(model, model_settings=settings)

    @agent.tool_plain
    def room_of(order_number: int) -> str:
        asked.append(order_number)
        return "the kitchen"

    result = agent.run_sync(
        [ImageUrl(label()["image_url"]["url"], media_type="image/png"), QUESTION]
    )
    assert asked == [48213]
    assert "kitchen" in result.output.lower()
