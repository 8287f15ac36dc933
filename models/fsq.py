"""A small model of discrete speech units: finite scalar quantisation (FSQ) and a non-autoregressive decoder.

The encoder turns a log mel spectrogram into 50 units a second. From the units and a speaker embedding, the decoder
predicts a magnitude spectrogram, and Griffin-Lim turns that into audio. `digits` are the quantised values of a unit's
dimensions. Read as one mixed-radix number, they are the unit's id.

`FsqAutoencoder` holds the layers, which pitched_units.py uses too. `FsqUnits` adds the spectrograms around them.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, F bins, D quantised dimensions.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, griffin_lim, power, stft, triangular_weights

FFT = 480  # n_fft and window length, in samples
HOP = 160  # STFT hop length, in samples
BINS = FFT // 2 + 1
MELS = 80  # number of mel bands
FLOOR = 0.1  # smallest STFT magnitude, for audio at unit RMS, so that no bits are spent on faint noise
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
    warp_bands: float = 5.0  # largest random shift of the encoder's mel input in training, in mel bands
    tempo: float = 0.15  # largest random change of a training batch's tempo, as a fraction
    stretch: float = 0.12  # largest random frequency warping of the decoder's target in training, as a fraction
    dropout: float = 0.2  # dropout probability in the ConvNeXt blocks
    cepstra: int = 16  # cepstral coefficients, out of 80, that the encoder gets; more leak pitch into the units
    phase_iterations: int = 48  # Griffin-Lim iterations that turn the decoded spectrogram into audio
    # Names of the training speakers, in the order of their embeddings.
    speakers: tuple[str, ...] = field(default=("speaker",), metadata={"cmd": False})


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
            cepstra=(1, MELS),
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


class FsqUnits(FsqAutoencoder):
    """An FSQ autoencoder of spectrograms, which has no model of pitch."""

    window: Tensor  # the STFT window, (FFT,)
    mel: Tensor  # the mel filterbank, (F, MELS)
    cosines: Tensor  # the DCT basis of the cepstral coefficients that are kept, (MELS, cepstra)

    def __init__(self, config: FsqUnitsConfig) -> None:
        super().__init__(config, inputs=MELS, outputs=BINS)
        rate = config.sample_rate
        filterbank = torchaudio.functional.melscale_fbanks(
            BINS, f_min=50, f_max=rate / 2, n_mels=MELS, sample_rate=rate, mel_scale="slaney"
        )
        dct = torchaudio.functional.create_dct(config.cepstra, MELS, norm="ortho")
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("mel", F.normalize(filterbank, p=1, dim=0), persistent=False)
        self.register_buffer("cosines", dct, persistent=False)

    def log_spectrum(self, wave: Tensor, hop: int = HOP) -> Tensor:
        """Maps (B, 320 * U) to log magnitudes (B, T, F). Another `hop` changes the tempo, and with it T and U."""
        frames = wave.shape[1] // hop // 2 * 2  # an even number, since a unit spans two frames
        spectrum = stft(wave, self.window, hop)[:, :frames]
        return 0.5 * (power(spectrum) + FLOOR**2).log()

    def log_mel(self, log_spectrum: Tensor) -> Tensor:
        """Maps log magnitudes (B, T, F) to log mel magnitudes (B, T, MELS), by averaging the power in each band."""
        with fp32(log_spectrum):
            mel_power = (2 * log_spectrum).exp() @ self.mel
            return 0.5 * mel_power.log()

    def disguised(self, mel: Tensor) -> Tensor:
        """Augments the encoder's input (B, T, MELS) with a random mel-band shift for each example.

        The decoder's target is not shifted, so the units gain nothing by encoding who is speaking.
        """
        shift = self.config.warp_bands * (2 * torch.rand(len(mel), 1, 1, device=mel.device) - 1)
        positions = (torch.arange(MELS, device=mel.device) + shift).clamp(0, MELS - 1)  # (B, 1, MELS)
        with fp32(mel):
            return mel @ triangular_weights(positions, MELS)

    def stretched(self, log_spectrum: Tensor) -> tuple[Tensor, Tensor]:
        """Augments the decoder's target (B, T, F) with random frequency warping, which makes many voices out of few.

        Returns the warped spectrogram, and each example's amount of warping (B, 1, 1), from -1 to 1.
        """
        device = log_spectrum.device
        amount = 2 * torch.rand(len(log_spectrum), 1, 1, device=device) - 1
        factor = (1 + self.config.stretch) ** amount
        positions = (torch.arange(BINS, device=device) * factor).clamp(max=BINS - 1)  # (B, 1, F)
        below = log_spectrum.take_along_dim(positions.floor().long(), 2)
        above = log_spectrum.take_along_dim(positions.ceil().long(), 2)
        return below.lerp(above, positions.frac()), amount

    def quantise(self, mel: Tensor) -> Tensor:
        """Encodes a log mel spectrogram (B, T, MELS) and applies FSQ. Returns digits (B, U, D), as floats."""
        # Remove the long-term spectral shape, which belongs to the speaker and the microphone, but not the loudness.
        spectral_shape = mel - mel.mean(2, keepdim=True)
        mel = mel - spectral_shape.mean(1, keepdim=True)
        # Liftering: the low cepstral coefficients hold the envelope, without the harmonics of F0.
        envelope = mel @ self.cosines @ self.cosines.T
        return self.to_digits(envelope / 2)

    def forward(self, wave: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Reconstructs the spectrogram of (B, samples) for speaker indices (B,), with augmentation in training mode.

        Returns the predicted and the target log magnitudes, each (B, T, F), and the unit ids (B, U).
        """
        hop = HOP
        if self.training:
            tempo = (1 + self.config.tempo) ** (2 * torch.rand(()).item() - 1)
            hop = 8 * round(HOP * tempo / 8)  # a multiple of 8 gives few shapes, so that kernels are reused
        target = self.log_spectrum(wave, hop)

        mel = self.log_mel(target)
        if self.training:
            mel = self.disguised(mel)
        digits = self.quantise(mel)

        warp_amount: Tensor | float = 0.0
        if self.training:
            target, warp_amount = self.stretched(target)
        return self.predict(digits, speakers, warp_amount), target, self.ids(digits)

    def encode(self, wave: Tensor) -> Tensor:
        """Encodes audio (B, 320 * U) to unit ids (B, U)."""
        mel = self.log_mel(self.log_spectrum(wave))
        return self.ids(self.quantise(mel))

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """Decodes unit ids (B, U) to audio (B, 320 * U) in the voice of the speaker with this index."""
        speakers = units.new_full((len(units),), speaker)
        log_magnitude = self.predict(self.digits(units), speakers)

        magnitude = ((2 * log_magnitude).exp() - FLOOR**2).relu().sqrt()  # without the floor of `log_spectrum`
        magnitude = F.pad(magnitude, (0, 0, 0, 1))  # a centred STFT has T + 1 frames
        # The initial phase is seeded, so that the same units always give the same audio.
        phase = 2 * math.pi * torch.rand(magnitude.shape, generator=torch.Generator().manual_seed(0))
        start = torch.polar(magnitude, phase.to(units.device))
        samples = units.shape[1] * self.unit_samples
        return griffin_lim(magnitude, start, self.window, HOP, samples, self.config.phase_iterations)

    def infer(self, wave: Tensor, speaker: int) -> Tensor:
        """Converts speech (B, 320 * U) to the voice of the speaker with this index, by way of its units."""
        return self.decode(self.encode(wave), speaker)
