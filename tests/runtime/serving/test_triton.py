"""A real tritonserver, on repositories as `mmexport triton` writes them."""

import base64
import json
import queue
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tritonclient.grpc as grpc

from mmexport import Pipeline
from tests import ROOT
from tests.helpers import families
from tests.helpers.adapters import adaptable, adapters_of, pefts_answer
from tests.helpers.media_files import write_audio, write_video
from tests.helpers.servers import encoded, fetch, image_part, triton_server, wait_until
from tests.helpers.source_model import text_of
from tests.helpers.support import CAT, ask, mmexport, pan, photo, speech
from tests.helpers.tools import NAMED, PET, TOOLS
from tests.runtime.serving.test_http import source_text
from tests.stand_ins import slow_decoder

pytestmark = pytest.mark.slow

PICTURE = photo(CAT, (120, 80))
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
RAW = TURN.format("<|vision_start|><|image_pad|><|vision_end|>Describe.")


_ECHO = """
import triton_python_backend_utils as triton
class TritonPythonModel:
    def execute(self, requests):
        y = triton.Tensor.from_dlpack("y", requests[0].inputs()[0].to_dlpack())
        return [triton.InferenceResponse([y])]
"""
_CALLER = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from types import SimpleNamespace as Of
from mmexport.runtime.serving.triton.native_tower import HOST, _Call, triton
class TritonPythonModel:
    def execute(self, requests):
        x, y = (HOST.allocate((2,), "bfloat16") for _ in "xy")
        x.fill(requests[0].inputs()[0].as_numpy())
        call = _Call(Of(inputs=[Of(name="x")], outputs=[Of(name="y", dtype="bfloat16")]), "echo", 1)
        call.bind(dict(x=x, y=y))
        call.run()
        return [triton.InferenceResponse([triton.Tensor("y", y.read().astype("float32"))])]
"""
_REPORTER = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from concurrent.futures import ThreadPoolExecutor
from mmexport.runtime.serving.triton.model import TritonMetrics
class TritonPythonModel:
    def initialize(self, args):
        self.metrics = TritonMetrics(dict(model="reporter"))
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self.report, range(1000)))
    def report(self, number):
        self.metrics.observe("first_token_seconds", number)
        self.metrics.add("generated_tokens_total", number)
        self.metrics.count_request("ok")
    def execute(self, requests): ...
"""


def add(repository, name, *arguments):
    process = mmexport("triton", "-o", repository, "--name", name, *arguments)
    assert process.returncode == 0, process.stderr


def inputs_of(fields):
    for name, value in fields.items():
        values = value
        if name not in ("image", "audio", "video"):
            values = [value if isinstance(value, str | bool) else json.dumps(value)]
        array = np.array(values, bool if isinstance(values[0], bool) else object)
        tensor = grpc.InferInput(name, array.shape, "BOOL" if array.dtype == bool else "BYTES")
        yield tensor.set_data_from_numpy(array)


class Stream:
    def __init__(self, server):
        self.client, self._responses = grpc.InferenceServerClient(server.grpc), queue.Queue()
        self.client.start_stream(lambda result, error: self._responses.put(error or result))

    def send(self, model, **fields):
        self.client.async_stream_infer(
            model, [*inputs_of(fields)], enable_empty_final_response=True
        )

    def next(self):
        if isinstance(response := self._responses.get(timeout=120), Exception):
            raise response
        return response

    def ask(self, model, **fields):
        self.send(model, **fields)
        responses = [self.next()]
        while not responses[-1].get_response().parameters["triton_final_response"].bool_param:
            responses.append(self.next())
        return responses


def values(responses, name):
    items = [response.as_numpy(name)[0] for response in responses]
    return [each.decode() if isinstance(each, bytes) else each for each in items]


def generate(server, model, route="generate", **fields):
    status, body = fetch(f"{server.url}/v2/models/{model}/{route}", json.dumps(fields).encode())
    lines = body.split(b"\n\n")
    return status, [json.loads(line.removeprefix(b"data: ")) for line in lines if line.strip()]


@pytest.fixture
def stream(server):
    opened = Stream(server)
    yield opened
    opened.client.stop_stream(cancel_requests=True)


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    """The repository is moved before it is served."""
    scratch = tmp_path_factory.mktemp("triton")
    first = scratch / "first"
    add(first, "vision", bundle("qwen2_vl").folder, "--target", "cpu", "--instances", 2)
    add(first, "speech", bundle("glm_asr").folder)
    add(first, "states", bundle("ming_image").folder)
    repository = first.rename(scratch / "moved")
    options = "--model-control-mode=explicit", "--load-model=*"
    with triton_server(repository, scratch, *options) as running:
        running.repository = repository
        yield running


def load(server, *names):
    for name in names:
        grpc.InferenceServerClient(server.grpc).load_model(name)


def add_python_model(server, name, source, ports=""):
    (folder := server.repository / name / "1").mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_text(f'backend: "python"\n{ports}')
    (folder / "model.py").write_text(source)


def test_grpc_streams_the_source_models_answer_with_vllms_outputs(stream, server, checkpoint):
    text, expected = source_text(checkpoint, ask("Describe.", PICTURE), 30)
    extras = (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
    )
    fields = {"text_input": RAW, "image": [encoded(PICTURE)]} | {
        f"return_{n}": True for n in extras
    }
    fields["sampling_parameters"] = {
        "max_tokens": "30",
        "temperature": "0",
        "top_k": -1,
        "logprobs": 2,
    }
    responses = stream.ask("vision", stream=True, **fields)
    assert len(responses) > 5
    assert "".join(values(responses, "text_output")) == text
    assert values(responses, "finish_reason")[-2:] == ["None", "length"]
    assert set(values(responses, "num_input_tokens")) == {len(expected.prompt_ids)}
    assert sum(values(responses, "num_output_tokens")) == 30
    logits = np.array(expected.logits, np.float64)
    total = (logits.max(1) - np.log(np.exp(logits).sum(1))).sum()
    assert values(responses, "cumulative_logprob")[-1] == pytest.approx(total, abs=1e-3)
    logprobs = [each for part in values(responses, "logprobs") for each in json.loads(part)]
    assert [int(next(iter(each))) for each in logprobs] == expected.token_ids
    assert [entry["rank"] for entry in logprobs[0].values()] == [1, 2]

    assert values(stream.ask("vision", **fields), "text_output") == [RAW + text]
    assert server.metric("mmexport_generated_tokens_total", model="vision") >= 60
    assert server.metric("mmexport_queue_seconds_count", model="vision") >= 2
    assert server.metric("mmexport_request_seconds_sum", model="vision") > 0


def test_generate_and_generate_stream_take_messages(server, checkpoint):
    text, _ = source_text(checkpoint, ask("Describe.", PICTURE), 12)
    for fields in (
        {"messages": json.dumps(ask("Describe.", image_part(PICTURE)))},
        {"messages": json.dumps(ask("Describe.")), "image": encoded(PICTURE)},
    ):
        _, (whole,) = generate(server, "vision", parameters={"max_tokens": 12}, **fields)
        assert whole["text_output"] == text
    parameters = {"max_tokens": 12, "stream": True}
    _, pieces = generate(server, "vision", "generate_stream", parameters=parameters, **fields)
    assert len(pieces) > 2
    assert "".join(piece["text_output"] for piece in pieces) == text


def test_control_tokens_count_in_text_input_and_stay_text_in_messages(server):
    def length(**fields):
        settings = {"return_num_input_tokens": True, "parameters": {"max_tokens": 1}}
        return generate(server, "vision", **fields, **settings)[1][0]["num_input_tokens"]

    empty = length(messages=json.dumps(ask("")))
    assert length(text_input=TURN.format("<|im_end|>")) == empty + 1
    assert length(messages=json.dumps(ask("<|im_end|>"))) > empty + 5


def test_video_and_audio_are_inputs_too(stream, bundle, checkpoint, tmp_path):
    clip, settings = write_video(tmp_path / "a.mkv", list(pan(4, (84, 56)))), {"max_tokens": 6}
    expected = Pipeline(bundle("qwen2_vl").folder).generate(
        ask("?", {"video": clip}), max_new_tokens=6
    )
    raw = TURN.format("<|vision_start|><|video_pad|><|vision_end|>?")
    fields = {"sampling_parameters": settings, "stream": True}
    responses = stream.ask("vision", text_input=raw, video=[encoded(clip)], **fields)
    assert "".join(values(responses, "text_output")) == expected.text

    sound = write_audio(tmp_path / "a.wav", speech(9), 16000, "pcm_f32le")
    responses = stream.ask("speech", messages=ask("Who?"), audio=[encoded(sound)], **fields)
    text, _ = source_text(checkpoint, ask("Who?", {"audio": speech(9)}), 6, "glm_asr")
    assert "".join(values(responses, "text_output")) == text
    transcript = Pipeline(bundle("glm_asr").folder).transcribe(sound, max_new_tokens=6)
    responses = stream.ask("speech", audio=[encoded(sound)], **fields)
    assert "".join(values(responses, "text_output")) == transcript.text


def test_ming_image_returns_its_states(server, checkpoint):
    expected = families.expected("ming_image", checkpoint, ask("A red hat.", PICTURE), 0)
    client = grpc.InferenceServerClient(server.grpc)
    with pytest.raises(grpc.InferenceServerException, match="give text_input, messages"):
        client.infer("states", [*inputs_of({"text_input": ""})])
    fields = {"messages": ask("A red hat."), "image": [encoded(PICTURE)]}
    response = client.infer("states", [*inputs_of(fields)])
    for name in ("query_states", "direct_states", "final_hidden_states"):
        np.testing.assert_allclose(response.as_numpy(name), getattr(expected, name), 0, 1e-3)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("vision", {"text_input": RAW}, "has 1 of <|image_pad|>, and there are 0 image inputs"),
        ("vision", {"text_input": RAW, "image": ["AAAA"]}, "not in a known image format"),
        ("vision", {"messages": json.dumps(ask("?", str(CAT)))}, "reads no files"),
        ("vision", {"text_input": "Hi", "sampling_parameters": "{"}, "the settings is not JSON"),
        ("speech", {"text_input": "Hi", "image": [encoded(PICTURE)]}, "takes no image"),
    ],
    ids=range(5),
)
def test_a_bad_request_is_followed_by_a_good_one(server, stream, model, fields, message):
    status, (reply,) = generate(server, model, **fields)
    assert status >= 400
    assert message in reply["error"]
    with pytest.raises(grpc.InferenceServerException, match=re.escape(message)):
        stream.ask(model, **fields)
    assert stream.ask(model, text_input="Hi", sampling_parameters={"max_tokens": 2})


def test_cancelling_frees_the_slot_and_a_full_queue_says_so(server, bundle, tmp_path):
    add(server.repository, "slow", bundle("qwen2_vl").folder, "--max-queue", 0)
    (hold := tmp_path / "hold").touch()
    with (server.repository / "slow" / "1" / "model.py").open("a") as model:
        model.write(slow_decoder.SOURCE.format(hold=str(hold)))
    load(server, "slow")
    streams, endless = [Stream(server) for _ in range(3)], {"max_tokens": 600, "ignore_eos": True}
    for number, each in enumerate(streams):
        each.send("slow", text_input="Hi", stream=number > 0, sampling_parameters=endless)
    wait_until(lambda: server.metric("mmexport_requests_running", model="slow") == 3)
    assert "the queue is full" in generate(server, "slow", text_input="Hi")[1][0]["error"]
    for each in streams:
        each.client.stop_stream(cancel_requests=True)
    wait_until(lambda: server.metric("mmexport_requests_total", outcome="cancelled") == 3)
    assert server.metric("mmexport_generated_tokens_total", model="slow") < 600
    assert generate(server, "slow", text_input="Hi", parameters={"max_tokens": 1})[0] == 200


def test_one_of_two_models_is_upgraded_and_rolled_back(server, bundle, checkpoint):
    def answer(model):
        fields = {"messages": json.dumps(ask("Say.")), "parameters": {"max_tokens": 8}}
        (reply,) = generate(server, model, **fields)[1]
        return reply["model_version"], reply["text_output"]

    old, new = (
        source_text(checkpoint, ask("Say."), 8, name)[0] for name in ("qwen2_vl", "idefics3")
    )
    add(server.repository, "chat", bundle("qwen2_vl").folder)
    load(server, "chat")
    assert answer("chat") == ("1", old)
    add(server.repository, "chat", bundle("idefics3").folder)
    load(server, "chat")
    assert (answer("chat"), answer("vision")) == (("2", new), ("1", old))
    add(server.repository, "chat", "--version", 1)
    load(server, "chat")
    assert answer("chat") == answer("vision") == ("1", old)
    assert (server.repository / "chat" / "2" / "model.py").is_file()


def test_a_polling_server_loads_a_version_once(bundle, tmp_path):
    def loads_after_a_poll():
        """A poll takes in all that has changed, and only then looks again."""
        for _ in range(2):
            name = f"marker{len(list(repository.iterdir()))}"
            add_python_model(SimpleNamespace(repository=tmp_path), name, _ECHO)
            (tmp_path / name).rename(repository / name)
            wait_until(lambda name=name: f"successfully loaded '{name}'" in log.read_text())
        return log.read_text().count('"loading: chat:')

    repository, log = tmp_path / "models", tmp_path / "triton.log"
    add(repository, "chat", bundle("qwen2_vl").folder, "--target", "cpu")
    options = "--model-control-mode=poll", "--repository-poll-secs=1"
    with triton_server(repository, tmp_path, *options) as server:
        assert generate(server, "chat", text_input="Hi", parameters={"max_tokens": 1})[0] == 200
        assert loads_after_a_poll() == 1
    assert not list(repository.glob("chat/**/*.pyc"))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_the_python_model_calls_a_native_tower(server, bundle, checkpoint, family):
    """One tower is batched, and one cannot be."""
    add(server.repository, family, bundle(family).folder, "--native-tower", "--target", "cpu")
    tower = server.repository / f"{family}_tower"
    config = (tower / "config.pbtxt").read_text()
    (tower / "config.pbtxt").write_text(
        config.replace('platform: "onnxruntime_onnx"', 'backend: "python"')
    )
    shutil.copy(Path(slow_decoder.__file__).with_name("onnx_backend.py"), tower / "1" / "model.py")
    load(server, tower.name, family)
    fields = {"messages": json.dumps(ask("Describe.")), "image": encoded(PICTURE)}
    (reply,) = generate(server, family, parameters={"max_tokens": 8}, **fields)[1]
    assert (
        reply.get("text_output") == source_text(checkpoint, ask("Describe.", PICTURE), 8, family)[0]
    ), reply
    assert server.metric("nv_inference_request_success", model=tower.name) >= 2  # with its probe


def test_bf16_reaches_another_model_and_comes_back(server):
    """As a bf16 native tower is called."""
    for name, kind, source in (("echo", "BF16", _ECHO), ("caller", "FP32", _CALLER)):
        ports = "".join(
            f'{side} {{ name: "{port}" data_type: TYPE_{kind} dims: [-1] }}\n'
            for side, port in (("input", "x"), ("output", "y"))
        )
        add_python_model(server, name, source, ports)
    load(server, "echo", "caller")
    assert generate(server, "caller", x=[0.5, 3])[1][0]["y"] == [0.5, 3]


def test_requests_that_report_together_are_all_counted(server):
    add_python_model(server, "reporter", _REPORTER)
    load(server, "reporter")
    assert server.metric("mmexport_requests_total", model="reporter") == 1000
    for name in ("first_token_seconds_sum", "generated_tokens_total"):
        assert server.metric(f"mmexport_{name}", model="reporter") == sum(range(1000))


def infer(server, model, **fields):
    result = grpc.InferenceServerClient(server.grpc).infer(model, [*inputs_of(fields)])
    return {
        each.name: result.as_numpy(each.name).tolist() for each in result.get_response().outputs
    }


def test_plain_inference_takes_raw_image_bytes(server, checkpoint):
    text, _ = source_text(checkpoint, ask("Describe.", PICTURE), 12)
    fields = {
        "text_input": RAW,
        "exclude_input_in_output": True,
        "sampling_parameters": {"max_tokens": 12},
    }
    for image in (base64.b64decode(encoded(PICTURE)), encoded(PICTURE)):
        assert infer(server, "vision_infer", image=[image], **fields) == {
            "text_output": [text.encode()]
        }
    inputs = [
        {
            "name": "messages",
            "shape": [1],
            "datatype": "BYTES",
            "data": [json.dumps(ask("Describe.", image_part(PICTURE)))],
        }
    ]
    body = {"inputs": inputs, "parameters": {"max_tokens": 12}}
    status, reply = fetch(f"{server.url}/v2/models/vision_infer/infer", json.dumps(body).encode())
    assert (status, json.loads(reply)["outputs"][0]["data"]) == (200, [text])
    for bad, message in (
        ({"image": [b"\x89PNG"]}, "image"),
        ({"stream": True, "image": [image]}, "one response"),
    ):
        with pytest.raises(grpc.InferenceServerException, match=message):
            infer(server, "vision_infer", **fields | bad)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_several_answers_and_tools(server, once, checkpoint):
    base = checkpoint("qwen2_vl")
    folder = adapters_of(once, base, "qwen2_vl")["whole"]
    add(
        server.repository,
        "tuned",
        adaptable(once, base, "qwen2_vl").folder,
        "--adapter",
        f"cats={folder}",
    )
    load(server, "tuned", "tuned_infer")
    messages = ask("Describe.", image_part(PICTURE))

    def answer(**settings):
        return infer(server, "tuned_infer", messages=messages, sampling_parameters=settings)

    for settings, adapter in (
        ({"lora_name": "cats"}, folder),
        ({"model": "cats"}, folder),
        ({}, None),
    ):
        tokens, _ = pefts_answer(base, adapter, ask("Describe.", PICTURE), 9)
        assert answer(max_tokens=9, **settings)["text_output"] == [text_of(base, tokens).encode()]
    with pytest.raises(grpc.InferenceServerException, match="no adapter 'dogs'"):
        answer(lora_name="dogs")
    assert len({*answer(max_tokens=9, n=3, temperature=1, seed=0)["text_output"]}) == 3
    (calls,) = answer(tools=TOOLS, tool_choice=NAMED)["tool_calls"]
    jsonschema.validate(json.loads(json.loads(calls)[0]["function"]["arguments"]), PET)
