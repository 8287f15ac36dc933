"""Measures a training script by running its own `main`, and then times inference with the model that it leaves.

The script is not edited. `Run.batches`, from which its loop takes each batch, is replaced by a generator that holds
the clock: whatever happens between two batches is one training step.
"""

import contextlib
import importlib
import io
import os
import shlex
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from common import demo
from common.audio import Sound
from common.data import Batch
from common.flags import parse
from common.run import Run
from tasks.registry import select, task_module

from . import clocks

NEVER = 10**9  # a step that no benchmark reaches
# Flags for a run on synthetic audio that never validates, saves or ends by itself.
ENDLESS = f"--dataset demo --max_steps {NEVER} --eval_every {NEVER} --save_every {NEVER} --max_eval_files 1"
# Sample rate of each task's input at inference.
RATES = {"enhance": 16000, "separate": 44100, "bwe": 16000, "vqvae": 16000, "svc": 44100}
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # for each value of --mixed_precision
VQVAE_FRAMES_PER_SECOND = 100
Figures = dict[str, Any]  # measurements by name, as --json writes them


@dataclass
class Case:
    """One row of the benchmark: a training script and one of its presets."""

    task: str
    preset: str
    clip_seconds: float  # length of the audio on which inference is timed
    flags: str = ""  # further flags for the training script
    cpu_flags: str = ""  # flags for a CPU only, which shrink the batch


class Measured(Exception):
    """Raised to leave the script's training loop once it has been timed, before it validates or saves."""


def on_gpu() -> bool:
    """Says whether training will use a CUDA GPU."""
    forced_to_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return torch.cuda.is_available() and not forced_to_cpu


def clip(task: str, seconds: float) -> Sound:
    """Returns synthetic input for inference: a song for separation, and otherwise a voice in noise."""
    rng = np.random.default_rng(0)
    if task == "separate":
        stems = demo.song(rng, seconds)
        audio = np.sum(list(stems.values()), axis=0)
    else:
        audio = demo.voice(rng, "alto", seconds) + 0.3 * demo.noise(rng, seconds)
    sound = Sound.of(audio, demo.RATE)
    resampled = sound.to(RATES[task], sound.channels).read()  # read now, so that resampling is not timed later
    return Sound.of(resampled, RATES[task])


def example_seconds(args: Any) -> float:
    """Returns the seconds of audio in a training example. With --decoded_frames, only the decoded part counts."""
    decoded_frames = getattr(args, "decoded_frames", 0)
    if decoded_frames:
        return min(decoded_frames / VQVAE_FRAMES_PER_SECOND, args.segment_seconds)
    return args.segment_seconds


def timed(run: Run, stream: Iterator[Batch], seconds: float) -> Generator[Batch, None, Figures]:
    """Yields batches to the script's loop for at least `seconds`, and returns the figures of the steps that it took."""
    device = run.accelerator.device
    precision = run.accelerator.mixed_precision

    # Warm up.
    for _ in clocks.repeats(seconds / 4, fewest=clocks.WARM_UP_STEPS):
        yield next(stream)

    # Alternate between timing a few steps and probing peak matmul throughput, since a virtual machine's speed drifts.
    ceilings = []
    steps = 0
    training_seconds = 0.0
    loading_seconds = 0.0  # the part of training_seconds that is spent waiting for batches
    for _ in clocks.repeats(seconds):
        start = clocks.now()
        for _ in clocks.repeats(seconds / 10, fewest=1):
            requested_at = time.perf_counter()
            batch = next(stream)
            loading_seconds += time.perf_counter() - requested_at
            steps += 1
            yield batch
        elapsed = clocks.now() - start
        training_seconds += elapsed
        ceilings.append(clocks.matmul_gflops(device, DTYPES[precision], elapsed / 4))

    # Count the FLOPs of one more step. Memory is read first, because counting uses unfused kernels, which need more.
    peak_gib = clocks.peak_gib(device)
    with clocks.counting() as counter:
        yield next(stream)

    ceiling = float(np.mean(ceilings))
    step_gflop = counter.get_total_flops() / 1e9
    step_seconds = training_seconds / steps
    batch_seconds = run.args.batch_size * example_seconds(run.args)
    return {
        "device": str(device),
        "precision": precision,
        "batch_size": run.args.batch_size,
        "example_seconds": example_seconds(run.args),
        "steps": steps,
        "step_seconds": step_seconds,
        "step_gflop": step_gflop,
        "trained": batch_seconds / step_seconds,  # training speed, as a multiple of real time
        "waiting": loading_seconds / training_seconds,  # share of a step that is spent on data loading
        "peak_gib": peak_gib,
        "ceiling": ceiling,  # peak matmul throughput in GFLOP/s
        "of_ceiling": step_gflop / step_seconds / ceiling,  # MFU
    }


def training(task: str, flags: str, seconds: float) -> tuple[Figures, Any]:
    """Runs a task's training script under the clock. Returns its figures and its model."""
    script = importlib.import_module(f"train_{task}")
    original_batches: Any = Run.batches
    figures: Figures = {}
    raw_model = None

    def timed_batches(run: Run, *arguments: Any, **options: Any) -> Iterator[Batch]:
        nonlocal figures, raw_model
        with contextlib.closing(original_batches(run, *arguments, **options)) as stream:
            figures = yield from timed(run, stream, seconds)
        # Accelerate's autocast wrapper is removed, because infer.py runs in fp32.
        raw_model = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
        raise Measured

    with tempfile.TemporaryDirectory() as folder:
        words = [*shlex.split(ENDLESS), *shlex.split(flags), "--output_dir", folder]
        args = parse(task, script.PRESETS, None, words)
        with patch.object(Run, "batches", timed_batches), contextlib.suppress(Measured):
            script.main(args)
    return figures, raw_model


def inference(task: str, network: Any, clip_seconds: float, seconds: float) -> float:
    """Returns inference speed as a multiple of real time, for all that infer.py does between decoding and writing."""
    module = task_module(task, "inference")
    job = module.make_job(network.eval(), select(module.Options, {"speaker": "alto"}))
    audio = clip(task, clip_seconds).read()

    def process_clip() -> None:
        sound = Sound.of(audio, RATES[task])  # a new one each time, since a Sound caches its statistics
        job.process(sound).read()

    return clip_seconds / clocks.mean_seconds(process_clip, seconds, fewest=1)


def measure(case: Case, flags: str, seconds: float) -> Figures:
    """Returns all figures of one case. Call it in a new process: peak memory and Accelerate's state are global."""
    os.environ["ACCELERATE_USE_CPU"] = "false" if on_gpu() else "true"  # Apple's GPUs are not measured
    batch_flags = "" if on_gpu() else case.cpu_flags
    all_flags = f"--preset {case.preset} {case.flags} {batch_flags} {flags}"
    with contextlib.redirect_stdout(io.StringIO()):
        figures, raw_model = training(case.task, all_flags, seconds)
        inference_speed = inference(case.task, raw_model, case.clip_seconds, seconds / 2)
    return figures | {"clip_seconds": case.clip_seconds, "inferred": inference_speed}
