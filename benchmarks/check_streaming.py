"""Prints steps per second from the cache and from a stream, with one thread and one loader worker.

    python -m benchmarks.check_streaming bwe SPEECH
    python -m benchmarks.check_streaming enhance SPEECH --noise_dataset NOISE --max_steps 600

The folder's audio files are packed into parquet shards for both runs. Further flags go to the training script.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet

from common.data import audio_files

SHARDS = 8
FLAGS = "--max_steps 300 --log_every 50 --num_threads 1 --num_workers 1 --max_eval_files 1 --report false"


def main(task: str, speech: str, *flags: str) -> None:
    files = audio_files(Path(speech))
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder, "shards")
        shards.mkdir()
        for index in range(SHARDS):
            table = pyarrow.table({"audio": [{"bytes": file.read_bytes()} for file in files[index::SHARDS]]})
            pyarrow.parquet.write_table(table, shards / f"{index}.parquet", row_group_size=100)
        for source, streaming in {"cache": "false", "stream": "true"}.items():
            run = Path(folder, source)
            command = [sys.executable, f"train_{task}.py", *FLAGS.split(), *flags, "--streaming", streaming]
            command += ["--dataset", str(shards), "--output_dir", str(run)]
            subprocess.run(command, env=os.environ | {"HF_DATASETS_CACHE": folder}, stdout=sys.stderr, check=True)
            rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            _, first, *_, last = [row for row in rows if "seconds" in row]  # the steps up to `first` warm up
            print(f"{source}: {(last['step'] - first['step']) / (last['seconds'] - first['seconds']):.2f} steps/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
