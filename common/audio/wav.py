"""Checking a WAV file's stated size. FFmpeg and libsndfile both hide a cut, and trust a size that is too small."""

import io
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import require

_PLACEHOLDER_BYTES = 0x7F000000  # a file that was written to a pipe states a size of about 2 or 4 GB
_SLACK_BYTES = 64  # some writers count the header in, or a padding byte that they leave out
_MAX_PADDING_BYTES = 4096  # some writers fill up their last block after the samples
# The sync words of DTS and S/PDIF streams, which are stored in files that claim to hold PCM.
_SYNC_WORDS = (b"\xff\x1f\x00\xe8", b"\xfe\x7f\x01\x80", b"\x72\xf8\x1f\x4e")


@dataclass
class WavCheck:
    """How a WAV file compares with its header. The defaults describe any other file."""

    is_as_stated: bool = False  # the header can be trusted for the size and the encoding of the samples
    understates_size: bool = False  # samples go on after the stated end, as when a recorder loses power
    has_second_file: bool = False  # another WAV file is appended to this one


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


def _check_data_chunk(stream: BinaryIO, stated_bytes: int, file_bytes: int, is_packed: bool) -> WavCheck:
    """Compares the stated size of the samples, at whose start `stream` stands, with what the file holds."""
    start = stream.tell()
    _require_bytes(start, stated_bytes, file_bytes)
    first_bytes = stream.read(8192)
    is_bitstream = any(word in first_bytes for word in _SYNC_WORDS)

    check = WavCheck()
    bytes_left = file_bytes - start - stated_bytes
    if bytes_left > _MAX_PADDING_BYTES:
        stream.seek(start + stated_bytes)
        following = stream.read(9)  # a chunk's header, perhaps after a padding byte
        check.understates_size = not (_is_metadata(following, bytes_left) or _is_metadata(following[1:], bytes_left))
        check.has_second_file = b"RIFF" in following
    check.is_as_stated = is_packed and bytes_left >= 0 and not check.understates_size and not is_bitstream
    return check


def check_wav(file: Path | bytes) -> WavCheck:
    """Walks a WAV file's chunks as far as its samples. Raises `UserError` if some of those are missing."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        file_bytes = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        start = stream.read(12)
        if not start.startswith(b"RIFF"):
            return WavCheck()
        if not start.endswith(b"WAVE"):  # an AVI file, of which only the outer size is checked
            _require_bytes(8, int.from_bytes(start[4:8], "little"), file_bytes)
            return WavCheck()
        is_packed = False
        while (chunk_header := stream.read(8)).strip(b"\0"):
            size = int.from_bytes(chunk_header[4:], "little")
            if chunk_header.startswith(b"data"):
                return _check_data_chunk(stream, size, file_bytes, is_packed)
            next_chunk = stream.tell() + size + size % 2  # chunks are padded to an even size
            if chunk_header.startswith(b"fmt "):  # libsndfile reads noise from 24-bit samples that take four bytes
                channels, frame_bytes, bits = struct.unpack("<2xH8xHH", stream.read(16).ljust(16, b"\0"))
                is_packed = 8 * frame_bytes == channels * bits
            stream.seek(next_chunk)
    return WavCheck()


def require_whole_wav(file: Path | bytes) -> None:
    """Raises `UserError` if a WAV file holds fewer samples than its header says."""
    check_wav(file)
