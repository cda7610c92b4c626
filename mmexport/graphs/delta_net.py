"""A decoder layer with a gated delta net, whose memory is a state of one size, not a KV cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.graphs import ops
from mmexport.graphs.blocks import TensorSpec
from mmexport.graphs.decoder import ROWS, DecoderShape, Layer
from mmexport.graphs.layers import Linear, RMSNorm, Table, parameter
from mmexport.graphs.moe import ExpertShape
from mmexport.runtime.bundle.contract import TOKEN_MASK


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution

    @property
    def parts(self) -> list[int]:
        """The widths of the queries, keys and values."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]


class DeltaLayer(Layer):
    """All between the two projections is fp32, since an error in the state never leaves it."""

    def __init__(
        self, shape: DecoderShape, delta: DeltaShape, experts: ExpertShape | None = None
    ) -> None:
        vars(self)["delta"] = delta  # the base class calls `add_attention`
        super().__init__(shape, experts)

    delta: DeltaShape

    def add_attention(self) -> None:
        shape, delta = self.shape, self.delta
        channels, values, heads = sum(delta.parts), delta.parts[-1], delta.value_heads
        self.qkv = Linear(shape.width, channels, values, bias=False)  # and the output's gate
        self.gates = Linear(shape.width, heads, heads, bias=False)
        self.conv = Table(channels, delta.taps)
        self.log_rate, self.step_bias = parameter(heads), parameter(heads)
        self.value_norm = RMSNorm(delta.value_dim, shape.epsilon)
        self.out = Linear(values, shape.width, bias=False)
        conv = TensorSpec(("batch", delta.taps - 1, channels), "float32", is_state=True)
        state = replace(conv, shape=("batch", heads, delta.key_dim, delta.value_dim))
        self.inputs = {
            "hidden": shape.hidden,
            TOKEN_MASK: TensorSpec(ROWS, "float32"),
            "past_conv": conv,
            "past_recurrent": state,
        }
        self.outputs = {
            "hidden": shape.hidden,
            "present_conv": replace(conv, updates="past_conv"),
            "present_recurrent": replace(state, updates="past_recurrent"),
        }

    def attend(self, hidden: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        delta, (mask, past_conv, past_state), x = self.delta, others, self.attention_norm(hidden)
        joined, gate = self.qkv.parts(x)
        mixed, conv = self._convolve(past_conv, joined.float(), mask)
        query, key, value = functional.silu(mixed).split(delta.parts, dim=-1)
        beta, step = self.gates.in_fp32(x).split([delta.value_heads] * 2, dim=-1)
        log_decay = -self.log_rate.float().exp() * _softplus(step + self.step_bias.float())
        # Padding neither decays the state nor writes to it.
        rates = (each * mask[..., None] for each in (log_decay, beta.sigmoid()))
        output, state = ops.gated_delta(
            self._unit(query), self._unit(key), value, past_state, *rates
        )
        heads = output.reshape(*x.shape[:2], delta.value_heads, delta.value_dim)
        gated = self.value_norm.in_fp32(heads).flatten(2) * functional.silu(gate.float())
        return hidden + self.out(self.out.as_input(gated, x.dtype)), conv, state

    def _convolve(self, past: Tensor, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """A causal convolution of each channel alone, and the inputs that the next run needs."""
        rows, kept = torch.cat([past, x], dim=1), self.delta.taps - 1
        weights = self.conv.weight.float()
        total = x * weights[:, kept]
        for tap in range(kept):
            total = total + rows[:, tap : tap - kept] * weights[:, tap]
        last = mask.sum(dim=1, keepdim=True).long() + torch.arange(kept, device=x.device)
        return total, rows.gather(1, last[..., None].expand(-1, -1, rows.shape[-1]))

    def _unit(self, x: Tensor) -> Tensor:
        """Each head over the root of its sum of squares plus 1e-6, which one RMSNorm can give."""
        dim = self.delta.key_dim
        heads = x.reshape(*x.shape[:2], self.delta.key_heads, dim)
        scale = torch.full((dim,), dim**-0.5, device=x.device)
        return ops.rms_norm(heads, scale, 1e-6 / dim).flatten(2)


def _softplus(x: Tensor) -> Tensor:
    # TensorRT computes log(1 + exp(x)) as written, which overflows.
    return x.relu() + functional.softplus(-x.abs())
