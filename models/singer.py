"""A source-filter model for singing voice conversion that many voices can share.

For each frame, ConvNeXt blocks predict how the spectral envelope departs from the singer's long-term average, and the
envelope's aperiodicity. synthesiser.py sings them. The network never gets F0, so it cannot infer the singer from it.
All that belongs to one singer is in `singer_axes`, and the rest can be learned from other people.

voices.py describes the `Frames` input. `infer` also reads the source's `envelope` and `aperiodicity` (analysis.py).
Axes: B batch, T frames, P points of an envelope.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .analysis import split_envelope
from .layers import ConvNeXt, check_sizes
from .synthesiser import Synthesiser, gate_by_voicing, voiced_share
from .voices import HOP, Frames, VoiceConfig, Voices

IDENTITY_WIDTH = 64  # size of the vector that stands for a singer
# Multiplies the singer embeddings. They thus learn faster than the shared weights, as a new singer's must.
EMBEDDING_GAIN = 10.0
QUIETEST = 1e-4  # RMS below which all frames count as equally quiet; 60 dB under the normalised audio


@dataclass
class SingerConfig(VoiceConfig):
    """Settings of the singing model."""

    blend: float = 0.5  # default for --blend at inference: the weight, from 0 to 1, of kNN-VC matching to the singer
    width: int = 224  # number of channels in the ConvNeXt blocks
    depth: int = 6  # number of ConvNeXt blocks
    bottleneck: int = 192  # size of the linear bottleneck through which the content features pass
    points: int = 128  # number of frequency points in a spectral envelope
    dropout: float = 0.2  # probability that a dimension of the content features is dropped from an example
    contrast: float = 1.2  # at inference, scales the predicted formants, which regression leaves too flat
    consonants: float = 0.7  # at inference, the weight from 0 to 1 of the source's own envelope in unvoiced frames
    # A fingerprint of the speech encoder's weights.
    content_digest: str = field(default="", metadata={"cmd": False})


def log_level(loudness: Tensor) -> Tensor:
    """The level (..., 1) from which an envelope is measured, for frames of RMS `loudness` (...)."""
    return loudness.clamp(min=QUIETEST).log()[..., None]


class Singer(Synthesiser):
    """Synthesises a singer's voice from frame-level features, as filtered pulses plus filtered noise."""

    chunk_seconds = 12.0  # length of the chunks that inference feeds the model

    timbres: Tensor  # each singer's mean envelope, relative to the frame's level, (singers, P)

    def __init__(self, config: SingerConfig) -> None:
        check_sizes(config, width=(1, 4096), depth=(1, 128), bottleneck=(1, 4096), points=(4, 256), dropout=(0, 0.9))
        check_sizes(config, contrast=(0.5, 3), consonants=(0, 1))
        voices = Voices(config)  # checks the sample rate
        super().__init__(config.sample_rate, HOP, config.points)
        self.config = config
        self.voices = voices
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

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Predicts the spectral envelope as a log magnitude, and the log of its aperiodicity, each (B, T, P)."""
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

        departure, noise_logit = self.head(self.norm(x)).float().chunk(2, -1)
        return level + timbre + departure, F.logsigmoid(2 * noise_logit)

    def sing(self, envelope: Tensor, aperiodicity: Tensor, frames: Frames) -> Tensor:
        """The harmonic and the noise waveform (B, 2, T * HOP) of an envelope and its aperiodicity, each (B, T, P)."""
        envelopes = gate_by_voicing(split_envelope(envelope, aperiodicity), frames["voicing"])
        return self.synthesise(envelopes, frames["f0"], frames["phase"], frames["noise"])

    def infer(self, frames: Frames) -> Tensor:
        """Returns three waveforms as (B, 3, T * HOP): the voice, its harmonic part and its noise part."""
        envelope, log_aperiodicity = self(frames)
        average = log_level(frames["loudness"]) + self.timbres[frames["singer"], None]
        envelope = average + self.config.contrast * (envelope - average)

        # Breaths and unvoiced consonants say little about the singer, and much about the words.
        source_share = self.config.consonants * (1 - voiced_share(frames["voicing"]))
        envelope = envelope.lerp(frames["envelope"], source_share[..., None])

        parts = self.sing(envelope, log_aperiodicity.exp(), frames)
        return torch.cat([parts.sum(1, keepdim=True), parts], 1)
