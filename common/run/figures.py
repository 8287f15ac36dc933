"""The figures of report.html, as self-contained HTML: curves, and spectrograms with audio players."""

import base64
import io
import math
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import soundfile

from ..audio import Sound, open_sound, pad_or_trim
from ..metrics import Scores
from .samples import sample_name

PLAYER_RATE = 48000
SPECTROGRAM_ROWS = 480
TICKS_KHZ = np.array([0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 12, 16, 22, 32, 48])


def data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def new_axes(inches: tuple[float, float] = (4.4, 2.6)) -> Any:
    """Matplotlib axes in a figure of their own, with just enough room for their labels."""
    from matplotlib.figure import Figure  # slow to import

    width, height = inches
    figure = Figure(inches)
    figure.subplots_adjust(left=0.7 / width, right=1 - 0.13 / width, bottom=0.47 / height, top=1 - 0.13 / height)
    return figure.subplots()


def figure_html(axes: Any, caption: str, extra: str = "", kind: str = "png") -> str:
    """A <figure> with the axes as an image of this `kind`, and the `extra` HTML under it."""
    image = io.BytesIO()
    axes.figure.savefig(image, format=kind, dpi=110)
    tag = f'<img alt="{escape(caption)}" src="{data_url(f"image/{kind}", image)}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{tag}{extra}</figure>"


def curves(rows: list[dict[str, Any]], baseline: Scores, caption: Callable[[str], str] = str) -> list[str]:
    """A chart for each name in metrics.jsonl, with a line each for training, validation, each EMA and the test set."""
    charts: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in rows:
        for key, value in row.items():
            if isinstance(value, float) and key != "seconds":
                line, _, name = key.rpartition("/")  # such as "valid/ema_0.999" and "nsdr"
                points = charts.setdefault(name, {}).setdefault(line or "train", [])
                points.append((row["step"], value))

    figures = []
    for name, lines in charts.items():
        axes = new_axes()
        for line, points in lines.items():
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, marker="." if len(points) < 30 else "", label=line)
        if name in baseline:
            axes.axhline(baseline[name], color="grey", linestyle="--", label="baseline")
        axes.set_xlabel("step")
        axes.legend(fontsize=7)
        figures.append(figure_html(axes, caption(name)))
    return figures


def _spectrogram(audio: np.ndarray, rate: int) -> Any:
    """Axes with the spectrogram of one channel. A square-root frequency axis gives the harmonics room."""
    window = round(0.048 * rate)
    n_fft = 2 ** math.ceil(math.log2(2 * window))
    audio = pad_or_trim(audio, max(len(audio), window))
    hop = max(len(audio) // 800, window // 16)
    hertz, _, power = scipy.signal.spectrogram(
        audio, rate, "hann", window, max(window - hop, 0), n_fft, detrend=False, scaling="spectrum"
    )
    # Each row of the image shows the strongest of its bins.
    first_bins = (np.linspace(0, 1, SPECTROGRAM_ROWS, endpoint=False) ** 2 * len(hertz)).astype(int)
    decibels = 10 * np.log10(np.maximum.reduceat(power, first_bins) + 1e-18)

    axes = new_axes((7.0, 4.6))
    extent = (0, len(audio) / rate, 0, math.sqrt(rate / 2000))
    axes.imshow(decibels, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=-105, vmax=-15)
    ticks = TICKS_KHZ[rate / 2000 >= TICKS_KHZ]
    axes.set_yticks(np.sqrt(ticks), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel="seconds", ylabel="kHz")
    return axes


def player(sound: Sound, caption: str, peak: float) -> str:
    """A spectrogram over an audio player. Sounds that are given the same `peak` get the same gain and colours."""
    audio = sound.read() * np.float32(0.9 / max(peak, sound.stats.peak, 1e-9))
    playable = Sound.of(audio, sound.rate).to(PLAYER_RATE, min(sound.channels, 2))
    mp3 = io.BytesIO()
    soundfile.write(mp3, playable.read().T, PLAYER_RATE, format="MP3", compression_level=0.1, bitrate_mode="VARIABLE")
    tag = f'<audio controls src="{data_url("audio/mpeg", mp3)}"></audio>'
    return figure_html(_spectrogram(audio.mean(0), sound.rate), caption, tag, kind="jpeg")


def players(paths: list[Path]) -> list[str]:
    """A `player` for each sample file, all at one gain so that they can be compared."""
    sounds = [open_sound(path) for path in paths]
    peak = max((sound.stats.peak for sound in sounds), default=0)
    return [player(sound, sample_name(path), peak) for path, sound in zip(paths, sounds, strict=True)]
