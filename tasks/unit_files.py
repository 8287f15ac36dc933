"""Files of unit ids: a text file for each recording, or one table for all."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, require
from common.files import MARK, atomic_write, write_text

TABLE_FORMATS = ("parquet", "jsonl")  # values of --format, and the files' extensions
_ROWS_PER_GROUP = 1000  # rows that are held in memory before they are written to a parquet file


def write_units(path: Path, units: np.ndarray) -> None:
    """Writes unit ids as one line of text, separated by spaces."""
    write_text(path, " ".join(map(str, units)) + "\n")


def read_units(path: Path) -> np.ndarray:
    """Reads unit ids (U,) from a text file."""
    try:
        return np.array(path.read_text("utf-8-sig").split(), np.int64)
    except (ValueError, OverflowError) as error:
        raise UserError(f"it is not a UTF-8 file of whole numbers between spaces ({error})") from None


def is_unit_file(path: Path) -> bool:
    """Whether a file holds just what `write_units` writes. That format has no room for a mark."""
    return re.fullmatch(rb"\d+( \d+)*\r?\n", path.read_bytes()) is not None


def write_unit_table(path: Path, named_units: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes a row with the columns `id` and `units` for each name and its ids. The file is whole or absent."""
    rows = ({"id": _as_utf8(name), "units": units.tolist()} for name, units in named_units)
    with atomic_write(path) as temporary:
        first_row = list(itertools.islice(rows, 1))
        require(first_row, f"no input could be encoded, so {path} is not written")
        write = _write_parquet if path.suffix.lower() == ".parquet" else _write_jsonl
        write(temporary, itertools.chain(first_row, rows))


def is_unit_table(path: Path) -> bool:
    """Whether a file is as `write_unit_table` left it. JSONL has no room for a mark, so its exact form counts."""
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        schema = pyarrow.parquet.read_schema(path)
        return schema.names == ["id", "units"] and schema.metadata == {b"software": MARK.encode()}
    with path.open("rb") as file:
        return all(re.fullmatch(rb'{"id": "([^"\\]|\\.)*", "units": \[[\d, ]*]}\n', line) for line in file)


def _as_utf8(name: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, which neither format can hold."""
    return name.encode(errors="backslashreplace").decode()


def _write_jsonl(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def _write_parquet(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    import pyarrow.parquet

    schema = pyarrow.schema({"id": pyarrow.string(), "units": pyarrow.list_(pyarrow.int32())}, {"software": MARK})
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))
