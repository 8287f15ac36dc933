"""A run resumes from what it recorded, and what it records and reports is true."""

import importlib
import json
import shutil
from dataclasses import dataclass, field, replace

import pytest
import torch
from linear_run import Predictor, PredictorConfig, prediction_error, train_linear
from support import ENCODER, ROOT, arguments, assert_same, hiss, infer, load, parts, rows, save, train, weights

import train_enhance
from common import checkpoint
from common.errors import UserError
from common.flags import parse
from common.run import outputs, state
from models.bandsplit import BandSplit
from tasks.loading import resolve_checkpoint

FIXTURES = ROOT / "tests/fixtures"
SOURCE = FIXTURES / "input.wav"
MIXED = f"--dataset {SOURCE} --noise_dataset {SOURCE} --points 4"  # as in the stored run of release 0.1


def recorded(run):
    return json.loads((run / "run.json").read_text())


def stages(run, flag):
    about = recorded(run)
    return [(stage["from_step"], stage["flags"][flag]) for stage in [*about["earlier"], about]]


def test_a_finished_run_ignores_other_flags_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "first"])
    train_linear(tmp_path, "--learning_rate 0.01")
    before = recorded(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", "second"])
    train_linear(tmp_path, "--learning_rate 0.5 --report true")
    assert "the run has finished, so it ignores --learning_rate 0.5 (was 0.01). " in capsys.readouterr().err
    assert recorded(tmp_path) == before
    for name in ("report.html", "last/README.md"):
        text = (tmp_path / name).read_text()
        assert "train.py first" in text and "train.py second" not in text


def test_each_change_is_recorded_with_its_step(tmp_path, capsys, monkeypatch):
    for flags in ("--max_steps 2 --learning_rate 0.01", "--max_steps 4 --learning_rate 0.02", "--max_steps 6"):
        monkeypatch.setattr("sys.argv", ["train.py", *flags.split()])
        train_linear(tmp_path, f"{flags} --keep_checkpoints 9")
    said = capsys.readouterr().out
    assert "Changed after step 2: --max_steps 4 (was 2), --learning_rate 0.02 (was 0.01)." in said
    assert "Keeping the run's --learning_rate 0.02." in said
    assert stages(tmp_path, "learning_rate") == [(0, 0.01), (2, 0.02), (4, 0.02)]
    assert "train.py --max_steps 4 --learning_rate 0.02  # after step 2" in (tmp_path / "last/README.md").read_text()

    train_linear(tmp_path, f"--max_steps 3 --resume_from {state.checkpoint_path(tmp_path, 2)}")
    assert stages(tmp_path, "learning_rate") == [(0, 0.01), (2, 0.02), (4, 0.02), (2, 0.01)]
    assert "--learning_rate 0.02" not in (tmp_path / "last/README.md").read_text()


@pytest.mark.parametrize("steps_before", [0, 4])
def test_an_attempt_that_saved_nothing_leaves_no_flags_behind(tmp_path, steps_before):
    def out_of_memory(*_):
        raise MemoryError

    if steps_before:
        train_linear(tmp_path)
    with pytest.raises(MemoryError):
        train_linear(tmp_path, "--max_steps 8 --clip_norm 7", out_of_memory)
    train_linear(tmp_path, "--max_steps 8")
    assert recorded(tmp_path)["flags"]["clip_norm"] == 1


def test_a_run_resumes_exactly_after_its_preset_has_changed(tmp_path):
    flags = "--max_steps 6 --save_every 3"
    whole = parts(train_linear(tmp_path, flags))
    state.checkpoint_path(tmp_path, 6).unlink()
    changed = {"learning_rate": 0.5, "betas": (0.1, 0.2), "seed": 3, "model": PredictorConfig(sample_rate=8000)}
    assert_same(parts(train_linear(tmp_path, flags, **changed)), whole)


def test_the_run_folder_alone_gives_every_flag_but_those_of_one_command(tmp_path):
    first = arguments("enhance", tmp_path, f"--preset live --snr -5 0 --noise_dataset demo --preview {SOURCE}")
    first.push_to_hub = True
    first.hub_private = True
    flags = vars(first) | vars(first.model) | {"max_steps": None, "max_minutes": 5.0}
    (tmp_path / "run.json").write_text(json.dumps({"flags": flags}, default=str))
    state.write(tmp_path, 1, {}, keep=1)

    def again(*words):
        return parse("enhance", train_enhance.PRESETS, None, ["--output_dir", str(tmp_path), *words])

    own = {"num_threads": None, "preview": [], "report": True, "push_to_hub": False, "resumes": True}
    assert again() == replace(first, max_steps=None, max_minutes=5, **own)
    assert (again("--max_steps", "9").max_steps, again("--max_steps", "9").max_minutes) == (9, None)


def test_only_a_stored_run_or_model_gets_the_retired_network(tmp_path):
    class Newer(BandSplit):
        pass

    presets = {"small": replace(train_enhance.PRESETS["small"], network=Newer)}
    released = shutil.copytree(FIXTURES / "run", tmp_path / "released")  # which did not record its network
    later = train("enhance", tmp_path / "later", "--max_steps 1")
    assert recorded(later)["network"] == "BandSplit"

    def network(*words):
        return parse(
            "enhance", presets, None, ["--dataset", "demo", *map(str, words)], retired={"network": BandSplit}
        ).network

    for named in ([], ["--preset", "small"]):
        assert network("--output_dir", tmp_path / "new", *named) is Newer
        assert network("--output_dir", tmp_path / "new", "--init_from", later, *named) is BandSplit
        assert {network("--output_dir", run, *named) for run in (released, later)} == {BandSplit}


@pytest.mark.parametrize("task", ["vqvae", "separate"])
def test_a_fine_tuning_resumes_exactly_after_its_model_is_gone_and_its_data_has_moved(task, short_sets, tmp_path):
    layout = {"vqvae": "speech", "separate": "songs"}[task]
    data = shutil.copytree(short_sets / layout, tmp_path / "data")
    base = train(task, tmp_path / "base", f"--dataset {data} --max_steps 1")
    if task == "vqvae":  # a new speaker whose name sorts first, and a known one who is not in the data
        (data / "bass").rename(data / "aaron")
        save(data / "aaron/take.wav", hiss(16000))
    flags = f"--init_from {base} --max_steps 4 --save_every 2"
    run = train(task, tmp_path / "run", f"{flags} --dataset {data}")
    whole = parts(run)
    base_settings = checkpoint.read_config(str(base))["settings"]
    digests = checkpoint.trained_on(str(run / "last"))

    state.checkpoint_path(run, 4).unlink()
    shutil.rmtree(base)
    train(task, run, f"{flags} --dataset {data.rename(tmp_path / 'moved')}")
    assert_same(parts(run), whole)
    assert checkpoint.trained_on(str(run / "last")) == digests
    assert recorded(run)["flags"]["init_from"] == str(base)
    assert recorded(run)["init_settings"] == base_settings


def test_a_fine_tuning_that_was_killed_before_it_wrote_last_resumes_from_its_moved_base(tmp_path):
    base = train_linear(tmp_path / "base")
    run = train_linear(tmp_path / "run", f"--init_from {base}")
    shutil.rmtree(run / "last")
    train_linear(run, f"--init_from {base.rename(tmp_path / 'moved')} --max_steps 5")
    assert [row["step"] for row in rows(run, "valid/loss")] == [4, 5]


def test_a_flat_folder_that_is_renamed_is_refused_as_another_speaker(short_sets, tmp_path):
    data = shutil.copytree(short_sets / "speech/alto", tmp_path / "alto")
    run = train("vqvae", tmp_path / "run", f"--dataset {data} --max_steps 1")
    with pytest.raises(UserError, match=r"speakers was \['alto'\].*--init_from"):
        train("vqvae", run, f"--dataset {data.rename(tmp_path / 'mounted')} --max_steps 2")


def test_a_setting_that_names_a_place_may_change_and_the_models_follow(tmp_path):
    @dataclass
    class Config(PredictorConfig):
        """A predictor with an encoder."""

        encoder: str = field(default="here", metadata={"may_move": True})

    preset = {"model": Config(), "network": Predictor}
    train_linear(tmp_path, **preset)
    train_linear(tmp_path, "--encoder there", **preset)
    for folder in ("best", "last", "snapshots/step_000000004"):
        assert checkpoint.read_config(str(tmp_path / folder))["settings"]["encoder"] == "there"


def test_a_singing_run_resumes_after_its_encoder_has_moved(short_sets, tmp_path):
    encoder = shutil.copytree(ENCODER, tmp_path / "encoder")
    flags = f"--dataset {short_sets / 'speech'} --strangers 0"
    run = train("svc", tmp_path / "run", f"{flags} --content_model {encoder} --max_steps 1")
    train("svc", run, f"{flags} --content_model {encoder.rename(tmp_path / 'moved')} --max_steps 2")
    assert checkpoint.read_record(run / "last")["step"] == 2
    assert checkpoint.read_config(str(run))["settings"]["content_model"] == str(tmp_path / "moved")


def test_harder_validation_audio_is_not_taken_for_a_plateau(tmp_path):
    flags = f"{MIXED} --best_by loss --clean_share 0 --eval_every 1 --halve_after 1"
    train("enhance", tmp_path, f"{flags} --snr 25 30 --max_steps 1")
    train("enhance", tmp_path, f"{flags} --snr -5 0 --max_steps 2")
    assert parts(tmp_path)["plateau"]["rate_factor"] == 1


def test_scores_of_other_validation_audio_are_never_compared(tmp_path, capsys):
    flags = f"{MIXED} --best_by loss --clean_share 0 --max_steps 2"
    train("enhance", tmp_path, f"{flags} --snr 25 30")
    easy = checkpoint.read_record(tmp_path / "best")
    train("enhance", tmp_path, f"{flags} --snr -5 0 --max_steps 4 --report true")
    hard = checkpoint.read_record(tmp_path / "best")
    assert hard["step"] == 4 and hard["scores"]["loss"] > easy["scores"]["loss"]
    assert "best/ starts afresh" in capsys.readouterr().err
    assert [checkpoint.read_record(folder) for folder in tmp_path.glob("set_aside_*_best")] == [easy]
    page = (tmp_path / "report.html").read_text()
    assert f"<td>{hard['scores']['si_sdr']:.4g}</td>" in page and f"{easy['scores']['si_sdr']:.4g}<" not in page

    # A finished run is not validated again, so its report must keep the baseline of its own audio.
    train("enhance", tmp_path, f"{flags} --snr 25 30 --max_steps 4 --report true")
    assert (tmp_path / "report.html").read_text() == page


def test_the_first_releases_record_gains_the_command_that_resumes_it(tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    train("enhance", run, f"{MIXED} --valid_seconds 15")
    assert [step for step, _ in stages(run, "max_steps")] == [0, 2]


@pytest.mark.parametrize(
    ("task", "layout", "change"), [("vqvae", "speech", "--valid_seconds 0.3"), ("separate", "songs", "--loss l1")]
)
def test_a_change_that_no_baseline_shows_also_starts_best_afresh(task, layout, change, short_sets, tmp_path):
    flags = f"--dataset {short_sets / layout}" + " --best_by loss --ema" * (task == "separate")
    train(task, tmp_path, f"{flags} --max_steps 1")
    train(task, tmp_path, f"{flags} --max_steps 2 {change}")
    assert len(list(tmp_path.glob("set_aside_*_best"))) == 1


def test_numbered_snapshots_are_never_thinned_out(tmp_path):
    seen = {}

    def watched(model, wave):
        seen[len(seen)] = model.weight.detach().clone()  # the weights after so many steps
        return prediction_error(model, wave)

    train_linear(tmp_path, "--max_steps 10 --snapshot_every 3 --eval_every 2 --keep_snapshots 2", watched)
    assert list(outputs.list_snapshots(tmp_path)) == [2, 3, 6, 9, 10]
    for step in (3, 6, 9):
        assert torch.equal(weights(tmp_path / "snapshots", f"step_{step:09d}")["weight"], seen[step])
    train_linear(tmp_path, "--max_steps 14 --snapshot_every 7 --report true")
    assert list(outputs.list_snapshots(tmp_path)) == [2, 3, 6, 9, 12, 14]
    assert "<th>Step 2</th><th>Step 6</th><th>Step 12</th><th>Step 14</th>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("is_released", [True, False])
def test_a_runs_checkpoint_file_works_as_a_model(enhancer, tmp_path, is_released):
    run = FIXTURES / "run" if is_released else enhancer
    file = state.list_checkpoints(run)[-1]
    infer(file, SOURCE, "--output_dir", tmp_path / "file")
    infer(run / "last", SOURCE, "--output_dir", tmp_path / "folder")
    assert (load(tmp_path / "file/input.wav")[0] == load(tmp_path / "folder/input.wav")[0]).all()
    assert checkpoint.trained_on(resolve_checkpoint(str(file))) == checkpoint.trained_on(str(run)) != set()


def test_fine_tuning_from_a_checkpoint_file_takes_that_steps_discriminator(short_sets, tmp_path):
    flags = f"--dataset {short_sets / 'speech'} --wave_critic 1 --critic_width 4 --max_steps 2 --save_every 1"
    file = state.checkpoint_path(train("bwe", tmp_path / "first", flags), 1)
    second = train(
        "bwe", tmp_path / "second", f"{flags} --init_from {resolve_checkpoint(str(file))} --learning_rate 1e-12"
    )
    for name in ("model", "critic"):
        assert_same(parts(second)[name], state.read(file)["parts"][name], atol=1e-8)


def test_a_tracker_carries_on_the_same_tracked_run(tmp_path):
    pytest.importorskip("trackio", reason="pip install -r requirements-dev.txt")
    storage = importlib.import_module("trackio.sqlite_storage").SQLiteStorage
    train_linear(tmp_path, "--report_to trackio --tracker_project resumed --log_every 1 --max_steps 2")
    train_linear(tmp_path, "--max_steps 4")
    assert storage.get_runs("resumed") == [recorded(tmp_path)["id"]]
    logged = storage.get_logs("resumed", recorded(tmp_path)["id"])
    for name in ("loss", "valid/loss"):
        expected = [(row["step"], row[name]) for row in rows(tmp_path, name)]
        assert sorted((row["step"], row[name]) for row in logged if name in row) == expected


def test_a_failing_tracker_is_named_once_and_training_goes_on(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackio", reason="pip install -r requirements-dev.txt")
    monkeypatch.setattr("accelerate.tracking.TrackioTracker.log", lambda *_, **__: 1 / 0)
    assert rows(train_linear(tmp_path, "--report_to trackio --log_every 1"))[-1]["step"] == 4
    assert capsys.readouterr().err.count("a tracker could not log") == 1


def test_an_unknown_or_missing_tracker_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="takes wandb, trackio, mlflow, not 'wand'"):
        train_linear(tmp_path, "--report_to wand")
    monkeypatch.setattr("common.launch.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        train_linear(tmp_path, "--report_to wandb")
