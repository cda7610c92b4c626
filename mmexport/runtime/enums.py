"""The choices that a bundle is built with: target, precision, lowering and quantisation."""

from enum import Enum


class Choice(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Target(Choice):
    """The library and device that a graph is lowered for, listed fastest first."""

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
        """The dtype's name in both numpy and torch."""
        return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[self.value]


class Lowering(Choice):
    """Which ops a graph uses: its target's fused ops, or plain ops that TensorRT 10 parses."""

    NATIVE = "native"
    PRIMITIVE = "primitive"


class Scheme(Choice):
    """How a component is quantised."""

    NONE = "none"
    INT8 = "int8"
    W8A8 = "w8a8"
    INT4 = "int4"
    FP8 = "fp8"
    NVFP4 = "nvfp4"

    @property
    def rounds_inputs(self) -> bool:
        """Whether the graph quantises activations as well as weights."""
        return self in (Scheme.W8A8, Scheme.FP8, Scheme.NVFP4)
