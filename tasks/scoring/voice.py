"""Scores of converted voices: whether the words survive, and real audio to compare with. Audio is mono at 16 kHz."""

import contextlib
import math
import re

import jiwer
import numpy as np
import torch

from common.audio import Sound, pad_or_trim
from common.data import Item
from common.errors import UserError, as_user_error, listing, require
from common.metrics import Scores

SCORING_RATE = 16000
MAX_REFERENCE_FILES = 40  # the most files of one speaker that stand for their voice


def read_for_scoring(sound: Sound) -> np.ndarray:
    """The mono 16 kHz samples that recognisers and speaker models read."""
    return sound.to(SCORING_RATE, 1).read()[0]


def without_loops(transcript: str) -> str:
    """Keeps one copy of whatever comes four or more times in a row, except of the digits within a number.

    On singing, Whisper often repeats a syllable or a phrase until it is stopped. One such file would outweigh the rest.
    """
    text = f"{transcript} "  # so that the last word repeats like the others
    loops = 1
    while loops:  # a phrase that loops may have a looping syllable within it
        text, loops = re.subn(r"(\d*\D.*?)\1{3,}", r"\1", text)
    return text.strip()


class Recogniser:
    """Any transformers CTC or Whisper model, by Hub id or folder. Transcripts are in capitals, without punctuation."""

    PIECE_SECONDS = 30  # the most audio that Whisper reads at once
    TOKENS_PER_SECOND = 14  # ends a loop early; a full piece stays just under Whisper's limit of 448 tokens

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()  # it reports a missing weight that only training uses
        logging.disable_progress_bar()
        self.transcripts: dict[int, str] = {}  # by the audio's hash: a source is asked for with each of its conversions
        remedy = "name a CTC or Whisper model, or pass --recogniser none"
        with as_user_error(f"the recogniser {name} could not be loaded: {remedy}"):
            self.is_seq2seq = AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder
            self.processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            model_class = AutoModelForSpeechSeq2Seq if self.is_seq2seq else AutoModelForCTC
            self.model = model_class.from_pretrained(name, trust_remote_code=False).to(device).eval()

    def __call__(self, audio: np.ndarray) -> str:
        key = hash(audio.tobytes())
        if key not in self.transcripts:
            self.transcripts[key] = self._transcribe(audio)
        return self.transcripts[key]

    @torch.no_grad()
    def _transcribe(self, audio: np.ndarray) -> str:
        texts = []
        count = len(audio) // (self.PIECE_SECONDS * SCORING_RATE) + 1
        for piece in np.array_split(audio, count):
            padded = pad_or_trim(piece, max(len(piece), SCORING_RATE // 10))
            inputs = self.processor(padded, sampling_rate=SCORING_RATE, return_tensors="pt").to(self.model.device)
            if self.is_seq2seq:
                seconds = len(piece) // SCORING_RATE + 1
                tokens = self.model.generate(**inputs, max_new_tokens=self.TOKENS_PER_SECOND * seconds)
            else:
                tokens = self.model(**inputs).logits.argmax(-1)
            # A CTC model's blank is a special token, and must stay until repeats are merged.
            texts += self.processor.batch_decode(tokens, skip_special_tokens=self.is_seq2seq)
        transcript = " ".join(re.findall(r"[\w']+", " ".join(texts).upper()))
        return without_loops(transcript) if self.is_seq2seq else transcript


def load_recogniser(name: str, device: torch.device) -> Recogniser | None:
    """The --recogniser, which all systems share."""
    return None if name == "none" else Recogniser(name, device)


class CharacterErrorRate:
    """One system's character errors against the transcripts of its sources, file by file and pooled."""

    def __init__(self, transcribe: Recogniser | None) -> None:
        self.transcribe = transcribe
        self.references: list[str] = []
        self.hypotheses: list[str] = []

    def score(self, source: np.ndarray, result: np.ndarray) -> Scores:
        if not self.transcribe:
            return {}
        reference = self.transcribe(source)
        if not reference:
            return {"cer": math.nan}
        hypothesis = self.transcribe(result)
        self.references.append(reference)
        self.hypotheses.append(hypothesis)
        return {"cer": jiwer.cer(reference, hypothesis)}

    def pooled(self) -> Scores:
        """The error rate over all files so far, in which a file counts by its number of characters."""
        return {"cer_pooled": jiwer.cer(self.references, self.hypotheses)} if self.references else {}


def reference_audio(items: list[Item], speakers: list[str], first_halves: bool) -> dict[str, list[np.ndarray]]:
    """Real clips of each speaker, to compare voices with. `first_halves` leaves the second halves for testing."""
    clips: dict[str, list[np.ndarray]] = {name: [] for name in speakers}
    for item in items:
        if item.group in clips and len(clips[item.group]) < MAX_REFERENCE_FILES:
            with contextlib.suppress(UserError):  # a bad test file is named when it is scored
                audio = read_for_scoring(item.parts["audio"].open())
                clips[item.group].append(audio[: (len(audio) + 1) // 2] if first_halves else audio)
    missing = [name for name in speakers if not clips[name]]
    require(not missing, f"there is no real audio of {listing(missing)}: give some as --judge_dataset")
    return clips
