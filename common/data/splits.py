"""Holding out validation audio from a data set that declares none."""

from collections import Counter, defaultdict

import numpy as np

from .cache import Clip
from .items import clips, length, part
from .recordings import Item

MIN_COUNT_TO_HOLD_OUT = 8  # the fewest speakers, songs or files from which whole ones are held out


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


def _candidates(items: list[Item[Clip]], by_group: bool) -> list[list[int]]:
    """Lists the indices of items that can only be held out together: each group's, or each item's alone."""
    if not by_group:
        return [[index] for index in range(len(items))]
    indices_by_group = defaultdict(list)
    for index, item in enumerate(items):
        indices_by_group[item.group].append(index)
    return list(indices_by_group.values())


def _eligible_sources(items: list[Item[Clip]], candidates: list[list[int]]) -> set[str]:
    """The sources from which a whole group may be held out.

    A source with few speakers or songs would lose too much with one of them, so it is left whole if another has enough.
    """
    counts = Counter(items[indices[0]].source for indices in candidates)
    large_sources = {source for source, count in counts.items() if count >= MIN_COUNT_TO_HOLD_OUT}
    return large_sources or set(counts)


def _choose_held_out(items: list[Item[Clip]], share: float, by_group: bool) -> set[int]:
    """Picks random groups or items until they make up `share` of the audio, and returns the items' indices.

    The result is empty if there are too few to pick from.
    """
    candidates = _candidates(items, by_group)
    if len(candidates) < MIN_COUNT_TO_HOLD_OUT:
        return set()
    sizes = [sum(length(items[index]) for index in indices) for indices in candidates]
    target_samples = share * sum(sizes)
    max_samples = 2 * target_samples

    # The seed is fixed, so that runs with different --seed are validated on the same audio.
    order = np.random.default_rng(0).permutation(len(candidates)).tolist()
    # Oversized candidates move to the end, smallest first, in case nothing else fits. The rest tie, and stay shuffled.
    order.sort(key=lambda candidate: max(sizes[candidate], max_samples))

    eligible_sources = _eligible_sources(items, candidates)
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
