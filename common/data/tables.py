"""What the rows of a table say: their audio, speakers, splits and names.

A cell may hold a file's bytes, its path, or an array of samples.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from ..errors import require
from .files import EXTENSIONS
from .layouts import find_splits, named_split, place_pair
from .recordings import Item, Layout, Recording, from_file, listing
from .request import Request
from .store import short_hash
from .table_loading import column_key, is_audio_path, load_splits, read_file

if TYPE_CHECKING:
    import datasets

Labels = dict[str, list[str | None]]  # for each role that is not audio, its value in each row

# For each role that is not audio, the columns that play it unless --columns says otherwise.
_LABEL_COLUMNS = {
    "speaker": ("speaker", "speaker_id", "client_id"),
    "split": ("split",),
    "song": ("song", "song_id", "track", "track_id", "title"),
    "stem": ("stem", "instrument", "source"),
}
_MAY_BE_SPEAKER = re.compile(r"label|speaker|spk|singer|voice|talker|artist|reader|actor|person", re.IGNORECASE)
_MAY_BE_SPLIT = re.compile(r"split|set$|partition|fold$", re.IGNORECASE)
_FILE_COLUMNS = ("file", "file_name", "path")  # the columns in which a table may name each row's file
_FILE_NAME = re.compile(r"(^|[ _-])file[ _-]?name$")  # ends the name of an AudioFolder's column, after any role
_MAX_NAME_BYTES = 200  # per path component; file systems allow 255, and output files add suffixes


def _find_column(table: "datasets.Dataset", *names: str) -> str | None:
    """The table's own spelling of the first of these columns that it has."""
    return next((column for name in names for column in table.features if column_key(column) == column_key(name)), None)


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
        return is_audio_path(next(filter(None, _texts(table, name)), None))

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
        chosen[role] = _find_column(table, name, f"{name}_file_name") or ""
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
    table = read_file(path)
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
            recordings.append(Recording(label, f"{version} {cell}", (table, column, row), origin=("", cell)))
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


def table_items(request: Request, layout: Layout, path: Path | None, folder: Path) -> list[Item[Recording]]:
    """Makes an item of each row of the table at `path`, or on the Hub. Paths in its cells start from `folder`."""
    import datasets

    source = request.location
    splits = load_splits(request, path)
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
