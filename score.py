"""Scores systems on a test set, beside baselines. A system is a checkpoint, or a folder of any tool's outputs.

    python score.py RUN --dataset TEST_SET
    python score.py RUN pretrained/enhance their_outputs --dataset TEST_SET --group_by prefix
    python score.py their_outputs --task separate --dataset TEST_SET
    python score.py user/model --dataset user/data --dataset_split test --json scores.json
    python score.py recordings --metrics dnsmos mos

The test set has the layout of the task's training data. A checkpoint runs as in infer.py, and a folder is laid out as
infer.py writes it. docs/scoring.md defines every score.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simple_parsing import field as flag

from common.audio import Sound
from common.checkpoint import locate, trained_on
from common.data import Item, files_of, split_source
from common.errors import UserError, listing, plain_errors, progress, require, warn
from common.files import MARK, require_replaceable, write_text
from common.metrics import Scores
from tasks.alignment import describe_unequal_lengths
from tasks.contract import AudioModel
from tasks.loading import load_checkpoint, resolve_checkpoint
from tasks.registry import TASKS, Flags, parse_command, select, task_module, unread_flags
from tasks.scoring import tables
from tasks.scoring.comparison import Grouping, group_means, group_of, paired_differences, summarise
from tasks.scoring.quality import quality_test
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Test

_QUALITY_METRICS = ("dnsmos", "mos")


@dataclass(kw_only=True)
class Args:
    """Systems and results."""

    # the first system: a run folder, a model folder, a Hub id, or a folder of outputs
    checkpoint: str = flag(default="", positional=True, nargs=None, metavar="SYSTEM")
    json: Path | None = None  # also write the means, the differences and each file's scores to this JSON file
    overwrite: bool = False  # replace the --json file even if it does not hold earlier scores
    # more systems, to compare with the first
    others: list[str] = flag(default_factory=list, positional=True, nargs="*", metavar="SYSTEM")
    task: str | None = None  # the task of the folders of outputs, needed when no system is a checkpoint
    # also report means by group: speaker (or song), folder, prefix (the file name up to its first _), or dataset
    group_by: Grouping | None = None
    # Python file that defines a checkpoint's network, if that is your own; the file is imported, so it runs code
    network_file: Path | None = None


@dataclass
class _System:
    name: str  # as the command line gives it
    source: AudioModel | OutputFolder
    task: str | None  # a folder does not tell its task
    training_digests: set[str]  # identify the audio that a checkpoint was trained on


@dataclass
class _FileResult:
    item: Item
    scores: dict[str, Scores]  # by column, which is a system or a baseline
    trained_on_by: list[str]  # the systems that were trained on this audio
    errors: dict[str, str]  # why the item is not scored, by the name of the system at fault


_TEST_SET = "the test set"  # takes the place of a system's name when the item itself is at fault


def _check_flags(args: Args, options: ScoreOptions) -> None:
    unknown = [name for name in options.metrics if name not in _QUALITY_METRICS]
    require(not unknown, f"--metrics takes {' and '.join(_QUALITY_METRICS)}, not {listing(unknown)}")
    require(args.task in (None, *TASKS), f"--task must be one of {', '.join(TASKS)}, not {args.task!r}")
    remedy = "a folder, a Hub dataset id, or demo. Without one, --metrics dnsmos mos scores folders of recordings"
    require(options.dataset or options.metrics, f"--dataset is required: {remedy}")
    require(not (args.json and args.json.is_dir()), f"--json {args.json} is a folder: name a file")


def _is_output_folder(path: Path) -> bool:
    if not path.is_dir():
        return False
    try:
        locate(str(path))
    except UserError:
        return True
    return False


def _load_system(name: str, args: Args, options: ScoreOptions) -> _System:
    resolved = resolve_checkpoint(name)
    path = Path(resolved).expanduser()
    if _is_output_folder(path):
        folder = OutputFolder(path)
        require(folder, f"no model at {name}, and no outputs either: give a checkpoint, or a folder of audio files")
        return _System(name, folder, task=None, training_digests=set())
    model, task = load_checkpoint(resolved, options.device, args.network_file)
    return _System(name, model, task, trained_on(resolved))


def _choose_task(systems: list[_System], args: Args, options: ScoreOptions) -> str | None:
    """The one task of all systems. None stands for folders of recordings that only --metrics scores."""
    tasks = {system.name: system.task for system in systems if system.task}
    if not options.dataset:
        require(not tasks, "--dataset is required: a folder, a Hub dataset id, or demo")
        return None
    if args.task:
        tasks["--task"] = args.task
    require(tasks, f"no model at {systems[0].name}: to score it as a folder of outputs, give --task {'|'.join(TASKS)}")
    described = ", ".join(f"{name} is for {task}" for name, task in tasks.items())
    require(len(set(tasks.values())) == 1, f"all systems must be for one task, but {described}")
    return next(iter(tasks.values()))


def _make_test(systems: list[Any], task: str | None, flags: Flags) -> Test:
    scoring = task_module(task, "scoring") if task else None
    options_class = scoring.Options if scoring else ScoreOptions
    for name in unread_flags(flags, [options_class], "scoring"):
        warn(f"--{name} has no effect on {task or 'plain recordings'}")
    return (scoring.make_test if scoring else quality_test)(systems, select(options_class, flags))


def _name_columns(systems: list[_System], test: Test) -> dict[str, Scorer]:
    """The systems, then the baselines. A system whose name is taken is renamed with a number."""
    columns: dict[str, Scorer] = {}
    for number, (system, scorer) in enumerate(zip(systems, test.systems, strict=True), start=1):
        if system.name in columns or system.name in test.baselines:
            system.name = f"{system.name} ({number})"
        columns[system.name] = scorer
    return columns | test.baselines


def open_item(item: Item) -> dict[str, Sound]:
    """An item's sounds by role. Raises `UserError` if one is damaged, or if a pair differs in length."""
    sounds = {}
    seconds = {}
    for role, recording in item.parts.items():
        try:
            sounds[role] = recording.open()
            seconds[role] = sounds[role].stats.samples / sounds[role].rate
        except UserError as error:
            raise UserError(f"{recording.label}: {error}") from None
    problem = None if item.is_song else describe_unequal_lengths(seconds)  # a stem may end early
    require(not problem, str(problem))
    return sounds


def _score_item(item: Item, test: Test, systems: list[_System], columns: dict[str, Scorer]) -> _FileResult:
    """Scores an item in every column or in none, so that all means are over the same files."""
    try:
        originals = open_item(item)
        sounds = test.prepare(originals)
    except UserError as error:
        return _FileResult(item, {}, [], {_TEST_SET: str(error)})

    outputs = {}
    errors = {}
    for name, scorer in columns.items():
        try:
            outputs[name] = scorer.output(item, sounds)
        except UserError as error:
            errors[name] = str(error)
    if errors:
        return _FileResult(item, {}, [], errors)

    try:
        scores = {name: scorer.score(item, sounds, outputs[name]) for name, scorer in columns.items()}
    except UserError as error:  # channels that cancel are found only once they are mixed
        return _FileResult(item, {}, [], {_TEST_SET: str(error)})
    digests = {sound.stats.digest for sound in originals.values()}
    trained_on_by = [system.name for system in systems if digests & system.training_digests]
    return _FileResult(item, scores, trained_on_by, {})


def _describe_errors(result: _FileResult) -> str:
    return "; ".join(dict.fromkeys(result.errors.values()))


def _print_counts(results: list[_FileResult], systems: list[_System], options: ScoreOptions) -> None:
    """Tells how many files were scored, which were not, and which a checkpoint has seen in training."""
    for system in systems:
        leaked = [result.item.name for result in results if system.name in result.trained_on_by]
        if leaked:
            count = len(leaked)
            warn(f"{system.name} was trained on {count} of these files, so the scores flatter it: {listing(leaked)}")

    failed = [result for result in results if result.errors]
    synthetic = " The demo audio is synthetic." if "demo" in options.dataset else ""
    print(f"{len(results) - len(failed)} files scored, {len(failed)} could not be.{synthetic}")
    for name, count in Counter(name for result in failed for name in result.errors).items():
        files = [result.item.name for result in failed if name in result.errors]
        print(f"Left out of every column, {count} missing or unusable in {name}: {listing(files)}")


def _holds_scores(path: Path) -> bool:
    """Whether a file is an earlier --json, whose first entry is the mark."""
    with path.open("rb") as file:
        return f'"software": "{MARK}"'.encode() in file.read(100)


def _input_files(items: list[Item], args: Args, flags: Flags) -> Iterator[Path]:
    """The test audio, and all that the systems and data sets hold but earlier scores."""
    yield from files_of(recording for item in items for recording in item.parts.values())
    for name in filter(None, [args.checkpoint, *args.others, *flags["dataset"], *flags["judge_dataset"], flags["abx"]]):
        path = Path(split_source(name)[0]).expanduser()
        yield from (file for file in [path, *path.rglob("*")] if file.is_file() and not _holds_scores(file))


def _file_entry(result: _FileResult, first_system: str, first_baseline: str | None) -> dict[str, Any]:
    """One entry of the JSON's `files`."""
    if result.errors:
        return {"name": result.item.name, "error": _describe_errors(result), "errors": result.errors}
    return {
        "name": result.item.name,
        "model": result.scores[first_system],
        "baseline": result.scores[first_baseline] if first_baseline else {},
        "trained_on": first_system in result.trained_on_by,
        "scores": result.scores,
    }


def without_nan(value: Any) -> Any:
    """A copy of nested lists and dicts with None in place of NaN, which JSON lacks."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def main(args: Args, flags: Flags) -> None:
    options = select(ScoreOptions, flags)
    _check_flags(args, options)
    systems = [_load_system(name, args, options) for name in [args.checkpoint, *args.others]]
    task = _choose_task(systems, args, options)
    test = _make_test([system.source for system in systems], task, flags)
    for system in systems:
        if isinstance(system.source, OutputFolder):
            system.source.check(test.items)
    columns = _name_columns(systems, test)
    if args.json:
        inputs = _input_files(test.items, args, flags) if args.overwrite else ()  # no input has the mark
        require_replaceable([args.json], _holds_scores, args.overwrite, inputs)

    results = []
    for item in progress(test.items, "Scoring", unit="file", leave=False):
        result = _score_item(item, test, systems, columns)
        if result.errors:
            warn(f"{item.name} is not scored: {_describe_errors(result)}")
        results.append(result)
    scored = [result for result in results if not result.errors]
    require(scored, "no file could be scored")
    _print_counts(results, systems, options)

    # The means of each column, with the scores that exist only for the whole set.
    rows = {name: [result.scores[name] for result in scored] for name in columns}
    summaries = {}
    for name, scorer in columns.items():
        summaries[name] = summarise([*rows[name], test.overall(rows[name]), scorer.pooled()])
    baselines = f" Baseline: {'; '.join(test.baselines)}." if test.baselines else ""
    print(f"Mean +- 95% interval over files.{baselines}")
    tables.print_means(summaries)

    # Each system against every column to its right.
    differences = {}
    for index, system in enumerate(systems):
        others = list(columns)[index + 1 :]
        differences[system.name] = {other: paired_differences(rows[system.name], rows[other]) for other in others}
        tables.print_differences(system.name, differences[system.name])

    means_by_group = {}
    if args.group_by:
        groups = [group_of(result.item, args.group_by) for result in scored]
        means_by_group = {name: group_means(groups, rows[name]) for name in columns}
        tables.print_groups(groups, means_by_group)

    if args.json:
        first_system = systems[0].name
        first_baseline = next(iter(test.baselines), None)
        means = {name: {metric: entry["mean"] for metric, entry in summaries[name].items()} for name in columns}
        content = {
            "software": MARK,
            "model": means[first_system],
            "baseline": means[first_baseline] if first_baseline else {},
            "systems": {system.name: means[system.name] for system in systems},
            "baselines": {name: means[name] for name in test.baselines},
            "summaries": summaries,
            "differences": differences,
            "groups": means_by_group,
            "files": [_file_entry(result, first_system, first_baseline) for result in results],
        }
        write_text(args.json, json.dumps(without_nan(content), indent=2) + "\n")


def parse_args(words: list[str] | None = None) -> tuple[Args, Flags]:
    return parse_command(Args, "scoring", __doc__, words)


if __name__ == "__main__":
    with plain_errors():
        main(*parse_args())
