import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchaudio
import transformers
from processes import run_forked
from support import (
    assert_infers_and_scores,
    assert_resumes_exactly,
    assert_same,
    count,
    hiss,
    infer,
    load,
    rows,
    save,
    score,
    train,
    weights,
    words,
)

from common import checkpoint, demo
from common.audio import Sound, resample
from common.errors import UserError
from models.vqvae import FADE, FOLD, HOP, VQVAE, Codebook, VQVAEConfig, jittered, join, mu_law
from tasks.vqvae.inference import encode, loudness, unit_statistics
from tasks.vqvae.scoring import UnitSpeakerClassifier

PAPER = (
    "--preset paper --codes 16 --code_width 4 --context_width 4 --sample_width 8 --decoder_width 8 --restart_after 2 "
    "--decoded_frames 2 --valid_seconds 0.05"
)
SMALL = "--batch_size 8 --width 32 --learning_rate 1e-2"
TINY = VQVAEConfig(width=8, codes=16, code_width=4, context_width=4, sample_width=8, decoder_width=12, restart_after=3)


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    return train("vqvae", tmp_path_factory.mktemp("converter"), f"{SMALL} --max_steps 30")


def speech(seconds, name="alto", rate=16000):
    return resample(demo.voice(np.random.default_rng(3), name, seconds).astype(np.float32), demo.RATE, rate)


def test_published_size_and_shapes():
    model = VQVAE(VQVAEConfig(speakers=tuple(map(str, range(102)))))
    assert count(model) == 12_561_088
    assert model.latents(torch.randn(1, 5120 + 2 * model.margin)).shape == (1, 16, 64)


def test_the_decoder_is_taught_each_sample_from_the_one_before():
    model, wave = VQVAE(TINY).eval(), torch.from_numpy(hiss(1, 640 + 960))
    previous, teach = [], model.teacher_forced
    model.teacher_forced = lambda conditions, before: previous.append(before) or teach(conditions, before)
    logits, classes, _, _ = model(wave, torch.tensor([0]), slice(1, 3))
    assert logits.shape == (1, 320, 256)
    assert_same((previous[0], classes), (mu_law(wave[:, 639:959]), mu_law(wave[:, 640:960])))
    assert mu_law(torch.tensor([-1.0, 0, 1])).tolist() == [0, 128, 255]


@torch.no_grad()
def test_the_fast_sampler_agrees_with_teacher_forcing():
    model, conditions = VQVAE(TINY).double(), torch.randn(3, 2, 8).double()
    for parameter in model.parameters():
        parameter.mul_(6)  # so that the logits matter more than the noise
    drawn = model.generate(conditions, torch.Generator().manual_seed(1))
    generator = torch.Generator().manual_seed(1)
    noise = torch.cat([model.gumbel(3, generator) for _ in range(2)]).transpose(0, 1)
    logits = model.teacher_forced(conditions, torch.cat([torch.full((3, 1), 128), drawn[:, :-1]], 1))
    assert_same((logits + noise).argmax(-1), drawn)
    assert (noise.argmax(-1) != drawn).float().mean() > 0.5
    draws = (model.gumbel(100, generator)[..., :2] + torch.tensor([0.2, 0.8]).log()).argmax(-1)
    assert draws.float().mean().item() == pytest.approx(0.8, abs=0.01)


def test_folds_land_in_their_place_and_join_at_even_power():
    model = VQVAE(TINY).eval()
    model.conditions = lambda codes, _: torch.arange(2.0 * codes.shape[1])[None, :, None]
    model.generate = lambda conditions, _: 130 + conditions[..., 0].long().repeat_interleave(HOP, 1)
    frames = mu_law(model.decode(torch.zeros(1, 41, dtype=torch.long), 0)).view(82, HOP) - 130
    assert all((frames[index] == index).all() for index in range(82) if index % FOLD >= FADE)
    power = join(torch.randn(2000, 3, 600)).square().mean(0)
    assert 0.85 < power.min() < power.max() < 1.15
    assert join(torch.tensor([1.0, -1.0])[None, :, None].expand(1, 2, 600)).diff().abs().max() < 0.02


def test_the_codebook_starts_from_data_follows_its_formula_and_restarts_dead_codes():
    book, first = Codebook(TINY), torch.randn(1, 16, 4)
    ids, codes = book(first)
    torch.testing.assert_close(codes, first)
    assert sorted(ids[0].tolist()) == list(range(16))
    book(first[:, :1].expand(1, 5, 4) + 0.01)
    expected = (0.999 * first[0, 0] + 0.001 * 5 * (first[0, 0] + 0.01)) / (0.999 + 0.001 * 5)
    torch.testing.assert_close(book.vectors[ids[0, 0]], expected, atol=2e-6, rtol=0)
    torch.testing.assert_close(book.vectors[ids[0, 1:]], first[0, 1:])  # unused codes stay where they were
    before = book.vectors.clone()
    book(first * torch.nan)
    assert_same(book.vectors, before)
    for _ in range(6):  # three idle updates for most codes, and three more for the one that took their share
        ids, _ = book(torch.randn(1, 400, 4) + 50)
    assert len(ids.unique()) == 16


def test_a_step_that_overflowed_leaves_the_whole_codebook_as_it_was():
    book = Codebook(TINY)
    book(torch.randn(1, 16, 4))
    book(torch.randn(1, 2, 4))
    before = {name: tensor.clone() for name, tensor in book.state_dict().items()}
    book(torch.full((1, 16, 4), torch.inf))
    assert_same(book.state_dict(), before)


def test_on_cuda_the_grus_run_in_fp32_under_autocast(monkeypatch):
    """The tensors only claim to be on CUDA, where cuDNN would use fp16."""
    model, calls = VQVAE(TINY), []
    forward = torch.nn.GRU.forward

    def recorded(gru, x, state):
        calls.append((x.dtype, torch.is_autocast_enabled("cpu")))
        return forward(gru, x, state)

    monkeypatch.setattr(torch.nn.GRU, "forward", recorded)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr("models.vqvae.prefers_own", lambda x: False)
    with torch.autocast("cpu", torch.bfloat16):
        logits, *_ = model(torch.from_numpy(hiss(2, 640 + 960)), torch.tensor([0, 0]), slice(1))
    assert calls == [(torch.float32, False)] * 2
    assert logits.dtype == torch.bfloat16


def test_jitter():
    moves = jittered(torch.arange(5.0).expand(4000, 5)[..., None], 0.5)[..., 0] - torch.arange(5)
    assert [(moves[:, 2] == step).float().mean().item() for step in (-1, 0, 1)] == pytest.approx(
        [0.25, 0.5, 0.25], abs=0.03
    )
    assert (moves[:, 0].min(), moves[:, -1].max()) == (0, 0)


WATCHED = """
import os, torch, train_vqvae
from models.vqvae import Codebook
seen, forward = [], Codebook.forward

def watched(self, x):
    result = forward(self, x)
    if self.training:
        seen.append(x.detach())
        torch.save((seen, self.state_dict()), f"{args.output_dir}/rank{os.environ['RANK']}.pt")
    return result

Codebook.forward = watched
args = train_vqvae.parse("vqvae", train_vqvae.PRESETS, None)
train_vqvae.main(args)
"""


@pytest.mark.slow
def test_two_processes_end_with_one_codebook_that_saw_all_data(tmp_path):
    (tmp_path / "watched.py").write_text(WATCHED)
    flags = f"{PAPER} --gradient_accumulation_steps 2 --max_eval_files 2"
    run_forked(tmp_path / "watched.py", words("vqvae", tmp_path / "run", flags), processes=2)
    (seen, book), (other_seen, other_book) = (torch.load(tmp_path / f"run/rank{rank}.pt") for rank in (0, 1))
    assert not torch.equal(seen[0], other_seen[0])
    assert_same(book, other_book)
    replayed = Codebook(VQVAEConfig(codes=16, code_width=4, restart_after=2))
    for both in zip(seen, other_seen, strict=True):
        replayed(torch.cat(both))
    assert_same(replayed.state_dict(), book)
    assert_same(weights(tmp_path / "run")["codebook.sums"], book["sums"])


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("--mixed_precision bf16", 4), (PAPER, 4)],
)
def test_each_preset_resumes_bit_for_bit_infers_and_scores(short_sets, tmp_path, flags, steps):
    run = assert_resumes_exactly("vqvae", tmp_path, flags, steps)
    assert_infers_and_scores("vqvae", run, short_sets, tmp_path)


def test_paper_halves_its_rate_logs_its_losses_and_converts(tmp_path):
    run = train("vqvae", tmp_path, f"{PAPER} --halve_at 1 3 --log_every 1")
    logged = rows(run, "loss")
    assert [row["learning_rate"] for row in logged] == [4e-4, 2e-4, 2e-4, 1e-4]
    assert all(row["loss"] == pytest.approx(row["cross_entropy"] + row["loss_vq"]) for row in logged)
    assert all(1 <= row["perplexity"] <= 16.001 for row in logged)
    infer(run, save(tmp_path / "a.wav", hiss(701)), "--speaker", "bass", "--output_dir", tmp_path / "out")
    assert load(tmp_path / "out" / "a.wav")[0].shape == (1, 701)


def tiny_recogniser(folder):
    folder.mkdir()
    (folder / "vocab.json").write_text(
        json.dumps({name: index for index, name in enumerate(["<pad>", "|", *"ABCDEF"])})
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=8, conv_dim=[8] * 7, **sizes)).save_pretrained(
        folder
    )
    return folder


def test_the_speaker_id_decides_the_voice(tmp_path):
    converter = train("vqvae", tmp_path / "run", f"{SMALL} --max_steps 250")

    def timbre(audio):
        mel = torchaudio.transforms.MelSpectrogram(16000, n_mels=24)(torch.tensor(audio)).mean(1).log()
        return mel - mel.mean()

    source = save(tmp_path / "a.wav", speech(3, "tenor"))
    real = {name: timbre(speech(3, name)) for name in ("bass", "soprano")}
    for name in real:
        infer(converter, source, "--speaker", name, "--output_dir", tmp_path / name)
        spoken = timbre(load(tmp_path / name / "a.wav")[0][0])
        assert min(real, key=lambda other: torch.dist(spoken, real[other])) == name


@pytest.mark.parametrize(("seconds", "amplitude"), [(2, 1), (0.1, 1), (2, 1e-5)])
def test_the_loudness_of_a_sine_however_short_or_quiet(seconds, amplitude):
    sine = amplitude * np.sin(2 * np.pi * 1000 * np.arange(seconds * 16000) / 16000)
    assert loudness(Sound.of(sine, 16000)) == pytest.approx(-3.01 + 20 * math.log10(amplitude), abs=0.1)  # BS.1770


@pytest.mark.slow
def test_small_is_scored(converter, tmp_path):
    flags = [
        "--speakers",
        "bass",
        "soprano",
        "--judge_dataset",
        "demo",
        "--recogniser",
        tiny_recogniser(tmp_path / "asr"),
    ]
    scores = score(converter, "demo", tmp_path, *flags)
    assert len(scores["files"]) == 6
    assert scores["baseline"]["speaker_from_units"] == 0.5
    assert scores["model"]["bitrate"] == pytest.approx(50 * math.log2(scores["model"]["perplexity"]))
    assert scores["model"]["cer"] > 0  # the recogniser has random weights


def test_the_character_error_rate_of_known_transcripts(converter, short_sets, tmp_path, monkeypatch):
    """One substitution in 4 characters, and then two deletions and an insertion in 6."""
    assert "cer" not in score(converter, short_sets / "speech", tmp_path, "--recogniser", "none")["model"]
    transcripts = iter(["ABCD", "ABXD", "AB CDE", "B DEF"])
    monkeypatch.setattr("tasks.scoring.voice.Recogniser", lambda *_: lambda audio: next(transcripts))
    scores = score(converter, short_sets / "speech", tmp_path, "--recogniser", "stub")
    assert [file["model"]["cer"] for file in scores["files"]] == pytest.approx([1 / 4, 3 / 6])
    assert scores["model"]["cer"] == pytest.approx((1 / 4 + 3 / 6) / 2)
    assert scores["model"]["cer_pooled"] == pytest.approx((1 + 3) / (4 + 6))


@pytest.mark.parametrize(("rate", "seconds"), [(16000, 1.2345), (44100, 23)])
def test_conversion_keeps_duration_and_loudness(converter, tmp_path, rate, seconds):
    source = speech(seconds, rate=rate) * 0.3
    infer(
        converter,
        save(tmp_path / "a.wav", [source, source], rate),
        "--speaker",
        "bass",
        "--output_dir",
        tmp_path / "out",
    )
    (result,), found = load(tmp_path / "out" / "a.wav")
    assert (found, len(result)) == (16000, round(seconds * 16000))
    before, after = (
        torchaudio.functional.loudness(torch.from_numpy(x)[None], r) for x, r in ((source, rate), (result, found))
    )
    assert after.item() == pytest.approx(before.item(), abs=0.3)


def test_silence_and_tiny_clips_convert(converter, tmp_path):
    save(tmp_path / "in" / "silence.wav", np.zeros(3000))
    save(tmp_path / "in" / "tiny.wav", hiss(3))
    infer(converter, tmp_path / "in", "--speaker", "bass", "--output_dir", tmp_path)
    assert not load(tmp_path / "silence.wav")[0].any()
    assert load(tmp_path / "tiny.wav")[0].shape == (1, 3)


def test_chunked_units_are_those_of_the_whole_file():
    model, sound = VQVAE(TINY), Sound.of(speech(7.01), 16000)
    wave = torch.from_numpy(speech(2))[None]
    for _ in range(50):  # in training mode, this starts the codebook and settles the batch norms
        model.encode(wave / wave.abs().max())
    model.eval()
    whole, model.chunk_seconds = encode(model, sound), 2.5
    assert len(whole) == 351
    assert len(set(whole)) > 4
    np.testing.assert_array_equal(encode(model, sound), whole)


def test_a_unit_file_decodes_to_the_conversion(converter, tmp_path, capsys):
    clip = save(tmp_path / "a.wav", speech(1))
    infer(converter, clip, "--units", "--output_dir", tmp_path / "units")
    ids = (tmp_path / "units" / "a.txt").read_text().split()
    assert len(ids) == 50
    (tmp_path / "units" / "windows.txt").write_text("\r\n".join(ids), encoding="utf-8-sig")
    (tmp_path / "units" / "wrong.txt").write_text("1 2 512")
    with pytest.raises(SystemExit):
        infer(converter, tmp_path / "units", "--speaker", "tenor", "--output_dir", tmp_path / "decoded")
    assert "wrong.txt: this model's units run from 0 to 511" in capsys.readouterr().err
    infer(converter, clip, "--speaker", "tenor", "--output_dir", tmp_path / "converted")
    converted, decoded, windows = (
        load(tmp_path / f"{name}.wav")[0][0] for name in ("converted/a", "decoded/a", "decoded/windows")
    )
    np.testing.assert_array_equal(decoded, windows)
    np.testing.assert_allclose(decoded / decoded.std(), converted / converted.std(), atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--speaker", "nobody"]])
def test_a_wrong_or_missing_speaker_lists_the_choices(converter, tmp_path, flags):
    with pytest.raises(UserError, match="alto, bass, soprano, tenor"):
        infer(converter, "a.wav", "--output_dir", tmp_path, *flags)


def test_init_from_adds_speakers_and_keeps_the_known_ones(converter, tmp_path, capsys):
    for name in ("ann", "tenor"):
        save(tmp_path / "set" / name / "take" / "a.wav", speech(1))
    flags = f"--dataset {tmp_path / 'set'} --init_from {converter} --width 32 --learning_rate 1e-9"
    run = train("vqvae", tmp_path / "run", flags)
    assert "new: ann" in capsys.readouterr().out
    assert checkpoint.read_config(str(run))["settings"]["speakers"] == ["alto", "bass", "soprano", "tenor", "ann"]
    assert_same(weights(run)["voices.weight"][:4], weights(converter, "best")["voices.weight"], atol=1e-6)


def test_unit_statistics_and_the_unit_judge():
    assert unit_statistics(SimpleNamespace(codes=12), [np.array([0, 0, 5]), np.array([7])], 2) == {
        "bitrate": 3,
        "perplexity": 2**1.5,
        "code_usage": 0.25,
    }
    judge = UnitSpeakerClassifier({"a": [np.array([0, 0, 1])], "b": [np.array([1, 2, 2])]}, 4)
    assert (judge(np.array([0, 1, 3])), judge(np.array([2, 1]))) == ("a", "b")
