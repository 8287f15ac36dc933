"""What --degrade does to clean speech: the list of effects, and pairs of noisy and clean speech made with it.

As in mixing.py, the loader only draws an example's crops and parameters, and the training device applies them.
"""

from functools import partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F

from common import data
from common.data import Batch, Example, Item
from tasks.degrade import apply_to_one
from tasks.degrade.chain import Chain, Effects
from tasks.degrade.effects import (
    Clipping,
    HighPass,
    LevelChange,
    LowPass,
    Noise,
    Room,
    Segment,
    Silence,
    TransformCodec,
)
from tasks.degrade.noises import Clicks, Hiss, Hum, NoiseSource, Notes, Recordings

# This effect comes last and by itself, because the loss needs to know its gain.
LEVEL_CHANGES = Effects(on_spectra={}, on_waves={"level_change": LevelChange(0.2, max_db=40)})


class DegradationFlags(Protocol):
    """The flags of train_enhance.py that shape the degradations."""

    snr: tuple[float, float]
    speed: float
    babble_share: float
    coloured_share: float
    clean_share: float
    room_share: float
    music_share: float


def make_chain(
    args: DegradationFlags, speech: list[Item], noise: list[Item], music: list[Item], rooms: list[Item]
) -> Chain:
    """All the degradations, in order. The first argument of each effect is its probability."""
    remaining_share = max(1 - args.babble_share - args.coloured_share, 0)
    music_share = remaining_share * args.music_share
    other_share = remaining_share - music_share
    sources: list[tuple[float, NoiseSource]] = [
        (args.babble_share, Recordings(data.clips(speech), count=(4, 9))),
        (args.coloured_share, Hiss()),
        (0.75 * music_share, Recordings(data.clips(music), count=(1, 2)) if music else Notes()),
        (0.25 * music_share, Notes()),
        (0.78 * other_share, Recordings(data.clips(noise))),
        (0.13 * other_share, Clicks()),
        (0.09 * other_share, Hum()),
    ]
    lowest_snr, highest_snr = args.snr
    effects = Effects(
        on_spectra={
            "room": Room(args.room_share, data.clips(rooms)),
            "noise": Noise(0.97, sources, args.snr),
            "second_noise": Noise(0.4, sources, (lowest_snr + 8, highest_snr + 10)),
            # Rooms and vehicles add low-frequency rumble, which noise corpora mostly filter out.
            "rumble": Noise(0.25, [(1, Hiss())], (lowest_snr, 15), tilt=(-13, -4), speed=(1, 1)),
            # Even a studio has a faint rumble. The target keeps it, so that clean speech keeps its pauses.
            "room_tone": Noise(0.5, [(1, Hiss())], (18, 40), tilt=(-18, -8), speed=(1, 1), undo=False),
            # The target loses the same bands. Restoring them is bandwidth extension's job.
            "low_pass": LowPass(0.12, bandwidths=(3400, 16000)),
            "high_pass": HighPass(0.12),
        },
        on_waves={
            "clipping": Clipping(0.04),
            "codec": TransformCodec(0.08),
            "silence": Silence(0.1),
        },
    )
    return Chain(effects, args.speed, eq_db=3.0, overhang=0.3, clean_share=args.clean_share)


def degrade_batch(params: Batch, samples: int, rate: int, chain: Chain) -> Batch:
    """Makes noisy and clean speech, each (B, T), from a collated batch of `degraded_example(finish=False)`.

    `level`, (B, T), is the gain of any level change. A loss that divides by it weights a quiet passage as a loud one.
    """
    noisy, clean = chain.apply(params, samples, rate)
    ones = torch.ones_like(noisy)
    gain, _ = LEVEL_CHANGES.apply_to_waves(ones, ones.clone(), params, Segment(samples, rate))
    # A frame that reaches into the louder side has errors of that size, so the louder gain holds for 30 ms more.
    reach = round(0.03 * rate)
    padded = F.pad(gain, (reach, reach), mode="replicate")
    level = torch.maximum(padded[:, :samples], padded[:, -samples:])
    return {"noisy": noisy * gain, "clean": clean * gain, "level": level, "samples": params["samples"]}


def degraded_example(item: Item, rng: np.random.Generator, samples: int, chain: Chain, finish: bool = True) -> Example:
    """A noisy and clean pair from clean speech. With `finish=False` it is only the crops and random parameters."""
    clip = item.parts["audio"]
    params = chain.draw(clip, samples, rng) | LEVEL_CHANGES.draw(Segment(samples, clip.rate), rng)
    params["samples"] = samples
    if not finish:
        return params
    return apply_to_one(partial(degrade_batch, samples=samples, rate=clip.rate, chain=chain), params)
