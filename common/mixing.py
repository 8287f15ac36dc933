"""Noisy speech made on the fly: recorded noise, babble and coloured noise, each at a random speed and colour.

The loader draws an example's ingredients and changes their speed, which takes an FFT of its own size. The rest
happens to whole batches, on the training device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .audio import fit
from .cache import Clip

KNOTS = 12  # an octave apart, from 31 Hz up


@lru_cache(maxsize=8)
def octaves(samples: int, rate: int) -> np.ndarray:
    """(KNOTS, bins) weights that interpolate between the knots."""
    place = np.log2(np.maximum(scipy.fft.rfftfreq(samples, 1 / rate) / 31.25, 1))
    return np.maximum(1 - np.abs(place - np.arange(KNOTS)[:, None]), 0).astype(np.float32)


@lru_cache(maxsize=8)
def octaves_on(samples: int, rate: int, device: torch.device) -> Tensor:
    return torch.from_numpy(octaves(samples, rate)).to(device)


def knots(rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """The log gains of a random equaliser. `ripple` is in dB, and `tilt` a range of dB per octave."""
    decibels = rng.normal(0, ripple, KNOTS) + rng.uniform(*tilt) * (np.arange(KNOTS) - 4)
    return (decibels * np.log(10) / 20).astype(np.float32)


def gains(levels: Tensor, samples: int, rate: int) -> Tensor:
    """From (B, KNOTS) to a smooth gain for each bin."""
    return (levels @ octaves_on(samples, rate, levels.device)).exp()


def colour(samples: int, rate: int, rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """The gains of one random equaliser."""
    return gains(torch.from_numpy(knots(rng, ripple, tilt)), samples, rate).numpy()


@lru_cache(maxsize=4)
def normal_table(doublings: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2**doublings, np.float32)


def normal(count: int, rng: np.random.Generator) -> np.ndarray:
    """Unit normal values, from a random place in a long table: drawing fresh ones would hold up the loader."""
    table = normal_table(max(count.bit_length() + 1, 21))
    return table[rng.integers(len(table) - count) :][:count].copy()


def white(samples: int, rng: np.random.Generator) -> np.ndarray:
    """The spectrum of white noise."""
    return normal(2 * (samples // 2 + 1), rng).view(np.complex64)


def respeed(audio: np.ndarray, samples: int) -> np.ndarray:
    """The spectrum of `audio` played in `samples` samples, which changes its speed and pitch together."""
    spectrum = scipy.fft.rfft(audio, norm="forward")[: samples // 2 + 1]
    return fit(spectrum, samples // 2 + 1)


def looped(clip: Clip, samples: int, rng: np.random.Generator) -> np.ndarray:
    """A random stretch, at the scale that gives the whole clip unit RMS. A short clip repeats."""
    audio = clip.crop(min(samples, clip.samples), rng)[0] / clip.std
    return audio if len(audio) == samples else np.resize(audio, samples)


def levels_of(spectra: Tensor) -> Tensor:
    """(B, 1) RMS values. Every bin but the first stands for two, and of that one only the real part is heard."""
    parts = torch.view_as_real(spectra).flatten(-2)
    return (2 * parts[..., 2:].square().sum(-1, keepdim=True) + parts[..., :1].square()).sqrt().clamp(min=1e-12)


def scaled(spectra: Tensor, level: Tensor | float = 1.0) -> Tensor:
    return spectra * (level / levels_of(spectra))


def rms(spectrum: np.ndarray) -> float:
    return levels_of(torch.from_numpy(spectrum)).item()


def unit(spectrum: np.ndarray) -> np.ndarray:
    return spectrum / rms(spectrum)


def alone(finish: Callable[[dict[str, Tensor]], dict[str, Tensor]], drawn: dict[str, Any]) -> dict[str, Any]:
    """Finishes one example, as a batch would be."""
    return {name: value.numpy()[0] for name, value in finish(default_collate([drawn])).items()}


def noises(drawn: dict[str, Tensor], samples: int, rate: int) -> Tensor:
    """Spectra of unit RMS, from a batch of `Mixer.draw_noise`."""
    heard = scaled(drawn["noise"] * gains(drawn["noise_eq"], samples, rate))
    # Rooms and vehicles rumble beneath whatever else is heard, which noise collections mostly filter out.
    rumble = scaled(drawn["rumble"] * gains(drawn["rumble_eq"], samples, rate), drawn["rumble_level"][:, None])
    return scaled(heard + rumble)


def mixtures(drawn: dict[str, Tensor], samples: int, rate: int) -> dict[str, Tensor]:
    """Noisy and clean speech from a batch of `Mixer.draw`. The whole noisy utterance would have about unit RMS."""
    gain = drawn["noise_level"][:, None]
    share = (1 + gain.square()).rsqrt()
    speech = scaled(drawn["speech"] * gains(drawn["speech_eq"], samples, rate), levels_of(drawn["speech"]) * share)
    noisy = speech + noises(drawn, samples, rate) * (gain * share)
    waves = {name: torch.fft.irfft(x, samples, norm="forward") for name, x in (("noisy", noisy), ("clean", speech))}
    return waves | {"samples": drawn["samples"]}


@dataclass
class Mixer:
    noises: list[Clip]
    talkers: list[Clip]  # summed into babble
    snr: tuple[float, float]  # dB
    speed: float  # the largest relative change of the speech's speed
    babble_share: float
    coloured_share: float
    clean_share: float  # left nearly clean, so that the model learns to do no harm

    def draw_noise(self, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        kind = rng.random()
        if kind < self.babble_share:
            voices = rng.integers(len(self.talkers), size=rng.integers(4, 11))
            audio = np.sum([looped(self.talkers[i], samples, rng) * rng.uniform(0.4, 1) for i in voices], axis=0)
        elif kind < self.babble_share + self.coloured_share:
            swell = np.interp(np.linspace(0, 5, samples), range(6), rng.normal(0, rng.uniform(0, 0.4), 6))
            audio = normal(samples, rng) * np.exp(swell, dtype=np.float32)
        else:
            source_samples = scipy.fft.next_fast_len(round(samples * rng.uniform(0.6, 1.3)), real=True)
            audio = looped(self.noises[rng.integers(len(self.noises))], source_samples, rng)
        drawn = {"noise": respeed(audio, samples), "noise_eq": knots(rng, 4, (-5, 0))}
        drawn |= {"rumble": white(samples, rng), "rumble_eq": knots(rng, 4, (-13, -4))}
        return drawn | {"rumble_level": np.float32(10 ** rng.uniform(-0.8, 1))}

    def draw(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        speed = 1 + rng.uniform(-self.speed, self.speed)
        source_samples = scipy.fft.next_fast_len(round(samples * speed)) if self.speed else samples
        speech = respeed(clip.crop(source_samples, rng)[0] / clip.std, samples)
        speech[0] = 0
        drawn = {"speech": speech, "speech_eq": knots(rng, 3, (-1, 1)), "samples": samples}
        level = 10 ** (-(rng.uniform(*self.snr) + 30 * (rng.random() < self.clean_share)) / 20)
        return drawn | {"noise_level": np.float32(level)} | self.draw_noise(samples, rng)

    def noise(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """One spectrum of unit RMS."""
        return noises(default_collate([self.draw_noise(samples, rng)]), samples, rate).numpy()[0]

    def mix(self, clip: Clip, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One pair of noisy and clean speech."""
        pair = alone(lambda drawn: mixtures(drawn, samples, clip.rate), self.draw(clip, samples, rng))
        return pair["noisy"], pair["clean"]
