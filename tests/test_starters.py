"""The starter models: what they weigh, what their cards claim, and that they can be built on."""

import importlib
import re

import numpy as np
import pytest
from support import (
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
    assert [config["task"] for config in configs] == ["bwe", "enhance", "svc"]
    assert not configs[-1]["settings"]["singers"]
    limits = {"enhance": 6e6, "svc": 12e6}
    for folder in folders:
        assert sum(path.stat().st_size for path in folder.iterdir()) < limits.get(folder.name, 4e6)


@pytest.mark.parametrize(("task", "preset"), [("enhance", "live"), ("bwe", "calls")])
def test_fine_tuning_a_starter_takes_the_preset_of_its_network(tmp_path, task, preset):
    presets = importlib.import_module(f"train_{task}").PRESETS
    words = f"--dataset demo --output_dir {tmp_path} --init_from pretrained/{task}".split()
    assert parse(task, presets, None, words).preset == preset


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


def test_denoising_and_then_extending(real, tmp_path):
    wide = load(real / "speech48k/test/p232/p232_400.flac")[0][0]
    narrow = resample(wide, 48000, 16000)
    noisy = narrow + np.random.default_rng(0).standard_normal(len(narrow)) * narrow.std() / 2
    infer("pretrained/enhance", save(tmp_path / "call.wav", noisy), "--output_dir", tmp_path / "clean")
    infer("pretrained/bwe", tmp_path / "clean", "--output_dir", tmp_path / "wide")
    (result,), rate = load(tmp_path / "wide/call.wav")
    assert rate == 48000
    assert snr(narrow, resample(result, 48000, 16000)) > snr(narrow, noisy) + 6
    found_db, true_db = (ratio_db(band(audio, 48000, 9000, 16000), audio) for audio in (result, wide))
    assert abs(found_db - true_db) < 15  # plain resampling is 100 dB short of treble


@pytest.mark.slow
def test_the_denoiser_fine_tunes_on_pairs_that_it_has_not_seen(tmp_path):
    """Here all above 1 kHz counts as noise. Any denoiser keeps that band of a voice, so any has much to learn."""
    for seed, split in enumerate(["train"] * 4 + ["valid"], 1000):
        voice = demo.voice(np.random.default_rng(seed), "alto", 2)
        save(tmp_path / split / f"noisy/{seed}.wav", voice, demo.RATE)
        save(tmp_path / split / f"clean/{seed}.wav", band(voice, demo.RATE, 0, 1000), demo.RATE)
    flags = f"--dataset {tmp_path}/train --valid_dataset {tmp_path}/valid --output_dir {tmp_path}/run --report false"
    flags += " --init_from pretrained/enhance --max_steps 12 --warmup_steps 2 --batch_size 2 --segment_seconds 0.6"
    run = run_main("enhance", parse("enhance", train_enhance.PRESETS, None, [*flags.split(), "--num_threads", "1"]))

    assert_same(weights(run / "snapshots", "step_000000000"), checkpoint.read_weights("pretrained/enhance"))
    before, after = (row["valid/loss"] for row in rows(run, "valid/loss"))
    assert after < 0.5 * before
    assert len(checkpoint.trained_on(str(run)) - checkpoint.trained_on("pretrained/enhance")) == 8
