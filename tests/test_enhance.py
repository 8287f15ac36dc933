from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import arguments, band, count, hiss, infer, load, rows, save, score, snr, train

import train_enhance
from common import checkpoint, demo
from common.audio import Sound, resample
from common.errors import UserError
from models.dbaiat import DBAIAT, DBAIATConfig, compress
from tasks.enhance import compressed_spectrum, disturbance
from tasks.enhance.data import describe_misalignment
from tasks.enhance.inference import enhance
from tasks.enhance.scoring import speech_scores


def test_small_learns_and_score_runs_the_inference_of_infer(enhancer, tmp_path):
    scores, folder = score(enhancer, "demo", tmp_path), demo.folder("pairs", "test")
    assert scores["model"]["si_sdr"] > scores["baseline"]["si_sdr"] + 3
    assert set(scores["model"]) == {"pesq", "stoi", "si_sdr", "ssnr", "csig", "cbak", "covl"}
    first = scores["files"][0]
    infer(enhancer, folder / "noisy" / f"{first['name']}.wav", "--output_dir", tmp_path)
    clean, estimate = (load(place / f"{first['name']}.wav")[0][0] for place in (folder / "clean", tmp_path))
    assert speech_scores(clean, estimate, demo.RATE) == pytest.approx(first["model"], abs=1e-3)


def test_small_trains_at_48_khz(short_sets, tmp_path):
    flags = f"--sample_rate 48000 --dataset {short_sets}/speech --noise_dataset {short_sets}/noise --max_steps 1"
    run = train("enhance", tmp_path, flags)
    assert load(next(run.glob("samples/*enhanced.wav")))[1] == 48000


class Gate(torch.nn.Linear):
    """Halves the first second and mutes the rest."""

    config, audio_channels, chunk_seconds = SimpleNamespace(sample_rate=16000), 1, 6

    def infer(self, wave):
        return (wave * 0.5 * (torch.arange(wave.shape[-1]) < 16000))[:, None]


def test_treble_follows_the_gain_of_the_top_bands():
    audio = hiss(1, 96_000)
    treble = band(enhance(Gate(1, 1), Sound.of(audio, 48000)).read(), 48000, 7000, 24000)
    assert snr(0.5 * band(audio, 48000, 7000, 24000)[:, 2000:46_000], treble[:, 2000:46_000]) > 30
    assert treble[:, 50_000:].std() < 1e-3


def test_the_result_scales_with_the_input():
    model, audio = DBAIAT(DBAIATConfig(width=4, depth=1)).eval(), hiss(1, 3001)
    loud, quiet = (enhance(model, Sound.of(audio * gain, 16000)).read() for gain in (1, 1e-4))
    assert snr(loud, quiet * 1e4) > 60


@pytest.mark.parametrize("preset", ["small", "live"])
@pytest.mark.parametrize("gain", [0.5, 2])
def test_the_compressed_loss_against_its_formula(preset, gain):
    """An estimate of `gain` times the speech has `gain ** 0.3` times its compressed spectrum."""
    weights = {"residual_noise_weight": 0.5, "lost_speech_weight": 0.7, "complex_weight": 0.4, "waveform_weight": 0.01}
    args = replace(train_enhance.PRESETS[preset], **weights)
    clean = torch.randn(2, 9000)
    magnitude, _, treble = compressed_spectrum(clean, args.model.sample_rate, pool_treble=preset == "live")
    magnitude_error, treble_error = ((gain**0.3 - 1) ** 2 * part.square().mean().item() for part in (magnitude, treble))
    expected = {
        "loss_magnitude": 0.8 * magnitude_error,
        "loss_complex": 0.4 * magnitude_error / 2,
        "loss_residual_noise": 0.5 * magnitude_error * (gain > 1),
        "loss_lost_speech": 0.7 * (magnitude_error + 0.3 * treble_error) * (gain < 1),
        "loss_waveform": 0.01 * np.log10(1000 * (gain - 1) ** 2 + 1),
    }
    if preset == "live":
        expected["loss_treble"] = 0.3 * treble_error
        expected["loss_disturbance"] = 0.12 * disturbance(gain * clean, clean, 48000).item()
    losses = args.objective(lambda noisy: gain * noisy[:, None], {"noisy": clean, "clean": clean}, args)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=0.01)


def test_a_run_records_its_loss_weights_and_does_not_compare_losses_across_a_change(short_sets, tmp_path):
    flags = f"--dataset {short_sets / 'pairs'} --best_by loss --log_every 1 --learning_rate 1e-9"
    train("enhance", tmp_path, f"{flags} --max_steps 1 --lost_speech_weight 1")
    train("enhance", tmp_path, f"{flags} --max_steps 2")
    train("enhance", tmp_path, f"{flags} --max_steps 3 --lost_speech_weight 9")
    assert [row["step"] for row in rows(tmp_path, "loss_lost_speech")] == [1, 2, 3]
    *_, before, after = (row["valid/loss"] for row in rows(tmp_path, "valid/loss"))
    assert after > before
    assert checkpoint.read_record(tmp_path / "best")["step"] == 3


def test_paper_refuses_the_weights_of_the_other_loss():
    with pytest.raises(UserError, match="--lost_speech_weight"):
        arguments("enhance", "run", "--preset paper --lost_speech_weight 1")


def test_noisy_speech_is_not_taken_for_clean(tmp_path):
    with pytest.raises(UserError, match="only the clean folder"):
        train("enhance", tmp_path, f"--dataset {demo.folder('pairs', 'train')} --noise_dataset demo")


def test_a_set_that_pesq_cannot_score_still_trains(tmp_path, capsys):
    for role in ("clean", "noisy"):
        save(tmp_path / "set" / role / "a.wav", hiss(160))
    run = train("enhance", tmp_path / "run", f"--dataset {tmp_path / 'set'} --report true")
    assert "chosen by loss" in capsys.readouterr().out
    assert rows(run, "valid/loss")[0]["valid/pesq"] is None


def paper_loss(model, batch):
    return sum(train_enhance.dbaiat_losses(model, batch, train_enhance.PRESETS["paper"]).values())


def test_paper_has_the_published_size_and_uses_every_parameter():
    assert count(DBAIAT(DBAIATConfig())) == 2_810_859 - 4  # less each pooler's unused parameter and idle bias
    model = DBAIAT(DBAIATConfig(width=8, depth=2))
    batch = {"noisy": torch.randn(1, 800), "clean": torch.zeros(1, 800), "samples": torch.tensor([800])}
    paper_loss(model, batch).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.abs().sum() > 0] == []


@pytest.mark.parametrize(("kind", "of_five"), [("sqrt", 5**0.5), ("cubic", 5**0.3), ("none", 5), ("log1p", np.log(6))])
def test_compressions_keep_the_phase_and_invert(kind, of_five):
    spectrum = torch.tensor([3 + 4j, 0])
    torch.testing.assert_close(compress(spectrum, kind), spectrum / 5 * of_five)
    model = DBAIAT(DBAIATConfig(width=4, depth=1, compression=kind))
    model.forward, wave = (lambda noisy, valid: noisy), torch.randn(1, 1, 1234)
    torch.testing.assert_close(model.infer(wave)[:, 0], wave, atol=1e-4, rtol=0)


def test_padding_reaches_no_real_frame():
    model, spectrum = DBAIAT(DBAIATConfig(width=8, depth=2)), torch.randn(1, 20, 161, 2)
    valid = torch.arange(20)[None] < 12
    torch.testing.assert_close(
        model(spectrum, valid)[:, :12], model(spectrum[:, :12], valid[:, :12]), atol=1e-4, rtol=0
    )


def test_the_paper_loss_against_its_formula():
    clean = torch.randn(1, 3200)
    batch = {"noisy": clean, "clean": clean, "samples": torch.tensor([1600])}
    energy = torch.stft(clean, 320, 160, window=torch.hann_window(320), return_complex=True)[..., :11].abs().mean()
    loss = paper_loss(lambda noisy, valid: 3 * noisy, batch)
    assert loss.item() == pytest.approx(4 * (0.5 / 2 + 0.5) * energy.item(), rel=1e-4)


def test_an_oscillating_run_halves_its_rate_and_stops(tmp_path, monkeypatch):
    scores = iter([2.0, 1.0, 1.9, 1.0, 1.9, 1.0, 3.0])

    def validate(run, *_):
        found = {"pesq": next(scores)}
        run.keep_best(found, {}, by="pesq", lowest=False)
        return found

    monkeypatch.setattr(train_enhance, "validate", validate)
    flags = (
        "--max_steps 20 --eval_every 1 --log_every 1 --halve_after 3 --stop_after 5 --warmup_steps 0 --decay_share 0"
    )
    run = train("enhance", tmp_path, f"{flags} --learning_rate 0.01")
    assert [row["learning_rate"] for row in rows(run, "loss")] == [0.01] * 4 + [0.005] * 2
    assert rows(train("enhance", tmp_path, flags + " --learning_rate 0.01"))[-1]["step"] == 6
    assert rows(train("enhance", tmp_path, flags + " --learning_rate 0.01 --max_steps 7"))[-1]["step"] == 7


@pytest.mark.parametrize("source", ["demo", "real"])
def test_aligned_pairs_pass_the_alignment_check_and_shifted_ones_fail(request, source):
    folder = demo.folder("pairs", "train") if source == "demo" else request.getfixturevalue("real") / "voicebank"
    for path in sorted((folder / "clean").iterdir())[:8]:
        pair = (load(folder / role / path.name) for role in ("clean", "noisy"))
        clean, noisy = (resample(audio[0], rate, 8000) for audio, rate in pair)
        assert describe_misalignment(clean, noisy, 8000) is None
        assert "early" in describe_misalignment(clean, noisy[40:], 8000)
