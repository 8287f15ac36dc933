"""Naming the rows of a table, by their id or their file, so that results can be written under those names."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from .files import EXTENSIONS
from .layouts import place_pair
from .recordings import Layout

if TYPE_CHECKING:
    import datasets

FILE_COLUMNS = ("file", "file_name", "path")  # the columns in which a table may name each row's file
_MAX_NAME_BYTES = 200  # per path component; file systems allow 255, and output files add suffixes


def safe_name(value: str | int | None) -> str | None:
    """Turns an id or a path from a table into a relative path that stays inside an output folder, or into None.

    Only the last component is kept of an absolute path, a URL, or a path that contains "..".
    """
    if value is None:
        return None
    text = str(value).partition("::")[0]  # `datasets` writes a file in an archive as zip://FILE::ARCHIVE
    path = PureWindowsPath(text)  # splits at both kinds of slash, and knows drive letters
    parts = path.parts
    if path.anchor or "://" in text or ".." in parts:
        parts = (path.name,)
    for part in parts:
        is_valid = part.strip(". ") and part.isprintable() and not PureWindowsPath(part).drive
        if not is_valid or len(part.encode()) > _MAX_NAME_BYTES:
            return None
    return "/".join(parts) or None


def _name_from_file(file: str | int | None, layout: Layout, roles: Sequence[str]) -> str | None:
    """Names a row after its file, as that file would be named in a folder. Returns None if it gives no name."""
    name = safe_name(file)
    if name is None:
        return None
    path = PurePosixPath(name)
    if layout in ("speech", "noise") or path.suffix.lower() not in EXTENSIONS:
        return name
    if path.stem.lower() in (*roles, "mixture"):  # as in SONG/vocals.wav, where the folder names the item
        return safe_name(str(path.parent))
    if layout == "pairs":
        name, _, _ = place_pair(path, "")
        return safe_name(name)
    return safe_name(str(path.with_suffix("")))


def text_column(table: "datasets.Dataset", column: str) -> list[str | int | None]:
    """The values in a column of strings or integers. Any other column, or a missing one, gives None for each row."""
    dtype = getattr(table.features.get(column), "dtype", "")
    if dtype in ("string", "large_string") or dtype.startswith(("int", "uint")):
        return table.data.column(column).to_pylist()
    return [None] * len(table)


def audio_paths(table: "datasets.Dataset", column: str) -> list[str | None]:
    """The path that each cell of an audio column records, read without loading the audio."""
    import pyarrow

    cells = table.data.column(column)
    if pyarrow.types.is_struct(cells.type) and "path" in cells.type.names:
        return cells.flatten()[cells.type.get_field_index("path")].to_pylist()
    return [value if isinstance(value, str) else None for value in text_column(table, column)]


def row_names(table: "datasets.Dataset", source: str, layout: Layout, columns: dict[str, str]) -> list[str]:
    """Gives each row a unique name that is safe to use as a relative output path.

    Names come from the `id` column, else a file column, else the paths in an audio column: the first of these that
    names every row, or failing that the most rows. A row whose name is missing or shared is called SOURCE/ROW.
    """
    roles = list(columns)
    file_lists: list[Sequence[str | int | None]] = [text_column(table, column) for column in FILE_COLUMNS]
    file_lists += [audio_paths(table, column) for column in columns.values()]
    candidates = [[safe_name(value) for value in text_column(table, "id")]]
    for files in file_lists:
        candidates.append([_name_from_file(file, layout, roles) for file in files])

    prefix = safe_name(Path(source).name) or "table"  # the source may be "." or ".."
    fallbacks = [f"{prefix}/{row}" for row in range(len(table))]
    best: dict[int, str] = {}
    for names in candidates:
        # Some file systems ignore case, so names that differ only in case count as shared.
        counts = Counter(name.casefold() for name in [*names, *fallbacks] if name)
        unique = {row: name for row, name in enumerate(names) if name and counts[name.casefold()] == 1}
        if len(unique) > len(best):
            best = unique
    return [best.get(row, fallback) for row, fallback in enumerate(fallbacks)]
