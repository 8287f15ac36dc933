"""Scores of enhanced speech."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from common.audio import Sound, pad_or_trim, resample
from common.data import Item, find
from common.errors import require
from common.metrics import Scores, pesq, si_sdr, stoi
from tasks.enhance.composite import composite_scores
from tasks.enhance.data import describe_dead_half, describe_misalignment, require_pairs
from tasks.enhance.inference import Enhancer, enhance
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.streams import spooled
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Sounds, Test, scoring_device
from tasks.scoring.waveform import worst_if_silent

_RATE = 16000  # the sample rate at which all of these scores are defined


@dataclass(kw_only=True)
class Options(ScoreOptions):
    """Speech enhancement."""


def speech_scores(clean: np.ndarray, estimate: np.ndarray, rate: int, full: bool = True) -> Scores:
    """Enhancement scores of one channel, all at 16 kHz. Without `full`, only the two that validation uses."""
    clean = resample(clean, rate, _RATE)
    estimate = resample(estimate, rate, _RATE)
    scores = {"pesq": pesq(clean, estimate), "si_sdr": si_sdr(clean, estimate)}
    if full:
        scores["stoi"] = stoi(clean, estimate)
        scores |= composite_scores(clean, estimate, scores["pesq"])
    return scores


def _read(sound: Sound) -> np.ndarray:
    return sound.to(_RATE, 1).read()[0]


def _find_items(args: Options) -> list[Item]:
    """Pairs of clean and noisy speech, or with --metrics also recordings that have no clean reference."""
    has_one_column = any(column.startswith("audio=") for column in args.columns)
    items = find(args.dataset, "speech" if has_one_column else "pairs", args, "test")
    if any("clean" in item.parts for item in items):
        require_pairs(items)
    else:
        remedy = "give clean/ and noisy/ folders with matching names, or score without them by --metrics dnsmos mos"
        require(args.metrics, f"{', '.join(args.dataset)} has no clean references: {remedy}")
    return items


def _prepare(sounds: Sounds) -> Sounds:
    if "clean" not in sounds:
        return {"noisy": sounds.get("noisy") or sounds["audio"]}
    clean = spooled(sounds["clean"].to(_RATE, 1))
    reference = _read(clean)
    noisy = _read(sounds["noisy"])
    problem = describe_dead_half(reference.std(), noisy.std()) or describe_misalignment(reference, noisy, _RATE)
    require(not problem, str(problem))
    return {"clean": clean, "noisy": sounds["noisy"]}


def _enhanced(system: Enhancer | OutputFolder, item: Item, sounds: Sounds) -> Sound:
    if not isinstance(system, OutputFolder):
        return spooled(enhance(system, sounds["noisy"]).to(_RATE, 1))
    return system.open(item, sounds["noisy"], aligned=True)


def make_test(systems: Sequence[Enhancer | OutputFolder], args: Options) -> Test:
    """Compares each system's output with the clean speech. The baseline is the noisy input."""
    items = _find_items(args)
    quality = QualityEstimators(args.metrics, scoring_device(args.device))

    def score(item: Item, sounds: Sounds, estimate: Sound) -> Scores:
        if "clean" not in sounds:
            return quality(estimate)
        clean = _read(sounds["clean"])
        scores = speech_scores(clean, pad_or_trim(_read(estimate), len(clean)), _RATE)
        return worst_if_silent(scores, sounds["clean"], estimate) | quality(estimate)

    scorers = [Scorer(partial(_enhanced, system), score) for system in systems]
    noisy_input = Scorer(lambda item, sounds: sounds["noisy"], score)
    return Test(items, scorers, {"noisy input": noisy_input}, _prepare)
