"""A small model of discrete speech units whose decoder predicts pitch, and drives a source-filter synthesiser.

Speech is analysed into frames of a spectral envelope, pitch and voicing. The FSQ autoencoder of fsq.py turns those into
50 units a second and back, so training needs no waveform. The units carry the intonation relative to the recording's
mean pitch, and the decoder adds it to the mean pitch of the chosen speaker.

A frame holds `POINTS` log magnitudes, then the pitch as log2 of F0 in Hz, and then the voicing confidence.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, P points of an envelope.
"""

import math
from dataclasses import dataclass

import numpy as np
import soxr
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from . import analysis, features
from .fsq import BANDS, HOP, FsqAutoencoder, FsqUnitsConfig, uniform_per_example
from .layers import check_sizes, fp32, triangular_weights
from .synthesiser import Synthesiser, gate_by_voicing, point_frequencies

POINTS = BANDS  # number of frequency points in an envelope
FRAME_SIZES = [POINTS, 1, 1]  # a frame's envelope, pitch and voicing
FLOOR = 0.003  # smallest magnitude of an envelope, where white noise as loud as the speech has 1
MAX_OCTAVES = 0.75  # the furthest that intonation strays from the mean pitch; more is likely an error of the tracker
PITCH_SCALE = 4.0  # brings intonation in octaves near unit scale, at the network's input and output
CROSSOVER_HZ = 5000  # a voiced frame is mostly harmonics below this frequency, and mostly noise above it
CROSSOVER_WIDTH_HZ = 400
_TRACKER_UNITS = 10  # how far the F0 tracker looks ahead, in units


@dataclass
class PitchedUnitsConfig(FsqUnitsConfig):
    """Settings of the source-filter model of speech units."""

    # FSQ levels of each latent dimension; their product is the codebook size
    levels: tuple[int, ...] = (4, 4, 4, 4, 2)
    # how much the decoded formants are sharpened, as a fraction, since regression flattens them; training ignores it
    postfilter: float = 0.4


def analyse(wave: np.ndarray, rate: int) -> Tensor:
    """Analyses speech (320 * U,) at unit level into frames (T, P + 2), on the CPU."""
    times = np.arange(len(wave) // HOP) * HOP / rate
    tracker_input = 0.1 * soxr.resample(wave, rate, features.RATE)  # at the level of a usual recording
    f0, voicing = features.pitch([tracker_input], times)
    envelopes, _ = analysis.analyse(wave, f0, voicing, rate, HOP, POINTS)
    floored = 0.5 * ((2 * envelopes).exp() + FLOOR**2).log()
    tracks = torch.from_numpy(np.stack([np.log2(f0), voicing], 1)).float()
    return torch.cat([floored, tracks], 1)


def sounding(envelopes: Tensor) -> Tensor:
    """Weights (..., 1) for envelopes (..., P): 1 for speech, falling to 0 for frames about 30 dB below its level."""
    return (envelopes.amax(-1, keepdim=True) + 2).clamp(0, 1)


def voiced(frames: Tensor) -> Tensor:
    """Weights (..., 1) for frames (..., P + 2): 1 where the pitch can be trusted, and 0 where there is none."""
    envelopes, _, voicing = frames.split(FRAME_SIZES, -1)
    return (2 * voicing - 1).relu() * sounding(envelopes)


def _mean_over_time(x: Tensor, weights: Tensor) -> Tensor:
    """The mean (B, 1, any) of (B, T, any) under weights (B, T, 1). It is zero where they all are."""
    return (x * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-6)


def intonation(frames: Tensor) -> Tensor:
    """The pitch (B, T, 1) of frames (B, T, P + 2), in octaves from the mean of each example's voiced frames."""
    _, pitch, _ = frames.split(FRAME_SIZES, -1)
    mean_pitch = _mean_over_time(pitch, voiced(frames))
    has_pitch = mean_pitch > 0  # a pause or a whisper has none
    return has_pitch * (pitch - mean_pitch).clamp(-MAX_OCTAVES, MAX_OCTAVES)


class PitchedUnits(FsqAutoencoder):
    """An FSQ autoencoder of envelopes, intonation and voicing, which speaks through a source-filter synthesiser."""

    ignores_silence = True  # see `UnitModel` in tasks/vqvae/inference.py

    config: PitchedUnitsConfig
    mean_pitch: Tensor  # each speaker's mean of log2 F0, which is measured on the training data, (speakers,)
    hertz: Tensor  # the frequency of each point of an envelope, (P,)
    cosines: Tensor  # the DCT basis, from an envelope to its cepstrum, (P, P)

    def __init__(self, config: PitchedUnitsConfig) -> None:
        super().__init__(config, inputs=sum(FRAME_SIZES), outputs=sum(FRAME_SIZES))
        check_sizes(config, postfilter=(0, 1))
        rate = config.sample_rate
        self.synthesiser = Synthesiser(rate, HOP, POINTS)
        self.register_buffer("mean_pitch", torch.full((len(config.speakers),), math.log2(features.RESTING_HZ)))
        self.register_buffer("hertz", point_frequencies(POINTS, rate), persistent=False)
        self.register_buffer("cosines", torchaudio.functional.create_dct(POINTS, POINTS, "ortho"), persistent=False)

    def speaker_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per speaker, with the axis of those slices."""
        return super().speaker_axes() | {"mean_pitch": 0}

    def stretched(self, envelopes: Tensor, amount: Tensor) -> Tensor:
        """Scales the frequencies of the decoder's target (B, T, P) by `amount` (B, 1, 1) of --stretch."""
        hertz = self.hertz * (1 + self.config.stretch) ** amount
        positions = torch.log1p(hertz / 1000) / torch.log1p(self.hertz[-1] / 1000) * (POINTS - 1)
        return envelopes @ triangular_weights(positions.clamp(max=POINTS - 1), POINTS)

    def quantise(self, frames: Tensor) -> Tensor:
        """Encodes frames (B, T, P + 2) and applies FSQ. Returns digits (B, U, D), as floats."""
        envelopes, _, voicing = frames.split(FRAME_SIZES, -1)
        with fp32(frames):
            weights = sounding(envelopes)
            if self.training:
                envelopes = self.shift_bands(envelopes)
            # Remove the long-term spectral shape, which belongs to the speaker and the microphone, but not the
            # loudness. Only sounding frames count, so that pauses leave the other units as they are.
            spectral_shape = envelopes - envelopes.mean(2, keepdim=True)
            envelopes = envelopes - _mean_over_time(spectral_shape, weights)
            kept_cosines = self.cosines[:, : self.config.cepstra]
            liftered = envelopes @ kept_cosines @ kept_cosines.T
        pitch = PITCH_SCALE * intonation(frames) * voiced(frames)
        return self.to_digits(torch.cat([liftered / 2 + 1, 2 * pitch, 4 * voicing - 2], -1))

    def forward(self, frames: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Reconstructs frames (B, T, P + 2) for speaker indices (B,), with augmentation in training mode.

        Returns the predicted and the target frames, both with intonation in place of pitch, and the unit ids (B, U).
        """
        if self.training:
            # A multiple of 4 units gives few shapes, so that kernels are reused.
            length = 8 * max(round(frames.shape[1] / self.random_tempo() / 8), 1)
            frames = F.interpolate(frames.mT, length, mode="linear").mT
        digits = self.quantise(frames)

        envelopes, _, voicing = frames.split(FRAME_SIZES, -1)
        warp_amount: Tensor | float = 0.0
        if self.training:
            warp_amount = uniform_per_example(envelopes)
            with fp32(frames):
                envelopes = self.stretched(envelopes, warp_amount)
        target = torch.cat([envelopes, intonation(frames), voicing], -1)
        return self.predict_frames(digits, speakers, warp_amount), target, self.ids(digits)

    def predict_frames(self, digits: Tensor, speakers: Tensor, stretch: Tensor | float = 0.0) -> Tensor:
        """Decodes digits (B, U, D) to frames (B, T, P + 2), with intonation in place of pitch."""
        envelopes, pitch, voicing = self.predict(digits, speakers, stretch).split(FRAME_SIZES, -1)
        # The offset starts training from the level of a typical envelope.
        return torch.cat([envelopes - 2, pitch / PITCH_SCALE, voicing.sigmoid()], -1)

    def encode(self, wave: Tensor) -> Tensor:
        """Encodes audio (B, 320 * U) to unit ids (B, U)."""
        units = wave.shape[1] // self.unit_samples
        # The last units are given silence to look ahead into, so they are the same whether or not silence follows.
        look_ahead = _TRACKER_UNITS + 3 * self.config.encoder_depth  # each block sees three units ahead
        padded = F.pad(wave, (0, look_ahead * self.unit_samples)).cpu().numpy()
        frames = torch.stack([analyse(example, self.config.sample_rate) for example in padded])
        return self.ids(self.quantise(frames.to(wave.device)))[:, :units]

    def sharpened(self, envelopes: Tensor) -> Tensor:
        """A cepstral postfilter, which deepens all of envelopes (B, T, P) but their tilt, and keeps their power."""
        formant_cosines = self.cosines[:, 2:]
        sharp = envelopes + self.config.postfilter * envelopes @ formant_cosines @ formant_cosines.T
        log_bandwidths = torch.log1p(self.hertz / 1000)  # up to a constant
        log_power_before = (2 * envelopes + log_bandwidths).logsumexp(-1, keepdim=True)
        log_power_after = (2 * sharp + log_bandwidths).logsumexp(-1, keepdim=True)
        return sharp + (log_power_before - log_power_after) / 2

    def synthesise(self, envelopes: Tensor, f0: Tensor, voicing: Tensor) -> Tensor:
        """Makes audio (B, T * HOP) from envelopes (B, T, P), and from F0 in Hz and voicing, each (B, T)."""
        aperiodicity = ((self.hertz - CROSSOVER_HZ) / CROSSOVER_WIDTH_HZ).sigmoid()
        both_envelopes = gate_by_voicing(analysis.split_envelope(envelopes, aperiodicity), voicing)

        cycles_per_frame = (f0[:, :-1] + f0[:, 1:]) / 2 * HOP / self.config.sample_rate
        phase = F.pad((cycles_per_frame % 1).cumsum(1), (1, 0)) % 1
        # The noise is seeded, so that the same units always give the same audio.
        noise = torch.randn(len(f0), f0.shape[1] * HOP, generator=torch.Generator().manual_seed(0))
        return self.synthesiser.synthesise(both_envelopes, f0, phase, noise.to(f0.device)).sum(1)

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """Decodes unit ids (B, U) to audio (B, 320 * U) in the voice of the speaker with this index."""
        speakers = units.new_full((len(units),), speaker)
        envelopes, pitch, voicing = self.predict_frames(self.digits(units), speakers).split(FRAME_SIZES, -1)
        f0 = (self.mean_pitch[speaker] + pitch.clamp(-MAX_OCTAVES, MAX_OCTAVES)).exp2()
        return self.synthesise(self.sharpened(envelopes), f0[..., 0], voicing[..., 0])
