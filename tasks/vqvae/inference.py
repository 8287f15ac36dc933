"""Speech to units and back, in chunks; unit files; and the statistics of a set of units.

A model offers `encode`, `decode`, `input_gain`, `unit_samples` and `codes`.
"""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from common.audio import BLOCK, SILENCE_RMS, Blocks, Sound, pad_or_trim
from common.chunks import overlap_add, windows
from common.errors import UserError, require
from tasks.arrays import device_of
from tasks.base import AudioModel, Config, InferOptions, speaker_index
from tasks.job import Job

DEFAULT_LOUDNESS = -23.0  # LUFS, for units without a source
CONTEXT_UNITS = 60  # by which chunks overlap


class UnitConfig(Config, Protocol):
    @property
    def speakers(self) -> tuple[str, ...]:
        """The speakers' names. Training sets them from the data."""


class UnitModel(AudioModel, Protocol):
    """What speech units ask of a network. Axes: B batch, U units."""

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


def integrated_lufs(sound: Sound) -> float:
    """Integrated loudness of mono audio in LUFS (BS.1770), streamed. Only the relative gate applies."""
    tangent = math.tan(math.pi * 1681.97 / sound.rate)
    shelf = scipy.signal.bilinear(
        [1.5849, 1.2587 * tangent / 0.7072, tangent**2], [1, tangent / 0.7072, tangent**2], 0.5
    )
    sections = np.concatenate(
        [[np.concatenate(shelf)], scipy.signal.butter(1, 38.1, "high", fs=sound.rate, output="sos").repeat(2, 0)]
    )
    state, energies, step = np.zeros((3, 2)), [], sound.rate // 10
    for piece, context in windows(sound.blocks(), step, step, 1):
        weighted, state = scipy.signal.sosfilt(sections, piece[0, context:], zi=state)
        energies.append(np.square(weighted).mean())
    blocks = np.convolve(energies, np.ones(min(4, len(energies))), "valid") / min(4, len(energies))
    return -0.691 + 10 * math.log10(blocks[blocks >= blocks.mean() / 10].mean() + 1e-30)


def process_in_chunks(model: Any, blocks: Blocks, process: Callable[[torch.Tensor], torch.Tensor], fade: int) -> Blocks:
    """Runs `process` on whole units' worth of samples, (1, samples) to the same."""
    unit = model.unit_samples

    @torch.no_grad()
    def padded(chunks: np.ndarray) -> np.ndarray:
        whole = torch.from_numpy(pad_or_trim(chunks[0], math.ceil(chunks.shape[-1] / unit) * unit)).to(device_of(model))
        return process(whole).float().cpu().numpy()[None, :, : chunks.shape[-1]]

    size = round(model.chunk_seconds * model.config.sample_rate / unit) * unit
    return overlap_add(blocks, padded, size, min(CONTEXT_UNITS, size // unit // 2) * unit, fade=fade, align=unit)


def encode(model: Any, sound: Sound) -> np.ndarray:
    """One id for every `unit_samples`, the last of which may be partial."""
    speech, unit = sound.to(model.config.sample_rate, 1), model.unit_samples
    gain = np.float32(model.input_gain(max(speech.stats.level, SILENCE_RMS), max(speech.stats.peak, SILENCE_RMS)))
    scaled = ((block - speech.stats.mean) * gain for block in speech.blocks())
    # Each id is repeated for its samples, so that the one way of chunking serves here too.
    held = process_in_chunks(model, scaled, lambda wave: model.encode(wave).repeat_interleave(unit, 1), fade=0)
    return np.concatenate([np.zeros(0), *(np.rint(block[0, ::unit]) for block in held)]).astype(np.int64)


def decode(model: Any, units: np.ndarray, speaker: int, samples: int = 0, level: float = DEFAULT_LOUDNESS) -> Sound:
    """Speech at `level` LUFS. It waits in a temporary file until its own loudness is known."""
    unit, rate, spool = model.unit_samples, model.config.sample_rate, tempfile.TemporaryFile()  # noqa: SIM115
    held = (
        np.repeat(units[None, start : start + 100], unit, 1).astype(np.float32) for start in range(0, len(units), 100)
    )
    for block in process_in_chunks(
        model, held, lambda ids: model.decode(ids[:, ::unit].long(), speaker), fade=unit // 4
    ):
        spool.write(block.tobytes())
    spool.truncate(4 * (samples or len(units) * unit))

    def blocks(gain: float = 1) -> Blocks:
        for offset in range(0, 4 * (samples or len(units) * unit), 4 * BLOCK):
            spool.seek(offset)
            yield np.frombuffer(spool.read(4 * BLOCK), np.float32)[None] * gain

    gain = 10 ** ((level - integrated_lufs(Sound(rate, 1, blocks))) / 20) if level > -200 else 0
    return Sound(rate, 1, lambda: blocks(gain))


def convert(model: Any, sound: Sound, speaker: int) -> Sound:
    """The same words in another voice, with the source's duration and loudness."""
    speech = sound.to(model.config.sample_rate, 1)
    require(speech.stats.samples, "it is shorter than one sample at the model's rate")
    return decode(model, encode(model, speech), speaker, speech.stats.samples, integrated_lufs(speech))


def read_units(path: Path, codes: int) -> np.ndarray:
    try:
        units = np.array(path.read_text("utf-8-sig").split(), np.int64)
    except (ValueError, OverflowError) as error:
        raise UserError(f"it is not a UTF-8 file of whole numbers between spaces ({error})") from None
    require(len(units), "it holds no units")
    require(units.min() >= 0 and units.max() < codes, f"this model's units lie between 0 and {codes - 1}")
    return units


def vqvae_job(model: Any, args: InferOptions) -> Job:
    require(not (args.units and args.speaker), "--units writes no audio, so it takes no --speaker")
    speaker = 0 if args.units else speaker_index(model.config.speakers, args.speaker)
    return Job(
        partial(convert, model, speaker=speaker),
        to_units=partial(encode, model) if args.units else None,
        from_units=None if args.units else lambda file: decode(model, read_units(file, model.codes), speaker),
    )
