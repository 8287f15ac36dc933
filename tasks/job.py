"""What infer.py does to one input file: read it, process it, and write the results."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common.audio import FORMATS, Blocks, Sound, open_sound, write
from common.data import Recording
from common.errors import progress, warn
from common.files import write_text


@dataclass
class Job:
    """A model and its inference options, bound into functions that infer.py applies to each input."""

    process: Callable[[Sound], Sound]  # maps the input audio to the output audio
    # Names of the output files, which share the result's channels equally. With these, the output is a folder.
    stems: Sequence[str] = ()
    to_units: Callable[[Sound], np.ndarray] | None = None  # if set, replaces `process`, and unit ids are written
    from_units: Callable[[Path], Sound] | None = None  # if set, decodes the inputs that are text files of unit ids
    # If set, it is shown every input before any is processed, for a decision that all of them share.
    survey: Callable[[Sound], None] | None = field(default=None, kw_only=True)

    def paths(self, base: Path, kind: str) -> list[Path]:
        """The files to write for one input. `base` is their path without an extension, and `kind` the --format."""
        extension = "txt" if self.to_units else FORMATS[kind][0]
        if self.stems:
            return [base / f"{stem}.{extension}" for stem in self.stems]
        return [Path(f"{base}.{extension}")]

    def run(self, file: Path | Recording, paths: list[Path], kind: str, bitrate: int | None = None) -> None:
        """Processes a file, or a table's cell, and writes the result to `paths` in the --format `kind`."""
        if self.from_units and isinstance(file, Path) and file.suffix.lower() == ".txt":
            decoded = self.from_units(file)
            _write_audio(decoded, _duration_seconds(decoded), str(file), paths, kind, bitrate)
            return
        source = open_input(file)
        if self.to_units:
            write_units(paths[0], self.to_units(source))
        else:
            result = self.process(source)
            # The result is computed as it is read, so measuring its own duration would run the model twice.
            _write_audio(result, _duration_seconds(source), str(file), paths, kind, bitrate)


def open_input(file: Path | Recording) -> Sound:
    """Opens a file, or a table's cell."""
    return open_sound(file) if isinstance(file, Path) else file.open(lambda message: warn(f"{file}: {message}"))


def write_units(path: Path, units: np.ndarray) -> None:
    """Writes unit ids as one line of text, separated by spaces."""
    write_text(path, " ".join(map(str, units)) + "\n")


def is_unit_file(path: Path) -> bool:
    """Whether a file holds just what `write_units` writes. That format has no room for a mark."""
    return re.fullmatch(rb"\d+( \d+)*\r?\n", path.read_bytes()) is not None


def with_progress_bar(sound: Sound, seconds: float, name: str) -> Sound:
    """The same sound, which shows a progress bar labelled `name` if reading it takes over two seconds."""
    samples = round(seconds * sound.rate)

    def blocks() -> Blocks:
        with progress(desc=name, total=samples, unit="sample", unit_scale=True, delay=2, leave=False) as bar:
            for block in sound.blocks():
                bar.update(block.shape[1])
                yield block

    return Sound(sound.rate, sound.channels, blocks)


def _duration_seconds(sound: Sound) -> float:
    return sound.stats.samples / sound.rate


def _write_audio(result: Sound, seconds: float, label: str, paths: list[Path], kind: str, bitrate: int | None) -> None:
    """Writes `result` to `paths`, and warns if it had to be turned down to avoid clipping."""
    gain = write(paths, with_progress_bar(result, seconds, Path(label).name), kind, seconds, bitrate, marked=True)
    if gain < 1:
        warn(f"{label}: the result was scaled by {gain:.2f} to fit --format {kind}; wav needs no scaling")
