"""What makes a set of songs complete, and which of MUSDB's are for validation."""

from collections.abc import Sequence

from common.data import Item
from common.data.sources import require_roles
from common.errors import require

MUSDB_VALIDATION = {
    *("Actions - One Minute Smile", "Clara Berry And Wooldog - Waltz For My Victims", "Young Griffo - Pennies"),
    *("Johnny Lokke - Promises & Lies", "Patrick Talbot - A Reason To Leave", "Triviul - Angelsaint"),
    *("Alexander Ross - Goodbye Bolero", "Fergessen - Nos Palpitants", "Leaf - Summerghost", "ANiMAL - Rockshow"),
    *("Skelpolu - Human Mistakes", "James May - On The Line", "Meaxic - Take A Step", "Traffic Experiment - Sirens"),
}


def require_stems(items: list[Item], wanted: Sequence[str]) -> list[str]:
    """The sources: those wanted, or else all that the files name. Other stems are dropped from the items."""
    found = {role for item in items for role in item.parts} - {"mixture"}
    names = list(dict.fromkeys(name.lower() for name in wanted)) or sorted(found)
    require(len(names) > 1, f"separation needs two sources or more, as <song>/<source>.wav, not {names}")
    require_roles(items, names, "add the stems (silent ones will do), or remove those songs")
    for item in items:
        if set(item.parts) - {"mixture", *names}:  # a mixture with other stems in it is not the sum of these
            item.parts = {name: item.parts[name] for name in names}
    return names


def mark_musdb_validation(items: list[Item]) -> None:
    for item in items:
        if item.name.rpartition("/")[2] in MUSDB_VALIDATION and len(items) > 1:
            item.split = "valid"
