"""Noisy speech made on the fly: recorded noise, babble and coloured noise, each at a random speed and colour."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy

from .cache import Clip

KNOTS = 12  # an octave apart, from 31 Hz up


@lru_cache(maxsize=8)
def octaves(samples: int, rate: int) -> np.ndarray:
    """(KNOTS, bins) weights that interpolate between the knots."""
    place = np.log2(np.maximum(scipy.fft.rfftfreq(samples, 1 / rate) / 31.25, 1))
    return np.maximum(1 - np.abs(place - np.arange(KNOTS)[:, None]), 0).astype(np.float32)


def colour(samples: int, rate: int, rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """A smooth random gain for each bin. `ripple` is in dB, and `tilt` a range of dB per octave."""
    decibels = rng.normal(0, ripple, KNOTS) + rng.uniform(*tilt) * (np.arange(KNOTS) - 4)
    return np.exp(np.einsum("k,kf->f", (decibels * np.log(10) / 20).astype(np.float32), octaves(samples, rate)))


def respeed(audio: np.ndarray, samples: int) -> np.ndarray:
    """The spectrum of `audio` played in `samples` samples, which changes its speed and pitch together."""
    spectrum = scipy.fft.rfft(audio, norm="forward")[: samples // 2 + 1]
    return np.pad(spectrum, (0, samples // 2 + 1 - len(spectrum)))


def looped(clip: Clip, samples: int, rng: np.random.Generator) -> np.ndarray:
    """A random stretch, at the scale that gives the whole clip unit RMS. A short clip repeats."""
    return np.resize(clip.crop(min(samples, clip.samples), rng)[0], samples) / clip.std


def rms(spectrum: np.ndarray) -> float:
    """Every bin but the first stands for two, and of that one only the real part is heard."""
    return np.sqrt(2 * np.square(np.abs(spectrum[1:])).sum() + spectrum[0].real ** 2)


def unit(spectrum: np.ndarray) -> np.ndarray:
    return spectrum / max(rms(spectrum), 1e-12)


@dataclass
class Mixer:
    noises: list[Clip]
    talkers: list[Clip]  # summed into babble
    snr: tuple[float, float]  # dB
    speed: float  # the largest relative change of the speech's speed
    babble_share: float
    coloured_share: float
    clean_share: float  # left nearly clean, so that the model learns to do no harm

    def noise(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """A spectrum of unit RMS."""
        kind = rng.random()
        if kind < self.babble_share:
            voices = rng.integers(len(self.talkers), size=rng.integers(4, 11))
            audio = np.sum([looped(self.talkers[i], samples, rng) * rng.uniform(0.4, 1) for i in voices], axis=0)
        elif kind < self.babble_share + self.coloured_share:
            swell = np.interp(np.linspace(0, 5, samples), range(6), rng.normal(0, rng.uniform(0, 0.4), 6))
            audio = (rng.standard_normal(samples) * np.exp(swell)).astype(np.float32)
        else:
            source_samples = scipy.fft.next_fast_len(round(samples * rng.uniform(0.6, 1.3)), real=True)
            audio = looped(self.noises[rng.integers(len(self.noises))], source_samples, rng)
        spectrum = unit(respeed(audio, samples) * colour(samples, rate, rng, 4, (-5, 0)))
        # Rooms and vehicles rumble beneath whatever else is heard, which noise collections mostly filter out.
        white = rng.standard_normal(2 * len(spectrum), np.float32).view(np.complex64)
        return unit(spectrum + unit(white * colour(samples, rate, rng, 4, (-13, -4))) * 10 ** rng.uniform(-0.8, 1))

    def mix(self, clip: Clip, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Noisy and clean speech, scaled so that the whole noisy utterance would have about unit RMS."""
        speed = 1 + rng.uniform(-self.speed, self.speed)
        source_samples = scipy.fft.next_fast_len(round(samples * speed)) if self.speed else samples
        plain = respeed(clip.crop(source_samples, rng)[0] / clip.std, samples)
        plain[0] = 0
        speech = unit(plain * colour(samples, clip.rate, rng, 3, (-1, 1))) * rms(plain)
        gain = 10 ** (-(rng.uniform(*self.snr) + 30 * (rng.random() < self.clean_share)) / 20)
        both = np.stack([speech + gain * self.noise(samples, clip.rate, rng), speech]) / (1 + gain**2) ** 0.5
        noisy, clean = scipy.fft.irfft(both, samples, norm="forward").astype(np.float32)
        return noisy, clean
