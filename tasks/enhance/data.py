"""Checks that speech enhancement data is complete and aligned. Training and scoring apply the same rules."""

import numpy as np

from common.data import ROLE, Item, length
from common.errors import require
from tasks.alignment import describe_delay, reject_unequal_lengths, require_roles

_ALIGNMENT_SECONDS = 10  # length of the start of a pair on which its alignment is checked


def require_pairs(items: list[Item]) -> None:
    """Raises a `UserError` unless every item has both a clean and a noisy recording."""
    remedy = "give clean/ and noisy/ folders with matching names, or train on clean speech with --noise_dataset"
    require_roles(items, ["clean", "noisy"], remedy)


def require_clean_only(items: list[Item]) -> None:
    """Raises a `UserError` if an item lies in a folder of noisy speech, since it would serve as a clean target."""
    remedy = "with --noise_dataset, give --dataset only the clean folder"
    for item in items:
        folder = item.name.rpartition("/")[0] if item.row is None else ""  # a table's id is no path
        roles = [role.lower() for role in ROLE.findall(folder)]
        require("noisy" not in roles, f"{item.parts['audio'].label} lies in a folder of noisy speech: {remedy}")


def reject_bad_pair(item: Item) -> str | None:
    """The reason to skip a cached pair whose recordings do not match, or None to keep it."""
    clean = item.parts["clean"]
    noisy = item.parts["noisy"]
    if problem := reject_unequal_lengths(item) or describe_dead_half(clean.std, noisy.std):
        return problem
    samples = min(length(item), _ALIGNMENT_SECONDS * clean.rate)
    return describe_misalignment(clean.read(0, samples)[0], noisy.read(0, samples)[0], clean.rate)


def describe_dead_half(clean_rms: float, noisy_rms: float) -> str | None:
    """Names the half of a pair that is silent, or over 40 dB below the other."""
    if min(clean_rms, noisy_rms) >= 0.01 * max(clean_rms, noisy_rms):
        return None
    return f"the pair's {'clean' if clean_rms < noisy_rms else 'noisy'} half is silent, or over 40 dB below the other"


def describe_misalignment(clean: np.ndarray, noisy: np.ndarray, rate: int) -> str | None:
    """Describes a clear delay or an inversion between the starts of two mono signals (T,), or returns None."""
    samples = min(len(clean), len(noisy), _ALIGNMENT_SECONDS * rate)
    delay = describe_delay(clean[:samples], noisy[:samples], rate)
    return f"the pair is not aligned: noisy is {delay}" if delay else None
