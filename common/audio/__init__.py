"""Decoding, resampling and writing. Audio is a float32 array of shape (channels, samples).

sound.py      `Sound`, a stream of blocks, with resampling and remixing
decoding.py   `open_sound`, which reads any file that FFmpeg can
wav.py        checking a WAV file's header against its size
writing.py    `write`, and the output formats
interrupts.py keeping Ctrl-C from being lost within libsndfile
"""

from .decoding import MAX_CHANNELS, MAX_RATE, MIN_RATE, open_sound, promised_seconds
from .sound import BLOCK, SILENCE_RMS, Blocks, Sound, Stats, pad_or_trim, remix, resample, resample_blocks
from .wav import require_whole_wav
from .writing import FORMATS, write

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
    "open_sound",
    "pad_or_trim",
    "promised_seconds",
    "remix",
    "require_whole_wav",
    "resample",
    "resample_blocks",
    "write",
]
