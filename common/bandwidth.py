"""Finding where a recording's treble ends, and taking treble away in the many ways that the world does."""

import numpy as np
import scipy
import torch
from torch import Tensor

from .audio import Sound

KEEP = 0.91  # of the bandwidth, which any usual low-pass filter leaves nearly untouched
USUAL = np.array([4000, 5512.5, 6000, 8000, 11025, 12000, 16000])  # half of the common sample rates
CLIFF_DB, EDGE_DB, LOWEST, STEP = 22, 12, 2500, 50


def average_spectrum(sound: Sound) -> np.ndarray:
    """Mean power in dB, every `STEP` Hz or so up to half the rate."""
    size = 2 * round(sound.rate / STEP / 2)
    window, total = scipy.signal.get_window("blackmanharris", size), np.full(size // 2 + 1, 1e-30)
    for block in sound.blocks():
        if block.shape[1] >= size:
            frames = np.lib.stride_tricks.sliding_window_view(block, size, axis=1)[:, :: size // 2]
            total += np.square(np.abs(scipy.fft.rfft(frames * window))).sum((0, 1))
    return 10 * np.log10(total)


def find_bandwidth(sound: Sound) -> float:
    """The lowest cliff in the average spectrum that does not recover for half an octave, else half the rate."""
    level = average_spectrum(sound)
    hertz = np.linspace(0, sound.rate / 2, len(level))
    # Not all that lies higher: upsampling leaves faint images of the bass an octave above the edge.
    ceiling = np.array([level[place : int(1.45 * place) + 1].max() for place in range(len(level))])
    places = np.flatnonzero((hertz >= LOWEST) & (hertz * 1.12 < sound.rate / 2))
    before = np.array([np.median(level[int(0.85 * place) : place]) for place in places])
    drops = before - ceiling[(1.12 * places).astype(int)]
    if not (drops > CLIFF_DB).any():
        return sound.rate / 2
    cliff = np.argmax(drops > CLIFF_DB)
    edge = hertz[np.argmax((ceiling < before[cliff] - EDGE_DB) & (hertz > 0.85 * hertz[places[cliff]]))]
    nearest = USUAL[np.abs(USUAL - edge).argmin()]
    if 0.93 < edge / nearest < 1.05:
        return float(min(nearest, sound.rate / 2))
    # A cheap resampler droops before its half rate, and leaves an image of loud sounds well beyond it.
    for usual in USUAL[(edge > USUAL) & (edge < 1.25 * USUAL) & (edge < 15_000)]:
        passed, at_edge = (np.median(level[np.abs(hertz / usual - centre) < 0.05]) for centre in (0.85, 1.02))
        if passed - at_edge > 4:
            return float(usual)
    return float(edge)


def random_filter(bandwidth: float, rng: np.random.Generator) -> np.ndarray:
    """From a brick wall to a cheap resampler's droop: the slope's centre and width, and where it folds, or 0. In Hz."""
    width = bandwidth * np.exp(rng.uniform(np.log(0.01), np.log(0.25)))
    centre = rng.uniform(min(0.88 * bandwidth + width / 2, bandwidth), bandwidth + 1e-6)
    return np.array([centre, width, bandwidth * (rng.random() < 0.5)], np.float32)


def filtered(spectra: Tensor, hertz: Tensor, filters: Tensor) -> Tensor:
    """Passes each of (B, bins) through its own `random_filter`."""
    centre, width, fold = filters[:, :, None].unbind(1)
    gain = (torch.pi / 2 * ((hertz - centre) / width + 0.5).clamp(0, 1)).cos().square()
    passed, bins = spectra * gain, torch.arange(len(hertz), device=hertz.device)
    # Resampling folds what the filter let through around the new Nyquist frequency, and filters it again.
    mirror = (2 * torch.searchsorted(hertz, fold.contiguous()) - bins).clamp(0, len(hertz) - 1)
    return torch.where(fold > 0, (passed + passed.gather(1, mirror).conj()) * gain, passed)


def low_pass(spectrum: np.ndarray, hertz: np.ndarray, bandwidth: float, rng: np.random.Generator) -> np.ndarray:
    """One spectrum through a random filter."""
    spectra, filters = torch.tensor(spectrum.copy())[None], torch.tensor(random_filter(bandwidth, rng))[None]
    return filtered(spectra, torch.tensor(hertz).float(), filters)[0].numpy().astype(np.complex64)
