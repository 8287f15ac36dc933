"""What resuming needs: a folder that is the run's own, its checkpoints, and their backup on the Hub."""

import json
import math
import pickle
import re
import sys
import time
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub
import safetensors.torch
import torch

from .. import checkpoint, hub
from ..args import TrainArgs
from ..checkpoint import CARD, CONFIG, FORMAT_VERSION, LICENCE, TRAINED_ON, WEIGHTS
from ..errors import UserError, as_user_error, first_line, require, warn
from ..files import atomic_write, write_bytes, write_text

State = dict[str, Any]
# What a run writes in its folder, besides the copies of its source files.
_FILES = ["run.json", "metrics.jsonl", "report.html"]
_FOLDERS = ["best", "last", "checkpoints", "snapshots", "samples", "tensorboard"]
_AUDIO = {"training audio", "validation audio"}  # the keys of a run's identity that depend on how audio is read


def source_files(args: TrainArgs) -> list[Path]:
    """The training script, and the file of the user's own network."""
    files = {checkpoint.source_file(type(args)), checkpoint.own_network_file(args.network) if args.network else None}
    main = sys.modules["__main__"]
    if main.__spec__ is None:  # a script, which may have imported its `Args` from another one
        files.add(Path(getattr(main, "__file__", "")))
    scripts = [path for path in files if path and path.suffix == ".py" and path.is_file()]
    return [path for path in scripts if not path.is_relative_to(checkpoint.ROOT / "common")]


def _read_run_json(run: Path) -> dict[str, Any]:
    """The folder's run.json. Empty if there is none, or if that file is another program's."""
    with suppress(OSError, ValueError, AttributeError):
        content = json.loads((run / "run.json").read_bytes())
        if content.keys() >= {"command", "flags", "versions"}:
            return content
    return {}


def require_own_folder(run: Path, args: TrainArgs) -> None:
    """Refuses a folder in which no run has begun, if it has anything under a name that a run writes."""
    if list_checkpoints(run) or _read_run_json(run):  # run.json is the first thing that a run writes
        return
    names = [*_FILES, *_FOLDERS, *(source.name for source in source_files(args))]
    taken = [name for name in names if (run / name).is_file() or any((run / name).glob("*"))]
    require(not taken, f"{run} has {', '.join(taken)}, where a run would write: choose another --output_dir")


def set_aside(path: Path) -> Path:
    """Renames a checkpoint or model folder that the run has no more use for, but the user may."""
    return path.rename(path.with_name(f"set_aside_{time.time_ns()}_{path.name}"))


def set_aside_files(run: Path, paths: list[Path]) -> None:
    """Moves those of these files that exist, and that may be the user's work, into a new folder of the run."""
    folder = run / f"set_aside_{time.time_ns()}"
    for path in filter(Path.exists, paths):
        folder.mkdir(exist_ok=True)
        path.rename(folder / path.name)


def write_card(run: Path, folder: Path, card: str) -> None:
    """Writes the card of one of the run's model folders. One that a person may have edited is set aside."""
    if not checkpoint.is_unedited(checkpoint.read_card(folder)):
        set_aside_files(run, [folder / CARD])
    write_text(folder / CARD, card)


def list_checkpoints(run: Path) -> list[Path]:
    """The run's checkpoint files, oldest first."""
    return sorted((run / "checkpoints").glob(f"step_{'[0-9]' * 9}.pt"))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:09d}.pt"


def step_of(path: Path) -> int | None:
    """The step in a checkpoint file's name, or None for any other name."""
    match = re.fullmatch(r"(?:set_aside_\d+_)?step_(\d{9})\.pt", path.name)
    return int(match[1]) if match else None


def write(run: Path, step: int, state: State, keep: int) -> None:
    """Saves a checkpoint atomically, and only then deletes all but the latest `keep`."""
    problem = f"step {step} could not be saved in {run}. Is the disk full? Earlier checkpoints are intact"
    with as_user_error(problem), atomic_write(checkpoint_path(run, step)) as temporary, temporary.open("wb") as file:
        torch.save({"format_version": FORMAT_VERSION, **state}, file)
    for path in list_checkpoints(run)[:-keep]:
        path.unlink()


def read(path: Path) -> State:
    """Loads a checkpoint after checking its checksums. It runs no code from the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, f"{path} is damaged (a checksum is wrong)")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged or not a checkpoint ({first_line(error)})") from None
    require(isinstance(state, dict) and "format_version" in state, f"{path} is not a fivefold checkpoint")
    return state


def read_newest(run: Path) -> State | None:
    """The latest intact checkpoint, or None in a new run. A run with only damaged ones is never restarted."""
    for path in reversed(list_checkpoints(run)):
        try:
            return read(path)
        except UserError as error:
            warn(f"{error}; trying the one before")
    require(not list_checkpoints(run), f"every checkpoint in {run} is damaged: start a new run with --init_from {run}")
    return None


def find(run: Path, resume_from: Path | None) -> tuple[State | None, Path | None]:
    """The checkpoint to go on from, and its path if this command branches off there. Both are None in a new run."""
    newest = read_newest(run)
    goes_back_in_run = resume_from and resume_from.resolve().is_relative_to(run.resolve())
    if not newest and not goes_back_in_run:
        # A run that was killed before its first checkpoint leaves an empty checkpoints/ and at most a best/.
        has_lost_checkpoints = (run / "best" / WEIGHTS).exists() and not (run / "checkpoints").exists()
        has_model = has_lost_checkpoints or (run / "last").exists()
        remedy = "use it as --init_from in a new run, or put a checkpoint back into its checkpoints/"
        require(not has_model, f"{run} has a model but no checkpoint: {remedy}")
    if not resume_from:
        return newest, None

    chosen_before = newest and newest["progress"]["branch"] in (str(resume_from), resume_from.name)
    if chosen_before:  # repeating the command resumes the branch that it began
        return newest, None
    chosen = read(resume_from)
    if newest:
        may_change = _AUDIO if newest.get("release") != chosen.get("release") else set()
        require(_changes(newest["identity"], chosen["identity"]).keys() <= may_change, f"{run} holds another run")
    chosen["progress"].update(branch=str(resume_from), stopped="")
    return chosen, resume_from


def _changes(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A phrase for each key that differs. One that a side lacks is new, and its default changes nothing."""
    return {key: f"{key} was {then[key]} and is now {now[key]}" for key in then if now.get(key, then[key]) != then[key]}


def restore(saved: State, identity: dict[str, Any], parts: dict[str, Any], is_same_dataset: bool) -> bool:
    """Loads each part, but refuses a checkpoint of another model, optimiser or audio.

    Only another release may have read the same data set differently. Returns whether it did.
    """
    require(saved["format_version"] <= FORMAT_VERSION, "the run's checkpoint needs a newer fivefold")
    # An empty part, as releases up to 0.2 stored for an absent discriminator, is the same as none.
    stored = sorted(name for name, state in saved["parts"].items() if state and name != "scaler")
    given = sorted(name for name, part in parts.items() if part.state_dict() and name != "scaler")
    changes = _changes(saved["identity"] | {"state": stored}, identity | {"state": given})
    may_change = _AUDIO if is_same_dataset and saved.get("release") != checkpoint.RELEASE else set()
    remedy = "Restore the flags, or use a new --output_dir (with --init_from to keep the weights)"
    require(changes.keys() <= may_change, f"cannot resume: {'; '.join(changes.values())}. {remedy}")
    for name in parts.keys() & saved["parts"].keys():
        parts[name].load_state_dict(saved["parts"][name])
    return bool(changes)


def save_as_model(saved: State, folder: Path, digests: Path) -> None:
    """Writes a checkpoint's raw weights as a model folder. `digests` is the run's trained_on.txt, if that exists."""
    config = saved.get("config")
    if not config:  # release 0.1 stored it only as a part of the identity
        others = _AUDIO | {"task", "model", "optimizer", "betas", "weight_decay"}
        identity = saved["identity"]
        config = {"format_version": saved["format_version"], "task": identity["task"], "model": identity["model"]}
        config["settings"] = {name: value for name, value in identity.items() if name not in others}
        if saved.get(LICENCE):
            config[LICENCE] = saved[LICENCE]
    if digests.is_file():
        write_bytes(folder / TRAINED_ON, digests.read_bytes())
    checkpoint.save_model(folder, config, saved["parts"]["model"], {"step": saved["progress"]["step"]})


def part_path(folder: Path, name: str) -> Path:
    """Where a model folder that was converted from released files keeps a part, such as the discriminator."""
    return folder / f"{name}.safetensors"


def stored_part(model: str, name: str) -> Any:
    """The state of one of `Run`'s parts, such as the optimiser, if a model lies in a run folder or holds the part."""
    folder = Path(model).expanduser()
    if part_path(folder, name).is_file():
        with as_user_error(f"{part_path(folder, name)} is damaged"):
            return safetensors.torch.load_file(part_path(folder, name))
    if folder.name in ("best", "last") and not list_checkpoints(folder):
        folder = folder.parent
    state = read_newest(folder)
    return state["parts"].get(name) if state else None


def to_json(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Encodes nested containers, and moves their tensors into `tensors`. What JSON lacks becomes {KIND: content}."""
    if isinstance(value, torch.Tensor):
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


def from_json(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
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


def hide_dataset_names(text: str) -> str:
    """Release 0.2 named folders in score keys, as in nsdr_bass_on_FOLDER. This numbers them in a JSON text."""
    numbers: dict[str, int] = {}
    pattern = r'(["/]nsdr[^"]*?_on_)(?!dataset\d+")([^"]+)(?=":)'
    return re.sub(pattern, lambda key: f"{key[1]}dataset{numbers.setdefault(key[2], len(numbers) + 1)}", text)


def backup_files(run: Path, public_history: str) -> dict[str, bytes]:
    """The newest checkpoint and the run's records, for the Hub: with no pickle, path or frames in time order."""
    saved = read(list_checkpoints(run)[-1])
    saved["progress"]["branch"] = Path(saved["progress"]["branch"]).name
    saved["parts"]["model"] = checkpoint.without_time_order(saved["parts"]["model"])
    tensors: dict[str, torch.Tensor] = {}
    content = {"step": saved["progress"]["step"], "state": to_json(saved, tensors)}
    return {
        hub.BACKUP_STATE: json.dumps(content).encode(),
        "resume/state.safetensors": checkpoint.serialise(tensors),
        hub.BACKUP_HISTORY: hide_dataset_names(public_history).encode(),
        "resume/metrics.jsonl": hide_dataset_names((run / "metrics.jsonl").read_text("utf-8")).encode(),
        f"resume/{TRAINED_ON}": (run / "last" / TRAINED_ON).read_bytes(),
    }


def restore_backup(run: Path, model_id: str | None, preset: TrainArgs) -> None:
    """Fills a run folder that has no checkpoint from the repository's backup, if that is from a folder of this name."""
    if list_checkpoints(run) or not huggingface_hub.get_token():  # a missing token is refused as training starts
        return
    model_id = hub.full_id(model_id, run)
    with as_user_error(f"the checkpoint in {model_id} could not be restored to {run}"):
        remote_files = huggingface_hub.list_repo_files(model_id) if huggingface_hub.repo_exists(model_id) else []
        if hub.BACKUP_STATE not in remote_files:
            return
        history, step = hub.read_backup(model_id)
        if Path(history["flags"]["output_dir"]).name != run.name:
            return
    hub.require_write_access(model_id)
    require_own_folder(run, preset)
    if (run / "best").exists() or (run / "last").exists():
        is_another_run = _read_run_json(run).get("id") != history["id"]
        is_ahead = checkpoint.read_record(run / "last").get("step", 0) > step
        if is_another_run or is_ahead:  # such a model is never replaced
            return

    run.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(run / ".restore.lock"), as_user_error(f"the checkpoint in {model_id} is damaged"):
        if list_checkpoints(run):  # another process has restored it meanwhile
            return
        remote = checkpoint.download(model_id, [*checkpoint.FILES, "resume/*"])
        tensors = safetensors.torch.load_file(remote / "resume/state.safetensors")
        saved = from_json(json.loads((remote / hub.BACKUP_STATE).read_bytes())["state"], tensors)
        for name in ("run.json", "metrics.jsonl"):
            write_bytes(run / name, (remote / "resume" / name).read_bytes())
        card = checkpoint.read_card(remote)
        if hub.run_of(card) == history["id"]:
            write_card(run, run / "best", card)
            for name in (CONFIG, TRAINED_ON, WEIGHTS):
                write_bytes(run / "best" / name, (remote / name).read_bytes())
        save_as_model(saved, run / "last", digests=remote / "resume" / TRAINED_ON)
        write(run, saved["progress"]["step"], saved, keep=1)  # last, since it completes the folder
        print(f"Restored step {saved['progress']['step']} from {model_id} on the Hub.")
