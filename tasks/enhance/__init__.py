"""Speech enhancement: removing noise from speech. The names below are what train_enhance.py uses.

data.py        loading recorded pairs, or speech and noise; mixing.py has the flags and effects that mix those
training.py    the spectrum that the loss compares, and halving the learning rate on a plateau
disturbance.py a loss after PESQ's model of hearing
inference.py   the `Enhancer` contract, and denoising a recording of any length
streaming.py   the `CausalEnhancer` contract, and denoising audio as it arrives; export.py writes that as ONNX
scoring.py     PESQ, STOI and SI-SDR, and the test that score.py runs; composite.py has CSIG, CBAK and COVL
"""

from tasks.enhance.data import load_data, validation_pairs
from tasks.enhance.disturbance import disturbance
from tasks.enhance.inference import Enhancer, enhance
from tasks.enhance.mixing import MixingArgs
from tasks.enhance.scoring import speech_scores
from tasks.enhance.training import Plateau, compressed_spectrum
