"""`--dataset demo`: seeded synthetic voices, noises and songs. They prove a set-up, and teach no real sound.

python -m common.demo FOLDER    writes the synthetic test audio, to try infer.py on
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import scipy

from .audio import Sound, write

VERSION, RATE = 1, 48000
VOWELS = np.array([[730, 1090, 2440], [270, 2290, 3010], [300, 870, 2240], [530, 1840, 2480], [570, 840, 2410]])
VOICES = {"bass": (95, 0.9), "tenor": (135, 1.0), "alto": (195, 1.12), "soprano": (250, 1.22)}  # pitch, formant scale


def with_rms(signal: np.ndarray, rms: float) -> np.ndarray:
    return signal * rms / signal.std()


def resonate(signal: np.ndarray, hertz: float, quality: float) -> np.ndarray:
    return scipy.signal.lfilter(*scipy.signal.iirpeak(hertz, quality, RATE), signal)


def voice(rng: np.random.Generator, name: str, seconds: float) -> np.ndarray:
    """Syllables of a hiss and a gliding vowel, with pauses."""
    (pitch, scale), pieces = VOICES[name], [np.zeros(RATE // 8)]
    while sum(map(len, pieces)) < seconds * RATE:
        samples = int(rng.uniform(0.15, 0.35) * RATE)
        first, last = rng.uniform(0.85, 1.2, 2)
        cycles = np.cumsum(pitch * np.linspace(first, last, samples) / RATE)
        buzz = np.diff(np.floor(cycles), prepend=0) + 0.003 * rng.standard_normal(samples)
        vowel = sum(resonate(buzz, hertz * scale, 8) / (1 + i) for i, hertz in enumerate(rng.choice(VOWELS)))
        hiss = resonate(rng.standard_normal(RATE // 14), rng.uniform(4000, 9000), 1.5)
        for sound, rms in ((hiss, rng.uniform(0, 0.02)), (np.asarray(vowel), rng.uniform(0.04, 0.08))):
            pieces.append(with_rms(sound, rms) * scipy.signal.windows.tukey(len(sound), 0.4))
        pieces.append(np.zeros(int(rng.choice([0.02, 0.05, 0.2]) * RATE)))
    return np.concatenate(pieces)[: int(seconds * RATE)] + 1e-4 * rng.standard_normal(int(seconds * RATE))


def noise(rng: np.random.Generator, seconds: float) -> np.ndarray:
    """Rumble or hiss that swells, with a hum."""
    time = np.arange(int(seconds * RATE)) / RATE
    wash = scipy.signal.lfilter([1], [1, -rng.uniform(0.5, 0.99)], rng.standard_normal(len(time)))
    swell = 1 + 0.5 * np.sin(2 * np.pi * rng.uniform(0.2, 2) * time)
    return with_rms(
        with_rms(wash, 1) * swell + rng.uniform(0, 1) * np.sin(2 * np.pi * rng.uniform(50, 400) * time), 0.05
    )


def song(rng: np.random.Generator, seconds: float) -> dict[str, np.ndarray]:
    time = np.arange(int(seconds * RATE)) / RATE
    beat, since = np.divmod(time, rng.uniform(0.3, 0.5))
    root = 55 * 2 ** (rng.integers(12, size=100)[beat.astype(int) // 2] / 12)
    phase = 2 * np.pi * np.cumsum(root) / RATE
    stems = {
        "drums": np.where(beat % 2, rng.standard_normal(len(time)), 2 * np.sin(380 * since)) * np.exp(-25 * since),
        "bass": (np.sin(phase) + 0.3 * np.sin(2 * phase)) * np.exp(-2 * since),
        "other": np.sum([np.sin(ratio * phase) for ratio in (8, 10, 12, 16)], axis=0),
        "vocals": voice(rng, rng.choice(list(VOICES)), seconds),
    }
    return {
        name: with_rms(stem, 0.05) * (1 + np.array([[1], [-1]]) * rng.uniform(-0.4, 0.4))
        for name, stem in stems.items()
    }


def recordings(layout: str, split: str) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(list(f"{layout} {split}".encode()))
    for index in range({"songs": 8, "noise": 8}.get(layout, 48) // (1 if split == "train" else 4)):
        name = list(VOICES)[index % len(VOICES)]
        if layout == "songs":
            yield from ((f"song{index}/{source}", stem) for source, stem in song(rng, 6).items())
        elif layout == "noise":
            yield f"noise{index}", noise(rng, 4)
        elif layout == "pairs":
            clean = voice(rng, name, 2.5)
            yield f"clean/{name}_{index}", clean
            yield f"noisy/{name}_{index}", clean + noise(rng, 2.5) * rng.uniform(0.2, 1)
        else:
            yield f"{name}/{index}", voice(rng, name, 2.5)


def render(target: Path, layout: str, split: str) -> None:
    for name, audio in recordings(layout, split):
        write([target / f"{name}.wav"], Sound.of(audio, RATE), "wav16")


def folder(layout: str, split: str) -> Path:
    """Renders a part of the demo data the first time that it is asked for."""
    import datasets

    target = Path(datasets.config.HF_DATASETS_CACHE) / "fivefold" / f"demo{VERSION}" / f"{layout}_{split}"
    target.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target / ".lock"):
        if not (target / ".complete").exists():
            render(target, layout, split)
            (target / ".complete").touch()
    return target


if __name__ == "__main__":
    for kind in ("pairs", "speech", "songs"):
        render(Path(sys.argv[1]) / kind, kind, "test")
