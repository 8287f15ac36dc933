"""From a sound to a task's result, in chunks. infer.py, score.py and validation all come through here.

A model offers `config.sample_rate`, `audio_channels`, `chunk_seconds` and `infer`, from waveforms to waveforms.
"""

from functools import reduce
from typing import Any

import numpy as np
import scipy
import torch

from .audio import Blocks, Sound, fit, resample
from .bandwidth import KEEP
from .chunks import overlap_add
from .errors import require

QUIET = 1e-9  # stands in for the level of digital silence


def device_of(model: Any) -> torch.device:
    return next(model.parameters()).device


def call(model: Any, audio: np.ndarray, **options: Any) -> np.ndarray:
    with torch.no_grad():
        wave = torch.from_numpy(np.ascontiguousarray(audio, np.float32)).to(device_of(model))
        return model.infer(wave, **options).float().cpu().numpy()


def call_on_channels(model: Any, chunks: np.ndarray) -> np.ndarray:
    """(B, C, T) to (B, sources, C, T) for any C: channels go through the model in groups of its own count."""
    batch, channels, samples = chunks.shape
    filled = np.pad(chunks, ((0, 0), (0, -channels % model.audio_channels), (0, 0)), mode="edge")
    output = call(model, filled.reshape(-1, model.audio_channels, samples))
    output = output.reshape(batch, -1, *output.shape[1:]).swapaxes(1, 2).reshape(batch, output.shape[1], -1, samples)
    # A channel that was repeated to fill its group gets the mean of its results.
    output[:, :, channels - 1] = output[:, :, channels - 1 :].mean(2)
    return output[:, :, :channels]


def at_model_rate(model: Any, chunks: np.ndarray, rate: int) -> np.ndarray:
    """Some silence is added, so that the way back cannot come out short and a tiny clip is not lost."""
    if rate == model.config.sample_rate:
        return chunks
    return resample(fit(chunks, chunks.shape[-1] + rate // 100), rate, model.config.sample_rate)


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
        chunks = (chunks - stats.mean) / np.maximum(stats.std, QUIET)
        noisy = at_model_rate(model, chunks, sound.rate)
        clean = call_on_channels(model, noisy)[:, 0]

        def back(audio: np.ndarray) -> np.ndarray:
            return fit(resample(audio, model_rate, sound.rate), chunks.shape[-1])

        result = back(clean)
        if sound.rate > model_rate:
            result += (chunks - back(noisy)) * back(top_band_gain(noisy, clean, model_rate))
        return result * stats.std

    def blocks() -> Blocks:
        return overlap_add(sound.blocks(), process, round(model.chunk_seconds * sound.rate), sound.rate // 2)

    return Sound(sound.rate, sound.channels, blocks)


def check_separation(shifts: int, overlap: float, batch_size: int = 1) -> None:
    require(shifts >= 1 and batch_size >= 1, "--shifts and --batch_size must be at least 1")
    require(0 <= overlap <= 0.9, "--overlap must be between 0 and 0.9")


def separate(model: Any, sound: Sound, shifts: int = 1, overlap: float = 0.25, batch_size: int = 4) -> Sound:
    """The stems, one after another along the channel axis. They sum to the input.

    `shifts` averages that many passes, delayed by fixed steps of up to half a second.
    """
    model_rate, stats = model.config.sample_rate, sound.stats
    level = max(stats.level, QUIET)

    def delayed(mixture: np.ndarray, delay: int) -> np.ndarray:
        return call_on_channels(model, np.pad(mixture, ((0, 0), (0, 0), (delay, 0))))[..., delay:]

    def process(chunks: np.ndarray) -> np.ndarray:
        mixture = at_model_rate(model, (chunks - stats.mean) / level, sound.rate)
        stems = reduce(np.add, (delayed(mixture, index * (model_rate // 2) // shifts) for index in range(shifts)))
        stems = fit(resample(stems, model_rate, sound.rate), chunks.shape[-1]) * (level / shifts if stats.level else 0)
        stems += (chunks - stems.sum(1))[:, None] / stems.shape[1]  # what no stem claims is shared equally
        return stems.reshape(len(chunks), -1, chunks.shape[-1])

    def blocks() -> Blocks:
        size = round(model.chunk_seconds * sound.rate)
        return overlap_add(sound.blocks(), process, size, int(overlap * size), batch_size)

    return Sound(sound.rate, len(model.config.sources) * sound.channels, blocks)


def two_stems(stems: Sound, sources: int, chosen: int) -> Sound:
    """One stem of `separate`'s result, and the sum of the others."""

    def blocks() -> Blocks:
        for block in stems.blocks():
            parts = np.stack(np.split(block, sources))
            yield np.concatenate([parts[chosen], np.delete(parts, chosen, 0).sum(0)])

    return Sound(stems.rate, stems.channels // sources * 2, blocks)


def is_full_band(model: Any, bandwidth: float) -> bool:
    return bandwidth > 0.73 * model.config.sample_rate / 2


def extend(model: Any, sound: Sound, bandwidth: float) -> Sound:
    """Adds treble above `bandwidth` Hz, at the model's rate. A full-band sound is only resampled."""
    rate, hop = model.config.sample_rate, model.hop
    plain = sound.to(rate, sound.channels)
    if is_full_band(model, bandwidth):
        return plain

    def process(chunks: np.ndarray) -> np.ndarray:
        extended = call(model, chunks.reshape(-1, 1, chunks.shape[-1]), keep=KEEP * bandwidth).reshape(chunks.shape)
        return extended * chunks.any(-1, keepdims=True)

    def blocks() -> Blocks:
        # Chunks share one grid of frames and fade quickly, since a slow fade between unlike noises would dip.
        frames = round(model.chunk_seconds * rate / hop)
        return overlap_add(plain.blocks(), process, frames * hop, frames // 6 * hop, fade=hop // 2, align=hop)

    return Sound(rate, sound.channels, blocks)
