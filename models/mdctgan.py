"""mdctGAN (Shuai et al., Interspeech 2023): maps one compressed MDCT image to another.

Axes: B batch, C channels, T frames, F bins. `keep` is (B,), the frequency in Hz below which the input passes.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import check_sizes, fp32

BINS, HEADS, LEVELS = 256, 6, 3
STRIDE = 2 ** (LEVELS + 1)  # from the image down to the attention blocks
GAIN, SCALE = 1000, 5 * math.log(10)


@dataclass
class MdctGANConfig:
    """mdctGAN's generator."""

    sample_rate: int = 48000
    input_rate: int = 16000  # train for this rate alone; 0 trains for all of --input_rates
    width: int = 56  # of the fine path; the coarse path starts at twice this
    depth: int = 4  # residual blocks of the coarse path
    fine_depth: int = 3
    attention_blocks: int = 3
    head_width: int = 128
    # Of a training example, and so of an inference chunk: instance norm holds only at the length that it learned.
    chunk_samples: int = field(default=127 * BINS, metadata={"cmd": False})


class Mdct(nn.Module):
    """The MDCT with a Kaiser-Bessel-derived window, and asinh compression."""

    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        kaiser = torch.kaiser_window(BINS + 1, periodic=False, beta=12 * math.pi, dtype=torch.float64)
        rising = (kaiser.cumsum(0)[:-1] / kaiser.sum()).sqrt()
        n, k = torch.arange(2 * BINS, dtype=torch.float64)[:, None], torch.arange(BINS, dtype=torch.float64)
        cosines = torch.cos(math.pi / BINS * (n + (BINS + 1) / 2) * (k + 0.5))
        self.register_buffer(
            "basis", (torch.cat([rising, rising.flip(0)])[:, None] * cosines).float(), persistent=False
        )

    def forward(self, wave: Tensor) -> Tensor:
        """(B, samples) to (B, T, F)."""
        with fp32(wave):
            frames = F.pad(wave, (BINS, BINS + -wave.shape[-1] % BINS)).unfold(-1, 2 * BINS, BINS)
            return (GAIN * frames @ self.basis).asinh() / SCALE

    def inverse(self, image: Tensor, samples: int) -> Tensor:
        with fp32(image):
            first, second = ((image * SCALE).sinh() / GAIN @ self.basis.T * (2 / BINS)).chunk(2, -1)
            return (second[:, :-1] + first[:, 1:]).flatten(1)[:, :samples]


def with_magnitude(image: Tensor) -> Tensor:
    """(B, T, F) to (B, 2, T, F)."""
    return torch.stack([image, 2 * image.abs() - 1], 1)


def pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)


def norm(width: int) -> nn.Module:
    """Instance normalisation, as one group a channel: the same result from a faster kernel."""
    return nn.GroupNorm(width, width, affine=False)


def mirrored(inputs: int, outputs: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode="reflect")


def stem(width: int) -> nn.Sequential:
    return nn.Sequential(mirrored(2, width, 7), norm(width), nn.ReLU())


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        nn.init.normal_(module.weight, 0, 0.02)
    elif isinstance(module, nn.BatchNorm2d) and module.weight.any():  # a scale set to zero stays there
        nn.init.normal_(module.weight, 1, 0.02)


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.norm = nn.Conv2d(inputs, inputs, 3, 2, 1), norm(outputs)
        self.wide, self.narrow = nn.Conv2d(inputs, outputs, 5, padding=2), nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """`wide` and `narrow` are summed, so one convolution with the sum of their weights does both."""
        weight = self.wide.weight + F.pad(self.narrow.weight, (1, 1, 1, 1))
        bias = self.wide.get_parameter("bias") + self.narrow.get_parameter("bias")
        return self.norm(F.conv2d(self.stride(x), weight, bias, padding=2)).relu()


def on_doubled(conv: Any, x: Tensor) -> Tensor:
    """`conv` of `x` with every pixel repeated 2 by 2, in under half the work: taps on one pixel are summed first."""
    size = conv.kernel_size[0]
    mirror = torch.eye(size, device=x.device).flip(0)
    pairs = F.pad(mirror, (0, 1)) + F.pad(mirror, (1, 0))  # (size, size + 1): the taps that each new tap sums
    taps = conv.weight.transpose(0, 1).flatten(2).contiguous() @ torch.kron(pairs, pairs)
    return F.conv_transpose2d(x, taps.unflatten(2, (size + 1, -1)), conv.bias, 2, size - 1 - conv.padding[0])


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(inputs, outputs, 5, padding=1), nn.Conv2d(outputs, outputs, 3, padding=2))
        self.narrow, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.wide[1](on_doubled(self.wide[0], x)) + on_doubled(self.narrow, x)).relu()


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            mirrored(width, width, 3), norm(width), nn.ReLU(), mirrored(width, width, 3), norm(width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        narrow, heads = width // 4, HEADS * head_width
        self.qkv = nn.Sequential(
            nn.Conv2d(width, narrow, 1, bias=False),
            nn.BatchNorm2d(narrow),
            nn.ReLU(),
            nn.Conv2d(narrow, 3 * heads, 1, bias=False),
        )
        self.rows = nn.Parameter(torch.randn(128 // STRIDE, head_width) * head_width**-0.5)
        self.columns = nn.Parameter(torch.randn(BINS // STRIDE, head_width) * head_width**-0.5)
        last = nn.BatchNorm2d(width)
        nn.init.zeros_(last.weight)
        self.out = nn.Sequential(nn.BatchNorm2d(heads), nn.ReLU(), nn.Conv2d(heads, width, 1, bias=False), last)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, frames, bins = x.shape
        q, k, v = self.qkv(x).flatten(2).unflatten(1, (3, HEADS, -1)).mT.contiguous().unbind(1)
        rows = F.interpolate(self.rows.T[None], frames, mode="linear")[0].T  # stretched, so that any length works
        heard = F.scaled_dot_product_attention(q, k + (rows[:, None] + self.columns).flatten(0, 1).to(k.dtype), v)
        return (x + self.out(heard.mT.reshape(batch, -1, frames, bins))).relu()


class MdctGAN(nn.Module):
    audio_channels, hop = 1, BINS

    def __init__(self, config: MdctGANConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(16000, 96000), width=(1, 256), depth=(0, 64), fine_depth=(0, 64))
        check_sizes(config, attention_blocks=(0, 64), head_width=(1, 1024), chunk_samples=(1, 2**22))
        self.config, self.mdct = config, Mdct()
        self.chunk_seconds = max(config.chunk_samples, (2 * STRIDE - 1) * BINS) / config.sample_rate
        fine, widths = config.width, [2 * config.width * 2**level for level in range(LEVELS + 1)]
        self.coarse = nn.Sequential(
            stem(widths[0]),
            *(Down(width, 2 * width) for width in widths[:-1]),
            *(Residual(widths[-1]) for _ in range(config.depth // 2)),
            *(Attention(widths[-1], config.head_width) for _ in range(config.attention_blocks)),
            *(Residual(widths[-1]) for _ in range(config.depth - config.depth // 2)),
            *(Up(2 * width, width) for width in reversed(widths[:-1])),
        )
        self.fine_in = nn.Sequential(stem(fine), Down(fine, 2 * fine))
        blocks = (Residual(2 * fine) for _ in range(config.fine_depth))
        self.fine_out = nn.Sequential(*blocks, Up(2 * fine, fine), mirrored(fine, 1, 7))
        self.apply(initialise)

    def forward(self, narrow: Tensor, keep: Tensor) -> Tensor:
        """(B, samples) to the compressed MDCT of the wide signal, (B, T, F)."""
        image = self.mdct(narrow)
        frames = image.shape[1]
        x = with_magnitude(F.pad(image, (0, 0, 0, max(2 * STRIDE - frames, -frames % STRIDE))))
        residual = self.fine_out(self.fine_in(x) + self.coarse(pool(x)))[:, 0, :frames].float().tanh()
        # The original shields the low band only at inference, where its network had never met the shield.
        low = (
            torch.arange(1, BINS + 1, device=narrow.device) <= keep[:, None, None] * 2 * BINS / self.config.sample_rate
        )
        return image + residual * torch.where(low, 0.001, 1.0)

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """(B, 1, samples) to the same with treble."""
        return self.mdct.inverse(self(wave[:, 0], wave.new_full((len(wave),), keep)), wave.shape[-1])[:, None]
