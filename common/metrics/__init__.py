"""Scores that several tasks report. A score that does not exist is NaN, and is never averaged.

scores.py     averaging scores over files and processes
waveform.py   PESQ, STOI, SI-SDR and segmental SNR
voice.py      what converted speech says, and whose voice it has
variants.py   the exact definition behind each score's name, and whether higher is better
"""

from .scores import Scores, gather_scores, mean, mean_scores, score_all
from .variants import higher_is_better, variant
from .waveform import pesq, si_sdr, stoi

__all__ = [
    "Scores",
    "gather_scores",
    "higher_is_better",
    "mean",
    "mean_scores",
    "pesq",
    "score_all",
    "si_sdr",
    "stoi",
    "variant",
]
