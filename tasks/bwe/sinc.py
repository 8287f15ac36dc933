"""torchaudio's short windowed-sinc resampler, for models whose `resampler` is "torchaudio".

It leaves a mirror image above the input's band. The released mdctGAN was trained only on such inputs, and needs it.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import resample

from common.audio import Blocks, Sound

_FILTER_REACH = 8  # input samples on each side that an upsampled one depends on


def uses_sinc(config: object) -> bool:
    """Whether a network's config asks for this resampler. Most have no such setting."""
    return getattr(config, "resampler", None) == "torchaudio"


def down_and_up(wave: Tensor, rate: int, input_rate: int) -> Tensor:
    """Makes a training input from full-band audio (..., samples), by resampling it to `input_rate` and back."""
    narrow = resample(wave, rate, input_rate)
    return resample(narrow, input_rate, rate)[..., : wave.shape[-1]]


def upsample(sound: Sound, rate: int) -> Sound:
    """Upsamples block by block, with the result of one call on the whole sound, and a few more samples at the end."""
    period = sound.rate // math.gcd(sound.rate, rate)  # input samples after which the two grids meet again
    margin = period * math.ceil(_FILTER_REACH / period)

    def blocks() -> Blocks:
        buffer = np.zeros((sound.channels, margin), np.float32)
        ending = np.zeros((sound.channels, margin + period), np.float32)  # silence that flushes the buffer
        for block in itertools.chain(sound.blocks(), [ending]):
            buffer = np.concatenate([buffer, block], axis=1)
            ready = (buffer.shape[1] - 2 * margin) // period * period  # samples that have their margin on both sides
            if ready > 0:
                upsampled = resample(torch.from_numpy(buffer), sound.rate, rate).numpy()
                start = margin * rate // sound.rate
                stop = (margin + ready) * rate // sound.rate
                yield upsampled[:, start:stop]
                buffer = buffer[:, ready:]

    return Sound(rate, sound.channels, blocks)
