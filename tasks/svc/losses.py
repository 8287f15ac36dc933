"""Parts of the losses in train_svc.py. Axes: B batch, N frames, T samples."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers import power, stft
from models.synthesiser import triangles
from models.voices import HOP

FLOOR = 1e-7  # added to a power before its log; 50 dB under the power of the audio, which is normalised to RMS 0.1


@cache
def filterbank(bands: int, n_fft: int, rate: int, device: torch.device) -> Tensor:
    """A (bins, bands) mel-like filterbank, in which each band is a weighted mean."""
    return F.normalize(triangles(bands, n_fft, rate), p=1).T.to(device)


def log_bands(wave: Tensor, n_fft: int, bands: int, rate: int) -> Tensor:
    """(B, T) to log magnitudes (B, frames, bands), which are 0 for white noise of unit power."""
    window = torch.hann_window(n_fft, device=wave.device) / (0.375 * n_fft) ** 0.5  # unit energy
    spectrum = stft(wave, window, min(n_fft // 2, HOP))
    band_power = power(spectrum) @ filterbank(bands, n_fft, rate, wave.device)
    return 0.5 * (band_power + FLOOR).log()


def spectrum_error(fake: Tensor, real: Tensor, rate: int) -> Tensor:
    """The multi-resolution spectral loss between waveforms (B, T)."""
    errors = []
    for n_fft, bands in ((512, 32), (2048, 200)):  # one resolves time, and the other harmonics
        errors.append(F.l1_loss(log_bands(fake, n_fft, bands, rate), log_bands(real, n_fft, bands, rate)))
    return torch.stack(errors).mean()


def audibility(loudness: Tensor) -> Tensor:
    """A weight from 0 to 1 for frames of RMS `loudness`. Rests hold only the room, and count for little."""
    return (loudness / 0.03).clamp(max=1).sqrt()


def weighted_l1(predicted: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """The mean absolute error of (B, N, any), with the frames multiplied by `weights` (B, N)."""
    return ((predicted - target).abs().mean(-1) * weights).mean()
