"""Undoing two faults that mislead an extender: a DC offset, and the spectral images that unfiltered upsampling leaves.

Axes: T frames, F bins.
"""

from collections.abc import Callable

import numpy as np
import scipy

from common.audio import Sound
from tasks.chunks import overlap_add

NEGLIGIBLE_OFFSET = 0.02  # as a share of the RMS; it changes the treble of "s" sounds by about 0.1 dB
BIN_HZ = 25  # divides each of `LOW_RATES`, so that each bin's mirror image is a bin too
LOW_RATES = (8000, 11025, 12000, 16000, 22050, 24000)  # sample rates whose images are looked for
MAX_IMAGE_ERROR_DB = 3.5  # treble is an image if its bins are, on average, this close to the level of one
METHODS = ("repeat", "linear", "catmull_rom", "cubic_spline", "zeros")  # ways to fill in the new samples


def dc_offset(audio: np.ndarray, rate: int) -> np.ndarray:
    """The mean of (..., samples) over the half second around each sample, since an offset may drift."""
    for _ in range(2):  # a triangular window, which leaks far less of the bass
        audio = scipy.ndimage.uniform_filter1d(audio, rate // 4 | 1)  # an odd size is centred
    # Where the window passes an end, the drift is extrapolated.
    edge = min(rate // 4, (audio.shape[-1] - 1) // 3)
    padding = [(0, 0)] * (audio.ndim - 1) + [(edge, edge)]
    audio = np.pad(audio[..., edge : audio.shape[-1] - edge], padding, "reflect", reflect_type="odd")
    return audio.round(9)  # without the running sum's rounding errors, digital silence stays zero


def without_dc_offset(sound: Sound) -> Sound:
    """The sound less its offset, or the very same samples if that is too small to matter in any channel."""
    rate = sound.rate

    def mapped(process: Callable[[np.ndarray], np.ndarray]) -> Sound:
        return Sound(rate, sound.channels, lambda: overlap_add(sound.blocks(), process, 8 * rate, rate, fade=0))

    if mapped(lambda chunks: dc_offset(chunks, rate)).stats.peak <= NEGLIGIBLE_OFFSET * sound.stats.std.min():
        return sound
    return mapped(lambda chunks: chunks - dc_offset(chunks, rate))


def _response(hertz: np.ndarray, low_rate: int, rate: int, method: str) -> np.ndarray:
    """The gain at these frequencies of interpolating from `low_rate` to `rate`.

    It is the Fourier transform of the method's kernel. For a B-spline of degree n, that is sinc ** (n + 1).
    """
    folded = hertz / rate if rate % low_rate == 0 else 0  # then the higher images fall exactly onto the lower ones
    sinc = np.sinc(hertz / low_rate) / np.sinc(folded)
    cubic = sinc**4 * (2 + np.cos(2 * np.pi * folded))  # three times the cubic B-spline's
    if method == "catmull_rom":
        return np.abs(cubic - 2 * sinc**3 * np.cos(np.pi * hertz / low_rate) * np.cos(np.pi * folded))
    if method == "cubic_spline":
        return cubic / (2 + np.cos(2 * np.pi * hertz / low_rate))
    return np.abs(sinc) ** {"zeros": 0, "repeat": 1, "linear": 2}[method]


def _find_interpolation(audio: np.ndarray, rate: int) -> tuple[int, str] | None:
    """The original sample rate and the method of an interpolation that explains the treble of (samples,), if any."""
    size = rate // BIN_HZ
    if len(audio) < 4 * size:
        return None
    frames = np.lib.stride_tricks.sliding_window_view(audio, size)[:: size // 2]
    magnitude = np.abs(scipy.fft.rfft(frames * scipy.signal.get_window("hann", size))) + 1e-12  # (T, F)
    for low_rate in (low_rate for low_rate in LOW_RATES if low_rate < 0.8 * rate):
        period = low_rate // BIN_HZ
        images = np.arange(period // 2 + 2, min(period - 4, size // 2))  # bins; those of the lowest bass are left out
        sources = period - images
        errors = {}
        for method in METHODS:
            image_gain, source_gain = (_response(BIN_HZ * bins, low_rate, rate, method) for bins in (images, sources))
            expected = magnitude[:, sources] * image_gain / source_gain
            error_db = 20 * np.abs(np.log10(magnitude[:, images] / expected))
            errors[method] = np.average(error_db, weights=expected)
        if min(errors.values()) < MAX_IMAGE_ERROR_DB:
            return low_rate, min(errors, key=errors.__getitem__)
    return None


def _filter_images(audio: np.ndarray, rate: int) -> np.ndarray:
    """If (samples,) was interpolated, removes the images and undoes the droop below them."""
    found = _find_interpolation(audio, rate)
    if not found:
        return audio
    low_rate, method = found
    hertz = np.linspace(0, rate / 2, len(audio), endpoint=False).clip(max=low_rate / 2)
    low_pass = np.interp(hertz, [0.475 * low_rate, 0.5 * low_rate], [1, 0])
    gain = low_pass / _response(hertz, low_rate, rate, method)
    return scipy.fft.idct(scipy.fft.dct(audio) * gain).astype(np.float32)  # unlike an FFT, it does not wrap around


def without_images(sound: Sound) -> Sound:
    """The sound as a good resampler would have left it. Each second of each channel is judged by itself."""

    def process(chunks: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(_filter_images, -1, chunks, sound.rate)

    rate = sound.rate
    return Sound(rate, sound.channels, lambda: overlap_add(sound.blocks(), process, rate, rate // 5, fade=rate // 50))
