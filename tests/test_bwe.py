import numpy as np
import pytest
import scipy.signal
import torch
import torchaudio
from accelerate import Accelerator
from processes import run_forked
from support import (
    arguments,
    assert_gradients_match,
    assert_resumes_exactly,
    assert_same,
    band,
    count,
    gradients,
    hiss,
    infer,
    load,
    parts,
    rows,
    save,
    score,
    snr,
    train,
    weights,
    words,
)

import train_bwe
from common import data, demo, gan
from common.audio import Sound, open_sound, resample, write
from models.discriminators import MultiPeriodDiscriminator, MultiScalePatchDiscriminator
from models.mdctgan import Mdct, MdctGAN, MdctGANConfig
from tasks import bwe
from tasks.bwe.inference import extend
from tasks.bwe.scoring import bandwidth_scores
from tasks.degrade.bandwidth import find_bandwidth
from tasks.degrade.spectra import apply_to_one
from tasks.loading import load_checkpoint

PAPER = "--preset paper --width 2 --fine_depth 1 --attention_blocks 1 --head_width 4 --critic_width 4"
EXTRAS = "--wave_critic 1 --stft_critic 1 --mdct_l1_weight 1"


def finished_pair(item, rng, args):
    return apply_to_one(lambda params: bwe.make_pairs(params, args), bwe.draw_example(item, rng, args))


@pytest.fixture(scope="module")
def extender(tmp_path_factory):
    return train(
        "bwe",
        tmp_path_factory.mktemp("extender"),
        "--max_steps 150 --batch_size 4 --learning_rate 1e-2 --max_eval_files 2",
    )


def speech(seconds=2):
    return demo.voice(np.random.default_rng(5), "alto", seconds).astype(np.float32)


def tiny_generator():
    return MdctGAN(MdctGANConfig(width=2, depth=1, fine_depth=1, attention_blocks=1, head_width=4))


def test_published_sizes():
    assert count(MdctGAN(MdctGANConfig())) == 103_799_633
    assert count(MultiScalePatchDiscriminator()) == 8_294_211
    assert count(MultiPeriodDiscriminator()) == 46_747_132
    maps = MultiScalePatchDiscriminator(4)(torch.zeros(1, 3, 128, 256))
    assert [member[-1].shape[2:] for member in maps] == [(19, 35), (11, 19), (7, 11)]


def test_mdct_against_its_formula():
    wave, n = hiss(32_512), np.arange(512)
    image = Mdct()(torch.from_numpy(wave)[None])[0]
    windowed = wave[512:1024] * scipy.signal.windows.kaiser_bessel_derived(512, 12 * np.pi)
    expected = np.cos(np.pi / 256 * (n + 128.5) * (n[:256, None] + 0.5)) @ windowed
    assert image.shape == (128, 256)
    np.testing.assert_allclose(image[3], np.arcsinh(1000 * expected) / (5 * np.log(10)), atol=1e-4)


@pytest.mark.parametrize("samples", [100, 40_000])
def test_the_generator_takes_any_length_and_shields_the_band_below_its_cut_off(samples):
    model, wave = tiny_generator(), torch.from_numpy(hiss(2, samples))
    change = (model(wave, torch.tensor([4000.0, 8000.0])) - model.mdct(wave)).abs().amax(1)
    assert (change > 1e-3).int().argmax(1).tolist() == [42, 85]


def test_gan_losses_against_their_formulas():
    real, fake = ([[torch.full((2, 3), value), torch.full((2, 1), value / 4)]] * 3 for value in (3.0, 1.0))
    assert gan.discriminator_loss(real, fake).item() == 3 * (0.25**2 + 0.25**2)
    assert gan.generator_loss(fake).item() == 3 * 0.75**2
    assert [gan.feature_loss(real, fake, scores).item() for scores in (False, True)] == [6, 7.5]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [(f"{PAPER} {EXTRAS} --gradient_accumulation_steps 2", 2), ("--mdct_critic 1 --critic_width 4", 4)],
)
def test_resume_restores_both_networks_and_their_moments(short_sets, tmp_path, flags, steps):
    run = assert_resumes_exactly("bwe", tmp_path, f"{flags} --dataset {short_sets / 'speech'}", steps)
    saved = parts(run)
    generator, critic = saved["optimizer"]["param_groups"]
    assert set(saved["optimizer"]["state"]) == {*generator["params"], *critic["params"]}
    assert len(critic["params"]) == len(saved["critic"]) > 0


FIXED_BATCH_NORM = """
import torch, train_bwe
torch.nn.BatchNorm2d.forward = lambda self, x: torch.nn.functional.batch_norm(
    x, self.running_mean, self.running_var, self.weight, self.bias
)
train_bwe.main(train_bwe.parse("bwe", train_bwe.PRESETS, None))
"""


@pytest.mark.slow
def test_two_processes_with_accumulation_match_one_with_the_larger_batch(tmp_path):
    (tmp_path / "fixed.py").write_text(FIXED_BATCH_NORM)
    flags = f"{PAPER} {EXTRAS} --betas 0 0.9 --max_steps 2 --learning_rate 1e-7"
    run_forked(
        tmp_path / "fixed.py",
        words("bwe", tmp_path / "two", f"{flags} --batch_size 1 --gradient_accumulation_steps 2"),
        2,
    )
    run_forked(tmp_path / "fixed.py", words("bwe", tmp_path / "one", f"{flags} --batch_size 4"))
    assert_gradients_match(tmp_path / "two", tmp_path / "one", 0.01)


def test_fp16_gives_the_gradients_of_fp32(tmp_path, monkeypatch):
    """With clipping, accumulation and a loss scale that doubles at every step, on a CPU scaler."""
    flags = f"{PAPER} --betas 0 0.9 --max_steps 2 --learning_rate 1e-7 --gradient_accumulation_steps 2 --clip_norm 1e4"
    flags += " --attention_blocks 0"  # at this width, they amplify rounding to as much as a wrong scale would give
    train("bwe", tmp_path / "fp32", flags)

    def start(args):
        torch.manual_seed(args.seed)
        accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=16, growth_interval=1)
        return accelerator

    monkeypatch.setattr(train_bwe.launch, "start", start)
    assert parts(train("bwe", tmp_path / "fp16", flags))["scaler"]["scale"] == 64
    assert_gradients_match(tmp_path / "fp16", tmp_path / "fp32", 0.2)
    assert not torch.equal(gradients(tmp_path / "fp16")[0], gradients(tmp_path / "fp32")[0])


def test_the_generators_loss_never_updates_the_critic(tmp_path):
    runs = (train("bwe", tmp_path / w, f"{PAPER} --betas 0 0.9 --max_steps 1 --mdct_critic {w}") for w in ("1", "8"))
    (generator, critic), (heavier_generator, same_critic) = map(gradients, runs)
    torch.testing.assert_close(heavier_generator, 8 * generator)
    assert_same(critic, same_critic)


def test_only_the_fine_path_learns_at_first(tmp_path):
    found = [weights(train("bwe", tmp_path, f"{PAPER} --fine_only_steps 2 --max_steps {steps}")) for steps in (1, 2, 3)]
    for name, changes in (("coarse.0.0.weight", [False, True]), ("fine_in.0.0.weight", [True, True])):
        assert [not torch.equal(found[step][name], found[step + 1][name]) for step in (0, 1)] == changes
    infer(tmp_path, save(tmp_path / "a.wav", hiss(2, 20_000)), "--output_dir", tmp_path / "out")
    assert load(tmp_path / "out" / "a.wav")[0].shape == (2, 60_000)


def test_the_rate_is_constant_and_then_falls_and_the_critic_warm_starts(tmp_path):
    first = train("bwe", tmp_path / "a", f"{PAPER} --max_steps 6 --log_every 1 --learning_rate 3e-4")
    assert [row["learning_rate"] for row in rows(first, "loss")] == pytest.approx([3e-4] * 4 + [2e-4, 1e-4])
    second = train("bwe", tmp_path / "b", f"{PAPER} --init_from {first} --max_steps 1 --learning_rate 1e-9 --seed 1")
    assert_same(parts(second)["critic"], parts(first)["critic"], atol=1e-7)


@pytest.mark.parametrize("rate", [8000, 16000, 32000])
def test_small_learns_every_rate(extender, tmp_path, rate):
    save(tmp_path / "set" / "a.wav", speech(), 48000)
    scores = score(extender, tmp_path / "set", tmp_path, "--input_rate", rate)
    assert scores["model"]["lsd"] < 0.5 * scores["baseline"]["lsd"]
    assert {"lsd", "lsd_high", "mse", "snr", "ssnr", "pesq"} <= set(scores["model"])


def test_the_low_band_is_kept_and_chunks_leave_no_seam(extender):
    model, _ = load_checkpoint(str(extender), "cpu")
    narrow = Sound.of(resample(speech(5), 48000, 16000), 16000)
    whole = extend(model, narrow, 8000).read()
    assert snr(band(narrow.to(48000, 1).read(), 48000, 0, 7000), band(whole, 48000, 0, 7000)) > 45
    model.chunk_seconds = 1.5
    chunked = extend(model, narrow, 8000).read()
    assert snr(band(whole, 48000, 8000, 24000), band(chunked, 48000, 8000, 24000)) > 20


def test_infer_finds_the_band_and_leaves_full_band_and_silence_alone(extender, tmp_path):
    telephone = resample(resample(speech(), 48000, 8000), 8000, 44100)
    save(tmp_path / "in" / "telephone.wav", telephone, 44100, "PCM_16")
    save(tmp_path / "in" / "full.wav", speech(), 48000)
    save(tmp_path / "in" / "pause.wav", np.pad(hiss(800), (0, 16000)))
    infer(extender, tmp_path / "in", "--output_dir", tmp_path / "out")
    infer(extender, tmp_path / "in", "--output_dir", tmp_path / "forced", "--input_rate", 16000)
    np.testing.assert_array_equal(load(tmp_path / "out" / "full.wav")[0][0], speech())
    assert snr(speech(), load(tmp_path / "forced" / "full.wav")[0]) < 40
    assert np.abs(load(tmp_path / "out" / "pause.wav")[0][0, 20_000:]).max() < 1e-6
    found, misled = (
        band(load(tmp_path / out / "telephone.wav")[0], 48000, 4500, 7000).std() for out in ("out", "forced")
    )
    assert found > 20 * misled


@pytest.fixture(params=["demo", pytest.param("real", marks=pytest.mark.slow)])
def full_band_files(request):
    if request.param == "demo":
        return [demo.folder("speech", "train") / name for name in ("bass/0.wav", "soprano/3.wav")]
    return sorted((request.getfixturevalue("real") / "speech48k" / "train").glob("p*/*"))[::8]


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 32000, 48000])
def test_bandwidth_of_speech_saved_at_a_higher_rate(full_band_files, tmp_path, rate):
    for path in full_band_files:
        wide = torch.from_numpy(load(path)[0])
        cheap = torchaudio.functional.resample(wide, 48000, rate).numpy()
        for kind, audio in (("wav16", resample(wide.numpy(), 48000, rate)), ("mp3" if rate < 32000 else "flac", cheap)):
            write([tmp_path / "saved"], Sound.of(resample(audio, rate, 48000), 48000), kind)
            found = find_bandwidth(open_sound(tmp_path / "saved"))
            assert found == pytest.approx(rate / 2, rel=0.05) if rate < 48000 else found > 18_000


def test_the_image_of_a_loud_hiss_is_not_taken_for_treble():
    sibilant = hiss(96_000) + 10 * band(hiss(96_000, seed=1), 48000, 6800, 7600)
    narrow = torchaudio.functional.resample(torch.from_numpy(sibilant).float(), 48000, 16000)
    assert find_bandwidth(Sound.of(torchaudio.functional.resample(narrow, 16000, 48000).numpy(), 48000)) == 8000


def test_training_inputs_vary_in_band_and_filter_but_keep_their_low_band(tmp_path, capsys):
    save(tmp_path / "wide.wav", hiss(96_000), 48000)
    save(tmp_path / "dull.wav", resample(hiss(32_000), 16000, 48000), 48000, "PCM_16")
    args = arguments("bwe", "run", f"--dataset {tmp_path} --speed 0 --eq_db 0")
    (item,) = data.load(args, "speech", 48000, check=bwe.reject_narrow_band).train
    assert "dull.wav: it has no treble to learn from: it ends at 8.0 kHz" in capsys.readouterr().out
    examples = [finished_pair(item, np.random.default_rng(seed), args) for seed in range(40)]
    keeps = [example["keep"] for example in examples]
    assert 3000 < min(keeps) < 4000 < 13_000 < max(keeps) < 16_000

    def kept(example, low, high):
        narrow, wide = (
            band(example[key], 48000, low * example["keep"], high * example["keep"]) for key in ("narrow", "wide")
        )
        return narrow.std() / wide.std()

    assert all(
        kept(example, 0, 0.9) == pytest.approx(1, abs=1e-3) and kept(example, 1.3, 9) < 1e-4 for example in examples
    )
    assert np.std([kept(example, 1, 1.1) for example in examples]) > 0.1
    args = arguments("bwe", "run", "--input_rate 12000")
    assert finished_pair(item, np.random.default_rng(0), args)["keep"] == pytest.approx(0.91 * 6000)


def test_lsd_against_closed_forms():
    wide = hiss(48_000)
    scores = bandwidth_scores(wide, 10 * wide, 48000, 16000)
    assert [scores[name] for name in ("lsd", "lsd_high", "lsd_mdctgan")] == pytest.approx([2, 2, 2], abs=1e-3)
    scores = bandwidth_scores(wide, wide + 9 * band(wide, 48000, 8000, 24001), 48000, 16000)
    assert (scores["lsd"], scores["lsd_high"]) == pytest.approx((2 * (2 / 3) ** 0.5, 2), abs=0.01)


def test_paper_infers_in_chunks_of_its_training_length(tmp_path):
    run = train("bwe", tmp_path, f"{PAPER} --max_steps 1 --segment_seconds 0.32")
    model, lengths = load_checkpoint(str(run), "cpu")[0], []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[-1]))
    extend(model, Sound.of(hiss(32000), 16000), 8000).read()
    assert set(lengths[:-1]) == {0.32 * 48000}
