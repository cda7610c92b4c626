"""GLM-4V-9B."""

import base64

import tiktoken
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.references import eva
from tests.references.layers import filled, greedy_answer, linear, read_json, read_weights, under
from tests.references.writing import (
    layer_shapes,
    save_random,
    small_tokenizer,
    split_pattern,
    write_json,
    write_tokenizer_config,
)

PUBLISHED = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "vision_config": eva.vision_config(eva.PUBLISHED, 1120) | {"scaling_factor": 8},
    "num_layers": 40,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_group_num": 2,
    "padded_vocab_size": 151552,
    "layernorm_epsilon": 1.5625e-7,
    "seq_length": 8192,
    "add_qkv_bias": True,
    "multi_query_attention": True,
    "rmsnorm": True,
    "post_layer_norm": True,
    "original_rope": True,
    "apply_query_key_layer_scaling": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": [151329, 151336, 151338],
    "pad_token_id": 151329,
    "boi_token_id": 151339,
    "eoi_token_id": 151340,
}
TINY = PUBLISHED | {
    "vision_config": eva.vision_config(eva.TINY, 84) | {"scaling_factor": 2},
    "num_layers": 2,
    "hidden_size": 96,
    "ffn_hidden_size": 136,
    "num_attention_heads": 6,
    "kv_channels": 16,
    "padded_vocab_size": 344,
    "rope_ratio": 0.005,  # a base of 50, so that every pair affects the result
}

PATTERN = split_pattern(digits=3)
SPECIAL_TOKENS = [
    *("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *(f"<|{role}|>" for role in ("system", "user", "assistant", "observation")),
    *(f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")),
]


def tensor_shapes(config):
    width, inner, head = config["hidden_size"], config["ffn_hidden_size"], config["kv_channels"]
    queries = config["num_attention_heads"] * head
    fused = queries + 2 * config["multi_query_group_num"] * head
    shapes = {
        **layer_shapes("embedding.word_embeddings", config["padded_vocab_size"], width),
        **layer_shapes("output_layer", config["padded_vocab_size"], width),
        **layer_shapes("encoder.final_layernorm", width),
        "rotary_pos_emb.inv_freq": (head // 4,),
        **eva.tensor_shapes("vision.", config["vision_config"], width, width, inner),
    }
    for index in range(config["num_layers"]):
        layer = f"encoder.layers.{index}"
        shapes |= {
            **layer_shapes(f"{layer}.input_layernorm", width),
            **layer_shapes(f"{layer}.self_attention.query_key_value", fused, width, bias=True),
            **layer_shapes(f"{layer}.self_attention.dense", width, queries),
            **layer_shapes(f"{layer}.post_attention_layernorm", width),
            **layer_shapes(f"{layer}.mlp.dense_h_to_4h", 2 * inner, width),
            **layer_shapes(f"{layer}.mlp.dense_4h_to_h", width, inner),
        }
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def write(folder, config=TINY, save=save_random):
    tokenizer = small_tokenizer(PATTERN, SPECIAL_TOKENS)
    token_id = tokenizer.token_to_id
    ends = {
        "eos_token_id": [token_id(f"<|{end}|>") for end in ("endoftext", "user", "observation")],
        "pad_token_id": token_id("<|endoftext|>"),
    }
    markers = {
        "boi_token_id": token_id("<|begin_of_image|>"),
        "eoi_token_id": token_id("<|end_of_image|>"),
    }
    write_json(folder / "config.json", config | ends | markers)
    sampling = {"do_sample": True, "temperature": 0.8, "top_p": 0.8}
    write_json(folder / "generation_config.json", ends | sampling)

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    with (folder / "tokenizer.model").open("wb") as file:
        for rank in range(tokenizer.get_vocab_size(with_added_tokens=False)):
            token = bytes(byte_of[letter] for letter in tokenizer.id_to_token(rank))
            file.write(b"%b %d\n" % (base64.b64encode(token), rank))
    write_tokenizer_config(
        folder,
        tokenizer,
        tokenizer_class="ChatGLM4Tokenizer",
        auto_map={"AutoTokenizer": ["tokenization_chatglm.ChatGLM4Tokenizer", None]},
        additional_special_tokens=SPECIAL_TOKENS,
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        model_max_length=config["seq_length"],
        image_size=config["vision_config"]["image_size"],
    )
    save(folder, tensor_shapes(config))
    return folder


def _prompt(folder, turns, media):
    """One id per decoder row, and the row where the image starts."""
    # tiktoken's own loader caches by path, and would miss a rewritten file.
    lines = map(bytes.split, (folder / "tokenizer.model").read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = tiktoken.Encoding("glm4v", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    added = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
    special = {token["content"]: int(token_id) for token_id, token in added.items()}

    ids, media_start = [special["[gMASK]"], special["<sop>"]], None
    for role, text in turns:
        ids += [special[f"<|{role}|>"], *encoding.encode("\n")]
        if role == "user" and media is not None and media_start is None:
            media_start = len(ids)
            patches = [special["<|endoftext|>"]] * (len(media) - 2)
            ids += [special["<|begin_of_image|>"], *patches, special["<|end_of_image|>"]]
        ids += encoding.encode(text)
    return [*ids, special["<|assistant|>"]], media_start


def _decoder(config, weights):
    """Text-only GLM-4, which transformers has, is the same decoder under other names."""
    head, heads = config["kv_channels"], config["num_attention_heads"]
    kv_heads = config["multi_query_group_num"]
    renamed = {
        "embed_tokens.weight": weights["embedding.word_embeddings.weight"],
        "norm.weight": weights["encoder.final_layernorm.weight"],
    }
    for name, tensor in under(weights, "encoder.layers.").items():
        name = "layers." + name.replace("self_attention", "self_attn")
        if "query_key_value" in name:
            parts = tensor.split([heads * head, kv_heads * head, kv_heads * head])
            for letter, part in zip("qkv", parts, strict=True):
                renamed[name.replace("query_key_value", f"{letter}_proj")] = part
        else:
            name = name.replace("dense_h_to_4h", "gate_up_proj")
            renamed[name.replace("dense_4h_to_h", "down_proj").replace("dense", "o_proj")] = tensor
    glm_config = transformers.GlmConfig(
        vocab_size=config["padded_vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["ffn_hidden_size"],
        num_hidden_layers=config["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head,
        rms_norm_eps=config["layernorm_epsilon"],
        attention_bias=True,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 10000.0 * config.get("rope_ratio", 1),
            "partial_rotary_factor": 0.5,
        },
        pad_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )
    return filled(transformers.GlmModel, glm_config, renamed)


@torch.no_grad()
def answer(folder, turns, images, new_tokens):
    config = read_json(folder / "config.json")
    weights = under(read_weights(folder), "transformer.")
    media = None
    if images:
        (image,) = images
        media = eva.image_rows(under(weights, "vision."), config["vision_config"], image)
    ids, media_start = _prompt(folder, turns, media)
    decoder = _decoder(config, weights)

    def last_logits(embeds, positions):
        # With no mask, transformers takes a repeated position for the start of a packed sequence.
        mask = torch.ones_like(positions[None])
        out = decoder(inputs_embeds=embeds[None], position_ids=positions[None], attention_mask=mask)
        return linear(out.last_hidden_state[0, -1], weights, "output_layer")

    table = weights["embedding.word_embeddings.weight"]
    return greedy_answer(last_logits, table, ids, media_start, media, new_tokens)
