"""Runs that users began with an earlier release must resume with their discriminators, EMAs and bit widths.

Each fixtures/run_TASK holds synthetic audio, a run that release 0.1.0 trained on it for two steps, and in
carried_on.json what that release gave in two more. The fixtures are never regenerated: add a folder when a
checkpoint gains a part.

To keep them small, the checkpoints are compressed, and in those with discriminators the discriminators' weights and
the optimiser's moments were rounded to bfloat16's precision just before saving.
"""

import copy
import importlib
import json
import lzma
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ENCODER, assert_same, infer, load, rows, run_main, voice_flags

from common import checkpoint
from common.flags import parse
from common.run import Run

FIXTURES = Path(__file__).parent / "fixtures"
PARTS = {
    "bwe": {"model", "optimizer", "critic"},
    "svc": {"model", "optimizer", "critic"},
    "separate": {"model", "optimizer", "ema_0.5", "ema_0.9", "slow_ema_0.8", "bit_widths"},
}


@pytest.fixture
def run(task, tmp_path, monkeypatch, hub):
    """A copy of the stored run, in the working folder where its command's relative paths hold."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"run_{task}", tmp_path / "copy"))
    for path in list(Path("run/checkpoints").glob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    # The singing run names its encoder by a Hub id, since a folder would be stored as an absolute path.
    monkeypatch.setitem(hub.repos, "fixtures/encoder", {path.name: path.read_bytes() for path in ENCODER.iterdir()})
    return Path("run")


def resume(task, run, monkeypatch):
    """Repeats the run's own command with a larger budget. Returns the state of each part as the loop began."""
    restored = {}
    batches = Run.batches

    def watched_batches(self, *args, **kwargs):
        restored.update({name: copy.deepcopy(part.state_dict()) for name, part in self.parts.items()})
        return batches(self, *args, **kwargs)

    monkeypatch.setattr(Run, "batches", watched_batches)
    _, flags = json.loads((run / "run.json").read_text())["command"].split(f"train_{task}.py")
    presets = importlib.import_module(f"train_{task}").PRESETS
    run_main(task, parse(task, presets, None, [*shlex.split(flags), "--max_steps", "4", "--report", "false"]))
    return restored


def parts_at(run, step):
    return torch.load(run / "checkpoints" / f"step_{step:09d}.pt", weights_only=True)["parts"]


def tensors_of(state):
    if isinstance(state, dict):
        return [tensor for key in sorted(state) for tensor in tensors_of(state[key])]
    return [state.flatten().double()] if torch.is_tensor(state) else []


def distance(first, second):
    return torch.dist(torch.cat(tensors_of(first)), torch.cat(tensors_of(second))).item()


@pytest.mark.parametrize("task", PARTS)
def test_a_stored_run_carries_on_as_it_did_in_its_release(task, run, monkeypatch):
    stored = parts_at(run, 2)
    assert stored.keys() == PARTS[task]
    restored = resume(task, run, monkeypatch)
    assert_same(restored, stored)
    groups = zip(restored["optimizer"]["param_groups"], stored["optimizer"]["param_groups"], strict=True)
    for group, stored_group in groups:
        assert {key: group[key] for key in stored_group} == stored_group

    # The tolerances allow for another CPU's rounding.
    expected = json.loads(Path("carried_on.json").read_text())
    steps = rows(run, "loss")
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    for row, expected_row in zip(steps[2:], expected["rows"], strict=True):
        assert {key: row[key] for key in expected_row} == pytest.approx(expected_row, rel=0.01)
    final = parts_at(run, 4)
    distances = {name: distance(stored[name], final[name]) for name in PARTS[task] - {"optimizer"}}
    assert distances == pytest.approx(expected["distances"], rel=0.01)
    assert {moments["step"].item() for moments in final["optimizer"]["state"].values()} == {4}
    assert checkpoint.read_config(str(run / "best"), task) == checkpoint.read_config(str(FIXTURES / f"run_{task}/run"))
    assert_best_model_runs(task, run)


@pytest.mark.parametrize("task", PARTS)
def test_the_best_model_of_a_stored_run_loads(task, run):
    assert checkpoint.read_record(run / "best")["step"] == 2
    assert_best_model_runs(task, run)


def assert_best_model_runs(task, run):
    infer(run / "best", FIXTURES / "input.wav", "--output_dir", "out", *voice_flags(task))
    outputs = sorted(Path("out").rglob("*.wav"))
    assert [path.stem for path in outputs] == (["drums", "vocals"] if task == "separate" else ["input"])
    for path in outputs:
        samples, _ = load(path)
        assert np.isfinite(samples).all()
        assert samples.std() > 0
