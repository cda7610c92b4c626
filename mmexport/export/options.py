"""The options of a build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmexport.runtime.enums import Lowering, Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError

Progress = Callable[[str], None]


@dataclass(frozen=True)
class LimitOptions:
    max_context: int | None = None
    max_batch: int | None = None
    max_image_tokens: int | None = None


@dataclass(frozen=True)
class QuantizationOptions:
    decoder: Scheme | None = None
    tower: Scheme | None = None
    calibration: Path | None = None
    samples: int = 64
    max_kl: float | None = None

    @property
    def quantizes(self) -> bool:
        return {self.decoder, self.tower} - {None, Scheme.NONE} != set()

    def scheme_of(self, component: str) -> Scheme:
        """A component's quantisation scheme. The tower follows the decoder, but 4 bits give 8."""
        # A tower is not bound by memory bandwidth, so at 4 bits it loses much and gains little.
        if component == "tower":
            return (
                self.tower
                or (Scheme.INT8 if self.decoder in (Scheme.INT4, Scheme.NVFP4) else self.decoder)
                or Scheme.NONE
            )
        if component == "drafter":  # no sample reaches it, and its errors cost only speed
            return Scheme.NONE if self.decoder in (None, Scheme.NONE) else Scheme.INT8
        return self.decoder or Scheme.NONE

    def check(self) -> None:
        for scheme in (self.decoder, self.tower):
            if scheme and scheme.rounds_inputs and self.calibration is None:
                raise MMExportError(
                    f"{scheme} sets its scales from samples: give --calibration PATH, or use int8"
                )


def check_max_kl(max_kl: float | None, is_measured: bool) -> None:
    if max_kl is not None and not is_measured:
        raise MMExportError("--max-kl applies only to a quantised bundle that writes text")


@dataclass(frozen=True)
class BuildOptions:
    """A build's options. An unset option takes its default, or in a rebuild the bundle's value."""

    targets: Sequence[Target] = ()
    precision: Precision | None = None
    limits: LimitOptions = LimitOptions()
    engines: bool = True
    tower_backend: Target | None = None
    decoder_backend: Target | None = None
    only_tower: bool = False
    lowering: Lowering | None = None
    stages: int | None = None
    tower_stages: int | None = None
    devices: Sequence[int] | None = None
    memory_budget: int | None = None
    quantization: QuantizationOptions = QuantizationOptions()

    @property
    def device(self) -> int:
        """The GPU that engines are built for, and that decides which targets are usable."""
        return self.devices[0] if self.devices else 0
