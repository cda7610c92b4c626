"""CogVLM2 on Llama 3."""

import torch
from tokenizers import Tokenizer, processors

from tests.references import eva
from tests.references.layers import (
    attend,
    frequencies,
    greedy_answer,
    linear,
    read_json,
    read_weights,
    rms_norm,
    rotate,
    split_heads,
    swiglu,
    under,
)
from tests.references.writing import (
    layer_shapes,
    save_random,
    small_tokenizer,
    split_pattern,
    swiglu_shapes,
    write_json,
    write_tokenizer_config,
)

PUBLISHED = {
    "architectures": ["CogVLMForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_cogvlm.CogVLMConfig"},
    "vision_config": eva.vision_config(eva.PUBLISHED, 1344),
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_multi_query_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "template_version": "chat",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 128000,
    "eos_token_id": [128001, 128009],
    "pad_token_id": 128002,
}
TINY = PUBLISHED | {
    "vision_config": eva.vision_config(eva.TINY, 84),
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 120,
    "num_attention_heads": 6,
    "num_multi_query_heads": 2,
    "vocab_size": 328,
}

ROPE_THETA = 500000.0  # in the authors' code, not in their config
SPECIAL_TOKENS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]


def _heads(config):
    """Query heads, key and value heads, and their size."""
    heads = config["num_attention_heads"]
    return heads, config.get("num_multi_query_heads", 8), config["hidden_size"] // heads


def tensor_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    vision = config["vision_config"]
    _, kv_heads, head = _heads(config)
    shapes = {
        **layer_shapes("model.embed_tokens", config["vocab_size"], width),
        **layer_shapes("lm_head", config["vocab_size"], width),
        **layer_shapes("model.norm", width),
        **eva.tensor_shapes("model.vision.", vision, vision["hidden_size"], width, inner),
    }
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shapes |= layer_shapes(f"{layer}.input_layernorm", width)
        shapes |= layer_shapes(f"{layer}.post_attention_layernorm", width)
        shapes[f"{layer}.self_attn.rotary_emb.inv_freq"] = (head // 2,)
        for expert in ("language", "vision"):
            name, fused = f"{layer}.self_attn.{expert}_expert", width + 2 * kv_heads * head
            shapes |= layer_shapes(f"{name}_query_key_value", fused, width, bias=expert == "vision")
            shapes |= layer_shapes(f"{name}_dense", width, width)
            shapes |= swiglu_shapes(f"{layer}.mlp.{expert}_mlp", width, inner)
    return shapes


def write(folder, config=TINY, save=save_random):
    tokenizer = small_tokenizer(split_pattern(digits=3), SPECIAL_TOKENS)
    begin, end, pad, *_, end_of_turn = map(tokenizer.token_to_id, SPECIAL_TOKENS)
    ids = {"bos_token_id": begin, "eos_token_id": [end, end_of_turn], "pad_token_id": pad}
    write_json(folder / "config.json", config | ids)
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    write_json(folder / "generation_config.json", ids | sampling)

    # Llama 3's tokenizer adds this token itself, so a careless prompt has it twice.
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", begin)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    write_json(folder / "special_tokens_map.json", named)
    write_tokenizer_config(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", **named)
    save(folder, tensor_shapes(config))
    return folder


def _prompt_text(turns, template):
    if template == "base":
        return turns[-1][1]
    cue = {"chat": "Answer:", "vqa": "Short answer:"}[template]
    forms = {"user": "Question: {} " + cue, "assistant": " {}\n"}
    return "".join(forms[role].format(text) for role, text in turns)


def _decode(config, weights, x, positions, is_vision):
    def by_expert(function, x, name):
        language = function(x[~is_vision], weights, name.format("language"))
        out = torch.empty(len(x), language.shape[1])
        out[~is_vision] = language
        out[is_vision] = function(x[is_vision], weights, name.format("vision"))
        return out

    heads, kv_heads, head = _heads(config)
    eps = config["rms_norm_eps"]
    angles = positions[:, None] * frequencies(ROPE_THETA, head // 2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        normed = rms_norm(x, weights, f"{layer}.input_layernorm", eps)
        fused = by_expert(linear, normed, layer + ".self_attn.{}_expert_query_key_value")
        queries, keys, values = split_heads(fused, heads, kv_heads)
        mixed = attend(rotate(queries, angles), rotate(keys, angles), values, causal=True)
        x = x + by_expert(linear, mixed, layer + ".self_attn.{}_expert_dense")
        normed = rms_norm(x, weights, f"{layer}.post_attention_layernorm", eps)
        x = x + by_expert(swiglu, normed, layer + ".mlp.{}_mlp")
    return rms_norm(x, weights, "model.norm", eps)


def answer(folder, turns, images, new_tokens, template=None):
    config, weights = read_json(folder / "config.json"), read_weights(folder)
    media, media_rows = None, 0
    if images:
        (image,) = images
        media = eva.image_rows(under(weights, "model.vision."), config["vision_config"], image)
        media_rows = len(media)
    text = _prompt_text(turns, template or config.get("template_version", "chat"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = [config["bos_token_id"], *[config.get("pad_token_id", 128002)] * media_rows]
    ids += tokenizer.encode(text, add_special_tokens=False).ids

    def last_logits(embeds, positions):
        is_vision = torch.zeros(len(embeds), dtype=torch.bool)
        is_vision[1:media_rows] = True  # stops before eoi, which goes to the language expert
        hidden = _decode(config, weights, embeds, positions, is_vision)
        return linear(hidden[-1], weights, "lm_head")

    table = weights["model.embed_tokens.weight"]
    return greedy_answer(last_logits, table, ids, 1, media, new_tokens)
