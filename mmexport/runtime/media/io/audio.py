"""Reads audio, from a file or an array, as mono samples at a model's sampling rate."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import av
import numpy as np

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.sources import (
    MOST_AUDIO_HOURS,
    MediaSource,
    decoded_frames,
    label_of,
    locate,
    open_stream,
    unreadable,
)
from mmexport.runtime.utils import Array

MAX_CHANNELS = 64
MIN_RATE, MAX_RATE = 1000, 768000
_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class Recording:
    """Audio that is decoded and resampled only when its samples are read."""

    source: MediaSource | Array  # an array is mono fp32
    label: str
    rate: int | None = None  # an array's sampling rate; by default the model's

    def blocks(self, rate: int) -> Iterator[Array]:
        """Yields the samples in short blocks, so that memory does not grow with the duration."""
        length = 0
        for block in self._decoded(rate):
            _check_length((length := length + len(block)) / rate, self.label)
            if not np.isfinite(block).all():
                raise MMExportError(f"cannot read {self.label}: it holds NaN or infinity")
            yield block

    def _decoded(self, rate: int) -> Iterator[Array]:
        if not isinstance(self.source, np.ndarray):
            with open_stream(self.source, "audio", self.label) as stream:
                yield from _mono(decoded_frames(stream), rate)
            return
        yield from _mono(_frames_of(self.source, self.rate or rate), rate)


def _frames_of(samples: Array, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(samples), _BLOCK):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + _BLOCK], "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _mono(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Array]:
    # Concatenated files can change format midway.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for resampled in resampler.resample(frame):
                # Average the channels: FFmpeg's downmix would make stereo 3 dB louder than mono.
                yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)


def load_audio(source: object, where: str, rate: object = None) -> Recording:
    if isinstance(source, Recording):
        return source
    label = label_of(source, "audio", where)
    try:
        if isinstance(source, np.ndarray):
            return Recording(_mono_array(source), label, _checked_rate(rate))
        encoded = locate(source, "or array")
    except (OSError, ValueError) as error:
        raise unreadable(label, error) from error
    with open_stream(encoded, "audio", label) as stream:
        duration = stream.container.duration
    # A recording from a browser or a live stream may state no duration.
    seconds = _seconds_by_stamps(encoded) if duration is None else duration / av.time_base
    _check_length(seconds, label)
    return Recording(encoded, label)


def _seconds_by_stamps(source: MediaSource) -> float:
    """The duration according to packet timestamps, read only until it passes the limit.

    A file that cannot seek gives 0, and is measured later, as it is decoded.
    """
    seconds, most = 0.0, MOST_AUDIO_HOURS * 3600
    with suppress(MMExportError), open_stream(source, "audio", "") as stream:
        start = stream.start_time or 0
        stream.container.seek(start + int(most / stream.time_base), stream=stream)
        for packet in stream.container.demux(stream):
            if packet.pts is not None:
                seconds = float((packet.pts - start) * stream.time_base)
            if seconds > most:
                break
    return seconds


def _check_length(seconds: float, label: str) -> None:
    if seconds > MOST_AUDIO_HOURS * 3600:
        raise MMExportError(f"{label} lasts over {MOST_AUDIO_HOURS} hours, the most: cut it")


def _checked_rate(rate: object) -> int | None:
    if rate is None:
        return None
    if not isinstance(rate, int | float | np.integer) or not MIN_RATE <= rate <= MAX_RATE:
        raise ValueError(f"its sampling_rate is {rate!r}, not {MIN_RATE:,} to {MAX_RATE:,} Hz")
    return round(rate)


def _mono_array(samples: Array) -> Array:
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise ValueError(f"the array is {samples.dtype}, not float, int16 or int32")
    if samples.ndim == 0 or samples.ndim > 2 or min((*samples.shape, 1)[:2]) > MAX_CHANNELS:
        raise ValueError(f"the array is {samples.shape}, not samples with or without channels")
    scale = 1 if samples.dtype.kind == "f" else -float(np.iinfo(samples.dtype).min)
    if samples.ndim == 2 and samples.size:  # libraries differ in which axis holds the channels
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return np.ascontiguousarray(samples.reshape(-1) / scale, np.float32)
