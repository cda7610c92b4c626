"""Expected values, straight from transformers."""

from functools import cache
from types import SimpleNamespace

import torch
import transformers

from mmexport.export.reference import without_video

PROCESSORS = {"idefics3": "Idefics3Processor", "qwen2_vl": "Qwen2VLProcessor"}


@cache
def processor_of(checkpoint):
    name = PROCESSORS[transformers.AutoConfig.from_pretrained(checkpoint).model_type]
    return without_video(getattr(transformers, name)).from_pretrained(checkpoint, backend="pil")


@cache
def model_of(checkpoint):
    return transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)


def inputs_for(checkpoint, messages):
    return processor_of(checkpoint).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.inference_mode()
def answer(checkpoint, messages, new_tokens, **settings):
    inputs = inputs_for(checkpoint, messages)
    output = model_of(checkpoint).generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    return SimpleNamespace(
        prompt_ids=prompt_ids,
        token_ids=output.sequences[0, len(prompt_ids) :].tolist(),
        logits=torch.cat(output.logits).numpy(),
    )
