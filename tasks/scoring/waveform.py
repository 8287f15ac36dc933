"""Segmental SNR, and the scores of a silent estimate."""

import math

import numpy as np

from common.audio import Sound
from common.metrics import Scores

EPSILON = np.finfo(np.float64).eps
# The worst values of the bounded scores whose formulas are kind to silence.
_WORST = {"ssnr": -10.0, "csig": 1.0, "cbak": 1.0, "covl": 1.0, "voicing": 0.0, "buzz": 1.0}


def worst_if_silent(scores: Scores, reference: Sound, estimate: Sound) -> Scores:
    """The scores, at their worst if the estimate is silent and its reference is not."""
    if estimate.stats.level or not reference.stats.level:
        return scores
    return {name: value if math.isnan(value) else _WORST.get(name, value) for name, value in scores.items()}


def segment_window(rate: int) -> np.ndarray:
    """The 30 ms Hann window of Loizou's measures. Their hop is a quarter of it."""
    return np.hanning(round(0.03 * rate) + 2)[1:-1]


def windowed_frames(signal: np.ndarray, rate: int = 16000) -> np.ndarray:
    """Windowed 30 ms frames, (frames, size). As in Loizou's code, the last frame that would fit is left out."""
    window = segment_window(rate)
    size = len(window)
    hop = size // 4
    starts = hop * np.arange(max(len(signal) - size, 0) // hop)
    return signal[starts[:, None] + np.arange(size)] * window


def segmental_snr(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """The SNR in dB of each of the windowed frames (frames, size), clamped to between -10 and 35."""
    ratio = np.square(clean).sum(1) / (np.square(clean - estimate).sum(1) + EPSILON)
    return np.clip(10 * np.log10(ratio + EPSILON), -10, 35)
