"""Details in which the `paper` presets follow their published recipes."""

import importlib
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import LAYOUT_OF, hiss, load, reset_accelerate, rows, save, score, train, train_preset
from torchaudio.functional import resample

import train_bwe
import train_enhance
import train_separate
import train_svc
from common import checkpoint, data, gan, launch
from common.audio import Sound
from common.errors import UserError
from common.flags import parse
from models import layers, mdctgan
from models.dbaiat import DBAIAT, DBAIATConfig
from models.hdemucs import HybridDemucs, HybridDemucsConfig
from models.sovits_parts import Attention, Decoder
from tasks import bwe, enhance, svc
from tasks.bwe.data import sinc_downsample
from tasks.separate.solver import svd_penalty

TINY_MDCTGAN = "--width 2 --depth 1 --fine_depth 1 --attention_blocks 1 --head_width 4"


def paper_flags(task, folder, flags=""):
    presets = importlib.import_module(f"train_{task}").PRESETS
    return parse(task, presets, None, f"--dataset demo --preset paper --output_dir {folder} {flags}".split())


def store_run(folder, **flags):
    """Just enough of a run for its recorded flags to be read."""
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/step_000000002.pt").touch()
    (folder / "run.json").write_text(json.dumps({"flags": {"preset": "paper", **flags}}))


def test_dbaiat_trains_for_the_published_epochs_and_infers_in_long_chunks(tmp_path):
    args = paper_flags("enhance", tmp_path)
    batch = args.batch_size * args.gradient_accumulation_steps
    epoch_steps = (11_572 - 872) / batch  # VoiceBank's training pairs, without two validation speakers
    assert (batch, args.eval_every, args.max_steps) == (4, epoch_steps, 80 * epoch_steps)
    assert DBAIAT(args.model).chunk_seconds == 10
    assert DBAIAT(DBAIATConfig(width=4, depth=1)).chunk_seconds == 4  # as for a stored model


def test_a_dbaiat_run_of_an_earlier_release_keeps_its_rules(tmp_path):
    store_run(tmp_path, gradient_accumulation_steps=1)
    args = paper_flags("enhance", tmp_path)
    assert (args.gradient_accumulation_steps, args.auto_bf16, args.patience_from_previous) == (1, True, False)
    assert DBAIAT(args.model).chunk_seconds == 4


@pytest.mark.parametrize("layer", [torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d])
def test_the_svd_penalty_gives_a_transposed_convolution_a_row_for_each_output(layer):
    convolution = layer(12, 3, 4)
    rows_of_outputs = torch.stack([convolution.weight[:, output].flatten() for output in range(3)])
    expected = torch.linalg.svdvals(rows_of_outputs)[0] ** 2
    torch.testing.assert_close(svd_penalty(convolution, "exact", 0, convolutions_only=True), expected)


def test_hybrid_demucs_residual_scales_start_at_a_thousandth():
    weights = HybridDemucs(HybridDemucsConfig(width=4)).state_dict()
    scales = torch.cat([tensor for key, tensor in weights.items() if key.endswith(".scale")])
    assert scales.unique().tolist() == pytest.approx([1e-3])


def test_the_real_and_fake_losses_against_their_formula():
    on_real = [[torch.full((2, 5), 0.75)]] * 3
    on_fake = [[torch.full((2, 5), 0.5)]] * 3
    assert gan.real_and_fake_losses(on_real, on_fake).tolist() == [3 * 0.25**2, 3 * 0.5**2]


@pytest.mark.parametrize("task", ["bwe"])
def test_gan_scripts_log_both_discriminator_losses_and_let_cudnn_benchmark(task, short_sets, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    run = train_preset(task, "paper", tmp_path, f"--dataset {short_sets / LAYOUT_OF[task]} --max_steps 1")
    (row,) = rows(run, "loss_discriminator")
    assert row["loss_discriminator_real"] + row["loss_discriminator_fake"] == pytest.approx(row["loss_discriminator"])
    assert (
        row["loss_discriminator_real"] > row["loss_discriminator_fake"] > 0
    )  # new discriminators answer about 0 to everything
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("width", "conditions"), [(64, 66), (128, 10)])
def test_a_narrow_singing_decoder_has_the_gradients_of_fp32_under_bf16(width, conditions):
    decoder = Decoder(8, width, conditions)
    inputs = torch.randn(2, 8, 4), torch.randn(2, conditions, 4 * 512), torch.randn(2, 8, 1)
    gradients = []
    for bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = decoder(*inputs).square().sum()
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, decoder.parameters())]))
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.parametrize("script", [train_enhance, train_separate, train_svc])
def test_paper_alone_trains_in_fp32_where_its_authors_did(script):
    assert [name for name, preset in script.PRESETS.items() if not preset.auto_bf16] == ["paper"]


@pytest.mark.parametrize(("chosen", "expected"), [(None, "no"), ("bf16", "bf16")])
def test_the_launchers_precision_beats_a_presets_fp32(tmp_path, monkeypatch, chosen, expected):
    monkeypatch.setattr(launch, "has_bf16", lambda device: True)
    monkeypatch.setattr(launch, "launcher_precision", lambda: chosen)
    reset_accelerate()
    args = replace(train_enhance.PRESETS["paper"], output_dir=tmp_path, num_threads=1)
    assert launch.start(args).mixed_precision == expected
    reset_accelerate()


def test_dbaiat_halves_and_stops_only_after_successively_worse_epochs(short_sets, tmp_path, monkeypatch):
    errors = iter([1, 3, 2, 3, 2, 3, 2, 3, 4, 5, 6, 7, 0])

    def validate(run, *_):
        scores = {"loss": next(errors)}
        run.keep_best(scores, {}, by="loss", lowest=True)
        return scores

    monkeypatch.setattr(train_enhance, "validate", validate)
    flags = f"--dataset {short_sets / 'pairs'} --max_steps 20 --eval_every 1 --log_every 1 --keep_snapshots 0"
    run = train_preset("enhance", "paper", tmp_path, flags)
    assert [row["learning_rate"] for row in rows(run, "loss")] == [5e-4] * 10 + [2.5e-4] * 2


def test_the_authors_patience_lets_a_noisy_rising_curve_run_its_eighty_epochs():
    curves = 3.3 - 0.6 * np.exp(-np.arange(80) / 15) + np.random.default_rng(0).normal(0, 0.02, (500, 80))

    def completes(curve, from_previous):
        plateau = enhance.Plateau()
        for pesq in curve:
            plateau.update(-pesq, 3, from_previous)
            if plateau.stale >= 5:
                return False
        return True

    assert np.mean([completes(curve, from_previous=True) for curve in curves]) > 0.9
    assert np.mean([completes(curve, from_previous=False) for curve in curves]) < 0.1


def test_dbaiat_starts_from_the_authors_initialisation():
    model = DBAIAT(DBAIATConfig(depth=1))
    ours, theirs = model.blocks[0].time, torch.nn.MultiheadAttention(64, 4)
    assert ours.qkv.weight.std().item() == pytest.approx(theirs.in_proj_weight.std().item(), rel=0.03)
    assert not ours.qkv.bias.any() and not ours.mix.bias.any()
    assert len(model.gates.unique()) == 6 and model.gates.abs().max() < 1


@pytest.mark.parametrize("causal", [False, True])
def test_the_singing_attention_starts_from_xavier_weights_and_if_causal_with_keys_like_queries(causal):
    projection = Attention(192, causal, dropout=0).inputs
    assert [part.std().item() for part in projection.weight.chunk(3)] == pytest.approx([192**-0.5] * 3, rel=0.02)
    query, key, _ = projection(torch.randn(5, 192)).chunk(3, -1)
    assert torch.allclose(query, key, atol=1e-5) == causal


def test_mdctgans_batch_norms_all_start_near_one(tmp_path):
    model = mdctgan.MdctGAN(paper_flags("bwe", tmp_path, TINY_MDCTGAN).model)
    scales = torch.cat([norm.weight for norm in model.modules() if isinstance(norm, torch.nn.BatchNorm2d)])
    assert (scales.mean().item(), scales.std().item()) == pytest.approx((1, 0.02), abs=0.01)


@pytest.mark.parametrize("is_stored", [False, True])
def test_mdctgan_suppresses_its_low_band_in_training_only_in_a_stored_run(tmp_path, is_stored):
    if is_stored:
        store_run(tmp_path, mdct_critic=1.0)
    args = paper_flags("bwe", tmp_path, TINY_MDCTGAN)
    model, wave = mdctgan.MdctGAN(args.model), torch.from_numpy(hiss(1, 8192))
    _, fake = train_bwe.mdct_losses(model, {"narrow": wave, "wide": wave, "keep": torch.tensor([8000.0])}, args)
    change = (fake.mdct - model.mdct(wave)).abs().amax((0, 1))
    assert (change > 1e-3).tolist() == [not is_stored] * 85 + [True] * 171
    assert (args.model.resampler, args.resample_valid) == (("soxr", False) if is_stored else ("torchaudio", True))


def test_mdctgan_for_many_input_rates_names_the_resampler_that_takes_them(tmp_path):
    with pytest.raises(UserError, match="--resampler soxr"):
        checkpoint.build(mdctgan.MdctGAN, paper_flags("bwe", tmp_path, "--input_rate 0").model)


@pytest.mark.parametrize(("rate", "samples"), [(16000, 150_001), (11025, 96_000), (8000, 100)])
def test_downsampling_a_stream_equals_one_call_of_torchaudio(rate, samples):
    wave = hiss(1, samples)
    expected = resample(torch.from_numpy(wave), 48000, rate).numpy()[:, : round(samples * rate / 48000)]
    np.testing.assert_allclose(sinc_downsample(Sound.of(wave, 48000), rate).read(), expected, atol=1e-6)


def test_mdctgan_is_validated_and_scored_on_the_inputs_that_it_trains_on(preset_run, tmp_path, monkeypatch):
    run = preset_run("bwe", "paper")
    wide = torch.from_numpy(load(save(tmp_path / "set/a.wav", hiss(14_400), 48000))[0])
    expected = resample(resample(wide, 48000, 16000), 16000, 48000)

    args = paper_flags("bwe", tmp_path / "new")
    items = data.cache_items(data.find([str(tmp_path / "set")], "speech", args, "train"), "Data", 48000)
    ((narrow, _),) = bwe.validation_pairs(items, args)
    torch.testing.assert_close(resample(torch.from_numpy(narrow.read()), 16000, 48000), expected, atol=1e-3, rtol=0)

    inputs = []
    monkeypatch.setattr(mdctgan.MdctGAN, "infer", lambda model, wave, keep: inputs.append(wave[0]) or wave)
    score(run, tmp_path / "set", tmp_path)
    torch.testing.assert_close(inputs[0], expected[:, : inputs[0].shape[1]], atol=5e-3, rtol=0)


def test_tf32_cannot_put_noise_into_the_mdcts_empty_band(monkeypatch):
    """TF32 is imitated by rounding the inputs of each float32 product to half precision, which also has 10 bits."""

    def tf32_product(*matrices):
        return torch.matmul(*(x.half().float() if x.dtype == torch.float32 else x for x in matrices))

    transform, tone = mdctgan.Mdct(), 0.5 * torch.sin(0.1 * torch.arange(4096, dtype=torch.float64)).float()[None]
    image = transform(tone)
    monkeypatch.setattr(torch.Tensor, "__matmul__", tf32_product)
    assert (transform(tone) - image).abs().max() > 0.01
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    torch.testing.assert_close(transform(tone), image, atol=1e-3, rtol=0)
    torch.testing.assert_close(transform.inverse(image, 4096), tone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "batch_first"), [(layers.Fp32GRU, True), (layers.Fp32LSTM, False)])
def test_a_sequence_too_long_for_cudnn_runs_in_pieces_with_the_same_result(kind, batch_first, monkeypatch):
    def limited(kernel):
        def call(x, *others):
            assert x.shape[batch_first] <= 4
            return kernel(x, *others)

        return call

    rnn, x = kind(3, 5, batch_first=batch_first), torch.randn(10, 10, 3)
    expected = rnn(x)
    monkeypatch.setattr(layers, "MAX_CUDNN_STEPS", 4)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for name in ("gru", "lstm"):
        monkeypatch.setattr(torch._VF, name, limited(getattr(torch, name)), raising=False)
    torch.testing.assert_close(rnn(x), expected)


def test_cudnn_benchmarks_only_after_the_phrases_are_encoded(short_sets, tmp_path, monkeypatch):
    def store_singers(*given):
        assert not torch.backends.cudnn.benchmark
        original(*given)

    original = svc.store_singers
    monkeypatch.setattr(svc, "store_singers", store_singers)
    monkeypatch.setattr(train_svc, "validate", lambda run, *_: run.keep_best({"loss": 0}, {}, "loss", lowest=True))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    train("svc", tmp_path, f"--dataset {short_sets / 'speech'} --max_steps 1 --strangers 0")
    assert torch.backends.cudnn.benchmark


def test_hybrid_demucs_trains_for_the_published_epochs_at_the_published_batch():
    args = train_separate.PRESETS["paper"]
    epoch = args.eval_every
    assert (args.batch_size * args.gradient_accumulation_steps, epoch * 64) == (64, 4800 * 4)
    steps = [args.max_steps, args.slow_ema_every, args.test_every, *args.diverged_after]
    assert [step / epoch for step in steps] == [600, 1, 20, 100, 180]
    assert args.model.chunk_seconds == 44


def test_the_nsdr_that_chooses_a_separator_follows_the_source_weights(short_sets, tmp_path, monkeypatch):
    scores = {"nsdr": 5.0, "nsdr_drums": 2.0, "nsdr_vocals": 8.0, "loss": 1.0}
    validations = iter([scores, scores | {"nsdr_vocals": math.nan}])
    monkeypatch.setattr(train_separate.separate, "score_songs", lambda *_: next(validations))
    flags = f"--dataset {short_sets / 'songs'} --source_weights vocals=3 --ema --max_steps 2 --eval_every 1"
    found = [row["valid/nsdr"] for row in rows(train("separate", tmp_path, flags), "valid/nsdr")]
    assert found == pytest.approx([(2 + 3 * 8) / 4, 2])


@pytest.mark.parametrize(("train_on_valid", "best"), [(False, (1, "raw")), (True, (2, "ema_0.5"))])
def test_training_on_the_validation_songs_keeps_the_latest(short_sets, tmp_path, monkeypatch, train_on_valid, best):
    values = iter([9.0, 8.0, 1.0, 2.0])  # of the raw weights and the EMA, at each of two steps
    monkeypatch.setattr(train_separate.separate, "score_songs", lambda *_: {"nsdr": next(values), "loss": 1.0})
    flags = f"--dataset {short_sets / 'songs'} --train_on_valid {train_on_valid} --ema 0.5 --max_steps 2 --eval_every 1"
    record = checkpoint.read_record(train("separate", tmp_path, flags) / "best")
    assert (record["step"], record["weights"]) == best
