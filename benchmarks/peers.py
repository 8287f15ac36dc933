"""The tools that people use, from PyPI: `pip install -r benchmarks/requirements.txt`. Networks have random weights."""

import numpy as np
import torch
import torch.nn.functional as F

from . import clocks
from .scripts import Figures, clip

SOURCES = ["drums", "bass", "other", "vocals"]


def rnnoise(ours: Figures, seconds: float) -> Figures:
    from pyrnnoise import RNNoise

    sound = clip("enhance", ours["clip_seconds"])
    audio = (sound.read() * 32767).astype(np.int16)
    taken = clocks.mean_seconds(lambda: list(RNNoise(sound.rate).denoise_chunk(audio, partial=True)), seconds, fewest=1)
    return {"inferred": ours["clip_seconds"] / taken}


def noisereduce(ours: Figures, seconds: float) -> Figures:
    from noisereduce import reduce_noise

    sound = clip("enhance", ours["clip_seconds"])
    audio = sound.read()[0]
    return {"inferred": ours["clip_seconds"] / clocks.mean_seconds(lambda: reduce_noise(audio, sound.rate), seconds)}


def htdemucs(ours: Figures, seconds: float) -> Figures:
    """In whole 7.8 s segments without overlap or shifts, which is the fastest that it can run."""
    from demucs.htdemucs import HTDemucs

    device = torch.device(ours["device"])
    model = HTDemucs(SOURCES, bottom_channels=512, dconv_mode=3, segment=7.8).to(device).eval()  # as released
    mixture = torch.from_numpy(clip("separate", 7.8).read())[None].to(device)
    with torch.no_grad():
        return {"inferred": 7.8 / clocks.mean_seconds(lambda: model(mixture), seconds, fewest=1)}


def hdemucs(ours: Figures, seconds: float) -> Figures:
    """A bare fp32 step on our batch's shape: L1 and Adam, with no data, augmentation, penalty or averages."""
    from demucs.hdemucs import HDemucs

    device = torch.device(ours["device"])
    model = HDemucs(SOURCES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    stems = torch.randn(ours["batch_size"], len(SOURCES), 2, round(44100 * ours["example_seconds"]), device=device)

    def step() -> None:
        F.l1_loss(model(stems.sum(1)), stems).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(clocks.WARM_UP_STEPS - 1):
        step()
    taken = clocks.mean_seconds(step, seconds)
    return {"trained": ours["batch_size"] * ours["example_seconds"] / taken, "peak_gib": clocks.peak_gib(device)}
