"""Denoising a recording of any length, sample rate and channel count."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample
from common.errors import require
from tasks.chunks import overlap_add
from tasks.contract import AudioModel
from tasks.enhance.streaming import CausalEnhancer, Stream
from tasks.inference import InferOptions, Job, infer_channels, to_model_rate


class Enhancer(AudioModel, Protocol):
    """What enhancement asks of a network. Axes: B batch, C channels, T samples."""

    @property
    def audio_channels(self) -> int:
        """The number of channels that `infer` takes at once."""

    def infer(self, wave: Tensor) -> Tensor:
        """Noisy speech (B, C, T), at about unit RMS, to clean speech (B, 1, C, T)."""


CONTRACT = Enhancer


def trial(model: Enhancer, samples: int) -> tuple[Tensor, tuple[int, ...]]:
    """The network's output for a clip of noise, and the shape that it should have."""
    return model.infer(torch.randn(1, model.audio_channels, samples)), (1, 1, model.audio_channels, samples)


@dataclass(kw_only=True)
class Options(InferOptions):
    """Speech enhancement."""

    strength: float = 1.0  # share of the denoised signal in the result, 0 to 1; 0.9 lowers noise by at most 20 dB


def enhance(model: Enhancer, sound: Sound, strength: float = 1.0) -> Sound:
    """Denoises a recording. The result has the input's sample rate, level and length.

    `strength` is the share of the denoised signal in the result. The rest is the input.
    """
    if isinstance(model, CausalEnhancer):
        return _enhance_as_stream(model, sound, strength)
    return _enhance_in_chunks(model, sound, strength)


def _enhance_as_stream(model: CausalEnhancer, sound: Sound, strength: float) -> Sound:
    """Runs the recording through a stream, and takes the stream's delay out."""

    def blocks() -> Blocks:
        stream = Stream(model, sound.rate, sound.channels, strength)
        to_skip = stream.delay_samples
        for block in sound.blocks():
            yield stream.push(block)[:, to_skip:]
            to_skip = max(to_skip - block.shape[1], 0)
        yield stream.flush()[:, to_skip:]

    return Sound(sound.rate, sound.channels, blocks)


def _enhance_in_chunks(model: Enhancer, sound: Sound, strength: float) -> Sound:
    """Denoises each channel by itself, in overlapping chunks.

    Frequencies above the model's Nyquist frequency are kept, scaled by the gain that the model gave its own top band.
    """
    model_rate = model.config.sample_rate
    stats = sound.stats

    def process(chunks: np.ndarray) -> np.ndarray:
        """Noisy chunks (B, C, T) to clean ones, both at the sound's sample rate."""

        def to_input_rate(audio: np.ndarray) -> np.ndarray:
            return pad_or_trim(resample(audio, model_rate, sound.rate), chunks.shape[-1])

        normalised = (chunks - stats.mean) / np.maximum(stats.std, SILENCE_RMS)
        noisy = to_model_rate(model, normalised, sound.rate)
        clean = infer_channels(model, noisy)[:, 0]
        result = to_input_rate(clean)
        if sound.rate > model_rate:
            high_band = normalised - to_input_rate(noisy)
            result += high_band * to_input_rate(top_band_gain(noisy, clean, model_rate))
        return strength * result * stats.std + (1 - strength) * chunks

    def blocks() -> Blocks:
        chunk_samples = round(model.chunk_seconds * sound.rate)
        overlap_samples = sound.rate // 2
        return overlap_add(sound.blocks(), process, chunk_samples, overlap_samples)

    return Sound(sound.rate, sound.channels, blocks)


def top_band_gain(before: np.ndarray, after: np.ndarray, rate: int) -> np.ndarray:
    """The gain (B, C, T), from 0 to 1, that takes the top quarter of the band from its level `before` to `after`."""
    high_pass = scipy.signal.butter(6, 0.75, "highpass", output="sos")
    window_samples = (rate // 40) | 1  # 25 ms, made odd so that the window has a centre
    window = np.hanning(window_samples).reshape(1, 1, -1)

    def short_time_energy(audio: np.ndarray) -> np.ndarray:
        top_band = scipy.signal.sosfilt(high_pass, audio)
        return scipy.signal.oaconvolve(top_band**2, window, "same", axes=-1)

    # Convolving by FFT can leave an energy slightly negative.
    energy_ratio = short_time_energy(after) / (np.abs(short_time_energy(before)) + 1e-12)
    return np.sqrt(np.clip(energy_ratio, 0, 1)).astype(np.float32)


def check_strength(strength: float) -> None:
    require(0 <= strength <= 1, f"--strength must lie between 0 and 1, not {strength}")


def make_job(model: Enhancer, args: Options) -> Job:
    """Builds the job that denoises each input."""
    check_strength(args.strength)
    return Job(partial(enhance, model, strength=args.strength))
