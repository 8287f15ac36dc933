"""Noisy speech made on the fly: recorded noise, babble and coloured noise, each at a random speed and colour.

The loader only crops and draws an example's choices. The rest happens to whole batches, on the training device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from .audio import fit
from .cache import Clip

KNOTS = 12  # an octave apart, from 31 Hz up
ROWS = 2**21  # different stretches of white noise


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


@lru_cache(maxsize=8)
def normal_rows(count: int, device: torch.device | str = "cpu") -> Tensor:
    """(ROWS, count) unit normal values: overlapping views of one table. Fresh ones would hold up the loader."""
    table = np.random.default_rng(0).standard_normal(ROWS + count - 1, np.float32)
    return torch.from_numpy(table).to(device).unfold(0, count, 1)


def white(rows: Tensor, samples: int) -> Tensor:
    """Spectra of white noise, for (B,) random numbers under `ROWS`. Ready-made spectra pass through."""
    if rows.is_complex():
        return rows
    return torch.view_as_complex(normal_rows(2 * (samples // 2 + 1), rows.device)[rows].unflatten(1, (-1, 2)))


def played_in(samples: int, waves: Tensor, lengths: Tensor) -> Tensor:
    """The spectra of the first `lengths` samples of (B, any) played in `samples`, which changes speed and pitch."""
    pairs = zip(waves, lengths.tolist(), strict=True)
    spectra = (torch.fft.rfft(wave[:length], norm="forward") for wave, length in pairs)
    return torch.stack([F.pad(spectrum, (0, samples // 2 + 1 - len(spectrum))) for spectrum in spectra])


def fast_size(samples: float) -> int:
    """The next length whose FFT is quick."""
    return scipy.fft.next_fast_len(round(samples), real=True)


def crop_to_play(clip: Clip, samples: int, speed: float, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """A crop within `speed` of `samples` long, padded to the longest that it could be, and its own length."""
    shares = 1 + rng.uniform(-speed, speed), 1 + speed
    length, longest = (scipy.fft.next_fast_len(round(samples * share)) if speed else samples for share in shares)
    return fit(clip.crop(length, rng)[0], longest), length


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


def waves_of(spectra: Tensor, samples: int) -> Tensor:
    """The first and the last bin of a real signal are real. A CPU ignores any more, but cuFFT does not promise to."""
    parts = torch.view_as_real(spectra).clone()
    parts[..., 0, 1] = 0
    parts[..., -1, 1] *= samples % 2
    return torch.fft.irfft(torch.view_as_complex(parts), samples, norm="forward")


def alone(finish: Callable[[dict[str, Tensor]], dict[str, Tensor]], drawn: dict[str, Any]) -> dict[str, Any]:
    """Finishes one example, as a batch would be."""
    return {name: value.numpy()[0] for name, value in finish(default_collate([drawn])).items()}


def noises(drawn: dict[str, Tensor], samples: int, rate: int) -> Tensor:
    """Spectra of unit RMS, from a batch of `Mixer.draw_noise`."""
    heard = played_in(samples, drawn["noise"], drawn["host_noise_samples"]) * gains(drawn["noise_eq"], samples, rate)
    # Rooms and vehicles rumble beneath whatever else is heard, which noise collections mostly filter out.
    rumble = white(drawn["rumble"], samples) * gains(drawn["rumble_eq"], samples, rate)
    return scaled(scaled(heard) + scaled(rumble, drawn["rumble_level"][:, None]))


def mixtures(drawn: dict[str, Tensor], samples: int, rate: int, noise: Tensor | None = None) -> dict[str, Tensor]:
    """Noisy and clean speech from a batch of `Mixer.draw`. The whole noisy utterance would have about unit RMS."""
    gain = drawn["noise_level"][:, None]
    share = (1 + gain.square()).rsqrt()
    plain = played_in(samples, drawn["speech"], drawn["host_speech_samples"])
    plain[:, 0] = 0
    speech = scaled(plain * gains(drawn["speech_eq"], samples, rate), levels_of(plain) * share)
    noisy = speech + (noises(drawn, samples, rate) if noise is None else noise) * (gain * share)
    return {"noisy": waves_of(noisy, samples), "clean": waves_of(speech, samples), "samples": drawn["samples"]}


@dataclass
class Mixer:
    noises: list[Clip]
    talkers: list[Clip]  # summed into babble
    snr: tuple[float, float]  # dB
    speed: float  # the largest relative change of the speech's speed
    babble_share: float
    coloured_share: float
    clean_share: float  # left nearly clean, so that the model learns to do no harm

    def draw_noise(self, samples: int, rng: np.random.Generator, fresh: bool = False) -> dict[str, Any]:
        """`fresh` draws white noise sample by sample. Validation does, and a resumed run needs that audio unchanged."""
        kind = rng.random()
        if kind < self.babble_share:
            voices = rng.integers(len(self.talkers), size=rng.integers(4, 11))
            audio = np.sum([looped(self.talkers[i], samples, rng) * rng.uniform(0.4, 1) for i in voices], axis=0)
        elif kind < self.babble_share + self.coloured_share:
            swell = np.interp(np.linspace(0, 5, samples), range(6), rng.normal(0, rng.uniform(0, 0.4), 6))
            normal = rng.standard_normal(samples) if fresh else normal_rows(samples)[rng.integers(ROWS)].numpy()
            audio = np.multiply(normal, np.exp(swell), dtype=np.float32)
        else:
            source_samples = fast_size(samples * rng.uniform(0.6, 1.3))
            audio = looped(self.noises[rng.integers(len(self.noises))], source_samples, rng)
        drawn = {"noise": fit(audio, fast_size(samples * 1.3)), "host_noise_samples": len(audio)}
        drawn["noise_eq"] = knots(rng, 4, (-5, 0))
        rumble = rng.standard_normal(samples // 2 * 2 + 2, np.float32).view(np.complex64) if fresh else None
        drawn |= {"rumble": rumble if fresh else rng.integers(ROWS), "rumble_eq": knots(rng, 4, (-13, -4))}
        return drawn | {"rumble_level": np.float32(10 ** rng.uniform(-0.8, 1))}

    def draw_speech(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        speech, length = crop_to_play(clip, samples, self.speed, rng)
        drawn = {"speech": speech / clip.std, "host_speech_samples": length}
        drawn |= {"speech_eq": knots(rng, 3, (-1, 1)), "samples": samples}
        level = 10 ** (-(rng.uniform(*self.snr) + 30 * (rng.random() < self.clean_share)) / 20)
        return drawn | {"noise_level": np.float32(level)}

    def draw(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        """The ingredients of one of `mixtures`."""
        return self.draw_speech(clip, samples, rng) | self.draw_noise(samples, rng)

    def noise(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """One spectrum of unit RMS."""
        return noises(default_collate([self.draw_noise(samples, rng, fresh=True)]), samples, rate).numpy()[0]

    def mix(self, clip: Clip, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One pair of noisy and clean speech."""
        speech, noise = self.draw_speech(clip, samples, rng), torch.tensor(self.noise(samples, clip.rate, rng))
        pair = alone(lambda drawn: mixtures(drawn, samples, clip.rate, noise), speech)
        return pair["noisy"], pair["clean"]


# The same steps for one NumPy spectrum, for scripts that augment in the loader.


def colour(samples: int, rate: int, rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """The gains of one random equaliser."""
    return gains(torch.from_numpy(knots(rng, ripple, tilt)), samples, rate).numpy()


def rms(spectrum: np.ndarray) -> float:
    return levels_of(torch.from_numpy(spectrum + 0j)).item()


def unit(spectrum: np.ndarray) -> np.ndarray:
    return spectrum / rms(spectrum)


def respeed(audio: np.ndarray, samples: int) -> np.ndarray:
    return played_in(samples, torch.from_numpy(audio + np.float32(0))[None], torch.tensor([len(audio)]))[0].numpy()
