"""infer.py's flags for speech units: one table for a whole data set, and the folds of `paper`."""

import io
import json
import uuid

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import ROOT, hiss, infer, load, save, score

from common.audio import open_sound, write
from common.errors import UserError
from models.vqvae import VQVAE
from tasks.inference import build_job
from tasks.loading import load_checkpoint

UNITS = ROOT / "tests/fixtures/fsq_units"
PAPER = ROOT / "tests/fixtures/vqvae"
NAMES = ["ann/é", "ann/z", "bob/a"]


@pytest.fixture
def corpus(tmp_path):
    for index, name in enumerate(NAMES):
        save(tmp_path / "set" / f"{name}.wav", hiss(1600 * (index + 1), seed=index))
    return tmp_path / "set"


def units_of_text_files(corpus, folder):
    infer(UNITS, corpus, "--units", "--output_dir", folder)
    return {name: [int(word) for word in (folder / f"{name}.txt").read_text().split()] for name in NAMES}


def read_table(path):
    if path.suffix == ".parquet":
        return {row["id"]: row["units"] for row in pyarrow.parquet.read_table(path).to_pylist()}
    return {row["id"]: row["units"] for row in map(json.loads, path.read_text("utf-8").splitlines())}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_table_holds_the_units_of_every_readable_file(corpus, tmp_path, kind, capsys, monkeypatch):
    expected = units_of_text_files(corpus, tmp_path / "text")
    (corpus / "bob/bad.wav").write_text("not audio")
    monkeypatch.setattr("tasks.unit_files._ROWS_PER_GROUP", 2)
    with pytest.raises(SystemExit, match="1"):
        infer(UNITS, corpus, "--units", "--format", kind, "--output_dir", tmp_path / "out")
    said = capsys.readouterr()
    assert "bad.wav" in said.err and "3 of 4 files" in said.out
    (table,) = (tmp_path / "out").iterdir()
    assert table.name == f"units.{kind}"
    assert read_table(table) == expected


def test_all_splits_of_a_hub_dataset_go_into_one_table(corpus, tmp_path, hub, monkeypatch):
    def shard(names):
        file = io.BytesIO()
        cells = [{"bytes": (corpus / f"{name}.wav").read_bytes(), "path": None} for name in names]
        pyarrow.parquet.write_table(pyarrow.table({"audio": cells, "id": names}), file)
        return file.getvalue()

    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # or it would ask a second host for features
    name = f"tester/set{uuid.uuid4().hex[:8]}"
    hub.datasets[name] = {"data/train.parquet": shard(NAMES[:2]), "data/test.parquet": shard(NAMES[2:])}
    infer(UNITS, name, "--dataset_split", "train+test", "--units", "--format", "parquet", "--output_dir", tmp_path)
    table = read_table(tmp_path / "units.parquet")
    assert list(table) == NAMES
    assert table == units_of_text_files(corpus, tmp_path / "text")


def test_a_table_replaces_no_input_and_is_not_replaced_by_an_empty_one(tmp_path):
    table = tmp_path / "units.parquet"
    table.write_text("kept")
    flags = ["--units", "--format", "parquet", "--output_dir", tmp_path]
    with pytest.raises(UserError, match="would replace or join the input"):
        infer(UNITS, table, *flags)
    (tmp_path / "bad.wav").write_text("not audio")
    with pytest.raises(UserError, match="no input could be encoded"):
        infer(UNITS, tmp_path / "bad.wav", *flags, "--overwrite")
    assert table.read_text() == "kept"


@pytest.fixture
def folds(monkeypatch):
    """The number of folds in each call of the sampler, which is replaced by one that gives a constant."""
    counts = []

    def generate(self, conditions, generator):
        counts.append(len(conditions))
        return conditions.new_full((len(conditions), 160 * conditions.shape[1]), 140).long()

    monkeypatch.setattr(VQVAE, "generate", generate)
    return counts


def test_fold_frames_chooses_the_folds_in_infer_and_in_score(folds, short_sets, tmp_path):
    clip = save(tmp_path / "a.wav", hiss(16000))
    for flags in ([], ["--fold_frames", 0], ["--fold_frames", 10]):
        infer(PAPER, clip, "--speaker", "alto", "--output_dir", tmp_path / "out", *flags)
        assert load(tmp_path / "out/a.wav")[0].shape == (1, 16000)
    assert folds == [5, 1, 10]
    score(PAPER, short_sets / "speech", tmp_path, "--recogniser", "none", "--fold_frames", 0)
    assert folds[3:] == [1, 1]


def test_fold_frames_leaves_the_loaded_model_as_it_is():
    model, task = load_checkpoint(str(PAPER))
    build_job([(model, task)], {"speaker": "alto", "fold_frames": 0})
    assert model.config.fold_frames == 24


def test_one_pass_is_what_a_model_that_was_trained_without_folds_gives(tmp_path):
    model, task = load_checkpoint(str(PAPER))
    clip = save(tmp_path / "a.wav", hiss(4160))
    infer(PAPER, clip, "--speaker", "alto", "--fold_frames", 0, "--output_dir", tmp_path / "out")
    model.config.fold_frames = 0
    write([tmp_path / "expected.wav"], build_job([(model, task)], {"speaker": "alto"}).process(open_sound(clip)), "wav")
    np.testing.assert_array_equal(load(tmp_path / "out/a.wav")[0], load(tmp_path / "expected.wav")[0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([UNITS, "a.wav", "--speaker", "alto", "--format", "jsonl"], "add --units"),
        ([UNITS, "a.wav", "--speaker", "alto", "--fold_frames", 0], "needs a paper model"),
        ([PAPER, "a.wav", "--speaker", "alto", "--fold_frames", -1], "between 0 and 1000"),
    ],
)
def test_flags_that_cannot_work_are_refused(words, message, tmp_path):
    with pytest.raises(UserError, match=message):
        infer(*words, "--output_dir", tmp_path)
