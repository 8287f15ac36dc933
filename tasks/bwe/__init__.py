"""Bandwidth extension: restoring the high band of narrow-band speech.

inference.py   the `BandwidthExtender` contract, and extending a recording of any length
bandwidth.py   detecting a recording's bandwidth from its average spectrum
scoring.py     log-spectral distance, SNR and PESQ, and the test that score.py runs
"""
