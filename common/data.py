"""From sources to cached training and validation items."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from accelerate import PartialState

from .cache import VERSION, Clip, cache, table_of
from .errors import progress, require
from .flags import TrainArgs
from .sources import Item, Layout, Split, find

ENOUGH = 8  # speakers, songs or files, to spare whole ones for validation
Check = Callable[[Item], str | None]  # gives the reason to skip a cached item


@dataclass
class Data:
    train: list[Item]
    valid: list[Item]
    summary: str
    extra: list[Item] = field(default_factory=list)  # trained on too, such as noise

    def identity(self) -> dict[str, str]:
        """Depends on the decoded audio alone, so a data set may move or change container between resumes."""
        identity = {}
        for name, items in (("training audio", self.train + self.extra), ("validation audio", self.valid)):
            content = repr([(clip.digest, clip.offset, clip.samples) for clip in clips(items)])
            identity[name] = f"{len(items)} items, digest {hashlib.sha256(content.encode()).hexdigest()[:8]}"
        return identity


def voices_of(audio: Data, known: Sequence[str], kind: str) -> tuple[str, ...]:
    """The `known` speakers or singers, and then those that the training audio adds."""
    names = (*known, *sorted({item.group for item in audio.train} - set(known)))
    strangers = sorted({item.group for item in audio.valid} - set(names))
    require(not strangers, f"the model knows only training {kind}, so it cannot validate on {', '.join(strangers)}")
    return names


def clips(items: Iterable[Item]) -> list[Clip]:
    return [clip for item in items for clip in item.parts.values()]


def length(item: Item) -> int:
    return min(clip.samples for clip in item.parts.values())


def part(item: Item, start: int, samples: int) -> Item:
    return replace(item, parts={role: clip.part(start, samples) for role, clip in item.parts.items()})


def audible(item: Item) -> str | None:
    return None if any(clip.std > 0 for clip in item.parts.values()) else "it is digital silence"


def verdicts(items: list[Item], check: Check) -> list[str | None]:
    """Why each item is unusable, if it is. A check may listen to every item, so its answers are cached too."""
    from datasets.fingerprint import Hasher

    def rows() -> Iterator[dict[str, str | None]]:
        yield from ({"why": audible(item) or check(item)} for item in progress(items, "Checking", leave=False, delay=2))

    heard = [[(role, x.digest, x.native_rate, x.rate, x.channels) for role, x in item.parts.items()] for item in items]
    key = [VERSION, Hasher.hash(check), heard]
    return table_of(rows, {"why": "string"}, key).to_dict()["why"] if items else []


def decode(items: list[Item], title: str, rate: int, channels: int = 1, check: Check = audible) -> list[Item]:
    """Caches the items, leaves out unusable ones, and prints one summary."""
    decoded, skipped = [], []
    for source in dict.fromkeys(item.source for item in items):  # a table each, so that runs can share them
        members = [item for item in items if item.source == source]
        results = iter(cache([recording for item in members for recording in item.parts.values()], rate, channels))
        for item in members:
            cached = replace(item, parts={role: next(results) for role in item.parts})
            problems = [
                f"{item.parts[role].label}: {why}" for role, why in cached.parts.items() if isinstance(why, str)
            ]
            skipped += problems
            decoded += [] if problems else [cached]
    judged = list(zip(decoded, verdicts(decoded, check), strict=True))
    usable = [item for item, why in judged if not why]
    skipped += [f"{clips([item])[0].label}: {why}" for item, why in judged if why]
    rates = ", ".join(map(str, sorted({clip.native_rate for clip in clips(usable)})))
    groups, kind = (
        len({item.group for item in usable}),
        "speakers" if items[0].parts.keys() & {"audio", "clean"} else "songs",
    )
    summary = [f"{title}: {size(usable, rate)}, {f'{groups} {kind}, ' * (groups > 1)}at {rates or 0} Hz"]
    PartialState().print("\n  skipped ".join(summary + skipped))
    require(usable, f"{title}: no usable audio is left in {', '.join(dict.fromkeys(i.source for i in items))}")
    return usable


def size(items: list[Item], rate: int) -> str:
    minutes = sum(map(length, items)) / rate / 60
    return f"{len({clip.label for clip in clips(items)})} files, " + (
        f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
    )


def hold_out(items: list[Item], share: float, new_groups: bool) -> tuple[list[Item], list[Item]]:
    """Splits off about `share` of the audio: whole groups, else whole items, else the end of each item.

    The seed is fixed, so that runs with different --seed are validated on the same audio.
    """
    counts = Counter(item.group for item in items)
    by_group = new_groups and len(counts) >= ENOUGH
    units = defaultdict(list)
    for index, item in enumerate(items):
        units[item.group if by_group else index].append(index)
    sizes = {key: sum(length(items[index]) for index in members) for key, members in units.items()}
    wanted, taken = share * sum(sizes.values()), 0
    held: set[int] = set()
    in_source = Counter(items[members[0]].source for members in units.values())
    # A source with few speakers or songs would lose too much with one of them, so it is spared if another can give.
    givers = {source for source, count in in_source.items() if count >= ENOUGH} or set(in_source)
    listed = list(units.items())
    shuffled = [listed[index] for index in np.random.default_rng(0).permutation(len(units))]
    # Units that would take too much of the data come last, smallest first, in case nothing else fits.
    for key, members in sorted(shuffled, key=lambda unit: max(sizes[unit[0]], 2 * wanted)):
        group = items[members[0]].group
        spare = items[members[0]].source in givers if by_group else counts[group] > 1  # each speaker keeps a file
        if len(units) >= ENOUGH and spare and taken < wanted and (not held or taken + sizes[key] <= 2 * wanted):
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


def load(
    args: TrainArgs,
    layout: Layout,
    rate: int,
    channels: int = 1,
    *,
    new_groups: bool = True,
    prepare: Callable[[list[Item]], object] = lambda items: None,
    check: Check = audible,
    join: bool = False,
    cut: Callable[[Item], list[Item]] = lambda item: [item],
) -> Data:
    """Reads --dataset and --valid_dataset. `prepare` sees the items before any decoding, `check` each after it.

    `new_groups` says that the model must work for speakers or songs that it was not trained on.
    `join` trains on the validation audio too. `cut` turns each item into pieces before any are held out.
    """
    wanted: dict[Split, list[str]] = {"train": args.dataset, "valid": args.valid_dataset}
    found = {split: find(sources, layout, args, split) for split, sources in wanted.items()}
    prepare(found["train"] + found["valid"])
    items = [piece for item in decode(found["train"], "Data", rate, channels, check) for piece in cut(item)]
    train, valid = ([item for item in items if (item.split == "valid") == held] for held in (False, True))
    if args.valid_dataset:
        whole = decode(found["valid"], "Validation data", rate, channels, check)
        valid = [piece for item in whole for piece in cut(item)]
    elif not valid:
        train, valid = hold_out(train, args.valid_share, new_groups)
    if join:
        train = items + valid * bool(args.valid_dataset)
    require(train, "nothing is left to train on: --dataset holds only validation audio")
    summary = f"Training on {size(train, rate)}; validating on "
    summary += size(valid, rate) if valid else "the training audio, because nothing could be held out"
    if join:
        summary += " of it"
    if "demo" in args.dataset:
        summary += ". The demo audio is synthetic"
    PartialState().print(summary + ".")
    valid = valid or train
    spread = np.linspace(0, len(valid) - 1, min(len(valid), args.max_eval_files)).round().astype(int)
    return Data(train, [valid[index] for index in spread], summary + ".")


def heads(items: list[Item], seconds: float) -> list[Item]:
    """The start of each item, which bounds the time and memory of a validation."""
    return [part(item, 0, round(seconds * clips([item])[0].rate)) for item in items]
