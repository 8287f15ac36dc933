"""Encoding speech of any length as discrete units, and decoding them again. Axes: B batch, T samples, U units."""

import copy
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import scipy
import torch
from torch import Tensor

from common.audio import BLOCK, SILENCE_RMS, Blocks, Sound, pad_or_trim, windows
from common.errors import UserError, require
from models.vqvae import VQVAE
from tasks.chunks import overlap_add
from tasks.contract import AudioModel, Config
from tasks.inference import Job, VoiceOptions, device_of, speaker_index

DEFAULT_LOUDNESS = -23.0  # loudness in LUFS of speech decoded from a file of units, which has no source to match
CONTEXT_UNITS = 60  # units by which consecutive chunks overlap, which gives each chunk context
_SILENCE_LUFS = -200  # a source no louder than this is digital silence, and is decoded as silence
_UNITS_PER_BLOCK = 100  # ids that are expanded to samples at once, which bounds the memory of decoding
_BYTES_PER_SAMPLE = 4  # decoded speech is stored as float32


class UnitConfig(Config, Protocol):
    """What speech units ask of a network's config."""

    @property
    def speakers(self) -> tuple[str, ...]:
        """The speakers' names. Training sets them from the data."""


class UnitModel(AudioModel, Protocol):
    """What speech units ask of a network."""

    @property
    def config(self) -> UnitConfig: ...

    @property
    def codes(self) -> int:
        """The size of the codebook."""

    @property
    def unit_samples(self) -> int:
        """Samples per unit. Training reads it from the class."""

    @property
    def margin(self) -> int:
        """Samples of context on each side of a training example. Training reads it from the class."""

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        """The gain that brings a recording with this standard deviation and peak to the network's level."""

    def encode(self, wave: Tensor) -> Tensor:
        """Speech (B, U * unit_samples) to unit ids (B, U)."""

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """Unit ids (B, U) to speech (B, U * unit_samples)."""

    def speaker_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per speaker, and the axis."""


@runtime_checkable
class IgnoresSilence(Protocol):
    """Marks a `UnitModel` whose units must not depend on how much silence a recording has.

    Its `input_gain` gets the level without the pauses as `std`, and its chunks begin at fixed places.
    """

    ignores_silence: bool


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
    return decode(model, units, speaker, speech.stats.samples, integrated_lufs(speech))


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
    align = chunk_samples if _ignores_silence(model) else unit_samples
    pieces: list[np.ndarray] = []
    for chunk, context in windows(normalised, chunk_samples, step_units * unit_samples, align):
        ids = model.encode(_to_whole_units(model, chunk))[0].cpu().numpy()
        ids = ids[context // unit_samples :]
        if pieces:
            unused_units = overlap_units - takeover
            pieces[-1] = pieces[-1][: len(pieces[-1]) - unused_units]
            ids = ids[takeover:]
        pieces.append(ids)
    if not pieces:
        return np.zeros(0, np.int64)
    return np.concatenate(pieces).astype(np.int64)


def _ignores_silence(model: UnitModel) -> bool:
    return isinstance(model, IgnoresSilence) and model.ignores_silence


def _normalised(model: UnitModel, speech: Sound) -> Blocks:
    """Mono speech without its DC offset, at the level that the model expects."""
    stats = speech.stats
    peak = max(stats.peak, SILENCE_RMS)
    if not _ignores_silence(model):
        gain = np.float32(model.input_gain(max(stats.level, SILENCE_RMS), peak))
        return ((block - stats.mean) * gain for block in speech.blocks())
    offset, level = active_mean_and_level(speech)
    gain = np.float32(model.input_gain(level, peak))
    # Digital silence has no offset to remove.
    return (np.where(block == 0, block, (block - offset) * gain) for block in speech.blocks())


def decode(
    model: UnitModel, units: np.ndarray, speaker: int, samples: int = 0, level: float = DEFAULT_LOUDNESS
) -> Sound:
    """Decodes unit ids (U,) to speech at `level` LUFS, cut to `samples` samples unless that is 0.

    The gain is known only once all the speech is decoded, so it is kept in a temporary file rather than in memory.
    """
    rate = model.config.sample_rate
    total_bytes = _BYTES_PER_SAMPLE * (samples or len(units) * model.unit_samples)
    block_bytes = _BYTES_PER_SAMPLE * BLOCK

    file = tempfile.TemporaryFile()  # noqa: SIM115 (it must stay open for as long as the returned sound exists)
    for block in _decode_in_chunks(model, units, speaker):
        file.write(block.tobytes())
    file.truncate(total_bytes)

    def blocks(gain: float = 1) -> Blocks:
        for offset in range(0, total_bytes, block_bytes):
            file.seek(offset)
            yield np.frombuffer(file.read(block_bytes), np.float32)[None] * gain

    gain = 0.0
    if level > _SILENCE_LUFS:
        decoded_lufs = integrated_lufs(Sound(rate, 1, blocks))
        gain = 10 ** ((level - decoded_lufs) / 20)
    return Sound(rate, 1, partial(blocks, gain))


def _decode_in_chunks(model: UnitModel, units: np.ndarray, speaker: int) -> Blocks:
    """Decodes unit ids (U,) to blocks of speech (1, T), at whatever level the model gives.

    `process_in_chunks` cuts and cross-fades at the audio's sample rate, and needs an input as long as the output.
    So each id is repeated for all the samples of its unit, and a chunk's ids are read back from that signal.
    Float32 holds ids up to 2**24 exactly.
    """
    unit_samples = model.unit_samples

    def repeated_ids() -> Blocks:
        for start in range(0, len(units), _UNITS_PER_BLOCK):
            ids = units[None, start : start + _UNITS_PER_BLOCK]
            yield np.repeat(ids, unit_samples, 1).astype(np.float32)

    def decode_chunk(repeated: Tensor) -> Tensor:
        ids = repeated[:, ::unit_samples].long()
        return model.decode(ids, speaker)

    return process_in_chunks(model, repeated_ids(), decode_chunk, fade=unit_samples // 4)


def process_in_chunks(model: UnitModel, blocks: Blocks, process: Callable[[Tensor], Tensor], fade: int) -> Blocks:
    """Applies `process` to overlapping chunks of a mono signal, and cross-fades the results over `fade` samples.

    `process` maps (1, U * unit_samples) to the same shape, on the model's device.
    """
    unit_samples = model.unit_samples
    chunk_units, overlap_units = _chunk_layout(model)

    @torch.no_grad()
    def process_array(chunks: np.ndarray) -> np.ndarray:
        output = process(_to_whole_units(model, chunks[0])).float().cpu().numpy()
        return output[None, :, : chunks.shape[-1]]

    return overlap_add(
        blocks, process_array, chunk_units * unit_samples, overlap_units * unit_samples, fade=fade, align=unit_samples
    )


def _chunk_layout(model: UnitModel) -> tuple[int, int]:
    """The length of a chunk, and of the overlap between consecutive chunks, both in units."""
    chunk_units = round(model.chunk_seconds * model.config.sample_rate / model.unit_samples)
    return chunk_units, min(CONTEXT_UNITS, chunk_units // 2)


def _to_whole_units(model: UnitModel, chunk: np.ndarray) -> Tensor:
    """Pads (1, T) with zeros to (1, U * unit_samples), as a tensor on the model's device."""
    units = math.ceil(chunk.shape[-1] / model.unit_samples)
    padded = pad_or_trim(chunk, units * model.unit_samples)
    return torch.tensor(padded, device=device_of(model))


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


def integrated_lufs(sound: Sound) -> float:
    """The integrated loudness of mono audio in LUFS, measured block by block.

    It follows ITU-R BS.1770, except that only the relative gate applies, and not the absolute one. Models are
    trained on levels that it has measured, so it cannot give way to the meter of --loudness.
    """
    sections = _k_weighting(sound.rate)
    filter_state = np.zeros((len(sections), 2))
    step_samples = sound.rate // 10
    step_powers = []
    for chunk, context in windows(sound.blocks(), step_samples, step_samples, 1):
        weighted, filter_state = scipy.signal.sosfilt(sections, chunk[0, context:], zi=filter_state)
        step_powers.append(np.square(weighted).mean())

    # A gating block is four steps of 100 ms. The gate drops those that are over 10 dB below the mean.
    steps_per_block = min(4, len(step_powers))
    block_powers = np.convolve(step_powers, np.ones(steps_per_block), "valid") / steps_per_block
    gated_powers = block_powers[block_powers >= block_powers.mean() / 10]
    return -0.691 + 10 * math.log10(gated_powers.mean() + 1e-30)


def _k_weighting(rate: int) -> np.ndarray:
    """BS.1770's K-weighting filter for any sample rate, as second-order sections (3, 6)."""
    # A high shelf of +4 dB, by the bilinear transform with its corner frequency pre-warped.
    corner = math.tan(math.pi * 1681.97 / rate)
    quality = 0.7072
    numerator = [1.5849, 1.2587 * corner / quality, corner**2]
    denominator = [1, corner / quality, corner**2]
    shelf = np.concatenate(scipy.signal.bilinear(numerator, denominator, 0.5))

    # A second-order high-pass with a Q of 0.5, which is a first-order one applied twice.
    high_pass = scipy.signal.butter(1, 38.1, "high", fs=rate, output="sos")
    return np.vstack([shelf, high_pass, high_pass])


def read_units(path: Path, codes: int) -> np.ndarray:
    """Reads unit ids (U,) from a text file, and raises a `UserError` unless all lie in a codebook of size `codes`."""
    try:
        units = np.array(path.read_text("utf-8-sig").split(), np.int64)
    except (ValueError, OverflowError) as error:
        raise UserError(f"it is not a UTF-8 file of whole numbers between spaces ({error})") from None
    require(len(units), "it holds no units")
    require(units.min() >= 0 and units.max() < codes, f"this model's units lie between 0 and {codes - 1}")
    return units


def with_fold_frames(model: UnitModel, fold_frames: int | None) -> UnitModel:
    """The model, or for --fold_frames a copy that shares its weights and samples in folds of that length."""
    if fold_frames is None:
        return model
    if not isinstance(model, VQVAE):
        raise UserError("--fold_frames needs a paper model: no other decoder samples in folds")
    require(0 <= fold_frames <= 1000, f"--fold_frames must be between 0 and 1000, not {fold_frames}")
    refolded = copy.copy(model)
    refolded.config = replace(model.config, fold_frames=fold_frames)
    return refolded


def make_job(model: UnitModel, args: Options) -> Job:
    """Builds the job that writes unit ids with --units, and otherwise speech in the voice of --speaker."""
    model = with_fold_frames(model, args.fold_frames)
    if args.units:
        require(not args.speaker, "--units writes no audio, so it takes no --speaker")
        # Every job has a `process`, though `to_units` takes its place here.
        return Job(partial(convert, model, speaker=0), to_units=partial(encode, model))

    speaker = speaker_index(model.config.speakers, args.speaker)

    def decode_file(file: Path) -> Sound:
        return decode(model, read_units(file, model.codes), speaker)

    return Job(partial(convert, model, speaker=speaker), from_units=decode_file)
