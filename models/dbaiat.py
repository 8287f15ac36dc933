"""DB-AIAT (Yu et al., ICASSP 2022): a dual-branch attention-in-attention transformer for speech enhancement.

Axes: B batch, C channels, T frames, F bins. `valid` is (B, T), true for frames that are not padding.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import check_sizes, power
from .recurrent import states_of

FFT, HOP, BINS, HEADS = 320, 160, 161, 4


@dataclass
class DBAIATConfig:
    """The DB-AIAT network."""

    sample_rate: int = 16000
    width: int = 64
    depth: int = 4  # blocks of a frequency and a time transformer
    compression: Literal["sqrt", "cubic", "none", "log1p"] = "sqrt"  # of the magnitude: power 0.5, 0.3, 1, or log(1+m)


POWERS = {"sqrt": 0.5, "cubic": 0.3, "none": 1.0}


def compress(spectrum: Tensor, kind: str, inverse: bool = False) -> Tensor:
    """Changes a complex spectrum's magnitude and keeps its phase."""
    magnitude = (power(spectrum) + 1e-12).sqrt()
    if kind == "log1p":
        changed = magnitude.expm1() if inverse else magnitude.log1p()
    else:
        changed = magnitude ** (1 / POWERS[kind] if inverse else POWERS[kind])
    return spectrum * (changed / magnitude)


def norm_act(width: int, bins: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(bins), nn.PReLU(width))


class DenseBlock(nn.Module):
    """Causal in time, so padding at the end cannot reach real frames."""

    def __init__(self, width: int, bins: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.ZeroPad2d((0, 0, 2**i, 0)),
                nn.Conv2d(width * (i + 1), width, (2, 3), padding=(0, 1), dilation=(2**i, 1)),
                norm_act(width, bins),
            )
            for i in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        seen = [x]
        for layer in self.layers:
            seen.append(layer(torch.cat(seen, 1)))
        return seen[-1]


def encoder(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 1),
        norm_act(width, BINS),
        DenseBlock(width, BINS),
        nn.Conv2d(width, width, (1, 3), stride=(1, 2)),
        norm_act(width, BINS // 2),
    )


class Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Sequential(DenseBlock(width, BINS // 2), nn.Conv2d(width, 2 * width, (1, 3), padding=(0, 1)))
        self.out = nn.Sequential(norm_act(width, BINS), nn.Conv2d(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.stack(self.up(x).chunk(2, 1), -1).flatten(-2)  # the halves interleave: (B, C, T, 160)
        return self.out(F.pad(x, (1, 0)))[:, 0].float()


class Transformer(nn.Module):
    """Attention, then a bidirectional GRU in place of the first feed-forward layer. Works on (N, L, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ahead, self.back = (nn.GRU(width, 2 * width, batch_first=True) for _ in range(2))
        self.out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heard = F.scaled_dot_product_attention(q, k, v, None if valid is None else valid[:, None, None])
        x = self.norms[1](x + self.mix(heard.transpose(1, 2).flatten(2)))

        def reverse(y: Tensor) -> Tensor:
            """Within each sequence's own length, so that the backward GRU meets the padding last."""
            if valid is None:
                return y.flip(1)
            order = (valid.sum(1, keepdim=True) - 1 - torch.arange(y.shape[1], device=y.device)) % y.shape[1]
            return y.gather(1, order[..., None].expand_as(y))

        both = torch.cat([states_of(self.ahead, x), reverse(states_of(self.back, reverse(x)))], -1)
        return self.norms[2](x + self.out(both.relu()))


def valid_mean(x: Tensor, valid: Tensor) -> Tensor:
    """(B, T, F, C) to (B, 1, 1, C), over real frames."""
    weights = valid / valid.sum(1, keepdim=True)
    return (x.mean(2) * weights[..., None]).sum(1)[:, None, None]


class GroupNorm(nn.Module):
    """One-group normalisation of (B, T, F, C) whose statistics leave the padding out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x.float() - valid_mean(x.float(), valid).mean(-1, keepdim=True)
        variance = valid_mean(x.square(), valid).mean(-1, keepdim=True)
        return torch.addcmul(self.bias, x, (variance + 1e-8).rsqrt() * self.weight)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequency, self.time = Transformer(width), Transformer(width)
        self.frequency_norm, self.time_norm = GroupNorm(width), GroupNorm(width)

    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, bins, _ = x.shape
        across = self.frequency(x.flatten(0, 1)).view(x.shape)
        along = self.time(x.transpose(1, 2).flatten(0, 1), valid.repeat_interleave(bins, 0))
        along = along.unflatten(0, (batch, bins)).transpose(1, 2)
        return self.frequency_norm(across, valid), self.time_norm(along, valid)


class Pooler(nn.Module):
    """Adds a learned mixture of all blocks' outputs to the last. It has no bias, which a softmax would cancel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, outputs: list[Tensor], valid: Tensor) -> Tensor:
        weights = torch.stack([self.score(valid_mean(output, valid)) for output in outputs]).softmax(0)
        return (outputs[-1] + (weights * torch.stack(outputs)).sum(0)).permute(0, 3, 1, 2)


class DBAIAT(nn.Module):
    audio_channels, chunk_seconds = 1, 4.0
    window: Tensor

    def __init__(self, config: DBAIATConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(8000, 192_000), width=(HEADS, 1024), depth=(1, 64))
        if config.width % HEADS:
            raise ValueError(f"--width must be a multiple of {HEADS}")
        self.config, width = config, config.width
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.complex_encoder, self.magnitude_encoder = encoder(2, width), encoder(1, width)
        self.merge = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.PReLU())
        self.blocks = nn.ModuleList(Block(width) for _ in range(config.depth))
        self.alpha, self.beta = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.output_map = nn.Sequential(nn.PReLU(), nn.Linear(width, width))
        self.mask_pooler, self.complex_pooler = Pooler(width), Pooler(width)
        self.mask_decoder, self.real_decoder, self.imag_decoder = (Decoder(width) for _ in range(3))
        self.gates = nn.Parameter(torch.tensor([[1.0, 0.0]] * 3))  # three scalar affine maps

    def spectrum(self, wave: Tensor) -> Tensor:
        """(B, samples) to the compressed complex (B, T, F)."""
        wave = F.pad(wave.float(), (0, max(FFT - wave.shape[-1], -wave.shape[-1] % HOP)))
        spectrum = torch.stft(wave, FFT, HOP, window=self.window, return_complex=True)
        return compress(spectrum.mT, self.config.compression)

    def valid_frames(self, samples: Tensor, frames: int) -> Tensor:
        return torch.arange(frames, device=samples.device) <= samples[:, None] // HOP

    def forward(self, noisy: Tensor, valid: Tensor) -> Tensor:
        """From a compressed spectrum to its estimate, both as real and imaginary parts: (B, T, F, 2)."""
        parts = noisy.permute(0, 3, 1, 2)
        encoded = [self.complex_encoder(parts), self.magnitude_encoder(parts.square().sum(1, keepdim=True).sqrt())]
        merged = self.merge(torch.cat(encoded, 1)).permute(0, 2, 3, 1).contiguous()  # (B, T, 80, C)
        x, outputs = merged, []
        for block in self.blocks:
            across, along = block(x, valid)
            outputs.append(self.output_map(merged + self.alpha * across + self.beta * along))
            x = 2 * outputs[-1]  # the original computes two identical branches and adds them
        z = self.mask_decoder(self.mask_pooler(outputs, valid))
        (a1, b1), (a2, b2), (a3, b3) = self.gates
        mask = (a3 * (a1 * z + b1).sigmoid() * (a2 * z + b2).tanh() + b3).sigmoid()
        pooled = self.complex_pooler(outputs, valid)
        return mask[..., None] * noisy + torch.stack([self.real_decoder(pooled), self.imag_decoder(pooled)], -1)

    def infer(self, wave: Tensor) -> Tensor:
        """Noisy speech at about unit RMS, (B, 1, samples), to clean speech as one source, (B, 1, 1, samples)."""
        noisy = torch.view_as_real(self.spectrum(wave[:, 0]))
        estimate = torch.view_as_complex(self(noisy, noisy.new_ones(noisy.shape[:2], dtype=torch.bool)).contiguous())
        spectrum = compress(estimate, self.config.compression, inverse=True)
        return torch.istft(spectrum.mT, FFT, HOP, window=self.window)[:, None, None, : wave.shape[-1]]
