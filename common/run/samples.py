"""The audio of each validation, and snapshots: model folders from across the run, each with its audio."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..audio import Sound, open_sound, write
from ..checkpoint import FILES, WEIGHTS, read_record
from ..files import write_text

SAMPLE_SECONDS = 8  # the longest sample or preview
MAX_SAMPLE_VOICES = 12  # a conversion model is sampled in at most this many of its voices
_WRITTEN = "samples/.written"  # lists the files in samples/ that are the run's own, a name a line


def excerpt(sound: Sound) -> Sound:
    """The first `SAMPLE_SECONDS`, in memory and without NaNs. The rest is never computed or decoded."""
    wanted = SAMPLE_SECONDS * sound.rate
    audio = np.zeros((sound.channels, 0), np.float32)
    for block in sound.blocks():
        audio = np.concatenate([audio, block], axis=1)
        if audio.shape[1] >= wanted:
            break
    return Sound.of(np.nan_to_num(audio[:, :wanted]), sound.rate)


def read_previews(paths: list[Path]) -> dict[str, Sound]:
    """The start of each --preview file, by the label that begins the names of its samples."""
    return {f"preview {number} ({path.stem[:20]})": excerpt(open_sound(path)) for number, path in enumerate(paths, 1)}


def write_samples(folder: Path, samples: Mapping[str, Sound]) -> None:
    """Replaces the run's audio in `folder`/samples. The files are numbered, so that their order is kept."""
    _remove_samples(folder)
    files = {}
    for index, (name, sound) in enumerate(samples.items()):
        # Names hold speakers' names, which may be anything in a table.
        file_name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).encode(errors="replace")[:200].decode(errors="ignore")
        files[f"{index:02d} {file_name}.wav"] = sound
    write_text(folder / _WRITTEN, "\n".join(files))
    for name, sound in files.items():
        write([folder / "samples" / name], sound)


def _remove_samples(folder: Path) -> None:
    if (folder / _WRITTEN).exists():
        for path in [*list_samples(folder), folder / _WRITTEN]:
            path.unlink()


def list_samples(folder: Path) -> list[Path]:
    """The audio that the run wrote. Releases up to 0.2 kept no list, so there it is every numbered file."""
    paths = [path for path in folder.glob("samples/*.wav") if re.match(r"\d+ ", path.name)]
    if (folder / _WRITTEN).exists():
        names = (folder / _WRITTEN).read_text("utf-8").split("\n")
        paths = [path for path in paths if path.name in names]
    return sorted(paths, key=lambda path: int(path.name.partition(" ")[0]))


def sample_name(path: Path) -> str:
    return path.stem.partition(" ")[2]


def snapshot_path(run: Path, step: int) -> Path:
    return run / "snapshots" / f"step_{step:09d}"


def list_snapshots(run: Path, holding: str = WEIGHTS) -> dict[int, Path]:
    """The snapshots that have the file `holding`, by step, oldest first."""
    paths = sorted(run.glob("snapshots/step_" + "[0-9]" * 9))
    return {int(path.name.removeprefix("step_")): path for path in paths if (path / holding).exists()}


def remove_snapshot(folder: Path) -> None:
    """Deletes what the run wrote there. The folder stays if anything else is in it."""
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    _remove_samples(folder)
    for emptied in (folder / "samples", folder):
        with suppress(OSError):
            emptied.rmdir()


def thin_snapshots(run: Path, keep: int) -> None:
    """Deletes all but `keep` snapshots. The first and the latest stay, and the others spread out between them.

    Those of --snapshot_every, whose record says "permanent", are neither counted nor deleted.
    """
    steps = [step for step, folder in list_snapshots(run).items() if not read_record(folder).get("permanent")]
    while len(steps) > keep:
        gap_without = {index: steps[index + 1] - steps[index - 1] for index in range(1, len(steps) - 1)}
        index = min(gap_without, key=gap_without.__getitem__, default=0)
        remove_snapshot(snapshot_path(run, steps.pop(index)))


def set_aside_snapshots_from(run: Path, first_step: int) -> None:
    """Renames the snapshots of work that was lost or gone back on, so that the report leaves them out."""
    for step, path in list_snapshots(run, holding=".").items():
        if step >= first_step:
            path.rename(path.with_name(f"set_aside_{time.time_ns()}_{path.name}"))
