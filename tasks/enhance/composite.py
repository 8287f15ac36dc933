"""Segmental SNR and the composite measures CSIG, CBAK and COVL, by Loizou's definitions, at 16 kHz.

Axes: N frames, K critical bands. Functions that take `framed`, `clean` or `estimate` frames take (N, samples).
"""

import math

import numpy as np

from common.audio import Sound
from tasks.scoring.waveform import per_segment, segmental_snr

LPC_ORDER = 16
# The centre of each critical band in Hz. A band is as wide as the distance to the next entry.
BAND_EDGES = np.array([
    *range(50, 541, 70), 617.372, 703.378, 798.717, 904.128, 1020.38, 1148.30, 1288.72, 1442.54, 1610.70,
    1794.16, 1993.93, 2211.08, 2446.71, 2701.97, 2978.04, 3276.17, 3597.63, 3597.63 + 346.136,
])  # fmt: skip
_FFT_SIZE = 1024
_BIN_HZ = 16000 / _FFT_SIZE


def autocorrelation(framed: np.ndarray) -> np.ndarray:
    """Each frame's Toeplitz autocorrelation matrix, (N, order + 1, order + 1)."""
    size = framed.shape[1]
    lags = np.arange(LPC_ORDER + 1)
    values = np.stack([(framed[:, lag:] * framed[:, : size - lag]).sum(1) for lag in lags], axis=1)
    values[:, 0] = values[:, 0] * (1 + 1e-12) + 1e-30  # keeps silent frames solvable
    return values[:, np.abs(lags[:, None] - lags)]


def log_likelihood_ratio(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """The LLR of each frame: how much worse the estimate's LPC filter predicts the clean speech than its own does."""
    clean_matrix = autocorrelation(clean)

    def residual_energy(matrix: np.ndarray) -> np.ndarray:
        coefficients = np.linalg.solve(matrix[:, 1:, 1:], matrix[:, 1:, :1])[..., 0]
        inverse_filter = np.pad(-coefficients, ((0, 0), (1, 0)), constant_values=1)
        return np.einsum("ni,nij,nj->n", inverse_filter, clean_matrix, inverse_filter)

    return np.log(residual_energy(autocorrelation(estimate)) / residual_energy(clean_matrix))


def _band_levels(framed: np.ndarray) -> np.ndarray:
    """The level in dB behind each of the Gaussian critical-band filters, (N, K)."""
    centres = BAND_EDGES[:-1, None]
    widths = np.diff(BAND_EDGES)[:, None]
    offsets = (np.arange(_FFT_SIZE // 2) - np.floor(centres / _BIN_HZ)) / (widths / _BIN_HZ)
    filters = 70 / widths * np.exp(-11 * offsets**2)
    filters[filters < np.exp(-30 / 4.606)] = 0
    power = np.abs(np.fft.rfft(framed, _FFT_SIZE)[:, : _FFT_SIZE // 2]) ** 2
    return 10 * np.log10(np.maximum(power @ filters.T, 1e-10))


def slopes_and_weights(framed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spectral slope between neighbouring bands, and Klatt's weights, which favour peaks. Each is (N, K - 1)."""
    level = _band_levels(framed)
    slope = np.diff(level)
    bands = np.arange(slope.shape[1])
    rising = slope > 0

    # The nearest uphill maximum. On a rising slope Loizou's code stops one band short of it, and so does this.
    falling_bands = np.where(rising, len(bands), bands)
    peak_above = np.minimum.accumulate(falling_bands[:, ::-1], axis=1)[:, ::-1] - 1
    rising_bands = np.where(rising, bands, -1)
    peak_below = np.maximum.accumulate(rising_bands, axis=1) + 1
    peak_level = np.take_along_axis(level, np.where(rising, peak_above, peak_below), axis=1)

    below_maximum = level.max(1, keepdims=True) - level[:, :-1]
    below_peak = peak_level - level[:, :-1]
    return slope, 20 / (20 + below_maximum) / (1 + below_peak)


def weighted_spectral_slope(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """The WSS distance of each frame."""
    clean_slope, clean_weight = slopes_and_weights(clean)
    estimate_slope, estimate_weight = slopes_and_weights(estimate)
    return np.average((clean_slope - estimate_slope) ** 2, axis=1, weights=clean_weight + estimate_weight)


def trimmed_mean(values: np.ndarray) -> float:
    """The mean of the lowest 95%."""
    return float(np.sort(values)[: round(0.95 * len(values))].mean())


def composite_scores(clean: np.ndarray, estimate: np.ndarray, pesq: float) -> dict[str, float]:
    """Segmental SNR and the three ratings, from two waveforms and their PESQ."""
    pair = Sound.of(np.stack([clean, estimate]), 16000)
    frame_snrs = per_segment(pair, segmental_snr)
    if not len(frame_snrs) or not clean.any():
        return dict.fromkeys(("ssnr", "csig", "cbak", "covl"), math.nan)

    ssnr = float(frame_snrs.mean())
    llr = trimmed_mean(per_segment(pair, log_likelihood_ratio))
    wss = trimmed_mean(per_segment(pair, weighted_spectral_slope))
    ratings = {
        "csig": 3.093 - 1.029 * llr + 0.603 * pesq - 0.009 * wss,
        "cbak": 1.634 + 0.478 * pesq - 0.007 * wss + 0.063 * ssnr,
        "covl": 1.594 + 0.805 * pesq - 0.512 * llr - 0.007 * wss,
    }
    return {"ssnr": ssnr} | {name: float(np.clip(value, 1, 5)) for name, value in ratings.items()}
