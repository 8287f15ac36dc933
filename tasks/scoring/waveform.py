"""Segmental SNR, and the scores of a silent estimate."""

import math
from collections.abc import Callable

import numpy as np

from common.audio import Sound
from common.metrics import Scores
from tasks.scoring.streams import frames

EPSILON = np.finfo(np.float64).eps
# The worst values of the bounded scores whose formulas are kind to silence.
_WORST = {"ssnr": -10.0, "csig": 1.0, "cbak": 1.0, "covl": 1.0, "voicing": 0.0, "buzz": 1.0}


def worst_if_silent(scores: Scores, reference: Sound, estimate: Sound) -> Scores:
    """The scores, at their worst if the estimate is silent and its reference is not."""
    if estimate.stats.level or not reference.stats.level:
        return scores
    return {name: value if math.isnan(value) else _WORST.get(name, value) for name, value in scores.items()}


def per_segment(pair: Sound, measure: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Applies `measure` to the frames (frames, size) of a pair's two channels, and returns its value for each frame.

    As in Loizou's code, they have a 30 ms Hann window and a hop of a quarter of that, and the last one is left out.
    """
    window = np.hanning(round(0.03 * pair.rate) + 2)[1:-1]
    values: list[float] = []
    for reference, estimate in frames(pair, len(window), len(window) // 4):
        values.extend(measure(reference * window, estimate * window))
    return np.array(values[:-1])


def segmental_snr(clean: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """The SNR in dB of each of the windowed frames (frames, size), clamped to between -10 and 35."""
    ratio = np.square(clean).sum(1) / (np.square(clean - estimate).sum(1) + EPSILON)
    return np.clip(10 * np.log10(ratio + EPSILON), -10, 35)
