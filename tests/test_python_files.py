"""Files in the Python API: a model takes a path, and `save` writes what infer.py would."""

import av
import numpy as np
import pytest
import torch
from support import ROOT, hiss, infer, load, save

import package as fivefold
from common import audio

FIXTURES = ROOT / "tests/fixtures"
SOURCE = FIXTURES / "input.wav"


def write_m4a(path, samples):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = 16000
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def decoded(folder):
    return {path.relative_to(folder): audio.open_sound(path).read() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("kind", audio.FORMATS)
def test_a_path_in_and_a_saved_file_out_give_the_file_of_infer(kind, tmp_path):
    source = write_m4a(tmp_path / "noisy.m4a", hiss(8000))
    infer(FIXTURES / "band_split", source, "--output_dir", tmp_path / "command", "--format", kind)
    (expected,) = (tmp_path / "command").iterdir()
    options = {} if expected.suffix == f".{kind}" else {"format": kind}
    fivefold.save(tmp_path / "python" / expected.name, *fivefold.load(FIXTURES / "band_split")(str(source)), **options)
    torch.testing.assert_close(decoded(tmp_path / "python"), decoded(tmp_path / "command"), rtol=0, atol=0)


def test_stems_and_units_are_saved_as_infer_saves_them(tmp_path):
    infer(FIXTURES / "hybrid_demucs", SOURCE, "--output_dir", tmp_path / "command", "--format", "flac")
    fivefold.save(tmp_path / "python/input.flac", *fivefold.load(FIXTURES / "hybrid_demucs")(SOURCE))
    assert len(decoded(tmp_path / "python")) == 2
    torch.testing.assert_close(decoded(tmp_path / "python"), decoded(tmp_path / "command"), rtol=0, atol=0)

    infer(FIXTURES / "fsq_units", SOURCE, "--output_dir", tmp_path, "--units")
    fivefold.save(tmp_path / "ids.txt", *fivefold.load(FIXTURES / "fsq_units")(SOURCE, units=True))
    assert (tmp_path / "ids.txt").read_text() == (tmp_path / "input.txt").read_text()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_saved_units_are_the_table_of_infer(tmp_path, kind):
    infer(FIXTURES / "fsq_units", SOURCE, "--units", "--format", kind, "--output_dir", tmp_path)
    for _ in range(2):  # the second replaces the first
        fivefold.save(tmp_path / f"input.{kind}", *fivefold.load(FIXTURES / "fsq_units")(SOURCE, units=True))
    assert (tmp_path / f"input.{kind}").read_bytes() == (tmp_path / f"units.{kind}").read_bytes()


def test_progress_counts_the_seconds_of_the_result(tmp_path):
    seen = []
    fivefold.load(FIXTURES / "band_split")(save(tmp_path / "long.wav", hiss(40 * 8000), 8000), progress=seen.append)
    assert len(seen) > 1 and seen == sorted(seen) and seen[-1] == 40


def test_save_takes_any_layout_and_turns_down_what_would_clip(tmp_path, capsys):
    stereo = hiss(2, 999)
    for given in (stereo, stereo.T, torch.from_numpy(stereo)):
        fivefold.save(tmp_path / "take.WAV", given, 16000)
        np.testing.assert_array_equal(load(tmp_path / "take.WAV")[0], stereo)
    fivefold.save(tmp_path / "loud.flac", 2 * stereo / np.abs(stereo).max(), 16000)
    np.testing.assert_allclose(load(tmp_path / "loud.flac")[0], stereo / np.abs(stereo).max(), atol=2e-3)
    assert "scaled by 0.50" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "precious", "result"),
    [
        ("take.wav", "take.wav", hiss(99)),
        ("song.wav", "song/drums.wav", {"bass": hiss(99), "drums": hiss(99)}),
        ("take.txt", "take.txt", np.arange(9)),
    ],
)
def test_save_replaces_a_file_of_the_users_only_when_told_to(tmp_path, name, precious, result):
    file = save(tmp_path / "recording.wav", hiss(500))
    (tmp_path / precious).parent.mkdir(exist_ok=True)
    file = file.rename(tmp_path / precious)
    content = file.read_bytes()
    with pytest.raises(fivefold.UserError, match="is not marked as a result"):
        fivefold.save(tmp_path / name, result, 16000)
    assert file.read_bytes() == content and list(tmp_path.rglob("*.*")) == [file]

    fivefold.save(tmp_path / name, result, 16000, overwrite=True)
    assert file.read_bytes() != content
    fivefold.save(tmp_path / name, result, 16000)  # which is now its own


@pytest.mark.parametrize(
    ("name", "result", "options", "message"),
    [
        ("a.xyz", hiss(99), {}, "one of wav, flac"),
        ("a.wav16", hiss(99), {}, "needs the extension"),
        ("a.wav", hiss(99), {"format": "wav8"}, "one of wav, wav16"),
        ("a", hiss(99), {"format": "wav"}, "needs the extension"),
        ("a.mp3", hiss(99), {"format": "flac"}, "needs the extension"),
        ("a.flac", hiss(99), {"bitrate": 128}, "is for mp3"),
        ("a.mp3", hiss(99), {"bitrate": 100}, "must be one of"),
        ("a.txt", hiss(99), {}, "only the ids"),
        ("a.wav", np.arange(9), {}, "not int64"),
        ("a.wav", np.full(9, np.nan), {}, "NaN"),
        ("a.wav", {"bass": hiss(1, 99), "drums": hiss(3, 99)}, {}, "stems differ"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, name, result, options, message):
    with pytest.raises(fivefold.UserError, match=message):
        fivefold.save(tmp_path / name, result, 16000, **options)
    assert not list(tmp_path.iterdir())


def test_a_bad_file_gets_the_message_of_infer(tmp_path, capsys):
    cut = tmp_path / "cut.wav"
    cut.write_bytes(SOURCE.read_bytes()[:1000])
    with pytest.raises(SystemExit):
        infer(FIXTURES / "band_split", cut, "--output_dir", tmp_path / "out")
    with pytest.raises(fivefold.UserError, match="truncated") as error:
        fivefold.load(FIXTURES / "band_split")(cut)
    assert capsys.readouterr().err == f"error: {error.value}\n"


@pytest.mark.parametrize("name", ["pretrained/enhanse", "pretrianed/enhance", "enhance"])
def test_a_mistyped_starter_lists_the_starters(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fivefold.UserError, match="pretrained/bwe, pretrained/enhance, pretrained/svc") as error:
        fivefold.load(name)
    assert ("fetched" in str(error.value)) == name.startswith("pretrianed")  # only that could be a Hub id
