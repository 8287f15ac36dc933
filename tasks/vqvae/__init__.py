"""Speech units: encoding speech as discrete units, and decoding them in a chosen voice.

inference.py      the `UnitModel` contract, and encoding, decoding and converting a recording of any length
dataset.py        the cache of analysed frames on which `small` trains
scoring.py        speaker identity and intelligibility after conversion, and the test that score.py runs
unit_scoring.py   the units' bitrate and codebook usage, and score.py's --abx test
abx.py            the ABX error across speakers
"""
