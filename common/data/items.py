"""Measuring, cutting and checking items whose parts are cached clips."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from .cache import Clip
from .recordings import Item, Recording

Check = Callable[[Item[Clip]], str | None]  # returns the reason to skip a cached item, or None to keep it
SLACK_SECONDS = 0.1  # how much the parts of an item may differ in length, since codecs add padding


def clips(items: Iterable[Item[Clip]]) -> list[Clip]:
    """The parts of all the items, in one flat list."""
    return [clip for item in items for clip in item.parts.values()]


def files_of(inputs: Iterable[Path | Recording]) -> list[Path]:
    """The files that these inputs are read from. Audio that a table itself holds has none."""
    files = [given if isinstance(given, Path) else given.file for given in inputs]
    return [file for file in files if isinstance(file, Path)]


def length(item: Item[Clip]) -> int:
    """The number of samples in the item's shortest part."""
    return min(clip.samples for clip in item.parts.values())


def part(item: Item[Clip], start: int, samples: int) -> Item[Clip]:
    """A copy of the item with every clip cut to the same excerpt."""
    return replace(item, parts={role: clip.part(start, samples) for role, clip in item.parts.items()})


def first_seconds(items: list[Item[Clip]], seconds: float) -> list[Item[Clip]]:
    """Cuts each item to its first `seconds`, which bounds the time and memory that validation takes."""
    excerpts = []
    for item in items:
        rate = clips([item])[0].rate
        excerpts.append(part(item, 0, round(seconds * rate)))
    return excerpts


def reject_silence(item: Item[Clip]) -> str | None:
    """Returns a reason to skip the item if all its parts are digital silence."""
    if any(clip.std > 0 for clip in item.parts.values()):
        return None
    return "it is digital silence"


def pad_stems(item: Item[Clip]) -> Item[Clip]:
    """A copy of a song in which the stems that end early go on with silence. A short mixture stays as it is."""
    longest = max(item.parts.values(), key=lambda clip: clip.samples)
    parts = dict(item.parts)
    for role, clip in item.parts.items():
        if role != "mixture" and longest.seconds - clip.seconds > SLACK_SECONDS:
            parts[role] = replace(clip, samples=longest.samples)
    return replace(item, parts=parts)
