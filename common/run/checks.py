"""What a run refuses: others' files, a checkpoint of something else, processes that disagree, and a faulty loop."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ..args import TrainArgs
from ..checkpoint import FORMAT_VERSION
from ..errors import require
from .logger import source_files
from .state import State, list_checkpoints

# What a run writes in its folder, besides the copies of its source files.
RUN_NAMES = (
    *("run.json", "metrics.jsonl", "report.html"),
    *("best", "last", "checkpoints", "snapshots", "samples", "tensorboard", ".upload"),
)
_AUDIO = {"training audio", "validation audio"}  # the keys of a run's identity that depend on how audio is read


def _has_run_record(folder: Path) -> bool:
    """Whether a run has begun in the folder. Its run.json is the first thing that it writes."""
    try:
        return {"command", "flags", "versions"} <= json.loads((folder / "run.json").read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def require_own_folder(folder: Path, args: TrainArgs) -> None:
    """Refuses a folder in which no run has begun, if it has anything under a name that a run writes."""
    if list_checkpoints(folder) or _has_run_record(folder):
        return
    names = [*RUN_NAMES, *(source.name for source in source_files(args))]
    if getattr(args, "save_stems", False):
        names.append("test")
    taken = [name for name in names if (folder / name).is_file() or any((folder / name).glob("*"))]
    require(not taken, f"{folder} has {', '.join(taken)}, where a run would write: choose another --output_dir")


def require_same_run(
    saved: State, identity: dict[str, Any], parts: Mapping[str, Any], folder: Path, audio_may_differ: bool
) -> bool:
    """Refuses a checkpoint of another model, optimiser or data set. Returns whether its audio differs."""
    require(saved["format_version"] <= FORMAT_VERSION, f"{folder} needs a newer fivefold")
    # An empty part, which stands for an absent discriminator in some checkpoints, is the same as none.
    then = saved["identity"] | {
        "state": sorted(name for name, part in saved["parts"].items() if part and name != "scaler")
    }
    now = identity | {"state": sorted(name for name, part in parts.items() if part.state_dict() and name != "scaler")}
    # A setting that the checkpoint lacks was added by a later release, with a default that changes nothing.
    changed = [key for key in then if key in now and then[key] != now[key]]
    if audio_may_differ and set(changed) <= _AUDIO:
        return bool(changed)
    changes = "; ".join(f"{key} was {then[key]} and is now {now[key]}" for key in changed)
    remedy = "Restore the flags, or use a new --output_dir (with --init_from to keep the weights)"
    require(not changed, f"cannot resume {folder}: {changes}. {remedy}")
    return False


def require_no_model(folder: Path, has_best: bool) -> None:
    """Refuses to start a new run over a model."""
    # A run that was killed before its first checkpoint leaves an empty checkpoints/ and at most a best/.
    has_model = (folder / "last").exists() or (has_best and not (folder / "checkpoints").exists())
    require(not has_model, f"{folder} has a model but no checkpoint: use it as --init_from in a new run")


def require_same_step(step: int, folder: Path) -> None:
    """Waits for all processes, and refuses them if they found different checkpoints. They would deadlock later."""
    steps = gather_object([step])
    require(
        len(set(steps)) == 1,
        f"the processes would resume at different steps ({', '.join(map(str, steps))}): "
        f"put {folder} on a file system that all machines share, or copy it from the first machine to the others",
    )


def parameter_groups(parts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parameter groups of all the optimisers among a run's parts."""
    optimizers = [part for part in parts.values() if isinstance(part, torch.optim.Optimizer)]
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def check_loop(accelerator: Accelerator, parts: Mapping[str, Any], grad_norm: Tensor) -> bool:
    """Looks for two silent mistakes in a changed script. Returns false if this step has no gradient to tell by."""
    norms = accelerator.gather(grad_norm.detach().float().reshape(1).to(accelerator.device))
    if not norms.isfinite().all() or not norms.any():
        return False
    require(
        norms.min() >= norms.max() * (1 - 1e-5),
        "the processes' gradients differ, so each would train a different model. The loss must call `model`, "
        "which accelerator.prepare returned, and not the raw network (`raw_model`), whose gradients stay apart",
    )
    has_scheduler = any("initial_lr" in group for group in parameter_groups(parts))  # torch's schedulers add it
    scheduler_is_saved = any("last_epoch" in part.state_dict() for part in parts.values())
    require(
        scheduler_is_saved or not has_scheduler,
        "the learning-rate scheduler would restart when this run resumes: pass scheduler=scheduler to Run",
    )
    return True
