"""From sources to cached training and validation items."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from accelerate import PartialState

from ..errors import progress, require
from ..flags import TrainArgs
from .cache import VERSION, cache_recordings, cached_table
from .items import Check, clips, length, reject_silence
from .sources import Item, Layout, Split, find
from .splits import hold_out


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


def speaker_names(audio: Data, known: Sequence[str], kind: str) -> tuple[str, ...]:
    """The `known` speakers or singers, and then those that the training audio adds."""
    names = (*known, *sorted({item.group for item in audio.train} - set(known)))
    strangers = sorted({item.group for item in audio.valid} - set(names))
    require(not strangers, f"the model knows only training {kind}, so it cannot validate on {', '.join(strangers)}")
    return names


def cached_rejections(items: list[Item], check: Check) -> list[str | None]:
    """Why each item is unusable, if it is. A check may listen to every item, so its answers are cached too."""
    from datasets.fingerprint import Hasher

    def rows() -> Iterator[dict[str, str | None]]:
        yield from (
            {"why": reject_silence(item) or check(item)} for item in progress(items, "Checking", leave=False, delay=2)
        )

    heard = [[(role, x.digest, x.native_rate, x.rate, x.channels) for role, x in item.parts.items()] for item in items]
    key = [VERSION, Hasher.hash(check), heard]
    return cached_table(rows, {"why": "string"}, key).to_dict()["why"] if items else []


def cache_items(
    items: list[Item], title: str, rate: int, channels: int = 1, check: Check = reject_silence
) -> list[Item]:
    """Caches the items, leaves out unusable ones, and prints one summary."""
    decoded, skipped = [], []
    for source in dict.fromkeys(item.source for item in items):  # a table each, so that runs can share them
        members = [item for item in items if item.source == source]
        results = iter(
            cache_recordings([recording for item in members for recording in item.parts.values()], rate, channels)
        )
        for item in members:
            cached = replace(item, parts={role: next(results) for role in item.parts})
            problems = [
                f"{item.parts[role].label}: {why}" for role, why in cached.parts.items() if isinstance(why, str)
            ]
            skipped += problems
            decoded += [] if problems else [cached]
    judged = list(zip(decoded, cached_rejections(decoded, check), strict=True))
    usable = [item for item, why in judged if not why]
    skipped += [f"{clips([item])[0].label}: {why}" for item, why in judged if why]
    rates = ", ".join(map(str, sorted({clip.native_rate for clip in clips(usable)})))
    groups, kind = (
        len({item.group for item in usable}),
        "speakers" if items[0].parts.keys() & {"audio", "clean"} else "songs",
    )
    summary = [f"{title}: {describe_size(usable, rate)}, {f'{groups} {kind}, ' * (groups > 1)}at {rates or 0} Hz"]
    PartialState().print("\n  skipped ".join(summary + skipped))
    require(usable, f"{title}: no usable audio is left in {', '.join(dict.fromkeys(i.source for i in items))}")
    return usable


def describe_size(items: list[Item], rate: int) -> str:
    minutes = sum(map(length, items)) / rate / 60
    return f"{len({clip.label for clip in clips(items)})} files, " + (
        f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
    )


def load(
    args: TrainArgs,
    layout: Layout,
    rate: int,
    channels: int = 1,
    *,
    new_groups: bool = True,
    prepare: Callable[[list[Item]], object] = lambda items: None,
    check: Check = reject_silence,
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
    items = [piece for item in cache_items(found["train"], "Data", rate, channels, check) for piece in cut(item)]
    train, valid = ([item for item in items if (item.split == "valid") == held] for held in (False, True))
    if args.valid_dataset:
        whole = cache_items(found["valid"], "Validation data", rate, channels, check)
        valid = [piece for item in whole for piece in cut(item)]
    elif not valid:
        train, valid = hold_out(train, args.valid_share, new_groups)
    if join:
        train = items + valid * bool(args.valid_dataset)
    require(train, "nothing is left to train on: --dataset holds only validation audio")
    summary = f"Training on {describe_size(train, rate)}; validating on "
    summary += describe_size(valid, rate) if valid else "the training audio, because nothing could be held out"
    if join:
        summary += " of it"
    if "demo" in args.dataset:
        summary += ". The demo audio is synthetic"
    PartialState().print(summary + ".")
    valid = valid or train
    spread = np.linspace(0, len(valid) - 1, min(len(valid), args.max_eval_files)).round().astype(int)
    return Data(train, [valid[index] for index in spread], summary + ".")
