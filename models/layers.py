"""Parts that several networks share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fp32(tensor: Tensor) -> Any:
    """A block without autocast. Spectra need it: some transforms fail in bf16, and others silently lose precision."""
    return torch.autocast(tensor.device.type, enabled=False)


def check_sizes(config: object, **limits: tuple[float, float]) -> None:
    """Refuses a setting outside its limits at once, before it can exhaust memory."""
    for name, (low, high) in limits.items():
        if not low <= getattr(config, name) <= high:
            raise ValueError(f"--{name} must be between {low} and {high}, not {getattr(config, name)}")


def stft(wave: Tensor, window: Tensor, hop: int) -> Tensor:
    """(..., samples) to complex (..., frames, bins). Centred frames over zero padding, so any length works."""
    size = len(window)
    padded = F.pad(wave.float(), (size // 2, size // 2 + -wave.shape[-1] % hop))
    return torch.fft.rfft(padded.unfold(-1, size, hop) * window)


def istft(spectrum: Tensor, window: Tensor, hop: int, samples: int) -> Tensor:
    """The inverse of `stft`, for a hop that divides the window. Unlike torch.istft, it never waits for a GPU."""
    size = len(window)

    def overlap_add(frames: Tensor) -> Tensor:
        parts = frames.split(hop, -1)
        total = frames.new_zeros(*frames.shape[:-2], frames.shape[-2] + len(parts) - 1, hop)
        for index, part in enumerate(parts):
            total[..., index : index + frames.shape[-2], :] += part
        return total.flatten(-2)[..., size // 2 : size // 2 + samples]

    envelope = overlap_add(window.square().expand(spectrum.shape[-2], size))
    return overlap_add(torch.fft.irfft(spectrum, size) * window) / envelope


def power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()


class TimeConv(nn.Conv2d):
    """A depthwise convolution over the frames of (N, frames, width), with taps `spacing` frames apart.

    Frames are folded into columns instead of using `dilation`, for which CPUs have no fast kernel.
    """

    def __init__(self, width: int, spacing: int = 1) -> None:
        super().__init__(width, width, (7, 1), padding=(3, 0), groups=width)
        self.spacing = spacing

    def forward(self, x: Tensor) -> Tensor:
        folded = F.pad(x, (0, 0, 0, -x.shape[1] % self.spacing)).unflatten(1, (-1, self.spacing))
        return super().forward(folded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)[:, : x.shape[1]]


class ConvNeXt(nn.Module):
    """A residual block on (B, frames, width): a depthwise convolution over time, then a feed-forward layer."""

    def __init__(self, width: int, spacing: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.time, self.norm, self.drop = TimeConv(width, spacing), nn.LayerNorm(width), nn.Dropout(dropout)
        self.feed = nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.feed(self.drop(self.norm(self.time(x))))


def griffin_lim(
    magnitude: Tensor,
    start: Tensor,
    window: Tensor,
    hop: int,
    samples: int,
    iterations: int,
    free: Tensor | None = None,
) -> Tensor:
    """A waveform whose spectrum nears `magnitude`, from the complex `start`. Only bins marked `free` change."""
    spectrum, previous = start, None
    for _ in range(iterations):
        rebuilt = stft(istft(spectrum, window, hop, samples), window, hop)
        ahead = rebuilt if previous is None else rebuilt - 0.49 * previous  # momentum (Perraudin et al., 2013)
        spectrum, previous = ahead * (magnitude * (power(ahead) + 1e-30).rsqrt()), rebuilt
        spectrum = spectrum if free is None else torch.where(free, spectrum, start)
    return istft(spectrum, window, hop, samples)
