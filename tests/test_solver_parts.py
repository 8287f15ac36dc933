"""Augmentation, averages, the SVD penalty and quantisation, each against something independent."""

import numpy as np
import pytest
import torch
from support import arguments, assert_same

from common.checkpoint import unpack
from common.errors import UserError
from common.optim import EMA, using_weights
from tasks.separate.augment import augment_stems, repitch
from tasks.separate.quantise import Quantiser
from tasks.separate.solver import svd_penalty

NOTHING = "--repitch_share 0 --shift_seconds 0 --stem_speed 0 --stem_eq_db 0 --widen_share 0"
NOTHING += " --even_stems 0 --flip false --gain 1 1 --remix_group 1"


def augmented(flags, make, batch=8):
    args = arguments("separate", "run", f"{NOTHING} {flags}")
    stems = make(args.loaded_samples).expand(batch, 4, 2, -1)
    result = augment_stems(stems, args)
    assert result.shape == (batch, 4, 2, args.segment_samples)
    return result


def tone(samples, hertz=1000):
    return torch.sin(torch.arange(samples) * 2 * torch.pi * hertz / 44100)


def pitch(wave):
    return torch.fft.rfft(wave, 44100).abs().argmax(-1)


@pytest.mark.parametrize("together", [False, True])
def test_shift(together):
    result = augmented(f"--shift_seconds 0.1 --shift_together {together}", lambda n: torch.arange(n).float())
    offsets = result[:, :, 0, 0]
    assert (result.diff() == 1).all()
    assert 2000 < offsets.max() <= 4410
    assert (offsets == offsets[:, :1]).all() == together


def test_flips_and_gain():
    def channels(samples):
        return torch.tensor([[1.0], [2.0]]).expand(2, samples)

    assert set(map(tuple, augmented("--flip true", channels)[..., 0].view(-1, 2).tolist())) == {
        (1, 2),
        (2, 1),
        (-1, -2),
        (-2, -1),
    }
    gains = augmented("--gain 0.25 1.25", channels)[:, :, 0, 0]
    assert 0.25 <= gains.min() < 0.4 < 1.1 < gains.max() <= 1.25
    assert len(gains.unique()) == 32


@pytest.mark.parametrize(("strength", "expected"), [(1, [0.5, 0.5, 0.01, 0]), (0.5, [1, 0.25, 0.001 * 10**0.5, 0])])
def test_even_stems(strength, expected):
    levels = torch.tensor([2, 0.125, 0.001, 0])[:, None, None]
    result = augmented(f"--even_stems {strength}", lambda samples: levels.expand(4, 2, samples))
    assert result[0, :, 0, 0].tolist() == pytest.approx(expected)


def test_widening_keeps_the_mono_sum_and_touches_its_share_of_the_stems():
    result = augmented("--widen_share 0.5", lambda samples: tone(samples).expand(2, samples), batch=32)
    torch.testing.assert_close(result.mean(2), tone(result.shape[-1]).expand(32, 4, -1))
    widths = result.diff(dim=2).std(-1)
    assert 0.35 < (widths > 0).float().mean() < 0.65
    assert widths.max() > 10 * widths[widths > 0].min()


@pytest.mark.parametrize("flag", ["--max_semitones", "--stem_speed"])
def test_an_absurd_change_of_pitch_is_refused(flag):
    with pytest.raises(UserError, match=f"{flag} must be at most"):
        arguments("separate", "run", f"{flag} 200")


def test_remix_shuffles_each_source_within_its_group():
    labels = torch.arange(6)[:, None] * 10.0 + torch.arange(4)
    result = augmented("--remix_group 4", lambda n: labels[..., None, None].expand(6, 4, 2, n), batch=6)[:, :, 0, 0]
    for group in (slice(0, 4), slice(4, 6)):
        assert_same(result[group].sort(0).values, labels[group])
    assert (result // 10 != result[:, :1] // 10).any()


@pytest.mark.parametrize(("semitones", "tempo"), [(2, 1.0), (0, 1.12), (-2, 0.88)])
def test_pitch_and_tempo_change_apart_without_clamping(semitones, tempo):
    burst = 5 * tone(60_000) * (torch.arange(60_000) < 30_000)
    left, right = repitch(torch.stack([burst, -0.5 * burst]), semitones, tempo, 44100)
    assert pitch(left).item() == pytest.approx(1000 * 2 ** (semitones / 12), rel=0.01)
    assert (left.abs() > 2.5).nonzero().max().item() == pytest.approx(30_000 / tempo, rel=0.025)
    assert left[5000:20_000].std().item() == pytest.approx(5 / 2**0.5, rel=0.1)
    torch.testing.assert_close(right, -0.5 * left, atol=1e-3, rtol=0)


def test_repitch_is_shared_by_stems_and_stem_speed_is_not():
    shared, own = (pitch(augmented(flags, tone))[..., 0] for flags in ("--repitch_share 1", "--stem_speed 0.25"))
    assert (shared == shared[:, :1]).all()
    assert len(shared.unique()) > 2
    assert (own != own[:, :1]).any(1).all()  # speeds lie on a grid of fast FFT sizes, so two stems may share one
    assert len(own.unique()) > len(own)
    assert 790 < own.min() < 900 < 1150 < own.max() <= 1250


def test_the_equaliser_has_the_asked_deviation():
    assert (20 * augmented("--stem_eq_db 6", tone, 32)[:, :, 0].std(-1).log10()).std().item() == pytest.approx(6, abs=1)


@pytest.mark.parametrize("every", [1, 3])
def test_an_average_against_its_closed_form(every):
    model = torch.nn.Linear(1, 1)
    average, steps = EMA(model, 0.8, every), np.arange(every, 11, every)
    for step in range(1, 11):
        model.bias.data.fill_(step)
        average.update(step)
    with using_weights(model, average.weights):
        assert model.bias.item() == pytest.approx(np.average(steps, weights=0.8 ** np.arange(len(steps))[::-1]))
    assert model.bias.item() == 10


@pytest.mark.parametrize("method", ["exact", "lowrank", "power"])
def test_the_penalty_against_an_exact_svd(method):
    conv, linear, exempt = torch.nn.Conv1d(64, 128, 3), torch.nn.Linear(150, 120), torch.nn.Linear(9, 9)
    model = torch.nn.Sequential(conv, linear, exempt)
    for layer in model:
        layer.weight.data += 0.02
    exact = [torch.linalg.svdvals(layer.weight.flatten(1))[0] ** 2 for layer in (conv, linear)]
    penalty = svd_penalty(model, method, 0.01, convolutions_only=False)
    torch.testing.assert_close(penalty, sum(exact))
    torch.testing.assert_close(*(torch.autograd.grad(value, conv.weight) for value in (penalty, exact[0])))
    torch.testing.assert_close(svd_penalty(model, method, 0.01, convolutions_only=True), exact[0])


@pytest.mark.parametrize("bits", [1, 4, 15])
def test_fixed_bits_round_to_even_levels_and_pass_gradients_through(bits):
    layer = torch.nn.Linear(101, 33, bias=False)
    quantiser, step = Quantiser(layer, bits, 0), (layer.weight.max() - layer.weight.min()) / (2**bits - 1)
    used = quantiser(torch.eye(101)).T
    torch.testing.assert_close(
        used, ((layer.weight - layer.weight.min()) / step).round() * step + layer.weight.min(), atol=1e-5, rtol=0
    )
    used.sum().backward()
    assert (layer.weight.grad == 1).all()
    assert len(quantiser.packed()["weight:codes"]) == 417 * bits
    assert_same(unpack(quantiser.packed()), quantiser.rounded())


def test_diffq_noise_size_and_packing():
    layer = torch.nn.Linear(256, 256)
    quantiser = Quantiser(layer, 0, 0.2)
    noise = quantiser.disturbed()["weight"] - layer.weight
    assert noise.std().item() == pytest.approx((layer.weight.max() - layer.weight.min()).item() / 510, rel=0.02)
    assert quantiser.megabytes().item() * 2**20 == pytest.approx(256 * 256 * (1 + 1 / 16) + 4 * 256)
    for cost, sign in ((noise.square().sum(), -1), (quantiser.megabytes(), 1)):  # accuracy wants bits, size does not
        assert (torch.autograd.grad(cost, quantiser.logits[0])[0].sign() == sign).all()
    quantiser.logits[0].data.normal_(0, 4)
    assert set(quantiser.bits()["weight"].round().tolist()) == set(range(2, 16))
    assert_same(unpack(quantiser.packed()), quantiser.rounded() | {"bias": layer.bias})
