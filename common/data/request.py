"""What is asked of one source: its configuration, its splits and its columns."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ..args import DataArgs, TrainArgs
from ..errors import UserError, require
from .layouts import named_split
from .recordings import Split

# LOCATION:CONFIG or LOCATION:CONFIG:SPLITS. A location has two characters or more, so C: is not one.
_SOURCE = re.compile(r"(.{2,}?):([\w.=-]*)(?::(.+))?")
# NAME or NAME[START:STOP], where each bound is a row or a percentage, as in `datasets`.
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass
class SplitSlice:
    """One term of a request such as train[:2%]+validation."""

    name: str
    start: str | None = None
    stop: str | None = None

    def matches(self, names: Collection[str]) -> set[str]:
        """Its own name among `names`. Failing that, a plain word such as dev takes each split of its kind."""
        same = {name for name in names if name.lower() == self.name.lower()}
        split = named_split(self.name) if self.name.isalpha() else None
        return same or {name for name in names if split and named_split(name) == split}

    def rows(self, count: int) -> range:
        """The rows that it takes from a split of `count` rows."""

        def to_row(bound: str | None) -> int | None:
            if bound is None:
                return None
            return round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)

        return range(count)[to_row(self.start) : to_row(self.stop)]


@dataclass
class Request:
    """A source as the user gave it, with the flags that apply to it."""

    location: str  # a path, a Hub dataset id, or demo
    purpose: Split = "train"  # what the audio is wanted for
    config: str | None = None
    slices: list[SplitSlice] = field(default_factory=list)  # empty to take what suits the purpose
    columns: dict[str, str] = field(default_factory=dict)  # the column for each role, or "" for none
    needs_speakers: bool = False  # the model learns each voice, so speakers that are in doubt are refused

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.location))


def split_source(source: str) -> tuple[str, str | None, str | None]:
    """The location, configuration and splits of LOCATION[:CONFIG[:SPLITS]]. A path that exists is taken as it is."""
    match = _SOURCE.fullmatch(source)
    if not match or os.path.exists(os.path.expanduser(source)):
        return source, None, None
    return match[1], match[2] or None, match[3]


def _parse_splits(text: str) -> list[SplitSlice]:
    slices = []
    for term in text.split("+"):
        match = _SPLIT.fullmatch(term.strip())
        if not match:
            raise UserError(f"{text!r} is not a split: give a name, such as train, or a+b, or train[:2%]")
        slices.append(SplitSlice(*match.groups()))
    return slices


def make_request(source: str, args: DataArgs, purpose: Split) -> Request:
    """Reads a source's own configuration and splits, or else those of the flags."""
    location, config, splits = split_source(source)
    # --dataset_config and --dataset_split describe --dataset, not the noise, the validation set or a run's test set.
    if source in args.dataset:
        config = config or args.dataset_config
        if purpose == "train" or not isinstance(args, TrainArgs):
            splits = splits or args.dataset_split
    slices = _parse_splits(splits) if splits else []
    for term in slices:
        is_allowed = purpose == "test" or named_split(term.name) != "test"
        require(is_allowed, f"{source}, split {splits}: a test split is only scored")

    try:
        re.compile(args.speaker_pattern or "")
    except re.error as error:
        raise UserError(f"--speaker_pattern is not a regular expression ({error})") from None
    require(all("=" in pair for pair in args.columns), "--columns takes ROLE=COLUMN, such as clean=target")
    columns = dict(pair.split("=", 1) for pair in args.columns)
    return Request(location, purpose, config, slices, columns)
