"""report.html, and the samples and snapshots behind it."""

import base64
import html
import io
import json
import re
import shlex

import numpy as np
import pytest
import soundfile
from linear_run import train_linear
from support import ROOT, arguments, assert_same, hiss, infer, load, rows, save, snr, train, weights

from common import checkpoint
from common.audio import Sound, open_sound
from common.errors import UserError
from common.run import outputs, report
from tasks.separate.validation import audible_stem_scores

SOURCE = ROOT / "tests/fixtures/input.wav"
CONVERSIONS = [f"converted to {name}" for name in ("alto", "bass", "soprano", "tenor")]


def sample_files(folder):
    return {outputs.sample_name(path): path for path in outputs.list_samples(folder)}


def captions_of_players(run):
    page = (run / "report.html").read_text()
    return [html.unescape(text) for text in re.findall(r"<figcaption>([^<]*)</figcaption><img[^>]*><audio", page)]


@pytest.fixture(scope="module")
def tuned(enhancer, tmp_path_factory):
    """A fine-tuning run that ruins its model, with six validations."""
    flags = f"--init_from {enhancer} --width 32 --max_steps 5 --eval_every 1 --learning_rate 1"
    flags += f" --warmup_steps 0 --keep_snapshots 3 --preview {SOURCE} --valid_seconds 1 --best_by loss --report true"
    return train("enhance", tmp_path_factory.mktemp("tuned") / "a run", flags)


def test_fine_tuning_is_validated_at_step_0_which_never_becomes_the_best_model(enhancer, tuned):
    losses = {row["step"]: row["valid/loss"] for row in rows(tuned, "valid/loss")}
    assert list(losses) == [0, 1, 2, 3, 4, 5] and min(losses, key=losses.get) == 0
    assert checkpoint.read_record(tuned / "best")["step"] > 0
    assert_same(weights(tuned / "snapshots", "step_000000000"), weights(enhancer, "best"))
    page = (tuned / "report.html").read_text()
    assert "<th>Before fine-tuning</th>" in page and f"<td>{losses[0]:.4g}</td>" in page


def test_a_resumed_fine_tuning_keeps_its_one_step_0_and_says_if_it_did_harm(enhancer, tmp_path, capsys):
    flags = f"--init_from {enhancer} --width 32 --learning_rate 1 --warmup_steps 0 --best_by loss"
    for steps in (1, 2):
        train("enhance", tmp_path, f"{flags} --max_steps {steps} --report false")
        assert "fine-tuning did not improve loss" in capsys.readouterr().err
    assert [row["step"] for row in rows(tmp_path, "valid/loss")] == [0, 1, 2]
    assert not (tmp_path / "report.html").exists()


def test_the_page_plays_the_outputs_of_several_validations_and_each_reference_once(tuned):
    steps = list(outputs.list_snapshots(tuned))
    assert len(steps) == 3 and (steps[0], steps[-1]) == (0, 5)
    best = ["noisy", "enhanced", "clean", "preview 1 (input), input", "preview 1 (input), enhanced"]
    across = [f"{name}, step {step}" for name in ("preview 1 (input), enhanced", "enhanced") for step in steps]
    assert captions_of_players(tuned) == best + across


def test_the_page_says_which_way_each_score_is_better(tuned):
    page = (tuned / "report.html").read_text()
    assert "<td>si_sdr</td><td>higher</td>" in page and "<td>loss</td><td>lower</td>" in page


def test_the_pages_commands_reproduce_the_previews_and_the_last_is_for_the_best_model(tuned, tmp_path):
    page = (tuned / "report.html").read_text()
    assert page.endswith("</pre></html>\n")
    commands = re.findall(r"python infer.py (.*?) input.wav --output_dir out", html.unescape(page))
    folders = [*outputs.list_snapshots(tuned).values(), tuned / "best"]
    assert [shlex.split(command) for command in commands] == [[str(folder)] for folder in folders]
    for folder, audio_folder in zip(folders, [*folders[:-1], tuned], strict=True):
        infer(folder, SOURCE, "--output_dir", tmp_path)
        preview = sample_files(audio_folder)["preview 1 (input), enhanced"]
        np.testing.assert_allclose(load(preview)[0], load(tmp_path / "input.wav")[0], atol=1e-5)


def test_the_pages_size_is_bounded_and_it_says_what_it_left_out(tuned, monkeypatch):
    monkeypatch.setattr(report, "MAX_SNAPSHOT_PLAYERS", 4)
    section = report._across_the_run(outputs.list_snapshots(tuned), {})
    assert section.count("<audio") == 3 and "1 more samples are in" in section


def test_snapshots_stay_spread_over_a_long_run(tmp_path):
    for step in range(1, 201):
        outputs.snapshot_path(tmp_path, step).mkdir(parents=True)
        (outputs.snapshot_path(tmp_path, step) / checkpoint.WEIGHTS).touch()
        outputs.thin_snapshots(tmp_path, 4)
    steps = list(outputs.list_snapshots(tmp_path))
    assert len(steps) == 4 and (steps[0], steps[-1]) == (1, 200) and max(np.diff(steps)) < 140


def test_going_back_sets_later_snapshots_aside(tmp_path):
    flags = "--eval_every 2 --keep_checkpoints 9"
    train_linear(tmp_path, f"{flags} --max_steps 6")
    train_linear(tmp_path, f"{flags} --max_steps 3 --resume_from {tmp_path}/checkpoints/step_000000002.pt")
    assert list(outputs.list_snapshots(tmp_path)) == [2, 3]
    assert len(list(tmp_path.glob("snapshots/set_aside_*/model.safetensors"))) == 2


@pytest.mark.parametrize(
    ("task", "held_out", "previewed"),
    [
        ("bwe", ["input", "extended", "original"], ["extended"]),
        (
            "vqvae",
            ["source", *CONVERSIONS],
            CONVERSIONS,
        ),
        (
            "svc",
            ["source", *CONVERSIONS, "harmonic part of the resynthesis", "noise part of the resynthesis"],
            CONVERSIONS,
        ),
        (
            "separate",
            ["mixture"]
            + [f"{kind} {name}" for name in ("bass", "drums", "other", "vocals") for kind in ("estimated", "true")],
            [f"estimated {name}" for name in ("bass", "drums", "other", "vocals")],
        ),
    ],
)
def test_each_task_samples_its_real_job(task, held_out, previewed, tmp_path):
    run = train(task, tmp_path / "run", f"--max_steps 2 --preview {SOURCE}")
    files = sample_files(run)
    names = [name.removeprefix("preview 1 (input), ").partition(",")[0] for name in files]
    assert names == [*held_out, "input", *previewed]
    assert len({load(path)[0].tobytes() for path in files.values()}) == len(files)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["separate", "vqvae"])
def test_previews_and_snapshots_do_not_change_training(task, tmp_path):
    flags = "--max_steps 2 --eval_every 1"
    previewed = train(task, tmp_path / "previewed", f"{flags} --preview {SOURCE}")
    assert_same(weights(previewed), weights(train(task, tmp_path / "plain", f"{flags} --keep_snapshots 0")))
    assert not (tmp_path / "plain/snapshots").exists()


def test_a_preview_is_cut_to_eight_seconds_and_a_bad_one_is_refused_at_once(tmp_path):
    long = save(tmp_path / "long.wav", hiss(2, 20 * 8000), 8000)
    preview = outputs.excerpt(open_sound(long))
    np.testing.assert_array_equal(preview.read(), load(long)[0][:, : 8 * 8000])
    (tmp_path / "text.wav").write_text("not audio")
    for name in ("text.wav", "absent.wav"):
        with pytest.raises(UserError, match=f"--preview .*{name} cannot be read"):
            arguments("enhance", tmp_path, f"--preview {tmp_path / name}")


def test_a_preview_that_a_task_cannot_process_does_not_end_the_run(tmp_path, capsys):
    clip = save(tmp_path / "rumble.wav", hiss(2000), 2000)
    run = train("bwe", tmp_path / "run", f"--max_steps 1 --report false --preview {clip}")
    assert "preview 1 (rumble) is left out" in capsys.readouterr().err
    assert list(sample_files(run)) == ["input", "extended", "original"]


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (96000, 6)])
def test_a_player_holds_its_audio(rate, channels):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    figure = report.players(
        {name: Sound.of(np.tile(gain * tone, (channels, 1)), rate) for name, gain in [("soft", 3), ("loud", 6)]}
    )
    content = base64.b64decode(re.search(r'audio/mpeg;base64,(.*?)"', figure)[1])
    played, played_rate = soundfile.read(io.BytesIO(content), always_2d=True)
    assert snr(0.45 * np.sin(2 * np.pi * 440 * np.arange(played_rate) / played_rate), played[:, 0]) > 30


@pytest.fixture
def two_sets(tmp_path):
    """The demo's eight songs, which can spare one, and two songs of other sounds, which cannot."""
    for song in range(2):
        for seed, name in enumerate(("bass", "drums", "other", "vocals")):
            save(tmp_path / f"few/song{song}/{name}.wav", hiss(2, 4 * 44100, seed=4 * song + seed), 44100)
    return f"--dataset demo {tmp_path / 'few'} --max_steps 1 --report false"


def test_separation_scores_and_samples_each_data_set_without_naming_its_folder(two_sets, tmp_path, capsys):
    run = train("separate", tmp_path / "run", f"{two_sets} --valid_each_dataset true")
    row = rows(run, "valid/nsdr")[0]
    assert f"dataset2 is {tmp_path / 'few'}." in capsys.readouterr().out
    assert not [path for path in (run / "best").iterdir() if b"few" in path.read_bytes()]
    few = row["valid/nsdr_on_dataset2"]
    assert row["valid/nsdr"] == pytest.approx((row["valid/nsdr_on_dataset1"] + 2 * few) / 3)
    assert few == pytest.approx(10 * np.log10(4 / 3), abs=0.1)  # an untrained model shares four equal noises equally
    assert "valid/nsdr_vocals_on_dataset1" in row
    assert len([name for name in sample_files(run) if name.endswith("true vocals")]) == 2


def test_a_stem_that_is_all_but_silent_does_not_decide_the_validation():
    stems = np.stack([hiss(2, 8000), hiss(2, 8000, seed=1) * 0.1, hiss(2, 8000, seed=2) * 1e-4])
    scores = audible_stem_scores(("loud", "soft", "faint"), stems, 0.9 * stems + 1e-5)
    assert np.isnan(scores["nsdr_faint"]) and scores["nsdr"] == pytest.approx(20, abs=0.01)


def test_a_run_from_before_each_data_set_was_validated_keeps_its_split(two_sets, tmp_path):
    run = train("separate", tmp_path / "run", f"{two_sets} --valid_each_dataset false")
    about = json.loads((run / "run.json").read_text())
    del about["flags"]["valid_each_dataset"]
    (run / "run.json").write_text(json.dumps(about))
    for steps in (2, 3):
        train("separate", run, f"{two_sets} --max_steps {steps}")
    assert rows(run, "valid/nsdr")[-1]["step"] == 3 and not rows(run, "valid/nsdr_on_dataset1")
