"""A Whisper-style tower's first and last steps: windows of log-mel frames in, embeddings out."""

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.graphs.blocks import Block, TensorSpec
from mmexport.graphs.layers import MLP, Activation, Linear, cos_and_sin, is_finite
from mmexport.graphs.towers.encoder import EncoderShape, tower_outputs

KERNEL = 3
STRIDE = 2


def _neighbourhoods(x: Tensor, stride: int) -> Tensor:
    """Unfold [items, frames, channels], so that a padded convolution becomes a matmul."""
    padded, frames = functional.pad(x, (0, 0, 1, 1)), x.shape[1]
    taps = [padded[:, tap : tap + frames : stride] for tap in range(KERNEL)]
    return torch.stack(taps, dim=-1).flatten(2)


class FrameEmbed(Block):
    def __init__(self, shape: EncoderShape, mel_bins: int, frames: int) -> None:
        super().__init__()
        self.first = Linear(mel_bins * KERNEL, shape.width, bias=True)
        self.second = Linear(shape.width * KERNEL, shape.width, bias=True)
        self.inputs = {
            "features": TensorSpec(("items", mel_bins, frames), "float32"),
            "angles": TensorSpec(shape.rotation.shape, "float32"),
        }
        self.outputs = shape.layer_inputs

    def forward(self, features: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        dtype = self.first.weight.dtype
        frames = functional.gelu(self.first(_neighbourhoods(features.to(dtype).mT, 1)))
        rows = functional.gelu(self.second(_neighbourhoods(frames, STRIDE)))
        return rows, *cos_and_sin(angles, dtype)


class RowJoiner(Block):
    """Concatenates every `joined` encoder positions, and projects them to one audio token."""

    def __init__(
        self, shape: EncoderShape, tokens: int, joined: int, outputs: int, activation: Activation
    ) -> None:
        super().__init__()
        self.tokens = tokens
        self.norm = shape.norm()
        self.mlp = MLP(shape.width * joined, 2 * outputs, outputs, activation)
        self.inputs = {"hidden": shape.hidden}
        self.outputs = tower_outputs(tokens, outputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        rows = self.mlp(self.norm(hidden).unflatten(1, (self.tokens, -1)).flatten(2))
        return rows, is_finite(rows)
