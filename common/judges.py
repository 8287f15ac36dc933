"""Listeners for converted speech: what was said, and who seems to say it. Audio is mono at 16 kHz."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.fft
import torch
import torchaudio

from .audio import fit
from .hub import reported

RATE = 16000


class Recogniser:
    """Any transformers CTC model, by Hub id or folder."""

    PIECE_SECONDS = 30

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCTC, AutoProcessor, logging

        logging.set_verbosity_error()  # it reports a missing weight that only training uses
        with reported(f"the recogniser {name} could not be loaded: name a CTC model, or pass --recogniser none"):
            self.processor = AutoProcessor.from_pretrained(name)
            self.model = AutoModelForCTC.from_pretrained(name).to(device).eval()

    @torch.no_grad()
    def __call__(self, audio: np.ndarray) -> str:
        texts = []
        for piece in np.array_split(audio, len(audio) // (self.PIECE_SECONDS * RATE) + 1):
            inputs = self.processor(fit(piece, max(len(piece), RATE // 10)), sampling_rate=RATE, return_tensors="pt")
            texts += self.processor.batch_decode(self.model(**inputs.to(self.model.device)).logits.argmax(-1))
        return " ".join(texts).strip()


def cepstra(audio: np.ndarray) -> np.ndarray:
    """(frames, 19) mel cepstra of the louder frames, without their level."""
    wave = torch.from_numpy(fit(audio, max(len(audio), 1024))) / (float(np.abs(audio).max(initial=0)) + 1e-9)
    mel = torchaudio.transforms.MelSpectrogram(RATE, 512, hop_length=160, n_mels=40)(wave).numpy().T
    decibels = 10 * np.log10(np.maximum(mel, 1e-8 * mel.max() + 1e-20))
    features = scipy.fft.dct(decibels.astype(np.float64), norm="ortho")[:, :20]
    return features[features[:, 0] >= np.percentile(features[:, 0], 40), 1:]


class VoiceJudge:
    """Says which speaker a clip sounds like, from a Gaussian mixture of each one's real audio."""

    def __init__(self, recordings: Mapping[str, Sequence[np.ndarray]]) -> None:
        from sklearn.mixture import GaussianMixture

        self.mixtures = {}
        for name, clips in recordings.items():
            frames = np.concatenate([cepstra(clip) for clip in clips])
            components = int(np.clip(len(frames) // 100, 1, 16))
            self.mixtures[name] = GaussianMixture(components, covariance_type="diag", random_state=0).fit(frames)

    def __call__(self, audio: np.ndarray) -> str:
        frames = cepstra(audio)
        return max(self.mixtures, key=lambda name: self.mixtures[name].score(frames))


class UnitJudge:
    """Says who spoke from the units alone, by how often each speaker uses each code (naive Bayes)."""

    def __init__(self, sequences: Mapping[str, Sequence[np.ndarray]], codes: int) -> None:
        counts = {name: np.bincount(np.concatenate(found), minlength=codes) + 0.5 for name, found in sequences.items()}
        self.log_shares = {name: np.log(count / count.sum()) for name, count in counts.items()}

    def __call__(self, units: np.ndarray) -> str:
        return max(self.log_shares, key=lambda name: self.log_shares[name][units].sum())
