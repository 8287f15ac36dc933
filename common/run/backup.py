"""--hub_strategy checkpoint: what resuming needs, kept in the Hub repository's resume/ folder without any pickle."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors.torch
from huggingface_hub import ModelCard, get_token
from torch import Tensor

from .. import checkpoint, hub
from ..args import TrainArgs
from ..errors import as_user_error
from ..files import atomic_write, write_text
from . import state
from .checks import require_own_folder
from .history import History

RECORD = "resume/run.json"
METRICS = "resume/metrics.jsonl"
DIGESTS = f"resume/{checkpoint.TRAINED_ON}"
STATE = "resume/state.json"  # the checkpoint, with a name in place of each tensor
TENSORS = "resume/state.safetensors"
FILES = [RECORD, METRICS, DIGESTS, STATE, TENSORS]
RUN_KEY = "fivefold_run"  # the key in a model card's metadata for the id of the run that made the model
_CHECKPOINT_COPY = "checkpoint.pt"


def to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Encodes nested containers, and moves their tensors into `tensors`. What JSON lacks becomes {KIND: content}."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):  # as pairs, since an optimiser's keys are integers
        pairs = [to_json(list(pair), tensors) for pair in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, tuple | set):
        return {"set" if isinstance(value, set) else "tuple": to_json(list(value), tensors)}
    if isinstance(value, list):
        return [to_json(item, tensors) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return checkpoint.hide_path(value)


def from_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `to_json`."""
    if isinstance(value, list):
        return [from_json(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    builders: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "tuple": tuple,
        "set": set,
        "float": float,
    }
    return builders[kind](from_json(content, tensors))


def copy_file(source: Path, target: Path) -> None:
    with atomic_write(target) as scratch:
        shutil.copyfile(source, scratch)


def copy_checkpoint(run: Path, staging: Path, history: History) -> None:
    """Copies the newest checkpoint and its records into `staging`, where training cannot replace them."""
    copy_file(state.list_checkpoints(run)[-1], staging / _CHECKPOINT_COPY)
    history.write((staging / RECORD).parent)
    copy_file(run / "metrics.jsonl", staging / METRICS)
    copy_file(run / "last" / checkpoint.TRAINED_ON, staging / DIGESTS)


def convert_checkpoint(staging: Path) -> None:
    """Turns the checkpoint that `copy_checkpoint` copied into JSON and safetensors that are fit to be shared."""
    saved = state.read(staging / _CHECKPOINT_COPY)
    saved["progress"]["branch"] = Path(saved["progress"]["branch"]).name
    saved["parts"]["model"] = checkpoint.without_time_order(saved["parts"]["model"])
    tensors: dict[str, Tensor] = {}
    content = {"step": saved["progress"]["step"], "state": to_json(saved, tensors)}
    write_text(staging / STATE, json.dumps(content))
    checkpoint.save_weights(staging / TENSORS, tensors)


def run_of_model(folder: Path) -> str | None:
    """The id of the run that a model folder's card names."""
    card = folder / checkpoint.CARD
    return ModelCard(card.read_text("utf-8"), ignore_metadata_errors=True).data.get(RUN_KEY) if card.exists() else None


class Backup(NamedTuple):
    """What a repository's resume/ folder is a backup of."""

    run_id: str
    folder_name: str  # the last part of the run's --output_dir
    step: int


def describe(model_id: str) -> Backup:
    """Reads the backup that a repository is known to have, without fetching its tensors."""
    download = hub.download(model_id, [RECORD, STATE])
    record = json.loads((download / RECORD).read_bytes())
    step = json.loads((download / STATE).read_bytes())["step"]
    return Backup(record["id"], Path(record["flags"]["output_dir"]).name, step)


def _belongs_in(run: Path, backup: Backup) -> bool:
    """Whether a backup is from a folder of this name, and would replace no other run's model and no later one."""
    if backup.folder_name != run.name:
        return False
    if not ((run / "best").exists() or (run / "last").exists()):
        return True
    record = run / "run.json"
    is_same_run = record.is_file() and json.loads(record.read_bytes()).get("id") == backup.run_id
    return is_same_run and checkpoint.read_record(run / "last").get("step", 0) <= backup.step


def restore(run: Path, model_id: str | None, preset: TrainArgs) -> None:
    """Fills a run folder that has no checkpoint from the repository's backup, if there is one of this run."""
    if state.list_checkpoints(run) or not get_token():  # a missing token is refused as training starts
        return
    model_id = hub.full_id(model_id or run.resolve().name)
    if STATE not in hub.list_files(model_id):
        return
    hub.require_write_access(model_id)
    require_own_folder(run, preset)
    with as_user_error(f"the checkpoint in {model_id} could not be restored to {run}"):
        if not _belongs_in(run, describe(model_id)):
            return
        run.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(run / ".restore.lock"):
            if not state.list_checkpoints(run):  # another process may have restored it meanwhile
                step = _unpack(hub.download(model_id, [*checkpoint.FILES, *FILES]), run)
                print(f"Restored step {step} from {model_id} on the Hub.")


def _unpack(download: Path, run: Path) -> int:
    """Writes a downloaded backup as a run folder, and returns its step. The checkpoint comes last, and completes it."""
    tensors = safetensors.torch.load_file(download / TENSORS)
    saved = from_json(json.loads((download / STATE).read_bytes())["state"], tensors)
    copy_file(download / RECORD, run / "run.json")
    copy_file(download / METRICS, run / "metrics.jsonl")
    if run_of_model(download) == json.loads((download / RECORD).read_bytes())["id"]:
        for name in checkpoint.FILES:
            copy_file(download / name, run / "best" / name)
    state.save_as_model(saved, run / "last", digests=download / DIGESTS)
    step = int(saved["progress"]["step"])
    state.write(run, step, saved, keep=1)
    return step
