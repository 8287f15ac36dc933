"""Buzz: the periodicity that a vocoder adds to unvoiced sounds, such as an "s"."""

import math

import numpy as np
import scipy

from common.audio import Sound
from tasks.scoring.streams import frames, stacked

_RATE = 44100
_FRAME_SIZE = 1536
_HOP = 512
_FFT_SIZE = 4096  # over twice the frame, so that the autocorrelation does not wrap around
_HIGH_BAND_HZ = 4000
_PITCH_LAGS = slice(44, 600)  # the periods, in samples, of an F0 from 1,000 Hz down to 74 Hz


def unvoiced_periodicity(source: Sound, converted: Sound) -> tuple[float, float]:
    """How periodic the source and its conversion are above 4 kHz, from 0 to 1, in the source's unvoiced frames.

    A frame is unvoiced if most of the source's power lies above 4 kHz. Its periodicity is the peak of that band's
    normalised autocorrelation. Frames are weighted by the source's amplitude in the band. Without any, both are NaN.
    """
    source = source.to(_RATE, 1)
    pair = stacked([source, converted.to(_RATE, 1)], source.stats.samples)
    in_high_band = scipy.fft.rfftfreq(_FFT_SIZE, 1 / _RATE) > _HIGH_BAND_HZ
    weighted_sums = np.zeros(2)
    total_weight = 0.0
    for batch in frames(pair, _FRAME_SIZE, _HOP):
        power = np.abs(scipy.fft.rfft(batch.astype(np.float64), _FFT_SIZE)) ** 2  # (2, frames, bins)
        high_power = power * in_high_band
        is_unvoiced = high_power[0].sum(1) > power[0].sum(1) / 2
        autocorrelation = scipy.fft.irfft(high_power[:, is_unvoiced])  # (2, unvoiced frames, lags)
        band_energy = autocorrelation[..., 0]
        periodicity = autocorrelation[..., _PITCH_LAGS].max(-1) / (band_energy + 1e-20)
        weights = np.sqrt(band_energy[0])
        weighted_sums += periodicity @ weights
        total_weight += weights.sum()
    if not total_weight:
        return math.nan, math.nan
    source_periodicity, converted_periodicity = weighted_sums / total_weight
    return float(source_periodicity), float(converted_periodicity)


def buzz(source: Sound, converted: Sound) -> float:
    """The periodicity that conversion added to the unvoiced frames. It is 0 for a perfect copy."""
    before, after = unvoiced_periodicity(source, converted)
    return after - before
