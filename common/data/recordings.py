"""Audio that has been found but not decoded, and the items into which it is grouped."""

import math
import os
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

import numpy as np

from ..audio import Sound, open_sound
from ..audio.decoding import check_format
from ..errors import UserError, require

if TYPE_CHECKING:
    import datasets

# How files form items: one file each (speech, noise), a clean and a noisy file (pairs), or a file per stem (songs).
Layout = Literal["speech", "noise", "pairs", "songs"]
Split = Literal["train", "valid", "test"]
_Part = TypeVar("_Part")


@dataclass
class Recording:
    """One audio file, or one audio cell of a table, not yet decoded."""

    label: str  # names it in messages
    version: str  # its cache key, which changes when the content does
    file: Path | tuple["datasets.Dataset", str, int]  # a path, or a table with a column and a row
    _: KW_ONLY
    size: int = 0  # the file's size in bytes, or 0 if it is not one file
    track: int | None = None  # index of the audio track, in place of the file's default one

    def __str__(self) -> str:
        return self.label

    def __hash__(self) -> int:
        return hash(self.label)

    def open(self, on_warning: Callable[[str], None] | None = None) -> Sound:
        """Opens the audio for streaming. Raises `UserError` if it is missing or damaged."""
        content = self.file if isinstance(self.file, Path) else _read_cell(*self.file)
        if isinstance(content, Sound):
            return content
        return open_sound(content, self.track, on_warning)


def _read_cell(table: "datasets.Dataset", column: str, row: int) -> Path | bytes | Sound:
    """What a cell holds: a file's bytes or path, or an array of samples whose rate is in the cell or beside it."""
    cell = table.data.column(column)[row].as_py()
    require(cell, "the cell is empty")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str):
        return Path(cell)
    if isinstance(cell, list):
        rate_column = next((name for name in ("sampling_rate", "sample_rate") if name in table.features), None)
        return _array_sound(cell, rate_column and table.data.column(rate_column)[row].as_py())
    require(isinstance(cell, dict), f"the cell holds {cell!r}, and not audio")
    if cell.get("array") is not None:
        return _array_sound(cell["array"], cell.get("sampling_rate") or cell.get("sample_rate"))
    require(cell.get("bytes") or cell.get("path"), "the cell is empty")
    return cell.get("bytes") or Path(cell["path"])


def _array_sound(values: list, rate: int | str | None) -> Sound:
    """Samples (samples,), or with two axes, of which the shorter is the channels. Integers are 16-bit PCM."""
    if not isinstance(rate, int | float) or not math.isfinite(rate):
        raise UserError("the cell holds samples without their rate: add a sampling_rate column")
    is_ragged = len({len(row) for row in values if isinstance(row, list)}) > 1
    require(not is_ragged, "its channels differ in length")
    samples = np.atleast_2d(values)
    require(samples.dtype.kind in "if" and samples.ndim == 2, "the cell holds a list, but not of samples")
    require(np.isfinite(samples).all(), "it holds NaN or infinite samples")
    if samples.dtype.kind == "i":
        require(np.abs(samples).max() <= 2**15, "its samples are integers of over 16 bits: store them as floats")
        samples = samples / 2**15
    if samples.shape[0] > samples.shape[1] > 0:
        samples = samples.T
    check_format(int(rate), len(samples))
    return Sound.of(samples, int(rate))


def from_file(path: Path, track: int | None = None) -> Recording:
    """A recording whose cache key is the file's path, size and timestamps."""
    try:
        status = path.stat()
        size = status.st_size
        stamp = f"{size} {status.st_mtime_ns} {status.st_ctime_ns}"
    except OSError:  # a missing file or a dangling link is reported when it is decoded
        size = 0
        stamp = "missing"
    absolute = str(path.absolute())
    part = "" if track is None else f"track {track + 1}"
    label = f"{path}, {part}" if part else str(path)
    return Recording(label, f"{absolute} {part} {stamp}", path, size=size, track=track)


@dataclass
class Item(Generic[_Part]):
    """Audio that belongs together: one utterance, a clean and noisy pair, or the stems of a song.

    `find` returns `Item[Recording]`, and caching turns that into `Item[Clip]`.
    """

    name: str  # a relative path, which identifies the item within one split of its source
    group: str  # the speaker or song, by which items are held out and balanced
    parts: dict[str, _Part]  # the audio by role: "audio", or "clean" and "noisy", or the name of each stem
    split: Split | None = None  # the split that the data set itself puts it in, if any
    source: str = ""  # the folder, file or Hub id that it came from, as the user gave it
    _: KW_ONLY
    split_names: tuple[str, ...] = ()  # what its folders and its table call its split
    row: int | None = None  # its row, if it is one row of a table
    wrapper: str | None = None  # the top folder of its path, if that was passed over in naming its speaker

    @property
    def is_song(self) -> bool:
        return self.parts.keys().isdisjoint(("audio", "clean", "noisy"))


def normalise_name(name: str) -> str:
    """A name from a file system as a keyboard would give it.

    macOS stores accents as separate characters (NFD), and old archives have Latin-1 names, which are not valid UTF-8.
    """
    try:
        name.encode()
    except UnicodeEncodeError:
        name = os.fsencode(name).decode("latin-1")
    return unicodedata.normalize("NFC", name)


def match_name(name: str, known: Iterable[str]) -> str:
    """The one of the `known` names that is typed as `name` is, or else `name`."""
    return next((other for other in known if normalise_name(other) == normalise_name(name)), name)


def match_speakers(items: Iterable[Item], known: Iterable[str]) -> None:
    """Gives each item's speaker the name that it has among `known`, in place.

    Accents may be stored differently there. And a wrapper that bears a known name is that speaker's own folder.
    """
    spellings = {normalise_name(name): name for name in known}
    for item in items:
        if normalise_name(item.group) in spellings:
            item.group = spellings[normalise_name(item.group)]
        elif item.wrapper and normalise_name(item.wrapper) in spellings:
            item.group = spellings[normalise_name(item.wrapper)]
            item.wrapper = None
