"""Bandwidth extension: restoring the high band of narrow-band speech.

inference.py   the `BandwidthExtender` contract, and extending a recording of any length
mixed.py       recordings whose bandwidth changes with time or channel
calls.py       the damage of a real call, for training with --call_share
envelope.py    a baseline without a network: noise under a fixed spectral envelope
sinc.py        the resampler that the released mdctGAN needs
scoring.py     log-spectral distance, SNR and PESQ, and the test that score.py runs
"""
