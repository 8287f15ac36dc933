"""Averaging scores over files and processes. A score that does not exist is NaN, and is never averaged."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from ..audio import Sound

Scores = dict[str, float]
T = TypeVar("T")
# The worst values of the bounded scores whose formulas are kind to silence.
_WORST = {"ssnr": -10.0, "csig": 1.0, "cbak": 1.0, "covl": 1.0, "heard_as_target": 0.0, "voicing": 0.0, "buzz": 1.0}


def worst_if_silent(scores: Scores, reference: Sound, estimate: Sound) -> Scores:
    """The scores, at their worst if the estimate is silent and its reference is not."""
    if estimate.stats.level or not reference.stats.level:
        return scores
    return {name: value if math.isnan(value) else _WORST.get(name, value) for name, value in scores.items()}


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
