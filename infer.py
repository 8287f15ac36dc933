"""Runs a trained model on audio. The checkpoint alone decides the task.

    python infer.py RUN recording.m4a --output_dir out
    python infer.py user/model a_folder --output_dir out --format flac
    python infer.py RUN song.mp3 --output_dir out --two_stems vocals

CHECKPOINT is a run folder, a model folder or a Hub id.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from simple_parsing import field
from tqdm import tqdm

import models
from common import inference
from common.audio import FORMATS, Sound, open_sound, write
from common.checkpoint import load_model
from common.errors import UserError, plain_errors, require, warn
from common.flags import Parser
from common.sources import EXTENSIONS, audio_files


@dataclass
class Args:
    """Inference."""

    checkpoint: str = field(positional=True)  # a run folder, a model folder or a Hub id
    inputs: list[Path] = field(positional=True, nargs="+")  # audio files or folders
    output_dir: Path = field(required=True)
    format: Literal["wav", "wav16", "wav24", "flac", "mp3", "ogg"] = "wav"  # wav is 32-bit float, which never clips
    device: str | None = None  # such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    two_stems: str | None = None  # separation: write only this stem and the sum of the others
    shifts: int = 1  # separation: passes to average, each delayed a little
    overlap: float = 0.25  # separation: share of a chunk that the next one repeats
    batch_size: int = 4  # separation: chunks processed at once


def plan(args: Args, extensions: set[str]) -> dict[Path, Path]:
    """For each input, its output's path without an extension. No two are alike, whatever their case."""
    names: dict[Path, Path] = {}
    out = args.output_dir.resolve()
    for given in args.inputs:
        require(given.exists(), f"{given} does not exist")
        files = audio_files(given, extensions) if given.is_dir() else [given]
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


@dataclass
class Job:
    """What a task does to each input."""

    process: Callable[[Sound], Sound]
    stems: Sequence[str] = ()  # with these, the result is a folder

    def paths(self, base: Path, extension: str) -> list[Path]:
        return [base / f"{stem}.{extension}" for stem in self.stems] or [Path(f"{base}.{extension}")]


def enhance_job(model: Any, args: Args) -> Job:
    return Job(partial(inference.enhance, model))


def separate_job(model: Any, args: Args) -> Job:
    sources, chosen = model.config.sources, args.two_stems
    require(all(Path(name).name == name for name in sources), f"the model's sources are not file names: {sources}")
    inference.check_separation(args.shifts, args.overlap, args.batch_size)
    split = partial(inference.separate, model, shifts=args.shifts, overlap=args.overlap, batch_size=args.batch_size)
    if chosen is None:
        return Job(split, sources)
    require(chosen in sources, f"--two_stems must be one of {', '.join(sources)}, not {chosen!r}")
    return Job(
        lambda sound: inference.two_stems(split(sound), len(sources), sources.index(chosen)), [chosen, f"no_{chosen}"]
    )


JOBS = {"enhance": enhance_job, "separate": separate_job}
TASK_FLAGS = {"separate": ["two_stems", "shifts", "overlap", "batch_size"]}


def main(args: Args) -> None:
    model, task = load_model(args.checkpoint, models.networks(), args.device)
    require(task in JOBS, f"{args.checkpoint} is a model for {task}, which infer.py does not know")
    for name in (name for other, names in TASK_FLAGS.items() if other != task for name in names):
        require(getattr(args, name) == getattr(Args, name), f"--{name} does not apply to a model for {task}")
    job = JOBS[task](model, args)
    outputs = {file: job.paths(base, FORMATS[args.format][0]) for file, base in plan(args, EXTENSIONS).items()}
    inputs = {file.resolve() for file in outputs}
    for path in (path for paths in outputs.values() for path in paths):
        require(path.resolve() not in inputs, f"{path} is an input and would be replaced: choose another --output_dir")

    failed = 0
    for file, paths in tqdm(outputs.items(), unit="file", disable=len(outputs) == 1):
        try:
            sound = open_sound(file)
            gain = write(paths, job.process(sound), args.format, sound.stats.samples / sound.rate)
            if gain < 1:
                warn(f"{file}: the result was scaled by {gain:.2f} to fit --format {args.format}; wav needs no scaling")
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
