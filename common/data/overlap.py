"""Noticing validation audio that is also training audio."""

import bisect
from collections import defaultdict

import numpy as np

from .cache import Clip
from .items import SLACK_SECONDS
from .recordings import Item

_FRAME_SECONDS = 0.02
_COMPARED_SECONDS = 10  # from the start of each recording
_MIN_FRAMES = 50  # shorter envelopes could be alike by chance
_MIN_CORRELATION = 0.95
_NEIGHBOURS = 3  # how many training items on each side of a validation item, in the order of names, are compared


def _main_clip(item: Item[Clip]) -> Clip:
    """The part that identifies an item: its clean speech, or else its loudest part."""
    return item.parts.get("clean") or max(item.parts.values(), key=lambda clip: clip.std)


def _share_samples(first: Clip, second: Clip) -> bool:
    """Whether two excerpts of the same recording overlap."""
    return max(first.offset, second.offset) < min(first.offset + first.samples, second.offset + second.samples)


def _is_same_take(first: Clip, second: Clip) -> bool:
    """Whether two clips have the same length and RMS envelope, as two microphones or two encodings of one take do."""
    frame = round(_FRAME_SECONDS * first.rate)
    frames = min(first.samples, second.samples, _COMPARED_SECONDS * first.rate) // frame
    if first.digest == second.digest or abs(first.seconds - second.seconds) > SLACK_SECONDS or frames < _MIN_FRAMES:
        return False
    envelopes = [clip.read(0, frames * frame)[0].reshape(frames, frame).std(1) for clip in (first, second)]
    varies = all(envelope.std() > 0.2 * envelope.mean() for envelope in envelopes)
    return varies and np.corrcoef(envelopes)[0, 1] > _MIN_CORRELATION


def repeated_in_training(valid: list[Item[Clip]], train: list[Item[Clip]]) -> list[tuple[Clip, Clip]]:
    """Pairs of a validation clip and a training clip that are the same audio.

    Identical samples are found anywhere. Another recording of the same take is found if it has a neighbouring name.
    """
    by_digest = defaultdict(list)
    for clip in map(_main_clip, train):
        by_digest[clip.digest].append(clip)
    by_name = sorted(train, key=lambda item: item.name)

    pairs = []
    for item in valid:
        clip = _main_clip(item)
        position = bisect.bisect(by_name, item.name, key=lambda other: other.name)
        neighbours = map(_main_clip, by_name[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS])
        twins = [other for other in by_digest[clip.digest] if _share_samples(clip, other)]
        twins = twins or [other for other in neighbours if _is_same_take(clip, other)]
        if twins:
            pairs.append((clip, twins[0]))
    return pairs
