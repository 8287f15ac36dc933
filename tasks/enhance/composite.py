"""Segmental SNR and the composite measures CSIG, CBAK and COVL, by Loizou's definitions, at 16 kHz."""

import math

import numpy as np

from common.metrics.waveform import segmental_snr, windowed_frames

LPC_ORDER = 16
BAND_EDGES = np.array([
    *range(50, 541, 70), 617.372, 703.378, 798.717, 904.128, 1020.38, 1148.30, 1288.72, 1442.54, 1610.70,
    1794.16, 1993.93, 2211.08, 2446.71, 2701.97, 2978.04, 3276.17, 3597.63, 3597.63 + 346.136,
])  # fmt: skip


def autocorrelation(framed: np.ndarray) -> np.ndarray:
    """Toeplitz matrices, (N, order + 1, order + 1)."""
    order = np.arange(LPC_ORDER + 1)
    lags = np.stack([(framed[:, lag:] * framed[:, : framed.shape[1] - lag]).sum(1) for lag in order], axis=1)
    lags[:, 0] = lags[:, 0] * (1 + 1e-12) + 1e-30  # keeps silent frames solvable
    return lags[:, np.abs(order[:, None] - order)]


def log_likelihood_ratio(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    reference = autocorrelation(clean)

    def residual(matrix: np.ndarray) -> np.ndarray:
        weights = np.linalg.solve(matrix[:, 1:, 1:], matrix[:, 1:, :1])[..., 0]
        predictor = np.pad(-weights, ((0, 0), (1, 0)), constant_values=1)
        return np.einsum("ni,nij,nj->n", predictor, reference, predictor)

    return np.log(residual(autocorrelation(estimate)) / residual(reference))


def slopes_and_weights(framed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centres, widths = BAND_EDGES[:-1, None], np.diff(BAND_EDGES)[:, None]
    filters = 70 / widths * np.exp(-11 * ((np.arange(512) - np.floor(centres / 15.625)) / (widths / 15.625)) ** 2)
    filters[filters < np.exp(-30 / 4.606)] = 0
    level = 10 * np.log10(np.maximum(np.abs(np.fft.rfft(framed, 1024)[:, :512]) ** 2 @ filters.T, 1e-10))
    slope = np.diff(level)
    bands, rising = np.arange(slope.shape[1]), slope > 0
    # The nearest uphill maximum. On a rising slope the reference stops one band short of it, and so do we.
    above = np.minimum.accumulate(np.where(rising, len(bands), bands)[:, ::-1], axis=1)[:, ::-1] - 1
    below = np.maximum.accumulate(np.where(rising, bands, -1), axis=1) + 1
    peak = np.take_along_axis(level, np.where(rising, above, below), axis=1)
    return slope, 20 / (20 + level.max(1, keepdims=True) - level[:, :-1]) / (1 + peak - level[:, :-1])


def weighted_spectral_slope(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    (slope_a, weight_a), (slope_b, weight_b) = slopes_and_weights(clean), slopes_and_weights(estimate)
    return np.average((slope_a - slope_b) ** 2, axis=1, weights=weight_a + weight_b)


def trimmed_mean(values: np.ndarray) -> float:
    return float(np.sort(values)[: round(0.95 * len(values))].mean())


def composite_scores(clean: np.ndarray, estimate: np.ndarray, pesq: float) -> dict[str, float]:
    a, b = windowed_frames(clean), windowed_frames(estimate)
    if not a.any():
        return dict.fromkeys(("ssnr", "csig", "cbak", "covl"), math.nan)
    ssnr = float(segmental_snr(a, b).mean())
    llr, wss = trimmed_mean(log_likelihood_ratio(a, b)), trimmed_mean(weighted_spectral_slope(a, b))
    ratings = {
        "csig": 3.093 - 1.029 * llr + 0.603 * pesq - 0.009 * wss,
        "cbak": 1.634 + 0.478 * pesq - 0.007 * wss + 0.063 * ssnr,
        "covl": 1.594 + 0.805 * pesq - 0.512 * llr - 0.007 * wss,
    }
    return {"ssnr": ssnr} | {name: float(np.clip(value, 1, 5)) for name, value in ratings.items()}
