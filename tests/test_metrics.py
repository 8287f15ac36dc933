import math

import evaluate
import numpy as np
import pytest
from support import ROOT, hiss, load

from common import demo, metrics
from common.audio import resample
from tasks.enhance.scoring import speech_scores


def test_published_scores_of_noisy_p232_005(real):
    clean, noisy = (load(real / "voicebank" / role / "p232_005.flac")[0][0] for role in ("clean", "noisy"))
    scores = speech_scores(clean, noisy, 16000)
    published = {"pesq": 1.332, "csig": 2.566, "cbak": 1.971, "covl": 1.897, "ssnr": -0.011, "stoi": 0.882}
    assert {name: scores[name] for name in published} == pytest.approx(published, abs=0.006)


def test_si_sdr_ignores_scale_and_offset():
    time = np.arange(16000) * 2 * np.pi / 100
    assert metrics.si_sdr(np.sin(time), 3 * (np.sin(time) + 0.1 * np.cos(time)) + 1) == pytest.approx(20)


@pytest.mark.parametrize(
    ("clean", "estimate"),
    [
        (np.zeros(16000), hiss(16000)),
        (hiss(160), np.zeros(160)),
        (hiss(160), hiss(160)),
    ],
)
def test_what_pesq_cannot_score_is_missing(clean, estimate):
    assert math.isnan(speech_scores(clean, estimate, 16000)["pesq"])


@pytest.mark.parametrize("gain", [0, np.nan])
def test_an_estimate_that_pesq_cannot_score_gets_the_worst_score(gain):
    assert metrics.pesq(hiss(16000), gain * hiss(16000)) == 1


def test_pesq_survives_more_utterances_than_its_table_holds():
    burst = resample(demo.voice(np.random.default_rng(0), "alto", 0.6), demo.RATE, 16000)
    speech = np.tile(np.pad(burst, (0, 7000)), 70)
    assert metrics.pesq(speech, speech) > 4.5


def test_missing_scores_are_left_out_of_means():
    assert metrics.mean_scores([{"pesq": 1.0}, {"pesq": math.nan}, {"pesq": 2.0}]) == {"pesq": 1.5}


def test_the_summary_loads_as_an_evaluate_module():
    module = evaluate.load(str(ROOT / "common" / "score_summary.py"))
    summary = module.compute(metric=["pesq"] * 4, value=[1, 2, 3, math.nan])["pesq"]
    assert summary == pytest.approx({"mean": 2, "interval": 4.303 / 3**0.5, "scored": 3, "missing": 1}, abs=1e-3)
