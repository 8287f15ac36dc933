"""The tables that score.py prints: means, paired differences and means by group. A column is a system or a baseline."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

from common.data import Item
from common.metrics import Scores, higher_is_better, mean_scores, variant
from tasks.scoring.systems import Scorer, Test

Summary = dict[str, dict[str, float]]  # for each metric: its mean, interval, and counts of scored and missing files
Grouping = Literal["speaker", "folder", "prefix", "dataset"]
_DIRECTIONS = {True: "higher", False: "lower", None: "neither"}


def compare(
    scored: list[tuple[Item, dict[str, Scores]]], columns: dict[str, Scorer], test: Test, grouping: Grouping | None
) -> dict[str, Any]:
    """Prints the tables for each item's scores by column, and returns their figures, as --json stores them."""
    rows = {name: [scores[name] for _, scores in scored] for name in columns}
    summaries = {name: summarise([*rows[name], test.overall(rows[name]), columns[name].pooled()]) for name in columns}
    baselines = f" Baseline: {'; '.join(test.baselines)}." if test.baselines else ""
    print(f"Mean +- 95% interval over files.{baselines}")
    _print_means(summaries)

    systems = [name for name in columns if name not in test.baselines]
    differences = {}
    for index, system in enumerate(systems):  # each against every column to its right
        others = list(columns)[index + 1 :]
        differences[system] = {other: paired_differences(rows[system], rows[other]) for other in others}
        _print_differences(system, differences[system])

    by_group = {}
    if grouping:
        groups = [group_of(item, grouping) for item, _ in scored]
        by_group = {name: group_means(groups, rows[name]) for name in columns}
        _print_groups(Counter(groups), by_group)

    means = {name: {metric: entry["mean"] for metric, entry in summaries[name].items()} for name in columns}
    return {
        "model": means[systems[0]],
        "baseline": next((means[name] for name in test.baselines), {}),
        "systems": {name: means[name] for name in systems},
        "baselines": {name: means[name] for name in test.baselines},
        "summaries": summaries,
        "differences": differences,
        "groups": by_group,
    }


def summarise(rows: list[Scores]) -> Summary:
    """The mean of each metric over the rows, and the half-width of its 95% Student's t interval."""
    from common.score_summary import ScoreSummary  # `evaluate` is slow to import

    names = [name for row in rows for name in row]
    values = [value for row in rows for value in row.values()]
    return ScoreSummary(keep_in_memory=True).compute(metric=names, value=values) if names else {}


def paired_differences(first: Sequence[Scores], second: Sequence[Scores]) -> Summary:
    """Summarises `first` minus `second` file by file, so that the spread between the files cancels out."""
    pairs = zip(first, second, strict=True)
    return summarise([{name: ours[name] - theirs[name] for name in ours if name in theirs} for ours, theirs in pairs])


def excludes_zero(difference: dict[str, float]) -> bool:
    """Whether one metric's paired difference is significant at the 5% level."""
    return math.isfinite(difference["interval"]) and abs(difference["mean"]) > difference["interval"]


def group_of(item: Item, grouping: Grouping) -> str:
    path = PurePosixPath(item.name)
    groups = {
        "speaker": item.group,
        "folder": str(path.parent),
        "prefix": path.name.split("_")[0],
        "dataset": item.source,
    }
    return groups[grouping]


def group_means(groups: Sequence[str], rows: Sequence[Scores]) -> dict[str, Scores]:
    """The mean scores of each group, in alphabetical order. `groups` names the group of each row."""
    members: dict[str, list[Scores]] = {group: [] for group in sorted(groups)}
    for group, row in zip(groups, rows, strict=True):
        members[group].append(row)
    return {group: mean_scores(own_rows) for group, own_rows in members.items()}


def _print_aligned(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("   ".join(cells).rstrip())


def _metric_names(tables: Iterable[Mapping[str, object]]) -> list[str]:
    """Every metric of the tables, in the order of first appearance."""
    return list(dict.fromkeys(name for table in tables for name in table))


def _format_mean(mean: float, interval: float = math.nan, sign: str = "") -> str:
    if math.isnan(mean):
        return "-"
    if math.isnan(interval):
        return f"{mean:{sign}.4g}"
    return f"{mean:{sign}.4g} +- {interval:.2g}"


def _print_means(columns: Mapping[str, Summary]) -> None:
    """A row for each metric. `unscored` counts, column by column, the files on which the metric is undefined."""
    rows = [["metric", "better", *columns, "unscored", "variant"]]
    for name in _metric_names(columns.values()):
        entries = [summary.get(name) for summary in columns.values()]
        means = [_format_mean(entry["mean"], entry["interval"]) if entry else "-" for entry in entries]
        counts = [str(entry["missing"]) if entry else "-" for entry in entries]
        unscored = "0" if set(counts) <= {"0", "-"} else "/".join(counts)
        rows.append([name, _DIRECTIONS[higher_is_better(name)], *means, unscored, variant(name)])
    _print_aligned(rows)


def _print_differences(system: str, differences: Mapping[str, Summary]) -> None:
    def cell(entry: dict[str, float]) -> str:
        return _format_mean(entry["mean"], entry["interval"], sign="+") + (" *" if excludes_zero(entry) else "")

    rows = [["metric", "better", *(f"minus {other}" for other in differences)]]
    for name in _metric_names(differences.values()):
        cells = [cell(summary[name]) if name in summary else "-" for summary in differences.values()]
        rows.append([name, _DIRECTIONS[higher_is_better(name)], *cells])
    if len(rows) > 1:
        print(f"\nPaired differences of {system}, +- 95% interval. A * marks an interval that excludes zero.")
        _print_aligned(rows)


def _print_groups(sizes: Mapping[str, int], columns: Mapping[str, Mapping[str, Scores]]) -> None:
    """A table for each metric, with a row for each group. `columns` holds each column's means by group."""
    all_means = [means for by_group in columns.values() for means in by_group.values()]
    for name in _metric_names(all_means):
        print(f"\nMean {name} by group ({_DIRECTIONS[higher_is_better(name)]} is better).")
        rows = [["group", "files", *columns]]
        for group in sorted(sizes):
            cells = [_format_mean(by_group[group].get(name, math.nan)) for by_group in columns.values()]
            rows.append([group, str(sizes[group]), *cells])
        _print_aligned(rows)
