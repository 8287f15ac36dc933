"""The metadata.csv and metadata.jsonl files that describe the audio beside them, as in a `datasets` AudioFolder."""

import csv
import io
import json
import posixpath
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import first_line, warn_in_main_process
from .recordings import listing, typed_form

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
SPEAKER_COLUMNS = ("speaker", "speaker_id")  # the columns that name the speaker, unless --columns says otherwise


@dataclass
class Row:
    """One row of a metadata file."""

    files: dict[str, str]  # by role, paths from the data set's root; the role of a plain file_name column is "audio"
    speaker: str | None
    split: str | None


def _read_records(path: Path) -> list[dict]:
    """The rows as dictionaries. A spreadsheet may have saved them with semicolons or tabs."""
    text = path.read_text("utf-8-sig")
    if path.suffix == ".jsonl":
        return [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
    delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))


def _text(record: dict, column: str | None) -> str | None:
    value = record.get(column) if column else None
    return None if value is None else str(value).strip() or None


def read_metadata(root: Path, table: PurePosixPath, columns: dict[str, str]) -> list[Row]:
    """The rows of the metadata file `root / table`. `columns` maps roles to columns, as --columns does.

    Files are named by a `file_name` column, or by a ROLE_file_name column for each role.
    """
    try:
        records = _read_records(root / table)
    except UnicodeDecodeError:
        warn_in_main_process(f"{root / table} is ignored, because it is not in UTF-8: save it in that encoding")
        return []
    except (OSError, ValueError, TypeError, csv.Error) as error:
        warn_in_main_process(f"{root / table} is ignored, because it cannot be read ({first_line(error)})")
        return []
    names = list(dict.fromkeys(name for record in records for name in record if name))
    file_columns = {name.removesuffix("_file_name"): name for name in names if name.endswith("_file_name")}
    if "file_name" in names:
        file_columns["audio"] = "file_name"

    chosen = {}
    for role, column in columns.items():
        if column in names or column in file_columns:
            chosen[role] = file_columns.get(column, column)
        else:  # --columns may be meant for another source
            warn_in_main_process(f"{root / table} has no column {column!r}, only {listing(names, 20)}")
    speaker_column = chosen.pop("speaker", next((name for name in SPEAKER_COLUMNS if name in names), None))
    file_columns = chosen or file_columns
    if not file_columns:
        warn_in_main_process(f"{root / table} is ignored, because it has no file_name column")
        return []

    rows = []
    for record in records:
        files = {}
        for role, column in file_columns.items():
            if name := _text(record, column):
                path = posixpath.join(table.parent, name.replace("\\", "/"))
                if Path(name).is_absolute() and Path(name).is_relative_to(root.absolute()):
                    path = Path(name).relative_to(root.absolute()).as_posix()
                files[role] = typed_form(posixpath.normpath(path))
        if files:
            rows.append(Row(files, _text(record, speaker_column), _text(record, "split")))
    return rows
