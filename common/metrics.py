"""Scores of one signal against its reference. A score that does not exist is NaN, and is never averaged."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy
from accelerate import PartialState
from accelerate.utils import gather_object

from . import composite
from .audio import fit, resample

Scores = dict[str, float]
T = TypeVar("T")
PESQ_SECONDS = 15  # the library overruns a table on longer audio with many pauses
VARIANTS = {
    "loss": "the training loss",
    "pesq": "wide-band P.862.2 at 16 kHz",
    "stoi": "classic, not extended",
    "si_sdr": "dB, zero-mean signals",
    "ssnr": "dB, 30 ms frames clamped to -10..35",
    "csig": "Loizou's composite with wide-band PESQ",
    "cbak": "Loizou's composite with wide-band PESQ",
    "covl": "Loizou's composite with wide-band PESQ",
    "nsdr": "dB, over whole tracks; silent stems are not scored",
    "museval_sdr": "dB, BSS Eval v4, median over 1 s windows; not comparable with nsdr",
    "museval_sdr_median": "dB, the median over tracks, as papers report it",
    "lsd": "AP-BWE's: FFT 2048, hop 512, Hann, log10 power clamped at 1e-8",
    "lsd_high": "the same, above half the input rate",
    "lsd_mdctgan": "mdctGAN's: FFT 1024, hop 512, KBD, log10 of power + 1e-6",
    "mse": "of the waveform",
    "snr": "dB, whole file",
    "cross_entropy": "nats a sample; its baseline predicts from the previous sample alone",
    "bitrate": "bit/s, from the unigram entropy of all units",
    "perplexity": "of the use of codes over all units",
    "code_usage": "share of the codes that occur",
    "cer": "character error rate against the recogniser's transcript of the source",
    "cer_pooled": "the same over all characters at once",
    "heard_as_target": "share that the voice judge gives to the target",
    "judge_accuracy": "of that judge on real audio that it was not fitted on",
    "speaker_from_units": "share of speakers named from units alone; the baseline is chance",
    "mel_distance": "dB, 80 bands to 8 kHz, floored 60 dB under the peak; a singer rebuilt in their own voice",
    "pitch_cents": "mean absolute error over frames voiced in both, by SwiftF0",
    "in_tune": "share of the source's voiced frames sung within 50 cents, by SwiftF0",
    "voicing": "share of frames that agree on being voiced",
    "likeness": "log-likelihood of a frame under the voice judge's model of that singer; higher is more alike",
}


def variant(name: str) -> str:
    """Scores of one source, such as nsdr_bass, share the variant of their mean."""
    prefixes = [key for key in VARIANTS if f"{name}_".startswith(f"{key}_")]
    return VARIANTS[max(prefixes, key=len)] if prefixes else ""


def mean(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return math.fsum(finite) / len(finite) if finite else math.nan


def mean_scores(rows: Sequence[Scores]) -> Scores:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def gather_scores(items: Sequence[T], score: Callable[[T], Any]) -> list[Any]:
    """Shares the items out among the processes. Each item counts once, and all get every result."""
    state = PartialState()
    return gather_object([score(item) for item in items[state.process_index :: state.num_processes]])


def score_all(items: Sequence[T], score: Callable[[T], Scores]) -> Scores:
    return mean_scores(gather_scores(items, score))


def pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Of 16 kHz signals. A long one gets the mean of its pieces."""
    import pesq as library

    def piece(reference: np.ndarray, degraded: np.ndarray) -> float:
        try:
            return library.pesq(16000, reference, degraded, "wb") if reference.any() and degraded.any() else math.nan
        except (library.PesqError, ValueError):
            return math.nan

    pieces = max(1, math.ceil(len(clean) / 16000 / PESQ_SECONDS))
    return mean(map(piece, np.array_split(clean, pieces), np.array_split(estimate, pieces)))


def stoi(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Of 16 kHz signals."""
    import pystoi

    if len(clean) < 0.4 * 16000 or not clean.any():
        return math.nan
    with warnings.catch_warnings(action="ignore"):
        value = float(pystoi.stoi(clean, estimate, 16000))
    return math.nan if value == 1e-5 else value  # the library's mark for too little speech


def decibels(signal: np.ndarray, error: np.ndarray) -> float:
    energy, noise = (float(np.square(x, dtype=np.float64).sum()) for x in (signal, error))
    return 10 * math.log10(energy / (noise + 1e-15 * energy)) if energy > 0 else math.nan


def si_sdr(clean: np.ndarray, estimate: np.ndarray) -> float:
    clean, estimate = (x.astype(np.float64) - x.mean() for x in (clean, estimate))
    target = clean * (estimate @ clean) / max(clean @ clean, 1e-30)
    return decibels(target, estimate - target)


def speech_scores(clean: np.ndarray, estimate: np.ndarray, rate: int, full: bool = True) -> Scores:
    """Enhancement scores of one channel, all at 16 kHz. Without `full`, only the two that validation uses."""
    clean, estimate = resample(clean, rate, 16000), resample(estimate, rate, 16000)
    scores = {"pesq": pesq(clean, estimate), "si_sdr": si_sdr(clean, estimate)}
    if full:
        scores |= {"stoi": stoi(clean, estimate)} | composite.scores(clean, estimate, scores["pesq"])
    return scores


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
        ratios = [decibels(stem[:, w], stem[:, w] - estimate[:, w]) for w in windows]
        scores[f"museval_sdr_{name}"] = float(np.median(ratios)) if ratios else math.nan
    return scores


def museval_medians(rows: Sequence[Scores]) -> Scores:
    """The median over tracks for each source, and their mean."""
    medians = {}
    for key in (key for key in rows[0] if key.startswith("museval_sdr_")):
        values = [row[key] for row in rows if math.isfinite(row[key])]
        medians[key.replace("sdr_", "sdr_median_", 1)] = float(np.median(values)) if values else math.nan
    return {"museval_sdr_median": mean(medians.values())} | medians if medians else {}


def power_spectrum(signal: np.ndarray, window: np.ndarray) -> np.ndarray:
    """(frames, bins), centred, every 512 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal, len(window) // 2), len(window))[::512]
    return np.abs(scipy.fft.rfft(frames * window.astype(np.float32))) ** 2


def bandwidth_scores(wide: np.ndarray, estimate: np.ndarray, rate: int, input_rate: int, full: bool = True) -> Scores:
    """Bandwidth extension scores of one channel. Without `full`, only those that validation uses."""

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.sqrt(np.square(np.log10(a) - np.log10(b)).mean(1)).mean())

    estimate, edge = fit(estimate, len(wide)), 2048 * input_rate // rate // 2
    a, b = (np.maximum(power_spectrum(x, np.hanning(2049)[:-1]), 1e-8) for x in (wide, estimate))
    scores = {
        "lsd": distance(a, b),
        "lsd_high": distance(a[:, edge:], b[:, edge:]),
        "snr": decibels(wide, wide - estimate),
    }
    if full:
        window = scipy.signal.windows.kaiser_bessel_derived(1024, 12 * np.pi)
        scores["lsd_mdctgan"] = distance(*(power_spectrum(x, window) + 1e-6 for x in (wide, estimate)))
        scores["mse"] = float(np.square(wide - estimate).mean())
        scores["ssnr"] = mean(composite.segmental_snr(*(composite.frames(x, rate) for x in (wide, estimate))))
        scores["pesq"] = pesq(*(resample(x, rate, 16000) for x in (wide, estimate)))
    return scores
