"""Checks that every song has its stems and that they make up its mixture, and marks MUSDB18's validation songs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.data import Item, length
from common.errors import require, warn_in_main_process
from tasks.alignment import describe_delay, require_roles

CHECKED_SECONDS = 10  # length of the excerpt, from the middle of a song, on which its mixture is checked
_MAX_RESIDUAL = 0.03  # the share of a mixture's energy (-15 dB) that lossy coding may add to the stems' sum
_MIXTURE_NAMES = ("mix", "full_mix", "linear_mixture")  # other names of a mixture
_ACCOMPANIMENT_NAMES = {"accompaniment", "instrumental", "no_vocals"}  # the sum of all stems but the vocals

# The 14 songs of MUSDB18's training set that are customarily held out for validation.
MUSDB_VALIDATION = {
    "Actions - One Minute Smile",
    "Alexander Ross - Goodbye Bolero",
    "ANiMAL - Rockshow",
    "Clara Berry And Wooldog - Waltz For My Victims",
    "Fergessen - Nos Palpitants",
    "James May - On The Line",
    "Johnny Lokke - Promises & Lies",
    "Leaf - Summerghost",
    "Meaxic - Take A Step",
    "Patrick Talbot - A Reason To Leave",
    "Skelpolu - Human Mistakes",
    "Traffic Experiment - Sirens",
    "Triviul - Angelsaint",
    "Young Griffo - Pennies",
}


def set_aside_sums(item: Item, wanted: Sequence[str]) -> None:
    """Removes the files that are sums of other stems, unless they are `wanted`, in place. A mix becomes the mixture."""
    for name in _MIXTURE_NAMES:
        if name in item.parts and name not in wanted:
            item.parts.setdefault("mixture", item.parts.pop(name))
    instruments = set(item.parts) - {"mixture", "vocals", *_ACCOMPANIMENT_NAMES}
    if len(instruments) > 1:  # beside the vocals alone, the accompaniment is a source
        for name in _ACCOMPANIMENT_NAMES - set(wanted):
            item.parts.pop(name, None)


def require_stems(items: list[Item], wanted: Sequence[str]) -> list[str]:
    """Returns the names of the sources, and raises a `UserError` if a song lacks one of them.

    The sources are those `wanted`, or if that is empty, all that the files name, except for sums of other stems. The
    rest are dropped from the items, in place.
    """
    for item in items:
        set_aside_sums(item, [name.lower() for name in wanted])
    if wanted:
        names = list(dict.fromkeys(name.lower() for name in wanted))  # in the given order, without repeats
    else:
        names = sorted({role for item in items for role in item.parts} - {"mixture"})
    require(len(names) > 1, f"separation needs two sources or more, as <song>/<source>.wav, not {names}")
    require_roles(items, names, "add the stems (silent ones will do), or remove those songs")

    for item in items:
        other_stems = set(item.parts) - {"mixture", *names}
        if other_stems:
            # The mixture is dropped too: it holds the other stems, so it is not the sum of the sources.
            item.parts = {name: item.parts[name] for name in names}
    return names


def _differs(mixture: np.ndarray, total: np.ndarray) -> bool:
    return bool(np.square(mixture - total).sum() > _MAX_RESIDUAL * np.square(mixture).sum() + 1e-6)


def describe_shift(mixture: np.ndarray, total: np.ndarray, rate: int) -> str | None:
    """Describes the delay of a mixture against the sum of its stems, both (channels, samples), if it has one."""
    delay = describe_delay(total.mean(0), mixture.mean(0), rate) if _differs(mixture, total) else None
    return f"the mixture is not aligned with the stems: it is {delay}" if delay else None


def describe_wrong_sum(mixture: np.ndarray, total: np.ndarray) -> str | None:
    """Returns a message if a mixture differs from the sum of its stems by more than lossy coding explains."""
    if not _differs(mixture, total):
        return None
    return "the stems do not add up to the mixture: one may be missing or counted twice, or the mixture is mastered"


def check_mixture(item: Item) -> list[Item]:
    """Drops a cached song's mixture if it is not the sum of its stems, which then takes its place."""
    if "mixture" not in item.parts:
        return [item]
    rate = item.parts["mixture"].rate
    samples = min(CHECKED_SECONDS * rate, length(item))
    start = (length(item) - samples) // 2
    stems = {name: clip for name, clip in item.parts.items() if name != "mixture"}
    total = np.sum([clip.read(start, samples) for clip in stems.values()], axis=0)
    mixture = item.parts["mixture"].read(start, samples)

    if problem := describe_shift(mixture, total, rate) or describe_wrong_sum(mixture, total):
        warn_in_main_process(f"{item.name}: {problem}, so the stems' sum is used in its place")
        return [replace(item, parts=stems)]
    return [item]


def mark_musdb_validation(items: list[Item]) -> None:
    """Moves MUSDB18's validation songs to the validation split, in place. A dataset's only song is left to train on."""
    for item in items:
        title = item.name.rpartition("/")[2]
        if title in MUSDB_VALIDATION and len(items) > 1 and item.row is None:  # a table has splits of its own
            item.split = "valid"
