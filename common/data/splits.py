"""Holding out validation audio from a data set that declares none."""

from collections import Counter, defaultdict

import numpy as np

from .items import clips, length, part
from .sources import Item

MIN_COUNT_TO_HOLD_OUT = 8  # speakers, songs or files, to spare whole ones for validation


def hold_out(items: list[Item], share: float, new_groups: bool) -> tuple[list[Item], list[Item]]:
    """Splits off about `share` of the audio: whole groups, else whole items, else the end of each item.

    The seed is fixed, so that runs with different --seed are validated on the same audio.
    """
    counts = Counter(item.group for item in items)
    by_group = new_groups and len(counts) >= MIN_COUNT_TO_HOLD_OUT
    units = defaultdict(list)
    for index, item in enumerate(items):
        units[item.group if by_group else index].append(index)
    sizes = {key: sum(length(items[index]) for index in members) for key, members in units.items()}
    wanted, taken = share * sum(sizes.values()), 0
    held: set[int] = set()
    in_source = Counter(items[members[0]].source for members in units.values())
    # A source with few speakers or songs would lose too much with one of them, so it is spared if another can give.
    givers = {source for source, count in in_source.items() if count >= MIN_COUNT_TO_HOLD_OUT} or set(in_source)
    listed = list(units.items())
    shuffled = [listed[index] for index in np.random.default_rng(0).permutation(len(units))]
    # Units that would take too much of the data come last, smallest first, in case nothing else fits.
    for key, members in sorted(shuffled, key=lambda unit: max(sizes[unit[0]], 2 * wanted)):
        group = items[members[0]].group
        spare = items[members[0]].source in givers if by_group else counts[group] > 1  # each speaker keeps a file
        if (
            len(units) >= MIN_COUNT_TO_HOLD_OUT
            and spare
            and taken < wanted
            and (not held or taken + sizes[key] <= 2 * wanted)
        ):
            held.update(members)
            taken += sizes[key]
            counts[group] -= len(members)
    if held:
        return [item for index, item in enumerate(items) if index not in held], [items[i] for i in sorted(held)]
    train, valid = [], []
    for item in items:
        tail = max(round(share * length(item)), clips([item])[0].rate)  # a second at least, so that it can be scored
        if share and length(item) >= 3 * tail:
            valid.append(part(item, length(item) - tail, tail))
            item = part(item, 0, length(item) - tail)
        train.append(item)
    return train, valid
