"""What a manifest records of quantisation, and of the loss that it causes."""

from collections.abc import Iterator

from mmexport.runtime.choices import Scheme
from mmexport.runtime.record import Record

BLOCK = 64  # inputs that share a 4-bit scale: the smallest that TensorRT 10 documents
LEAST_ROW_PEAK = 2.0**-14  # that a row of inputs is divided by: fp16's smallest at full precision


class Quantization(Record):
    """One component's."""

    scheme: Scheme
    samples: int  # that it was calibrated on. With none, the rounding is plain.
    parameters: int
    layer_bits: float  # for each weight of the layers' matrices, scales included
    notes: tuple[str, ...] = ()
    worst: dict[str, float]  # the matmuls whose results move most, and by what share of their size
    # How far torch strays on the probe from rounding inputs: those that the graph rounds...
    input_error: float = 0
    # ...and all of them, as ONNX Runtime's integer kernels do.
    kernel_error: float = 0

    def __str__(self) -> str:
        method = f"calibrated on {self.samples} samples" if self.samples else "plain rounding"
        bits = f"{self.layer_bits:.2f} bits a weight in its layers"
        return "; ".join([f"{self.scheme}, {method}", bits, *self.notes])


class Quality(Record):
    """The bundle beside the unquantised model, which it is made to follow token by token."""

    measured_on: str
    samples: int  # held out from calibration. With none, a synthetic one stands in.
    rows_error: float | None = None  # of the tower's rows, relative to their size
    states_error: float | None = None
    tokens: int = 0
    top_1: float | None = None
    kl: float | None = None  # nats a token

    def of_tower(self) -> "Quality":
        return Quality(
            measured_on=self.measured_on, samples=self.samples, rows_error=self.rows_error
        )

    def lines(self) -> Iterator[str]:
        samples = f"{self.samples} held-out sample{'s' * (self.samples > 1)}"
        if not self.samples:
            samples = "one synthetic sample, which says little: give --calibration"
        yield f"quality against the unquantised model, on {self.measured_on}, over {samples}"
        if self.kl is not None:
            yield f"  top-1 agreement {self.top_1:.3f}, KL {self.kl:.4f}, in {self.tokens:,} tokens"
        for name, error in (("tower rows", self.rows_error), ("states", self.states_error)):
            if error is not None:
                yield f"  {name} differ by {error:.1%}"
