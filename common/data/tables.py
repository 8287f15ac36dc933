"""Making items of a table's rows. A cell may hold a file's bytes, its path, or an array of samples."""

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ..errors import require
from .files import EXTENSIONS
from .metadata import SPEAKER_COLUMNS
from .recordings import Item, Layout, Recording, from_file
from .request import Request
from .row_names import FILE_COLUMNS, audio_paths, row_names, safe_name, text_column
from .table_loading import Table

if TYPE_CHECKING:
    import datasets

# For each role that is not audio, the columns that play it unless --columns says otherwise.
_LABEL_COLUMNS = {
    "speaker": SPEAKER_COLUMNS,
    "song": ("song", "song_id", "track", "track_id", "title"),
    "stem": ("stem", "instrument", "source"),
}


def _audio_columns(table: "datasets.Dataset") -> list[str]:
    """The columns of the `Audio` type. Failing those, the ones that hold samples, or else the paths of audio files."""
    import datasets
    import pyarrow

    def holds_samples(name: str) -> bool:
        kind = table.data.column(name).type
        if pyarrow.types.is_struct(kind):
            return "array" in kind.names or "bytes" in kind.names
        return name == "audio" and not isinstance(table.data.column(name)[0].as_py(), str)

    def holds_paths(name: str) -> bool:
        first = next(filter(None, text_column(table, name)), None)
        return isinstance(first, str) and PurePosixPath(first).suffix.lower() in EXTENSIONS

    typed = [name for name, feature in table.features.items() if isinstance(feature, datasets.Audio)]
    return typed or list(filter(holds_samples, table.features)) or list(filter(holds_paths, table.features))


def _choose_columns(
    table: "datasets.Dataset", request: Request, layout: Layout
) -> tuple[dict[str, str], dict[str, str | None]]:
    """Returns the audio column for each role, sorted by role, and the column of the speaker, the song and the stem.

    --columns chooses them, except for noise. By default each audio column has the role of its own name.
    """
    available = ", ".join(table.features)
    columns = {} if layout == "noise" else dict(request.columns)
    for column in columns.values():
        require(column in table.features, f"{request.location} has no column {column!r}, only {available}")

    labels = {}
    for role, names in _LABEL_COLUMNS.items():
        labels[role] = columns.pop(role, next((name for name in names if name in table.features), None))
    columns = columns or {name: name for name in _audio_columns(table)}
    if len(columns) == 1:
        (only_column,) = columns.values()
        columns = {"audio": only_column}

    if layout == "songs":
        roles = sorted(columns)
    elif layout == "pairs":
        roles = ["clean", "noisy"]
    else:
        roles = ["audio"]
    remedy = " ".join(f"{role}=COLUMN" for role in roles) or "SOURCE=COLUMN"
    require(roles and set(roles) <= set(columns), f"{request.location} has {available}: give --columns {remedy}")
    return {role: columns[role] for role in roles}, labels


def _labels(table: "datasets.Dataset", column: str) -> list[str]:
    """A column as text, with the names of class labels in place of their numbers."""
    import datasets

    values = table.data.column(column).to_pylist()
    feature = table.features[column]
    if isinstance(feature, datasets.ClassLabel):
        values = feature.int2str(values)
    return [str(value) for value in values]


def _has_content(table: "datasets.Dataset", column: str) -> list[bool]:
    """For each cell, whether it holds the audio itself, and not only a path."""
    import pyarrow

    cells = table.data.column(column)
    if pyarrow.types.is_struct(cells.type):
        for name in ("bytes", "array"):
            if name in cells.type.names:
                return cells.flatten()[cells.type.get_field_index(name)].is_valid().to_pylist()
    return [False] * len(table)


def _recordings(table: Table, column: str, request: Request, folder: Path) -> list[Recording]:
    """A recording for each cell of a column. A relative path starts from `folder`, or else from the working one."""
    recordings = []
    cells = zip(table.places, audio_paths(table.rows, column), _has_content(table.rows, column), strict=True)
    for row, (place, path, has_content) in enumerate(cells):
        if path and not has_content:
            from_working_folder = Path(path).exists() and not (folder / path).exists()
            recordings.append(from_file(Path(path) if from_working_folder else folder / path))
        else:
            label = f"{request.location} row {row}, {column}"
            cell = f"{place} {column}"
            file = (table.rows, column, row)
            recordings.append(Recording(label, f"{table.version} {cell}", file, origin=("", cell)))
    return recordings


def _songs_from_stem_rows(
    table: "datasets.Dataset", column: str, recordings: list[Recording], labels: dict[str, str | None], source: str
) -> list[Item[Recording]]:
    """Groups a table with a row for each stem. Columns name its song and its stem, or else a path SONG/STEM.wav."""
    path_lists: list[list] = [*(text_column(table, name) for name in FILE_COLUMNS), audio_paths(table, column)]
    complete = [values for values in path_lists if all(values)]
    paths = [PurePosixPath(str(path).replace("\\", "/")) for path in complete[0]] if complete else []
    songs = _labels(table, labels["song"]) if labels["song"] else [path.parent.name for path in paths]
    stems = _labels(table, labels["stem"]) if labels["stem"] else [path.stem for path in paths]
    remedy = "give --columns song=COLUMN stem=COLUMN, if it has a row for each stem"
    require(any(songs) and stems, f"{source} has one column of audio among {', '.join(table.features)}: {remedy}")

    items: dict[str, Item[Recording]] = {}
    for song, stem, recording in zip(songs, stems, recordings, strict=True):
        name = safe_name(song) or f"song {len(items)}"
        item = items.setdefault(song, Item(name, name, {}))
        require(stem.lower() not in item.parts, f"{source} has two rows for {stem} of {song}: {remedy}")
        item.parts[stem.lower()] = recording
    return list(items.values())


def group_rows(table: Table, layout: Layout, request: Request, folder: Path) -> list[Item[Recording]]:
    """Makes an item of each row, named by its id or file if it has one. `folder` is where the table lies."""
    source = request.location
    columns, labels = _choose_columns(table.rows, request, layout)
    recordings = {role: _recordings(table, column, request, folder) for role, column in columns.items()}
    if layout == "songs" and len(columns) == 1:
        return _songs_from_stem_rows(table.rows, columns["audio"], recordings["audio"], labels, source)

    if layout == "songs":
        groups = [f"{Path(source).name}/{row}" for row in range(len(table.rows))]
    elif labels["speaker"]:
        groups = _labels(table.rows, labels["speaker"])
    else:
        groups = [Path(source).stem] * len(table.rows)
    items = []
    for row, name in enumerate(row_names(table.rows, source, layout, columns)):
        items.append(Item(name, groups[row], {role: cells[row] for role, cells in recordings.items()}, row=row))
    return items
