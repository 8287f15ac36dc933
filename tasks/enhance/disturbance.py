"""A differentiable loss after PESQ's model of hearing (ITU-T P.862). Axes: B batch, T samples, N frames, K bands.

It forgives quiet noise in a pause, but not a lost syllable, and the worst frames of each syllable count the most.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers import power, stft, triangular_weights

BANDS = 48  # evenly spaced on the Bark scale, up to 8 kHz
INAUDIBLE = 1e-9  # a band's power at the threshold of hearing, where the speech has a power of 1
SYLLABLE_FRAMES = 20  # 320 ms


def bark_power(wave: Tensor, rate: int) -> Tensor:
    """The power (B, N, K) of (B, T) in frames of 32 ms, from 100 Hz to 8 kHz."""
    n_fft = 2 * round(0.016 * rate)
    window = F.normalize(torch.hann_window(n_fft, device=wave.device), dim=0)
    hertz = torch.arange(3, 256, device=wave.device) * rate / n_fft  # bins are 31.25 Hz apart at any rate
    bark = (hertz / 600).asinh()
    filterbank = triangular_weights((bark - bark[0]) / (bark[-1] - bark[0]) * (BANDS - 1), BANDS)
    return power(stft(wave, window, n_fft // 2)[..., 3:256]) @ filterbank.T * 2 / n_fft


def _power_mean(x: Tensor, order: int) -> Tensor:
    """The power mean over the last axis."""
    return (x.pow(order).mean(-1) + 1e-12) ** (1 / order)


def disturbance(estimate: Tensor, clean: Tensor, rate: int) -> Tensor:
    """About the PESQ points that estimates (B, T) lose against clean speech of unit RMS."""
    degraded, reference = bark_power(estimate, rate), bark_power(clean, rate)
    # A listener adapts to a change of gain, but not to a loss of more than 7 dB.
    gain = (reference.sum(-1, keepdim=True) + 5000 * INAUDIBLE) / (degraded.sum(-1, keepdim=True) + 5000 * INAUDIBLE)
    degraded = degraded * gain.clamp(3e-4, 5)

    # Zwicker's law turns power into loudness.
    loudness, reference_loudness = (0.19 * (bands / INAUDIBLE + 1) ** 0.23 for bands in (degraded, reference))
    error = ((loudness - reference_loudness).abs() - 0.25 * torch.minimum(loudness, reference_loudness)).relu()
    # A sound that was added disturbs more than one that was weakened.
    asymmetry = ((degraded + 50 * INAUDIBLE) / (reference + 50 * INAUDIBLE)) ** 1.2
    added = error * F.threshold(asymmetry, 3, 0).clamp(max=12)

    # Each frame's symmetric and asymmetric disturbance, (2, B, N), summed over 20 Bark.
    frames = torch.stack([_power_mean(error, 2), added.mean(-1)]).mul(20).clamp(max=45)
    syllables = F.pad(frames, (0, SYLLABLE_FRAMES)).unfold(-1, SYLLABLE_FRAMES, SYLLABLE_FRAMES // 2)
    symmetric, asymmetric = _power_mean(_power_mean(syllables, 6), 2).mean(-1)
    return 0.1 * symmetric + 0.03 * asymmetric  # as PESQ weights them
