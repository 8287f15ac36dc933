"""Neural estimates of speech quality and speaker similarity. They need the optional extra `metrics`."""

import contextlib
import io
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import torch

from common.audio import SILENCE_RMS, Sound
from common.errors import UserError, first_line, require
from common.metrics import Scores, mean_scores
from tasks.scoring.streams import equal_pieces
from tasks.scoring.voice import SCORING_RATE

_INSTALL = 'in the repository, run `pip install -r requirements-metrics.txt`, or `pip install ".[metrics]"`'
_PIECE_SECONDS = 20  # longer audio is scored in equal pieces, which bounds memory
_DISTILL_MOS_SAMPLES = 122880  # the 7.68 s that Distill-MOS reads at once
_ENCODER_RMS = 10 ** (-30 / 20)  # Resemblyzer was trained on audio at -30 dBFS


class MissingExtraError(UserError):
    """A package of the extra `metrics` cannot be imported."""


def _import_extra(module: str, purpose: str) -> ModuleType:
    try:
        with warnings.catch_warnings(action="ignore"):  # these packages use deprecated parts of others
            return import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{purpose} needs the metrics extra ({first_line(error)}): {_INSTALL}") from None


class _Dnsmos:
    """DNSMOS P.835 (Reddy, Gopal and Cutler, 2022), by its makers' own procedure."""

    def __init__(self) -> None:
        self.library = _import_extra("speechmos.dnsmos", "--metrics dnsmos")

    def __call__(self, audio: np.ndarray) -> Scores:
        peak = float(np.abs(audio).max())
        result = self.library.run(audio / max(peak, 1), SCORING_RATE)  # it refuses samples beyond full scale
        return {
            "dnsmos": float(result["ovrl_mos"]),
            "dnsmos_sig": float(result["sig_mos"]),
            "dnsmos_bak": float(result["bak_mos"]),
        }


class _DistillMos:
    """Distill-MOS (Stahl and Gamper, 2025)."""

    def __init__(self, device: torch.device) -> None:
        library = _import_extra("distillmos", "--metrics mos")
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            self.model = library.ConvTransformerSQAModel().to(device).eval()  # it prints the path of its weights
        self.device = device

    @torch.no_grad()
    def __call__(self, audio: np.ndarray) -> Scores:
        # A short clip is repeated. The library would pad it with digital silence, and score that too.
        audio = np.resize(audio, max(len(audio), _DISTILL_MOS_SAMPLES))
        return {"mos": self.model(torch.from_numpy(audio)[None].to(self.device)).item()}


class QualityEstimators:
    """The scores that --metrics names, which need no reference. With no names it loads and returns nothing."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        unknown = set(names) - {"dnsmos", "mos"}
        require(not unknown, f"--metrics takes dnsmos and mos, not {', '.join(sorted(unknown))}")
        self.estimators: list[_Dnsmos | _DistillMos] = []
        if "dnsmos" in names:
            self.estimators.append(_Dnsmos())
        if "mos" in names:
            self.estimators.append(_DistillMos(device))

    def __call__(self, sound: Sound) -> Scores:
        scores: Scores = {}
        speech = sound.to(SCORING_RATE, 1)
        for estimator in self.estimators:
            scores |= mean_scores([estimator(piece[0]) for piece in equal_pieces(speech, _PIECE_SECONDS)])
        if scores and not speech.stats.level:
            return dict.fromkeys(scores, 1.0)  # silence gets the worst score
        return scores


def _import_resemblyzer() -> ModuleType:
    """Resemblyzer imports webrtcvad, which imports pkg_resources, which recent setuptools no longer has.

    Only Resemblyzer's silence trimming calls webrtcvad. That is not used here, so an empty module stands in.
    """
    needs_stand_in = "webrtcvad" not in sys.modules
    if needs_stand_in:
        sys.modules["webrtcvad"] = ModuleType("webrtcvad")
    try:
        return _import_extra("resemblyzer", "speaker similarity")
    finally:
        if needs_stand_in:
            del sys.modules["webrtcvad"]


class SpeakerSimilarity:
    """Cosine similarity of Resemblyzer's speaker embeddings. `recordings` holds each target's real 16 kHz audio."""

    def __init__(self, recordings: Mapping[str, Sequence[np.ndarray]], device: torch.device) -> None:
        self.encoder = _import_resemblyzer().VoiceEncoder(device, verbose=False)
        self.centroids = {name: self._embed(clips) for name, clips in recordings.items()}

    def _embed(self, clips: Sequence[np.ndarray]) -> np.ndarray | None:
        """The mean embedding of the clips as a unit vector, or None if all are silent."""
        audible = [clip for clip in clips if len(clip) and clip.std() > SILENCE_RMS]
        if not audible:
            return None
        return self.encoder.embed_speaker([clip * (_ENCODER_RMS / clip.std()) for clip in audible])

    def __call__(self, source: np.ndarray, converted: np.ndarray, target: str) -> Scores:
        embedding = self._embed([converted])
        references = {"similarity_target": self.centroids.get(target), "similarity_source": self._embed([source])}
        if embedding is None:  # silence gets the worst of each. Embeddings have no negative values.
            worst = {"similarity_target": 0.0, "similarity_source": 1.0}
            return {name: math.nan if references[name] is None else worst[name] for name in worst}
        return {name: math.nan if other is None else float(embedding @ other) for name, other in references.items()}
