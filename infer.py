"""Runs a trained model on audio. The checkpoint alone decides the task.

    python infer.py pretrained/enhance recording.m4a --output_dir out
    python infer.py pretrained/enhance call.wav --output_dir out --then pretrained/bwe --loudness -16
    python infer.py user/model a_folder --output_dir out --format flac
    python infer.py RUN song.mp3 --output_dir out --two_stems vocals
    python infer.py RUN speech.wav --output_dir out --speaker NAME
    python infer.py pretrained/svc vocal.wav --output_dir out --voice me.wav --transpose auto
    python infer.py RUN vocal.wav --output_dir out --speaker NAME --transpose auto
    python infer.py RUN song.mp3 --output_dir out --speaker NAME --separator htdemucs
    python infer.py RUN user/dataset --output_dir out --units --format parquet

CHECKPOINT is a run folder, a model folder, a Hub id, or pretrained/enhance, pretrained/bwe or pretrained/svc.
It may also be a paper's released weights, as a file or by a name such as htdemucs: see docs/inference.md.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from simple_parsing import field
from tqdm import tqdm

from common import audio, data
from common.args import DataArgs, warn_if_set
from common.errors import UserError, plain_errors, progress, require, warn
from common.files import require_replaceable
from tasks import unit_files
from tasks.inference import Job, build_job, with_progress_bar
from tasks.loading import load_checkpoint
from tasks.loudness import with_loudness
from tasks.registry import Flags, parse_command
from tasks.scoring.systems import without_extension

Input = Path | data.Recording  # a file, or a table's cell


@dataclass(kw_only=True)
class Args:
    """Inputs and outputs."""

    checkpoint: str = field(positional=True, metavar="CHECKPOINT")  # a run folder, a model folder or a Hub id
    # audio files, folders, tables or Hub dataset ids
    inputs: list[Path] = field(positional=True, nargs="+", metavar="INPUT")
    output_dir: Path = field(required=True)  # folder for the results, which keep the inputs' folder structure
    # format of the results: wav (32-bit float, which never clips), wav16, wav24, flac, mp3, ogg, m4a, opus, or
    # same (each input's own, or else wav); with --units, parquet or jsonl writes one table of all inputs
    format: Literal["wav", "wav16", "wav24", "flac", "mp3", "ogg", "m4a", "opus", "same", "parquet", "jsonl"] = "wav"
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
    location = Path(data.split_source(path.as_posix())[0])
    if location.is_dir():
        has_shards = any(file.suffix in data.SHARD_EXTENSIONS for file in location.rglob("*"))
        return location != path or (has_shards and not data.audio_files(location))
    if location.exists():
        return location.suffix.lower() in data.TABLE_FORMATS
    is_file_name = location.suffix.lower() in {*data.EXTENSIONS, *data.TABLE_FORMATS, ".txt"}
    return data.is_hub_id(path.as_posix()) and not is_file_name


def find_inputs(given: Path, args: Args, reads_units: bool) -> dict[Input, Path]:
    """The inputs in a file, folder or table, each with its name: the path within the folder, or the row's id."""
    if is_table(given):
        table_args = DataArgs([given.as_posix()], args.dataset_config, args.dataset_split, args.columns)
        items = data.find(table_args.dataset, "speech", table_args, "test")
        return {item.parts["audio"]: Path(without_extension(item.name)) for item in items}
    require(given.exists(), f"{given} does not exist")
    if not given.is_dir():
        return {given: Path(given.stem)}

    output_dir = args.output_dir.resolve()  # earlier results are not inputs
    everything = data.all_files(given, skip=lambda folder: folder.resolve() == output_dir)
    files = [file for file in everything if file.suffix.lower() in data.EXTENSIONS]
    if reads_units and not files:  # text files beside audio are transcripts, not units
        files = [file for file in everything if file.suffix.lower() == ".txt"]
    data.report_other_files(str(given), set(everything) - set(files))
    require(files, f"{given} holds no audio files")
    if given.resolve() == output_dir:
        files = [file for file in files if not audio.is_marked(file)] or files
    return {file: file.relative_to(given).with_suffix("") for file in files}


def plan_outputs(args: Args, reads_units: bool) -> dict[Input, Path]:
    """For each input, its output's name without an extension. No two are alike, even where case is ignored."""
    names: dict[Input, Path] = {}
    for given in args.inputs:
        for file, name in find_inputs(given, args, reads_units).items():
            names.setdefault(file, name)

    own_names = {str(name).casefold() for name in names.values()}
    taken = set()
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))  # each name's untried numbers
    for file, name in names.items():
        if str(name).casefold() in taken:
            numbered = (f"{name}_{number}" for number in numbers[str(name).casefold()])
            names[file] = Path(next(new for new in numbered if new.casefold() not in own_names))
            warn(f"another input is also called {name}, so {file} is written as {names[file]}")
        taken.add(str(name).casefold())
    return names


def open_input(file: Input) -> audio.Sound:
    return audio.open_sound(file) if isinstance(file, Path) else file.open(lambda message: warn(f"{file}: {message}"))


def output_format(file: Input, args: Args) -> str:
    if args.format != "same":
        return args.format
    return next(map(audio.same_format, data.files_of([file])), "wav")  # a table's own audio has no file


def each_result(work: Callable[[Input], Any], names: dict[Input, Path], failed: list[Input]) -> Iterator[Any]:
    """Yields each input's name and result. A bad file is named and added to `failed`, and does not stop the others."""
    for file, name in progress(names.items(), unit="file", disable=len(names) == 1):
        try:
            yield name.as_posix(), work(file)
        except (UserError, OSError) as error:
            tqdm.write(f"error: {file}: {error}", file=sys.stderr)
            failed.append(file)


def write_files(job: Job, args: Args, lufs: float | None, failed: list[Input]) -> int:
    """Writes a file for each input, or a folder with a file for each stem, and returns the number of inputs."""
    names = plan_outputs(args, reads_units=job.from_units is not None)
    kinds = {file: output_format(file, args) for file in names}
    endings = [f"/{stem}" for stem in job.stems] or [""]
    paths = {}
    for file, name in names.items():
        extension = "txt" if job.to_units else audio.FORMATS[kinds[file]][0]
        paths[file] = [args.output_dir / f"{name}{ending}.{extension}" for ending in endings]
    is_result = unit_files.is_unit_file if job.to_units else audio.is_marked
    inputs = itertools.chain(data.files_of(names), job.reads)
    require_replaceable(itertools.chain(*paths.values()), is_result, args.overwrite, inputs)

    def write(file: Input) -> None:
        if job.to_units:
            return unit_files.write_units(paths[file][0], job.to_units(open_input(file)))
        if job.from_units and isinstance(file, Path) and file.suffix.lower() == ".txt":
            source = result = job.from_units(unit_files.read_units(file))
        else:
            source = open_input(file)
            result = job.process(source)
        seconds = source.stats.samples / source.rate  # measuring the result instead would run the model twice
        result = with_progress_bar(result, seconds, names[file].name)
        if lufs is not None:
            result = with_loudness(result, lufs, kinds[file], args.bitrate)
        tags = next(map(audio.read_tags, data.files_of([file])), {})
        gain = audio.write(paths[file], result, kinds[file], args.bitrate, tags, marked=True)
        if gain < 1:
            warn(f"{file}: the result was scaled by {gain:.2f} to fit --format {kinds[file]}; wav needs no scaling")

    if job.survey:
        for file in progress(names, desc="Measuring", unit="file", leave=False, delay=2):
            with suppress(UserError, OSError):  # a bad file is named when it is processed
                job.survey(open_input(file))
    list(each_result(write, names, failed))
    return len(names)


def write_table(job: Job, path: Path, args: Args, failed: list[Input]) -> int:
    """Writes the units of all inputs as one table, and returns the number of inputs."""
    to_units = job.to_units
    if not to_units:
        raise UserError(f"--format {args.format} is a table of unit ids: add --units")
    require(not job.survey, f"--transpose auto_all does not go with --format {args.format}: use auto")
    for given in filter(is_table, args.inputs):
        is_inside = path.resolve().is_relative_to(Path(data.split_source(given.as_posix())[0]).resolve())
        require(not is_inside, f"{path} would replace or join the input {given}: choose another --output_dir")
    names = plan_outputs(args, reads_units=False)
    require_replaceable([path], unit_files.is_unit_table, args.overwrite, data.files_of([*args.inputs, *names]))
    unit_files.write_unit_table(path, each_result(lambda file: to_units(open_input(file)), names, failed))
    return len(names)


def main(args: Args, flags: Flags) -> None:
    require(args.bitrate is None or (args.format == "mp3" and args.bitrate > 0), "--bitrate is for --format mp3")
    if not any(map(is_table, args.inputs)):
        warn_if_set(args, "without a table among the inputs", "dataset_config", "dataset_split", "columns")
    stages = [load_checkpoint(name, args.device, flags["network_file"]) for name in [args.checkpoint, *args.then]]
    job = build_job(stages, flags, for_files=True)

    failed: list[Input] = []
    if args.format in unit_files.TABLE_FORMATS:
        destination = args.output_dir / f"units.{args.format}"
        total = write_table(job, destination, args, failed)
    else:
        destination = args.output_dir
        total = write_files(job, args, flags.get("loudness"), failed)
    print(f"Wrote the results of {total - len(failed)} of {total} files to {destination}.")
    if failed:
        raise SystemExit(1)


def parse_args(words: list[str] | None = None) -> tuple[Args, Flags]:
    return parse_command(Args, "inference", __doc__, words)


if __name__ == "__main__":
    with plain_errors():
        main(*parse_args())
