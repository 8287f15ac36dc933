"""Speech as training data for `PitchedUnits`: each recording's analysed frames, in a memory-mapped cache.

Axes: T frames, P points of an envelope.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from common.data import Clip, Item
from common.data.store import Entry, Recipe, fetch
from models.fsq import HOP
from models.pitched_units import FRAME_SIZES, PitchedUnits, analyse, voiced
from tasks.vqvae.inference import active_mean_and_level

if TYPE_CHECKING:
    import datasets

VERSION = 1  # part of the cache's key: raise it when the analysis changes
_FRAME_SIZE = sum(FRAME_SIZES)
_PIECE_SAMPLES = 1000 * PitchedUnits.unit_samples  # a long recording is analysed in pieces of this length


def _key(item: Item) -> str:
    """Identifies an item by its recording's audio and its place in it, whatever the file is called."""
    clip = item.parts["audio"]
    return f"{clip.digest} {clip.offset} {clip.samples}"


def _analysed_rows(clip: Clip) -> list[dict[str, bytes]]:
    """The one row of the cache that holds a clip's frames, as float16."""
    sound = clip.sound()
    _, level = active_mean_and_level(sound)
    gain = np.float32(1 / level)
    pieces = []
    for start in range(0, clip.samples, _PIECE_SAMPLES):
        (wave,) = (clip.part(start, _PIECE_SAMPLES).read() - sound.stats.mean) * gain
        whole_units = np.pad(wave, (0, -len(wave) % PitchedUnits.unit_samples))
        pieces.append(analyse(whole_units, clip.rate).half().numpy().tobytes())
    return [{"frames": b"".join(pieces)}]


def _estimate_bytes(clips: list[Clip]) -> list[float]:
    return [clip.samples / HOP * 2 * _FRAME_SIZE for clip in clips]


class FrameCache:
    """The frames of these items. Each is analysed once, and again only if its audio or the sample rate changes."""

    def __init__(self, items: Sequence[Item], rate: int) -> None:
        recipe: Recipe[Clip] = Recipe(
            title="Analysing",
            settings=["speech units", VERSION, rate],
            columns={"frames": "large_binary"},
            make_rows=_analysed_rows,
            estimate_bytes=_estimate_bytes,
            parallel=True,
        )
        self.places: dict[str, tuple[datasets.Dataset, int]] = {}  # the table and the row, by `_key`
        for source in dict.fromkeys(item.source for item in items):
            members = [item for item in items if item.source == source]
            entries = [Entry(item.parts["audio"], item.parts["audio"].origin, _key(item)) for item in members]
            for entry, (table, rows) in zip(entries, fetch(recipe, source, entries), strict=True):
                self.places[entry.version] = table, rows[0]
        self.silence = analyse(np.zeros(PitchedUnits.unit_samples, np.float32), rate)[0].numpy()  # one frame of it

    def __getitem__(self, item: Item) -> np.ndarray:
        """All of an item's frames (T, P + 2), as a read-only view of the cache."""
        table, row = self.places[_key(item)]
        return np.frombuffer(table.data.column("frames")[row].as_buffer(), np.float16).reshape(-1, _FRAME_SIZE)

    def read(self, item: Item, start: int, count: int) -> np.ndarray:
        """`count` frames from the frame `start` on, in float32, with silence past the item's end."""
        frames = self[item][start : start + count].astype(np.float32)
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
