"""A run's checkpoints: one file each, with all that resuming needs. They are never published."""

import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import FORMAT_VERSION
from ..errors import UserError, first_line, require, warn
from ..files import atomic_write

State = dict[str, Any]


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / "checkpoints").glob("step_*.pt"))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:09d}.pt"


def read(path: Path) -> State:
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, f"{path} is damaged (a checksum is wrong)")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged or not a checkpoint ({first_line(error)})") from None
    require(isinstance(state, dict) and "format_version" in state, f"{path} is not a fivefold checkpoint")
    return state


def read_newest(run: Path) -> State | None:
    """The latest sound checkpoint, or None in a new run. A run with only damaged ones is never restarted."""
    for path in reversed(list_checkpoints(run)):
        try:
            return read(path)
        except UserError as error:
            warn(f"{error}; trying the one before")
    require(not list_checkpoints(run), f"every checkpoint in {run} is damaged: start a new run with --init_from {run}")
    return None


def write(run: Path, step: int, state: State, keep: int) -> None:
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
            path.rename(path.with_name(f"set_aside_{int(time.time())}_{path.name}"))


def stored_part(checkpoint: str, name: str) -> Any:
    """State that a model folder lacks, such as a critic's, if `checkpoint` lies in a run that has it."""
    folder = Path(checkpoint)
    state = read_newest(folder.parent if folder.name in ("best", "last") and not list_checkpoints(folder) else folder)
    return state["parts"].get(name) if state else None


def warm_start_optimizer(checkpoint: str, optimizer: torch.optim.Optimizer) -> None:
    """Takes the moments of another run's optimiser, and keeps this one's settings."""
    saved, own = stored_part(checkpoint, "optimizer"), optimizer.state_dict()
    require(saved, f"--init_optimizer: {checkpoint} does not lie in a run folder with checkpoints")
    shapes = [p.shape for group in optimizer.param_groups for p in group["params"]]
    moments = [(index, tensor.shape) for index, state in saved["state"].items() for tensor in state.values()]
    fits = all(index < len(shapes) and shape in (shapes[index], ()) for index, shape in moments)
    kinds = [[(group.get("fused"), len(group["params"])) for group in x["param_groups"]] for x in (saved, own)]
    require(fits and kinds[0] == kinds[1], f"--init_optimizer: {checkpoint} has other sources or another optimiser")
    optimizer.load_state_dict({"state": saved["state"], "param_groups": own["param_groups"]})


def warm_start_part(checkpoint: str, name: str, part: torch.nn.Module) -> str:
    """Loads a network that is never published, if `checkpoint` has one of this shape. Says which it was."""
    saved = stored_part(checkpoint, name) or {}
    if {key: x.shape for key, x in saved.items()} != {key: x.shape for key, x in part.state_dict().items()}:
        return f"{checkpoint} has no such {name}, so a new one is trained."
    part.load_state_dict(saved)
    return f"The {name} also starts from {checkpoint}."
