"""The decoder's blocks and steps, shared by all families. One graph serves prefill and decode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.graphs import ops
from mmexport.graphs.blocks import Block, Names, Step, TensorSpec, Widths
from mmexport.graphs.layers import (
    Activation,
    GatedMLP,
    Linear,
    RMSNorm,
    Table,
    by_head,
    cos_and_sin,
    is_finite,
)
from mmexport.graphs.moe import ExpertShape, RoutedMLP
from mmexport.runtime.bundle.contract import (
    HIDDEN_STATES,
    ROUTING_MARGIN,
    SCORED_ROWS,
    SCORED_SLOTS,
)

# Covers transformers' default top-k of 50, so sampling seldom needs the whole vocabulary.
CANDIDATES = 64

ROWS = ("batch", "sequence")
MARGINS = TensorSpec(ROWS, "float32")  # how near each token has come to other experts


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_pairs: int
    vocabulary: int
    epsilon: float
    activation: Activation = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    interleaved: bool = False
    head_norms: bool = False  # RMSNorm on each query and key head
    output_norms: bool = False  # RMSNorm on what attention and the MLP add to the hidden state
    norms_plus_one: bool = False
    gated_attention: bool = False  # each query head is followed by a gate for its output
    deep_layers: int = 0  # the first layers, after each of which a media token adds another vector

    def norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.width, self.epsilon, self.norms_plus_one)

    def widths(self, widest: int) -> Widths:
        return Widths("sequence", self.width, widest, self.heads, self.head_dim)

    @property
    def hidden(self) -> TensorSpec:
        return TensorSpec((*ROWS, self.width))

    @property
    def rotation(self) -> TensorSpec:
        return TensorSpec((*ROWS, self.rotary_pairs))


class Embed(Block):
    """Embeds tokens, merges in the media embeddings, and computes the rotary cos and sin."""

    def __init__(self, shape: DecoderShape, is_routed: bool = False) -> None:
        super().__init__()
        self.shape, self.is_routed = shape, is_routed
        self.tokens = Table(shape.vocabulary, shape.width)
        self.inputs = {
            "token_ids": TensorSpec(ROWS, "int32"),
            "media_rows": TensorSpec(("media", shape.width * (1 + shape.deep_layers))),
            "merge_index": TensorSpec(ROWS, "int32"),
            "angles": TensorSpec(shape.rotation.shape, "float32"),
        }
        self.outputs = {"hidden": shape.hidden, "cos": shape.rotation, "sin": shape.rotation}
        self.outputs |= {f"deep.{index}": shape.hidden for index in range(shape.deep_layers)}
        self.outputs |= {"margin": MARGINS} if is_routed else {}

    def forward(
        self, token_ids: Tensor, media_rows: Tensor, merge_index: Tensor, angles: Tensor
    ) -> tuple[Tensor, ...]:
        text = functional.embedding(token_ids, self.tokens.weight)
        is_media = merge_index >= 0
        media, others = functional.embedding(merge_index * is_media, media_rows), list[Tensor]()
        if self.shape.deep_layers:
            media, *deep = media.split([self.shape.width] * (1 + self.shape.deep_layers), dim=-1)
            others += [torch.where(is_media[..., None], each, 0) for each in deep]
        if self.is_routed:
            others.append(torch.ones_like(angles[..., 0]))
        hidden = torch.where(is_media[..., None], media, text)
        return hidden, *cos_and_sin(angles, text.dtype), *others


class AddDeep(Block):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.inputs = {"hidden": shape.hidden, "deep": shape.hidden}
        self.outputs = {"hidden": shape.hidden}

    def forward(self, hidden: Tensor, deep: Tensor) -> tuple[Tensor, ...]:
        return (hidden + deep.to(hidden.dtype),)


class MediaEmbed(Block):
    """The embedding step of a decoder that sees only media tokens."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        whole = Embed(shape)
        self.inputs = {name: each for name, each in whole.inputs.items() if name != "token_ids"}
        self.outputs = whole.outputs

    def forward(
        self, media_rows: Tensor, merge_index: Tensor, angles: Tensor
    ) -> tuple[Tensor, ...]:
        return functional.embedding(merge_index, media_rows), *cos_and_sin(angles, media_rows.dtype)


class Layer(Block):
    """Attention over the KV cache, and then an MLP, which is routed if there are `experts`."""

    def __init__(self, shape: DecoderShape, experts: ExpertShape | None = None) -> None:
        super().__init__()
        self.shape, self.is_routed = shape, experts is not None
        self.attention_norm = shape.norm()
        self.add_attention()
        self.mlp_norm = shape.norm()
        self.mlp: GatedMLP | RoutedMLP = (
            RoutedMLP(shape.width, experts)
            if experts
            else GatedMLP(shape.width, shape.inner, shape.activation, shape.mlp_bias)
        )
        self.after_attention, self.after_mlp = (
            shape.norm() if shape.output_norms else torch.nn.Identity() for _ in range(2)
        )
        self.widths = shape.widths(experts.widest if experts else 2 * shape.inner)
        if experts:
            self.inputs |= {"margin": MARGINS}
            self.outputs |= {"margin": MARGINS}

    def add_attention(self) -> None:
        """Add the modules that `attend` uses, and declare its inputs and outputs."""
        shape = self.shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        with_gates = queries * (2 if shape.gated_attention else 1)
        self.qkv = Linear(shape.width, with_gates, keys, keys, bias=shape.qkv_bias)
        if shape.head_norms:
            self.query_norm, self.key_norm = shape.norm(shape.head_dim), shape.norm(shape.head_dim)
        self.out = Linear(queries, shape.width, bias=shape.out_bias)
        cache = ("batch", shape.kv_heads, "context", shape.head_dim)
        self.inputs = {
            "hidden": shape.hidden,
            "cos": shape.rotation,
            "sin": shape.rotation,
            "past_lengths": TensorSpec(("batch",), "int32"),
            "past_key": TensorSpec(cache),
            "past_value": TensorSpec(cache),
        }
        self.outputs = {
            "hidden": shape.hidden,
            "present_key": TensorSpec(cache, updates="past_key"),
            "present_value": TensorSpec(cache, updates="past_value"),
        }

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.is_routed:
            hidden, *caches = self.attend(*inputs)
            return hidden + self.after_mlp(self.mlp(self.mlp_norm(hidden))), *caches
        hidden, *caches = self.attend(*inputs[:-1])
        mixed, margin = self.mlp(self.mlp_norm(hidden))
        return hidden + self.after_mlp(mixed), *caches, torch.minimum(inputs[-1], margin)

    def attend(self, hidden: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        shape, (cos, sin, past_lengths, past_key, past_value) = self.shape, others
        query, key, value = self.qkv.parts(self.attention_norm(hidden))
        if shape.gated_attention:
            heads = query.reshape(*hidden.shape[:2], shape.heads, 2 * shape.head_dim)
            query, gate = (x.flatten(2) for x in heads.split([shape.head_dim] * 2, dim=-1))
        if shape.head_norms:
            query, key = by_head(self.query_norm, query), by_head(self.key_norm, key)
        query = ops.rotate(query, cos, sin, shape.heads, shape.interleaved)
        key = ops.rotate(key, cos, sin, shape.kv_heads, shape.interleaved)
        attended, *caches = ops.cached_attention(
            query, key, value, past_key, past_value, past_lengths, shape.heads
        )
        if shape.gated_attention:
            attended = attended * gate.sigmoid()
        return hidden + self.after_attention(self.out(attended)), *caches


class Head(Block):
    """The LM head, for the chosen tokens only. `penalties` is 1 for a token not yet seen."""

    example_sizes: Mapping[str, int] = MappingProxyType({"scored": 23})

    def __init__(
        self, shape: DecoderShape, is_routed: bool = False, gives_states: bool = False
    ) -> None:
        super().__init__()
        self.norm, self.gives_states = shape.norm(), gives_states
        self.tokens = Table(shape.vocabulary, shape.width)  # the embedding's layout, to allow tying
        self.candidates = min(CANDIDATES, shape.vocabulary)
        self.inputs = {
            "hidden": shape.hidden,
            SCORED_ROWS: TensorSpec(("scored",), "int32"),
            SCORED_SLOTS: TensorSpec(("scored",), "int32"),
            "penalties": TensorSpec(("batch", shape.vocabulary), "float32"),
        }
        self.outputs = {
            "logits": TensorSpec(("scored", shape.vocabulary), "float32"),
            "top_logits": TensorSpec(("scored", self.candidates), "float32"),
            "top_ids": TensorSpec(("scored", self.candidates), "int32"),
            "log_sum_exp": TensorSpec(("scored",), "float32"),
            "finite": TensorSpec(("scored",), "bool"),
        }
        self.outputs |= {HIDDEN_STATES: shape.hidden} if gives_states else {}
        if is_routed:
            self.inputs |= {"margin": MARGINS}
            self.outputs |= {ROUTING_MARGIN: MARGINS}

    def forward(self, hidden: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        (rows, slots, penalties, *margin), states = others, self.norm(hidden)
        chosen = states.reshape(-1, states.shape[-1]).index_select(0, rows)
        raw = functional.linear(chosen, self.tokens.weight).float()
        # Spelt out, since Where and ReduceLogSumExp cost ONNX Runtime 3% of a small model's step.
        positive, penalties = raw.relu(), penalties.index_select(0, slots)
        logits = positive / penalties + (raw - positive) * penalties
        top_logits, top_ids = logits.topk(self.candidates)
        log_sum_exp = (logits - top_logits[:, :1]).exp().sum(dim=-1).log() + top_logits[:, 0]
        results = logits, top_logits, top_ids.int(), log_sum_exp, is_finite(raw)
        return *results, *[states] * self.gives_states, *(each.clone() for each in margin)


class Tail(Block):
    """Ends a decoder that only fills the KV cache. The last hidden state is for the probe."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.inputs = {"hidden": shape.hidden}
        self.outputs = {
            "last_state": TensorSpec(("batch", shape.width)),
            "finite": TensorSpec(("batch",), "bool"),
        }

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return hidden[:, -1], is_finite(hidden[:, -1])


@dataclass(frozen=True)
class DecoderNames:
    """The checkpoint's names for the decoder's modules. `layer` is relative to `{layers}.N.`."""

    embedding: str
    layers: str
    layer: Names
    norm: str
    head: str


def layer_step(index: int, layer: Layer, names: Names, root: str) -> Step:
    updated = ((name, spec.updates) for name, spec in layer.outputs.items() if spec.updates)
    own_ports = {name: f"{name}.{index}" for pair in updated for name in pair}
    return Step(f"layers.{index}", layer, names, f"{root}.{index}.", own_ports)


def decoder_steps(
    shape: DecoderShape, names: DecoderNames, layers: Sequence[tuple[Layer, Names]] = ()
) -> list[Step]:
    """`layers` has each layer's block and names, for a decoder whose layers are not all plain."""
    layers = layers or [(Layer(shape), names.layer)] * shape.layers
    is_routed, add_deep = any(layer.is_routed for layer, _ in layers), AddDeep(shape)
    steps = [Step("embed", Embed(shape, is_routed), {"tokens": names.embedding})]
    for index, layer in enumerate(layers):
        steps.append(layer_step(index, *layer, names.layers))
        if index < shape.deep_layers:
            steps.append(Step(f"deep.{index}", add_deep, {}, own_ports={"deep": f"deep.{index}"}))
    head = Head(shape, is_routed)
    return [*steps, Step("head", head, {"norm": names.norm, "tokens": names.head})]


def media_decoder_steps(shape: DecoderShape, names: Names, root: str) -> list[Step]:
    layer = Layer(shape)
    layers = (layer_step(index, layer, names, root) for index in range(shape.layers))
    return [Step("embed", MediaEmbed(shape), {}), *layers, Step("tail", Tail(shape), {})]
