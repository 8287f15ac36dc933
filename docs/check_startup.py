"""Time to the first training step, and memory, with a tiny, a many-file and a one-take data set. For Linux.

python docs/check_startup.py TASK [flags of its script]

The audio is synthetic: white noise. Each set is trained on twice, so the second run finds it cached.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

task, *flags = sys.argv[1:]
ROOT, RATE = Path(__file__).parents[1], 48000 if task == "bwe" else 16000
NAMES = {"enhance": ["clean/{}", "noisy/{}"], "separate": ["{}/a", "{}/b"]}.get(task, ["{}"])
SETS = {"40 clips": (40, 0.25), "40,000 clips": (40_000, 0.25), "three hours": (len(NAMES), 3 * 3600)}


def write(folder: Path, files: int, seconds: float) -> None:
    for index in range(files // len(NAMES)):
        for name in NAMES:
            path, rng = folder / f"{name.format(index)}.wav", np.random.default_rng(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            with soundfile.SoundFile(path, "w", RATE, 1) as file:
                for start in np.arange(0, seconds, 60):
                    file.write(rng.integers(-3000, 3000, round(RATE * min(60, seconds - start)), np.int16))


def train(dataset: Path, run: Path) -> str:
    """Memory leaves out the pages of the mapped cache, which the system takes back at will."""
    words = [ROOT / f"train_{task}.py", "--dataset", dataset, "--output_dir", run, "--max_steps", "30", *flags]
    process, log = psutil.Popen([sys.executable, *words], stdout=subprocess.DEVNULL), run / "metrics.jsonl"
    started, first_step, peak = time.monotonic(), 0.0, 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        if not first_step and log.exists() and log.stat().st_size:
            first_step = time.monotonic() - started
        time.sleep(0.02)
    return f"status {process.returncode}, first step after {first_step:.1f} s, {peak / 2**20:.0f} MiB"


for title, size in SETS.items():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "set"), *size)
        for run in ("new", "cached"):
            print(f"{title}, {run}: {train(Path(folder, 'set'), Path(folder, run))}", flush=True)
