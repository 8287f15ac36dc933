"""The exact definition behind each score's name, for tables and model cards."""

from collections.abc import Iterable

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
    "heard_as_target": "share that a GMM speaker classifier assigns to the target",
    "judge_accuracy": "accuracy of the GMM speaker classifier on held-out real audio",
    "speaker_from_units": "speaker-ID accuracy from the units alone; the baseline is chance",
    "mel_distance": "dB, 80 bands to 8 kHz, floored 60 dB under the peak; a singer reconstructed in their own voice",
    "pitch_cents": "mean absolute error over frames voiced in both, by SwiftF0",
    "in_tune": "share of the source's voiced frames reproduced within 50 cents, by SwiftF0",
    "voicing": "share of frames that agree on being voiced",
    "likeness": "mean log-likelihood of a frame under that singer's GMM",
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
    "heard_as_target", "in_tune", "voicing", "likeness_target", "similarity_target", "dnsmos", "mos",
}  # fmt: skip
LOWER_IS_BETTER = {
    "loss", "lsd", "mse", "cross_entropy", "cer", "speaker_from_units", "mel_distance", "pitch_cents",
    "likeness_source", "similarity_source", "buzz", "abx",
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
