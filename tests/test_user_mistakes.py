"""Names, config files and flags as people really give them."""

import io
import os
import sys
import unicodedata
from pathlib import Path

import av
import pytest
from support import ROOT, arguments, hiss, infer, load, save, score, train

from common.errors import UserError, plain_errors
from common.flags import parse
from package.api import Model
from tasks.inference import speaker_index
from train_vqvae import PRESETS

ENHANCER = ROOT / "tests/fixtures/band_split"
DECOMPOSED = unicodedata.normalize("NFD", "Zoë")


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    """A run on the speakers 1688 and Zoë, whose folder is named as macOS names it."""
    folder = tmp_path_factory.mktemp("units")
    for seed, name in enumerate(["1688", DECOMPOSED]):
        save(folder / "set" / name / "a.wav", hiss(16000, seed=seed))
    return train("vqvae", folder / "run", f"--dataset {folder / 'set'} --max_steps 1")


def test_a_speaker_is_found_however_the_accent_is_stored(units, tmp_path):
    assert speaker_index(["Max", DECOMPOSED], "Zoë") == speaker_index(["Max", "Zoë"], DECOMPOSED) == 1
    infer(units, units.parent / "set/1688", "--output_dir", tmp_path, "--speaker", "Zoë")
    assert load(tmp_path / "a.wav")[0].any()
    scores = score(units, units.parent / "set", tmp_path, "--speaker", DECOMPOSED, "--recogniser", "none")
    assert [file["name"] for file in scores["files"]] == ["1688/a.wav"]


def test_the_python_model_takes_a_number_as_a_speaker_and_names_a_batch(units, capsys):
    model = Model(units, speaker=1688)
    assert model([hiss(4000), hiss(4000)], 16000)[0].shape == (1, 4000)
    assert not capsys.readouterr().err
    for channels in (hiss(2, 4000), hiss(4000, 3)):
        model(channels, 16000)
        assert "for a batch, call once for each recording" in capsys.readouterr().err
    with pytest.raises(UserError, match="for a batch, call once for each recording"):
        model(hiss(3, 4000), 16000)
    with pytest.raises(UserError, match="differ in length"):
        model([hiss(4000), hiss(3000)], 16000)


def test_units_replace_earlier_units_but_no_transcript(units, tmp_path):
    save(tmp_path / "a.wav", hiss(4000))
    for _ in range(2):
        infer(units, tmp_path, "--output_dir", tmp_path, "--units")
    (tmp_path / "a.txt").write_text("Please call Stella.\n")
    with pytest.raises(UserError, match=r"a\.txt is not marked as a result"):
        infer(units, tmp_path, "--output_dir", tmp_path, "--units")
    assert (tmp_path / "a.txt").read_text() == "Please call Stella.\n"


def test_long_names_are_written_or_fail_alone(tmp_path, capsys):
    names = ["a" * 246, "b" * 251, "c"]  # the second is too long only with .flac
    for name in names:
        save(tmp_path / "in" / f"{name}.wav", hiss(900))
    with pytest.raises(SystemExit, match="1"):
        infer(ENHANCER, tmp_path / "in", "--output_dir", tmp_path / "out", "--format", "flac")
    assert sorted(os.listdir(tmp_path / "out")) == [f"{names[0]}.flac", "c.flac"]
    assert "too long" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems take only Unicode names")
def test_latin_1_names_go_through_every_command(tmp_path, monkeypatch):
    name = os.fsdecode("café".encode("latin-1"))
    for role in ("clean", "noisy"):
        save(tmp_path / "plain.wav", hiss(8000))
        (tmp_path / name / role).mkdir(parents=True)
        (tmp_path / "plain.wav").rename(tmp_path / name / role / f"{name}.wav")
        (tmp_path / name / role / f"empty {name}.wav").touch()
    # Python's own streams: stdout refuses what it cannot encode, and stderr escapes it.
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace"))
    with plain_errors():
        infer(ENHANCER, tmp_path / name / f"noisy/{name}.wav", "--output_dir", tmp_path / f"out {name}")
        train("enhance", tmp_path / "run", f"--dataset {tmp_path / name} --max_steps 1")
        train("vqvae", tmp_path / "units", f"--dataset {tmp_path / name} --speaker_pattern (caf.)/clean --max_steps 1")
        score(ENHANCER, tmp_path / name, tmp_path)
    assert os.listdir(tmp_path / f"out {name}") == [f"{name}.wav"]
    assert Model(tmp_path / "units").network.config.speakers == ("café",)
    with pytest.raises(UserError, match="--output_dir must have a name in UTF-8"):
        arguments("enhance", tmp_path / name)


def test_infer_counts_other_files_and_sets_the_bit_rate(tmp_path, capsys):
    save(tmp_path / "in/a.wav", hiss(16000))
    (tmp_path / "in/a.cue").touch()
    infer(ENHANCER, tmp_path / "in", "--output_dir", tmp_path / "out", "--format", "mp3", "--bitrate", 96)
    with av.open(tmp_path / "out/a.mp3") as container:
        assert container.streams.audio[0].bit_rate == 96_000
    assert "left out as not audio (1 .cue)" in capsys.readouterr().err
    with pytest.raises(UserError, match="--bitrate is for --format mp3"):
        infer(ENHANCER, tmp_path / "in", "--output_dir", tmp_path / "out", "--bitrate", 96)


def test_a_config_files_values_are_read_as_they_are_written(tmp_path):
    text = "output_dir: ~/runs/1.10\nmixed_precision: no\ndataset: [no, 007]\nreport: off\ncompile: yes\nmax_minutes: ~"
    (tmp_path / "flags.yaml").write_text(text)
    args = parse("vqvae", PRESETS, None, ["--config_path", str(tmp_path / "flags.yaml"), "--resume_from=~/a.pt"])
    assert (args.output_dir, args.resume_from) == (Path.home() / "runs/1.10", Path.home() / "a.pt")
    assert (args.mixed_precision, args.dataset) == ("no", ["no", "007"])
    assert (args.report, args.compile, args.max_minutes) == (False, True, None)


@pytest.mark.parametrize(("task", "flags"), [("enhance", "--hub_model_id a/b"), ("separate", "--museval")])
def test_a_flag_without_effect_is_named(task, flags, capsys):
    arguments(task, "run")
    assert not capsys.readouterr().err
    arguments(task, "run", flags)
    assert f"{flags.split()[0]} has no effect" in capsys.readouterr().err


def test_another_tasks_flags_are_named_in_scoring(short_sets, tmp_path, capsys):
    score(ENHANCER, short_sets / "pairs", tmp_path, "--shifts", 2, "--speakers", "ann")
    named = [line.split()[1] for line in capsys.readouterr().err.splitlines() if "has no effect on enhance" in line]
    assert named == ["--shifts", "--speakers"]


@pytest.mark.parametrize("flags", ["--audio_channels 2", f"--seed {2**32}"])
def test_a_value_that_cannot_work_is_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        arguments("enhance", "run", flags)
