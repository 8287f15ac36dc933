"""Measures training speed on a CPU, alone and beside busy processes.

    python -m benchmarks.check_busy enhance --busy 0 1 2

Each measurement is a training run on the demo audio, in a process of its own. Flags that are not listed here go to the
training script. There are three kinds of run:

    steps      a budget of steps, so the thread count is fixed and only the threads' spinning is cut short
    minutes    a budget of minutes, so the thread count follows the free cores
    unadapted  neither, for comparison
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEVER = 10**9  # a step that no run reaches
WARM_UP_SECONDS = 3
BUDGETS = {"steps": f"--max_steps={NEVER}", "minutes": f"--max_minutes={NEVER}", "unadapted": f"--max_steps={NEVER}"}
WITHOUT_MONITOR = """
import runpy, sys
from common.run.cores import LoadMonitor
LoadMonitor.update = lambda *_: None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen]:
    """Starts a process, and ends it after the block."""
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def timed_rows(log: Path) -> list[dict[str, float]]:
    """The whole rows of a metrics.jsonl that come after the warm-up."""
    lines = log.read_text("utf-8").splitlines(keepends=True) if log.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("}\n")]
    return [row for row in rows if row.get("seconds", 0) >= WARM_UP_SECONDS]


def steps_per_second(task: str, kind: str, busy: int, seconds: float, flags: list[str]) -> float:
    """Trains beside so many busy processes, and returns the speed over at least `seconds`."""
    with ExitStack() as stack:
        run = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, *(["-c", WITHOUT_MONITOR] if kind == "unadapted" else []), f"train_{task}.py"]
        command += ["--dataset=demo", f"--output_dir={run}", BUDGETS[kind], "--log_every=1", "--max_eval_files=1"]
        command += [f"--eval_every={NEVER}", f"--save_every={NEVER}", *flags]
        training = stack.enter_context(running(command))
        for _ in range(busy):
            stack.enter_context(running([sys.executable, "-c", "while True: pass"]))
        while training.poll() is None:
            rows = timed_rows(run / "metrics.jsonl")
            elapsed = rows[-1]["seconds"] - rows[0]["seconds"] if rows else 0
            if elapsed >= seconds:
                return (rows[-1]["step"] - rows[0]["step"]) / elapsed
            time.sleep(2)
    raise SystemExit(f"error: train_{task}.py ended with status {training.returncode}")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("task", help="the task whose training script is run, such as enhance")
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1], help="numbers of busy processes (default: 0 1)")
    parser.add_argument("--kinds", nargs="+", choices=BUDGETS, default=list(BUDGETS), help="kinds of run to measure")
    parser.add_argument("--seconds", type=float, default=20, help="time for which each is measured (default: 20)")
    args, training_flags = parser.parse_known_args(words)

    for busy in args.busy:
        for kind in args.kinds:
            speed = steps_per_second(args.task, kind, busy, args.seconds, training_flags)
            print(f"{busy} busy, {kind}: {speed:.2f} steps/s", flush=True)


if __name__ == "__main__":
    main()
