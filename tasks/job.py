"""What infer.py does to one input file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.audio import FORMATS, Blocks, Sound, open_sound, write
from common.errors import progress, warn
from common.files import write_text


def write_units(path: Path, units: np.ndarray) -> None:
    write_text(path, " ".join(map(str, units)) + "\n")


def with_progress_bar(sound: Sound, seconds: float, name: str) -> Sound:
    """Shows the time left for a file that takes a while."""

    def blocks() -> Blocks:
        with progress(
            desc=name, total=round(seconds * sound.rate), unit="sample", unit_scale=True, delay=2, leave=False
        ) as bar:
            for block in sound.blocks():
                bar.update(block.shape[1])
                yield block

    return Sound(sound.rate, sound.channels, blocks)


@dataclass
class Job:
    """What a task does to each input."""

    process: Callable[[Sound], Sound]
    stems: Sequence[str] = ()  # with these, the result is a folder
    to_units: Callable[[Sound], np.ndarray] | None = None  # takes the place of `process`
    from_units: Callable[[Path], Sound] | None = None  # for text inputs

    def paths(self, base: Path, kind: str) -> list[Path]:
        extension = "txt" if self.to_units else FORMATS[kind][0]
        return [base / f"{stem}.{extension}" for stem in self.stems] or [Path(f"{base}.{extension}")]

    def run(self, file: Path, paths: list[Path], kind: str) -> None:
        if self.to_units:
            return write_units(paths[0], self.to_units(open_sound(file)))
        is_text = file.suffix.lower() == ".txt"
        sound = self.from_units(file) if is_text and self.from_units else open_sound(file)
        result = sound if is_text and self.from_units else self.process(sound)
        seconds = sound.stats.samples / sound.rate
        gain = write(paths, with_progress_bar(result, seconds, file.name), kind, seconds)
        if gain < 1:
            warn(f"{file}: the result was scaled by {gain:.2f} to fit --format {kind}; wav needs no scaling")
