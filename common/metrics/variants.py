"""The exact definition behind each score's name, for tables and model cards."""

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
