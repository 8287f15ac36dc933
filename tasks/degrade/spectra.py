"""Speed perturbation, random equalisers, white noise and low-pass filters, in the frequency domain.

Axes: B batch, F frequency bins. A spectrum is the rfft of a whole example with norm="forward", so F = samples // 2 + 1.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from common.audio import pad_or_trim
from common.data import Batch, Clip, Example

EQ_POINTS = 12  # control points of the random equaliser, an octave apart from 31.25 Hz up
NOISE_OFFSETS = 2**21  # number of positions in the white-noise table at which an example's noise can start


# Speed perturbation


def fast_fft_size(samples: float) -> int:
    """Rounds a length up to one whose real FFT is fast."""
    return scipy.fft.next_fast_len(round(samples), real=True)


def crop_for_speed(clip: Clip, samples: int, speed: float, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Takes a random mono crop for `speed_perturb`, whose length is `samples` times a factor within 1 +- `speed`.

    Returns the crop, zero-padded to the longest possible length so that crops can be batched, and its true length.
    """
    factor = 1 + rng.uniform(-speed, speed)
    if speed:
        length = scipy.fft.next_fast_len(round(samples * factor))
        max_length = scipy.fft.next_fast_len(round(samples * (1 + speed)))
    else:
        length = max_length = samples
    return pad_or_trim(clip.crop(length, rng)[0], max_length), length


def speed_perturb(samples: int, waves: Tensor, lengths: Tensor) -> Tensor:
    """Resamples the first `lengths[i]` samples of each wave to `samples`, which changes both speed and pitch.

    Takes waves (B, any length) and lengths (B,), and returns spectra (B, F).
    """
    bins = samples // 2 + 1
    spectra = []
    for wave, length in zip(waves, lengths.tolist(), strict=True):
        spectrum = torch.fft.rfft(wave[:length], norm="forward")
        spectra.append(F.pad(spectrum, (0, bins - len(spectrum))))  # negative padding truncates
    return torch.stack(spectra)


# Random equaliser


def sample_eq(rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """Samples a random equaliser, as the natural log of its gain at each control point: (EQ_POINTS,).

    `ripple` is each point's standard deviation in dB, and `tilt` the range of the overall slope in dB per octave.
    """
    ripple_db = rng.normal(0, ripple, EQ_POINTS)
    tilt_db = rng.uniform(*tilt) * (np.arange(EQ_POINTS) - 4)  # pivots at 500 Hz
    return ((ripple_db + tilt_db) * np.log(10) / 20).astype(np.float32)


@lru_cache(maxsize=8)
def _eq_weights(samples: int, rate: int, device: torch.device) -> Tensor:
    """Triangular weights, (EQ_POINTS, F), that interpolate between the control points in log frequency."""
    frequencies = scipy.fft.rfftfreq(samples, 1 / rate)
    octaves = np.log2(np.maximum(frequencies / 31.25, 1))
    distance = np.abs(octaves - np.arange(EQ_POINTS)[:, None])
    return torch.from_numpy(np.maximum(1 - distance, 0).astype(np.float32)).to(device)


def eq_response(levels: Tensor, samples: int, rate: int) -> Tensor:
    """Interpolates log gains from `sample_eq`, (B, EQ_POINTS), into a linear gain for each bin, (B, F)."""
    return (levels @ _eq_weights(samples, rate, levels.device)).exp()


# White noise


@lru_cache(maxsize=8)
def white_noise_table(count: int, device: torch.device | str = "cpu") -> Tensor:
    """Standard normal values, (NOISE_OFFSETS, count), whose rows are overlapping views of one fixed sequence.

    Sampling fresh noise for each example would hold up the data loader.
    """
    table = np.random.default_rng(0).standard_normal(NOISE_OFFSETS + count - 1, np.float32)
    return torch.from_numpy(table).to(device).unfold(0, count, 1)


def white_noise_spectrum(rows: Tensor, samples: int) -> Tensor:
    """Looks up white-noise spectra, (B, F), for random integers (B,) below `NOISE_OFFSETS`."""
    bins = samples // 2 + 1
    values = white_noise_table(2 * bins, rows.device)[rows]  # (B, 2F)
    return torch.view_as_complex(values.unflatten(1, (-1, 2)))


# Low-pass filter


def sample_lowpass(bandwidth: float, rng: np.random.Generator) -> np.ndarray:
    """Samples a low-pass filter that ranges from a brick wall to a cheap resampler's roll-off and aliasing.

    Returns three frequencies in Hz: the centre and the width of the transition band, and the Nyquist frequency about
    which the signal aliases. The last is 0, for no aliasing, half of the time.
    """
    width = bandwidth * np.exp(rng.uniform(np.log(0.01), np.log(0.25)))
    lowest_centre = min(0.88 * bandwidth + width / 2, bandwidth)
    centre = rng.uniform(lowest_centre, bandwidth + 1e-6)
    nyquist = bandwidth if rng.random() < 0.5 else 0
    return np.array([centre, width, nyquist], np.float32)


def apply_lowpass(spectra: Tensor, hertz: Tensor, filters: Tensor) -> Tensor:
    """Filters spectra (B, F), each with its own row of `filters` (B, 3) from `sample_lowpass`.

    `hertz` (F,) is the frequency of each bin.
    """
    centre, width, nyquist = filters[:, :, None].unbind(1)  # each (B, 1)
    transition = ((hertz - centre) / width + 0.5).clamp(0, 1)  # 0 in the passband, 1 in the stopband
    gain = (torch.pi / 2 * transition).cos().square()
    filtered = spectra * gain

    # Resampling mirrors what the filter let through about the new Nyquist frequency, and then filters it again.
    bins = torch.arange(len(hertz), device=hertz.device)
    nyquist_bin = torch.searchsorted(hertz, nyquist.contiguous())
    mirrored_bins = (2 * nyquist_bin - bins).clamp(0, len(hertz) - 1)
    # The conjugate, in two parts because MPS cannot gather complex tensors.
    mirrored = torch.complex(filtered.real.gather(1, mirrored_bins), -filtered.imag.gather(1, mirrored_bins))
    aliased = (filtered + mirrored) * gain
    return torch.where(nyquist > 0, aliased, filtered)


def butterworth_gain(ratio: Tensor, order: Tensor) -> Tensor:
    """A Butterworth filter's magnitude. `ratio` is frequency over cut-off for a low-pass, or the inverse."""
    return (1 + ratio.clamp(min=0.1) ** (2 * order)).rsqrt()  # the clamp avoids slow subnormal numbers


# Levels, and the way back to waveforms


def spectrum_rms(spectra: Tensor) -> Tensor:
    """The RMS of the waveforms, (B, 1), computed from their spectra (B, F) by Parseval's theorem.

    Every bin but DC also stands for its negative frequency. Only the real part of DC reaches the waveform.
    """
    parts = torch.view_as_real(spectra).flatten(-2)  # (B, 2F): real and imaginary parts, interleaved
    ac_power = 2 * parts[..., 2:].square().sum(-1, keepdim=True)
    dc_power = parts[..., :1].square()
    return (ac_power + dc_power).sqrt().clamp(min=1e-12)


def normalise_rms(spectra: Tensor, level: Tensor | float = 1.0) -> Tensor:
    """Scales spectra (B, F) so that their waveforms have an RMS of `level`, which is a number or (B, 1)."""
    return spectra * (level / spectrum_rms(spectra))


def to_waveform(spectra: Tensor, samples: int) -> Tensor:
    """Inverts spectra (B, F) to waveforms (B, samples)."""
    # The DC and Nyquist bins of a real signal are real. The CPU's FFT ignores their imaginary parts, but cuFFT does
    # not promise to.
    parts = torch.view_as_real(spectra).clone()
    parts[..., 0, 1] = 0
    if samples % 2 == 0:  # an odd length has no Nyquist bin
        parts[..., -1, 1] *= 0
    return torch.fft.irfft(torch.view_as_complex(parts), samples, norm="forward")


def apply_to_one(transform: Callable[[Batch], Batch], example: Example) -> Example:
    """Applies a function of batches to a single example. Returns arrays without a batch axis."""
    batch = transform(default_collate([example]))
    return {name: value.numpy()[0] for name, value in batch.items()}
