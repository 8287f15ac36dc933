"""The network of train_vqvae.py's preset `small`, and what becomes of the one before it. The audio is synthetic."""

import math

import numpy as np
import pytest
import torch
from support import ROOT, arguments, assert_same, band, hiss, rows, train, weights

from common import demo
from common.audio import Sound, resample
from models import features
from models.pitched_units import POINTS, PitchedUnits, PitchedUnitsConfig, analyse, intonation
from models.retired import FsqUnits, fsq_losses
from tasks.vqvae.inference import active_mean_and_level, encode

RATE = 16000


def speech(seconds, name="alto"):
    return resample(demo.voice(np.random.default_rng(3), name, seconds).astype(np.float32), demo.RATE, RATE)


def tracked(wave):
    return features.pitch([0.1 * wave / wave.std()], np.arange(10, len(wave) // 160 - 10) / 100)


@pytest.fixture
def model():
    """Untrained, with its batch norm settled on speech, so that its units vary."""
    model = PitchedUnits(PitchedUnitsConfig(width=16, depth=1, speakers=("low", "high")))
    wave = speech(2)
    frames = analyse(wave / wave.std(), RATE)[None]
    for _ in range(40):
        model.quantise(frames)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(("seconds", "chunk_seconds"), [(1.5, 20), (4, 3)])
@pytest.mark.parametrize(("offset", "noise_rms"), [(0.01, 0), (0, 1e-5)])
def test_trailing_silence_leaves_the_units_alone(model, seconds, chunk_seconds, offset, noise_rms):
    model.chunk_seconds = chunk_seconds
    wave = speech(seconds) + offset
    silence = noise_rms * np.random.default_rng(0).standard_normal(2 * RATE)
    alone = encode(model, Sound.of(wave, RATE))
    followed = encode(model, Sound.of(np.concatenate([wave, silence]), RATE))
    assert (len(alone), len(followed)) == (50 * seconds, 50 * seconds + 100)
    assert len(set(alone)) > 15
    assert (followed[: len(alone)] == alone).mean() >= 0.9


def test_the_active_level_is_that_of_the_sound_between_the_pauses():
    tone = 0.2 * np.sin(2 * np.pi * 200 * np.arange(RATE) / RATE)
    with_pauses = np.concatenate([np.zeros(11 * RATE), tone + 0.05, tone / 100])
    assert active_mean_and_level(Sound.of(with_pauses, RATE)) == pytest.approx((0.05, 0.2 / 2**0.5), rel=1e-3)


@pytest.mark.parametrize(("speaker", "hertz"), [(0, 110), (1, 230)])
def test_the_decoder_speaks_its_intonation_at_the_speakers_pitch(model, speaker, hertz):
    model.mean_pitch.copy_(torch.tensor([110, 230]).log2())
    octaves = torch.linspace(-0.3, 0.3, 100)
    frames = torch.cat([torch.linspace(1, -4, POINTS).expand(100, -1), octaves[:, None], torch.ones(100, 1)], 1)
    model.predict_frames = lambda digits, speakers: frames[None]
    f0, voicing = tracked(model.decode(torch.zeros(1, 50, dtype=torch.long), speaker)[0].numpy())
    assert voicing.min() > 0.5
    np.testing.assert_allclose(f0, hertz * 2 ** octaves[10:-10].numpy(), rtol=0.02)


def test_unvoiced_frames_are_noise_at_the_envelopes_level(model):
    wave = model.synthesise(torch.zeros(1, 100, POINTS), torch.full((1, 100), 200.0), torch.zeros(1, 100))[0].numpy()
    assert wave.std() == pytest.approx(1, abs=0.05)
    assert abs(np.corrcoef(wave[80:], wave[:-80])[0, 1]) < 0.05  # one period of 200 Hz apart


def test_the_postfilter_deepens_a_formant_and_keeps_the_power(model):
    envelopes = (2 * torch.exp(-(((model.hertz - 1500) / 200) ** 2))).expand(1, 200, -1)
    plain, sharp = (
        model.synthesise(shape, torch.full((1, 200), 100.0), torch.ones(1, 200))[0].numpy()
        for shape in (envelopes, model.sharpened(envelopes))
    )
    assert sharp.std() == pytest.approx(plain.std(), rel=0.05)
    assert band(sharp, RATE, 2200, 3000).std() < 0.8 * band(plain, RATE, 2200, 3000).std()


def test_training_measures_each_speakers_pitch_and_fine_tuning_keeps_it(short_sets, tmp_path):
    run = train("vqvae", tmp_path / "run", f"--dataset {short_sets / 'speech'} --max_steps 1")
    assert weights(run)["mean_pitch"].exp2().tolist() == pytest.approx([220, 110], rel=0.02)
    flags = f"--dataset {ROOT / 'tests/fixtures/input.wav'} --init_from {run} --max_steps 1"
    tuned_pitches = weights(train("vqvae", tmp_path / "tuned", flags))["mean_pitch"]
    assert len(tuned_pitches) == 3
    assert_same(tuned_pitches[:2], weights(run)["mean_pitch"])


@pytest.mark.parametrize("model", ["", f"--init_from {ROOT / 'tests/fixtures/fsq_units'} --width 4 --batch_size 1"])
def test_the_shortest_segment_logs_finite_losses(short_sets, tmp_path, model):
    flags = f"{model} --dataset {short_sets / 'speech'} --segment_seconds 0.04 --valid_seconds 0.02"
    logged = rows(train("vqvae", tmp_path, f"{flags} --max_steps 8 --log_every 1"))
    assert len(logged) == 9 + bool(model)  # a fine-tune is validated at the start too
    assert all(value is not None and math.isfinite(value) for row in logged for value in row.values())


@pytest.mark.parametrize("flags", ["", "--preset small"])
def test_a_model_of_the_first_release_is_fine_tuned_with_its_own_loss(flags):
    args = arguments("vqvae", "run", f"--init_from {ROOT / 'tests/fixtures/fsq_units'} {flags}")
    assert (args.network, args.objective, args.model.levels) == (FsqUnits, fsq_losses, (5, 5, 5, 4))


def test_speech_with_no_voiced_frame_has_a_flat_intonation():
    frames = analyse(hiss(8000).astype(np.float32), 16000)[None]
    frames[..., -1] = 0
    assert not intonation(frames).any()
