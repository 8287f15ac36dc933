"""Reading a table, and what its rows say: their audio, speakers, splits and names.

A table is a source itself (`table_rows`), or is called metadata and describes the files beside it (`apply_metadata`).
"""

import csv
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow

from ..audio import Sound, check_format, open_sound
from ..errors import as_user_error, listing, require, warn_in_main_process
from .cache import Recording, short_hash
from .folders import EXTENSIONS, SPLIT_FOLDER, Folder, Layout, Row, find_splits, named_split, normalise_name, read_path

SHARD_EXTENSIONS = (".parquet", ".arrow")  # files that make a folder or a repository a table
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
TABLE_FORMATS = (".csv", ".tsv", ".jsonl", *SHARD_EXTENSIONS, *_WORKBOOKS)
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
_STREAMED_ROWS = 32  # how many rows of a shard are read as one table
Texts = list[str | None]  # a column, with None for its empty cells


def _column_key(name: str) -> str:
    """What is compared of a column's name, so that `Speaker ID` is `speaker_id`."""
    return re.sub(r"[\s_-]", "", name.lower())


def _is_audio_path(cell: object) -> bool:
    return isinstance(cell, str) and os.path.splitext(cell.strip())[1].lower() in EXTENSIONS


def _find_header(text: str) -> tuple[str, int] | None:
    """The delimiter, and the number of the header's row. That lies above the first row that names an audio file.

    The row with the most usual headings wins, then that with the most cells, then the last.
    """
    ranks = {}
    for delimiter in ",|;\t":  # of equal ranks, the first wins
        rows = list(itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 30))
        above = list(itertools.takewhile(lambda row: not any(map(_is_audio_path, row)), rows))
        for index, row in enumerate(above):
            usual = sum(bool(_USUAL_HEADING.fullmatch(_column_key(cell))) for cell in row)
            filled = sum(bool(cell.strip()) for cell in row)
            if usual or (filled and len(above) < len(rows)):
                ranks[delimiter, index] = (usual, filled, index)
    return max(ranks, key=lambda header: ranks[header], default=None)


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


def read_table(path: Path) -> Any:
    """Reads a table's file, as a `datasets.Dataset`."""
    import datasets  # slow to import, and --help does not need it

    suffix = path.suffix.lower()
    require(suffix not in _WORKBOOKS, f"{path} is a workbook, which is not read: save it as CSV UTF-8")
    with as_user_error(f"{path} cannot be read as a table"):
        if suffix in SHARD_EXTENSIONS:
            return datasets.load_dataset(suffix[1:], data_files=str(path), split="train")
        text = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        require(text is not None, "its encoding is unclear: save it as CSV UTF-8")
        if suffix == ".jsonl":
            records = [_json_record(line) for line in str(text).split("\n") if line.strip()]
        else:
            records = _csv_records(str(text))
        return datasets.Dataset.from_dict(_as_columns(records))


def _as_columns(records: list[dict]) -> dict[str, list]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _webdataset_tables(shard: Any) -> Iterator[pyarrow.Table]:
    """KEY.flac gives the column audio, KEY.clean.flac the column clean, and KEY.json the other columns."""
    roles: dict[str, None] = {}  # all so far, so that a file that a sample lacks is an empty cell
    for batch in shard.iter(_STREAMED_ROWS):
        records = []
        for index, key in enumerate(batch["__key__"]):
            sample = {name: cells[index] for name, cells in batch.items() if cells[index] is not None}
            files = {name.rpartition(".")[0] or "audio": sample[name] for name in sample if _is_audio_path(f"_.{name}")}
            roles |= dict.fromkeys(files)
            fields = sample["json"] if isinstance(sample.get("json"), dict) else {}
            labels = {name: str(value) for name, value in fields.items() if value is not None}
            for folder in filter(SPLIT_FOLDER.fullmatch, key.split("/")[:-1]):
                labels["split"] = f"{labels.get('split', '')} {folder}"  # of two names, the more held-out one wins
            records.append(labels | {"id": key} | {role: {"bytes": files.get(role)} for role in roles})
        yield pyarrow.table(_as_columns(records))


def stream_shard(shard: Any) -> Iterator[Any]:
    """Reads a `datasets.IterableDataset` of one file, as a `datasets.Dataset` for every few rows."""
    import datasets

    # Unless it is resharded into its row groups, a parquet file is read ahead into memory whole.
    parts = shard.reshard().with_format("arrow").iter(_STREAMED_ROWS) if shard.features else _webdataset_tables(shard)
    return (datasets.Dataset(part, fingerprint="streamed") for part in parts)


@dataclass
class Table:
    """A `datasets.Dataset`, and the roles that its columns play. No method but a cell's `open` reads any audio."""

    dataset: Any
    title: str  # names it in messages
    chosen: dict[str, str]  # from --columns: the column for each role, or "" for none
    needs_speakers: bool  # the model learns each voice, so speakers that are in doubt are refused
    part_of: str | None = None  # the split for which these rows are streamed, if they are only a few of a shard's

    @property
    def columns(self) -> list[str]:
        return self.dataset.column_names

    def find(self, *names: str) -> str | None:
        """The table's own spelling of the first of these columns that it has."""
        found = (column for name in names for column in self.columns if _column_key(column) == _column_key(name))
        return next(found, None)

    def texts(self, column: str | None) -> Texts:
        """A column as text, with the names of class labels. A column of audio or of lists is empty."""
        feature = self.dataset.features.get(column)
        if not getattr(feature, "dtype", "").startswith(("string", "large_string", "int", "uint", "float")):
            return [None] * len(self.dataset)
        values = self.dataset.data.column(column).to_pylist()
        if hasattr(feature, "names"):
            values = map(dict(enumerate(feature.names)).get, values)
        return [None if value is None else str(value).strip() or None for value in values]

    def fields(self, column: str) -> dict[str, pyarrow.ChunkedArray]:
        """The fields of a column whose cells have several, such as path and bytes."""
        cells = self.dataset.data.column(column)
        return dict(zip(cells.type.names, cells.flatten(), strict=True)) if pyarrow.types.is_struct(cells.type) else {}

    def paths(self, column: str) -> Texts:
        """The path that each cell of an audio column records."""
        fields = self.fields(column)
        return fields["path"].to_pylist() if "path" in fields else self.texts(column)

    def audio_columns(self) -> list[str]:
        """The columns that hold files or samples. Failing those, the ones that hold the paths of audio files."""
        kinds = {name: type(feature).__name__ for name, feature in self.dataset.features.items()}
        return (
            [name for name in self.columns if kinds[name] == "Audio"]
            or [name for name in self.columns if self._holds_samples(name)]
            or [name for name in self.columns if _is_audio_path(next(filter(None, self.texts(name)), None))]
        )

    def _holds_samples(self, column: str) -> bool:
        if fields := self.fields(column):
            return "array" in fields or "bytes" in fields
        return column == "audio" and self.dataset.data.column(column).type not in ("string", "large_string")

    def _refuse_other_split_column(self) -> None:
        """Refuses a column that tells splits apart, going by its heading or by its holding nothing but their names."""
        for name in self.columns:
            values = {value or "" for value in self.texts(name) if not _is_audio_path(value)}
            if _MAY_BE_SPLIT.search(name) or all(SPLIT_FOLDER.fullmatch(value) for value in values if value):
                kinds: set[str | None] = set(map(named_split, values))
                if self.part_of and any(kinds):  # the rows of other splits may lie elsewhere in the stream
                    kinds.add(self.part_of)
                remedy = f"give --columns 'split={name}', or --columns split= if it has none"
                require(len(kinds) < 2, f"{self.title} seems to have its splits in {name!r}: {remedy}")

    def assign_roles(self, audio_columns: list[str]) -> tuple[dict[str, str], dict[str, Texts]]:
        """The column for each role of audio, which by default has that role's name, and the cells of each label."""
        chosen = {}
        for role, name in self.chosen.items():
            chosen[role] = name and (self.find(name, f"{name}_file_name") or "")
            require(chosen[role] or not name, f"{self.title} has no column {name!r}, only {', '.join(self.columns)}")
        if "split" not in chosen and not self.find("split"):
            self._refuse_other_split_column()
        labels = {role: self.texts(chosen.pop(role, self.find(*names))) for role, names in _LABEL_COLUMNS.items()}
        if self.needs_speakers and any(labels["speaker"]):
            blank = labels["speaker"].count(None)
            require(not blank, f"{self.title} has {blank} rows without a speaker: name them")

        by_name = {_FILE_NAME.sub("", name) or "audio": name for name in audio_columns}
        if "audio" in audio_columns:
            by_name["audio"] = "audio"
        return chosen or by_name, labels

    def require_one_speaker(self, paths: Texts) -> None:
        """Refuses a table without speakers whose other columns, or whose files' folders, may tell of several."""
        if not self.needs_speakers or "speaker" in self.chosen:
            return
        hints = [name for name in filter(_MAY_BE_SPEAKER.search, self.columns) if len(set(self.texts(name))) > 1]
        problem = f"{self.title} has no speaker column among {listing(self.columns, 20)}"
        remedy = f"--columns speaker={hints[0] if hints else 'COLUMN'} or --speaker_pattern"
        folders = {PureWindowsPath(path).parent for path in paths if path}
        require(not hints and len(folders) < 2, f"{problem}: give {remedy}, or --columns speaker= if it is one speaker")

    def recordings(self, column: str, folder: Path) -> list[Recording]:
        """A recording for each cell of a column. A relative path starts from `folder`, or else from the working one."""
        files = [file["filename"] for file in self.dataset.cache_files] or [os.path.expanduser(self.title)]
        version = short_hash([(file, os.path.getmtime(file)) for file in files if os.path.exists(file)])
        contents = [cells.is_valid() for name, cells in self.fields(column).items() if name in ("bytes", "array")]
        recordings = []
        for row, path in enumerate(self.paths(column)):
            if path and not any(is_filled[row].as_py() for is_filled in contents):
                file = Path(path.replace("\\", "/"))
                is_from_here = file.exists() and not (folder / file).exists()
                recordings.append(Recording.of(file if is_from_here else folder / file))
            else:
                label = f"{self.title} row {row}, {column}"
                recordings.append(_Cell(label, f"{version} {row} {column}", None, self, column, row))
        return recordings


@dataclass(eq=False)
class _Cell(Recording):
    """Audio that a table itself holds: a file's bytes, or samples whose rate is in the cell or beside it."""

    table: Table
    column: str
    row: int

    def open(self, on_warning: Callable[[str], None] | None = None) -> Sound:
        columns = self.table.dataset.data
        cell = columns.column(self.column)[self.row].as_py()
        if not isinstance(cell, dict):
            cell = {"array" if isinstance(cell, list) else "bytes": cell}
        if cell.get("array") is None:
            require(isinstance(cell.get("bytes"), bytes), "the cell holds no audio")
            return open_sound(cell["bytes"], None, on_warning)
        rate = cell.get("sampling_rate") or cell.get("sample_rate")
        if not rate and (rate_column := self.table.find("sampling_rate", "sample_rate")):
            rate = columns.column(rate_column)[self.row].as_py()
        has_rate = isinstance(rate, int | float) and np.isfinite(rate)
        require(has_rate, "the cell holds samples without their rate: add a sampling_rate column")
        return _array_sound(cell["array"], int(rate or 0))


def _array_sound(values: list, rate: int) -> Sound:
    """Samples (samples,), or with two axes, of which the shorter is the channels. Integers are 16-bit PCM."""
    require(len({len(row) for row in values if isinstance(row, list)}) < 2, "its channels differ in length")
    samples = np.atleast_2d(values)
    require(samples.dtype.kind in "if" and samples.ndim == 2, "the cell holds a list, but not of samples")
    require(np.isfinite(samples).all(), "it holds NaN or infinite samples")
    if samples.dtype.kind == "i":
        require(np.abs(samples).max() <= 2**15, "its samples are integers of over 16 bits: store them as floats")
        samples = samples / 2**15
    if samples.shape[0] > samples.shape[1] > 0:
        samples = samples.T
    check_format(rate, len(samples))
    return Sound.of(samples, rate)


def _safe_name(value: str | None) -> str | None:
    """An id or a path as a relative path that stays inside an output folder, or None if it cannot be one.

    Only the last component is kept of an absolute path, a URL, or a path that contains "..".
    """
    text = (value or "").partition("::")[0]  # `datasets` writes a file in an archive as zip://FILE::ARCHIVE
    path = PureWindowsPath(text)  # splits at both kinds of slash, and knows drive letters
    parts = [path.name] if path.anchor or "://" in text or ".." in path.parts else path.parts
    for part in parts:
        is_valid = part.strip(". ") and part.isprintable() and not PureWindowsPath(part).drive
        if not is_valid or len(part.encode()) > _MAX_NAME_BYTES:
            return None
    return "/".join(parts) or None


def _name_from_file(file: str | None, layout: Layout, roles: Sequence[str]) -> str | None:
    """Names a row after its file, as that file would be named in a folder."""
    name = _safe_name(file)
    path = PurePosixPath(name or "")
    if layout in ("speech", "noise") or path.suffix.lower() not in EXTENSIONS:
        return name
    if path.stem.lower() in (*roles, "mixture"):  # as in SONG/vocals.wav, where the folder names the item
        return _safe_name(str(path.parent))
    return _safe_name(read_path(path, layout, "")[0] if layout == "pairs" else str(path.with_suffix("")))


def _row_names(table: Table, file_lists: list[Texts], layout: Layout, roles: list[str]) -> list[str]:
    """Gives each row a unique name that is safe to use as a relative output path.

    Names come from the `id` column, or else from one of `file_lists`: the first of these that names the most rows.
    A row whose name is missing or shared is called SOURCE/ROW.
    """
    candidates = [[_safe_name(value) for value in table.texts(table.find("id"))]]
    candidates += [[_name_from_file(file, layout, roles) for file in files] for files in file_lists]
    prefix = _safe_name(Path(table.title).name) or "table"  # the source may be "." or ".."
    fallbacks = [f"{prefix}/{row}" for row in range(len(table.dataset))]

    def unique(names: Texts) -> dict[int, str]:
        counts = Counter(name.casefold() for name in [*names, *fallbacks] if name)  # some file systems ignore case
        return {row: name for row, name in enumerate(names) if name and counts[name.casefold()] == 1}

    best = max(map(unique, candidates), key=len)
    return [best.get(row, fallback) for row, fallback in enumerate(fallbacks)]


def _row_splits(cells: Texts, recordings: list[Recording], layout: Layout) -> list[tuple[str, ...]]:
    """Each row's split: from the split column, or else from the folders in which its file parts from the others."""
    files = [recording.file.absolute() for recording in recordings if recording.file]
    if any(cells) or len(files) < len(recordings):
        return [(name,) if name else () for name in cells]
    depth = len(Path(os.path.commonpath([file.parent for file in files])).parts)
    return [names for _, names in find_splits([PurePosixPath(*file.parts[depth:]) for file in files], layout)]


def _stem_rows(table: Table, rows: list[Row], labels: dict[str, Texts], file_lists: list[Texts]) -> list[Row]:
    """Reads each row as one stem. Columns name its song and its stem, or else a path SONG/STEM.wav does."""
    paths = [PureWindowsPath(str(path)) for path in next(filter(all, file_lists), [])]
    songs = list(filter(None, labels["song"])) or [path.parent.name for path in paths]
    stems = list(filter(None, labels["stem"])) or [path.stem for path in paths]
    remedy = "give --columns song=COLUMN stem=COLUMN, if it has a row for each stem"
    is_complete = any(songs) and len(songs) == len(stems) == len(rows)
    require(is_complete, f"{table.title} has one column of audio among {', '.join(table.columns)}: {remedy}")
    names = {song: _safe_name(song) or f"song {number}" for number, song in enumerate(dict.fromkeys(songs))}
    return [
        Row(names[song], names[song], {stem.lower(): row.parts["audio"]}, split_names=row.split_names, key=song)
        for song, stem, row in zip(songs, stems, rows, strict=True)
    ]


def table_rows(table: Table, layout: Layout, folder: Path) -> list[Row]:
    """The rows of a table that is a source itself. The paths in its cells start from `folder`."""
    require(len(table.dataset), f"{table.title} has no rows below a header such as file_name,speaker,split")
    columns, labels = table.assign_roles(table.audio_columns())
    if len(columns) == 1:
        columns = {"audio": next(iter(columns.values()))}
    roles = {"songs": sorted(columns), "pairs": ["clean", "noisy"]}.get(layout, ["audio"])
    remedy = "give --columns " + " ".join(f"{role}=COLUMN" for role in roles or ["SOURCE"])
    require(roles and all(map(columns.get, roles)), f"{table.title} has {', '.join(table.columns)}: {remedy}")
    if not any(labels["speaker"]):
        table.require_one_speaker(table.paths(columns[roles[0]]))

    recordings = {role: table.recordings(columns[role], folder) for role in roles}
    splits = _row_splits(labels["split"], recordings[roles[0]], layout)
    file_lists = [table.texts(table.find(name)) for name in _FILE_COLUMNS]
    file_lists += [table.paths(columns[role]) for role in roles]
    source = Path(table.title)
    rows = []
    for row, name in enumerate(_row_names(table, file_lists, layout, roles)):
        speaker = labels["speaker"][row]
        group = f"{source.name}/{row}" if layout == "songs" else speaker or source.stem
        parts = {role: cells[row] for role, cells in recordings.items()}
        rows.append(Row(name, group, parts, split_names=splits[row], row=row, is_labelled=bool(speaker), key=row))
    return _stem_rows(table, rows, labels, file_lists) if layout == "songs" and len(roles) == 1 else rows


def metadata_files(folder: Folder) -> list[PurePosixPath]:
    """The tables that describe a folder. A workbook counts only where it has not been saved in another format."""
    found = [path for path in folder.others if path.stem.lower() == "metadata" and path.suffix.lower() in TABLE_FORMATS]
    saved = {path.parent for path in found if path.suffix.lower() not in _WORKBOOKS}
    return [path for path in found if path.suffix.lower() not in _WORKBOOKS or path.parent not in saved]


def _line_row(files: dict[str, Row], group: str) -> Row:
    """The pair or song of a metadata line that names a file for each role. It is named after its input."""
    first = files.get("noisy") or files.get("mixture") or next(iter(files.values()))
    is_named_by_folder = first.path.stem.lower() in files and len(first.path.parts) > 1  # as SONG/vocals.wav
    name = str(first.path.parent if is_named_by_folder else first.path.with_suffix(""))
    parts = {role.lower(): next(iter(files[role].parts.values())) for role in sorted(files)}
    return Row(name, group if "clean" in parts else name, parts, split_names=first.split_names, key=object())


def _locate(path: Path) -> str:
    """What is compared of a file's path."""
    return normalise_name(os.path.abspath(path))


def _label_files(table: Table, files: dict[str, Row], folder: Folder, layout: Layout) -> tuple[list[Row], bool]:
    """Gives the files the speakers and splits of their lines, in place.

    Returns a row for each line whose files all exist, and whether the table gives labels that every file needs.
    """
    columns, labels = table.assign_roles(list(filter(_FILE_NAME.search, table.columns)) or table.audio_columns())
    remedy = "add one, or rename the table"
    require(columns, f"{table.title} has no file_name column, only {', '.join(table.columns)}: {remedy}")
    if not any(labels["speaker"]) and len({row.path.parent for row in files.values()}) == 1:
        table.require_one_speaker([])

    lines = []
    missing = []
    cell_lists = map(table.texts, columns.values())
    for speaker, split, *cells in zip(labels["speaker"], labels["split"], *cell_lists, strict=True):
        names = {role: cell.replace("\\", "/") for role, cell in zip(columns, cells, strict=True) if cell}
        found = {role: row for role in names if (row := files.get(_locate(Path(table.title).parent / names[role])))}
        missing += [name for role, name in names.items() if role not in found]
        for row in found.values():
            row.is_listed = True
            if speaker and layout != "songs":
                row.group = speaker
                row.wrapper = None
                row.is_labelled = True
            if split:  # it settles a folder whose name is unknown
                row.split_names = (*filter(named_split, row.split_names), split)
        if found and len(found) == len(names):
            lines.append(_line_row(found, speaker or folder.name))

    has_labels = any(labels["split"]) or (layout == "speech" and any(labels["speaker"]))
    problem = f"{table.title} names no file that exists, such as {listing(missing, 1)}"
    require(lines or not has_labels, f"{problem}: give paths from its folder")
    if missing:
        warn_in_main_process(f"{folder.root} lacks {len(missing)} files that its metadata names: {listing(missing)}")
    return lines, has_labels


def apply_metadata(rows: list[Row], folder: Folder, tables: list[Table], layout: Layout) -> list[Row]:
    """Amends the rows of a folder's files by the tables that describe them, as in an AudioFolder.

    Files that a table of speakers or splits omits are left out. Lines that name whole pairs or songs replace the rows.
    """
    paths = [folder.root / path for path in folder.audio]
    files = dict(zip(map(_locate, paths), rows, strict=True))
    lines = []
    labelled_folders = set()
    for table in tables:
        if not len(table.dataset):
            warn_in_main_process(f"{table.title} is taken for transcripts, so the folders name the speakers and splits")
            continue
        own_lines, has_labels = _label_files(table, files, folder, layout)
        lines += own_lines
        if has_labels:
            labelled_folders.add(Path(table.title).parent)

    has_sets = layout in ("pairs", "songs") and any(len(line.parts) > 1 for line in lines)
    is_kept = [row.is_listed for row in rows]
    if not has_sets:  # a line for one file of a pair or a song keeps the others too
        keys = {row.key for row in rows if row.is_listed}
        keys |= {row.key for path, row in zip(paths, rows, strict=True) if labelled_folders.isdisjoint(path.parents)}
        is_kept = [row.key in keys for row in rows]
    if omitted := [str(path) for path, kept in zip(folder.audio, is_kept, strict=True) if not kept]:
        problem = f"{len(omitted)} files are left out, as its metadata omits them"
        warn_in_main_process(f"{folder.root}: {problem}: {listing(omitted)}")
    return lines if has_sets else list(itertools.compress(rows, is_kept))
