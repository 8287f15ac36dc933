"""Scores of a converted vocal against its source, and the pictures that validation logs."""

import math
from typing import Any

import numpy as np
import torch
import torchaudio

from .audio import Sound, fit
from .metrics import Scores
from .report import new_axes
from .singing import EAR_RATE, Tracks


def pitch_scores(source: Tracks, sung: Tracks, semitones: float = 0) -> Scores:
    """A frame that is voiced in the source and not in the result counts as out of tune."""
    wanted, found = source["voicing"] >= 0.5, sung["voicing"] >= 0.5
    cents = np.abs(1200 * np.log2(sung["f0"] / source["f0"]) - 100 * semitones)
    return {
        "pitch_cents": float(cents[wanted & found].mean()) if (wanted & found).any() else math.nan,
        "in_tune": float((found & (cents < 50))[wanted].mean()) if wanted.any() else math.nan,
        "voicing": float((wanted == found).mean()),
    }


def mel_decibels(sound: Sound) -> np.ndarray:
    """(80, frames), up to 8 kHz."""
    audio = sound.to(EAR_RATE, 1).read()[0]
    mel = torchaudio.transforms.MelSpectrogram(
        EAR_RATE, 1024, hop_length=256, n_mels=80, norm="slaney", mel_scale="slaney", pad_mode="constant"
    )
    return 10 * np.log10(mel(torch.from_numpy(fit(audio, max(len(audio), 1)))).numpy() + 1e-12)


def mel_distance(source: Sound, sung: Sound) -> float:
    first, second = mel_decibels(source), mel_decibels(sung)
    floor, frames = first.max() - 60, min(first.shape[1], second.shape[1])
    return float(np.abs(np.maximum(first[:, :frames], floor) - np.maximum(second[:, :frames], floor)).mean())


def pictures(sounds: dict[str, Sound], tracks: dict[str, Tracks], frame_seconds: float) -> dict[str, Any]:
    """A figure of each sound's mel spectrum, and one of all pitch curves."""
    figures, mels = {}, {name: mel_decibels(sound) for name, sound in sounds.items()}
    top = max(mel.max() for mel in mels.values())
    for name, mel in mels.items():
        axes, extent = new_axes(), (0, mel.shape[1] * 256 / EAR_RATE, 0, 80)
        axes.imshow(mel, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=top - 70, vmax=top)
        axes.set(xlabel="seconds", ylabel="mel band")
        figures[f"mel/{name}"] = axes.figure
    axes = new_axes()
    for name, track in tracks.items():
        voiced = np.where(track["voicing"] >= 0.5, track["f0"], np.nan)
        axes.plot(np.arange(len(voiced)) * frame_seconds, voiced, label=name)
    axes.set(xlabel="seconds", ylabel="Hz")
    axes.legend(fontsize=7)
    return figures | {"pitch": axes.figure}
