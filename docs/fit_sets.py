"""Makes the small real sets that docs/results.md fits the `paper` models to.

python docs/fit_sets.py $DATA OUT
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

corpus, out = map(Path, sys.argv[1:])


def save(name: str, audio: np.ndarray, rate: int) -> None:
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(out / name, audio, rate, "FLOAT")


def at_16k(path: Path) -> np.ndarray:
    return soxr.resample(*soundfile.read(path), 16000)


# Four pairs: two seconds of recorded speech each, with recorded noise at 10 dB.
for speaker, kind in [("bdl", "rain"), ("slt", "helicopter"), ("1688", "sea_waves"), ("1998", "chainsaw")]:
    clean = at_16k(min((corpus / "speech16k/train" / speaker).glob("*.flac")))[:32000]
    noise = at_16k(min((corpus / "noise").glob(f"{kind}*")))[: len(clean)]
    save(f"pairs/clean/{speaker}.wav", clean, 16000)
    save(f"pairs/noisy/{speaker}.wav", clean + noise * clean.std() / noise.std() / 10**0.5, 16000)

# One excerpt: two seconds of a song in which all four stems play.
for stem in (corpus / "music/train/Francium").glob("*.flac"):
    save(f"excerpt/song/{stem.stem}.wav", *soundfile.read(stem, start=30 * 44100, frames=2 * 44100))
