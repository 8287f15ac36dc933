"""The starter models: what they weigh, what their cards claim, and that they can be built on."""

import importlib
import json
import re

import numpy as np
import pytest
from support import (
    COMMON,
    LAYOUT_OF,
    ROOT,
    assert_same,
    band,
    infer,
    load,
    rows,
    run_main,
    save,
    score,
    snr,
    weights,
)

import train_enhance
from common import checkpoint, demo
from common.audio import resample
from common.flags import parse
from common.metrics import ratio_db

STARTERS = ROOT / "pretrained"


def claimed(name, row):
    """The figures in a row of the card's table."""
    line = re.search(rf"^\| {re.escape(row)} \|.*", (STARTERS / name / "README.md").read_text("utf-8"), re.MULTILINE)
    return [float(cell.split()[0]) for cell in line[0].split("|")[2:-1]]


def test_they_are_small_and_none_is_a_voice():
    folders = sorted(STARTERS.iterdir())
    configs = [checkpoint.read_config(str(folder)) for folder in folders]
    assert [config["task"] for config in configs] == ["bwe", "bwe", "enhance", "enhance", "svc"]
    assert not configs[-1]["settings"]["singers"]
    limits = {"enhance": 6e6, "svc": 12e6}
    for folder in folders:
        assert sum(path.stat().st_size for path in folder.iterdir()) < limits.get(folder.name, 4e6)


@pytest.mark.parametrize(
    ("task", "flags", "preset", "starter"),
    [
        ("enhance", "", "live", "enhance"),
        ("enhance", "--learning_rate 1e-3 --babble_share 0.5 --coloured_share 0.5", "live", "enhance"),
        ("enhance", "--preset small", "small", "enhance_v1"),
        ("enhance", "--width 128 --depth 4", "small", "enhance_v1"),
        ("enhance", "--sample_rate 16000", "small", "enhance_v1"),
        ("enhance", "--frame_ms 30", "small", "enhance_v1"),
        ("enhance", "--preset live --sample_rate 16000", "live", "enhance"),
        ("bwe", "", "calls", "bwe"),
        ("bwe", "--preset calls --phase_iterations 0", "calls", "bwe"),
        ("bwe", "--preset small", "small", "bwe_v1"),
    ],
)
def test_a_command_gets_the_starter_that_it_was_written_for(tmp_path, task, flags, preset, starter):
    presets = importlib.import_module(f"train_{task}").PRESETS
    args = parse(
        task, presets, None, f"--dataset demo --output_dir {tmp_path} --init_from pretrained/{task} {flags}".split()
    )
    assert (args.preset, args.init_from) == (preset, f"pretrained/{starter}")


def test_a_script_copied_before_the_live_preset_still_fine_tunes_the_starter(tmp_path):
    presets = {name: train_enhance.PRESETS[name] for name in ("small", "paper")}
    args = parse(
        "enhance", presets, None, f"--dataset demo --output_dir {tmp_path} --init_from pretrained/enhance".split()
    )
    assert args.init_from == "pretrained/enhance_v1"


@pytest.mark.parametrize("task", ["enhance", "bwe"])
def test_a_run_that_began_from_an_earlier_starter_resumes(short_sets, tmp_path, task):
    def fine_tune(folder, starter, steps):
        flags = f"{COMMON} --dataset {short_sets / LAYOUT_OF[task]} --segment_seconds 0.2 --init_from {starter}"
        words = f"{flags} --decay_share 0 --max_steps {steps} --output_dir {tmp_path / folder}".split()
        return run_main(task, parse(task, importlib.import_module(f"train_{task}").PRESETS, None, words))

    run = fine_tune("resumed", f"pretrained/{task}_v1", 1)
    about = json.loads((run / "run.json").read_text())  # made to read as release 0.1.0 wrote it
    about["flags"]["init_from"] = f"pretrained/{task}"
    (run / "run.json").write_text(json.dumps(about))
    for steps in (2, 3):
        fine_tune("resumed", f"pretrained/{task}", steps)
    assert_same(weights(run), weights(fine_tune("whole", f"pretrained/{task}_v1", 3)))


def test_their_names_work_anywhere_but_give_way_to_the_users_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checkpoint.locate("pretrained/bwe") == STARTERS / "bwe"
    (tmp_path / "pretrained").mkdir()
    (tmp_path / "pretrained/bwe").symlink_to(STARTERS / "enhance")
    assert checkpoint.read_config("pretrained/bwe")["task"] == "enhance"
    assert checkpoint.locate("pretrained/enhance") == STARTERS / "enhance"


@pytest.mark.slow
def test_the_denoiser_scores_what_its_card_says(real, tmp_path):
    found = score("pretrained/enhance", real / "voicebank", tmp_path)
    scores = [found["model"][name] for name in ("pesq", "si_sdr", "stoi")]
    assert scores == pytest.approx(claimed("enhance", "This model"), rel=0.005)
    assert scores[0] >= 2.30 and scores[1] >= 13 and not any(file["trained_on"] for file in found["files"])


@pytest.mark.slow
def test_the_extender_scores_what_its_card_says(real, tmp_path):
    found = score("pretrained/bwe", real / "speech48k/test", tmp_path)
    assert found["model"]["lsd"] == pytest.approx(claimed("bwe", "16 kHz")[0], abs=0.006)
    assert found["model"]["lsd"] <= 0.78 and not any(file["trained_on"] for file in found["files"])


@pytest.mark.parametrize(
    ("version", "source", "gain_db", "shortfall_db"),
    [("", "real", 9.1, 9.6), ("_v1", "real", 9.5, 9.3), ("_v1", "demo", 5.1, 12.6)],
)
def test_denoising_and_then_extending(request, tmp_path, version, source, gain_db, shortfall_db):
    """The gain in SNR and the shortfall of the treble are as measured. Plain resampling is 100 dB short."""
    if source == "real":
        wide = load(request.getfixturevalue("real") / "speech48k/test/p232/p232_400.flac")[0][0]
    else:
        wide = demo.voice(np.random.default_rng(0), "alto", 2.5).astype(np.float32)
    narrow = resample(wide, 48000, 16000)
    noisy = narrow + np.random.default_rng(0).standard_normal(len(narrow)) * narrow.std() / 2
    infer(f"pretrained/enhance{version}", save(tmp_path / "call.wav", noisy), "--output_dir", tmp_path / "clean")
    infer(f"pretrained/bwe{version}", tmp_path / "clean", "--output_dir", tmp_path / "wide")
    (result,), rate = load(tmp_path / "wide/call.wav")
    assert rate == 48000 and snr(narrow, resample(result, 48000, 16000)) > snr(narrow, noisy) + gain_db - 0.5
    treble = [ratio_db(band(x, 48000, 9000, 16000), x) for x in (result, wide)]
    assert treble[1] - treble[0] == pytest.approx(shortfall_db, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(("starter", "steps"), [("pretrained/enhance", 80), ("pretrained/enhance_v1", 20)])
def test_the_denoiser_fine_tunes_on_pairs(tmp_path, starter, steps):
    def tuned(name, flags):
        words = f"--dataset demo --init_from {starter} --max_eval_files 3 --num_threads 1 {flags}".split()
        args = parse(
            "enhance", train_enhance.PRESETS, None, [*words, "--report", "false", "--output_dir", str(tmp_path / name)]
        )
        return run_main("enhance", args)

    still = tuned("still", "--max_steps 1 --learning_rate 1e-12")
    moved = tuned("moved", f"--max_steps {steps} --learning_rate 1e-3 --warmup_steps 2 --batch_size 4")
    for name, tensor in checkpoint.read_weights(starter).items():
        np.testing.assert_allclose(checkpoint.read_weights(str(still))[name], tensor, atol=1e-6)
    assert rows(moved, "valid/loss")[-1]["valid/loss"] < 0.8 * rows(still, "valid/loss")[-1]["valid/loss"]
    assert checkpoint.trained_on(str(moved)) > checkpoint.trained_on(starter)
