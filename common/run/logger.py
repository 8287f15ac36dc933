"""What a run writes for people: metrics.jsonl, TensorBoard, audio samples and its flags."""

import json
import math
import platform
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..audio import Sound, write
from ..checkpoint import ROOT
from ..files import write_text
from ..flags import TrainArgs, as_flags

LIBRARIES = ("torch", "torchaudio", "accelerate", "datasets", "huggingface_hub", "safetensors", "numpy", "av", "soxr")
SAMPLE_SECONDS = 8


def is_installed() -> bool:
    return (ROOT / "__main__.py").exists()


def command() -> str:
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


class RunLogger:
    """Lives in the main process. Rows after `step` belong to work that was lost, and are dropped."""

    def __init__(self, args: TrainArgs, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder = args.output_dir
        self.path = self.folder / "metrics.jsonl"
        lines = self.path.read_text("utf-8").splitlines(keepends=True) if self.path.exists() else []
        rows = (json.loads(line) for line in lines if line.endswith("}\n"))  # a kill can cut the last one short
        self.rows: list[dict[str, Any]] = [row for row in rows if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
        versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
        versions |= {"fivefold": version("fivefold")} if is_installed() else {}
        about = {"command": command(), "flags": as_flags(args), "versions": versions, "git_commit": git_commit()}
        write_text(self.folder / "run.json", json.dumps(about, indent=2, default=str) + "\n")
        self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1)

    def add(self, step: int, values: dict[str, Any]) -> None:
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        row = {"step": step} | values | {name: None for name, value in numbers.items() if not math.isfinite(value)}
        self.rows.append(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        for name, value in numbers.items():
            self.board.add_scalar(name, value, step)

    def add_audio(self, step: int, samples: dict[str, Sound], keep: bool) -> None:
        """Logs the samples; with `keep`, they also become the ones in the report."""
        for index, (name, sound) in enumerate(samples.items()):
            audio = np.nan_to_num(sound.read()[:, : SAMPLE_SECONDS * sound.rate])
            self.board.add_audio(name, audio.mean(0).clip(-1, 1), step, sound.rate)
            if keep:
                write([self.folder / "samples" / f"{index:02d} {name}.wav"], Sound.of(audio, sound.rate))

    def history(self) -> list[str]:
        """A line for each validation so far."""
        scored = (row for row in self.rows if any(name.startswith(("valid/", "test/")) for name in row))
        return [f"step {row['step']}: {format_scores(row)}" for row in scored]
