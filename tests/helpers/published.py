"""Every family at its published widths and image size, with random or sparse weights."""

import json
import math
import re
import zlib
from functools import partial

import torch

from tests.helpers import checkpoints
from tests.references import cogvlm2, glm4v, ming_image

SHARD_BYTES = 5 * 10**9
_CHUNK = 1 << 24


def marker(name):
    """What a sparse tensor has as its first and last value. Exact in bf16."""
    return (zlib.crc32(name.encode()) % 127 + 1) / 256


def is_sparse(name, shape):
    """The matrices after the first two layers."""
    layer = re.search(r"\.(?:layers|blocks)\.(\d+)\.", name)
    return len(shape) > 1 and layer is not None and int(layer[1]) >= 2


def save_streamed(folder, shapes, sparse=False):
    """bf16 shards, written a piece at a time."""
    shards, size = [{}], 0
    for name, shape in shapes.items():
        size += 2 * math.prod(shape)
        if size > SHARD_BYTES:
            shards.append({})
            size = 2 * math.prod(shape)
        shards[-1][name] = shape
    torch.manual_seed(0)
    files = {f"model-{n + 1:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards)}
    for file, shard in files.items():
        _write_shard(folder / file, shard, sparse)
    index = {"metadata": {}, "weight_map": {name: file for file in files for name in files[file]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_shard(path, shapes, sparse):
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:

        def write(values):
            file.write(values.bfloat16().view(torch.uint8).numpy().data)

        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            count = math.prod(shape)
            if sparse and is_sparse(name, shape):
                write(torch.tensor([marker(name)]))
                file.seek(2 * (count - 2), 1)
                write(torch.tensor([marker(name)]))
                continue
            mean = 1 if len(shape) == 1 and not name.endswith("bias") else 0
            spread = 0.1 if len(shape) == 1 else (count // shape[0]) ** -0.5
            for start in range(0, count, _CHUNK):
                write(torch.empty(min(_CHUNK, count - start)).normal_(mean, spread))


def _qwen_text(layers, width, inner, heads, kv_heads, vocabulary):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "rope_parameters": rope,
    }


def _qwen2_vl(folder, layers, save, text, tied):
    vision = {"depth": layers or 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4}
    return checkpoints.qwen2_vl(folder, text, vision, max_pixels=12845056, tied=tied, save=save)


def qwen2_vl_2b(folder, layers, save):
    text = _qwen_text(layers or 28, 1536, 8960, 12, 2, 151936)
    return _qwen2_vl(folder, layers, save, text, tied=True)


def qwen2_vl_7b(folder, layers, save):
    text = _qwen_text(layers or 28, 3584, 18944, 28, 4, 152064)
    return _qwen2_vl(folder, layers, save, text, tied=False)


def tarsier2_7b(folder, layers, save):
    return checkpoints.as_tarsier2(qwen2_vl_7b(folder, layers, save))


def qwen2_5_vl_3b(folder, layers, save):
    text = _qwen_text(layers or 36, 2048, 11008, 16, 2, 151936)
    vision = {
        "depth": layers or 32,
        "hidden_size": 1280,
        "num_heads": 16,
        "intermediate_size": 3420,
        "window_size": 112,
        "fullatt_block_indexes": [layers - 1] if layers else [7, 15, 23, 31],
        "tokens_per_second": 2,
    }
    return checkpoints.qwen2_5_vl(folder, text, vision, max_pixels=12845056, tied=True, save=save)


def glm_asr_nano(folder, layers, save):
    text = {
        "num_hidden_layers": layers or 28,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "vocab_size": 59264,
    }
    audio = {
        "num_hidden_layers": layers or 32,
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_attention_heads": 20,
        "num_mel_bins": 128,
    }
    return checkpoints.glm_asr(folder, text, audio, seconds=30, save=save)


def smolvlm_256m(folder, layers, save):
    text = {
        "num_hidden_layers": layers or 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "vocab_size": 49280,
    }
    vision = {
        "num_hidden_layers": layers or 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    }
    return checkpoints.idefics3(folder, text, vision, scale_factor=4, tiles_across=4, save=save)


def _eva_family(module, depth_key, folder, layers, save):
    config = module.PUBLISHED
    if module is cogvlm2:  # or its image token would be 128,002, which our small tokenizer lacks
        config = config | {"vocab_size": 128_000}
    if layers:
        vision = config["vision_config"] | {"num_hidden_layers": layers}
        config = config | {depth_key: layers, "vision_config": vision}
    return module.write(folder, config, save)


def _ming_image(folder, layers, save):
    config = ming_image.PUBLISHED
    if layers:
        changes = {
            "llm_config": {"num_hidden_layers": layers},
            "vision_config": {"depth": layers, "fullatt_block_indexes": [layers - 1]},
            "mlp": {"selected_hidden_states_layers": [0, 1, layers]},
        }
        config = config | {part: config[part] | change for part, change in changes.items()}
    return ming_image.write(folder, config, save)


MODELS = {
    "SmolVLM-256M": smolvlm_256m,
    "Qwen2-VL-2B": qwen2_vl_2b,
    "Qwen2-VL-7B": qwen2_vl_7b,
    "Qwen2.5-VL-3B": qwen2_5_vl_3b,
    "Tarsier2-7B": tarsier2_7b,
    "GLM-4V-9B": partial(_eva_family, glm4v, "num_layers"),
    "CogVLM2-19B": partial(_eva_family, cogvlm2, "num_hidden_layers"),
    "GLM-ASR-Nano": glm_asr_nano,
    "Ming-Image": _ming_image,
}


def write(model, folder, layers=None, sparse=False):
    """`layers` replaces the published depth of both tower and decoder."""
    folder.mkdir(parents=True, exist_ok=True)
    return MODELS[model](folder, layers, partial(save_streamed, sparse=sparse))
