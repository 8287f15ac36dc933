"""Calling a network on NumPy arrays, at any sample rate and channel count.

Axes: B batch, S sources, C channels, T samples.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from common.audio import pad_or_trim, resample
from tasks.base import AudioModel


class _WaveformModel(AudioModel, Protocol):
    """A network whose `infer` maps waveforms to waveforms: an `Enhancer`, a `Separator` or a `BandwidthExtender`."""

    @property
    def infer(self) -> Callable[..., Tensor]: ...


class _MultichannelModel(_WaveformModel, Protocol):
    """A network that takes a fixed number of channels at once: an `Enhancer` or a `Separator`."""

    @property
    def audio_channels(self) -> int: ...


def device_of(model: AudioModel) -> torch.device:
    """The device that holds the model's parameters."""
    return next(model.parameters()).device


def infer_array(model: _WaveformModel, audio: np.ndarray, **options: object) -> np.ndarray:
    """Runs `model.infer(audio, **options)` on the model's device, without gradients, and returns a float32 array."""
    with torch.no_grad():
        wave = torch.from_numpy(np.ascontiguousarray(audio, np.float32)).to(device_of(model))
        return model.infer(wave, **options).float().cpu().numpy()


def infer_channels(model: _MultichannelModel, chunks: np.ndarray) -> np.ndarray:
    """Maps (B, C, T) to (B, S, C, T) for any C, by feeding the model groups of as many channels as it takes."""
    batch, channels, samples = chunks.shape

    # The last channel is repeated to fill the last group.
    repeats = -channels % model.audio_channels
    padded = np.pad(chunks, ((0, 0), (0, repeats), (0, 0)), mode="edge")
    groups = padded.reshape(-1, model.audio_channels, samples)  # (B * groups, audio_channels, T)

    output = infer_array(model, groups)  # (B * groups, S, audio_channels, T)
    sources = output.shape[1]
    output = output.reshape(batch, -1, *output.shape[1:])  # (B, groups, S, audio_channels, T)
    output = output.swapaxes(1, 2).reshape(batch, sources, -1, samples)  # (B, S, C + repeats, T)

    # The repeated channel gets the mean of its copies' results.
    last = channels - 1
    output[:, :, last] = output[:, :, last:].mean(2)
    return output[:, :, :channels]


def to_model_rate(model: AudioModel, chunks: np.ndarray, rate: int) -> np.ndarray:
    """Resamples (..., T) from `rate` to the model's sample rate, if they differ.

    10 ms of silence is appended first, so that resampling back cannot come out short, and a tiny clip is not lost.
    """
    if rate == model.config.sample_rate:
        return chunks
    padded = pad_or_trim(chunks, chunks.shape[-1] + rate // 100)
    return resample(padded, rate, model.config.sample_rate)
