"""Peak memory and time of infer.py on twelve minutes and on two hours of one recording, repeated. For Linux.

python docs/check_length.py CHECKPOINT RECORDING [flags of infer.py]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

checkpoint, recording, *flags = sys.argv[1:]
audio, rate = soundfile.read(recording, dtype="float32")
for minutes in (12, 120):
    with tempfile.TemporaryDirectory() as folder:
        source, out, samples = Path(folder, "long.wav"), Path(folder, "out"), minutes * 60 * rate
        with soundfile.SoundFile(source, "w", rate, audio[0].size) as file:
            for start in range(0, samples, len(audio)):
                file.write(audio[: samples - start])
        command = [sys.executable, Path(__file__).parents[1] / "infer.py", checkpoint, source, "--output_dir", out]
        started, process = time.monotonic(), subprocess.Popen([*command, *flags])
        _, status, usage = os.wait4(process.pid, 0)
        seconds, lengths = time.monotonic() - started, {soundfile.info(path).duration for path in out.rglob("*.wav")}
        print(f"{minutes} min: status {status}, {usage.ru_maxrss / 1024:.0f} MiB, {seconds:.0f} s, lengths {lengths}")
