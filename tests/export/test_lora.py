"""`build --lora`, against peft."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmexport import MMExportError, Pipeline
from mmexport.export.build import build
from mmexport.export.checkpoint.lora import MergedCheckpoint
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.export.options import BuildOptions
from mmexport.export.verify.reference import Reference
from mmexport.graphs.families import family_of
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Target
from tests.helpers import checkpoints, source_model
from tests.helpers.adapters import trained
from tests.helpers.reading import essence, read, refusal
from tests.helpers.support import CAT, ask, copy_of, edit_json, merge_shards, mmexport_here, photo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def merged_by_us(base, adapter):
    opened = Checkpoint(base)
    return MergedCheckpoint(opened, family_of(opened.config)(opened), adapter)


def assert_same_tensors(ours, model, folder):
    model.save_pretrained(folder)
    theirs = load_file(folder / "model.safetensors")
    assert theirs.keys() <= ours.tensor_names
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours.tensor(name).float(), tensor, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"qkv": 2}, "alpha_pattern": {"layers.1.*proj": 20}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "ln_q"], "bias": "all"},
        {"target_modules": ["embed_tokens", "lm_head", "patch_embed.proj"]},
        {"target_modules": ["embed_tokens", "patch_embed.proj"], "use_dora": True},
        {"target_modules": ["qkv"], "lora_bias": True},
        {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
    ],
    ids=[
        "plain",
        "rsLoRA",
        "DoRA",
        "whole modules",
        "tables",
        "DoRA tables",
        "bias",
        "tokens",
        "MiCA",
        "NoRA",
    ],
)
def test_every_tensor_equals_pefts_merge(checkpoint, tmp_path, settings):
    base = checkpoint("qwen2_vl")
    model = trained(base, tmp_path / "adapter", **settings)
    ours = merged_by_us(base, tmp_path / "adapter")
    assert_same_tensors(ours, model.merge_and_unload(), tmp_path / "merged")


def test_an_audio_model_is_merged_too(checkpoint, tmp_path):
    base, targets = checkpoint("glm_asr"), ["k_proj", "conv2", "linear_1"]
    model = trained(base, tmp_path / "adapter", target_modules=targets)
    ours = merged_by_us(base, tmp_path / "adapter")
    assert_same_tensors(ours, model.merge_and_unload(), tmp_path / "merged")


def test_an_adapter_from_transformers_4_fits_other_layouts(bundle, checkpoint, tmp_path):
    adapter = tmp_path / "adapter"
    trained(checkpoint("qwen2_vl"), adapter)
    expected = merged_by_us(checkpoint("qwen2_vl"), shutil.copytree(adapter, tmp_path / "newer"))
    file = adapter / "adapter_model.safetensors"
    older = {
        name.replace("model.visual", "visual").replace(".language_model", ""): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(older, file)
    source = Source(model=str(checkpoint("qwen2_vl")), lora=str(adapter))
    reference = Reference(source, bundle("qwen2_vl").manifest, for_timing=True)
    assert_same_tensors(expected, reference.model, tmp_path / "merged")
    ours = merged_by_us(checkpoint("tarsier2"), adapter)
    for theirs, own in [
        ("visual.blocks.1.attn.qkv.weight", "vision_tower.blocks.1.attn.qkv.weight"),
        (
            "model.layers.2.mlp.down_proj.weight",
            "language_model.model.layers.2.mlp.down_proj.weight",
        ),
    ]:
        assert torch.equal(ours.tensor(own), expected.tensor(theirs))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [9, 3]},
        {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}},
    ],
)
def test_a_tied_head_behaves_as_it_did_in_training(tmp_path, settings):
    base = checkpoints.qwen2_vl(tmp_path / "base", tied=True)
    model = trained(base, tmp_path / "adapter", **settings)
    ours = merged_by_us(base, tmp_path / "adapter")
    embed, *_, head = family_of(ours.config)(ours).decoder
    table, scores = (ours.tensor(step.weights["tokens.weight"].name) for step in (embed, head))
    with torch.no_grad():
        embedded = model.get_input_embeddings()(torch.arange(320))
        projected = model.get_output_embeddings()(torch.eye(96)).T
    np.testing.assert_allclose(table.float(), embedded, atol=1e-5)
    np.testing.assert_allclose(scores.float(), projected, atol=1e-5)
    is_tied = embed.weights["tokens.weight"] == head.weights["tokens.weight"]
    assert is_tied or settings


def test_the_command_builds_a_bundle_that_answers_as_peft_does(tmp_path):
    base = checkpoints.qwen2_vl(tmp_path / "base", tied=True)
    first, second, output = (tmp_path / name for name in ("first", "second", "bundle"))
    trained(base, first).merge_and_unload().save_pretrained(tmp_path / "half")
    model = trained(tmp_path / "half", second, use_dora=True, target_modules=["qkv", "lm_head"])
    template = (base / "chat_template.jinja").read_text()
    (first / "chat_template.jinja").write_text(f"Describe.{template}")
    loras = "--lora", first, "--lora", second
    built = mmexport_here("build", base, *loras, "-o", output, "--target", "cpu")
    assert f"with adapter {first}, with adapter {second}" in built.stdout
    (tuned := copy_of(base, tmp_path)).joinpath("chat_template.jinja").write_text(
        f"Describe.{template}"
    )
    inputs = source_model.inputs_for(tuned, messages := ask("Say.", photo(CAT)))
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:].tolist()
    assert Pipeline(output).generate(messages, max_new_tokens=8).token_ids == expected
    assert expected != source_model.answer(tuned, messages, 8).token_ids
    for named in (loras, ()):
        verified = mmexport_here("verify", output, "--against", base, *named, "--max-new-tokens", 4)
        assert "tokens, cpu: passed" in verified.stdout


def tables_of(model):
    embed, *_, head = model.definition.decoder
    return [model.checkpoint.tensor(s.weights["tokens.weight"].name).float() for s in (embed, head)]


def assert_same_tables(ours, model):
    with torch.no_grad():
        projected = model.get_output_embeddings()(torch.eye(96)).T
        embedded = model.get_input_embeddings()(torch.arange(len(projected)))
    for table, expected in zip(tables_of(ours), (embedded, projected), strict=True):
        np.testing.assert_allclose(table, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("tied", "rows", "settings"),
    [
        (False, 330, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, 315, {"modules_to_save": ["lm_head"]}),
        (True, 330, {"target_modules": ["embed_tokens"]}),
        (True, 330, {"trainable_token_indices": [329, 320]}),
    ],
)
def test_a_resized_vocabulary_is_followed(bundle, tmp_path, tied, rows, settings):
    base, adapter = checkpoints.qwen2_vl(tmp_path / "base", tied=tied), tmp_path / "adapter"
    model = trained(base, adapter, lambda m: m.resize_token_embeddings(rows), **settings)
    if "trainable_token_indices" in settings:
        model.save_pretrained(adapter, save_embedding_layers=True)
    ours = read(base, lora=str(adapter))
    assert_same_tables(ours, model)
    assert_same_tables(ours, Reference(ours.source, bundle("qwen2_vl").manifest).model)


def test_adapters_of_one_base_add_up_although_each_saves_its_tables(bundle, checkpoint, tmp_path):
    base, folders = checkpoint("qwen2_vl"), [tmp_path / "first", tmp_path / "second"]
    model = trained(base, folders[0], target_modules=["embed_tokens", "lm_head"])
    trained(base, folders[1], target_modules=["embed_tokens"], r=2)
    model.load_adapter(folders[1], "second")
    model.base_model.set_adapter(["default", "second"])
    ours = read(base, lora=str(folders[0]), later_loras=[str(folders[1])])
    assert_same_tables(ours, model)
    assert_same_tables(ours, Reference(ours.source, bundle("qwen2_vl").manifest).model)


@pytest.mark.parametrize(
    "later", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": {"lm_head": [3]}}]
)
def test_an_adapter_may_not_undo_an_earlier_one(checkpoint, tmp_path, later):
    base, first, second = checkpoint("qwen2_vl"), str(tmp_path / "a"), str(tmp_path / "b")
    trained(base, first, target_modules=["lm_head"])
    trained(base, second, **later)
    message = refusal(base, lora=first, later_loras=[second])
    assert f"{second} replaces values of lm_head.weight that {first} changes" in message


def test_a_trainers_own_names_are_understood_on_both_sides(bundle, checkpoint, source, tmp_path):
    adapter, saved = tmp_path / "adapter", ["lm_head", "merger"]
    targets = ["q_proj", "embed_tokens"]
    model = trained(source, adapter, use_dora=True, target_modules=targets, modules_to_save=saved)
    expected = essence(read(source, lora=str(adapter)))
    own = {
        "module._orig_mod." + re.sub(r"\.default\b", ".mine", name): tensor.clone()
        for name, tensor in model.state_dict().items()
        if ".default" in name or ".original_module." in name
    }
    save_file(own, adapter / "adapter_model.safetensors")
    merge_shards(source, lambda t: [t.update({f"_orig_mod.{k}": t.pop(k)}) for k in list(t)])
    edit_json(
        source / "config.json", lambda c: c.update(quantization_config={"load_in_4bit": True})
    )
    ours = read(source, lora=str(adapter))
    assert essence(ours) == expected
    assert_same_tables(ours, Reference(ours.source, bundle("qwen2_vl").manifest).model)


def with_settings(**fields):
    return lambda folder: edit_json(folder / "adapter_config.json", lambda c: c.update(fields))


def with_tensors(change):
    def damage(folder):
        file = folder / "adapter_model.safetensors"
        save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_settings(peft_type="IA3"), "peft_type is 'IA3'"),
        (with_settings(init_lora_weights="pissa"), "init_lora_weights.*'pissa'"),
        (with_settings(trainable_token_indices=[3]), "lacks the rows of trainable_token_indices"),
        (with_settings(modules_to_save=["lm_head"]), "lacks lm_head, which modules_to_save"),
        (with_settings(r=8), "r is 8, and .* has rank 4"),
        (with_settings(use_dora=True), "use_dora is True, and .* lacks magnitudes"),
        (lambda folder: (folder / "non_lora_trainables.bin").touch(), "may hold trained weights"),
        (with_tensors(lambda t: {k: v.new_zeros(0) for k, v in t.items()}), "did not gather"),
        (
            with_tensors(lambda t: {f"{k[:-7]}.{len(k) % 2}.weight": v for k, v in t.items()}),
            r"several adapters \(0, 1\)",
        ),
        (
            with_tensors(lambda t: {k: v[:9, :9].clone() for k, v in t.items()}),
            "does not fit visual",
        ),
        (with_settings(layer_replication=[[0, 2]]), "sets layer_replication"),
        (
            lambda folder: (folder / "added_tokens.json").write_text(json.dumps({"<new>": 315})),
            r"added tokens \(<new>\)",
        ),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "is not an adapter"),
        (with_tensors(lambda t: dict(list(t.items())[1:])), "lacks lora_A or lora_B"),
        (with_tensors(lambda t: {k: v[:3, :3].clone() for k, v in t.items()}), "does not fit"),
        (
            with_tensors(lambda t: {k.replace("layers.2", "layers.9"): v for k, v in t.items()}),
            r"changes .*layers.9.*which this checkpoint lacks",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(checkpoint, tmp_path, damage, message):
    base, adapter = checkpoint("qwen2_vl"), tmp_path / "adapter"
    trained(base, adapter)
    damage(adapter)
    source = Source(model=str(base), lora=str(adapter))
    with pytest.raises(MMExportError, match=message):
        build(source, tmp_path / "bundle", BuildOptions([Target.CPU]), print)
    assert list(tmp_path.iterdir()) == [adapter]


def test_new_rows_that_were_not_saved_are_refused(checkpoint, tmp_path):
    base = checkpoint("qwen2_vl")
    trained(base, tmp_path, lambda m: m.resize_token_embeddings(330), modules_to_save=["lm_head"])
    with pytest.raises(
        MMExportError, match=r"330 tokens, and model.embed_tokens.weight has only 320"
    ):
        merged_by_us(base, tmp_path)


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (each, {})
            for each in ("smolvlm", "qwen3_vl", "qwen3_5", "qwen3_asr", "internvl", "glm_ocr")
        ),
        ("qwen3_vl_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
        ("qwen3_vl_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
        ("qwen3_5_moe", {"target_modules": ["in_proj_z"], "target_parameters": STACKS[::-1]}),
    ],
)
def test_every_family_merges_as_peft_does(checkpoint, tmp_path, family, settings):
    model = trained(
        checkpoint(family), tmp_path / "lora", **{"target_modules": "all-linear"} | settings
    )
    ours = merged_by_us(checkpoint(family), tmp_path / "lora")
    assert_same_tensors(ours, model.merge_and_unload(), tmp_path / "merged")


def test_an_adapter_on_experts_is_built_and_verified(checkpoint, tmp_path):
    base, bundle = checkpoint("qwen3_vl_moe"), tmp_path / "bundle"
    trained(base, tmp_path / "lora", target_modules=[], target_parameters=STACKS)
    options = ["--lora", tmp_path / "lora", "--target", "cpu", "--dtype", "fp32"]
    mmexport_here("build", base, "-o", bundle, *options)
    assert "logits, cpu: passed" in mmexport_here("verify", bundle, "--against", base).stdout


def test_experts_that_an_older_peft_turned_are_merged_unless_they_are_square(checkpoint, tmp_path):
    def turned(name, stacks):
        with pytest.MonkeyPatch.context() as patch:
            experts = transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeTextExperts
            patch.setattr(experts, "__getattribute__", as_if_transposed, raising=False)
            model = trained(base, tmp_path / name, target_modules=[], target_parameters=stacks)
        edit_json(
            tmp_path / name / "adapter_config.json", lambda c: c.update(peft_version="0.18.1")
        )
        return model.merge_and_unload(), merged_by_us(base, tmp_path / name)

    def as_if_transposed(self, name):
        return True if name == "is_transposed" else object.__getattribute__(self, name)

    base = checkpoint("qwen3_vl_moe")
    theirs, ours = turned("down", [STACKS[1], "mlp.gate.weight"])
    assert_same_tensors(ours, theirs, tmp_path / "merged")
    with pytest.raises(MMExportError, match="experts are square"):
        turned("up", STACKS[:1])[1].tensor(f"model.language_model.layers.0.{STACKS[0]}")
