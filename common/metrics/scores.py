"""Scores of one signal against its reference. A score that does not exist is NaN, and is never averaged."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

Scores = dict[str, float]
T = TypeVar("T")


def mean(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return math.fsum(finite) / len(finite) if finite else math.nan


def mean_scores(rows: Sequence[Scores]) -> Scores:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def gather_scores(items: Sequence[T], score: Callable[[T], Any]) -> list[Any]:
    """Shares the items out among the processes. Each item counts once, and all get every result."""
    state = PartialState()
    return gather_object([score(item) for item in items[state.process_index :: state.num_processes]])


def score_all(items: Sequence[T], score: Callable[[T], Scores]) -> Scores:
    return mean_scores(gather_scores(items, score))
