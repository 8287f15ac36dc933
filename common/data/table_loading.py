"""Reading a table: a text file with every cell as text, or the wanted splits of shards with `datasets`.

`datasets` is slow to import, so each function imports it when called.
"""

import csv
import io
import itertools
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import charset_normalizer

from ..errors import as_user_error, require
from .files import EXTENSIONS
from .layouts import named_split
from .request import Request
from .store import cache_root, short_hash

if TYPE_CHECKING:
    import datasets

SHARD_EXTENSIONS = (".parquet", ".arrow")  # files that make a folder or a repository a table
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
TABLE_FORMATS = (".csv", ".tsv", ".jsonl", *SHARD_EXTENSIONS, *WORKBOOKS)
SAVED_MARKERS = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these
_USUAL_HEADING = re.compile(r"\w*filename|file|path|audio|id|speaker(id)?|clientid|split|clean|noisy")


def column_key(name: str) -> str:
    """What is compared of a column's name, so that `Speaker ID` is `speaker_id`."""
    return re.sub(r"[\s_-]", "", name.lower())


def is_audio_path(cell: object) -> bool:
    return isinstance(cell, str) and os.path.splitext(cell.strip())[1].lower() in EXTENSIONS


def _find_header(text: str) -> tuple[str, int] | None:
    """The delimiter and the header's row: of the rows above the first audio file, that with the most usual names."""
    candidates = []
    for delimiter in "|\t;,":
        rows = list(itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 30))
        above = list(itertools.takewhile(lambda row: not any(map(is_audio_path, row)), rows))
        for index, row in enumerate(above):
            usual = sum(bool(_USUAL_HEADING.fullmatch(column_key(cell))) for cell in row)
            filled = sum(bool(cell.strip()) for cell in row)
            if usual or (filled and len(above) < len(rows)):
                candidates.append((usual, filled, index, delimiter == ",", delimiter))
    return (max(candidates)[-1], max(candidates)[2]) if candidates else None


def _csv_records(text: str) -> list[dict]:
    """The rows below the header, without blank ones. Transcripts in LJSpeech's form, ID|TEXT, give none."""
    header = _find_header(text)
    if header is None:
        require("|" in text.partition("\n")[0], "it has no header: add a first row such as file_name,speaker,split")
        return []
    delimiter, start = header
    # Common Voice leaves the quotation marks of its sentences as they are, where a spreadsheet would double them.
    quoting = csv.QUOTE_NONE if text.startswith("client_id\tpath") else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows = ([cell.strip() for cell in row] for row in itertools.islice(reader, start, None))
    names = [name.lower() for name in next(rows)]
    repeated = [name for name in names if name and names.count(name) > 1]
    require(not repeated, f"its header repeats {', '.join(set(repeated))}")
    records = []
    for row in filter(any, rows):
        cells = list(itertools.zip_longest(names, row))
        is_headed = all(name for name, cell in cells[1:] if cell)  # pandas leaves the first heading empty
        require(is_headed, f"line {reader.line_num} has a cell without a heading above it")
        records.append({name: cell or None for name, cell in cells if name})
    return records


def _json_record(line: str) -> dict:
    """A line's object. Numbers are text as they are written, except for samples and their rate."""
    as_text = json.loads(line, parse_int=str, parse_float=str)
    record = {}
    for name, value in json.loads(line).items():
        is_audio = isinstance(value, list | dict) or name.endswith("_rate")
        record[name.strip().lower()] = value if is_audio else as_text[name]
    return record


def read_file(path: Path) -> "datasets.Dataset":
    """Reads a table's file, whether it is a source itself or describes the audio beside it."""
    import datasets

    suffix = path.suffix.lower()
    require(suffix not in WORKBOOKS, f"{path} is a workbook, which is not read: save it as CSV UTF-8")
    with as_user_error(f"{path} cannot be read as a table"):
        if suffix in SHARD_EXTENSIONS:
            return datasets.load_dataset(suffix[1:], data_files=str(path), split="train")
        match = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        require(match is not None, "its encoding is unclear: save it as CSV UTF-8")
        text = str(match)
        if suffix == ".jsonl":
            records = [_json_record(line) for line in text.split("\n") if line.strip()]
        else:
            records = _csv_records(text)
        names = dict.fromkeys(name for record in records for name in record)
        return datasets.Dataset.from_dict({name: [record.get(name) for record in records] for name in names})


def _choose_splits(available: list[str], request: Request) -> list[str]:
    """The splits that were asked for, else the one that suits the purpose, else the only one."""
    if request.slices and len(available) > 1:  # within an only split, the request may mean a split column
        for term in request.slices:
            require(term.matches(available), f"it has no split {term.name}, only {', '.join(available)}")
        return [name for name in available if any(name in term.matches(available) for term in request.slices)]
    suitable = [name for name in available if named_split(name) == request.purpose]
    matches = [name for name in suitable if name in (request.purpose, "validation")] or suitable or available
    require(len(matches) == 1, f"it has the splits {', '.join(available)}: choose one with --dataset_split")
    is_allowed = request.purpose == "test" or named_split(matches[0]) != "test"
    require(is_allowed, "it has only a test split, which is only scored")
    return matches


def _load_saved(path: Path) -> dict[str, "datasets.Dataset"]:
    import datasets

    saved = datasets.load_from_disk(str(path))
    if isinstance(saved, datasets.DatasetDict):
        return dict(saved)
    return {"test" if "test" in (path.name, named_split(str(saved.split))) else "train": saved}


def _load_shards(location: str, request: Request) -> dict[str, "datasets.Dataset"]:
    """`load_dataset` would fetch and prepare every split, so the builder is given only the files of those chosen."""
    import datasets

    # A folder for each choice, because `datasets` would take a part of the splits for all of them.
    choice = [term.name for term in request.slices] or request.purpose
    cache_dir = cache_root() / "tables" / short_hash([location, request.config, choice, request.purpose == "test"])
    builder = datasets.load_dataset_builder(location, request.config, cache_dir=str(cache_dir))
    if all_files := builder.config.data_files:  # without a connection there are none, and the cached splits are used
        chosen = datasets.data_files.DataFilesDict()
        for name in _choose_splits(list(map(str, all_files)), request):
            files = all_files[name]
            kept = [file for file in files if request.purpose == "test" or named_split(Path(file).stem) != "test"]
            require(kept, f"its split {name} holds only test shards, which are only scored")
            chosen[name] = datasets.data_files.DataFilesList(kept, files.origin_metadata)
        builder.config.data_files = chosen
    builder.download_and_prepare(verification_mode="no_checks")  # the checks expect every split
    return dict(builder.as_dataset())


def load_splits(request: Request, path: Path | None) -> dict[str, "datasets.Dataset"]:
    """Loads a table's file or folder, or without a `path` a Hub dataset. A test split is only given for testing."""
    splits = {}
    if path and path.is_file():
        is_test_shard = "-of-" in path.name and named_split(path.stem) == "test"  # as test-00000-of-00002.parquet
        splits["test" if is_test_shard else "train"] = read_file(path)
    with as_user_error(f"{request.location} is neither a folder here nor a dataset that could be loaded"):
        if path and any((path / marker).is_file() for marker in SAVED_MARKERS):
            splits = _load_saved(path)
        splits = splits or _load_shards(str(path or request.location), request)
        return {name: splits[name] for name in _choose_splits(list(map(str, splits)), request)}
