"""Scores that several tasks report, and their means. A score that does not exist is NaN, and is never averaged."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from .errors import warn_in_main_process

Scores = dict[str, float]
T = TypeVar("T")
PESQ_SECONDS = 15  # the library overruns a table on longer audio with many pauses
_STOI_SECONDS = 60  # the library's memory grows with the length
_STOI_TOO_SHORT = 1e-5  # what pystoi returns when it finds too little speech

# The exact definition behind each score's name, for tables and model cards.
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
    "lsd_high": "lsd above half the input rate",
    "lsd_mdctgan": "mdctGAN's: FFT 1024, hop 512, KBD, log10 of power + 1e-6",
    "mse": "mean squared error of the waveform",
    "snr": "dB, whole file",
    "cross_entropy": "nats a sample; its baseline predicts from the previous sample alone",
    "bitrate": "bit/s, from the unigram entropy of all units",
    "perplexity": "2 to the power of the unigram entropy of all units",
    "code_usage": "share of the codes that occur",
    "cer": "character error rate against the recogniser's transcript of the source",
    "cer_pooled": "corpus-level character error rate: total edits over total characters",
    "speaker_from_units": "speaker-ID accuracy from the units alone; the baseline is chance",
    "mel_distance": "dB, 80 bands to 8 kHz, floored 60 dB under the peak; a singer reconstructed in their own voice",
    "stranger_distance": "the voice: mel_distance of a phrase rebuilt from content with another melody and formants",
    "content_distance": "the words: cosine distance of the speech encoder's features before and after conversion",
    "conversion_error": "stranger_distance times content_distance, so it counts the voice and the words",
    "pitch_cents": "mean absolute error over frames voiced in both, by SwiftF0",
    "in_tune": "share of the source's voiced frames reproduced within 50 cents, by SwiftF0",
    "voicing": "share of frames that agree on being voiced",
    "similarity_target": "cosine of Resemblyzer embeddings, to the target's real audio",
    "similarity_source": "cosine of Resemblyzer embeddings, to the source file",
    "buzz": "periodicity above 4 kHz added to the source's unvoiced frames; 0 is none",
    "abx": "ABX error rate across speakers, by DTW over angular distances; chance is 0.5",
    "dnsmos": "DNSMOS P.835 overall quality, 1 to 5",
    "dnsmos_sig": "DNSMOS P.835 speech quality, 1 to 5",
    "dnsmos_bak": "DNSMOS P.835 background quality, 1 to 5",
    "mos": "Distill-MOS, 1 to 5",
}
HIGHER_IS_BETTER = {
    "pesq", "stoi", "si_sdr", "ssnr", "csig", "cbak", "covl", "nsdr", "museval_sdr", "snr",
    "in_tune", "voicing", "similarity_target", "dnsmos", "mos",
}  # fmt: skip
LOWER_IS_BETTER = {
    "loss", "lsd", "mse", "cross_entropy", "cer", "speaker_from_units", "mel_distance", "pitch_cents",
    "similarity_source", "buzz", "abx", "stranger_distance", "content_distance", "conversion_error",
}  # fmt: skip


def _longest_prefix(name: str, keys: Iterable[str]) -> str | None:
    """The longest of `keys` that is `name` itself or its first words, as nsdr is for nsdr_bass."""
    prefixes = [key for key in keys if f"{name}_".startswith(f"{key}_")]
    return max(prefixes, key=len, default=None)


def variant(name: str) -> str:
    """The definition of a score. Scores of one source, such as nsdr_bass, share the definition of their mean."""
    key = _longest_prefix(name, VARIANTS)
    return VARIANTS[key] if key else ""


def higher_is_better(name: str) -> bool | None:
    """Whether a higher score is the better one. None for an unknown score, or where neither is, as for bitrate."""
    key = _longest_prefix(name, HIGHER_IS_BETTER | LOWER_IS_BETTER)
    return key in HIGHER_IS_BETTER if key else None


def mean(values: Iterable[float]) -> float:
    """The mean of the finite values, or NaN if there is none."""
    finite = [value for value in values if math.isfinite(value)]
    return math.fsum(finite) / len(finite) if finite else math.nan


def mean_scores(rows: Sequence[Scores]) -> Scores:
    """The mean of each score, over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def gather_scores(items: Sequence[T], score: Callable[[T], Any]) -> list[Any]:
    """Shares the items out among the processes. Each item counts once, and all get every result."""
    state = PartialState()
    own_items = items[state.process_index :: state.num_processes]
    return gather_object([score(item) for item in own_items])


def score_all(items: Sequence[T], score: Callable[[T], Scores]) -> Scores:
    """The mean scores of the items, computed by all processes together."""
    return mean_scores(gather_scores(items, score))


@cache
def _pesq_library() -> Any:
    """The pesq package, or None with a warning. Windows does not install it, since it needs a compiler there."""
    try:
        import pesq as library
    except ModuleNotFoundError:
        warn_in_main_process("PESQ is not scored: it needs `pip install pesq`, and a C compiler for that")
        return None
    return library


def _pesq_of_piece(clean: np.ndarray, estimate: np.ndarray) -> float:
    library = _pesq_library()
    if not library or not clean.any():
        return math.nan
    with suppress(library.PesqError, ValueError):
        if estimate.any():
            return library.pesq(16000, clean, estimate, "wb")
    # If the reference can be scored against itself, the fault lies with the estimate.
    return math.nan if estimate is clean or math.isnan(_pesq_of_piece(clean, clean)) else 1.0


def pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Wide-band PESQ of 16 kHz signals. A long signal gets the mean over equal pieces."""
    count = max(1, math.ceil(len(clean) / 16000 / PESQ_SECONDS))
    return mean(map(_pesq_of_piece, np.array_split(clean, count), np.array_split(estimate, count)))


def _stoi_of_piece(clean: np.ndarray, estimate: np.ndarray) -> float:
    import pystoi

    if len(clean) < 0.4 * 16000 or not clean.any():
        return math.nan
    with warnings.catch_warnings(action="ignore"):
        value = float(pystoi.stoi(clean, estimate, 16000))
    return math.nan if value == _STOI_TOO_SHORT else value


def stoi(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Short-time objective intelligibility of 16 kHz signals. A long signal gets the mean over equal pieces."""
    count = max(1, math.ceil(len(clean) / 16000 / _STOI_SECONDS))
    return mean(map(_stoi_of_piece, np.array_split(clean, count), np.array_split(estimate, count)))


def energy(signal: np.ndarray) -> float:
    """The sum of squares, in double precision."""
    return float(np.square(signal, dtype=np.float64).sum())


def energy_ratio_db(signal_energy: float, error_energy: float) -> float:
    """A ratio of energies in dB. It is at most 150, and NaN for a silent signal."""
    if signal_energy > 0:
        return 10 * math.log10(signal_energy / (error_energy + 1e-15 * signal_energy))
    return math.nan


def ratio_db(signal: np.ndarray, error: np.ndarray) -> float:
    """The signal-to-error ratio in dB."""
    return energy_ratio_db(energy(signal), energy(error))


def si_sdr(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Scale-invariant signal-to-distortion ratio in dB. A silent estimate gets the lowest value, -150."""
    clean = clean.astype(np.float64) - clean.mean()
    estimate = estimate.astype(np.float64) - estimate.mean()
    target = clean * (estimate @ clean) / max(clean @ clean, 1e-30)
    if clean.any() and not target.any():
        return -150.0
    return ratio_db(target, estimate - target)
