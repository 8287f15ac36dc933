"""Runs a trained model on audio. The checkpoint alone decides the task.

    python infer.py pretrained/enhance recording.m4a --output_dir out
    python infer.py user/model a_folder --output_dir out --format flac
    python infer.py RUN song.mp3 --output_dir out --two_stems vocals
    python infer.py RUN speech.wav --output_dir out --speaker NAME
    python infer.py RUN vocal.wav --output_dir out --speaker NAME --transpose auto

CHECKPOINT is a run folder, a model folder, a Hub id, or a starter model: pretrained/enhance or pretrained/bwe.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from simple_parsing import field
from tqdm import tqdm

import models
from common.checkpoint import load_model
from common.data.sources import audio_files
from common.errors import UserError, plain_errors, progress, require, warn
from common.flags import Parser
from tasks import make_job
from tasks.base import InferOptions


@dataclass
class _Command:
    checkpoint: str = field(positional=True)  # a run folder, a model folder or a Hub id
    inputs: list[Path] = field(positional=True, nargs="+")  # audio files or folders
    output_dir: Path = field(required=True)  # folder for the results, which keep the inputs' folder structure
    # format of the results; wav is 32-bit float, which never clips
    format: Literal["wav", "wav16", "wav24", "flac", "mp3", "ogg"] = "wav"
    device: str | None = None  # device to run on, such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)


@dataclass
class Args(InferOptions, _Command):
    """Inference."""


def plan_outputs(args: Args, reads_units: bool) -> dict[Path, Path]:
    """For each input, its output's path without an extension. No two are alike, whatever their case."""
    names: dict[Path, Path] = {}
    out = args.output_dir.resolve()
    for given in args.inputs:
        require(given.exists(), f"{given} does not exist")
        files = audio_files(given) if given.is_dir() else [given]
        if reads_units and not files:  # beside audio, text files are transcripts
            files = audio_files(given, {".txt"})
        if given.resolve() in out.parents:  # earlier results inside an input folder are not inputs
            files = [file for file in files if out not in file.resolve().parents]
        require(files, f"{given} holds no audio files")
        for file in files:
            names.setdefault(file, (file.relative_to(given) if given.is_dir() else Path(file.name)).with_suffix(""))
    wanted, taken, bases = {str(name).casefold() for name in names.values()}, set(), {}
    for file, name in names.items():
        free, copy = str(name), 1
        while free.casefold() in taken or (copy > 1 and free.casefold() in wanted):
            copy += 1
            free = f"{name}_{copy}"
        if copy > 1:
            warn(f"another input is also called {name}, so {file} is written as {free}")
        taken.add(free.casefold())
        bases[file] = args.output_dir / free
    return bases


def main(args: Args) -> None:
    model, task = load_model(args.checkpoint, models.networks(), args.device)
    job = make_job(model, task, args)
    outputs = {file: job.paths(base, args.format) for file, base in plan_outputs(args, bool(job.from_units)).items()}
    inputs = {file.resolve() for file in outputs}
    for path in (path for paths in outputs.values() for path in paths):
        require(path.resolve() not in inputs, f"{path} is an input and would be replaced: choose another --output_dir")

    failed = 0
    for file, paths in progress(outputs.items(), unit="file", disable=len(outputs) == 1):
        try:
            job.run(file, paths, args.format)
        except UserError as error:
            tqdm.write(f"error: {file}: {error}", file=sys.stderr)
            failed += 1
    print(f"Wrote the results of {len(outputs) - failed} of {len(outputs)} files to {args.output_dir}.")
    if failed:
        raise SystemExit(1)


def parse_args(words: list[str] | None = None) -> Args:
    parser = Parser(__doc__)
    parser.add_arguments(Args, dest="args")
    return parser.parse_args(words).args


if __name__ == "__main__":
    with plain_errors():
        main(parse_args())
