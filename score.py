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

from common import checkpoint
from common.data import Item, files_of, split_source
from common.errors import UserError, listing, plain_errors, progress, require, warn
from common.files import MARK, require_replaceable, write_text
from tasks.loading import load_checkpoint, resolve_checkpoint
from tasks.registry import TASKS, Flags, parse_command, select, task_module, unread_flags
from tasks.scoring import quality, tables
from tasks.scoring.systems import OutputFolder, Scorer, Test, open_item


@dataclass(kw_only=True)
class Args:
    """Systems and results."""

    # run folders, model folders, Hub ids or folders of outputs; the first is compared with the others
    systems: list[str] = flag(positional=True, nargs="+", metavar="SYSTEM")
    json: Path | None = None  # also write the means, the differences and each file's scores to this JSON file
    overwrite: bool = False  # replace the --json file even if it does not hold earlier scores
    task: str | None = None  # the task of the folders of outputs, needed when no system is a checkpoint
    # also report means by group: speaker (or song), folder, prefix (the file name up to its first _), or dataset
    group_by: tables.Grouping | None = None
    # Python file that defines a checkpoint's network, if that is your own; the file is imported, so it runs code
    network_file: Path | None = None


@dataclass
class System:
    name: str  # as the command line gives it
    source: Any  # a network, or an `OutputFolder`
    task: str | None  # a folder does not tell its task
    trained_on: set[str]  # digests of a checkpoint's training audio


def load_system(name: str, args: Args, device: str | None) -> System:
    resolved = resolve_checkpoint(name)
    try:
        checkpoint.locate(resolved)
    except UserError:
        if not Path(name).expanduser().is_dir():
            raise
        folder = OutputFolder(Path(name).expanduser())
        require(folder, f"no model at {name}, and no outputs either: give a checkpoint, or a folder of audio files")
        return System(name, folder, task=None, trained_on=set())
    model, task = load_checkpoint(resolved, device, args.network_file)
    return System(name, model, task, checkpoint.trained_on(resolved))


def make_test(systems: list[System], args: Args, flags: Flags) -> Test:
    """The test of the systems' one task. Without --dataset they are folders of recordings, scored by --metrics."""
    tasks = {system.name: system.task for system in systems if system.task}
    if flags["dataset"]:
        require(args.task in (None, *TASKS), f"--task must be one of {', '.join(TASKS)}, not {args.task!r}")
        tasks |= {"--task": args.task} if args.task else {}
        require(tasks, f"no model at {systems[0].name}: for a folder of outputs, give --task {'|'.join(TASKS)}")
        described = ", ".join(f"{name} is for {task}" for name, task in tasks.items())
        require(len(set(tasks.values())) == 1, f"all systems must be for one task, but {described}")
        task = next(iter(tasks.values()))
        scoring = task_module(task, "scoring")
    else:
        remedy = "a folder, a Hub dataset id, or demo. Without one, --metrics dnsmos mos scores folders of recordings"
        require(flags["metrics"] and not tasks, f"--dataset is required: {remedy}")
        task = "plain recordings"
        scoring = quality
    for name in unread_flags(flags, [scoring.Options], "scoring"):
        warn(f"--{name} has no effect on {task}")
    return scoring.make_test([system.source for system in systems], select(scoring.Options, flags))


def score_item(item: Item, test: Test, systems: list[System], columns: dict[str, Scorer]) -> dict[str, Any]:
    """An entry of the JSON's `files`. It is scored in every column or in none, so all means are over the same files."""
    outputs = {}
    errors = {}  # by who is at fault
    try:
        originals = open_item(item)
        sounds = test.prepare(originals)
        for name, scorer in columns.items():
            try:
                outputs[name] = scorer.output(item, sounds)
            except UserError as error:
                errors[name] = str(error)
        if not errors:
            scores = {name: scorer.score(item, sounds, outputs[name]) for name, scorer in columns.items()}
    except UserError as error:  # channels that cancel are found as late as in `score`
        errors["the test set"] = str(error)
    if errors:
        described = "; ".join(dict.fromkeys(errors.values()))
        warn(f"{item.name} is not scored: {described}")
        return {"name": item.name, "error": described, "errors": errors}

    digests = {sound.stats.digest for sound in originals.values()}
    trained_on_by = [system.name for system in systems if digests & system.trained_on]
    return {
        "name": item.name,
        "model": scores[systems[0].name],
        "baseline": next((scores[name] for name in test.baselines), {}),
        "trained_on": systems[0].name in trained_on_by,
        "trained_on_by": trained_on_by,
        "scores": scores,
    }


def print_counts(files: list[dict[str, Any]], systems: list[System], is_demo: bool) -> None:
    """Tells how many files were scored, which were not, and which a checkpoint has seen in training."""
    for system in systems:
        if seen := [file["name"] for file in files if system.name in file.get("trained_on_by", ())]:
            warn(f"{system.name} was trained on {len(seen)} of these files, so the scores flatter it: {listing(seen)}")
    failed = [file for file in files if "errors" in file]
    synthetic = " The demo audio is synthetic." if is_demo else ""
    print(f"{len(files) - len(failed)} files scored, {len(failed)} could not be.{synthetic}")
    for culprit, count in Counter(culprit for file in failed for culprit in file["errors"]).items():
        names = [file["name"] for file in failed if culprit in file["errors"]]
        print(f"Left out of every column, {count} missing or unusable in {culprit}: {listing(names)}")


def holds_scores(path: Path) -> bool:
    """Whether a file is an earlier --json, whose first entry is the mark."""
    with path.open("rb") as file:
        return f'"software": "{MARK}"'.encode() in file.read(100)


def input_files(items: list[Item], args: Args, flags: Flags) -> Iterator[Path]:
    """The test audio, and all but earlier scores in whatever a system or a flag names."""
    yield from files_of(recording for item in items for recording in item.parts.values())
    values = [each for value in flags.values() for each in (value if isinstance(value, list) else [value])]
    for name in args.systems + [value for value in values if isinstance(value, str) and value]:
        path = Path(split_source(name)[0]).expanduser()
        yield from (file for file in [path, *path.rglob("*")] if file.is_file() and not holds_scores(file))


def main(args: Args, flags: Flags) -> None:
    require(not (args.json and args.json.is_dir()), f"--json {args.json} is a folder: name a file")
    systems = [load_system(name, args, flags["device"]) for name in args.systems]
    test = make_test(systems, args, flags)
    columns: dict[str, Scorer] = {}  # the systems, then the baselines
    for number, (system, scorer) in enumerate(zip(systems, test.systems, strict=True), start=1):
        if isinstance(system.source, OutputFolder):
            system.source.check(test.items)
        if system.name in columns or system.name in test.baselines:
            system.name += f" ({number})"
        columns[system.name] = scorer
    columns |= test.baselines
    if args.json:
        inputs = input_files(test.items, args, flags) if args.overwrite else ()  # no input has the mark
        require_replaceable([args.json], holds_scores, args.overwrite, inputs)

    items = progress(test.items, "Scoring", unit="file", leave=False)
    files = [score_item(item, test, systems, columns) for item in items]
    scored = [(item, file["scores"]) for item, file in zip(test.items, files, strict=True) if "scores" in file]
    require(scored, "no file could be scored")
    print_counts(files, systems, is_demo="demo" in flags["dataset"])
    comparison = tables.compare(scored, columns, test, args.group_by)
    if args.json:
        text = json.dumps({"software": MARK, **comparison, "files": files})
        without_nan = json.loads(text, parse_constant=lambda _: None)  # which JSON lacks
        write_text(args.json, json.dumps(without_nan, indent=2) + "\n")


def parse_args(words: list[str] | None = None) -> tuple[Args, Flags]:
    return parse_command(Args, "scoring", __doc__, words)


if __name__ == "__main__":
    with plain_errors():
        main(*parse_args())
