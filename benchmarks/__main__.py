"""Prints the speed and memory of each task and preset, beside peers and the originals. All audio is synthetic.

    python -m benchmarks
    python -m benchmarks --cases enhance/small separate/paper --flags="--mixed_precision no" --json speed.json

docs/speed.md explains the columns.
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

from common.errors import plain_errors, require, warn
from common.files import write_text
from common.flags import Parser, require_positive

from . import peers
from .scripts import Case, Figures, measure, on_gpu

CASES = {
    "enhance/small": Case("enhance", "small", 60, "--noise_dataset demo"),
    "separate/small": Case("separate", "small", 60),
    "bwe/small": Case("bwe", "small", 30),
    "vqvae/small": Case("vqvae", "small", 20),
    "svc/small": Case("svc", "small", 12),
    "enhance/paper": Case("enhance", "paper", 4, cpu_flags="--batch_size 1"),
    "separate/paper": Case("separate", "paper", 10, cpu_flags="--batch_size 1 --segment_seconds 7.8"),
    "bwe/paper": Case("bwe", "paper", 3, cpu_flags="--batch_size 2"),
    "vqvae/paper": Case("vqvae", "paper", 12, cpu_flags="--segment_seconds 0.04 --decoded_frames 2"),
    "svc/paper": Case("svc", "paper", 6, cpu_flags="--batch_size 2 --segment_seconds 4.644"),
}
PEERS = {
    "enhance/small": {"pyrnnoise": peers.rnnoise, "noisereduce": peers.noisereduce},
    "separate/small": {"demucs HTDemucs": peers.htdemucs},
    "separate/paper": {"demucs HDemucs": peers.hdemucs},
}
# The originals are not on PyPI. They were measured once, at the batches of `cpu_flags`, with random weights and no
# data loading, in fp32 on one thread of an AMD Zen 5 with this ceiling in GFLOP/s.
ORIGINALS_CEILING = 89
ORIGINALS = {
    "enhance/paper": {"trained": 0.13, "inferred": 1 / 1.80, "peak_gib": 8.0},
    "bwe/paper": {"trained": 0.24, "inferred": 1 / 1.22, "peak_gib": 3.2},
    "vqvae/paper": {"trained": 0.15, "inferred": 1 / 14.9, "peak_gib": 1.4},
    "svc/paper": {"trained": 1.71, "peak_gib": 3.9},
}
MEASURES = {"trained": "training speed", "inferred": "inference speed", "peak_gib": "peak GiB"}


@dataclass
class Args:
    """The benchmark."""

    cases: list[str] = field(default_factory=lambda: list(CASES))  # such as enhance/small
    flags: str = ""  # for every training script, such as --flags="--mixed_precision no --compile"
    threads: int = 1
    seconds: float = 10.0  # the least time for which training steps are timed
    json: Path | None = None  # also write all figures here


def apart(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """In a process of its own, forked from one that has already done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scripts", "datasets", "scipy.signal"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def machine(threads: int) -> str:
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    gpu = f"{torch.cuda.get_device_name()}, " if on_gpu() else ""
    return f"{gpu}{named[1] if named else platform.processor()}, threads: {threads}, torch {torch.__version__}"


def rivals(name: str, ours: Figures, args: Args) -> dict[str, Figures]:
    found = {}
    for peer, work in PEERS.get(name, {}).items():
        try:
            found[peer] = apart(work, ours, args.seconds / 2)
        except ModuleNotFoundError as error:
            warn(f"{peer} is left out ({error}): pip install -r benchmarks/requirements.txt")
    if name in ORIGINALS and ours["device"] == "cpu":
        scale = ours["ceiling_fp32"] / ORIGINALS_CEILING
        scaled = {key: value * (1 if key == "peak_gib" else scale) for key, value in ORIGINALS[name].items()}
        found["the original, not side by side"] = scaled
    return found


def row(name: str, ours: Figures) -> str:
    precision = ours["precision"].replace("no", "fp32")
    return (
        f"| {name} | {precision} | {ours['batch_size']} x {ours['example_seconds']:.3g} s | {ours['trained']:.3g} | "
        f"{ours['waiting']:.0%} | {ours['of_ceiling']:.0%} of {ours['ceiling']:.0f} | {ours['peak_gib']:.1f} | "
        f"{ours['inferred']:.3g} |"
    )


def main(args: Args) -> None:
    require(set(args.cases) <= set(CASES), f"--cases takes any of {', '.join(CASES)}")
    require_positive(args, "threads", "seconds")
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for the peers
    print(machine(args.threads), end="\n\n")
    columns = (
        "Audio s trained a second | Waiting for data | Of the ceiling, GFLOP/s | Peak GiB | Audio s inferred a second"
    )
    print(f"| Case | Precision | Batch | {columns} |\n{'|---' * 8}|")
    results = {}
    for name in args.cases:
        ours = apart(measure, CASES[name], f"--num_threads {args.threads} {args.flags}", args.seconds)
        print(row(name, ours), flush=True)
        results[name] = ours | {"against": rivals(name, ours, args)}

    print(f"\n| Case | Against | Measure | Ours | Theirs | Ratio |\n{'|---' * 6}|")
    for name, ours in results.items():
        for rival, theirs in ours["against"].items():
            for key, value in theirs.items():
                print(
                    f"| {name} | {rival} | {MEASURES[key]} | {ours[key]:.3g} | {value:.3g} | {ours[key] / value:.2f} |"
                )
    if args.json:
        write_text(args.json, json.dumps({"machine": machine(args.threads), "cases": results}, indent=2) + "\n")


if __name__ == "__main__":
    with plain_errors():
        parser = Parser(__doc__)
        parser.add_arguments(Args, dest="args")
        main(parser.parse_args().args)
