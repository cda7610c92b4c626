"""Whisper-style log-mel features, in numpy."""

from functools import cache

import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.media.specs import AudioSpec

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS = 1000, 15
_LOG_HZ_PER_MEL = np.log(6.4) / 27
_DYNAMIC_RANGE = 8  # in powers of ten


@cache
def _filters(spec: AudioSpec) -> Array:
    """[mel bins, frequencies]: triangles of equal area."""
    top = _KNEE_MELS + np.log(spec.sampling_rate / 2 / _KNEE_HZ) / _LOG_HZ_PER_MEL
    mels = np.linspace(0, top, spec.mel_bins + 2)[:, None]
    above_knee = np.exp((mels - _KNEE_MELS) * _LOG_HZ_PER_MEL)
    edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(spec.fft_size, 1 / spec.sampling_rate)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.asarray(heights.clip(0) * 2 / (high - low))


def log_mel(spec: AudioSpec, samples: Array) -> Array:
    """[mel bins, frames] of one window. It is the waveform that is padded, not the features."""
    whole = np.pad(samples, (0, spec.window_samples - len(samples)))
    centred = np.pad(whole, spec.fft_size // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, spec.fft_size)[:: spec.hop][:-1]
    spectrum = np.fft.rfft(frames * np.hanning(spec.fft_size + 1)[:-1])
    power = spectrum.real**2 + spectrum.imag**2
    levels = np.log10((_filters(spec) @ power.T).clip(1e-10))
    return np.asarray((levels.clip(levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)
