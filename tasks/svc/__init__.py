"""Singing voice conversion: resynthesising a vocal in another singer's voice.

inference.py   the `VoiceConverter` contract, and converting a vocal of any length
gate.py        silencing the rests of a vocal, for --gate
cover.py       separating a song's vocal, and mixing its conversion back in, for --separator
features.py    extracting F0, loudness and content features, for training and inference alike
dataset.py     cutting recordings into phrases, and caching their features
strangers.py   content features of a phrase as another singer might have sung it
losses.py      parts of the losses
base_model.py  starting from a model of many voices, and making one
training.py    loading a model's encoder, storing the singers in it, and validating it
buzz.py        the periodicity that conversion adds to unvoiced sounds
scoring.py     pitch accuracy, speaker similarity and intelligibility, and the test that score.py runs
"""
