"""The pre-norm encoder layer that towers share."""

from dataclasses import dataclass

from torch import Tensor

from mmexport.graphs import ops
from mmexport.graphs.blocks import Block, Names, Signal, Step
from mmexport.graphs.layers import MLP, Activation, LayerNorm, Linear


@dataclass(frozen=True)
class EncoderShape:
    layers: int
    width: int
    inner: int
    heads: int
    epsilon: float
    activation: Activation
    patches: int | str  # per item: a number, or the name of a dynamic axis
    rotary: bool

    @property
    def hidden(self) -> Signal:
        return Signal(("items", self.patches, self.width))

    @property
    def rotation(self) -> Signal:
        return Signal(("items", self.patches, self.width // self.heads // 2))

    @property
    def layer_inputs(self) -> dict[str, Signal]:
        rotation = {"cos": self.rotation, "sin": self.rotation} if self.rotary else {}
        return {"hidden": self.hidden} | rotation


def tower_outputs(tokens: int | str, width: int) -> dict[str, Signal]:
    return {"media_rows": Signal(("items", tokens, width)), "finite": Signal(("items",), "bool")}


class EncoderLayer(Block):
    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        width = shape.width
        self.heads = shape.heads
        self.attention_norm = LayerNorm(width, shape.epsilon)
        self.qkv = Linear(width, width, width, width, bias=True)
        self.out = Linear(width, width, bias=True)
        self.mlp_norm = LayerNorm(width, shape.epsilon)
        self.mlp = MLP(width, shape.inner, width, shape.activation)
        self.inputs = shape.layer_inputs
        self.outputs = {"hidden": shape.hidden}

    def forward(
        self, hidden: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        query, key, value = self.qkv.parts(self.attention_norm(hidden))
        if cos is not None and sin is not None:
            query, key = (ops.rotate(x, cos, sin, self.heads) for x in (query, key))
        hidden = hidden + self.out(ops.attention(query, key, value, self.heads))
        return (hidden + self.mlp(self.mlp_norm(hidden)),)


def encoder_steps(shape: EncoderShape, names: Names, layers: str) -> list[Step]:
    layer = EncoderLayer(shape)
    return [Step(f"layers.{n}", layer, names, f"{layers}.{n}.") for n in range(shape.layers)]
