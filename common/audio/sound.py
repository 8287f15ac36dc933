"""Audio as a stream of blocks, and its conversion to other sample rates and channel counts."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import av
import numpy as np
import soxr

from ..errors import require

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
                remixed = (_remix(block, channels) for block in self.blocks())
            if rate == self.rate:
                return remixed
            return _resample_blocks(remixed, self.rate, rate, channels)

        return Sound(rate, channels, blocks)

    def _mono_blocks(self) -> Blocks:
        """The mean of the channels. At the end it raises `UserError` if they cancelled, as when one is inverted."""
        before = Stats(self.channels, hashed=False)
        after = Stats(1, hashed=False)
        for block in self.blocks():
            yield after.add(_remix(before.add(block), 1))
        unrelated_power = before.level**2 / self.channels  # the mean's power if the channels are uncorrelated
        problem = "the channels cancel when they are mixed to mono: invert one of them, or keep only one"
        require(after.level**2 >= 0.1 * unrelated_power, problem)

    @cached_property
    def stats(self) -> Stats:
        """Statistics of the whole recording. The first access makes one pass over the audio."""
        stats = Stats(self.channels)
        for block in self.blocks():
            stats.add(block)
        return stats


@cache
def _stereo_downmix(channels: int) -> np.ndarray:
    """FFmpeg's matrix (2, channels) from the usual surround layout. The centre goes to both sides, and LFE to none."""
    layout = "3.0" if channels == 3 else f"{channels}c"  # FFmpeg would take a third channel for LFE
    impulses = to_frame(np.eye(channels), 48000, layout)
    (mixed,) = av.AudioResampler("fltp", "stereo", threads=1).resample(impulses)
    return mixed.to_ndarray()


def _remix(audio: np.ndarray, channels: int) -> np.ndarray:
    """Changes the channel count: averages down to mono, mixes surround down to stereo, or repeats channels."""
    if len(audio) == channels:
        return audio
    if channels == 1:
        return audio.mean(0, keepdims=True)
    if len(audio) < channels:
        return audio[np.arange(channels) % len(audio)]
    require(
        channels == 2 and len(audio) <= 8, f"its {len(audio)} channels have no usual mix to {channels}: mix it first"
    )
    return _stereo_downmix(len(audio)) @ audio


def scaled(sound: Sound, gain: float) -> Sound:
    return Sound(sound.rate, sound.channels, lambda: (block * np.float32(gain) for block in sound.blocks()))


def to_frame(block: np.ndarray, rate: int, layout: str, position: int | None = None) -> av.AudioFrame:
    """A block as an interleaved frame for FFmpeg, which begins `position` samples into its stream."""
    frame = av.AudioFrame.from_ndarray(block.T.astype(np.float32, "C").reshape(1, -1), "flt", layout)
    frame.sample_rate = rate
    frame.pts = position
    return frame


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


def _resample_blocks(blocks: Blocks, rate: int, new_rate: int, channels: int) -> Blocks:
    """Resamples a stream. The filter keeps its state between blocks, so their borders leave no trace."""
    stream = soxr.ResampleStream(rate, new_rate, channels)
    for block in blocks:
        yield stream.resample_chunk(np.ascontiguousarray(block.T)).T
    yield stream.resample_chunk(np.zeros((0, channels), np.float32), last=True).T


def windows(blocks: Blocks, size: int, hop: int, align: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yields a chunk of `size` samples every `hop`, with the number of its leading samples that are only context.

    Only the last chunk has context. If it is short, it is extended backwards by a multiple of `align` samples, so
    that a model sees real audio there rather than padding.
    """
    buffer: np.ndarray | None = None
    start = 0  # where the next chunk begins in the buffer
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block], axis=-1)
        while buffer.shape[-1] > start + size:
            yield buffer[..., start : start + size], 0
            buffer = buffer[..., start:]  # keeps the chunk just yielded, as context for the last one
            start = hop
    if buffer is not None and buffer.shape[-1]:
        missing = start + size - buffer.shape[-1]
        context = min(start, missing) // align * align
        yield buffer[..., start - context :], context
