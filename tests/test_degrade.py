"""Each degradation against what it should do to a known signal."""

import numpy as np
import pytest
import scipy.signal
import torch
from support import arguments, band, hiss, save, snr
from torch.utils.data import default_collate

from common import data
from common.args import DataArgs
from common.audio import resample
from tasks import bwe, enhance
from tasks.degrade import effects, noises
from tasks.degrade.chain import Compose
from tasks.degrade.effects import Segment
from tasks.degrade.spectra import apply_to_one, to_waveform

RATE = 48000
SEGMENT = Segment(RATE, RATE)
WHITE = 10 * hiss(RATE)
ON_SPECTRA = (effects.Reverb, effects.Noise, effects.LowPass, effects.HighPass)


def applied(effect, signal=WHITE, seed=0, count=1):
    """The degraded signals and their targets, each (count, samples), and the batch of parameters."""
    compose = Compose(effect)
    rng = np.random.default_rng(seed)
    batch = default_collate([compose.draw(SEGMENT, rng) for _ in range(count)])
    waves = torch.from_numpy(signal).repeat(count, 1)
    if isinstance(effect, ON_SPECTRA):
        spectra = torch.fft.rfft(waves, norm="forward")
        degraded, target = (to_waveform(result, RATE) for result in compose.apply(spectra, spectra, batch, SEGMENT))
    else:
        degraded, target = compose.apply(waves, waves, batch, SEGMENT)
    params = {key.replace(f"{type(effect).__name__}0", "it"): value for key, value in batch.items()}
    return degraded.numpy(), target.numpy(), params


def clips_in(folder):
    items = data.find([str(folder)], "noise", DataArgs([str(folder)]), "train")
    return data.clips(data.cache_items(items, "Clips", RATE))


def test_only_the_examples_that_drew_an_effect_get_it():
    degraded, _, params = applied(effects.Clipping(p=0.5), count=12)
    is_changed = np.abs(degraded - WHITE).max(1) > 1e-3
    assert is_changed.tolist() == params["host_it_is_on"].tolist()
    assert 0 < is_changed.sum() < 12


@pytest.mark.parametrize("source", [noises.hiss, noises.hum, noises.clicks, noises.notes])
def test_every_noise_is_added_at_its_snr_and_stays_out_of_the_target(source):
    degraded, target, _ = applied(effects.Noise([(1, source)], snr=(7, 7)), count=3)
    assert snr(WHITE, target) > 90
    assert [snr(WHITE, row) for row in degraded] == pytest.approx([7] * 3, abs=0.1)


def test_noise_is_tilted_both_ways():
    degraded, _, _ = applied(effects.Noise([(1, noises.hiss)], snr=(0, 0)), 0 * WHITE, count=24)
    brightness = band(degraded, RATE, 8000, 9000).std(1) / band(degraded, RATE, 100, 1100).std(1)
    assert brightness.min() < 0.2 and brightness.max() > 1.5


def test_a_measured_room_starts_at_its_direct_sound_and_the_target_loses_its_echo(tmp_path):
    response = np.zeros(RATE)
    response[1000:1004] = 0.5
    response[1000 + 9600 : 1004 + 9600] = 0.4  # 0.2 s later
    save(tmp_path / "room.wav", response, RATE)
    impulse = np.zeros(RATE, np.float32)
    impulse[0] = 1
    degraded, target, _ = applied(effects.Reverb(clips_in(tmp_path)), impulse, count=8)
    assert np.abs(degraded).argmax(1).max() < 20  # so the speech stays aligned with its target
    assert np.square(degraded).sum(1) == pytest.approx(1, rel=1e-3)
    late_energy, late_target_energy = (np.square(x[:, 4800:]).sum(1) for x in (degraded, target))
    assert (late_energy > 0.05).sum() >= 4 and late_target_energy.max() < 1e-6


@pytest.mark.parametrize("undo", [False, True])
def test_a_high_pass_applies_to_the_target_unless_it_is_to_be_undone(undo):
    degraded, target, params = applied(effects.HighPass((300, 300), undo))
    gain = np.abs(np.fft.rfft(degraded[0]) / np.fft.rfft(WHITE))
    assert gain[[150, 300]] == pytest.approx([(1 + 4 ** params["it.order"].item()) ** -0.5, 0.5**0.5], abs=1e-3)
    assert snr(WHITE if undo else degraded, target) > 90


def test_a_low_pass_applies_to_the_target_too():
    degraded, target, _ = applied(effects.LowPass((4000, 4000)))
    assert band(degraded, RATE, 5000, RATE).std() < 1e-5
    assert snr(band(WHITE, RATE, 0, 3400), band(degraded, RATE, 0, 3400)) > 60
    assert snr(degraded, target) > 90


def test_level_changes_and_silences_are_in_the_target_too():
    ones = np.ones(RATE, np.float32)
    degraded, target, params = applied(effects.LevelChange(), ones, count=4)
    np.testing.assert_array_equal(degraded, target)
    np.testing.assert_allclose(degraded[:, 0], params["it.gains"][:, 0], rtol=1e-4)
    assert np.ptp(degraded, axis=1).min() > 0

    degraded, target, params = applied(effects.Silence(), ones, count=4)
    np.testing.assert_array_equal(degraded, target)
    assert (degraded < 0.011).sum(1).tolist() == (params["it.end"].clamp(max=RATE) - params["it.start"]).tolist()


def test_clipping_and_codecs_damage_only_the_input():
    clipped, target, _ = applied(effects.Clipping((0.5, 0.5)))
    limit = np.abs(WHITE).max() / 2
    np.testing.assert_allclose(clipped[0], WHITE.clip(-limit, limit), atol=1e-4)
    assert snr(WHITE, target) > 90
    # G.711 has an SNR of about 37 dB, and rounding in steps of half the RMS one of 10 log10(12 / 0.25) = 16.8 dB.
    assert snr(WHITE, applied(effects.MuLaw((8, 8)))[0]) == pytest.approx(37, abs=2)
    coded, target, _ = applied(effects.TransformCodec((0.5, 0.5)))
    assert snr(WHITE, coded) == pytest.approx(16.8 + 3, abs=1)  # overlapping frames average half of the error away
    assert snr(WHITE, target) > 90


def mixtures(speech, chain, samples, count):
    rngs = map(np.random.default_rng, range(count))
    return [apply_to_one(chain.apply, chain.draw(speech.train[0], rng, samples)) for rng in rngs]


def test_rumble_darkens_a_noise_and_leaves_its_level():
    white = {"sources": [(1, noises.hiss)], "snr": (0, 0), "tilt": (0, 0)}
    plain, _, _ = applied(effects.Noise(**white), 0 * WHITE, count=4)
    rumbling, _, _ = applied(effects.Noise(**white, rumble_db=(20, 20)), 0 * WHITE, count=4)
    assert rumbling.std(1) == pytest.approx(1, abs=0.05)
    assert band(rumbling, RATE, 8000, RATE).std() < 0.3 * band(plain, RATE, 8000, RATE).std()


@pytest.mark.parametrize(("clean_share", "expected_db"), [(0, 2), (1, 32)])
def test_mixtures_have_the_asked_snr_and_unit_rms(tmp_path, clean_share, expected_db):
    save(tmp_path / "speech/a.wav", hiss(64_000))
    save(tmp_path / "noise/a.wav", hiss(900, seed=1))
    flags = f"--dataset {tmp_path}/speech --noise_dataset {tmp_path}/noise --snr 2 2 --speed 0"
    speech, chain = enhance.load_data(arguments("enhance", "run", f"{flags} --clean_share {clean_share}"))
    for pair in mixtures(speech, chain, samples=16000, count=10):
        assert snr(pair["clean"], pair["noisy"]) == pytest.approx(expected_db, abs=0.3)
        assert np.square(pair["noisy"]).mean() == pytest.approx(1, abs=0.1)


@pytest.fixture
def ends_at_16_khz(tmp_path):
    return save(tmp_path / "speech/a.wav", resample(hiss(64_000), 32000, RATE), RATE, "PCM_16").parent


def test_speech_that_ends_at_16_khz_does_not_teach_that_all_above_is_noise(ends_at_16_khz):
    flags = f"--preset live --dataset {ends_at_16_khz} --noise_dataset demo --speed 0"
    speech, chain = enhance.load_data(arguments("enhance", "run", flags))
    chain.on_waves = chain.on_level = Compose()  # clipping and sudden changes of level do make treble
    pairs = mixtures(speech, chain, samples=9600, count=12)
    noise = np.stack([pair["noisy"] - pair["clean"] for pair in pairs])
    assert band(noise, RATE, 16500, RATE).std() < 1e-4 * band(noise, RATE, 8000, 15000).std()


def test_dividing_by_the_level_undoes_a_level_change_but_never_overshoots(ends_at_16_khz):
    flags = f"--preset live --dataset {ends_at_16_khz} --noise_dataset demo --clean_share 1"
    speech, chain = enhance.load_data(arguments("enhance", "run", flags))
    chain.overhang = 0
    pairs = mixtures(speech, chain, samples=24000, count=30)
    clean, level = (np.stack([pair[key] for pair in pairs]).reshape(30, 10, -1) for key in ("clean", "level"))
    assert clean.std(-1).min() < 0.1
    restored = (clean / level).std(-1)
    assert np.median(restored, 1) == pytest.approx(1, abs=0.25) and restored.max() < 1.2


def finished_pairs(folder, flags, count):
    args = arguments("bwe", "run", f"--dataset {folder} --speed 0 --eq_db 0 {flags}")
    item = data.load(args, "speech", RATE).train[0]
    drawn = (bwe.draw_example(item, np.random.default_rng(seed), args) for seed in range(count))
    return [apply_to_one(lambda params: bwe.make_pairs(params, args), params) for params in drawn]


def test_extension_learns_nothing_above_the_bandwidth_of_its_target(ends_at_16_khz):
    assert finished_pairs(ends_at_16_khz, "", 1)[0]["top"] == 16000


def test_calls_lose_their_bass_and_their_targets_keep_it(ends_at_16_khz):
    pairs = finished_pairs(ends_at_16_khz, "--preset calls --call_share 1", 30)
    signals = np.array([[pair[key] for pair in pairs] for key in ("narrow", "wide")])
    _, (narrow, wide) = scipy.signal.welch(signals, nperseg=1024)
    assert np.median(narrow[:, 2] / wide[:, 2]) < 0.1 and np.median(wide[:, 2] / wide[:, 20]) > 0.5  # at 94 Hz
    assert np.median(narrow[:, 20] / wide[:, 20]) == pytest.approx(1, abs=0.1)
    assert np.mean([pair["keep"] < 3800 for pair in pairs]) > 0.5
