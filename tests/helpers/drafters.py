"""Tiny checkpoints with a multi-token-prediction head, which is transformers' and briefly trained.

It learns the model's own greedy answers to `QUESTIONS`, since a random head guesses nothing.
"""

from functools import partial

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from tests.helpers import document_checkpoints, qwen3_checkpoints, source_model
from tests.helpers.checkpoints import merge_shards
from tests.helpers.support import CAT, ask, photo

QUESTIONS = [ask("What differs?"), ask("Describe the picture.", photo(CAT, (60, 60))), ask("Say.")]
ANSWER_TOKENS, PENALTY = 32, 50  # which keeps the answers from repeating, so n-grams guess nothing

_QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}


def answer(folder, messages):
    settings = {"eos_token_id": None, "repetition_penalty": float(PENALTY)}
    return source_model.answer(folder, messages, ANSWER_TOKENS, **settings).token_ids


@torch.no_grad()
def inputs_of_head(folder, messages):
    """For each position but the last: the next embedding, the hidden state and the rotation."""
    model, seen = source_model.model_of(folder), {}
    inputs, tokens = dict(source_model.inputs_for(folder, messages)), answer(folder, messages)
    for name, more in {"input_ids": tokens, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        if name in inputs:
            more = torch.tensor(more).expand(1, len(tokens))
            inputs[name] = torch.cat([inputs[name], more], dim=1)
    decoder = model.get_decoder()

    def before(_, given, named):
        seen.update(embedded=given[0], rotation=named["position_embeddings"])

    with (
        decoder.layers[0].register_forward_pre_hook(before, with_kwargs=True),
        decoder.norm.register_forward_hook(lambda _, __, states: seen.update(states=states)),
    ):
        model(**inputs)
    rotation = tuple(each[:, :-1] for each in seen["rotation"])
    return (seen["embedded"][:, 1:], seen["states"][:, :-1], rotation), tokens


def logits_of(head, folder, inputs):
    """The guesses at each token of the answer but the first, made once the one before is known."""
    states = head(*inputs, attention_mask=None, position_ids=None, cache=None)
    return source_model.model_of(folder).lm_head(states[0, -ANSWER_TOKENS:-1])


def _new_head(folder):
    decoder = source_model.model_of(folder).get_decoder()
    layer, last = type(decoder.layers[-1]), len(decoder.layers) - 1
    torch.manual_seed(0)
    head = MtpLayer(decoder.config, layer, type(decoder.norm), last)
    for matrix in (each for each in head.parameters() if each.ndim > 1):
        torch.nn.init.normal_(matrix, std=0.05)
    return head


def _names(folder):
    decoder = source_model.model_of(folder).get_decoder()
    if decoder.config.model_type.startswith("qwen"):
        return _QWEN_NAMES
    root = f"model.language_model.layers.{len(decoder.layers)}"
    own = {name: f"{root}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
    return own | {"mtp_block": root, "post_norm": f"{root}.shared_head.norm"}


def _stored_name(names, name):
    module, _, rest = name.partition(".")
    return f"{names[module]}.{rest}"


def head_of(folder):
    head, stored, names = _new_head(folder), load_file(folder / "model.safetensors"), _names(folder)
    head.load_state_dict({name: stored[_stored_name(names, name)] for name in head.state_dict()})
    return head.eval()


def _with_head(write, folder):
    write(folder)
    head, examples = _new_head(folder), [inputs_of_head(folder, each) for each in QUESTIONS]
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    with torch.enable_grad():
        for inputs, tokens in examples * 60:
            optimizer.zero_grad()
            logits = logits_of(head, folder, inputs)
            torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).backward()
            optimizer.step()
    names = _names(folder)
    own = {_stored_name(names, name): each.clone() for name, each in head.state_dict().items()}
    merge_shards(folder, lambda tensors: tensors.update(own))
    return folder


WRITERS = {
    "qwen3_5_mtp": partial(_with_head, qwen3_checkpoints.qwen3_5),
    "qwen3_5_moe_mtp": partial(_with_head, qwen3_checkpoints.qwen3_5_moe),
    "glm_ocr_mtp": partial(_with_head, document_checkpoints.glm_ocr),
}
