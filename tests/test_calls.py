"""Bandwidth extension of calls: missing bass, and a bandwidth that changes with time or channel."""

import io

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch
from support import band, hiss, infer, load, power_spectrum, rows, save, snr

from common import demo, metrics
from common.audio import Sound, open_sound, pad_or_trim, resample
from common.data import audio_files
from models.extender import Extender, ExtenderConfig, log_spectrogram
from tasks.bwe.mixed import lower_bandwidths
from tasks.degrade.bandwidth import find_bandwidth

RATE = 48000


@pytest.fixture(scope="module")
def voice():
    """Three seconds of synthetic speech."""
    return demo.voice(np.random.default_rng(5), "bass", 3).astype(np.float32)


def through(audio, rate):
    return resample(resample(audio, RATE, rate), rate, RATE)


def extended(audio, folder, rate=RATE):
    infer("pretrained/bwe", save(folder / "a.wav", audio, rate), "--output_dir", folder / "out")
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


def test_each_channel_is_extended_from_its_own_bandwidth(voice, tmp_path):
    narrow = through(voice, 8000)
    host, caller = extended(np.stack([voice, narrow]), tmp_path)
    np.testing.assert_allclose(host, voice, atol=1e-6)
    alone = extended(narrow, tmp_path)[0]
    assert level_db(caller, 4500, 16000) == pytest.approx(level_db(alone, 4500, 16000), abs=1)


@pytest.mark.parametrize("drift", [0, 0.02])
def test_an_offset_makes_no_difference(voice, tmp_path, drift):
    call = resample(voice, RATE, 8000)
    expected = extended(call, tmp_path, 8000)[0]
    offsets = np.array([[0.05], [-0.2]]) + np.linspace(0, drift, len(call))
    for found in extended(call + offsets, tmp_path, 8000):
        assert snr(expected, found) > 30
        assert level_db(found, 4500, 16000) == pytest.approx(level_db(expected, 4500, 16000), abs=0.2)


def interpolated(audio, low_rate, rate, repeat):
    places = np.arange(len(audio) * rate // low_rate) * low_rate / rate
    return np.interp(np.floor(places) if repeat else places, np.arange(len(audio)), audio)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize(("low_rate", "rate"), [(8000, 16000), (8000, 44100), (16000, 48000)])
def test_upsampling_without_a_filter_makes_no_difference(voice, tmp_path, low_rate, rate, repeat):
    call = resample(voice, RATE, low_rate)
    expected = extended(call, tmp_path, low_rate)[0]
    found = extended(interpolated(call, low_rate, rate, repeat), tmp_path, rate)[0]
    for edges in low_rate * np.array([(0.35, 0.45), (0.5, 0.85), (0.85, 1.15)]):  # the droop, and the images
        assert level_db(found, *edges) == pytest.approx(level_db(expected, *edges), abs=1.5)


def test_an_unfiltered_caller_with_an_offset_is_extended_and_the_host_is_left_alone(voice, tmp_path):
    call = resample(voice, RATE, 8000)
    host, caller = extended(np.stack([voice, interpolated(call, 8000, RATE, repeat=True) + 0.05]), tmp_path)
    np.testing.assert_allclose(host, voice, atol=1e-6)
    alone = extended(call, tmp_path, 8000)[0]
    assert level_db(caller, 4500, 16000) == pytest.approx(level_db(alone, 4500, 16000), abs=1.5)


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


@pytest.mark.parametrize(("treble", "keep", "gain_db"), [(0, 3640, 6), (-3, 3640, 0), (0, 7280, 0)])
def test_only_an_s_from_a_telephones_band_is_lifted_and_by_no_whistle(monkeypatch, treble, keep, gain_db):
    narrow = torch.tensor(band(hiss(RATE), RATE, 0, keep), dtype=torch.float32)[None, None]
    results = []
    for sibilant_db in (0, 6):
        model = Extender(ExtenderConfig(width=8, depth=1, sibilant_db=sibilant_db))
        level = log_spectrogram(narrow[0])
        level[..., model.hertz >= keep] = level[..., model.hertz < keep].mean() + treble
        monkeypatch.setattr(model, "levels", lambda narrow, keep, level=level: level)
        results.append(model.infer(narrow, keep)[0, 0].numpy())
    plain, lifted = results
    for low, expected in [(2000, 0), *((low, gain_db) for low in range(4000, 8000, 500)), (15_000, 0)]:
        assert level_db(lifted, low, low + 500) - level_db(plain, low, low + 500) == pytest.approx(expected, abs=0.5)


def test_the_calls_preset_has_the_magnitude_loss(preset_run):
    assert min(row["loss_magnitude"] for row in rows(preset_run("bwe", "calls"), "loss")) > 0


def g711_call(speech):
    band_pass = scipy.signal.butter(4, [300, 3400], "bandpass", fs=RATE, output="sos")
    narrow = resample(scipy.signal.sosfiltfilt(band_pass, speech), RATE, 8000)
    file = io.BytesIO()
    soundfile.write(file, narrow, 8000, "ULAW", format="WAV")
    return open_sound(file.getvalue())


def band_energies(audio):
    """Each frame's energy in the bass, the telephone band and the treble."""
    power = power_spectrum(audio, np.hanning(2048))
    hertz = np.fft.rfftfreq(2048, 1 / RATE)
    bands = {"bass": (60, 250), "middle": (300, 3400), "treble": (4000, 12000)}
    return {name: power[:, (hertz >= low) & (hertz < high)].sum(1) for name, (low, high) in bands.items()}


def band_errors(speech, restored):
    """Fricatives are the frames with more treble than middle, and vowels the loud ones with 20 dB less."""
    true = band_energies(speech)
    found = band_energies(pad_or_trim(restored, len(speech)))
    total = sum(true.values(), np.zeros(1))
    vowels = (total > total.max() / 100) & (true["treble"] < true["middle"] / 100)
    fricatives = (total > total.max() / 10_000) & (true["treble"] > true["middle"])

    def error_db(band, frames):
        return 10 * np.log10(found[band][frames].sum() / true[band][frames].sum()) if frames.any() else np.nan

    return {
        "treble on vowels": error_db("treble", vowels),
        "treble on fricatives": error_db("treble", fricatives),
        "bass on vowels": error_db("bass", vowels),
    }


@pytest.mark.slow
def test_the_starter_gives_telephone_speech_its_treble_and_bass(real, tmp_path):
    """The model's card gives the figures that this prints."""
    originals = [open_sound(file).to(RATE, 1).read()[0] for file in audio_files(real / "speech48k/test")]
    for number, speech in enumerate(originals):
        save(tmp_path / f"calls/{number}.wav", g711_call(speech).read(), 8000)
    infer("pretrained/bwe", tmp_path / "calls", "--output_dir", tmp_path / "out")
    results = [load(tmp_path / f"out/{number}.wav")[0][0] for number in range(len(originals))]
    errors = metrics.mean_scores(list(map(band_errors, originals, results)))
    print(errors)
    assert abs(errors["treble on vowels"]) < 6
    assert abs(errors["treble on fricatives"]) < 4
    assert abs(errors["bass on vowels"]) < 10
