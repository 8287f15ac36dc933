"""--report_to: Accelerate's experiment trackers. A run that resumes carries on the same tracked run."""

import re
from importlib.util import find_spec
from typing import Any

from accelerate import Accelerator

from ..args import TRACKERS, TrainArgs
from ..errors import as_user_error, first_line, require, warn


def installed_trackers(args: TrainArgs) -> list[str]:
    """The names in --report_to, for `Accelerator`, which would silently leave out one that is not installed."""
    names = [name for name in TRACKERS if name in args.report_to]
    for name in names:
        require(find_spec(name), f"--report_to {name} needs `pip install {name}`; --report_to alone turns it off")
    return names


def _mlflow_id(project: str, run_id: str) -> str | None:
    """The id that MLflow gave this run, if it has seen it before."""
    import mlflow

    if not mlflow.get_experiment_by_name(project):
        return None
    query = f"attributes.run_name = '{run_id}'"
    found = mlflow.search_runs(experiment_names=[project], filter_string=query, output_format="list")
    return found[0].info.run_id if found else None


class Trackers:
    """Starts the accelerator's trackers in the main process. `accelerator.end_training` ends them."""

    def __init__(self, accelerator: Accelerator, args: TrainArgs, run_id: str, flags: dict[str, Any]) -> None:
        with as_user_error(f"--report_to {' '.join(args.report_to)} could not start"):
            mlflow_id = _mlflow_id(args.tracker_project, run_id) if "mlflow" in args.report_to else None
            options = {
                "wandb": {"id": run_id, "name": run_id, "resume": "allow", "dir": str(args.output_dir)},
                "trackio": {"name": run_id, "resume": "allow"},
                "mlflow": {"run_name": run_id, "run_id": mlflow_id},
            }
            accelerator.init_trackers(args.tracker_project, init_kwargs=options)
            for tracker in accelerator.trackers:
                if not (tracker.name == "mlflow" and mlflow_id):  # MLflow refuses to change a parameter
                    tracker.store_init_configuration(flags)
        self.trackers = list(accelerator.trackers)
        self.has_warned: set[str] = set()

    def log(self, step: int, values: dict[str, float]) -> None:
        """Sends numbers to each tracker. One that fails is named once, and never stops training."""
        values = {re.sub(r"[^\w./ -]", "_", name): value for name, value in values.items()}  # as MLflow requires
        for tracker in self.trackers:
            try:
                tracker.log(values, step=step)
            except Exception as error:  # each library has types of its own
                if tracker.name not in self.has_warned:
                    warn(f"{tracker.name} could not log step {step} ({first_line(error)}); metrics.jsonl is complete")
                self.has_warned.add(tracker.name)
