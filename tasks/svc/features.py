"""Extracting the features that singing models read: F0, voicing, loudness and content. Training and inference share it.

Features have a frame every `hop` samples, and the first is centred on sample 0. Axes: T samples, N frames.
"""

import math

import numpy as np
import torch

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample, windows
from common.errors import as_user_error, require
from models import features
from models.voices import VoiceConfig

TARGET_RMS = 0.1  # RMS to which a recording is normalised, both as a model's input and as its target
Tracks = dict[str, np.ndarray]  # "f0" in Hz, "voicing" from 0 to 1 and "loudness" as RMS, each (N,)


def load_encoder(config: VoiceConfig, name: str, device: torch.device, bf16: bool) -> features.ContentEncoder:
    """Loads the speech encoder `name`, a Hub id or a folder, up to the layer that the model reads."""
    with as_user_error(f"the content model {name} could not be loaded: check --content_model"):
        return features.ContentEncoder(name, config.content_layer, device, bf16 and config.allows_bf16_content)


def require_same_encoder(encoder: features.ContentEncoder, config: VoiceConfig) -> None:
    """Refuses an encoder that a model has not learned from. Not every model records more of it than its width."""
    digest = getattr(config, "content_digest", encoder.digest)
    is_same = encoder.width == config.content_width and encoder.digest == digest
    require(is_same, f"--content_model must be like {config.content_model}, with the same weights")


def normalising_gain(std: float, peak: float) -> float:
    """The gain that brings a recording to `TARGET_RMS`, or as near to it as keeps the peak within 0.95."""
    rms_gain = TARGET_RMS / max(std, SILENCE_RMS)
    peak_gain = 0.95 / max(peak, SILENCE_RMS)
    return min(rms_gain, peak_gain)


def normalise(mono: Sound) -> tuple[Sound, float]:
    """A recording without its DC offset and at the models' level, and the gain that brought it there."""
    gain = normalising_gain(mono.stats.level, mono.stats.peak)
    offset = np.float32(mono.stats.mean.item())
    return Sound(mono.rate, 1, lambda: ((block - offset) * np.float32(gain) for block in mono.blocks())), gain


def frame_rms(blocks: Blocks, hop: int) -> np.ndarray:
    """The RMS (N,) of mono audio around every `hop`-th sample, under a Hann window four hops long."""
    # The audio is first reduced to its mean power in each quarter of a hop, so that it is never all in memory.
    powers = []
    chunk_samples = 256 * hop
    for chunk, context in windows(blocks, chunk_samples, chunk_samples, 1):
        audio = chunk[0, context:]
        padded = pad_or_trim(audio, math.ceil(len(audio) / hop) * hop)
        powers.append(np.square(padded).reshape(-1, hop // 4).mean(1))

    window = np.hanning(18)[1:-1]  # 16 quarter hops, without the zeros at the ends
    smoothed = np.convolve(np.concatenate(powers), window / window.sum())
    centred = smoothed[7:-8]  # (4 * N,)
    return np.sqrt(centred[::4])


def extract_tracks(sound: Sound, hop: int) -> Tracks:
    """Tracks F0, voicing and loudness through a whole mono recording that is normalised."""
    loudness = frame_rms(sound.blocks(), hop)
    times = np.arange(len(loudness)) * hop / sound.rate
    blocks = (block[0] for block in sound.to(features.RATE, 1).blocks())
    f0, voicing = features.pitch(blocks, times)
    return {"f0": f0.astype(np.float32), "voicing": voicing.astype(np.float32), "loudness": loudness.astype(np.float32)}


def extract_content(
    audio: np.ndarray, rate: int, hop: int, encoder: features.ContentEncoder, speed: float = 1.0
) -> np.ndarray:
    """Encodes normalised audio (T,) to content features (N, width).

    A `speed` other than 1 is speed perturbation: the encoder gets audio with scaled pitch and formants, but the frames
    stay aligned with the original audio.
    """
    frames = math.ceil(len(audio) / hop)
    times = np.arange(frames) * hop / rate / speed
    resampled = resample(audio, rate * speed, features.RATE)
    return encoder(resampled / TARGET_RMS, times)  # the encoder gets about unit RMS


def frame_phases(f0: np.ndarray, start: float, frame_seconds: float) -> np.ndarray:
    """Integrates F0 (N,) in Hz to the phase (N,) in cycles, from 0 to 1, beginning at the phase `start`.

    F0 is taken to be linear between frames. The sum is in float64, so that it does not drift in a long recording.
    """
    mean_f0 = (f0[:-1].astype(np.float64) + f0[1:]) / 2
    cycles_per_frame = mean_f0 * frame_seconds
    cycles = np.concatenate([[0], np.cumsum(cycles_per_frame % 1)])
    return (start + cycles) % 1


def median_f0(tracks: Tracks) -> float:
    """The median F0 in Hz of the voiced frames, or of all frames if none is voiced."""
    voiced_f0 = tracks["f0"][tracks["voicing"] >= 0.5]
    return float(np.median(voiced_f0 if len(voiced_f0) else tracks["f0"]))
