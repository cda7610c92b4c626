"""Requests and responses, held against the types of the `openai` package."""

import json
import zlib
from typing import get_type_hints

import openai
import pytest
import torch
from openai.types import ErrorObject, Model, audio
from openai.types.audio import transcription_create_params as transcription
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from mmexport import Pipeline
from mmexport.runtime.enums import Target
from mmexport.runtime.serving.openai.app import create_app
from tests.helpers import source_model
from tests.helpers.media_files import write_audio
from tests.helpers.running import on_cpu
from tests.helpers.servers import encoded
from tests.helpers.support import ask, speech

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by OpenAI: translations

# A value for each of OpenAI's audio parameters. A new parameter fails the test until it is here.
ACCEPTED = {
    "model": "whisper-1",
    "chunking_strategy": {"type": "server_vad", "threshold": 0.5},
    "include": ["logprobs"],
    "keywords": [f"word {number}" for number in range(100)],
    "language": "de",
    "languages": ["de", "fr"],
    "prompt": "A talk.",
    "response_format": "json",
    "stream": False,
    "temperature": 0,
    "timestamp_granularities": ["segment"],
}
REFUSED = {"known_speaker_names": ["Ann"], "known_speaker_references": ["data:;base64,AAAA"]}


@pytest.fixture(scope="module")
def server(bundle):
    return TestClient(create_app(on_cpu(bundle("glm_asr"), Target.CPU), "tiny", None, 10**8))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    return lambda seconds: write_audio(folder / "a.wav", speech(seconds), 16000, "pcm_f32le")


def upload(server, file, route="transcriptions", **fields):
    files, data = {"file": file.read_bytes()}, {"max_tokens": 4, **fields}
    return server.post(f"/v1/audio/{route}", files=files, data=data)


def chat(server, content="Say.", **fields):
    body = {"model": "any", "messages": [{"role": "user", "content": content}], "max_tokens": 4}
    return server.post("/v1/chat/completions", json=body | fields)


def valid(kind, text):
    return TypeAdapter(kind).validate_json(text, strict=True)


def events(reply):
    *lines, last, _ = (line.removeprefix("data: ") for line in reply.text.split("\n\n"))
    assert last == "[DONE]"
    return lines


def test_every_audio_parameter_is_accepted_or_refused_by_name(server, recording):
    client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=server)
    given = {"file": recording(1), "model": "m", "extra_body": {"max_tokens": 3}}
    for route, kind in (
        (client.audio.transcriptions, transcription.TranscriptionCreateParamsStreaming),
        (client.audio.translations, audio.TranslationCreateParams),
    ):
        plain = route.create(**given).text
        for name in get_type_hints(kind).keys() - {"file"}:
            if name in REFUSED:
                with pytest.raises(openai.BadRequestError, match=f"apart: leave out {name}"):
                    route.create(**given, **{name: REFUSED[name]})
            else:
                assert route.create(**given | {name: ACCEPTED[name]}).text == plain


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamp_granularities[]": ["segment", "word"]}, "no times for words"),
        ({"timestamp_granularities": "word"}, "no times for words"),
        ({"response_format": "diarized_json"}, "use one of json"),
        ({"include[]": "speakers"}, "only logprobs"),
        ({"stream": "maybe"}, "use true or false"),
    ],
)
def test_what_a_transcript_cannot_have_is_refused(server, recording, fields, message):
    reply = upload(server, recording(1), **fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_transcripts_have_openais_types(server, recording):
    file, scored = recording(9), {"include[]": "logprobs"}
    whole = valid(audio.Transcription, upload(server, file, **scored).text)
    assert len(whole.logprobs) == whole.usage.output_tokens
    assert valid(audio.Transcription, upload(server, file).text).logprobs is None
    valid(audio.Translation, upload(server, file, "translations").text)

    *deltas, last = events(upload(server, file, stream="true", **scored))
    deltas = [valid(audio.TranscriptionTextDeltaEvent, each) for each in deltas]
    streamed = [each.logprob for delta in deltas for each in delta.logprobs]
    assert streamed == pytest.approx([each.logprob for each in whole.logprobs])
    assert valid(audio.TranscriptionTextDoneEvent, last).text == whole.text

    verbose = {"response_format": "verbose_json", "languages[]": "de"}
    valid(audio.TranslationVerbose, upload(server, file, "translations", **verbose).text)
    timed = valid(audio.TranscriptionVerbose, upload(server, file, **verbose).text)
    assert (timed.language, timed.text) == ("de", whole.text)
    assert len(timed.segments) > 1
    assert upload(server, file, num_beams=2, **verbose).status_code == 400  # it needs scores
    for segment in timed.segments:
        own, streamed = streamed[: len(segment.tokens)], streamed[len(segment.tokens) :]
        assert segment.avg_logprob == pytest.approx(sum(own) / len(own))
        assert segment.seek == round(100 * segment.start)


@pytest.mark.slow
def test_a_segments_measures_are_the_source_models(recording, checkpoint, bundle):
    source, manifest = checkpoint("glm_asr"), bundle("glm_asr").manifest
    question = ask(manifest.media.audio.transcribe, {"audio": speech(2)})
    with torch.no_grad():
        logits = source_model.model_of(source)(**source_model.inputs_for(source, question)).logits
    logprobs = logits[0, -1].log_softmax(-1)
    first, second = logprobs.topk(2).indices.tolist()

    fields = {"response_format": "verbose_json", "max_tokens": 1, "top_k": 1, "temperature": 0.5}
    ending = manifest.sampling.model_copy(update={"end_token_ids": (second,)})
    model = on_cpu(bundle("glm_asr"), Target.CPU)
    model.manifest = manifest.model_copy(update={"sampling": ending})
    server = TestClient(create_app(model, "tiny", None, 10**8))
    (segment,) = upload(server, recording(2), **fields).json()["segments"]
    assert (segment["tokens"], segment["temperature"]) == ([first], 0.5)
    assert segment["avg_logprob"] == pytest.approx(logprobs[first].item(), abs=1e-4)
    text = segment["text"].encode()
    assert segment["compression_ratio"] == len(text) / len(zlib.compress(text))
    assert segment["no_speech_prob"] == pytest.approx(logprobs[second].exp().item(), rel=1e-3)


def test_completions_and_models_have_openais_types(server):
    scored = {"logprobs": True, "top_logprobs": 2}
    assert valid(ChatCompletion, chat(server, **scored).text).usage.completion_tokens == 4
    for counts in (True, False):
        lines = events(
            chat(server, stream=True, stream_options={"include_usage": counts}, **scored)
        )
        assert valid(ChatCompletionChunk, lines[-1]).usage or not counts
        for line in lines[:-1]:
            valid(ChatCompletionChunk, line)
            assert json.loads(line).get("usage", "absent") == (None if counts else "absent")
    (listed,) = server.get("/v1/models").json()["data"]
    assert valid(Model, json.dumps(listed)) == valid(Model, server.get("/v1/models/tiny").text)


def test_errors_have_openais_type_and_a_long_prompt_its_code(server, recording):
    def code_of(reply):
        return reply.status_code, valid(ErrorObject, json.dumps(reply.json()["error"])).code

    heard = [{"input_audio": {"data": encoded(recording(90))}}, {"text": "Who?"}]
    for content in ("~" * 800, "~" * 200_000, heard):
        assert code_of(chat(server, content, stream=True)) == (400, "context_length_exceeded")
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    others = [chat(server, top_p=7), server.get("/v1/chat/completions"), server.get("/v2")]
    others += [server.post("/v1/audio/transcriptions", content=b"no form", headers=form)]
    assert [*map(code_of, others)] == [(400, None), (405, None), (404, None), (400, None)]


def test_reasoning_has_fields_of_its_own_whole_and_streamed(bundle):
    server = TestClient(create_app(on_cpu(bundle("qwen3_5"), Target.CPU), "tiny", None, 10**8))
    (plain,), (thought,) = (
        chat(server, reasoning_effort=e).json()["choices"] for e in ("none", "low")
    )
    assert plain["message"]["content"]
    assert "reasoning_content" not in plain["message"]
    assert thought["message"]["content"] == ""
    chunks = events(chat(server, stream=True, chat_template_kwargs={"enable_thinking": True}))
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    for name in ("reasoning_content", "reasoning"):
        assert "".join(delta.get(name, "") for delta in deltas) == thought["message"][name] != ""


def test_a_model_that_takes_hints_gets_the_language_and_the_prompt(bundle, recording):
    built = bundle("qwen3_asr")
    server = TestClient(create_app(on_cpu(built, Target.CPU), "tiny", None, 10**8))
    hints = {"language": "de", "prompt": "Cats.", "response_format": "verbose_json"}
    reply = upload(server, file := recording(2), **hints).json()
    pipeline = Pipeline(built.folder, target="cpu")
    expected = pipeline.transcribe(file, language="de", system="Cats.", max_new_tokens=4)
    assert (reply["language"], reply["segments"][0]["tokens"]) == ("German", expected.token_ids)
    assert upload(server, file, "translations").status_code == 400
