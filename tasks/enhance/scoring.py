"""Scores of enhanced speech."""

from typing import Any

import numpy as np

from common.audio import Sound, pad_or_trim, resample
from common.data import Item, find
from common.errors import require
from common.metrics import Scores, pesq, si_sdr, stoi
from tasks.base import ScoreOptions, Test
from tasks.enhance.composite import composite_scores
from tasks.enhance.dataset import describe_misalignment, require_pairs
from tasks.enhance.inference import enhance


def speech_scores(clean: np.ndarray, estimate: np.ndarray, rate: int, full: bool = True) -> Scores:
    """Enhancement scores of one channel, all at 16 kHz. Without `full`, only the two that validation uses."""
    clean, estimate = resample(clean, rate, 16000), resample(estimate, rate, 16000)
    scores = {"pesq": pesq(clean, estimate), "si_sdr": si_sdr(clean, estimate)}
    if full:
        scores |= {"stoi": stoi(clean, estimate)} | composite_scores(clean, estimate, scores["pesq"])
    return scores


def enhance_test(model: Any, args: ScoreOptions) -> Test:
    items = find(args.dataset, "pairs", args, "test")
    require_pairs(items)

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        cleaned = enhance(model, sounds["noisy"])
        clean, noisy, estimate = (x.to(16000, 1).read()[0] for x in (sounds["clean"], sounds["noisy"], cleaned))
        problem = describe_misalignment(clean, noisy, 16000)
        require(not problem, str(problem))
        ours, baseline = (speech_scores(clean, pad_or_trim(x, len(clean)), 16000) for x in (estimate, noisy))
        return ours, baseline

    return Test(items, score)
