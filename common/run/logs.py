"""A run's records: its commands in run.json, copies of its script, and its numbers and audio."""

import glob
import json
import math
import platform
import re
import secrets
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from .. import checkpoint
from ..args import TrainArgs, as_flags, format_flag, own_flags
from ..audio import Sound
from ..errors import as_user_error, first_line, warn
from ..files import write_bytes, write_text
from ..metrics import Scores
from . import state

Entry = dict[str, Any]  # one command of a run; `describe_command` lists the keys, of which release 0.1 had only some
IS_INSTALLED = (checkpoint.ROOT / "__main__.py").exists()  # whether this is the package, and not a checkout
_LIBRARIES = ("torch", "torchaudio", "accelerate", "datasets", "huggingface_hub", "safetensors", "numpy", "av", "soxr")
_PATH_FLAGS = ("dataset", "_dir", "_path", "_file", "_from", "preview", "content_model")  # by their endings


def _git_commit() -> str | None:
    # Without --git-dir, a copy installed inside another project would report that project's commit.
    words = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.check_output(words, cwd=checkpoint.ROOT, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def describe_command(args: TrainArgs, step: int, baseline: Scores, processes: int) -> Entry:
    """This command's entry, which holds for the steps after `step`, as it reads back from JSON."""
    script = Path(sys.argv[0])
    program = ["accelerate", "launch", script.name]
    if IS_INSTALLED and script.resolve().parent == checkpoint.ROOT.resolve():
        program = ["fivefold", "train", script.stem.removeprefix("train_")]
    libraries = (*_LIBRARIES, "fivefold") if IS_INSTALLED else _LIBRARIES
    entry = {
        "from_step": step,
        "release": checkpoint.RELEASE,
        "command": shlex.join([*program, *sys.argv[1:]]),
        "network": args.network.__name__,
        "flags": as_flags(args),
        "processes": processes,
        "validation": {  # what the scores depend on
            "flags": {name: getattr(args, name) for name in args.validation_flags()},
            "baseline": {name: float(value) for name, value in baseline.items() if math.isfinite(value)},
        },
        "versions": {"python": platform.python_version()} | {name: version(name) for name in libraries},
        "git_commit": _git_commit(),
    }
    return json.loads(json.dumps(entry, default=str))


def same_validation(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    """Whether two validations' scores can be compared. The baseline is a fingerprint of audio that a script mixes."""
    if not first or not second:
        return first == second
    shared = first["baseline"].keys() & second["baseline"].keys()
    pairs = [(first["baseline"][name], second["baseline"][name]) for name in shared]
    same_audio = all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-3) for pair in pairs)  # CPUs round differently
    return same_audio and first["flags"] == second["flags"] and first.get("corrected_at") == second.get("corrected_at")


def _without_paths(entry: Entry, is_public: Callable[[str], bool]) -> Entry:
    """A copy in which each value that may be a local path is its flag's name in capitals, as in --dataset DATASET."""

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        may_be_path = isinstance(value, str) and (name.endswith(_PATH_FLAGS) or re.search(r"[/\\]", value))
        return name.upper() if may_be_path and not is_public(value) else value

    words = []
    name = "path"  # the flag that the next values belong to
    for word in shlex.split(entry.get("command", "")):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            words.append(flag + equals + shown(name, value) if equals else flag)
        else:
            words.append(shown(name, word))
    flags = {name: shown(name, value) for name, value in entry["flags"].items()}
    flags["output_dir"] = Path(entry["flags"].get("output_dir", "")).name  # by which a backup finds its folder
    return entry | {"command": shlex.join(words), "flags": flags}


@dataclass
class History:
    """run.json. Each command that trains appends an entry. The latest is at the top, the others under "earlier"."""

    id: str  # names the run on the Hub and in trackers
    folder: Path  # the run folder that it was read from
    step: int = 0  # the step from which the run would resume
    base_model: str | None = None  # the Hub id of the --init_from model
    base_commit: str | None = None  # the commit of that repository from which it was fetched
    init_settings: dict[str, Any] = field(default_factory=dict)  # that model's settings, as the run began
    entries: list[Entry] = field(default_factory=list)  # none until the run has a checkpoint

    @classmethod
    def read(cls, run: Path, resume_from: Path | None = None, init_from: str | None = None) -> "History":
        """The history of a run. A branch from another folder's checkpoint takes over that history, but not its id."""
        name = re.sub(r"[^\w-]+", "_", run.resolve().name, flags=re.ASCII)[:40]
        history = cls(f"{name}-{secrets.token_hex(4)}", run)
        if checkpoints := state.list_checkpoints(run):
            history.id = history._load(checkpoints[-1]) or history.id
        if resume_from:
            history._load(resume_from)
        if init_from and not history.entries:
            history.base_model = checkpoint.hub_origin(init_from)
            history.base_commit = checkpoint.locate(init_from).name if history.base_model else None
            history.init_settings = checkpoint.read_config(init_from)["settings"]
        return history

    def _load(self, checkpoint_file: Path) -> str | None:
        """Reads the run.json that belongs to a checkpoint, if there is one. Returns that run's id."""
        path = checkpoint_file.parent.parent / "run.json"
        if not path.is_file():
            return None
        self.folder = path.parent
        self.step = state.step_of(checkpoint_file) or sys.maxsize
        with as_user_error(f"{path} is damaged"):
            latest = json.loads(path.read_bytes())
            run_id = latest.pop("id", None)
            for name in ("base_model", "base_commit", "init_settings"):
                setattr(self, name, latest.pop(name, getattr(self, name)))
            entries = [*latest.pop("earlier", []), latest]
            self.entries = [{"from_step": 0, **entry, "flags": dict(entry["flags"])} for entry in entries]
        return run_id

    def to_json(self) -> str:
        about = {name: getattr(self, name) for name in ("id", "base_model", "base_commit", "init_settings")}
        return json.dumps({**about, **self.entries[-1], "earlier": self.entries[:-1]}, indent=2) + "\n"

    def without_paths(self, is_public: Callable[[str], bool]) -> "History":
        """A copy that is fit to publish. `is_public` picks the values that only look like paths, such as Hub ids."""
        entries = [_without_paths(entry, is_public) for entry in self.entries]
        return replace(self, init_settings=checkpoint.hide_paths(self.init_settings), entries=entries)

    def at(self, step: int) -> Entry:
        """The entry that trained `step`. Of several, the earlier ones' work was lost or gone back on."""
        return next((entry for entry in reversed(self.entries) if entry["from_step"] < step), self.entries[0])

    def commands(self, step: int) -> str:
        """The commands that trained the run up to `step`, a line each. One that was only repeated stands once."""
        entry = self.at(step)
        command = entry.get("command", "")
        if entry is self.entries[0] or not entry["from_step"]:
            return command
        earlier = self.commands(entry["from_step"])
        is_repeated = command == self.at(entry["from_step"]).get("command")
        return earlier if is_repeated else f"{earlier}\n{command}  # after step {entry['from_step']}"

    def assume_validation(self, entry: Entry, args: TrainArgs) -> None:
        """Release 0.1 recorded no validation. It was that of `entry` if none of the script's own flags has changed."""
        names = own_flags(args).keys() - {item.name for item in fields(TrainArgs)}
        # A flag that the record lacks had its default. A data set may move, since its audio is compared anyway.
        defaults = {name: getattr(type(args), name, []) for name in names if not name.endswith("dataset")}
        old = json.loads(json.dumps(defaults, default=str)) | self.entries[0]["flags"]
        was_mixed = old.get("noise_dataset")  # that release drew other mixtures from the same flags
        if not was_mixed and all(old[name] == entry["flags"][name] for name in defaults):
            self.entries[0].setdefault("validation", entry["validation"])

    def record(self, run: Path, entry: Entry, is_finished: bool) -> None:
        """Says what a command changes, and appends it. A finished run records only its Hub repository."""
        old = self.at(entry["from_step"])["flags"]
        unremarkable = {"output_dir", "config_path", "hub_private", "init_from", "resume_from"}
        if is_finished:  # these still take effect
            unremarkable |= {"report", *(name for name in entry["flags"] if "hub" in name)}
        changes = ", ".join(
            f"{format_flag(name, value)} (was {format_flag(name, old[name]).partition(' ')[2] or 'empty'})"
            for name, value in entry["flags"].items()
            if value != old.get(name, value) and name not in unremarkable
        )
        if is_finished:
            self.entries[-1]["flags"] |= {name: entry["flags"][name] for name in ("hub_model_id", "hub_private")}
            if changes:
                warn(f"the run has finished, so it ignores {changes}. Raise its budget, or use a new --output_dir")
        elif entry is not self.entries[0]:
            entry["flags"]["init_from"] = old.get("init_from")  # where the weights really came from
            self.entries.append(entry)
            if changes:
                print(f"Changed after step {entry['from_step']}: {changes}.")
        write_text(run / "run.json", self.to_json())


def source_copy(run: Path, name: str, step: int) -> Path:
    """The run's copy of the source file `name` as it was when `step` was trained."""
    versions = {0: run / name}
    for path in run.glob(f"{glob.escape(Path(name).stem)}_from_step_*.py"):
        resumed_at = path.stem.rpartition("_")[2]
        if resumed_at.isdecimal() and int(resumed_at) < step:
            versions[int(resumed_at)] = path
    return versions[max(versions)]


def copy_source_files(args: TrainArgs, step: int) -> None:
    """Copies the source files into the run folder. One that has changed at a resume becomes NAME_from_step_N.py."""
    for path in state.source_files(args):
        copy = source_copy(args.output_dir, path.name, step + 1)
        if copy.exists() and copy.read_bytes() == path.read_bytes():
            continue
        if copy.exists() and step:
            copy = args.output_dir / f"{path.stem}_from_step_{step}.py"
        state.set_aside_files(args.output_dir, [copy])  # no checkpoint was trained with it
        write_bytes(copy, path.read_bytes())


def format_scores(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if isinstance(value, float))


class Logger:
    """metrics.jsonl, TensorBoard and the trackers. Every process calls it, and only the main one writes."""

    def __init__(self, accelerator: Accelerator, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.accelerator = accelerator
        self.path = run / "metrics.jsonl"
        self.pending: dict[str, list[Tensor]] = defaultdict(list)
        self.rows: list[dict[str, Any]] = []
        self.board: Any = None
        self._tracker_has_failed = False
        if accelerator.is_main_process:
            lines = self.path.read_text("utf-8").splitlines(keepends=True) if step and self.path.exists() else []
            rows = [json.loads(line) for line in lines if line.endswith("}\n")]  # a kill can cut the last one short
            self.rows = [row for row in rows if row["step"] <= step]  # later rows belong to work that was lost
            write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
            self.board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def start_trackers(self, args: TrainArgs, run_id: str, flags: dict[str, Any]) -> None:
        """Starts those of --report_to. A run that resumes carries on the same tracked run."""
        with as_user_error(f"--report_to {' '.join(args.report_to)} could not start"):
            mlflow_id = None
            if "mlflow" in args.report_to:
                import mlflow

                if experiment := mlflow.get_experiment_by_name(args.tracker_project):
                    query = f"attributes.run_name = '{run_id}'"
                    found = mlflow.search_runs([experiment.experiment_id], query, output_format="list")
                    mlflow_id = found[0].info.run_id if found else None
            options = {
                "wandb": {"id": run_id, "name": run_id, "resume": "allow", "dir": str(args.output_dir)},
                "trackio": {"name": run_id, "resume": "allow"},
                "mlflow": {"run_name": run_id, "run_id": mlflow_id},
            }
            # MLflow refuses to change a parameter.
            self.accelerator.init_trackers(args.tracker_project, None if mlflow_id else flags, options)

    def collect(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            mean = torch.as_tensor(value).detach().float().mean()
            self.pending[name].append(mean.to(self.accelerator.device, non_blocking=True))

    def means(self) -> dict[str, float]:
        """The means, over steps and processes, of what was collected since the last call."""
        means = torch.stack([torch.stack(values).mean() for values in self.pending.values()])
        row = dict(zip(self.pending, self.accelerator.reduce(means, "mean").tolist(), strict=True))
        self.pending.clear()
        return row

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if not self.board:
            return
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step} | {name: finite.get(name) for name in values})  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        try:  # MLflow takes only these letters in a name
            self.accelerator.log({re.sub(r"[^\w./ -]", "_", name): value for name, value in finite.items()}, step)
        except Exception as error:  # each tracker has types of its own, and none may stop training
            if not self._tracker_has_failed:
                warn(f"a tracker could not log step {step} ({first_line(error)}); metrics.jsonl is complete")
            self._tracker_has_failed = True

    def write_audio(self, step: int, samples: Mapping[str, Sound]) -> None:
        for name, sound in samples.items():
            self.board.add_audio(name, sound.read().mean(0).clip(-1, 1), step, sound.rate)
