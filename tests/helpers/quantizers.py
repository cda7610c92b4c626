"""Quantised checkpoints as the real tools write them, each beside the weights that it stands for.

Those weights come from the same tool. The tools patch libraries as they are imported, so this runs
as a process of its own: `python -m tests.helpers.quantizers FOLDER`.
"""

import copy
import importlib
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from tests.helpers import checkpoints, qwen3_checkpoints
from tests.helpers.support import edit_json, merge_shards

ORIGINALS = Path(sys.prefix, "quantizers")  # where `make test` puts AutoAWQ and AutoGPTQ
LAYERS = r"model\.(language_model\.)?layers\..*_proj"
TOWER = r"visual\.blocks\..*"
# Wide enough for several groups. The MLP's last group of 128 is half full.
TEXT = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 4}


def _original(name):
    """A module of AutoAWQ or AutoGPTQ, without the rest, which needs an older transformers."""
    package = name.partition(".")[0]
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(ORIGINALS / package)]
    return importlib.import_module(name)


def _linears(source, pattern, dtype):
    tensors, layers = load_file(source / "model.safetensors"), {}
    for name, weight in tensors.items():
        if weight.ndim == 2 and re.fullmatch(rf"({pattern})\.weight", name):
            layers[name.removesuffix(".weight")] = layer = nn.Linear(*weight.T.shape, bias=False)
            layer.weight.data = weight.to(dtype)
            if (bias := tensors.get(f"{name[:-6]}bias")) is not None:
                layer.bias = nn.Parameter(bias.to(dtype))
    return layers


def _save(source, folder, packed, restored, settings=None):
    """`packed` has each module's new tensors, and `restored` its weight."""

    def pack(tensors):
        for module, parts in packed.items():
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{n}": each.contiguous().clone() for n, each in parts.items()}

    def restore(tensors):
        tensors |= {f"{n}.weight": each.float().contiguous() for n, each in restored.items()}

    merge_shards(shutil.copytree(source, folder / "checkpoint"), pack)
    merge_shards(shutil.copytree(source, folder / "restored"), restore)
    if settings:
        edit_json(
            folder / "checkpoint/config.json", lambda c: c.update(quantization_config=settings)
        )


def auto_gptq(source, folder, bits, group_size, sym, desc_act):
    algorithm = _original("auto_gptq.quantization.gptq").GPTQ
    module = _original("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed, restored = {}, {}
    for name, layer in _linears(source, LAYERS, torch.float16).items():
        # Layers that read one input see the same samples, except V, so its order is its own.
        torch.manual_seed(len(name) + name.endswith("v_proj") - 2 * name.endswith("gate_proj"))
        solver, width = algorithm(layer), layer.in_features
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(2048, width) * (1 + torch.rand(width)), None)
        with patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        quantized = module(bits, group_size, width, layer.out_features, bias=True)
        quantized.pack(layer, *found)
        packed[name] = quantized.state_dict()
        quantized.scales, quantized.bias = quantized.scales.float(), None
        restored[name] = quantized(torch.eye(width)).T
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    _save(source, folder, packed, restored, {"quant_method": "gptq", **settings})


def autoawq(source, folder, group_size):
    sys.modules.setdefault("awq.utils.calib_data", SimpleNamespace(get_calib_dataset=None))
    quantizer = _original("awq.quantize.quantizer").AwqQuantizer
    gemm = _original("awq.modules.linear.gemm")
    own, packed, restored = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4), {}, {}
    for name, layer in _linears(source, LAYERS, torch.float16).items():
        layer.weight.data, *found = quantizer.pseudo_quantize_tensor(own, layer.weight.data)
        new = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, False, *(x.T for x in found))
        parts = new.qweight, new.qzeros, new.scales.float()
        packed[name], restored[name] = (
            new.state_dict(),
            gemm.dequantize_gemm(*parts, 4, group_size).T,
        )
    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    _save(source, folder, packed, restored, {"quant_method": "awq", **settings})


def compressed_tensors(source, folder, schemes, dtype=torch.float16):
    """`schemes` maps patterns of modules to a preset's name, or to the weights' settings."""
    from compressed_tensors import ModelCompressor, quantization

    model, groups, layers = nn.Module(), {}, _linears(source, "|".join(schemes), dtype)
    for name, layer in layers.items():
        parent, (*path, last) = model, name.split(".")
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, nn.Module())
            parent = parent._modules[part]
        parent.add_module(last, layer)
    for pattern, scheme in schemes.items():
        targets = [f"re:({pattern})$"]
        groups[f"group_{len(groups)}"] = (
            quantization.preset_name_to_scheme(scheme, targets)
            if isinstance(scheme, str)
            else quantization.QuantizationScheme(targets=targets, weights=scheme)
        )
    config = quantization.QuantizationConfig(config_groups=groups)
    quantization.apply_quantization_config(model, config)
    for layer in layers.values():
        _observe(layer, quantization.utils)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    packed = {name: copy.deepcopy(layer.state_dict()) for name, layer in layers.items()}
    compressor.decompress_model(model)
    _save(source, folder, packed, {name: layer.weight.data for name, layer in layers.items()})
    compressor.update_config(folder / "checkpoint")


def _observe(layer, utils):
    """Sets the scales from each group's extremes, which is left to llm-compressor."""
    settings, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    groups = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = utils.generate_gparam(*weight.aminmax())
    extremes = groups.amin((1, 3)), groups.amax((1, 3))
    scales, zeros = utils.calculate_qparams(*extremes, settings, global_scale)
    layer.weight_scale.data[...] = scales.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zeros.reshape(layer.weight_zero_point.shape)
    peak = torch.tensor(40.0 + len(weight) // 32)  # Q's differs from K's and V's
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data = utils.generate_gparam(-peak, peak)
    elif hasattr(layer, "input_scale"):
        layer.input_scale.data[...] = peak / 448


def modelopt(source, folder, recipe, with_cache=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch import export

    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"] if with_cache else []
    model = transformers.AutoModelForMultimodalLM.from_pretrained(source, dtype=torch.float16)
    torch.manual_seed(0)
    # Rows as large as an image's embeddings, or the inputs' fixed scales would clip those.
    rows = (
        torch.randn(2, 64, 256, dtype=torch.float16) * torch.logspace(-1, 0.5, 64)[:, None].half()
    )
    mtq.quantize(model, config, lambda model: model(inputs_embeds=rows))
    export.export_hf_checkpoint(model, export_dir=folder / "checkpoint")
    tensors = load_file(folder / "checkpoint/model.safetensors")

    def restore(plain):
        for name in plain:
            module = name.removesuffix("weight")
            parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
            is_packed = "weight_scale" in parts
            plain[name] = _from_modelopt(parts, recipe) if is_packed else tensors[name]

    merge_shards(shutil.copytree(source, folder / "restored"), restore)


def _from_modelopt(parts, recipe):
    from modelopt.torch.export import quant_utils
    from modelopt.torch.quantization import qtensor

    weight, scales = parts["weight"], parts["weight_scale"]
    if "NVFP4" in recipe:
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        restored = qtensor.NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    elif "INT4" in recipe:  # it has no unpacking, so this finds the matrix that it packs alike
        halves = torch.stack([weight << 4, weight], dim=1).view(torch.int8) >> 4
        restored = halves.flatten(0, 1) * scales.repeat_interleave(128, dim=1)
        assert torch.equal(quant_utils.pack_int4_in_uint8(restored, scales, 128), weight)
    else:
        kind = "int8_sq" if "INT8" in recipe else "fp8"
        restored = quant_utils.from_quantized_weight(weight, scales, kind, torch.float32)
    return (restored * parts.get("pre_quant_scale", 1)).contiguous()


def _ints(bits, group=None, symmetric=True):
    sharing = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"num_bits": bits, "symmetric": symmetric, **sharing}


FIRST, SECOND = (rf"model\.layers\.{n}\." for n in (0, 1))
# The first layer's K is left out.
MIXED = {
    FIRST + "self_attn.q_proj": _ints(4, 32, symmetric=False),
    FIRST + "self_attn.v_proj": _ints(8, 128),
    FIRST + "self_attn.o_proj": _ints(8, symmetric=False),
    FIRST + "mlp.(gate|up)_proj": "W8A8",
    FIRST + "mlp.down_proj": _ints(4),
    SECOND + "self_attn..*_proj": "W4A16",
    SECOND + "mlp.(gate|up)_proj": _ints(8, 64, symmetric=False),
    SECOND + "mlp.down_proj": _ints(4, 64),
    "lm_head": "W8A16",
    TOWER: _ints(4, 32, symmetric=False),
}
FLOATS = {
    FIRST + "self_attn..*_proj": "FP8",
    FIRST + "mlp..*_proj": "FP8_DYNAMIC",
    SECOND + ".*_proj": "FP8_BLOCK",
}
_ROUTED = r"model\.language_model\.layers\..*(_proj(_\w+)?|_gate)"
EXPERTS = {
    r".*experts\.\d+\.down_proj": _ints(4, 32),
    rf"(?!.*experts\.\d+\.down){_ROUTED}": _ints(4, 64),
}
# By name: the source, and how it is quantised.
WRITERS = {
    "gptq": ("dense", partial(auto_gptq, bits=4, group_size=128, sym=False, desc_act=True)),
    "gptq-8": ("dense", partial(auto_gptq, bits=8, group_size=-1, sym=True, desc_act=False)),
    "awq": ("dense", partial(autoawq, group_size=64)),
    "mixed": ("dense", partial(compressed_tensors, schemes=MIXED)),
    "floats": ("even", partial(compressed_tensors, schemes=FLOATS, dtype=torch.float32)),
    "nvfp4": ("dense", partial(compressed_tensors, schemes={f"{LAYERS}|{TOWER}": "NVFP4"})),
    "nvfp4-weights": ("dense", partial(compressed_tensors, schemes={LAYERS: "NVFP4A16"})),
    "experts": ("routed", partial(compressed_tensors, schemes=EXPERTS)),
    "experts-fp8": ("routed", partial(compressed_tensors, schemes={_ROUTED: "FP8_DYNAMIC"})),
    "modelopt-fp8": ("dense", partial(modelopt, recipe="FP8_DEFAULT_CFG", with_cache=True)),
    "modelopt-int8": ("dense", partial(modelopt, recipe="INT8_SMOOTHQUANT_CFG")),
    "modelopt-awq": ("even", partial(modelopt, recipe="INT4_AWQ_CFG")),
    "modelopt-nvfp4": ("dense", partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
}


def main(root):
    checkpoints.qwen2_vl(root / "dense", TEXT)
    checkpoints.qwen2_vl(root / "even", TEXT | {"intermediate_size": 384})
    qwen3_checkpoints.qwen3_5_moe(
        root / "routed", {"hidden_size": 128, "moe_intermediate_size": 64}
    )
    for source in list(root.iterdir()):
        merge_shards(source)
    for name, (source, write) in WRITERS.items():
        with torch.no_grad():
            write(root / source, root / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
