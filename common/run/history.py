"""run.json: which flags, code and validation held for which steps.

A run is a list of stages. A resume that changes anything begins a new one, which holds for the steps after its
"from_step". The latest stage is at the top level of run.json, and the others are under "earlier".
"""

import json
import math
import platform
import re
import secrets
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..args import TrainArgs, as_flags, format_flag, own_flags
from ..checkpoint import RELEASE, hide_paths
from ..errors import as_user_error
from ..files import write_text
from ..metrics import Scores
from . import state
from .logger import LIBRARIES, command, git_commit, is_installed

Stage = dict[str, Any]  # `describe_stage` lists the keys; release 0.1 recorded only some
# What a score depends on: some "flags", the "baseline" scores of its audio, and "corrected_at", the step after which
# the run's audio was read differently than by the release before.
Validation = dict[str, Any]

_LOCATIONS = {"output_dir", "config_path", "resume_from", "init_from"}  # flags whose change is not worth a line
_REPOSITORY_FLAGS = ("hub_model_id", "hub_private")
# Flags that a finished run still follows.
_OUTPUT_FLAGS = {"report", "push_to_hub", "hub_strategy", "hub_overwrite", *_REPOSITORY_FLAGS}
_PLACE_ENDINGS = ("dataset", "_dir", "_path", "_file", "_from", "preview", "content_model")  # of flags that take paths


def same_validation(first: Validation | None, second: Validation | None) -> bool:
    """Whether two validations' scores can be compared. None stands for one that was not recorded.

    The baseline serves as a fingerprint of audio that a script mixes or filters by itself.
    """
    if first is None or second is None:
        return first is second
    shared = first["baseline"].keys() & second["baseline"].keys()
    pairs = [(first["baseline"][name], second["baseline"][name]) for name in shared]
    same_audio = all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-3) for pair in pairs)  # CPUs round differently
    return same_audio and first["flags"] == second["flags"] and first.get("corrected_at") == second.get("corrected_at")


def describe_stage(args: TrainArgs, step: int, baseline: Scores, processes: int) -> Stage:
    """The stage that this command would begin after `step`, as it reads back from JSON."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    if is_installed():
        versions["fivefold"] = version("fivefold")
    stage = {
        "from_step": step,
        "release": RELEASE,
        "command": command(),
        "network": args.network.__name__,
        "flags": as_flags(args),
        "processes": processes,
        "validation": {
            "flags": {name: getattr(args, name) for name in args.validation_flags()},
            "baseline": {name: float(value) for name, value in baseline.items() if math.isfinite(value)},
        },
        "versions": versions,
        "git_commit": git_commit(),
    }
    return json.loads(json.dumps(stage, default=str))


def _without_paths(stage: Stage, is_public: Callable[[str], bool]) -> Stage:
    """A copy in which each value that may be a local path is its flag's name in capitals, as in --dataset DATASET."""

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        may_be_path = isinstance(value, str) and (name.endswith(_PLACE_ENDINGS) or re.search(r"[/\\]", value))
        return name.upper() if may_be_path and not is_public(value) else value

    words = []
    name = "path"
    for word in shlex.split(stage.get("command", "")):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            words.append(flag + equals + shown(name, value) if equals else flag)
        else:
            words.append(shown(name, word))
    flags = {name: shown(name, value) for name, value in stage["flags"].items()}
    flags["output_dir"] = Path(stage["flags"].get("output_dir", "")).name  # by which a backup finds its folder
    return stage | {"command": shlex.join(words), "flags": flags}


def _newest_step(folder: Path) -> int:
    steps = [state.step_of(path) or 0 for path in state.list_checkpoints(folder)]
    return max(steps, default=0)


@dataclass
class History:
    """The content of a run.json. A run without a checkpoint has no stages."""

    folder: Path  # the run folder that it was read from
    id: str  # names the run on the Hub and in trackers
    step: int = 0  # the step of the checkpoint from which the run would resume
    base_model: str | None = None  # the Hub id of the --init_from model
    base_commit: str | None = None  # the commit of that repository from which it was fetched
    init_settings: dict[str, Any] = field(default_factory=dict)  # that model's settings, as the run began
    stages: list[Stage] = field(default_factory=list)

    @classmethod
    def read(cls, output_dir: Path, resume_from: Path | None = None) -> "History":
        """The history of the run in `output_dir`, or of the one that the checkpoint `resume_from` lies in."""
        name = re.sub(r"[^\w-]+", "_", output_dir.resolve().name, flags=re.ASCII)[:40]
        history = cls(output_dir, f"{name}-{secrets.token_hex(4)}")
        if step := _newest_step(output_dir):
            history.id = history._load(output_dir, step) or history.id
        if resume_from:  # a branch in another folder takes over the stages, but is a run of its own
            history._load(resume_from.parent.parent, state.step_of(resume_from) or sys.maxsize)
        return history

    def _load(self, folder: Path, step: int) -> str | None:
        """Takes the stages of a folder's run.json, if it has one. Returns that run's id."""
        path = folder / "run.json"
        if not path.is_file():
            return None
        with as_user_error(f"{path} is damaged"):
            latest = json.loads(path.read_bytes())
            run_id = latest.pop("id", None)
            self.base_model = latest.pop("base_model", None)
            self.base_commit = latest.pop("base_commit", None)
            self.init_settings = latest.pop("init_settings", {})
            stages = [*latest.pop("earlier", []), latest]
            self.stages = [{"from_step": 0, **stage, "flags": dict(stage["flags"])} for stage in stages]
        self.folder = folder
        self.step = step
        return run_id

    def write(self, folder: Path) -> None:
        content: dict[str, Any] = {"id": self.id, "base_model": self.base_model, "base_commit": self.base_commit}
        content |= {"init_settings": self.init_settings, **self.stages[-1], "earlier": self.stages[:-1]}
        write_text(folder / "run.json", json.dumps(content, indent=2) + "\n")

    def without_paths(self, is_public: Callable[[str], bool]) -> "History":
        """A copy that is fit to publish. `is_public` picks the values that only look like paths, such as Hub ids."""
        stages = [_without_paths(stage, is_public) for stage in self.stages]
        return replace(self, init_settings=hide_paths(self.init_settings), stages=stages)

    def _stages_until(self, step: int) -> list[Stage]:
        """The stages that trained the steps up to `step`. Step 0 belongs to the first."""
        return [stage for stage in self.stages if stage["from_step"] < step] or self.stages[:1]

    def stage_at(self, step: int) -> Stage:
        """The stage in which `step` was trained."""
        return self._stages_until(step)[-1]

    def commands(self, step: int) -> str:
        """The commands that trained the run up to `step`, a line each."""
        first, *later = self._stages_until(step)
        lines = [first.get("command", "")]
        if first["from_step"]:
            lines.insert(0, f"# The steps up to {first['from_step']} are not recorded.")
        for previous, stage in zip([first, *later], later, strict=False):
            if stage["command"] != previous.get("command"):
                lines.append(f"{stage['command']}  # after step {stage['from_step']}")
        return "\n".join(lines)

    def validation_of(self, record: dict[str, Any]) -> Validation | None:
        """What the scores in a model's record depend on. A record that does not say is from the first stage."""
        return record.get("validation") or self.stages[0].get("validation")

    def assume_validation(self, new: Stage, args: TrainArgs) -> None:
        """Takes a release 0.1 run, which recorded no validation, to have had that of `new`.

        It does so only if none of the script's own flags has changed, since any of them might affect the scores.
        """
        script_flags = own_flags(args).keys() - {item.name for item in fields(TrainArgs)}
        first = self.stages[0]
        # A flag that the record lacks had its default. A data set may move, since its audio is compared anyway.
        defaults = {name: getattr(type(args), name, []) for name in script_flags if not name.endswith("dataset")}
        old = json.loads(json.dumps(defaults, default=str)) | first["flags"]
        if all(old[name] == new["flags"][name] for name in defaults):
            first.setdefault("validation", new["validation"])

    def changes(self, new: Stage, finished: bool = False) -> list[str]:
        """A phrase for each flag that differs from the record. With `finished`, only those that can have no effect."""
        old = self.stage_at(new["from_step"])["flags"]
        left_out = _LOCATIONS | _OUTPUT_FLAGS if finished else _LOCATIONS
        phrases = []
        for name, value in new["flags"].items():
            if name in old and name not in left_out and value != old[name]:
                was = format_flag(name, old[name]).removeprefix(f"--{name}").strip()
                phrases.append(f"{format_flag(name, value)} (was {was or 'empty'})")
        return phrases

    def repository_flags(self) -> dict[str, Any]:
        """The latest command's --hub_model_id and --hub_private, which hold whichever step the run resumes at."""
        flags = self.stages[-1]["flags"]
        # Only a command or its config file can ask for a public repository.
        return {name: flags[name] or None for name in _REPOSITORY_FLAGS if name in flags}

    def record_repository(self, new: Stage) -> None:
        """Records the Hub repository of a command that begins no stage, so that a later one keeps it private."""
        self.stages[-1]["flags"] |= {name: new["flags"][name] for name in _REPOSITORY_FLAGS}

    def begin(self, new: Stage) -> None:
        """Drops the stages of work that was lost or gone back on, and adds the new one if it differs from the last."""
        self.stages = [stage for stage in self.stages if stage["from_step"] < new["from_step"]]
        if self.stages:
            previous = self.stages[-1]
            new["flags"]["init_from"] = previous["flags"].get("init_from")  # where the weights really came from
            if all(new[key] == previous.get(key) for key in new.keys() - {"from_step", "command"}):
                return
        self.stages.append(new)
