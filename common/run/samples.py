"""The audio of each validation, and snapshots: model folders from across the run, each with its audio."""

import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..audio import Sound, open_sound, write
from ..checkpoint import read_record

SAMPLE_SECONDS = 8  # the longest sample or preview
MAX_SAMPLE_VOICES = 12  # a conversion model is sampled in at most this many of its voices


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
    """Replaces the audio in `folder`/samples. The files are numbered, so that their order is kept."""
    for path in list_samples(folder):
        path.unlink()
    for index, (name, sound) in enumerate(samples.items()):
        # Names hold speakers' names, which may be anything in a table.
        file_name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).encode(errors="replace")[:200].decode(errors="ignore")
        write([folder / "samples" / f"{index:02d} {file_name}.wav"], sound)


def list_samples(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("samples/*.wav") if re.match(r"\d+ ", path.name))
    return sorted(paths, key=lambda path: int(path.name.partition(" ")[0]))


def sample_name(path: Path) -> str:
    return path.stem.partition(" ")[2]


def snapshot_path(run: Path, step: int) -> Path:
    return run / "snapshots" / f"step_{step:09d}"


def list_snapshots(run: Path) -> dict[int, Path]:
    """The snapshots by step, oldest first."""
    paths = sorted(run.glob("snapshots/step_" + "[0-9]" * 9))
    return {int(path.name.removeprefix("step_")): path for path in paths}


def thin_snapshots(run: Path, keep: int) -> None:
    """Deletes all but `keep` snapshots. The first and the latest stay, and the others spread out between them.

    Those of --snapshot_every, whose record says "permanent", are neither counted nor deleted.
    """
    steps = [step for step, folder in list_snapshots(run).items() if not read_record(folder).get("permanent")]
    while len(steps) > keep:
        gap_without = {index: steps[index + 1] - steps[index - 1] for index in range(1, len(steps) - 1)}
        index = min(gap_without, key=gap_without.__getitem__, default=0)
        shutil.rmtree(snapshot_path(run, steps.pop(index)))


def set_aside_snapshots_from(run: Path, first_step: int) -> None:
    """Renames the snapshots of work that was lost or gone back on, so that the report leaves them out."""
    for step, path in list_snapshots(run).items():
        if step >= first_step:
            path.rename(path.with_name(f"set_aside_{time.time_ns()}_{path.name}"))
