"""Reads audio, from a file or an array, as mono samples at a model's sampling rate."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.sources import (
    LONGEST_STEP,
    MOST_AUDIO_HOURS,
    MediaSource,
    decoded_frames,
    label_of,
    locate,
    open_stream,
    packets_of,
    unreadable,
)
from mmexport.runtime.media.io.truncation import check_whole
from mmexport.runtime.utils import Array

MAX_CHANNELS = 64
MIN_RATE, MAX_RATE = 1000, 768000
_USUAL_RATE = 16000
_BLOCK = 1 << 16
_JITTER = 0.1  # seconds by which timestamps may run ahead of the samples without a gap
_RESTART = 1.0  # seconds by which they fall behind where a joined file's clock starts again
_JUMPING_CLOCKS = ("mpegts", "mpeg")
# FFmpeg goes by the first packets' bit rate, a placeholder, or the last time less the first.
_GUESSED_DURATION = ("mp3", "aac", "wav", *_JUMPING_CLOCKS)


@dataclass(frozen=True, eq=False)
class Recording:
    """Audio that is decoded and resampled only when its samples are read."""

    source: MediaSource | Array  # an array is mono fp32
    label: str
    rate: int | None = None  # an array's sampling rate; by default the model's
    allow_partial: bool = False
    segment_seconds: float = MOST_AUDIO_HOURS * 3600  # the longest piece of a transcript

    def blocks(self, rate: int) -> Iterator[Array]:
        """Yields the samples in short blocks, with silence for a late start and for gaps."""
        end = 0
        for start, block in self.timed_blocks(rate):
            for at in range(end, start, _BLOCK):
                yield np.zeros(min(start - at, _BLOCK), np.float32)
            yield block
            end = start + len(block)

    def timed_blocks(self, rate: int) -> Iterator[tuple[int, Array]]:
        """Yields short blocks, so that memory does not grow, each with its first sample's place."""
        length = 0
        for silence, block in self._decoded(rate):
            start = length + round(silence * rate)
            _check_length((start + len(block)) / rate, self.label)
            if not np.isfinite(block).all():
                raise MMExportError(f"cannot read {self.label}: it holds NaN or infinity")
            yield start, block
            length += len(block)

    def _decoded(self, rate: int) -> Iterator[tuple[float, Array]]:
        if isinstance(self.source, np.ndarray):
            yield from _mono(((0, f) for f in _frames_of(self.source, self.rate or rate)), rate)
            return
        with open_stream(self.source, "audio", self.label) as stream:
            packets = _on_one_clock(stream, self.allow_partial)
            frames = decoded_frames(stream, packets, self.allow_partial)
            yield from _mono(_after_silence(stream, frames), rate)


def _on_one_clock(stream: Any, is_partial: bool) -> Iterator[Any]:
    """A track's packets. Where all of an MPEG stream's tracks jump in time, the jump is closed."""
    if stream.container.format.name not in _JUMPING_CLOCKS:
        yield from packets_of(stream, is_partial)
        return
    clocks: dict[int, tuple[int, int]] = {}  # by track: its last timestamp, and the shift of that
    longest = LONGEST_STEP / stream.time_base
    for packet in packets_of(stream, is_partial, all_streams=True):
        if (now := packet.pts) is not None:
            last, shift = clocks.get(packet.stream.index, (now, 0))
            if abs(now - last) > longest:
                bridges = (other for at, other in clocks.values() if abs(now - at) <= longest)
                shift = next(bridges, shift + last - now)
            clocks[packet.stream.index], packet.pts = (now, shift), now + shift
        if packet.stream.index == stream.index:
            yield packet


def _after_silence(stream: Any, frames: Iterable[Any]) -> Iterator[tuple[float, Any]]:
    """Gives each frame the seconds, since the file's start, for which there has been no sound."""
    expected, tick = (stream.container.start_time or 0) / av.time_base, float(stream.time_base)
    silence = 0.0
    for frame in frames:
        if frame.pts is not None:
            lead = frame.pts * tick - expected
            if not -_RESTART <= lead <= _JITTER:
                silence, expected = silence + max(lead, 0), expected + lead
        _checked_rate(frame.rate, "sampling rate")
        expected += frame.samples / frame.rate
        yield silence, frame


def _frames_of(samples: Array, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(samples), _BLOCK):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + _BLOCK], "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _mono(frames: Iterable[tuple[float, Any]], rate: int) -> Iterator[tuple[float, Array]]:
    def settings(timed: tuple[float, Any]) -> tuple[float, str, str, int]:
        silence, frame = timed  # concatenated files can change format midway
        return silence, frame.format.name, frame.layout.name, frame.rate

    for (silence, *_), run in itertools.groupby(frames, settings):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK)
        for _, frame in itertools.chain(run, [(silence, None)]):
            for resampled in resampler.resample(frame):
                channels = resampled.to_ndarray().reshape(resampled.samples, -1)
                # Average the channels: FFmpeg's downmix would make stereo 3 dB louder than mono.
                yield silence, channels.mean(axis=1) if channels.shape[1] > 1 else channels[:, 0]


def load_audio(source: object, where: str, rate: object, allow_partial: bool) -> Recording:
    if isinstance(source, Recording):
        return source
    label = label_of(source, "audio", where)
    try:
        if isinstance(source, np.ndarray):
            checked = _checked_rate(rate)
            _check_length(max(source.shape, default=0) / (checked or _USUAL_RATE), label)
            return Recording(_mono_array(source), label, checked)
        encoded = locate(source, "or array")
    except (OSError, ValueError) as error:
        raise unreadable(label, error) from error
    with open_stream(encoded, "audio", label) as stream:
        if stream.channels > MAX_CHANNELS:
            raise ValueError(f"it has {stream.channels} channels, and the most is {MAX_CHANNELS}")
        seconds = (stream.container.duration or 0) / av.time_base
        is_guess = stream.container.format.name in _GUESSED_DURATION
        # A recording from a browser or a live stream may state no duration.
        if not seconds or (is_guess and seconds > MOST_AUDIO_HOURS * 3600):
            seconds = _seconds_by_stamps(encoded)
        _check_length(seconds, label)
        if not allow_partial:
            check_whole(encoded, stream)
    return Recording(encoded, label, allow_partial=allow_partial)


def _seconds_by_stamps(source: MediaSource) -> float:
    """The duration according to packet timestamps, read only until it passes the limit.

    A file that cannot seek gives 0, and is measured later, as it is decoded.
    """
    seconds, most = 0.0, MOST_AUDIO_HOURS * 3600
    with suppress(MMExportError), open_stream(source, "audio", "") as stream:
        start = stream.start_time or 0
        if stream.container.format.name not in _JUMPING_CLOCKS:
            stream.container.seek(start + int(most / stream.time_base), stream=stream)
        for packet in _on_one_clock(stream, is_partial=False):
            if packet.pts is not None:
                seconds = float((packet.pts - start) * stream.time_base)
            if seconds > most:
                break
    return seconds


def _check_length(seconds: float, label: str) -> None:
    if seconds > MOST_AUDIO_HOURS * 3600:
        raise MMExportError(f"{label} lasts over {MOST_AUDIO_HOURS} hours, the most: cut it")


def _checked_rate(rate: object, name: str = "sampling_rate") -> int | None:
    if rate is None:
        return None
    if not isinstance(rate, int | float | np.integer) or not MIN_RATE <= rate <= MAX_RATE:
        raise ValueError(f"its {name} is {rate!r}, not {MIN_RATE:,} to {MAX_RATE:,} Hz")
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
