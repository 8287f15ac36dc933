"""Songs: choosing and summing their stems, checking their mixtures, and holding some out.

A source is a stem, or a sum of stems that its name spells out: drums+bass is the sum of those two, and no_vocals or
no_drums+bass is the sum of all the others. A stem that really has such a name is taken as it is.
`item.source` is something else: the --dataset entry that a song came from.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import checkpoint, data
from common.audio import SILENCE_RMS, Sound
from common.data import Item, Recording
from common.errors import listing, print_in_main_process, require, warn_in_main_process
from tasks.alignment import describe_delay, reject_unequal_lengths, require_roles
from tasks.scoring.streams import stacked
from tasks.separate.augment import AugmentArgs
from tasks.separate.inference import sum_stems

CHECKED_SECONDS = 10  # length of the excerpt, from the middle of a song, on which its mixture is checked
_MAX_RESIDUAL = 0.03  # the share of a mixture's energy (-15 dB) that lossy coding may add to the stems' sum
_MIXTURE_NAMES = ("mix", "full_mix", "linear_mixture")  # other names of a mixture
_ACCOMPANIMENT_NAMES = {"accompaniment", "instrumental", "no_vocals"}  # the sum of all stems but the vocals
_ALL_BUT = "no_"

# The 14 songs of MUSDB18's training set that are customarily held out for validation.
MUSDB_VALIDATION = {
    "Actions - One Minute Smile",
    "Alexander Ross - Goodbye Bolero",
    "ANiMAL - Rockshow",
    "Clara Berry And Wooldog - Waltz For My Victims",
    "Fergessen - Nos Palpitants",
    "James May - On The Line",
    "Johnny Lokke - Promises & Lies",
    "Leaf - Summerghost",
    "Meaxic - Take A Step",
    "Patrick Talbot - A Reason To Leave",
    "Skelpolu - Human Mistakes",
    "Traffic Experiment - Sirens",
    "Triviul - Angelsaint",
    "Young Griffo - Pennies",
}


@dataclass(kw_only=True)
class SongArgs(AugmentArgs):
    """The flags that choose the songs and their sources."""

    # Stems to learn. drums+bass is the sum of those two, no_vocals is the sum of all but that one, and a single name
    # is learned against all the others (default: all that the files name).
    sources: list[str] = field(default_factory=list)
    source_weights: list[str] = field(default_factory=list)  # loss weights, such as vocals=2; the others weigh 1
    train_on_valid: bool = False  # train on the validation songs too, for a final run
    valid_each_dataset: bool = False  # hold out validation audio from every --dataset entry, even one with few songs
    test_dataset: list[str] = field(default_factory=list)  # songs that are scored, but never used to choose a model

    def loss_weights(self) -> Tensor:
        """Each source's weight in the loss, (S,), from --source_weights. They sum to 1."""
        weights = dict.fromkeys(self.model.sources, 1.0)
        for pair in self.source_weights:
            name, _, value = pair.partition("=")
            is_valid = name in weights and value.replace(".", "", 1).isdecimal()
            require(is_valid, f"--source_weights takes NAME=NUMBER for {', '.join(weights)}, not {pair}")
            weights[name] = float(value)
        require(any(weights.values()), "--source_weights cannot all be zero")
        return torch.tensor(list(weights.values())) / sum(weights.values())


def load_songs(args: SongArgs) -> tuple[data.Data, list[Item]]:
    """The training and validation songs, and the test songs. It also sets `args.model.sources` from the files."""
    test_songs: list[Item] = data.find(args.test_dataset, "songs", args, "test")
    wanted = list(dict.fromkeys(name.lower() for name in args.sources))
    if len(wanted) == 1:  # it is learned against all the others
        chosen = wanted[0].removeprefix(_ALL_BUT)
        wanted = [chosen, _ALL_BUT + chosen]

    def before_decoding(items: list[Item]) -> None:
        names = choose_sources(items, wanted)
        choose_sources(test_songs, names)
        if not args.init_from or set(names) != set(args.model.sources):  # else keep the checkpoint's order
            args.model = replace(args.model, sources=tuple(names))
        args.loss_weights()  # refuses a wrong --source_weights
        if not args.valid_dataset:
            mark_musdb_validation(items)

    rate = args.model.sample_rate
    channels = args.model.audio_channels
    songs = data.load(
        args,
        "songs",
        rate,
        channels,
        prepare=before_decoding,
        check=reject_unequal_lengths,
        cut=check_mixture,
        join=args.train_on_valid,
        test=test_songs,
    )
    if args.valid_each_dataset and not args.valid_dataset and not args.train_on_valid:
        _hold_out_from_each_dataset(songs, args.valid_share)
    if test_songs:
        test_songs = data.cache_items(test_songs, "Test data", rate, channels, reject_unequal_lengths)
    return songs, [checked for song in test_songs for checked in check_mixture(song)]


def song_level(item: Item) -> float:
    """The mixture's RMS, taking the stems as uncorrelated. It is the same with or without a mixture file."""
    stem_levels = [clip.std for role, clip in item.parts.items() if role != "mixture"]
    return max(math.hypot(*stem_levels), SILENCE_RMS)


def choose_sources(items: list[Item], wanted: Sequence[str]) -> list[str]:
    """Leaves each song with just the sources and its mixture, in place, and returns the sources' names.

    They are those `wanted`, or if that is empty, all that the files name, except for sums of other stems.
    """
    wanted = [name.lower() for name in wanted]
    for item in items:
        _set_aside_sums(item, wanted)
        _merge_stems(item, wanted)
    names = wanted or sorted({role for item in items for role in item.parts} - {"mixture"})
    require(len(names) > 1, f"separation needs two sources or more, as <song>/<source>.wav, not {names}")
    require_roles(items, names, "add the stems (silent ones will do), or remove those songs")
    for item in items:
        if set(item.parts) - {"mixture", *names}:  # the mixture holds the other stems too, so it goes with them
            item.parts = {name: item.parts[name] for name in names}
    return names


def _set_aside_sums(item: Item, wanted: Sequence[str]) -> None:
    """Removes the files that are sums of other stems, unless they are `wanted`, in place. A mix becomes the mixture."""
    for name in _MIXTURE_NAMES:
        if name in item.parts and name not in wanted:
            item.parts.setdefault("mixture", item.parts.pop(name))
    instruments = set(item.parts) - {"mixture", "vocals", *_ACCOMPANIMENT_NAMES}
    if len(instruments) > 1:  # beside the vocals alone, the accompaniment is a source
        for name in _ACCOMPANIMENT_NAMES - set(wanted):
            item.parts.pop(name, None)


def _stems_in(source: str, stems: Collection[str]) -> list[str]:
    """The stems that `source` is the sum of, given all that there are. It may name some that are not among them."""
    if source in stems:
        return [source]
    named = source.removeprefix(_ALL_BUT).split("+")
    if source.startswith(_ALL_BUT):
        return sorted(set(stems) - set(named))
    return named


def _merge_stems(item: Item[Recording], sources: Sequence[str]) -> None:
    """Replaces the stems that make up one of `sources` by their sum, in place."""
    stems = set(item.parts) - {"mixture"}
    stems_by_source = {source: _stems_in(source, stems) for source in sources}
    uses = Counter(name for names in stems_by_source.values() for name in names)
    repeated = [name for name, count in uses.items() if count > 1]
    require(not repeated, f"the sources {', '.join(sources)} would count {listing(repeated)} twice in {item.name}")

    for source, names in stems_by_source.items():
        if names == [source]:
            continue
        missing = [name for name in names if name not in stems]
        require(not missing, f"no {listing(missing)} for {item.name}, which {source} needs: silent stems will do")
        require(names, f"{item.name} has no stem left for {source}: add one, or remove that song")
        parts = [item.parts.pop(name) for name in names]
        label = " + ".join(part.label for part in parts)
        version = " + ".join(part.version for part in parts)  # so that the cache notices a change in any of them
        item.parts[source] = _Sum(label, version, parts[0].file, parts) if len(parts) > 1 else parts[0]


@dataclass(eq=False)
class _Sum(Recording):
    """Several stems as one recording, so that they are cached, cropped and scored like any other."""

    stems: list[Recording]

    def open(self, on_warning: Callable[[str], None] | None = None) -> Sound:
        sounds = [stem.open(on_warning) for stem in self.stems]
        seconds = max(sound.stats.samples / sound.rate for sound in sounds)  # stems that end early are padded
        rate = max(sound.rate for sound in sounds)
        channels = max(sound.channels for sound in sounds)
        side_by_side = stacked([sound.to(rate, channels) for sound in sounds], round(seconds * rate))
        return sum_stems(side_by_side, len(sounds), [range(len(sounds))])


def transfer_sources(model: Any, init_from: str) -> str:
    """Loads a separator's weights by source name, and returns a line that says what became of each source.

    Where the network allows it, a merged source starts as the sum of the checkpoint's sources that it holds.
    """
    known = checkpoint.read_config(init_from)["settings"]["sources"]
    sums = {}
    if getattr(model, "linear_outputs", False):
        for source in model.config.sources:
            parts = [name for name in _stems_in(source, known) if name in known]
            if parts and source not in known:
                sums[source] = parts
    return checkpoint.transfer(model, init_from, "sources", model.source_axes(), sums)


def _differs(mixture: np.ndarray, total: np.ndarray) -> bool:
    return bool(np.square(mixture - total).sum() > _MAX_RESIDUAL * np.square(mixture).sum() + 1e-6)


def describe_shift(mixture: np.ndarray, total: np.ndarray, rate: int) -> str | None:
    """Describes the delay of a mixture against the sum of its stems, both (channels, samples), if it has one."""
    delay = describe_delay(total.mean(0), mixture.mean(0), rate) if _differs(mixture, total) else None
    return f"the mixture is not aligned with the stems: it is {delay}" if delay else None


def describe_wrong_sum(mixture: np.ndarray, total: np.ndarray) -> str | None:
    """Returns a message if a mixture differs from the sum of its stems by more than lossy coding explains."""
    if not _differs(mixture, total):
        return None
    return "the stems do not add up to the mixture: one may be missing or counted twice, or the mixture is mastered"


def check_mixture(item: Item) -> list[Item]:
    """Drops a cached song's mixture if it is not the sum of its stems, which then takes its place."""
    if "mixture" not in item.parts:
        return [item]
    rate = item.parts["mixture"].rate
    samples = min(CHECKED_SECONDS * rate, data.length(item))
    start = (data.length(item) - samples) // 2
    stems = {name: clip for name, clip in item.parts.items() if name != "mixture"}
    total = np.sum([clip.read(start, samples) for clip in stems.values()], axis=0)
    mixture = item.parts["mixture"].read(start, samples)

    if problem := describe_shift(mixture, total, rate) or describe_wrong_sum(mixture, total):
        warn_in_main_process(f"{item.name}: {problem}, so the stems' sum is used in its place")
        return [replace(item, parts=stems)]
    return [item]


def mark_musdb_validation(items: list[Item]) -> None:
    """Moves MUSDB18's validation songs to the validation split, in place. A dataset's only song is left to train on."""
    for item in items:
        title = item.name.rpartition("/")[2]
        if title in MUSDB_VALIDATION and len(items) > 1 and item.row is None:  # a table has splits of its own
            item.split = "valid"


def _hold_out_from_each_dataset(songs: data.Data, share: float) -> None:
    """Moves some training audio to validation for each data set that has none there yet.

    `data.load` holds out nothing from a small data set when a larger one exists, so synthetic songs could be all
    that is validated on. This holds out the end of each song of such a set.
    """
    validated = {item.source for item in songs.valid}
    for dataset in dict.fromkeys(item.source for item in songs.train if item.source not in validated):
        train, valid = data.hold_out([item for item in songs.train if item.source == dataset], share, new_groups=True)
        if valid:
            songs.held_out += valid
            songs.train = songs.drop_held_out([item for item in songs.train if item.source != dataset] + train)
            songs.valid = songs.valid + valid
            seconds = sum(data.clips([item])[0].seconds for item in valid)
            sentence = f"Also validating on {seconds:.0f} s held out from a smaller data set."
            if {item.name for item in valid} & {item.name for item in train}:
                sentence += " They are the ends of training songs, which are easier than new songs."
            songs.summary += f" {sentence}"
            print_in_main_process(sentence)
