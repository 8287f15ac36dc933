"""Measuring, cutting and checking items whose parts are cached clips."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy

from .cache import Clip
from .recordings import Item, Recording

Check = Callable[[Item[Clip]], str | None]  # returns the reason to skip a cached item, or None to keep it
SLACK_SECONDS = 0.1  # how much the parts of an item may differ in length, since codecs add padding


def clips(items: Iterable[Item[Clip]]) -> list[Clip]:
    """The parts of all the items, in one flat list."""
    return [clip for item in items for clip in item.parts.values()]


def files_of(inputs: Iterable[Path | Recording]) -> list[Path]:
    """The files that these inputs are read from. Audio that a table itself holds has none."""
    files = [given if isinstance(given, Path) else given.file for given in inputs]
    return [file for file in files if isinstance(file, Path)]


def length(item: Item[Clip]) -> int:
    """The number of samples in the item's shortest part."""
    return min(clip.samples for clip in item.parts.values())


def part(item: Item[Clip], start: int, samples: int) -> Item[Clip]:
    """A copy of the item with every clip cut to the same excerpt."""
    return replace(item, parts={role: clip.part(start, samples) for role, clip in item.parts.items()})


def first_seconds(items: list[Item[Clip]], seconds: float) -> list[Item[Clip]]:
    """Cuts each item to its first `seconds`, which bounds the time and memory that validation takes."""
    excerpts = []
    for item in items:
        rate = clips([item])[0].rate
        excerpts.append(part(item, 0, round(seconds * rate)))
    return excerpts


def reject_silence(item: Item[Clip]) -> str | None:
    """Returns a reason to skip the item if all its parts are digital silence."""
    if any(clip.std > 0 for clip in item.parts.values()):
        return None
    return "it is digital silence"


def describe_unequal_lengths(seconds: dict[str, float]) -> str | None:
    """Returns a message if the durations, given by role, differ by more than `SLACK_SECONDS`."""
    if max(seconds.values()) - min(seconds.values()) <= SLACK_SECONDS:
        return None
    return "the lengths differ: " + ", ".join(f"{role} {value:.2f} s" for role, value in seconds.items())


def reject_unequal_lengths(item: Item[Clip]) -> str | None:
    """Returns a reason to skip the item if its parts differ in length."""
    return describe_unequal_lengths({role: clip.seconds for role, clip in item.parts.items()})


def pad_stems(item: Item[Clip]) -> Item[Clip]:
    """A copy of a song in which the stems that end early go on with silence. A short mixture stays as it is."""
    longest = max(item.parts.values(), key=lambda clip: clip.samples)
    parts = dict(item.parts)
    for role, clip in item.parts.items():
        if role != "mixture" and longest.seconds - clip.seconds > SLACK_SECONDS:
            parts[role] = replace(clip, samples=longest.samples)
    return replace(item, parts=parts)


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
