"""An engine's kernels, as the builder lists them at the end of its verbose log.

NVIDIA does not document this list. It was read from TensorRT-RTX 1.7.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

_LINE = re.compile(r"^\s*Name: (.*?), LayerType: (\w+), .*$", re.MULTILINE)
_TENSOR = re.compile(r"\{ Name: (.*?), (?:Location: \w+, )?Dimensions: \[(.*?)\].*?Datatype: (\w+)")
_FUSED_ATTENTION = re.compile(r"_gem[mv]_mha_")


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]  # -1 for an axis that varies
    dtype: str


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    profile: int
    line: str

    @property
    def is_fused_attention(self) -> bool:
        return _FUSED_ATTENTION.search(self.name) is not None

    def operands(self, role: str) -> list[Operand]:
        """`role` is Inputs, Constants or Outputs."""
        listed = re.search(rf"{role}: \[(?:| \{{.*?\}})\],", self.line)
        return [
            Operand(name, tuple(map(int, re.findall(r"-?\d+", shape))), dtype)
            for name, shape, dtype in _TENSOR.findall(listed[0] if listed else "")
        ]


def kernel_list(log: str) -> str:
    """The lines of a log that `kernels_in` reads."""
    return "".join(f"{match[0].strip()}\n" for match in _LINE.finditer(log))


def kernels_in(log: str) -> list[Kernel]:
    """Only some lines name their profile, but those of one compiled region share it."""
    kernels: list[Kernel] = []
    for _, region in groupby(_LINE.finditer(log), lambda line: re.findall(r"_myl\d+", line[1])):
        lines = list(region)
        named = re.search(r"\[profile (\d+)\]", "".join(line[0] for line in lines))
        kernels += [
            Kernel(line[1], line[2], int(named[1]) if named else 0, line[0]) for line in lines
        ]
    return kernels


def is_attention_fused(kernels: Sequence[Kernel]) -> bool | None:
    """In every profile. None if the builder listed no kernels of its own making."""
    if not any(kernel.kind == "kgen" for kernel in kernels):
        return None
    fused = {kernel.profile for kernel in kernels if kernel.is_fused_attention}
    return fused == {kernel.profile for kernel in kernels}
