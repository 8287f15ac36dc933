"""Speech enhancement: removing noise from speech.

inference.py   the `Enhancer` contract, and denoising a recording of any length
streaming.py   the `CausalEnhancer` contract, and denoising audio as it arrives
export.py      one step of a causal enhancer as an ONNX graph
dataset.py     checks that pairs of clean and noisy speech are complete and aligned
mixing.py      noisy speech mixed on the fly, for training on clean speech and noise
degradations.py   the same with rooms, music, clipping, codecs and more, for --degrade
scoring.py     PESQ, STOI and SI-SDR, and the test that score.py runs
composite.py   the composite measures CSIG, CBAK and COVL
"""
