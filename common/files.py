"""Writing a file so that it is either whole or absent, and replaces nothing of the user's."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import require

MARK = "fivefold result"  # stored within each result, so that a later command knows that it may replace the file


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.part")  # random, since two commands may write one path
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could keep the rename and lose the contents
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Deletes what `atomic_write` left in a folder when its process was killed. Nothing may be writing there."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 16}.part"):
        leftover.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically. What cannot be encoded, as in some file names, is escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def _identity(path: Path) -> tuple[int, int] | None:
    """What all the names of one file share, links included. None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def require_replaceable(
    outputs: Iterable[Path], is_result: Callable[[Path], bool], overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuses outputs that would replace an input or, without `overwrite`, any file but an earlier result."""
    existing = [path for path in outputs if os.path.lexists(path)]
    input_identities = set(map(_identity, inputs)) - {None} if existing else set()
    for path in existing:
        require(_identity(path) not in input_identities, f"{path} is an input and would be replaced: write elsewhere")
    for path in existing:
        may_replace = overwrite
        with suppress(Exception):  # each format's reader has its own errors for a file that is not of that format
            may_replace = overwrite or (path.is_file() and not path.is_symlink() and is_result(path))
        remedy = "write elsewhere, or give --overwrite"
        require(may_replace, f"{path} is not marked as a result of fivefold, and would be replaced: {remedy}")
