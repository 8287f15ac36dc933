"""Singing as training data: recordings cut into phrases, and each phrase's features in the cache.

Axes: T samples, N frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import scipy
from accelerate import Accelerator

from common import checkpoint, data
from common.args import TrainArgs
from common.audio import Sound
from common.data import Arrays, Clip, Entry, Item
from common.errors import require
from models.analysis import analyse
from models.features import ContentEncoder
from models.voices import HOP, VoiceConfig
from tasks.svc.augment import perturbed_content
from tasks.svc.features import (
    Tracks,
    extract_content,
    extract_tracks,
    frame_phases,
    frame_rms,
    load_encoder,
    normalising_gain,
    require_same_encoder,
)

MAX_PHRASE_SECONDS = 10.0  # a longer recording is cut into phrases of at most this length
MIN_PHRASE_SECONDS = 4.0  # a cut within continuous singing leaves at least this much on each side
MARGIN_SECONDS = 0.3  # silence that is kept before and after a phrase
SILENCE_SHARE = 0.01  # a frame is silent below this fraction of the RMS of the recording's loudest frame (-40 dB)

VERSION = 1  # part of the cache's key: raise it when the extraction of features changes
_MAX_CONTENT = 6e4  # content features are clipped to this, just inside the range of float16
_NOISE_OFFSETS = 2**20  # places in the table at which an example's noise may begin
_COPY_POINTS = 128  # points in the envelopes from which perturbed copies are made, if the model reads none


def load_data(args: TrainArgs, accelerator: Accelerator) -> tuple[data.Data, ContentEncoder, VoiceConfig]:
    """The phrases, the speech encoder, and the model's config with the singers and the encoder filled in."""
    config = args.model
    known = config.singers if args.init_from else ()
    # The model sings only as its training singers, so no singer is held out whole.
    load = partial(
        data.load, args, "speech", config.sample_rate, new_groups=False, cut=split_on_silence, known_speakers=known
    )
    if args.dry_run:
        load()  # prints the singers and exits, before the encoder is fetched

    folder = Path(config.content_model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else config.content_model  # so that the model loads from anywhere
    encoder = load_encoder(config, name, accelerator.device, bf16=accelerator.mixed_precision == "bf16")
    if args.init_from:
        stored = checkpoint.read_config(args.init_from)["settings"]
        layer = stored["content_layer"]
        require(layer == config.content_layer, f"{args.init_from} has learned from --content_layer {layer}")
        require_same_encoder(encoder, replace(config, content_model=stored["content_model"]))
    if hasattr(config, "content_digest"):
        config = replace(config, content_digest=encoder.digest)

    phrases = load()
    singers = data.speaker_names(phrases, known, "singers")
    return phrases, encoder, replace(config, singers=singers, content_model=name, content_width=encoder.width)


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


@cache
def _noise_table(samples: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(samples + _NOISE_OFFSETS, np.float32)


def white_noise(samples: int, rng: np.random.Generator, is_new: bool) -> np.ndarray:
    """Gaussian noise (samples,): drawn from `rng`, or else a random part of a table, which takes no draw from it."""
    if is_new:
        return rng.standard_normal(samples, np.float32)
    start = rng.spawn(1)[0].integers(_NOISE_OFFSETS)
    return _noise_table(samples)[start : start + samples]


@dataclass
class Phrase:
    """One phrase's audio and features, which are read from the cache as they are needed."""

    clip: Clip
    entry: Entry
    copies: int  # number of versions of the content features: the original, one for each speed, and the strangers
    has_spectra: bool

    @cached_property
    def tracks(self) -> Tracks:
        return {name: self.entry.read(name) for name in ("f0", "voicing", "loudness")}

    @property
    def frames(self) -> int:
        return len(self.tracks["f0"])

    def content(self, copy: int, span: slice = slice(None)) -> np.ndarray:
        """Content features (N, width) in float16. Copy 0 is as recorded."""
        return self.entry.read("content", (int(copy), span))

    def spectra(self, span: slice = slice(None)) -> np.ndarray:
        """The spectral envelope and its aperiodicity, (2, N, points)."""
        return self.entry.read("spectra", (slice(None), span)).astype(np.float32)

    def crop(self, first: int, frames: int, rng: np.random.Generator) -> data.Example:
        """The waveform and the features of `frames` frames from `first` on, with a random copy of the content."""
        length = min(frames, self.frames - first)
        span = slice(first, first + length)
        index = np.arange(frames).clip(max=length - 1)  # the padding repeats the last frame
        mask = (np.arange(frames) < length).astype(np.float32)
        f0 = self.tracks["f0"][span][index]
        example = {
            "wave": read_normalised(self.clip, first * HOP, frames * HOP),
            "content": self.content(int(rng.integers(self.copies)), span)[index],
            "f0": f0,
            "voicing": self.tracks["voicing"][span][index] * mask,
            "loudness": self.tracks["loudness"][span][index] * mask,
            "phase": frame_phases(f0, rng.random(), HOP / self.clip.rate).astype(np.float32),
            "mask": mask,
        }
        if self.has_spectra:
            example["envelope"], example["aperiodicity"] = self.spectra(span)[:, index]
        return example


class FeatureCache:
    """Each item's `Phrase`, with content as recorded, at all `speeds`, and as sung by so many `strangers`.

    A phrase is extracted once, and again only if its audio, the encoder or a setting changes.
    """

    def __init__(
        self,
        items: list[Item],
        encoder: ContentEncoder,
        config: VoiceConfig,
        strangers: int,
        speeds: tuple[float, ...] = (),
    ) -> None:
        points = config.envelope_points or (_COPY_POINTS if strangers else 0)
        # An encoder in a local folder can change under the same name. For a Hub id, this list is empty.
        files = [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(config.content_model).glob("*"))]
        encoder_key = [config.content_model, files, config.content_layer, encoder.digest, str(encoder.dtype)]
        cache_key = [VERSION, config.sample_rate, encoder_key, speeds, strangers, points]
        clips = {clip.key: clip for clip in data.clips(items)}
        extract = partial(_extract, encoder=encoder, speeds=speeds, strangers=strangers, points=points)
        entries = data.cached("Analysing", cache_key, list(clips.items()), extract, parallel=False)
        self.phrases = {
            key: Phrase(clip, entry, copies=1 + len(speeds) + strangers, has_spectra=points > 0)
            for (key, clip), entry in zip(clips.items(), entries, strict=True)
        }

    def __getitem__(self, item: Item) -> Phrase:
        return self.phrases[item.parts["audio"].key]


def _extract(
    clip: Clip, encoder: ContentEncoder, speeds: tuple[float, ...], strangers: int, points: int
) -> tuple[Arrays, dict]:
    """The arrays that a `Phrase` reads. With 0 `points` it has no spectra."""
    wave = read_normalised(clip)
    arrays = extract_tracks(Sound.of(wave, clip.rate), HOP)
    copies = [extract_content(wave, clip.rate, HOP, encoder, speed) for speed in (1, *speeds)]
    if points:
        spectra = np.stack(analyse(wave, arrays["f0"], arrays["voicing"], clip.rate, HOP, points))
        arrays["spectra"] = spectra.astype(np.float16)
        rng = np.random.default_rng([*clip.digest.encode(), clip.offset])  # a phrase always gets the same strangers
        for _ in range(strangers):
            copies.append(perturbed_content(arrays["voicing"], spectra, clip.rate, HOP, encoder, rng))
    arrays["content"] = np.stack(copies).clip(-_MAX_CONTENT, _MAX_CONTENT).astype(np.float16)  # (copies, N, width)
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}, {}
