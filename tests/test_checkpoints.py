"""Checkpoints as people have them: each reads like the clean one, or is refused by its cause."""

import codecs
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file

from mmexport import MMExportError
from mmexport.export.hub import locate_settings
from mmexport.export.planning import read_source
from mmexport.graphs.blocks import weights_of
from mmexport.runtime.manifest import Source
from tests.support import copy_of, edit_json, merge_shards

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00001-*"
POINTER = f"version https://git-lfs.example/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
COMMIT = "c" * 40
YARN = {"type": "yarn", "factor": 4}


def read(model, **options):
    return read_source(Source(model=str(model), **options))


def refusal(model, **options):
    with pytest.raises(MMExportError) as caught:
        read(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def essence(model):
    """All that a build takes from a checkpoint, without the tensors' names."""
    definition, text = model.definition, model.text
    steps = [step for each in definition.components.values() for step in each]
    tensors = [model.checkpoint.tensor(n) for w in weights_of(steps) for n in w.sources if n]
    return {
        "weights": [hashlib.sha1(t.float().numpy().tobytes()).hexdigest() for t in tensors],
        "shapes": [getattr(step.block, "shape", None) for step in steps],
        "specs": (definition.media, definition.positions, definition.max_context),
        "text": (text.prompt, text.sampling, text.tokenizer.to_str()),
    }


def setting(place, **fields):
    """`place` is a file's stem, and then keys inside it."""
    stem, *keys = place.split(":")

    def change(part):
        for key in keys:
            part = part.setdefault(key, {})
        part.update(fields)

    def apply(folder):
        path = folder / f"{stem}.json"
        if not path.exists():
            path.write_text("{}")
        edit_json(path, change)

    return apply


@pytest.fixture(scope="module")
def clean(checkpoint):
    return essence(read(checkpoint("qwen2_vl")))


@pytest.fixture
def source(checkpoint, tmp_path):
    return copy_of(checkpoint("qwen2_vl"), tmp_path)


def with_boms(folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def in_one_fp32_file(folder):
    merge_shards(folder, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items()}))


def as_transformers_4(folder, keep_nested=False):
    def flatten(config):
        text = config["text_config"] if keep_nested else config.pop("text_config")
        rope = text.pop("rope_parameters")
        text["rope_theta"], text["sliding_window"] = rope["rope_theta"], 32768
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config.update(text | {"model_type": "qwen2_vl"})
        del config["vision_config"]["rope_parameters"]

    edit_json(folder / "config.json", flatten)


def flat_and_nested_after_resizing(folder):
    as_transformers_4(folder, keep_nested=True)
    setting("config", vocab_size=300)(folder)


@pytest.mark.parametrize(
    "change", [with_boms, in_one_fp32_file, as_transformers_4, flat_and_nested_after_resizing]
)
def test_other_ways_of_saving_read_the_same(source, clean, change):
    change(source)
    assert essence(read(source)) == clean


def test_a_read_only_entry_of_the_hub_cache(source, clean, tmp_path):
    entry = tmp_path / "models--some--model"
    snapshot = entry / "snapshots" / COMMIT
    for folder in (snapshot, entry / "snapshots" / "older", entry / "refs"):
        folder.mkdir(parents=True)
    for number, path in enumerate(list(source.rename(entry / "blobs").iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
        path.rename(path.with_name(str(number))).chmod(0o444)
    assert "2 snapshots and no main one" in refusal(entry)
    (entry / "refs" / "main").write_text(COMMIT)
    snapshot.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in entry.rglob("*")}
    assert essence(read(entry)) == essence(read(snapshot)) == clean
    assert {path: path.stat().st_mtime_ns for path in entry.rglob("*")} == before
    snapshot.chmod(0o755)


def test_a_tied_matrix_may_be_stored_under_either_name(source, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    setting("adapter_config", peft_type="LORA")(adapter)
    factors = {
        "lm_head.lora_A.weight": torch.ones(2, 96),
        "lm_head.lora_B.weight": torch.ones(320, 2),
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    setting("config", tie_word_embeddings=True)(source)
    merge_shards(source, lambda tensors: tensors.pop(HEAD))
    expected = [essence(read(source, lora=lora)) for lora in (None, str(adapter))]
    merge_shards(source, lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))
    assert [essence(read(source, lora=lora)) for lora in (None, str(adapter))] == expected


def test_glm_asr_is_tied_unless_its_config_says_otherwise(checkpoint, tmp_path):
    folder = copy_of(checkpoint("glm_asr"), tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"))
    assert transformers.AutoConfig.from_pretrained(folder).tie_word_embeddings
    assert essence(read(folder)) == essence(read(checkpoint("glm_asr")))


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        *(("qwen2_vl", f"{stem}.json") for stem in ("config", "generation_config", "tokenizer")),
        *(("qwen2_vl", name) for name in (SHARD, INDEX, "chat_template.jinja", "tokenizer_c*")),
        ("glm4v", "tokenizer.model"),
        ("ming_image", "mllm/config.json"),
        ("ming_image", "mlp/model.safetensors"),
    ],
)
def test_what_only_stands_in_for_a_file_is_named(checkpoint, tmp_path, family, pattern):
    folder = copy_of(checkpoint(family), tmp_path)
    (path,) = folder.glob(pattern)
    path.write_text(POINTER)
    assert f"{path} is a Git LFS pointer" in refusal(folder)
    path.unlink()
    path.symlink_to("../../blobs/gone")
    assert f"{path} is a broken link" in refusal(folder)


def with_only(*names):
    def change(folder):
        for path in folder.glob("model*"):
            path.unlink()
        for name in names:
            (folder / name).write_bytes(b"never opened")

    return change


def with_tensors(**shapes):
    extra = {f"model.layers.0.mlp.up_proj.{k}": torch.zeros(shape) for k, shape in shapes.items()}
    return lambda folder: merge_shards(folder, lambda tensors: tensors.update(extra))


def quantised(**settings):
    return setting("config", quantization_config=settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_only("pytorch_model.bin", "a_training_args.bin"), "pytorch_model.bin is a pickle"),
        (with_only("training_args.bin"), "download the safetensors weights"),
        (with_only("model-q4.gguf"), "model-q4.gguf is GGUF"),
        (lambda folder: (folder / INDEX).unlink(), f"add {INDEX}"),
        (lambda folder: (folder / INDEX).write_text("{}"), "has no weight_map"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), "not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"a": 1}'), "read the tokenizer"),
        (lambda folder: (folder / "chat_template.jinja").write_bytes(b"\xff"), "not UTF-8"),
        (setting("adapter_config", peft_type="LORA"), "holds an adapter"),
        (setting("config", transformers_weights="b.safetensors"), "transformers_weights"),
        (quantised(quant_method="gptq"), "quantised (GPTQ)"),
        (quantised(quant_method="awq"), "quantised (AWQ)"),
        (quantised(load_in_4bit=True), "quantised (bitsandbytes)"),
        (setting("config:text_config:quantization_config", quant_method="fp8"), "quantised (fp8)"),
        (setting("quantize_config", bits=4), "quantised (GPTQ)"),
        (setting("quant_config", w_bit=4), "quantised (AWQ)"),
        (with_tensors(qweight=(12, 112), scales=(1, 112)), "quantised (GPTQ"),
        (with_tensors(qweight=(96, 14), scales=(1, 112)), "quantised (AWQ"),
        (with_tensors(**{"weight.absmax": (168,)}), "quantised (bitsandbytes"),
    ],
)
def test_a_folder_is_refused_by_its_cause(source, damage, message):
    damage(source)
    assert message in refusal(source)


@pytest.mark.parametrize("name", ["../a.safetensors", "{}/a.safetensors", "..", "*.safetensors"])
def test_an_index_stays_in_its_folder(source, tmp_path, name):
    shutil.copyfile(next(source.glob(SHARD)), tmp_path / "a.safetensors")
    setting("model.safetensors.index:weight_map", extra=name.format(tmp_path))(source)
    assert "outside its folder" in refusal(source)


def test_what_is_not_a_model_folder_is_named(source, tmp_path):
    assert "is a single file: give the folder" in refusal(next(source.glob(SHARD)))
    (tmp_path / "a.gguf").touch()
    assert "a.gguf is GGUF" in refusal(tmp_path / "a.gguf")
    assert "a.gguf is GGUF" in refusal(tmp_path)
    setting("adapter_config", base_model_name_or_path="some/base")(tmp_path)
    assert f"build some/base with --lora {tmp_path}" in refusal(tmp_path)


TEXT, VISION, AUDIO = (f"config:{part}_config" for part in ("text", "vision", "audio"))
IMAGES, SOUND = "processor_config:image_processor", "processor_config:feature_extractor"
VIDEO, LLM = "video_preprocessor_config", "mllm/config:llm_config"


@pytest.mark.parametrize(
    ("family", "place", "fields", "message"),
    [
        ("qwen2_vl", TEXT, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("qwen2_vl", "config", {"rope_scaling": YARN}, "type is 'yarn'"),
        ("qwen2_vl", TEXT, {"rope_scaling": {"type": "mrope"}}, "rope_theta is given as 50"),
        ("qwen2_vl", TEXT, {"rope_theta": 7}, "rope_theta is given as 7"),
        ("qwen2_vl", TEXT, {"rope_scaling": "yarn"}, "not an object"),
        ("qwen2_vl", f"{TEXT}:rope_parameters", {"type": "linear"}, "type is 'linear'"),
        ("qwen2_vl", f"{TEXT}:rope_parameters", {"full_attention": YARN}, "full_attention"),
        ("qwen2_vl", f"{TEXT}:rope_parameters", {"mrope_interleaved": True}, "mrope_interleaved"),
        ("qwen2_vl", TEXT, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2_vl", TEXT, {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen2_vl", TEXT, {"is_causal": False}, "is_causal"),
        ("qwen2_vl", "config", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2_vl", "config", {"rms_norm_eps": 0.1}, "inside text_config and beside it"),
        ("qwen2_vl", f"{VISION}:rope_parameters", {"rope_type": "yarn"}, "rope_type is 'yarn'"),
        ("qwen2_vl", IMAGES, {"merge_size": 1}, "merge_size is 1"),
        ("qwen2_vl", IMAGES, {"size": {"height": 224, "width": 224}}, "size.height"),
        ("qwen2_vl", IMAGES, {"image_processor_type": "CLIPImageProcessor"}, "CLIP"),
        ("qwen2_vl", VIDEO, {"num_frames": 8}, "num_frames"),
        ("qwen2_vl", VIDEO, {"cap_pixels_per_frame": True}, "cap_pixels_per_frame"),
        ("qwen2_vl", "generation_config", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("qwen2_vl", "generation_config", {"do_sample": True, "min_p": 0.1}, "min_p"),
        ("tarsier2", TEXT, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("idefics3", TEXT, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("idefics3", TEXT, {"sliding_window": 8}, "sliding_window is 8"),
        ("glm_asr", TEXT, {"model_type": "granite"}, "granite"),
        ("glm_asr", AUDIO, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("glm_asr", SOUND, {"sampling_rate": 32000}, "sampling_rate"),
        ("glm_asr", SOUND, {"padding_side": "left"}, "padding_side"),
        ("glm_asr", SOUND, {"feature_size": 80}, "feature_size is 80"),
        ("glm4v", "config", {"rope_scaling": YARN}, "rope_scaling"),
        ("cogvlm2", "config", {"rope_theta": 10000}, "rope_theta"),
        ("ming_image", f"{LLM}:rope_scaling", {"rope_type": "yarn"}, "rope_type is 'yarn'"),
        ("ming_image", f"{LLM}:rope_scaling", {"factor": 4}, "factor is 4"),
        ("ming_image", LLM, {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(
    checkpoint, tmp_path, family, place, fields, message
):
    folder = copy_of(checkpoint(family), tmp_path)
    setting(place, **fields)(folder)
    assert message in refusal(folder)


def test_the_towers_other_spellings_are_read_as_transformers_does(source):
    setting(VISION, rope_parameters=None, rope_theta=30, num_attention_heads=4)(source)
    config = transformers.AutoConfig.from_pretrained(source).vision_config
    theirs = transformers.models.qwen2_vl.modeling_qwen2_vl.Qwen2VLVisionRotaryEmbedding(config)
    assert (
        list(read(source).definition.media.image.rotary.frequencies) == theirs.inv_freq.tolist() * 2
    )


def test_stop_strings_become_the_default(source):
    setting("generation_config", stop_strings="END", min_p=0.1)(source)
    assert read(source).text.sampling.stop == ("END",)


def test_end_tokens_that_the_generation_config_lacks_come_from_the_models(source):
    (source / "generation_config.json").write_text('{"top_k": 3}')
    setting("config", eos_token_id=[5, 7])(source)
    text = read(source).text
    assert text.sampling.end_token_ids == (5, 7, text.tokenizer.token_to_id("<|im_end|>"))


@pytest.mark.parametrize("family", ["qwen2_vl", "tarsier2"])
def test_an_older_vocabulary_gives_the_same_tokens(checkpoint, tmp_path, family):
    source, text = copy_of(checkpoint(family), tmp_path), "<|im_start|>Describe the picture"
    setting("tokenizer_config", tokenizer_class="Qwen2Tokenizer")(source)
    tokenizer = read(source).text.tokenizer
    tokenizer.model.save(str(source))
    added = {each.content: id_ for id_, each in tokenizer.get_added_tokens_decoder().items()}
    setting("added_tokens", **added)(source)
    (source / "tokenizer.json").unlink()
    assert read(source).text.tokenizer.encode(text).ids == tokenizer.encode(text).ids


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as any repository. `failure` is a part of a path, a status and a code."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        (part, status, code), name = self.server.failure, Path(self.path).name
        if part in self.path:
            return self.reply(status, b"", {"X-Error-Code": code})
        if "/resolve/" in self.path:
            self.server.fetched.add(name)
            return self.reply(200, files[name], {"ETag": tags[name], "X-Repo-Commit": COMMIT})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        answer = tree if "/tree/" in self.path else {"id": "some/model", "sha": COMMIT}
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
        (setting("quantize_config", bits=4), "quantised (GPTQ)"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_fetched(hub, change, message):
    change(hub.folder)
    assert message in refusal("some/model")
    assert not [name for name in hub.fetched if name.endswith((".bin", ".safetensors"))]


@pytest.mark.parametrize("by_setting", [False, True])
def test_without_a_network_only_a_cached_model_is_read(hub, clean, monkeypatch, by_setting):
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
