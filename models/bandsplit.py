"""The band-split masker: one small network for any sample rate, channel count and set of sources.

Axes: B batch, S sources, C channels, T frames, F bins, K bands, P points a band, W width.
"""

from dataclasses import dataclass, field

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import TimeConv, check_sizes, fp32, istft, power, stft


@dataclass
class BandSplitConfig:
    """The band-split masker."""

    sample_rate: int = 16000
    audio_channels: int = 1
    frame_ms: float = 32.0  # the FFT size is the power of two nearest to this
    hops_per_frame: int = 2
    bands: int = 4
    points: int = 32  # frequencies in a band at which the network reads levels and sets gains
    width: int = 128
    depth: int = 4
    local_width: int = 0  # of the convolutions that refine the gains from nearby points and frames; 0 is none
    sources: tuple[str, ...] = field(default=("speech",), metadata={"cmd": False})


def interpolation(bins: int, points: int) -> Tensor:
    """(points, bins) triangular weights. The points lie one a bin at first, and then a constant ratio apart."""

    def centres(ratio: float) -> list[float]:
        found = [0.0]
        for _ in range(points - 1):
            found.append(min(max(found[-1] + 1, found[-1] * ratio), 1e9))
        return found

    ratio = scipy.optimize.brentq(lambda ratio: centres(ratio)[-1] - (bins - 1), 1, bins)
    places, every_bin = torch.tensor(centres(ratio)), torch.arange(bins)
    left = (torch.searchsorted(places, every_bin.float(), right=True) - 1).clamp(max=points - 2)
    share = ((every_bin - places[left]) / (places[left + 1] - places[left])).clamp(0, 1)
    weights = torch.zeros(points, bins)
    weights[left, every_bin], weights[left + 1, every_bin] = 1 - share, share
    return weights


class BandLinear(nn.Module):
    """A linear layer of its own for each band: (K, N, inputs) to (K, N, outputs)."""

    def __init__(self, bands: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(bands, inputs, outputs) * gain * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(bands, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Block(nn.Module):
    """Mixes over time, then across bands. In the layout (K, B, T, W) neither needs a copy."""

    def __init__(self, bands: int, width: int, dilation: int) -> None:
        super().__init__()
        self.time_norm, self.band_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.time = TimeConv(width, dilation)
        self.gate, self.value, self.out = (nn.Linear(width, width) for _ in range(3))
        self.across = nn.Parameter(torch.randn(bands, bands) * bands**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.time(self.time_norm(x).flatten(0, 1)).unflatten(0, x.shape[:2])
        normed = self.band_norm(x)
        value = (self.across @ self.value(normed).flatten(1)).view(x.shape)
        return x + self.out(F.silu(self.gate(normed)) * value)


class Local(nn.Module):
    """Convolutions that all pitches share, so little data teaches them what a held note, a vibrato or a hit is."""

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        width, channels = config.local_width, config.audio_channels
        self.first = nn.Conv2d(2 * channels, width, (3, 5), padding=(1, 2))
        self.second = nn.Conv2d(width, width, (5, 3), padding=(2, 1))
        self.context = BandLinear(config.bands, config.width, 2 * width, gain=0.3)
        self.out = nn.Linear(width, len(config.sources) * channels, bias=False)

    def forward(self, levels: Tensor, bands: Tensor) -> Tensor:
        """(B, 2 C, T, K * P) and the bands' states (K, B, T, W) to logits (B, S * C, T, K * P)."""
        x = F.silu(self.first(levels.contiguous(memory_format=torch.channels_last)))
        x = (x + self.second(x)).permute(0, 2, 3, 1).unflatten(2, (len(bands), -1))
        context = self.context(bands.flatten(1, 2)).unflatten(1, bands.shape[1:3]).permute(1, 2, 0, 3)
        shift, gain = context[:, :, :, None].chunk(2, -1)
        return self.out(F.silu(x + shift) * (1 + gain)).flatten(2, 3).permute(0, 3, 1, 2)


def mid_side(wave: Tensor) -> Tensor:
    """Its own inverse. Gains on the mid and the side can part a centred source from a wide one at the same pitch."""
    if wave.shape[-2] != 2:
        return wave
    left, right = (wave * 0.5**0.5).unbind(-2)
    return torch.stack([left + right, left - right], -2)


class BandSplit(nn.Module):
    """The result does not depend on the input's level. Two or more sources sum to the input."""

    chunk_seconds = 6.0
    window: Tensor
    spread: Tensor
    pool: Tensor

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(4000, 192_000), audio_channels=(1, 8), frame_ms=(2, 400))
        check_sizes(config, hops_per_frame=(2, 16), bands=(1, 256), points=(4, 1024), width=(1, 4096), depth=(1, 128))
        check_sizes(config, local_width=(0, 512))
        self.config, self.audio_channels = config, config.audio_channels
        size = 2 ** int(torch.tensor(config.frame_ms * config.sample_rate / 1000).log2().round())
        if config.bands * config.points > size // 2:
            raise ValueError(f"--bands times --points must be at most {size // 2}, or --frame_ms longer")
        if size % config.hops_per_frame:
            raise ValueError("--hops_per_frame must be a power of two")
        self.hop = size // config.hops_per_frame
        spread = interpolation(size // 2 + 1, config.bands * config.points)
        self.register_buffer("window", torch.hann_window(size).sqrt(), persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("pool", (spread / spread.sum(1, keepdim=True)).T.contiguous(), persistent=False)
        features = 2 * self.audio_channels * config.points
        self.split = BandLinear(config.bands, features, config.width)
        self.blocks = nn.Sequential(*(Block(config.bands, config.width, 2 ** (i % 4)) for i in range(config.depth)))
        self.norm = nn.LayerNorm(config.width)
        self.head = BandLinear(config.bands, config.width, len(config.sources) * features, gain=0.01)
        self.local = Local(config) if config.local_width else None

    def masks(self, spectrum: Tensor) -> Tensor:
        """Complex (B, C, T, F) to real gains (B, S, C, T, F)."""
        batch, channels, frames, _ = spectrum.shape
        bands, sources = self.config.bands, len(self.config.sources)
        with fp32(spectrum):
            energy = power(spectrum)
            level = (energy @ self.pool / (energy.mean((1, 2, 3), keepdim=True) + 1e-20) + 1e-8).log()
            relative = level - level.mean(2, keepdim=True)  # free of the microphone's colour
            heard = torch.cat([(0.15 * level).exp() * 1.8 - 0.7, 0.3 * relative], 1)  # both near unit scale
        x = heard.unflatten(-1, (bands, -1)).permute(3, 0, 2, 1, 4).reshape(bands, batch * frames, -1)
        states = self.norm(self.blocks(self.split(x).unflatten(1, (batch, frames))))
        x = self.head(states.flatten(1, 2)).view(bands, batch, frames, sources, 2, channels, -1)
        offset, slope = x.permute(4, 1, 3, 5, 2, 0, 6).flatten(-2).float()  # (B, S, C, T, K * P) each
        if self.local:
            offset = offset + self.local(heard, states).unflatten(1, (sources, channels))
        with fp32(spectrum):
            logits = offset + slope * 0.4 * relative[:, None]  # the slope lets a gain follow its own point's peaks
            return (logits.softmax(1) if sources > 1 else 1.1 * logits.sigmoid()) @ self.spread

    def forward(self, wave: Tensor) -> Tensor:
        """(B, C, samples) to (B, S, C, samples)."""
        spectrum = stft(mid_side(wave), self.window, self.hop)
        return mid_side(istft(self.masks(spectrum) * spectrum[:, None], self.window, self.hop, wave.shape[-1]))

    def infer(self, wave: Tensor) -> Tensor:
        return self(wave)

    def source_axes(self) -> dict[str, int]:
        """The tensors that hold an equal slice for each source, and along which axis."""
        return {"head.weight": 2, "head.bias": 2} | ({"local.out.weight": 0} if self.local else {})
