"""Scores of separated stems."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.audio import Sound
from common.data import Item, find
from common.metrics import Scores, mean
from common.metrics.waveform import ratio_db
from tasks.base import ScoreOptions, Test
from tasks.separate.dataset import require_stems
from tasks.separate.inference import check_separation, separate


def stem_scores(names: Sequence[str], stems: np.ndarray, estimates: np.ndarray) -> Scores:
    """nSDR of each of (sources, channels, samples), and their mean. A silent stem's would only measure its 1e-7."""
    scores = {}
    for name, stem, estimate in zip(names, stems, np.broadcast_to(estimates, stems.shape), strict=True):
        energy, error = (float(np.square(x).sum(dtype=np.float64)) + 1e-7 for x in (stem, stem - estimate))
        scores[f"nsdr_{name}"] = 10 * math.log10(energy / error) if stem.any() else math.nan
    return {"nsdr": mean(scores.values())} | scores


def museval_scores(names: Sequence[str], stems: np.ndarray, estimates: np.ndarray, rate: int) -> Scores:
    """museval's SDR. Its distortion filters cancel out of the SDR of images, which leaves a ratio per window.

    Like museval, it skips a window in which any source or estimate is silent.
    """
    windows = [slice(start, start + rate) for start in range(0, max(stems.shape[-1] - rate, 0) + 1, rate)]
    windows = [w for w in windows if all(x[..., w].sum(1).any(-1).all() for x in (stems, estimates))]
    scores = {}
    for name, stem, estimate in zip(names, stems, estimates, strict=True):
        ratios = [ratio_db(stem[:, w], stem[:, w] - estimate[:, w]) for w in windows]
        scores[f"museval_sdr_{name}"] = float(np.median(ratios)) if ratios else math.nan
    return scores


def museval_medians(rows: Sequence[Scores]) -> Scores:
    """The median over tracks for each source, and their mean."""
    medians = {}
    for key in (key for key in rows[0] if key.startswith("museval_sdr_")):
        values = [row[key] for row in rows if math.isfinite(row[key])]
        medians[key.replace("sdr_", "sdr_median_", 1)] = float(np.median(values)) if values else math.nan
    return {"museval_sdr_median": mean(medians.values())} | medians if medians else {}


def separate_test(model: Any, args: ScoreOptions) -> Test:
    items, names = find(args.dataset, "songs", args, "test"), model.config.sources
    require_stems(items, names)
    check_separation(args.shifts, args.overlap)

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        rate, channels = sounds[names[0]].rate, max(sound.channels for sound in sounds.values())
        parts = {role: sound.to(rate, channels).read() for role, sound in sounds.items()}
        samples = min(part.shape[1] for part in parts.values())
        stems = np.stack([parts[name][:, :samples] for name in names])
        mixture = parts["mixture"][:, :samples] if "mixture" in parts else stems.sum(0)
        estimate = separate(model, Sound.of(mixture, rate), args.shifts, args.overlap).read()
        ours, baseline = (
            stem_scores(names, stems, x) | (museval_scores(names, stems, x, rate) if args.museval else {})
            for x in (estimate.reshape(stems.shape), np.broadcast_to(mixture / len(names), stems.shape))
        )
        return ours, baseline

    return Test(items, score, museval_medians)
