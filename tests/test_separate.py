import json
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchaudio
from support import (
    arguments,
    assert_resumes_exactly,
    assert_same,
    count,
    hiss,
    infer,
    load,
    parts,
    rows,
    run_main,
    save,
    score,
    snr,
    train,
    train_in_two,
    weights,
)

import train_separate
from common import checkpoint, demo
from common.audio import Sound
from common.errors import UserError
from common.run import state
from models.bandsplit import BandSplit, BandSplitConfig
from models.hdemucs import HybridDemucs, HybridDemucsConfig
from tasks import parse
from tasks.loading import load_checkpoint
from tasks.separate import load_songs, svd_loss
from tasks.separate.data import MUSDB_VALIDATION
from tasks.separate.inference import separate
from tasks.separate.scoring import song_scores, stem_scores

SOURCES = ["bass", "drums", "other", "vocals"]
SOLVER = (
    "--ema 0.5 0.9 --slow_ema 0.5 --slow_ema_every 2 --svd_penalty 1e-3 --svd_share 0.5 --svd_min_mb 0.01 "
    "--diffq 1e-2 --quantise_min_mb 0.01 --repitch_share 0.5 --shift_seconds 0.1"
)


@pytest.fixture(scope="module")
def separator(tmp_path_factory):
    flags = "--max_steps 60 --eval_every 30 --warmup_steps 5 --ema 0.5 0.99 --learning_rate 1e-2 --stem_speed 0"
    flags += " --max_eval_files 2 --valid_seconds 1"
    return train("separate", tmp_path_factory.mktemp("separator"), flags)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """At the model's own rate, so that the cache and score.py hear the same samples."""
    folder = tmp_path_factory.mktemp("held_out")
    for name, stem in demo.song(np.random.default_rng(9), 3).items():
        save(folder / "song0" / f"{name}.wav", stem, 44100)
    return folder


def songs(folder, titles, names, samples=9000):
    for index, title in enumerate(titles):
        for seed, name in enumerate(names):
            save(folder / title / f"{name}.wav", hiss(2, samples, seed=10 * index + seed), 44100)
    return folder


def test_small_beats_the_baseline_on_every_source(separator, tmp_path):
    scores = score(separator, "demo", tmp_path, "--museval")
    assert all(scores["model"][f"nsdr_{name}"] > scores["baseline"][f"nsdr_{name}"] + 0.5 for name in SOURCES)
    assert scores["model"]["museval_sdr_median"] > scores["baseline"]["museval_sdr_median"]


def test_the_best_of_raw_and_averaged_weights_is_kept_and_named(separator):
    found = {
        (row["step"], key): value for row in rows(separator) for key, value in row.items() if key.endswith("/nsdr")
    }
    assert len(set(found.values())) == 6
    step, key = max(found, key=found.get)
    name, record = key.split("/")[1].replace("nsdr", "raw"), checkpoint.read_record(separator / "best")
    assert (record["step"], record["weights"]) == (step, name)
    saved = state.read(state.checkpoint_path(separator, step))["parts"]
    assert_same(weights(separator, "best"), saved["model"] if name == "raw" else saved[name]["weights"])
    assert f"{name} weights" in (separator / "best" / "README.md").read_text()


def test_an_average_that_wins_is_the_one_saved(tmp_path, monkeypatch):
    values = iter([1.0, 3.0, 2.0])
    monkeypatch.setattr(train_separate.separate, "score_songs", lambda *_: {"nsdr": 0.0, "loss": -next(values)})
    run = train("separate", tmp_path, "--ema 0.5 0.9 --best_by loss")
    assert_same(weights(run, "best"), parts(run)["ema_0.5"]["weights"])
    assert_same(weights(run), parts(run)["model"])


@pytest.mark.parametrize(("rate", "channels", "samples"), [(44100, 2, 400_000), (48000, 1, 5000), (8000, 5, 80)])
def test_stems_sum_to_the_input(separator, tmp_path, rate, channels, samples):
    audio = 9 * hiss(channels, samples) + 0.2
    infer(separator, save(tmp_path / "a.wav", audio, rate), "--output_dir", tmp_path, "--shifts", 2, "--overlap", 0.6)
    stems = {name: load(tmp_path / "a" / f"{name}.wav")[0] for name in SOURCES}
    np.testing.assert_allclose(sum(stems.values()), audio, atol=1e-5)
    flags = ["--shifts", 2, "--overlap", 0.6, "--two_stems", "drums", "--batch_size", 1]
    infer(separator, tmp_path / "a.wav", "--output_dir", tmp_path / "two", *flags)
    np.testing.assert_allclose(load(tmp_path / "two" / "a" / "drums.wav")[0], stems["drums"], atol=1e-5)
    np.testing.assert_allclose(load(tmp_path / "two" / "a" / "no_drums.wav")[0], audio - stems["drums"], atol=1e-5)


def test_shifts_are_undone_and_repeatable(separator):
    model, _ = load_checkpoint(str(separator), "cpu")
    sound = Sound.of(sum(demo.song(np.random.default_rng(0), 3).values()), 44100)
    once, thrice, again = (separate(model, sound, shifts).read() for shifts in (1, 3, 3))
    np.testing.assert_array_equal(thrice, again)
    assert 15 < snr(once, thrice) < 80


def test_the_masker_can_part_a_centred_source_from_a_wide_one():
    centred, wide = torch.randn(1, 1, 4000).expand(1, 2, -1), torch.randn(1, 1, 4000) * torch.tensor([[1.0], [-1.0]])
    model = BandSplit(BandSplitConfig(audio_channels=2, width=4, depth=1, sources=("centred", "wide")))
    model.masks = lambda _: torch.eye(2).view(1, 2, 2, 1, 1)
    torch.testing.assert_close(model(centred + wide), torch.stack([centred, wide], 1))


def test_a_wrong_stem_lists_the_choices(separator, tmp_path):
    with pytest.raises(UserError, match="bass, drums, other, vocals"):
        infer(separator, "a.wav", "--output_dir", tmp_path, "--two_stems", "piano")


def test_resume_with_the_whole_solver_is_bit_for_bit_and_shows_history(tmp_path, capsys):
    whole = assert_resumes_exactly("separate", tmp_path, SOLVER)
    assert set(parts(whole)) == {"model", "optimizer", "ema_0.5", "ema_0.9", "slow_ema_0.5", "bit_widths"}
    capsys.readouterr()
    train("separate", whole, f"{SOLVER} --max_steps 6")
    assert "step 4: valid/slow_ema_0.5/nsdr" in capsys.readouterr().out


@pytest.mark.slow
def test_two_processes_run_the_whole_solver(held_out, tmp_path):
    run = train_in_two("separate", tmp_path, f"{SOLVER} --gradient_accumulation_steps 2 --test_dataset {held_out}")
    assert state.read_newest(run)["progress"]["samples"] == 4 * 2 * 2 * 2
    assert rows(run, "test/nsdr")[0]["test/nsdr"] == pytest.approx(
        score(run, held_out, tmp_path)["model"]["nsdr"], abs=0.01
    )


@pytest.mark.parametrize(("kind", "expected"), [("l1", [1, 2]), ("mse", [1, 4]), ("rmse", [1, 2])])
def test_losses(kind, expected):
    estimate = torch.tensor([1.0, -2.0]).view(1, 2, 1, 1).expand(3, 2, 2, 9)
    args = train_separate.Args(model=BandSplitConfig(sources=("a", "b")), loss=kind)
    losses = train_separate.waveform_loss(lambda mixture: estimate, {"stems": 0 * estimate}, args)
    assert [loss.item() for loss in losses.values()] == pytest.approx([np.mean(expected), *expected], abs=1e-4)


def test_source_weights_and_clipping(tmp_path):
    flags = "--source_weights vocals=5 bass=0 --max_steps 1 --clip_norm 1e-3 --optimizer adam --weight_decay 0"
    (row,) = rows(train("separate", tmp_path, flags), "loss")
    assert row["loss"] == pytest.approx((row["loss_drums"] + row["loss_other"] + 5 * row["loss_vocals"]) / 7)
    moments = torch.cat([entry["exp_avg"].flatten() for entry in parts(tmp_path)["optimizer"]["state"].values()])
    assert row["grad_norm"] > 0.01
    assert (moments / 0.1).norm().item() == pytest.approx(1e-3, rel=1e-3)


def test_the_penalty_shrinks_singular_values(tmp_path):
    flags = "--svd_min_mb 0.01 --warmup_steps 0 --svd_penalty"
    weak, strong = (rows(train("separate", tmp_path / w, f"{flags} {w}"), "valid/nsdr")[0] for w in ("1e-12", "10"))
    assert strong["valid/svd_penalty"] < 0.99 * weak["valid/svd_penalty"]


def test_an_occasional_penalty_keeps_its_mean():
    layer, args = torch.nn.Linear(4, 4), train_separate.Args(svd_penalty=1, svd_min_mb=0, svd_share=0.25)
    with torch.no_grad():
        paid = np.array([float(svd_loss(Mock(model=layer, args=args, step=step))) for step in range(800)])
    assert (paid > 0).mean() == pytest.approx(0.25, abs=0.04)
    assert paid.max() == pytest.approx(4 * torch.linalg.matrix_norm(layer.weight, 2).item() ** 2, rel=1e-4)


@pytest.mark.parametrize("flags", ["--quantise_bits 4", "--diffq 100 --diffq_rate 0.6 --warmup_steps 0"])
def test_a_quantised_model_is_smaller_and_is_the_one_validated(separator, held_out, tmp_path, flags):
    valid = f"--valid_dataset {held_out} --valid_seconds 6 --log_every 1"
    run = train("separate", tmp_path, f"--init_from {separator} --quantise_min_mb 0.01 {valid} {flags}")
    small, plain = ((folder / "best" / "model.safetensors").stat().st_size for folder in (run, separator))
    assert small < 0.3 * plain
    assert rows(run, "megabytes")[-1]["megabytes"] * 2**20 == pytest.approx(small, rel=0.15)
    scored = score(run, held_out, tmp_path, "--overlap", 0)["model"]["nsdr"]
    assert checkpoint.read_record(run / "best")["scores"]["nsdr"] == pytest.approx(scored, abs=0.01)


@pytest.mark.parametrize("which", ["best", "latest"])
def test_the_test_set_gets_the_chosen_weights(separator, held_out, tmp_path, which):
    flags = f"--init_from {separator} --test_dataset {held_out} --test_weights {which} --eval_every 1 --test_every 2"
    run = train("separate", tmp_path, f"{flags} --max_steps 3 --learning_rate 2 --museval --save_stems")
    early, final = rows(run, "test/nsdr")
    best, last = (score(run / name, held_out, tmp_path)["model"]["nsdr"] for name in ("best", "last"))
    assert abs(best - last) > 0.2
    assert final["test/nsdr"] == pytest.approx(best if which == "best" else last, abs=0.01)
    assert ("test/museval_sdr_median" in early, "test/museval_sdr_median" in final) == (False, True)
    assert len(list(run.glob("test/song0/*.wav"))) == 4


def test_divergence_stops_the_run_from_its_step_on(tmp_path, capsys):
    run = train("separate", tmp_path, "--max_steps 9 --eval_every 1 --diverged_loss 99 0.01 --diverged_after 1 3")
    assert rows(run)[-1]["step"] == 3
    assert "diverged" in capsys.readouterr().out


def test_warm_start_takes_the_last_weights_and_the_optimiser_on_request(separator, tmp_path):
    for flag, steps in (("", 1), ("--init_optimizer", 61)):
        run = train(
            "separate", tmp_path / str(steps), f"--init_from {separator}/last --max_steps 1 --learning_rate 1e-9 {flag}"
        )
        assert_same(weights(run), weights(separator), atol=1e-6)
        assert max(entry["step"] for entry in parts(run)["optimizer"]["state"].values()) == steps


def test_silent_stems_are_redrawn_from_other_songs(tmp_path):
    save(songs(tmp_path, ["one", "two"], ["a", "b"]) / "one" / "a.wav", np.zeros(9000), 44100)
    for tries in (0, 30):
        args = arguments("separate", "run", f"--dataset {tmp_path} --redraw_silence {tries}")
        found = load_songs(args)[0].train
        stems = train_separate.song_example(found[0], np.random.default_rng(0), found, args)["stems"]
        assert stems.any((1, 2)).tolist() == [tries > 0, True]


def test_one_batch_repeats(tmp_path):
    losses = [
        row["loss"]
        for row in rows(train("separate", tmp_path, "--one_batch --log_every 1 --learning_rate 1e-9"), "loss")
    ]
    assert losses == pytest.approx([losses[0]] * 4)


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_sources_transfer_by_name(tmp_path, preset):
    args = train_separate.PRESETS[preset]
    sizes = {"width": 4} | ({"local_width": 2} if preset == "small" else {})
    old, new = (
        args.network(type(args.model)(**sizes, sources=names)).eval() for names in (("a", "b", "c"), ("c", "x", "a"))
    )
    checkpoint.save_model(tmp_path, checkpoint.describe("separate", args.network, old.config), old.state_dict(), {})
    said = checkpoint.transfer(new, str(tmp_path), "sources", new.source_axes())
    assert "reused: a, c; new: x; dropped: b" in said
    wave = torch.randn(1, old.audio_channels, 8192)
    if preset == "small":  # its gains share one softmax, so only their ratio carries over, at the points
        before, after = (model.masks(torch.ones(1, 1, 9, 257) * (1 + 1j))[..., :8] for model in (old, new))
        torch.testing.assert_close(before[:, 0] / before[:, 2], after[:, 2] / after[:, 0])
    else:
        torch.testing.assert_close(old(wave)[:, [0, 2]], new(wave)[:, [2, 0]])


def test_untidy_songs_train_and_a_missing_stem_is_named(separator, tmp_path, capsys):
    folder = songs(tmp_path / "songs", ["one", "two"], ["Piano", "vocals", "bass"])
    save(folder / "one" / "bass.wav", np.zeros(9000), 44100)
    save(folder / "two" / "vocals.wav", hiss(9003), 44100)
    run = train("separate", tmp_path / "run", f"--dataset {folder} --init_from {separator}")
    assert "reused: bass, vocals; new: piano" in capsys.readouterr().out
    assert json.loads((run / "best" / "config.json").read_text())["settings"]["sources"] == ["bass", "piano", "vocals"]
    assert score(run, folder, tmp_path)["files"][0]["model"]["nsdr_bass"] is None
    (folder / "two" / "Piano.wav").unlink()
    with pytest.raises(UserError, match="no piano for two"):
        train("separate", tmp_path / "again", f"--dataset {folder}")


@pytest.mark.parametrize("final", [False, True])
def test_musdb_uses_its_usual_validation_tracks(tmp_path, final):
    for index, title in enumerate(["A - Song", *MUSDB_VALIDATION]):  # of different lengths, so that none is a copy
        songs(tmp_path / "train", [title], ["a", "b", "mixture"], 501 + index)
    songs(tmp_path / "test", ["Unseen"], ["a", "b", "mixture"], 500)
    flags = f"--dataset {tmp_path} --test_dataset {tmp_path} --max_eval_files 99 --train_on_valid {final}"
    found, tests = load_songs(arguments("separate", "run", flags))
    assert len(found.valid) == 14
    assert {item.name for item in found.train} == {"A - Song", *(MUSDB_VALIDATION if final else [])}
    assert [item.name for item in tests] == ["Unseen"]


def test_a_quantised_paper_model_loads_back(tmp_path):
    flags = (
        f"--dataset demo --output_dir {tmp_path} --preset paper --width 4 --max_steps 2 --batch_size 1 --num_threads 1"
    )
    flags += " --segment_seconds 0.3 --valid_seconds 0.3 --ema --slow_ema --quantise_bits 8 --quantise_min_mb 0.01"
    flags += " --max_eval_files 1 --report false --gradient_accumulation_steps 1"
    run_main("separate", parse("separate", train_separate.PRESETS, None, flags.split()))
    infer(tmp_path, save(tmp_path / "a.wav", hiss(2, 100), 44100), "--output_dir", tmp_path)
    np.testing.assert_allclose(
        sum(load(tmp_path / "a" / f"{name}.wav")[0] for name in SOURCES), hiss(2, 100), atol=1e-6
    )


@pytest.mark.slow
def test_a_torchaudio_bundle_can_be_fine_tuned(tmp_path):
    """Random weights stand where torchaudio keeps its download."""
    released = torchaudio.models.hdemucs_high(["drums", "bass", "other", "vocals"])
    folder = Path(torch.hub.get_dir()) / "torchaudio" / "models"
    folder.mkdir(parents=True)
    torch.save(released.state_dict(), folder / "hdemucs_high_musdbhq_only.pt")
    flags = f"--dataset demo --output_dir {tmp_path} --init_from HDEMUCS_HIGH_MUSDB".split()
    args = parse("separate", train_separate.PRESETS, None, flags)
    assert (args.preset, args.model) == ("paper", HybridDemucsConfig())
    model = HybridDemucs(args.model)
    checkpoint.transfer(model, args.init_from, "sources", model.source_axes())
    assert count(model) == 83_639_368
    assert_same(model.state_dict(), released.state_dict())


def museval_scores(names, stems, estimates, rate):
    sounds = [Sound.of(np.concatenate(audio), rate) for audio in (stems, estimates)]
    return {name: value for name, value in song_scores(names, *sounds, museval=True).items() if "museval" in name}


def test_nsdr_and_museval_sdr_against_closed_forms():
    stems = hiss(2, 2, 3000)
    errors = np.repeat([0.1, 0.01, 1.0], 1000)
    nsdr = stem_scores(["a", "b"], stems, stems * 0.5)
    assert nsdr == pytest.approx(dict.fromkeys(["nsdr", "nsdr_a", "nsdr_b"], 20 * math.log10(2)))
    assert museval_scores(["a", "b"], stems, stems * (1 + errors), 1000)["museval_sdr_a"] == pytest.approx(20)
    stems[1, :, 2000:] = 0
    assert museval_scores(["a", "b"], stems, stems * (1 + errors), 1000)["museval_sdr_a"] == pytest.approx(30)


def test_museval_sdr_against_museval():
    """The figures are the medians of museval 0.4.1's `evaluate`, with `win` and `hop` of 2000, on these signals."""
    stems = hiss(2, 2, 9500) * np.linspace(0.1, 2, 9500)
    stems[1, :, 2000:4000] = 0
    estimates = 0.7 * stems + 0.2 * stems[::-1] + hiss(2, 2, 9500, seed=1) / 3
    ours = museval_scores(["a", "b"], stems, estimates, 2000)
    assert list(ours.values()) == pytest.approx([6.6085211, 6.6276177], abs=1e-3)
