"""From sources to cached training and validation items."""

import hashlib
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from accelerate import PartialState

from ..args import TrainArgs
from ..errors import listing, require, warn_in_main_process
from .cache import Clip, cache_recordings, cached
from .items import Check, clips, length, pad_stems, reject_silence
from .recordings import Item, Layout, Recording, Split, match_speakers
from .sources import find_with_test
from .splits import hold_out, without_held_out


@dataclass
class Data:
    """The cached audio of a training run."""

    train: list[Item[Clip]]
    valid: list[Item[Clip]]  # at most --max_eval_files items
    summary: str  # a sentence on the amount of audio, for the log and the report
    extra: list[Item[Clip]] = field(default_factory=list)  # other audio that training uses, such as noise
    held_out: list[Item[Clip]] = field(default_factory=list)  # all the validation and test audio

    def drop_held_out(self, items: list[Item[Clip]]) -> list[Item[Clip]]:
        """The items that may be trained on. The others are named, and there must be some left."""
        kept = without_held_out(items, self.held_out)
        kept_ids = set(map(id, kept))
        if dropped := [clips([item])[0].label for item in items if id(item) not in kept_ids]:
            require(kept, f"nothing is left to train on, since all is validation or test audio too: {listing(dropped)}")
            warn_in_main_process(f"{len(dropped)} items are not trained on, as they are held out: {listing(dropped)}")
        return kept

    def add_extra(self, items: list[Item[Clip]]) -> list[Item[Clip]]:
        """Adds noise or other audio that training mixes in, without what is held out. Returns what it added."""
        items = [item for item in items if item.split != "valid"]
        sources = {item.source for item in self.valid}
        if (
            items
            and all(_has_source_of(item, sources) for item in items)
            and not without_held_out(items, self.held_out)
        ):
            self.summary += " The validation audio also serves as noise in training, as its source was named for both."
        else:
            items = self.drop_held_out(items)
        self.extra += items
        return items

    def identity(self) -> dict[str, str]:
        """Fingerprints of the training and the validation audio, which a resumed run compares with its own.

        They depend on the decoded audio alone, so a data set may move or change container between resumes.
        """
        return {
            "training audio": _fingerprint(self.train + self.extra),
            "validation audio": _fingerprint(self.valid),
        }


def _has_source_of(item: Item[Clip], sources: set[str]) -> bool:
    """Whether an item's source is among these, however their paths are spelled."""
    return any(os.path.realpath(item.source) == os.path.realpath(source) for source in sources)


def _fingerprint(items: list[Item[Clip]]) -> str:
    """The number of items, and a short hash of their audio in order."""
    content = repr([(clip.digest, clip.offset, clip.samples) for clip in clips(items)])
    digest = hashlib.sha256(content.encode()).hexdigest()[:8]
    return f"{len(items)} items, digest {digest}"


def speaker_names(audio: Data, known: Sequence[str], kind: str) -> tuple[str, ...]:
    """Lists the `known` speakers, and then the new ones in the training audio, so that known ones keep their indices.

    Raises `UserError` if the validation audio has any other speaker. `kind` is "speakers" or "singers" in that message.
    """
    new = sorted({item.group for item in audio.train} - set(known))
    names = (*known, *new)
    unseen = sorted({item.group for item in audio.valid} - set(names))
    require(not unseen, f"the model knows only training {kind}, so it cannot validate on {', '.join(unseen)}")
    return names


def describe_size(items: list[Item[Clip]], rate: int) -> str:
    """The number of files and the total duration, as in "12 files, 3.5 min"."""
    files = len({clip.label for clip in clips(items)})
    minutes = sum(map(length, items)) / rate / 60
    if minutes < 120:
        return f"{files} files, {minutes:.1f} min"
    return f"{files} files, {minutes / 60:.1f} h"


def cached_rejections(items: list[Item[Clip]], check: Check) -> list[str | None]:
    """For each item, the reason to skip it (silence, or what `check` returns), or None to keep it.

    A check may read all the audio, so its results are cached too, under a hash of the function and the audio.
    """
    from datasets.fingerprint import Hasher

    if not items or check is reject_silence:
        return [reject_silence(item) for item in items]

    def run_check(item: Item[Clip]) -> tuple[dict, dict]:
        return {}, {"reason": reject_silence(item) or check(item)}

    inputs = [({role: clip.key for role, clip in item.parts.items()}, item) for item in items]
    entries = cached("Checking", Hasher.hash(check), inputs, run_check, parallel=False)
    return [entry.description["reason"] for entry in entries]


def _decode_items(items: list[Item], rate: int, channels: int) -> tuple[list[Item[Clip]], list[str]]:
    """Caches the items. Returns those whose parts all decoded, and a message for each other part."""
    recordings = [recording for item in items for recording in item.parts.values()]
    results = iter(cache_recordings(recordings, rate, channels))
    decoded = []
    problems = []
    for item in items:
        parts = {}
        for role, recording in item.parts.items():
            result = next(results)
            if isinstance(result, str):
                problems.append(f"{recording.label}: {result}")
            else:
                parts[role] = result
        if len(parts) == len(item.parts):
            with_clips: Item = replace(item, parts=parts)
            decoded.append(pad_stems(with_clips) if item.is_song else with_clips)
    return decoded, problems


def _by_source(items: Iterable[Item]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.source].append(item)
    return groups


def _describe_items(items: list[Item[Clip]], rate: int, group_kind: str) -> str:
    """The size, the number of groups and the files' sample rates, as in "12 files, 3.5 min, 4 speakers, at 8000 Hz"."""
    facts = [describe_size(items, rate)]
    groups = {item.group for item in items}
    if len(groups) > 1:
        facts.append(f"{len(groups)} {group_kind}")
    native_rates = sorted({clip.native_rate for clip in clips(items)}) or [0]
    facts.append(f"at {', '.join(map(str, native_rates))} Hz")
    return ", ".join(facts)


def cache_items(
    items: list[Item[Recording]], title: str, rate: int, channels: int = 1, check: Check = reject_silence
) -> list[Item[Clip]]:
    """Decodes items into the cache at this sample rate and channel count, and returns the usable ones.

    An item is skipped if a part cannot be decoded, if it is silent, or if `check` returns a reason. A song's stems that
    end early are padded first. Prints a summary under `title`, with a line for everything skipped.
    """
    decoded, skipped = _decode_items(items, rate, channels)
    for clip in clips(decoded):
        for message in clip.warnings:
            warn_in_main_process(f"{clip.label}: {message}")
    if padded := [clip.label for clip in clips(decoded) if clip.samples > clip.stored_samples]:
        warn_in_main_process(f"{len(padded)} stems end early, and are padded with silence: {listing(padded)}")
    usable = []
    for item, reason in zip(decoded, cached_rejections(decoded, check), strict=True):
        if reason:
            skipped.append(f"{clips([item])[0].label}: {reason}")
        else:
            usable.append(item)

    lines = [f"{title}: {_describe_items(usable, rate, 'songs' if items[0].is_song else 'speakers')}"]
    lines += [f"  skipped {problem}" for problem in skipped]
    PartialState().print("\n".join(lines))
    require(usable, f"{title}: no usable audio is left in {', '.join(_by_source(items))}")
    return usable


def _describe_split(train: list[Item[Clip]], valid: list[Item[Clip]], rate: int, joined: bool, is_demo: bool) -> str:
    """A sentence on how much audio is used for training and for validation."""
    held_out = describe_size(valid, rate) if valid else "the training audio, because nothing could be held out"
    summary = f"Training on {describe_size(train, rate)}; validating on {held_out}"
    if joined:
        summary += " of it"
    if is_demo:
        summary += ". The demo audio is synthetic"
    return summary + "."


def _describe_found(items: list[Item[Recording]], source: str, most_names: int) -> str:
    """What a source holds: its songs and their stems, or its speakers and the number of items of each."""
    if items[0].is_song:
        stems = sorted({role for item in items for role in item.parts} - {"mixture"})
        return f"Found {len(items)} songs in {source}, with the sources {', '.join(stems)}."
    counts = Counter(item.group for item in items)
    speakers = listing([f"{name} ({count})" for name, count in sorted(counts.items())], most_names)
    description = f"Found {len(counts)} speakers in {source}: {speakers}."
    if wrapper := items[0].wrapper:
        remedy = f"--speaker_pattern {shlex.quote(f'/({re.escape(wrapper)})/')}"
        description += f" These are folders within {wrapper}. If that is one speaker, give {remedy}."
    return description


def _keep_to_known_speakers(found: dict[Split, list[Item[Recording]]], known: Sequence[str]) -> None:
    """Leaves out a declared validation split of new speakers, such as LibriSpeech's. Refuses such a --valid_dataset."""
    items = found["train"] + found["valid"]
    unwrapped_speakers = {item.group for item in items if not item.wrapper}
    match_speakers(items, [*unwrapped_speakers, *known])  # the last spelling of a name wins
    speakers = {*known, *(item.group for item in found["train"] if item.split != "valid")}
    unseen = sorted({item.group for item in found["valid"]} - speakers)
    require(not unseen, f"the model knows only training voices, so it cannot validate on {listing(unseen)}")

    left_out = sorted({item.group for item in found["train"]} - speakers)
    kept = [item for item in found["train"] if item.group in speakers]
    require(kept, "nothing is left to train on: --dataset holds only validation audio")
    if left_out:
        warn_in_main_process(f"the validation split's new speakers are left out: {listing(left_out)}")
        found["train"] = kept


def _decode_test(items: list[Item[Recording]], rate: int, channels: int) -> list[Item[Clip]]:
    """Caches test items, to compare the training audio with. Files that were left on the Hub are passed over."""
    here = [item for item in items if all(not isinstance(part.file, Path) or part.size for part in item.parts.values())]
    return _decode_items(here, rate, channels)[0]


def load(
    args: TrainArgs,
    layout: Layout,
    rate: int,
    channels: int = 1,
    *,
    new_groups: bool = True,
    prepare: Callable[[list[Item[Recording]]], object] = lambda items: None,
    check: Check = reject_silence,
    join: bool = False,
    cut: Callable[[Item[Clip]], list[Item[Clip]]] = lambda item: [item],
    known_speakers: Sequence[str] | None = None,
    test: Sequence[Item[Recording]] = (),
) -> Data:
    """Finds, caches and splits the audio of --dataset and --valid_dataset, at this sample rate and channel count.

    The callbacks run in this order:

    1. `prepare(items)`, once, on the items of both flags together, before anything is decoded. It may raise
       `UserError`, or change the items in place, for example to set their `split`. Its result is ignored.
    2. `check(item)`, on each decoded item that is not silent. It returns a reason to skip the item, or None. Its
       results are cached, so it does not run again on the same audio.
    3. `cut(item)`, on each item that passed. It returns the pieces that replace the item, before any are held out.

    Steps 2 and 3 run for --dataset, and then for --valid_dataset.

    The validation audio is --valid_dataset, else the validation split that --dataset declares, else what `hold_out`
    takes, else the training audio itself. `new_groups` holds out whole speakers or songs, for a model that must
    generalise to unseen ones. `join` trains on the validation audio too. `known_speakers` is for a model that can
    validate only on speakers that it has learned, and names those that it knows before this training.

    Training audio that is also validation audio, in a declared test split or among `test` is dropped, unless the very
    same source was named for both.

    What was found is printed before anything is decoded, and --dry_run exits there.
    """
    found: dict[Split, list[Item[Recording]]] = {}
    needs_speakers = known_speakers is not None
    found["train"], test_split = find_with_test(args.dataset, layout, args, "train", needs_speakers)
    found["valid"], other_test_split = find_with_test(args.valid_dataset, layout, args, "valid", needs_speakers)
    prepare(found["train"] + found["valid"])
    if known_speakers is not None:
        _keep_to_known_speakers(found, known_speakers)
    for split_items in found.values():
        for source, source_items in _by_source(split_items).items():
            PartialState().print(_describe_found(source_items, source, len(source_items) if args.dry_run else 20))
    if args.dry_run:
        raise SystemExit(0)

    def cache_and_cut(split: Split, title: str) -> list[Item[Clip]]:
        usable = cache_items(found[split], title, rate, channels, check)
        return [piece for item in usable for piece in cut(item)]

    items = cache_and_cut("train", "Data")
    train = [item for item in items if item.split != "valid"]
    valid = [item for item in items if item.split == "valid"]
    named = _decode_test(list(test), rate, channels)  # what a flag holds out
    held_out = _decode_test(test_split + other_test_split, rate, channels)
    given = cache_and_cut("valid", "Validation data") if args.valid_dataset else []
    if not valid and not given:
        train, valid = hold_out(train, args.valid_share, new_groups)
    if join:
        train = items + given
    else:
        held_out += valid
        named += given
    valid = given or valid
    require(train, "nothing is left to train on: --dataset holds only validation audio")

    # Scoring on training audio is meant only where both flags name one source, and that declares no such split.
    sources = defaultdict(set)
    for item in items:
        sources[clips([item])[0].digest].add(item.source)
    apart = [
        item
        for item in named
        if item.split in ("valid", "test") or not _has_source_of(item, sources[clips([item])[0].digest])
    ]
    audio = Data(train, [], "", held_out=held_out + apart)
    audio.train = audio.drop_held_out(train)
    scored = valid or audio.train
    evenly_spaced = np.linspace(0, len(scored) - 1, min(len(scored), args.max_eval_files)).round().astype(int)
    audio.valid = [scored[index] for index in evenly_spaced]
    audio.summary = _describe_split(audio.train, valid, rate, joined=join, is_demo="demo" in args.dataset)
    if len(apart) < len(named):
        audio.summary += " The same source was named for training and for scoring, so the scores are on training audio."
    PartialState().print(audio.summary)
    return audio
