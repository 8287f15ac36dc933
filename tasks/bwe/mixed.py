"""Recordings whose bandwidth changes with time or channel, such as a studio host and a telephone caller.

The passages need not be located. The whole recording is extended from each lower bandwidth that occurs in it, and the
result is used only where the input has far less treble than that.
"""

import itertools

import numpy as np
import scipy

from common.audio import Sound
from tasks.degrade.bandwidth import CERTAIN_CLIFF_DB, find_bandwidth
from tasks.scoring.streams import pieces

DISTINCT = 0.8  # two bandwidths count as different if their ratio is under this
MISSING_DB = 15  # treble counts as missing where it is this far under the generated treble


def lower_bandwidths(sound: Sound, overall: float) -> list[float]:
    """The bandwidths in Hz, well under `overall`, that some channel has for two seconds in a row, in rising order."""
    per_second = [
        [find_bandwidth(Sound.of(channel, sound.rate), CERTAIN_CLIFF_DB) for channel in second]
        for second in pieces(sound, sound.stats.samples, sound.rate)
    ]
    found = []
    for earlier, later in itertools.pairwise(per_second):
        for pair in zip(earlier, later, strict=True):
            if DISTINCT * max(pair) < min(pair) and max(pair) < DISTINCT * overall:
                found.append(max(pair))

    found.sort()
    bandwidths = []
    while found:
        alike = [bandwidth for bandwidth in found if DISTINCT * bandwidth < found[0]]
        bandwidths.append(alike[len(alike) // 2])
        found = found[len(alike) :]
    return bandwidths


def where_missing(original: np.ndarray, extended: np.ndarray, bandwidth: float, rate: int) -> np.ndarray:
    """Cross-fades (..., samples) from `original` to `extended` wherever it lacks the treble above `bandwidth` Hz."""
    high_pass = scipy.signal.ellip(10, 1, 100, 1.2 * bandwidth, "highpass", fs=rate, output="sos")

    def treble_power(audio: np.ndarray) -> np.ndarray:
        return scipy.ndimage.uniform_filter1d(scipy.signal.sosfilt(high_pass, audio) ** 2, size=rate // 4)

    is_missing = treble_power(original) < treble_power(extended) * 10 ** (-MISSING_DB / 10)
    weight = scipy.ndimage.uniform_filter1d(is_missing.astype(np.float32), size=rate // 50)
    return original + weight * (extended - original)
