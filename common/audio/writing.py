"""Writing audio and its tags with FFmpeg. A file is whole or absent, and never clipped."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import av
import charset_normalizer
import numpy as np
import soundfile

from ..errors import UserError, require
from ..files import MARK, atomic_write
from .decoding import defer_ctrl_c, open_container, open_soundfile
from .sound import Sound, scaled, to_frame

Tags = dict[str, str]  # by FFmpeg's names, such as title, artist and album
Encoder = Iterator[Callable[[np.ndarray], None]]  # as a context manager, it gives a function that takes each block

FORMATS = {  # for each value of --format: the file extension, and FFmpeg's container, codec and sample format
    "wav": ("wav", "wav", "pcm_f32le", "flt"),
    "wav16": ("wav", "wav", "pcm_s16le", "s16"),
    "wav24": ("wav", "wav", "pcm_s24le", "s32"),
    "flac": ("flac", "flac", "flac", "s32"),
    "mp3": ("mp3", "mp3", "mp3", "fltp"),
    "ogg": ("ogg", "ogg", "vorbis", "flt"),
    "m4a": ("m4a", "ipod", "aac", "fltp"),
    "opus": ("opus", "ogg", "opus", "flt"),
}
_MAX_CHANNELS = {"flac": 8, "mp3": 2, "m4a": 8, "opus": 8}
_MAX_RATES = {"flac": 655_350, "ogg": 192_000}  # in Hz; libsndfile crashes on Vorbis at much higher rates
# The bit rates in kbit/s that MP3 allows at each sample rate.
_MP3_BITRATES = {
    **dict.fromkeys((8000, 11025, 12000), (8, 16, 24, 32, 40, 48, 56, 64)),
    **dict.fromkeys((16000, 22050, 24000), (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)),
    **dict.fromkeys((32000, 44100, 48000), (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)),
}
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
# Vorbis has the centre second and the LFE last. For each channel count, the WAV channel that goes in each place.
_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}
_VORBIS_TAGS = {key: key for key in ("title", "artist", "album", "date", "genre", "comment", "copyright", "license")}
_VORBIS_TAGS |= {"track": "tracknumber", "encoded_by": "software"}  # libsndfile's names for all that it can write
# Tags that describe an input's encoding or level, or tell where it was recorded.
_STALE_TAG = re.compile("(?i)encod|coding_|_brand|minor_v|itunsmpb|itunnorm|gain|_priv|^tlen|waveformat|location")


def _check_limits(kind: str, rate: int, channels: int, bitrate: int | None) -> None:
    """Refuses audio that the format cannot hold."""
    remedy = "use --format wav"
    max_channels = _MAX_CHANNELS.get(kind, channels)
    require(channels <= max_channels, f"{kind} takes at most {max_channels} channels, not {channels}: {remedy}")
    max_rate = _MAX_RATES.get(kind, rate)
    require(rate <= max_rate, f"{kind} takes sample rates up to {max_rate} Hz, not {rate} Hz: {remedy}")
    rates = sorted(av.Codec(FORMATS[kind][2], "w").audio_rates or [rate])
    require(rate in rates, f"{kind} takes the sample rates {', '.join(map(str, rates))} Hz, not {rate} Hz: {remedy}")
    if bitrate and kind == "mp3":
        allowed = _MP3_BITRATES[rate]
        require(bitrate in allowed, f"at {rate} Hz, --bitrate must be one of {', '.join(map(str, allowed))}")


@contextmanager
def _ffmpeg_encoder(path: Path, kind: str, rate: int, channels: int, bitrate: int | None, tags: Tags) -> Encoder:
    _, muxer, codec, sample_format = FORMATS[kind]
    layout = _LAYOUTS.get(channels, f"{channels} channels")
    # The same bytes each time; RF64 for WAV beyond 4 GB; M4A that plays while it downloads, and has an exact length.
    options = {"fflags": "bitexact", "rf64": "auto", "movflags": "faststart", "movie_timescale": str(rate)}
    with av.open(str(path.absolute()), "w", muxer, container_options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate, layout=layout, format=sample_format, thread_count=1)
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = 1000 * bitrate if bitrate else min(4 * rate, 96_000) * channels  # lossless codecs ignore it
        if kind == "mp3" and not bitrate:
            stream.codec_context.options = {"flags": "qscale", "global_quality": "236"}  # LAME's -V 2
        if kind == "m4a":  # the default coder raises some peaks by several dB
            stream.codec_context.options = {"aac_coder": "fast"}
        if kind == "opus" and channels > 2:  # FFmpeg's default mixes up five or seven channels
            stream.codec_context.options = {"mapping_family": "1"}
        container.start_encoding()  # so that there is a file even without samples
        position = 0

        def encode(block: np.ndarray) -> None:
            nonlocal position
            if kind == "wav16":  # rounded as by libsndfile, since stored runs know the demo audio by its samples
                block = np.rint(block * 2**31) // 2**16 / 2**15
            container.mux(stream.encode(to_frame(block, rate, layout, position)))
            position += block.shape[1]

        yield encode
        # An MP3 states only its last packet's padding, so a packet that is all padding would make it too long.
        container.mux([packet for packet in stream.encode(None) if packet.duration or kind != "mp3"])


@contextmanager
def _vorbis_encoder(path: Path, kind: str, rate: int, channels: int, bitrate: int | None, tags: Tags) -> Encoder:
    """PyAV lacks libvorbis, so this is libsndfile's. That would hide a refused write, so it writes to a buffer."""
    buffer = io.BytesIO()
    with path.open("wb") as file:
        with open_soundfile(buffer, "w", rate, channels, format="OGG") as vorbis:
            for key in filter(tags.get, _VORBIS_TAGS):
                setattr(vorbis, _VORBIS_TAGS[key], tags[key])

            def encode(block: np.ndarray) -> None:
                with defer_ctrl_c():
                    vorbis.write(block[_VORBIS_ORDER.get(channels, slice(None))].T)
                file.write(buffer.getvalue())
                buffer.seek(0)
                buffer.truncate()

            yield encode
        file.write(buffer.getvalue())


def _encode(paths: list[Path], sound: Sound, kind: str, bitrate: int | None, tags: Tags) -> float:
    """Streams an equal share of the channels into each file, and returns the peak."""
    encoder = _vorbis_encoder if kind == "ogg" else _ffmpeg_encoder
    channels = sound.channels // len(paths)
    peak = 0.0
    with ExitStack() as stack:
        encoders = [stack.enter_context(encoder(path, kind, sound.rate, channels, bitrate, tags)) for path in paths]
        for block in filter(np.size, sound.blocks()):
            require(np.isfinite(block).all(), "the model gave NaN or infinite samples")
            peak = max(peak, float(np.abs(block).max()))
            for encode, part in zip(encoders, np.split(block, len(paths)), strict=True):
                encode(part)
    return peak


def write(
    paths: list[Path],
    sound: Sound,
    kind: str = "wav",
    bitrate: int | None = None,
    tags: Tags | None = None,
    marked: bool = False,
) -> float:
    """Writes an equal share of the sound's channels to each of `paths`, and returns the gain that it applied.

    `kind` is a key of `FORMATS`. Only float WAV can exceed full scale. In other formats, audio that would clip is
    written a second time, with all files turned down alike. `bitrate` is in kbit/s, for MP3. `marked`
    adds the tag that `is_marked` looks for.
    """
    if kind == "opus":  # it is always decoded at this rate
        sound = sound.to(48000, sound.channels)
    _check_limits(kind, sound.rate, sound.channels // len(paths), bitrate)
    tags = dict(tags or {})
    gain = 1.0
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_write(path)) for path in paths]
        try:
            if marked:  # each format renames, drops and adds tags, so a short trial file shows which it will have
                _encode(files, Sound.of(np.zeros((sound.channels, 4096)), sound.rate), kind, bitrate, tags)
                tags["encoding_tool" if kind == "m4a" else "encoded_by"] = _mark(_all_tags(files[0]))
            peak = _encode(files, sound, kind, bitrate, tags)
            if peak > 1 and kind != "wav":
                gain = 0.999 / peak
                _encode(files, scaled(sound, gain), kind, bitrate, tags)
        except (av.FFmpegError, soundfile.LibsndfileError) as error:
            raise OSError(f"{paths[0]} cannot be written as {kind} ({getattr(error, 'strerror', error)})") from None
    return gain


def same_format(path: Path) -> str:
    """The key of `FORMATS` for a file of this kind, or "wav" if there is none."""
    kinds = {codec: kind for kind, (_, _, codec, _) in FORMATS.items()}
    if path.suffix[1:].lower() in FORMATS:
        with suppress(UserError), open_container(path) as container:
            context = container.streams.audio[0].codec_context
            return kinds.get(context.codec.canonical_name if context else "", "wav")
    return "wav"


def _as_text(tag: str) -> str:
    """Decodes a tag's bytes again, since Windows programs write those of WAV files in their own code page."""
    raw = tag.encode(errors="surrogateescape")
    return str(charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "cp1252"], threshold=100).best() or "")


def read_tags(path: Path) -> Tags:
    """The tags of a file that also hold for a result made from it."""
    with suppress(UserError), open_container(path) as container:
        tags = container.streams.audio[0].metadata if container.format.name == "ogg" else container.metadata
        kept = [key for key, tag in tags.items() if tag and MARK not in tag and not _STALE_TAG.search(key)]
        return {_as_text(key).lower(): _as_text(tags[key]) for key in kept}
    return {}


def _all_tags(path: Path) -> list[str]:
    """The text of every tag, without the names that libsndfile and LAME add."""
    with suppress(UserError), open_container(path) as container:
        tags = [*container.metadata.values(), *container.streams.audio[0].metadata.values()]
        return [tag.partition(" (libsndfile")[0] for tag in tags if not tag.startswith(("libsndfile", "LAME"))]
    return []


def _mark(tags: list[str]) -> str:
    """The mark of a result with these tags. It ends with a checksum of the others, if there are any."""
    others = "\n".join(sorted(tag for tag in tags if not tag.startswith(MARK)))
    return f"{MARK} {zlib.crc32(others.encode(errors='surrogateescape')):08x}" if others else MARK


def is_marked(path: Path) -> bool:
    """Whether a file has the mark, and the tags that it was written with. An editor may copy them, but adds its own."""
    tags = _all_tags(path)
    return _mark(tags) in tags
