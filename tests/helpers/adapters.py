"""LoRA adapters that peft writes, and bundles that take them."""

from functools import cache

import peft
import torch
import transformers

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Target
from tests.helpers import source_model

BOTH_PARTS = ["q_proj", "down_proj", "qkv", "fc1", "merger.mlp.2"]
# They differ in rank, in scale, and in the modules and layers that they change.
KINDS = {
    "whole": {"target_modules": "all-linear", "exclude_modules": ["in_proj_a", "in_proj_b"]},
    "light": {"target_modules": ".*(language|text)_model.*(q|v)_proj", "r": 2, "use_rslora": True},
    "uneven": {
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 8},
        "alpha_pattern": {"layers.1.*proj": 20},
    },
}


def trained(base, folder, prepare=lambda model: None, **settings):
    """A peft model whose trainable tensors have all moved, and its saved adapter."""
    model = transformers.AutoModelForMultimodalLM.from_pretrained(base, dtype=torch.float32)
    prepare(model)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": BOTH_PARTS} | settings
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model.eval()


def adapters_of(once, base, family):
    def folder(name):
        return once(f"{family} adapter {name}", lambda new: trained(base, new, **KINDS[name]))

    return {name: folder(name) for name in KINDS}


def adaptable(once, base, family, targets=(Target.CPU,), precision="fp32", scheme=None):
    limits = LimitOptions(700, 8, max_adapters=3, max_adapter_rank=8)
    quantization = QuantizationOptions(scheme)
    options = BuildOptions(targets, Precision(precision), limits, quantization=quantization)
    key = "-".join([family, "adaptable", precision, str(scheme), *targets])
    return Bundle.open(once(key, lambda new: build(Source(model=str(base)), new, options, print)))


@cache
def _peft_model(base, adapter):
    model = transformers.AutoModelForMultimodalLM.from_pretrained(base, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(model, adapter).eval() if adapter else model


def pefts_answer(base, adapter, messages, tokens, **settings):
    """Its token ids, and the logits of each."""
    output = _peft_model(base, adapter).generate(
        **source_model.inputs_for(base, messages),
        max_new_tokens=tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return output.sequences[0, -tokens:].tolist(), torch.cat(output.logits).numpy()
