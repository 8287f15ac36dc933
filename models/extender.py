"""The small bandwidth extender: ConvNeXt blocks at the frame rate predict the envelope of the missing band.

Axes: B batch, T frames, F bins. `keep` is (B,), the frequency in Hz below which the input passes untouched.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, griffin_lim, istft, power, stft

FFT, HOP, POINTS = 2048, 512, 96
CHIRP = 200  # samples of delay between the lowest and the highest bin
FLOOR = 1e-8  # of the power, as in LSD


@dataclass
class ExtenderConfig:
    """The small bandwidth extender."""

    sample_rate: int = 48000
    input_rate: int = 0  # train for this rate alone; 0 trains for all of --input_rates
    width: int = 128
    depth: int = 4
    phase_iterations: int = 6  # of Griffin-Lim on the new band, at inference


def triangles(places: Tensor, points: int) -> Tensor:
    """(points, F) weights that interpolate between points spaced evenly over the bins' rising `places`."""
    return (1 - (places / places[-1] * (points - 1) - torch.arange(points)[:, None]).abs()).relu()


class Extender(nn.Module):
    audio_channels, chunk_seconds, hop = 1, 8.0, HOP
    window: Tensor
    pool: Tensor
    spread: Tensor
    hertz: Tensor

    def __init__(self, config: ExtenderConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(16000, 96000), width=(1, 4096), depth=(1, 128), phase_iterations=(0, 1000))
        self.config = config
        hertz = torch.fft.rfftfreq(FFT, 1 / config.sample_rate)
        pool = triangles((hertz / 2000).log1p(), POINTS)
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("hertz", hertz, persistent=False)
        self.register_buffer("pool", (pool / pool.sum(1, keepdim=True)).T.contiguous(), persistent=False)
        self.register_buffer("spread", triangles(hertz, POINTS), persistent=False)
        self.read = nn.Linear(2 * POINTS + 1, config.width)
        self.blocks = nn.Sequential(*(ConvNeXt(config.width, 2 ** (i % 3)) for i in range(config.depth)))
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, POINTS))

    def log_power(self, spectrum: Tensor) -> Tensor:
        return power(spectrum).clamp(min=FLOOR).log10()

    def forward(self, narrow: Tensor, keep: Tensor) -> Tensor:
        """(B, samples) to log10 power (B, T, F): the input's own below `keep`, and predicted above.

        Nothing above `keep` is read, so the shape of the filter that removed the treble cannot matter.
        """
        with fp32(narrow):
            level = self.log_power(stft(narrow, self.window, HOP))
            known = (self.hertz < keep[:, None])[:, None].float()  # (B, 1, F)
            top = known * (self.hertz > 0.75 * keep[:, None, None])
            anchor = level @ (top / top.sum(-1, keepdim=True)).mT  # the level just below the edge, (B, T, 1)
            shape = ((level - anchor) * known) @ self.pool
            x = torch.cat([shape / 2, (known @ self.pool).expand_as(shape), anchor / 2 + 1], -1)
        offsets = self.head(self.blocks(self.read(x)))
        with fp32(narrow):
            return torch.where(known > 0, level, anchor - 1 + offsets.float() @ self.spread)

    def render(self, narrow: Tensor, keep: Tensor, level: Tensor, iterations: int = 0) -> Tensor:
        """The waveform for `forward`'s result. The new band borrows its phase, and so its timing, from below."""
        spectrum, bins = stft(narrow, self.window, HOP), torch.arange(len(self.hertz), device=narrow.device)
        new = (self.hertz >= keep[:, None])[:, None]  # (B, 1, F)
        edge = (~new).sum(-1, keepdim=True)
        span = edge // 8 * 4  # a shift by a multiple of FFT / HOP bins keeps successive frames in phase
        donors = spectrum.gather(-1, (edge - span + (bins - edge) % span).expand(spectrum.shape))
        # A gentle chirp, or the copies' peaks would coincide and crackle.
        donors = donors * torch.exp(-2j * torch.pi * CHIRP * (bins / FFT - 0.3) ** 2)
        magnitude = 10 ** (level / 2)
        start = torch.where(new, magnitude * torch.sgn(donors), spectrum)  # silence stays silence
        if not iterations:
            return istft(start, self.window, HOP, narrow.shape[-1])
        fading = F.threshold(power(spectrum).sum(-1, keepdim=True), FLOOR, 0).sign()
        return griffin_lim(magnitude * fading, start, self.window, HOP, narrow.shape[-1], iterations, new)

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """(B, 1, samples) to the same with treble."""
        narrow, edges = wave[:, 0], wave.new_full((len(wave),), keep)
        return self.render(narrow, edges, self(narrow, edges), self.config.phase_iterations)[:, None]
