"""What makes the items of each task's data complete and sound. Training and scoring apply the same rules."""

import numpy as np
import scipy.fft

from .data import length
from .errors import require
from .sources import ROLE, Item, require_roles

SLACK_SECONDS = 0.1  # by which the parts of an item may differ in length; codecs pad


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
