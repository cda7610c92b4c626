"""Checkpoints as people have them: each reads like the clean one, or is refused by its cause."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers.reading import COMMIT, essence, read, refusal, setting, with_boms, with_only
from tests.helpers.support import copy_of, edit_json, merge_shards

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00001-*"
POINTER = f"version https://git-lfs.example/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.fixture(scope="module")
def clean(checkpoint):
    return essence(read(checkpoint("qwen2_vl")))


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


def renamed(rename):
    def change(tensors):
        for name in list(tensors):
            tensors[rename(name)] = tensors.pop(name)

    return lambda folder: merge_shards(folder, change)


def with_copy_of_head(name, offset, file=None):
    """In a shard that lacks the head, or else in a new file."""

    def change(folder):
        shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
        head = next(tensors[HEAD] for tensors in shards.values() if HEAD in tensors)
        path = folder / file if file else next(p for p in shards if HEAD not in shards[p])
        tensors = {key: each.clone() for key, each in shards.get(path, {}).items()}
        save_file(tensors | {name: head + offset}, path)

    return change


def with_a_shard_left_out_of_the_index(folder):
    def forget(index):
        listed = index["weight_map"]
        index["weight_map"] = {k: v for k, v in listed.items() if v != listed[HEAD]}

    edit_json(folder / INDEX, forget)


@pytest.mark.parametrize(
    "change",
    [
        with_boms,
        in_one_fp32_file,
        as_transformers_4,
        flat_and_nested_after_resizing,
        renamed("_orig_mod.{}".format),
        renamed("module.base_model.model.{}".format),
        renamed("model.{}".format),
        renamed("model.net.{}".format),
        renamed(lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
        renamed(lambda name: name.replace("q_proj.", "q_proj.base_layer.")),
        with_copy_of_head(HEAD, 0),
        with_a_shard_left_out_of_the_index,
        setting("config", quantization_config={"load_in_4bit": True}),
    ],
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


def with_tensors(**shapes):
    extra = {f"model.layers.0.mlp.up_proj.{k}": torch.zeros(shape) for k, shape in shapes.items()}
    return lambda folder: merge_shards(folder, lambda tensors: tensors.update(extra))


def with_layers(count):
    return setting("config:text_config", num_hidden_layers=count, layer_types=None)


def packed_without_scales(folder):
    quantised(load_in_8bit=True)(folder)
    merge_shards(folder, lambda tensors: tensors.update({HEAD: tensors[HEAD].to(torch.int8)}))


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
        (quantised(quant_method="bitnet"), "quantization_config in config.json says"),
        (quantised(quant_method="awq"), "its tensors are all plain floats"),
        (packed_without_scales, "this checkpoint is already quantised (bitsandbytes)"),
        (with_tensors(**{"lora_A.default.weight": (2, 96)}), "an adapter that is not merged"),
        (with_layers(2), "describes 2 of model.layers, and the weights hold 3"),
        (with_layers(4), "describes 4 of model.layers, and the weights hold 3"),
        (renamed(lambda n: n.replace("visual", "eyes")), "has eyes.blocks.0.attn.proj.bias"),
        (lambda f: merge_shards(f, lambda t: t.pop(HEAD)), "set tie_word_embeddings to true"),
        (with_copy_of_head(HEAD, 1), "lm_head.weight is stored twice with different values"),
        (with_copy_of_head(f"module.{HEAD}", 1), "stored twice"),
        (with_copy_of_head(f"language_model.{HEAD}", 1), "stored twice"),
        (with_copy_of_head(HEAD, 1, "model.safetensors"), "stored twice"),
        (setting("config:text_config:quantization_config", quant_method="fp8"), "quantised (FP8)"),
        (setting("config:quantization", bits=4), "quantised (MLX)"),
        (setting("quantize_config", bits=4), "quantised (GPTQ)"),
        (setting("quant_config", w_bit=4), "quantised (AWQ)"),
        (with_tensors(qweight=(12, 112), scales=(1, 112)), "no quantization_config to say how"),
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


def test_a_stored_copy_of_a_tied_head_is_not_exported(source):
    merge_shards(source, lambda t: t.update({"lm_head.weight": t[EMBEDDING].clone()}))
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    embed, *_, head = read(source).definition.decoder
    assert head.weights["tokens.weight"] == embed.weights["tokens.weight"]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "glm4v", "glm_asr"])
def test_kernels_with_their_channels_last_are_refused(checkpoint, tmp_path, family):
    def as_for_mlx(tensors):
        kernels = {k: v for k, v in tensors.items() if v.ndim > 2 and k.endswith(".weight")}
        tensors |= {name: each.movedim(1, -1).contiguous() for name, each in kernels.items()}

    merge_shards(folder := copy_of(checkpoint(family), tmp_path), as_for_mlx)
    assert "channels last, as in a conversion for MLX" in refusal(folder)


def test_a_head_that_a_model_has_no_place_for_is_not_skipped(checkpoint, tmp_path):
    folder = copy_of(checkpoint("glm4v"), tmp_path)
    merge_shards(folder, lambda tensors: tensors.update({HEAD: torch.ones(2, 2)}))
    assert f"left-over tensor {HEAD}" in refusal(folder)


def test_pickles_beside_a_stale_index_are_named(source):
    for shard in source.glob("*.safetensors"):
        shard.rename(shard.with_suffix(".bin"))
    assert ".bin is a pickle" in refusal(source)
