"""Details in which the `paper` presets follow their published recipes."""

import json

import pytest
import torch
from support import LAYOUT_OF, rows, train_preset

import train_enhance
from common import gan
from common.flags import parse
from models.dbaiat import DBAIAT, DBAIATConfig
from models.hdemucs import HybridDemucs, HybridDemucsConfig
from models.sovits_parts import Decoder
from tasks.separate.solver import svd_penalty


def dbaiat_flags(folder):
    return parse("enhance", train_enhance.PRESETS, None, f"--dataset demo --preset paper --output_dir {folder}".split())


def test_dbaiat_trains_for_the_published_epochs_and_infers_in_long_chunks(tmp_path):
    args = dbaiat_flags(tmp_path)
    batch = args.batch_size * args.gradient_accumulation_steps
    epoch_steps = (11_572 - 872) / batch  # VoiceBank's training pairs, without two validation speakers
    assert (batch, args.eval_every, args.max_steps) == (4, epoch_steps, 80 * epoch_steps)
    assert DBAIAT(args.model).chunk_seconds == 10
    assert DBAIAT(DBAIATConfig(width=4, depth=1)).chunk_seconds == 4  # as for a stored model


def test_a_dbaiat_run_of_an_earlier_release_keeps_its_batch_and_chunks(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/step_000000002.pt").touch()
    (tmp_path / "run.json").write_text(json.dumps({"flags": {"gradient_accumulation_steps": 1}}))
    args = dbaiat_flags(tmp_path)
    assert args.gradient_accumulation_steps == 1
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
