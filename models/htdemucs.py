"""Hybrid Transformer Demucs (Rouard, Massa and Défossez, 2022) for music source separation.

Two U-Nets, one on the spectrogram and one on the waveform, meet in a cross-domain transformer. The attributes have the
names of the authors' checkpoints, so those load as they are.

Axes: B batch, S sources, C channels, F frequency bins, T frames. Both branches keep their features as (B, F, T, C),
with F = 1 in the waveform branch, because convolutions are fastest with the channels last.
"""

from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .htdemucs_parts import HEADS, LEVELS, CrossTransformer, DecoderLevel, EncoderLevel, pointwise
from .layers import check_sizes, fp32

FFT = 4096  # n_fft and window length, in samples
HOP = FFT // 4  # STFT hop length, in samples
BINS = FFT // 2  # the Nyquist bin is dropped
_PADDING = 3 * HOP // 2  # on each side of the waveform, so that frame t is centred on the t-th hop
_EMBEDDING_GAIN = 2.0  # multiplies the frequency embedding: Demucs' freq_emb of 0.2 times its emb_scale of 10


@dataclass
class HTDemucsConfig:
    """Settings of Hybrid Transformer Demucs. The defaults are those of the released htdemucs."""

    sample_rate: int = 44100  # sample rate of the model in Hz; audio is resampled to it
    audio_channels: int = 2  # number of audio channels that the model reads and writes
    width: int = 48  # channels of the first encoder level, doubled by each later one
    # width of the transformer, a multiple of 8; 0 uses the last encoder level's, with no projections in between
    transformer_width: int = 512
    depth: int = 5  # transformer layers in each branch, which alternate between self-attention and cross-attention
    dropout: float = 0.02  # dropout probability in the transformer
    # Samples in a training example, and so in an inference chunk: the network knows only the length that it trained at.
    chunk_samples: int = field(default=343_980, metadata={"cmd": False})
    # Names of the sources that the model outputs, in order.
    sources: tuple[str, ...] = field(default=("drums", "bass", "other", "vocals"), metadata={"cmd": False})


def _standardise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Standardises each example of (B, F, T, C). Returns it with its mean and standard deviation, each (B, 1, 1, 1)."""
    std, mean = torch.std_mean(x, (1, 2, 3), keepdim=True)
    return (x - mean) / (std + 1e-5), mean, std


def _smooth_embedding(bins: int, width: int) -> nn.Embedding:
    """Builds an embedding whose rows start as a normalised random walk, so that neighbouring bins are alike."""
    steps = torch.arange(1, bins + 1)[:, None]
    walk = torch.randn(bins, width).cumsum(0) / steps.sqrt()
    return nn.Embedding.from_pretrained(0.1 * walk, freeze=False)


@torch.no_grad()
def _rescale(layer: nn.Module) -> None:
    """Demucs' initialisation: moves the deviation of a convolution's weights half-way to 0.1, on a log scale."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d):
        factor = (0.1 / layer.weight.std()).sqrt()
        for parameter in layer.parameters():
            parameter.mul_(factor)


class HTDemucs(nn.Module):
    """Hybrid Transformer Demucs, from (B, C, samples) to (B, S, C, samples)."""

    fixed_length = True  # `infer` should never be given more than `chunk_seconds`
    linear_outputs = True  # adding two sources' slices of the `source_axes` tensors adds their stems

    window: Tensor  # the STFT window, (FFT,)

    def __init__(self, config: HTDemucsConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(8000, 192_000),
            audio_channels=(1, 8),
            width=(1, 256),
            transformer_width=(0, 4096),
            depth=(1, 64),
            dropout=(0, 0.9),
            chunk_samples=(1, 2**22),
        )
        if config.transformer_width % HEADS:
            raise ValueError(f"--transformer_width must be a multiple of {HEADS}")
        self.config = config
        self.audio_channels = config.audio_channels
        self.chunk_seconds = max(config.chunk_samples, FFT) / config.sample_rate
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)

        widths = [config.width * 2**level for level in range(LEVELS)]
        stem_channels = len(config.sources) * config.audio_channels
        # The spectral branch has a real and an imaginary part for each channel. A "t" marks the waveform branch.
        self.encoder = self._encoder([2 * config.audio_channels, *widths], spectral=True)
        self.decoder = self._decoder([2 * stem_channels, *widths], spectral=True)
        self.tencoder = self._encoder([config.audio_channels, *widths], spectral=False)
        self.tdecoder = self._decoder([stem_channels, *widths], spectral=False)
        self.freq_emb = nn.ModuleDict({"embedding": _smooth_embedding(BINS // 4, config.width)})
        self.apply(_rescale)

        if config.transformer_width:
            self.channel_upsampler = nn.Conv1d(widths[-1], config.transformer_width, 1)
            self.channel_upsampler_t = nn.Conv1d(widths[-1], config.transformer_width, 1)
            self.channel_downsampler = nn.Conv1d(config.transformer_width, widths[-1], 1)
            self.channel_downsampler_t = nn.Conv1d(config.transformer_width, widths[-1], 1)
        self.crosstransformer = CrossTransformer(config.transformer_width or widths[-1], config.depth, config.dropout)

    @staticmethod
    def _encoder(channels: list[int], spectral: bool) -> nn.ModuleList:
        """Builds the levels from the outermost to the innermost."""
        return nn.ModuleList(EncoderLevel(channels[level], channels[level + 1], spectral) for level in range(LEVELS))

    @staticmethod
    def _decoder(channels: list[int], spectral: bool) -> nn.ModuleList:
        """Builds the levels from the innermost to the outermost."""
        levels = reversed(range(LEVELS))
        return nn.ModuleList(DecoderLevel(channels[level + 1], channels[level], spectral) for level in levels)

    def _spectrogram(self, wave: Tensor) -> Tensor:
        """The STFT of (B, C, samples), as (B, F, T, 2 * C): each channel's real and imaginary part."""
        to_whole_hop = -wave.shape[-1] % HOP
        padded = F.pad(wave, (_PADDING, _PADDING + to_whole_hop), "reflect")
        spectrum = torch.fft.rfft(padded.unfold(-1, FFT, HOP) * self.window, norm="ortho")  # (B, C, T, F + 1)
        return torch.view_as_real(spectrum[..., :BINS]).permute(0, 3, 2, 1, 4).flatten(3)

    def _waveform(self, spectrogram: Tensor, samples: int) -> Tensor:
        """The inverse STFT of (B, F, T, 2 * C), as (B, C, samples)."""
        spectrum = torch.view_as_complex(spectrogram.contiguous().unflatten(3, (-1, 2)))  # (B, F, T, C)
        frames = torch.fft.irfft(spectrum.permute(0, 2, 3, 1), FFT, norm="ortho").transpose(1, 2)  # (B, C, T, FFT)
        window = self.window / 1.5  # four overlapping squared Hann windows sum to 1.5

        # Overlap-add, one quarter of every frame at a time.
        batch, channels, num_frames, _ = frames.shape
        quarters = FFT // HOP
        hops = frames.new_zeros(batch, channels, num_frames + quarters - 1, HOP)
        for index in range(quarters):
            quarter = slice(index * HOP, (index + 1) * HOP)
            hops[:, :, index : index + num_frames].addcmul_(frames[..., quarter], window[quarter])
        return hops.flatten(2)[..., _PADDING : _PADDING + samples]

    def _bottleneck(self, spectral: Tensor, temporal: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the transformer on the innermost features of both branches."""
        if not self.config.transformer_width:
            return self.crosstransformer(spectral, temporal)
        spectral = pointwise(self.channel_upsampler, spectral)
        temporal = pointwise(self.channel_upsampler_t, temporal)
        spectral, temporal = self.crosstransformer(spectral, temporal)
        return pointwise(self.channel_downsampler, spectral), pointwise(self.channel_downsampler_t, temporal)

    def forward(self, wave: Tensor) -> Tensor:
        """Separates (B, C, samples) into sources (B, S, C, samples), at the length that it is given."""
        samples = wave.shape[-1]
        wave = F.pad(wave.float(), (0, max(0, FFT - samples)))  # to at least one STFT window
        with fp32(wave):
            spectral, spectral_mean, spectral_std = _standardise(self._spectrogram(wave))
            temporal, temporal_mean, temporal_std = _standardise(wave.mT.contiguous()[:, None])

        skips = []  # for each level: both branches' outputs, and the length of the waveform branch's input
        for level in range(LEVELS):
            length = temporal.shape[2]
            spectral = self.encoder[level](spectral)
            temporal = self.tencoder[level](temporal)
            if level == 0:
                embedding = cast(nn.Embedding, self.freq_emb["embedding"]).weight  # (F, C)
                spectral = spectral + (_EMBEDDING_GAIN * embedding[:, None]).to(spectral.dtype)
            skips.append((spectral, temporal, length))

        spectral, temporal = self._bottleneck(spectral, temporal)

        for level in range(LEVELS):
            spectral_skip, temporal_skip, length = skips.pop()
            spectral = self.decoder[level](spectral + spectral_skip)
            temporal = self.tdecoder[level](temporal + temporal_skip)[:, :, :length]
            if level < LEVELS - 1:
                spectral = F.gelu(spectral)
                temporal = F.gelu(temporal)

        with fp32(wave):
            spectral = torch.addcmul(spectral_mean, spectral.float(), spectral_std)
            temporal = torch.addcmul(temporal_mean, temporal.float(), temporal_std)
            stems = self._waveform(spectral, samples) + temporal[:, 0, :samples].mT  # (B, S * C, samples)
        return stems.unflatten(1, (-1, self.audio_channels))

    def infer(self, wave: Tensor) -> Tensor:
        """Separates chunks (B, C, samples) into (B, S, C, samples). Short ones are padded to the training length."""
        samples = wave.shape[-1]
        padded = F.pad(wave, (0, max(0, self.config.chunk_samples - samples)))
        batches = padded.split(1) if wave.is_cpu else [padded]  # on a CPU, a batch only takes more memory
        return torch.cat([self(batch)[..., :samples] for batch in batches])

    def source_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds an equal slice per source, with the axis of those slices."""
        axes = {}
        for decoder in ("decoder", "tdecoder"):
            axes[f"{decoder}.{LEVELS - 1}.conv_tr.weight"] = 1
            axes[f"{decoder}.{LEVELS - 1}.conv_tr.bias"] = 0
        return axes


@dataclass
class HTDemucsEnsembleConfig(HTDemucsConfig):
    """Settings of an ensemble, whose networks all have the same ones."""

    members: int = 4  # number of networks


class HTDemucsEnsemble(nn.Module):
    """Several HTDemucs whose stems are averaged, for inference only. In htdemucs_ft, each network gives one stem."""

    fixed_length = True  # `infer` should never be given more than `chunk_seconds`

    shares: Tensor  # each network's weight in each source's average, (members, S)

    def __init__(self, config: HTDemucsEnsembleConfig) -> None:
        super().__init__()
        check_sizes(config, members=(1, 64))
        members = [HTDemucs(config) for _ in range(config.members)]
        self.config = config
        self.audio_channels = config.audio_channels
        self.chunk_seconds = members[0].chunk_seconds
        self.members = nn.ModuleList(members)
        self.register_buffer("shares", torch.full((config.members, len(config.sources)), 1 / config.members))

    def infer(self, wave: Tensor) -> Tensor:
        """Separates chunks (B, C, samples) into sources (B, S, C, samples)."""
        stems = wave.new_zeros(len(wave), len(self.config.sources), *wave.shape[1:])
        for member, shares in zip(self.members, self.shares, strict=True):
            stems += shares[:, None, None] * cast(HTDemucs, member).infer(wave)
        return stems
