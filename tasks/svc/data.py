"""Singing as training data: recordings cut into phrases, and each phrase's features in a memory-mapped cache.

Axes: T samples, N frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy

from common import data
from common.data import Clip, Item
from common.data.store import Entry, Recipe, fetch
from models.analysis import analyse
from models.singer import SingerConfig
from models.voices import VoiceConfig
from tasks.svc.features import (
    FeatureExtractors,
    Tracks,
    extract_content,
    extract_f0_and_loudness,
    frame_rms,
    normalising_gain,
    with_gain,
)
from tasks.svc.strangers import stranger_content

if TYPE_CHECKING:
    import datasets

HOP = 512  # samples between the loudness frames by which recordings are cut into phrases
MAX_PHRASE_SECONDS = 10.0  # a longer recording is cut into phrases of at most this length
MIN_PHRASE_SECONDS = 4.0  # a cut within continuous singing leaves at least this much on each side
MARGIN_SECONDS = 0.3  # silence that is kept before and after a phrase
SILENCE_SHARE = 0.01  # a frame is silent below this fraction of the RMS of the recording's loudest frame (-40 dB)
MIN_GAP_SECONDS = 0.07  # between a singer's stored frames; closer ones can be chained back into phrases by likeness

VERSION = 1  # part of the cache's key: raise it when the extraction of features changes
TRACKS = ("f0", "voicing", "loudness")  # the rows of the cache's "tracks" column, in order
SPECTRA = {"spectra": "large_binary"}  # a further column, for models that learn envelopes or from strangers
FEATURES = {"tracks": "large_binary", "content": "large_binary"}  # the cache's columns and their Arrow types
_MAX_CONTENT = 6e4  # content features are clipped to this, just inside the range of float16


def split_on_silence(item: Item) -> list[Item]:
    """Cuts a long recording into phrases, and leaves out all but the margins of its silences."""
    clip = item.parts["audio"]
    if clip.seconds <= MAX_PHRASE_SECONDS:
        return [item]
    max_frames = round(MAX_PHRASE_SECONDS * clip.rate / HOP)
    min_frames = round(MIN_PHRASE_SECONDS * clip.rate / HOP)
    margin_frames = round(MARGIN_SECONDS * clip.rate / HOP)

    rms = frame_rms(clip.sound().blocks(), HOP)
    smoothed_rms = scipy.ndimage.uniform_filter1d(rms, 7)
    phrases = []
    for region in _non_silent_regions(rms, margin_frames):
        for start, end in _cut_at_quietest(region, smoothed_rms, min_frames, max_frames):
            phrase = data.part(item, start * HOP, (end - start) * HOP)
            phrases.append(replace(phrase, name=f"{item.name} at {start * HOP / clip.rate:.1f} s"))
    return phrases


def _non_silent_regions(rms: np.ndarray, margin_frames: int) -> list[slice]:
    """The runs of frames that are not silent, each widened by a margin. Runs that then touch are merged."""
    is_active = rms >= SILENCE_SHARE * rms.max()
    is_kept = scipy.ndimage.maximum_filter1d(is_active, 2 * margin_frames + 1)
    labels, _ = scipy.ndimage.label(is_kept)
    return [slices[0] for slices in scipy.ndimage.find_objects(labels)]


def _cut_at_quietest(region: slice, rms: np.ndarray, min_frames: int, max_frames: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end frames of pieces that cover `region`, each cut at the quietest frame allowed."""
    start = region.start
    while region.stop - start > max_frames:
        earliest = start + min_frames
        latest = min(start + max_frames, region.stop - min_frames)
        end = earliest + int(rms[earliest:latest].argmin())
        yield start, end
        start = end
    yield start, region.stop


def read_normalised(clip: Clip, start: int = 0, samples: int | None = None) -> np.ndarray:
    """Reads part of a phrase as (T,), with the gain that normalises the whole recording that it was cut from."""
    return clip.read(start, samples)[0] * np.float32(normalising_gain(clip.std, clip.peak))


@dataclass
class CachedFeatures:
    """One phrase's features, read from the memory-mapped cache without copying."""

    table: "datasets.Dataset"  # the shard of the cache that holds it
    row: int  # this phrase's row in it
    views: int  # number of versions of the content features: the original, each perturbed speed and each stranger

    def cell(self, name: str, kind: type) -> np.ndarray:
        """This phrase's bytes in the column `name`, as a flat, read-only array of dtype `kind`."""
        return np.frombuffer(self.table.data.column(name)[self.row].as_buffer(), kind)

    @property
    def tracks(self) -> Tracks:
        """F0, voicing and loudness, each (N,)."""
        rows = self.cell("tracks", np.float32).reshape(len(TRACKS), -1)
        return dict(zip(TRACKS, rows, strict=True))

    @property
    def content(self) -> np.ndarray:
        """Content features (views, N, width) in float16: as recorded, then at other speeds, then by strangers."""
        frames = len(self.tracks["f0"])
        return self.cell("content", np.float16).reshape(self.views, frames, -1)

    @property
    def spectra(self) -> np.ndarray:
        """The spectral envelope and its aperiodicity, (2, N, points) in float16."""
        frames = len(self.tracks["f0"])
        return self.cell("spectra", np.float16).reshape(2, frames, -1)


def feature_key(item: Item) -> str:
    """Identifies a phrase by its recording's audio and its place in it, whatever the file is called."""
    clip = item.parts["audio"]
    return f"{clip.digest} {clip.offset} {clip.samples}"


def cache_features(
    items: list[Item],
    extractors: FeatureExtractors,
    config: VoiceConfig,
    hop: int,
    speeds: tuple[float, ...],
    strangers: int = 0,
) -> dict[str, CachedFeatures]:
    """Each phrase's features by its `feature_key`, with content as recorded, at all `speeds` and by `strangers`.

    A phrase is extracted once, and again only if its audio, the encoder or a setting changes.
    """
    views = 1 + len(speeds) + strangers
    points = SingerConfig.points if strangers else 0  # of the spectra, from which strangers are synthesised too
    if isinstance(config, SingerConfig):
        points = config.points

    def estimate_bytes(clips: list[Clip]) -> list[float]:
        frame_bytes = 2 * views * extractors.content.width + 4 * len(TRACKS) + 4 * points
        return [clip.samples / hop * frame_bytes for clip in clips]

    # An encoder in a local folder can change under the same name. For a Hub id, this list is empty.
    encoder_files = [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(config.content_model).glob("*"))]
    settings = [VERSION, config.sample_rate, hop, config.content_model, encoder_files, config.content_layer, speeds]
    if points:
        settings += [points, strangers, extractors.content.digest, str(extractors.content.dtype)]
    recipe: Recipe[Clip] = Recipe(
        title="Analysing",
        settings=settings,
        columns=FEATURES | SPECTRA if points else FEATURES,
        make_rows=lambda clip: [_extract_row(clip, extractors, hop, speeds, strangers, points)],
        estimate_bytes=estimate_bytes,
    )
    cached = {}
    for source in dict.fromkeys(item.source for item in items):
        phrases = [item for item in items if item.source == source]
        entries = [Entry(item.parts["audio"], item.parts["audio"].origin, feature_key(item)) for item in phrases]
        for entry, (table, rows) in zip(entries, fetch(recipe, source, entries), strict=True):
            cached[entry.version] = CachedFeatures(table, rows[0], views)
    return cached


def _extract_row(
    clip: Clip, extractors: FeatureExtractors, hop: int, speeds: tuple[float, ...], strangers: int, points: int
) -> dict[str, bytes]:
    """Extracts one phrase's features, as the bytes that `CachedFeatures` reads. With 0 `points` it has no spectra."""
    normalised = with_gain(clip.sound(), normalising_gain(clip.std, clip.peak))
    tracks = extract_f0_and_loudness(normalised, hop, extractors)
    row = {"tracks": np.stack([tracks[name] for name in TRACKS])}  # (3, N)
    wave = read_normalised(clip)
    views = [extract_content(wave, clip.rate, hop, extractors, speed) for speed in (1, *speeds)]
    if points:
        spectra = np.stack(analyse(wave, tracks["f0"], tracks["voicing"], clip.rate, hop, points))
        row["spectra"] = spectra.astype(np.float16)
        rng = np.random.default_rng([*clip.digest.encode(), clip.offset])  # a phrase always gets the same strangers
        views += [stranger_content(tracks, spectra, clip.rate, hop, extractors, rng) for _ in range(strangers)]
    row["content"] = np.stack(views).clip(-_MAX_CONTENT, _MAX_CONTENT).astype(np.float16)  # (views, N, width)
    return {name: array.tobytes() for name, array in row.items()}


def sample_content_frames(cached: list[CachedFeatures], count: int, min_gap: int = 1) -> np.ndarray:
    """Picks unperturbed content frames (count, width), evenly spaced through the phrases, as a kNN-VC matching set.

    They lie at least `min_gap` frames apart. If too few do, the rest are means of two that sound alike.
    """
    lengths = np.array([len(phrase.tracks["f0"]) for phrase in cached])
    ends = np.cumsum(lengths)
    starts = ends - lengths
    picks = np.clip(ends[-1] // min_gap, 1, count)
    positions = np.arange(picks) * ends[-1] // picks  # frame numbers, with the phrases laid end to end
    phrase_indices = np.searchsorted(ends, positions, side="right")

    picked = []
    for index in np.unique(phrase_indices):
        frame_indices = positions[phrase_indices == index] - starts[index]
        picked.append(cached[index].content[0, frame_indices])
    frames = np.concatenate(picked)
    return frames if picks == count else _fill_with_means(frames.astype(np.float32), count).astype(frames.dtype)


def _fill_with_means(frames: np.ndarray, count: int) -> np.ndarray:
    """Extends frames (N, width) to `count`: each one itself, then its mean with its nearest neighbour, and so on."""
    standardised = (frames - frames.mean(0)) / (frames.std(0) + 1e-6)
    directions = standardised / (np.linalg.norm(standardised, axis=1, keepdims=True) + 1e-6)
    neighbours = np.argsort(-directions @ directions.T, kind="stable")  # (N, N), nearest first
    rank, index = np.divmod(np.arange(count), len(frames))
    return (frames[index] + frames[neighbours[index, rank % len(frames)]]) / 2
