"""The run folder, through train_enhance.py and through a loop over a linear layer."""

import io
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import filelock
import pytest
import torch
from linear_run import prediction_error, train_linear
from processes import started, wait_until
from support import (
    ENHANCER,
    ROOT,
    arguments,
    assert_infers_and_scores,
    assert_resumes_exactly,
    assert_same,
    hiss,
    infer,
    launch,
    load,
    parts,
    rows,
    run_main,
    save,
    train,
    train_in_two,
    weights,
    words,
)

import models
from common import checkpoint
from common.errors import UserError, progress
from common.optim import Muon, using_weights
from common.run import state
from models.bandsplit import BandSplit


@pytest.mark.parametrize(
    "flags",
    [
        "--noise_dataset demo --gradient_accumulation_steps 2 --mixed_precision bf16",
        "--preset paper --width 4 --segment_seconds 0.1 --valid_seconds 0.3 --halve_after 1 --best_by loss",
    ],
)
def test_each_preset_resumes_bit_for_bit_infers_and_scores(short_sets, tmp_path, flags):
    run = assert_resumes_exactly("enhance", tmp_path, flags)
    assert_infers_and_scores("enhance", run, short_sets, tmp_path)


LONG_RUN = "--max_steps 50 --save_every 7 --log_every 5 --segment_seconds 0.1"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train("enhance", tmp_path_factory.mktemp("uninterrupted"), LONG_RUN)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_killed_run_resumes_to_the_same_weights(uninterrupted, tmp_path, number, exit_code):
    with started("train_enhance.py", words("enhance", tmp_path, f"{LONG_RUN} --num_workers 1")) as job:
        wait_until(lambda: state.list_checkpoints(tmp_path), job.is_alive)
        job.send(number)
        assert job.wait() == [exit_code], job.output()
    assert state.read_newest(tmp_path)["progress"]["step"] < 50
    resumed = train("enhance", tmp_path, LONG_RUN)
    assert_same(parts(resumed), parts(uninterrupted))
    assert [row["step"] for row in rows(resumed)] == [row["step"] for row in rows(uninterrupted)]


def test_two_processes_with_accumulation_match_one_and_resume_as_one(tmp_path):
    flags = "--optimizer adamw --max_eval_files 3"
    two = train_in_two("enhance", tmp_path / "two", f"{flags} --batch_size 1 --gradient_accumulation_steps 2")
    one = train("enhance", tmp_path / "one", f"{flags} --batch_size 4")
    assert_same(weights(two), weights(one), atol=2e-5)
    assert rows(two, "valid/loss")[0] == pytest.approx(rows(one, "valid/loss")[0], abs=1e-3)
    assert rows(train("enhance", two, f"{flags} --max_steps 6"))[-1]["step"] == 6


def test_the_run_folder(enhancer):
    for folder in ("best", "last"):
        assert {path.name for path in (enhancer / folder).iterdir()} == set(checkpoint.FILES)
    config = json.loads((enhancer / "best" / "config.json").read_text())
    assert (config["task"], config["model"], config["format_version"]) == ("enhance", "BandSplit", 1)
    assert json.loads((enhancer / "run.json").read_text())["versions"]["torch"] in torch.__version__
    assert list(enhancer.glob("tensorboard/events*"))
    page = (enhancer / "report.html").read_text()
    assert page.count('src="data:audio/mpeg') == 3
    assert "synthetic" in page
    assert page.count("src=") == page.count('src="data:')


def test_a_time_budget_fits_the_schedule_and_is_spent_once(tmp_path):
    args = replace(arguments("enhance", tmp_path, "--max_minutes 0.03 --log_every 1 --warmup_steps 0"), max_steps=None)
    logged = rows(run_main("enhance", args), "loss")
    assert logged[-2]["seconds"] < 1.8 <= logged[-1]["seconds"]
    assert logged[-1]["learning_rate"] == pytest.approx(args.learning_rate * min(1, 2 - logged[-2]["seconds"] / 0.9))
    assert rows(tmp_path, "valid/pesq")[-1]["step"] == logged[-1]["step"]
    assert rows(run_main("enhance", args), "loss") == logged


def test_a_resume_never_replaces_a_better_model(tmp_path):
    before = weights(train_linear(tmp_path), "best")
    train_linear(tmp_path, "--max_steps 8 --learning_rate 30")
    first, second = (row["valid/loss"] for row in rows(tmp_path, "valid/loss"))
    assert second > first
    assert_same(weights(tmp_path, "best"), before)


def test_going_back_sets_later_checkpoints_aside(tmp_path):
    flags = "--save_every 2 --keep_checkpoints 3"
    train_linear(tmp_path, f"{flags} --max_steps 8")
    assert [path.stem[-1] for path in state.list_checkpoints(tmp_path)] == ["4", "6", "8"]
    train_linear(tmp_path, f"{flags} --max_steps 5 --resume_from {state.checkpoint_path(tmp_path, 4)}")
    assert [path.stem[-1] for path in state.list_checkpoints(tmp_path)] == ["4", "5"]
    assert len(list(tmp_path.glob("checkpoints/set_aside*"))) == 2


def test_a_damaged_checkpoint_falls_back_but_never_restarts(tmp_path, capsys):
    expected = weights(train_linear(tmp_path, "--save_every 2"))
    content = bytearray(state.checkpoint_path(tmp_path, 4).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = bytes(500)
    state.checkpoint_path(tmp_path, 4).write_bytes(content)
    assert_same(weights(train_linear(tmp_path, "--save_every 2")), expected)
    assert "damaged" in capsys.readouterr().err
    for path in state.list_checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="every checkpoint"):
        train_linear(tmp_path)


@pytest.mark.parametrize(
    ("flags", "named"), [("--width 8", "width was 32 and is now 8"), ("--valid_share 0.3", "training audio")]
)
def test_resuming_something_else_is_refused(enhancer, tmp_path, flags, named):
    with pytest.raises(UserError, match=named):
        train("enhance", shutil.copytree(enhancer, tmp_path / "run"), f"{ENHANCER} {flags}")


def test_a_folder_with_a_model_but_no_checkpoint_is_not_overwritten(enhancer, tmp_path):
    shutil.copytree(enhancer / "best", tmp_path / "best")
    with pytest.raises(UserError, match="has best, where a run would write"):
        train_linear(tmp_path)


def test_a_second_run_on_one_folder_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another run"):
        train_linear(tmp_path)


def test_a_non_finite_loss_is_skipped_and_ends_the_run_if_it_persists(tmp_path, capsys):
    factors = iter([1, torch.nan, 1, 1, 1, 1])
    args = arguments("enhance", tmp_path / "once")
    run_main(
        "enhance",
        replace(args, objective=lambda *inputs: {"loss_all": sum(args.objective(*inputs).values()) * next(factors)}),
    )
    assert "step 2 is skipped" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "once").values())
    with pytest.raises(UserError, match="not finite for 30 steps"):
        train_linear(tmp_path / "always", "--max_steps 99", lambda *inputs: prediction_error(*inputs) * torch.nan)


def test_init_from_starts_at_the_weights_and_refuses_other_shapes(enhancer, tmp_path):
    tuned = train("enhance", tmp_path / "a", f"--init_from {enhancer} --width 32 --learning_rate 1e-9")
    assert_same(weights(tuned), weights(enhancer, "best"), atol=1e-6)
    with pytest.raises(UserError, match="do not fit"):
        train("enhance", tmp_path / "b", f"--init_from {enhancer} --width 16")


def test_a_new_model_class_trains_and_needs_one_line_to_infer(tmp_path, monkeypatch):
    class Halved(BandSplit):
        def forward(self, wave):
            return super().forward(wave) / 2

    run = run_main("enhance", replace(arguments("enhance", tmp_path / "run"), network=Halved))
    clip = save(tmp_path / "a.wav", hiss(900))
    with pytest.raises(UserError, match=r"Halved: import that class in models/__init__\.py"):
        infer(run, clip, "--output_dir", tmp_path / "out")
    monkeypatch.setattr(models, "Halved", Halved, raising=False)
    infer(run, clip, "--output_dir", tmp_path / "out")
    assert load(tmp_path / "out" / "a.wav")[0].shape == (1, 900)


@pytest.mark.slow
def test_a_mistake_ends_in_one_line_without_a_traceback(tmp_path):
    command = [sys.executable, "train_enhance.py", *words("enhance", tmp_path, "--dataset tests/absent")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: tests/absent does not exist")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "expected"), [([], "bf16"), (["--mixed_precision", "no"], "no")])
def test_the_launchers_precision_counts_only_when_someone_chose_it(tmp_path, launcher, expected):
    (tmp_path / "probe.py").write_text(
        "from common import flags, launch\nlaunch.has_bf16 = lambda _: True\nlaunch.start(flags.TrainArgs())"
    )
    first, *others = [*launcher, tmp_path / "probe.py"]
    assert f"mixed precision: {expected}" in launch(first, others)


def test_muon_orthogonalises_matrices_and_leaves_the_rest_to_adamw():
    matrices, vector, twin = (torch.nn.Parameter(torch.zeros(shape)) for shape in [(2, 64, 32), 9, 9])
    matrices.grad, vector.grad = torch.randn(2, 64, 32) * torch.logspace(0, 1, 32), torch.randn(9)
    twin.grad, (left, _, right) = vector.grad, torch.linalg.svd(matrices.grad, full_matrices=False)
    Muon([matrices, vector], lr=1).step()
    torch.optim.AdamW([twin], lr=1).step()
    torch.testing.assert_close(vector, twin)
    assert torch.linalg.matrix_norm(matrices / -1.6 - left @ right, 2).max() < 0.35


def test_weights_are_restored_even_if_their_memory_has_moved_as_cudnn_moves_an_rnns():
    model = torch.nn.Linear(2, 2)
    original = model.weight.detach().clone()
    with using_weights(model, {"weight": torch.zeros(2, 2)}):
        model.weight.data = model.weight.data.clone()
    assert torch.equal(model.weight, original)


@pytest.mark.parametrize(("in_terminal", "seconds"), [(True, 0.3), (False, 30)])
def test_the_bar_is_lively_in_a_terminal_though_the_launcher_pipes_stderr(monkeypatch, in_terminal, seconds):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(sys, "stdout", Mock(isatty=lambda: in_terminal))
    with progress(total=1) as bar:
        assert bar.mininterval == seconds
