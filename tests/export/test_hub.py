"""Fetching a checkpoint, from a stand-in for the hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from mmexport.export.checkpoint.hub import locate_settings
from mmexport.export.verify.against import as_built
from mmexport.runtime.bundle.manifest import Source
from tests.helpers.reading import COMMIT, essence, read, refusal, setting, with_only

OLDER = "d" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as any repository, and another as some/adapter. Its tag v1 is `OLDER`.

    `failure` is a part of a path, a status and a code.
    """

    def do_GET(self):
        folder = self.server.adapter if "some/adapter" in self.path else self.server.folder
        commit = OLDER if OLDER in self.path or "/v1" in self.path else COMMIT
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        (part, status, code), name = self.server.failure, Path(self.path).name
        if part in self.path:
            return self.reply(status, b"", {"X-Error-Code": code})
        if "/resolve/" in self.path:
            self.server.fetched.add(name)
            return self.reply(200, files[name], {"ETag": tags[name], "X-Repo-Commit": commit})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        answer = tree if "/tree/" in self.path else {"id": "some/model", "sha": commit}
        return self.reply(200, json.dumps(answer).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def aim_at(monkeypatch, address):
    endpoint = "http://{}:{}".format(*address)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failure, server.fetched = source, ("nowhere", 0, ""), set()
        aim_at(monkeypatch, server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (("/resolve/", 401, "GatedRepo"), "is gated: ask for access"),
        (("/resolve/", 403, "GatedRepo"), "is gated: ask for access"),
        (("/resolve/", 403, ""), "refused by the hub (HTTP 403)"),
        (("/api/", 401, ""), "check the name"),
        (("/api/", 404, "RepoNotFound"), "no such model"),
        (("/api/", 404, "RevisionNotFound"), "has no revision v2"),
        (("/api/", 503, ""), "HTTP 503: try again later"),
    ],
)
def test_a_hub_failure_is_named(hub, failure, message):
    hub.failure = failure
    assert message in refusal("some/model", revision="v2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_only("pytorch_model.bin"), "pytorch_model.bin is a pickle"),
        (setting("quantize_config", bits=3), "quantize_config.json has gptq with bits 3"),
        (setting("hf_quant_config", quantization={"quant_algo": "MXFP4"}), "quant_algo 'MXFP4'"),
        (setting("model.safetensors.index:weight_map", **{"a.absmax": "b"}), "(bitsandbytes"),
        (setting("config", model_type="qwen3_6"), "The nearest family is Qwen3.5,"),
        (setting("config", model_type="internvl4"), "The nearest family is InternVL,"),
        (setting("config", model_type="gemma3"), "The nearest family is Qwen3-VL,"),
        (setting("config:text_config", hidden_act="relu"), "hidden_act"),
        (setting("processor_config:image_processor", patch_size=16), "patch_size is 16"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_fetched(hub, change, message):
    change(hub.folder)
    assert message in refusal("some/model")
    assert not [name for name in hub.fetched if name.endswith((".bin", ".safetensors"))]


@pytest.mark.parametrize("by_setting", [False, True])
def test_without_a_network_only_a_cached_model_is_read(hub, checkpoint, monkeypatch, by_setting):
    clean = essence(read(checkpoint("qwen2_vl")))
    assert read("some/model").source.revision == COMMIT
    locate_settings(Source(model="some/half"))
    with socket.socket() as closed:  # bound and not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        aim_at(monkeypatch, closed.getsockname())
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_setting)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        assert essence(read("some/model")) == clean
        for name in ("some/other", "some/half"):
            assert "the hub cannot be reached" in refusal(name)


@pytest.fixture
def adapter(hub, tmp_path):
    hub.adapter = folder = tmp_path / "adapter"
    folder.mkdir()
    setting("adapter_config", peft_type="LORA")(folder)
    save_file({"model.norm.weight": torch.ones(96)}, folder / "adapter_model.safetensors")
    return folder


def test_a_hub_adapter_is_pinned_and_brings_its_settings(hub, adapter):
    setting("generation_config", max_new_tokens=7)(adapter)
    (adapter / "optimizer.pt").write_bytes(b"never fetched")
    assert read("some/model", lora="some/adapter").source.lora == f"some/adapter@{COMMIT}"
    built = read("some/model", revision="v1", lora="some/adapter@v1")
    assert (built.source.lora, built.text.sampling.max_new_tokens) == (f"some/adapter@{OLDER}", 7)
    assert "optimizer.pt" not in hub.fetched
    for lora in (None, "some/adapter"):  # as `verify --against` is given them
        assert as_built(Source(model="some/model", lora=lora), built.source) == built.source
    merged = Source(model="some/merged")
    assert as_built(merged, built.source) == merged


def test_a_hub_adapters_other_weights_are_not_skipped(adapter):
    save_file({"visual.merger.ln_q.bias": torch.ones(2)}, adapter / "vit.safetensors")
    assert "vit.safetensors may hold trained weights" in refusal("some/model", lora="some/adapter")


def test_the_base_is_built_at_the_revision_that_the_adapter_names(hub, adapter):
    setting("adapter_config", revision="v1")(adapter)
    lora, other = (
        str(adapter),
        f"trained on revision v1 of its base model, and this would be {COMMIT}",
    )
    assert read("some/model", lora=lora).source.revision == OLDER
    assert read("some/model", revision=OLDER, lora=lora).source.revision == OLDER
    assert other in refusal("some/model", revision="main", lora=lora)
    newer = read("some/model").checkpoint.folder
    assert other in refusal(newer, lora=lora)
    assert read(newer.parent.parent, lora=lora).source.model.endswith(OLDER)
    hub.failure = ("/v2", 404, "RevisionNotFound")
    setting("adapter_config", revision="v2")(adapter)
    assert f"has no revision v2: the adapter {adapter} was" in refusal("some/model", lora=lora)
