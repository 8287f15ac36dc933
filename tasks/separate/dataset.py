"""Checks that every song has its stems, and marks MUSDB18's validation songs."""

from collections.abc import Sequence

from common.data import Item
from common.data.sources import require_roles
from common.errors import require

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


def require_stems(items: list[Item], wanted: Sequence[str]) -> list[str]:
    """Returns the names of the sources, and raises a `UserError` if a song lacks one of them.

    The sources are those `wanted`, or if that is empty, all that the files name. Other stems are dropped from the
    items, in place.
    """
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


def mark_musdb_validation(items: list[Item]) -> None:
    """Moves MUSDB18's validation songs to the validation split, in place. A dataset's only song is left to train on."""
    for item in items:
        title = item.name.rpartition("/")[2]
        if title in MUSDB_VALIDATION and len(items) > 1:
            item.split = "valid"
