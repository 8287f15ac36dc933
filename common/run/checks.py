"""What a run refuses: a checkpoint of something else, processes that disagree, and silent mistakes in a loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ..checkpoint import FORMAT_VERSION
from ..errors import require, warn
from .state import State


def require_same_run(saved: State, identity: dict[str, Any], parts: Mapping[str, Any], folder: Path) -> None:
    """Refuses a checkpoint of another model, optimiser or data set."""
    require(saved["format_version"] <= FORMAT_VERSION, f"{folder} needs a newer fivefold")
    then = saved["identity"] | {"state": sorted(saved["parts"].keys() - {"scaler"})}
    now = identity | {"state": sorted(parts.keys() - {"scaler"})}
    # A setting that the checkpoint lacks was added by a later release, with a default that changes nothing.
    changed = [key for key in then if key in now and then[key] != now[key]]
    changes = "; ".join(f"{key} was {then[key]} and is now {now[key]}" for key in changed)
    remedy = "Restore the flags, or use a new --output_dir (with --init_from to keep the weights)"
    require(not changed, f"cannot resume {folder}: {changes}. {remedy}")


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
    if has_scheduler and not scheduler_is_saved and accelerator.is_main_process:
        warn("the learning-rate scheduler would restart when this run resumes: pass scheduler=scheduler to Run")
    return True
