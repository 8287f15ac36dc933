"""Hybrid Transformer Demucs, its preset, and sources that are sums of stems."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    COMMON,
    arguments,
    count,
    hiss,
    infer,
    load,
    rows,
    run_main,
    save,
    score,
    snr,
    train,
)

import train_separate
from common import checkpoint
from common.audio import Sound
from common.errors import UserError
from common.flags import parse
from models import htdemucs_parts
from models.hdemucs import HybridDemucs, HybridDemucsConfig
from models.htdemucs import HTDemucs, HTDemucsConfig
from tasks.separate import inference, load_songs
from tasks.separate.data import transfer_sources

TINY = {"width": 4, "transformer_width": 8, "depth": 2, "chunk_samples": 8192}


def train_htdemucs(folder, flags):
    sizes = "--width 4 --transformer_width 8 --depth 2 --segment_seconds 0.1 --valid_seconds 0.1 --shift_seconds 0.1"
    words = f"{COMMON} --preset htdemucs {sizes} --batch_size 1 --ema --slow_ema --output_dir {folder} {flags}"
    return run_main("separate", parse("separate", train_separate.PRESETS, None, words.split()))


def test_the_default_has_the_published_size_and_every_parameter_learns():
    with torch.device("meta"):
        assert count(HTDemucs(train_separate.PRESETS["htdemucs"].model)) == 41_984_456
    model = HTDemucs(HTDemucsConfig(**TINY | {"width": 16}))
    model(torch.randn(2, 2, 4099)).square().mean().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_a_residual_unit_and_its_gradients_are_those_of_its_plain_layers():
    unit = htdemucs_parts.ResidualUnit(32, dilation=2)
    for parameter in unit.parameters():
        torch.nn.init.normal_(parameter, 0.2, 0.5)
    compress, first_norm, _, expand, second_norm, _, layer_scale = unit
    x = torch.randn(2, 30, 100, 32, requires_grad=True)

    rows_of_bins = x.flatten(0, 1).mT  # (B * F, C, T)
    hidden = F.gelu(F.group_norm(compress(rows_of_bins), 1, first_norm.weight, first_norm.bias))
    branch = F.glu(F.group_norm(expand(hidden), 1, second_norm.weight, second_norm.bias), 1)
    plain = x + (branch.mT * layer_scale.scale).unflatten(0, (2, 30))

    direction = torch.randn_like(x)
    expected, found = ([y, *torch.autograd.grad(y, [x, *unit.parameters()], direction)] for y in (plain, unit(x)))
    assert min(snr(a.detach().numpy(), b.detach().numpy()) for a, b in zip(expected, found, strict=True)) > 80


def test_inference_in_pieces_is_the_training_pass(monkeypatch):
    monkeypatch.setattr(htdemucs_parts, "_CACHE_VALUES", 1000)
    model = HTDemucs(HTDemucsConfig(**TINY)).eval()
    mixtures = torch.randn(2, 2, 8192)
    whole = model(mixtures)
    with torch.no_grad():
        torch.testing.assert_close(model.infer(mixtures), whole)


@pytest.mark.parametrize("width", [8, 12, 48])
@pytest.mark.parametrize("spectral", [False, True])
def test_strided_convolutions_and_their_gradients_are_right_in_bf16(width, spectral):
    """With AMX, oneDNN gives unrelated values for a plain Conv1d of 8 or 12 channels."""
    levels = torch.nn.Sequential(
        htdemucs_parts.EncoderLevel(width, 2 * width, spectral), htdemucs_parts.DecoderLevel(2 * width, width, spectral)
    )
    x = torch.randn((1, 128, 24, width) if spectral else (1, 1, 3000, width), requires_grad=True)
    results = []
    for bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = levels(x).float()
        gradients = torch.autograd.grad(output, [x, levels[0].conv.weight, levels[1].conv_tr.weight], x.detach())
        results.append([tensor.detach().numpy() for tensor in (output, *gradients)])
    assert min(snr(exact, rounded) for exact, rounded in zip(*results, strict=True)) > 30


@pytest.mark.parametrize(("width", "sources"), [(4, 4), (12, 4), (16, 4), (32, 4), (32, 8)])
def test_hybrid_demucs_and_its_gradients_are_right_in_bf16(width, sources):
    """With AMX, oneDNN gives unrelated values somewhere in each of these networks, except for (32, 4)."""
    model = HybridDemucs(HybridDemucsConfig(width=width, sources=tuple("abcdefgh"[:sources])))
    mixture = torch.randn(1, 2, 8192)
    direction = torch.randn(1, sources, 2, 8192)
    results = []
    for bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            stems = model(mixture).float()
        gradients = torch.autograd.grad(stems, [level.conv.weight for level in model.time_encoder[:4]], direction)
        results.append([tensor.detach().numpy() for tensor in (stems, *gradients)])
    # Rounding alone leaves the deepest gradients at about 30 dB, and a wrong kernel leaves about 0 dB.
    assert min(snr(exact, rounded) for exact, rounded in zip(*results, strict=True)) > 20


def test_the_bf16_flag_stays_near_fp32_and_needs_hardware(tmp_path, monkeypatch, capsys):
    model = HTDemucs(HTDemucsConfig(**TINY))
    checkpoint.save_model(tmp_path, checkpoint.describe("separate", HTDemucs, model.config), model.state_dict(), {})
    song = save(tmp_path / "song.wav", hiss(2, 8000), 44100)

    def vocals(*flags):
        infer(tmp_path, song, "--output_dir", tmp_path, "--device", "cpu", *flags)
        return load(tmp_path / "song/vocals.wav")[0]

    monkeypatch.setattr(inference, "has_bf16", lambda device: True)
    assert 35 < snr(vocals(), vocals("--bf16")) < 80
    monkeypatch.setattr(inference, "has_bf16", lambda device: False)
    np.testing.assert_array_equal(vocals(), vocals("--bf16"))
    assert "--bf16 is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "shifts"), [(44100, 1), (44100, 3), (48000, 1), (8000, 2), (22051, 1)])
def test_the_network_is_only_ever_run_at_its_training_length(rate, shifts):
    model = HTDemucs(HTDemucsConfig(**TINY)).eval()
    lengths = set()

    def quarters(wave):
        lengths.add(wave.shape[-1])
        return wave[:, None].expand(-1, 4, -1, -1) / 4

    model.forward = quarters
    audio = hiss(2, rate)
    stems = inference.separate(model, Sound.of(audio, rate), shifts).read()
    assert lengths == {8192}
    assert snr(audio / 4, stems[:2]) > 80


def test_inference_takes_the_training_length(preset_run):
    assert checkpoint.read_config(str(preset_run("separate", "htdemucs")))["settings"]["chunk_samples"] == 4410


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--mixed_precision bf16 --quantise_bits 8 --quantise_min_mb 0.0001"])
def test_the_preset_learns_from_scratch(short_sets, tmp_path, flags):
    flags += f" --dataset {short_sets / 'songs'} --width 8 --max_steps 40 --learning_rate 3e-3 --one_batch"
    losses = [row["loss"] for row in rows(train_htdemucs(tmp_path, f"{flags} --log_every 5"), "loss")]
    assert losses[-1] < 0.7 * losses[0]


@pytest.fixture
def songs(tmp_path):
    """Two songs with different instruments, one of them mono, and each one's stems."""
    stems = {
        "one": {"vocals": hiss(2, 9000), "drums": hiss(2, 9000, seed=1), "bass": hiss(1, 9000, seed=2)},
        "two": {"vocals": hiss(2, 9000, seed=3), "piano": hiss(2, 9000, seed=4)},
    }
    for title, song in stems.items():
        for name, stem in (song | {"mixture": sum(song.values())}).items():
            save(tmp_path / f"songs/{title}/{name}.wav", stem, 44100)
    return stems


@pytest.mark.parametrize("sources", ["Vocals", "no_vocals", "vocals no_vocals"])
def test_one_source_is_learned_against_all_the_others(songs, tmp_path, sources):
    folder = tmp_path / "songs"
    flags = f"--dataset {folder} --valid_dataset {folder} --test_dataset {folder} --sources {sources}"
    args = arguments("separate", "run", flags)
    found, test_songs = load_songs(args)
    assert args.model.sources == ("vocals", "no_vocals")
    for item in found.train + found.valid + test_songs:
        assert set(item.parts) == {"vocals", "no_vocals", "mixture"}
        rest = sum(stem for name, stem in songs[item.name].items() if name != "vocals")
        assert snr(rest, item.parts["no_vocals"].read()) > 70  # the cache holds 16 bits


def test_a_model_of_merged_sources_is_scored_on_the_plain_stems(songs, tmp_path):
    one = tmp_path / "one"
    merged = tmp_path / "merged"
    for name, stem in songs["one"].items():
        save(one / f"song/{name}.wav", stem, 44100)
    save(merged / "song/vocals.wav", songs["one"]["vocals"], 44100)
    save(merged / "song/drums+bass.wav", songs["one"]["drums"] + songs["one"]["bass"], 44100)

    run = train("separate", tmp_path / "run", f"--dataset {one} --sources vocals drums+bass --max_steps 1")
    scores = score(run, one, tmp_path)["model"]
    assert np.isfinite(scores["nsdr_drums+bass"])
    assert scores == pytest.approx(score(run, merged, tmp_path)["model"])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("vocals drums+bass", r"no drums, bass for two, which drums\+bass needs"),
        ("drums no_vocals", "would count drums twice in one"),
        ("vocals+piano", "no piano for one"),
        ("vocals+drums+bass", "one has no stem left"),
        ("voice", "no voice for one, two"),
    ],
)
def test_sources_that_cannot_be_merged_are_refused(songs, tmp_path, sources, message):
    with pytest.raises(UserError, match=message):
        load_songs(arguments("separate", "run", f"--dataset {tmp_path / 'songs'} --sources {sources}"))


def test_a_sum_pads_short_stems_leaves_out_other_sums_and_follows_each_of_its_files(songs, tmp_path):
    stems = songs["one"]
    save(tmp_path / "songs/one/accompaniment.wav", stems["drums"] + stems["bass"], 44100)
    for samples in (9000, 2000):
        save(tmp_path / "songs/one/drums.wav", stems["drums"][:, :samples], 44100)
        flags = f"--dataset {tmp_path}/songs --valid_dataset {tmp_path}/songs --sources vocals"
        found, _ = load_songs(arguments("separate", "run", flags))
        (song,) = [item for item in found.train if item.name == "one"]
        expected = stems["bass"] + stems["drums"] * (np.arange(9000) < samples)
        assert snr(expected, song.parts["no_vocals"].read()) > 70


@pytest.mark.parametrize(
    ("network", "config", "sizes"), [(HTDemucs, HTDemucsConfig, TINY), (HybridDemucs, HybridDemucsConfig, {"width": 4})]
)
def test_a_merged_source_starts_as_the_sum_of_its_stems(tmp_path, network, config, sizes):
    old = network(config(**sizes)).eval()
    new = network(config(**sizes, sources=("vocals", "no_vocals"))).eval()
    checkpoint.save_model(tmp_path, checkpoint.describe("separate", network, old.config), old.state_dict(), {})
    assert transfer_sources(new, str(tmp_path)).endswith("reused: vocals; summed: no_vocals.")

    # Opposite channels have a mean of zero. Any other mean is added to each stem, so a sum would hold it three times.
    wave = torch.randn(1, 1, 8192) * torch.tensor([[1.0], [-1.0]])
    with torch.no_grad():
        stems = old(wave)
        expected = torch.stack([stems[:, 3], stems[:, :3].sum(1)], 1)
        assert snr(expected.numpy(), new(wave).numpy()) > 80
