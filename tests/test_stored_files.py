"""What users stored with an earlier release must still open and give the same audio.

Each model folder in fixtures/ holds a tiny, barely trained model and its output for fixtures/input.wav,
which is synthetic. Never regenerate them: add a folder when a model or a format version is added.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ENCODER, assert_same, infer, load, rows, train, voice_flags, weights

import models
from common import checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("*/expected"))


def test_every_model_has_a_fixture():
    assert {checkpoint.read_config(str(folder))["model"] for folder in FOLDERS} == set(models.networks())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_model_gives_its_stored_output(folder, tmp_path):
    task = checkpoint.read_config(str(folder))["task"]
    flags = voice_flags(task) + ["--content_model", ENCODER] * (task == "svc")
    infer(folder, FIXTURES / "input.wav", "--output_dir", tmp_path, *flags)
    paths = sorted((folder / "expected").rglob("*.wav"))
    assert len(paths) == len(list(tmp_path.rglob("*.wav"))) > 0
    for path in paths:
        expected, found = load(path)[0], load(tmp_path / path.relative_to(folder / "expected"))[0]
        # Rounding on another CPU may flip a sampled class, so a few samples may differ.
        assert (np.abs(found - expected) < 0.01 * expected.std()).mean() > 0.99


def test_a_stored_run_resumes_and_sets_aside_a_best_model_of_other_mixtures(tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    audio = f"--dataset {FIXTURES / 'input.wav'} --noise_dataset {FIXTURES / 'input.wav'}"
    train("enhance", run, f"{audio} --points 4 --valid_seconds 15")  # the flags that it began with
    assert [row["step"] for row in rows(run, "loss")] == [1, 2, 4]
    (earlier_best,) = run.glob("set_aside_*best")
    assert_same(weights(run, earlier_best.name), weights(FIXTURES / "run", "best"))
