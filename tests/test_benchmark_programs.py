"""The programs in benchmarks/ that stand behind docs/results.md, on a little synthetic audio."""

import importlib
import re
import shlex

import numpy as np
import pytest
import soundfile
from support import ENCODER, ROOT, TINY, hiss, load, save, snr

from benchmarks import check_length, check_starters, check_startup, fit_sets
from common import demo
from common.audio import resample
from common.errors import UserError


def voice(seconds, rate=16000, name="alto", seed=0):
    return resample(demo.voice(np.random.default_rng(seed), name, seconds), demo.RATE, rate)


def tone(hertz, seconds=1):
    return (0.1 * np.sin(2 * np.pi * hertz * np.arange(seconds * 16000) / 16000)).astype(np.float32)


def import_program(name, *packages):
    for package in packages:
        pytest.importorskip(package, reason="pip install -r benchmarks/requirements.txt")
    return importlib.import_module(f"benchmarks.{name}")


def test_fit_sets_mixes_at_10_db_and_cuts_two_seconds(tmp_path):
    data = tmp_path / "data"
    out = tmp_path / "out"
    with pytest.raises(UserError, match="describes the corpus"):
        fit_sets.main([str(data), str(out)])

    for speaker, noise_kind in fit_sets.NOISE_OF_SPEAKER.items():
        save(data / f"speech16k/train/{speaker}/1.flac", hiss(40000), subtype="PCM_16")
        save(data / f"noise/{noise_kind}_1.wav", hiss(3 * 44100, seed=1), 44100)
    stem = save(data / fit_sets.SONG / "bass.flac", hiss(2, 33 * 44100), 44100, "PCM_16")
    fit_sets.main([str(data), str(out)])

    for speaker in fit_sets.NOISE_OF_SPEAKER:
        clean, rate = load(out / f"pairs/clean/{speaker}.wav")
        noisy, _ = load(out / f"pairs/noisy/{speaker}.wav")
        assert clean.shape == (1, 2 * rate)
        assert snr(clean, noisy) == pytest.approx(10, abs=0.01)
    np.testing.assert_array_equal(load(out / "excerpt/song/bass.wav")[0], load(stem)[0][:, 30 * 44100 : 32 * 44100])


def test_check_starters_writes_its_sets_and_scores_each_stage(tmp_path, capsys):
    data = tmp_path / "data"
    sets = tmp_path / "sets"
    save(data / "voicebank/clean/1.wav", voice(0.5))
    save(data / "speech48k/test/alto/1.wav", voice(1, 48000), 48000)
    (data / "noise").mkdir()
    soundfile.write(data / check_starters.RAIN, hiss(16000), 16000)
    for split in ("train", "test"):
        save(data / f"speech16k/{split}/alto/1.wav", voice(0.5))
        for seed, stem in enumerate(("bass", "drums", "other")):
            save(data / f"music/{split}/song/{stem}.wav", hiss(4000, seed=seed))
    check_starters.main([str(data), str(sets), "--picture", str(tmp_path / "picture.png")])

    assert (sets / "clean/noisy/1.wav").read_bytes() == (sets / "clean/clean/1.wav").read_bytes()
    clean, _ = load(sets / "music/test/clean/0.wav")
    noisy, _ = load(sets / "music/test/noisy/0.wav")
    assert snr(clean, noisy) == pytest.approx(5, abs=0.05)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    noisy_lsd, _, extended_lsd = map(float, re.findall(r"LSD ([\d.]+), over 1 files", capsys.readouterr().out))
    assert extended_lsd < noisy_lsd


@pytest.mark.slow
def test_check_length_repeats_the_recording_and_passes_flags_on(tmp_path, capfd):
    recording = save(tmp_path / "short.wav", hiss(7000))
    check_length.main(
        [str(ROOT / "tests/fixtures/fsq_units"), str(recording), "--minutes", "0.05", "--speaker", "alto"]
    )
    assert re.search(r"0.05 min: status 0, \d{3,4} MiB, \d+ s, output seconds \[3.0\]", capfd.readouterr().out)


@pytest.mark.slow
def test_check_startup_trains_on_its_noise_with_a_cache_of_its_own(tmp_path):
    dataset = tmp_path / "set"
    check_startup.write_dataset(dataset, "enhance", files=4, seconds=0.5)
    assert [soundfile.info(path).duration for path in dataset.rglob("*.wav")] == [0.5] * 4

    flags = shlex.split(f"{TINY['enhance']} --max_steps 2 --num_threads 1 --report false")
    result = check_startup.measure_training("enhance", dataset, tmp_path / "run", tmp_path / "cache", flags)
    status, seconds, mib = map(float, re.findall(r"[\d.]+", result))
    assert status == 0 and seconds > 0 and mib > 100
    assert any((tmp_path / "cache").iterdir())


def test_compare_layers_finds_no_loss_between_identical_speakers(tmp_path, capsys):
    compare_layers = import_program("compare_layers", "librosa")
    for sentence in range(compare_layers.TRAIN_SENTENCES + 1):
        audio = hiss(3200, seed=sentence)
        for speaker in compare_layers.SPEAKERS:
            save(tmp_path / f"speech16k/train/{speaker}/{speaker}_{sentence}.flac", audio, subtype="PCM_16")
    compare_layers.main([str(tmp_path), str(ENCODER)])
    errors = re.findall(r"same voice ([\d.]+) dB, converted ([\d.]+) dB", capsys.readouterr().out)
    assert errors and all(same_voice == converted for same_voice, converted in errors)


def test_check_singing_counts_frames_within_50_cents_of_the_transposed_f0():
    check_singing = import_program("check_singing", "librosa", "resemblyzer")
    source = tone(220)
    fourth_above = tone(220 * 2 ** (5 / 12))
    assert check_singing.f0_accuracy(source, fourth_above, semitones=5) > 0.9
    assert check_singing.f0_accuracy(source, fourth_above) == 0
    assert check_singing.f0_accuracy(source, np.zeros_like(source)) == 0
