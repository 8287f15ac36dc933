"""Decoding with FFmpeg. The result keeps the file's timeline, at the sample rate and channel count of its start.

FFmpeg and libsndfile both hide a cut, and trust a stated size that is too small, so a file's size is checked first.
Plain PCM WAV is read with soundfile, to the same samples: FFmpeg is slow to open each file of a corpus of short clips.
"""

import io
import re
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

import av
import numpy as np
import soundfile
from av.container import InputContainer
from av.stream import Disposition

from ..errors import UserError, require, warn
from .sound import BLOCK, Blocks, Sound

MIN_RATE, MAX_RATE = 1000, 768_000  # sample rates that a file may have, in Hz
MAX_CHANNELS = 64
_JITTER_SECONDS = 0.1  # timestamps and stated durations may be off by this much in a sound file
_MAX_GAP_SECONDS = 600  # a longer jump in the timestamps is taken for a reset of the clock, and is not filled
_PCM_SUBTYPES = ("PCM_16", "PCM_24", "FLOAT")  # the encodings of WAV that soundfile reads
_RAW_FORMATS = ("mp3", "aac", "ac3", "eac3")  # frames one after another, with no timestamps
_TIMED_FORMATS = ("wav", "aiff", "au", "nistsphere", "flac", "mov", "wv", "tta", "ape")  # they state their duration
_TAG = re.compile(b"TAG|APETAGEX|LYRICSBEGIN|ID3")  # how a tag begins, at a file's end or between two joined files
_ID3V2_HEADER = re.compile(b"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)  # ends with the tag's size
_OGG_TAIL_BYTES = 2**17  # twice the largest page
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"  # the element that holds all but the first few bytes of a file
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")  # the object that states a WMA or WMV file's size
_SLACK_BYTES = 64  # some writers count the header in, or a padding byte that they leave out
_MAX_PADDING_BYTES = 4096  # some writers fill up their last block after the samples
# The sync words of DTS and S/PDIF streams, which are stored in files that claim to hold PCM.
_SYNC_WORDS = (b"\xff\x1f\x00\xe8", b"\xfe\x7f\x01\x80", b"\x72\xf8\x1f\x4e")


def _is_metadata(start: bytes, bytes_left: int) -> bool:
    """Whether these bytes begin a RIFF chunk or an appended tag, and not more samples."""
    if start.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return True
    has_chunk_name = re.fullmatch(b"[ -~]{4}", start[:4]) is not None
    return has_chunk_name and int.from_bytes(start[4:8], "little") <= bytes_left


def _require_bytes(start: int, stated_bytes: int, file_bytes: int) -> None:
    """Refuses a file that ends within the chunk whose content begins at `start`."""
    # A file that was written to a pipe states about 2 or 4 GB, or the most that 64 bits hold.
    is_placeholder = stated_bytes >> 24 in (0x7E, 0x7F, 0x80, 0xFF) or stated_bytes >= 2**62
    is_whole = is_placeholder or start + stated_bytes <= file_bytes + _SLACK_BYTES
    require(is_whole, f"it is truncated, to {file_bytes} of {start + stated_bytes} bytes")


def _require_last_page(stream: BinaryIO, file_bytes: int) -> None:
    """Refuses an Ogg file that ends within a page. A live recording ends with a whole one, but may not flag it."""
    stream.seek(max(file_bytes - _OGG_TAIL_BYTES, 0))
    tail = stream.read()
    page = tail[tail.rfind(b"OggS\0") :]
    header = page[:27].ljust(27, b"\0")
    segment_sizes = page[27:][: header[26]]
    extra_bytes = len(page) - (27 + header[26] + sum(segment_sizes))
    ends_stream = header[5] & 4
    require(extra_bytes >= 0 if ends_stream else extra_bytes == 0, "it is truncated, within an Ogg page")


def _require_whole_container(stream: BinaryIO, file_bytes: int) -> None:
    """Refuses a cut file of a kind whose stated duration FFmpeg ignores, or takes from the picture."""
    stream.seek(0)
    head = stream.read(4096)
    if head.startswith(b"OggS"):
        _require_last_page(stream, file_bytes)
    elif head.startswith(b"RIFF"):  # AVI
        _require_bytes(8, int.from_bytes(head[4:8], "little"), file_bytes)
    elif head.startswith(b"riff"):  # Wave64
        _require_bytes(0, int.from_bytes(head[16:24], "little"), file_bytes)
    elif head.startswith(b"\x30\x26\xb2\x75"):  # ASF
        properties = head.partition(_ASF_PROPERTIES)[2]
        _require_bytes(0, int.from_bytes(properties[24:32], "little"), file_bytes)
    elif head.startswith(b"caff"):
        stream.seek(8)
        while len(chunk_header := stream.read(12)) == 12:
            size = int.from_bytes(chunk_header[4:])
            _require_bytes(stream.tell(), size, file_bytes)
            if chunk_header.startswith(b"data"):
                break
            stream.seek(min(size, file_bytes), io.SEEK_CUR)
    elif head.startswith(b"\x1a\x45\xdf\xa3") and (segment := head.partition(_MATROSKA_SEGMENT)[2]):
        width = 9 - segment[0].bit_length()  # the first set bit tells how many bytes the size takes
        unknown = 2 ** (7 * width) - 1  # what a browser's recorder states
        size = int.from_bytes(segment[:width]) & unknown
        if size != unknown:
            _require_bytes(len(head) - len(segment) + width, size, file_bytes)


def _check_size(stream: BinaryIO) -> Literal["plain", "understated", "other"]:
    """Raises `UserError` if a file is shorter than it states. A WAV file's chunks are walked as far as its samples.

    A WAV file is "plain" if its header can be trusted for the size and the encoding of the samples. Its size is
    "understated" if they go on after the stated end, as when a recorder loses power.
    """
    file_bytes = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if not re.fullmatch(b"RIFF....WAVE", stream.read(12), re.DOTALL):
        _require_whole_container(stream, file_bytes)
        return "other"
    is_packed = False
    while not (header := stream.read(8)).startswith(b"data"):
        if not header.strip(b"\0"):
            return "other"
        size = int.from_bytes(header[4:], "little")
        next_chunk = stream.tell() + size + size % 2  # chunks are padded to an even size
        if header.startswith(b"fmt "):  # libsndfile reads noise from 24-bit samples that take four bytes
            channels, frame_bytes, bits = struct.unpack("<2xH8xHH", stream.read(16).ljust(16, b"\0"))
            is_packed = 8 * frame_bytes == channels * bits
        stream.seek(next_chunk)

    start = stream.tell()
    size = int.from_bytes(header[4:], "little")
    _require_bytes(start, size, file_bytes)
    first_bytes = stream.read(8192)
    is_bitstream = any(word in first_bytes for word in _SYNC_WORDS)
    bytes_left = file_bytes - start - size
    if bytes_left > _MAX_PADDING_BYTES:
        stream.seek(start + size)
        following = stream.read(9)  # a chunk's header, perhaps after a padding byte
        require(b"RIFF" not in following, "a second WAV file is appended to it: join them with an audio editor")
        if not (_is_metadata(following, bytes_left) or _is_metadata(following[1:], bytes_left)):
            return "understated"
    return "plain" if is_packed and bytes_left >= 0 and not is_bitstream else "other"


@contextmanager
def _as_decoding_error() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, soundfile.LibsndfileError, OSError, ValueError) as error:
        raise UserError(f"it cannot be decoded as audio ({getattr(error, 'strerror', error)})") from None


@contextmanager
def open_container(file: Path | bytes, ignore_length: bool = False) -> Iterator[InputContainer]:
    """Opens a file that has audio. Within the block, FFmpeg's errors become `UserError`."""
    # An absolute path, because FFmpeg reads "take:1.wav" as a protocol.
    source = io.BytesIO(file) if isinstance(file, bytes) else str(file.absolute())
    options = {"ignore_length": "1"} if ignore_length else {}
    open_source = partial(av.open, source, "r", container_options=options, metadata_errors="surrogateescape")
    with _as_decoding_error(), open_source() as container:
        require(container.streams.audio, "it has no audio stream")
        yield container


def _choose_stream(container: InputContainer, track: int | None) -> av.AudioStream:
    """The audio track with this index, or else the one that a player takes."""
    tracks = container.streams.audio
    if track is not None:
        require(track < len(tracks), f"it has no audio track {track + 1}, only {len(tracks)}")
        return tracks[track]
    if tracks[0].disposition & Disposition.default:  # among several defaults, FFmpeg would go by the bit rate
        return tracks[0]
    best = container.streams.best("audio")
    return best if isinstance(best, av.AudioStream) else tracks[0]


def _stated_seconds(format_name: str, stream: av.AudioStream) -> float:
    """The duration that a file's header states, or 0 where FFmpeg could only guess one from the bit rate."""
    # An MP3 has a non-zero start time only if it has the header that also states its length.
    is_stated = format_name in _TIMED_FORMATS or (format_name == "mp3" and stream.start_time)
    return float((stream.duration or 0) * (stream.time_base or 0)) if is_stated else 0


def _video_start(container: InputContainer) -> float | None:
    """The time of a video's first picture, in seconds. Cover art is not a video."""
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            return float((stream.start_time or 0) * (stream.time_base or 0))
    return None


def _tag_bytes(content: bytes) -> int:
    """The length of the tag that a packet begins with, or 0. One with cover art goes on through later packets."""
    if not _TAG.match(content):
        return 0
    header = _ID3V2_HEADER.search(content)
    if not header:
        return len(content)
    size = 0
    for byte in header[1]:  # ID3v2 uses seven bits of each byte
        size = size * 128 + byte
    return header.end() + size


class _Decoder:
    """One pass over an audio track. It skips damaged packets, and keeps their time and that of gaps as silence."""

    def __init__(self, container: InputContainer, track: int | None) -> None:
        self.container = container
        self.stream = _choose_stream(container, track)
        require(self.stream.codec_context, "FFmpeg has no decoder for its codec")
        self.stream.codec_context.thread_count = 1  # a decoder's threads can hang a process that is forked later
        if self.stream.codec_context.name == "flac":  # by default, a frame with a wrong checksum is decoded to noise
            self.stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self.format = container.format.name.partition(",")[0]
        self.stated_seconds = _stated_seconds(self.format, self.stream)
        self.video_start = _video_start(container)
        self.is_raw = self.format in _RAW_FORMATS

        self.packets = 0
        self.audio_start = 0  # position of the first packet in the file, in bytes
        self.good_bytes = 0  # in the packets that were decoded
        self.bad_packets = 0
        self.sync_word = b""  # how the last good packet began
        self.ends_within_packet = False
        self.skipped_seconds = 0.0  # duration of the bad packets since the last good one
        self.seconds = 0.0  # duration so far, with the gaps
        self.gap_seconds = 0.0

    def _audio_packets(self) -> Iterator[av.Packet]:
        """The track's packets, without the tags that FFmpeg passes on as packets of a raw stream."""
        bytes_read = 0
        tag_end = 0
        for packet in self.container.demux(self.stream):
            if not bytes_read:
                self.audio_start = packet.pos or 0
            start = bytes_read
            bytes_read += packet.size
            if self.is_raw and start >= tag_end:
                tag_end = start + _tag_bytes(bytes(packet))
            if start >= tag_end or not packet.size:  # the last packet is empty, and flushes the decoder
                yield packet

    def _skip(self, packet: av.Packet, damaged_bytes: int) -> None:
        """Counts a damaged packet and its duration. In a raw stream it may span several frames, as its size tells."""
        frames = 1
        if self.is_raw and self.good_bytes:
            mean_bytes = self.good_bytes / (self.packets - self.bad_packets)
            frames = max(1, round(damaged_bytes / mean_bytes))
        self.bad_packets += 1
        self.skipped_seconds += frames * float((packet.duration or 0) * (packet.time_base or 0))

    def frames(self) -> Iterator[av.AudioFrame]:
        """The frames of every packet that can be decoded."""
        for packet in self._audio_packets():
            if packet.size:  # FFmpeg reads PCM in packets of its own choosing, so there the last one may be short
                self.ends_within_packet = packet.is_corrupt and self.format not in ("wav", "w64", "caf")
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self._skip(packet, packet.size)
                frames = []
                # In a raw stream, a cut frame begins as the others do, and a tag or padding does not.
                self.ends_within_packet |= self.is_raw and bytes(packet)[:2] == self.sync_word
            else:
                self.sync_word = bytes(packet)[:2]
                # The MP3 decoder passes over zeros without an error, as where a download has a hole.
                zeros = packet.size - len(bytes(packet).lstrip(b"\0")) if self.is_raw else 0
                if self.good_bytes and zeros > packet.size / 3:
                    self._skip(packet, zeros)
                else:
                    self.good_bytes += packet.size
            self.packets += bool(packet.size)
            for frame in frames:
                if self.is_raw:  # after a change of rate, the MP3 decoder labels one more frame with the old one
                    frame.sample_rate = self.stream.codec_context.sample_rate
                yield frame

    def _frames_with_gaps(self) -> Iterator[tuple[av.AudioFrame, float]]:
        """Each frame, and the seconds of silence that belong before it."""
        expected_time = self.video_start  # where the next frame begins if nothing is missing
        is_first = True
        for frame in self.frames():
            gap = self.skipped_seconds
            self.skipped_seconds = 0
            time = None if self.is_raw else frame.time
            if time is not None and expected_time is not None:
                jump = time - expected_time
                is_exact = is_first or self.format == "flac"  # FLAC's frames count their samples
                tolerance = 0.001 if is_exact else _JITTER_SECONDS
                if tolerance < jump < _MAX_GAP_SECONDS:
                    gap = jump
                elif self.video_start is not None and not is_first and abs(jump) <= tolerance:
                    time = expected_time + gap  # so that small gaps in a video add up, and are filled in the end
            if time is None:
                time = (expected_time or 0) + gap

            duration = frame.samples / frame.sample_rate
            expected_time = time + duration
            self.seconds += gap + duration
            if not is_first:  # a video's sound may well start after its picture
                self.gap_seconds += gap
            is_first = False
            yield frame, gap

    def float_frames(self) -> Iterator[av.AudioFrame]:
        """Interleaved float32 frames, all in the format of the first. (PyAV mishandles eight planes or more.)"""
        first = None
        resampler = None
        input_format = None
        position = 0  # samples that the resampler has been given, with the silence before them
        for frame, gap in self._frames_with_gaps():
            first = first or frame
            frame_format = (frame.sample_rate, frame.layout.name, frame.format.name)
            # FFmpeg's filter takes one format only, and pads its start exactly. So each change or gap gets a new one.
            if resampler is None or gap or frame_format != input_format:
                if resampler:
                    yield from resampler.resample(None)
                options = {"async": "1", "first_pts": "0"} if gap else None
                resampler = av.AudioResampler("flt", first.layout, first.sample_rate, BLOCK, options, threads=1)
                input_format = frame_format
                position = round(gap * frame.sample_rate)
            frame.time_base = Fraction(1, frame.sample_rate)
            frame.pts = position
            position += frame.samples
            yield from resampler.resample(frame)
        if resampler:
            yield from resampler.resample(None)  # flushes the last, partial block

    def _has_all_packets(self) -> bool:
        """Whether the file is whole although it lasts less than stated, as joined MP3s and edited MP4s may."""
        if self.format == "mp3":
            stated_bytes = self.stated_seconds * (self.stream.bit_rate or 0) / 8
            return (self.container.size or 0) - self.audio_start >= 0.99 * stated_bytes > 0
        return self.format == "mov" and self.packets >= self.stream.frames

    def finish(self, on_warning: Callable[[str], None]) -> float:
        """Refuses a truncated file and warns of damage. Returns the seconds of silence that belong at the end."""
        ending = 0.0 if self.is_raw else self.skipped_seconds  # what follows a raw stream is more often a tag
        if self.stated_seconds:
            ending = min(ending, max(self.stated_seconds - self.seconds, 0))
        seconds = self.seconds + ending
        is_whole = seconds > self.stated_seconds - _JITTER_SECONDS or self._has_all_packets()
        require(is_whole, f"it is truncated, to {seconds:.1f} of {self.stated_seconds:.1f} s")
        require(not self.ends_within_packet, f"it is truncated, within a packet at {seconds:.1f} s")

        silence = self.gap_seconds + ending
        if silence > 0.001:
            cause = f"{self.bad_packets} of its packets cannot be decoded" if self.bad_packets else "its audio has gaps"
            on_warning(f"{cause}, so {silence:.2f} s are filled with silence")
        elif self.bad_packets:
            on_warning(f"{self.bad_packets} of its packets cannot be decoded, and are left out")
        return ending


def check_format(rate: int, channels: int) -> None:
    """Refuses a sample rate or a channel count that no real recording has."""
    require(MIN_RATE <= rate <= MAX_RATE, f"its rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
    require(channels <= MAX_CHANNELS, f"it has {channels} channels, and the limit is {MAX_CHANNELS}")


@contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. Any soundfile call on a Python file object needs this.

    libsndfile reaches such a file through callbacks. A `KeyboardInterrupt` in one is dropped, and so are its bytes.
    """
    if threading.current_thread() is not threading.main_thread():  # only the main thread handles signals
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def open_soundfile(source: BinaryIO | str | bytes, *values: Any, **options: Any) -> Iterator[soundfile.SoundFile]:
    """A `soundfile.SoundFile` that is opened and closed with Ctrl-C held back."""
    with ExitStack() as stack:
        with defer_ctrl_c():
            file = soundfile.SoundFile(source, *values, **options)
            stack.callback(defer_ctrl_c()(file.close))
        yield file


def _open_pcm(file: Path | bytes) -> Sound | None:
    """Opens a WAV file with soundfile, or returns None if its encoding is not plain PCM."""

    def source() -> io.BytesIO | str | bytes:
        if isinstance(file, bytes):
            return io.BytesIO(file)
        return str(file) if sys.platform == "win32" else bytes(file)  # bytes, for a name that is not UTF-8

    def blocks() -> Blocks:
        with open_soundfile(source()) as wav:
            for start in range(0, wav.frames, BLOCK):
                with defer_ctrl_c():
                    block = wav.read(BLOCK, "float32", always_2d=True).T
                require(block.shape[1] == min(BLOCK, wav.frames - start), "it could not be read to its end")
                yield block

    # soundfile raises `TypeError` for any file whose name ends in .raw.
    with suppress(soundfile.LibsndfileError, TypeError), open_soundfile(source()) as wav:
        if wav.subtype in _PCM_SUBTYPES and wav.frames:
            return Sound(wav.samplerate, wav.channels, blocks)
    return None


def _open_with_ffmpeg(
    file: Path | bytes, track: int | None, ignore_length: bool, on_warning: Callable[[str], None]
) -> Sound:
    """Opens any file, in the format of the first frame that can be decoded."""
    with open_container(file, ignore_length) as container:
        decoder = _Decoder(container, track)
        frame = next(decoder.frames(), None)
    if frame is None:
        raise UserError("it cannot be decoded as audio" if decoder.bad_packets else "it holds no samples")
    rate = frame.sample_rate
    channels = frame.layout.nb_channels

    def blocks() -> Blocks:
        with open_container(file, ignore_length) as container:
            decoder = _Decoder(container, track)
            for frame in decoder.float_frames():
                yield frame.to_ndarray().reshape(-1, channels).T
            silent_samples = round(decoder.finish(on_warning) * rate)
        for start in range(0, silent_samples, BLOCK):
            yield np.zeros((channels, min(BLOCK, silent_samples - start)), np.float32)

    return Sound(rate, channels, blocks)


def open_sound(file: Path | bytes, track: int | None = None, on_warning: Callable[[str], None] | None = None) -> Sound:
    """Opens a file's default audio track, or the one with the index `track`.

    Opening or reading it raises `UserError` if it is truncated or is not audio. Damage that can be bridged is reported
    once to `on_warning`, which by default prints it with the file's name.
    """
    label = "" if isinstance(file, bytes) else f"{file}: "
    warn_once = cache(on_warning or (lambda message: warn(label + message)))
    with _as_decoding_error(), io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        kind = _check_size(stream)
        pcm = _open_pcm(file) if kind == "plain" and not track else None
    sound = pcm or _open_with_ffmpeg(file, track, kind == "understated", warn_once)
    check_format(sound.rate, sound.channels)
    if kind == "understated":
        warn_once("its header states too small a size, so it is read to the end of the file")

    def finite_blocks() -> Blocks:
        with _as_decoding_error():
            for block in sound.blocks():
                require(np.isfinite(block).all(), "it holds NaN or infinite samples")
                yield block

    return Sound(sound.rate, sound.channels, finite_blocks)
