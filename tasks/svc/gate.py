"""--gate: silencing the rests of a vocal, where a converter would sing whatever has bled into them."""

import numpy as np
import scipy

from common.audio import Blocks, Sound
from tasks.svc.features import frame_rms

_FRAME_SECONDS = 0.01
_HOLD_FRAMES = 20  # the gate stays open for this long on both sides of the singing, for its consonants and breaths
_FADE_FRAMES = 5


def gated(vocal: Sound, decibels: float) -> Sound:
    """The vocal, with digital silence wherever it is more than `decibels` below the level of its singing."""
    if not vocal.stats.peak:
        return vocal
    hop = 4 * round(_FRAME_SECONDS * vocal.rate / 4)  # `frame_rms` works in quarters of a hop
    powers = np.square(frame_rms(vocal.to(vocal.rate, 1).blocks(), hop), dtype=np.float64)
    if not powers.any():  # the channels cancel
        return vocal
    singing_power = np.average(powers, weights=powers)  # unlike the plain mean, it does not fall with longer rests
    is_sung = powers >= singing_power * 10 ** (-decibels / 10)
    is_open = scipy.ndimage.maximum_filter1d(is_sung, 2 * _HOLD_FRAMES + 1)
    frame_gains = scipy.ndimage.uniform_filter1d(_FADE_FRAMES * is_open.astype(int), _FADE_FRAMES) / _FADE_FRAMES
    frame_positions = hop * np.arange(len(frame_gains), dtype=np.float64)

    def blocks() -> Blocks:
        start = 0
        for block in vocal.blocks():
            positions = start + np.arange(block.shape[1])
            yield block * np.interp(positions, frame_positions, frame_gains).astype(np.float32)
            start += block.shape[1]

    return Sound(vocal.rate, vocal.channels, blocks)
