"""A run replaces only what it wrote, publishes only what the user chose, and refuses what cannot be right."""

import json
import lzma
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from linear_run import prediction_error, train_linear
from support import ENCODER, ROOT, arguments, hiss, infer, load, rows, run_main, save, train

import models
import train_svc
from common import checkpoint, data
from common.errors import UserError, plain_errors
from common.flags import parse

FIXTURES = ROOT / "tests/fixtures"
SOURCE = FIXTURES / "input.wav"


@pytest.fixture
def name(hub, tmp_path):
    """A model id of this test's own."""
    return f"tester/{tmp_path.name.strip('_')}"


@pytest.fixture
def push(name):
    return f"--push_to_hub --hub_model_id {name}"


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "file",
    [
        *("samples/01 Take.wav", "run.json", "report.html", "metrics.jsonl", "best/README.md", "last/notes.txt"),
        *("checkpoints/step_5.pt", "snapshots/a.png", "tensorboard/events", "train_enhance.py"),
    ],
)
def test_a_new_run_refuses_a_folder_where_it_would_touch_other_files(tmp_path, monkeypatch, file):
    put(tmp_path / file, "{}")
    monkeypatch.setattr(data, "load", lambda *_, **__: pytest.fail("the audio was read"))
    with pytest.raises(UserError, match=f"has {file.split('/')[0]}, where a run would write"):
        train("enhance", tmp_path)
    assert contents(tmp_path) == {tmp_path / file: b"{}"}


def test_saved_stems_never_replace_a_test_set(tmp_path):
    put(tmp_path / "test/song/vocals.wav")
    with pytest.raises(UserError, match="has test, where"):
        train("separate", tmp_path, "--test_dataset demo --save_stems")


def test_saved_stems_never_replace_a_test_set_beside_a_run_that_has_begun(tmp_path):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    put(run / "test/song/vocals.wav")
    args = arguments("separate", tmp_path / "other", "--test_dataset demo --save_stems")
    args.output_dir = run
    with pytest.raises(UserError, match="has test, where"):
        args.check()


def test_a_best_model_whose_checkpoints_were_deleted_is_not_replaced(tmp_path):
    run = train_linear(tmp_path / "run")
    best = (run / "best" / checkpoint.WEIGHTS).read_bytes()
    other = max(train_linear(tmp_path / "other", "--seed 1").glob("checkpoints/*.pt"))
    for path in run.glob("checkpoints/*.pt"):
        path.unlink()
    with pytest.raises(UserError, match="has a model but no checkpoint"):
        train_linear(run, f"--resume_from {other} --max_steps 6")

    shutil.rmtree(run / "last")
    train_linear(run, "--seed 2")
    assert [path.read_bytes() for path in run.glob(f"set_aside_*_best/{checkpoint.WEIGHTS}")] == [best]


def test_an_edited_card_or_sample_is_kept_wherever_it_is(tmp_path):
    flags = "--eval_every 1 --keep_snapshots 1 --best_by loss --warmup_steps 0"
    train("enhance", tmp_path, f"{flags} --max_steps 1")
    cards = [tmp_path / "last/README.md", tmp_path / "snapshots/step_000000001/README.md"]
    samples = [min(tmp_path.glob("samples/*.wav")), min(tmp_path.glob("snapshots/*/samples/*.wav"))]
    for card in cards:
        card.write_text(f"{card.read_text()}My notes on {card.parent.name}.")
    for seed, sample in enumerate(samples):
        save(sample, hiss(1000, seed=seed))
    edited = {path.read_bytes() for path in cards + samples}

    train("enhance", tmp_path, f"{flags} --max_steps 4")
    assert checkpoint.read_record(tmp_path / "best")["step"] > 1
    assert edited <= set(contents(tmp_path).values())
    assert not (cards[1].parent / checkpoint.WEIGHTS).exists()


def test_a_folder_with_the_data_and_a_config_file_is_usable(tmp_path):
    save(tmp_path / "audio/a.wav", hiss(16000))
    put(tmp_path / "flags.yaml", "seed: 3")
    put(tmp_path / "README.md")
    (tmp_path / "samples").mkdir()
    before = contents(tmp_path)
    train_linear(tmp_path, f"--dataset {tmp_path / 'audio'} --config_path {tmp_path / 'flags.yaml'}")
    assert before.items() < contents(tmp_path).items()


def test_training_on_keeps_the_users_files_in_the_run_folder(tmp_path):
    flags = "--eval_every 1 --keep_snapshots 1 --keep_checkpoints 1 --best_by loss --warmup_steps 0"
    train("enhance", tmp_path, f"{flags} --max_steps 1")
    snapshot = tmp_path / "snapshots/step_000000001"
    mine = [tmp_path / "checkpoints/step_000000001_keep.pt", tmp_path / "samples/01 Take.wav"]
    mine += [snapshot / "notes.txt", snapshot / "samples/01 Take.wav"]
    for path in mine:
        put(path)
    put(tmp_path / "best/README.md", "my card")

    train("enhance", tmp_path, f"{flags} --max_steps 4 --report true")
    assert checkpoint.read_record(tmp_path / "best")["step"] > 1
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert contents(snapshot).keys() == set(mine[2:])
    assert [path.read_text() for path in tmp_path.glob("set_aside_*/README.md")] == ["my card"]


def test_a_hand_written_readme_on_the_hub_is_replaced_only_when_asked(hub, name, push, tmp_path):
    hub.repos[name] = {"README.md": b"---\nlicense: mit\n---\nMine"}
    with pytest.raises(UserError, match=r"README.md .* by hand.*--hub_overwrite"):
        train_linear(tmp_path, push)
    train_linear(tmp_path, f"{push} --hub_overwrite")
    assert b"Trained with fivefold" in hub.repos[name]["README.md"]


def test_a_card_that_is_edited_on_the_hub_during_a_run_or_before_it_stays(hub, name, push, tmp_path):
    train_linear(tmp_path, push)
    edited = hub.repos[name] | {"README.md": hub.repos[name]["README.md"].replace(b"## Use", b"## Thanks")}

    def edit(model, wave):
        hub.repos[name] = edited
        return prediction_error(model, wave)

    for _ in ("during", "before"):
        with pytest.raises(UserError, match="edited by hand"):
            train_linear(tmp_path, f"{push} --max_steps 5", edit)
    assert hub.repos[name] == edited


def test_a_base_model_is_replaced_only_by_a_fine_tuning_that_beats_it(hub, name, push, tmp_path):
    flags = f"{push} --best_by loss --warmup_steps 0 --max_steps 2 --eval_every 1 --hub_every_minutes 0"
    train("enhance", tmp_path / "base", flags)
    base = hub.repos[name]
    flags += f" --init_from {name}"
    with pytest.raises(UserError, match="has not beaten its base model"):
        train("enhance", tmp_path / "worse", f"{flags} --learning_rate 1e-30")  # which leaves the weights as they are
    assert hub.repos[name] == base

    better = train("enhance", tmp_path / "better", flags)
    assert hub.repos[name][checkpoint.WEIGHTS] == (better / "best" / checkpoint.WEIGHTS).read_bytes()
    with pytest.raises(UserError, match="not from the run"):  # what is there is not its base any more
        train("enhance", tmp_path / "worse", f"{flags} --max_steps 3")


@pytest.mark.parametrize(
    ("flags", "config", "is_private"),
    [("", "", True), ("--hub_private", "", True), ("--hub_private false", "", False), ("", "hub_private: no", False)],
)
def test_a_new_repository_is_private_unless_the_user_says_otherwise(
    hub, name, push, tmp_path, flags, config, is_private
):
    train_linear(tmp_path, f"{push} {flags} --config_path {put(tmp_path / 'flags.yaml', config)}")
    assert (name in hub.private) == is_private
    train_linear(tmp_path, f"{push} --max_steps 5")
    assert (name in hub.private) == is_private


def assert_no_path(files, *paths):
    for file, content in files.items():
        assert not [path for path in paths if str(path).encode() in content], file


def assert_in_no_order_of_time(frames):
    for singer in frames:
        values = [frame.numpy().tobytes() for frame in singer]
        assert values == sorted(values)
        assert len(set(values)) > 1


def assert_uploaded_frames_have_no_order(files):
    kept = safetensors.torch.load(files[checkpoint.WEIGHTS])["voices.kept"]
    backed_up = safetensors.torch.load(files["resume/state.safetensors"]).values()
    (twin,) = [tensor for tensor in backed_up if tensor.shape == kept.shape]
    assert_in_no_order_of_time([*kept, *twin])


def test_a_singing_model_is_published_without_paths_or_lyrics(hub, name, push, short_sets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(short_sets / "speech", "clients/acme")
    flags = f"{push} --hub_strategy checkpoint --dataset clients/acme --preview={SOURCE}"
    monkeypatch.setattr("sys.argv", ["train_svc.py", *flags.split(), "--output_dir", str(tmp_path / "run")])
    run = train("svc", tmp_path / "run", f"{flags} --max_steps 1")
    for files in (hub.repos[name], contents(run / "last"), contents(run / "snapshots")):
        assert_no_path(files, tmp_path, ROOT, "acme")
    assert_uploaded_frames_have_no_order(hub.repos[name])
    assert b"What the weights hold" in hub.repos[name]["README.md"]
    infer(name, SOURCE, "--output_dir", "here", "--speaker", "alto")

    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "another machine"))
    with pytest.raises(UserError, match=r"a local folder on the machine that trained.*--content_model"):
        infer(name, SOURCE, "--output_dir", "there", "--speaker", "alto")
    infer(name, SOURCE, "--output_dir", "there", "--speaker", "alto", "--content_model", ENCODER)
    np.testing.assert_array_equal(load("here/input.wav")[0], load("there/input.wav")[0])
    restored = train("svc", tmp_path / "elsewhere/run", f"{flags} --max_steps 2")
    assert [row["step"] for row in rows(restored, "valid/mel_distance")] == [1, 2]


def test_the_frames_of_a_short_recording_are_too_few_to_chain(tmp_path):
    save(tmp_path / "ann/take.wav", hiss(11025), 44100)  # 22 frames, of which three lie 70 ms apart
    run = train(
        "svc", tmp_path / "run", f"--dataset {tmp_path / 'ann'} --max_steps 1 --kept_frames 64 --judged_frames 2"
    )
    (frames,) = checkpoint.read_weights(str(run))["voices.kept"]
    assert torch.linalg.matrix_rank(frames.float(), rtol=1e-3) == 3


@pytest.fixture
def earlier(hub, tmp_path, monkeypatch):
    """The singing run of release 0.2.0, with its audio, in the working folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run_0.2_svc", tmp_path / "copy"))
    run = tmp_path / "copy/run"
    (packed,) = run.glob("checkpoints/*.xz")
    packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    monkeypatch.setitem(hub.repos, "fixtures/encoder", {path.name: path.read_bytes() for path in ENCODER.iterdir()})
    return run


def resume_singing(run, flags):
    words = f"--output_dir {run} --report false --num_threads 1 {flags}".split()
    run_main("svc", parse("svc", train_svc.PRESETS, None, words))


def test_an_earlier_releases_run_is_published_privately_without_paths_or_lyrics(hub, name, push, earlier):
    for file in (earlier / "run.json", earlier / "best/README.md"):
        file.write_text(file.read_text().replace("--dataset audio", "--dataset /home/ann/audio"))
    infer(earlier, SOURCE, "--output_dir", "before", "--speaker", "alto")
    resume_singing(earlier, f"{push} --hub_strategy checkpoint")
    assert name in hub.private
    assert_no_path(hub.repos[name], "/home/ann", earlier)
    assert_uploaded_frames_have_no_order(hub.repos[name])
    infer(name, SOURCE, "--output_dir", "after", "--speaker", "alto")
    np.testing.assert_array_equal(load("after/input.wav")[0], load("before/input.wav")[0])


def test_the_folder_names_in_an_earlier_releases_score_keys_are_not_published(hub, name, push, tmp_path):
    run = train_linear(tmp_path)
    record = checkpoint.read_record(run / "best")
    record["scores"] |= {"nsdr_on_acme": 1.0, "nsdr_bass_on_acme": 2.0, "nsdr_on_café": 3.0}
    checkpoint.save_model(run / "best", checkpoint.read_config(str(run)), checkpoint.read_weights(str(run)), record)
    put(run / "best/README.md", "a card of release 0.2, with nsdr_on_acme")
    put(run / "metrics.jsonl", json.dumps({"step": 4, "valid/nsdr_on_acme": 1.0}) + "\n")
    train_linear(run, f"{push} --hub_strategy checkpoint")
    assert_no_path(hub.repos[name], "acme", "_on_caf")
    assert checkpoint.read_record(run / "best")["scores"]["nsdr_on_dataset2"] == 3


def change_audio(file):
    audio, rate = load(file)
    save(file, audio[:, 100:], rate)


def test_only_an_earlier_releases_run_resumes_on_audio_that_reads_differently(earlier, capsys):
    trained_on = checkpoint.trained_on(str(earlier))
    change_audio(earlier.parent / "audio/alto/take.wav")
    resume_singing(earlier, "--max_steps 3")
    assert "corrected audio" in capsys.readouterr().err
    assert checkpoint.trained_on(str(earlier)) > trained_on
    resume_singing(earlier, "--max_steps 4")
    assert [checkpoint.read_record(folder)["step"] for folder in earlier.glob("set_aside_*_best")] == [2]
    assert json.loads((earlier / "run.json").read_text())["release"] == checkpoint.RELEASE

    change_audio(earlier.parent / "audio/alto/take.wav")
    with pytest.raises(UserError, match="training audio was"):
        resume_singing(earlier, "--max_steps 5")


def test_an_earlier_releases_run_is_refused_on_other_speakers_or_another_data_set(earlier):
    for seed, singer in enumerate(["alto", "bass"]):
        save(earlier.parent / "other" / singer / "take.wav", hiss(16000, seed=seed))
    with pytest.raises(UserError, match="training audio was"):
        resume_singing(earlier, "--max_steps 3 --dataset other")
    save(earlier.parent / "audio/tenor/take.wav", hiss(16000))
    with pytest.raises(UserError, match=r"singers was .*--init_from"):
        resume_singing(earlier, "--max_steps 3")


def test_the_built_in_networks_are_all_marked():
    assert all(network.is_built_in for network in models.networks().values())


@pytest.mark.parametrize(
    "flags",
    [
        *("--segment_seconds 44100", "--batch_size 100000", "--batch_size 5000 --segment_seconds 30"),
        *("--valid_seconds 1e9", "--num_workers 5000", "--num_threads 100000", "--learning_rate inf"),
        *("--gradient_accumulation_steps 1000000", "--ddp_timeout_minutes 1e15", f"--max_steps {10**400}"),
    ],
    ids=lambda flags: flags[:30],
)
def test_an_absurd_size_is_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        arguments("enhance", "run", flags)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_ends_in_one_line(tmp_path, allocate):
    with pytest.raises(SystemExit, match=r"^error: out of memory: lower --batch_size[^\n]*$"), plain_errors():
        train_linear(tmp_path, loss_function=lambda *_: allocate(2**55))
