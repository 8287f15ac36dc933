"""Each shortcut must give the outputs and the gradients of the plain fp32 computation that it replaces."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, TINY_PAPER, drawn_examples, train_preset
from torch import nn
from torch.utils.data import default_collate

import train_enhance
from models import discriminators, mdctgan, recurrent, sovits_parts, vqvae
from models.voices import VoiceConfig, Voices
from tasks.degrade.spectra import NOISE_OFFSETS, apply_lowpass, apply_to_one, normalise_rms, white_noise_spectrum
from tasks.separate.solver import top_singular_value


def results(function, module, x):
    """The output, and the gradients of a random function of it."""
    output = function(x.requires_grad_()).float()
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad((output * probe).sum(), [x, *module.parameters()], materialize_grads=True)]


def assert_near(found, expected, share):
    scale = max(tensor.norm() for tensor in expected)  # a bias before a norm has a gradient of only rounding errors
    for ours, plain in zip(found, expected, strict=True):
        assert ours.shape == plain.shape and (ours - plain).norm() <= share * max(plain.norm(), scale / 100)


precisions = pytest.mark.parametrize(("low", "share"), [(False, 1e-4), (True, 0.03)], ids=["fp32", "bf16"])


@precisions
@pytest.mark.parametrize("steps", [1, 200])
def test_the_gru_is_torchs(steps, low, share):
    gru, x = nn.GRU(5, 12, batch_first=True), torch.randn(3, steps, 5)
    ours = torch.autocast("cpu", enabled=low)(lambda x: recurrent.states_of(gru, x))
    assert "Recurrence" in ours(x).grad_fn.next_functions[0][0].name()
    assert_near(results(ours, gru, x), results(lambda x: gru(x)[0], gru, x), share)


@precisions
def test_the_vqvae_decoder_is_the_one_that_a_gpu_runs(monkeypatch, low, share):
    model = vqvae.VQVAE(vqvae.VQVAEConfig(width=8, context_width=4, sample_width=8, decoder_width=16))
    model.head[1] = nn.Tanh()  # rounding flips a ReLU near zero, which is no fault of the GRU
    conditions, previous = torch.randn(2, 3, 8), torch.randint(256, (2, 480))
    found = results(torch.autocast("cpu", enabled=low)(lambda x: model.teacher_forced(x, previous)), model, conditions)
    monkeypatch.setattr(vqvae, "prefers_own", lambda x: False)
    assert_near(found, results(lambda x: model.teacher_forced(x, previous), model, conditions), share)


@precisions
@pytest.mark.parametrize("shape", [(2, 2), (5, 8)])
def test_mdctgans_merged_convolutions_are_the_published_ones(shape, low, share):
    down, up, x = mdctgan.Down(4, 6), mdctgan.Up(4, 3), torch.randn(2, 4, *shape)
    for block, first in ((down, down.stride), (up, lambda x: F.interpolate(x, scale_factor=2))):
        block.norm = nn.Softplus()  # smooth, and keeps the ReLU open

        def plain(x, block=block, first=first):
            return block.norm(block.wide(first(x)) + block.narrow(first(x)))

        assert_near(results(torch.autocast("cpu", enabled=low)(block), block, x), results(plain, block, x), share)


@precisions
@pytest.mark.parametrize(("stride", "period"), [(1, 2), (3, 5)])
def test_the_period_convolution_is_torchs(stride, period, low, share):
    ours, plain = discriminators.PeriodConv(4, 6, 5, stride), nn.Conv2d(4, 6, (5, 1), (stride, 1), (2, 0))
    plain.load_state_dict(ours.state_dict())
    x = torch.randn(2, 4, 17, period)
    assert_near(results(torch.autocast("cpu", enabled=low)(ours), ours, x), results(plain, plain, x), share)


@precisions
def test_causal_attention_with_dropout_is_the_fused_one(low, share):
    attention, x, mask = sovits_parts.Attention(8, True, 0.1), torch.randn(2, 8, 30), torch.ones(2, 1, 30)
    dropped = []
    attention.drop.register_forward_hook(lambda _, given, result: dropped.append(result) or given[0])  # undoes it
    found = results(torch.autocast("cpu", enabled=low)(lambda x: attention(x, mask)), attention, x)
    assert_near(found, results(lambda x: attention.eval()(x, mask), attention, x), share)
    assert len(dropped) == 1


@pytest.mark.parametrize("share", [0.1, 0.45])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(share):
    dropout, x = sovits_parts.Dropout(share), torch.ones(100_001, 7, requires_grad=True)
    result = dropout(x)
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert result.mean(0).tolist() == pytest.approx([1] * 7, abs=0.015)
    torch.testing.assert_close(result.T.corrcoef(), torch.eye(7), atol=0.015, rtol=0)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)
    assert not torch.equal(dropout(x), result) and torch.equal(dropout.eval()(x), x)


@pytest.mark.parametrize("shape", [(1, 9), (300, 40), (400, 900)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_a_sketch_in_bf16_finds_the_top_singular_value_and_its_gradient(shape, scale):
    matrix = (scale * (torch.randn(shape) + 0.3)).requires_grad_()
    values = top_singular_value(matrix, "lowrank", bf16=True), torch.linalg.svdvals(matrix)[0]
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-4)
    found, expected = (torch.autograd.grad(value, matrix)[0] for value in values)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("method", ["lowrank", "exact"])
@pytest.mark.parametrize("shape", [(1, 9), (300, 40), (120, 500)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_the_top_singular_value_and_its_gradient_are_those_of_an_svd(method, shape, scale):
    matrix = (scale * (torch.randn(shape) + 0.3)).requires_grad_()
    values = top_singular_value(matrix, method), torch.linalg.svdvals(matrix)[0]
    for pair in (values, [torch.autograd.grad(value, matrix)[0] for value in values]):
        assert (pair[0] - pair[1]).norm() < 1e-3 * pair[1].norm()
    assert top_singular_value(torch.zeros(shape), method) == 0


def test_blending_a_batch_is_blending_each_example():
    voices = Voices(VoiceConfig(kept_frames=30, content_width=6, singers=("a", "b", "c")))
    voices.kept.normal_()
    voices.fit_scale()
    content, singers, shares = torch.randn(3, 7, 6), [2, 0, 2], [0.5, 1.0, 0.0]
    expected = torch.stack(list(map(voices.blend, content, singers, shares)))
    for blend in (voices.blend_each, voices._blend_at_once):  # a GPU takes the second
        torch.testing.assert_close(blend(content, torch.tensor(singers), torch.tensor(shares)), expected)


def test_an_example_does_not_depend_on_the_rest_of_its_batch(tmp_path):
    for drawn, finish in drawn_examples(tmp_path):
        alone = default_collate([apply_to_one(finish, example) for example in drawn])
        torch.testing.assert_close(finish(default_collate(drawn)), alone)


def test_noise_from_the_table_is_white_and_differs_between_distant_rows():
    waves = torch.fft.irfft(
        normalise_rms(white_noise_spectrum(torch.tensor([0, 5000, 1_000_001, NOISE_OFFSETS - 1]), 20000)),
        norm="forward",
    )
    shifted = torch.cat([waves, waves.roll(1, 1)])
    torch.testing.assert_close(shifted @ shifted.T / 20000, torch.eye(8), atol=0.04, rtol=0)


def test_the_filter_passes_stops_and_folds_where_it_is_told():
    hertz, tones = torch.arange(101) * 100.0, torch.zeros(2, 101, dtype=torch.complex64)
    tones[:, [10, 38, 70]] = 1j
    plain, folded = apply_lowpass(tones, hertz, torch.tensor([[4000, 1200, 0], [4000, 1200, 4000.0]]))
    torch.testing.assert_close(plain[[10, 38, 42, 70]], torch.tensor([1j, 0.75j, 0, 0]))
    torch.testing.assert_close(folded[[10, 38, 42, 70]], torch.tensor([1j, 0.75**2 * 1j, -0.75j * 0.25, 0]))


class OnDevice(torch.Tensor):
    """Stands in for a GPU's tensor, as does all that is computed from it, and notes the calls that would wait."""

    WAITING = "item tolist numpy cpu __bool__ __int__ __float__ __index__ nonzero masked_select unique bincount istft"
    waited = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        masked = name == "__getitem__" and isinstance(args[1], torch.Tensor) and args[1].dtype == torch.bool
        if masked or name in cls.WAITING.split():
            cls.waited.add(name)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("preset", ["small", "paper"])
@pytest.mark.parametrize("task", TINY_PAPER)
def test_a_step_reads_nothing_back_that_came_from_its_batch(task, preset, short_sets, tmp_path, monkeypatch):
    class Stepped(Exception):
        pass

    def second_step(run, *given, **options):
        stream = batches(run, *given, **options)
        yield next(stream)  # the first step is logged
        yield {name: x if name.startswith("host_") else x.as_subclass(OnDevice) for name, x in next(stream).items()}
        stream.close()
        raise Stepped

    batches = train_enhance.Run.batches
    monkeypatch.setattr(train_enhance.Run, "batches", second_step)
    monkeypatch.setattr(OnDevice, "waited", set())
    monkeypatch.setattr(OnDevice, "is_cpu", False)
    flags = {"enhance": "--noise_dataset demo", "separate": "--repitch_share 1"}.get(task, "")
    if task == "svc":  # whose features take long to extract from the demo audio
        flags = f"--dataset {short_sets / 'speech'}"
    with pytest.raises(Stepped):
        train_preset(task, preset, tmp_path, flags)
    # torchaudio's network calls torch.istft. It also shows that this test can see a wait.
    assert OnDevice.waited == ({"istft"} if (task, preset) == ("separate", "paper") else set())


def test_no_script_imports_more_than_its_flags_need():
    scripts = ", ".join(path.stem for path in ROOT.glob("*.py") if path.stem != "app")  # which needs Gradio
    code = f"import sys, {scripts}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    slow = "datasets pandas scipy.signal scipy.fft transformers matplotlib tensorboard onnxruntime torch._dynamo"
    assert "torch" in imported and not set(slow.split()) & set(imported)
