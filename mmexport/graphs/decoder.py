"""The one decoder. Its graph serves both prefill and decode."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.graphs import ops
from mmexport.graphs.blocks import Block, Names, Signal, Step
from mmexport.graphs.layers import (
    Activation,
    GatedMLP,
    Linear,
    RMSNorm,
    Table,
    cos_and_sin,
    is_finite,
)

# Covers transformers' default top-k of 50, so sampling seldom needs the whole vocabulary.
CANDIDATES = 64

ROWS = ("batch", "sequence")


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float
    activation: Activation
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool

    @property
    def hidden(self) -> Signal:
        return Signal((*ROWS, self.width))

    @property
    def rotation(self) -> Signal:
        return Signal((*ROWS, self.head_dim // 2))


class Embed(Block):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.tokens = Table(shape.vocabulary, shape.width)
        self.inputs = {
            "token_ids": Signal(ROWS, "int32"),
            "media_rows": Signal(("media", shape.width)),
            "merge_index": Signal(ROWS, "int32"),
            "angles": Signal(shape.rotation.shape, "float32"),
        }
        self.outputs = {"hidden": shape.hidden, "cos": shape.rotation, "sin": shape.rotation}

    def forward(
        self, token_ids: Tensor, media_rows: Tensor, merge_index: Tensor, angles: Tensor
    ) -> tuple[Tensor, ...]:
        text = functional.embedding(token_ids, self.tokens.weight)
        is_media = merge_index >= 0
        media = functional.embedding(merge_index * is_media, media_rows)
        return torch.where(is_media[..., None], media, text), *cos_and_sin(angles, text.dtype)


class Layer(Block):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.heads, self.kv_heads = shape.heads, shape.kv_heads
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.attention_norm = RMSNorm(shape.width, shape.epsilon)
        self.qkv = Linear(shape.width, queries, keys, keys, bias=shape.qkv_bias)
        self.out = Linear(queries, shape.width, bias=shape.out_bias)
        self.mlp_norm = RMSNorm(shape.width, shape.epsilon)
        self.mlp = GatedMLP(shape.width, shape.inner, shape.activation, shape.mlp_bias)
        cache = ("batch", shape.kv_heads, "context", shape.head_dim)
        self.inputs = {
            "hidden": shape.hidden,
            "cos": shape.rotation,
            "sin": shape.rotation,
            "past_lengths": Signal(("batch",), "int32"),
            "past_key": Signal(cache),
            "past_value": Signal(cache),
        }
        self.outputs = {
            "hidden": shape.hidden,
            "present_key": Signal(cache, updates="past_key"),
            "present_value": Signal(cache, updates="past_value"),
        }

    def forward(
        self,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        past_lengths: Tensor,
        past_key: Tensor,
        past_value: Tensor,
    ) -> tuple[Tensor, ...]:
        query, key, value = self.qkv.parts(self.attention_norm(hidden))
        query = ops.rotate(query, cos, sin, self.heads)
        key = ops.rotate(key, cos, sin, self.kv_heads)
        attended, *caches = ops.cached_attention(
            query, key, value, past_key, past_value, past_lengths, self.heads
        )
        hidden = hidden + self.out(attended)
        return hidden + self.mlp(self.mlp_norm(hidden)), *caches


class Head(Block):
    """Scores the last row only. `penalties` is 1 for a token that has not been seen."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.norm = RMSNorm(shape.width, shape.epsilon)
        self.tokens = Table(shape.vocabulary, shape.width)  # as the embedding, so they can be tied
        self.candidates = min(CANDIDATES, shape.vocabulary)
        scores = Signal(("batch", shape.vocabulary), "float32")
        self.inputs = {"hidden": shape.hidden, "penalties": scores}
        self.outputs = {
            "logits": scores,
            "top_logits": Signal(("batch", self.candidates), "float32"),
            "top_ids": Signal(("batch", self.candidates), "int32"),
            "log_sum_exp": Signal(("batch",), "float32"),
            "finite": Signal(("batch",), "bool"),
        }

    def forward(self, hidden: Tensor, penalties: Tensor) -> tuple[Tensor, ...]:
        raw = functional.linear(self.norm(hidden[:, -1]), self.tokens.weight).float()
        # Spelt out, since Where and ReduceLogSumExp cost ONNX Runtime 3% of a small model's step.
        positive = raw.relu()
        logits = positive / penalties + (raw - positive) * penalties
        top_logits, top_ids = logits.topk(self.candidates)
        log_sum_exp = (logits - top_logits[:, :1]).exp().sum(dim=-1).log() + top_logits[:, 0]
        return logits, top_logits, top_ids.int(), log_sum_exp, is_finite(raw)


@dataclass(frozen=True)
class DecoderNames:
    """Where a checkpoint keeps the decoder. `layer` is below `{layers}.N.`."""

    embedding: str
    layers: str
    layer: Names
    norm: str
    head: str


def decoder_steps(shape: DecoderShape, names: DecoderNames) -> list[Step]:
    layer = Layer(shape)
    caches = ("past_key", "past_value", "present_key", "present_value")
    return [
        Step("embed", Embed(shape), {"tokens": names.embedding}),
        *(
            Step(
                f"layers.{index}",
                layer,
                names.layer,
                prefix=f"{names.layers}.{index}.",
                own_ports={cache: f"{cache}.{index}" for cache in caches},
            )
            for index in range(shape.layers)
        ),
        Step("head", Head(shape), {"norm": names.norm, "tokens": names.head}),
    ]
