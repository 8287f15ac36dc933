"""Decoding, resampling and writing. Audio is a float32 array of shape (channels, samples)."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from .errors import UserError, require
from .files import atomic_write

MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 768_000, 64
BLOCK = 65536
FORMATS = {  # --format: extension, container, encoding
    "wav": ("wav", "WAV", "FLOAT"),
    "wav16": ("wav", "WAV", "PCM_16"),
    "wav24": ("wav", "WAV", "PCM_24"),
    "flac": ("flac", "FLAC", "PCM_24"),
    "mp3": ("mp3", "MP3", "MPEG_LAYER_III"),
    "ogg": ("ogg", "OGG", "VORBIS"),
}
Blocks = Iterable[np.ndarray]
SILENCE_RMS = 1e-9  # stands in for the level of digital silence


class Stats:
    """Statistics of a whole recording, gathered block by block. `mean` and `std` are (channels, 1)."""

    def __init__(self, channels: int) -> None:
        self.samples, self.peak, self.hash = 0, 0.0, hashlib.blake2b(digest_size=8)
        self.total, self.squares = np.zeros((2, channels, 1))

    def add(self, block: np.ndarray) -> np.ndarray:
        self.samples += block.shape[1]
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))
        self.total += block.sum(1, keepdims=True, dtype=np.float64)
        self.squares += np.square(block, dtype=np.float64).sum(1, keepdims=True)
        self.hash.update(block.T.tobytes())
        return block

    @property
    def mean(self) -> np.ndarray:
        return (self.total / max(self.samples, 1)).astype(np.float32)

    @property
    def std(self) -> np.ndarray:
        count = max(self.samples, 1)
        return np.sqrt(np.maximum(self.squares / count - (self.total / count) ** 2, 0)).astype(np.float32)

    @property
    def level(self) -> float:
        """The deviation over all channels."""
        return float(np.sqrt(np.square(self.std, dtype=np.float64).mean()))

    @property
    def digest(self) -> str:
        """Of the decoded samples, so it is the same in any lossless container."""
        return self.hash.hexdigest()


@dataclass
class Sound:
    """Audio that can be read block by block, any number of times."""

    rate: int
    channels: int
    blocks: Callable[[], Blocks]

    @classmethod
    def of(cls, audio: np.ndarray, rate: int) -> "Sound":
        audio = np.atleast_2d(audio).astype(np.float32, copy=False)
        starts = range(0, audio.shape[1], BLOCK)
        return cls(rate, len(audio), lambda: (audio[:, start : start + BLOCK] for start in starts))

    def read(self) -> np.ndarray:
        return np.concatenate([np.zeros((self.channels, 0), np.float32), *self.blocks()], axis=1)

    def to(self, rate: int, channels: int) -> "Sound":
        if (rate, channels) == (self.rate, self.channels):
            return self

        def blocks() -> Blocks:
            mixed = (remix(block, channels) for block in self.blocks())
            return mixed if rate == self.rate else resample_blocks(mixed, self.rate, rate, channels)

        return Sound(rate, channels, blocks)

    @cached_property
    def stats(self) -> Stats:
        stats = Stats(self.channels)
        for block in self.blocks():
            stats.add(block)
        return stats


def promised_seconds(container: av.container.InputContainer) -> float:
    """The length that the header states, or 0 where FFmpeg could only guess one from the bit rate."""
    stream, kind = container.streams.audio[0], container.format.name
    stated = kind in ("wav", "aiff", "flac") or (kind == "mp3" and stream.start_time)  # which an MP3's header sets
    return float((stream.duration or 0) * (stream.time_base or 0)) if stated else 0


def require_whole_wav(file: Path | bytes) -> None:
    """FFmpeg hides that a WAV file is shorter than its header says. One written to a pipe says about 2 or 4 GB."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        head, size = stream.read(8), stream.seek(0, io.SEEK_END)
    stated = int.from_bytes(head[4:], "little") if head.startswith(b"RIFF") else 0
    # Some writers count the header in, or a padding byte that they leave out.
    require(stated <= size + 64 or stated >= 0x7F000000, f"it is truncated, to {size} of {stated + 8} bytes")


def open_sound(file: Path | bytes) -> Sound:
    """Opens the first audio stream of a file. Reading it raises `UserError` if it is damaged."""

    def frames() -> Iterator[av.AudioFrame]:
        # An absolute path, because FFmpeg reads "take:1.wav" as a protocol.
        source = io.BytesIO(file) if isinstance(file, bytes) else str(file.absolute())
        try:
            with av.open(source, mode="r", metadata_errors="ignore") as container:
                require(container.streams.audio, "it has no audio stream")
                # Packed, not planar: PyAV mishandles eight planes or more.
                to_float = av.AudioResampler(format="flt", frame_size=BLOCK)
                seconds, promised = 0.0, promised_seconds(container)
                for frame in itertools.chain(container.decode(audio=0), [None]):
                    seconds += frame.samples / frame.sample_rate if frame else 0
                    yield from to_float.resample(frame)
                require(seconds > promised - 0.1, f"it is truncated, to {seconds:.1f} of {promised:.1f} s")
        except (av.FFmpegError, ValueError) as error:
            raise UserError(f"it cannot be decoded as audio ({getattr(error, 'strerror', error)})") from None

    def blocks() -> Blocks:
        for frame in frames():
            block = frame.to_ndarray().reshape(-1, channels).T
            require(np.isfinite(block).all(), "it holds NaN or infinite samples")
            yield block

    first = next(frames(), None)
    if first is None:
        raise UserError("it holds no samples")
    require_whole_wav(file)
    rate, channels = first.sample_rate, first.layout.nb_channels
    require(MIN_RATE <= rate <= MAX_RATE, f"its rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
    require(channels <= MAX_CHANNELS, f"it has {channels} channels, and the limit is {MAX_CHANNELS}")
    return Sound(rate, channels, blocks)


def remix(audio: np.ndarray, channels: int) -> np.ndarray:
    """Averages to mono, or else repeats or drops channels to reach the count."""
    if len(audio) == channels:
        return audio
    return audio.mean(0, keepdims=True) if channels == 1 else audio[np.arange(channels) % len(audio)]


def pad_or_trim(audio: np.ndarray, samples: int) -> np.ndarray:
    """Cuts or zero-pads the last axis."""
    missing = samples - audio.shape[-1]
    return audio[..., :samples] if missing <= 0 else np.pad(audio, [(0, 0)] * (audio.ndim - 1) + [(0, missing)])


def resample(audio: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    """Resamples the last axis."""
    if rate == new_rate:
        return audio
    columns = soxr.resample(audio.reshape(-1, audio.shape[-1]).T, rate, new_rate)
    return np.ascontiguousarray(columns.T).reshape(*audio.shape[:-1], len(columns))


def resample_blocks(blocks: Blocks, rate: int, new_rate: int, channels: int) -> Blocks:
    stream = soxr.ResampleStream(rate, new_rate, channels)
    for block in blocks:
        yield stream.resample_chunk(np.ascontiguousarray(block.T)).T
    yield stream.resample_chunk(np.zeros((0, channels), np.float32), last=True).T


def write(paths: list[Path], sound: Sound, kind: str = "wav", expected_seconds: float = 0) -> float:
    """Shares the sound's channels out among `paths` and returns the gain that it applied.

    Only float WAV can exceed full scale. In other formats all files are turned down alike, never clipped.
    """
    _, container, encoding = FORMATS[kind]
    channels = sound.channels // len(paths)
    if container == "WAV" and expected_seconds * sound.rate * channels * 4 > 4e9:
        container = "RF64"

    def write_with(gain: float, scratches: list[Path]) -> float:
        peak = 0.0
        with ExitStack() as stack:
            settings = (sound.rate, channels, encoding, None, container)
            files = [stack.enter_context(soundfile.SoundFile(bytes(path), "w", *settings)) for path in scratches]
            for block in sound.blocks():
                require(np.isfinite(block).all(), "the model gave NaN or infinite samples")
                peak = max(peak, float(np.abs(block).max(initial=0)))
                for file, part in zip(files, np.split(block * gain, len(files)), strict=True):
                    file.write(part.T)
        return peak

    with ExitStack() as stack:
        scratches = [stack.enter_context(atomic_write(path)) for path in paths]
        try:
            peak = write_with(1.0, scratches)
            if peak <= 1 or encoding == "FLOAT":
                return 1.0
            write_with(0.999 / peak, scratches)
        except soundfile.LibsndfileError as error:
            raise UserError(f"{paths[0]} cannot be written as {kind} ({error.error_string})") from None
    return 0.999 / peak
