"""Singing as training data: takes cut into phrases, and each phrase's frames in a memory-mapped cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from common import data
from common.data import Clip, Item
from common.data.cache import cached_table
from common.errors import progress
from tasks.svc.features import (
    FeatureExtractors,
    Tracks,
    extract_content,
    extract_f0_and_loudness,
    frame_rms,
    normalising_gain,
    with_gain,
)

if TYPE_CHECKING:
    import datasets
VERSION = 1
HOP = 512  # of the loudness that takes are cut by
MAX_PHRASE_SECONDS, MIN_PHRASE_SECONDS, MARGIN_SECONDS = 10.0, 4.0, 0.3  # seconds
SILENCE_SHARE = 0.01  # of a take's loudest frame
TRACKS = ("f0", "voicing", "loudness")
FEATURES = {"tracks": "large_binary", "content": "large_binary"}


def split_on_silence(item: Item) -> list[Item]:
    """Cuts a long take at its quietest moments, and leaves out all but the margins of its silences."""
    clip = item.parts["audio"]
    if clip.seconds <= MAX_PHRASE_SECONDS:
        return [item]
    level = frame_rms(clip.sound().blocks(), HOP)
    longest, shortest, margin = (
        round(seconds * clip.rate / HOP) for seconds in (MAX_PHRASE_SECONDS, MIN_PHRASE_SECONDS, MARGIN_SECONDS)
    )
    wanted = scipy.ndimage.maximum_filter1d(level >= SILENCE_SHARE * level.max(), 2 * margin + 1)
    smooth, found = scipy.ndimage.uniform_filter1d(level, 7), []
    for (span,) in scipy.ndimage.find_objects(scipy.ndimage.label(wanted)[0]):
        start = span.start
        while start < span.stop:
            choices = smooth[start + shortest : min(start + longest, span.stop - shortest)]
            end = span.stop if span.stop - start <= longest else start + shortest + int(choices.argmin())
            piece = data.part(item, start * HOP, (end - start) * HOP)
            found.append(replace(piece, name=f"{item.name} at {start * HOP / clip.rate:.1f} s"))
            start = end
    return found


def read_normalised(clip: Clip, start: int = 0, samples: int | None = None) -> np.ndarray:
    """A stretch of a phrase, at the level at which a model hears its whole take."""
    return clip.read(start, samples)[0] * np.float32(normalising_gain(clip.std, clip.peak))


@dataclass
class CachedFeatures:
    """A cached phrase. `content` is (views, frames, width): as sung, and then at each other speed."""

    table: "datasets.Dataset"
    row: int
    views: int

    def cell(self, name: str, kind: type) -> np.ndarray:
        return np.frombuffer(self.table.data.column(name)[self.row].as_buffer(), kind)

    @property
    def tracks(self) -> Tracks:
        return dict(zip(TRACKS, self.cell("tracks", np.float32).reshape(len(TRACKS), -1), strict=True))

    @property
    def content(self) -> np.ndarray:
        return self.cell("content", np.float16).reshape(self.views, len(self.tracks["f0"]), -1)


def feature_key(item: Item) -> str:
    clip = item.parts["audio"]
    return f"{clip.digest} {clip.offset} {clip.samples}"


def cache_features(
    items: list[Item], extractors: FeatureExtractors, config: Any, hop: int, speeds: tuple[float, ...]
) -> dict[str, CachedFeatures]:
    """The frames of each item, by its `key`. They are extracted once, and again if the audio or the encoder changes."""

    def rows() -> Iterator[dict[str, bytes]]:
        with progress(desc="Extracting", total=sum(map(data.length, items)), unit_scale=True, leave=False) as bar:
            for clip in data.clips(items):
                tracks = extract_f0_and_loudness(
                    with_gain(clip.sound(), normalising_gain(clip.std, clip.peak)), hop, extractors
                )
                views = [
                    extract_content(read_normalised(clip), clip.rate, hop, extractors, speed) for speed in (1, *speeds)
                ]
                content = np.stack(views).clip(-6e4, 6e4).astype(np.float16)
                yield {"tracks": np.stack([tracks[name] for name in TRACKS]).tobytes(), "content": content.tobytes()}
                bar.update(clip.samples)

    files = [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(config.content_model).glob("*"))]
    settings = [VERSION, config.sample_rate, hop, config.content_model, files, config.content_layer, speeds]
    table = cached_table(rows, FEATURES, [*settings, *map(feature_key, items)], rows_at_once=16)
    return {feature_key(item): CachedFeatures(table, row, 1 + len(speeds)) for row, item in enumerate(items)}


def sample_content_frames(cached: list[CachedFeatures], count: int) -> np.ndarray:
    """(count, width): frames of the content as sung, evenly spaced through all the phrases."""
    ends = np.cumsum([len(frames.tracks["f0"]) for frames in cached])
    places = np.arange(count) * ends[-1] // count
    owners = np.searchsorted(ends, places, side="right")
    return np.concatenate([cached[i].content[0, places[owners == i] - ends[i]] for i in np.unique(owners)])
