"""Decoding, resampling and writing. Audio is a float32 array of shape (channels, samples).

sound.py     `Sound`, a stream of blocks, with resampling and remixing
decoding.py  `open_sound`, which reads any file that FFmpeg can, and refuses one that is cut short
writing.py   `write`, the output formats, and tags
"""

from .decoding import MAX_CHANNELS, MAX_RATE, MIN_RATE, check_format, open_sound
from .sound import BLOCK, SILENCE_RMS, Blocks, Sound, Stats, pad_or_trim, resample, scaled, to_frame, windows
from .writing import FORMATS, is_marked, read_tags, same_format, write
