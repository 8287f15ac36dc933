"""What score.py compares. A system is a network, or a folder of outputs that any tool has written."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

import torch

from common.args import DataArgs
from common.audio import Sound, open_sound
from common.data import EXTENSIONS, SLACK_SECONDS, Item, audio_files, normalise_name
from common.errors import UserError, as_user_error, listing, require
from common.metrics import Scores
from tasks.alignment import describe_delay, describe_unequal_lengths
from tasks.scoring.streams import pieces

Sounds = dict[str, Sound]  # one item's audio by role, such as clean and noisy
_Output = TypeVar("_Output")
_Model = TypeVar("_Model")
_ALIGNMENT_SECONDS = 10  # length of the start of an output on which its alignment is checked
_INPUT_ROLES = ("noisy", "mixture", "audio")  # the part of an item that a user gives to infer.py


@dataclass(kw_only=True)
class ScoreOptions(DataArgs):
    """Scoring, for every task."""

    device: str | None = None  # device to run on, such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    # speech quality estimates to add, which need no reference: dnsmos, mos or both (needs requirements-metrics.txt)
    metrics: list[str] = field(default_factory=list)


@dataclass
class Scorer(Generic[_Output]):
    """How one system or baseline is scored. An item is scored only once every system has given its output."""

    output: Callable[[Item, Sounds], _Output]  # runs the network or opens the file, or raises UserError
    score: Callable[[Item, Sounds, _Output], Scores]
    pooled: Callable[[], Scores] = dict  # scores that exist only for the whole set, such as the bitrate


@dataclass
class Test:
    """A task's test set, and how each system and each baseline is scored on it."""

    items: list[Item]
    systems: list[Scorer]  # in the order of the command line
    baselines: dict[str, Scorer]  # by column name; the first is the JSON's `baseline`
    # Checks an item's sounds, and derives from them the inputs and references that all scorers are given.
    prepare: Callable[[Sounds], Sounds] = lambda sounds: sounds
    overall: Callable[[list[Scores]], Scores] = lambda rows: {}  # statistics of one column other than its means


def open_item(item: Item) -> Sounds:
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


def without_extension(name: str) -> str:
    """An item's name without the extension of an audio file, if it has one. infer.py names its output so."""
    path = PurePosixPath(name)
    return str(path.with_suffix("")) if path.suffix.lower() in EXTENSIONS else name


def _output_names(item: Item) -> list[str]:
    """The paths, without an extension, that an item's output may have within a folder."""
    names = [without_extension(item.name)]
    # Given the whole test set, infer.py keeps the input's own path, such as noisy/a or test/song/mixture.
    source = Path(item.source).expanduser()
    for role in _INPUT_ROLES:
        file = item.parts[role].file if role in item.parts else None
        if isinstance(file, Path) and source in file.parents:
            names.append(file.relative_to(source).with_suffix("").as_posix())
    if "mixture" in item.parts:
        names += [f"{item.name}/mixture", f"{item.name}.stem"]
    return names


def _key(name: str) -> str:
    """A name without the differences of case and of accents' encoding that file systems bring in."""
    return normalise_name(name).casefold()


class OutputFolder:
    """A system's outputs, laid out as infer.py writes them, in any audio format. Letter case is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, list[Path]] = defaultdict(list)  # by relative path without the extension
        for file in audio_files(path, EXTENSIONS | {".txt"}):
            self._files[_key(file.relative_to(path).with_suffix("").as_posix())].append(file)

    def __bool__(self) -> bool:
        return bool(self._files)

    def check(self, items: Sequence[Item]) -> None:
        """Refuses a folder that is for another test set, and a test set whose outputs cannot be told apart."""
        counts = Counter(_key(_output_names(item)[0]) for item in items)
        shared = [name for name, count in counts.items() if count > 1]
        require(not shared, f"several test files would have the output {listing(shared)} in {self.path}: rename them")

        present = {part for key in self._files for part in key.split("/")}
        wanted = {_key(PurePosixPath(name).name) for item in items for name in _output_names(item)}
        example = _output_names(items[0])[0]
        require(present & wanted, f"{self.path} holds neither a model nor outputs for this test set, such as {example}")

    def find(self, item: Item, patterns: Sequence[str] = ("{name}",), extensions: Iterable[str] = EXTENSIONS) -> Path:
        """The file of an item's output. `patterns` are the places to try, with {name} for the item's name."""
        places = [pattern.replace("{name}", name) for pattern in patterns for name in _output_names(item)]
        for place in places:
            files = [file for file in self._files.get(_key(place), []) if file.suffix.lower() in extensions]
            require(len(files) < 2, f"{' and '.join(map(str, files))} are the same output: remove one")
            if files:
                return files[0]
        raise UserError(f"the output {self.path}{os.sep}{places[0]}.* is missing")

    def open(self, item: Item, source: Sound, patterns: Sequence[str] = ("{name}",), aligned: bool = False) -> Sound:
        """An item's output, which must be as long as the `source` that it was made from, and if `aligned` in step."""
        file = self.find(item, patterns)
        try:
            sound = open_sound(file)
            seconds = sound.stats.samples / sound.rate
            if aligned and source.stats.samples:
                samples = min(source.stats.samples, _ALIGNMENT_SECONDS * source.rate)
                starts = [next(pieces(whole.to(source.rate, 1), samples, samples))[0] for whole in (source, sound)]
                delay = describe_delay(starts[0], starts[1], source.rate)
                require(not delay, f"it is {delay} against its input, which would spoil its scores: undo that")
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
        expected = source.stats.samples / source.rate
        require(abs(seconds - expected) <= SLACK_SECONDS, f"{file} lasts {seconds:.2f} s, not {expected:.2f} s")
        return sound


def networks_among(systems: Sequence[_Model | OutputFolder]) -> list[_Model]:
    return [system for system in systems if not isinstance(system, OutputFolder)]


def scoring_device(name: str | None) -> torch.device:
    """The --device for the networks that compute scores, such as the recogniser."""
    with as_user_error(f"--device {name} cannot be used"):
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
