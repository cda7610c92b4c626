"""A checkpoint's settings are each followed or refused, never ignored."""

import pytest
import transformers

from mmexport.runtime.inputs.chat_template import ChatTemplate
from mmexport.runtime.inputs.messages import read_messages
from tests.helpers.reading import read, refusal, setting
from tests.helpers.support import copy_of, edit_json

YARN = {"type": "yarn", "factor": 4}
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
        ("qwen2_vl", "generation_config", {"do_sample": True, "typical_p": 0.1}, "typical_p"),
        ("qwen2_vl", "generation_config", {"penalty_alpha": 0.6}, "penalty_alpha"),
        ("qwen2_vl", "generation_config", {"watermarking_config": {"bias": 2}}, "watermarking"),
        ("tarsier2", TEXT, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("idefics3", TEXT, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("idefics3", TEXT, {"sliding_window": 8}, "sliding_window is 8"),
        ("glm_asr", TEXT, {"model_type": "granite"}, "granite"),
        ("glm_asr", AUDIO, {"rope_scaling": YARN}, "type is 'yarn'"),
        ("glm_asr", SOUND, {"sampling_rate": 32000}, "sampling_rate"),
        ("glm_asr", SOUND, {"padding_side": "left"}, "padding_side"),
        ("glm_asr", SOUND, {"feature_extractor_type": "WhisperOther"}, "feature_extractor_type"),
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
    setting("generation_config", stop_strings="END", typical_p=0.1)(source)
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


@pytest.mark.parametrize(("do_sample", "temperature"), [(True, 0.1), (False, 0)])
def test_sampling_defaults_come_from_the_generation_config(source, do_sample, temperature):
    settings = {"top_k": 7, "top_p": 0.5, "repetition_penalty": 1.05, "max_new_tokens": 33}
    settings["min_p"] = 0.2
    stored = settings | {"do_sample": do_sample, "temperature": 0.1, "eos_token_id": [5, 4]}
    edit_json(source / "generation_config.json", lambda config: config.update(stored))
    sampling = read(source).text.sampling
    expected = settings | {"temperature": temperature, "end_token_ids": (5, 4)}
    assert sampling.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}",
        "{%- generation %}{{ messages[0].content }}{% endgeneration -%}",
    ],
)
def test_string_content_reaches_the_prompt_whatever_the_template_expects(source, template):
    (source / "chat_template.jinja").write_text(template)
    text = read(source).text
    turns = read_messages([{"role": "user", "content": "Be brief."}])
    assert ChatTemplate(text.prompt, text.tokenizer).render(turns) == "Be brief."
