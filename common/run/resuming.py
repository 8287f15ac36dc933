"""The steps by which `Run` opens its folder, new or not."""

from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from .. import checkpoint
from ..args import TrainArgs
from ..errors import UserError, warn
from . import state
from .history import History, Stage
from .samples import set_aside_snapshots_from
from .trackers import Trackers

if TYPE_CHECKING:
    from .core import Run


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another run is using {folder}: choose another --output_dir") from None
    return lock


def choose_checkpoint(run: "Run") -> tuple[state.State | None, Path | None]:
    """The checkpoint to resume from, if any, and its path if it is the --resume_from one."""
    newest = state.read_newest(run.folder)
    if newest:
        run.require_same(newest)
    branch = run.args.resume_from
    if not branch or (newest and newest["progress"]["branch"] in (str(branch), branch.name)):  # a backup has the name
        return newest, None
    saved = state.read(branch)
    run.require_same(saved)
    saved["progress"].update(branch=str(branch), stopped="")
    return saved, branch


def read_history(args: TrainArgs, branch: Path | None, stage: Stage) -> History:
    """The run's history. That of a new run has `stage` as its only one."""
    history = History.read(args.output_dir, branch)
    if not history.stages:
        history.begin(stage)
        if args.init_from:
            history.base_model = checkpoint.hub_origin(args.init_from)
            history.base_commit = checkpoint.locate(args.init_from).name if history.base_model else None
            history.init_settings = checkpoint.read_config(args.init_from)["settings"]
    history.assume_validation(stage, args)
    return history


def set_aside_later_work(folder: Path, step: int) -> None:
    """Renames the checkpoints and snapshots that came after the step at which the run begins."""
    (folder / "checkpoints").mkdir(exist_ok=True)
    state.set_aside_after(folder, step)
    set_aside_snapshots_from(folder, step + 1 if step else 0)


def record_start(run: "Run", stage: Stage) -> None:
    """Says what this command changes, records it in run.json, and starts the trackers.

    A finished run records only its Hub repository.
    """
    if run.step:
        print(f"Resuming {run.folder} at step {run.step}.", *run.journal.history(), sep="\n  ")
    changes = ", ".join(run.history.changes(stage, finished=run.done))
    if run.done:
        run.history.record_repository(stage)
        if changes:
            warn(f"the run has finished, so it ignores {changes}. Raise its budget, or use a new --output_dir")
    else:
        if changes:
            print(f"Changed after step {run.step}: {changes}.")
        if run.audio_changed:
            warn(
                "this release reads or splits the run's audio differently than the one that saved it. "
                "Training goes on with the corrected audio, and the next validation sets best/ aside"
            )
        run.history.begin(stage)
        if run.args.report_to:
            run.journal.trackers = Trackers(run.accelerator, run.args, run.history.id, stage["flags"])
    run.history.write(run.folder)
