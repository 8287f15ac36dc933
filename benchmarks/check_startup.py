"""Measures the time to the first training step, and peak memory, on three sizes of data set. For Linux.

    python -m benchmarks.check_startup enhance --num_threads 1 --width 16 --depth 1

The sets are white noise: a few short clips, very many short clips, and one long recording. Each is trained on twice,
so that the second run finds it cached. Flags that are not listed here go to the training script.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

ROOT = Path(__file__).parents[1]
FEW_CLIPS = 40
CLIP_SECONDS = 0.25
# For each task, the files that make one item of a data set. The item's number goes in the braces.
LAYOUTS = {
    "enhance": ["clean/{}.wav", "noisy/{}.wav"],
    "separate": ["{}/a.wav", "{}/b.wav"],
    "bwe": ["{}.wav"],
    "vqvae": ["{}.wav"],
    "svc": ["{}.wav"],
}


def write_noise(path: Path, seconds: float, rate: int, seed: int) -> None:
    """Writes white noise a minute at a time, so that hours of it need little memory."""
    rng = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", rate, channels=1) as file:
        for start in np.arange(0, seconds, 60):
            samples = round(rate * min(60, seconds - start))
            file.write(rng.integers(-3000, 3000, samples, np.int16))


def write_dataset(folder: Path, task: str, files: int, seconds: float) -> None:
    """Writes that many files in the task's layout. An item's files hold the same noise, so that pairs are aligned."""
    rate = 48000 if task == "bwe" else 16000
    layout = LAYOUTS[task]
    for index in range(files // len(layout)):
        for pattern in layout:
            write_noise(folder / pattern.format(index), seconds, rate, seed=index)


def measure_training(task: str, dataset: Path, run: Path, cache: Path, flags: list[str]) -> str:
    """Trains for 30 steps in a new process, and describes its exit status, start-up time and peak memory."""
    script = ROOT / f"train_{task}.py"
    command = [sys.executable, script, "--dataset", dataset, "--output_dir", run, "--max_steps", "30", *flags]
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache)}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    started = time.monotonic()

    log = run / "metrics.jsonl"
    first_step_seconds = 0.0
    peak_bytes = 0
    while process.poll() is None:
        memory = process.memory_info()
        # Shared pages are left out. They include the memory-mapped cache, which the system can reclaim at any time.
        peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        if not first_step_seconds and log.exists() and log.stat().st_size:
            first_step_seconds = time.monotonic() - started
        time.sleep(0.02)
    return f"status {process.returncode}, first step after {first_step_seconds:.1f} s, {peak_bytes / 2**20:.0f} MiB"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("task", choices=LAYOUTS, help="the task whose training script is run")
    parser.add_argument("--clips", type=int, default=40_000, help="number of files in the large set (default: 40000)")
    parser.add_argument("--hours", type=float, default=3, help="length of the long recording (default: 3)")
    args, training_flags = parser.parse_known_args(words)

    datasets = [  # title, number of files, seconds in each
        (f"{FEW_CLIPS} clips", FEW_CLIPS, CLIP_SECONDS),
        (f"{args.clips:,} clips", args.clips, CLIP_SECONDS),
        (f"{args.hours:g} hours", len(LAYOUTS[args.task]), args.hours * 3600),
    ]
    for title, files, seconds in datasets:
        with tempfile.TemporaryDirectory() as folder:
            dataset = Path(folder, "set")
            cache = Path(folder, "cache")
            write_dataset(dataset, args.task, files, seconds)
            for run in ("new", "cached"):
                result = measure_training(args.task, dataset, Path(folder, run), cache, training_flags)
                print(f"{title}, {run}: {result}", flush=True)


if __name__ == "__main__":
    main()
