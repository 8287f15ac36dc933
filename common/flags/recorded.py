"""A run that exists resumes with the settings that it recorded, whatever the presets or other models now say."""

import json
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from .. import checkpoint
from .args import Args, TrainArgs
from .parser import peek_flag

# Flags that belong to one command or one machine, and are never taken from the record.
_NOT_KEPT = {
    "output_dir",
    "config_path",
    "preset",
    "resume_from",
    "init_from",
    "dry_run",
    "num_workers",
    "num_threads",
    "preview",
    "report",
    "push_to_hub",
    "hub_overwrite",
}
_BUDGET = {"max_steps", "max_minutes"}


@dataclass
class RecordedRun:
    """The run that a command resumes."""

    folder: Path
    flags: dict[str, Any]  # as they were when its checkpoint was saved
    network: str | None  # the name of its network's class, which release 0.1 did not record
    repository_flags: dict[str, Any]  # the latest --hub_model_id and --hub_private

    @property
    def last_model(self) -> str | None:
        """Its last/ folder, unless a kill came between the first checkpoint and that."""
        folder = self.folder / "last"
        return str(folder) if (folder / checkpoint.WEIGHTS).is_file() else None

    def has_preset(self, name: str | None) -> bool:
        """False only if `name` and the recorded preset are both known, and differ. NAME_v1 counts as NAME."""
        return not name or name.removesuffix("_v1") == self.flags.get("preset", name).removesuffix("_v1")


def find_recorded_run(words: list[str], preset: TrainArgs) -> RecordedRun | None:
    """The run that this command resumes, or None for a new one.

    With --hub_strategy checkpoint, a run that is missing here is first restored from the Hub into --output_dir.
    """
    from ..run import backup  # here, because that package imports the flags
    from ..run.history import History

    def value(name: str) -> Any:
        return peek_flag(words, name, bare="true") or getattr(preset, name)

    def is_on(name: str) -> bool:
        return str(value(name)).lower() in ("true", "t", "yes", "y", "1")

    output_dir = Path(value("output_dir"))
    has_backup = is_on("push_to_hub") and value("hub_strategy") == "checkpoint"
    if has_backup and output_dir != Path() and not is_on("dry_run"):
        backup.restore(output_dir, value("hub_model_id"), preset)

    resume_from = value("resume_from")
    history = History.read(output_dir, Path(resume_from) if resume_from else None)
    if not history.stages:
        return None
    stage = history.stage_at(history.step)
    return RecordedRun(history.folder, stage["flags"], stage.get("network"), history.repository_flags())


def _with_values(group: Any, recorded: dict[str, Any], names: set[str]) -> Any:
    """A copy of a dataclass in which the fields called `names` have their recorded values.

    A field that the record lacks was added after the run began. It gets the dataclass's default and not the preset's
    value, since that default behaves as the code did without the field.
    """
    changes = {}
    for item in fields(group):
        if item.name not in names:
            continue
        current = getattr(group, item.name)
        if item.name in recorded:
            value = recorded[item.name]
            # JSON has no tuples or paths, so a value that equals the record is left as it is.
            if value != json.loads(json.dumps(current, default=str)):
                changes[item.name] = tuple(value) if isinstance(value, list) and type(current) is not list else value
        elif item.default is not MISSING:
            changes[item.name] = item.default
        elif item.default_factory is not MISSING:
            changes[item.name] = item.default_factory()
    return replace(group, **changes)


def with_recorded_model(preset: Args, run: RecordedRun) -> Args:
    """A copy of the preset with the settings of the run's network, including those that are no flags."""
    settings = dict(run.flags)
    if run.last_model:
        config = checkpoint.read_config(run.last_model)
        if config["model"] == preset.network.__name__:
            checkpoint.require_own_network(run.last_model, preset.network)
            stored = config["settings"].items()
            settings |= {name: value for name, value in stored if not str(value).startswith(checkpoint.PATH_ALIAS)}
    names = {item.name for item in fields(preset.model) if item.metadata.get("cmd", True) or item.name in settings}
    return replace(preset, model=_with_values(preset.model, settings, names))


def with_recorded_flags(preset: Args, run: RecordedRun, words: list[str]) -> Args:
    """A copy of the preset with the run's training flags. A budget in the command replaces the whole recorded one."""
    names = {item.name for item in fields(preset) if item.metadata.get("cmd", True)} - _NOT_KEPT
    if any(peek_flag(words, name) for name in _BUDGET):
        names -= _BUDGET
    return _with_values(preset, run.flags, names)
