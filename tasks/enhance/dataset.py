"""What makes the items of each task's data complete and sound. Training and scoring apply the same rules."""

import numpy as np
import scipy

from common.data import Item, length, reject_unequal_lengths
from common.data.sources import ROLE, require_roles
from common.errors import require


def require_pairs(items: list[Item]) -> None:
    remedy = "give clean/ and noisy/ folders with matching names, or train on clean speech with --noise_dataset"
    require_roles(items, ["clean", "noisy"], remedy)


def require_clean_only(items: list[Item]) -> None:
    for item in items:
        roles = [role.lower() for role in ROLE.findall(item.name.rpartition("/")[0])]
        remedy = "with --noise_dataset, give --dataset only the clean folder"
        require("noisy" not in roles, f"{item.parts['audio'].label} lies in a folder of noisy speech: {remedy}")


def describe_misalignment(clean: np.ndarray, noisy: np.ndarray, rate: int) -> str | None:
    """Compares the start of a pair. Whitening keeps hum and voicing from giving false peaks."""
    samples = min(len(clean), len(noisy), 10 * rate)
    size = scipy.fft.next_fast_len(2 * samples, real=True)
    cross = scipy.fft.rfft(noisy[:samples], size) * scipy.fft.rfft(clean[:samples], size).conj()
    match = np.abs(scipy.fft.irfft(cross / (np.abs(cross) + 1e-20), size))
    lag = (int(match.argmax()) + size // 2) % size - size // 2
    if abs(lag) > rate / 4000 and match.max() > 10 * match.std():
        return f"the pair is not aligned: noisy is {abs(lag) / rate * 1000:.1f} ms {'late' if lag > 0 else 'early'}"
    return None


def reject_bad_pair(item: Item) -> str | None:
    clean, noisy = item.parts["clean"], item.parts["noisy"]
    samples = min(length(item), 10 * clean.rate)
    return reject_unequal_lengths(item) or describe_misalignment(
        clean.read(0, samples)[0], noisy.read(0, samples)[0], clean.rate
    )
