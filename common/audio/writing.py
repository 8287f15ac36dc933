"""Writing audio with libsndfile. A file is whole or absent, and never clipped."""

import io
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ..errors import UserError, require
from ..files import MARK, atomic_write
from .decoding import defer_ctrl_c, open_container, open_soundfile
from .sound import Sound

FORMATS = {  # for each value of --format: the file extension, and libsndfile's container and encoding
    "wav": ("wav", "WAV", "FLOAT"),
    "wav16": ("wav", "WAV", "PCM_16"),
    "wav24": ("wav", "WAV", "PCM_24"),
    "flac": ("flac", "FLAC", "PCM_24"),
    "mp3": ("mp3", "MP3", "MPEG_LAYER_III"),
    "ogg": ("ogg", "OGG", "VORBIS"),
}
_MAX_CHANNELS = {"flac": 8, "mp3": 2}
_MAX_RATES = {"flac": 655_350, "ogg": 192_000}  # in Hz; libsndfile crashes on Vorbis at much higher rates
# The bit rates in kbit/s that MP3 allows at each sample rate.
_MP3_BITRATES = {
    **dict.fromkeys((8000, 11025, 12000), (8, 16, 24, 32, 40, 48, 56, 64)),
    **dict.fromkeys((16000, 22050, 24000), (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)),
    **dict.fromkeys((32000, 44100, 48000), (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)),
}
# Vorbis has the centre second and the LFE last. For each channel count, the WAV channel that goes in each place.
_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}


class _CheckedFile(io.FileIO):
    """A file that remembers a refused write. libsndfile ignores one that happens as it closes a compressed file."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        written = 0
        try:
            while written < len(content):
                written += super().write(content[written:])
        except OSError as error:  # an exception cannot pass through libsndfile's C code
            self.error = error
        return len(content)

    def raise_if_refused(self) -> None:
        if self.error:
            raise self.error


def _check_limits(kind: str, rate: int, channels: int) -> None:
    """Refuses audio that the format cannot hold."""
    remedy = "use --format wav"
    max_channels = _MAX_CHANNELS.get(kind, channels)
    require(channels <= max_channels, f"{kind} takes at most {max_channels} channels, not {channels}: {remedy}")
    max_rate = _MAX_RATES.get(kind, rate)
    require(rate <= max_rate, f"{kind} takes sample rates up to {max_rate} Hz, not {rate} Hz: {remedy}")
    if kind == "mp3":
        rates = ", ".join(map(str, _MP3_BITRATES))
        require(rate in _MP3_BITRATES, f"mp3 takes the sample rates {rates} Hz, not {rate} Hz: {remedy}")


def _constant_bitrate(bitrate: int, rate: int) -> dict[str, Any]:
    """soundfile's options for an MP3 of `bitrate` kbit/s. Its compression level spans the allowed range linearly."""
    allowed = _MP3_BITRATES[rate]
    require(bitrate in allowed, f"at {rate} Hz, --bitrate must be one of {', '.join(map(str, allowed))}")
    level = (allowed[-1] - bitrate) / (allowed[-1] - allowed[0])
    return {"bitrate_mode": "CONSTANT", "compression_level": min(level, 0.999)}  # libsndfile refuses a level of 1


def _write_with_gain(paths: list[Path], sound: Sound, gain: float, options: dict[str, Any], marked: bool) -> float:
    """Streams an equal share of the channels into each file, and returns the peak before the gain."""
    channels = sound.channels // len(paths)
    order = _VORBIS_ORDER.get(channels) if options["subtype"] == "VORBIS" else None
    peak = 0.0
    with ExitStack() as stack:
        files = [stack.enter_context(_CheckedFile(path, "w+")) for path in paths]
        encoders = [stack.enter_context(open_soundfile(file, "w", sound.rate, channels, **options)) for file in files]
        if marked:
            for encoder in encoders:  # libsndfile writes no software tag in an MP3
                setattr(encoder, "comment" if encoder.format == "MP3" else "software", MARK)
        for block in sound.blocks():
            require(np.isfinite(block).all(), "the model gave NaN or infinite samples")
            peak = max(peak, float(np.abs(block).max(initial=0)))
            for file, encoder, part in zip(files, encoders, np.split(block * gain, len(files)), strict=True):
                with defer_ctrl_c():
                    encoder.write((part[order] if order else part).T)
                file.raise_if_refused()
    for file in files:
        file.raise_if_refused()
    return peak


def write(
    paths: list[Path],
    sound: Sound,
    kind: str = "wav",
    expected_seconds: float = 0,
    bitrate: int | None = None,
    marked: bool = False,
) -> float:
    """Writes an equal share of the sound's channels to each of `paths`, and returns the gain that it applied.

    `kind` is a key of `FORMATS`. Only float WAV can exceed full scale. In other formats, audio that would clip is
    written a second time, with all files turned down alike. `expected_seconds` tells whether WAV's 4 GB will do.
    `bitrate` gives an MP3 a constant bit rate, in kbit/s. `marked` adds the tag that `is_marked` looks for.
    """
    _, container, encoding = FORMATS[kind]
    channels = sound.channels // len(paths)
    _check_limits(kind, sound.rate, channels)
    expected_bytes = expected_seconds * sound.rate * channels * 4
    if container == "WAV" and expected_bytes > 4e9:
        container = "RF64"
    options = {"format": container, "subtype": encoding}
    if bitrate and kind == "mp3":
        options |= _constant_bitrate(bitrate, sound.rate)

    gain = 1.0
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(atomic_write(path)) for path in paths]
        try:
            peak = _write_with_gain(temporary_paths, sound, gain, options, marked)
            if peak > 1 and encoding != "FLOAT":
                gain = 0.999 / peak
                _write_with_gain(temporary_paths, sound, gain, options, marked)
        except soundfile.LibsndfileError as error:
            raise UserError(f"{paths[0]} cannot be written as {kind} ({error.error_string})") from None
    return gain


def is_marked(path: Path) -> bool:
    """Whether a file has the mark, and no tag of another program. An editor may copy the mark, but adds its own."""
    with suppress(UserError), open_container(path) as container:
        tags = [*container.metadata.values(), *container.streams.audio[0].metadata.values()]
        return [tag.partition(" (")[0] for tag in tags if not tag.startswith(("libsndfile", "LAME"))] == [MARK]
    return False
