"""Files that are damaged, joined, edited or oddly labelled, and outputs that cannot be written."""

import io
import os
import signal
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
from support import hiss, load, save, snr

from common.audio import Sound, decoding, open_sound, write, writing
from common.errors import UserError

RATE = 16000


def sweep(seconds, rate=RATE):
    """A rising tone, which matches itself at one alignment only."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * (200 * time + 150 * time**2))).astype(np.float32)


def tone(hertz, seconds, rate):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitch(audio, rate):
    return np.abs(np.fft.rfft(audio)).argmax() * rate / len(audio)


def packets(stream, audio, rate=RATE):
    frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    return [*stream.encode(frame), *stream.encode(None)]


def encoded(audio, container_format="mp3", codec="libmp3lame", rate=RATE, layout="mono", vbr=False, **options):
    file = io.BytesIO()
    with av.open(file, "w", container_format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.codec_context.qscale = vbr
        container.mux(packets(stream, audio, rate))
    return file.getvalue()


def decoded(file):
    """The first channel, its rate, and the warnings."""
    warnings = []
    sound = open_sound(file, on_warning=warnings.append)
    sound.read()  # a second pass must not repeat the warnings
    return sound.read()[0], sound.rate, warnings


def packet_starts(content):
    with av.open(io.BytesIO(content)) as container:
        return [packet.pos for packet in container.demux(audio=0) if packet.size]


@pytest.mark.parametrize(
    ("container_format", "codec", "filler", "frames"),
    [("mp3", "libmp3lame", b"\x55", 1), ("mp3", "libmp3lame", b"\0", 6), ("ac3", "ac3", b"\x55", 3)],
)
def test_damaged_frames_keep_their_time(container_format, codec, filler, frames):
    whole = encoded(sweep(3, 48000), container_format, codec, 48000)
    starts = packet_starts(whole)
    start, end = starts[40], starts[40 + frames]
    expected, _, no_warnings = decoded(whole)
    audio, _, warnings = decoded(whole[:start] + filler * (end - start) + whole[end:])
    assert len(audio) == pytest.approx(len(expected), abs=1152)
    assert snr(expected[:40_000], audio[:40_000]) > 60
    assert snr(expected[96_000:140_000], audio[96_000:140_000]) > 30
    assert (len(no_warnings), len(warnings)) == (0, 1)
    assert "filled with silence" in warnings[0]


def test_a_flac_frame_with_a_wrong_checksum_becomes_silence():
    file = io.BytesIO()
    soundfile.write(file, hiss(3 * RATE), RATE, format="FLAC")
    content = bytearray(file.getvalue())
    expected, _, _ = decoded(bytes(content))
    content[packet_starts(bytes(content))[5] - 1] ^= 0xFF  # the checksum ends the frame
    audio, _, warnings = decoded(bytes(content))
    assert len(audio) == len(expected)
    assert np.flatnonzero(audio != expected).size > 0
    assert not audio[audio != expected].any()
    assert "filled with silence" in warnings[0]


def test_a_lost_ogg_page_keeps_its_time():
    content = bytearray(encoded(sweep(4, 48000), "ogg", "libopus", 48000))
    expected, _, _ = decoded(bytes(content))
    content[len(content) // 2] ^= 0xFF
    audio, _, warnings = decoded(bytes(content))
    assert len(audio) == len(expected)
    assert snr(expected[-24000:], audio[-24000:]) > 20
    assert "gaps" in warnings[0]


@pytest.mark.parametrize("tag", [b"LYRICSBEGIN" + b"la " * 300 + b"LYRICS200", b"APETAGEX" + b"x" * 900, b"?" * 900])
def test_bytes_after_the_audio_change_nothing(tag):
    whole = encoded(sweep(1))
    audio, _, _ = decoded(whole + tag)
    assert len(audio) < RATE + 576  # with so much after it, FFmpeg leaves in the last frame's padding
    np.testing.assert_array_equal(audio[:RATE], decoded(whole)[0])


@pytest.mark.parametrize("vbr", [False, True])
def test_joined_mp3_files_are_read_to_the_end_without_their_tags(vbr):
    # With a variable bit rate, the silent start makes FFmpeg expect far more audio than there is.
    first = encoded(np.append(np.zeros(2 * RATE, np.float32), sweep(1)), vbr=vbr)
    second = encoded(tone(500, 2, RATE) + hiss(2 * RATE), vbr=vbr, id3v2_version="0")
    cover = np.random.default_rng(0).bytes(2**14)
    tag = b"ID3\x04\0\0" + bytes([0, 1, 0, 0]) + cover  # its size is in digits of seven bits
    audio, _, _ = decoded(first + tag + second)
    assert len(audio) / RATE == pytest.approx(5, abs=0.25)
    assert pitch(audio[-RATE:], RATE) == pytest.approx(500, abs=2)


def test_the_pauses_of_a_call_stay_in_place():
    speech = b"\x3c" + np.random.default_rng(0).bytes(31)  # 20 ms at 12.2 kbit/s
    pause = b"\x7c"  # a frame with no data
    audio, rate, _ = decoded(b"#!AMR\n" + pause * 10 + speech * 25 + pause * 15 + speech * 25 + pause * 25)
    assert (rate, len(audio)) == (8000, 16000)
    assert np.flatnonzero(audio.reshape(100, -1).any(1)).tolist() == [*range(10, 35), *range(50, 75)]


def test_a_change_of_rate_and_channels_is_followed():
    options = {"write_xing": "0", "id3v2_version": "0"}
    first = encoded(tone(440, 1, 44100), rate=44100, **options)
    second = encoded(tone(1000, 1, 32000), rate=32000, layout="stereo", **options)
    audio, rate, _ = decoded(first + second)
    assert (rate, len(audio) / rate) == (44100, pytest.approx(2.1, abs=0.05))
    assert pitch(audio[4410:39690], rate) == pytest.approx(440, abs=2)
    assert pitch(audio[-39690:-4410], rate) == pytest.approx(1000, abs=2)


def write_video(path, tracks, default=0, keep=lambda seconds: True):
    """A video with a lossless track for each array. It holds the audio packets whose time `keep` accepts."""
    with av.open(path, "w") as container:
        video = container.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
        streams = [container.add_stream("flac", rate=RATE, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value if index == default else 0
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuvj420p")), *video.encode(None)])
        for stream, audio in zip(streams, tracks, strict=True):
            container.mux([p for p in packets(stream, audio) if p.size and keep(p.pts * p.time_base)])
    return path


@pytest.mark.parametrize(("start", "end"), [(1, 2), (0, 0.5)])
def test_a_videos_sound_keeps_its_place_in_the_picture(tmp_path, start, end):
    original = sweep(3)
    audio, _, _ = decoded(write_video(tmp_path / "a.mkv", [original], keep=lambda time: not start <= time < end))
    assert len(audio) == len(original)
    assert not audio[round((start + 0.1) * RATE) : round(end * RATE)].any()
    assert snr(original[-RATE // 2 :], audio[-RATE // 2 :]) > 60


@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_taken(tmp_path, default):
    tracks = [tone(300, 1, RATE), tone(700, 1, RATE)]
    assert snr(tracks[default], decoded(write_video(tmp_path / "a.mkv", tracks, default))[0]) > 60


def test_a_truncated_m4a_with_its_index_in_front_is_named(tmp_path):
    with av.open(tmp_path / "a.m4a", "w", options={"movflags": "faststart"}) as container:
        container.mux(packets(container.add_stream("aac", rate=RATE, layout="mono"), sweep(3)))
    content = (tmp_path / "a.m4a").read_bytes()
    for end in (len(content) // 2, packet_starts(content)[20]):
        with pytest.raises(UserError, match=r"truncated|cannot be decoded"):
            decoded(content[:end])


@pytest.mark.parametrize(
    ("outer", "inner", "appended", "warning"),
    [
        (40_000, 32_000, b"", None),
        (3236, 3200, b"", "too small a size"),
        (32_036, 3200, b"", "too small a size"),
        (36, 0, b"", "too small a size"),
        (32_036, 32_000, b"LIST" + (8000).to_bytes(4, "little") + bytes(8000), None),
        (32_036, 32_000, b"ID3" + bytes(8000), None),
    ],
    ids=["outer too large", "both too small", "inner too small", "zero", "chunk", "tag"],
)
def test_a_wav_file_gives_all_its_samples_and_nothing_else(tmp_path, outer, inner, appended, warning):
    path = save(tmp_path / "a.wav", sweep(1), subtype="PCM_16")
    content = bytearray(path.read_bytes())
    content[4:8] = outer.to_bytes(4, "little")
    content[40:44] = inner.to_bytes(4, "little")
    audio, _, warnings = decoded(bytes(content + appended))
    np.testing.assert_array_equal(audio, load(path)[0][0])
    assert [warning in message for message in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("container_format", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_plain_pcm_has_the_very_samples_that_ffmpeg_gives(tmp_path, container_format, subtype):
    soundfile.write(tmp_path / "a.wav", hiss(70_001, 3), RATE, subtype, format=container_format)
    with av.open(tmp_path / "a.wav") as container:
        resampler = av.AudioResampler("flt")
        frames = [result for frame in container.decode(audio=0) for result in resampler.resample(frame)]
    expected = np.concatenate([frame.to_ndarray().reshape(-1, 3) for frame in frames]).T
    np.testing.assert_array_equal(open_sound(tmp_path / "a.wav").read(), expected)


@pytest.mark.parametrize(
    ("bits", "frame_bytes", "start"), [(24, 8, b""), (16, 4, b"\xff\x1f\x00\xe8")], ids=["padded samples", "DTS"]
)
def test_a_wav_file_that_only_claims_plain_pcm_is_left_to_ffmpeg(monkeypatch, bits, frame_bytes, start):
    samples = start + sweep(1).tobytes()
    format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 2, RATE, RATE * frame_bytes, frame_bytes, bits)
    content = b"WAVE" + format_chunk + b"data" + struct.pack("<I", len(samples)) + samples
    monkeypatch.setattr(decoding, "_open_pcm", None)
    assert open_sound(b"RIFF" + struct.pack("<I", len(content)) + content).rate == RATE


@pytest.mark.parametrize("name", ["a.raw", "a.mp3", "caf\udce9.wav"], ids=ascii)
def test_a_wav_file_is_read_under_any_name(tmp_path, name):
    path = save(tmp_path / "a.wav", sweep(1)).rename(tmp_path / name)
    np.testing.assert_array_equal(decoded(path)[0], sweep(1))


@pytest.mark.parametrize("channels", [3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("kind", ["ogg", "m4a", "opus"])
def test_surround_channels_keep_their_places(tmp_path, kind, channels):
    pitches = [100 + 10 * index for index in range(channels)]  # low, since the LFE channel may be filtered
    write([tmp_path / "a"], Sound.of(np.stack([tone(hertz, 1, 48000) for hertz in pitches]), 48000), kind)
    assert [round(pitch(channel[:48000], 48000)) for channel in open_sound(tmp_path / "a").read()] == pitches


@pytest.mark.parametrize(
    ("kind", "rate", "channels", "message"),
    [
        ("ogg", 352_800, 1, "up to 192000 Hz"),
        ("mp3", 96_000, 1, "44100, 48000 Hz"),
        ("mp3", 48_000, 6, "at most 2 channels"),
        ("m4a", 192_000, 1, "88200, 96000 Hz"),
        ("opus", 48_000, 10, "at most 8 channels"),
        ("flac", 48_000, 10, "at most 8 channels"),
    ],
)
def test_audio_that_a_format_cannot_hold_is_refused(tmp_path, kind, rate, channels, message):
    with pytest.raises(UserError, match=message):
        write([tmp_path / f"a.{kind}"], Sound.of(hiss(channels, 999), rate), kind)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rate", "bitrate"), [(44100, 32), (44100, 192), (48000, 320), (16000, 64), (8000, 24)])
def test_an_mp3_has_the_bit_rate_asked_for(tmp_path, rate, bitrate):
    write([tmp_path / "a.mp3"], Sound.of(hiss(rate), rate), "mp3", bitrate=bitrate)
    with av.open(tmp_path / "a.mp3") as container:
        assert container.streams.audio[0].bit_rate == 1000 * bitrate


@contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "m4a", "opus"])
def test_a_refused_last_write_leaves_no_file(tmp_path, kind):
    sound = Sound.of(hiss(RATE), RATE)
    write([tmp_path / "whole"], sound, kind)
    with pytest.raises(OSError, match="too large"), file_size_limit((tmp_path / "whole").stat().st_size - 1):
        write([tmp_path / "cut"], sound, kind)
    assert os.listdir(tmp_path) == ["whole"]


@pytest.fixture
def press_ctrl_c():
    """Sends this process SIGINT, with Python's own handler, which a job in the background would lack."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "m4a", "opus"])
def test_ctrl_c_between_blocks_stops_a_write_and_leaves_no_file(tmp_path, press_ctrl_c, kind):
    def blocks():
        yield hiss(1, RATE)
        press_ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        write([tmp_path / "a"], Sound(RATE, 1, blocks), kind)
    assert not os.listdir(tmp_path)


def test_ctrl_c_within_libsndfile_stops_a_write_and_leaves_no_file(tmp_path, monkeypatch, press_ctrl_c):
    class Interrupted(io.BytesIO):
        def write(self, content):
            if self.tell() > 5000:
                press_ctrl_c()
            return super().write(content)

    monkeypatch.setattr(writing, "io", SimpleNamespace(BytesIO=Interrupted))
    with pytest.raises(KeyboardInterrupt):
        write([tmp_path / "a"], Sound.of(hiss(5 * RATE), RATE), "ogg")
    assert not os.listdir(tmp_path)


def test_ctrl_c_within_a_read_stops_it(tmp_path, monkeypatch, press_ctrl_c):
    class Interrupted(io.BytesIO):
        def readinto(self, buffer):
            if len(buffer) > 1000:
                press_ctrl_c()
            return super().readinto(buffer)

    sound = open_sound(save(tmp_path / "a.wav", hiss(RATE)).read_bytes())
    monkeypatch.setattr(decoding, "io", SimpleNamespace(BytesIO=Interrupted))
    with pytest.raises(KeyboardInterrupt):
        sound.read()
