"""Bandwidth extension: restoring the high band of narrow-band speech. The names below are what train_bwe.py uses.

data.py        pairs of narrow-band and wide-band speech, made on the fly, and their flags
inference.py   the `BandwidthExtender` contract, and extending a recording of any length
mixed.py       recordings whose bandwidth changes with time or channel
repair.py      removing a DC offset, and the images of unfiltered upsampling
sinc.py        the resampler that the released mdctGAN needs
scoring.py     log-spectral distance, SNR and PESQ, and the test that score.py runs; envelope.py is its baseline
"""

from tasks.bwe.data import PairArgs, draw_example, make_pairs, reject_narrow_band, validation_pairs
from tasks.bwe.inference import BandwidthExtender, extend, extend_detected
from tasks.bwe.scoring import validation_scores
