"""--then and --loudness. The audio is synthetic."""

import numpy as np
import pytest
import torch
import torchaudio
from support import ROOT, hiss, infer, load, save

from common import demo
from common.audio import Sound, resample
from common.errors import UserError
from models.extender import Extender
from models.live import LiveEnhancer
from tasks.loudness import integrated_loudness

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def call(tmp_path):
    speech = resample(demo.voice(np.random.default_rng(0), "alto", 1.5), demo.RATE, 16000)
    return save(tmp_path / "call.wav", speech + 0.1 * hiss(len(speech)))


def test_a_chain_gives_what_two_commands_give_and_each_flag_finds_its_model(call, tmp_path):
    infer("pretrained/enhance", call, "--output_dir", tmp_path / "clean", "--strength", 0.8)
    infer("pretrained/bwe", tmp_path / "clean", "--output_dir", tmp_path / "wide", "--input_rate", 12000)
    flags = ["--then", "pretrained/bwe", "--strength", 0.8, "--input_rate", 12000]
    infer("pretrained/enhance", call, "--output_dir", tmp_path / "both", *flags)
    (chained, rate), (expected, _) = load(tmp_path / "both/call.wav"), load(tmp_path / "wide/call.wav")
    assert rate == 48000
    np.testing.assert_allclose(chained, expected, atol=1e-4)


def test_each_model_runs_once_even_if_the_result_is_measured_and_written_several_times(call, tmp_path, monkeypatch):
    seconds = {"step": 0, "infer": 0}

    def counted(network, name, rate):
        method = getattr(network, name)

        def wrapper(self, wave, *args, **options):
            seconds[name] += wave.shape[-1] / rate
            return method(self, wave, *args, **options)

        monkeypatch.setattr(network, name, wrapper)

    counted(LiveEnhancer, "step", 16000)
    counted(Extender, "infer", 48000)
    flags = ["--then", "pretrained/bwe", "--loudness", -12, "--format", "flac"]
    infer("pretrained/enhance", call, "--output_dir", tmp_path / "out", *flags)
    assert seconds == pytest.approx({"step": 1.5, "infer": 1.5}, abs=0.06)


def test_units_may_end_or_begin_a_chain(call, tmp_path):
    infer("pretrained/enhance", call, "--output_dir", tmp_path / "units", "--then", FIXTURES / "fsq_units", "--units")
    assert len((tmp_path / "units/call.txt").read_text().split()) == 75
    flags = ["--speaker", "alto", "--then", "pretrained/bwe"]
    infer(FIXTURES / "fsq_units", tmp_path / "units/call.txt", "--output_dir", tmp_path / "out", *flags)
    samples, rate = load(tmp_path / "out/call.wav")
    assert (rate, samples.shape) == (48000, (1, 72000))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([FIXTURES / "run_separate/run", "--then", "pretrained/enhance"], "put that model last"),
        ([FIXTURES / "run_separate/run", "--loudness", -16], "does not apply to stems"),
        (["pretrained/enhance", "--loudness", 16], "from -60 to 0"),
        (["pretrained/bwe", "--strength", 0.5], "--strength does not apply to a model for bwe"),
        (["pretrained/enhance", "--then", "pretrained/bwe", "--shifts", 2], "a model for enhance or bwe"),
        (["pretrained/enhance", "--then", "absent"], "no model at absent"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_output(call, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        infer(words[0], call, "--output_dir", tmp_path / "out", *words[1:])
    assert not (tmp_path / "out").exists()


def test_the_meter_reads_the_standards_test_tone():
    tone = np.sin(2 * np.pi * 997 * np.arange(96000) / 48000)
    assert integrated_loudness(Sound.of(tone, 48000)) == pytest.approx(-3.01, abs=0.05)
    slow_tone = np.sin(2 * np.pi * 400 * np.arange(2000) / 1000)
    assert integrated_loudness(Sound.of(slow_tone, 1000)) == pytest.approx(-3.7, abs=0.2)  # no weighting at 400 Hz


@pytest.mark.parametrize(("channels", "rate", "gain"), [(1, 48000, 1), (2, 44100, 1e-4)])
def test_the_result_has_the_loudness_asked_for(tmp_path, channels, rate, gain):
    audio = gain * hiss(channels, 3 * rate) * (np.arange(3 * rate) < 2 * rate)  # the pause must not count
    source = save(tmp_path / "a.wav", audio, rate)
    infer("pretrained/enhance", source, "--output_dir", tmp_path / "out", "--strength", 0, "--loudness", -23)
    result = torch.from_numpy(load(tmp_path / "out/a.wav")[0])
    assert torchaudio.functional.loudness(result, rate).item() == pytest.approx(-23, abs=0.2)


@pytest.mark.parametrize("audio", [np.zeros(16000), hiss(1600)], ids=["silent", "short"])
def test_what_has_no_loudness_is_left_as_it_is(tmp_path, capsys, audio):
    source = save(tmp_path / "a.wav", audio)
    infer("pretrained/enhance", source, "--output_dir", tmp_path / "out", "--strength", 0, "--loudness", -23)
    assert "leaves this result as it is" in capsys.readouterr().err
    np.testing.assert_array_equal(load(tmp_path / "out/a.wav")[0][0], audio)
