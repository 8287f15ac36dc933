"""Noisy speech made on the fly: recorded noise, babble and coloured noise, each at a random speed and colour.

The loader only crops and draws an example's choices. The rest happens to whole batches, on the training device.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from .audio import pad_or_trim
from .data import Clip

EQ_POINTS = 12  # an octave apart, from 31 Hz up
NOISE_OFFSETS = 2**21  # different stretches of white noise


@lru_cache(maxsize=8)
def eq_weights(samples: int, rate: int) -> np.ndarray:
    """(KNOTS, bins) weights that interpolate between the knots."""
    place = np.log2(np.maximum(scipy.fft.rfftfreq(samples, 1 / rate) / 31.25, 1))
    return np.maximum(1 - np.abs(place - np.arange(EQ_POINTS)[:, None]), 0).astype(np.float32)


@lru_cache(maxsize=8)
def eq_weights_on(samples: int, rate: int, device: torch.device) -> Tensor:
    return torch.from_numpy(eq_weights(samples, rate)).to(device)


def sample_eq(rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """The log gains of a random equaliser. `ripple` is in dB, and `tilt` a range of dB per octave."""
    decibels = rng.normal(0, ripple, EQ_POINTS) + rng.uniform(*tilt) * (np.arange(EQ_POINTS) - 4)
    return (decibels * np.log(10) / 20).astype(np.float32)


def eq_response(levels: Tensor, samples: int, rate: int) -> Tensor:
    """From (B, KNOTS) to a smooth gain for each bin."""
    return (levels @ eq_weights_on(samples, rate, levels.device)).exp()


@lru_cache(maxsize=8)
def white_noise_table(count: int, device: torch.device | str = "cpu") -> Tensor:
    """(ROWS, count) unit normal values: overlapping views of one table. Fresh ones would hold up the loader."""
    table = np.random.default_rng(0).standard_normal(NOISE_OFFSETS + count - 1, np.float32)
    return torch.from_numpy(table).to(device).unfold(0, count, 1)


def white_noise_spectrum(rows: Tensor, samples: int) -> Tensor:
    """Spectra of white noise, for (B,) random numbers under `ROWS`. Ready-made spectra pass through."""
    if rows.is_complex():
        return rows
    return torch.view_as_complex(white_noise_table(2 * (samples // 2 + 1), rows.device)[rows].unflatten(1, (-1, 2)))


def speed_perturb(samples: int, waves: Tensor, lengths: Tensor) -> Tensor:
    """The spectra of the first `lengths` samples of (B, any) played in `samples`, which changes speed and pitch."""
    pairs = zip(waves, lengths.tolist(), strict=True)
    spectra = (torch.fft.rfft(wave[:length], norm="forward") for wave, length in pairs)
    return torch.stack([F.pad(spectrum, (0, samples // 2 + 1 - len(spectrum))) for spectrum in spectra])


def fast_fft_size(samples: float) -> int:
    """The next length whose FFT is quick."""
    return scipy.fft.next_fast_len(round(samples), real=True)


def crop_for_speed(clip: Clip, samples: int, speed: float, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """A crop within `speed` of `samples` long, padded to the longest that it could be, and its own length."""
    shares = 1 + rng.uniform(-speed, speed), 1 + speed
    length, longest = (scipy.fft.next_fast_len(round(samples * share)) if speed else samples for share in shares)
    return pad_or_trim(clip.crop(length, rng)[0], longest), length


def spectrum_rms(spectra: Tensor) -> Tensor:
    """(B, 1) RMS values. Every bin but the first stands for two, and of that one only the real part is heard."""
    parts = torch.view_as_real(spectra).flatten(-2)
    return (2 * parts[..., 2:].square().sum(-1, keepdim=True) + parts[..., :1].square()).sqrt().clamp(min=1e-12)


def normalise_rms(spectra: Tensor, level: Tensor | float = 1.0) -> Tensor:
    return spectra * (level / spectrum_rms(spectra))


def to_waveform(spectra: Tensor, samples: int) -> Tensor:
    """The first and the last bin of a real signal are real. A CPU ignores any more, but cuFFT does not promise to."""
    parts = torch.view_as_real(spectra).clone()
    parts[..., 0, 1] = 0
    parts[..., -1, 1] *= samples % 2
    return torch.fft.irfft(torch.view_as_complex(parts), samples, norm="forward")


def apply_to_one(finish: Callable[[dict[str, Tensor]], dict[str, Tensor]], drawn: dict[str, Any]) -> dict[str, Any]:
    """Finishes one example, as a batch would be."""
    return {name: value.numpy()[0] for name, value in finish(default_collate([drawn])).items()}


def sample_lowpass(bandwidth: float, rng: np.random.Generator) -> np.ndarray:
    """From a brick wall to a cheap resampler's droop: the slope's centre and width, and where it folds, or 0. In Hz."""
    width = bandwidth * np.exp(rng.uniform(np.log(0.01), np.log(0.25)))
    centre = rng.uniform(min(0.88 * bandwidth + width / 2, bandwidth), bandwidth + 1e-6)
    return np.array([centre, width, bandwidth * (rng.random() < 0.5)], np.float32)


def apply_lowpass(spectra: Tensor, hertz: Tensor, filters: Tensor) -> Tensor:
    """Passes each of (B, bins) through its own `random_filter`."""
    centre, width, fold = filters[:, :, None].unbind(1)
    gain = (torch.pi / 2 * ((hertz - centre) / width + 0.5).clamp(0, 1)).cos().square()
    passed, bins = spectra * gain, torch.arange(len(hertz), device=hertz.device)
    # Resampling folds what the filter let through around the new Nyquist frequency, and filters it again.
    mirror = (2 * torch.searchsorted(hertz, fold.contiguous()) - bins).clamp(0, len(hertz) - 1)
    return torch.where(fold > 0, (passed + passed.gather(1, mirror).conj()) * gain, passed)
