"""The effects that `Compose` applies. Each draws one example's parameters, and applies a batch of them.

`apply` takes the degraded audio and its target, and returns both. An effect that leaves the target alone is one that
the model learns to undo. Parameters whose names begin with `host_` stay on the CPU.

Axes: B batch, T samples, F frequency bins (T // 2 + 1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.audio import pad_or_trim
from common.data import Batch, Clip, Example
from tasks.degrade import spectra
from tasks.degrade.noises import NoiseSource, white_noise

# Slopes in dB per octave of the rumble of rooms and vehicles, which noise corpora mostly filter out.
RUMBLE_TILT = (-13, -4)
Pair = tuple[Tensor, Tensor]  # the degraded audio and its target


class Segment(NamedTuple):
    """The size of every example in a batch."""

    samples: int
    rate: int

    def hertz(self, device: torch.device) -> Tensor:
        """The frequency of each bin, (F,)."""
        return torch.fft.rfftfreq(self.samples, 1 / self.rate, device=device)


@dataclass(kw_only=True)
class Effect(ABC):
    p: float = 1.0  # probability that an example gets the effect

    @abstractmethod
    def draw(self, segment: Segment, rng: np.random.Generator) -> Example: ...

    @abstractmethod
    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair: ...


def _log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> np.float32:
    return np.float32(np.exp(rng.uniform(*np.log(limits))))


# Effects on spectra (B, F)


@dataclass
class Reverb(Effect):
    """Reverberation, from measured impulse responses or synthetic ones. The target keeps only the first reflections.

    The convolution is circular, so an example begins in the reverberation of its own end.
    """

    responses: list[Clip]  # measured impulse responses; with none, all rooms are synthetic
    target_t60: float = 0.1  # seconds in which the target's reverberation is made to fall by a further 60 dB
    seconds: float = 0.7  # length to which a response is cut

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        samples = min(round(self.seconds * segment.rate), segment.samples)
        time = np.arange(samples, dtype=np.float32) / segment.rate
        is_measured = self.responses and rng.random() < 0.7
        response = self._measured(samples, rng) if is_measured else self._synthetic(time, rng)
        # Scaling all that follows the direct sound moves the talker nearer or further.
        response[time > 0.002] *= 10 ** (rng.uniform(-10, 3) / 20)
        response /= np.linalg.norm(response) + 1e-12
        early = response * 10 ** (-3 * time / self.target_t60)
        return {"responses": np.stack([response, early])}

    def _measured(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        """A response from its direct sound on, stretched in time as if the room had another size."""
        clip = self.responses[rng.integers(len(self.responses))]
        recorded = clip.read(0, 2 * samples)[0]
        onset = int(np.argmax(np.abs(recorded) >= 0.3 * np.abs(recorded).max()))
        start = max(onset - clip.rate // 4000, 0)
        positions = start + np.arange(samples) * rng.uniform(0.8, 1.25)
        return np.interp(positions, np.arange(len(recorded)), recorded, right=0).astype(np.float32)

    def _synthetic(self, time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An impulse, and then decaying noise that grows from single reflections to a dense tail."""
        t60 = _log_uniform((0.15, 0.9), rng)
        noise = white_noise(len(time), rng)
        is_reflection = np.abs(noise) > 3 - time / 0.02
        tail = noise * is_reflection * (time > 0.002) * 10 ** (-3 * time / t60)
        response = tail / (np.linalg.norm(tail) + 1e-12)
        response[0] = 1
        return response

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        full, early = torch.fft.rfft(params["responses"], segment.samples).unbind(1)
        reverberant = degraded * full
        gain = spectra.spectrum_rms(degraded) / spectra.spectrum_rms(reverberant)  # the level stays as it was
        return reverberant * gain, target * early * gain


@dataclass
class Noise(Effect):
    """Adds a noise of one of several kinds, at a random speed, colour and level. Use it twice for two at once."""

    sources: list[tuple[float, NoiseSource]]  # each kind of noise, after its relative probability
    snr: tuple[float, float]  # range of the signal-to-noise ratio in dB, for speech of unit RMS
    tilt: tuple[float, float] = (-5, 2.5)  # range of the equaliser's slope, in dB per octave
    speed: tuple[float, float] = (0.7, 1.3)  # range of the playback speed
    undo: bool = True  # whether the target is free of this noise
    rumble_db: tuple[float, float] | None = None  # range of the level of an added rumble, relative to the noise
    faint_p: float = 0.0  # probability of 30 dB less noise, from which a model learns to do no harm
    keep_level: bool = False  # scale both signals so that the mixture has about unit RMS, as it has at inference

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        weights = np.array([weight for weight, _ in self.sources])
        _, source = self.sources[rng.choice(len(weights), p=weights / weights.sum())]
        # The noise is later resampled to the segment's length, so its own length sets its speed.
        length = spectra.fast_fft_size(segment.samples * rng.uniform(*self.speed))
        longest = spectra.fast_fft_size(segment.samples * self.speed[1])
        noise = source(length, segment.rate, rng)
        # A crop from a lull in a recording stays quiet, and one from a peak is not too loud.
        level = min(np.sqrt(np.mean(np.square(noise))), 1.5)
        params: Example = {
            "noise": pad_or_trim(noise, longest),
            "host_length": length,
            "eq": spectra.sample_eq(rng, ripple=rng.uniform(1, 5), tilt=self.tilt),
            "level": np.float32(level * 10 ** (-rng.uniform(*self.snr) / 20)),
        }
        if self.faint_p and rng.random() < self.faint_p:
            params["level"] *= np.float32(10 ** (-30 / 20))
        if self.rumble_db:
            params["rumble"] = rng.integers(spectra.NOISE_OFFSETS)
            params["rumble_eq"] = spectra.sample_eq(rng, ripple=4, tilt=RUMBLE_TILT)
            params["rumble_level"] = np.float32(10 ** (rng.uniform(*self.rumble_db) / 20))
        return params

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        noise = spectra.speed_perturb(segment.samples, params["noise"], params["host_length"])
        noise = noise * spectra.eq_response(params["eq"], *segment)
        if self.rumble_db:
            rumble = spectra.white_noise_spectrum(params["rumble"], segment.samples)
            rumble = rumble * spectra.eq_response(params["rumble_eq"], *segment)
            noise = spectra.normalise_rms(noise) + spectra.normalise_rms(rumble, params["rumble_level"][:, None])
        level = params["level"][:, None]
        noise = spectra.normalise_rms(noise, level)
        degraded = degraded + noise
        if not self.undo:
            target = target + noise
        if self.keep_level:
            gain = (1 + level.square()).rsqrt()  # the powers of speech and noise add
            return degraded * gain, target * gain
        return degraded, target


@dataclass
class LowPass(Effect):
    """Removes the treble, with a filter that ranges from a brick wall to a cheap resampler's roll-off and aliasing."""

    bandwidths: tuple[float, float]  # range of the cut-off in Hz

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        return {"filter": spectra.sample_lowpass(float(_log_uniform(self.bandwidths, rng)), rng)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        lowpass = partial(spectra.apply_lowpass, hertz=segment.hertz(degraded.device), filters=params["filter"])
        return lowpass(degraded), lowpass(target)


@dataclass
class HighPass(Effect):
    """Removes the bass, as a telephone or a small microphone does, with the magnitude of a Butterworth filter."""

    cutoffs: tuple[float, float] = (80, 400)  # range of the cut-off in Hz
    undo: bool = False  # whether the target keeps its bass

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        return {"cutoff": np.float32(rng.uniform(*self.cutoffs)), "order": _log_uniform((2, 16), rng)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        ratio = params["cutoff"][:, None] / segment.hertz(degraded.device)
        gain = spectra.butterworth_gain(ratio, params["order"][:, None])
        return degraded * gain, target if self.undo else target * gain


# Effects on waveforms (B, T)


@dataclass
class LevelChange(Effect):
    """Turns one end of the recording down, suddenly or gradually, as an edit or a gain control does."""

    max_db: float = 35.0

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        quiet = 10 ** (-rng.uniform(0, self.max_db) / 20)
        return {
            "start": rng.integers(segment.samples),
            "length": _log_uniform((0.002, 0.5), rng) * segment.rate,
            "gains": rng.permutation(np.array([1, quiet], np.float32)),
        }

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        before, after = params["gains"][:, :, None].unbind(1)
        positions = torch.arange(segment.samples, device=degraded.device)
        ramp = ((positions - params["start"][:, None]) / params["length"][:, None]).clamp(0, 1)
        gain = torch.lerp(before, after, ramp)
        return degraded * gain, target * gain


@dataclass
class Silence(Effect):
    """Replaces a stretch by digital silence or nearly so: mostly the start, and otherwise a gap."""

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        start = 0 if rng.random() < 0.6 else rng.integers(segment.samples)
        end = start + round(rng.uniform(0.03, 0.35) * segment.samples)
        gain = 0 if rng.random() < 0.5 else 10 ** (-rng.uniform(40, 80) / 20)
        return {"start": start, "end": end, "gain": np.float32(gain)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        positions = torch.arange(segment.samples, device=degraded.device)
        is_silent = (positions >= params["start"][:, None]) & (positions < params["end"][:, None])
        gain = torch.where(is_silent, params["gain"][:, None], 1)
        return degraded * gain, target * gain


@dataclass
class Clipping(Effect):
    """Cuts off the peaks, as an overloaded input does."""

    limits: tuple[float, float] = (0.15, 0.8)  # range of the limit, as a fraction of the example's peak

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        return {"limit": _log_uniform(self.limits, rng)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        limit = params["limit"][:, None] * degraded.abs().amax(1, keepdim=True)
        return degraded.clamp(-limit, limit), target


@dataclass
class MuLaw(Effect):
    """The logarithmic quantisation of a G.711 telephone line."""

    bits: tuple[float, float] = (6, 8)  # range of the resolution

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        return {"steps": np.float32(2 ** (rng.uniform(*self.bits) - 1)), "headroom": _log_uniform((1, 6), rng)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        full_scale = params["headroom"][:, None] * degraded.abs().amax(1, keepdim=True) + 1e-12
        steps = params["steps"][:, None] / np.log(256)
        codes = ((255 * degraded.abs() / full_scale).log1p() * steps).round()
        return degraded.sign() * (codes / steps).expm1() * full_scale / 255, target


@dataclass
class TransformCodec(Effect):
    """Imitates a codec such as MP3 or Opus: it rounds a short-time spectrum, in steps that follow each band's level.

    Coarse steps leave the same noise and spectral holes as a low bit rate. No real encoder runs on a GPU.
    """

    steps: tuple[float, float] = (0.3, 2.0)  # range of the step, relative to the RMS of a band in a frame

    def draw(self, segment: Segment, rng: np.random.Generator) -> Example:
        return {"step": _log_uniform(self.steps, rng)}

    def apply(self, degraded: Tensor, target: Tensor, params: Batch, segment: Segment) -> Pair:
        hop = segment.rate // 50
        window = torch.hann_window(2 * hop, device=degraded.device).sqrt()
        spectrum = torch.stft(degraded, 2 * hop, hop, window=window, pad_mode="constant", return_complex=True)
        parts = torch.view_as_real(spectrum.mT)  # (B, frames, bins, 2)
        band_power = F.avg_pool1d(parts.square().mean(-1), kernel_size=17, stride=1, padding=8)
        step = params["step"][:, None, None, None] * (band_power[..., None] + 1e-20).sqrt()
        rounded = torch.view_as_complex(((parts / step).round() * step).contiguous())

        # Overlap-add by hand, since torch.istft makes the host wait for a GPU.
        first_halves, second_halves = (torch.fft.irfft(rounded) * window).chunk(2, -1)
        decoded = second_halves + F.pad(first_halves[:, 1:], (0, 0, 0, 1))
        return decoded.flatten(1)[:, : segment.samples], target
