"""Kinds of noise, for the `Noise` effect. Each makes a waveform (samples,) at about unit RMS, in the data loader."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.data import Clip
from tasks.degrade.spectra import NOISE_OFFSETS, white_noise_table

NoiseSource = Callable[[int, int, np.random.Generator], np.ndarray]  # takes samples, the sample rate and a generator


def white_noise(samples: int, rng: np.random.Generator) -> np.ndarray:
    """White noise (T,) from a precomputed table, which is faster than drawing it."""
    table = white_noise_table(1).numpy()[:, 0]
    start = rng.integers(max(NOISE_OFFSETS - samples, 1))
    return np.resize(table[start : start + samples], samples)


def _unit_rms(audio: np.ndarray) -> np.ndarray:
    return audio / (np.sqrt(np.mean(np.square(audio))) + np.float32(1e-9))


@dataclass
class Recordings:
    """The sum of crops of random clips: one for recorded noise, a few for music, and many talkers for babble."""

    clips: list[Clip]
    count: tuple[int, int] = (1, 1)  # fewest and most crops in the sum

    def __call__(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        gains = rng.uniform(0.4, 1, rng.integers(*self.count, endpoint=True)).astype(np.float32)
        total = np.zeros(samples, np.float32)
        for gain in gains / np.linalg.norm(gains):
            clip = self.clips[rng.integers(len(self.clips))]
            crop = clip.crop(min(samples, clip.samples), rng)[0] / clip.std
            if len(crop) < samples:
                crop = np.resize(crop, samples)  # loops it
            total += gain * crop
        return total


def hiss(samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """White noise, steady or drifting in level. The equaliser of `Noise` gives it a colour."""
    depth = rng.choice([0, 0.2, 0.6])
    levels = np.exp(rng.normal(0, depth, rng.integers(2, 12)))
    envelope = np.interp(np.arange(samples), np.linspace(0, samples, len(levels)), levels)
    return _unit_rms(white_noise(samples, rng) * envelope.astype(np.float32))


def _harmonic_period(period: int, rng: np.random.Generator) -> np.ndarray:
    """One period (period,) of a tone with random harmonics, which fall off at a random slope."""
    numbers = np.arange(1, period // 2 + 1)
    amplitudes = numbers ** -rng.uniform(0.3, 2.2) * np.exp(rng.normal(0, rng.uniform(0, 1.2), len(numbers)))
    amplitudes[round(np.exp(rng.uniform(0, 5.5))) :] = 0  # keeps from 1 to about 250 harmonics
    phases = np.exp(2j * np.pi * rng.random(len(numbers)))
    return _unit_rms(np.fft.irfft(np.r_[0, amplitudes * phases], period)).astype(np.float32)


def hum(samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """A steady tone with harmonics: mostly mains hum, and otherwise the whine of a motor or a circuit."""
    lowest, highest = (45, 130) if rng.random() < 0.7 else (130, rate / 8)
    hertz = np.exp(rng.uniform(np.log(lowest), np.log(highest)))
    return np.resize(_harmonic_period(round(rate / hertz), rng), samples)


def clicks(samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Short bursts of noise or of ringing, as from a keyboard, crockery or a crackling line."""
    per_second = np.exp(rng.uniform(0, 3))
    decay_seconds = np.exp(rng.uniform(np.log(3e-4), np.log(0.04)))
    ringing_share = rng.random()
    total = np.zeros(samples, np.float32)
    for start in rng.integers(samples, size=1 + rng.poisson(per_second * samples / rate)):
        decay = decay_seconds * rate * rng.uniform(0.5, 1.5)
        time = np.arange(min(int(6 * decay) + 1, samples - start), dtype=np.float32)
        burst = white_noise(len(time), rng)
        if rng.random() < ringing_share:
            resonances = np.exp(rng.uniform(-4.5, -1.3, (4, 1))).astype(np.float32)  # in cycles per sample
            burst = 0.3 * burst + np.sin(2 * np.pi * resonances * time).sum(0)
        total[start : start + len(time)] += burst * np.exp(rng.normal(0, 0.8) - time / decay)
    return _unit_rms(total)


def notes(samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Synthetic music: overlapping notes of random pitch and timbre, plucked or held."""
    total = np.zeros(samples, np.float32)
    note_seconds = rng.uniform(0.2, 1.2)
    for _ in range(1 + rng.poisson(rng.uniform(1, 3) / note_seconds * samples / rate)):
        length = min(round(note_seconds * rng.uniform(0.5, 2) * rate), samples)
        hertz = np.exp(rng.uniform(np.log(45), np.log(1000)))
        tone = np.resize(_harmonic_period(round(rate / hertz), rng), length)
        progress = np.linspace(0, 1, length, dtype=np.float32)
        attack_and_release = np.minimum(60 * progress, 12 * (1 - progress)).clip(max=1)
        envelope = attack_and_release * np.exp(rng.normal(0, 0.5) - rng.uniform(0, 4) * progress)
        start = rng.integers(samples - length + 1)
        total[start : start + length] += tone * envelope
    return _unit_rms(total)
