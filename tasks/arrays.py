"""From a sound to a task's result, in chunks. infer.py, score.py and validation all come through here.

A model offers `config.sample_rate`, `audio_channels`, `chunk_seconds` and `infer`, from waveforms to waveforms.
"""

from typing import Any

import numpy as np
import torch

from common.audio import pad_or_trim, resample


def device_of(model: Any) -> torch.device:
    return next(model.parameters()).device


def infer_array(model: Any, audio: np.ndarray, **options: Any) -> np.ndarray:
    with torch.no_grad():
        wave = torch.from_numpy(np.ascontiguousarray(audio, np.float32)).to(device_of(model))
        return model.infer(wave, **options).float().cpu().numpy()


def infer_channels(model: Any, chunks: np.ndarray) -> np.ndarray:
    """(B, C, T) to (B, sources, C, T) for any C: channels go through the model in groups of its own count."""
    batch, channels, samples = chunks.shape
    filled = np.pad(chunks, ((0, 0), (0, -channels % model.audio_channels), (0, 0)), mode="edge")
    output = infer_array(model, filled.reshape(-1, model.audio_channels, samples))
    output = output.reshape(batch, -1, *output.shape[1:]).swapaxes(1, 2).reshape(batch, output.shape[1], -1, samples)
    # A channel that was repeated to fill its group gets the mean of its results.
    output[:, :, channels - 1] = output[:, :, channels - 1 :].mean(2)
    return output[:, :, :channels]


def to_model_rate(model: Any, chunks: np.ndarray, rate: int) -> np.ndarray:
    """Some silence is added, so that the way back cannot come out short and a tiny clip is not lost."""
    if rate == model.config.sample_rate:
        return chunks
    return resample(pad_or_trim(chunks, chunks.shape[-1] + rate // 100), rate, model.config.sample_rate)
