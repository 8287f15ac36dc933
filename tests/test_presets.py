"""Every preset of every script, from training to its scores."""

import importlib

import pytest
from support import assert_infers_and_scores, assert_same_end, preset_flags, train_preset

from common.run import state
from tasks.registry import TASKS

PRESETS = [(task, preset) for task in TASKS for preset in importlib.import_module(f"train_{task}").PRESETS]


@pytest.mark.parametrize(("task", "preset"), PRESETS)
def test_it_resumes_bit_for_bit_infers_and_scores(task, preset, preset_run, short_sets, tmp_path):
    whole = preset_run(task, preset)
    flags = f"{preset_flags(task, short_sets)} --resume_from {state.checkpoint_path(whole, 2)}"
    assert_same_end(whole, train_preset(task, preset, tmp_path / "resumed", flags), middle=2)
    assert_infers_and_scores(task, whole, short_sets, tmp_path)
