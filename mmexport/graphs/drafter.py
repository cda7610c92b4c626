"""A checkpoint's multi-token-prediction head, as a decoder of one layer that drafts tokens.

It takes the decoder's last hidden state at one position and the token at the next, and predicts
the token after that.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmexport.graphs.blocks import Block, Names, Step, weights_of
from mmexport.graphs.decoder import Embed, Head, Layer, layer_step
from mmexport.graphs.definition import CheckpointView, ModelDefinition
from mmexport.graphs.layers import Linear
from mmexport.runtime.bundle.contract import SOURCE_STATES


class Combine(Block):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        shape = layer.shape
        self.token_norm, self.state_norm = shape.norm(), shape.norm()
        self.projection = Linear(2 * shape.width, shape.width, bias=False)
        self.inputs = {"hidden": shape.hidden, SOURCE_STATES: shape.hidden}
        self.outputs = {"hidden": shape.hidden}

    def forward(self, hidden: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        both = torch.cat([self.token_norm(hidden), self.state_norm(states)], dim=-1)
        return (self.projection(both),)


@dataclass(frozen=True)
class DrafterNames:
    """The checkpoint's whole names for the head's modules, but `layer` is after `layer_prefix`."""

    combine: Names
    layer_prefix: str
    layer: Names
    norm: str
    # Its own copies of the decoder's tables, which a checkpoint may lack.
    embedding: str = ""
    head: str = ""


def with_drafter(
    model: ModelDefinition, checkpoint: CheckpointView, layer: Layer, names: DrafterNames
) -> ModelDefinition:
    """Add the drafter if the checkpoint holds all of it. Fine-tunes and conversions drop it."""
    shape, is_routed, (first, *middle, last) = layer.shape, layer.is_routed, model.decoder
    stored = checkpoint.tensor_names

    def table(own: str, shared: Step) -> Names:
        return {"tokens": own if f"{own}.weight" in stored else shared.names["tokens"]}

    head_names = {"norm": names.norm, **table(names.head, last)}
    steps = [
        Step("embed", Embed(shape, is_routed), table(names.embedding, first)),
        Step("combine", Combine(layer), names.combine),
        replace(layer_step(0, layer, names.layer, ""), prefix=names.layer_prefix),
        Step("head", Head(shape, is_routed, gives_states=True), head_names),
    ]
    sources = {source for weight in weights_of(steps) for source in weight.sources}
    if not sources <= set(stored):
        return model
    was_routed = "margin" in last.block.inputs
    return replace(
        model,
        decoder=[first, *middle, replace(last, block=Head(shape, was_routed, gives_states=True))],
        drafter=steps,
        unused_tensors=model.unused_tensors - sources,
    )
