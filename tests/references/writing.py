"""Writes the weights, tokenizers and settings of made-up checkpoints."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]

# Blank lines, digits and Chinese get merges, so that a wrong split changes the ids.
CORPUS = (
    "Question: What's in this picture?\n\nAnswer: a cat, 12345 times.\n\n"
    "Describe the image, then say what differs.\n\n\n你好 你好"
)
# Looked up rather than multiplied by, so their scale does not depend on their width.
TABLES = ("embed_tokens.weight", "embeddings.weight", "embedding.weight", "embedding", "boi", "eoi")
SHARDS = 3


def write_json(path, fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields, indent=2))


def layer_shapes(name, *shape, bias=False):
    """A linear, convolution, norm or table."""
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def swiglu_shapes(name, width, inner, bias=False):
    return (
        layer_shapes(f"{name}.gate_proj", inner, width, bias=bias)
        | layer_shapes(f"{name}.up_proj", inner, width, bias=bias)
        | layer_shapes(f"{name}.down_proj", width, inner, bias=bias)
    )


def random_tensor(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith(TABLES):
        return noise
    if len(shape) > 1:
        return 1.2 * noise[0].numel() ** -0.5 * noise
    # Norms of one and biases of zero would hide a swapped or dropped one. Stored rotary
    # frequencies get the same noise, which exposes a reader that trusts them.
    return 0.2 * noise + (0 if name.endswith("bias") else 1)


def save_random(folder, shapes):
    generator = torch.Generator().manual_seed(0)
    weight_map, total_size = {}, 0
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        names = list(shapes)[shard::SHARDS]  # dealt out in turn, so that each layer spans files
        tensors = {name: random_tensor(name, shapes[name], generator).bfloat16() for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def split_pattern(digits):
    """The three families differ only in how many digits may share a token."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digits}}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def small_tokenizer(pattern, special_tokens):
    """At most 320 ordinary tokens, followed by the special ones."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def write_tokenizer_config(folder, tokenizer, **settings):
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    added = {
        token_id: {"content": token.content, **flags, "special": True}
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
    }
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added} | settings)
