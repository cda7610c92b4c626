"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.messages import INLINE, read_messages, single_question
from mmexport.runtime.result import Answer, Delta, Result
from mmexport.runtime.sampling.params import params_from_json, template_of
from mmexport.runtime.serving.openai.http import Event, Reply, json_response
from mmexport.runtime.serving.service import Service

FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_HINTS = ("language", "prompt", "chunking_strategy")  # ignored: the models take no hints


async def transcribe(service: Service, translates: bool, request: Request) -> Response:
    model = service.model
    with service.counting_refusals():
        audio, fields = await _read_form(request)
        if (kind := fields.pop("response_format", "json")) not in FORMATS:
            raise MMExportError(f"response_format is {kind!r:.80}: use one of {', '.join(FORMATS)}")
        language = fields.pop("to_language", "English") if translates else None
        if not isinstance(language, str | None):
            raise MMExportError("to_language must be one language")
        spoken = language or fields.get("language", "unknown")
        streams = str(fields.get("stream")).lower() in ("true", "1")
        others = {name: value for name, value in fields.items() if name not in _HINTS}
        settings = params_from_json(others, model.manifest.sampling)

    def ask(ticket: Ticket) -> Answer:
        turns = read_messages(single_question(None, [{"audio": audio}]), INLINE)
        return model.answer(turns, settings, template_of(fields), language, ticket)

    reply = Reply(service, request, ask, streams)
    if streams:
        return await reply.stream(_events)
    result = await reply.result()
    if kind == "json":
        return json_response(_summary(result))
    if kind == "verbose_json":
        task = "translate" if translates else "transcribe"
        return json_response({"task": task, "language": spoken, **_verbose(result)})
    return PlainTextResponse(f"{result.text}\n" if kind == "text" else _subtitles(result, kind))


async def _read_form(request: Request) -> tuple[bytes, dict[str, Any]]:
    async with request.form(max_files=1, max_fields=32) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise MMExportError("upload the recording as the multipart field named file")
        if "word" in form.getlist("timestamp_granularities[]"):
            raise MMExportError("this model gives no times for words, only for segments")
        fields: dict[str, Any] = {}
        for name, value in form.multi_items():
            name, bracket, key = name.removesuffix("]").partition("[")  # name[] or name[key]
            if value and name not in ("file", "timestamp_granularities"):
                fields[name] = _extended(fields.get(name), key, value) if bracket else value
        return await file.read(), fields


def _extended(earlier: object, key: str, value: object) -> object:
    if key:
        return (earlier if isinstance(earlier, dict) else {}) | {key: value}
    return [*(earlier if isinstance(earlier, list) else []), value]


def _summary(result: Result) -> dict[str, Any]:
    """OpenAI's transcription object, plus `finish_reason`, without which a cut-off is hidden."""
    tokens = result.prompt_tokens, len(result.token_ids)
    usage = dict(zip(("input_tokens", "output_tokens"), tokens, strict=True))
    return {
        "text": result.text,
        "usage": {"type": "tokens", **usage, "total_tokens": sum(tokens)},
        "finish_reason": result.finish_reason,
    }


def _events(event: Event) -> list[object]:
    if not isinstance(event, Delta):
        return [{"type": "transcript.text.done", **_summary(event)}]
    return [{"type": "transcript.text.delta", "delta": event.text}] if event.text else []


def _verbose(result: Result) -> Mapping[str, Any]:
    segments = [
        {"id": n, "start": s.start, "end": s.end, "text": s.text, "tokens": s.token_ids}
        for n, s in enumerate(result.segments)
    ]
    duration = max((segment.end for segment in result.segments), default=0)
    ending = {"finish_reason": result.finish_reason}
    return {"duration": duration, "text": result.text, "segments": segments, **ending}


def _subtitles(result: Result, kind: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text.replace(".", ",") if kind == "srt" else text

    cues = ["WEBVTT\n"] if kind == "vtt" else []
    spoken = (segment for segment in result.segments if segment.text.strip())
    for number, segment in enumerate(spoken, 1):
        text = " ".join(segment.text.split())  # a blank line would end the cue
        text = html.escape(text, quote=False) if kind == "vtt" else text
        cues.append(f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{text}\n")
    return "\n".join(cues)
