"""Speech as training data: crops of the waveform, or of frames that are analysed once and cached.

Axes: T frames, P points of an envelope.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from common.data import Arrays, Clip, Entry, Item, cached, length
from models.fsq import HOP
from models.pitched_units import FRAME_SIZES, PitchedUnits, analyse, voiced
from tasks.vqvae.inference import UnitModel, active_mean_and_level

VERSION = 1  # part of the cache's key: raise it when the analysis changes
_PIECE_SAMPLES = 1000 * PitchedUnits.unit_samples  # a long recording is analysed in pieces of this length


def read_wave(network: UnitModel, item: Item, start: int, samples: int) -> np.ndarray:
    """Part of an item's waveform, with the network's margin on each side and at the level that it expects."""
    clip = item.parts["audio"]
    return clip.read(start - network.margin, samples + 2 * network.margin)[0] * network.input_gain(clip.std, clip.peak)


def _analyse_clip(clip: Clip) -> tuple[Arrays, dict]:
    """A clip's frames (T, P + 2) in float16, and their number."""
    sound = clip.sound()
    _, level = active_mean_and_level(sound)
    gain = np.float32(1 / level)
    pieces = []
    for start in range(0, clip.samples, _PIECE_SAMPLES):
        (wave,) = (clip.part(start, _PIECE_SAMPLES).read() - sound.stats.mean) * gain
        whole_units = np.pad(wave, (0, -len(wave) % PitchedUnits.unit_samples))
        pieces.append(analyse(whole_units, clip.rate).half().numpy())
    frames = np.concatenate(pieces)
    return {"frames": frames}, {"count": len(frames)}


class FrameCache:
    """The frames of these items. Nothing is analysed until one is read, and then each item only once."""

    def __init__(self, items: Sequence[Item], rate: int) -> None:
        self.clips = {item.parts["audio"].key: item.parts["audio"] for item in items}
        self.rate = rate

    @cached_property
    def _entries(self) -> dict[tuple, Entry]:
        entries = cached("Analysing", ["speech units", VERSION], list(self.clips.items()), _analyse_clip)
        return dict(zip(self.clips, entries, strict=True))

    @cached_property
    def _silent_frame(self) -> np.ndarray:
        return analyse(np.zeros(PitchedUnits.unit_samples, np.float32), self.rate)[0].numpy()

    def read(self, item: Item, start: int, samples: int) -> np.ndarray:
        """The frames of `samples` samples from `start` on, in whole units, with silence past the item's end."""
        entry = self._entries[item.parts["audio"].key]
        first = start // HOP
        count = 2 * math.ceil(samples / PitchedUnits.unit_samples)
        frames = entry.read("frames", slice(first, min(first + count, entry.description["count"])))
        return np.concatenate([frames.astype(np.float32), np.tile(self._silent_frame, (count - len(frames), 1))])


def store_mean_pitches(model: UnitModel, items: Sequence[Item], cache: FrameCache) -> None:
    """Stores in a model's `mean_pitch`, if it has one, that of each speaker who has voiced frames in `items`."""
    if not hasattr(model, "mean_pitch"):
        return
    indices = {name: index for index, name in enumerate(model.config.speakers)}
    pitch_sums = torch.zeros(len(indices))
    weight_sums = torch.zeros(len(indices))
    for item in items:
        frames = torch.from_numpy(cache.read(item, 0, length(item)))
        _, pitch, _ = frames.split(FRAME_SIZES, -1)
        weights = voiced(frames)
        pitch_sums[indices[item.group]] += (pitch * weights).sum()
        weight_sums[indices[item.group]] += weights.sum()
    model.mean_pitch.copy_(torch.where(weight_sums > 0, pitch_sums / weight_sums, model.mean_pitch))
