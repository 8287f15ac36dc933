"""What makes a result fit to publish: its loudness, its format and its tags. The audio is synthetic."""

import av
import numpy as np
import pytest
import scipy
import soundfile
import torch
import torchaudio
from support import hiss, infer, save, snr

from common import demo
from common.audio import FORMATS, Sound, is_marked, open_sound, read_tags, write
from common.errors import UserError
from tasks.loudness import with_loudness

RATE = 48000
KINDS = ["wav", "flac", "mp3", "ogg", "m4a", "opus"]
TAGS = {"title": "Épisode 1 (日本)", "artist": "A", "album": "B", "date": "2020", "track": "3", "comment": "one\ntwo"}


@pytest.fixture(scope="module")
def voice():
    """A quiet voice with a click, which one gain would take far over full scale at -16 LUFS."""
    audio = np.tanh(30 * demo.voice(np.random.default_rng(0), "alto", 1.5)) / 50
    audio[RATE : RATE + 4] = [0.3, 0.3, -0.3, -0.3]  # its true peak is between the samples
    return audio.astype(np.float32)


def finish(source, folder, *flags):
    infer("pretrained/enhance", source, "--output_dir", folder, "--strength", 0, *flags)
    (result,) = folder.iterdir()
    return result


def true_peak_db(audio):
    return 20 * np.log10(np.abs(scipy.signal.resample_poly(audio, 4, 1, axis=-1)).max())


@pytest.mark.parametrize("kind", KINDS)
def test_a_decoded_result_has_its_loudness_peaks_length_and_timing(voice, tmp_path, kind):
    result = finish(save(tmp_path / "a.wav", voice, RATE), tmp_path / "out", "--loudness", -16, "--format", kind)
    audio = open_sound(result).read()
    assert torchaudio.functional.loudness(torch.from_numpy(audio), RATE).item() == pytest.approx(-16, abs=0.5)
    assert -5 < true_peak_db(audio) <= -1
    assert scipy.signal.correlate(audio[0, : len(voice)], voice).argmax() == len(voice) - 1
    with av.open(result) as container:  # FFmpeg also decodes the padding of an M4A's last frame
        assert (container.streams.audio[0].duration if kind == "m4a" else audio.shape[1]) == len(voice)


def test_the_limiter_keeps_the_balance_of_channels_and_leaves_the_rest_alone(voice):
    left, right = with_loudness(Sound.of(np.stack([voice, -0.3 * voice]), RATE), -16).read()
    np.testing.assert_allclose(right, -0.3 * left, atol=1e-6)
    before = slice(RATE - 1000)
    assert snr(voice[before] * left[before].std() / voice[before].std(), left[before]) > 80


def test_a_loudness_out_of_reach_is_refused():
    with pytest.raises(UserError, match="choose a lower loudness"):
        with_loudness(Sound.of(np.sin(np.arange(8000)), 8000), 0)


@pytest.mark.parametrize("kind", FORMATS)
def test_same_keeps_the_format_and_the_tags_and_can_be_run_again(tmp_path, kind):
    source = tmp_path / f"a.{FORMATS[kind][0]}"
    write([source], Sound.of(hiss(4000), 16000), kind, tags=TAGS, marked=True)  # an earlier result, with its own mark
    finish(source, tmp_path / "out", "--format", "same")
    result = finish(source, tmp_path / "out", "--format", "same")
    assert result.name == source.name
    with av.open(source) as before, av.open(result) as after:
        assert after.streams.audio[0].codec.name == before.streams.audio[0].codec.name
        found = {key.lower(): tag for key, tag in (after.metadata | after.streams.audio[0].metadata).items()}
    assert found.items() >= TAGS.items()
    assert sum("fivefold" in tag for tag in found.values()) == 1


@pytest.mark.parametrize(
    ("title", "encoding"),
    [(title, "utf-8") for title in ("Épisode 1", "é", "Ü2 — live", "東京", "Привет", "♥♥!!", "Ærø 🎙")]
    + [(title, "cp1252") for title in ("Épisode 1", "Müllers Café")],
)
def test_a_wav_files_title_is_kept_in_either_encoding(tmp_path, title, encoding):
    path = tmp_path / "a.wav"
    placeholder = "x" * len(title.encode(encoding)) + "xxxx"
    write([path], Sound.of(hiss(800), 16000), tags={"title": placeholder})
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), title.encode(encoding) + bytes(4)))
    assert read_tags(path) == {"title": title}
    assert not is_marked(path)


def test_same_is_wav_for_a_format_that_is_not_written(tmp_path):
    assert finish(save(tmp_path / "a.aiff", hiss(800)), tmp_path / "out", "--format", "same").name == "a.wav"


@pytest.mark.parametrize("kind", KINDS)
def test_the_mark_holds_for_no_other_tags(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    sound = Sound.of(hiss(4000), 16000)
    write([path], sound, kind, tags={"title": "a", "comment": "fivefold result"}, marked=True)
    assert is_marked(path)
    with av.open(path) as container:
        tags = [*container.metadata.values(), *container.streams.audio[0].metadata.values()]
    mark = max(tag for tag in tags if "fivefold" in tag)
    write([path], sound, kind, tags={"title": "renamed", "comment": mark})
    assert not is_marked(path)
    assert read_tags(path) == {"title": "renamed"}


def test_tags_of_the_inputs_level_encoder_and_place_are_dropped(tmp_path):
    stale = {"REPLAYGAIN_TRACK_GAIN": "9 dB", "encoded_by": "a recorder", "location": "+48.85+002.29/"}
    write([tmp_path / "a.flac"], Sound.of(hiss(800), 16000), "flac", tags=TAGS | stale)
    assert read_tags(tmp_path / "a.flac") == TAGS


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_a_result_that_libsndfile_wrote_is_recognised(tmp_path, kind):
    with soundfile.SoundFile(tmp_path / f"a.{kind}", "w", 16000, 1) as file:
        setattr(file, "comment" if kind == "mp3" else "software", "fivefold result")
        file.write(hiss(4000))
    assert is_marked(tmp_path / f"a.{kind}")


def test_16_bit_samples_are_libsndfiles(tmp_path):
    audio = hiss(200_000) * np.geomspace(1e-6, 1, 200_000, dtype=np.float32)
    write([tmp_path / "a.wav"], Sound.of(audio, RATE), "wav16")
    soundfile.write(tmp_path / "b.wav", audio, RATE, "PCM_16")
    np.testing.assert_array_equal(soundfile.read(tmp_path / "a.wav")[0], soundfile.read(tmp_path / "b.wav")[0])
