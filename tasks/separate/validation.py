"""Validating a separator on cached songs. Each data set (`item.source`, a --dataset entry) also gets its own scores.

Axes: S sources, C channels, T samples.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common import data, metrics
from common.audio import Sound
from common.data import Item
from common.errors import print_in_main_process
from common.metrics import Scores
from common.run import Run
from common.run.outputs import SAMPLE_SECONDS
from tasks.separate.data import song_level
from tasks.separate.inference import Separator, separate
from tasks.separate.scoring import stem_scores


def separate_song(model: Separator, item: Item, overlap: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A song's mixture (C, T), and its true and estimated stems (S, C, T)."""
    parts = {role: clip.read(0, data.length(item)) for role, clip in item.parts.items()}
    stems = np.stack([parts[name] for name in model.config.sources])
    mixture = parts["mixture"] if "mixture" in parts else stems.sum(0)
    estimate = separate(model, Sound.of(mixture, model.config.sample_rate), overlap=overlap)
    return mixture, stems, estimate.read().reshape(stems.shape)


def audible_stem_scores(sources: tuple[str, ...], stems: np.ndarray, estimates: np.ndarray) -> Scores:
    """nSDR without the stems that are 40 dB under the mixture, as one may be in a short excerpt.

    Such a stem scores about -50 dB whatever the model does, and would decide the mean.
    """
    is_audible = stems.std((1, 2), keepdims=True) >= 0.01 * stems.sum(0).std()
    return stem_scores(sources, stems * is_audible, estimates)  # which leaves all-zero stems out


def _dataset_labels(items: list[Item]) -> dict[str, str]:
    """dataset1, dataset2 and so on, if there are several. Scores are published, so they must not name a folder."""
    datasets = dict.fromkeys(item.source for item in items)
    return {dataset: f"dataset{number}" for number, dataset in enumerate(datasets, 1)} if len(datasets) > 1 else {}


def _mean_scores(items: list[Item], score: Callable[[Item], Scores]) -> Scores:
    """The means over all songs, and over each data set's, such as nsdr_bass_on_dataset2."""
    rows = metrics.gather_scores(items, lambda item: (item.source, score(item)))
    means = metrics.mean_scores([scores for _, scores in rows])
    for dataset, label in _dataset_labels(items).items():
        own = metrics.mean_scores([scores for origin, scores in rows if origin == dataset])
        means |= {f"{name}_on_{label}": value for name, value in own.items() if name.startswith("nsdr")}
    return means


def baseline_scores(items: list[Item], sources: tuple[str, ...]) -> Scores:
    """The scores of giving every source an equal share of the mixture. It also prints which data set is which."""
    for dataset, label in _dataset_labels(items).items():
        print_in_main_process(f"In the validation scores, {label} is {dataset}.")

    def score(item: Item) -> Scores:
        stems = np.stack([item.parts[name].read(0, data.length(item)) for name in sources])
        return audible_stem_scores(sources, stems, stems.mean(0, keepdims=True))

    return _mean_scores(items, score)


def score_songs(model: Separator, items: list[Item], losses: Callable[[Tensor, Tensor], dict[str, Tensor]]) -> Scores:
    """Mean nSDR, and the means of `losses(estimate, stems)`, which gets each song as (1, S, C, T) at unit RMS."""

    def score(item: Item) -> Scores:
        _, stems, estimate = separate_song(model, item, overlap=0)
        level = song_level(item)
        values = losses(torch.from_numpy(estimate / level)[None], torch.from_numpy(stems / level)[None])
        nsdr = audible_stem_scores(model.config.sources, stems, estimate)
        return nsdr | {name: value.item() for name, value in values.items()}

    return _mean_scores(items, score)


def report_samples(run: Run, items: list[Item]) -> dict[str, Sound]:
    """An excerpt of each data set's first song with its estimated and true stems, and the stems of each --preview."""
    sources = run.model.config.sources
    rate = run.model.config.sample_rate
    labels = _dataset_labels(items)
    samples = {}
    for dataset in dict.fromkeys(item.source for item in items):
        song = next(item for item in items if item.source == dataset)
        start = min(data.length(song) // 3, max(data.length(song) - SAMPLE_SECONDS * rate, 0))  # past the intro
        excerpt = data.part(song, start, SAMPLE_SECONDS * rate)
        mixture, stems, estimates = separate_song(run.model, excerpt, overlap=0.25)
        prefix = f"{labels[dataset]}, " if labels else ""
        samples[f"{prefix}mixture"] = Sound.of(mixture, rate)
        for name, stem, estimate in zip(sources, stems, estimates, strict=True):
            samples[f"{prefix}estimated {name}"] = Sound.of(estimate, rate)
            samples[f"{prefix}true {name}"] = Sound.of(stem, rate)

    def preview(mixture: Sound) -> dict[str, Sound]:
        stems = np.split(separate(run.model, mixture).read(), len(sources))
        return {f"estimated {name}": Sound.of(stem, mixture.rate) for name, stem in zip(sources, stems, strict=True)}

    return samples | run.previews(preview)
