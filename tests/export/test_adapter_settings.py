"""The template, tokenizer and configs beside an adapter apply, as if it were the checkpoint."""

import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mmexport import MMExportError
from mmexport.export import auto_build
from mmexport.export.checkpoint import adapter as adapters
from mmexport.runtime.adapters.peft import _HARMLESS_SETTINGS
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.options import LoadOptions
from tests.helpers.reading import essence, read, refusal, setting
from tests.helpers.source_model import processor_of
from tests.helpers.support import mmexport_here


def adapter_in(folder):
    """One that changes no value."""
    folder.mkdir(exist_ok=True)
    setting("adapter_config", peft_type="LORA")(folder)
    factors = {"A": torch.zeros(2, 96), "B": torch.zeros(96, 2)}
    tensors = {f"model.layers.0.self_attn.q_proj.lora_{k}.weight": v for k, v in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def adapter(tmp_path):
    return adapter_in(tmp_path / "adapter")


def read_with(base, first, *later):
    return read(base, lora=str(first), later_loras=list(map(str, later)))


@pytest.mark.parametrize("file", ["chat_template", "processor_config", "tokenizer_config"])
def test_its_template_wins_wherever_either_is_stored(source, adapter, file):
    template = (source / "chat_template.jinja").read_text()
    setting("processor_config", chat_template=template)(source)
    setting(file, chat_template=f"Describe.{template}")(adapter)
    assert read_with(source, adapter).text.prompt.templates["chat"] == f"Describe.{template}"


def test_a_tokenizers_unchanged_template_does_not_replace_the_processors(source, adapter):
    setting("tokenizer_config", chat_template="{{ messages[0].content }}")(source)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert essence(read_with(source, adapter)) == essence(read(source))


def test_unchanged_copies_change_nothing(source, adapter):
    setting("tokenizer_config", tokenizer_class="Qwen2Tokenizer", unk_token=None)(source)
    shutil.copytree(source, adapter, dirs_exist_ok=True)
    assert essence(read_with(source, adapter)) == essence(read(source))


def test_a_template_is_refused_where_the_prompt_is_fixed(checkpoint, adapter):
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert "has a chat template of its own" in refusal(checkpoint("glm4v"), lora=str(adapter))


def test_its_tokenizer_brings_new_tokens_and_a_new_end(source, adapter):
    setting("generation_config", eos_token_id=[5])(source)
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    theirs.add_tokens(["<total>"])
    theirs.add_special_tokens({"eos_token": "<done>"})
    theirs.save_pretrained(adapter)
    text = read_with(source, adapter).text
    assert text.tokenizer.encode("a<total>").ids == theirs.encode("a<total>")
    assert text.sampling.end_token_ids == (5, theirs.eos_token_id)
    theirs.add_tokens([f"<{number}>" for number in range(40)])
    theirs.save_pretrained(adapter)
    assert "past the embedding's 320 rows" in refusal(source, lora=str(adapter))


def test_its_pixel_limits_win_also_for_video_that_has_none_of_its_own(source, adapter):
    size = {"shortest_edge": 784, "longest_edge": 7840}
    type(processor_of(source).image_processor)(size=size).save_pretrained(adapter)

    def limits():
        media = read_with(source, adapter).definition.media
        return media.image.max_pixels, media.video.frames.max_pixels

    assert limits() == (7840, 7840)
    setting("processor_config:video_processor", max_pixels=200_000)(source)
    assert limits() == (7840, 200_000)
    setting("video_preprocessor_config", max_pixels=150_000)(adapter)
    assert limits() == (7840, 150_000)


def test_its_generation_config_and_config_apply(source, adapter):
    setting("generation_config", eos_token_id=[5], do_sample=True)(source)
    transformers.GenerationConfig(repetition_penalty=1.25).save_pretrained(adapter)
    shutil.copyfile(source / "config.json", adapter / "config.json")
    setting("config:text_config", max_position_embeddings=777)(adapter)
    model = read_with(source, adapter)
    sampling = model.text.sampling
    assert (sampling.repetition_penalty, sampling.temperature) == (1.25, 0)
    assert (sampling.end_token_ids, model.definition.max_context) == ((5,), 777)
    setting("generation_config", num_beams=3)(adapter)
    assert "num_beams" in refusal(source, lora=str(adapter))


def test_a_broken_file_is_named_where_it_is(source, adapter):
    (adapter / "chat_template.jinja").write_bytes(b"\xff")
    assert f"{adapter}/chat_template.jinja is not UTF-8" in refusal(source, lora=str(adapter))


def with_token(folder, number):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<{number}>"])
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("topic", "change"),
    [
        ("chat template", lambda f, n: (f / "chat_template.jinja").write_text(f"{n}")),
        ("tokenizer", with_token),
        ("processor's", lambda f, n: setting("processor_config:image_processor", resample=n)(f)),
        ("generation config", lambda f, n: setting("generation_config", top_k=n)(f)),
    ],
)
def test_of_several_adapters_only_one_may_change_a_setting(source, tmp_path, topic, change):
    first, second = (adapter_in(tmp_path / name) for name in ("first", "second"))
    for folder in (first, second):  # as trainers save what they have left alone
        processor_of(source).save_pretrained(folder)
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    change(first, 1)
    alone = essence(read_with(source, first))
    assert alone != essence(read(source))
    assert essence(read_with(source, first, second)) == alone
    assert essence(read_with(source, second, first)) == alone
    change(second, 2)
    assert f"each change the {topic}" in refusal(source, lora=str(first), later_loras=[str(second)])


def test_an_adapter_in_the_models_folder_is_not_dropped_for_another(source, adapter):
    adapter_in(source)
    assert "holds an adapter" in refusal(source, lora=str(adapter))
    assert read_with(source, source, adapter).source.loras == (str(source), str(adapter))


@pytest.mark.parametrize("name", [each.name for each in dataclasses.fields(peft.LoraConfig)])
def test_each_of_pefts_settings_is_known_or_refused_by_name(adapter, name):
    setting("adapter_config", **{name: {"some": "value"}})(adapter)
    if name in _HARMLESS_SETTINGS:
        (field,) = (each for each in dataclasses.fields(peft.LoraConfig) if each.name == name)
        assert not field.metadata.get("is_lora_variant")
        return
    with pytest.raises(MMExportError, match=name):
        adapters.Adapter(adapter)


def test_the_cache_of_built_bundles_follows_adapters(source, adapter, monkeypatch):
    built = []
    monkeypatch.setattr("mmexport.export.build.build", lambda *given: built.append(given[:2]))
    for loras in ([], [str(adapter)], [str(adapter)] * 2, [str(adapter)]):
        wanted = Source(model=str(source)).with_loras(loras)
        auto_build.cached_bundle(wanted, LoadOptions.of(target="cpu"), print)
        assert built[-1][0] == wanted
        setting("generation_config", top_k=len(built))(adapter)
    assert len({destination for _, destination in built}) == 4


@pytest.mark.parametrize(
    "options",
    [
        ("--calibration", "a", "--calibration", "b"),
        ("--tower-backend", "cpu", "--tower-backend", "cuda"),
        ("--decoder-backend", "cpu", "--decoder-backend", "cuda"),
        ("--devices", "1", "--devices", "1"),
    ],
)
def test_a_repeated_option_of_build_is_not_dropped(tmp_path, options):
    with pytest.raises(MMExportError, match=f"{options[0]} (takes one value|is '1,1')"):
        mmexport_here("build", tmp_path, "-o", tmp_path / "bundle", *options)
