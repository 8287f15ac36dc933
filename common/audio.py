"""Decoding, resampling and writing. Audio is a float32 array of shape (channels, samples)."""

import hashlib
import io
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

MIN_RATE, MAX_RATE = 1000, 768_000  # sample rates that a file may have, in Hz
MAX_CHANNELS = 64
BLOCK = 65536  # samples per block when audio is streamed
FORMATS = {  # for each value of --format: the file extension, and libsndfile's container and encoding
    "wav": ("wav", "WAV", "FLOAT"),
    "wav16": ("wav", "WAV", "PCM_16"),
    "wav24": ("wav", "WAV", "PCM_24"),
    "flac": ("flac", "FLAC", "PCM_24"),
    "mp3": ("mp3", "MP3", "MPEG_LAYER_III"),
    "ogg": ("ogg", "OGG", "VORBIS"),
}
Blocks = Iterable[np.ndarray]  # consecutive pieces of one signal, each (channels, any length)
SILENCE_RMS = 1e-9  # floor on an RMS level, so that digital silence can be normalised


class Stats:
    """Running statistics of a whole recording, accumulated block by block."""

    def __init__(self, channels: int) -> None:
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
            remixed = (remix(block, channels) for block in self.blocks())
            if rate == self.rate:
                return remixed
            return resample_blocks(remixed, self.rate, rate, channels)

        return Sound(rate, channels, blocks)

    @cached_property
    def stats(self) -> Stats:
        """Statistics of the whole recording. The first access makes one pass over the audio."""
        stats = Stats(self.channels)
        for block in self.blocks():
            stats.add(block)
        return stats


def promised_seconds(container: av.container.InputContainer) -> float:
    """The duration that a file's header states, or 0 where FFmpeg could only guess one from the bit rate."""
    stream = container.streams.audio[0]
    format_name = container.format.name
    # An MP3 has a non-zero start time only if it has the header that also states its length.
    is_mp3_with_header = format_name == "mp3" and stream.start_time
    if format_name in ("wav", "aiff", "flac") or is_mp3_with_header:
        return float((stream.duration or 0) * (stream.time_base or 0))
    return 0


def require_whole_wav(file: Path | bytes) -> None:
    """Raises `UserError` if a WAV file is shorter than its header says, which FFmpeg would hide."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        header = stream.read(8)
        size = stream.seek(0, io.SEEK_END)
    if not header.startswith(b"RIFF"):
        return
    stated_size = int.from_bytes(header[4:], "little")
    is_whole = stated_size <= size + 64  # some writers count the header in, or a padding byte that they leave out
    is_placeholder = stated_size >= 0x7F000000  # a file that was written to a pipe states about 2 or 4 GB
    require(is_whole or is_placeholder, f"it is truncated, to {size} of {stated_size + 8} bytes")


def _decode_frames(file: Path | bytes) -> Iterator[av.AudioFrame]:
    """Decodes the first audio stream into float32 frames. Raises `UserError` if it is damaged or truncated."""
    # An absolute path, because FFmpeg reads "take:1.wav" as a protocol.
    source = io.BytesIO(file) if isinstance(file, bytes) else str(file.absolute())
    try:
        with av.open(source, mode="r", metadata_errors="ignore") as container:
            require(container.streams.audio, "it has no audio stream")
            # Interleaved, not planar: PyAV mishandles eight planes or more.
            to_float = av.AudioResampler(format="flt", frame_size=BLOCK)
            promised = promised_seconds(container)
            seconds = 0.0
            for frame in container.decode(audio=0):
                seconds += frame.samples / frame.sample_rate
                yield from to_float.resample(frame)
            yield from to_float.resample(None)  # flushes the last, partial block
            require(seconds > promised - 0.1, f"it is truncated, to {seconds:.1f} of {promised:.1f} s")
    except (av.FFmpegError, ValueError) as error:
        raise UserError(f"it cannot be decoded as audio ({getattr(error, 'strerror', error)})") from None


def open_sound(file: Path | bytes) -> Sound:
    """Opens the first audio stream of a file. Opening or reading it raises `UserError` if it is damaged."""
    first_frame = next(_decode_frames(file), None)
    if first_frame is None:
        raise UserError("it holds no samples")
    require_whole_wav(file)
    rate = first_frame.sample_rate
    channels = first_frame.layout.nb_channels
    require(MIN_RATE <= rate <= MAX_RATE, f"its rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
    require(channels <= MAX_CHANNELS, f"it has {channels} channels, and the limit is {MAX_CHANNELS}")

    def blocks() -> Blocks:
        for frame in _decode_frames(file):
            block = frame.to_ndarray().reshape(-1, channels).T
            require(np.isfinite(block).all(), "it holds NaN or infinite samples")
            yield block

    return Sound(rate, channels, blocks)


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


def _write_with_gain(paths: list[Path], sound: Sound, gain: float, container: str, encoding: str) -> float:
    """Streams an equal share of the channels into each file, and returns the peak before the gain."""
    channels = sound.channels // len(paths)
    peak = 0.0
    with ExitStack() as stack:
        files = []
        for path in paths:
            file = soundfile.SoundFile(bytes(path), "w", sound.rate, channels, subtype=encoding, format=container)
            files.append(stack.enter_context(file))
        for block in sound.blocks():
            require(np.isfinite(block).all(), "the model gave NaN or infinite samples")
            peak = max(peak, float(np.abs(block).max(initial=0)))
            for file, part in zip(files, np.split(block * gain, len(files)), strict=True):
                file.write(part.T)
    return peak


def write(paths: list[Path], sound: Sound, kind: str = "wav", expected_seconds: float = 0) -> float:
    """Writes an equal share of the sound's channels to each of `paths`, and returns the gain that it applied.

    `kind` is a key of `FORMATS`. Only float WAV can exceed full scale. In other formats, audio that would clip is
    written a second time, with all files turned down alike. `expected_seconds` tells whether WAV's 4 GB will do.
    """
    _, container, encoding = FORMATS[kind]
    channels = sound.channels // len(paths)
    expected_bytes = expected_seconds * sound.rate * channels * 4
    if container == "WAV" and expected_bytes > 4e9:
        container = "RF64"

    gain = 1.0
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(atomic_write(path)) for path in paths]
        try:
            peak = _write_with_gain(temporary_paths, sound, gain, container, encoding)
            if peak > 1 and encoding != "FLOAT":
                gain = 0.999 / peak
                _write_with_gain(temporary_paths, sound, gain, container, encoding)
        except soundfile.LibsndfileError as error:
            raise UserError(f"{paths[0]} cannot be written as {kind} ({error.error_string})") from None
    return gain
