"""Loading the wanted splits of a table with `datasets`, and no others.

`datasets` is slow to import, so each function imports it when called.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import as_user_error, require
from .request import Request, SplitSlice
from .store import cache_root, short_hash

if TYPE_CHECKING:
    import datasets

# For each extension of a table's file, the builder of `datasets` that reads it.
TABLE_FORMATS = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".tsv": "csv", ".jsonl": "json"}
SHARD_EXTENSIONS = (".parquet", ".arrow")  # files that make a folder or a repository a table
SAVED_MARKERS = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these
_TEST_SHARD = re.compile(r"test([._]\w+)*-")  # as in test-00000-of-00002.parquet


@dataclass
class Table:
    """The rows that were asked for."""

    rows: "datasets.Dataset"
    places: list[str]  # for each row, its split and its number there
    version: str  # changes when the content does


def _choose_slices(available: list[str], request: Request) -> list[SplitSlice]:
    """The splits that were asked for, else the one that suits the purpose, else the only one."""
    for term in request.slices:
        require(term.name in available, f"it has no split {term.name}, only {', '.join(available)}")
    if request.slices:
        return request.slices
    preferred = ["validation", "valid", "dev"] if request.purpose == "valid" else [request.purpose]
    matches = [name for name in preferred if name in available] or available
    require(len(matches) == 1, f"it has the splits {', '.join(available)}: choose one with --dataset_split")
    require(request.purpose == "test" or "test" not in matches[0], "it has only a test split, which is only scored")
    return [SplitSlice(matches[0])]


def _load_file(path: Path, request: Request) -> dict[str, "datasets.Dataset"]:
    import datasets

    options = {"delimiter": "\t"} if path.suffix == ".tsv" else {}
    table = datasets.load_dataset(TABLE_FORMATS[path.suffix], data_files=str(path), split="train", **options)
    return {"test" if _TEST_SHARD.match(path.name) else "train": table}


def _load_saved(path: Path) -> dict[str, "datasets.Dataset"]:
    import datasets

    saved = datasets.load_from_disk(str(path))
    if isinstance(saved, datasets.DatasetDict):
        return dict(saved)
    return {"test" if "test" in (path.name, str(saved.split)) else "train": saved}


def _load_chosen_splits(location: str, request: Request) -> dict[str, "datasets.Dataset"]:
    """`load_dataset` would fetch and prepare every split, so the builder is given only the files of those chosen."""
    import datasets

    # A folder for each choice, because `datasets` would take a part of the splits for all of them.
    choice = [term.name for term in request.slices] or request.purpose
    cache_dir = cache_root() / "tables" / short_hash([location, request.config, choice, request.purpose == "test"])
    builder = datasets.load_dataset_builder(location, request.config, cache_dir=str(cache_dir))
    if all_files := builder.config.data_files:  # without a connection there are none, and the cached splits are used
        chosen = datasets.data_files.DataFilesDict()
        for term in _choose_slices(list(map(str, all_files)), request):
            files = all_files[term.name]
            is_allowed = [request.purpose == "test" or not _TEST_SHARD.match(Path(file).name) for file in files]
            require(any(is_allowed), f"its split {term.name} holds only test shards, which are only scored")
            kept = [file for file, allowed in zip(files, is_allowed, strict=True) if allowed]
            chosen[term.name] = datasets.data_files.DataFilesList(kept, files.origin_metadata)
        builder.config.data_files = chosen
    builder.download_and_prepare(verification_mode="no_checks")  # the checks expect every split
    return dict(builder.as_dataset())


def load_table(request: Request, path: Path | None) -> Table:
    """Loads a table's file or folder, or without a `path` a Hub dataset. A test split is only given for testing."""
    import datasets

    location = str(path) if path else request.location
    with as_user_error(f"{request.location} is neither a folder here nor a dataset that could be loaded"):
        if path and path.is_file():
            splits = _load_file(path, request)
        elif path and any((path / marker).is_file() for marker in SAVED_MARKERS):
            splits = _load_saved(path)
        else:
            splits = _load_chosen_splits(location, request)
        slices = _choose_slices(list(map(str, splits)), request)

    pieces = []
    places = []
    versions = []
    for term in slices:
        split = splits[term.name]
        rows = term.rows(len(split))
        require(rows, f"{request.location} has no rows in the part of its split {term.name} that was asked for")
        pieces.append(split.select(rows))
        places += [f"{request.config or ''} {term.name} {row}" for row in rows]
        versions += [(file["filename"], os.path.getmtime(file["filename"])) for file in split.cache_files]
    table = datasets.concatenate_datasets(pieces) if len(pieces) > 1 else pieces[0]
    return Table(table, places, short_hash(versions))
