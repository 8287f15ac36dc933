"""Makes the two tiny data sets that the `paper` models overfit in docs/results.md.

    python -m benchmarks.fit_sets DATA OUT

DATA is the corpus that docs/results.md describes. OUT/pairs is for enhancement, and OUT/excerpt for separation.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import soxr

from common.errors import plain_errors, require

SECONDS = 2  # length of every file that is written
SPEECH_RATE = 16000
MUSIC_RATE = 44100
SNR_DB = 10
NOISE_OF_SPEAKER = {"bdl": "rain", "slt": "helicopter", "1688": "sea_waves", "1998": "chainsaw"}
SONG = "music/train/Francium"
EXCERPT_START_SECONDS = 30  # all four stems play here


def find_files(folder: Path, pattern: str) -> list[Path]:
    files = sorted(folder.glob(pattern))
    require(files, f"{folder} holds no {pattern}: docs/results.md describes the corpus")
    return files


def read_at_speech_rate(path: Path) -> np.ndarray:
    audio, rate = soundfile.read(path)
    return soxr.resample(audio, rate, SPEECH_RATE)


def save(path: Path, audio: np.ndarray, rate: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, "FLOAT")


def make_pairs(data: Path, out: Path) -> None:
    """Writes a clean and a noisy file for each of four speakers, each with another kind of recorded noise."""
    for speaker, noise_kind in NOISE_OF_SPEAKER.items():
        speech_path = find_files(data / "speech16k/train" / speaker, "*.flac")[0]
        noise_path = find_files(data / "noise", f"{noise_kind}*")[0]
        clean = read_at_speech_rate(speech_path)[: SECONDS * SPEECH_RATE]
        noise = read_at_speech_rate(noise_path)[: len(clean)]
        noisy = clean + noise * clean.std() / noise.std() / 10 ** (SNR_DB / 20)
        save(out / "clean" / f"{speaker}.wav", clean, SPEECH_RATE)
        save(out / "noisy" / f"{speaker}.wav", noisy, SPEECH_RATE)


def make_excerpt(data: Path, out: Path) -> None:
    """Writes the same short stretch of each stem of one song."""
    for path in find_files(data / SONG, "*.flac"):
        audio, rate = soundfile.read(path, start=EXCERPT_START_SECONDS * MUSIC_RATE, frames=SECONDS * MUSIC_RATE)
        save(out / "song" / f"{path.stem}.wav", audio, rate)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus, with speech16k/, noise/ and music/")
    parser.add_argument("out", type=Path, help="folder to write the two sets into")
    args = parser.parse_args(words)

    make_pairs(args.data, args.out / "pairs")
    make_excerpt(args.data, args.out / "excerpt")


if __name__ == "__main__":
    with plain_errors():
        main()
