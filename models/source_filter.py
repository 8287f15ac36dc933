"""A small source-filter model for singing voice conversion, in the style of DDSP.

ConvNeXt blocks predict two spectral envelopes. One filters a pulse train at F0, and the other filters white noise.
The network itself never gets F0, so it cannot infer the singer from the pitch. voices.py describes the `Frames` input.

Axes: B batch, T frames, P points of an envelope.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, istft, stft, triangular_weights
from .voices import HOP, Frames, VoiceConfig, Voices, oscillator

FFT = 2 * HOP  # n_fft of the STFT in which the filters are applied


@dataclass
class SourceFilterConfig(VoiceConfig):
    """Settings of the source-filter singing model."""

    blend: float = 0.5  # default for --blend at inference: the weight, from 0 to 1, of kNN-VC matching to the singer
    width: int = 128  # number of channels in the ConvNeXt blocks
    depth: int = 3  # number of ConvNeXt blocks
    bottleneck: int = 64  # size of the linear bottleneck through which the content features pass
    points: int = 80  # number of frequency points in each predicted spectral envelope
    dropout: float = 0.2  # dropout probability on the content features


def triangles(count: int, size: int, rate: int) -> Tensor:
    """Returns weights (count, bins) that interpolate from `count` points to the bins of an FFT of `size` samples.

    The points are evenly spaced on a mel-like scale, from 0 Hz to half the sample rate `rate`.
    """
    warped = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 1000)
    return triangular_weights(warped / warped[-1] * (count - 1), count)


def minimum_phase(log_magnitude: Tensor) -> Tensor:
    """Returns the phase (..., bins) of the minimum-phase filter that has this log magnitude (..., bins).

    Such a filter rings after each pulse and not before it, like a vocal tract. The phase is a linear function of the
    log magnitude, so it can be precomputed as a matrix.
    """
    cepstrum = torch.fft.irfft(log_magnitude)
    causal_cepstrum = 2 * cepstrum[..., : FFT // 2]
    return torch.fft.rfft(causal_cepstrum, FFT).imag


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


class SourceFilter(nn.Module):
    """Synthesises a singer's voice from frame-level features, as filtered pulses plus filtered noise."""

    hop = HOP
    chunk_seconds = 12.0  # length of the chunks that inference feeds the model

    window: Tensor  # the STFT window, (FFT,)
    spread: Tensor  # interpolates an envelope from points to bins, (P, bins)
    delay: Tensor  # maps an envelope to its minimum phase at each bin, (P, bins)
    tilt: Tensor  # a fixed offset to the harmonic and the noise envelope, (2 * P,)

    def __init__(self, config: SourceFilterConfig) -> None:
        super().__init__()
        check_sizes(config, width=(1, 4096), depth=(1, 128), bottleneck=(1, 4096), points=(4, 256), dropout=(0, 0.9))
        self.config = config
        self.voices = Voices(config)
        width = config.width
        singers = len(config.singers)

        spread = triangles(config.points, FFT, config.sample_rate)
        self.register_buffer("window", torch.hann_window(FFT).sqrt(), persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("delay", minimum_phase(spread), persistent=False)
        # Training starts from the spectral tilt of a typical voice, with the noise below the harmonics.
        harmonic_tilt = torch.linspace(2.5, -4.5, config.points)
        self.register_buffer("tilt", torch.cat([harmonic_tilt, harmonic_tilt - 2]), persistent=False)

        self.narrow = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(config.content_width, config.bottleneck))
        self.widen = nn.Linear(config.bottleneck, width)
        self.levels = nn.Linear(2, width)  # embeds loudness and voicing
        self.blocks = nn.ModuleList(ConvNeXt(width) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2 * config.points)
        nn.init.zeros_(self.head.weight)

        # Each singer has an embedding for every block's input (`shifts`), and an offset to the envelopes (`colours`).
        self.shifts = nn.Parameter(0.5 * torch.randn(singers, config.depth, 1, width))
        self.colours = nn.Parameter(torch.zeros(singers, 1, 2 * config.points))

    def singer_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per singer, with the axis of those slices."""
        return {"shifts": 0, "colours": 0, "voices.kept": 0, "voices.median_f0": 0}

    def envelopes(self, frames: Frames) -> Tensor:
        """Predicts the spectral envelopes of the harmonics and of the noise, as log magnitudes (B, T, 2, P)."""
        singer = frames["singer"]
        log_loudness = frames["loudness"].clamp(min=1e-7).log()[..., None]
        # The constants bring both inputs near unit scale.
        scaled_loudness = (log_loudness.clamp(min=-8) + 3) / 1.5
        scaled_voicing = 2 * frames["voicing"][..., None] - 1

        content = self.voices(frames["content"])  # standardised
        x = self.widen(self.narrow(content))
        x = x + self.levels(torch.cat([scaled_loudness, scaled_voicing], -1))
        for block, singer_embedding in zip(self.blocks, self.shifts[singer].unbind(1), strict=True):
            x = block(x + singer_embedding)

        envelopes = self.head(self.norm(x)).float() + self.colours[singer] + self.tilt + log_loudness
        return envelopes.unflatten(-1, (2, -1))

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Returns the envelopes (B, T, 2, P), and the harmonic and the noise waveform as (B, 2, T * HOP)."""
        envelopes = self.envelopes(frames)
        rate = self.config.sample_rate
        with fp32(envelopes):
            f0, cycles = oscillator(frames["f0"], frames["phase"], rate)
            pulse_train = pulses(f0, cycles, rate)
            excitation = stft(torch.stack([pulse_train, frames["noise"]], 1), self.window, HOP)  # (B, 2, T + 1, bins)

            # The last frame is repeated, since a centred STFT has T + 1 frames.
            harmonic_envelope, noise_envelope = torch.cat([envelopes, envelopes[:, -1:]], 1).unbind(2)
            magnitude = (harmonic_envelope @ self.spread).exp()
            phase = harmonic_envelope @ self.delay
            harmonic_filter = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
            noise_filter = (noise_envelope @ self.spread).exp()

            filtered = excitation * torch.stack([harmonic_filter, noise_filter], 1)
            return envelopes, istft(filtered, self.window, HOP, pulse_train.shape[1])

    def infer(self, frames: Frames) -> Tensor:
        """Returns three waveforms as (B, 3, T * HOP): the voice, its harmonic part and its noise part."""
        _, parts = self(frames)
        voice = parts.sum(1, keepdim=True)
        return torch.cat([voice, parts], 1)
