"""Speech as training data for `PitchedUnits`: each recording's analysed frames, in the cache.

Axes: T frames, P points of an envelope.
"""

from collections.abc import Sequence

import numpy as np
import torch

from common.data import Arrays, Clip, Item, cached
from models.pitched_units import FRAME_SIZES, PitchedUnits, analyse, voiced
from tasks.vqvae.inference import active_mean_and_level

VERSION = 1  # part of the cache's key: raise it when the analysis changes
_PIECE_SAMPLES = 1000 * PitchedUnits.unit_samples  # a long recording is analysed in pieces of this length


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
    """The frames of these items. Each is analysed once, and again only if its audio or the sample rate changes."""

    def __init__(self, items: Sequence[Item], rate: int) -> None:
        inputs = {item.parts["audio"].key: item.parts["audio"] for item in items}
        entries = cached("Analysing", ["speech units", VERSION], list(inputs.items()), _analyse_clip)
        self.entries = dict(zip(inputs, entries, strict=True))
        self.silence = analyse(np.zeros(PitchedUnits.unit_samples, np.float32), rate)[0].numpy()  # one frame of it

    def __getitem__(self, item: Item) -> np.ndarray:
        """All of an item's frames (T, P + 2)."""
        return self.entries[item.parts["audio"].key].read("frames")

    def read(self, item: Item, start: int, count: int) -> np.ndarray:
        """`count` frames from the frame `start` on, in float32, with silence past the item's end."""
        entry = self.entries[item.parts["audio"].key]
        end = min(start + count, entry.description["count"])
        frames = entry.read("frames", slice(start, end)).astype(np.float32)
        return np.concatenate([frames, np.tile(self.silence, (count - len(frames), 1))])


def store_mean_pitches(model: PitchedUnits, items: Sequence[Item], cache: FrameCache) -> None:
    """Stores in the model the mean pitch of each speaker who has voiced frames in `items`."""
    indices = {name: index for index, name in enumerate(model.config.speakers)}
    pitch_sums = torch.zeros(len(indices))
    weight_sums = torch.zeros(len(indices))
    for item in items:
        frames = torch.from_numpy(cache[item].astype(np.float32))
        _, pitch, _ = frames.split(FRAME_SIZES, -1)
        weights = voiced(frames)
        pitch_sums[indices[item.group]] += (pitch * weights).sum()
        weight_sums[indices[item.group]] += weights.sum()
    model.mean_pitch.copy_(torch.where(weight_sums > 0, pitch_sums / weight_sums, model.mean_pitch))
