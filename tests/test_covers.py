"""--transpose auto_all, --gate and --separator. The audio is synthetic, and the models are tiny and barely trained."""

import json
import shutil

import numpy as np
import pytest
from support import ENCODER, ROOT, buzz, hiss, infer, load, save, snr

from common.audio import Sound
from common.errors import UserError
from models.hdemucs import HybridDemucs
from tasks.loading import load_checkpoint
from tasks.svc.cover import PARTS, gated, remix
from tasks.svc.inference import AnalysedVocal

FIXTURES = ROOT / "tests/fixtures"
SINGER = FIXTURES / "source_filter"
SEPARATOR = FIXTURES / "hybrid_demucs"  # its stems are called a and b
RATE = 48000


def sing(*words, output_dir, first=SINGER):
    infer(first, *words, "--output_dir", output_dir, "--speaker", "alto", "--content_model", ENCODER)


@pytest.fixture
def shifts(monkeypatch):
    """The transposition of each conversion."""
    found = []
    convert = AnalysedVocal.convert

    def watched(self, singer, semitones, *others, **options):
        found.append(semitones)
        return convert(self, singer, semitones, *others, **options)

    monkeypatch.setattr(AnalysedVocal, "convert", watched)
    return found


@pytest.fixture
def phrases(tmp_path):
    """A short phrase near the singer's own pitch, and a longer one that is most of an octave higher."""
    singer_f0 = load_checkpoint(str(SINGER))[0].voices.median_f0[0].item()
    save(tmp_path / "in/a.wav", buzz(round(1.2 * singer_f0), 0.3), RATE)
    save(tmp_path / "in/b.wav", buzz(round(1.8 * singer_f0), 0.6), RATE)
    return tmp_path / "in"


def test_auto_all_gives_every_phrase_one_octave_where_auto_gives_two(phrases, shifts, tmp_path, capsys):
    sing(phrases, "--transpose", "auto", output_dir=tmp_path / "each")
    assert shifts == [0, -12]
    capsys.readouterr()
    (phrases / "bad.wav").write_text("not audio")
    with pytest.raises(SystemExit, match="1"):
        sing(phrases, "--transpose", "auto_all", output_dir=tmp_path / "all")
    assert shifts[2:] == [-12, -12]
    said = capsys.readouterr()
    assert (said.out.count("transposing by -12"), said.err.count("bad.wav")) == (1, 1)


def test_auto_all_also_decides_once_after_another_model(phrases, shifts, tmp_path):
    flags = ["--then", SINGER, "--transpose", "auto_all", "--strength", 0]
    sing(phrases, *flags, output_dir=tmp_path / "out", first=FIXTURES / "band_split")
    assert shifts == [-12, -12]


def with_bleed(rest_seconds):
    """Half a second of singing, and then a rest with another note 40 dB lower."""
    return np.concatenate([buzz(220, 0.5), 0.01 * buzz(330, rest_seconds)]).astype(np.float32)


@pytest.mark.parametrize(("gain", "rest_seconds"), [(1, 1), (1e-3, 20)])
def test_the_gate_silences_rests_and_leaves_the_singing_and_its_edges_alone(gain, rest_seconds):
    vocal = gain * np.stack([with_bleed(rest_seconds)] * 2)
    result = gated(Sound.of(vocal, RATE), 30).read()
    assert result.shape == vocal.shape
    np.testing.assert_array_equal(result[:, : round(0.65 * RATE)], vocal[:, : round(0.65 * RATE)])
    assert not result[:, round(0.8 * RATE) :].any()
    np.testing.assert_array_equal(gated(Sound.of(vocal, RATE), 50).read(), vocal)


def test_bleed_is_sung_only_without_the_gate(tmp_path):
    clip = save(tmp_path / "a.wav", with_bleed(1), RATE)
    sing(clip, output_dir=tmp_path / "plain")
    sing(clip, "--gate", 30, output_dir=tmp_path / "gated")
    (plain,), rate = load(tmp_path / "plain/a.wav")
    (quiet,), _ = load(tmp_path / "gated/a.wav")
    assert quiet[: rate // 2].std() == pytest.approx(plain[: rate // 2].std(), rel=0.05)
    assert plain[rate:].std() > 5e-4
    assert quiet[rate:].std() < 0.01 * plain[rate:].std()


def test_the_new_vocal_takes_the_old_ones_level_and_panning():
    vocal = np.array([[1.0], [0.25]]) * buzz(220, 2)
    backing = hiss(2, 2 * RATE)
    tone = np.sin(2 * np.pi * 300 * np.arange(2 * 44100) / 44100)
    cover = remix(Sound.of(vocal + backing, RATE), Sound.of(vocal, RATE), Sound.of(5 * tone, 44100), False)
    expected = vocal.std(1, keepdims=True) * 2**0.5 * np.sin(2 * np.pi * 300 * np.arange(2 * RATE) / RATE)
    assert cover.rate == RATE
    assert snr(expected, cover.read() - backing) > 50


@pytest.fixture
def song(tmp_path):
    return save(tmp_path / "song.wav", np.array([[20.0], [10.0]]) * buzz(220, 0.4) + hiss(2, 19200), RATE)


def test_a_cover_is_what_separating_converting_and_mixing_give(song, tmp_path):
    sing(song, "--separator", SEPARATOR, "--two_stems", "b", "--keep_parts", "--transpose", -12, output_dir=tmp_path)
    cover, vocals, original, accompaniment = (load(tmp_path / f"song/{part}.wav")[0] for part in PARTS)
    assert load(tmp_path / "song/cover.wav")[1] == RATE
    np.testing.assert_allclose(original + accompaniment, load(song)[0], atol=1e-5)
    np.testing.assert_allclose(vocals + accompaniment, cover, atol=1e-5)
    np.testing.assert_allclose(vocals.std(1), original.std(1), rtol=1e-3)

    infer(SEPARATOR, song, "--output_dir", tmp_path / "stems")
    np.testing.assert_allclose(original, load(tmp_path / "stems/song/b.wav")[0], atol=1e-6)
    sing(tmp_path / "stems/song/b.wav", "--transpose", -12, output_dir=tmp_path / "sung")
    (by_hand,) = Sound.of(*load(tmp_path / "sung/b.wav")).to(RATE, 1).read()
    assert np.corrcoef(by_hand[:19000], vocals[0, :19000])[0, 1] > 0.999


def test_each_model_runs_once_even_if_the_cover_is_written_twice(song, shifts, tmp_path, monkeypatch, capsys):
    separator = shutil.copytree(SEPARATOR, tmp_path / "separator")
    config = json.loads((separator / "config.json").read_text())
    config["settings"]["sources"] = ["drums", "vocals"]
    (separator / "config.json").write_text(json.dumps(config))
    calls = []
    separate = HybridDemucs.infer
    monkeypatch.setattr(HybridDemucs, "infer", lambda self, wave: calls.append(1) or separate(self, wave))

    sing(song, "--separator", separator, "--transpose", "auto", "--format", "flac", output_dir=tmp_path / "out")
    assert "was scaled by" in capsys.readouterr().err
    assert (len(calls), len(shifts)) == (1, 1)
    assert load(tmp_path / "out/song.flac")[0].shape == (2, 19200)


def test_a_cover_leaves_the_rests_as_they_were(tmp_path, monkeypatch):
    vocal = np.stack([with_bleed(1)] * 2)
    song = save(tmp_path / "song.wav", vocal + hiss(*vocal.shape), RATE)
    monkeypatch.setattr("tasks.svc.inference.load_vocal_separator", lambda *_: lambda song: Sound.of(vocal, RATE))
    changes = []
    for flags in ([], ["--gate", 0]):
        sing(song, "--separator", "perfect but for bleed", *flags, output_dir=tmp_path / "out")
        changes.append((load(tmp_path / "out/song.wav")[0] - load(song)[0])[:, RATE:].std())
    assert changes[1] > 5e-4
    assert changes[0] < 0.01 * changes[1]


@pytest.mark.parametrize("samples", [np.zeros((2, 4000)), hiss(1, 5)], ids=["silence", "five samples of mono"])
def test_silence_and_tiny_songs_are_covered(samples, tmp_path):
    song = save(tmp_path / "song.wav", samples, 22050)
    sing(song, "--separator", SEPARATOR, "--two_stems", "a", output_dir=tmp_path / "out")
    cover, rate = load(tmp_path / "out/song.wav")
    assert (cover.shape, rate, cover.any()) == (samples.shape, 22050, samples.any())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--separator", SEPARATOR, "--transpose", 5], "out of the song's key"),
        (["--separator", SEPARATOR, "--transpose", 11.5], "out of the song's key"),
        (["--separator", SEPARATOR, "--transpose", "auto_all"], "once for each song"),
        (["--separator", SEPARATOR], "no stem called vocals: .* --two_stems, from a, b"),
        (["--separator", SEPARATOR, "--two_stems", "a", "--shifts", 0], "at least 1"),
        (["--separator", FIXTURES / "band_split"], "is for enhance"),
        (["--accompaniment", "band.wav", "--transpose", 5], "out of the song's key: with --accompaniment"),
        (["--accompaniment", "band.wav", "--separator", SEPARATOR], "--separator for a song, or --accompaniment"),
        (["--accompaniment", "band.wav"], "--accompaniment band.wav cannot be read"),
        (["--keep_parts"], "add --separator"),
        (["--shifts", 2], "--shifts does not apply"),
        (["--gate", -30], "dB below the singing"),
    ],
)
def test_what_cannot_work_is_refused_before_any_audio_is_read(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sing("absent.wav", *flags, output_dir=tmp_path)


@pytest.mark.parametrize("backing_seconds", [0.3, 1])
def test_a_cover_from_stems_is_the_converted_vocal_plus_the_accompaniment(backing_seconds, tmp_path):
    vocal = save(tmp_path / "vocal.wav", buzz(220, 0.6), RATE)
    backing = hiss(2, round(backing_seconds * 44100))
    sing(vocal, "--accompaniment", save(tmp_path / "band.wav", backing, 44100), "--keep_parts", output_dir=tmp_path)
    parts = {name: load(tmp_path / f"vocal/{name}.wav")[0] for name in PARTS}
    assert load(tmp_path / "vocal/cover.wav")[1] == 44100
    assert parts["cover"].shape == (2, round(max(backing_seconds, 0.6) * 44100))
    padded = np.pad(backing, ((0, 0), (0, parts["cover"].shape[1] - backing.shape[1])))
    np.testing.assert_allclose(parts["cover"] - parts["vocals"], padded, atol=1e-6)
    assert parts["vocals"].std() == pytest.approx(parts["original_vocals"].std(), rel=0.01)
    assert snr(parts["original_vocals"], parts["vocals"]) < 3
