"""`/v1/responses`. Nothing is stored, so each request holds its whole conversation."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.json_requests import parse_object
from mmexport.runtime.inputs.messages import INLINE, read_messages
from mmexport.runtime.result import Answer, Delta, Result
from mmexport.runtime.sampling.params import SamplingParams, template_of
from mmexport.runtime.serving.openai.chat import stream_options
from mmexport.runtime.serving.openai.http import Event, Reply, describe_error, json_response
from mmexport.runtime.serving.openai.responses_input import as_chat
from mmexport.runtime.serving.service import Service

Item = dict[str, Any]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
# What each kind of item's events are named after, and the field that holds all of its text.
_STREAMED = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
}


async def respond(service: Service, request: Request) -> Response:
    with service.counting_refusals():
        given = parse_object(await request.body(), "the body")
        fields = as_chat(given)
        settings, template = service.settings_of(fields), template_of(fields)
        streams, _ = stream_options(fields)

    def ask(ticket: Ticket) -> Answer:
        turns = read_messages(fields["messages"], INLINE)
        return service.model.answer(turns, settings, template, ticket=ticket)

    response = _Response(settings.adapter or service.name, given, settings)
    reply = Reply(service, request, ask, streams, response.head["id"])
    if streams:
        return await reply.stream_text(response.lines)
    return json_response(response.whole(await reply.result()))


class _Response:
    """Builds the output items from a stream's deltas, and gives the events that tell of that."""

    def __init__(self, name: str, given: Mapping[str, Any], settings: SamplingParams) -> None:
        echoed = ("instructions", "max_output_tokens", "metadata", "reasoning", "text")
        self.head: Item = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "tools": given.get("tools") or [],
            "tool_choice": given.get("tool_choice") or "auto",
            **settings.model_dump(include={"parallel_tool_calls", "temperature", "top_p"}),
            **{name: given.get(name) for name in echoed},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._items: list[Item] = []
        self._text = ""  # of the last item
        self._numbers = count()
        self._has_begun = False

    def whole(self, result: Result) -> Item:
        for kind, text in (("reasoning", result.reasoning), ("message", result.text)):
            list(self._add(kind, text))
        for call in result.tool_calls:
            list(self._open("function_call", call_id=call.id, name=call.name))
            self._text = call.arguments
        return list(self._end(result))[-1]["response"]  # type: ignore[no-any-return]

    def lines(self, event: Event | MMExportError) -> str:
        return "".join(
            f"event: {each['type']}\ndata: {json.dumps(each | {'sequence_number': number})}\n\n"
            for each, number in zip(self._events(event), self._numbers, strict=False)
        )

    def _events(self, event: Event | MMExportError) -> Iterator[Item]:
        if not self._has_begun:
            self._has_begun = True
            yield from (self._state(name, "in_progress") for name in ("created", "in_progress"))
        if isinstance(event, MMExportError):
            status, body = describe_error(event)
            code = "server_error" if status >= 500 else "invalid_prompt"
            self.head["error"] = {"code": code, "message": body["error"]["message"]}
            yield self._state("failed", "failed")
        elif isinstance(event, Delta):
            yield from self._add("reasoning", event.reasoning)
            yield from self._add("message", event.text)
            for call in event.calls:
                if call.id:
                    yield from self._open("function_call", call_id=call.id, name=call.name)
                yield from self._add("function_call", call.arguments)
        else:
            yield from self._end(event)

    def _state(self, name: str, status: str) -> Item:
        response = self.head | {"status": status, "output": self._items}
        return {"type": f"response.{name}", "response": response}

    def _event(self, name: str, /, **fields: object) -> Item:
        item, index = self._items[-1], len(self._items) - 1
        if name.startswith("output_item"):
            fields["item"] = item
        else:
            fields["item_id"] = item["id"]
            fields |= {"content_index": 0} if "content" in item else {}
            fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return {"type": f"response.{name}", "output_index": index, **fields}

    def _part(self) -> Item:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _add(self, kind: str, text: str) -> Iterator[Item]:
        if text:
            if not self._items or self._items[-1]["type"] != kind:
                yield from self._open(kind)
            self._text += text
            yield self._event(f"{_STREAMED[kind][0]}.delta", delta=text)

    def _open(self, kind: str, **fields: object) -> Iterator[Item]:
        yield from self._close("completed")
        empty: dict[str, Item] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {"arguments": ""},
        }
        fields |= empty[kind]
        identity = f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._items.append({"id": identity, "type": kind, "status": "in_progress", **fields})
        self._text = ""
        yield self._event("output_item.added")
        if "content" in fields:
            yield self._event("content_part.added", part=self._part())

    def _close(self, status: str) -> Iterator[Item]:
        if not self._items:
            return
        item = self._items[-1]
        name, field = _STREAMED[item["type"]]
        named = {"name": item["name"]} if "name" in item else {}
        yield self._event(f"{name}.done", **{field: self._text}, **named)
        if "content" in item:
            yield self._event("content_part.done", part=self._part())
        item |= {"content": [self._part()]} if "content" in item else {field: self._text}
        item["status"] = status
        yield self._event("output_item.done")

    def _end(self, result: Result) -> Iterator[Item]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not self._items:
            yield from self._open("message")
        yield from self._close(status)
        if status == "incomplete":
            self.head["incomplete_details"] = {"reason": "max_output_tokens"}
        self.head["usage"] = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": result.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }
        yield self._state(status, status)
