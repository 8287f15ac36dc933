"""The programs in benchmarks/ that stand behind docs/results.md, on a little synthetic audio."""

import re

import numpy as np
import pytest
import soundfile
from support import ROOT, hiss, load, save, snr

from benchmarks import check_length, check_starters, restoration_set
from common import demo
from common.audio import resample


def voice(seconds, rate=16000, name="alto", seed=0):
    return resample(demo.voice(np.random.default_rng(seed), name, seconds), demo.RATE, rate)


def test_check_starters_draws_its_picture_and_scores_each_stage(tmp_path, capsys):
    data = tmp_path / "data"
    save(data / "speech48k/test/alto/1.wav", voice(1, 48000), 48000)
    (data / "noise").mkdir()
    soundfile.write(data / check_starters.RAIN, hiss(16000), 16000)
    check_starters.main([str(data), "--picture", str(tmp_path / "picture.png")])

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


def test_the_restoration_set_has_twelve_conditions_at_their_noise_levels(tmp_path):
    data = tmp_path / "data"
    for number in range(4):
        save(data / f"speech48k/test/alto/{number}.wav", voice(1, 48000, seed=number), 48000)
    for name in ("city", "train", "crowd", "stream", "ceramic", "fireplace", "walk", "compressor"):
        save(data / f"ambience/test/{name}.wav", hiss(48000), 48000)
    for room in restoration_set.ROOMS:
        save(data / f"rooms/test/{room}.flac", [0, 0.5, 0, 0.1], 48000, "PCM_16")
    for stem in ("drums", "bass", "other"):
        save(data / f"music/test/Lithium/{stem}.flac", hiss(40 * 8000), 8000, "PCM_16")
    restoration_set.main(data, tmp_path / "set")

    assert len(list(tmp_path.glob("set/noisy/*.wav"))) == len(list(tmp_path.glob("set/clean/*.wav"))) == 48
    for name, expected in {"hiss_0": 15, "street_1": 5, "music_3": 10}.items():
        clean, noisy = (load(tmp_path / "set" / role / f"{name}.wav")[0] for role in ("clean", "noisy"))
        assert clean.shape == (1, 480_000)
        assert snr(clean, noisy) == pytest.approx(expected, abs=0.1)
