"""Listeners for converted speech: what was said, and who seems to say it. Audio is mono at 16 kHz."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence

import jiwer
import numpy as np
import scipy
import torch
import torchaudio

from ..audio import pad_or_trim
from ..data import Item
from ..data.sources import listing
from ..errors import UserError, as_user_error, require
from .scores import Scores

SCORING_RATE = 16000
MAX_REFERENCE_FILES = 40  # of each speaker


class Recogniser:
    """Any transformers CTC or Whisper model, by Hub id or folder. Transcripts are in capitals, without punctuation."""

    PIECE_SECONDS = 30

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()  # it reports a missing weight that only training uses
        logging.disable_progress_bar()
        remedy = "name a CTC or Whisper model, or pass --recogniser none"
        with as_user_error(f"the recogniser {name} could not be loaded: {remedy}"):
            self.writes = AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder
            self.processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            kind = AutoModelForSpeechSeq2Seq if self.writes else AutoModelForCTC
            self.model = kind.from_pretrained(name, trust_remote_code=False).to(device).eval()

    @torch.no_grad()
    def __call__(self, audio: np.ndarray) -> str:
        texts = []
        for piece in np.array_split(audio, len(audio) // (self.PIECE_SECONDS * SCORING_RATE) + 1):
            inputs = self.processor(
                pad_or_trim(piece, max(len(piece), SCORING_RATE // 10)), sampling_rate=SCORING_RATE, return_tensors="pt"
            )
            inputs = inputs.to(self.model.device)
            tokens = self.model.generate(**inputs) if self.writes else self.model(**inputs).logits.argmax(-1)
            # A CTC model's blank is a special token, and must stay until repeats are merged.
            texts += self.processor.batch_decode(tokens, skip_special_tokens=self.writes)
        return " ".join(re.sub(r"[^\w']", " ", " ".join(texts).upper()).split())


class CharacterErrorRate:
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


def mel_cepstra(audio: np.ndarray) -> np.ndarray:
    """(frames, 19) mel cepstra of the louder frames, without their level."""
    wave = torch.from_numpy(pad_or_trim(audio, max(len(audio), 1024))) / (float(np.abs(audio).max(initial=0)) + 1e-9)
    mel = torchaudio.transforms.MelSpectrogram(SCORING_RATE, 512, hop_length=160, n_mels=40)(wave).numpy().T
    decibels = 10 * np.log10(np.maximum(mel, 1e-8 * mel.max() + 1e-20))
    features = scipy.fft.dct(decibels.astype(np.float64), norm="ortho")[:, :20]
    return features[features[:, 0] >= np.percentile(features[:, 0], 40), 1:]


class GmmSpeakerClassifier:
    """Says which speaker a clip sounds like, from a Gaussian mixture of each one's real audio."""

    def __init__(self, recordings: Mapping[str, Sequence[np.ndarray]]) -> None:
        from sklearn.mixture import GaussianMixture

        self.mixtures = {}
        for name, clips in recordings.items():
            frames = np.concatenate([mel_cepstra(clip) for clip in clips])
            components = int(np.clip(len(frames) // 100, 1, 16))
            self.mixtures[name] = GaussianMixture(components, covariance_type="diag", random_state=0).fit(frames)

    def likeness(self, audio: np.ndarray, name: str) -> float:
        return float(self.mixtures[name].score(mel_cepstra(audio)))

    def __call__(self, audio: np.ndarray) -> str:
        frames = mel_cepstra(audio)
        return max(self.mixtures, key=lambda name: self.mixtures[name].score(frames))


def reference_audio(items: list[Item], speakers: list[str], first_halves: bool) -> dict[str, list[np.ndarray]]:
    """What the judges are fitted on."""
    found: dict[str, list[np.ndarray]] = {name: [] for name in speakers}
    for item in items:
        if item.group in found and len(found[item.group]) < MAX_REFERENCE_FILES:
            with contextlib.suppress(UserError):  # a bad test file is named when it is scored
                audio = item.parts["audio"].open().to(SCORING_RATE, 1).read()[0]
                found[item.group].append(audio[: (len(audio) + 1) // 2] if first_halves else audio)
    require(all(found.values()), f"the judge has no audio of {listing([name for name in found if not found[name]])}")
    return found
