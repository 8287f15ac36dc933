"""The tables that score.py prints. A column is a system or a baseline."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from common.metrics import Scores, higher_is_better, variant
from tasks.scoring.comparison import Summary, excludes_zero

_DIRECTIONS = {True: "higher", False: "lower", None: "neither"}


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


def print_means(columns: Mapping[str, Summary]) -> None:
    """A row for each metric. `unscored` counts, column by column, the files on which the metric is undefined."""
    rows = [["metric", "better", *columns, "unscored", "variant"]]
    for name in _metric_names(columns.values()):
        entries = [summary.get(name) for summary in columns.values()]
        means = [_format_mean(entry["mean"], entry["interval"]) if entry else "-" for entry in entries]
        counts = [str(entry["missing"]) if entry else "-" for entry in entries]
        unscored = "0" if set(counts) <= {"0", "-"} else "/".join(counts)
        rows.append([name, _DIRECTIONS[higher_is_better(name)], *means, unscored, variant(name)])
    _print_aligned(rows)


def print_differences(system: str, differences: Mapping[str, Summary]) -> None:
    """One system's paired differences from each of the other columns."""
    rows = [["metric", "better", *(f"minus {other}" for other in differences)]]
    for name in _metric_names(differences.values()):
        row = [name, _DIRECTIONS[higher_is_better(name)]]
        for summary in differences.values():
            if name in summary:
                entry = summary[name]
                mark = " *" if excludes_zero(entry) else ""
                row.append(_format_mean(entry["mean"], entry["interval"], sign="+") + mark)
            else:
                row.append("-")
        rows.append(row)
    if len(rows) > 1:
        print(f"\nPaired differences of {system}, +- 95% interval. A * marks an interval that excludes zero.")
        _print_aligned(rows)


def print_groups(groups: Sequence[str], columns: Mapping[str, Mapping[str, Scores]]) -> None:
    """A table for each metric, with a row for each group. `columns` holds each column's means by group."""
    sizes = Counter(groups)
    all_means = [means for by_group in columns.values() for means in by_group.values()]
    for name in _metric_names(all_means):
        print(f"\nMean {name} by group ({_DIRECTIONS[higher_is_better(name)]} is better).")
        rows = [["group", "files", *columns]]
        for group in sorted(sizes):
            cells = [_format_mean(by_group[group].get(name, math.nan)) for by_group in columns.values()]
            rows.append([group, str(sizes[group]), *cells])
        _print_aligned(rows)
