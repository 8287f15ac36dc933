"""Validating a separator on cached songs, with each data set (`item.source`, a --dataset entry) scored by itself."""

import re
from pathlib import PurePath

import numpy as np
from accelerate import PartialState

from common import data, metrics
from common.audio import Sound
from common.data import Item, hold_out
from common.metrics import Scores
from common.run import SAMPLE_SECONDS
from tasks.separate.inference import Separator, separate
from tasks.separate.scoring import stem_scores


def hold_out_from_each_dataset(songs: data.Data, share: float) -> None:
    """Moves some training audio to validation for each data set that has none there yet.

    `data.load` holds out nothing from a small data set when a larger one exists, so synthetic songs could be all
    that is validated on. This holds out the end of each song of such a set.
    """
    validated = {item.source for item in songs.valid}
    for dataset in dict.fromkeys(item.source for item in songs.train if item.source not in validated):
        train, valid = hold_out([item for item in songs.train if item.source == dataset], share, new_groups=True)
        if valid:
            songs.held_out += valid
            songs.train = songs.drop_held_out([item for item in songs.train if item.source != dataset] + train)
            songs.valid = songs.valid + valid
            seconds = sum(data.clips([item])[0].seconds for item in valid)
            sentence = f"Also validating on {seconds:.0f} s held out from a smaller data set."
            if {item.name for item in valid} & {item.name for item in train}:
                sentence += " They are the ends of training songs, which are easier than new songs."
            songs.summary += f" {sentence}"
            PartialState().print(sentence)


def separate_track(model: Separator, item: Item, overlap: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A song's mixture (channels, samples), and its true and estimated stems (sources, channels, samples)."""
    parts = {role: clip.read(0, data.length(item)) for role, clip in item.parts.items()}
    stems = np.stack([parts[name] for name in model.config.sources])
    mixture = parts["mixture"] if "mixture" in parts else stems.sum(0)
    estimate = separate(model, Sound.of(mixture, model.config.sample_rate), overlap=overlap)
    return mixture, stems, estimate.read().reshape(stems.shape)


def _short_names(datasets: list[str]) -> dict[str, str]:
    """Names for score keys: the last one or two folders of each path, as far as the paths differ."""
    paths = [PurePath(dataset).parts for dataset in datasets]
    while min(map(len, paths)) > 1 and len({parts[0] for parts in paths}) == 1:
        paths = [parts[1:] for parts in paths]
    names = [re.sub(r"[^\w-]+", "_", " ".join(parts[-2:])).strip("_") for parts in paths]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    return dict(zip(datasets, names, strict=True))


def audible_stem_scores(sources: tuple[str, ...], stems: np.ndarray, estimates: np.ndarray) -> Scores:
    """nSDR without the stems that are 40 dB under the mixture, as one may be in a short excerpt.

    Such a stem scores about -50 dB whatever the model does, and would decide the mean.
    """
    is_audible = stems.std((1, 2), keepdims=True) >= 0.01 * stems.sum(0).std()
    return stem_scores(sources, stems * is_audible, estimates)  # which leaves all-zero stems out


def means_by_dataset(items: list[Item], rows: list[tuple[str, Scores]]) -> Scores:
    """The means of (data set, scores) rows. With several data sets it adds their own, such as nsdr_bass_on_real."""
    means = metrics.mean_scores([scores for _, scores in rows])
    datasets = list(dict.fromkeys(item.source for item in items))
    if len(datasets) > 1:
        for dataset, short_name in _short_names(datasets).items():
            own = metrics.mean_scores([scores for origin, scores in rows if origin == dataset])
            means |= {f"{name}_on_{short_name}": value for name, value in own.items() if name.startswith("nsdr")}
    return means


def baseline_scores(items: list[Item], sources: tuple[str, ...]) -> Scores:
    """The scores of giving every source an equal share of the mixture."""

    def score(item: Item) -> tuple[str, Scores]:
        stems = np.stack([item.parts[name].read(0, data.length(item)) for name in sources])
        return item.source, audible_stem_scores(sources, stems, stems.mean(0, keepdims=True))

    return means_by_dataset(items, metrics.gather_scores(items, score))


def sample_stems(model: Separator, items: list[Item]) -> dict[str, Sound]:
    """For the report, an excerpt of each data set's first song: its mixture, and each estimated and true stem."""
    rate = model.config.sample_rate
    short_names = _short_names(list(dict.fromkeys(item.source for item in items)))
    samples = {}
    for dataset, short_name in short_names.items():
        song = next(item for item in items if item.source == dataset)
        start = min(data.length(song) // 3, max(data.length(song) - SAMPLE_SECONDS * rate, 0))  # past the intro
        mixture, stems, estimates = separate_track(model, data.part(song, start, SAMPLE_SECONDS * rate), overlap=0.25)
        prefix = f"{short_name}, " if len(short_names) > 1 else ""
        samples[f"{prefix}mixture"] = Sound.of(mixture, rate)
        for name, stem, estimate in zip(model.config.sources, stems, estimates, strict=True):
            samples[f"{prefix}estimated {name}"] = Sound.of(estimate, rate)
            samples[f"{prefix}true {name}"] = Sound.of(stem, rate)
    return samples


def separate_preview(model: Separator, mixture: Sound) -> dict[str, Sound]:
    """The estimated stems of a --preview file, by name."""
    stems = np.split(separate(model, mixture).read(), len(model.config.sources))
    named = zip(model.config.sources, stems, strict=True)
    return {f"estimated {name}": Sound.of(stem, mixture.rate) for name, stem in named}
