"""The model folders of a run, best/, last/ and the snapshots, and the audio of their validations."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from .. import checkpoint
from ..audio import Sound, is_marked, write
from ..checkpoint import CARD, CONFIG, TRAINED_ON, WEIGHTS, read_card, read_record
from ..errors import warn
from ..files import remove_unfinished, write_text
from .logs import same_validation
from .state import hide_dataset_names, set_aside, set_aside_files, write_card

Record = dict[str, Any]  # a model's step and, if it was validated, its scores and what those depend on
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


def write_samples(folder: Path, samples: Mapping[str, Sound]) -> None:
    """Replaces the run's audio in `folder`/samples. The files are numbered, so that their order is kept."""
    _remove_samples(folder)
    files = {}
    for index, (name, sound) in enumerate(samples.items()):
        # Names hold speakers' names, which may be anything in a table.
        file_name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).encode(errors="replace")[:200].decode(errors="ignore")
        files[f"{index:02d} {file_name}.wav"] = sound
    set_aside_files(folder, [folder / "samples" / name for name in files])  # whatever else has one of these names
    write_text(folder / _WRITTEN, "\n".join(files))
    for name, sound in files.items():
        write([folder / "samples" / name], sound, marked=True)


def _remove_samples(folder: Path) -> None:
    """Deletes the audio that the run has listed, unless an editor has saved over it."""
    if (folder / _WRITTEN).exists():
        for path in filter(is_marked, list_samples(folder)):
            path.unlink()
        (folder / _WRITTEN).unlink()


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
    for name in (WEIGHTS, CONFIG, TRAINED_ON):
        (folder / name).unlink(missing_ok=True)
    if checkpoint.is_unedited(read_card(folder)):
        (folder / CARD).unlink()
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


def beats(record: Record, score: float) -> bool:
    """Whether a validated model is better than this value of the score by which the best is chosen."""
    own = record["scores"][record["by"]]
    return own < score if record.get("lowest") else own > score


@dataclass
class ModelWriter:
    """Saves the model as it stands, in the main process only."""

    run: Path
    config: dict[str, Any]
    weights: Callable[[], Mapping[str, Tensor]]
    trained_on: set[str]  # digests of the training audio, by which score.py notices a test file that was trained on
    card: Callable[[Record], str]
    best: Record = field(default_factory=dict)

    def resume(self, step: int, places: dict[str, Any], first_validation: dict[str, Any] | None) -> None:
        """Brings the folders up to date as the run goes on from `step`. `places` are the settings that may move."""
        for name in ("best", "last", "checkpoints"):
            remove_unfinished(self.run / name)
        for snapshot_step, folder in list_snapshots(self.run, holding=".").items():
            if snapshot_step > step or step == 0:  # work that was lost or gone back on
                set_aside(folder)
        best = self.run / "best"
        if step == 0 and (best / WEIGHTS).exists():  # its checkpoints were never written, or were deleted
            warn(f"the run has no checkpoint, so it starts again. Its best model is in {set_aside(best)}")
        for folder in [best, self.run / "last", *list_snapshots(self.run).values()]:
            self._migrate(folder, places, first_validation)
        self.best = read_record(best)
        if self.best:  # a kill may have come between its weights and its card, or the Hub repository may be new
            write_card(self.run, best, self.card(self.best))

    def _migrate(self, folder: Path, places: dict[str, Any], first_validation: dict[str, Any] | None) -> None:
        """Saves a model again if one of its `places` has moved, or if it may hold paths and frames in time order."""
        record = read_record(folder)
        if not record:
            return
        config = json.loads((folder / CONFIG).read_bytes())
        is_in_place = checkpoint.hide_paths(places).items() <= config["settings"].items()
        is_shareable = checkpoint.SEAL in read_card(folder)  # releases up to 0.2 sealed no card
        if is_in_place and is_shareable:
            return
        config["settings"] |= places
        if "scores" in record:
            record.setdefault("validation", first_validation)
        record = json.loads(hide_dataset_names(json.dumps(record)))
        checkpoint.save_model(folder, config, safetensors.torch.load_file(folder / WEIGHTS), record)
        write_card(self.run, folder, self.card(record))

    def save(self, folder: Path, record: Record) -> None:
        weights = self.weights()
        write_text(folder / TRAINED_ON, "".join(f"{digest}\n" for digest in sorted(self.trained_on)))
        checkpoint.save_model(folder, self.config, weights, record)
        write_card(self.run, folder, self.card(record))

    def save_if_best(self, record: Record) -> bool:
        folder = self.run / "best"
        if self.best and not same_validation(self.best.get("validation"), record["validation"]):
            warn(f"the validation has changed, so best/ starts afresh. The earlier one is in {set_aside(folder)}")
            self.best = {}
        best_score = self.best.get("scores", {}).get(record["by"], math.nan)
        is_best = math.isnan(best_score) or beats(record, best_score)
        if is_best:
            self.save(folder, record)
            self.best = record
        return is_best

    def save_snapshot(self, record: Record, samples: Mapping[str, Sound], keep: int) -> None:
        unfinished = self.run / "snapshots/.part"
        self.save(unfinished, record)
        write_samples(unfinished, samples)
        folder = snapshot_path(self.run, record["step"])
        remove_snapshot(folder)  # a script may validate twice in a step
        unfinished.rename(folder)
        if keep:
            thin_snapshots(self.run, keep)
