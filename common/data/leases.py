"""Which of the cache's shards are being read, by this process or by any other.

Each process lists the shards that it has opened in a file, and holds a lock beside that file for as long as it lives.
"""

import os
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

if TYPE_CHECKING:
    import datasets

# The shards that this process still refers to, by their path.
OPEN_SHARDS: "weakref.WeakValueDictionary[Path, datasets.Dataset]" = weakref.WeakValueDictionary()


@cache
def _own_lock(folder: Path, process_id: int) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / f"{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def take_lease(folder: Path, shards: Iterable[Path]) -> None:
    """Records that this process reads these shards. `folder` holds all the leases."""
    folder.mkdir(parents=True, exist_ok=True)
    listing = Path(_own_lock(folder, os.getpid()).lock_file).with_suffix(".txt")
    with listing.open("a") as file:
        file.writelines(f"{shard.name}\n" for shard in shards)


def shards_in_use(folder: Path) -> set[str]:
    """The file names of the shards that a living process reads. The leases of the others are removed."""
    names = {shard.name for shard in OPEN_SHARDS}
    own_listing = Path(_own_lock(folder, os.getpid()).lock_file).with_suffix(".txt")
    for listing in set(folder.glob("*.txt")) - {own_listing}:
        try:
            with filelock.FileLock(listing.with_suffix(".lock"), blocking=False):
                listing.unlink(missing_ok=True)
            listing.with_suffix(".lock").unlink(missing_ok=True)
        except OSError:  # the lock is held, or is another user's
            with suppress(FileNotFoundError):
                names.update(listing.read_text().split())
    return names
