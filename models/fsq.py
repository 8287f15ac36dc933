"""Small speech units: finite scalar quantisation at 50 Hz, and a parallel decoder of magnitude spectra.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, F bins, D quantised dimensions.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, griffin_lim, power, stft

FFT, HOP, BINS, MELS = 480, 160, 241, 80
FLOOR = 0.1  # of a magnitude at unit RMS, so that no bits are spent on faint noise


@dataclass
class FsqUnitsConfig:
    """The small model of speech units."""

    sample_rate: int = 16000
    width: int = 160
    depth: int = 4  # blocks of the decoder
    voiced_depth: int = 1  # how many of its last blocks know the speaker; more let units differ between speakers
    encoder_depth: int = 2
    levels: tuple[int, ...] = (5, 5, 5, 4)  # of each dimension; their product is the number of codes
    warp_bands: float = 5.0  # in training, the encoder's mel bands shift by up to this many
    tempo: float = 0.15  # in training, each batch is spoken up to this much faster or slower
    stretch: float = 0.12  # in training, frequencies are scaled by up to this much, and the decoder is told how
    dropout: float = 0.2
    cepstra: int = 16  # of the 80 that the encoder hears; with more, units are spent on pitch
    phase_iterations: int = 48  # of Griffin-Lim
    speakers: tuple[str, ...] = field(default=("speaker",), metadata={"cmd": False})


class FsqUnits(nn.Module):
    unit_samples, margin, chunk_seconds = 2 * HOP, 0, 20.0
    window: Tensor
    mel: Tensor
    cosines: Tensor
    levels: Tensor

    def __init__(self, config: FsqUnitsConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(8000, 24000), width=(1, 4096), depth=(1, 128), phase_iterations=(0, 1000))
        check_sizes(config, voiced_depth=(0, 128), encoder_depth=(0, 128), cepstra=(1, MELS))
        check_sizes(config, tempo=(0, 0.5), stretch=(0, 0.5), dropout=(0, 0.9))
        if not config.levels or min(config.levels) < 2 or math.prod(config.levels) > 2**20:
            raise ValueError("--levels must each be at least 2, with a product of at most 2**20")
        self.config, self.codes, width = config, math.prod(config.levels), config.width
        rate = config.sample_rate
        mel = torchaudio.functional.melscale_fbanks(BINS, 50, rate / 2, MELS, rate, mel_scale="slaney")
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("mel", F.normalize(mel, 1, dim=0), persistent=False)
        self.register_buffer("cosines", torchaudio.functional.create_dct(config.cepstra, MELS, "ortho"), False)
        self.register_buffer("levels", torch.tensor(config.levels), persistent=False)
        blocks = (ConvNeXt(width, dropout=config.dropout) for _ in range(config.encoder_depth))
        self.encoder = nn.Sequential(nn.Linear(2 * MELS, width), *blocks, nn.LayerNorm(width))
        self.narrow = nn.Linear(width, len(config.levels), bias=False)
        self.spread = nn.BatchNorm1d(len(config.levels), affine=False)
        self.widen = nn.Sequential(nn.Linear(len(config.levels), width), nn.GELU(), nn.Linear(width, width))
        self.voices = nn.Embedding(len(config.speakers), 15)  # narrow, so that Muon leaves it to AdamW
        self.drift = nn.Parameter(torch.randn(15))  # how a voice moves as its frequencies are scaled
        self.conditions = nn.ModuleList(nn.Linear(15, width) for _ in range(min(config.voiced_depth, config.depth)))
        self.colour = nn.Linear(15, BINS)
        self.decoder = nn.ModuleList(ConvNeXt(width, dropout=config.dropout) for _ in range(config.depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * BINS))

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        return 1 / std

    def speaker_axes(self) -> dict[str, int]:
        return {"voices.weight": 0}

    def log_spectrum(self, wave: Tensor, hop: int = HOP) -> Tensor:
        """(B, 320 U) to log magnitudes (B, T, F). Another `hop` changes the tempo, and with it U."""
        return 0.5 * (power(stft(wave, self.window, hop)[:, : wave.shape[1] // hop // 2 * 2]) + FLOOR**2).log()

    def log_mel(self, log_spectrum: Tensor) -> Tensor:
        with fp32(log_spectrum):
            return 0.5 * ((2 * log_spectrum).exp() @ self.mel).log()

    def disguised(self, mel: Tensor) -> Tensor:
        """Shifts each example's bands. The target stays as it was, so units gain nothing by naming the speaker."""
        batch, bands = len(mel), torch.arange(MELS, device=mel.device)
        places = bands + self.config.warp_bands * (2 * torch.rand(batch, 1, 1, device=mel.device) - 1)
        with fp32(mel):
            return mel @ (1 - (places.clamp(0, MELS - 1) - bands[:, None]).abs()).relu()

    def stretched(self, log_spectrum: Tensor) -> tuple[Tensor, Tensor]:
        """Scales each example's frequencies, which makes many voices of few, and says how far, from -1 to 1."""
        stretch = 2 * torch.rand(len(log_spectrum), 1, 1, device=log_spectrum.device) - 1
        places = (torch.arange(BINS, device=stretch.device) * (1 + self.config.stretch) ** stretch).clamp(max=BINS - 1)
        below, above = (log_spectrum.take_along_dim(x.long(), 2) for x in (places.floor(), places.ceil()))
        return below.lerp(above, places.frac()), stretch

    def quantise(self, mel: Tensor) -> Tensor:
        """(B, T, MELS) to whole numbers (B, U, D), through which gradients pass straight."""
        mel = mel - (mel - mel.mean(2, keepdim=True)).mean(1, keepdim=True)  # less its average colour
        hidden = self.encoder((mel @ self.cosines @ self.cosines.T).reshape(len(mel), -1, 2 * MELS) / 2)
        with fp32(mel):
            # Unit normal values, mapped through their own distribution, fill all levels alike.
            places = torch.special.ndtr(self.spread(self.narrow(hidden.float()).mT).mT) * self.levels - 0.5
            return places + (places.round().clamp(min=0).minimum(self.levels - 1) - places).detach()

    def predict(self, digits: Tensor, speakers: Tensor, stretch: Tensor | float = 0.0) -> Tensor:
        """(B, U, D) and (B,) to log magnitudes (B, T, F)."""
        x = self.widen(((digits + 0.5) / self.levels - 0.5) * 4)
        voice = self.voices(speakers)[:, None] + stretch * self.drift
        shared = len(self.decoder) - len(self.conditions)
        for index, block in enumerate(self.decoder):
            x = block(x if index < shared else x + self.conditions[index - shared](voice))
        return self.head(x).float().view(len(x), -1, BINS) + self.colour(voice).float()

    def forward(self, wave: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The predicted and the true log magnitudes, and the units (B, U)."""
        tempo = (1 + self.config.tempo) ** (2 * torch.rand(()).item() - 1) if self.training else 1
        target = self.log_spectrum(wave, 8 * round(HOP * tempo / 8))  # few sizes, so that kernels are reused
        mel = self.log_mel(target)
        digits = self.quantise(self.disguised(mel) if self.training else mel)
        target, stretch = self.stretched(target) if self.training else (target, 0.0)
        return self.predict(digits, speakers, stretch), target, self.ids(digits)

    def place_values(self) -> Tensor:
        return self.levels.cumprod(0) // self.levels

    def ids(self, digits: Tensor) -> Tensor:
        return (digits.round().long() * self.place_values()).sum(-1)

    def encode(self, wave: Tensor) -> Tensor:
        """(B, 320 U) to (B, U)."""
        return self.ids(self.quantise(self.log_mel(self.log_spectrum(wave))))

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """(B, U) to (B, 320 U)."""
        digits = units[..., None] // self.place_values() % self.levels
        level = self.predict(digits.float(), units.new_full((len(units),), speaker))
        magnitude = F.pad(((2 * level).exp() - FLOOR**2).relu().sqrt(), (0, 0, 0, 1))
        angles = 2 * math.pi * torch.rand(magnitude.shape, generator=torch.Generator().manual_seed(0))
        start, samples = torch.polar(magnitude, angles.to(units.device)), units.shape[1] * self.unit_samples
        return griffin_lim(magnitude, start, self.window, HOP, samples, self.config.phase_iterations)

    def infer(self, wave: Tensor, speaker: int) -> Tensor:
        return self.decode(self.encode(wave), speaker)
