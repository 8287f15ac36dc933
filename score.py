"""Scores a trained model on a test set, beside the baseline of doing nothing.

    python score.py RUN --dataset TEST_SET
    python score.py user/model --dataset user/data --dataset_split test --json scores.json

The test set has the layout of the task's training data. Inference is that of infer.py.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simple_parsing import field as flag

import models
from common import metrics
from common.audio import Sound
from common.checkpoint import load_model, trained_on
from common.data import Item
from common.data.items import describe_unequal_lengths
from common.data.sources import listing
from common.errors import UserError, plain_errors, progress, require, warn
from common.files import write_text
from common.flags import DataArgs, Parser
from common.metrics import Scores
from common.run.summary import TASKS
from tasks import find_task
from tasks.base import ScoreOptions


@dataclass
class _Command(DataArgs):
    checkpoint: str = flag(default="", positional=True, nargs=None)  # a run folder, a model folder or a Hub id
    json: Path | None = None  # also write the means and each file's scores to this JSON file
    device: str | None = None  # device to run on, such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)


@dataclass
class Args(ScoreOptions, _Command):
    """Scoring."""


def open_item(item: Item) -> dict[str, Sound]:
    sounds, seconds = {}, {}
    for role, recording in item.parts.items():
        try:
            sounds[role] = recording.open()
            seconds[role] = sounds[role].stats.samples / sounds[role].rate
        except UserError as error:
            raise UserError(f"{recording.label}: {error}") from None
    problem = describe_unequal_lengths(seconds)
    require(not problem, str(problem))
    return sounds


def summarise(rows: list[Scores]) -> dict[str, dict[str, float]]:
    from common.score_summary import ScoreSummary  # `evaluate` is slow to import

    pairs = [pair for row in rows for pair in row.items()]
    names, values = [name for name, _ in pairs], [value for _, value in pairs]
    return ScoreSummary(keep_in_memory=True).compute(metric=names, value=values) if pairs else {}


def print_table(task: str, ours: dict[str, dict[str, float]], baseline: dict[str, dict[str, float]]) -> None:
    def cell(summary: dict[str, float] | None) -> str:
        if not summary or math.isnan(summary["mean"]):
            return "-"
        return f"{summary['mean']:.4g}" + ("" if math.isnan(summary["interval"]) else f" +- {summary['interval']:.2g}")

    width = max(map(len, ours)) + 2
    print(f"Mean +- 95% interval over files. Baseline: {TASKS[task][2]}.")
    print(f"{'metric':<{width}}{'model':<22}{'baseline':<22}{'unscored':<10}variant")
    for name, summary in ours.items():
        print(
            f"{name:<{width}}{cell(summary):<22}{cell(baseline.get(name)):<22}{summary['missing']:<10}{metrics.variant(name)}"
        )


def without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def main(args: Args) -> None:
    require(args.dataset, "--dataset is required: a folder, a Hub dataset id, or demo")
    model, task = load_model(args.checkpoint, models.networks(), args.device)
    test = find_task(task).make_test(model, args)
    heard = trained_on(args.checkpoint)

    files: list[dict[str, Any]] = []
    for item in progress(test.items, "Scoring", unit="file", leave=False):
        try:
            sounds = open_item(item)
            ours, baseline = test.score(item, sounds)
            seen = any(sound.stats.digest in heard for sound in sounds.values())
            files.append({"name": item.name, "model": ours, "baseline": baseline, "trained_on": seen})
        except UserError as error:
            warn(f"{item.name} is not scored: {error}")
            files.append({"name": item.name, "error": str(error)})
    scored = [file for file in files if "error" not in file]
    require(scored, "no file could be scored")
    if leaked := [file["name"] for file in scored if file["trained_on"]]:
        warn(f"the model was trained on {len(leaked)} of these files, so the scores flatter it: {listing(leaked)}")

    rows = {side: [file[side] for file in scored] for side in ("model", "baseline")}
    summaries = {side: summarise([*found, test.overall(found)]) for side, found in rows.items()}
    summaries["model"] |= summarise([test.of_model()])
    synthetic = " The demo audio is synthetic." if "demo" in args.dataset else ""
    print(f"{len(scored)} files scored, {len(files) - len(scored)} could not be.{synthetic}")
    print_table(task, summaries["model"], summaries["baseline"])
    if args.json:
        means = {side: {name: row["mean"] for name, row in table.items()} for side, table in summaries.items()}
        write_text(args.json, json.dumps(without_nan(means | {"files": files}), indent=2) + "\n")


def parse_args(words: list[str] | None = None) -> Args:
    parser = Parser(__doc__)
    parser.add_arguments(Args, dest="args")
    return parser.parse_args(words).args


if __name__ == "__main__":
    with plain_errors():
        main(parse_args())
