"""Speech units: encoding speech as discrete units, and decoding them in a chosen voice.

inference.py   the `UnitModel` contract, and encoding, decoding and converting a recording of any length
scoring.py     bitrate, codebook usage, speaker identity and intelligibility, and the test that score.py runs
"""
