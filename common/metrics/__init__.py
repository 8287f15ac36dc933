"""Scores that several tasks report. A score that does not exist is NaN, and is never averaged.

scores.py      averaging scores over files and processes
waveform.py    PESQ, STOI, SI-SDR and segmental SNR
voice.py       character error rate and a GMM speaker classifier, for converted voices
neural.py      DNSMOS, Distill-MOS and speaker similarity, from the optional extra
streams.py     reading long audio in pieces and frames, in constant memory
comparison.py  intervals, paired differences and means by group
tables.py      printing those
variants.py    the exact definition behind each score's name, and whether higher is better
"""

from .scores import Scores, gather_scores, mean, mean_scores, score_all
from .variants import higher_is_better, variant
from .waveform import PESQ_SECONDS, energy, energy_ratio_db, pesq, ratio_db, si_sdr, stoi

__all__ = [
    "PESQ_SECONDS",
    "Scores",
    "energy",
    "energy_ratio_db",
    "gather_scores",
    "higher_is_better",
    "mean",
    "mean_scores",
    "pesq",
    "ratio_db",
    "score_all",
    "si_sdr",
    "stoi",
    "variant",
]
