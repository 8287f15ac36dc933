"""An on-disk cache that computes only what it lacks. Decoded audio, checks and features are all kept in one.

A store is a folder of shards. New entries go into new shards, each written whole, so an interrupted build keeps all
but its last ones. One process builds, while the others wait on the folder's lock.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import filelock
import torch
from torch.utils.data import DataLoader

from ..errors import UserError, progress, require
from ..files import remove_unfinished, write_text
from .leases import shards_in_use, take_lease
from .recordings import Origin
from .request import split_source
from .shards import Location, Row, copy_entries, entry_rows, list_entries, open_shard, write_shard

if TYPE_CHECKING:
    import datasets

_MIN_SHARD_BYTES = 2**24
_MAX_SHARD_BYTES = 2**27  # about what an interruption loses in each worker
_MAX_SHARD_ENTRIES = 1000
_Input = TypeVar("_Input")


def cache_root() -> Path:
    import datasets  # slow to import, and --help does not need it

    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "fivefold"


def short_hash(value: Any) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _describe_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def require_space(task: str, needed_bytes: float) -> None:
    """Prints the space that a task will take in the cache, or refuses the task if that much is not free."""
    root = cache_root()
    free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
    need = f"{task} takes about {_describe_bytes(needed_bytes)}"
    remedy = "make room, or set HF_DATASETS_CACHE to a folder on another disk"
    require(needed_bytes <= free, f"{need}, but {root} has only {_describe_bytes(free)} free: {remedy}")
    print(f"{need} in {root}, which has {_describe_bytes(free)} free.", flush=True)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Entry(Generic[_Input]):
    """Something to be cached."""

    input: _Input  # what its rows are made from
    origin: Origin  # an entry supersedes any other version from the same origin
    version: str  # its key, which changes when the input does


@dataclass
class Recipe(Generic[_Input]):
    """How a kind of entry is made. With `parallel`, its functions must be ones that can be pickled."""

    title: str  # what making them is called, such as "Decoding"
    settings: list[Any]  # all that the rows depend on besides the input, as JSON
    columns: dict[str, str]  # the name of each column's Arrow type
    make_rows: Callable[[_Input], Iterable[Row]]  # gives one row or more
    estimate_bytes: Callable[[list[_Input]], list[float]] | None = None  # what each will take, if that is much
    checksum: Callable[[_Input], str] | None = None  # tells that a new version has the same content, as after chmod
    parallel: bool = False  # use a process for each core


@dataclass
class _ShardJobs:
    """A map-style dataset whose item n writes shard n, so that a DataLoader can share the work among processes."""

    folder: Path
    recipe: Recipe
    groups: list[list[Entry]]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Path | OSError:
        try:
            return write_shard(self.folder, self.recipe.columns, self._rows(self.groups[index]))
        except OSError as error:  # such as a full disk; the loader would wrap it in a traceback
            return error

    def _rows(self, entries: list[Entry]) -> Iterator[Row]:
        for entry in entries:
            checksum = self.recipe.checksum(entry.input) if self.recipe.checksum else ""
            yield from entry_rows(self.recipe.make_rows(entry.input), entry.origin, entry.version, checksum)


def _group_into_shards(entries: list[Entry], sizes: list[float], workers: int) -> list[list[Entry]]:
    shard_bytes = min(max(sum(sizes) / (4 * workers), _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    groups: list[list[Entry]] = [[]]
    filled = 0.0
    for entry, size in zip(entries, sizes, strict=True):
        if filled >= shard_bytes or len(groups[-1]) == _MAX_SHARD_ENTRIES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += size
    return groups


class _Store:
    """The entries that one recipe has made from one source."""

    def __init__(self, recipe: Recipe, source: str) -> None:
        location = os.path.expanduser(split_source(source)[0])
        self.source = os.path.abspath(location) if os.path.exists(location) else location
        self.recipe = recipe
        self.folder = cache_root() / "stores" / short_hash([self.source, recipe.title, recipe.settings])
        self.leases = cache_root() / "leases"
        self.shards: dict[Path, list[Location]] = {}
        self.renewed: dict[str, str] = {}  # for a stored version, the newest one that has the same content

    def read(self) -> None:
        self.shards = {shard: list_entries(shard) for shard in self.folder.glob("*.arrow")}
        with suppress(FileNotFoundError):
            renewed = json.loads((self.folder / "renewed.json").read_bytes())
            self.renewed = {old.version: renewed[old.version] for old in self.locations() if old.version in renewed}

    def locations(self) -> Iterator[Location]:
        for locations in self.shards.values():
            yield from locations

    def by_version(self) -> dict[str, Location]:
        return {self.renewed.get(location.version, location.version): location for location in self.locations()}

    def missing(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries that are not stored, each version once."""
        stored = self.by_version()
        return list({entry.version: entry for entry in entries if entry.version not in stored}.values())

    def renew(self, entries: Sequence[Entry]) -> bool:
        """Matches new versions to stored entries with the same origin and content. Returns whether there were any."""
        missing = self.missing(entries)
        if not (missing and self.recipe.checksum):
            return False
        by_content = {(location.origin, location.checksum): location for location in self.locations()}
        origins = {origin for origin, checksum in by_content if checksum}
        renewed = {}
        for entry in missing:
            if entry.origin not in origins:  # a new file, which need not be read for its checksum
                continue
            if same_content := by_content.get((entry.origin, self.recipe.checksum(entry.input))):
                renewed[same_content.version] = entry.version
        self.renewed |= renewed
        return bool(renewed)

    def remove_superseded(self, entries: Sequence[Entry], in_use: set[str]) -> None:
        """Drops entries whose file has changed or is gone, by copying the rest of their shard. A shard in use stays."""
        stored = self.by_version()
        wanted = {id(stored[entry.version]) for entry in entries if entry.version in stored}
        origins = {entry.origin for entry in entries}

        def is_current(location: Location) -> bool:
            if id(location) in wanted:
                return True
            # A file that this run does not ask for, such as one of another split, stays for as long as it exists.
            path, _ = location.origin
            return location.origin not in origins and (not path or os.path.exists(path))

        for shard, locations in list(self.shards.items()):
            current = list(filter(is_current, locations))
            is_all_current = locations and len(current) == len(locations)  # a damaged shard has no entries, and goes
            if is_all_current or shard.name in in_use:
                continue
            with suppress(OSError):  # on a full disk, the old shard will do
                if current:
                    copy = copy_entries(current, self.recipe.columns)
                    self.shards[copy] = list_entries(copy)
                del self.shards[shard]
                shard.unlink()
        remove_unfinished(self.folder)

    def remove_abandoned_stores(self) -> None:
        """Empties the stores of sources that have been deleted or renamed, but not those on a disk that is absent."""
        for record in self.folder.parent.glob("*/source.json"):
            with suppress(OSError):  # such as a lock that is held
                source = Path(json.loads(record.read_bytes()))
                is_gone = source.is_absolute() and not source.exists()
                if is_gone and any(source.parent.iterdir()):  # an empty parent may be a disk that is not mounted
                    with filelock.FileLock(record.with_name("lock"), blocking=False):
                        shards = list(record.parent.glob("*.arrow"))
                        if shards_in_use(self.leases).isdisjoint(shard.name for shard in shards):
                            for file in [*shards, record]:
                                file.unlink()

    def build(self, entries: list[Entry]) -> None:
        sizes = [0.0] * len(entries)
        if self.recipe.estimate_bytes:
            sizes = self.recipe.estimate_bytes([entry.input for entry in entries])
            require_space(f"{self.recipe.title} {self.source} ({len(entries)} not yet cached)", sum(sizes))
        write_text(self.folder / "source.json", json.dumps(self.source))

        cores = _usable_cores() if self.recipe.parallel else 1
        groups = _group_into_shards(entries, sizes, cores)
        workers = min(cores, len(groups))
        jobs: Any = _ShardJobs(self.folder, self.recipe, groups)
        # Without its own generator, the loader would advance torch's global one.
        loader = DataLoader(jobs, None, num_workers=workers if workers > 1 else 0, generator=torch.Generator())
        with progress(desc=self.recipe.title, total=len(entries), unit="file", leave=False, delay=2) as bar:
            for shard in loader:
                if isinstance(shard, OSError):
                    raise UserError(f"the cache in {cache_root()} cannot be written ({shard.strerror or shard})")
                self.shards[shard] = list_entries(shard)
                bar.update(len(self.shards[shard]))


def stored_origins(recipe: Recipe, source: str) -> set[Origin]:
    """The origins of which the cache holds a version, whether or not it is the current one."""
    store = _Store(recipe, source)
    store.read()
    return {location.origin for location in store.locations()}


def fetch(
    recipe: Recipe[_Input], source: str, entries: Sequence[Entry[_Input]]
) -> list[tuple["datasets.Dataset", range]]:
    """For each entry from this source, the table that holds it and its rows there. Those not yet cached are made."""
    store = _Store(recipe, source)
    with ExitStack() as stack:
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            take_lease(store.leases, [])  # finds out whether the cache can be written
            stack.enter_context(filelock.FileLock(store.folder / "lock"))
            write_error = None
        except OSError as error:  # a read-only cache will do if it is complete
            write_error = error

        store.read()
        has_renewed = store.renew(entries)
        if not write_error:
            if has_renewed:
                write_text(store.folder / "renewed.json", json.dumps(store.renewed))
            store.remove_superseded(entries, shards_in_use(store.leases))
        if missing := store.missing(entries):
            problem = f"the cache in {cache_root()} lacks {len(missing)} recordings of {source}, and cannot be written"
            require(not write_error, f"{problem} ({write_error}): set HF_DATASETS_CACHE to a folder that can")
            store.remove_abandoned_stores()
            store.build(missing)

        stored = store.by_version()
        locations = [stored[entry.version] for entry in entries]
        tables = {shard: open_shard(shard) for shard in {location.shard for location in locations}}
        if not write_error:
            take_lease(store.leases, tables)
    return [(tables[location.shard], location.rows) for location in locations]
