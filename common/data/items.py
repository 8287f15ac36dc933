"""Measuring, cutting and checking items whose parts are cached clips."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from .cache import Clip
from .sources import Item

Check = Callable[[Item], str | None]  # gives the reason to skip a cached item
SLACK_SECONDS = 0.1  # by which the parts of an item may differ in length; codecs pad


def clips(items: Iterable[Item]) -> list[Clip]:
    return [clip for item in items for clip in item.parts.values()]


def length(item: Item) -> int:
    return min(clip.samples for clip in item.parts.values())


def part(item: Item, start: int, samples: int) -> Item:
    return replace(item, parts={role: clip.part(start, samples) for role, clip in item.parts.items()})


def reject_silence(item: Item) -> str | None:
    return None if any(clip.std > 0 for clip in item.parts.values()) else "it is digital silence"


def first_seconds(items: list[Item], seconds: float) -> list[Item]:
    """The start of each item, which bounds the time and memory of a validation."""
    return [part(item, 0, round(seconds * clips([item])[0].rate)) for item in items]


def describe_unequal_lengths(seconds: dict[str, float]) -> str | None:
    if max(seconds.values()) - min(seconds.values()) <= SLACK_SECONDS:
        return None
    return "the lengths differ: " + ", ".join(f"{role} {value:.2f} s" for role, value in seconds.items())


def reject_unequal_lengths(item: Item) -> str | None:
    return describe_unequal_lengths({role: clip.seconds for role, clip in item.parts.items()})
