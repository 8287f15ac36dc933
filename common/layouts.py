"""What makes the items of each task's data complete and sound. Training and scoring apply the same rules."""

from collections.abc import Sequence

import numpy as np
import scipy

from .data import length
from .errors import require
from .sources import ROLE, Item, require_roles

SLACK_SECONDS = 0.1  # by which the parts of an item may differ in length; codecs pad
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


def require_pairs(items: list[Item]) -> None:
    remedy = "give clean/ and noisy/ folders with matching names, or train on clean speech with --noise_dataset"
    require_roles(items, ["clean", "noisy"], remedy)


def refuse_noisy(items: list[Item]) -> None:
    for item in items:
        roles = [role.lower() for role in ROLE.findall(item.name.rpartition("/")[0])]
        remedy = "with --noise_dataset, give --dataset only the clean folder"
        require("noisy" not in roles, f"{item.parts['audio'].label} lies in a folder of noisy speech: {remedy}")


def unequal(seconds: dict[str, float]) -> str | None:
    if max(seconds.values()) - min(seconds.values()) <= SLACK_SECONDS:
        return None
    return "the lengths differ: " + ", ".join(f"{role} {value:.2f} s" for role, value in seconds.items())


def misaligned(clean: np.ndarray, noisy: np.ndarray, rate: int) -> str | None:
    """Compares the start of a pair. Whitening keeps hum and voicing from giving false peaks."""
    samples = min(len(clean), len(noisy), 10 * rate)
    size = scipy.fft.next_fast_len(2 * samples, real=True)
    cross = scipy.fft.rfft(noisy[:samples], size) * scipy.fft.rfft(clean[:samples], size).conj()
    match = np.abs(scipy.fft.irfft(cross / (np.abs(cross) + 1e-20), size))
    lag = (int(match.argmax()) + size // 2) % size - size // 2
    if abs(lag) > rate / 4000 and match.max() > 10 * match.std():
        return f"the pair is not aligned: noisy is {abs(lag) / rate * 1000:.1f} ms {'late' if lag > 0 else 'early'}"
    return None


def check_lengths(item: Item) -> str | None:
    return unequal({role: clip.seconds for role, clip in item.parts.items()})


def check_pair(item: Item) -> str | None:
    clean, noisy = item.parts["clean"], item.parts["noisy"]
    samples = min(length(item), 10 * clean.rate)
    return check_lengths(item) or misaligned(clean.read(0, samples)[0], noisy.read(0, samples)[0], clean.rate)
