"""Checks that speech enhancement data is complete and aligned. Training and scoring apply the same rules."""

import numpy as np
import scipy

from common.data import Item, length, reject_unequal_lengths
from common.data.sources import ROLE, require_roles
from common.errors import require

_ALIGNMENT_SECONDS = 10  # length of the start of a pair on which its alignment is checked


def require_pairs(items: list[Item]) -> None:
    """Raises a `UserError` unless every item has both a clean and a noisy recording."""
    remedy = "give clean/ and noisy/ folders with matching names, or train on clean speech with --noise_dataset"
    require_roles(items, ["clean", "noisy"], remedy)


def require_clean_only(items: list[Item]) -> None:
    """Raises a `UserError` if an item lies in a folder of noisy speech, since it would serve as a clean target."""
    remedy = "with --noise_dataset, give --dataset only the clean folder"
    for item in items:
        folder = item.name.rpartition("/")[0]
        roles = [role.lower() for role in ROLE.findall(folder)]
        require("noisy" not in roles, f"{item.parts['audio'].label} lies in a folder of noisy speech: {remedy}")


def reject_bad_pair(item: Item) -> str | None:
    """The reason to skip a cached pair whose recordings differ in length or are misaligned, or None to keep it."""
    if problem := reject_unequal_lengths(item):
        return problem
    clean = item.parts["clean"]
    noisy = item.parts["noisy"]
    samples = min(length(item), _ALIGNMENT_SECONDS * clean.rate)
    return describe_misalignment(clean.read(0, samples)[0], noisy.read(0, samples)[0], clean.rate)


def describe_misalignment(clean: np.ndarray, noisy: np.ndarray, rate: int) -> str | None:
    """Describes the delay between two mono signals (T,), or returns None if it is unclear or at most 0.25 ms.

    The delay is the peak of the GCC-PHAT of their starts. Its whitening keeps hum and voicing from giving false peaks.
    """
    samples = min(len(clean), len(noisy), _ALIGNMENT_SECONDS * rate)
    n_fft = scipy.fft.next_fast_len(2 * samples, real=True)
    cross_spectrum = scipy.fft.rfft(noisy[:samples], n_fft) * scipy.fft.rfft(clean[:samples], n_fft).conj()
    whitened = cross_spectrum / (np.abs(cross_spectrum) + 1e-20)
    correlation = np.abs(scipy.fft.irfft(whitened, n_fft))

    peak = int(correlation.argmax())
    lag = (peak + n_fft // 2) % n_fft - n_fft // 2  # the second half of the correlation holds the negative lags
    peak_is_clear = correlation.max() > 10 * correlation.std()
    if peak_is_clear and abs(lag) > rate / 4000:
        direction = "late" if lag > 0 else "early"
        return f"the pair is not aligned: noisy is {abs(lag) / rate * 1000:.1f} ms {direction}"
    return None
