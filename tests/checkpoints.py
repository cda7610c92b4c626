"""Random-weight checkpoints, written by transformers itself."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

QWEN_TOKENS = ["<|endoftext|>", "<|image_pad|>", "<|video_pad|>"] + [
    f"<|{name}_{end}|>"
    for name in ("im", "object_ref", "box", "vision")
    for end in ("start", "end")
]
QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# Only some tile names are tokens, since in SmolVLM's larger size none are.
SMOL_TOKENS = [
    "<|endoftext|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<row_1_col_1>",
    "<row_1_col_2>",
]
SMOL_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}assistant:"
)
CORPUS = "Describe the picture, then say what differs.\n\nThe user and the assistant <talk> 1 < 2."


def byte_level_tokenizer(special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def _save(model_class, config, folder, tokenizer, end_token, template):
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():  # the default norms and biases would hide a swapped or dropped one
        for name, tensor in model.named_parameters():
            if tensor.ndim == 1:
                tensor.normal_(0 if name.endswith("bias") else 1, 0.2)
            else:
                tensor.normal_(0, 1.2 * tensor[0].numel() ** -0.5)
    model.generation_config.eos_token_id = tokenizer.token_to_id(end_token)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="500KB")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end_token)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    return folder


def _write_processor(folder, **settings):
    (folder / "processor_config.json").write_text(json.dumps(settings))


def qwen2_vl(folder, text=(), vision=(), max_pixels=40 * 28 * 28, tied=False):
    tokenizer = byte_level_tokenizer(QWEN_TOKENS)
    text = {
        "vocab_size": 320,
        "hidden_size": 96,
        "intermediate_size": 112,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "bos_token_id": None,
        "eos_token_id": None,
        # A low base, so that every axis affects the result.
        "rope_parameters": {"rope_type": "default", "rope_theta": 50, "mrope_section": [3, 2, 3]},
    } | dict(text)
    vision = {"depth": 2, "embed_dim": 64, "num_heads": 2, "mlp_ratio": 2} | dict(vision)
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config=vision | {"hidden_size": text["hidden_size"]},
        tie_word_embeddings=tied,
        image_token_id=tokenizer.token_to_id("<|image_pad|>"),
        video_token_id=tokenizer.token_to_id("<|video_pad|>"),
        vision_start_token_id=tokenizer.token_to_id("<|vision_start|>"),
        vision_end_token_id=tokenizer.token_to_id("<|vision_end|>"),
    )
    model_class = transformers.Qwen2VLForConditionalGeneration
    _save(model_class, config, folder, tokenizer, "<|im_end|>", QWEN_TEMPLATE)
    image_processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 3136, "longest_edge": max_pixels},
    }
    _write_processor(folder, image_processor=image_processor)
    return folder


def idefics3(folder, text=(), vision=(), scale_factor=2, tiles_across=3):
    """As in the larger SmolVLM, the patch size does not divide the tile."""
    tokenizer = byte_level_tokenizer(SMOL_TOKENS)
    text = {
        "model_type": "llama",
        "vocab_size": 310,
        "hidden_size": 72,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "pad_token_id": None,
    } | dict(text)
    vision = {
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "image_size": 64,
        "patch_size": 10,
    } | dict(vision)
    tile = vision["image_size"]
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=vision,
        scale_factor=scale_factor,
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=None,
    )
    model_class = transformers.Idefics3ForConditionalGeneration
    _save(model_class, config, folder, tokenizer, "<end_of_utterance>", SMOL_TEMPLATE)
    image_processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": tiles_across * tile},
        "max_image_size": {"longest_edge": tile},
    }
    tokens = (tile // vision["patch_size"] // scale_factor) ** 2
    _write_processor(folder, image_processor=image_processor, image_seq_len=tokens)
    return folder


def qwen2_vl_2b_widths(folder):
    text = {
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "mrope_section": [16, 24, 24],
        },
    }
    vision = {"embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4}
    return qwen2_vl(folder, text, vision, max_pixels=12845056, tied=True)


def smolvlm_256m_widths(folder):
    text = {
        "vocab_size": 49280,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
    }
    vision = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    }
    return idefics3(folder, text, vision, scale_factor=4, tiles_across=4)
