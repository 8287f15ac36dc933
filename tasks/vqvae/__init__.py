"""Speech units: encoding speech as discrete units, and decoding them in any voice. The names here serve train_vqvae.py.

data.py        crops of waveforms and of analysed frames
inference.py   the `UnitModel` contract, and encoding, decoding and converting a recording of any length
scoring.py     validation, and the test that score.py runs
abx.py         the ABX error across speakers
"""

from tasks.vqvae.data import FrameCache, read_wave, store_mean_pitches
from tasks.vqvae.inference import UnitModel, unit_statistics
from tasks.vqvae.scoring import bigram_baseline, convert_to_voices, perplexity, report_samples
