"""`/v1/chat/completions`."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.json_requests import parse_object
from mmexport.runtime.inputs.messages import INLINE, read_messages
from mmexport.runtime.result import Answer, CallDelta, Delta, Logprob, Result, ToolCall
from mmexport.runtime.sampling.params import template_of
from mmexport.runtime.sampling.vocabulary import Vocabulary
from mmexport.runtime.serving.openai.http import Event, Reply, json_response
from mmexport.runtime.serving.service import Service


async def complete(service: Service, request: Request) -> Response:
    model = service.model
    with service.counting_refusals():
        fields = parse_object(await request.body(), "the body")
        settings, template = service.settings_of(fields), template_of(fields)
        streams, streams_usage = stream_options(fields)

    def ask(ticket: Ticket) -> Answer:
        turns = read_messages(fields.get("messages", []), INLINE)
        return model.answer(turns, settings, template, ticket=ticket)

    completion = _Completion(settings.adapter or service.name, model.vocabulary, streams_usage)
    reply = Reply(service, request, ask, streams, completion.head["id"])
    if streams:
        return await reply.stream(completion.chunks)
    return json_response(completion.whole(await reply.result()))


def stream_options(fields: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether to stream, and whether to end the stream with the usage."""
    streams, options = fields.get("stream") or False, fields.get("stream_options") or {}
    if not isinstance(streams, bool) or not isinstance(options, dict):
        raise MMExportError("stream must be true or false, and stream_options an object")
    return streams, bool(options.get("include_usage"))


class _Completion:
    def __init__(self, name: str, vocabulary: Vocabulary, streams_usage: bool) -> None:
        self.head: dict[str, Any] = {"id": f"chatcmpl-{uuid.uuid4().hex}", "model": name}
        self.head["created"] = int(time.time())
        self._vocabulary, self._streams_usage = vocabulary, streams_usage
        self._begun: set[int] = set()  # the choices whose role has been sent

    def whole(self, result: Result) -> dict[str, Any]:
        choices = []
        for index, each in enumerate(result.answers):
            message = each.message | {"refusal": None} | _reasoning(each.reasoning)
            message |= {"content": None} if each.tool_calls and not each.text else {}
            choices.append(self._choice(index, each.logprobs, each.finish_reason, message=message))
        return self.head | {
            "object": "chat.completion",
            "choices": choices,
            "usage": usage_of(result),
        }

    def chunks(self, event: Event) -> list[object]:
        head = self.head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if self._streams_usage else {}
        if isinstance(event, Delta):
            delta: dict[str, Any] = {} if event.choice in self._begun else {"role": "assistant"}
            self._begun.add(event.choice)
            delta |= _reasoning(event.reasoning)
            delta |= {"tool_calls": list(map(_call, event.calls))} if event.calls else {}
            if not (delta or event.text or event.logprob):
                return []
            logprobs, delta["content"] = [event.logprob] if event.logprob else [], event.text
            return [head | {"choices": [self._choice(event.choice, logprobs, None, delta=delta)]}]
        ends = (self._choice(n, [], r.finish_reason, delta={}) for n, r in enumerate(event.answers))
        usage = [head | {"choices": [], "usage": usage_of(event)}] * self._streams_usage
        return [*(head | {"choices": [each]} for each in ends), *usage]

    def _choice(
        self, index: int, logprobs: Sequence[Logprob], finish_reason: str | None, **body: object
    ) -> dict[str, Any]:
        content = [
            self._token(each) | {"top_logprobs": list(map(self._token, each.top))}
            for each in logprobs
        ]
        scores = {"content": content, "refusal": None} if content else None
        return {"index": index, "logprobs": scores, "finish_reason": finish_reason, **body}

    def _token(self, logprob: Logprob) -> dict[str, Any]:
        return token_object(self._vocabulary, logprob)


def _call(delta: CallDelta) -> dict[str, Any]:
    if not delta.id:
        return {"index": delta.number, "function": {"arguments": delta.arguments}}
    return {"index": delta.number, **ToolCall(delta.id, delta.name, delta.arguments).as_openais()}


def _reasoning(text: str) -> dict[str, str]:
    """OpenAI's protocol has no field for it, and clients look under one of two names."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def token_object(vocabulary: Vocabulary, logprob: Logprob) -> dict[str, Any]:
    raw = vocabulary.bytes_of(logprob.token_id)
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(raw)}


def usage_of(result: Result) -> dict[str, Any]:
    answers = result.answers
    tokens, accepted = (
        sum(len(r.token_ids) for r in answers),
        sum(r.accepted_tokens for r in answers),
    )
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": result.prompt_tokens + tokens,
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": sum(each.reasoning_tokens for each in answers),
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": sum(each.drafted_tokens for each in answers) - accepted,
        },
    }
