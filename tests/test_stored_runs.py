"""Runs that users began with an earlier release must resume with their discriminators, EMAs and bit widths.

Each fixtures/run_* holds synthetic audio, a run that a release trained on it for two steps, and in carried_on.json
what that release gave in two more. Those named run_0.2_* are from release 0.2.0, and the others from 0.1.0. Where
there is an output/, it is what that release made of fixtures/input.wav, and units/ has its unit file and the audio that
it decoded from that. The fixtures are never regenerated: add a folder when a checkpoint gains a part.

run_0.2_live takes its flags from a config file. run_0.2_svc began from the base model, of which it had a tiny one.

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
from support import ENCODER, assert_same, infer, load, rows, run_main, snr, voice_flags, weights

from common import checkpoint
from common.errors import UserError
from common.run import Run
from tasks import parse
from tasks.loading import load_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
PARTS = {
    "run_bwe": {"model", "optimizer", "critic"},
    "run_svc": {"model", "optimizer", "critic"},
    "run_separate": {"model", "optimizer", "ema_0.5", "ema_0.9", "slow_ema_0.8", "bit_widths"},
    "run_vqvae": {"model", "optimizer"},
    "run_0.2_enhance": {"model", "optimizer", "plateau"},
    "run_0.2_live": {"model", "optimizer", "plateau"},
    "run_0.2_bwe": {"model", "optimizer"},
    "run_0.2_svc": {"model", "optimizer"},
    "run_0.2_separate": {"model", "optimizer", "ema_0.999"},
    "run_0.2_vqvae": {"model", "optimizer"},
}


@pytest.fixture
def run(name, tmp_path, monkeypatch, hub):
    """A copy of the stored run, in the working folder where its command's relative paths hold."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))
    for path in list(Path("run/checkpoints").glob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    # The singing run names its encoder by a Hub id, since a folder would be stored as an absolute path.
    monkeypatch.setitem(hub.repos, "fixtures/encoder", {path.name: path.read_bytes() for path in ENCODER.iterdir()})
    return Path("run")


@pytest.fixture
def task(run):
    return checkpoint.read_config(str(run))["task"]


def with_content(parts):
    """A run without a discriminator has stored an empty one."""
    return {name: state for name, state in parts.items() if state}


def resume(task, run, monkeypatch, changes=""):
    """Repeats the run's own command with a larger budget. Returns the state of each part as the loop began."""
    restored = {}
    batches = Run.batches

    def watched_batches(self, *args, **kwargs):
        restored.update({name: copy.deepcopy(part.state_dict()) for name, part in self.parts.items()})
        return batches(self, *args, **kwargs)

    monkeypatch.setattr(Run, "batches", watched_batches)
    _, flags = json.loads((run / "run.json").read_text())["command"].split(f"train_{task}.py")
    presets = importlib.import_module(f"train_{task}").PRESETS
    run_main(
        task, parse(task, presets, None, [*shlex.split(f"{flags} {changes}"), "--max_steps", "4", "--report", "false"])
    )
    return with_content(restored)


def parts_at(run, step):
    return with_content(torch.load(run / "checkpoints" / f"step_{step:09d}.pt", weights_only=True)["parts"])


def tensors_of(state):
    if isinstance(state, dict):
        return [tensor for key in sorted(state) for tensor in tensors_of(state[key])]
    return [state.flatten().double()] if torch.is_tensor(state) else []


def distance(first, second):
    return torch.dist(torch.cat(tensors_of(first)), torch.cat(tensors_of(second))).item()


def current_name(loss):
    """Releases 0.1.0 and 0.2.0 logged the GAN losses under other names."""
    return loss.replace("critic", "discriminator").replace("fool", "adversarial")


def assert_resumes_whole(name, task, run, monkeypatch):
    """Trains from step 2 to 4. Returns the parts at both."""
    stored = parts_at(run, 2)
    assert stored.keys() == PARTS[name]
    restored = resume(task, run, monkeypatch)
    assert_same(restored, stored)
    groups = zip(restored["optimizer"]["param_groups"], stored["optimizer"]["param_groups"], strict=True)
    for group, stored_group in groups:
        assert {key: group[key] for key in stored_group} == stored_group

    assert [row["step"] for row in rows(run, "loss")] == [1, 2, 3, 4]
    final = parts_at(run, 4)
    assert {moments["step"].item() for moments in final["optimizer"]["state"].values()} == {4}
    now, then = (load_checkpoint(str(folder), "cpu")[0] for folder in (run / "best", FIXTURES / name / "run"))
    assert (type(now), now.config) == (type(then), then.config)  # a setting that was added since has its default
    assert_best_model_runs(task, run)
    return stored, final


@pytest.mark.parametrize("name", ["run_0.2_enhance"])
def test_a_stored_run_whose_mixtures_have_changed_sets_its_best_model_aside(name, task, run, monkeypatch):
    """It mixed without --degrade, so neither its validation scores nor its carried_on.json hold for these mixtures."""
    assert_resumes_whole(name, task, run, monkeypatch)
    (earlier_best,) = run.glob("set_aside_*best")
    assert_same(weights(run, earlier_best.name), weights(FIXTURES / name / "run", "best"))
    assert checkpoint.read_record(run / "best")["step"] == 4


@pytest.mark.parametrize("name", [name for name in PARTS if name != "run_0.2_enhance"])
def test_a_stored_run_carries_on_as_it_did_in_its_release(name, task, run, monkeypatch):
    stored, final = assert_resumes_whole(name, task, run, monkeypatch)
    if task == "enhance":
        assert not list(run.glob("set_aside_*best"))

    # The tolerances allow for another CPU's rounding.
    expected = json.loads(Path("carried_on.json").read_text())
    for row, expected_row in zip(rows(run, "loss")[2:], expected["rows"], strict=True):
        found = {key: row[key] if key in row else row[current_name(key)] for key in expected_row}
        assert found == pytest.approx(expected_row, rel=0.01)
    distances = {part: distance(stored[part], final[part]) for part in PARTS[name] - {"optimizer", "plateau"}}
    assert distances == pytest.approx(expected["distances"], rel=0.01)


@pytest.mark.parametrize("name", ["run_svc", "run_vqvae"])
def test_a_run_that_recorded_the_preset_small_v1_resumes(task, run, monkeypatch):
    """Release 0.2.0 had that name for the networks of these runs."""
    record = json.loads((run / "run.json").read_text())
    record["network"] = checkpoint.read_config(str(run))["model"]
    record["flags"]["preset"] = "small_v1"
    (run / "run.json").write_text(json.dumps(record))
    resume(task, run, monkeypatch)
    expected = json.loads(Path("carried_on.json").read_text())["rows"][-1]
    assert rows(run, "loss")[-1]["loss"] == pytest.approx(expected["loss"], rel=0.01)


@pytest.mark.parametrize("name", ["run_vqvae"])
@pytest.mark.parametrize(("changes", "is_replaced"), [("--learning_rate 0.01", False), ("--valid_seconds 0.23", True)])
def test_the_first_releases_best_model_stays_unless_the_scripts_flags_change(
    task, run, monkeypatch, changes, is_replaced
):
    resume(task, run, monkeypatch, changes)
    assert bool(list(run.glob("set_aside_*_best"))) == is_replaced


@pytest.mark.parametrize("name", ["run_vqvae"])
def test_a_config_file_of_release_0_2_opens_or_names_the_upgrade_step(task, run, capsys):
    presets = importlib.import_module(f"train_{task}").PRESETS
    Path("flags.yaml").write_text("preset: small_v1\ndata_version: 1\ndataset: [audio]\n")

    def parsed(flags):
        return parse(task, presets, None, f"--config_path flags.yaml {flags}".split())

    for flags in ("--output_dir run", "--output_dir new --init_from run"):
        args = parsed(flags)
        assert (args.preset, args.network.__name__) == ("small", checkpoint.read_config("run")["model"])
        assert "delete it from flags.yaml" in capsys.readouterr().err
    with pytest.raises(UserError, match="give the preset small to"):
        parsed("--output_dir new")
    with pytest.raises(UserError, match="give pretrained/enhance, or"):
        parsed("--output_dir new --init_from pretrained/enhance_v1")


@pytest.mark.parametrize("name", PARTS)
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


def assert_same_audio(found, expected):
    """The tolerance allows for another CPU's rounding."""
    assert snr(load(expected)[0], load(found)[0]) > 40


@pytest.mark.parametrize("name", [name for name in PARTS if (FIXTURES / name / "output").exists()])
def test_a_stored_run_gives_the_output_that_it_gave_in_its_release(task, run):
    infer(run, FIXTURES / "input.wav", "--output_dir", "out", *voice_flags(task))
    expected = sorted(Path("output").rglob("*.wav"))
    assert len(expected) == len(list(Path("out").rglob("*.wav"))) > 0
    for path in expected:
        assert_same_audio("out" / path.relative_to("output"), path)


@pytest.mark.parametrize("name", ["run_vqvae", "run_0.2_vqvae"])
def test_a_stored_unit_file_is_still_written_and_decoded_alike(run):
    infer(run, FIXTURES / "input.wav", "--output_dir", "out", "--units")
    assert Path("out/input.txt").read_text() == Path("units/input.txt").read_text()
    infer(run, "units/input.txt", "--output_dir", "out", "--speaker", "alto")
    assert_same_audio("out/input.wav", "units/input.wav")
