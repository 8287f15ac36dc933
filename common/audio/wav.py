"""WAV headers, and plain PCM.

FFmpeg hides a WAV file that is cut short, and trusts a size that is too small, so the header is checked here. It also
takes ten times longer to open a short PCM file than NumPy takes to read the very same samples.
"""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import require
from .sound import BLOCK

_PLAIN_ENCODINGS = {(1, 16), (1, 24), (3, 32)}  # format tag and bits: 16-bit and 24-bit integers, and 32-bit floats
_EXTENSIBLE = 0xFFFE  # the format tag which says that the real one comes later in the chunk
# DTS and S/PDIF streams are stored in files that claim to hold PCM.
_SYNC_WORDS = (b"\xff\x1f\x00\xe8", b"\xfe\x7f\x01\x80", b"\x72\xf8\x1f\x4e")
_PLACEHOLDER_BYTES = 0x7F000000  # a file that was written to a pipe states a size of about 2 or 4 GB
_SLACK_BYTES = 64  # some writers count the header in, or a padding byte that they leave out
_MAX_PADDING_BYTES = 4096  # some writers fill up their last block after the samples


@dataclass
class Pcm:
    """The format and the place of a file's samples."""

    rate: int
    channels: int
    sample_bytes: int
    start: int = 0  # position of the first sample in the file, in bytes
    samples: int = 0  # in each channel


@dataclass
class WavHeader:
    """What decoding needs to know of a WAV file. The defaults describe any other file."""

    pcm: Pcm | None = None  # set if `pcm_blocks` can read the file
    understates_size: bool = False  # samples go on after the stated end, as when a recorder loses power
    has_second_file: bool = False  # another WAV file is appended to this one


def _open(file: Path | bytes) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def _plain_format(chunk: bytes) -> Pcm | None:
    """Reads the content of a format chunk. Returns None unless it describes one of the plain encodings."""
    tag, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", chunk.ljust(16, b"\0"))
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(chunk[24:26], "little")
    is_plain = (tag, bits) in _PLAIN_ENCODINGS and frame_bytes == channels * bits // 8 > 0
    return Pcm(rate, channels, bits // 8) if is_plain else None


def _is_metadata(start: bytes, bytes_left: int) -> bool:
    """Whether these bytes begin a RIFF chunk or an appended tag, and not more samples."""
    if start.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return True
    has_chunk_name = re.fullmatch(b"[ -~]{4}", start[:4]) is not None
    return has_chunk_name and int.from_bytes(start[4:8], "little") <= bytes_left


def _require_bytes(start: int, stated_bytes: int, file_bytes: int) -> None:
    """Refuses a file that ends within the chunk whose content begins at `start`."""
    is_whole = start + stated_bytes <= file_bytes + _SLACK_BYTES or stated_bytes >= _PLACEHOLDER_BYTES
    require(is_whole, f"it is truncated, to {file_bytes} of {start + stated_bytes} bytes")


def _check_samples(stream: BinaryIO, stated_bytes: int, file_bytes: int, pcm: Pcm | None) -> WavHeader:
    """Compares the stated size of the samples, at whose start `stream` stands, with what the file holds."""
    start = stream.tell()
    _require_bytes(start, stated_bytes, file_bytes)
    first_bytes = stream.read(8192)
    header = WavHeader()

    bytes_left = file_bytes - start - stated_bytes
    if bytes_left > _MAX_PADDING_BYTES:
        stream.seek(start + stated_bytes)
        following = stream.read(9)  # a chunk's header, perhaps after a padding byte
        header.understates_size = not (_is_metadata(following, bytes_left) or _is_metadata(following[1:], bytes_left))
        header.has_second_file = b"RIFF" in following

    is_size_right = bytes_left >= 0 and not header.understates_size
    if pcm and is_size_right and not any(word in first_bytes for word in _SYNC_WORDS):
        pcm.start = start
        pcm.samples = stated_bytes // (pcm.channels * pcm.sample_bytes)
        header.pcm = pcm if pcm.samples else None
    return header


def read_wav_header(file: Path | bytes) -> WavHeader:
    """Walks a WAV file's chunks as far as its samples. Raises `UserError` if some of those are missing."""
    with _open(file) as stream:
        file_bytes = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        start = stream.read(12)
        if not start.startswith(b"RIFF"):
            return WavHeader()
        if not start.endswith(b"WAVE"):  # an AVI file, of which only the outer size is checked
            _require_bytes(8, int.from_bytes(start[4:8], "little"), file_bytes)
            return WavHeader()
        pcm = None
        while (chunk := stream.read(8)).strip(b"\0"):
            name = chunk[:4]
            size = int.from_bytes(chunk[4:], "little")
            if name == b"data":
                return _check_samples(stream, size, file_bytes, pcm)
            next_chunk = stream.tell() + size + size % 2
            if name == b"fmt ":
                pcm = _plain_format(stream.read(min(size, 40)))
            stream.seek(next_chunk)
    return WavHeader()


def require_whole_wav(file: Path | bytes) -> None:
    """Raises `UserError` if a WAV file holds fewer samples than its header says."""
    read_wav_header(file)


def _to_float(content: bytes, sample_bytes: int) -> np.ndarray:
    if sample_bytes == 4:
        return np.frombuffer(content, "<f4").copy()
    if sample_bytes == 2:
        return np.frombuffer(content, "<i2") * np.float32(2**-15)
    # NumPy has no 24-bit type, so each sample becomes the upper three bytes of a 32-bit one.
    widened = np.zeros((len(content) // 3, 4), np.uint8)
    widened[:, 1:] = np.frombuffer(content, np.uint8).reshape(-1, 3)
    return widened.view("<i4")[:, 0].astype(np.float32) * np.float32(2**-31)


def pcm_blocks(file: Path | bytes, pcm: Pcm) -> Iterator[np.ndarray]:
    """The samples as float32 blocks (channels, samples), with the values that FFmpeg gives."""
    with _open(file) as stream:
        stream.seek(pcm.start)
        for start in range(0, pcm.samples, BLOCK):
            size = min(BLOCK, pcm.samples - start) * pcm.channels * pcm.sample_bytes
            content = stream.read(size)
            require(len(content) == size, "it was cut short while it was being read")
            yield _to_float(content, pcm.sample_bytes).reshape(-1, pcm.channels).T
