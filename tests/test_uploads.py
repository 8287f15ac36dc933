"""--push_to_hub, against the stand-in: what is refused, what is uploaded when, and resuming on another machine."""

import hashlib
import json
import math
import os
import re
import shutil
import signal
from collections import Counter
from concurrent.futures import wait

import pytest
from huggingface_hub import HfApi, ModelCard
from linear_run import Predictor, PredictorConfig, prediction_error, train_linear
from safetensors.torch import load
from support import ROOT, assert_same, parts, rows, train, weights

from common import checkpoint, data
from common.errors import UserError
from common.flags import TrainArgs, parse
from common.run import state

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def name(hub, tmp_path):
    """A model id of this test's own."""
    return f"tester/{tmp_path.name.strip('_')}"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def uploaded_steps(hub, name):
    return [int(re.search(rb"at step (\d+)", files["README.md"])[1]) for files in hub.commits.get(name, [])]


@pytest.fixture
def wait_for_uploads(monkeypatch):
    futures = []
    run_as_future = HfApi.run_as_future

    def watched(*args, **kwargs):
        futures.append(run_as_future(*args, **kwargs))
        return futures[-1]

    monkeypatch.setattr(HfApi, "run_as_future", watched)
    return lambda: wait(futures)


def loss_that_calls(actions):
    """A loss that first calls `actions[n]`, if there is one, when n steps have been taken by this command."""
    calls = iter(range(1000))

    def loss(model, wave):
        actions.get(next(calls), lambda: None)()
        return prediction_error(model, wave)

    return loss


def interrupt():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("model_id", "files", "token", "flags", "message"),
    [
        ("tester/public", {}, "good", "--hub_private", "tester/public exists and is public"),
        ("tester/readable", {}, "read-only", "", "cannot write to tester/readable"),
        ("stranger/model", {}, "good", "", "cannot write to stranger/model"),
        ("tester/bert", {"config.json": b"{}", "pytorch_model.bin": b"1"}, "good", "", "not from the run"),
        ("tester/released", files_of(FIXTURES / "run/best"), "good", "", "not from the run"),
    ],
)
def test_a_harmful_upload_is_refused_before_any_audio_is_read(
    hub, tmp_path, monkeypatch, model_id, files, token, flags, message
):
    hub.repos[model_id] = files
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(data, "load", lambda *_: pytest.fail("the audio was read"))
    with pytest.raises(UserError, match=message):
        train_linear(tmp_path, f"--push_to_hub --hub_model_id {model_id} {flags}")


def test_only_its_own_run_replaces_a_model_unasked(hub, name, tmp_path):
    flags = f"--push_to_hub --hub_model_id {name} --hub_private"
    train_linear(tmp_path / "first", flags)
    train_linear(tmp_path / "first", f"{flags} --max_steps 6")
    assert name in hub.private
    with pytest.raises(UserError, match="--hub_overwrite"):
        train_linear(tmp_path / "second", flags)
    assert files_of(train_linear(tmp_path / "second", f"{flags} --hub_overwrite") / "best") == hub.repos[name]


@pytest.mark.parametrize("case", ["finished", "gone back", "another preset"])
def test_a_run_that_was_uploaded_privately_stays_private(hub, name, tmp_path, case):
    run = train_linear(tmp_path)
    budget = "" if case == "finished" else "--max_steps 6"
    train_linear(run, f"--push_to_hub --hub_model_id {name} --hub_private {budget}")

    words = ["--dataset", "demo", "--output_dir", str(run), "--push_to_hub"]
    if case == "gone back":
        words += ["--resume_from", str(state.checkpoint_path(run, 4))]
    if case == "another preset":
        words += ["--preset", "other"]
    preset = TrainArgs(network=Predictor, model=PredictorConfig())
    args = parse("enhance", {"small": preset, "other": preset}, None, words)
    assert (args.hub_model_id, args.hub_private) == (name, True)


def test_a_released_run_may_go_on_uploading_to_its_repository(hub, name, tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    hub.repos[name] = files_of(run / "best")
    source = FIXTURES / "input.wav"
    train("enhance", run, f"--dataset {source} --noise_dataset {source} --push_to_hub --hub_model_id {name}")
    assert hub.repos[name] == files_of(run / "best") != files_of(FIXTURES / "run/best")


@pytest.mark.parametrize(("minutes", "expected"), [(0, [1, 2, 3, 4]), (60, [1, 4])])
def test_each_new_best_model_is_uploaded_at_a_bounded_rate(hub, name, tmp_path, wait_for_uploads, minutes, expected):
    flags = f"--push_to_hub --hub_model_id {name} --hub_every_minutes {minutes} --eval_every 1 --batch_size 64"
    train_linear(tmp_path, flags, loss_that_calls(dict.fromkeys(range(4), wait_for_uploads)))
    losses = [row["valid/loss"] for row in rows(tmp_path, "valid/loss")]
    assert losses == sorted(losses, reverse=True)  # so each was a new best
    assert uploaded_steps(hub, name) == expected
    assert hub.repos[name] == files_of(tmp_path / "best")


def test_a_backup_frees_the_room_of_those_that_the_same_command_uploaded(hub, name, tmp_path, wait_for_uploads):
    flags = f"--push_to_hub --hub_model_id {name} --hub_strategy checkpoint --hub_every_minutes 0 --eval_every 1"
    train_linear(tmp_path, f"{flags} --max_steps 1")
    train_linear(tmp_path, flags, loss_that_calls(dict.fromkeys(range(3), wait_for_uploads)))
    backups = [hashlib.sha256(files["resume/state.safetensors"]).hexdigest() for files in hub.commits[name]]
    assert len(set(backups)) == 4
    assert hub.deleted[name] == set(backups[1:3])  # neither the earlier command's, nor the newest, nor any model


def test_training_goes_on_during_an_upload_which_keeps_its_own_steps_files(hub, name, tmp_path):
    hub.may_commit.clear()  # until the last step
    flags = f"--push_to_hub --hub_model_id {name} --hub_every_minutes 0 --eval_every 1 --batch_size 64"
    train_linear(tmp_path, flags, loss_that_calls({3: hub.may_commit.set}))
    assert uploaded_steps(hub, name) == [1, 4]
    assert_same(load(hub.commits[name][0][checkpoint.WEIGHTS]), weights(tmp_path / "snapshots", "step_000000001"))


def test_a_failed_upload_is_tried_again_and_never_stops_training(hub, name, tmp_path, wait_for_uploads, capsys):
    def recover():
        wait_for_uploads()
        hub.refuse_commits = False

    hub.refuse_commits = True
    flags = f"--push_to_hub --hub_model_id {name} --hub_every_minutes 0 --eval_every 3 --max_steps 5 --batch_size 64"
    train_linear(tmp_path, flags, loss_that_calls({3: recover}))
    assert re.search("Storage is full.*Training goes on", capsys.readouterr().err)
    assert uploaded_steps(hub, name) == [3, 5]


def test_an_upload_that_finds_no_checkpoint_never_stops_training(hub, name, tmp_path, capsys):
    earlier = state.checkpoint_path(train_linear(tmp_path, "--save_every 2"), 2)
    moved = earlier.rename(earlier.with_name(f"set_aside_1_{earlier.name}"))  # and going back sets aside the other
    train_linear(tmp_path, f"--resume_from {moved} --push_to_hub --hub_strategy checkpoint --hub_model_id {name}")
    assert "Training goes on" in capsys.readouterr().err
    assert json.loads(hub.repos[name]["resume/state.json"])["step"] == 4


def test_a_backup_never_replaces_later_models_whose_checkpoints_were_deleted(hub, name, tmp_path):
    flags = f"--push_to_hub --hub_strategy checkpoint --hub_model_id {name}"
    train_linear(tmp_path, flags)
    train_linear(tmp_path, "--max_steps 8")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError):
        train_linear(tmp_path, flags)
    assert checkpoint.read_record(tmp_path / "last")["step"] == 8


@pytest.mark.parametrize("eval_every", [2, 100])
def test_the_same_command_carries_on_in_an_empty_folder(hub, name, tmp_path, eval_every):
    flags = f"--max_steps 8 --eval_every {eval_every} --log_every 1"
    whole = train_linear(tmp_path / "whole", flags)
    flags += f" --push_to_hub --hub_strategy checkpoint --hub_model_id {name.removeprefix('tester/')}"
    with pytest.raises(SystemExit):
        train_linear(tmp_path / "lost/run", flags, loss_that_calls({4: interrupt}))
    for path, content in hub.repos[name].items():
        assert path.endswith((".safetensors", ".json", ".jsonl", ".md", ".txt"))
        if path.endswith(".json"):
            json.loads(content, parse_constant=pytest.fail)

    resumed = train_linear(tmp_path / "new/run", flags, loss_that_calls({3: lambda: pytest.fail("it restarted")}))
    assert_same(parts(resumed), parts(whole))
    assert_same(weights(resumed, "best"), weights(whole, "best"))
    assert [row.get("loss") for row in rows(resumed)] == [row.get("loss") for row in rows(whole)]

    with pytest.raises(UserError, match=r"holds step 8 of this run, and .* only step 5"):
        train_linear(tmp_path / "lost/run", flags)
    with pytest.raises(UserError, match="not from the run"):
        train_linear(tmp_path / "another", flags)
    assert not state.list_checkpoints(tmp_path / "another")


def test_a_fine_tuned_gan_is_restored_whole_without_its_base_model(hub, name, short_sets, tmp_path):
    flags = f"--dataset {short_sets / 'speech'} --wave_critic 1 --critic_width 4 --max_steps 1"
    base = train("bwe", tmp_path / "base", flags)
    flags += f" --init_from {base} --push_to_hub --hub_strategy checkpoint --hub_model_id {name}"
    first = train("bwe", tmp_path / "lost/run", flags)
    shutil.rmtree(base)
    restored = train("bwe", tmp_path / "new/run", flags)
    assert_same(parts(restored), parts(first))
    assert parts(restored)["optimizer"]["param_groups"] == parts(first)["optimizer"]["param_groups"]
    assert files_of(restored / "best") == files_of(first / "best")


def test_what_json_lacks_survives_the_backup():
    original = {0: (1, [2.5, None]), "best": math.inf, "milestones": Counter([3, 3]), "seen": {"a"}, "tensor": "0"}
    text = json.dumps(state.to_json(original, {}), allow_nan=False)
    assert repr(state.from_json(json.loads(text), {})) == repr(original)


@pytest.mark.parametrize("revision", ["v1", "refs/pr/2"])
def test_an_id_may_name_a_revision(hub, name, revision):
    hub.repos[name] = files_of(FIXTURES / "dbaiat")
    hub.repos[f"{name}@{revision}"] = files_of(FIXTURES / "band_split")
    assert checkpoint.read_config(name)["model"] == "DBAIAT"
    assert checkpoint.read_config(f"{name}@{revision}")["model"] == "BandSplit"
    with pytest.raises(UserError, match="@absent is neither"):
        checkpoint.locate(f"{name}@absent")


def test_the_cards_metadata_has_the_data_sets_the_base_model_and_the_scores(hub, name, tmp_path):
    hub.datasets["tester/card_speech"] = {"a.wav": (FIXTURES / "input.wav").read_bytes()}
    hub.repos[name] = {}
    hub.repos[f"{name}@v1"] = files_of(train_linear(tmp_path / "base") / "best")
    run = train_linear(tmp_path / "run", f"--dataset tester/card_speech demo --init_from {name}@v1 --max_steps 1")
    train_linear(run, "--dataset tester/card_speech demo --max_steps 2 --batch_size 64")
    assert checkpoint.read_record(run / "best")["step"] == 2  # so the card is from the resumed run

    metadata = ModelCard.load(run / "best/README.md").data
    assert (metadata.datasets, metadata.base_model) == (["tester/card_speech"], name)
    (result,) = metadata.eval_results
    assert result.metric_type == "loss"
    assert result.metric_value == pytest.approx(rows(run, "valid/loss")[-1]["valid/loss"], rel=1e-3)
    assert result.dataset_type == "custom"  # since the demo audio is a part of it
