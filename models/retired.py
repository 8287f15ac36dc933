"""The default networks of release 0.1, with their losses and settings. Only a stored run or model reaches them.

Axes: B batch, T frames, P points of an envelope, F frequency bins, U units, D quantised dimensions.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from . import fsq, singer
from .layers import ConvNeXt, check_sizes, fp32, griffin_lim, power, slice_segments, stft
from .synthesiser import Synthesiser, gate_by_voicing, triangles
from .voices import HOP, Frames, VoiceConfig, Voices

FFT = 480  # n_fft and window length of `FsqUnits`, in samples
BINS = FFT // 2 + 1
MELS = fsq.BANDS
FLOOR = 0.1  # its smallest STFT magnitude, for audio at unit RMS, so that no bits are spent on faint noise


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
    """A singing model in the style of DDSP. It predicts one envelope for a pulse train at F0, and one for noise."""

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


def source_filter_losses(model: nn.Module, batch: Frames, args: Any) -> tuple[dict[str, Tensor], Tensor]:
    """A spectral loss on the waveform and one on the envelopes, and the segment for the discriminator."""
    rate = args.model.sample_rate
    envelopes, harmonic_and_noise = model(batch)
    fake = harmonic_and_noise.sum(1)
    losses = {"loss_spectrum": args.mel_weight * singer.spectral_loss(fake, batch["wave"], rate)}

    # The waveform tests an envelope only at this note's harmonics. Other pitches need what lies between them too.
    points_to_bins = triangles(args.model.points, 2 * HOP, rate).to(fake.device)
    bin_power = (2 * envelopes @ points_to_bins).exp().sum(2)
    predicted = 0.5 * (bin_power @ singer.filterbank(24, 2 * HOP, rate, fake.device) + singer.POWER_FLOOR).log()
    target = singer.log_bands(batch["wave"], 2 * HOP, 24, rate)[:, :-1]
    losses["loss_envelope"] = args.envelope_weight * F.l1_loss(predicted, target)
    return losses, slice_segments(fake, batch["segment_start"] * HOP, args.judged_frames * HOP)


class FsqUnits(fsq.FsqAutoencoder):
    """An FSQ autoencoder of spectrograms, which has no model of pitch. Griffin-Lim turns them into audio."""

    window: Tensor  # the STFT window, (FFT,)
    mel: Tensor  # the mel filterbank, (F, MELS)
    cosines: Tensor  # the DCT basis of the cepstral coefficients that are kept, (MELS, cepstra)

    def __init__(self, config: fsq.FsqUnitsConfig) -> None:
        super().__init__(config, inputs=MELS, outputs=BINS)
        rate = config.sample_rate
        filterbank = torchaudio.functional.melscale_fbanks(
            BINS, f_min=50, f_max=rate / 2, n_mels=MELS, sample_rate=rate, mel_scale="slaney"
        )
        dct = torchaudio.functional.create_dct(config.cepstra, MELS, norm="ortho")
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("mel", F.normalize(filterbank, p=1, dim=0), persistent=False)
        self.register_buffer("cosines", dct, persistent=False)

    def log_spectrum(self, wave: Tensor, hop: int = fsq.HOP) -> Tensor:
        """Maps (B, 320 * U) to log magnitudes (B, T, F). Another `hop` changes the tempo, and with it T and U."""
        frames = wave.shape[1] // hop // 2 * 2  # an even number, since a unit spans two frames
        spectrum = stft(wave, self.window, hop)[:, :frames]
        return 0.5 * (power(spectrum) + FLOOR**2).log()

    def log_mel(self, log_spectrum: Tensor) -> Tensor:
        """Maps log magnitudes (B, T, F) to log mel magnitudes (B, T, MELS), by averaging the power in each band."""
        with fp32(log_spectrum):
            mel_power = (2 * log_spectrum).exp() @ self.mel
            return 0.5 * mel_power.log()

    def stretched(self, log_spectrum: Tensor) -> tuple[Tensor, Tensor]:
        """Augments the decoder's target (B, T, F) with random frequency warping, which makes many voices out of few.

        Returns the warped spectrogram, and each example's amount of warping (B, 1, 1), from -1 to 1.
        """
        amount = fsq.uniform_per_example(log_spectrum)
        factor = (1 + self.config.stretch) ** amount
        positions = (torch.arange(BINS, device=amount.device) * factor).clamp(max=BINS - 1)  # (B, 1, F)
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

        Returns the errors of the log spectrum (B, T, F) and the log mel spectrum (B, T, MELS), and the unit ids (B, U).
        """
        hop = fsq.HOP
        if self.training:
            # A multiple of 8 gives few shapes, so that kernels are reused.
            hop = 8 * round(fsq.HOP * self.random_tempo() / 8)
            if len(wave) == 1:  # batch norm needs two units
                hop = min(hop, wave.shape[1] // 4)
        target = self.log_spectrum(wave, hop)

        mel = self.log_mel(target)
        if self.training:
            mel = self.shift_bands(mel)
        digits = self.quantise(mel)

        warp_amount: Tensor | float = 0.0
        if self.training:
            target, warp_amount = self.stretched(target)
        predicted = self.predict(digits, speakers, warp_amount)
        return predicted - target, self.log_mel(predicted) - self.log_mel(target), self.ids(digits)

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
        return griffin_lim(magnitude, start, self.window, fsq.HOP, samples, self.config.phase_iterations)


def fsq_example(item: Any, rng: np.random.Generator | None, samples: int, frames: Any, args: Any) -> dict[str, Any]:
    """A random crop of whole units. Without `rng` it begins at the start."""
    clip = item.parts["audio"]
    samples += -samples % FsqUnits.unit_samples
    start = clip.random_start(samples, rng) if rng else 0
    wave = clip.read(start, samples)[0] * FsqUnits.input_gain(clip.std, clip.peak)
    return {"wave": wave, "speaker": args.model.speakers.index(item.group)}


def fsq_losses(model: nn.Module, batch: dict[str, Tensor], args: Any) -> tuple[dict[str, Tensor], Tensor]:
    """L1 errors of the log spectrum, the log mel spectrum, the cepstra and their deltas, and the unit ids."""
    error, mel_error, ids = model(batch["wave"], batch["speaker"])
    bin_weights = 1 / (torch.linspace(0, 8, BINS, device=error.device) + 1)  # low bins carry the words
    formants, movement = fsq.cepstral_distances(mel_error)
    losses = {
        "loss_linear": (error.abs() * bin_weights).mean() / bin_weights.mean(),
        "loss_mel": mel_error.abs().mean(),
        "loss_formants": 4 * formants,
        "loss_movement": 3 * movement,
    }
    return losses, ids


# For each task, the fields of its script's `Args` in which the retired network differs from the first preset.
PRESETS: dict[str, dict[str, Any]] = {
    "svc": {
        "network": SourceFilter,
        "model": SourceFilterConfig(),
        "objective": source_filter_losses,
        "mel_weight": 45.0,
        "strangers": 0,
        "speeds": (0.8, 1.25),
        "swap_share": 0.5,
        "best_by": "mel_distance",
        "stop_after": 0,
        "max_steps": 6000,
        "batch_size": 8,
        "segment_seconds": 64 * HOP / 44100,
        "weight_decay": 0.2,
        "eval_every": 500,
    },
    "vqvae": {
        "network": FsqUnits,
        "model": fsq.FsqUnitsConfig(),
        "objective": fsq_losses,
        "make_example": fsq_example,
        "learning_rate": 3e-3,
    },
}
