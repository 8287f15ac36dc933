"""Listeners for converted speech: what was said, and who seems to say it. Audio is mono at 16 kHz."""

import math
import re
from collections.abc import Mapping, Sequence

import jiwer
import numpy as np
import scipy
import torch
import torchaudio

from .audio import fit
from .hub import reported
from .metrics import Scores

RATE = 16000


class Recogniser:
    """Any transformers CTC or Whisper model, by Hub id or folder. Transcripts are in capitals, without punctuation."""

    PIECE_SECONDS = 30

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()  # it reports a missing weight that only training uses
        logging.disable_progress_bar()
        remedy = "name a CTC or Whisper model, or pass --recogniser none"
        with reported(f"the recogniser {name} could not be loaded: {remedy}"):
            self.writes = AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder
            self.processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            kind = AutoModelForSpeechSeq2Seq if self.writes else AutoModelForCTC
            self.model = kind.from_pretrained(name, trust_remote_code=False).to(device).eval()

    @torch.no_grad()
    def __call__(self, audio: np.ndarray) -> str:
        texts = []
        for piece in np.array_split(audio, len(audio) // (self.PIECE_SECONDS * RATE) + 1):
            inputs = self.processor(fit(piece, max(len(piece), RATE // 10)), sampling_rate=RATE, return_tensors="pt")
            inputs = inputs.to(self.model.device)
            tokens = self.model.generate(**inputs) if self.writes else self.model(**inputs).logits.argmax(-1)
            # A CTC model's blank is a special token, and must stay until repeats are merged.
            texts += self.processor.batch_decode(tokens, skip_special_tokens=self.writes)
        return " ".join(re.sub(r"[^\w']", " ", " ".join(texts).upper()).split())


class Listening:
    """Character errors of converted audio against the transcript of its source, file by file and pooled."""

    def __init__(self, recogniser: str, device: torch.device) -> None:
        self.transcribe = None if recogniser == "none" else Recogniser(recogniser, device)
        self.said: list[str] = []
        self.heard: list[str] = []

    def score(self, source: np.ndarray, result: np.ndarray) -> Scores:
        if not self.transcribe:
            return {}
        if not (said := self.transcribe(source)):
            return {"cer": math.nan}
        self.said.append(said)
        self.heard.append(self.transcribe(result))
        return {"cer": jiwer.cer(said, self.heard[-1])}

    def pooled(self) -> Scores:
        return {"cer_pooled": jiwer.cer(self.said, self.heard)} if self.said else {}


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

    def likeness(self, audio: np.ndarray, name: str) -> float:
        return float(self.mixtures[name].score(cepstra(audio)))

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
