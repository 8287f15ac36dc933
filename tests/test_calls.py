"""Bandwidth extension of calls: missing bass, and a bandwidth that changes with time or channel."""

import numpy as np
import pytest
import scipy.signal
from support import assert_resumes_exactly, band, hiss, infer, load, rows, save, snr

from benchmarks import check_calls
from common import demo, metrics
from common.audio import Sound, resample
from common.data.sources import audio_files
from common.degrade.bandwidth import find_bandwidth
from tasks.bwe.mixed import lower_bandwidths

RATE = 48000


@pytest.fixture(scope="module")
def voice():
    """Three seconds of synthetic speech."""
    return demo.voice(np.random.default_rng(5), "bass", 3).astype(np.float32)


def through(audio, rate):
    return resample(resample(audio, RATE, rate), rate, RATE)


def extended(audio, folder, name="pretrained/bwe"):
    infer(name, save(folder / "a.wav", audio, RATE), "--output_dir", folder / "out")
    return load(folder / "out/a.wav")[0]


def level_db(audio, low, high):
    return 20 * np.log10(band(audio, RATE, low, high).std())


def test_each_passage_is_extended_from_its_own_bandwidth_and_the_host_is_left_alone(voice, tmp_path, capsys):
    passages = [voice, through(voice, 8000), through(voice, 16000)]
    host, caller, guest = np.split(extended(np.concatenate(passages), tmp_path)[0], 3)
    assert "Parts of it end at 4.0 kHz" in capsys.readouterr().out
    edge = RATE // 4
    np.testing.assert_allclose(host[:-edge], voice[:-edge], atol=1e-6)
    for found, passage, low in ((caller, passages[1], 4500), (guest, passages[2], 9000)):
        alone = extended(passage, tmp_path)[0]
        assert level_db(found, low, 16000) == pytest.approx(level_db(alone, low, 16000), abs=3)
    assert snr(band(voice, RATE, 4000, 7000)[edge:], band(guest, RATE, 4000, 7000)[edge:]) > 30


@pytest.mark.parametrize("name", ["pretrained/bwe", "pretrained/bwe_v1"])
def test_each_channel_is_extended_from_its_own_bandwidth(voice, tmp_path, name):
    narrow = through(voice, 8000)
    host, caller = extended(np.stack([voice, narrow]), tmp_path, name)
    np.testing.assert_allclose(host, voice, atol=1e-6)
    alone = extended(narrow, tmp_path, name)[0]
    assert level_db(caller, 4500, 16000) == pytest.approx(level_db(alone, 4500, 16000), abs=1)


def test_one_bandwidth_with_pauses_is_not_taken_for_several(voice):
    assert lower_bandwidths(Sound.of(np.pad(voice, 3 * RATE), RATE), 24000) == []
    assert lower_bandwidths(Sound.of(np.pad(through(voice, 8000), 3 * RATE), RATE), 4000) == []


def test_a_held_vowel_whose_treble_is_26_db_down_is_not_taken_for_a_call(voice):
    noise = hiss(3 * RATE)
    vowel = band(noise, RATE, 0, 4000) + 0.05 * band(noise, RATE, 4000, RATE)
    assert find_bandwidth(Sound.of(vowel, RATE)) == 4000
    assert lower_bandwidths(Sound.of(np.concatenate([voice, vowel]), RATE), 24000) == []


def test_restored_bass_lies_on_the_missing_fundamental(tmp_path):
    time = np.arange(RATE) / RATE
    tone = 0.1 * sum(np.sin(2 * np.pi * 120 * harmonic * time) / harmonic for harmonic in range(3, 33))
    infer("pretrained/bwe", save(tmp_path / "a.wav", tone[::6], 8000), "--output_dir", tmp_path / "out")
    result = load(tmp_path / "out/a.wav")[0][0]
    hertz, power = scipy.signal.welch(result, RATE, nperseg=9600)
    assert hertz[power[hertz < 180].argmax()] == pytest.approx(120, abs=5)
    assert level_db(result, 100, 260) > level_db(tone, 300, 400) - 10


def test_the_calls_preset_resumes_exactly(tmp_path):
    run = assert_resumes_exactly("bwe", tmp_path, "--preset calls", steps=4)
    assert all(row["loss_magnitude"] > 0 for row in rows(run, "loss"))


@pytest.mark.slow
def test_the_starter_gives_telephone_speech_its_treble_and_bass(real):
    errors = metrics.mean_scores(check_calls.measure("pretrained/bwe", audio_files(real / "speech48k/test")))
    assert abs(errors["treble on vowels"]) < 6
    assert abs(errors["treble on fricatives"]) < 8
    assert abs(errors["bass on vowels"]) < 10
