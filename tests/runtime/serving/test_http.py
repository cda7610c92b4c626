"""`mmexport serve`, driven by OpenAI's own client."""

import base64
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import jsonschema
import openai
import pytest

from mmexport import Pipeline
from tests import ROOT
from tests.helpers import source_model
from tests.helpers.doc_examples import start_of_answer
from tests.helpers.media_files import write_audio, write_video
from tests.helpers.servers import encoded, fetch, http_server, image_part, wait_until
from tests.helpers.support import CAT, ask, error_of, mmexport, pan, photo, speech
from tests.runtime.test_executor import SCHEMA

pytestmark = pytest.mark.slow

KEY, PICTURE = "a key", photo(CAT, (120, 80))
ENDLESS = {"max_tokens": 600, "extra_body": {"ignore_eos": True}}


def client_of(server, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct
    )


def chat(server, messages, **settings):
    return client_of(server).chat.completions.create(model="any", messages=messages, **settings)


def post(server, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    status, reply = fetch(f"{server.url}/v1/chat/completions", body, server.headers)
    return status, json.loads(reply)


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    log, options = (
        tmp_path_factory.mktemp("serve") / "log",
        ("--name", "tiny", "--max-body-size", "1MB", "--allow-origin", "http://App.example/"),
    )
    with http_server(bundle("qwen2_vl").folder, log, *options, api_key=KEY) as running:
        yield running
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def asr(bundle, tmp_path_factory):
    with http_server(bundle("glm_asr").folder, tmp_path_factory.mktemp("serve") / "log") as running:
        yield running


def source_text(checkpoint, messages, tokens, name="qwen2_vl"):
    expected = source_model.answer(checkpoint(name), messages, tokens)
    return source_model.text_of(checkpoint(name), expected.token_ids), expected


def test_the_manuals_client_prints_the_source_models_answer(
    server, checkpoint, capsys, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)
    exec(program.replace("http://127.0.0.1:8000", server.url).replace('"none"', repr(KEY)), {})
    assert capsys.readouterr().out.startswith(start_of_answer(checkpoint("qwen2_vl"), ask("Hello")))


def test_an_image_gets_the_source_models_answer_whole_and_streamed(server, checkpoint):
    text, expected = source_text(checkpoint, ask("Describe.", PICTURE), 30)
    messages, settings = ask("Describe.", image_part(PICTURE)), {"max_tokens": 30, "logprobs": True}
    whole = chat(server, messages, top_logprobs=2, temperature=0, n=1, user="me", **settings)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (text, "length", "tiny")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(expected.prompt_ids),
        30,
    )
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * 30

    *chunks, last = chat(
        server, messages, stream=True, stream_options={"include_usage": True}, **settings
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in choices) == text
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    tokens = [each for choice in choices[:-1] for each in choice.logprobs.content]
    assert [each.bytes for each in tokens] == [each.bytes for each in choice.logprobs.content]
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    assert server.metric("mmexport_generated_tokens_total") >= 60
    assert server.metric("mmexport_first_token_seconds_count") >= 2


def test_a_video_is_answered_as_its_file_is(server, bundle, tmp_path):
    clip = write_video(tmp_path / "clip.mkv", list(pan(6, (84, 56))))
    expected = Pipeline(bundle("qwen2_vl").folder).generate(
        ask("?", {"video": clip}), max_new_tokens=9
    )
    part = {"video_url": {"url": f"data:video/x-matroska;base64,{encoded(clip)}"}}
    answer = chat(server, ask("?", part), max_completion_tokens=9)
    assert answer.choices[0].message.content == expected.text


def test_a_response_format_is_kept_to(server):
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "schema": SCHEMA, "strict": True},
    }
    answer = chat(server, ask("Say."), response_format=wanted, temperature=1, seed=-1)
    jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)


def test_typed_control_tokens_stay_text_and_grounding_tokens_work(server):
    def length(text):
        return chat(server, ask(text), max_tokens=1).usage.prompt_tokens

    assert length("<|box_start|>") == length("") + 1
    for token in ("<|im_end|>", "<|image_pad|>"):
        assert length(token) > length("") + 5


def test_no_request_makes_it_read_a_file_or_fetch_a_url(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        for source in (str(CAT), CAT.as_uri(), url, "cat.safetensors"):
            for part in ({"image_url": {"url": source}}, {"video": [source]}, {"path": source}):
                part = {"type": "image"} | part if "path" in part else part
                status, reply = post(server, {"messages": ask("?", part)})
                assert status == 400
                assert "reads no files and fetches no URLs" in reply["error"]["message"]
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        part = {"type": "video", "base64": base64.b64encode(playlist.encode()).decode()}
        assert post(server, {"messages": ask("?", part)})[0] == 400
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{oops", "the body is not JSON"),
        (b"[" * 100_000, "nested more than 200 deep"),
        (b"[]", "must be a JSON object"),
        ({}, "messages must be a non-empty list"),
        ({"messages": [{"role": "bot", "content": "x"}]}, "has role 'bot'"),
        ({"messages": ask("\ud800")}, "the body is not JSON"),
        ({"messages": ask("~" * 800), "stream": True}, "this bundle holds 700"),
        ({"messages": ask("?", {"image_url": {"url": "data:;base64,AAAA"}})}, "image format"),
        ({"messages": ask("?"), "temperature": -1}, "temperature is -1"),
        ({"messages": ask("?"), "verbosity": "low"}, "which is not supported"),
        ({"messages": ask("?"), "best": 2}, "unknown setting 'best'"),
        ({"messages": ask("?"), "response_format": "json"}, "response_format must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_openais_error_and_the_next_is_answered(server, body, message):
    status, reply = post(server, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert message in reply["error"]["message"]
    assert chat(server, ask("Say."), max_tokens=1).usage.completion_tokens == 1


def test_all_but_health_needs_the_key_and_it_listens_on_loopback(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client_of(server).models.list()] == ["tiny"]
    with pytest.raises(openai.AuthenticationError, match="API key is missing or wrong"):
        client_of(server, "wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client_of(server).embeddings.create(model="tiny", input="x")
    assert [fetch(f"{server.url}/{path}")[0] for path in ("health", "metrics")] == [200, 401]


def test_only_the_named_origins_pages_are_let_in(server):
    pages = [[*server.headers, ("Origin", f"http://{name}.example")] for name in ("app", "other")]
    assert [fetch(f"{server.url}/v1/models", headers=each)[0] for each in pages] == [200, 403]


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(server):
    with pytest.raises(openai.APIStatusError, match="over 1,000,000 bytes") as refusal:
        chat(server, ask("~" * 10**6))
    assert refusal.value.status_code == 413
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", [b" " * 10**5] * 11, dict(server.headers))
    assert connection.getresponse().status == 413


def test_a_full_queue_says_so_a_client_that_leaves_is_dropped_and_sigterm_drains(bundle, tmp_path):
    log = tmp_path / "log"
    (hold := tmp_path / "hold").touch()
    with http_server(bundle("qwen2_vl").folder, log, "--max-queue", 0, hold=hold) as server:
        streams = [chat(server, ask("Say."), stream=True, **ENDLESS) for _ in range(2)]
        leaver = HTTPConnection(server.url.removeprefix("http://"))
        body = {"messages": ask("Say."), "max_tokens": 600, "ignore_eos": True}
        leaver.request("POST", "/v1/chat/completions", json.dumps(body))
        wait_until(lambda: server.metric("mmexport_requests_running") == 3)
        with pytest.raises(openai.RateLimitError, match="the queue is full"):
            chat(server, ask("Say."))
        leaver.close()
        streams.pop().close()
        wait_until(lambda: server.metric("mmexport_requests_total", outcome="cancelled") == 2)
        assert server.metric("mmexport_requests_running") == 1

        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIConnectionError):
            wait_until(lambda: not client_of(server).models.list())
        hold.unlink()
        assert list(streams[0])[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    assert "Traceback" not in log.read_text()


def test_clients_at_once_get_their_own_answers(server, checkpoint):
    questions = [ask(f"Say {number}.") for number in range(12)]
    with ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda each: chat(server, each, max_tokens=8), questions))
    texts = [answer.choices[0].message.content for answer in answers]
    assert texts == [source_text(checkpoint, each, 8)[0] for each in questions]


@pytest.mark.filterwarnings("ignore:deprecated")  # by OpenAI: translations
def test_audio_is_answered_transcribed_and_translated(asr, bundle, checkpoint, tmp_path):
    short = write_audio(tmp_path / "short.wav", speech(2), 16000, "pcm_f32le")
    part = {"input_audio": {"data": encoded(short), "format": "wav"}}
    expected = source_text(checkpoint, ask("Who?", {"audio": speech(2)}), 6, "glm_asr")[0]
    assert chat(asr, ask("Who?", part), max_tokens=6).choices[0].message.content == expected

    long = write_audio(tmp_path / "long.flac", speech(9), 16000, "flac")
    pipeline, audio = Pipeline(bundle("glm_asr").folder), client_of(asr).audio
    said, english = (
        pipeline.transcribe(long, translate_to=to, max_new_tokens=5) for to in (None, "en")
    )
    options = {"model": "whisper-1", "file": long, "extra_body": {"max_tokens": 5}}
    assert audio.transcriptions.create(language="de", **options).text == said.text != english.text
    assert audio.translations.create(**options).text == english.text
    assert audio.transcriptions.create(response_format="text", **options) == f"{said.text}\n"
    nested = {"max_tokens": 5, "stop": ["never", "said"], "seed": -1, "logit_bias": {"40": 0}}
    others = {"extra_body": nested, "chunking_strategy": {"type": "server_vad"}}
    assert audio.transcriptions.create(**options | others).text == said.text
    verbose = audio.transcriptions.create(response_format="verbose_json", **options)
    assert verbose.duration == 9
    assert [(s.start, s.text) for s in verbose.segments] == [
        (s.start, s.text) for s in said.segments
    ]
    subtitles = audio.transcriptions.create(response_format="srt", **options)
    assert subtitles.startswith("1\n00:00:00,000 --> 00:00:0")
    assert " --> 00:00:09,000\n" in subtitles
    *deltas, done = audio.transcriptions.create(stream=True, **options)
    assert "".join(each.delta for each in deltas) == done.text == said.text
    with pytest.raises(openai.BadRequestError, match="cannot read the audio"):
        audio.transcriptions.create(model="m", file=b"no audio")


def test_what_cannot_be_served_gives_one_message(server, bundle):
    port = server.url.rpartition(":")[2]
    assert "cannot listen" in error_of(mmexport("serve", bundle("qwen2_vl").folder, "--port", port))
    assert "writes no text" in error_of(mmexport("serve", bundle("ming_image").folder))
