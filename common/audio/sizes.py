"""Checking the size that a file states. FFmpeg and libsndfile both hide a cut, and trust a size that is too small."""

import io
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import require

_OGG_TAIL_BYTES = 2**17  # twice the largest page
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"  # the element that holds all but the first few bytes of a file
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")  # the object that states a WMA or WMV file's size
_SLACK_BYTES = 64  # some writers count the header in, or a padding byte that they leave out
_MAX_PADDING_BYTES = 4096  # some writers fill up their last block after the samples
# The sync words of DTS and S/PDIF streams, which are stored in files that claim to hold PCM.
_SYNC_WORDS = (b"\xff\x1f\x00\xe8", b"\xfe\x7f\x01\x80", b"\x72\xf8\x1f\x4e")


@dataclass
class WavCheck:
    """How a WAV file compares with its header. The defaults describe any other file."""

    is_as_stated: bool = False  # the header can be trusted for the size and the encoding of the samples
    understates_size: bool = False  # samples go on after the stated end, as when a recorder loses power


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
        require(b"RIFF" not in following, "a second WAV file is appended to it: join them with an audio editor")
        check.understates_size = not (_is_metadata(following, bytes_left) or _is_metadata(following[1:], bytes_left))
    check.is_as_stated = is_packed and bytes_left >= 0 and not check.understates_size and not is_bitstream
    return check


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


def check_size(file: Path | bytes) -> WavCheck:
    """Raises `UserError` if a file is shorter than it states. A WAV file's chunks are walked as far as its samples."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        file_bytes = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        start = stream.read(12)
        if not (start.startswith(b"RIFF") and start.endswith(b"WAVE")):
            _require_whole_container(stream, file_bytes)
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
