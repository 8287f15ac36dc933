"""The inverse of synthesiser.py: a recording's spectral envelope, and how much of it is noise, as in WORLD.

Axes: T frames, F bins, P points of an envelope.
"""

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from .synthesiser import triangles

FLOOR = 1e-9  # added to a power before its log; 70 dB under the power of audio at an RMS of 0.1
SHARPENING = 0.6  # how much of the smoothing of formants is undone
UNVOICED_HZ = 150.0  # width over which the spectrum of an unvoiced frame is smoothed


def _power_spectra(waves: np.ndarray, hop: int, frames: int) -> Tensor:
    """The power spectra (..., T, F) of waveforms (..., samples). White noise of unit power gives 1 on average."""
    window = F.normalize(torch.hann_window(2 * hop), dim=0)
    signal = F.pad(torch.from_numpy(waves).float(), (0, hop))
    spectra = torch.stft(signal, 4 * hop, hop, len(window), window, pad_mode="constant", return_complex=True)
    return (spectra.real.square() + spectra.imag.square()).mT[..., :frames, :]


def _moving_average(spectra: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Averages spectra (..., T, F) over `widths` (T, 1) around `centres` (T, F), both in bins and fractional."""
    bins = spectra.shape[-1]
    sums = F.pad(spectra.double().cumsum(-1), (1, 0))  # float32 would lose the quiet bins after the loud ones

    def sum_up_to(edge: Tensor) -> Tensor:
        index = edge.long().clamp(max=bins - 1)
        before, after = (sums.gather(-1, at.expand(spectra.shape)) for at in (index, index + 1))
        return before.lerp(after, (edge - index).double())

    lower = (centres + 0.5 - widths / 2).clamp(0, bins)
    upper = (centres + 0.5 + widths / 2).clamp(0, bins)
    return (sum_up_to(upper) - sum_up_to(lower)).float() / (upper - lower)


def _aperiodic_part(wave: np.ndarray, f0: np.ndarray, rate: int, hop: int) -> np.ndarray:
    """What is left of a waveform after the mean of the previous and the next period is taken away.

    Harmonics cancel, even while they swell or glide. Noise keeps its power.
    """
    positions = np.arange(len(wave))
    period = rate / np.interp(positions / hop, np.arange(len(f0)), f0)
    neighbours = scipy.ndimage.map_coordinates(wave, [np.stack([positions - period, positions + period])], order=2)
    return (wave - neighbours.mean(0)) / 1.5**0.5


def analyse(
    wave: np.ndarray, f0: np.ndarray, voicing: np.ndarray, rate: int, hop: int, points: int
) -> tuple[Tensor, Tensor]:
    """The spectral envelope (T, P) as a log magnitude, and the aperiodicity (T, P): the share of noise in its power.

    `wave` is (samples,). `f0` in Hz and `voicing`, from 0 to 1, are (T,), with a frame every `hop` samples.
    """
    power = _power_spectra(np.stack([wave, _aperiodic_part(wave, f0, rate, hop)]), hop, len(f0))
    is_voiced = torch.from_numpy(voicing >= 0.5)[:, None]
    spacing = torch.where(is_voiced, torch.from_numpy(f0).float()[:, None], UNVOICED_HZ) * 4 * hop / rate  # in bins
    # Below F0 a voice says nothing about its envelope. The first harmonic's level stands in, for lower notes.
    centres = torch.maximum(torch.arange(power.shape[-1]), spacing * is_voiced)

    # Averaging over one spacing of the harmonics leaves a step for each. Doing so again joins the steps by lines.
    steps = (_moving_average(power, centres, spacing) + FLOOR).log()
    total, noise = _moving_average(steps, centres, spacing)
    # That also widens the formants. Subtracting a still wider average narrows them again.
    sharpened = total + SHARPENING * (total - _moving_average(total, centres, 3 * spacing))

    to_points = F.normalize(triangles(points, 4 * hop, rate), p=1).T
    return sharpened @ to_points / 2, ((noise - total) @ to_points).exp().clamp(max=1)


def split_envelope(envelope: Tensor, aperiodicity: Tensor) -> Tensor:
    """Shares an envelope (..., P) out between harmonics and noise, as the (..., 2, P) that `Synthesiser` takes."""
    shares = torch.stack([1 - aperiodicity, aperiodicity], -2)
    return envelope[..., None, :] + shares.clamp(min=1e-6).log() / 2
