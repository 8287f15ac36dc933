"""Averaging scores over files and processes. A score that does not exist is NaN, and is never averaged."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

Scores = dict[str, float]
T = TypeVar("T")


def mean(values: Iterable[float]) -> float:
    """The mean of the finite values, or NaN if there is none."""
    finite = [value for value in values if math.isfinite(value)]
    return math.fsum(finite) / len(finite) if finite else math.nan


def mean_scores(rows: Sequence[Scores]) -> Scores:
    """The mean of each score, over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def gather_scores(items: Sequence[T], score: Callable[[T], Any]) -> list[Any]:
    """Shares the items out among the processes. Each item counts once, and all get every result."""
    state = PartialState()
    own_items = items[state.process_index :: state.num_processes]
    return gather_object([score(item) for item in own_items])


def score_all(items: Sequence[T], score: Callable[[T], Scores]) -> Scores:
    """The mean scores of the items, computed by all processes together."""
    return mean_scores(gather_scores(items, score))
