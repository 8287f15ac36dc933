"""A source-filter synthesiser with no weights: a pulse train at F0 and white noise, each through its own filter.

A filter is a spectral envelope: log magnitudes at points on a mel-like scale. A filter of 0 gives unit power.

Axes: B batch, T frames, P points of an envelope.
"""

import math

import torch
from torch import Tensor, nn

from .layers import fp32, istft, stft, triangular_weights
from .voices import oscillator

VOICING_RANGE = (0.2, 0.5)  # voicing confidence below which a frame is all noise, and above which it is left alone


def triangles(count: int, size: int, rate: int) -> Tensor:
    """Returns weights (count, bins) that interpolate from `count` points to the bins of an FFT of `size` samples.

    The points are evenly spaced on a mel-like scale, from 0 Hz to half the sample rate `rate`.
    """
    warped = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 1000)
    return triangular_weights(warped / warped[-1] * (count - 1), count)


def point_frequencies(count: int, rate: int) -> Tensor:
    """The frequencies in Hz (count,) of the points of `triangles`."""
    return 1000 * torch.linspace(0, math.log1p(rate / 2 / 1000), count).expm1()


def minimum_phase(log_magnitude: Tensor) -> Tensor:
    """Returns the phase (..., bins) of the minimum-phase filter that has this log magnitude (..., bins).

    Such a filter rings after each pulse and not before it, like a vocal tract. The phase is a linear function of the
    log magnitude, so it can be precomputed as a matrix.
    """
    cepstrum = torch.fft.irfft(log_magnitude)
    size = cepstrum.shape[-1]
    causal_cepstrum = 2 * cepstrum[..., : size // 2]
    return torch.fft.rfft(causal_cepstrum, size).imag


def pulses(f0: Tensor, cycles: Tensor, rate: int) -> Tensor:
    """Synthesises a band-limited pulse train of unit power, from each sample's F0 in Hz and phase in cycles.

    The inputs and the result are (B, samples). The highest harmonic fades in and out as F0 moves, so it never clicks.
    """
    harmonics = (rate / 2 / f0 - 1).clamp(min=0)  # how many fit below the Nyquist frequency, as a fractional count
    count = harmonics.floor()
    half_angle = math.pi * torch.where(cycles.abs() < 1e-7, 1e-7, cycles)  # avoids 0 / 0 at the centre of a pulse
    # The Dirichlet kernel gives the sum of the first `count` cosines in closed form.
    full_harmonics = ((2 * count + 1) * half_angle).sin() / (2 * half_angle.sin()) - 0.5
    fading_harmonic = harmonics.frac() * ((2 * count + 2) * half_angle).cos()
    return (full_harmonics + fading_harmonic) * (4 * f0 / rate).sqrt()


def voiced_share(voicing: Tensor) -> Tensor:
    """How far each frame counts as voiced, from 0 to 1, given the F0 tracker's confidence."""
    unvoiced, voiced = VOICING_RANGE
    return ((voicing - unvoiced) / (voiced - unvoiced)).clamp(0, 1)


def gate_by_voicing(envelopes: Tensor, voicing: Tensor) -> Tensor:
    """Moves the harmonic envelope's power into the noise envelope (B, T, 2, P), where `voicing` (B, T) is low.

    Otherwise "s" and breath would be sung on a pitch, as a buzz.
    """
    kept_share = voiced_share(voicing)[..., None]
    harmonic, noise = (2 * envelopes).unbind(2)  # log power
    moved = harmonic + (1 - kept_share).clamp(min=1e-12).log()
    kept = harmonic + kept_share.clamp(min=1e-12).log()
    return torch.stack([kept, torch.logaddexp(noise, moved)], 2) / 2


class Synthesiser(nn.Module):
    """Makes audio at `rate` Hz from envelopes of `points` points, with a frame every `hop` samples."""

    window: Tensor  # the window of the STFT in which the filters are applied, (2 * hop,)
    spread: Tensor  # interpolates an envelope from points to bins, (P, bins)
    delay: Tensor  # maps an envelope to its minimum phase at each bin, (P, bins)

    def __init__(self, rate: int, hop: int, points: int) -> None:
        super().__init__()
        self.rate = rate
        self.hop = hop
        spread = triangles(points, 2 * hop, rate)
        self.register_buffer("window", torch.hann_window(2 * hop).sqrt(), persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("delay", minimum_phase(spread), persistent=False)

    def synthesise(self, envelopes: Tensor, f0: Tensor, phase: Tensor, noise: Tensor) -> Tensor:
        """Returns the harmonic and the noise waveform as (B, 2, T * hop).

        `envelopes` (B, T, 2, P) are those of the harmonics and of the noise. `f0` in Hz and `phase` in cycles are
        (B, T), and `noise` is white, (B, T * hop).
        """
        with fp32(envelopes):
            sample_f0, cycles = oscillator(f0, phase, self.rate, self.hop)
            pulse_train = pulses(sample_f0, cycles, self.rate)
            excitation = stft(torch.stack([pulse_train, noise], 1), self.window, self.hop)  # (B, 2, T + 1, bins)

            # The last frame is repeated, since a centred STFT has T + 1 frames.
            harmonic_envelope, noise_envelope = torch.cat([envelopes, envelopes[:, -1:]], 1).unbind(2)
            magnitude = (harmonic_envelope @ self.spread).exp()
            angle = harmonic_envelope @ self.delay
            harmonic_filter = torch.complex(magnitude * angle.cos(), magnitude * angle.sin())
            noise_filter = (noise_envelope @ self.spread).exp()

            filtered = excitation * torch.stack([harmonic_filter, noise_filter], 1)
            return istft(filtered, self.window, self.hop, pulse_train.shape[1])
