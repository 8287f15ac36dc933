"""Runs a trained model on audio. The checkpoint alone decides the task.

    python infer.py pretrained/enhance recording.m4a --output_dir out
    python infer.py pretrained/enhance call.wav --output_dir out --then pretrained/bwe --loudness -16
    python infer.py user/model a_folder --output_dir out --format flac
    python infer.py RUN song.mp3 --output_dir out --two_stems vocals
    python infer.py RUN speech.wav --output_dir out --speaker NAME
    python infer.py RUN vocal.wav --output_dir out --speaker NAME --transpose auto
    python infer.py RUN song.mp3 --output_dir out --speaker NAME --separator htdemucs
    python infer.py RUN user/dataset --output_dir out --units --format parquet

CHECKPOINT is a run folder, a model folder, a Hub id, or a starter model: pretrained/enhance or pretrained/bwe.
It may also be a paper's released weights, as a file or by a name such as htdemucs: see docs/checkpoints.md.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from simple_parsing import field
from tqdm import tqdm

from common import data
from common.audio import FORMATS, Sound, is_marked, open_sound, write
from common.data import (
    EXTENSIONS,
    SHARD_EXTENSIONS,
    TABLE_FORMATS,
    Recording,
    all_files,
    audio_files,
    files_of,
    is_hub_id,
    report_other_files,
    split_source,
)
from common.errors import UserError, plain_errors, progress, require, warn
from common.files import require_replaceable
from common.flags import DataArgs, warn_if_set
from tasks.inference import Job, build_job, with_progress_bar
from tasks.loading import load_checkpoint
from tasks.registry import Flags, parse_command
from tasks.unit_files import UNIT_TABLE_FORMATS, is_unit_file, is_unit_table, write_unit_table, write_units


@dataclass(kw_only=True)
class Args:
    """Inputs and outputs."""

    checkpoint: str = field(positional=True, metavar="CHECKPOINT")  # a run folder, a model folder or a Hub id
    # audio files, folders, tables or Hub dataset ids
    inputs: list[Path] = field(positional=True, nargs="+", metavar="INPUT")
    output_dir: Path = field(required=True)  # folder for the results, which keep the inputs' folder structure
    # format of the results: wav (32-bit float, which never clips), wav16, wav24, flac, mp3 or ogg;
    # with --units, parquet or jsonl writes one table of all inputs
    format: Literal["wav", "wav16", "wav24", "flac", "mp3", "ogg", "parquet", "jsonl"] = "wav"
    device: str | None = None  # device to run on, such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    dataset_config: str | None = None  # name of the configuration of a Hub dataset among the inputs
    dataset_split: str | None = None  # split of a Hub dataset among the inputs (default: test, or its only one)
    columns: list[str] = field(default_factory=list)  # audio=COLUMN, for a table with several columns of audio
    # more checkpoints, each of which is run on the result of the one before
    then: list[str] = field(default_factory=list)
    # constant bit rate in kbit/s for --format mp3, such as 192 (default: a variable bit rate)
    bitrate: int | None = field(default=None)
    # also replace files that are not earlier results; an input is never replaced
    overwrite: bool = False


def is_table(path: Path) -> bool:
    """Whether an input is a table's file, a folder of shards, or has the form of a Hub dataset id."""
    location = Path(split_source(path.as_posix())[0])
    if location.is_dir():
        has_shards = any(file.suffix in SHARD_EXTENSIONS for file in location.rglob("*"))
        return location != path or (has_shards and not audio_files(location))
    if location.exists():
        return location.suffix.lower() in TABLE_FORMATS
    is_file_name = location.suffix.lower() in {*EXTENSIONS, *TABLE_FORMATS, ".txt"}
    return is_hub_id(path.as_posix()) and not is_file_name


def table_inputs(source: str, args: Args) -> dict[Path | Recording, Path]:
    """Each row's audio, and its name: the row's id or file name."""
    table_args = DataArgs([source], args.dataset_config, args.dataset_split, args.columns)
    names: dict[Path | Recording, Path] = {}
    for item in data.find([source], "speech", table_args, "test"):
        name = Path(item.name)
        names[item.parts["audio"]] = name.with_suffix("") if name.suffix.lower() in EXTENSIONS else name
    return names


def find_inputs(args: Args, reads_units: bool) -> dict[Path | Recording, Path]:
    """Each input, and its name without an extension. A file in a folder is named by its path within the folder."""
    output_dir = args.output_dir.resolve()
    names: dict[Path | Recording, Path] = {}
    tables = [given for given in args.inputs if is_table(given)]
    if not tables:
        warn_if_set(args, "without a table among the inputs", "dataset_config", "dataset_split", "columns")
    for given in args.inputs:
        if given in tables:
            names |= table_inputs(given.as_posix(), args)
            continue
        require(given.exists(), f"{given} does not exist")
        if not given.is_dir():
            names.setdefault(given, Path(given.stem))
            continue
        # Earlier results inside an input folder are not inputs.
        everything = all_files(given, skip=lambda folder: folder.resolve() == output_dir)
        files = [file for file in everything if file.suffix.lower() in EXTENSIONS]
        if reads_units and not files:  # text files beside audio are transcripts, not units
            files = [file for file in everything if file.suffix.lower() == ".txt"]
        report_other_files(str(given), set(everything) - set(files))
        require(files, f"{given} holds no audio files")
        if given.resolve() == output_dir:
            files = [file for file in files if not is_marked(file)] or files
        for file in files:
            names.setdefault(file, file.relative_to(given).with_suffix(""))
    return names


def plan_outputs(args: Args, reads_units: bool) -> dict[Path | Recording, Path]:
    """For each input, its output's path without an extension. No two are alike, even where case is ignored."""
    names = find_inputs(args, reads_units)
    own_names = {str(name).casefold() for name in names.values()}
    taken = set()
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))  # each name's untried numbers
    outputs = {}
    for file, name in names.items():
        unique = str(name)
        if unique.casefold() in taken:
            numbered = (f"{name}_{number}" for number in numbers[unique.casefold()])
            unique = next(new for new in numbered if new.casefold() not in taken and new.casefold() not in own_names)
            warn(f"another input is also called {name}, so {file} is written as {unique}")
        taken.add(unique.casefold())
        outputs[file] = args.output_dir / unique
    return outputs


def open_input(file: Path | Recording) -> Sound:
    """Opens a file, or a table's cell."""
    return open_sound(file) if isinstance(file, Path) else file.open(lambda message: warn(f"{file}: {message}"))


def output_paths(job: Job, base: Path, kind: str) -> list[Path]:
    """The files to write for one input. `base` is their path without an extension, and `kind` the --format."""
    extension = "txt" if job.to_units else FORMATS[kind][0]
    return [base / f"{stem}.{extension}" for stem in job.stems] or [Path(f"{base}.{extension}")]


def write_result(job: Job, file: Path | Recording, paths: list[Path], args: Args) -> None:
    if job.to_units:
        return write_units(paths[0], job.to_units(open_input(file)))
    if job.from_units and isinstance(file, Path) and file.suffix.lower() == ".txt":
        source = result = job.from_units(file)
    else:
        source = open_input(file)
        result = job.process(source)
    seconds = source.stats.samples / source.rate  # measuring the result instead would run the model twice
    result = with_progress_bar(result, seconds, Path(str(file)).name)
    gain = write(paths, result, args.format, seconds, args.bitrate, marked=True)
    if gain < 1:
        warn(f"{file}: the result was scaled by {gain:.2f} to fit --format {args.format}; wav needs no scaling")


def write_files(job: Job, args: Args) -> tuple[int, int]:
    """Writes each input's result. Returns the number of inputs that succeeded, and the number of all."""
    bases = plan_outputs(args, reads_units=job.from_units is not None)
    outputs = {file: output_paths(job, base, args.format) for file, base in bases.items()}
    is_result = is_unit_file if job.to_units else is_marked
    require_replaceable(itertools.chain(*outputs.values()), is_result, args.overwrite, files_of(bases))

    if job.survey:
        for file in progress(outputs, desc="Measuring", unit="file", leave=False, delay=2):
            with suppress(UserError, OSError):  # a bad file is named below
                job.survey(open_input(file))

    written = 0
    for file, paths in progress(outputs.items(), unit="file", disable=len(outputs) == 1):
        try:
            write_result(job, file, paths, args)
            written += 1
        except (UserError, OSError) as error:  # one bad file does not stop the others
            tqdm.write(f"error: {file}: {error}", file=sys.stderr)
    return written, len(outputs)


def write_table(to_units: Callable[[Sound], np.ndarray], path: Path, args: Args) -> tuple[int, int]:
    """Writes the units of all inputs as one table. Returns the number that succeeded, and the number of all."""
    for given in filter(is_table, args.inputs):
        is_inside = path.resolve().is_relative_to(Path(split_source(given.as_posix())[0]).resolve())
        require(not is_inside, f"{path} would replace or join the input {given}: choose another --output_dir")
    bases = plan_outputs(args, reads_units=False)
    require_replaceable([path], is_unit_table, args.overwrite, files_of([*args.inputs, *bases]))
    written = 0

    def named_units() -> Iterator[tuple[str, np.ndarray]]:
        nonlocal written
        for file, base in progress(bases.items(), unit="file", disable=len(bases) == 1):
            try:
                units = to_units(open_input(file))
            except (UserError, OSError) as error:  # one bad file does not stop the others
                tqdm.write(f"error: {file}: {error}", file=sys.stderr)
                continue
            written += 1
            yield base.relative_to(args.output_dir).as_posix(), units

    write_unit_table(path, named_units())
    return written, len(bases)


def main(args: Args, flags: Flags) -> None:
    require(args.bitrate is None or (args.format == "mp3" and args.bitrate > 0), "--bitrate is for --format mp3")
    writes_table = args.format in UNIT_TABLE_FORMATS
    require(flags["units"] or not writes_table, f"--format {args.format} is a table of unit ids: add --units")
    stages = [load_checkpoint(name, args.device, flags["network_file"]) for name in [args.checkpoint, *args.then]]
    job = build_job(stages, flags)
    if writes_table and job.to_units:
        require(not job.survey, f"--transpose auto_all does not go with --format {args.format}: use auto")
        destination = args.output_dir / f"units.{args.format}"
        written, total = write_table(job.to_units, destination, args)
    else:
        destination = args.output_dir
        written, total = write_files(job, args)
    print(f"Wrote the results of {written} of {total} files to {destination}.")
    if written < total:
        raise SystemExit(1)


def parse_args(words: list[str] | None = None) -> tuple[Args, Flags]:
    return parse_command(Args, "inference", __doc__, words)


if __name__ == "__main__":
    with plain_errors():
        main(*parse_args())
