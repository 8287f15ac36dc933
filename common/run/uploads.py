"""--push_to_hub: checking the repository before training, and uploading in the background during it."""

import math
import shutil
import threading
import time
from pathlib import Path

from .. import checkpoint, hub
from ..args import TrainArgs
from ..errors import as_user_error, first_line, require, warn
from . import backup
from .card import SEAL, is_unedited, read_card
from .history import History

# A repository holds no model if all its paths begin with one of these.
_NOT_A_MODEL = (".gitattributes", checkpoint.CARD, "LICENSE", "resume/")


def _holds_another_model(model_id: str, files: list[str], args: TrainArgs, history: History) -> bool:
    """Whether the repository holds a model or a backup that is neither this run's nor the one that it fine-tunes."""
    if all(name.startswith(_NOT_A_MODEL) for name in files):
        return backup.STATE in files and backup.describe(model_id).run_id != history.id

    remote = hub.download(model_id, [checkpoint.CARD])
    base_commit = history.base_commit
    if args.init_from and not history.stages:
        base_commit = checkpoint.locate(args.init_from).name
    if remote.name == base_commit:  # the Hub's cache names a download by its commit
        return False
    if run_id := backup.run_of_model(remote):
        return run_id != history.id
    return not _has_card(args.output_dir, read_card(remote))  # release 0.1 named no run


def _has_card(run: Path, card: str) -> bool:
    """Whether the run has this very card, in a model folder or set aside."""
    return bool(card) and any(card == read_card(folder) for folder in run.glob("*/"))


def _require_own_card(model_id: str, run: Path) -> None:
    """Refuses to replace a README that someone has written or edited."""
    if checkpoint.CARD not in hub.list_files(model_id):
        return
    card = read_card(hub.download(model_id, [checkpoint.CARD]))
    # The cards of releases up to 0.2 have no checksum, so one counts as unedited only if the run has the same.
    is_earlier_card = SEAL not in card and _has_card(run, card)
    remedy = "choose another --hub_model_id, or add --hub_overwrite to replace it"
    problem = f"the {checkpoint.CARD} of {model_id} on the Hub may be written or edited by hand"
    require(is_unedited(card) or is_earlier_card, f"{problem}: {remedy}")


def _backed_up_step(model_id: str, files: list[str], history: History) -> int:
    """The step of this run's backup in the repository, or 0 if it has none."""
    if backup.STATE not in files:
        return 0
    remote = backup.describe(model_id)
    return remote.step if remote.run_id == history.id else 0


def open_repository(args: TrainArgs, history: History) -> str:
    """Creates the run's repository if need be, and returns its id. Refuses one in which an upload would do harm."""
    model_id = hub.create(args.hub_model_id or args.output_dir.resolve().name, args.hub_private)
    files = hub.list_files(model_id)
    if args.hub_overwrite or not files:
        return model_id
    with as_user_error(f"cannot tell what {model_id} on the Hub holds: --hub_overwrite uploads regardless"):
        is_taken = _holds_another_model(model_id, files, args, history)
        step = _backed_up_step(model_id, files, history)
    remedy = "choose another --hub_model_id, or add --hub_overwrite to replace it"
    require(not is_taken, f"{model_id} on the Hub holds a model that is not from the run {args.output_dir}: {remedy}")
    require(
        step <= history.step or args.resume_from,
        f"{model_id} on the Hub holds step {step} of this run, and {args.output_dir} only step {history.step}: "
        "move the folder away to resume from the Hub with --hub_strategy checkpoint, or add --hub_overwrite",
    )
    _require_own_card(model_id, args.output_dir)
    return model_id


class Uploader:
    """Uploads best/, and with --hub_strategy checkpoint the newest checkpoint too, in one commit at a time."""

    def __init__(self, args: TrainArgs, model_id: str, history: History) -> None:
        self.model_id = model_id
        self.history = history  # without local paths
        self.overwrites = args.hub_overwrite
        self.replaces_base = (history.base_model or "").casefold() == model_id.casefold()
        self.has_beaten_base = False  # whether best/ scores better than the --init_from model did
        self.run = args.output_dir
        self.staging = self.run / ".upload"  # copies of the files that are being uploaded
        self.with_checkpoint = args.hub_strategy == "checkpoint"
        self.pause_seconds = 60 * args.hub_every_minutes
        self.is_outdated = False  # whether the run folder has something that the Hub lacks
        self.last_started = -math.inf
        self.thread: threading.Thread | None = None

    @property
    def must_keep_base(self) -> bool:
        return self.replaces_base and not self.has_beaten_base and not self.overwrites

    def upload_if_due(self, step: int) -> None:
        """Starts an upload in the background, unless there is nothing new, or the last one is running or too recent."""
        is_busy = self.thread is not None and self.thread.is_alive()
        is_too_soon = time.monotonic() - self.last_started < self.pause_seconds
        if not self.is_outdated or self.must_keep_base or is_busy or is_too_soon:
            return
        self.last_started = time.monotonic()
        try:
            self._copy_files()
        except Exception as error:  # such as a full disk, or no checkpoint yet after --resume_from
            self._report_failure(f"the files for the Hub could not be copied ({first_line(error)})")
            return
        self.thread = threading.Thread(target=self._send_or_warn, args=(step,), daemon=True)
        self.thread.start()

    def upload_now(self, step: int) -> None:
        """Waits for the upload that is running, and then uploads what is new. Raises `UserError` if that fails."""
        if self.thread:
            self.thread.join()
        require(
            not self.must_keep_base,
            f"nothing is uploaded, because this run has not beaten its base model {self.model_id} on the same "
            "validation: train on, choose another --hub_model_id, or add --hub_overwrite to replace it",
        )
        if self.is_outdated:
            with as_user_error(f"all is safe in {self.run}, and the same command retries the upload"):
                self._copy_files()
                self._send(step)

    def _copy_files(self) -> None:
        """Copies what is to be uploaded. It runs in the training thread, so that all files are of one step."""
        self.is_outdated = False
        shutil.rmtree(self.staging, ignore_errors=True)
        for name in checkpoint.FILES:
            if (self.run / "best" / name).exists():
                backup.copy_file(self.run / "best" / name, self.staging / name)
        if self.with_checkpoint:
            backup.copy_checkpoint(self.run, self.staging, self.history)

    def _send(self, step: int) -> None:
        try:
            if not self.overwrites:  # it may have been edited since the run began
                _require_own_card(self.model_id, self.run)
            if self.with_checkpoint:
                backup.convert_checkpoint(self.staging)
            hub.upload(self.staging, self.model_id, [*checkpoint.FILES, *backup.FILES], f"Upload at step {step}")
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)

    def _send_or_warn(self, step: int) -> None:
        try:
            self._send(step)
        except Exception as error:
            self._report_failure(first_line(error))

    def _report_failure(self, problem: str) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)  # it may be what filled the disk
        self.is_outdated = True
        warn(f"{problem}. Training goes on, and the upload will be tried again")
