"""Every script and preset on a GPU. One case runs on the CPU, so that the test's own steps are known to work.

check_gpu.py makes a table of the results.
"""

import io
import os
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import ROOT, TINY_PAPER, drawn_examples, infer, load, parts, rows, snr, train_preset, voice_flags, weights
from torch.utils.data import default_collate

from common.audio import open_sound
from common.launch import has_bf16
from common.run import state
from tasks.inference import build_job
from tasks.loading import load_checkpoint

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SOURCE = ROOT / "tests/fixtures/input.wav"
CASES = [
    pytest.param(task, preset, "cuda", precision, "", marks=needs_gpu)
    for task in TINY_PAPER
    for preset in ("small", "paper")
    for precision in ("bf16", "fp16")
]
CASES += [pytest.param(task, "small", "cuda", "bf16", "--compile", marks=needs_gpu) for task in TINY_PAPER]
CASES += [
    pytest.param(task, preset, "cuda", precision, "", marks=needs_gpu)
    for task, preset in (("enhance", "live"), ("bwe", "calls"), ("separate", "htdemucs"))
    for precision in ("bf16", "fp16")
]
CASES += [("enhance", "small", "cpu", "bf16", "")]
STEPS = 24  # fp16 may spend 16 on finding its loss scale
# The weights stay as they are, and Adam's first moment is the last gradient.
ONLY_GRADIENTS = "--optimizer adam --betas 0 0.9 --learning_rate 1e-12 --weight_decay 0 --clip_norm 0"


def train_on(device, precision, task, preset, run, flags):
    """Trains in this process, since starting another takes longer than the run. Returns what the script printed."""
    if (device, precision) == ("cuda", "bf16") and not has_bf16(torch.device("cuda")):
        pytest.skip("this GPU has no bf16")
    flags += f" --mixed_precision {precision}" + " --noise_dataset demo" * (task == "enhance")
    try:
        with patch.dict(os.environ, ACCELERATE_USE_CPU=str(device == "cpu")), redirect_stdout(io.StringIO()) as output:
            train_preset(task, preset, run, flags)
    finally:  # so that inference and later tests start as a new process would
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
        torch.compiler.reset()
    said = output.getvalue()
    assert f"device: {device}," in said and f"mixed precision: {precision}" in said
    return said


def lost_gradients(run, reference, least=0.5):
    """For each parameter that has under `least` of its gradient in `reference`, its number and the share that it has.

    A gradient that is zero but for rounding only grows in a lower precision, so there is no upper limit.
    """
    found, expected = (parts(folder)["optimizer"]["state"] for folder in (run, reference))
    assert found.keys() == expected.keys() and any(moments["exp_avg"].any() for moments in expected.values())
    shares = {}
    for index, moments in expected.items():
        if moments["exp_avg"].numel() > 1 and moments["exp_avg"].any():  # a single value may be a sum that cancels
            shares[index] = (found[index]["exp_avg"].double().norm() / moments["exp_avg"].double().norm()).item()
    return {index: share for index, share in shares.items() if not share > least}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "preset", "device", "precision", "more"), CASES)
def test_each_parameter_keeps_the_gradient_that_it_has_in_fp32(task, preset, device, precision, more, tmp_path):
    flags = f"{more} {ONLY_GRADIENTS} --max_steps {STEPS if precision == 'fp16' else 1}"
    for name in (precision, "no"):
        train_on(device, name, task, preset, tmp_path / name, flags)
    # In an untrained so-vits-svc, emulated bf16 rounding alone leaves some of the decoder's gradients a tenth as large.
    least = 0.02 if (task, preset) == ("svc", "paper") else 0.5
    assert lost_gradients(tmp_path / precision, tmp_path / "no", least) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "preset", "device", "precision", "more"), CASES)
def test_it_trains_saves_resumes_and_infers(task, preset, device, precision, more, tmp_path, record_property):
    def train(steps):
        return train_on(device, precision, task, preset, run, f"--max_steps {steps} --log_every 1 {more}")

    run = tmp_path / "run"
    train(STEPS)
    before = weights(run)
    assert f"at step {STEPS}." in train(STEPS + 4)
    assert state.read_newest(run)["progress"]["step"] == STEPS + 4 and ("scaler" in parts(run)) == (precision == "fp16")
    assert any(row["grad_norm"] for row in rows(run, "loss")[-4:])  # a gradient that is not finite is logged as null
    assert any(not torch.equal(tensor, before[name]) for name, tensor in weights(run).items())

    # infer.py loads last/ strictly, so cuDNN's flat RNN weights must have been saved whole.
    infer(run / "last", SOURCE, "--output_dir", tmp_path / "out", "--device", device, *voice_flags(task))

    # The reference is the CPU's result with the weights of the checkpoint, which is another file in another format.
    model, _ = load_checkpoint(str(run), "cpu")
    model.load_state_dict(parts(run)["model"])
    job = build_job([(model, task)], {"speaker": "alto"} if voice_flags(task) else {})
    expected = job.process(open_sound(SOURCE)).read()
    files = [f"input/{stem}.wav" for stem in job.stems] or ["input.wav"]
    found = np.concatenate([load(tmp_path / "out" / file)[0] for file in files])
    assert found.shape == expected.shape and np.isfinite(found).all() and found.any()
    record_property("snr", f"{snr(expected, found):.0f} dB")
    if task in ("enhance", "separate"):  # the others draw samples or phases, which rounding can send another way
        assert snr(expected, found) > (100 if device == "cpu" else 30)
    if device == "cpu":  # where that limit is tight enough to tell the weights from those of four steps before
        model.load_state_dict(before)
        assert snr(job.process(open_sound(SOURCE)).read(), found) < 100


@needs_gpu
def test_a_gpu_finishes_the_examples_that_a_cpu_does(tmp_path):
    for examples, finish in drawn_examples(tmp_path):
        drawn = default_collate(examples)
        moved = {name: x if name.startswith("host_") else x.cuda() for name, x in drawn.items()}
        torch.testing.assert_close(finish(moved), finish(drawn), check_device=False, atol=1e-3, rtol=1e-3)
