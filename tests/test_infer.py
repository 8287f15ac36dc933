"""What infer.py and score.py do for every task, through an enhancement model."""

import json
import shutil

import numpy as np
import pytest
from support import hiss, infer, load, save, score

from common import demo
from common.errors import UserError


@pytest.mark.parametrize(
    ("rate", "channels", "samples"), [(8000, 1, 1), (16000, 1, 160), (44_101, 2, 300_001), (96_000, 6, 999)]
)
def test_output_has_the_inputs_shape_and_is_repeatable(enhancer, tmp_path, rate, channels, samples):
    clip = save(tmp_path / "in" / "deep" / "a.b.WAV", hiss(channels, samples), rate)
    infer(enhancer, tmp_path / "in", "--output-dir", tmp_path / "first")
    infer(enhancer / "best", clip, "--output_dir", tmp_path / "second")
    audio, found = load(tmp_path / "first" / "deep" / "a.b.wav")
    assert (found, audio.shape) == (rate, (channels, samples))
    np.testing.assert_array_equal(audio, load(tmp_path / "second" / "a.b.wav")[0])


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg"])
def test_formats(enhancer, tmp_path, kind):
    infer(enhancer, save(tmp_path / "a.wav", hiss(16000)), "--output_dir", tmp_path / "out", "--format", kind)
    assert load(tmp_path / "out" / f"a.{kind}")[0].shape == (1, 16000)


def test_no_output_replaces_an_input_or_another_output(enhancer, tmp_path):
    names = ["x/a.wav", "y/A.wav", "y/a_2.wav"]
    clips = [save(tmp_path / name, hiss(100 + index)) for index, name in enumerate(names)]
    infer(enhancer, *clips, "--output_dir", tmp_path / "out")
    lengths = {path.name: load(path)[0].shape[1] for path in (tmp_path / "out").iterdir()}
    assert lengths == {"a.wav": 100, "A_3.wav": 101, "a_2.wav": 102}
    with pytest.raises(UserError, match="would be replaced"):
        infer(enhancer, tmp_path / "x", "--output_dir", tmp_path / "x")


def test_a_bad_file_is_named_and_the_others_are_finished(enhancer, tmp_path, capsys):
    save(tmp_path / "in" / "bad.wav", [0.1, np.nan])
    save(tmp_path / "in" / "silence.wav", np.zeros(500))
    with pytest.raises(SystemExit, match="1"):
        infer(enhancer, tmp_path / "in", "--output_dir", tmp_path / "out")
    assert "bad.wav: it holds NaN" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["silence.wav"]
    assert not load(tmp_path / "out" / "silence.wav")[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "update fivefold"),
        ({"settings": {"width": 8}}, "do not fit the model"),
        ({"settings": {"width": 10**9}}, "width must be between"),
        ({"settings": {"width": 4096, "depth": 128}}, "need over 10,"),
        ({"settings": {"colour": 1}}, "colour"),
    ],
)
def test_a_wrong_config_is_refused(enhancer, tmp_path, change, message):
    path = shutil.copytree(enhancer / "best", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        infer(path.parent, "a.wav", "--output_dir", tmp_path)


def test_another_tasks_flag_is_refused(enhancer, tmp_path):
    with pytest.raises(UserError, match="--two_stems does not apply"):
        infer(enhancer, "a.wav", "--output_dir", tmp_path, "--two_stems", "vocals")


def test_score_counts_failures_and_notices_training_audio(enhancer, tmp_path, capsys):
    for role in ("clean", "noisy"):
        heard, rate = load(demo.folder("pairs", "train") / role / "bass_0.wav")
        save(tmp_path / "set" / role / "renamed.flac", heard, rate, "PCM_16")
        save(tmp_path / "set" / role / "tiny.wav", hiss(100))
        (tmp_path / "set" / role / "empty.wav").touch()
    files = {file["name"]: file for file in score(enhancer, tmp_path / "set", tmp_path)["files"]}
    said = capsys.readouterr()
    assert "trained on 1 of these files" in said.err
    assert "2 files scored, 1 could not be" in said.out
    assert files["renamed"]["trained_on"]
    assert files["tiny"]["model"]["pesq"] is None
    assert "error" in files["empty"]
