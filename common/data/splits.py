"""Holding out validation audio from a data set that declares none, and keeping its copies out of training."""

import bisect
from collections import Counter, defaultdict

import numpy as np
import scipy

from .cache import Clip
from .items import SLACK_SECONDS, clips, length, part
from .recordings import Item

MIN_COUNT_TO_HOLD_OUT = 8  # the fewest speakers, songs or files from which whole ones are held out
_FRAME_SECONDS = 0.02
_COMPARED_SECONDS = 10  # from the start of each recording
_MIN_FRAMES = 50  # shorter envelopes could be alike by chance
_MIN_CORRELATION = 0.95  # of the envelopes
_MIN_WAVE_CORRELATION = 0.5  # of the waveforms, at their best delay
_NEIGHBOURS = 3  # how many training items on each side of a held-out item, in the order of names, are compared


def hold_out(items: list[Item[Clip]], share: float, new_groups: bool) -> tuple[list[Item[Clip]], list[Item[Clip]]]:
    """Splits items into training and validation items, with about `share` of the audio in the second.

    It holds out whole groups (speakers or songs) if `new_groups` is set and there are enough of them. Otherwise it
    holds out whole items, and failing that the end of each item.
    """
    groups = {item.group for item in items}
    by_group = new_groups and len(groups) >= MIN_COUNT_TO_HOLD_OUT
    held_out = _choose_held_out(items, share, by_group)
    if not held_out:
        return _hold_out_ends(items, share)
    train = [item for index, item in enumerate(items) if index not in held_out]
    valid = [item for index, item in enumerate(items) if index in held_out]
    return train, valid


def _choose_held_out(items: list[Item[Clip]], share: float, by_group: bool) -> set[int]:
    """Picks random groups or items until they make up `share` of the audio, and returns the items' indices.

    The result is empty if there are too few to pick from.
    """
    together = defaultdict(list)  # the indices of items that can only be held out together
    for index, item in enumerate(items):
        together[item.group if by_group else index].append(index)
    candidates = list(together.values())
    if len(candidates) < MIN_COUNT_TO_HOLD_OUT:
        return set()
    sizes = [sum(length(items[index]) for index in indices) for indices in candidates]
    target_samples = share * sum(sizes)
    max_samples = 2 * target_samples

    # The seed is fixed, so that runs with different --seed are validated on the same audio.
    order = np.random.default_rng(0).permutation(len(candidates)).tolist()
    # Oversized candidates move to the end, smallest first, in case nothing else fits. The rest tie, and stay shuffled.
    order.sort(key=lambda candidate: max(sizes[candidate], max_samples))

    # A source with few speakers or songs would lose too much with one, so it is left whole if another has enough.
    counts = Counter(items[indices[0]].source for indices in candidates)
    eligible_sources = {source for source, count in counts.items() if count >= MIN_COUNT_TO_HOLD_OUT} or set(counts)
    items_left = Counter(item.group for item in items)
    held_out: set[int] = set()
    held_samples = 0
    for candidate in order:
        if held_samples >= target_samples:
            break
        indices = candidates[candidate]
        first_item = items[indices[0]]
        if by_group and first_item.source not in eligible_sources:
            continue
        if not by_group and items_left[first_item.group] <= 1:  # each speaker keeps a file to train on
            continue
        if held_out and held_samples + sizes[candidate] > max_samples:  # only the first pick may be oversized
            continue
        held_out.update(indices)
        held_samples += sizes[candidate]
        items_left[first_item.group] -= len(indices)
    return held_out


def _hold_out_ends(items: list[Item[Clip]], share: float) -> tuple[list[Item[Clip]], list[Item[Clip]]]:
    """Splits the last `share` off each item for validation, unless that would take over a third of it."""
    train = []
    valid = []
    for item in items:
        samples = length(item)
        one_second = clips([item])[0].rate
        tail = max(round(share * samples), one_second)  # anything shorter could not be scored
        if share and samples >= 3 * tail:
            train.append(part(item, 0, samples - tail))
            valid.append(part(item, samples - tail, tail))
        else:
            train.append(item)
    return train, valid


def _main_clip(item: Item[Clip]) -> Clip:
    """The part that identifies an item: its clean speech, or else its loudest part."""
    return item.parts.get("clean") or max(item.parts.values(), key=lambda clip: clip.std)


def _share_samples(first: Clip, second: Clip) -> bool:
    """Whether two excerpts of the same recording overlap."""
    return max(first.offset, second.offset) < min(first.offset + first.samples, second.offset + second.samples)


def _is_same_take(first: Clip, second: Clip) -> bool:
    """Whether two clips have the same length, envelope and waveform, as two microphones or encodings of a take do."""
    frame = round(_FRAME_SECONDS * first.rate)
    frames = min(first.samples, second.samples, _COMPARED_SECONDS * first.rate) // frame
    if first.digest == second.digest or abs(first.seconds - second.seconds) > SLACK_SECONDS or frames < _MIN_FRAMES:
        return False
    waves = [clip.read(0, frames * frame)[0] for clip in (first, second)]
    envelopes = [wave.reshape(frames, frame).std(1) for wave in waves]
    varies = all(envelope.std() > 0.2 * envelope.mean() for envelope in envelopes)
    if not varies or np.corrcoef(envelopes)[0, 1] < _MIN_CORRELATION:
        return False
    peak = np.abs(scipy.signal.correlate(*waves)).max()
    return peak > _MIN_WAVE_CORRELATION * np.linalg.norm(waves[0]) * np.linalg.norm(waves[1])


def without_held_out(train: list[Item[Clip]], held_out: list[Item[Clip]]) -> list[Item[Clip]]:
    """The training items that share no audio with the held-out ones.

    Identical samples are found anywhere. Another recording of the same take is found if it has a neighbouring name.
    """
    by_digest = defaultdict(list)
    for clip in clips(held_out):
        if clip.std > 0:  # any two songs may have the same silent stem
            by_digest[clip.digest].append(clip)
    repeated = set()
    for item in train:
        if any(_share_samples(clip, other) for clip in clips([item]) for other in by_digest.get(clip.digest, [])):
            repeated.add(id(item))

    by_name = sorted(train, key=lambda item: item.name)
    for item in held_out:
        position = bisect.bisect(by_name, item.name, key=lambda other: other.name)
        neighbours = by_name[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
        repeated |= {id(other) for other in neighbours if _is_same_take(_main_clip(item), _main_clip(other))}
    return [item for item in train if id(item) not in repeated]
