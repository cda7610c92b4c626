"""The part of a manifest that says where adapters enter the graphs.

Beside a matmul `x @ W`, a graph adds `(x @ A * mask) @ B`. The factors of all adapters lie side by
side in A and B, along the axis `rank.KIND`, and the mask keeps those of a sequence's own adapter.
"""

from typing import Any

from mmexport.runtime.bundle.contract import Record

ADAPTER_PORTS, MASK_PORTS, RANK_AXES = "adapter.", "adapter_mask.", "rank."  # name prefixes


class AdaptedMatmul(Record):
    name: str  # the step's and the module's
    kind: str  # the same for this module in every layer
    # The checkpoint's modules whose outputs it gives, side by side, each with their count.
    modules: tuple[tuple[str, int], ...]

    @property
    def factors(self) -> tuple[str, str]:
        """The names of the inputs A and B."""
        return f"{ADAPTER_PORTS}{self.name}.a", f"{ADAPTER_PORTS}{self.name}.b"


class AdapterSpec(Record):
    matmuls: dict[str, tuple[AdaptedMatmul, ...]]  # by component
    same_modules: tuple[tuple[str, ...], ...]  # prefixes that versions of transformers exchange
    processor: dict[str, Any]  # the checkpoint's settings, which an adapter's must agree with
    tokenizer: dict[str, Any]  # likewise, its `chat_template` and `eos_token`
