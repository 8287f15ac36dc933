"""Decoding, resampling and writing. Audio is a float32 array of shape (channels, samples).

sound.py      `Sound`, a stream of blocks, with resampling and remixing
decoding.py   `open_sound`, which reads any file that FFmpeg can
sizes.py      checking the size that a file states against what it holds
writing.py    `write`, and the output formats
interrupts.py keeping Ctrl-C from being lost within libsndfile
"""

from .decoding import MAX_CHANNELS, MAX_RATE, MIN_RATE, open_sound
from .sound import BLOCK, SILENCE_RMS, Blocks, Sound, Stats, pad_or_trim, remix, resample, resample_blocks, windows
from .writing import FORMATS, is_marked, write

__all__ = [
    "BLOCK",
    "FORMATS",
    "MAX_CHANNELS",
    "MAX_RATE",
    "MIN_RATE",
    "SILENCE_RMS",
    "Blocks",
    "Sound",
    "Stats",
    "is_marked",
    "open_sound",
    "pad_or_trim",
    "remix",
    "resample",
    "resample_blocks",
    "windows",
    "write",
]
