"""Perturbed copies of a phrase's content, as a stranger might have sung it (--strangers). They hide the singer.

The phrase is resynthesised with another melody, longer vowels and shifted formants, and then encoded. The features
are read at the times of the original's frames, so the original stays the target. Axes: N frames, P envelope points.
"""

import math

import numpy as np
import scipy
import torch

from models.analysis import split_envelope
from models.features import RATE, ContentEncoder
from models.synthesiser import Synthesiser, gate_by_voicing, point_frequencies
from tasks.svc.features import frame_phases

_HOP = 160  # samples between the frames of the resynthesis: 10 ms
_POINTS = 96  # points in its envelopes
_FRAME_SECONDS = _HOP / RATE


def _stretched_times(voicing: np.ndarray, frame_seconds: float, rng: np.random.Generator) -> np.ndarray:
    """The time (N,) at which the stranger sings each frame. Voiced frames last longer, and consonants do not."""
    knots = rng.exponential(rng.uniform(0, 1.2), 2 + round(3 * len(voicing) * frame_seconds))  # three a second
    extra = np.interp(np.linspace(0, len(knots) - 1, len(voicing)), np.arange(len(knots)), knots)
    durations = frame_seconds * (1 + extra.clip(max=4) * (voicing >= 0.5))
    return np.cumsum(durations) - durations


def _melody(frames: int, rng: np.random.Generator) -> np.ndarray:
    """F0 (frames,) in Hz: held notes in a random register, with glides between them and some vibrato."""
    note_index = np.cumsum(rng.random(frames) < _FRAME_SECONDS / 0.35)  # a note lasts 0.35 s on average
    semitones = rng.normal(0, 2.5, note_index[-1] + 1).round()[note_index]
    semitones = scipy.ndimage.gaussian_filter1d(semitones, 3, mode="nearest")
    cycles = rng.uniform(4.5, 6.5) * _FRAME_SECONDS * np.arange(frames)
    vibrato = rng.uniform(0, 0.6) * np.sin(2 * np.pi * cycles)
    register = math.exp(rng.uniform(math.log(110), math.log(480)))
    return (register * 2 ** ((semitones + vibrato) / 12)).astype(np.float32)


def perturbed_content(
    voicing: np.ndarray, spectra: np.ndarray, rate: int, hop: int, encoder: ContentEncoder, rng: np.random.Generator
) -> np.ndarray:
    """Content features (N, width) of a random resynthesis. `spectra` (2, N, P) are the envelope and aperiodicity."""
    times = _stretched_times(voicing, hop / rate, rng)
    frames = math.ceil(times[-1] / _FRAME_SECONDS) + 2
    source_frames = np.interp(np.arange(frames) * _FRAME_SECONDS, times, np.arange(len(times)))
    formant_ratio = math.exp(rng.uniform(-0.18, 0.18))
    points = spectra.shape[-1]
    hertz = point_frequencies(_POINTS, RATE) / formant_ratio
    source_points = np.interp(hertz, point_frequencies(points, rate), np.arange(points))

    grid = np.meshgrid(source_frames, source_points, indexing="ij")
    envelope, aperiodicity = (scipy.ndimage.map_coordinates(plane, grid, order=1, mode="nearest") for plane in spectra)
    # Another voice or microphone: a smooth equaliser, of about 4 dB.
    envelope += np.interp(np.linspace(0, 5, _POINTS), np.arange(6), rng.normal(0, 0.45, 6))
    voicing = np.interp(source_frames, np.arange(len(times)), voicing)
    f0 = _melody(frames, rng)

    def batch(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).float()[None]

    envelopes = gate_by_voicing(split_envelope(batch(envelope), batch(aperiodicity)), batch(voicing))
    phase = frame_phases(f0, 0, _FRAME_SECONDS)
    noise = rng.standard_normal(frames * _HOP, np.float32)
    parts = Synthesiser(RATE, _HOP, _POINTS).synthesise(envelopes, batch(f0), batch(phase), batch(noise))
    wave = parts[0].sum(0).numpy()
    return encoder(wave / (wave.std() + 1e-9), times)  # the encoder gets unit RMS
