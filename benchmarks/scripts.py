"""Measures a training script by running its own `main`, and then its model through infer.py's own code."""

import contextlib
import importlib
import io
import os
import shlex
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import infer
from common import demo
from common.audio import Sound
from common.data import Batch
from common.flags import parse
from common.run import Run
from tasks import TASKS

from . import clocks

NEVER = 10**9
ENDLESS = f"--dataset demo --max_steps {NEVER} --eval_every {NEVER} --save_every {NEVER} --max_eval_files 1"
RATES = {"enhance": 16000, "separate": 44100, "bwe": 16000, "vqvae": 16000, "svc": 44100}  # of the input to inference
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Figures = dict[str, Any]


@dataclass
class Case:
    task: str
    preset: str
    clip_seconds: float  # of the audio for inference
    flags: str = ""
    cpu_flags: str = ""  # a smaller batch: the one at which the original was measured


class Measured(Exception):
    """Leaves the script's loop before it validates or saves."""


def on_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("true", "1")


def clip(task: str, seconds: float) -> Sound:
    """Synthetic input, held in memory: a song, or a voice in some noise."""
    rng = np.random.default_rng(0)
    if task == "separate":
        audio = np.sum(list(demo.song(rng, seconds).values()), axis=0)
    else:
        audio = demo.voice(rng, "alto", seconds) + 0.3 * demo.noise(rng, seconds)
    sound = Sound.of(audio, demo.RATE)
    return Sound.of(sound.to(RATES[task], sound.channels).read(), RATES[task])


def example_seconds(args: Any) -> float:
    """Where the VQ-VAE's decoder learns from only part of a segment, only that part counts."""
    return min(getattr(args, "decoded_frames", 0) / 100 or args.segment_seconds, args.segment_seconds)


def timed(run: Run, stream: Iterator[Batch], seconds: float) -> Generator[Batch, None, Figures]:
    """Hands batches to the script's loop, which takes a step between one `yield` and the next."""
    device, precision = run.accelerator.device, run.accelerator.mixed_precision
    for _ in clocks.repeats(seconds / 4, fewest=clocks.WARM_UP_STEPS):
        yield next(stream)
    ceilings = {name: clocks.Ceiling(device, DTYPES[name]) for name in (precision, "no")}
    steps, waited, taken = 0, 0.0, 0.0
    for _ in clocks.repeats(seconds):
        start = clocks.now()
        for _ in clocks.repeats(seconds / 10, fewest=1):
            asked, batch = time.perf_counter(), next(stream)
            steps, waited = steps + 1, waited + time.perf_counter() - asked
            yield batch
        stretch = clocks.now() - start
        taken += stretch
        for ceiling in ceilings.values():
            ceiling.probe(stretch / 4)
    peak_gib = clocks.peak_gib(device)
    with clocks.counting() as counter:
        yield next(stream)
    gflop, step = counter.get_total_flops() / 1e9, taken / steps
    return {
        "device": str(device),
        "precision": precision,
        "batch_size": run.args.batch_size,
        "example_seconds": example_seconds(run.args),
        "steps": steps,
        "step_seconds": step,
        "step_gflop": gflop,
        "trained": run.args.batch_size * example_seconds(run.args) / step,
        "waiting": waited / taken,
        "peak_gib": peak_gib,
        "ceiling": ceilings[precision].gflops,
        "ceiling_fp32": ceilings["no"].gflops,
        "of_ceiling": gflop / step / ceilings[precision].gflops,
    }


def training(task: str, flags: str, seconds: float) -> tuple[Figures, Any]:
    """The figures of the script's steps, and the network that they left."""
    script, batches, found = importlib.import_module(f"train_{task}"), Run.batches, []

    def watched(run: Run, *arguments: Any, **options: Any) -> Iterator[Batch]:
        with contextlib.closing(batches(run, *arguments, **options)) as stream:  # type: ignore[type-var]
            figures = yield from timed(run, stream, seconds)
        found.append((figures, run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)))  # without autocast
        raise Measured

    with tempfile.TemporaryDirectory() as folder, patch.object(Run, "batches", watched), contextlib.suppress(Measured):
        script.main(parse(task, script.PRESETS, None, [*shlex.split(f"{ENDLESS} {flags}"), "--output_dir", folder]))
    return found[0]


def inference(task: str, network: Any, clip_seconds: float, seconds: float) -> float:
    """Times real time, with all that infer.py does between decoding and writing."""
    args, sound = infer.Args("", [], Path(), speaker="alto"), clip(task, clip_seconds)
    process, audio = TASKS[task].make_job(network.eval(), args).process, sound.read()
    return clip_seconds / clocks.mean_seconds(lambda: process(Sound.of(audio, sound.rate)).read(), seconds, fewest=1)


def measure(case: Case, flags: str, seconds: float) -> Figures:
    """Needs a process of its own, for its peak memory and for Accelerate's state."""
    os.environ["ACCELERATE_USE_CPU"] = str(not on_gpu()).lower()  # Apple's GPUs are not measured
    shape = "" if on_gpu() else case.cpu_flags
    with contextlib.redirect_stdout(io.StringIO()):
        figures, network = training(case.task, f"--preset {case.preset} {case.flags} {shape} {flags}", seconds)
        inferred = inference(case.task, network, case.clip_seconds, seconds / 2)
    return figures | {"clip_seconds": case.clip_seconds, "inferred": inferred}
