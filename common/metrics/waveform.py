"""Scores of one waveform against its reference."""

import math
import warnings

import numpy as np

from .scores import mean

PESQ_SECONDS = 15  # the library overruns a table on longer audio with many pauses
EPSILON = np.finfo(np.float64).eps


def pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Of 16 kHz signals. A long one gets the mean of its pieces."""
    import pesq as library

    def piece(reference: np.ndarray, degraded: np.ndarray) -> float:
        try:
            return library.pesq(16000, reference, degraded, "wb") if reference.any() and degraded.any() else math.nan
        except (library.PesqError, ValueError):
            return math.nan

    pieces = max(1, math.ceil(len(clean) / 16000 / PESQ_SECONDS))
    return mean(map(piece, np.array_split(clean, pieces), np.array_split(estimate, pieces)))


def stoi(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Of 16 kHz signals."""
    import pystoi

    if len(clean) < 0.4 * 16000 or not clean.any():
        return math.nan
    with warnings.catch_warnings(action="ignore"):
        value = float(pystoi.stoi(clean, estimate, 16000))
    return math.nan if value == 1e-5 else value  # the library's mark for too little speech


def ratio_db(signal: np.ndarray, error: np.ndarray) -> float:
    energy, noise = (float(np.square(x, dtype=np.float64).sum()) for x in (signal, error))
    return 10 * math.log10(energy / (noise + 1e-15 * energy)) if energy > 0 else math.nan


def si_sdr(clean: np.ndarray, estimate: np.ndarray) -> float:
    clean, estimate = (x.astype(np.float64) - x.mean() for x in (clean, estimate))
    target = clean * (estimate @ clean) / max(clean @ clean, 1e-30)
    return ratio_db(target, estimate - target)


def windowed_frames(signal: np.ndarray, rate: int = 16000) -> np.ndarray:
    """Windowed 30 ms frames, (N, size)."""
    size = round(0.03 * rate)
    starts = np.arange(max(len(signal) - size, 0) // (size // 4)) * (size // 4)
    return signal[starts[:, None] + np.arange(size)] * np.hanning(size + 2)[1:-1]


def segmental_snr(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    ratio = np.square(clean).sum(1) / (np.square(clean - estimate).sum(1) + EPSILON)
    return np.clip(10 * np.log10(ratio + EPSILON), -10, 35)
