"""From sources to cached training and validation items, with no held-out audio among the training ones."""

import bisect
import hashlib
import itertools
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import scipy
from accelerate import PartialState

from ..args import TrainArgs
from ..errors import listing, require, warn_in_main_process
from .cache import Clip, Recording, cache_recordings, cache_root, cached, decode_in_memory
from .folders import Item, Layout, Row
from .sampler import Position, Stream, clips, length, part
from .sources import find_shards, find_with_test, match_speakers

Check = Callable[[Item[Clip]], str | None]  # returns the reason to skip a cached item, or None to keep it
SLACK_SECONDS = 0.1  # how much the parts of an item may differ in length, since codecs add padding
_MIN_COUNT = 8  # the fewest speakers, songs or files from which whole ones are held out
_SAMPLED_SHARDS = 8  # a stream's validation audio is the first rows of this many shards
_SAMPLED_ITEMS = 24  # this many rows stand for a stream in a run's identity, and are its validation's babble
_NEIGHBOURS = 3  # how many training items on each side of a held-out item, in the order of names, are compared with it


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
        copies = _find_copies(items, self.held_out)
        if labels := [clips([items[index]])[0].label for index in sorted(copies)]:
            problem = "nothing is left to train on, since all is validation or test audio too"
            require(len(copies) < len(items), f"{problem}: {listing(labels)}")
            warn_in_main_process(f"{len(labels)} items are not trained on, as they are held out: {listing(labels)}")
        return [item for index, item in enumerate(items) if index not in copies]

    def add_extra(self, items: list[Item[Clip]]) -> list[Item[Clip]]:
        """Adds noise or other audio that training mixes in, without what is held out. Returns what it added."""
        items = [item for item in items if item.split != "valid"]
        is_named_for_both = items and _real_sources(items) <= _real_sources(self.valid)
        if is_named_for_both and len(_find_copies(items, self.held_out)) == len(items):
            self.summary += " The validation audio also serves as noise in training, as its source was named for both."
        else:
            items = self.drop_held_out(items)
        self.extra += items
        return items

    def identity(self) -> dict[str, str]:
        """Fingerprints of the decoded audio, which a resumed run compares with its own. So files may move."""
        shards = f"{len(self.train.shards)} shards with " if isinstance(self.train, Stream) else ""
        training = shards + _fingerprint(self.train + self.extra)
        return {"training audio": training, "validation audio": _fingerprint(self.valid)}


def _real_sources(items: list[Item[Clip]]) -> set[str]:
    """The items' sources, in a form that does not depend on how their paths were spelled."""
    return set(map(os.path.realpath, {item.source for item in items}))


def _fingerprint(items: list[Item[Clip]]) -> str:
    """The number of items, and a short hash of their audio in order."""
    content = repr([(clip.digest, clip.offset, clip.samples) for clip in clips(items)])
    return f"{len(items)} items, digest {hashlib.sha256(content.encode()).hexdigest()[:8]}"


def speaker_names(audio: Data, known: Sequence[str], kind: str) -> tuple[str, ...]:
    """Lists the `known` speakers, and then the new ones in the training audio, so that known ones keep their indices.

    Raises `UserError` if the validation audio has any other speaker. `kind` is "speakers" or "singers" in that message.
    """
    new = sorted({item.group for item in audio.train} - set(known))
    names = (*known, *new)
    unseen = sorted({item.group for item in audio.valid} - set(names))
    require(not unseen, f"the model knows only training {kind}, so it cannot validate on {', '.join(unseen)}")
    return names


def _describe_size(items: list[Item[Clip]], rate: int) -> str:
    """The number of files and the total duration, as in "12 files, 3.5 min"."""
    files = len({clip.label for clip in clips(items)})
    minutes = sum(map(length, items)) / rate / 60
    return f"{files} files, " + (f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h")


def _decode_items(items: Sequence[Item], rate: int, channels: int) -> tuple[list[Item[Clip]], list[str]]:
    """Caches the items. Returns those whose parts all decoded, and a message for each other part."""
    results = iter(cache_recordings([recording for item in items for recording in item.parts.values()], rate, channels))
    decoded = []
    problems = []
    for item in items:
        parts: dict = {role: next(results) for role in item.parts}
        if failures := [f"{item.parts[role]}: {clip}" for role, clip in parts.items() if isinstance(clip, str)]:
            problems += failures
            continue
        if item.is_song:  # stems that end early go on with silence, but a short mixture stays as it is
            longest = max(clip.samples for clip in parts.values())
            for role, clip in parts.items():
                if role != "mixture" and longest / rate - clip.seconds > SLACK_SECONDS:
                    clip.samples = longest
        decoded.append(replace(item, parts=parts))
    return decoded, problems


def _reason_to_skip(check: Check | None, item: Item[Clip]) -> str | None:
    if not any(clip.std > 0 for clip in item.parts.values()):
        return "it is digital silence"
    return check(item) if check else None


def _reasons_to_skip(items: list[Item[Clip]], check: Check | None) -> list[str | None]:
    """For each item, silence or what `check` finds. A check may read all the audio, so its results are cached too."""
    from datasets.fingerprint import Hasher

    reason = partial(_reason_to_skip, check)
    if not check:
        return list(map(reason, items))
    inputs = [({role: clip.key for role, clip in item.parts.items()}, item) for item in items]
    entries = cached("Checking", Hasher.hash(check), inputs, lambda item: ({}, {"reason": reason(item)}), False)
    return [entry.description["reason"] for entry in entries]


def cache_items(
    items: list[Item[Recording]], title: str, rate: int, channels: int = 1, check: Check | None = None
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
    for item, reason in zip(decoded, _reasons_to_skip(decoded, check), strict=True):
        if reason:
            skipped.append(f"{clips([item])[0].label}: {reason}")
        else:
            usable.append(item)

    summary = f"{title}: {_describe_size(usable, rate)}"
    if (groups := len({item.group for item in usable})) > 1:
        summary += f", {groups} {'songs' if items[0].is_song else 'speakers'}"
    native_rates = sorted({clip.native_rate for clip in clips(usable)}) or [0]
    summary += f", at {', '.join(map(str, native_rates))} Hz"
    PartialState().print("\n  skipped ".join([summary, *skipped]))
    require(usable, f"{title}: no usable audio is left in {', '.join(dict.fromkeys(item.source for item in items))}")
    return usable


def hold_out(items: list[Item[Clip]], share: float, new_groups: bool) -> tuple[list[Item[Clip]], list[Item[Clip]]]:
    """Splits items into training and validation items, with about `share` of the audio in the second.

    It holds out whole groups (speakers or songs) if `new_groups` is set and there are enough of them. Otherwise it
    holds out whole items, and failing that the end of each item.
    """
    by_group = new_groups and len({item.group for item in items}) >= _MIN_COUNT
    held_out = _choose_held_out(items, share, by_group) if len(items) >= _MIN_COUNT else set()
    train = []
    valid = []
    for index, item in enumerate(items):
        samples = length(item)
        tail = max(round(share * samples), clips([item])[0].rate)  # under a second could not be scored
        if index in held_out:
            valid.append(item)
        elif not held_out and share and samples >= 3 * tail:
            train.append(part(item, 0, samples - tail))
            valid.append(part(item, samples - tail, tail))
        else:
            train.append(item)
    return train, valid


def _choose_held_out(items: list[Item[Clip]], share: float, by_group: bool) -> set[int]:
    """Picks random groups or items until they make up `share` of the audio, and returns the items' indices."""
    together = defaultdict(list)  # the indices of items that can only be held out together
    for index, item in enumerate(items):
        together[item.group if by_group else index].append(index)
    candidates = list(together.values())
    sizes = [sum(length(items[index]) for index in indices) for indices in candidates]
    target_samples = share * sum(sizes)
    max_samples = 2 * target_samples

    # The seed is fixed, so that runs with different --seed are validated on the same audio.
    order = np.random.default_rng(0).permutation(len(candidates)).tolist()
    # Oversized candidates move to the end, smallest first, in case nothing else fits. The rest tie, and stay shuffled.
    order.sort(key=lambda candidate: max(sizes[candidate], max_samples))

    # A source with few speakers or songs would lose too much with one, so it is left whole if another has enough.
    counts = Counter(items[indices[0]].source for indices in candidates)
    eligible_sources = {source for source, count in counts.items() if count >= _MIN_COUNT} or set(counts)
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


def _is_same_take(*items: Item[Clip]) -> bool:
    """Whether two items have the same length, envelope and waveform, as two microphones or encodings of a take do."""
    # An item is known by its clean speech, or else by its loudest part.
    first, second = (item.parts.get("clean") or max(item.parts.values(), key=lambda clip: clip.std) for item in items)
    frame = round(0.02 * first.rate)
    frames = min(first.samples, second.samples, 10 * first.rate) // frame  # at most ten seconds are compared
    is_too_short = frames < 50  # such envelopes could be alike by chance
    if is_too_short or first.digest == second.digest or abs(first.seconds - second.seconds) > SLACK_SECONDS:
        return False
    waves = [clip.read(0, frames * frame)[0] for clip in (first, second)]
    envelopes = [wave.reshape(frames, frame).std(1) for wave in waves]
    varies = all(envelope.std() > 0.2 * envelope.mean() for envelope in envelopes)
    if not varies or np.corrcoef(envelopes)[0, 1] < 0.95:
        return False
    peak = np.abs(scipy.signal.correlate(*waves)).max()  # at the best delay
    return peak > 0.5 * np.linalg.norm(waves[0]) * np.linalg.norm(waves[1])


def _find_copies(items: list[Item[Clip]], held_out: list[Item[Clip]]) -> set[int]:
    """The indices of the items that share audio with the held-out ones.

    Identical samples are found anywhere. Another recording of the same take is found if it has a neighbouring name.
    """
    excerpts = defaultdict(list)  # the start and end of what is held out of each recording
    for clip in clips(held_out):
        if clip.std > 0:  # any two songs may have the same silent stem
            excerpts[clip.digest].append((clip.offset, clip.offset + clip.samples))
    copies = set()
    for index, item in enumerate(items):
        for clip in item.parts.values():
            for start, end in excerpts[clip.digest]:
                if max(start, clip.offset) < min(end, clip.offset + clip.samples):  # they overlap
                    copies.add(index)

    by_name = sorted(range(len(items)), key=lambda index: items[index].name)
    for item in held_out:
        position = bisect.bisect(by_name, item.name, key=lambda index: items[index].name)
        neighbours = by_name[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
        copies |= {index for index in neighbours if _is_same_take(item, items[index])}
    return copies


def _print_found(items: list[Item[Recording]], every_name: bool) -> None:
    """Says what each source holds: its songs and their stems, or its speakers and the number of items of each."""
    for source in dict.fromkeys(item.source for item in items):
        own = [item for item in items if item.source == source]
        if own[0].is_song:
            stems = sorted({role for item in own for role in item.parts} - {"mixture"})
            line = f"Found {len(own)} songs in {source}, with the sources {', '.join(stems)}."
        else:
            speakers = [f"{name} ({count})" for name, count in sorted(Counter(item.group for item in own).items())]
            line = f"Found {len(speakers)} speakers in {source}: {listing(speakers, len(own) if every_name else 20)}."
        if wrapper := own[0].wrapper:
            remedy = f"--speaker_pattern {shlex.quote(f'/({re.escape(wrapper)})/')}"
            line += f" These are folders within {wrapper}. If that is one speaker, give {remedy}."
        PartialState().print(line)


def _keep_known_speakers(train: list[Item], valid: list[Item], known: Sequence[str]) -> list[Item]:
    """Leaves out a declared validation split of new speakers, such as LibriSpeech's. Refuses such a --valid_dataset."""
    unwrapped_speakers = {item.group for item in train + valid if not item.wrapper}
    match_speakers(train + valid, [*unwrapped_speakers, *known])  # the last spelling of a name wins
    speakers = {*known, *(item.group for item in train if item.split != "valid")}
    unseen = sorted({item.group for item in valid} - speakers)
    require(not unseen, f"the model knows only training voices, so it cannot validate on {listing(unseen)}")
    kept = [item for item in train if item.group in speakers]
    require(kept, "nothing is left to train on: --dataset holds only validation audio")
    if left_out := sorted({item.group for item in train} - speakers):
        warn_in_main_process(f"the validation split's new speakers are left out: {listing(left_out)}")
    return kept


def _without_overfitting_check(named: list[Item[Clip]], trained: list[Item[Clip]]) -> list[Item[Clip]]:
    """Of the items that a flag names for scoring, those that must not be trained on.

    Scoring on training audio is meant only where both flags name one source, and that declares no such split.
    """
    by_digest = defaultdict(list)
    for item in trained:
        by_digest[clips([item])[0].digest].append(item)
    apart = []
    for item in named:
        has_same_source = _real_sources([item]) <= _real_sources(by_digest[clips([item])[0].digest])
        if item.split in ("valid", "test") or not has_same_source:
            apart.append(item)
    return apart


def _evenly_spaced(values: list, most: int) -> list:
    return [values[index] for index in np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)]


@dataclass
class _RowDecoder:
    """Gives a streamed row's item, or the reason to skip it, or None if it is held out."""

    rate: int
    channels: int
    check: Check | None
    prepare: Callable[[list[Item]], object]
    held_out: list[Item] = field(default_factory=list)
    digests: set[str] = field(default_factory=set)  # a hash of each held-out recording's samples

    def __call__(self, row: Row) -> Item[Clip] | str | None:
        parts = {}
        for role, recording in row.parts.items():
            clip = "it holds only a path" if recording.file else decode_in_memory(recording, self.rate, self.channels)
            if isinstance(clip, str):
                return f"{role}: {clip}"
            parts[role] = clip
        item: Item = Item(row.name, row.group, parts, source=row.source, row=row.row)
        self.prepare([replace(item, row=None)])  # as for a file, since a key in a tar is a path
        nearby_rows = {(row.row or 0) + step for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
        near = [other for other in self.held_out if other.source == row.source and other.row in nearby_rows]
        if self.digests & {clip.digest for clip in parts.values()} or any(_is_same_take(item, other) for other in near):
            return None
        return _reason_to_skip(self.check, item) or item


def _load_stream(args: TrainArgs, layout: Layout, decode: _RowDecoder, given: list[Item[Clip]]) -> Data:
    """The `Stream` of --dataset. It is validated on `given`, else on the first rows of its validation or own shards."""
    found = [shard for source in args.dataset for shard in find_shards(source, layout, args)]
    shards = [shard for shard in found if shard.request.purpose == "train"]
    valid_shards = [shard for shard in found if shard.request.purpose == "valid"]
    PartialState().print(f"Found {len(shards)} shards to train on in {', '.join(args.dataset)}.")
    if args.dry_run:
        raise SystemExit(0)
    cache_root().mkdir(parents=True, exist_ok=True)  # a long recording passes through a temporary file there
    stream = Stream(shards, decode)
    items = stream.read(_evenly_spaced(shards, _SAMPLED_SHARDS), Position())
    candidates = stream.read(_evenly_spaced(valid_shards, _SAMPLED_SHARDS), Position()) if valid_shards else items
    # `items` is lazy, so the rows that it reads from here on are compared with what is now held out.
    decode.held_out = given or list(itertools.islice(candidates, args.max_eval_files))
    decode.digests |= {clip.digest for clip in clips(decode.held_out)}
    require(decode.held_out, f"no usable audio to validate on was found in {', '.join(args.dataset)}")
    for item in itertools.islice(items, _SAMPLED_ITEMS):
        stream.add(item)
    require(stream, "nothing usable is left to train on beside the validation audio: lower --max_eval_files")
    valid = _evenly_spaced(decode.held_out, args.max_eval_files)
    summary = f"Training on a stream of {len(shards)} shards; validating on {_describe_size(valid, decode.rate)}."
    PartialState().print(summary)
    return Data(stream, valid, summary, held_out=decode.held_out)


def load(
    args: TrainArgs,
    layout: Layout,
    rate: int,
    channels: int = 1,
    *,
    new_groups: bool = True,
    prepare: Callable[[list[Item[Recording]]], object] = lambda items: None,
    check: Check | None = None,
    join: bool = False,
    cut: Callable[[Item[Clip]], list[Item[Clip]]] = lambda item: [item],
    known_speakers: Sequence[str] | None = None,
    test: Sequence[Item[Recording]] = (),
) -> Data:
    """Finds, caches and splits the audio of --dataset and --valid_dataset, at this sample rate and channel count.

    1. `prepare(items)` sees the items of both flags. It may raise `UserError`, or change them in place.
    2. What was found is printed, and --dry_run exits. Then the audio is decoded.
    3. `check(item)` returns a reason to skip an item, or None. It does not run again on the same audio.
    4. `cut(item)` returns the pieces that replace an item.
    5. The validation audio is --valid_dataset, else the validation split of --dataset, else what `hold_out` takes,
       else the training audio itself. `join` trains on it too.
    6. Training audio that is also validation audio, in a declared test split or among `test` is dropped.

    `new_groups` holds out whole speakers or songs, for a model that must generalise to unseen ones. `known_speakers`
    is for a model that can validate only on speakers that it has learned, and names those that it knows already.
    With --streaming, the training items are a `Stream`, to which only `prepare` and `check` apply.
    """
    needs_speakers = known_speakers is not None
    found, test_split = find_with_test([] if args.streaming else args.dataset, layout, args, "train", needs_speakers)
    found_valid, other_test_split = find_with_test(args.valid_dataset, layout, args, "valid", needs_speakers)
    prepare(found + found_valid)
    if known_speakers is not None:
        found = _keep_known_speakers(found, found_valid, known_speakers)
    _print_found(found, args.dry_run)
    _print_found(found_valid, args.dry_run)
    if args.streaming:
        has_given = found_valid and not args.dry_run
        given = cache_items(found_valid, "Validation data", rate, channels, check) if has_given else []
        declared_test, _ = _decode_items(other_test_split if has_given else [], rate, channels)
        digests = {clip.digest for clip in clips(declared_test)}
        return _load_stream(args, layout, _RowDecoder(rate, channels, check, prepare, digests=digests), given)
    if args.dry_run:
        raise SystemExit(0)

    def cache_and_cut(items: list[Item[Recording]], title: str) -> list[Item[Clip]]:
        return [piece for item in cache_items(items, title, rate, channels, check) for piece in cut(item)]

    items = cache_and_cut(found, "Data")
    train = [item for item in items if item.split != "valid"]
    valid = [item for item in items if item.split == "valid"]
    named, _ = _decode_items(test, rate, channels)  # what a flag holds out
    held_out, _ = _decode_items(test_split + other_test_split, rate, channels)  # what the sources hold out
    given = cache_and_cut(found_valid, "Validation data") if args.valid_dataset else []
    if not valid and not given:
        train, valid = hold_out(train, args.valid_share, new_groups)
    if join:
        train = items + given
    else:
        held_out += valid
        named += given
    valid = given or valid
    require(train, "nothing is left to train on: --dataset holds only validation audio")

    apart = _without_overfitting_check(named, items)
    audio = Data(train, [], "", held_out=held_out + apart)
    audio.train = audio.drop_held_out(train)
    audio.valid = _evenly_spaced(valid or audio.train, args.max_eval_files)

    validation = _describe_size(valid, rate) if valid else "the training audio, because nothing could be held out"
    audio.summary = f"Training on {_describe_size(audio.train, rate)}; validating on {validation}"
    audio.summary += " of it." if join else "."
    if "demo" in args.dataset:
        audio.summary += " The demo audio is synthetic."
    if len(apart) < len(named):
        audio.summary += " The same source was named for training and for scoring, so the scores are on training audio."
    PartialState().print(audio.summary)
    return audio
