"""The small singer: ConvNeXt blocks predict two spectral envelopes, which filter a pulse train and noise.

The network never sees the pitch, so it cannot tell the singer from it. Axes: B batch, T frames, P envelope points.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, istft, stft
from .voices import HOP, Frames, VoiceConfig, Voices, oscillator

FFT = 2 * HOP


@dataclass
class SourceFilterConfig(VoiceConfig):
    """The small singing model."""

    blend: float = 0.5  # the default of infer.py's --blend
    width: int = 128
    depth: int = 3
    bottleneck: int = 64  # through which the content passes
    points: int = 80  # of each envelope
    dropout: float = 0.2  # of the content


def triangles(count: int, size: int, rate: int) -> Tensor:
    """(count, bins) weights that interpolate between points on a mel-like scale, from 0 Hz to half the rate."""
    warped = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 1000)
    return (1 - (warped / warped[-1] * (count - 1) - torch.arange(count)[:, None]).abs()).relu()


def minimum_phase(log_magnitude: Tensor) -> Tensor:
    """The phase that makes a filter ring after each pulse and not before, as a throat does. It is linear."""
    return torch.fft.rfft(2 * torch.fft.irfft(log_magnitude)[..., : FFT // 2], FFT).imag


def pulses(f0: Tensor, cycles: Tensor, rate: int) -> Tensor:
    """All harmonics under half the rate, in closed form and at unit power. The highest fades in, and never clicks."""
    room = (rate / 2 / f0 - 1).clamp(min=0)
    count, half_angle = room.floor(), math.pi * torch.where(cycles.abs() < 1e-7, 1e-7, cycles)
    whole = ((2 * count + 1) * half_angle).sin() / (2 * half_angle.sin()) - 0.5
    return (whole + room.frac() * ((2 * count + 2) * half_angle).cos()) * (4 * f0 / rate).sqrt()


class SourceFilter(nn.Module):
    hop, chunk_seconds = HOP, 12.0
    window: Tensor
    spread: Tensor
    delay: Tensor
    tilt: Tensor

    def __init__(self, config: SourceFilterConfig) -> None:
        super().__init__()
        check_sizes(config, width=(1, 4096), depth=(1, 128), bottleneck=(1, 4096), points=(4, 256), dropout=(0, 0.9))
        self.config, self.voices, width = config, Voices(config), config.width
        spread = triangles(config.points, FFT, config.sample_rate)
        self.register_buffer("window", torch.hann_window(FFT).sqrt(), persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("delay", minimum_phase(spread), persistent=False)
        slope = torch.linspace(2.5, -4.5, config.points)  # a voice's usual fall, as the place to start from
        self.register_buffer("tilt", torch.cat([slope, slope - 2]), persistent=False)
        self.narrow = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(config.content_width, config.bottleneck))
        self.widen, self.levels = nn.Linear(config.bottleneck, width), nn.Linear(2, width)
        self.blocks = nn.ModuleList(ConvNeXt(width) for _ in range(config.depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 2 * config.points)
        nn.init.zeros_(self.head.weight)
        self.shifts = nn.Parameter(0.5 * torch.randn(len(config.singers), config.depth, 1, width))
        self.colours = nn.Parameter(torch.zeros(len(config.singers), 1, 2 * config.points))

    def singer_axes(self) -> dict[str, int]:
        return dict.fromkeys(("shifts", "colours", "voices.kept", "voices.median_f0"), 0)

    def envelopes(self, frames: Frames) -> Tensor:
        """Log magnitudes (B, T, 2, P) of the harmonics and of the noise."""
        level, singer = frames["loudness"].clamp(min=1e-7).log()[..., None], frames["singer"]
        levels = torch.cat([(level.clamp(min=-8) + 3) / 1.5, 2 * frames["voicing"][..., None] - 1], -1)
        x = self.widen(self.narrow(self.voices(frames["content"]))) + self.levels(levels)
        for block, shift in zip(self.blocks, self.shifts[singer].unbind(1), strict=True):
            x = block(x + shift)
        return (self.head(self.norm(x)).float() + self.colours[singer] + self.tilt + level).unflatten(-1, (2, -1))

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """The spectra's envelopes, and the harmonic and the noise waveform as (B, 2, T * HOP)."""
        envelopes, rate = self.envelopes(frames), self.config.sample_rate
        with fp32(envelopes):
            source = pulses(*oscillator(frames["f0"], frames["phase"], rate), rate)
            spectra = stft(torch.stack([source, frames["noise"]], 1), self.window, HOP)
            harmonic, noise = torch.cat([envelopes, envelopes[:, -1:]], 1).unbind(2)  # one more frame ends the signal
            gain, angle = (harmonic @ self.spread).exp(), harmonic @ self.delay
            filters = torch.stack(
                [torch.complex(gain * angle.cos(), gain * angle.sin()), (noise @ self.spread).exp()], 1
            )
            return envelopes, istft(spectra * filters, self.window, HOP, source.shape[1])

    def infer(self, frames: Frames) -> Tensor:
        """(B, 3, T * HOP): the voice, its harmonic part and its noise part."""
        _, parts = self(frames)
        return torch.cat([parts.sum(1, keepdim=True), parts], 1)
