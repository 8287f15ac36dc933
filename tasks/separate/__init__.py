"""Music source separation: splitting a song into stems.

inference.py   the `Separator` contract, and separating a recording of any length
dataset.py     checks that every song has its stems, and MUSDB18's validation split
merging.py     sources that are sums of stems, such as drums+bass and no_vocals
augment.py     augmentation of stems: pitch and tempo, shifts, EQ, stereo width, gains and remixing
svd.py         the SVD penalty of Hybrid Demucs
quantise.py    quantisation-aware training: DiffQ, or a fixed bit width
validation.py  scores for each training data set, and the report's audio
scoring.py     nSDR and museval's SDR, and the test that score.py runs
"""
