"""--push_to_hub: the run's repository, what may be replaced in it, and uploading in the background."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import huggingface_hub

from .args import TrainArgs
from .checkpoint import CARD, SEAL, download, is_unedited, read_card
from .errors import as_user_error, first_line, require, warn

RUN_KEY = "fivefold_run"  # the key in a card's metadata for the id of the run that made the model
BACKUP_HISTORY = "resume/run.json"
BACKUP_STATE = "resume/state.json"  # the checkpoint, with a name in place of each tensor
BACKUP_TENSORS = "resume/state.safetensors"
_NOT_A_MODEL = (".gitattributes", CARD, "LICENSE", "resume/")  # how the paths in a repository without a model begin
_REMEDY = "choose another --hub_model_id, or add --hub_overwrite to replace it"
Files = Callable[[], dict[str, bytes]]  # reads what is to be uploaded, in the training thread so that it is of one step


def full_id(model_id: str | None, run: Path) -> str:
    """USER/NAME for a --hub_model_id that may lack the user, or be absent."""
    require(huggingface_hub.get_token(), "--push_to_hub needs a token: run `hf auth login` or set HF_TOKEN")
    model_id = model_id or run.resolve().name
    with as_user_error(f"cannot create {model_id} on the Hub: check the connection and the token"):
        return model_id if "/" in model_id else f"{huggingface_hub.whoami()['name']}/{model_id}"


def require_write_access(model_id: str) -> None:
    remedy = "give a --hub_model_id of your own, and a token that may write"
    with as_user_error(f"cannot write to {model_id} on the Hub: {remedy}"):
        huggingface_hub.auth_check(model_id, write=True)


def run_of(card: str) -> str | None:
    """The id of the run that a card names. Those of release 0.1 name none."""
    return huggingface_hub.ModelCard(card, ignore_metadata_errors=True).data.get(RUN_KEY) if card else None


def read_backup(model_id: str) -> tuple[dict[str, Any], int]:
    """The run.json and the step of a repository's backup, without fetching its tensors."""
    remote = download(model_id, [BACKUP_HISTORY, BACKUP_STATE])
    return json.loads((remote / BACKUP_HISTORY).read_bytes()), json.loads((remote / BACKUP_STATE).read_bytes())["step"]


class Uploader:
    """Uploads one commit at a time. Creating it creates the repository, and refuses one where that would do harm.

    `base_model` and `base_commit` say where on the Hub the --init_from model came from.
    """

    def __init__(
        self, args: TrainArgs, run_id: str, base_model: str | None, base_commit: str | None, step: int
    ) -> None:
        self.args = args
        self.run_id = run_id
        self.base_model = base_model or ""
        self.base_commit = base_commit
        self.api = huggingface_hub.HfApi()
        self.is_outdated = False  # whether the run folder has something that the Hub lacks
        self._started = -math.inf
        self._commit: Future | None = None
        self._backups: set[str] = set()  # the SHA-256 of each BACKUP_TENSORS that this command has uploaded

        model_id = full_id(args.hub_model_id, args.output_dir)
        with as_user_error(f"cannot create {model_id} on the Hub: check --hub_model_id and that the token may write"):
            # For a repository that exists, this checks neither the token's rights nor `private`.
            self.model_id = self.api.create_repo(model_id, private=args.hub_private is not False, exist_ok=True).repo_id
            is_private = self.api.model_info(self.model_id).private
        require_write_access(self.model_id)
        remedy = "make it private in its settings, or choose another --hub_model_id"
        if args.hub_private:
            require(is_private, f"--hub_private was given, but {model_id} exists and is public: {remedy}")
        self._require_replaceable(step)

    def _require_replaceable(self, step: int) -> None:
        """Refuses another run's model or backup, a later step of this run, and a README that a person wrote."""
        if self.args.hub_overwrite:
            return
        run = self.args.output_dir
        with as_user_error(f"cannot tell what {self.model_id} on the Hub holds: --hub_overwrite uploads regardless"):
            info = self.api.model_info(self.model_id, timeout=60)
            files = [file.rfilename for file in info.siblings or []]
            card = read_card(download(self.model_id, [CARD])) if CARD in files else ""
            card_run = run_of(card)
            backup, backup_step = read_backup(self.model_id) if BACKUP_STATE in files else ({"id": self.run_id}, 0)
        # The cards of releases up to 0.2 have no seal, so one counts as the run's own only if the run has the same.
        is_earlier_card = SEAL not in card and any(card and card == read_card(folder) for folder in run.glob("*/"))
        if all(name.startswith(_NOT_A_MODEL) for name in files):
            is_own = backup["id"] == self.run_id
        elif info.sha == self.base_commit:  # the very model that this run fine-tunes; see `may_upload`
            is_own = True
        else:
            is_own = card_run == self.run_id if card_run else is_earlier_card
        require(is_own, f"{self.model_id} on the Hub holds a model that is not from the run {run}: {_REMEDY}")
        require(
            backup["id"] != self.run_id or backup_step <= step or self.args.resume_from,
            f"{self.model_id} on the Hub holds step {backup_step} of this run, and {run} only step {step}: "
            "move the folder away to resume from the Hub with --hub_strategy checkpoint, or add --hub_overwrite",
        )
        problem = f"the {CARD} of {self.model_id} on the Hub may be written or edited by hand"
        require(not card or is_unedited(card) or is_earlier_card, f"{problem}: {_REMEDY}")

    def may_upload(self, has_beaten_base: bool) -> bool:
        """A fine-tuning replaces its own base model only once it is better."""
        return has_beaten_base or self.args.hub_overwrite or self.base_model.casefold() != self.model_id.casefold()

    def is_due(self) -> bool:
        """Whether there is something new, and the last upload is neither running nor too recent."""
        if self._commit and self._commit.done():
            self._wait()
        has_waited = time.monotonic() - self._started >= 60 * self.args.hub_every_minutes
        return self.is_outdated and not self._commit and has_waited

    def start(self, step: int, files: Files) -> None:
        """Starts an upload in the background. No failure stops training."""
        self._started = time.monotonic()
        try:
            self._commit = self.api.run_as_future(self._upload, step, self._collect(step, files))
        except Exception as error:
            self._report_failure(error)

    def finish(self, step: int, files: Files, has_beaten_base: bool) -> None:
        """Waits for the upload that is running, and then uploads what is new. Raises `UserError` if that fails."""
        problem = f"this run has not beaten its base model {self.model_id} on the same validation"
        require(self.may_upload(has_beaten_base), f"nothing is uploaded, as {problem}: train on, {_REMEDY}")
        print(f"Uploading to the Hub as {self.model_id}.")
        self._wait()
        if self.is_outdated:
            with as_user_error(f"all is safe in {self.args.output_dir}, and the same command retries the upload"):
                self._upload(step, self._collect(step, files))

    def _collect(self, step: int, files: Files) -> dict[str, bytes]:
        self._require_replaceable(step)  # the repository may have changed since the run began
        self.is_outdated = False
        return files()

    def _upload(self, step: int, contents: dict[str, bytes]) -> None:
        additions = [huggingface_hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        self.api.create_commit(self.model_id, additions, commit_message=f"Upload at step {step}")
        if BACKUP_TENSORS in contents:
            self._delete_replaced_backups(newest=hashlib.sha256(contents[BACKUP_TENSORS]).hexdigest())

    def _delete_replaced_backups(self, newest: str) -> None:
        """The Hub keeps each version of a file, so backups would fill the account. Only this command's are deleted."""
        self._backups.add(newest)
        replaced = self._backups - {newest}
        try:
            files = [file for file in self.api.list_lfs_files(self.model_id) if file.file_oid in replaced]
            self.api.permanently_delete_lfs_files(self.model_id, files, rewrite_history=False)  # commits keep their ids
        except Exception as error:
            warn(f"earlier backups still take up room in {self.model_id} ({first_line(error)})")

    def _wait(self) -> None:
        if self._commit and (error := self._commit.exception()):
            self._report_failure(error)
        self._commit = None

    def _report_failure(self, error: BaseException) -> None:
        self.is_outdated = True
        problem = f"the upload to {self.model_id} failed ({first_line(error)})"
        warn(f"{problem}. Training goes on, and it will be tried again")
