"""Checking that the parts of a pair or a song are all there, and line up."""

from collections import defaultdict

import numpy as np
import scipy

from common.data import SLACK_SECONDS, Clip, Item
from common.errors import listing, require


def require_roles(items: list[Item], roles: list[str], remedy: str) -> None:
    """Raises `UserError` if any pair or song lacks one of `roles`. The message names them, and ends with `remedy`."""
    names_by_missing_role = defaultdict(list)
    for item in items:
        for role in set(roles) - set(item.parts):
            names_by_missing_role[role].append(item.name)
    problems = [f"no {role} for {listing(names)}" for role, names in sorted(names_by_missing_role.items())]
    require(not problems, f"{'; '.join(problems)}: {remedy}")


def describe_unequal_lengths(seconds: dict[str, float]) -> str | None:
    """Returns a message if the durations, given by role, differ by more than `SLACK_SECONDS`."""
    if max(seconds.values()) - min(seconds.values()) <= SLACK_SECONDS:
        return None
    return "the lengths differ: " + ", ".join(f"{role} {value:.2f} s" for role, value in seconds.items())


def reject_unequal_lengths(item: Item[Clip]) -> str | None:
    """Returns a reason to skip the item if its parts differ in length."""
    return describe_unequal_lengths({role: clip.seconds for role, clip in item.parts.items()})


def describe_delay(reference: np.ndarray, delayed: np.ndarray, rate: int) -> str | None:
    """Describes the delay between two mono signals (T,), as in "5.0 ms late", or else their opposite polarity.

    It is None if they agree, or the delay is unclear or under 0.25 ms.
    The delay is the peak of their GCC-PHAT. Its whitening keeps hum and voicing from giving false peaks.
    """
    n_fft = scipy.fft.next_fast_len(2 * len(reference), real=True)
    cross_spectrum = scipy.fft.rfft(delayed, n_fft) * scipy.fft.rfft(reference, n_fft).conj()
    whitened = cross_spectrum / (np.abs(cross_spectrum) + 1e-20)
    correlation = np.abs(scipy.fft.irfft(whitened, n_fft))

    peak = int(correlation.argmax())
    lag = (peak + n_fft // 2) % n_fft - n_fft // 2  # the second half of the correlation holds the negative lags
    peak_is_clear = correlation.max() > 10 * correlation.std()
    if peak_is_clear and abs(lag) > rate / 4000:
        return f"{abs(lag) / rate * 1000:.1f} ms {'late' if lag > 0 else 'early'}"
    covariance = np.mean((reference - reference.mean()) * (delayed - delayed.mean()))
    if covariance < -0.2 * reference.std() * delayed.std():  # an inverted copy reaches this down to an SNR of -14 dB
        return "of opposite polarity"
    return None
