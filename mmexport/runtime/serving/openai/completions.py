"""`/v1/completions`: text that goes on from a raw prompt."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.json_requests import listed, parse_object
from mmexport.runtime.inputs.messages import read_text
from mmexport.runtime.inputs.prompt import RawPrompt
from mmexport.runtime.result import Delta, Logprob, Result
from mmexport.runtime.serving.openai.chat import stream_options, usage_of
from mmexport.runtime.serving.openai.http import Event, Reply, json_response
from mmexport.runtime.serving.service import Service

USUAL_TOKENS = 16  # this route's default, at OpenAI and in vLLM


async def complete_text(service: Service, request: Request) -> Response:
    with service.counting_refusals():
        fields = parse_object(await request.body(), "the body")
        prompt, echoes = _take_prompt(fields)
        streams, streams_usage = stream_options(fields)
        if fields.keys().isdisjoint(("max_tokens", "max_completion_tokens", "max_new_tokens")):
            fields["max_tokens"] = USUAL_TOKENS
        settings = service.settings_of(fields)
        if echoes and settings.logprobs is not None:
            raise MMExportError("echo with logprobs would score the prompt, which is not supported")
    completion = _Completion(settings.adapter or service.name, prompt, echoes, streams_usage)
    reply = Reply(
        service,
        request,
        lambda ticket: service.model.answer(RawPrompt(prompt, ()), settings, ticket=ticket),
        streams,
        completion.head["id"],
    )
    if streams:
        return await reply.stream(completion.chunks)
    return json_response(completion.whole(await reply.result()))


def _take_prompt(fields: dict[str, Any]) -> tuple[str, bool]:
    prompts, echoes = listed(fields.pop("prompt", None)), fields.pop("echo", None) or False
    if len(prompts) != 1 or not isinstance(prompts[0], str):
        raise MMExportError("prompt must be one string: several, and token ids, are not supported")
    if not isinstance(echoes, bool):
        raise MMExportError("echo must be true or false")
    for name in ("suffix", "messages", "template"):
        if fields.pop(name, None):
            raise MMExportError(f"{name} is not supported here: leave it out")
    return read_text(prompts[0], "prompt"), echoes


class _Completion:
    def __init__(self, name: str, prompt: str, echoes: bool, streams_usage: bool) -> None:
        self.head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
        self.head |= {"created": int(time.time()), "model": name}
        self._echo, self._streams_usage = prompt * echoes, streams_usage
        self._start, self._sent = len(prompt), Counter[int]()  # tokens' characters, by choice
        self._begun: set[int] = set()

    def whole(self, result: Result) -> dict[str, Any]:
        choices = [
            self._choice(index, each.text, each.logprobs, each.finish_reason)
            for index, each in enumerate(result.answers)
        ]
        return self.head | {"choices": choices, "usage": usage_of(result)}

    def chunks(self, event: Event) -> list[object]:
        head = self.head | ({"usage": None} if self._streams_usage else {})
        if isinstance(event, Delta):
            logprobs = [event.logprob] if event.logprob else []
            choices = [self._choice(event.choice, event.text, logprobs, None)]
            return [head | {"choices": choices}] if choices[0]["text"] or logprobs else []
        ends = (self._choice(n, "", [], each.finish_reason) for n, each in enumerate(event.answers))
        usage = [head | {"choices": [], "usage": usage_of(event)}] * self._streams_usage
        return [*(head | {"choices": [each]} for each in ends), *usage]

    def _choice(
        self, index: int, text: str, logprobs: Sequence[Logprob], finish_reason: str | None
    ) -> dict[str, Any]:
        text, offsets = text if index in self._begun else self._echo + text, []
        self._begun.add(index)
        for each in logprobs:
            offsets.append(self._start + self._sent[index])
            self._sent[index] += len(each.token)
        scores = {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{t.token: t.logprob for t in (*each.top, each)} for each in logprobs],
            "text_offset": offsets,
        }
        choice = {"index": index, "text": text, "logprobs": scores if logprobs else None}
        return choice | {"finish_reason": finish_reason}
