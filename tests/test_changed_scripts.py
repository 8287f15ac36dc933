"""The mistakes and wishes of someone who copies a script and changes it."""

import importlib
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from accelerate.state import AcceleratorState, GradientState
from support import (
    ROOT,
    assert_same,
    infer,
    launch_command,
    launch_environment,
    load,
    rows,
    score,
    train,
    weights,
    words,
)

from common import checkpoint
from common.errors import UserError
from common.flags import parse
from common.run import state
from common.run.logs import source_copy

SOURCE = ROOT / "tests/fixtures/input.wav"
SET_RATE = "run.set_rate(optimizer, plateau.rate_factor)"
SCHEDULER = {
    "    plateau = enhance": "    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3], gamma=0.1)\n"
    "    plateau = enhance",
    SET_RATE: "pass",
    "        optimizer.zero_grad()\n": "        optimizer.zero_grad()\n        scheduler.step()\n",
}
OWN_NETWORK = {
    "PRESETS = {": "class Inverter(bandsplit.BandSplit):\n"
    "    def infer(self, wave):\n        return -self(wave)\nPRESETS = {",
    "network=bandsplit.BandSplit": "network=Inverter",
}


def changed_copy(folder, edits):
    text = (ROOT / "train_enhance.py").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "train_mine.py").write_text(text)
    return folder / "train_mine.py"


@pytest.fixture
def train_copy(monkeypatch):
    def train_script(path, folder, flags=""):
        spec = importlib.util.spec_from_file_location("train_mine", path)
        script = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "train_mine", script)
        exec(compile(path.read_text(), path, "exec"), vars(script))  # not from bytecode, since tests edit the file
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        script.main(parse("enhance", script.PRESETS, None, words("enhance", folder, f"--report false {flags}")))
        return folder

    return train_script


@pytest.mark.slow
def test_a_loss_that_bypasses_the_prepared_model_stops_two_processes_at_the_first_step(tmp_path):
    script = changed_copy(tmp_path, {"args.objective(model,": "args.objective(raw_model,"})
    command = launch_command(script, words("enhance", tmp_path / "run", ""), processes=2)
    result = subprocess.run(command, env=launch_environment(), capture_output=True, text=True, timeout=400)
    assert result.returncode and "Finished" not in result.stdout
    assert "error: the processes' gradients differ" in result.stderr and "must call `model`" in result.stderr
    assert rows(tmp_path / "run") == []


def test_a_loop_may_log_numbers_and_whole_tensors(tmp_path, train_copy):
    logged = "run.log(loss=loss, x=1.0, count=run.step, y=np.float32(2), z=torch.tensor([1, 4]))"
    run = train_copy(changed_copy(tmp_path, {"run.log(loss=loss, **losses)": logged}), tmp_path / "run")
    last = rows(run, "x")[-1]
    assert [last[name] for name in ("x", "count", "y", "z")] == [1, 2, 2, 2.5]  # the mean count of steps 1, 2 and 3


def test_a_torch_scheduler_is_logged_and_resumes(tmp_path, train_copy, capsys):
    script = changed_copy(tmp_path, SCHEDULER | {"plateau=plateau)": "plateau=plateau, scheduler=scheduler)"})
    flags = "--log_every 1 --learning_rate 0.01"
    whole = train_copy(script, tmp_path / "whole", f"{flags} --max_steps 5")
    train_copy(script, tmp_path / "resumed", f"{flags} --max_steps 2")
    resumed = train_copy(script, tmp_path / "resumed", f"{flags} --max_steps 5")
    assert [row["learning_rate"] for row in rows(resumed, "loss")] == pytest.approx([0.01] * 3 + [0.001] * 2)
    assert_same(weights(resumed), weights(whole))
    assert "scheduler" not in capsys.readouterr().err


def test_a_scheduler_that_the_run_would_not_save_is_refused(tmp_path, train_copy):
    with pytest.raises(UserError, match="pass scheduler=scheduler to Run"):
        train_copy(changed_copy(tmp_path, SCHEDULER), tmp_path / "run")


def test_a_run_that_crashed_before_its_first_checkpoint_starts_again_with_the_mended_script(tmp_path, train_copy):
    with pytest.raises(ZeroDivisionError):
        train_copy(changed_copy(tmp_path, {SET_RATE: "1 / 0"}), tmp_path / "run")
    script = changed_copy(tmp_path, {})
    run = train_copy(script, tmp_path / "run", "--max_steps 1")
    assert {path.name: path.read_text() for path in run.glob("*.py")} == {script.name: script.read_text()}


def test_the_run_keeps_each_version_of_its_script_and_no_model_folder_has_one(tmp_path, train_copy):
    script = changed_copy(tmp_path, {})
    first = script.read_text()
    run = train_copy(script, tmp_path / "run", "--max_steps 1")
    script.write_text(first + "# changed\n")
    for steps in (2, 3):
        train_copy(script, run, f"--max_steps {steps}")
    copies = {path.name: path.read_text() for path in run.rglob("*.py")}
    assert copies == {"train_mine.py": first, "train_mine_from_step_1.py": script.read_text()}
    assert [source_copy(run, script.name, step).name for step in (1, 2)] == [
        "train_mine.py",
        "train_mine_from_step_1.py",
    ]


def test_a_gan_whose_checkpoints_are_all_damaged_is_rescued_by_init_from(tmp_path, capsys):
    flags = "--wave_critic 1 --critic_width 4 --max_steps 1"
    damaged = train("bwe", tmp_path / "damaged", flags)
    state.checkpoint_path(damaged, 1).write_bytes(b"")
    assert rows(train("bwe", tmp_path / "rescued", f"{flags} --init_from {damaged}"), "loss_discriminator")
    assert "so a new one is trained" in capsys.readouterr().out


def test_a_network_from_the_users_file_loads_only_when_that_file_is_named(tmp_path, train_copy):
    run = train_copy(changed_copy(tmp_path, OWN_NETWORK), tmp_path / "run")
    (run / "best/train_mine.py").write_text("raise SystemExit('a checkpoint brought code')")
    with pytest.raises(UserError, match=r"Inverter: .* \(train_mine.py\) as --network_file"):
        infer(run, SOURCE, "--output_dir", tmp_path / "out")
    assert "--network_file train_mine.py" in (run / "best" / checkpoint.CARD).read_text()

    infer(run, SOURCE, "--output_dir", tmp_path / "out", "--network_file", run / "train_mine.py")
    assert np.corrcoef(load(tmp_path / "out/input.wav")[0], load(SOURCE)[0])[0, 1] < -0.5
    assert score(run, "demo", tmp_path, "--network_file", run / "train_mine.py")["model"]["ssnr"] < 0


def test_a_changed_network_under_a_built_in_name_is_never_replaced_by_that_one(tmp_path, train_copy):
    edits = {"PRESETS = {": OWN_NETWORK["PRESETS = {"].replace("Inverter", "BandSplit")}
    edits["network=bandsplit.BandSplit"] = "network=BandSplit"
    run = train_copy(changed_copy(tmp_path, edits), tmp_path / "run")
    with pytest.raises(UserError, match="a BandSplit of its own"):
        infer(run, SOURCE, "--output_dir", tmp_path / "built_in")
    for folder, flags in ((run, "--max_steps 6"), (tmp_path / "tuned", f"--init_from {run}")):
        with pytest.raises(UserError, match="a BandSplit of its own"):
            train("enhance", folder, flags)
    infer(run, SOURCE, "--output_dir", tmp_path / "own", "--network_file", tmp_path / "train_mine.py")
    assert np.corrcoef(load(tmp_path / "own/input.wav")[0], load(SOURCE)[0])[0, 1] < -0.5


def test_a_network_that_has_moved_into_models_needs_no_file(tmp_path, train_copy, monkeypatch):
    run = train_copy(changed_copy(tmp_path, OWN_NETWORK), tmp_path / "run")
    moved = sys.modules["train_mine"].Inverter
    moved.__module__ = "models.bandsplit"
    monkeypatch.setattr("models.Inverter", moved, raising=False)
    infer(run, SOURCE, "--output_dir", tmp_path / "out")
    assert np.corrcoef(load(tmp_path / "out/input.wav")[0], load(SOURCE)[0])[0, 1] < -0.5


@pytest.mark.parametrize(("text", "message"), [(None, "not a Python file"), ("import absent", "No module named")])
def test_a_bad_network_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(UserError, match=f"--network_file .*mine.py .*{message}"):
        infer("pretrained/enhance", SOURCE, "--output_dir", tmp_path, "--network_file", tmp_path / "mine.py")
