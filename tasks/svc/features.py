"""From a vocal to frames of pitch, loudness and content, and from those to another voice, in chunks.

A model offers `hop`, `chunk_seconds`, `voices` and `infer`. `Ears` hold the extractors, which training uses too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample
from common.chunks import windows
from common.errors import as_user_error, require
from models import features
from tasks.arrays import device_of

FEATURE_RATE = 16000
TARGET_RMS = 0.1  # the RMS at which models hear and sing a recording
Tracks = dict[str, np.ndarray]  # f0, voicing and loudness: a value for each frame


@dataclass
class FeatureExtractors:
    pitch: Callable[[Blocks, np.ndarray], tuple[np.ndarray, np.ndarray]]
    content: Any

    @classmethod
    def load(cls, name: str, layer: int, device: torch.device) -> "FeatureExtractors":
        with as_user_error(f"the content model {name} could not be loaded: check --content_model"):
            return cls(features.pitch, features.ContentEncoder(name, layer, device))

    @classmethod
    def of(cls, model: Any, name: str | None = None) -> "FeatureExtractors":
        """Those that the model was trained with. `name` says where its encoder has moved to."""
        config = model.config
        extractors = cls.load(name or config.content_model, config.content_layer, device_of(model))
        require(
            extractors.content.width == config.content_width, f"--content_model must be like {config.content_model}"
        )
        return extractors


def normalising_gain(std: float, peak: float) -> float:
    return min(TARGET_RMS / max(std, SILENCE_RMS), 0.95 / max(peak, SILENCE_RMS))


def with_gain(sound: Sound, gain: float, offset: float = 0) -> Sound:
    return Sound(sound.rate, 1, lambda: ((block - np.float32(offset)) * np.float32(gain) for block in sound.blocks()))


def frame_rms(blocks: Blocks, hop: int) -> np.ndarray:
    """The RMS around every `hop`-th sample, under a Hann window of four hops."""
    step, energies = hop // 4, []
    for piece, context in windows(blocks, 256 * hop, 256 * hop, 1):
        whole = pad_or_trim(piece[0, context:], math.ceil((piece.shape[1] - context) / hop) * hop)
        energies.append(np.square(whole).reshape(-1, step).mean(1))
    window = np.hanning(18)[1:-1]
    return np.sqrt(np.convolve(np.concatenate(energies), window / window.sum())[7:-8:4])


def extract_f0_and_loudness(sound: Sound, hop: int, extractors: FeatureExtractors) -> Tracks:
    """The tracks of a whole mono recording that is already at `LEVEL`."""
    level = frame_rms(sound.blocks(), hop)
    blocks = (block[0] for block in sound.to(FEATURE_RATE, 1).blocks())
    f0, voicing = extractors.pitch(blocks, np.arange(len(level)) * hop / sound.rate)
    return {"f0": f0.astype(np.float32), "voicing": voicing.astype(np.float32), "loudness": level.astype(np.float32)}


def extract_content(
    audio: np.ndarray, rate: int, hop: int, extractors: FeatureExtractors, speed: float = 1.0
) -> np.ndarray:
    """(frames, width). At another `speed` the encoder hears pitch and formants scaled, but the frames stay in place."""
    times = np.arange(math.ceil(len(audio) / hop)) * hop / rate / speed
    return extractors.content(resample(audio, rate * speed, FEATURE_RATE) / TARGET_RMS, times)


def frame_phases(f0: np.ndarray, start: float, frame_seconds: float) -> np.ndarray:
    """The wrapped phase in cycles at each frame of a gliding pitch, summed in float64."""
    steps = (f0[:-1].astype(np.float64) + f0[1:]) / 2 * frame_seconds
    return (start + np.concatenate([[0], np.cumsum(steps % 1)])) % 1


def median_f0(tracks: Tracks) -> float:
    voiced = tracks["f0"][tracks["voicing"] >= 0.5]
    return float(np.median(voiced if len(voiced) else tracks["f0"]))
