"""Hybrid Demucs (Défossez, 2021) for music source separation, as a thin wrapper around torchaudio's network.

Axes: B batch, S sources, C audio channels.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import Fp32LSTM, check_sizes, fp32

BUNDLES = ("HDEMUCS_HIGH_MUSDB", "HDEMUCS_HIGH_MUSDB_PLUS")  # names of the pretrained weights in torchaudio.pipelines


@dataclass
class HybridDemucsConfig:
    """Settings of Hybrid Demucs. The defaults are those of torchaudio's hdemucs_high."""

    sample_rate: int = 44100  # sample rate of the model in Hz; audio is resampled to it
    audio_channels: int = 2  # number of audio channels that the model reads and writes
    width: int = 48  # channels of the first encoder layer, doubled by each later one; a multiple of 4
    # Names of the sources that the model outputs, in order.
    sources: tuple[str, ...] = field(default=("drums", "bass", "other", "vocals"), metadata={"cmd": False})
    # length of the chunks that inference feeds the model, in seconds (default: 10)
    chunk_seconds: float | None = None


class HybridDemucs(torchaudio.models.HDemucs):
    """A U-Net with a waveform branch and a spectrogram branch, from (B, C, samples) to (B, S, C, samples)."""

    chunk_seconds = 10.0  # length of the chunks that inference feeds the model, unless the config gives another
    linear_outputs = True  # adding two sources' slices of the `source_axes` tensors adds their stems

    def __init__(self, config: HybridDemucsConfig) -> None:
        check_sizes(config, sample_rate=(8000, 192_000), audio_channels=(1, 8), width=(4, 256))
        if config.width % 4:
            raise ValueError("--width must be a multiple of 4")
        super().__init__(
            sources=list(config.sources),
            audio_channels=config.audio_channels,
            channels=config.width,
            nfft=4096,
            depth=6,
            dconv_init=1e-3,  # the residual branches' initial scale in Demucs' recipe; torchaudio's default is 1e-4
        )
        self.config = config
        if config.chunk_seconds is not None:
            check_sizes(config, chunk_seconds=(0.1, 120))
            self.chunk_seconds = config.chunk_seconds
        # Pretrained weights include this norm, but the forward pass never uses it, and DDP would wait for its gradient.
        self.time_encoder[-1].norm1.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, nn.LSTM):  # torchaudio has built them, so only their class can be swapped
                module.__class__ = Fp32LSTM

    def forward(self, input: Tensor) -> Tensor:
        """Separates (B, C, samples) into sources (B, S, C, samples). On a CPU, some sizes ignore autocast."""
        # oneDNN's bf16 kernels for AMX give wrong results for the waveform branch's strided convolutions: outputs at
        # 8 or 12 channels, and gradients at 16 or 24. Narrow networks have such layers, and so do those of many stems.
        stem_channels = len(self.sources) * self.audio_channels
        needs_fp32 = input.is_cpu and (self.config.width < 32 or stem_channels >= 16)
        with fp32(input) if needs_fp32 else nullcontext():
            return super().forward(input)

    def infer(self, wave: Tensor) -> Tensor:
        """Separates one chunk (B, C, samples), however short, into sources (B, S, C, samples)."""
        samples = wave.shape[-1]
        padded = F.pad(wave, (0, max(0, self.nfft - samples)))  # to at least one STFT window
        batches = padded.split(1) if wave.is_cpu else [padded]  # on a CPU, a batch only takes more memory
        return torch.cat([self(batch)[..., :samples] for batch in batches])

    def source_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds an equal slice per source, with the axis of those slices."""
        axes = {}
        for decoder in ("freq_decoder", "time_decoder"):
            last_layer = len(getattr(self, decoder)) - 1
            axes[f"{decoder}.{last_layer}.conv_tr.weight"] = 1
            axes[f"{decoder}.{last_layer}.conv_tr.bias"] = 0
        return axes
