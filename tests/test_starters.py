"""The starter models: what they weigh, what their cards claim, and that they can be built on."""

import re

import numpy as np
import pytest
from support import ROOT, band, infer, load, rows, run_main, save, score, snr

import train_enhance
from common import checkpoint, demo
from common.audio import resample
from common.flags import parse
from common.metrics.waveform import ratio_db

STARTERS = ROOT / "pretrained"


def claimed(name, row):
    """The figures in a row of the card's table."""
    line = re.search(rf"^\| {re.escape(row)} \|.*", (STARTERS / name / "README.md").read_text("utf-8"), re.MULTILINE)
    return [float(cell.split()[0]) for cell in line[0].split("|")[2:-1]]


def test_they_are_small_and_none_is_a_voice():
    folders = sorted(STARTERS.iterdir())
    assert [checkpoint.read_config(str(folder))["task"] for folder in folders] == ["bwe", "enhance"]
    assert all(sum(path.stat().st_size for path in folder.iterdir()) < 4e6 for folder in folders)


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


@pytest.mark.parametrize(("source", "gain_db", "shortfall_db"), [("real", 9.5, 9.3), ("demo", 5.1, 12.6)])
def test_denoising_and_then_extending(request, tmp_path, source, gain_db, shortfall_db):
    """The gain in SNR and the shortfall of the treble are as measured. Plain resampling is 100 dB short."""
    if source == "real":
        wide = load(request.getfixturevalue("real") / "speech48k/test/p232/p232_400.flac")[0][0]
    else:
        wide = demo.voice(np.random.default_rng(0), "alto", 2.5).astype(np.float32)
    narrow = resample(wide, 48000, 16000)
    noisy = narrow + np.random.default_rng(0).standard_normal(len(narrow)) * narrow.std() / 2
    infer("pretrained/enhance", save(tmp_path / "call.wav", noisy), "--output_dir", tmp_path / "clean")
    infer("pretrained/bwe", tmp_path / "clean", "--output_dir", tmp_path / "wide")
    (result,), rate = load(tmp_path / "wide/call.wav")
    assert rate == 48000 and snr(narrow, resample(result, 48000, 16000)) > snr(narrow, noisy) + gain_db - 0.5
    treble = [ratio_db(band(x, 48000, 9000, 16000), x) for x in (result, wide)]
    assert treble[1] - treble[0] == pytest.approx(shortfall_db, abs=1)


@pytest.mark.slow
def test_the_denoiser_fine_tunes_on_pairs(tmp_path):
    def tuned(name, flags):
        words = f"--dataset demo --init_from pretrained/enhance --max_eval_files 3 --num_threads 1 {flags}".split()
        args = parse(
            "enhance", train_enhance.PRESETS, None, [*words, "--report", "false", "--output_dir", str(tmp_path / name)]
        )
        return run_main("enhance", args)

    still = tuned("still", "--max_steps 1 --learning_rate 1e-12")
    moved = tuned("moved", "--max_steps 20 --learning_rate 1e-3 --warmup_steps 2 --batch_size 4")
    for name, tensor in checkpoint.read_weights("pretrained/enhance").items():
        np.testing.assert_allclose(checkpoint.read_weights(str(still))[name], tensor, atol=1e-6)
    assert rows(moved, "valid/loss")[-1]["valid/loss"] < 0.8 * rows(still, "valid/loss")[-1]["valid/loss"]
    assert checkpoint.trained_on(str(moved)) > checkpoint.trained_on("pretrained/enhance")
