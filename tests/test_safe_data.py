"""Held-out audio is never trained on, and speakers are never merged unasked."""

import json
import re
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import ROOT, hiss, infer, save, score, train

from common import demo
from common.errors import UserError

MODEL = ROOT / "tests/fixtures/band_split"
TABLE = "file_name,speaker,split\r\n1.wav,Zoë,train\r\n2.wav,José,train\r\n3.wav,José,test\r\n"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def touch(tmp_path):
    def touch(names, folder="set"):
        for name in names.split():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).touch()
        return tmp_path / folder

    return touch


@pytest.fixture
def record(tmp_path):
    """Saves a different short sound under each name."""
    seeds = iter(range(1000, 2000))
    return lambda names: [save(tmp_path / name, hiss(8000, seed=next(seeds))) for name in names.split()]


@pytest.fixture
def found(capsys):
    """What --dry_run lists, without the sources' names."""

    def found(flags="--dataset set", task="vqvae"):
        with pytest.raises(SystemExit, match="0"):
            train(task, "run", f"{flags} --dry_run")
        lines = re.findall(r"Found (?:\d+ speakers in \S+: ([^\n]*?\))\.|(\d+ songs))", capsys.readouterr().out)
        return "; ".join(map("".join, lines))

    return found


@pytest.fixture
def trained(capsys):
    """All that one step of training prints."""

    def trained(flags, task="enhance"):
        train(task, "run", f"{flags} --max_steps 1 --best_by loss" if task == "enhance" else f"{flags} --max_steps 1")
        return "".join(capsys.readouterr())

    return trained


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("ann/train/1.wav ann/test/1.wav bob/train/1.wav bob/test/2.wav", "ann (1), bob (1)"),
        *(
            (f"train/ann/1.wav train/bob/1.wav {name}/ann/2.wav", "ann (1), bob (1)")
            for name in ("eval", "test_set", "Holdout", "held-out", "TestData", "test_hard")
        ),
        ("ann/1.wav bob/1.wav holdout/ann/2.wav bob/test/2.wav", "ann (1), bob (1)"),
        ("Dev/1.wav Val/1.wav", "Dev (1), Val (1)"),
        ("train/Val/1.wav train/Latest/1.wav train/Testa/1.wav test/Val/2.wav", "Latest (1), Testa (1), Val (1)"),
    ],
)
def test_a_split_is_a_split_wherever_it_stands(touch, found, files, expected):
    touch(files)
    assert found() == expected


@pytest.mark.parametrize("form", ["{role}/{split}", "{split}/{role}", "{split}_{role}", "{role}/{split}-clean-100"])
def test_pairs_keep_their_splits(touch, found, form):
    for role in ("clean", "noisy"):
        touch("ann_1.wav bob_1.wav", "set/" + form.format(role=role, split="train"))
        touch("ann_1.wav cy_1.wav", "set/" + form.format(role=role, split="test"))
    assert found(task="enhance") == "ann (1), bob (1)"


def test_scoring_takes_the_test_split_alone(record, tmp_path):
    record("set/clean/train/a.wav set/noisy/train/a.wav set/clean/eval/b.wav set/noisy/eval/b.wav")
    assert [file["name"] for file in score(MODEL, "set", tmp_path)["files"]] == ["b"]


def test_a_song_may_have_any_title(touch, found):
    for title in ("Train", "Test", "Latest"):
        touch("vocals.wav drums.wav", f"set/{title}")
    assert found(task="separate") == "3 songs"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset set", "unknown split latest"),
        ("--dataset set --dataset_split trian", "no split trian, only latest, test, train"),
        ("--dataset set/train --dataset_split trian", "no split trian"),
        ("--dataset set --dataset_split eval", "only scored"),
        ("--dataset set/test set/train", "set/test is a test split"),
    ],
)
def test_an_unknown_or_mistyped_split_is_refused(touch, found, flags, message):
    touch("train/ann/1.wav latest/bob/1.wav test/cy/1.wav")
    with pytest.raises(UserError, match=message):
        found(flags)
    assert found("--dataset set --dataset_split train+latest") == "ann (1), bob (1)"


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "cp1252")),
        TABLE.replace(",", "\t").encode("utf-16"),
        f"sep=,\r\n{TABLE}".encode(),
        f"Takes, by day;;\r\n;;\r\n{TABLE.replace(',', ';')};;\r\n".encode("cp1252"),
        TABLE.replace("file_name,speaker,split", "File Name,Speaker,split ").replace("test", "Eval ").encode(),
        TABLE.replace("speaker", "client_id").encode(),
    ],
)
@pytest.mark.parametrize(("name", "source"), [("Metadata.CSV", "set"), ("list.csv", "set/list.csv")])
def test_a_table_gives_the_same_however_it_was_saved(touch, found, content, name, source):
    (touch("1.wav 2.wav 3.wav") / name).write_bytes(content)
    assert found(f"--dataset {source}") == "José (1), Zoë (1)"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.partition("\n")[2], "no header"),
        ("1|ann|Good day\n2|bob|Good night\n", "no header"),
        (TABLE.replace("Zoë", "Smith, Zoë"), "line 2 has a cell without a heading"),
        (TABLE.replace("Zoë", '"Zoë'), "cannot be read as a table"),
        (TABLE.replace("Zoë", ""), "1 rows without a speaker"),
        (TABLE.replace("test", "B"), "unknown split B"),
        (TABLE.replace("split", "subset"), "split=subset"),
        (TABLE.replace("speaker", "label"), "--columns speaker=label"),
    ],
)
@pytest.mark.parametrize("source", ["set", "set/metadata.csv"])
def test_a_table_that_is_in_doubt_is_refused(touch, found, content, message, source):
    (touch("1.wav 2.wav 3.wav") / "metadata.csv").write_text(content, "utf-8")
    with pytest.raises(UserError, match=message):
        found(f"--dataset {source}")


def test_metadata_is_never_ignored(touch, found):
    folder = touch("1.wav 2.wav metadata.xlsx")
    with pytest.raises(UserError, match="save it as CSV"):
        found()
    table = pyarrow.table({"file_name": ["1.wav", "2.wav"], "label": ["ann", "bob"]})
    pyarrow.parquet.write_table(table, folder / "metadata.parquet")
    assert found("--dataset set --columns speaker=label") == "ann (1), bob (1)"
    assert found("--dataset set --columns speaker=") == "set (2)"


def test_a_row_for_one_file_of_a_pair_holds_out_both(touch, found):
    folder = touch("clean/a_1.wav noisy/a_1.wav clean/b_1.wav noisy/b_1.wav")
    (folder / "metadata.csv").write_text("file_name,split\nnoisy/a_1.wav,train\nnoisy/b_1.wav,test\n")
    assert found(task="enhance") == "a (1)"


def test_a_list_has_the_splits_of_its_paths(touch, found):
    (touch("train/1.wav test/2.wav") / "list.csv").write_text("path,speaker\ntrain/1.wav,ann\ntest/2.wav,bob\n")
    assert found("--dataset set/list.csv") == "ann (1)"


def test_cells_stay_text(record, found, tmp_path):
    record("a.wav b.wav c.wav d.wav")
    (tmp_path / "list.csv").write_text("id,path,speaker\n001,a.wav,01\n1,b.wav,1\nNA,c.wav,3.1\n1e3,d.wav,3.10\n")
    (tmp_path / "list.jsonl").write_text('{"path": "a.wav", "speaker": 3.1}\n{"path": "b.wav", "speaker": 3.10}\n')
    assert found("--dataset list.csv") == "01 (1), 1 (1), 3.1 (1), 3.10 (1)"
    assert found("--dataset list.jsonl") == "3.1 (1), 3.10 (1)"
    infer(MODEL, "list.csv", "--output_dir", "out")
    assert {path.stem for path in tmp_path.glob("out/*.wav")} == {"001", "1", "NA", "1e3"}


def test_sources_keep_their_speakers_apart(touch, found):
    touch("ann/wavs/1.wav bob/wavs/1.wav cy/takes/1.wav di/takes/1.wav", ".")
    assert found("--dataset ann bob") == found("--dataset ann/wavs bob/wavs") == "ann (1); bob (1)"
    with pytest.raises(UserError, match="may be one speaker or not"):
        found("--dataset cy di")
    assert found("--dataset cy di --speaker_pattern '^([^/]+)/'") == "cy (1); di (1)"


@pytest.mark.parametrize("sources", ["a b", "a/metadata.csv b/metadata.csv"])
def test_numbered_speakers_of_two_tables_are_not_merged(touch, found, sources):
    def label(*speakers):
        for folder, speaker in zip("ab", speakers, strict=True):
            (touch("x.wav", folder) / "metadata.csv").write_text(f"file_name,speaker\nx.wav,{speaker}\n")

    label(0, 0)
    with pytest.raises(UserError, match="each have a speaker 0"):
        found(f"--dataset {sources}")
    for first, second in ((0, 1), ("ann", "ann")):
        label(first, second)
        assert found(f"--dataset {sources}") == f"{first} (1); {second} (1)"


def test_the_splits_of_one_table_share_their_numbered_speakers(touch, found):
    (touch("x.wav y.wav") / "list.csv").write_text("path,speaker,split\nx.wav,0,train_a\ny.wav,0,train_b\n")
    assert found("--dataset set/list.csv::train_a set/list.csv::train_b") == "0 (1); 0 (1)"


@pytest.mark.parametrize(
    ("held_out", "flags"),
    [("set/more", "--valid_dataset set/more"), ("other", "--valid_dataset other"), ("set/valid", ""), ("set/test", "")],
)
def test_a_copy_of_held_out_audio_is_not_trained_on(record, trained, tmp_path, held_out, flags):
    *_, original = record(f"set/ann/1.wav set/ann/2.wav noise/1.wav {held_out}/3.wav")
    shutil.copy(original, tmp_path / "set/ann/backup.wav")
    shutil.copy(original, tmp_path / "noise/babble.wav")
    said = trained(f"--dataset set --noise_dataset noise {flags}")
    assert "Training on 2 files" in said
    assert "held out: noise/babble.wav" in said


@pytest.mark.parametrize(("twin", "files"), [("second microphone", 1), ("another take", 2)])
def test_another_microphone_of_a_held_out_take_is_not_trained_on(trained, tmp_path, twin, files):
    first, second, third = (demo.voice(np.random.default_rng(seed), "alto", 2) for seed in (1, 2, 3))
    other = np.convolve(first, [0.3, 0.2], "same") if twin == "second microphone" else second
    for name, samples in {"train/p1/1_mic1": first, "train/p1/2_mic1": third, "valid/p1/1_mic2": other}.items():
        save(tmp_path / f"set/{name}.wav", samples, demo.RATE)
    assert f"Training on {files} files" in trained("--dataset set", "vqvae")


def test_a_test_song_is_not_trained_on(record, trained, tmp_path):
    record("set/A/vocals.wav set/A/drums.wav set/B/vocals.wav set/B/drums.wav")
    shutil.copytree(tmp_path / "set/B", tmp_path / "scored/C")
    assert "Training on 2 files" in trained("--dataset set --test_dataset scored", "separate")
    assert json.loads((tmp_path / "run/run.json").read_text())["flags"]["valid_each_dataset"] is False


def test_the_card_says_when_one_source_is_named_for_both(record, trained, tmp_path):
    record("set/1.wav set/2.wav")
    assert "Training on 2 files" in trained(f"--dataset set --valid_dataset {tmp_path}/set/", "vqvae")
    assert "the scores are on training audio" in (tmp_path / "run/last/README.md").read_text()


@pytest.mark.parametrize("name", ["test.tsv", "testing_list.txt", "filelists/eval.txt"])
def test_a_folder_whose_test_split_is_only_listed_is_refused(touch, found, name):
    folder = touch("ann/test_01.wav ann/test_01.txt bob/1.wav")
    assert found() == "ann (1), bob (1)"
    touch(name)
    with pytest.raises(UserError, match=f"{name} seems to list a test split"):
        found()
    (folder / "metadata.csv").write_text("file_name,split\nann/test_01.wav,test\nbob/1.wav,train\n")
    assert found() == "bob (1)"


def test_a_split_of_links_holds_out_their_targets(record, trained, tmp_path):
    record("set/ann/1.wav set/bob/1.wav set/cy/1.wav")
    (tmp_path / "set/test").mkdir()
    (tmp_path / "set/test/bob").symlink_to(tmp_path / "set/bob")
    said = trained("--dataset set", "vqvae")
    assert "Training on 2 files" in said and "held out: set/bob/1.wav" in said


@pytest.mark.parametrize(("column", "first"), [("usage", "Train"), ("usage", ""), ("subset", "")])
def test_splits_under_any_heading_are_not_ignored(touch, found, column, first):
    (touch("1.wav 2.wav") / "metadata.csv").write_text(f"file_name,speaker,{column}\n1.wav,a,{first}\n2.wav,b,test\n")
    with pytest.raises(UserError, match=f"split={column}"):
        found()
    assert found(f"--dataset set --columns split={column}") == "a (1)"


@pytest.mark.parametrize("other", ["example.wav", "mp3/ann/1.mp3"])
def test_a_folder_of_speakers_is_not_one_speaker(touch, found, other):
    touch(f"wav48/ann/1.wav wav48/bob/1.wav {other}")
    with pytest.raises(UserError, match="would be one speaker"):
        found()
    assert found("--dataset set/wav48") == "ann (1), bob (1)"


def test_the_demo_audio_replaces_no_file(touch):
    own = touch("bass/0.wav") / "bass/0.wav"
    demo.render(own.parents[1], "speech", "test")
    assert own.read_bytes() == b"" and len(list(own.parents[1].rglob("*.wav"))) == 12
