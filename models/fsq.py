"""The layers of a small model of discrete speech units: finite scalar quantisation (FSQ) in an autoencoder of frames.

The encoder turns 100 frames a second into 50 units. A non-autoregressive decoder turns the units and a speaker
embedding back into frames. `digits` are the quantised values of a unit's dimensions. Read as one mixed-radix number,
they are the unit's id. pitched_units.py adds the analysis and the synthesis around these layers.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, D quantised dimensions.
"""

import math
from dataclasses import dataclass, field
from functools import cache

import torch
import torchaudio
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, triangular_weights

HOP = 160  # samples between frames
BANDS = 80  # number of frequency bands in the encoder's input
_SPEAKER_WIDTH = 15  # size of a speaker embedding: narrow enough that Muon leaves the table to AdamW


@dataclass
class FsqUnitsConfig:
    """Settings of the FSQ model of speech units."""

    sample_rate: int = 16000  # sample rate of the model in Hz; audio is resampled to it
    width: int = 160  # number of channels in the encoder and the decoder
    depth: int = 4  # number of ConvNeXt blocks in the decoder
    # Number of final decoder blocks that get the speaker embedding; with more, units can differ between speakers.
    voiced_depth: int = 1
    encoder_depth: int = 2  # number of ConvNeXt blocks in the encoder
    levels: tuple[int, ...] = (5, 5, 5, 4)  # FSQ levels of each latent dimension; their product is the codebook size
    warp_bands: float = 5.0  # largest random shift of the encoder's input in training, in frequency bands
    tempo: float = 0.15  # largest random change of a training batch's tempo, as a fraction
    stretch: float = 0.12  # largest random frequency warping of the decoder's target in training, as a fraction
    dropout: float = 0.2  # dropout probability in the ConvNeXt blocks
    cepstra: int = 16  # cepstral coefficients, out of 80, that the encoder gets; more leak pitch into the units
    phase_iterations: int = 48  # Griffin-Lim iterations; only the spectrogram model of release 0.1 uses them
    # Names of the training speakers, in the order of their embeddings.
    speakers: tuple[str, ...] = field(default=("speaker",), metadata={"cmd": False})


def uniform_per_example(frames: Tensor) -> Tensor:
    """A random number from -1 to 1 for each example of (B, T, any), as (B, 1, 1)."""
    return 2 * torch.rand(len(frames), 1, 1, device=frames.device) - 1


class FsqAutoencoder(nn.Module):
    """An encoder of frames with `inputs` values, FSQ, and a speaker-conditioned decoder of frames with `outputs`."""

    unit_samples = 2 * HOP  # samples of audio per unit
    margin = 0  # samples of context that a training example needs on each side
    chunk_seconds = 20.0  # length of the chunks that inference feeds the model

    levels: Tensor  # the number of FSQ levels in each dimension, (D,)

    def __init__(self, config: FsqUnitsConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(8000, 24000),
            width=(1, 4096),
            depth=(1, 128),
            phase_iterations=(0, 1000),
            voiced_depth=(0, 128),
            encoder_depth=(0, 128),
            cepstra=(1, BANDS),
            tempo=(0, 0.5),
            stretch=(0, 0.5),
            dropout=(0, 0.9),
        )
        if not config.levels or min(config.levels) < 2 or math.prod(config.levels) > 2**20:
            raise ValueError("--levels must each be at least 2, with a product of at most 2**20")
        self.config = config
        self.codes = math.prod(config.levels)  # the codebook size
        width = config.width
        dimensions = len(config.levels)
        self.register_buffer("levels", torch.tensor(config.levels), persistent=False)

        self.encoder = nn.Sequential(nn.Linear(2 * inputs, width))
        for _ in range(config.encoder_depth):
            self.encoder.append(ConvNeXt(width, dropout=config.dropout))
        self.encoder.append(nn.LayerNorm(width))

        # The bottleneck: a projection down, standardisation ahead of the quantiser, and a projection up.
        self.narrow = nn.Linear(width, dimensions, bias=False)
        self.spread = nn.BatchNorm1d(dimensions, affine=False)
        self.widen = nn.Sequential(nn.Linear(dimensions, width), nn.GELU(), nn.Linear(width, width))

        # Speaker conditioning.
        self.voices = nn.Embedding(len(config.speakers), _SPEAKER_WIDTH)
        self.drift = nn.Parameter(torch.randn(_SPEAKER_WIDTH))  # how frequency warping moves a speaker embedding
        conditioned_blocks = min(config.voiced_depth, config.depth)
        self.conditions = nn.ModuleList(nn.Linear(_SPEAKER_WIDTH, width) for _ in range(conditioned_blocks))
        self.colour = nn.Linear(_SPEAKER_WIDTH, outputs)  # the speaker's constant offset to each output

        self.decoder = nn.ModuleList(ConvNeXt(width, dropout=config.dropout) for _ in range(config.depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * outputs))  # two frames per unit

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        """Returns the gain that brings a recording to the level that the model expects, which is unit RMS."""
        return 1 / std

    def speaker_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per speaker, with the axis of those slices."""
        return {"voices.weight": 0}

    def random_tempo(self) -> float:
        """A factor by which to change the tempo of a training batch."""
        return (1 + self.config.tempo) ** (2 * torch.rand(()).item() - 1)

    def shift_bands(self, spectra: Tensor) -> Tensor:
        """Augments the encoder's input (B, T, BANDS) with a random shift along frequency for each example.

        The decoder's target is not shifted, so the units gain nothing by encoding who is speaking.
        """
        positions = torch.arange(BANDS, device=spectra.device) + self.config.warp_bands * uniform_per_example(spectra)
        with fp32(spectra):
            return spectra @ triangular_weights(positions.clamp(0, BANDS - 1), BANDS)

    def to_digits(self, frames: Tensor) -> Tensor:
        """Encodes frames (B, T, inputs) and applies FSQ. Returns digits (B, U, D), as floats."""
        frame_pairs = frames.reshape(len(frames), -1, 2 * frames.shape[2])  # (B, U, 2 * inputs)
        hidden = self.encoder(frame_pairs)

        with fp32(frames):
            latents = self.spread(self.narrow(hidden.float()).mT).mT  # (B, U, D), near a standard normal
            # Bounding them with the normal CDF, where the FSQ paper has tanh, uses all levels equally often.
            bounded = torch.special.ndtr(latents) * self.levels - 0.5
            rounded = bounded.round().clamp(min=0).minimum(self.levels - 1)
            return bounded + (rounded - bounded).detach()  # the straight-through estimator

    def predict(self, digits: Tensor, speakers: Tensor, stretch: Tensor | float = 0.0) -> Tensor:
        """Decodes digits (B, U, D) and speaker indices (B,) to frames (B, T, outputs).

        `stretch` is the amount of frequency warping in the target, from -1 to 1.
        """
        centred = ((digits + 0.5) / self.levels - 0.5) * 4  # between -2 and 2
        x = self.widen(centred)
        speaker_embedding = self.voices(speakers)[:, None] + stretch * self.drift

        first_conditioned = len(self.decoder) - len(self.conditions)
        for index, block in enumerate(self.decoder):
            if index >= first_conditioned:
                x = x + self.conditions[index - first_conditioned](speaker_embedding)
            x = block(x)

        frames = self.head(x).float().view(len(x), -1, self.colour.out_features)
        return frames + self.colour(speaker_embedding).float()

    def place_values(self) -> Tensor:
        """Returns what one step in each dimension adds to a unit's id, (D,)."""
        return self.levels.cumprod(0) // self.levels

    def ids(self, digits: Tensor) -> Tensor:
        """Combines digits (B, U, D) into unit ids (B, U)."""
        return (digits.round().long() * self.place_values()).sum(-1)

    def digits(self, ids: Tensor) -> Tensor:
        """Splits unit ids (B, U) into digits (B, U, D), as floats."""
        return (ids[..., None] // self.place_values() % self.levels).float()

    def code_vectors(self, ids: Tensor) -> Tensor:
        """The vectors (..., D) that unit ids stand for, between -0.5 and 0.5."""
        return (self.digits(ids) + 0.5) / self.levels - 0.5


@cache
def _liftered_dct(bands: int, device: torch.device) -> Tensor:
    """The (bands, 24) matrix from log bands to cepstra, with a lifter that plays down level and spectral tilt."""
    dct = torchaudio.functional.create_dct(24, bands, "ortho")
    return (dct * torch.arange(24).clamp(1, 12) / 12).to(device)


def cepstral_distances(error: Tensor) -> tuple[Tensor, Tensor]:
    """The mean absolute errors of the formants and of their movement, from the error (B, T, bands) of log spectra."""
    cepstral_error = error @ _liftered_dct(error.shape[-1], error.device)
    delta_error = cepstral_error[:, 3:] - cepstral_error[:, :-3]  # empty for a single unit
    formant_distance = cepstral_error.abs().mean()
    movement_distance = delta_error.abs().mean() if delta_error.numel() else error.new_zeros(())
    return formant_distance, movement_distance
