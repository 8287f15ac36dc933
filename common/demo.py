"""`--dataset demo`: seeded synthetic voices, noises and songs. They test a set-up, and train no useful model.

python -m common.demo FOLDER    writes the synthetic test audio, to try infer.py on
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import scipy

from .audio import Sound, write

VERSION = 1  # names the cache folder; raise it when the audio changes
RATE = 48000
# The first three formant frequencies of five vowels, in Hz.
VOWELS = np.array([[730, 1090, 2440], [270, 2290, 3010], [300, 870, 2240], [530, 1840, 2480], [570, 840, 2410]])
# Each voice's F0 in Hz, and the factor that scales its formants.
VOICES = {"bass": (95, 0.9), "tenor": (135, 1.0), "alto": (195, 1.12), "soprano": (250, 1.22)}


def with_rms(signal: np.ndarray, rms: float) -> np.ndarray:
    """Scales a signal to a standard deviation of `rms`."""
    return signal * rms / signal.std()


def resonate(signal: np.ndarray, hertz: float, quality: float) -> np.ndarray:
    """Applies a second-order resonator with this centre frequency and Q factor."""
    return scipy.signal.lfilter(*scipy.signal.iirpeak(hertz, quality, RATE), signal)


def _vowel(rng: np.random.Generator, f0: float, formant_scale: float) -> np.ndarray:
    """A random vowel, (samples,): a pulse train with gliding F0, through three formant resonators."""
    samples = int(rng.uniform(0.15, 0.35) * RATE)
    glide_start, glide_end = rng.uniform(0.85, 1.2, 2)
    cycles = np.cumsum(f0 * np.linspace(glide_start, glide_end, samples) / RATE)
    excitation = np.diff(np.floor(cycles), prepend=0) + 0.003 * rng.standard_normal(samples)
    vowel = np.zeros(samples)
    for number, formant in enumerate(rng.choice(VOWELS), start=1):
        vowel += resonate(excitation, formant * formant_scale, 8) / number
    return vowel


def voice(rng: np.random.Generator, name: str, seconds: float) -> np.ndarray:
    """Speech-like audio in one of `VOICES`, (samples,): syllables of a fricative and a vowel, with pauses."""
    f0, formant_scale = VOICES[name]
    pieces = [np.zeros(RATE // 8)]
    while sum(map(len, pieces)) < seconds * RATE:
        vowel = _vowel(rng, f0, formant_scale)
        fricative = resonate(rng.standard_normal(RATE // 14), rng.uniform(4000, 9000), 1.5)
        fricative = with_rms(fricative, rng.uniform(0, 0.02))
        vowel = with_rms(vowel, rng.uniform(0.04, 0.08))
        for sound in (fricative, vowel):
            pieces.append(sound * scipy.signal.windows.tukey(len(sound), 0.4))
        pause_seconds = rng.choice([0.02, 0.05, 0.2])
        pieces.append(np.zeros(int(pause_seconds * RATE)))
    samples = int(seconds * RATE)
    return np.concatenate(pieces)[:samples] + 1e-4 * rng.standard_normal(samples)


def noise(rng: np.random.Generator, seconds: float) -> np.ndarray:
    """Background noise, (samples,): low-passed white noise with slow amplitude modulation, plus a hum."""
    time = np.arange(int(seconds * RATE)) / RATE
    pole = rng.uniform(0.5, 0.99)
    coloured = scipy.signal.lfilter([1], [1, -pole], rng.standard_normal(len(time)))
    envelope = 1 + 0.5 * np.sin(2 * np.pi * rng.uniform(0.2, 2) * time)
    hum = rng.uniform(0, 1) * np.sin(2 * np.pi * rng.uniform(50, 400) * time)
    return with_rms(with_rms(coloured, 1) * envelope + hum, 0.05)


def song(rng: np.random.Generator, seconds: float) -> dict[str, np.ndarray]:
    """The four stems of a song by name, each (2, samples) and panned at random."""
    time = np.arange(int(seconds * RATE)) / RATE
    beat, since_beat = np.divmod(time, rng.uniform(0.3, 0.5))
    semitones = rng.integers(12, size=100)[beat.astype(int) // 2]  # a new root note every two beats
    root_hertz = 55 * 2 ** (semitones / 12)
    phase = 2 * np.pi * np.cumsum(root_hertz) / RATE
    snare = rng.standard_normal(len(time))
    kick = 2 * np.sin(380 * since_beat)
    stems = {
        "drums": np.where(beat % 2, snare, kick) * np.exp(-25 * since_beat),
        "bass": (np.sin(phase) + 0.3 * np.sin(2 * phase)) * np.exp(-2 * since_beat),
        "other": np.sum([np.sin(ratio * phase) for ratio in (8, 10, 12, 16)], axis=0),  # a major chord
        "vocals": voice(rng, rng.choice(list(VOICES)), seconds),
    }
    stereo = {}
    for name, stem in stems.items():
        pan = rng.uniform(-0.4, 0.4)
        stereo[name] = with_rms(stem, 0.05) * np.array([[1 + pan], [1 - pan]])
    return stereo


def recordings(layout: str, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the relative path, without an extension, and the audio of each file in one layout and split."""
    rng = np.random.default_rng(list(f"{layout} {split}".encode()))
    count = 8 if layout in ("songs", "noise") else 48
    if split != "train":
        count //= 4
    for index in range(count):
        speaker = list(VOICES)[index % len(VOICES)]
        if layout == "songs":
            for source, stem in song(rng, 6).items():
                yield f"song{index}/{source}", stem
        elif layout == "noise":
            yield f"noise{index}", noise(rng, 4)
        elif layout == "pairs":
            clean = voice(rng, speaker, 2.5)
            yield f"clean/{speaker}_{index}", clean
            yield f"noisy/{speaker}_{index}", clean + noise(rng, 2.5) * rng.uniform(0.2, 1)
        else:
            yield f"{speaker}/{index}", voice(rng, speaker, 2.5)


def render(target: Path, layout: str, split: str) -> None:
    """Writes one layout and split into the folder `target`, as 16-bit WAV files. It replaces no file."""
    for name, audio in recordings(layout, split):
        if not (path := target / f"{name}.wav").exists():
            write([path], Sound.of(audio, RATE), "wav16")


def folder(layout: str, split: str) -> Path:
    """Returns the cache folder that holds one layout and split of the demo data, and renders it on first use."""
    import datasets  # slow to import, and --help does not need it

    target = Path(datasets.config.HF_DATASETS_CACHE) / "fivefold" / f"demo{VERSION}" / f"{layout}_{split}"
    if (target / ".complete").exists():  # without the lock, since the cache may be read-only
        return target
    target.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target / ".lock"):
        if not (target / ".complete").exists():
            render(target, layout, split)
            (target / ".complete").touch()
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the synthetic test audio, to try infer.py on.")
    parser.add_argument("folder", type=Path)
    for kind in ("pairs", "speech", "songs"):
        render(parser.parse_args().folder / kind, kind, "test")
