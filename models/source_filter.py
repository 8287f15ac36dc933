"""A small source-filter model for singing voice conversion, in the style of DDSP. It was release 0.1's `small`.

ConvNeXt blocks predict two spectral envelopes. One filters a pulse train at F0, and the other filters white noise.
The network itself never gets F0, so it cannot infer the singer from the pitch. voices.py describes the `Frames` input.

Axes: B batch, T frames, P points of an envelope.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes
from .synthesiser import Synthesiser, gate_by_voicing
from .voices import HOP, Frames, VoiceConfig, Voices

FFT = 2 * HOP  # n_fft of the STFT in which the filters are applied


@dataclass
class SourceFilterConfig(VoiceConfig):
    """Settings of the source-filter singing model."""

    blend: float = 0.5  # default for --blend at inference: the weight, from 0 to 1, of kNN-VC matching to the singer
    width: int = 128  # number of channels in the ConvNeXt blocks
    depth: int = 3  # number of ConvNeXt blocks
    bottleneck: int = 64  # size of the linear bottleneck through which the content features pass
    points: int = 80  # number of frequency points in each predicted spectral envelope
    dropout: float = 0.2  # dropout probability on the content features


class SourceFilter(Synthesiser):
    """Synthesises a singer's voice from frame-level features, as filtered pulses plus filtered noise."""

    hop = HOP
    chunk_seconds = 12.0  # length of the chunks that inference feeds the model

    tilt: Tensor  # a fixed offset to the harmonic and the noise envelope, (2 * P,)

    def __init__(self, config: SourceFilterConfig) -> None:
        check_sizes(config, width=(1, 4096), depth=(1, 128), bottleneck=(1, 4096), points=(4, 256), dropout=(0, 0.9))
        voices = Voices(config)  # checks the sample rate
        super().__init__(config.sample_rate, HOP, config.points)
        self.config = config
        self.voices = voices
        width = config.width
        singers = len(config.singers)

        # Training starts from the spectral tilt of a typical voice, with the noise below the harmonics.
        harmonic_tilt = torch.linspace(2.5, -4.5, config.points)
        self.register_buffer("tilt", torch.cat([harmonic_tilt, harmonic_tilt - 2]), persistent=False)

        self.narrow = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(config.content_width, config.bottleneck))
        self.widen = nn.Linear(config.bottleneck, width)
        self.levels = nn.Linear(2, width)  # embeds loudness and voicing
        self.blocks = nn.ModuleList(ConvNeXt(width) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2 * config.points)
        nn.init.zeros_(self.head.weight)

        # Each singer has an embedding for every block's input (`shifts`), and an offset to the envelopes (`colours`).
        self.shifts = nn.Parameter(0.5 * torch.randn(singers, config.depth, 1, width))
        self.colours = nn.Parameter(torch.zeros(singers, 1, 2 * config.points))

    def singer_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per singer, with the axis of those slices."""
        return {"shifts": 0, "colours": 0, "voices.kept": 0, "voices.median_f0": 0}

    def envelopes(self, frames: Frames) -> Tensor:
        """Predicts the spectral envelopes of the harmonics and of the noise, as log magnitudes (B, T, 2, P)."""
        singer = frames["singer"]
        log_loudness = frames["loudness"].clamp(min=1e-7).log()[..., None]
        # The constants bring both inputs near unit scale.
        scaled_loudness = (log_loudness.clamp(min=-8) + 3) / 1.5
        scaled_voicing = 2 * frames["voicing"][..., None] - 1

        content = self.voices(frames["content"])  # standardised
        x = self.widen(self.narrow(content))
        x = x + self.levels(torch.cat([scaled_loudness, scaled_voicing], -1))
        for block, singer_embedding in zip(self.blocks, self.shifts[singer].unbind(1), strict=True):
            x = block(x + singer_embedding)

        envelopes = self.head(self.norm(x)).float() + self.colours[singer] + self.tilt + log_loudness
        return envelopes.unflatten(-1, (2, -1))

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Returns the envelopes (B, T, 2, P), and the harmonic and the noise waveform as (B, 2, T * HOP)."""
        envelopes = self.envelopes(frames)
        return envelopes, self.synthesise(envelopes, frames["f0"], frames["phase"], frames["noise"])

    def infer(self, frames: Frames) -> Tensor:
        """Returns three waveforms as (B, 3, T * HOP): the voice, its harmonic part and its noise part."""
        envelopes = gate_by_voicing(self.envelopes(frames), frames["voicing"])
        parts = self.synthesise(envelopes, frames["f0"], frames["phase"], frames["noise"])
        voice = parts.sum(1, keepdim=True)
        return torch.cat([voice, parts], 1)
