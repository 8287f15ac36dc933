"""The files of the cache. A shard is an Arrow table that holds the rows of some entries, and never changes.

The last row of each entry describes it, as JSON in the column "entry". pyarrow and `datasets` are slow to import, so
each function imports them when called.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import atomic_write
from .leases import OPEN_SHARDS
from .recordings import Origin

if TYPE_CHECKING:
    import datasets

Row = dict[str, Any]
_BATCH_BYTES = 2**23  # rows are held in memory until they reach this size


@dataclass
class Location:
    """An entry that is in the cache."""

    shard: Path
    rows: range
    origin: Origin
    version: str
    checksum: str


def entry_rows(rows: Iterable[Row], origin: Origin, version: str, checksum: str) -> Iterator[Row]:
    """An entry's rows, with its description added to the last."""
    iterator = iter(rows)
    previous = next(iterator)
    for row in iterator:
        yield previous
        previous = row
    yield previous | {"entry": json.dumps([origin, version, checksum])}


def write_shard(folder: Path, columns: dict[str, str], rows: Iterable[Row]) -> Path:
    """Writes a new shard, whole or not at all. `columns` gives the name of each column's Arrow type."""
    import pyarrow

    schema = pyarrow.schema([(name, pyarrow.type_for_alias(kind)) for name, kind in columns.items()])
    schema = schema.append(pyarrow.field("entry", pyarrow.string()))
    path = folder / f"{uuid.uuid4().hex}.arrow"
    with atomic_write(path) as temporary, temporary.open("wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
        batch = []
        batch_bytes = 0
        for row in rows:
            batch.append(row)
            batch_bytes += sum(len(value) for value in row.values() if isinstance(value, bytes))
            if batch_bytes >= _BATCH_BYTES:
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
                batch = []
                batch_bytes = 0
        if batch:
            writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
    return path


def _map_table(shard: Path) -> Any:
    from datasets.table import MemoryMappedTable

    return MemoryMappedTable.from_file(str(shard))


def list_entries(shard: Path) -> list[Location]:
    """The entries of a shard. A damaged one has none."""
    try:
        descriptions = _map_table(shard).column("entry").to_pylist()
    except (OSError, ValueError):
        return []
    locations = []
    first_row = 0
    for row, description in enumerate(descriptions):
        if description:
            (path, part), version, checksum = json.loads(description)
            locations.append(Location(shard, range(first_row, row + 1), (path, part), version, checksum))
            first_row = row + 1
    return locations


def copy_entries(locations: list[Location], columns: dict[str, str]) -> Path:
    """Writes a new shard with these entries of an old one."""
    shard = locations[0].shard
    table = _map_table(shard).table
    rows = (table.slice(row, 1).to_pylist()[0] for location in locations for row in location.rows)
    return write_shard(shard.parent, columns, rows)


def open_shard(shard: Path) -> "datasets.Dataset":
    """The shard as a memory-mapped table, which is pickled as its path."""
    import datasets

    table = OPEN_SHARDS.get(shard)
    if table is None:
        table = OPEN_SHARDS[shard] = datasets.Dataset(_map_table(shard), fingerprint=shard.stem)
    return table
