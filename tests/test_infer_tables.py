import numpy as np
import pytest
from support import ROOT, hiss, infer, load, save

from common.errors import UserError

MODEL = ROOT / "tests/fixtures/band_split"


def table_of(folder, audio_columns, **columns):
    """A parquet file with two rows, whose audio also lies in `folder`/COLUMN/."""
    import datasets

    for seed, name in enumerate(audio_columns):
        paths = [save(folder / name / f"{row}.wav", hiss(3000, seed=2 * seed + row)) for row in range(2)]
        columns[name] = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    table = datasets.Dataset.from_dict(columns)
    for name in audio_columns:
        table = table.cast_column(name, datasets.Audio(decode=False))
    table.to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"id": ["take.1", "take.2"]}, ["take.1.wav", "take.2.wav"]),
        ({"file": ["ann/a.flac", "../b.mp3"]}, ["ann/a.wav", "b.wav"]),
        ({}, ["rows.parquet/0.wav", "rows.parquet/1.wav"]),
    ],
)
def test_a_tables_rows_are_named_by_id_or_file_and_come_out_as_their_files_do(columns, names, tmp_path):
    infer(MODEL, table_of(tmp_path, ["audio"], **columns), "--output_dir", tmp_path / "rows")
    infer(MODEL, tmp_path / "audio", "--output_dir", tmp_path / "files")
    assert sorted((tmp_path / "rows").rglob("*.wav")) == [tmp_path / "rows" / name for name in names]
    for row, name in enumerate(names):
        np.testing.assert_array_equal(load(tmp_path / "rows" / name)[0], load(tmp_path / f"files/{row}.wav")[0])


def test_a_table_with_two_columns_of_audio_needs_one_named(tmp_path):
    table = table_of(tmp_path, ["clean", "noisy"], id=["a", "b"])
    with pytest.raises(UserError, match="--columns audio=COLUMN"):
        infer(MODEL, table, "--output_dir", tmp_path / "rows")
    infer(MODEL, table, "--output_dir", tmp_path / "rows", "--columns", "audio=noisy")
    infer(MODEL, tmp_path / "noisy", "--output_dir", tmp_path / "files")
    np.testing.assert_array_equal(load(tmp_path / "rows/b.wav")[0], load(tmp_path / "files/1.wav")[0])


def test_a_mistyped_file_is_not_taken_for_a_hub_dataset(tmp_path):
    with pytest.raises(UserError, match=r"^typo/a\.wav does not exist$"):
        infer(MODEL, "typo/a.wav", "--output_dir", tmp_path)
