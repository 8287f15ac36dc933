"""Encoding speech of any length as discrete units, and decoding them again. Axes: B batch, T samples, U units."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, scaled, windows
from common.errors import require
from tasks.chunks import overlap_add
from tasks.contract import AudioModel, Config
from tasks.inference import Job, VoiceOptions, device_of, speaker_index
from tasks.loudness import integrated_loudness
from tasks.scoring.streams import spooled, stacked

# Loudness in LUFS of speech decoded from a file of units, which has no source to match. Stored files give this level.
DEFAULT_LOUDNESS = -22.87
CONTEXT_UNITS = 60  # units by which consecutive chunks overlap, which gives each chunk context
_UNITS_PER_BLOCK = 100  # ids that are expanded to samples at once, which bounds the memory of decoding


class UnitConfig(Config, Protocol):
    """What speech units ask of a network's config."""

    speakers: tuple[str, ...]  # the speakers' names, which training sets from the data


class UnitModel(AudioModel, Protocol):
    """What speech units ask of a network.

    It may also have `code_vectors(ids)`, by which --abx compares units, and may set `ignores_silence`. Then its
    `input_gain` gets the level without the pauses as `std`, and its chunks begin at fixed places.
    """

    codes: int  # the size of the codebook
    unit_samples: int  # samples per unit; training reads it from the class
    margin: int  # samples of context on each side of a training example; training reads it from the class

    @property
    def config(self) -> UnitConfig: ...

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        """The gain that brings a recording with this standard deviation and peak to the network's level."""

    def encode(self, wave: Tensor) -> Tensor:
        """Speech (B, U * unit_samples) to unit ids (B, U)."""

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """Unit ids (B, U) to speech (B, U * unit_samples)."""

    def speaker_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per speaker, and the axis."""


CONTRACT = UnitModel


@dataclass(kw_only=True)
class Options(VoiceOptions):
    """Speech units."""

    units: bool = False  # write unit ids as text instead of audio; give such a file as an input to decode it
    # paper preset: 10 ms frames in each fold that is sampled in parallel; 0 samples in one pass, slowly but without
    # jumps in pitch (default: the model's own setting)
    fold_frames: int | None = None


def convert(model: UnitModel, sound: Sound, speaker: int) -> Sound:
    """Resynthesises speech from its units in the voice of `speaker`, with the source's duration and loudness."""
    speech = sound.to(model.config.sample_rate, 1)
    require(speech.stats.samples, "it is shorter than one sample at the model's rate")
    units = encode(model, speech)
    return decode(model, units, speaker, speech.stats.samples, loudness(speech))


@torch.no_grad()
def encode(model: UnitModel, sound: Sound) -> np.ndarray:
    """Encodes speech to unit ids (U,), one for every `unit_samples`. The last unit may be partial."""
    unit_samples = model.unit_samples
    normalised = _normalised(model, sound.to(model.config.sample_rate, 1))

    chunk_units, overlap_units = _chunk_layout(model)
    step_units = chunk_units - overlap_units
    # Ids cannot be cross-faded. Instead, each chunk takes over from the one before in the middle of their overlap.
    takeover = math.ceil(overlap_units / 2)
    chunk_samples = chunk_units * unit_samples
    # Aligning to a whole chunk keeps the last one from moving back.
    align = chunk_samples if getattr(model, "ignores_silence", False) else unit_samples
    pieces: list[np.ndarray] = []
    for chunk, context in windows(normalised, chunk_samples, step_units * unit_samples, align):
        whole_units = np.pad(chunk, ((0, 0), (0, -chunk.shape[1] % unit_samples)))
        ids = model.encode(torch.tensor(whole_units, device=device_of(model)))[0].cpu().numpy()
        ids = ids[context // unit_samples :]
        if pieces:
            unused_units = overlap_units - takeover
            pieces[-1] = pieces[-1][: len(pieces[-1]) - unused_units]
            ids = ids[takeover:]
        pieces.append(ids)
    if not pieces:
        return np.zeros(0, np.int64)
    return np.concatenate(pieces).astype(np.int64)


def unit_statistics(model: UnitModel, sequences: list[np.ndarray], seconds: float | None = None) -> dict[str, float]:
    """The bitrate, perplexity and codebook usage of unit sequences that last `seconds`, by default their own length."""
    counts = np.bincount(np.concatenate(sequences))
    units_per_second = counts.sum() / seconds if seconds else model.config.sample_rate / model.unit_samples
    probabilities = counts[counts > 0] / counts.sum()
    entropy_bits = float(-(probabilities * np.log2(probabilities)).sum())
    return {
        "bitrate": float(units_per_second * entropy_bits),
        "perplexity": 2**entropy_bits,
        "code_usage": len(probabilities) / model.codes,
    }


def _normalised(model: UnitModel, speech: Sound) -> Blocks:
    """Mono speech without its DC offset, at the level that the model expects."""
    stats = speech.stats
    peak = max(stats.peak, SILENCE_RMS)
    if not getattr(model, "ignores_silence", False):
        gain = np.float32(model.input_gain(max(stats.level, SILENCE_RMS), peak))
        return ((block - stats.mean) * gain for block in speech.blocks())
    offset, level = active_mean_and_level(speech)
    gain = np.float32(model.input_gain(level, peak))
    # Digital silence has no offset to remove.
    return (np.where(block == 0, block, (block - offset) * gain) for block in speech.blocks())


def decode(
    model: UnitModel, units: np.ndarray, speaker: int, samples: int = 0, level: float = DEFAULT_LOUDNESS
) -> Sound:
    """Decodes unit ids (U,) to speech at `level` LUFS, cut to `samples` samples unless that is 0."""
    whole_units = Sound(model.config.sample_rate, 1, partial(_decode_in_chunks, model, units, speaker))
    # The gain is known only once all the speech is decoded, so that is stored.
    decoded = spooled(stacked([whole_units], samples or len(units) * model.unit_samples))
    decoded_level = loudness(decoded)
    return scaled(decoded, 10 ** ((level - decoded_level) / 20) if decoded_level > -math.inf else 0)


def _decode_in_chunks(model: UnitModel, units: np.ndarray, speaker: int) -> Blocks:
    """Decodes unit ids (U,) to blocks of speech (1, T), at whatever level the model gives.

    `overlap_add` cuts and cross-fades at the audio's sample rate, and needs an input as long as the output.
    So each id is repeated for all the samples of its unit, and a chunk's ids are read back from that signal.
    Float32 holds ids up to 2**24 exactly.
    """
    unit_samples = model.unit_samples

    def repeated_ids() -> Blocks:
        for start in range(0, len(units), _UNITS_PER_BLOCK):
            ids = units[None, start : start + _UNITS_PER_BLOCK]
            yield np.repeat(ids, unit_samples, 1).astype(np.float32)

    @torch.no_grad()
    def decode_chunk(repeated: np.ndarray) -> np.ndarray:
        ids = torch.tensor(repeated[0, :, ::unit_samples], device=device_of(model)).long()
        return model.decode(ids, speaker).float().cpu().numpy()[None]

    chunk, overlap = (count * unit_samples for count in _chunk_layout(model))
    return overlap_add(repeated_ids(), decode_chunk, chunk, overlap, fade=unit_samples // 4, align=unit_samples)


def _chunk_layout(model: UnitModel) -> tuple[int, int]:
    """The length of a chunk, and of the overlap between consecutive chunks, both in units."""
    chunk_units = round(model.chunk_seconds * model.config.sample_rate / model.unit_samples)
    return chunk_units, min(CONTEXT_UNITS, chunk_units // 2)


def active_mean_and_level(sound: Sound) -> tuple[float, float]:
    """The DC offset and the RMS of mono audio, over those of its 20 ms frames that are not pauses."""
    frame_samples = sound.rate // 50
    chunk_samples = 500 * frame_samples
    chunk_means = []
    chunk_powers = [np.zeros(0)]  # there may be no chunk
    for chunk, _ in windows(sound.blocks(), chunk_samples, chunk_samples, chunk_samples):
        padded = pad_or_trim(chunk[0], math.ceil(chunk.shape[1] / frame_samples) * frame_samples)
        frames = padded.reshape(-1, frame_samples).astype(np.float64)
        chunk_means.append(frames.mean(1))
        chunk_powers.append(frames.var(1))
    powers = np.concatenate(chunk_powers)
    if not powers.any():
        return float(sound.stats.mean.item()), SILENCE_RMS
    # A pause is over 30 dB below the power-weighted mean power, to which silence adds nothing.
    is_active = powers >= 1e-3 * np.average(powers, weights=powers)
    offset = float(np.concatenate(chunk_means)[is_active].mean())
    return offset, max(math.sqrt(powers[is_active].mean()), SILENCE_RMS)


def loudness(speech: Sound) -> float:
    """The integrated loudness in LUFS of mono audio, however short or quiet. It is minus infinity for silence."""
    peak = speech.stats.peak
    if not peak:
        return -math.inf
    shortest = math.ceil(0.4 * speech.rate)  # the meter's window
    if speech.stats.samples < shortest:  # pad with silence, and make up for the power that this takes away
        padded = Sound.of(pad_or_trim(speech.read(), shortest), speech.rate)
        return loudness(padded) + 10 * math.log10(shortest / speech.stats.samples)
    return integrated_loudness(scaled(speech, 1 / peak)) + 20 * math.log10(peak)  # the meter ignores quiet audio


def with_fold_frames(model: UnitModel, fold_frames: int | None) -> UnitModel:
    """The model, or for --fold_frames a copy that shares its weights and samples in folds of that length."""
    if fold_frames is None:
        return model
    require(hasattr(model.config, "fold_frames"), "--fold_frames needs a paper model: no other samples in folds")
    require(0 <= fold_frames <= 1000, f"--fold_frames must be between 0 and 1000, not {fold_frames}")
    refolded: Any = copy.copy(model)
    refolded.config = replace(refolded.config, fold_frames=fold_frames)
    return refolded


def make_job(model: UnitModel, args: Options) -> Job:
    """Builds the job that writes unit ids with --units, and otherwise speech in the voice of --speaker."""
    model = with_fold_frames(model, args.fold_frames)
    if args.units:
        require(not args.speaker, "--units writes no audio, so it takes no --speaker")
        # Every job has a `process`, though `to_units` takes its place here.
        return Job(partial(convert, model, speaker=0), to_units=partial(encode, model))

    speaker = speaker_index(model.config.speakers, args.speaker)

    def from_units(units: np.ndarray) -> Sound:
        require(units.ndim == 1 and units.size and units.dtype.kind in "iu", "units must be one row of whole numbers")
        require(units.min() >= 0 and units.max() < model.codes, f"this model's units run from 0 to {model.codes - 1}")
        return decode(model, units, speaker)

    return Job(partial(convert, model, speaker=speaker), from_units=from_units)
