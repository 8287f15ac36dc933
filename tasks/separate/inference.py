"""Separating a recording of any length, sample rate and channel count."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample
from common.errors import require, warn
from common.launch import has_bf16
from tasks.chunks import overlap_add
from tasks.contract import AudioModel, Config
from tasks.inference import InferOptions, Job, device_of, infer_channels, to_model_rate


class SeparatorConfig(Config, Protocol):
    """What separation asks of a network's config."""

    audio_channels: int  # the number of channels of the training audio
    sources: tuple[str, ...]  # the stems' names, which training sets from the data


class Separator(AudioModel, Protocol):
    """What separation asks of a network. Axes: B batch, S sources, C channels, T samples.

    It may also set `fixed_length = True`, if `infer` must never be given more than `chunk_seconds`, and
    `linear_outputs = True`, if adding two sources' slices of the `source_axes` tensors adds their stems.
    """

    audio_channels: int  # the number of channels that `infer` takes at once

    @property
    def config(self) -> SeparatorConfig: ...

    def infer(self, wave: Tensor) -> Tensor:
        """A mixture (B, C, T), at about unit RMS, to its stems (B, S, C, T)."""

    def source_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per source, and the axis."""


CONTRACT = Separator


def trial(model: Separator, samples: int) -> tuple[Tensor, tuple[int, ...]]:
    """The network's output for a clip of noise, and the shape that it should have."""
    mixture = torch.randn(1, model.audio_channels, samples)
    return model.infer(mixture), (1, len(model.config.sources), model.audio_channels, samples)


@dataclass(kw_only=True)
class Options(InferOptions):
    """Music source separation."""

    two_stems: str | None = None  # write only this stem, and the sum of the others
    shifts: int = 1  # average this many passes, each with a different small delay
    overlap: float = 0.25  # fraction by which consecutive chunks overlap
    batch_size: int = 4  # number of chunks that are processed at once
    bf16: bool = False  # compute in bfloat16 where the hardware has it, which is faster and slightly less exact


def check_separation(shifts: int, overlap: float, batch_size: int = 1) -> None:
    """Raises a `UserError` if an option of `separate` is out of range."""
    require(1 <= shifts <= 100, f"--shifts must be at least 1 and at most 100, not {shifts}")
    require(1 <= batch_size <= 256, f"--batch_size must be at least 1 and at most 256, not {batch_size}")
    require(0 <= overlap <= 0.9, "--overlap must be between 0 and 0.9")


def separate(
    model: Separator, sound: Sound, shifts: int = 1, overlap: float = 0.25, batch_size: int = 4, *, bf16: bool = False
) -> Sound:
    """Separates a sound of C channels into one of S * C channels: stem after stem. The stems sum to the input.

    `shifts` is the number of passes to average, each with a different delay (Demucs' shift trick). `overlap` is the
    fraction by which chunks overlap, and `batch_size` the number of chunks that the model takes at once. `bf16`
    runs the model under autocast.
    """
    model_rate = model.config.sample_rate
    stats = sound.stats
    level = max(stats.level, SILENCE_RMS)
    # This undoes the normalisation and averages the passes. What the model makes of silence is discarded.
    output_gain = level / shifts if stats.level else 0

    def process(chunks: np.ndarray) -> np.ndarray:
        """Chunks of the mixture (B, C, T) to their stems (B, S * C, T)."""
        batch, _, samples = chunks.shape
        mixture = to_model_rate(model, (chunks - stats.mean) / level, sound.rate)
        with torch.autocast(device_of(model).type, torch.bfloat16) if bf16 else nullcontext():
            stems = _sum_shifted_passes(model, mixture, shifts)  # (B, S, C, samples at the model's rate)
        stems = pad_or_trim(resample(stems, model_rate, sound.rate), samples) * output_gain

        # Mixture consistency: whatever no stem accounts for is shared equally among them.
        residual = chunks - stems.sum(1)
        stems += residual[:, None] / stems.shape[1]
        return stems.reshape(batch, -1, samples)

    def blocks() -> Blocks:
        chunk_samples = _chunk_samples(model, sound.rate, shifts)
        overlap_samples = int(overlap * chunk_samples)
        return overlap_add(sound.blocks(), process, chunk_samples, overlap_samples, batch_size)

    return Sound(sound.rate, len(model.config.sources) * sound.channels, blocks)


def _delays(model: Separator, shifts: int) -> list[int]:
    """The delay of each pass, in samples at the model's rate. They are spread evenly over half a second."""
    span = model.config.sample_rate // 2
    if getattr(model, "fixed_length", False):  # the delay comes out of the chunk, so it must leave some audio
        span = min(span, round(model.chunk_seconds * model.config.sample_rate) // 2)
    return [index * span // shifts for index in range(shifts)]


def _chunk_samples(model: Separator, rate: int, shifts: int) -> int:
    """The length of a chunk at the input's `rate`."""
    if not getattr(model, "fixed_length", False):
        return round(model.chunk_seconds * rate)

    # Leave room for the longest delay, and for the 10 ms that `to_model_rate` appends.
    model_rate = model.config.sample_rate
    samples = round(model.chunk_seconds * model_rate) - max(_delays(model, shifts))
    if rate == model_rate:
        return samples
    return math.floor(samples * rate / model_rate) - rate // 100


def _sum_shifted_passes(model: Separator, mixture: np.ndarray, shifts: int) -> np.ndarray:
    """Separates (B, C, T) at `shifts` different delays, and sums the stems (B, S, C, T)."""
    total = infer_channels(model, mixture)
    for delay in _delays(model, shifts)[1:]:
        delayed = np.pad(mixture, ((0, 0), (0, 0), (delay, 0)))
        total = total + infer_channels(model, delayed)[..., delay:]
    return total


def sum_stems(stems: Sound, count: int, groups: Sequence[Sequence[int]]) -> Sound:
    """From a sound that holds `count` stems, one that holds the sum of each group of their indices."""

    def blocks() -> Blocks:
        for block in stems.blocks():
            by_stem = block.reshape(count, -1, block.shape[1])  # (S, C, T)
            yield np.concatenate([by_stem[list(group)].sum(0) for group in groups])

    return Sound(stems.rate, stems.channels // count * len(groups), blocks)


def make_job(model: Separator, args: Options) -> Job:
    """Builds the job that writes a file for each stem, or with --two_stems, for one stem and the sum of the rest."""
    sources = model.config.sources
    # The names come from the checkpoint and become file names, so they must not lead out of the output folder.
    require(all(Path(name).name == name for name in sources), f"the model's sources are not file names: {sources}")
    check_separation(args.shifts, args.overlap, args.batch_size)
    bf16 = args.bf16 and has_bf16(device_of(model))
    if args.bf16 and not bf16:
        warn("--bf16 is ignored: this device would only emulate it, which is slower than fp32")
    separate_all = partial(
        separate, model, shifts=args.shifts, overlap=args.overlap, batch_size=args.batch_size, bf16=bf16
    )

    chosen = args.two_stems
    if chosen is None:
        return Job(separate_all, stems=sources)
    require(chosen in sources, f"--two_stems must be one of {', '.join(sources)}, not {chosen!r}")
    others = [index for index, name in enumerate(sources) if name != chosen]
    groups = [[sources.index(chosen)], others]
    return Job(lambda sound: sum_stems(separate_all(sound), len(sources), groups), stems=[chosen, f"no_{chosen}"])
