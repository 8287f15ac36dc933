"""Measures the time to find and cache many short clips, beside that of soundfile with soxr on the same files.

    python -m benchmarks.check_cache --clips 40000

The clips are 16-bit white noise in a temporary folder, which also holds the cache. Processor time includes that of
the worker processes. Imports are not timed.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import soundfile
import soxr

from common import data
from common.flags import DataArgs

CLIPS_PER_SPEAKER = 400


def write_clip(folder: Path, number: int, seconds: float, rate: int) -> Path:
    path = folder / f"speaker{number // CLIPS_PER_SPEAKER}" / f"{number}.wav"
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.random.default_rng(number).integers(-3000, 3000, round(seconds * rate), np.int16)
    soundfile.write(path, samples, rate)
    return path


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """The processor time and the elapsed time of a call, in seconds."""
    processor_start = sum(os.times()[:4])  # user and system time, of this process and of its finished children
    start = time.perf_counter()
    work()
    return sum(os.times()[:4]) - processor_start, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, default=40_000, help="number of clips")
    parser.add_argument("--seconds", type=float, default=2, help="length of each clip")
    parser.add_argument("--file_rate", type=int, default=48_000, help="sample rate of the files")
    parser.add_argument("--model_rate", type=int, default=16_000, help="sample rate of the cache")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        datasets.config.HF_DATASETS_CACHE = Path(temporary, "cache")
        folder = Path(temporary, "clips")
        paths = [write_clip(folder, number, args.seconds, args.file_rate) for number in range(args.clips)]

        def read_with_soundfile() -> None:
            for path in paths:
                samples, rate = soundfile.read(path, dtype="float32")
                soxr.resample(samples, rate, args.model_rate)

        def cache() -> None:
            data.cache_items(data.find([str(folder)], "speech", DataArgs(), "train"), "Data", args.model_rate)

        times = {"soundfile and soxr": measure(read_with_soundfile)}
        times["cold"] = measure(cache)
        times["warm"] = measure(cache)
        write_clip(folder, args.clips, args.seconds, args.file_rate)
        times["one clip added"] = measure(cache)
        for path in paths:
            path.chmod(0o444)
        times["after chmod of all"] = measure(cache)

    print("\n| Case | Processor time | For each clip | Elapsed |\n|---|---|---|---|")
    for name, (processor, elapsed) in times.items():
        print(f"| {name} | {processor:.1f} s | {1000 * processor / args.clips:.2f} ms | {elapsed:.1f} s |")


if __name__ == "__main__":
    main()
