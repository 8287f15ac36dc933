"""Scores of separated stems. Arrays are (sources, channels, samples); a `Sound` has one stem after another."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from common.audio import Blocks, Sound
from common.data import SLACK_SECONDS, Item, find
from common.errors import require, warn
from common.metrics import Scores, energy, mean, ratio_db
from tasks.alignment import describe_unequal_lengths
from tasks.scoring.streams import pieces, stacked
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Sounds, Test, networks_among
from tasks.separate.data import CHECKED_SECONDS, describe_shift, describe_wrong_sum, require_stems
from tasks.separate.inference import Separator, check_separation, separate
from tasks.separate.merging import merge_stems


@dataclass(kw_only=True)
class Options(ScoreOptions):
    """Music source separation."""

    shifts: int = 1  # average this many passes, each with a different small delay
    overlap: float = 0.25  # fraction by which consecutive chunks overlap
    museval: bool = False  # also report museval's SDR


def _median(values: Sequence[float]) -> float:
    return float(np.median(values)) if values else math.nan


class _NsdrMeter:
    """The MDX challenge's SDR over whole tracks, gathered piece by piece."""

    def __init__(self, names: Sequence[str]) -> None:
        self.stem_energy = dict.fromkeys(names, 0.0)
        self.error_energy = dict.fromkeys(names, 0.0)

    def add(self, stems: np.ndarray, estimates: np.ndarray) -> None:
        for name, stem, estimate in zip(self.stem_energy, stems, estimates, strict=True):
            self.stem_energy[name] += energy(stem)
            self.error_energy[name] += energy(stem - estimate)

    def scores(self) -> Scores:
        scores = {}
        for name, stem_energy in self.stem_energy.items():
            ratio = (stem_energy + 1e-7) / (self.error_energy[name] + 1e-7)
            # A silent stem is not scored: its ratio would measure only the constant 1e-7.
            scores[f"nsdr_{name}"] = 10 * math.log10(ratio) if stem_energy else math.nan
        return {"nsdr": mean(scores.values())} | scores


class _MusevalMeter:
    """museval's SDR. Its distortion filters cancel out of the SDR of images, which leaves a ratio per window."""

    def __init__(self, names: Sequence[str], rate: int) -> None:
        self.ratios: dict[str, list[float]] = {name: [] for name in names}
        self.rate = rate
        self.is_first_window = True

    def add(self, stems: np.ndarray, estimates: np.ndarray) -> None:
        """Takes the next second. Like museval, it skips a partial last window, and any with a silent stem.

        Unlike museval, it counts a window with a silent estimate, which would otherwise flatter a system.
        """
        is_partial = stems.shape[-1] < self.rate and not self.is_first_window
        self.is_first_window = False
        has_silence = not all(source.sum(0).any() for source in stems)
        if is_partial or has_silence:
            return
        for name, stem, estimate in zip(self.ratios, stems, estimates, strict=True):
            self.ratios[name].append(ratio_db(stem, stem - estimate))

    def scores(self) -> Scores:
        return {f"museval_sdr_{name}": _median(ratios) for name, ratios in self.ratios.items()}


def stem_scores(names: Sequence[str], stems: np.ndarray, estimates: np.ndarray) -> Scores:
    """The nSDR of each stem, and their mean."""
    meter = _NsdrMeter(names)
    meter.add(stems, np.broadcast_to(estimates, stems.shape))
    return meter.scores()


def museval_scores(names: Sequence[str], stems: np.ndarray, estimates: np.ndarray, rate: int) -> Scores:
    """museval's SDR of each stem: the median over windows of one second."""
    meter = _MusevalMeter(names, rate)
    for start in range(0, stems.shape[-1], rate):
        meter.add(stems[..., start : start + rate], estimates[..., start : start + rate])
    return meter.scores()


def museval_medians(rows: Sequence[Scores]) -> Scores:
    """The median over tracks for each source, and their mean."""
    medians = {}
    for key in rows[0]:
        if key.startswith("museval_sdr_"):
            values = [row[key] for row in rows if math.isfinite(row[key])]
            medians[key.replace("sdr_", "sdr_median_", 1)] = _median(values)
    if not medians:
        return {}
    return {"museval_sdr_median": mean(medians.values())} | medians


def _middle_excerpts(sounds: Sounds, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """An excerpt (channels, samples) from the middle of the mixture, and the same of the sum of the stems."""
    mixture = sounds["mixture"]
    size = CHECKED_SECONDS * mixture.rate
    all_pieces = pieces(stacked([mixture, sounds["stems"]], samples), samples, size)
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
    if "mixture" in parts:
        seconds = {role: length / rate for role, length in lengths.items()}
        require(lengths["mixture"] >= full_length, str(describe_unequal_lengths(seconds)))
        prepared = {"stems": stems, "mixture": stacked([parts["mixture"]], samples)}
        shift = describe_shift(*_middle_excerpts(prepared, samples), rate)
        require(not shift, str(shift))
        return prepared

    def summed() -> Blocks:
        for block in stems.blocks():
            yield block.reshape(len(names), channels, -1).sum(0)

    return {"stems": stems, "mixture": Sound(rate, channels, summed)}


def _open_stems(folder: OutputFolder, names: Sequence[str], item: Item, sounds: Sounds) -> Sound:
    mixture = sounds["mixture"]
    stems = [folder.open(item, mixture, [f"{{name}}/{name}"]) for name in names]
    samples = mixture.stats.samples
    estimates = stacked([stem.to(mixture.rate, mixture.channels) for stem in stems], samples)
    shift = describe_shift(*_middle_excerpts({"mixture": mixture, "stems": estimates}, samples), mixture.rate)
    require(not shift, f"in {folder.path}, {shift}")
    return estimates


def _separated(model: Separator, names: Sequence[str], args: Options, item: Item, sounds: Sounds) -> Sound:
    """The model's stems in the order of `names`, which may not be its own."""
    stems = separate(model, sounds["mixture"], args.shifts, args.overlap)
    order = [model.config.sources.index(name) for name in names]

    def blocks() -> Blocks:
        for block in stems.blocks():
            by_source = np.split(block, len(names))
            yield np.concatenate([by_source[index] for index in order])

    return Sound(stems.rate, stems.channels, blocks)


def _equal_shares(item: Item, sounds: Sounds) -> Sound:
    """The baseline's stems. It runs once for each song, so it also names a mixture that is not the stems' sum."""
    mixture = sounds["mixture"]
    if "mixture" in item.parts and (problem := describe_wrong_sum(*_middle_excerpts(sounds, mixture.stats.samples))):
        warn(f"{item.name}: {problem}")
    sources = sounds["stems"].channels // mixture.channels

    def blocks() -> Blocks:
        for block in mixture.blocks():
            yield np.tile(block / sources, (sources, 1))

    return Sound(mixture.rate, sources * mixture.channels, blocks)


def make_test(systems: Sequence[Separator | OutputFolder], args: Options) -> Test:
    """Compares each system's stems with the true ones. The sources are the first checkpoint's, or else the set's."""
    check_separation(args.shifts, args.overlap)
    require(not args.metrics, "--metrics does not apply to separate: its estimates are for speech")
    networks = networks_among(systems)
    items = find(args.dataset, "songs", args, "test")
    wanted = networks[0].config.sources if networks else ()
    merge_stems(items, wanted)
    names = require_stems(items, wanted)
    for network in networks:
        sources = network.config.sources
        described = f"one has {', '.join(names)}, and another {', '.join(sources)}"
        require(set(sources) == set(names), f"the checkpoints must have the same sources, but {described}")

    def score(item: Item, sounds: Sounds, estimates: Sound) -> Scores:
        mixture = sounds["mixture"]
        samples = mixture.stats.samples
        meters: list[_NsdrMeter | _MusevalMeter] = [_NsdrMeter(names)]
        if args.museval:
            meters.append(_MusevalMeter(names, mixture.rate))
        for second in pieces(stacked([sounds["stems"], estimates], samples), samples, mixture.rate):
            true_stems, estimated_stems = second.reshape(2, len(names), mixture.channels, -1)
            for meter in meters:
                meter.add(true_stems, estimated_stems)
        return {name: value for meter in meters for name, value in meter.scores().items()}

    scorers = []
    for system in systems:
        if isinstance(system, OutputFolder):
            scorers.append(Scorer(partial(_open_stems, system, names), score))
        else:
            scorers.append(Scorer(partial(_separated, system, names, args), score))
    baselines = {"equal shares of the mixture": Scorer(_equal_shares, score)}
    return Test(items, scorers, baselines, partial(_prepare, names), museval_medians)
