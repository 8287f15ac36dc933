"""Scores of bandwidth extension."""

from typing import Any

import numpy as np
import scipy

from common.audio import Sound, pad_or_trim, resample
from common.data import Item, find
from common.errors import require
from common.metrics import Scores, mean, pesq
from common.metrics.waveform import ratio_db, segmental_snr, windowed_frames
from tasks.base import ScoreOptions, Test
from tasks.bwe.bandwidth import MIN_BANDWIDTH, find_bandwidth
from tasks.bwe.inference import extend


def power_spectrum(signal: np.ndarray, window: np.ndarray) -> np.ndarray:
    """(frames, bins), centred, every 512 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal, len(window) // 2), len(window))[::512]
    return np.abs(scipy.fft.rfft(frames * window.astype(np.float32))) ** 2


def bandwidth_scores(wide: np.ndarray, estimate: np.ndarray, rate: int, input_rate: int, full: bool = True) -> Scores:
    """Bandwidth extension scores of one channel. Without `full`, only those that validation uses."""

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.sqrt(np.square(np.log10(a) - np.log10(b)).mean(1)).mean())

    estimate, edge = pad_or_trim(estimate, len(wide)), 2048 * input_rate // rate // 2
    a, b = (np.maximum(power_spectrum(x, np.hanning(2049)[:-1]), 1e-8) for x in (wide, estimate))
    scores = {
        "lsd": distance(a, b),
        "lsd_high": distance(a[:, edge:], b[:, edge:]),
        "snr": ratio_db(wide, wide - estimate),
    }
    if full:
        window = scipy.signal.windows.kaiser_bessel_derived(1024, 12 * np.pi)
        scores["lsd_mdctgan"] = distance(*(power_spectrum(x, window) + 1e-6 for x in (wide, estimate)))
        scores["mse"] = float(np.square(wide - estimate).mean())
        scores["ssnr"] = mean(segmental_snr(*(windowed_frames(x, rate) for x in (wide, estimate))))
        scores["pesq"] = pesq(*(resample(x, rate, 16000) for x in (wide, estimate)))
    return scores


def bwe_test(model: Any, args: ScoreOptions) -> Test:
    rate = model.config.sample_rate
    require(
        2 * MIN_BANDWIDTH <= args.input_rate < rate, f"--input_rate must lie between {2 * MIN_BANDWIDTH} and {rate}"
    )

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        require(sounds["audio"].rate > args.input_rate, f"its rate is not above --input_rate {args.input_rate}")
        wide, narrow = sounds["audio"].to(rate, 1).read()[0], sounds["audio"].to(args.input_rate, 1)
        ours, baseline = (
            bandwidth_scores(wide, sound.read()[0], rate, args.input_rate)
            for sound in (extend(model, narrow, find_bandwidth(narrow)), narrow.to(rate, 1))
        )
        return ours, baseline

    return Test(find(args.dataset, "speech", args, "test"), score)
