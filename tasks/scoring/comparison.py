"""Comparing systems that were scored on the same files: intervals, paired differences and means by group."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from common.data import Item
from common.metrics import Scores, mean_scores

Summary = dict[str, dict[str, float]]  # for each metric: its mean, interval, and counts of scored and missing files
Grouping = Literal["speaker", "folder", "prefix", "dataset"]


def summarise(rows: list[Scores]) -> Summary:
    """The mean of each metric over the rows, and the half-width of its 95% Student's t interval."""
    from common.score_summary import ScoreSummary  # `evaluate` is slow to import

    names = [name for row in rows for name in row]
    values = [value for row in rows for value in row.values()]
    if not names:
        return {}
    return ScoreSummary(keep_in_memory=True).compute(metric=names, value=values)


def paired_differences(first: Sequence[Scores], second: Sequence[Scores]) -> Summary:
    """Summarises `first` minus `second` file by file, so that the spread between the files cancels out."""
    differences = []
    for first_row, second_row in zip(first, second, strict=True):
        differences.append({name: first_row[name] - second_row[name] for name in first_row if name in second_row})
    return summarise(differences)


def excludes_zero(difference: dict[str, float]) -> bool:
    """Whether one metric's paired difference is significant at the 5% level."""
    return math.isfinite(difference["interval"]) and abs(difference["mean"]) > difference["interval"]


def group_of(item: Item, grouping: Grouping) -> str:
    """The group that --group_by puts an item in."""
    path = PurePosixPath(item.name)
    if grouping == "folder":
        return str(path.parent)
    if grouping == "prefix":
        return path.name.partition("_")[0]
    if grouping == "dataset":
        return item.source
    return item.group


def group_means(groups: Sequence[str], rows: Sequence[Scores]) -> dict[str, Scores]:
    """The mean scores of each group, in alphabetical order. `groups` names the group of each row."""
    members = defaultdict(list)
    for group, row in zip(groups, rows, strict=True):
        members[group].append(row)
    return {group: mean_scores(members[group]) for group in sorted(members)}
