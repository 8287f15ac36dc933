"""Denoising a recording of any length, sample rate and channel count."""

from functools import partial
from typing import Any, Protocol

import numpy as np
import scipy
from torch import Tensor

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample
from common.chunks import overlap_add
from tasks.arrays import infer_channels, to_model_rate
from tasks.base import AudioModel, InferOptions
from tasks.job import Job


class Enhancer(AudioModel, Protocol):
    """What enhancement asks of a network. Axes: B batch, C channels, T samples."""

    @property
    def audio_channels(self) -> int:
        """The number of channels that `infer` takes at once."""

    def infer(self, wave: Tensor) -> Tensor:
        """Noisy speech (B, C, T), at about unit RMS, to clean speech (B, 1, C, T)."""


def top_band_gain(before: np.ndarray, after: np.ndarray, rate: int) -> np.ndarray:
    """How much of the top quarter of its band the model let through, sample by sample."""
    high_pass = scipy.signal.butter(6, 0.75, "highpass", output="sos")
    window = np.hanning(rate // 40 | 1).reshape(1, 1, -1)
    energy_before, energy_after = (
        scipy.signal.oaconvolve(scipy.signal.sosfilt(high_pass, x) ** 2, window, "same", axes=-1)
        for x in (before, after)
    )
    return np.sqrt(np.clip(energy_after / (np.abs(energy_before) + 1e-12), 0, 1)).astype(np.float32)


def enhance(model: Any, sound: Sound) -> Sound:
    """Cleans each channel. Treble above the model's band is kept, under the gain of the model's top bands."""
    model_rate, stats = model.config.sample_rate, sound.stats

    def process(chunks: np.ndarray) -> np.ndarray:
        chunks = (chunks - stats.mean) / np.maximum(stats.std, SILENCE_RMS)
        noisy = to_model_rate(model, chunks, sound.rate)
        clean = infer_channels(model, noisy)[:, 0]

        def back(audio: np.ndarray) -> np.ndarray:
            return pad_or_trim(resample(audio, model_rate, sound.rate), chunks.shape[-1])

        result = back(clean)
        if sound.rate > model_rate:
            result += (chunks - back(noisy)) * back(top_band_gain(noisy, clean, model_rate))
        return result * stats.std

    def blocks() -> Blocks:
        return overlap_add(sound.blocks(), process, round(model.chunk_seconds * sound.rate), sound.rate // 2)

    return Sound(sound.rate, sound.channels, blocks)


def enhance_job(model: Any, args: InferOptions) -> Job:
    return Job(partial(enhance, model))
