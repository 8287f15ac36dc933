"""Scores of one waveform against its reference."""

import math
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ..errors import warn_in_main_process
from .scores import mean

PESQ_SECONDS = 15  # the library overruns a table on longer audio with many pauses
_STOI_SECONDS = 60  # the library's memory grows with the length
_STOI_TOO_SHORT = 1e-5  # what pystoi returns when it finds too little speech


@cache
def _pesq_library() -> Any:
    """The pesq package, or None with a warning. Windows does not install it, since it needs a compiler there."""
    try:
        import pesq as library
    except ModuleNotFoundError:
        warn_in_main_process("PESQ is not scored: it needs `pip install pesq`, and a C compiler for that")
        return None
    return library


def _pesq_of_piece(clean: np.ndarray, estimate: np.ndarray) -> float:
    library = _pesq_library()
    if not library or not clean.any():
        return math.nan
    with suppress(library.PesqError, ValueError):
        if estimate.any():
            return library.pesq(16000, clean, estimate, "wb")
    # If the reference can be scored against itself, the fault lies with the estimate.
    return math.nan if estimate is clean or math.isnan(_pesq_of_piece(clean, clean)) else 1.0


def pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Wide-band PESQ of 16 kHz signals. A long signal gets the mean over equal pieces."""
    count = max(1, math.ceil(len(clean) / 16000 / PESQ_SECONDS))
    return mean(map(_pesq_of_piece, np.array_split(clean, count), np.array_split(estimate, count)))


def _stoi_of_piece(clean: np.ndarray, estimate: np.ndarray) -> float:
    import pystoi

    if len(clean) < 0.4 * 16000 or not clean.any():
        return math.nan
    with warnings.catch_warnings(action="ignore"):
        value = float(pystoi.stoi(clean, estimate, 16000))
    return math.nan if value == _STOI_TOO_SHORT else value


def stoi(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Short-time objective intelligibility of 16 kHz signals. A long signal gets the mean over equal pieces."""
    count = max(1, math.ceil(len(clean) / 16000 / _STOI_SECONDS))
    return mean(map(_stoi_of_piece, np.array_split(clean, count), np.array_split(estimate, count)))


def energy(signal: np.ndarray) -> float:
    """The sum of squares, in double precision."""
    return float(np.square(signal, dtype=np.float64).sum())


def energy_ratio_db(signal_energy: float, error_energy: float) -> float:
    """A ratio of energies in dB. It is at most 150, and NaN for a silent signal."""
    if signal_energy > 0:
        return 10 * math.log10(signal_energy / (error_energy + 1e-15 * signal_energy))
    return math.nan


def ratio_db(signal: np.ndarray, error: np.ndarray) -> float:
    """The signal-to-error ratio in dB."""
    return energy_ratio_db(energy(signal), energy(error))


def si_sdr(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Scale-invariant signal-to-distortion ratio in dB. A silent estimate gets the lowest value, -150."""
    clean = clean.astype(np.float64) - clean.mean()
    estimate = estimate.astype(np.float64) - estimate.mean()
    target = clean * (estimate @ clean) / max(clean @ clean, 1e-30)
    if clean.any() and not target.any():
        return -150.0
    return ratio_db(target, estimate - target)
