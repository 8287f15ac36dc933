"""Scores the starter models in a chain, denoising and then bandwidth extension, and draws the README's picture.

    python -m benchmarks.check_starters DATA

DATA is the corpus that docs/results.md describes.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy
from matplotlib.figure import Figure

from common import metrics
from common.audio import Sound, open_sound
from common.data import audio_files
from common.errors import plain_errors, require
from tasks.bwe.scoring import bandwidth_scores
from tasks.inference import Job, build_job
from tasks.loading import load_checkpoint

PICTURE = Path(__file__).parents[1] / "docs/before_after.png"
RAIN = "noise/rain_1-17367-A.ogg"
SNR_DB = 5
NARROW_RATE = 16000
WIDE_RATE = 48000


def read_mono(path: Path, rate: int = NARROW_RATE) -> np.ndarray:
    return open_sound(path).to(rate, 1).read()[0]


def add_noise(speech: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mixes at `SNR_DB`. The noise starts at a random sample, and loops if it is too short."""
    noise = np.roll(noise, rng.integers(len(noise)))
    noise = np.resize(noise, len(speech))
    return speech + noise * speech.std() / noise.std() * 10 ** (-SNR_DB / 20)


def draw_spectrograms(signals: dict[str, np.ndarray], picture: Path) -> None:
    """Saves a row of spectrograms, one for each titled 48 kHz signal."""
    figure = Figure((10, 2.5), layout="constrained")
    panels = figure.subplots(1, len(signals), sharey=True)
    stft = scipy.signal.ShortTimeFFT(np.hanning(1024), 512, WIDE_RATE)
    for axes, (title, audio) in zip(panels, signals.items(), strict=True):
        decibels = 10 * np.log10(stft.spectrogram(audio) + 1e-12)  # (bins, frames)
        extent = (0, len(audio) / WIDE_RATE, 0, 24)  # seconds, and kHz
        axes.imshow(decibels, "magma", origin="lower", aspect="auto", extent=extent, vmin=-60, vmax=20)
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="seconds", ylabel="kHz")
        axes.label_outer()
    figure.savefig(picture, dpi=100)


def load_job(checkpoint: str) -> Job:
    model, task = load_checkpoint(checkpoint)
    return build_job([(model, task)], {"quiet": True})


def score_chain(data: Path, picture: Path) -> None:
    """Adds rain to each test file at 16 kHz, and scores it after each model. The first file is also drawn."""
    paths = audio_files(data / "speech48k/test")
    require(paths, f"{data / 'speech48k/test'} holds no audio: docs/results.md describes the corpus")
    denoiser = load_job("pretrained/enhance")
    extender = load_job("pretrained/bwe")
    rain = read_mono(data / RAIN)
    rng = np.random.default_rng(0)

    scores: dict[str, list[metrics.Scores]] = {}
    for path in paths:
        original = read_mono(path, WIDE_RATE)
        noisy = Sound.of(add_noise(read_mono(path), rain, rng), NARROW_RATE)
        denoised = denoiser.process(noisy)
        extended = extender.process(denoised)

        stages = {}
        for title, sound in {"Noisy, at 16 kHz": noisy, "Denoised": denoised, "Then extended": extended}.items():
            stages[title] = sound.to(WIDE_RATE, 1).read()[0]
            scores.setdefault(title, []).append(bandwidth_scores(original, stages[title], WIDE_RATE, NARROW_RATE))
        if path == paths[0]:
            print(f"Drawing {path.name}.")
            draw_spectrograms(stages | {"The original": original}, picture)

    for title, rows in scores.items():
        means = metrics.mean_scores(rows)
        print(f"{title}: PESQ {means['pesq']:.2f}, LSD {means['lsd']:.2f}, over {len(rows)} files")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus, with noise/ and speech48k/")
    parser.add_argument("--picture", type=Path, default=PICTURE, help="PNG file to write (default: the README's)")
    args = parser.parse_args(words)
    score_chain(args.data, args.picture)


if __name__ == "__main__":
    with plain_errors():
        main()
