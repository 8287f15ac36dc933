"""A baseline for bandwidth extension that needs no network: noise under a fixed spectral envelope.

The envelope is the mean log spectrum of other recordings. Each frame's noise follows the level of the input's top
octave. Axes: F frequency bins, N frames.
"""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch

from common.audio import Blocks, Sound, pad_or_trim
from common.data import Item
from common.errors import UserError
from tasks.chunks import overlap_add
from tasks.scoring.streams import pieces

_FFT_SIZE = 2048
_HOP = 512
_POWER_FLOOR = 1e-8  # the same as in LSD
_GRIFFIN_LIM_ITERATIONS = 5  # these bring the noise's own spectrum close to the envelope, which lowers LSD
_MAX_FILES = 40  # the envelope is fitted on at most this many files, spread evenly over the set
_MAX_SECONDS = 10  # and on this much of each


def _stft(audio: np.ndarray) -> torch.Tensor:
    """The complex spectrogram (F, N) of mono audio."""
    window = torch.hann_window(_FFT_SIZE)
    return torch.stft(torch.tensor(audio), _FFT_SIZE, _HOP, window=window, pad_mode="constant", return_complex=True)


def _log_power(spectrogram: torch.Tensor) -> torch.Tensor:
    return spectrogram.abs().square().clamp(min=_POWER_FLOOR).log()


class HeldOutEnvelopes:
    """Fits an envelope for each test item on other items of the set, so that it never sees the answer."""

    def __init__(self, items: Sequence[Item], rate: int, input_rate: int) -> None:
        self._spectra: list[tuple[Item, torch.Tensor]] = []
        for item in items[:: max(1, math.ceil(len(items) / _MAX_FILES))]:
            with contextlib.suppress(UserError):  # a bad test file is named when it is scored
                sound = item.parts["audio"].open()
                samples = min(_MAX_SECONDS * rate, sound.stats.samples * rate // sound.rate)
                if sound.rate > input_rate and sound.stats.level > 0 and samples:
                    start = next(pieces(sound.to(rate, 1), samples, samples))[0]
                    self._spectra.append((item, _log_power(_stft(start)).mean(1)))

    def for_item(self, item: Item) -> torch.Tensor | None:
        """The mean log spectrum (F,) of other speakers, or else of this speaker's other files. None if neither."""
        other_speakers = [spectrum for other, spectrum in self._spectra if other.group != item.group]
        other_files = [spectrum for other, spectrum in self._spectra if other.name != item.name]
        spectra = other_speakers or other_files
        return torch.stack(spectra).mean(0) if spectra else None


def extend_with_envelope(narrow: Sound, envelope: torch.Tensor, rate: int) -> Sound:
    """Resamples mono audio to `rate`, and fills the empty band with noise in the shape of `envelope`."""
    bandwidth = narrow.rate / 2
    hertz = torch.fft.rfftfreq(_FFT_SIZE, 1 / rate)
    top_octave = (hertz >= 0.45 * bandwidth) & (hertz < 0.9 * bandwidth)  # below the resampler's roll-off
    is_missing = hertz >= 0.95 * bandwidth
    shape = envelope - envelope[top_octave].mean()
    window = torch.hann_window(_FFT_SIZE)

    def blocks() -> Blocks:
        rng = np.random.default_rng(0)

        def process(chunks: np.ndarray) -> np.ndarray:
            samples = chunks.shape[-1]
            audio = pad_or_trim(chunks[0, 0], max(samples, _FFT_SIZE))
            level = _log_power(_stft(audio))[top_octave].mean(0)  # (N,)
            magnitude = torch.exp((shape[:, None] + level) / 2) * is_missing[:, None]  # (F, N)
            high_band = rng.standard_normal(len(audio), np.float32)
            for _ in range(_GRIFFIN_LIM_ITERATIONS):
                spectrogram = torch.polar(magnitude, _stft(high_band).angle())
                high_band = torch.istft(spectrogram, _FFT_SIZE, _HOP, window=window, length=len(audio)).numpy()
            return chunks + high_band[:samples]

        # The fade is short, since a cross-fade between two unrelated noises dips.
        return overlap_add(narrow.to(rate, 1).blocks(), process, 512 * _HOP, 8 * _HOP, fade=_HOP // 2, align=_HOP)

    return Sound(rate, 1, blocks)
