"""Music source separation: splitting a song into stems. The names below are what train_separate.py uses.

data.py        finding songs, choosing and summing their stems, and checking their mixtures
augment.py     augmentation of stems: pitch and tempo, shifts, EQ, stereo width, gains and remixing
solver.py      the rest of Demucs' solver, with its flags: the SVD penalty, quantisation and the test set
quantise.py    DiffQ or a fixed bit width, and packing the quantised weights
validation.py  scores for each data set, and the report's audio
inference.py   the `Separator` contract, and separating a recording of any length
scoring.py     nSDR and museval's SDR, and the test that score.py runs
"""

from tasks.separate.augment import augment_stems
from tasks.separate.data import load_songs, song_level, transfer_sources
from tasks.separate.quantise import Quantiser
from tasks.separate.solver import (
    SolverArgs,
    make_quantiser,
    quantised,
    score_test_songs,
    size_loss,
    svd_loss,
    warm_start_optimizer,
)
from tasks.separate.validation import baseline_scores, report_samples, score_songs
