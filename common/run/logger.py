"""What a run writes for people: metrics.jsonl, TensorBoard and a copy of its script."""

import glob
import json
import math
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..args import TrainArgs
from ..audio import Sound
from ..checkpoint import ROOT, own_network_file, source_file
from ..files import atomic_write, write_text
from .samples import excerpt, write_samples
from .state import set_aside_file
from .trackers import Trackers

LIBRARIES = ("torch", "torchaudio", "accelerate", "datasets", "huggingface_hub", "safetensors", "numpy", "av", "soxr")


def is_installed() -> bool:
    """Whether this code is the installed package, and not a checkout."""
    return (ROOT / "__main__.py").exists()


def command() -> str:
    """The command that repeats this run."""
    script = Path(sys.argv[0])
    if is_installed() and script.resolve().parent == ROOT.resolve():
        return shlex.join(["fivefold", "train", script.stem.removeprefix("train_"), *sys.argv[1:]])
    return shlex.join(["accelerate", "launch", script.name, *sys.argv[1:]])


def git_commit() -> str | None:
    try:
        # Without --git-dir, a copy installed inside another project would report that project's commit.
        words = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.check_output(words, cwd=ROOT, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def format_scores(scores: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if isinstance(value, float))


def source_copy(run: Path, name: str, step: int) -> Path:
    """The run's copy of the source file `name` as it was when `step` was trained."""
    first = run / name
    versions = {0: first}
    for path in run.glob(f"{glob.escape(first.stem)}_from_step_*.py"):
        resumed_at = path.stem.rpartition("_")[2]
        if resumed_at.isdecimal() and int(resumed_at) < step:
            versions[int(resumed_at)] = path
    return versions[max(versions)]


def source_files(args: TrainArgs) -> list[Path]:
    """The training script, and the file of the user's own network."""
    files = {source_file(type(args)), own_network_file(args.network) if args.network else None}
    main = sys.modules["__main__"]
    if main.__spec__ is None:  # a script, which may have imported its `Args` from another one
        files.add(Path(getattr(main, "__file__", "")))
    scripts = [path for path in files if path and path.suffix == ".py" and path.is_file()]
    return [path for path in scripts if not path.is_relative_to(ROOT / "common")]


def _copy_source_files(args: TrainArgs, step: int) -> None:
    """Copies the source files into the run folder. One that has changed at a resume becomes NAME_from_step_N.py."""
    for path in source_files(args):
        content = path.read_bytes()
        copy = source_copy(args.output_dir, path.name, step + 1)
        if copy.exists():
            if copy.read_bytes() == content:
                continue
            if step:
                copy = args.output_dir / f"{path.stem}_from_step_{step}.py"
        if copy.exists():  # no checkpoint was trained with it
            set_aside_file(args.output_dir, copy)
        with atomic_write(copy) as scratch:
            scratch.write_bytes(content)


class RunLogger:
    """Writes a run's logs, in the main process only. `step` is where the run starts or resumes."""

    def __init__(self, args: TrainArgs, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.folder = args.output_dir
        self.path = self.folder / "metrics.jsonl"
        self.rows: list[dict[str, Any]] = []
        if step and self.path.exists():
            lines = self.path.read_text("utf-8").splitlines(keepends=True)
            rows = [json.loads(line) for line in lines if line.endswith("}\n")]  # a kill can cut the last one short
            self.rows = [row for row in rows if row["step"] <= step]  # later rows belong to work that was lost
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
        _copy_source_files(args, step)
        self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1)
        self.trackers: Trackers | None = None  # those of --report_to

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Appends a row to metrics.jsonl, and logs its numbers to TensorBoard and the trackers."""
        row = {"step": step} | values
        for name, value in values.items():
            if isinstance(value, float):
                self.board.add_scalar(name, value, step)
                row[name] = value if math.isfinite(value) else None  # JSON has no NaN
        self.rows.append(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if self.trackers:
            self.trackers.log(step, {name: value for name, value in row.items() if isinstance(value, float)})

    def add_audio(self, step: int, samples: dict[str, Sound], keep: bool) -> None:
        """Logs the samples to TensorBoard. With `keep`, they also become the best model's samples in the report."""
        samples = {name: excerpt(sound) for name, sound in samples.items()}
        for name, sound in samples.items():
            self.board.add_audio(name, sound.read().mean(0).clip(-1, 1), step, sound.rate)
        if keep:
            write_samples(self.folder, samples)

    def history(self) -> list[str]:
        """A line for each validation and test so far."""
        scored = (row for row in self.rows if any(name.startswith(("valid/", "test/")) for name in row))
        return [f"step {row['step']}: {format_scores(row)}" for row in scored]

    def starting_scores(self) -> dict[str, float]:
        """The validation scores at step 0, which only a run with --init_from has."""
        row = self.rows[0] if self.rows and self.rows[0]["step"] == 0 else {}
        return {name.removeprefix("valid/"): value for name, value in row.items() if isinstance(value, float)}
