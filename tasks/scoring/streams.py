"""Reading long audio in pieces and frames, so that scoring it takes constant memory."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from common.audio import BLOCK, Blocks, Sound, pad_or_trim
from common.errors import require

_SPOOL_BYTES = 2**24  # a spooled sound that is larger than this moves from memory to a temporary file


def spooled(sound: Sound) -> Sound:
    """Reads a sound once and stores it, so that later passes do not run a network or a decoder again."""
    file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
    channels = sound.channels
    for block in sound.blocks():
        require(np.isfinite(block).all(), "the model gave NaN or infinite samples")
        file.write(block.astype(np.float32, copy=False).T.tobytes())
    total_bytes = file.tell()
    block_bytes = 4 * channels * BLOCK

    def blocks() -> Blocks:
        for offset in range(0, total_bytes, block_bytes):
            file.seek(offset)
            yield np.frombuffer(file.read(block_bytes), np.float32).reshape(-1, channels).T

    weakref.finalize(blocks, file.close)
    return Sound(sound.rate, channels, blocks)


def _cut(sound: Sound, sizes: Iterable[int]) -> Iterator[np.ndarray]:
    """Consecutive pieces (channels, size) of the given sizes. Past the sound's end they hold zeros."""
    blocks = iter(sound.blocks())
    buffer = np.zeros((sound.channels, 0), np.float32)
    for size in sizes:
        while buffer.shape[1] < size and (block := next(blocks, None)) is not None:
            buffer = np.concatenate([buffer, block], axis=1)
        yield pad_or_trim(buffer, size)
        buffer = buffer[:, size:]


def pieces(sound: Sound, samples: int, size: int) -> Iterator[np.ndarray]:
    """The sound, trimmed or zero-padded to `samples`, in pieces (channels, size). The last may be shorter."""
    return _cut(sound, (min(size, samples - start) for start in range(0, samples, size)))


def equal_pieces(sound: Sound, max_seconds: float) -> Iterator[np.ndarray]:
    """The sound in as few equal pieces as `max_seconds` allows, cut where np.array_split would cut."""
    samples = sound.stats.samples
    count = math.ceil(samples / sound.rate / max_seconds)
    return _cut(sound, (samples // count + (index < samples % count) for index in range(count)))


def stacked(sounds: Sequence[Sound], samples: int) -> Sound:
    """One sound with the channels of all these, each trimmed or zero-padded to `samples`. They share a rate."""

    def blocks() -> Blocks:
        for parts in zip(*(pieces(sound, samples, BLOCK) for sound in sounds), strict=True):
            yield np.concatenate(parts)

    return Sound(sounds[0].rate, sum(sound.channels for sound in sounds), blocks)


def frames(sound: Sound, size: int, hop: int, centred: bool = False) -> Iterator[np.ndarray]:
    """Every whole frame of the sound, in batches (channels, frames, size). `centred` pads both ends with zeros."""
    padding = np.zeros((sound.channels, size // 2 if centred else 0), np.float32)
    buffer = np.zeros((sound.channels, 0), np.float32)
    for block in itertools.chain([padding], sound.blocks(), [padding]):
        buffer = np.concatenate([buffer, block], axis=1)
        if buffer.shape[1] >= size:
            batch = np.lib.stride_tricks.sliding_window_view(buffer, size, axis=1)[:, ::hop]
            yield batch
            buffer = buffer[:, batch.shape[1] * hop :]
