"""Prints the speed and memory of each task and preset, beside other packages.

    python -m benchmarks
    python -m benchmarks --cases enhance/small separate/paper --flags="--mixed_precision no" --json speed.json

All audio is synthetic. docs/results.md explains the columns.
"""

import json
import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from common.args import require_positive
from common.errors import plain_errors, require, warn
from common.files import require_replaceable, write_text
from common.flags import Parser

from . import peers
from .scripts import Case, Figures, measure, on_gpu

ONE_BATCH_A_STEP = "--gradient_accumulation_steps 1"  # since each batch is timed as a step
CASES = {
    "enhance/small": Case("enhance", "small", clip_seconds=60, flags="--noise_dataset demo"),
    "separate/small": Case("separate", "small", clip_seconds=60),
    "bwe/small": Case("bwe", "small", clip_seconds=30),
    "vqvae/small": Case("vqvae", "small", clip_seconds=20),
    "svc/small": Case("svc", "small", clip_seconds=12),
    "enhance/paper": Case("enhance", "paper", clip_seconds=4, cpu_flags="--batch_size 1", flags=ONE_BATCH_A_STEP),
    "separate/paper": Case(
        "separate", "paper", clip_seconds=10, cpu_flags="--batch_size 1 --segment_seconds 7.8", flags=ONE_BATCH_A_STEP
    ),
    "bwe/paper": Case("bwe", "paper", clip_seconds=3, cpu_flags="--batch_size 2"),
    "vqvae/paper": Case("vqvae", "paper", clip_seconds=12, cpu_flags="--segment_seconds 0.04 --decoded_frames 2"),
    "svc/paper": Case("svc", "paper", clip_seconds=6, cpu_flags="--batch_size 2 --segment_seconds 4.644"),
}
# For each case, the installable packages that are timed side by side with it.
PEERS = {
    "enhance/small": {"noisereduce": peers.noisereduce},
    "separate/small": {"demucs HTDemucs": peers.htdemucs},
    "separate/paper": {"demucs HDemucs": peers.hdemucs},
}
# The figures that are compared, and their titles in the second table.
MEASURES = {"trained": "training speed", "inferred": "inference speed", "peak_gib": "peak GiB"}
SPEED_COLUMNS = [
    "Precision",
    "Batch",
    "Training (x real time)",
    "Data loading",
    "MFU, of peak GFLOP/s",
    "Peak GiB",
    "Inference (x real time)",
]
COMPARISON_COLUMNS = ["Case", "Against", "Measure", "Ours", "Theirs", "Ratio"]


@dataclass
class Args:
    """The benchmark."""

    cases: list[str] = field(default_factory=lambda: list(CASES))  # cases to run, each written as TASK/PRESET
    flags: str = ""  # flags to pass to every training script, such as --flags="--mixed_precision no --compile"
    threads: int = 1  # number of CPU threads, for our scripts and for the peers
    seconds: float = 10.0  # shortest time for which each case's training steps are timed
    json: Path | None = None  # also write all figures to this JSON file
    overwrite: bool = False  # let --json replace a file that it did not write


def apart(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Calls `work` in a new process, forked from a server that has already done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scripts", "datasets", "scipy.signal"])
    with ProcessPoolExecutor(max_workers=1, mp_context=context) as pool:
        return pool.submit(work, *arguments).result()


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor()


def machine(threads: int) -> str:
    """Describes the hardware and the version of torch in one line."""
    description = f"{cpu_name()}, threads: {threads}, torch {torch.__version__}"
    if on_gpu():
        return f"{torch.cuda.get_device_name()}, {description}"
    return description


def rivals(name: str, ours: Figures, args: Args) -> dict[str, Figures]:
    """Measures those of a case's peers that are installed."""
    found = {}
    for peer, measure_peer in PEERS.get(name, {}).items():
        try:
            found[peer] = apart(measure_peer, ours, args.seconds / 2)
        except ModuleNotFoundError as error:
            warn(f"{peer} is left out ({error}): pip install -r benchmarks/requirements.txt")
    return found


def markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def print_header(columns: list[str]) -> None:
    print()
    print(markdown_row(columns))
    print(markdown_row(["---"] * len(columns)))


def speed_cells(ours: Figures) -> list[str]:
    """Formats a case's figures for `SPEED_COLUMNS`."""
    return [
        "fp32" if ours["precision"] == "no" else ours["precision"],
        f"{ours['batch_size']} x {ours['example_seconds']:.3g} s",
        f"{ours['trained']:.3g}",
        f"{ours['waiting']:.0%}",
        f"{ours['of_ceiling']:.0%} of {ours['ceiling']:.0f}",
        f"{ours['peak_gib']:.1f}",
        f"{ours['inferred']:.3g}",
    ]


def print_comparisons(name: str, ours: Figures) -> None:
    """Prints a Markdown row under `COMPARISON_COLUMNS` for each figure of each of a case's rivals."""
    for rival, theirs in ours["against"].items():
        for key in theirs:
            ratio = ours[key] / theirs[key]
            print(markdown_row([name, rival, MEASURES[key], f"{ours[key]:.3g}", f"{theirs[key]:.3g}", f"{ratio:.2f}"]))


def is_report(path: Path) -> bool:
    """Whether an earlier --json wrote this file."""
    return json.loads(path.read_bytes()).keys() == {"machine", "cases"}


def main(args: Args) -> None:
    require(set(args.cases) <= set(CASES), f"--cases takes any of {', '.join(CASES)}")
    require_positive(args, "threads", "seconds")
    require_replaceable([args.json] if args.json else [], is_report, args.overwrite)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # the peers have no flag for their threads
    print(machine(args.threads))

    print_header(["Case", *SPEED_COLUMNS])
    results = {}
    for name in args.cases:
        ours = apart(measure, CASES[name], f"--num_threads {args.threads} {args.flags}", args.seconds)
        print(markdown_row([name, *speed_cells(ours)]), flush=True)
        results[name] = ours | {"against": rivals(name, ours, args)}

    print_header(COMPARISON_COLUMNS)
    for name, ours in results.items():
        print_comparisons(name, ours)

    if args.json:
        report = {"machine": machine(args.threads), "cases": results}
        write_text(args.json, json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    with plain_errors():
        parser = Parser(__doc__)
        parser.add_arguments(Args, dest="args")
        main(parser.parse_args().args)
