"""A run's checkpoints: one file each, with all that resuming needs. The files themselves are never uploaded."""

import pickle
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..checkpoint import FORMAT_VERSION, LICENCE, TRAINED_ON, save_model
from ..errors import UserError, as_user_error, first_line, require, warn
from ..files import atomic_write, write_text

State = dict[str, Any]
# What a checkpoint's "identity" holds besides the network's settings.
_NOT_SETTINGS = {"task", "model", "training audio", "validation audio", "optimizer", "betas", "weight_decay"}


def list_checkpoints(run: Path) -> list[Path]:
    """The run's checkpoint files, oldest first."""
    return sorted((run / "checkpoints").glob(f"step_{'[0-9]' * 9}.pt"))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:09d}.pt"


def step_of(path: Path) -> int | None:
    """The step in a checkpoint file's name, or None for any other name."""
    match = re.fullmatch(r"(?:set_aside_\d+_)?step_(\d{9})\.pt", path.name)
    return int(match[1]) if match else None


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


def write(run: Path, step: int, state: State, keep: int) -> None:
    """Saves a checkpoint atomically, and then deletes all but the latest `keep`."""
    try:
        with atomic_write(checkpoint_path(run, step)) as scratch, scratch.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"step {step} could not be saved in {run} ({first_line(error)}). Is the disk full? "
            "Earlier checkpoints are intact, and the same command resumes from them"
        ) from None
    for path in list_checkpoints(run)[:-keep]:
        path.unlink()


def set_aside_after(run: Path, step: int) -> None:
    """Renames later checkpoints, so that the next resume follows the run that went back and not them."""
    for path in list_checkpoints(run):
        if path > checkpoint_path(run, step):
            path.rename(path.with_name(f"set_aside_{time.time_ns()}_{path.name}"))


def set_aside_file(run: Path, path: Path) -> None:
    """Moves a file that the user may have edited into a new folder of the run, to make room for another version."""
    folder = run / f"set_aside_{time.time_ns()}"
    folder.mkdir()
    path.rename(folder / path.name)


def save_as_model(saved: State, folder: Path, digests: Path) -> None:
    """Writes a checkpoint's raw weights as a model folder. `digests` is the run's trained_on.txt, if that exists."""
    config = saved.get("config")
    if not config:  # release 0.1 stored it only as a part of the identity
        identity = saved["identity"]
        config = {"format_version": saved["format_version"], "task": identity["task"], "model": identity["model"]}
        config["settings"] = {name: value for name, value in identity.items() if name not in _NOT_SETTINGS}
        if saved.get(LICENCE):
            config[LICENCE] = saved[LICENCE]
    if digests.is_file():
        write_text(folder / TRAINED_ON, digests.read_text("utf-8"))
    save_model(folder, config, saved["parts"]["model"], {"step": saved["progress"]["step"]})


def part_path(folder: Path, name: str) -> Path:
    """Where a model folder that was converted from released files keeps a part, such as the discriminator."""
    return folder / f"{name}.safetensors"


def stored_part(checkpoint: str, name: str) -> Any:
    """The state of one of `Run`'s parts, such as the optimiser, if `checkpoint` lies in a run folder or holds it."""
    folder = Path(checkpoint).expanduser()
    if part_path(folder, name).is_file():
        with as_user_error(f"{part_path(folder, name)} is damaged"):
            return safetensors.torch.load_file(part_path(folder, name))
    if folder.name in ("best", "last") and not list_checkpoints(folder):
        folder = folder.parent
    state = read_newest(folder)
    return state["parts"].get(name) if state else None


def warm_start_optimizer(checkpoint: str, optimizer: torch.optim.Optimizer) -> None:
    """Takes the moments of another run's optimiser, and keeps this one's settings."""

    def layout(state: dict[str, Any]) -> list[tuple[bool | None, int]]:
        return [(group.get("fused"), len(group["params"])) for group in state["param_groups"]]  # Muon is not fused

    saved = stored_part(checkpoint, "optimizer")
    require(saved, f"--init_optimizer: {checkpoint} does not lie in a run folder with checkpoints")
    own = optimizer.state_dict()
    mismatch = f"--init_optimizer: {checkpoint} has other sources or another optimiser"
    require(layout(saved) == layout(own), mismatch)
    shapes = [parameter.shape for group in optimizer.param_groups for parameter in group["params"]]
    for index, moments in saved["state"].items():
        require(all(tensor.ndim == 0 or tensor.shape == shapes[index] for tensor in moments.values()), mismatch)
    optimizer.load_state_dict({"state": saved["state"], "param_groups": own["param_groups"]})


def warm_start_part(checkpoint: str, name: str, part: torch.nn.Module) -> str:
    """Loads a network that model folders lack, such as a discriminator, if the run has one of this shape.

    Returns a line that says whether it did.
    """
    try:
        saved = stored_part(checkpoint, name) or {}
    except UserError:  # every checkpoint is damaged, and --init_from is the way to rescue the model
        saved = {}
    saved_shapes = {key: tensor.shape for key, tensor in saved.items()}
    own_shapes = {key: tensor.shape for key, tensor in part.state_dict().items()}
    if saved_shapes != own_shapes:
        return f"{checkpoint} has no such {name}, so a new one is trained."
    part.load_state_dict(saved)
    return f"The {name} also starts from {checkpoint}."
