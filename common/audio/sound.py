"""Audio as a stream of blocks, and its conversion to other sample rates and channel counts."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import soxr

from ..errors import warn

BLOCK = 65536  # samples per block when audio is streamed
Blocks = Iterable[np.ndarray]  # consecutive pieces of one signal, each (channels, any length)
SILENCE_RMS = 1e-9  # floor on an RMS level, so that digital silence can be normalised


class Stats:
    """Running statistics of a whole recording, accumulated block by block."""

    def __init__(self, channels: int, hashed: bool = True) -> None:
        self.hashed = hashed  # whether `digest` is wanted, which takes longer than all the rest
        self.samples = 0
        self.peak = 0.0
        self.hash = hashlib.blake2b(digest_size=8)
        self.total = np.zeros((channels, 1))  # sum of the samples
        self.squares = np.zeros((channels, 1))  # sum of the squared samples

    def add(self, block: np.ndarray) -> np.ndarray:
        """Accumulates a (channels, samples) block, and returns it so that this can be mapped over a stream."""
        self.samples += block.shape[1]
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))
        self.total += block.sum(1, keepdims=True, dtype=np.float64)
        self.squares += np.square(block, dtype=np.float64).sum(1, keepdims=True)
        if self.hashed:
            self.hash.update(block.T.tobytes())
        return block

    @property
    def mean(self) -> np.ndarray:
        """The mean of each channel, (channels, 1)."""
        return (self.total / max(self.samples, 1)).astype(np.float32)

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of each channel, (channels, 1)."""
        count = max(self.samples, 1)
        variance = self.squares / count - (self.total / count) ** 2
        return np.sqrt(np.maximum(variance, 0)).astype(np.float32)

    @property
    def level(self) -> float:
        """The RMS level over all channels, without their DC offsets."""
        return float(np.sqrt(np.square(self.std, dtype=np.float64).mean()))

    @property
    def digest(self) -> str:
        """A hash of the decoded samples, which is therefore the same in any lossless container."""
        return self.hash.hexdigest()


@dataclass
class Sound:
    """Audio that can be streamed block by block, any number of times."""

    rate: int  # sample rate in Hz
    channels: int
    blocks: Callable[[], Blocks]  # each call starts a new pass over the audio
    # Is told of any flaw that reading the audio reveals. By default each message is printed once.
    on_warning: Callable[[str], None] = field(default_factory=lambda: cache(warn), kw_only=True, compare=False)

    @classmethod
    def of(cls, audio: np.ndarray, rate: int) -> "Sound":
        """Wraps an array of shape (samples,) or (channels, samples)."""
        audio = np.atleast_2d(audio).astype(np.float32, copy=False)
        starts = range(0, audio.shape[1], BLOCK)
        return cls(rate, len(audio), lambda: (audio[:, start : start + BLOCK] for start in starts))

    def read(self) -> np.ndarray:
        """Loads all the audio into one (channels, samples) array."""
        empty = np.zeros((self.channels, 0), np.float32)  # there may be no blocks
        return np.concatenate([empty, *self.blocks()], axis=1)

    def to(self, rate: int, channels: int) -> "Sound":
        """The same audio at another sample rate and channel count, converted lazily as it is read."""
        if (rate, channels) == (self.rate, self.channels):
            return self

        def blocks() -> Blocks:
            if channels == 1 and self.channels > 1:
                remixed = self._mono_blocks()
            else:
                remixed = (remix(block, channels) for block in self.blocks())
            if rate == self.rate:
                return remixed
            return resample_blocks(remixed, self.rate, rate, channels)

        return Sound(rate, channels, blocks, on_warning=self.on_warning)

    def _mono_blocks(self) -> Blocks:
        """The mean of the channels. At the end it warns if they cancelled, as they do when one is inverted."""
        energy_of_channels = 0.0
        energy_of_sum = 0.0  # about the same if the channels are unrelated, and more if they are alike
        for block in self.blocks():
            mono = remix(block, 1)
            energy_of_channels += float(np.square(block).sum())
            energy_of_sum += float(np.square(mono).sum()) * self.channels**2
            yield mono
        if energy_of_sum < 0.1 * energy_of_channels:
            self.on_warning("the channels cancel when they are mixed to mono: invert one of them, or keep only one")

    @cached_property
    def stats(self) -> Stats:
        """Statistics of the whole recording. The first access makes one pass over the audio."""
        stats = Stats(self.channels)
        for block in self.blocks():
            stats.add(block)
        return stats


def remix(audio: np.ndarray, channels: int) -> np.ndarray:
    """Changes the channel count: averages down to mono, and otherwise repeats or drops channels."""
    if len(audio) == channels:
        return audio
    if channels == 1:
        return audio.mean(0, keepdims=True)
    return audio[np.arange(channels) % len(audio)]


def pad_or_trim(audio: np.ndarray, samples: int) -> np.ndarray:
    """Trims or zero-pads the end of the last axis to a length of `samples`."""
    missing = samples - audio.shape[-1]
    if missing <= 0:
        return audio[..., :samples]
    return np.pad(audio, [(0, 0)] * (audio.ndim - 1) + [(0, missing)])


def resample(audio: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    """Resamples the last axis of an array of any shape."""
    if rate == new_rate:
        return audio
    columns = audio.reshape(-1, audio.shape[-1]).T  # soxr takes (samples, channels)
    resampled = soxr.resample(columns, rate, new_rate)
    return np.ascontiguousarray(resampled.T).reshape(*audio.shape[:-1], len(resampled))


def resample_blocks(blocks: Blocks, rate: int, new_rate: int, channels: int) -> Blocks:
    """Resamples a stream. The filter keeps its state between blocks, so their borders leave no trace."""
    stream = soxr.ResampleStream(rate, new_rate, channels)
    for block in blocks:
        yield stream.resample_chunk(np.ascontiguousarray(block.T)).T
    yield stream.resample_chunk(np.zeros((0, channels), np.float32), last=True).T
