"""Measures the peak memory and the time of infer.py on long inputs, made by repeating one recording. For Linux.

    python -m benchmarks.check_length CHECKPOINT RECORDING
    python -m benchmarks.check_length CHECKPOINT RECORDING --minutes 1 10 --speaker NAME

Flags that are not listed here go to infer.py.
"""

# Nothing here imports torch: Linux counts a parent's memory towards its child's peak.
import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

ROOT = Path(__file__).parents[1]


def write_repeated(recording: Path, target: Path, minutes: float) -> None:
    """Writes the recording again and again, until the target is `minutes` long."""
    audio, rate = soundfile.read(recording, dtype="float32", always_2d=True)  # (samples, channels)
    samples = round(minutes * 60 * rate)
    with soundfile.SoundFile(target, "w", rate, channels=audio.shape[1]) as file:
        for start in range(0, samples, len(audio)):
            file.write(audio[: samples - start])


def measure_inference(checkpoint: str, source: Path, output_dir: Path, flags: list[str]) -> str:
    """Runs infer.py in a new process, and describes its exit status, peak memory, time and outputs."""
    command = [sys.executable, str(ROOT / "infer.py"), checkpoint, str(source), "--output_dir", str(output_dir)]
    started = time.monotonic()
    process = subprocess.Popen([*command, *flags])
    _, wait_status, usage = os.wait4(process.pid, 0)  # unlike process.wait(), this gives the child's peak memory
    seconds = time.monotonic() - started

    process.returncode = os.waitstatus_to_exitcode(wait_status)
    peak_mib = usage.ru_maxrss / 1024
    durations = sorted({soundfile.info(path).duration for path in output_dir.rglob("*.wav")})
    return f"status {process.returncode}, {peak_mib:.0f} MiB, {seconds:.0f} s, output seconds {durations}"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkpoint", help="a run folder, a model folder or a Hub id")
    parser.add_argument("recording", type=Path, help="a WAV, FLAC or Ogg file to repeat")
    parser.add_argument("--minutes", type=float, nargs="+", default=[12, 120], help="input lengths (default: 12 120)")
    args, infer_flags = parser.parse_known_args(words)

    for minutes in args.minutes:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "long.wav")
            write_repeated(args.recording, source, minutes)
            result = measure_inference(args.checkpoint, source, Path(folder, "out"), infer_flags)
        print(f"{minutes:g} min: {result}", flush=True)


if __name__ == "__main__":
    main()
