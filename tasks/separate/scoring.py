"""Scores of separated stems. Arrays are (sources, channels, samples); a `Sound` has one stem after another."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from common.audio import Sound, scaled
from common.data import SLACK_SECONDS, Item, find
from common.errors import require, warn
from common.metrics import Scores, energy, mean, ratio_db
from tasks.alignment import describe_unequal_lengths
from tasks.scoring.streams import pieces, spooled, stacked
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Sounds, Test, networks_among
from tasks.separate.data import CHECKED_SECONDS, choose_sources, describe_shift, describe_wrong_sum
from tasks.separate.inference import Separator, check_separation, separate, sum_stems


@dataclass(kw_only=True)
class Options(ScoreOptions):
    """Music source separation."""

    shifts: int = 1  # average this many passes, each with a different small delay
    overlap: float = 0.25  # fraction by which consecutive chunks overlap
    museval: bool = False  # also report museval's SDR


def _median(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return float(np.median(finite)) if finite else math.nan


def _energies(stems: np.ndarray, estimates: np.ndarray) -> np.ndarray:
    """The energy of each stem and of its error, (sources, 2)."""
    return np.array([[energy(stem), energy(stem - estimate)] for stem, estimate in zip(stems, estimates, strict=True)])


def _nsdr(names: Sequence[str], energies: np.ndarray) -> Scores:
    """The MDX challenge's SDR of each stem, and their mean. A silent stem's ratio would measure only the 1e-7."""
    scores = {}
    for name, (stem, error) in zip(names, energies, strict=True):
        scores[f"nsdr_{name}"] = 10 * math.log10((stem + 1e-7) / (error + 1e-7)) if stem else math.nan
    return {"nsdr": mean(scores.values())} | scores


def _window_sdr(stems: np.ndarray, estimates: np.ndarray) -> list[float]:
    """museval's SDR of each stem in one window. Its distortion filters cancel out of the SDR of images.

    Like museval, it skips a window with a silent stem. It counts one with a silent estimate, which museval skips too,
    since that would flatter a system.
    """
    if not all(stem.sum(0).any() for stem in stems):
        return [math.nan] * len(stems)
    return [ratio_db(stem, stem - estimate) for stem, estimate in zip(stems, estimates, strict=True)]


def stem_scores(names: Sequence[str], stems: np.ndarray, estimates: np.ndarray) -> Scores:
    """nSDR of stems that are in memory. One estimate may stand for all."""
    return _nsdr(names, _energies(stems, np.broadcast_to(estimates, stems.shape)))


def song_scores(names: Sequence[str], stems: Sound, estimates: Sound, museval: bool) -> Scores:
    """nSDR of a song of any length. `museval` adds the median SDR of its windows of one second."""
    samples = stems.stats.samples
    energies = np.zeros((len(names), 2))
    windows: list[list[float]] = []
    for second in pieces(stacked([stems, estimates], samples), samples, stems.rate):
        true_stems, estimated_stems = second.reshape(2, len(names), -1, second.shape[1])
        energies += _energies(true_stems, estimated_stems)
        # A partial window counts only if it is the only one.
        if museval and (second.shape[1] == stems.rate or not windows):
            windows.append(_window_sdr(true_stems, estimated_stems))

    scores = _nsdr(names, energies)
    if museval:
        scores |= {f"museval_sdr_{name}": _median(sdrs) for name, sdrs in zip(names, np.array(windows).T, strict=True)}
    return scores


def museval_medians(rows: Sequence[Scores]) -> Scores:
    """The median over tracks for each source, and their mean."""
    keys = [key for key in rows[0] if key.startswith("museval_sdr_")]
    medians = {key.replace("sdr_", "sdr_median_", 1): _median(row[key] for row in rows) for key in keys}
    if not medians:
        return {}
    return {"museval_sdr_median": mean(medians.values())} | medians


def _middle_excerpts(mixture: Sound, stems: Sound) -> tuple[np.ndarray, np.ndarray]:
    """An excerpt (channels, samples) from the middle of the mixture, and the same of the sum of the stems."""
    samples = mixture.stats.samples
    size = CHECKED_SECONDS * mixture.rate
    all_pieces = pieces(stacked([mixture, stems], samples), samples, size)
    middle = next(itertools.islice(all_pieces, samples // size // 2, None))
    by_part = middle.reshape(-1, mixture.channels, middle.shape[1])
    return by_part[0], by_part[1:].sum(0)


def _prepare(names: Sequence[str], sounds: Sounds) -> Sounds:
    """The stems and their mixture, at one rate, channel count and length. Stems that end early are padded."""
    rate = sounds[names[0]].rate
    channels = max(sound.channels for sound in sounds.values())
    parts = {role: sound.to(rate, channels) for role, sound in sounds.items()}
    lengths = {role: part.stats.samples for role, part in parts.items()}
    full_length = max(lengths.values()) - SLACK_SECONDS * rate  # codecs add padding
    samples = min(length for length in lengths.values() if length >= full_length)
    stems = stacked([parts[name] for name in names], samples)
    if "mixture" not in parts:
        return {"stems": stems, "mixture": sum_stems(stems, len(names), [range(len(names))])}

    seconds = {role: length / rate for role, length in lengths.items()}
    require(lengths["mixture"] >= full_length, str(describe_unequal_lengths(seconds)))
    mixture = stacked([parts["mixture"]], samples)
    shift = describe_shift(*_middle_excerpts(mixture, stems), rate)
    require(not shift, str(shift))
    return {"stems": stems, "mixture": mixture}


def _estimates(system: Separator | OutputFolder, names: list[str], args: Options, item: Item, sounds: Sounds) -> Sound:
    """A system's stems in the order of `names`, which may not be a model's own."""
    mixture = sounds["mixture"]
    if not isinstance(system, OutputFolder):
        order = [[system.config.sources.index(name)] for name in names]
        separated = separate(system, mixture, args.shifts, args.overlap)
        return spooled(sum_stems(separated, len(names), order))  # which refuses NaN, rather than let it leave the mean
    stems = [system.open(item, mixture, [f"{{name}}/{name}"]) for name in names]
    estimates = stacked([stem.to(mixture.rate, mixture.channels) for stem in stems], mixture.stats.samples)
    shift = describe_shift(*_middle_excerpts(mixture, estimates), mixture.rate)
    require(not shift, f"in {system.path}, {shift}")
    return estimates


def _equal_shares(sources: int, item: Item, sounds: Sounds) -> Sound:
    """The baseline's stems. It runs once for each song, so it also names a mixture that is not the stems' sum."""
    mixture = sounds["mixture"]
    if "mixture" in item.parts and (problem := describe_wrong_sum(*_middle_excerpts(mixture, sounds["stems"]))):
        warn(f"{item.name}: {problem}")
    share = scaled(mixture, 1 / sources)
    return sum_stems(share, count=1, groups=[[0]] * sources)  # that one stem, once for each source


def make_test(systems: Sequence[Separator | OutputFolder], args: Options) -> Test:
    """Compares each system's stems with the true ones. The sources are the first checkpoint's, or else the set's."""
    check_separation(args.shifts, args.overlap)
    require(not args.metrics, "--metrics does not apply to separate: its estimates are for speech")
    networks = networks_among(systems)
    items = find(args.dataset, "songs", args, "test")
    names = choose_sources(items, networks[0].config.sources if networks else ())
    for network in networks:
        sources = network.config.sources
        described = f"one has {', '.join(names)}, and another {', '.join(sources)}"
        require(set(sources) == set(names), f"the checkpoints must have the same sources, but {described}")

    def score(item: Item, sounds: Sounds, estimates: Sound) -> Scores:
        return song_scores(names, sounds["stems"], estimates, args.museval)

    scorers = [Scorer(partial(_estimates, system, names, args), score) for system in systems]
    baselines = {"equal shares of the mixture": Scorer(partial(_equal_shares, len(names)), score)}
    return Test(items, scorers, baselines, partial(_prepare, names), museval_medians)
