"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.json_requests import listed
from mmexport.runtime.inputs.messages import INLINE, read_messages, single_question
from mmexport.runtime.result import Answer, Delta, Logprob, Result, Segment
from mmexport.runtime.sampling.params import MOST_LOGPROBS, SamplingParams, template_of
from mmexport.runtime.sampling.vocabulary import Vocabulary
from mmexport.runtime.serving.openai.chat import token_object
from mmexport.runtime.serving.openai.http import Event, Reply, json_response
from mmexport.runtime.serving.service import Service
from mmexport.runtime.serving.subtitles import subtitles

FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
# Accepted from any client, and used only by a model that names the language.
_HINTS = ("language", "languages", "prompt", "keywords", "chunking_strategy")
_SEEK_RATE = 100  # a segment's `seek` counts Whisper's frames of 10 ms
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


async def transcribe(service: Service, translates: bool, request: Request) -> Response:
    model = service.model
    with service.counting_refusals():
        audio, fields = await _read_form(request)
        if (kind := fields.pop("response_format", "json")) not in FORMATS:
            raise MMExportError(f"response_format is {kind!r:.80}: use one of {', '.join(FORMATS)}")
        language = fields.pop("to_language", "English") if translates else None
        if not isinstance(language, str | None):
            raise MMExportError("to_language must be one language")
        streams, allow_partial = _take_flag(fields, "stream"), _take_flag(fields, "allow_partial")
        scores = _take_extras(fields)
        others = {name: value for name, value in fields.items() if name not in _HINTS}
        stated, context = _stated_language(fields), None
        if model.manifest.language_tag:
            hints = [*listed(fields.get("prompt")), *listed(fields.get("keywords"))]
            others["language"], context = stated, " ".join(map(str, hints)) or None
        settings = service.settings_of(others)
        if scores or kind == "verbose_json":
            top = MOST_LOGPROBS if kind == "verbose_json" else 0
            settings = settings.with_logprobs(top)

    def ask(ticket: Ticket) -> Answer:
        part = {"audio": audio, "allow_partial": allow_partial}
        turns = read_messages(single_question(None, [part], context), INLINE)
        return model.answer(turns, settings, template_of(fields), language, ticket)

    reply = Reply(service, request, ask, streams)
    transcript = _Transcript(model.vocabulary, settings, scores)
    if streams:
        return await reply.stream(transcript.events)
    result = await reply.result()
    if kind == "json":
        return json_response(transcript.summary(result))
    if kind == "verbose_json":
        task = "translate" if translates else "transcribe"
        spoken = language or result.language or stated or "unknown"
        return json_response({"task": task, "language": spoken, **transcript.verbose(result)})
    cues = ((each.start, each.end, each.text) for each in result.segments)
    return PlainTextResponse(f"{result.text}\n" if kind == "text" else subtitles(cues, kind))


async def _read_form(request: Request) -> tuple[bytes, dict[str, Any]]:
    async with request.form(max_files=1) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise MMExportError("upload the recording as the multipart field named file")
        fields: dict[str, Any] = {}
        for name, value in form.multi_items():
            name, bracket, key = name.removesuffix("]").partition("[")  # name[] or name[key]
            if value and name != "file":
                fields[name] = _extended(fields.get(name), key, value) if bracket else value
        return await file.read(), fields


def _extended(earlier: object, key: str, value: object) -> object:
    if key:
        return (earlier if isinstance(earlier, dict) else {}) | {key: value}
    return [*(earlier if isinstance(earlier, list) else []), value]


def _take_flag(fields: dict[str, Any], name: str) -> bool:
    if (text := str(fields.pop(name, False)).lower()) not in _FLAGS:
        raise MMExportError(f"{name} is {text!r:.80}: use true or false")
    return _FLAGS[text]


def _take_extras(fields: dict[str, Any]) -> bool:
    """Removes the fields that ask for more than text. Returns whether logprobs are wanted."""
    for name in ("known_speaker_names", "known_speaker_references"):
        if name in fields:
            raise MMExportError(f"this model does not tell speakers apart: leave out {name}")
    if any(each != "segment" for each in listed(fields.pop("timestamp_granularities", None))):
        raise MMExportError("this model gives no times for words, only for segments")
    included = listed(fields.pop("include", None))
    if any(each != "logprobs" for each in included):
        raise MMExportError(f"include is {included!r:.80}: only logprobs can be included")
    return bool(included) or "logprobs" in fields


def _stated_language(fields: Mapping[str, Any]) -> str | None:
    named = listed(fields.get("language", fields.get("languages")))
    return str(named[0]) if len(named) == 1 else None


class _Transcript:
    """A result as OpenAI's objects, plus `finish_reason`, without which a cut-off is hidden."""

    def __init__(self, vocabulary: Vocabulary, settings: SamplingParams, scores: bool) -> None:
        self._vocabulary, self._settings, self._shows_logprobs = vocabulary, settings, scores

    def summary(self, result: Result) -> dict[str, Any]:
        tokens = result.prompt_tokens, len(result.token_ids)
        usage = dict(zip(("input_tokens", "output_tokens"), tokens, strict=True))
        return {
            "text": result.text,
            "usage": {"type": "tokens", **usage, "total_tokens": sum(tokens)},
            "finish_reason": result.finish_reason,
            **self._logprobs(result.logprobs),
        }

    def events(self, event: Event) -> list[object]:
        if not isinstance(event, Delta):
            return [{"type": "transcript.text.done", **self.summary(event)}]
        scores = self._logprobs([event.logprob] if event.logprob else [])
        delta = {"type": "transcript.text.delta", "delta": event.text, **scores}
        return [delta] if event.text or scores else []

    def verbose(self, result: Result) -> dict[str, Any]:
        logprobs = iter(result.logprobs)
        segments = [
            {"id": number, **self._segment(each, [*islice(logprobs, len(each.token_ids))])}
            for number, each in enumerate(result.segments)
        ]
        duration = max((segment.end for segment in result.segments), default=0)
        ending = {"finish_reason": result.finish_reason}
        return {"duration": duration, "text": result.text, "segments": segments, **ending}

    def _segment(self, segment: Segment, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        """The measures are Whisper's. With no token for silence, ending at once stands for it."""
        text, ends = segment.text.encode(), self._settings.end_token_ids
        silence = sum(math.exp(each.logprob) for each in logprobs[0].top if each.token_id in ends)
        return {
            "seek": round(segment.start * _SEEK_RATE),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": self._settings.temperature,
            "avg_logprob": fmean(each.logprob for each in logprobs),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": min(silence, 1.0),
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        if not self._shows_logprobs:
            return {}
        return {"logprobs": [token_object(self._vocabulary, each) for each in logprobs]}
