"""Scores of bandwidth extension. A `pair` is a sound with two channels: the full-band reference and the estimate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import scipy

from common.audio import Sound, pad_or_trim
from common.data import Item, find
from common.errors import require, warn
from common.metrics import PESQ_SECONDS, Scores, energy, energy_ratio_db, mean, pesq
from tasks.bwe.data import sinc_downsample
from tasks.bwe.envelope import HeldOutEnvelopes, extend_with_envelope
from tasks.bwe.inference import BandwidthExtender, detect_bandwidths, extend_from_each
from tasks.bwe.sinc import uses_sinc
from tasks.degrade.bandwidth import MIN_BANDWIDTH
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.streams import equal_pieces, frames, spooled, stacked
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Sounds, Test, networks_among, scoring_device
from tasks.scoring.waveform import per_segment, segmental_snr, worst_if_silent

_HOP = 512
_DEFAULT_RATE = 48000  # the rate at which folders are scored when no checkpoint sets one


@dataclass(kw_only=True)
class Options(ScoreOptions):
    """Bandwidth extension."""

    input_rate: int = 16000  # sample rate to which the test files are reduced before they are extended


def _lsd(pair: Sound, window: np.ndarray, floor: Callable[[np.ndarray], np.ndarray], first_bin: int = 0) -> float:
    """The mean log-spectral distance, from `first_bin` up. `floor` keeps the power above zero."""
    distances: list[float] = []
    for batch in frames(pair, len(window), _HOP, centred=True):
        power = np.abs(scipy.fft.rfft(batch * window.astype(np.float32))) ** 2  # (2, frames, bins)
        reference, estimate = np.log10(floor(power[..., first_bin:]))
        distances += np.sqrt(np.square(reference - estimate).mean(1)).tolist()
    return float(np.mean(distances))


def _pair_scores(pair: Sound, input_rate: int, full: bool = True) -> Scores:
    """All scores, each from its own streaming pass."""
    samples = 0
    signal_energy = 0.0
    error_energy = 0.0
    for reference, estimate in pair.blocks():
        samples += len(reference)
        signal_energy += energy(reference)
        error_energy += energy(reference - estimate)

    # AP-BWE's distance, over all bins and over the band that the input lacks.
    ap_bwe_lsd = partial(_lsd, pair, np.hanning(2049)[:-1], lambda power: np.maximum(power, 1e-8))
    scores = {
        "lsd": ap_bwe_lsd(),
        "lsd_high": ap_bwe_lsd(first_bin=1024 * input_rate // pair.rate),
        "snr": energy_ratio_db(signal_energy, error_energy),
    }
    if full:
        mdctgan_window = scipy.signal.windows.kaiser_bessel_derived(1024, 12 * np.pi)
        scores["lsd_mdctgan"] = _lsd(pair, mdctgan_window, lambda power: power + 1e-6)
        scores["mse"] = error_energy / samples if samples else math.nan
        scores["ssnr"] = mean(per_segment(pair, segmental_snr).tolist())
        pesq_pieces = equal_pieces(pair.to(16000, 2), PESQ_SECONDS)
        scores["pesq"] = mean(pesq(reference, estimate) for reference, estimate in pesq_pieces)
    return scores


def bandwidth_scores(wide: np.ndarray, estimate: np.ndarray, rate: int, input_rate: int, full: bool = True) -> Scores:
    """Bandwidth extension scores of one channel. Without `full`, only those that validation uses."""
    pair = np.stack([wide, pad_or_trim(estimate, len(wide))])
    return _pair_scores(Sound.of(pair, rate), input_rate, full)


def validation_scores(narrow: Sound, wide: Sound, extended: Sound) -> Scores:
    """LSD and SNR of `extended` against `wide`. With `narrow` as `extended`, they are those of plain resampling."""
    return bandwidth_scores(wide.read()[0], extended.to(wide.rate, 1).read()[0], wide.rate, narrow.rate, full=False)


def _extended(system: BandwidthExtender | OutputFolder, item: Item, sounds: Sounds) -> Sound:
    narrow = sounds["narrow"]
    if isinstance(system, OutputFolder):
        return system.open(item, narrow, aligned=True)
    if uses_sinc(system.config) and "wide" in sounds:  # such a model has learned only from this resampler's inputs
        narrow = sinc_downsample(sounds["wide"].to(system.config.sample_rate, 1), narrow.rate)
    return extend_from_each(system, narrow, detect_bandwidths(system, narrow))


def make_test(systems: Sequence[BandwidthExtender | OutputFolder], args: Options) -> Test:
    """Reduces each file to --input_rate, and compares its extension with the original."""
    networks = networks_among(systems)
    rate = networks[0].config.sample_rate if networks else _DEFAULT_RATE
    min_rate = 2 * MIN_BANDWIDTH
    require(min_rate <= args.input_rate < rate, f"--input_rate must lie between {min_rate} and {rate}")
    for trained_rate in (network.config.input_rate for network in networks):
        require(trained_rate in (0, args.input_rate), f"a checkpoint was trained only for --input_rate {trained_rate}")
    items = find(args.dataset, "speech", args, "test")
    quality = QualityEstimators(args.metrics, scoring_device(args.device))

    def prepare(sounds: Sounds) -> Sounds:
        audio = sounds["audio"]
        if audio.rate > args.input_rate:
            return {"wide": spooled(audio.to(rate, 1)), "narrow": audio.to(args.input_rate, 1)}
        # A real narrow-band recording has no reference, so only --metrics can score it.
        require(args.metrics, f"its rate is not above --input_rate {args.input_rate}")
        require(audio.rate >= min_rate, f"its rate is under the {min_rate} Hz that extension needs")
        return {"narrow": audio.to(audio.rate, 1)}

    def score(item: Item, sounds: Sounds, extended: Sound | None) -> Scores:
        if extended is None:
            return {}
        estimate = spooled(extended.to(rate, 1))
        if "wide" not in sounds:
            return quality(estimate)
        pair = stacked([sounds["wide"], estimate], sounds["wide"].stats.samples)
        return worst_if_silent(_pair_scores(pair, args.input_rate), sounds["wide"], estimate) | quality(estimate)

    @cache
    def envelopes() -> HeldOutEnvelopes:
        return HeldOutEnvelopes(items, rate, args.input_rate)

    def with_fixed_envelope(item: Item, sounds: Sounds) -> Sound | None:
        envelope = envelopes().for_item(item)
        if envelope is None:
            warn(f"{item.name} has no fixed-envelope baseline, which is fitted on other full-band files of the set")
            return None
        return extend_with_envelope(sounds["narrow"], envelope, rate)

    scorers: list[Scorer] = [Scorer(partial(_extended, system), score) for system in systems]
    baselines: dict[str, Scorer] = {
        "plain resampling": Scorer(lambda item, sounds: sounds["narrow"], score),
        "fixed envelope": Scorer(with_fixed_envelope, score),
    }
    return Test(items, scorers, baselines, prepare)
