"""Scores denoising followed by extension, draws the README's picture, and makes two sets of pairs in SETS.

    python docs/check_starters.py DATA SETS

SETS/clean has VoiceBank's clean files on both sides. SETS/music has speech over songs, with a train and a test split.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from common.sources import audio_files  # noqa: E402

import infer  # noqa: E402
from common import metrics  # noqa: E402
from common.audio import Sound, open_sound, write  # noqa: E402

SNR = 5  # dB


def mono(path: Path, rate: int = 16000) -> np.ndarray:
    return open_sound(path).to(rate, 1).read()[0]


def with_noise(speech: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(speech))
    return speech + noise * speech.std() / noise.std() * 10 ** (-SNR / 20)


def make_sets(data: Path, sets: Path) -> None:
    for role in ("clean", "noisy"):
        shutil.copytree(data / "voicebank/clean", sets / "clean" / role, dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    for split, every in (("train", 4), ("test", 1)):
        songs = sorted((data / "music" / split).iterdir())
        backings = [sum(mono(next(song.glob(f"{name}.*"))) for name in ("bass", "drums", "other")) for song in songs]
        for index, path in enumerate(audio_files(data / "speech16k" / split)[::every]):
            clean = mono(path)
            for role, audio in (("clean", clean), ("noisy", with_noise(clean, backings[index % len(songs)], rng))):
                write([sets / "music" / split / role / f"{index}.wav"], Sound.of(audio, 16000))


def draw(stages: dict[str, np.ndarray]) -> None:
    figure = Figure((10, 2.5), layout="constrained")
    for axes, (title, audio) in zip(figure.subplots(1, len(stages), sharey=True), stages.items(), strict=True):
        level = 10 * np.log10(metrics.power_spectrum(audio, np.hanning(1024)) + 1e-12)
        axes.imshow(
            level.T, "magma", origin="lower", aspect="auto", extent=(0, len(audio) / 48000, 0, 24), vmin=-60, vmax=20
        )
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="seconds", ylabel="kHz")
        axes.label_outer()
    figure.savefig(ROOT / "docs/before_after.png", dpi=100)


def chain(data: Path) -> None:
    jobs = []
    for name in ("pretrained/enhance", "pretrained/bwe"):
        jobs.append(
            infer.make_job(*infer.load_model(name, infer.models.networks()), infer.Args(name, [], Path(), quiet=True))
        )
    rng, rain, rows = np.random.default_rng(0), mono(data / "noise/rain_1-17367-A.ogg"), []
    for path in audio_files(data / "speech48k/test"):
        noisy = Sound.of(with_noise(mono(path), rain, rng), 16000)
        denoised = jobs[0].process(noisy)
        sounds = {"Noisy, at 16 kHz": noisy, "Denoised": denoised, "Then extended": jobs[1].process(denoised)}
        stages, original = {name: x.to(48000, 1).read()[0] for name, x in sounds.items()}, mono(path, 48000)
        if not rows:
            print(f"Drawing {path.name}.")
            draw(stages | {"The original": original})
        rows.append({name: metrics.bandwidth_scores(original, x, 48000, 16000) for name, x in stages.items()})
    for name in rows[0]:
        means = metrics.mean_scores([row[name] for row in rows])
        print(f"{name}: PESQ {means['pesq']:.2f}, LSD {means['lsd']:.2f}, over {len(rows)} files")


if __name__ == "__main__":
    make_sets(Path(sys.argv[1]), Path(sys.argv[2]))
    chain(Path(sys.argv[1]))
