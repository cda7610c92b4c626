"""`/v1/chat/completions`."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.json_requests import parse_object
from mmexport.runtime.inputs.messages import INLINE, read_messages
from mmexport.runtime.result import Answer, Delta, Logprob, Result
from mmexport.runtime.sampling.params import params_from_json, template_of
from mmexport.runtime.sampling.vocabulary import Vocabulary
from mmexport.runtime.serving.openai.http import Event, Reply, json_response
from mmexport.runtime.serving.service import Service


async def complete(service: Service, name: str, request: Request) -> Response:
    model = service.model
    with service.counting_refusals():
        fields = parse_object(await request.body(), "the body")
        settings, template = params_from_json(fields, model.manifest.sampling), template_of(fields)
        streams, options = fields.get("stream") or False, fields.get("stream_options") or {}
        if not isinstance(streams, bool) or not isinstance(options, dict):
            raise MMExportError("stream must be true or false, and stream_options an object")

    def ask(ticket: Ticket) -> Answer:
        turns = read_messages(fields.get("messages", []), INLINE)
        return model.answer(turns, settings, template, ticket=ticket)

    reply = Reply(service, request, ask, streams)
    completion = _Completion(name, model.vocabulary, bool(options.get("include_usage")))
    if streams:
        return await reply.stream(completion.chunks)
    return json_response(completion.whole(await reply.result()))


class _Completion:
    def __init__(self, name: str, vocabulary: Vocabulary, streams_usage: bool) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }
        self._vocabulary, self._streams_usage = vocabulary, streams_usage
        self._role = {"role": "assistant"}  # until it has been sent

    def whole(self, result: Result) -> dict[str, Any]:
        message = {"role": "assistant", "content": result.text, "refusal": None}
        message |= _reasoning(result.reasoning)
        choice = self._choice(result.logprobs, result.finish_reason) | {"message": message}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(result),
        }

    def chunks(self, event: Event) -> list[object]:
        head = self._head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if self._streams_usage else {}
        if isinstance(event, Delta):
            if not (event.text or event.reasoning or event.logprob or self._role):
                return []
            delta, self._role = (
                self._role | {"content": event.text} | _reasoning(event.reasoning),
                {},
            )
            choice = self._choice([event.logprob] if event.logprob else [], None)
            return [head | {"choices": [choice | {"delta": delta}]}]
        last = head | {"choices": [self._choice([], event.finish_reason) | {"delta": {}}]}
        usage = head | {"choices": [], "usage": _usage(event)}
        return [last, usage] if self._streams_usage else [last]

    def _choice(self, logprobs: Sequence[Logprob], finish_reason: str | None) -> dict[str, Any]:
        content = [
            self._token(each) | {"top_logprobs": list(map(self._token, each.top))}
            for each in logprobs
        ]
        scores = {"content": content, "refusal": None} if content else None
        return {"index": 0, "logprobs": scores, "finish_reason": finish_reason}

    def _token(self, logprob: Logprob) -> dict[str, Any]:
        return token_object(self._vocabulary, logprob)


def _reasoning(text: str) -> dict[str, str]:
    """OpenAI's protocol has no field for it, and clients look under one of two names."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def token_object(vocabulary: Vocabulary, logprob: Logprob) -> dict[str, Any]:
    raw = vocabulary.bytes_of(logprob.token_id)
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(raw)}


def _usage(result: Result) -> dict[str, Any]:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.token_ids),
        "total_tokens": result.prompt_tokens + len(result.token_ids),
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": result.accepted_tokens,
            "rejected_prediction_tokens": result.drafted_tokens - result.accepted_tokens,
        },
    }
