import av
import numpy as np
import pytest
import torch
from support import hiss, load, save, snr

from common.audio import Sound, open_sound, resample, write
from common.errors import UserError
from models.layers import TimeConv
from tasks.chunks import overlap_add


@pytest.mark.parametrize(
    ("name", "subtype", "channels"),
    [
        *(("a.wav", subtype, 2) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
        ("a.flac", "PCM_24", 6),
        ("a.aiff", "PCM_16", 1),
        ("a.rf64", "PCM_16", 10),
        ("take:1 é [2].WAV", "PCM_16", 1),
    ],
)
def test_decoding_agrees_with_libsndfile(tmp_path, name, subtype, channels):
    path = save(tmp_path / name, hiss(channels, 70_001), 44_101, subtype)
    sound = open_sound(path)
    assert sound.rate == 44_101
    np.testing.assert_allclose(sound.read(), load(path)[0], atol=1e-7)


def test_m4a_decodes(tmp_path):
    tone = (0.3 * np.sin(np.arange(32000) * 0.1)).astype(np.float32)[None]
    with av.open(tmp_path / "a.m4a", "w") as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone, format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert snr(tone, open_sound(tmp_path / "a.m4a").read()[:, :32000]) > 20


@pytest.mark.parametrize("content", [b"", b"not audio at all" * 50])
def test_non_audio_is_a_user_error(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(UserError, match=r"cannot be decoded|no samples"):
        open_sound(tmp_path / "a.wav").read()


def test_streamed_resampling_equals_resampling_at_once():
    audio = hiss(2, 150_000)
    np.testing.assert_allclose(Sound.of(audio, 44100).to(16000, 2).read(), resample(audio, 44100, 16000), atol=1e-6)


def test_integer_formats_are_scaled_alike_and_never_clipped(tmp_path):
    audio, paths = hiss(2, 5000) * [[20], [1]], [tmp_path / "loud.flac", tmp_path / "quiet.flac"]
    gain = write(paths, Sound.of(audio, 16000), "flac")
    assert gain < 0.2
    np.testing.assert_allclose(np.concatenate([load(path)[0] for path in paths]), audio * gain, atol=1e-6)


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = save(tmp_path / "a.wav", hiss(100))
    with pytest.raises(UserError, match="NaN"):
        write([path], Sound.of(np.append(hiss(70_000), np.nan), 16000))
    assert list(tmp_path.iterdir()) == [path]
    assert load(path)[0].shape == (1, 100)


@pytest.mark.parametrize("seed", range(60))
def test_chunks_join_to_the_input(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 60))
    overlap, audio, sizes = int(rng.integers(size)), hiss(2, int(rng.integers(1, 300))), []
    blocks = np.split(audio, np.sort(rng.integers(audio.shape[1], size=4)), axis=1)

    def double(chunks):
        sizes.append(chunks.shape[-1])
        return 2 * chunks

    fade = [None, 0, overlap // 2][seed % 3]
    joined = np.concatenate(list(overlap_add(blocks, double, size, overlap, int(rng.integers(1, 4)), fade)), axis=1)
    np.testing.assert_allclose(joined, 2 * audio, atol=1e-6)
    assert set(sizes) == {min(size, audio.shape[1])}


def test_chunks_cross_fade_without_a_jump_and_are_read_lazily():
    levels, read = iter(range(1000)), []
    blocks = (read.append(index) or np.zeros((1, 50), np.float32) for index in range(1000))
    joined = overlap_add(blocks, lambda chunks: chunks + next(levels), 100, 20)
    start = np.concatenate([next(joined) for _ in range(4)], axis=1)
    assert 0 < np.abs(np.diff(start)).max() < 1.01 / 20
    assert len(read) < 12


def test_time_conv_equals_a_dilated_convolution():
    conv, x = TimeConv(6, spacing=4), torch.randn(2, 37, 6)
    expected = torch.nn.functional.conv1d(x.mT, conv.weight[..., 0], conv.bias, padding=12, dilation=4, groups=6)
    torch.testing.assert_close(conv(x), expected.mT)
