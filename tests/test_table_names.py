"""The items of a table are named by id or file. Names are unique and safe as paths, and do not affect training."""

import io

import datasets
import pytest
import soundfile
from support import arguments, hiss

from common import data
from common.args import DataArgs
from tasks.enhance.data import require_clean_only
from tasks.separate.data import MUSDB_VALIDATION, mark_musdb_validation

ROLES = {"speech": ["audio"], "pairs": ["clean", "noisy"], "songs": ["drums", "vocals"]}


def wav_bytes(seed):
    file = io.BytesIO()
    soundfile.write(file, hiss(900, seed=seed), 16000, format="WAV")
    return file.getvalue()


def write_table(folder, layout, cell_paths, **columns):
    """Writes rows.parquet, with a row for each path. "{}" in a path stands for the cell's role."""
    for index, role in enumerate(ROLES[layout]):
        columns[role] = [
            {"bytes": wav_bytes(2 * row + index), "path": path and path.format(role)}
            for row, path in enumerate(cell_paths)
        ]
    table = datasets.Dataset.from_dict(columns)
    for role in ROLES[layout]:
        table = table.cast_column(role, datasets.Audio(decode=False))
    folder.mkdir(exist_ok=True)
    table.to_parquet(folder / "rows.parquet")
    return str(folder / "rows.parquet")


def names(source, layout="speech"):
    return [item.name for item in data.find([source], layout, DataArgs([source]), "test")]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": ["a", "b.1"], "file": ["c.wav", "d.wav"]}, ["a", "b.1"]),
        ({"id": [7, 0]}, ["7", "0"]),
        ({"file": ["ann/c.wav", "bob/c.wav"], "path": ["e.wav", "f.wav"]}, ["ann/c.wav", "bob/c.wav"]),
        ({"file_name": ["c.wav", "d.wav"]}, ["c.wav", "d.wav"]),
        ({"path": ["e.wav", "f.wav"]}, ["e.wav", "f.wav"]),
        ({}, ["x.wav", "y.wav"]),
        ({"id": ["a", "a"], "file": ["c.wav", "d.wav"]}, ["c.wav", "d.wav"]),
        ({"id": [["a"], ["b"]]}, ["x.wav", "y.wav"]),
    ],
)
def test_names_come_from_the_id_or_else_the_file(tmp_path, columns, expected):
    assert names(write_table(tmp_path, "speech", ["x.wav", "y.wav"], **columns)) == expected


@pytest.mark.parametrize(
    ("layout", "cell_paths", "expected"),
    [
        ("pairs", ["{}/p232_001.wav", "p232_002.flac"], ["p232_001", "p232_002"]),
        ("songs", ["One/{}.wav", "Two.mp4"], ["One", "Two"]),
        ("songs", ["{}.wav"], ["rows.parquet/0"]),
        ("speech", [None, None], ["rows.parquet/0", "rows.parquet/1"]),
    ],
)
def test_files_name_items_as_in_a_folder_and_the_row_number_is_the_fallback(tmp_path, layout, cell_paths, expected):
    assert names(write_table(tmp_path, layout, cell_paths), layout) == expected


@pytest.mark.parametrize(
    ("cells", "first_name"),
    [(["/data/a.wav", None], "a.wav"), ([b"RIFF", None], "rows.parquet/0"), ([{"path": "a.wav"}, None], "a.wav")],
)
def test_a_file_column_may_be_the_audio_itself(tmp_path, cells, first_name):
    source = str(tmp_path / "rows.parquet")
    datasets.Dataset.from_dict({"file": cells}).to_parquet(source)
    items = data.find([source], "speech", DataArgs([source], columns=["audio=file"]), "test")
    assert [item.name for item in items] == [first_name, "rows.parquet/1"]


def test_only_rows_with_a_missing_or_shared_id_get_row_numbers(tmp_path):
    ids = ["a", "A", None, "rows.parquet/0", "b", "./b", "kept"]
    expected = [f"rows.parquet/{row}" for row in range(6)] + ["kept"]
    assert names(write_table(tmp_path, "speech", [None] * len(ids), id=ids)) == expected


def test_names_stay_inside_an_output_folder(tmp_path):
    shortened = {"/data/a": "a", "../../b": "b", "x/../c": "c", "C:\\data\\d": "d", "zip://x/e::f.zip": "e"}
    unusable = ["", ".", "..", "/", "x/..", "nul\0", "long" * 100, "./C:/x"]
    ids = [*shortened, *unusable]
    expected = [*shortened.values(), *(f"rows.parquet/{row}" for row in range(len(shortened), len(ids)))]
    assert names(write_table(tmp_path, "speech", [None] * len(ids), id=ids)) == expected


@pytest.mark.parametrize(
    ("layout", "ids", "prepare"),
    [
        ("songs", [*sorted(MUSDB_VALIDATION)[:4], *"zyxwvuts"], mark_musdb_validation),
        ("speech", [f"noisy/{letter}" for letter in "zyxwvutsrqpo"], require_clean_only),
    ],
)
def test_ids_change_neither_the_split_nor_the_examples(tmp_path, layout, ids, prepare):
    def load(source):
        args = arguments("enhance", tmp_path / "run")
        args.dataset = [source]
        audio = data.load(args, layout, 16000, prepare=prepare)
        examples = data.Examples(audio.train, lambda item, rng: data.clips([item])[0].crop(99, rng).tolist(), args)
        return audio, [examples[number] for number in range(24)]

    named, named_examples = load(write_table(tmp_path / "named", layout, [None] * len(ids), id=ids))
    numbered, numbered_examples = load(write_table(tmp_path / "numbered", layout, [None] * len(ids)))
    assert {item.name for item in named.train + named.valid} == set(ids)
    assert named.identity() == numbered.identity()
    assert [item.group for item in named.train] == [item.group for item in numbered.train]
    assert named_examples == numbered_examples
