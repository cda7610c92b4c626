"""The targets and precisions that a bundle can be built for."""

from enum import Enum


class Choice(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Target(Choice):
    """Listed fastest first."""

    TENSORRT = "tensorrt"
    TENSORRT_RTX = "tensorrt-rtx"
    CUDA = "cuda"
    CPU = "cpu"

    @property
    def has_engines(self) -> bool:
        return self in (Target.TENSORRT, Target.TENSORRT_RTX)


class Precision(Choice):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    @property
    def dtype(self) -> str:
        """The name that numpy and torch share."""
        return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[self.value]


class Lowering(Choice):
    """A target's own fused ops, or the plain ones that TensorRT 10 parses."""

    NATIVE = "native"
    PRIMITIVE = "primitive"


class Scheme(Choice):
    """How a component is quantised."""

    NONE = "none"
    INT8 = "int8"
    W8A8 = "w8a8"
    INT4 = "int4"
    FP8 = "fp8"

    @property
    def rounds_inputs(self) -> bool:
        return self in (Scheme.W8A8, Scheme.FP8)
