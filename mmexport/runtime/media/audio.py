"""Cutting a recording into a tower's fixed-length windows."""

import math
from collections.abc import Iterator

import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.audio_reading import Recording
from mmexport.runtime.media.mel import log_mel
from mmexport.runtime.media.planned import PlannedMedia, TowerInputs
from mmexport.runtime.media.specs import AudioSpec
from mmexport.runtime.positions import RotaryAngles


def token_count(spec: AudioSpec, samples: int) -> int:
    frames = math.ceil(samples / spec.hop)
    return math.ceil(frames / spec.frames_per_row) // spec.rows_per_token


def window_tokens(spec: AudioSpec) -> int:
    return token_count(spec, spec.window_samples)


def token_seconds(spec: AudioSpec) -> float:
    return spec.hop * spec.frames_per_row * spec.rows_per_token / spec.sampling_rate


def window_angles(spec: AudioSpec) -> Array:
    """[1, rows, pairs]: every window starts at position 0."""
    return RotaryAngles(spec.rotary)(np.arange(window_tokens(spec) * spec.rows_per_token)[None])[
        None
    ]


class WindowedAudio(PlannedMedia):
    kind = "audio"

    def __init__(self, spec: AudioSpec, recording: Recording, max_context: int) -> None:
        self._spec = spec
        blocks, length = [], 0
        for block in recording.blocks(spec.sampling_rate):
            blocks.append(block)
            length += len(block)
            if token_count(spec, length) >= max_context:
                raise MMExportError(
                    f"{recording.label} is longer than the {max_context * token_seconds(spec):.0f} "
                    f"s that fit this bundle's {max_context:,} tokens: cut it. Only "
                    "transcribing without a prompt has no such limit"
                )
        self.grid = (1, 1, token_count(spec, length))
        if not self.tokens:
            least = (spec.rows_per_token - 1) * spec.frames_per_row * spec.hop
            raise MMExportError(
                f"{recording.label} is too short: it lasts {length / spec.sampling_rate:.3f} s, "
                f"and this model needs more than {least / spec.sampling_rate:.3f} s"
            )
        self._samples = np.concatenate(blocks)

    @property
    def item_tokens(self) -> int:
        return window_tokens(self._spec)

    def content(self) -> Iterator[bytes]:
        yield self._samples.tobytes()

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        spec, size = self._spec, self._spec.window_samples
        starts = range(0, math.ceil(self.tokens / self.item_tokens) * size, size)
        for first in range(0, len(starts), most):
            windows = [self._samples[start : start + size] for start in starts[first:][:most]]
            yield {
                "features": np.stack([log_mel(spec, window) for window in windows]),
                "angles": np.repeat(window_angles(spec), len(windows), axis=0),
            }
