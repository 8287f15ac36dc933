"""Reading a table, and what its rows say: their audio, speakers, splits and names.

A cell may hold a file's bytes, its path, or an array of samples. `datasets` is slow to import, so each function
imports it when called.
"""

import csv
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

import charset_normalizer

from ..errors import as_user_error, listing, require
from .cache import cache_root, short_hash
from .files import EXTENSIONS
from .layouts import find_splits, named_split, place_pair
from .recordings import Item, Layout, Recording, from_file
from .request import Request

if TYPE_CHECKING:
    import datasets

Labels = dict[str, list[str | None]]  # for each role that is not audio, its value in each row

SHARD_EXTENSIONS = (".parquet", ".arrow")  # files that make a folder or a repository a table
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
TABLE_FORMATS = (".csv", ".tsv", ".jsonl", *SHARD_EXTENSIONS, *WORKBOOKS)
SAVED_MARKERS = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these
_USUAL_HEADING = re.compile(r"\w*filename|file|path|audio|id|speaker(id)?|clientid|split|clean|noisy")
# For each role that is not audio, the columns that play it unless --columns says otherwise.
_LABEL_COLUMNS = {
    "speaker": ("speaker", "speaker_id", "client_id"),
    "split": ("split",),
    "song": ("song", "song_id", "track", "track_id", "title"),
    "stem": ("stem", "instrument", "source"),
}
_MAY_BE_SPEAKER = re.compile(r"(?i)label|speaker|spk|singer|voice|talker|artist|reader|actor|person|participant|^name$")
_MAY_BE_SPLIT = re.compile(r"split|set$|partition|fold$", re.IGNORECASE)
_FILE_COLUMNS = ("file", "file_name", "path")  # the columns in which a table may name each row's file
_FILE_NAME = re.compile(r"(^|[ _-])file[ _-]?name$")  # ends the name of an AudioFolder's column, after any role
_MAX_NAME_BYTES = 200  # per path component; file systems allow 255, and output files add suffixes


def _column_key(name: str) -> str:
    """What is compared of a column's name, so that `Speaker ID` is `speaker_id`."""
    return re.sub(r"[\s_-]", "", name.lower())


def _is_audio_path(cell: object) -> bool:
    return isinstance(cell, str) and os.path.splitext(cell.strip())[1].lower() in EXTENSIONS


def _find_header(text: str) -> tuple[str, int] | None:
    """The delimiter and the header's row: of the rows above the first audio file, that with the most usual names."""
    candidates = []
    for delimiter in "|\t;,":
        rows = list(itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 30))
        above = list(itertools.takewhile(lambda row: not any(map(_is_audio_path, row)), rows))
        for index, row in enumerate(above):
            usual = sum(bool(_USUAL_HEADING.fullmatch(_column_key(cell))) for cell in row)
            filled = sum(bool(cell.strip()) for cell in row)
            if usual or (filled and len(above) < len(rows)):
                candidates.append((usual, filled, index, delimiter == ",", delimiter))
    return (max(candidates)[-1], max(candidates)[2]) if candidates else None


def _csv_records(text: str) -> list[dict]:
    """The rows below the header, without blank ones. Transcripts in LJSpeech's form, ID|TEXT, give none."""
    header = _find_header(text)
    if header is None:
        columns = list(zip(*(line.split("|")[1:] for line in text.split("\n") if line.strip()), strict=False))
        has_labels = any(len(set(cells)) > 1 and " " not in "".join(cells) for cells in columns)
        require(columns and not has_labels, "it has no header: add a first row such as file_name,speaker,split")
        return []
    delimiter, start = header
    # Common Voice leaves the quotation marks of its sentences as they are, where a spreadsheet would double them.
    quote = None if text.startswith("client_id\tpath") else '"'
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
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


def _read_file(path: Path) -> "datasets.Dataset":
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


def _load_splits(request: Request, path: Path | None) -> dict[str, "datasets.Dataset"]:
    """Loads a table's file or folder, or without a `path` a Hub dataset. A test split is only given for testing."""
    splits = {}
    if path and path.is_file():
        is_test_shard = "-of-" in path.name and named_split(path.stem) == "test"  # as test-00000-of-00002.parquet
        splits["test" if is_test_shard else "train"] = _read_file(path)
    with as_user_error(f"{request.location} is neither a folder here nor a dataset that could be loaded"):
        if path and any((path / marker).is_file() for marker in SAVED_MARKERS):
            splits = _load_saved(path)
        splits = splits or _load_shards(str(path or request.location), request)
        return {name: splits[name] for name in _choose_splits(list(map(str, splits)), request)}


def _find_column(table: "datasets.Dataset", *names: str) -> str | None:
    """The table's own spelling of the first of these columns that it has."""
    return next(
        (column for name in names for column in table.features if _column_key(column) == _column_key(name)), None
    )


def _texts(table: "datasets.Dataset", column: str | None) -> list[str | None]:
    """A column as text, with the names of class labels. An empty cell gives None, as does one of audio or a list."""
    feature = table.features.get(column)
    if not getattr(feature, "dtype", "").startswith(("string", "large_string", "int", "uint", "float")):
        return [None] * len(table)
    values = table.data.column(column).to_pylist()
    if hasattr(feature, "names"):
        values = map(dict(enumerate(feature.names)).get, values)
    return [None if value is None else str(value).strip() or None for value in values]


def _audio_columns(table: "datasets.Dataset") -> list[str]:
    """The columns of the `Audio` type. Failing those, the ones that hold samples, or else the paths of audio files."""
    import datasets
    import pyarrow

    def holds_samples(name: str) -> bool:
        kind = table.data.column(name).type
        if pyarrow.types.is_struct(kind):
            return "array" in kind.names or "bytes" in kind.names
        return name == "audio" and not pyarrow.types.is_string(kind) and not pyarrow.types.is_large_string(kind)

    def holds_paths(name: str) -> bool:
        return _is_audio_path(next(filter(None, _texts(table, name)), None))

    typed = [name for name, feature in table.features.items() if isinstance(feature, datasets.Audio)]
    return typed or list(filter(holds_samples, table.features)) or list(filter(holds_paths, table.features))


def _read_columns(
    table: "datasets.Dataset", audio_columns: list[str], request: Request, title: str
) -> tuple[dict[str, str], Labels]:
    """The audio column of each role, and the labels. Unless --columns chooses, audio has its column's name as role."""
    by_role = {_FILE_NAME.sub("", name) or "audio": name for name in audio_columns}
    if "audio" in audio_columns:
        by_role["audio"] = "audio"
    chosen = {}
    for role, name in request.columns.items():
        chosen[role] = name and (_find_column(table, name, f"{name}_file_name") or "")
        require(chosen[role] or not name, f"{title} has no column {name!r}, only {', '.join(table.features)}")

    if "split" not in chosen and not _find_column(table, "split"):
        for name in filter(_MAY_BE_SPLIT.search, table.features):
            kinds = {named_split(value) for value in _texts(table, name) if value}
            require(len(kinds) < 2, f"{title} seems to have its splits in {name!r}: give --columns 'split={name}'")
    labels = {}
    for role, names in _LABEL_COLUMNS.items():
        labels[role] = _texts(table, chosen.pop(role, _find_column(table, *names)))
    if request.needs_speakers and any(labels["speaker"]):
        require(
            all(labels["speaker"]), f"{title} has {labels['speaker'].count(None)} rows without a speaker: name them"
        )
    return chosen or by_role, labels


def _require_one_speaker(table: "datasets.Dataset", paths: list[str | None], request: Request, title: str) -> None:
    """Refuses a table without a speaker column whose other columns, or whose files' folders, may tell of several."""
    if not request.needs_speakers or "speaker" in request.columns:
        return
    hints = [name for name in filter(_MAY_BE_SPEAKER.search, table.features) if len(set(_texts(table, name))) > 1]
    problem = f"{title} has no speaker column among {listing(list(table.features), 20)}"
    remedy = f"--columns speaker={hints[0] if hints else 'COLUMN'} or --speaker_pattern"
    folders = {PureWindowsPath(path).parent for path in paths if path}
    require(not hints and len(folders) < 2, f"{problem}: give {remedy}, or --columns speaker= if it is one speaker")


def read_metadata(path: Path, request: Request, is_one_folder: bool) -> tuple[Labels, Labels]:
    """The files by role, and the labels, of a table that describes the audio beside it, as in an AudioFolder."""
    table = _read_file(path)
    if not len(table):
        return {}, {}
    file_columns = list(filter(_FILE_NAME.search, table.features)) or _audio_columns(table)
    columns, labels = _read_columns(table, file_columns, request, str(path))
    require(columns, f"{path} has no file_name column, only {', '.join(table.features)}: add one, or rename the table")
    if is_one_folder and not any(labels["speaker"]):
        _require_one_speaker(table, [], request, str(path))
    return {role: _texts(table, column) for role, column in columns.items()}, labels


def _safe_name(value: str | None) -> str | None:
    """Turns an id or a path from a table into a relative path that stays inside an output folder, or into None.

    Only the last component is kept of an absolute path, a URL, or a path that contains "..".
    """
    if value is None:
        return None
    text = value.partition("::")[0]  # `datasets` writes a file in an archive as zip://FILE::ARCHIVE
    path = PureWindowsPath(text)  # splits at both kinds of slash, and knows drive letters
    parts = path.parts
    if path.anchor or "://" in text or ".." in parts:
        parts = (path.name,)
    for part in parts:
        is_valid = part.strip(". ") and part.isprintable() and not PureWindowsPath(part).drive
        if not is_valid or len(part.encode()) > _MAX_NAME_BYTES:
            return None
    return "/".join(parts) or None


def _name_from_file(file: str | None, layout: Layout, roles: Sequence[str]) -> str | None:
    """Names a row after its file, as that file would be named in a folder. Returns None if it gives no name."""
    name = _safe_name(file)
    if name is None:
        return None
    path = PurePosixPath(name)
    if layout in ("speech", "noise") or path.suffix.lower() not in EXTENSIONS:
        return name
    if path.stem.lower() in (*roles, "mixture"):  # as in SONG/vocals.wav, where the folder names the item
        return _safe_name(str(path.parent))
    if layout == "pairs":
        name, _, _ = place_pair(path, "")
        return _safe_name(name)
    return _safe_name(str(path.with_suffix("")))


def _audio_paths(table: "datasets.Dataset", column: str) -> list[str | None]:
    """The path that each cell of an audio column records, read without loading the audio."""
    import pyarrow

    cells = table.data.column(column)
    if pyarrow.types.is_struct(cells.type) and "path" in cells.type.names:
        return cells.flatten()[cells.type.get_field_index("path")].to_pylist()
    return _texts(table, column)


def _row_names(table: "datasets.Dataset", source: str, layout: Layout, columns: dict[str, str]) -> list[str]:
    """Gives each row a unique name that is safe to use as a relative output path.

    Names come from the `id` column, else a file column, else the paths in an audio column: the first of these that
    names every row, or failing that the most rows. A row whose name is missing or shared is called SOURCE/ROW.
    """
    roles = list(columns)
    file_lists = [_texts(table, _find_column(table, column)) for column in _FILE_COLUMNS]
    file_lists += [_audio_paths(table, column) for column in columns.values()]
    candidates = [[_safe_name(value) for value in _texts(table, _find_column(table, "id"))]]
    for files in file_lists:
        candidates.append([_name_from_file(file, layout, roles) for file in files])

    prefix = _safe_name(Path(source).name) or "table"  # the source may be "." or ".."
    fallbacks = [f"{prefix}/{row}" for row in range(len(table))]
    best: dict[int, str] = {}
    for names in candidates:
        # Some file systems ignore case, so names that differ only in case count as shared.
        counts = Counter(name.casefold() for name in [*names, *fallbacks] if name)
        unique = {row: name for row, name in enumerate(names) if name and counts[name.casefold()] == 1}
        if len(unique) > len(best):
            best = unique
    return [best.get(row, fallback) for row, fallback in enumerate(fallbacks)]


def _has_content(table: "datasets.Dataset", column: str) -> list[bool]:
    """For each cell, whether it holds the audio itself, and not only a path."""
    import pyarrow

    cells = table.data.column(column)
    if pyarrow.types.is_struct(cells.type):
        for name in ("bytes", "array"):
            if name in cells.type.names:
                return cells.flatten()[cells.type.get_field_index(name)].is_valid().to_pylist()
    return [False] * len(table)


def _recordings(table: "datasets.Dataset", split: str, column: str, request: Request, folder: Path) -> list[Recording]:
    """A recording for each cell of a column. A relative path starts from `folder`, or else from the working one."""
    files = [file["filename"] for file in table.cache_files] or [str(request.path)]
    version = short_hash([(file, os.path.getmtime(file)) for file in files])
    recordings = []
    for row, (path, has_content) in enumerate(
        zip(_audio_paths(table, column), _has_content(table, column), strict=True)
    ):
        if path and not has_content:
            file = Path(path.replace("\\", "/"))
            recordings.append(from_file(file if file.exists() and not (folder / file).exists() else folder / file))
        else:
            label = f"{request.location} row {row}, {column}"
            cell = f"{request.config or ''} {split} {row} {column}"
            recordings.append(Recording(label, f"{version} {cell}", (table, column, row)))
    return recordings


def _splits_of_rows(labels: Labels, recordings: list[Recording], layout: Layout) -> list[tuple[str, ...]]:
    """Each row's split: from the split column, or else from the folders in which its files part from the others."""
    files = [recording.file.absolute() for recording in recordings if isinstance(recording.file, Path)]
    if any(labels["split"]) or len(files) < len(recordings):
        return [(name,) if name else () for name in labels["split"]]
    depth = len(Path(os.path.commonpath([file.parent for file in files])).parts)
    return [names for _, names in find_splits([PurePosixPath(*file.parts[depth:]) for file in files], layout)]


def _songs_from_stem_rows(
    table: "datasets.Dataset", column: str, rows: list[Item[Recording]], labels: Labels, source: str
) -> list[Item[Recording]]:
    """Groups a table with a row for each stem. Columns name its song and its stem, or else a path SONG/STEM.wav."""
    path_lists = [*(_texts(table, _find_column(table, name)) for name in _FILE_COLUMNS), _audio_paths(table, column)]
    paths = [PureWindowsPath(str(path)) for path in next(filter(all, path_lists), [])]
    songs = list(filter(None, labels["song"])) or [path.parent.name for path in paths]
    stems = list(filter(None, labels["stem"])) or [path.stem for path in paths]
    remedy = "give --columns song=COLUMN stem=COLUMN, if it has a row for each stem"
    is_complete = any(songs) and len(songs) == len(stems) == len(rows)
    require(is_complete, f"{source} has one column of audio among {', '.join(table.features)}: {remedy}")

    items: dict[str, Item[Recording]] = {}
    for song, stem, row in zip(songs, stems, rows, strict=True):
        name = _safe_name(song) or f"song {len(items)}"
        item = items.setdefault(song, Item(name, name, {}))
        require(stem.lower() not in item.parts, f"{source} has two rows for {stem} of {song}: {remedy}")
        item.parts[stem.lower()] = row.parts["audio"]
        item.split_names += row.split_names
    return list(items.values())


def group_rows(request: Request, layout: Layout, path: Path | None, folder: Path) -> list[Item[Recording]]:
    """Makes an item of each row of the table at `path`, or on the Hub. Paths in its cells start from `folder`."""
    import datasets

    source = request.location
    splits = _load_splits(request, path)
    table = datasets.concatenate_datasets(list(splits.values()))
    require(len(table), f"{source} has no rows below a header such as file_name,speaker,split")
    columns, labels = _read_columns(table, _audio_columns(table), request, source)
    if len(columns) == 1:
        columns = {"audio": next(iter(columns.values()))}
    roles = {"songs": sorted(columns), "pairs": ["clean", "noisy"]}.get(layout, ["audio"])
    remedy = " ".join(f"{role}=COLUMN" for role in roles) or "SOURCE=COLUMN"
    require(
        roles and all(map(columns.get, roles)), f"{source} has {', '.join(table.features)}: give --columns {remedy}"
    )
    columns = {role: columns[role] for role in roles}
    if not any(labels["speaker"]):
        _require_one_speaker(table, _audio_paths(table, columns[roles[0]]), request, source)

    recordings: dict[str, list[Recording]] = {role: [] for role in roles}
    for (split, rows), role in itertools.product(splits.items(), roles):
        recordings[role] += _recordings(rows, split, columns[role], request, folder)
    split_names = _splits_of_rows(labels, recordings[roles[0]], layout)
    if request.slices and list(splits) != ["train"]:  # which is what `datasets` calls an undivided table too
        own_splits = [split for split, rows in splits.items() for _ in range(len(rows))]
        split_names = [(split, *names) for split, names in zip(own_splits, split_names, strict=True)]
    items = []
    for row, name in enumerate(_row_names(table, source, layout, columns)):
        group = f"{Path(source).name}/{row}" if layout == "songs" else labels["speaker"][row] or Path(source).stem
        parts = {role: cells[row] for role, cells in recordings.items()}
        items.append(Item(name, group, parts, row=row, split_names=split_names[row]))
    if layout == "songs" and len(columns) == 1:
        return _songs_from_stem_rows(table, columns["audio"], items, labels, source)
    return items
