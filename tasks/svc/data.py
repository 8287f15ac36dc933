"""Singing as training data: recordings cut into phrases, and each phrase's features in the cache.

Axes: T samples, N frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import scipy

from common import data
from common.data import Arrays, Clip, Entry, Item, cached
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

HOP = 512  # samples between the loudness frames by which recordings are cut into phrases
MAX_PHRASE_SECONDS = 10.0  # a longer recording is cut into phrases of at most this length
MIN_PHRASE_SECONDS = 4.0  # a cut within continuous singing leaves at least this much on each side
MARGIN_SECONDS = 0.3  # silence that is kept before and after a phrase
SILENCE_SHARE = 0.01  # a frame is silent below this fraction of the RMS of the recording's loudest frame (-40 dB)
MIN_GAP_SECONDS = 0.07  # between a singer's stored frames; closer ones can be chained back into phrases by likeness

VERSION = 1  # part of the cache's key: raise it when the extraction of features changes
TRACKS = ("f0", "voicing", "loudness")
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
    """One phrase's features, which are read from the cache as they are needed."""

    entry: Entry
    views: int  # number of versions of the content features: the original, each perturbed speed and each stranger

    @cached_property
    def tracks(self) -> Tracks:
        """F0, voicing and loudness, each (N,)."""
        return {name: self.entry.read(name) for name in TRACKS}

    def content(self, view: int, frames: slice = slice(None)) -> np.ndarray:
        """Content features (N, width) in float16. View 0 is as recorded, then come other speeds, then strangers."""
        return self.entry.read("content", (int(view), frames))

    def spectra(self, frames: slice = slice(None)) -> np.ndarray:
        """The spectral envelope and its aperiodicity, (2, N, points) in float16."""
        return self.entry.read("spectra", (slice(None), frames))


def feature_key(item: Item) -> tuple:
    return item.parts["audio"].key


def cache_features(
    items: list[Item],
    extractors: FeatureExtractors,
    config: VoiceConfig,
    hop: int,
    speeds: tuple[float, ...],
    strangers: int = 0,
) -> dict[tuple, CachedFeatures]:
    """Each phrase's features by its `feature_key`, with content as recorded, at all `speeds` and by `strangers`.

    A phrase is extracted once, and again only if its audio, the encoder or a setting changes.
    """
    views = 1 + len(speeds) + strangers
    points = SingerConfig.points if strangers else 0  # of the spectra, from which strangers are synthesised too
    if isinstance(config, SingerConfig):
        points = config.points

    # An encoder in a local folder can change under the same name. For a Hub id, this list is empty.
    encoder_files = [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(config.content_model).glob("*"))]
    settings = [VERSION, config.sample_rate, hop, config.content_model, encoder_files, config.content_layer, speeds]
    if points:
        settings += [points, strangers, extractors.content.digest, str(extractors.content.dtype)]
    inputs = {feature_key(item): item.parts["audio"] for item in items}
    extract = partial(_extract, extractors=extractors, hop=hop, speeds=speeds, strangers=strangers, points=points)
    entries = cached("Analysing", settings, list(inputs.items()), extract, parallel=False)
    return {key: CachedFeatures(entry, views) for key, entry in zip(inputs, entries, strict=True)}


def _extract(
    clip: Clip, extractors: FeatureExtractors, hop: int, speeds: tuple[float, ...], strangers: int, points: int
) -> tuple[Arrays, dict]:
    """Extracts one phrase's features, as the arrays that `CachedFeatures` reads. With 0 `points` it has no spectra."""
    normalised = with_gain(clip.sound(), normalising_gain(clip.std, clip.peak))
    tracks = extract_f0_and_loudness(normalised, hop, extractors)
    arrays = dict(tracks)
    wave = read_normalised(clip)
    views = [extract_content(wave, clip.rate, hop, extractors, speed) for speed in (1, *speeds)]
    if points:
        spectra = np.stack(analyse(wave, tracks["f0"], tracks["voicing"], clip.rate, hop, points))
        arrays["spectra"] = spectra.astype(np.float16)
        rng = np.random.default_rng([*clip.digest.encode(), clip.offset])  # a phrase always gets the same strangers
        views += [stranger_content(tracks, spectra, clip.rate, hop, extractors, rng) for _ in range(strangers)]
    arrays["content"] = np.stack(views).clip(-_MAX_CONTENT, _MAX_CONTENT).astype(np.float16)  # (views, N, width)
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}, {}


def sample_content_frames(phrases: list[CachedFeatures], count: int, min_gap: int = 1) -> np.ndarray:
    """Picks unperturbed content frames (count, width), evenly spaced through the phrases, as a kNN-VC matching set.

    They lie at least `min_gap` frames apart. If too few do, the rest are means of two that sound alike.
    """
    lengths = np.array([len(phrase.tracks["f0"]) for phrase in phrases])
    ends = np.cumsum(lengths)
    starts = ends - lengths
    picks = np.clip(ends[-1] // min_gap, 1, count)
    positions = np.arange(picks) * ends[-1] // picks  # frame numbers, with the phrases laid end to end
    phrase_indices = np.searchsorted(ends, positions, side="right")

    picked = []
    for index in np.unique(phrase_indices):
        frame_indices = positions[phrase_indices == index] - starts[index]
        picked.append(phrases[index].content(0)[frame_indices])
    frames = np.concatenate(picked)
    return frames if picks == count else _fill_with_means(frames.astype(np.float32), count).astype(frames.dtype)


def _fill_with_means(frames: np.ndarray, count: int) -> np.ndarray:
    """Extends frames (N, width) to `count`: each one itself, then its mean with its nearest neighbour, and so on."""
    standardised = (frames - frames.mean(0)) / (frames.std(0) + 1e-6)
    directions = standardised / (np.linalg.norm(standardised, axis=1, keepdims=True) + 1e-6)
    neighbours = np.argsort(-directions @ directions.T, kind="stable")  # (N, N), nearest first
    rank, index = np.divmod(np.arange(count), len(frames))
    return (frames[index] + frames[neighbours[index, rank % len(frames)]]) / 2
