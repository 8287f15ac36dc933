"""A source-filter model for singing voice conversion that many voices can share.

For each frame, ConvNeXt blocks predict how the spectral envelope departs from the singer's long-term average, and the
envelope's aperiodicity. synthesiser.py sings them. The network never gets F0, so it cannot infer the singer from it.
All that belongs to one singer is in `singer_axes`, and the rest can be learned from other people.

voices.py describes the `Frames` input. `infer` also reads the source's spectral `envelope` (analysis.py).
Axes: B batch, T frames, P points of an envelope.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .analysis import split_envelope
from .layers import ConvNeXt, check_sizes, power, stft
from .synthesiser import Synthesiser, gate_by_voicing, point_frequencies, triangles, voiced_share
from .voices import HOP, Frames, VoiceConfig, Voices

IDENTITY_WIDTH = 64  # size of the vector that stands for a singer
# Multiplies the singer embeddings. They thus learn faster than the shared weights, as a new singer's must.
EMBEDDING_GAIN = 10.0
QUIETEST = 1e-4  # RMS below which all frames count as equally quiet; 60 dB under the normalised audio
POWER_FLOOR = 1e-7  # added to a power before its log; 50 dB under the normalised audio
RIDGE = 0.1  # penalty of the regression in `fit_head`, against features of about unit variance


@dataclass
class SingerConfig(VoiceConfig):
    """Settings of the singing model."""

    blend: float = 0.3  # default for --blend at inference: the weight, from 0 to 1, of kNN-VC matching to the singer
    width: int = 224  # number of channels in the ConvNeXt blocks
    depth: int = 6  # number of ConvNeXt blocks
    bottleneck: int = 192  # size of the linear bottleneck through which the content features pass
    points: int = 128  # number of frequency points in a spectral envelope
    dropout: float = 0.2  # probability that a dimension of the content features is dropped from an example
    contrast: float = 1.4  # at inference, scales the predicted formants, which regression leaves too flat
    consonants: float = 0.2  # at inference, the weight from 0 to 1 of the source's own envelope in unvoiced frames
    pure_fundamental: bool = False  # at inference, leave out the noise around and below F0, which drowns high notes
    # A fingerprint of the speech encoder's weights.
    content_digest: str = field(default="", metadata={"cmd": False})

    allows_bf16_content = True

    @property
    def envelope_points(self) -> int:
        return self.points


def log_level(loudness: Tensor) -> Tensor:
    """The level (..., 1) from which an envelope is measured, for frames of RMS `loudness` (...)."""
    return loudness.clamp(min=QUIETEST).log()[..., None]


def audibility(loudness: Tensor) -> Tensor:
    """A weight from 0 to 1 for frames of RMS `loudness`. Rests hold only the room, and count for little."""
    return (loudness / 0.03).clamp(max=1).sqrt()


@cache
def _synthesiser(rate: int, points: int, device: torch.device) -> Synthesiser:
    return Synthesiser(rate, HOP, points).to(device)


def synthesise(envelope: Tensor, log_aperiodicity: Tensor, frames: Frames, rate: int) -> Tensor:
    """The harmonic and the noise waveform (B, 2, T * HOP) of what `Singer` predicts. It has no weights."""
    envelopes = gate_by_voicing(split_envelope(envelope, log_aperiodicity.exp()), frames["voicing"])
    synthesiser = _synthesiser(rate, envelope.shape[-1], envelope.device)
    return synthesiser.synthesise(envelopes, frames["f0"], frames["phase"], frames["noise"])


@cache
def filterbank(bands: int, n_fft: int, rate: int, device: torch.device) -> Tensor:
    """A (bins, bands) mel-like filterbank, in which each band is a weighted mean."""
    return F.normalize(triangles(bands, n_fft, rate), p=1).T.to(device)


def log_bands(wave: Tensor, n_fft: int, bands: int, rate: int) -> Tensor:
    """(B, samples) to log magnitudes (B, frames, bands), which are 0 for white noise of unit power."""
    window = torch.hann_window(n_fft, device=wave.device) / (0.375 * n_fft) ** 0.5  # unit energy
    spectrum = stft(wave, window, min(n_fft // 2, HOP))
    band_power = power(spectrum) @ filterbank(bands, n_fft, rate, wave.device)
    return 0.5 * (band_power + POWER_FLOOR).log()


def spectral_loss(fake: Tensor, real: Tensor, rate: int) -> Tensor:
    """The multi-resolution spectral loss between waveforms (B, samples)."""
    errors = []
    for n_fft, bands in ((512, 32), (2048, 200)):  # one resolves time, and the other harmonics
        errors.append(F.l1_loss(log_bands(fake, n_fft, bands, rate), log_bands(real, n_fft, bands, rate)))
    return torch.stack(errors).mean()


class Singer(nn.Module):
    """Synthesises a singer's voice from frame-level features, as filtered pulses plus filtered noise."""

    hop = HOP
    chunk_seconds = 12.0  # length of the chunks that inference feeds the model
    base_model = "pretrained/svc"  # the weights from which training starts, if the settings fit them

    timbres: Tensor  # each singer's mean envelope, relative to the frame's level, (singers, P)

    def __init__(self, config: SingerConfig) -> None:
        super().__init__()
        check_sizes(config, width=(1, 4096), depth=(1, 128), bottleneck=(1, 4096), points=(4, 256), dropout=(0, 0.9))
        check_sizes(config, contrast=(0.5, 3), consonants=(0, 1))
        self.config = config
        self.voices = Voices(config)
        width = config.width
        singers = len(config.singers)

        # A singer is described by their timbre, and by an embedding for what that leaves open. A new one's is zero.
        self.register_buffer("timbres", torch.zeros(singers, config.points))
        self.embeddings = nn.Parameter(torch.zeros(singers, 1, IDENTITY_WIDTH))
        self.describe_timbre = nn.Linear(config.points, IDENTITY_WIDTH)
        self.modulation = nn.Linear(IDENTITY_WIDTH, config.depth * 2 * width)  # a scale and a shift for each block
        nn.init.normal_(self.modulation.weight, std=0.01)

        self.narrow = nn.Linear(config.content_width, config.bottleneck)
        self.widen = nn.Linear(config.bottleneck, width)
        self.levels = nn.Linear(2, width)  # embeds loudness and voicing
        self.blocks = nn.ModuleList(ConvNeXt(width) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2 * config.points)
        nn.init.normal_(self.head.weight, std=0.002)

    def singer_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per singer, with the axis of those slices."""
        return {"timbres": 0, "embeddings": 0, "voices.kept": 0, "voices.median_f0": 0}

    def fit_timbre(self, singer: int, phrases: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Stores a singer's mean envelope, from each phrase's envelope (T, P) and loudness (T,)."""
        sums = []
        total_weight = 1e-6
        for envelope, loudness in phrases:
            weights = audibility(loudness)
            sums.append(weights @ (envelope - log_level(loudness)))
            total_weight += weights.sum().item()
        self.timbres[singer] = torch.stack(sums).sum(0) / total_weight

    @torch.no_grad()
    def fit_head(self, frames: Frames, envelope: Tensor, aperiodicity: Tensor) -> None:
        """Corrects the last layer by ridge regression, towards a singer's true envelope and aperiodicity (T, P)."""
        inputs = F.pad(self._hidden(frames), (0, 1), value=1).flatten(0, 1)  # (B * T, width + 1), with a bias
        predicted, log_aperiodicity = self(frames)
        # Logits are clamped, since the analysis gives exactly 1 wherever there are no harmonics.
        true_logit, logit = (share.clamp(1e-4, 0.95).logit() / 2 for share in (aperiodicity, log_aperiodicity.exp()))
        audible = audibility(frames["loudness"]).flatten()
        voiced = audible * voiced_share(frames["voicing"]).flatten()
        penalty = RIDGE * torch.eye(inputs.shape[1], device=inputs.device)
        penalty[-1, -1] = RIDGE / 10  # the bias is nearly free

        corrections = []
        for errors, weights in ((envelope - predicted, audible), (true_logit - logit, voiced)):
            weighted = inputs.T * (weights / weights.sum())
            corrections.append(torch.linalg.solve(weighted @ inputs + penalty, weighted @ errors.flatten(0, 1)))
        correction = torch.cat(corrections, 1)  # (width + 1, 2 * P)
        self.head.weight.add_(correction[:-1].T)
        self.head.bias.add_(correction[-1])

    def _hidden(self, frames: Frames) -> Tensor:
        """The features (B, T, width) that the last layer reads."""
        level = log_level(frames["loudness"])
        timbre = self.timbres[frames["singer"], None]  # (B, 1, P)
        # The constants bring the inputs near unit scale.
        identity = self.describe_timbre(timbre / 4) + EMBEDDING_GAIN * self.embeddings[frames["singer"]]
        levels = torch.cat([(level + 3) / 1.5, 2 * frames["voicing"][..., None] - 1], -1)

        content = self.voices(frames["content"])  # standardised
        content = F.dropout1d(content.mT, self.config.dropout, self.training).mT
        x = self.widen(self.narrow(content)) + self.levels(levels)
        modulations = self.modulation(identity).chunk(len(self.blocks), -1)
        for block, modulation in zip(self.blocks, modulations, strict=True):
            scale, shift = modulation.chunk(2, -1)
            x = block(torch.addcmul(shift, x, 1 + scale))
        return self.norm(x)

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Predicts the spectral envelope as a log magnitude, and the log of its aperiodicity, each (B, T, P)."""
        departure, noise_logit = self.head(self._hidden(frames)).float().chunk(2, -1)
        average = log_level(frames["loudness"]) + self.timbres[frames["singer"], None]
        return average + departure, F.logsigmoid(2 * noise_logit)

    def infer(self, frames: Frames) -> Tensor:
        """Returns three waveforms as (B, 3, T * HOP): the voice, its harmonic part and its noise part."""
        envelope, log_aperiodicity = self(frames)
        average = log_level(frames["loudness"]) + self.timbres[frames["singer"], None]
        envelope = average + self.config.contrast * (envelope - average)

        # Breaths and unvoiced consonants say little about the singer, and much about the words.
        source_share = self.config.consonants * (1 - voiced_share(frames["voicing"]))
        envelope = envelope.lerp(frames["envelope"], source_share[..., None])

        if self.config.pure_fundamental:
            # The network does not know F0. Of a formant below the note, only the noise would be heard.
            hertz = point_frequencies(self.config.points, self.config.sample_rate).to(envelope.device)
            log_aperiodicity = log_aperiodicity.masked_fill(hertz < 1.5 * frames["f0"][..., None], -math.inf)

        parts = synthesise(envelope, log_aperiodicity, frames, self.config.sample_rate)
        return torch.cat([parts.sum(1, keepdim=True), parts], 1)
