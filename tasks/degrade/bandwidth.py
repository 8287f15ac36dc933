"""Detecting a recording's bandwidth, whatever its sample rate, from the cut-off in its long-term average spectrum."""

import statistics

import numpy as np
import scipy

from common.audio import Sound
from common.data import Clip

PASSBAND_SHARE = 0.91  # fraction of the bandwidth that any usual low-pass filter leaves nearly untouched
COMMON_BANDWIDTHS = np.array([4000, 5512.5, 6000, 8000, 11025, 12000, 16000])  # Nyquist frequencies of common rates
MIN_BANDWIDTH = 2500  # lowest bandwidth in Hz that is detected or extended
RESOLUTION_HZ = 50  # approximate bin spacing of the average spectrum
CLIFF_DB = 22  # smallest drop in level that counts as a low-pass filter's cut-off
CERTAIN_CLIFF_DB = 32  # a drop that even a short excerpt, such as one held vowel, does not have by itself
EDGE_DB = 12  # the cut-off frequency is where the level has fallen this far below the passband's

# Ratios to a candidate cut-off frequency.
_PASSBAND_START = 0.85  # the passband's level is measured from here up to the candidate
_STOPBAND_START = 1.12  # the stopband's level is measured from here, past the transition band


def average_spectrum(sound: Sound) -> np.ndarray:
    """Welch's power spectrum in dB, up to a constant, with a bin about every `RESOLUTION_HZ` from 0 to Nyquist."""
    n_fft = 2 * round(sound.rate / RESOLUTION_HZ / 2)  # even, so that the last bin is the Nyquist frequency
    hop = n_fft // 2
    window = scipy.signal.get_window("blackmanharris", n_fft)
    power = np.full(n_fft // 2 + 1, 1e-30)
    for block in sound.blocks():
        if block.shape[1] >= n_fft:
            frames = np.lib.stride_tricks.sliding_window_view(block, n_fft, axis=1)[:, ::hop]
            power += np.square(np.abs(scipy.fft.rfft(frames * window))).sum((0, 1))  # over channels and frames
    return 10 * np.log10(power)


def find_bandwidth(sound: Sound, cliff_db: float = CLIFF_DB) -> float:
    """The bandwidth in Hz: the lowest cut-off in the average spectrum, or the Nyquist frequency if there is none.

    A cut-off that resampling from a common sample rate would explain is reported as that rate's Nyquist frequency.
    """
    nyquist = sound.rate / 2
    level_db = average_spectrum(sound)
    frequencies = np.linspace(0, nyquist, len(level_db))

    cutoff = _find_cutoff(level_db, frequencies, nyquist, cliff_db)
    if cutoff is None:
        return nyquist

    nearest = COMMON_BANDWIDTHS[np.abs(COMMON_BANDWIDTHS - cutoff).argmin()]
    if 0.93 < cutoff / nearest < 1.05:
        return float(min(nearest, nyquist))

    # A cheap resampler leaves spectral images of loud sounds well beyond the original Nyquist frequency, which
    # push the cut-off up. Its roll-off around that frequency gives it away.
    if cutoff < 15_000:
        for bandwidth in COMMON_BANDWIDTHS:
            if bandwidth < cutoff < 1.25 * bandwidth and _rolls_off_at(bandwidth, level_db, frequencies):
                return float(bandwidth)
    return cutoff


def clip_bandwidth(clip: Clip) -> float:
    """The bandwidth in Hz of a cached clip's first half minute. The clip remembers it."""
    if clip.bandwidth is None:
        found = find_bandwidth(clip.part(0, 30 * clip.rate).sound(), CERTAIN_CLIFF_DB)
        clip.bandwidth = min(found, clip.native_rate / 2)
    return clip.bandwidth


def _find_cutoff(level_db: np.ndarray, frequencies: np.ndarray, nyquist: float, cliff_db: float) -> float | None:
    """The lowest frequency in Hz at which the level drops by `cliff_db` and does not recover for half an octave."""
    levels = level_db.tolist()  # whose short slices Python reduces many times faster than NumPy
    # The highest level in the half octave above each bin. Looking further would be wrong, since upsampling leaves
    # faint images of the bass an octave above the cut-off.
    ceiling_db = np.array([max(levels[index : int(1.45 * index) + 1]) for index in range(len(levels))])

    candidates = np.flatnonzero((frequencies >= MIN_BANDWIDTH) & (frequencies * _STOPBAND_START < nyquist))
    passband_db = np.array([statistics.median(levels[int(_PASSBAND_START * index) : index]) for index in candidates])
    stopband_db = ceiling_db[(_STOPBAND_START * candidates).astype(int)]
    is_steep = passband_db - stopband_db > cliff_db
    if not is_steep.any():
        return None

    # Around the lowest steep drop, find the first bin that lies `EDGE_DB` below the passband.
    lowest = np.argmax(is_steep)
    is_attenuated = ceiling_db < passband_db[lowest] - EDGE_DB
    is_in_range = frequencies > _PASSBAND_START * frequencies[candidates[lowest]]
    return float(frequencies[np.argmax(is_attenuated & is_in_range)])


def _rolls_off_at(bandwidth: float, level_db: np.ndarray, frequencies: np.ndarray) -> bool:
    """Whether the level around `bandwidth` Hz is over 4 dB lower than a little below it."""
    ratios = frequencies / bandwidth
    below_db = np.median(level_db[np.abs(ratios - 0.85) < 0.05])
    around_db = np.median(level_db[np.abs(ratios - 1.02) < 0.05])
    return bool(below_db - around_db > 4)
