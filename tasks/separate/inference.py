"""Separating a recording of any length, sample rate and channel count."""

from functools import partial, reduce
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from common.audio import SILENCE_RMS, Blocks, Sound, pad_or_trim, resample
from common.chunks import overlap_add
from common.errors import require
from tasks.arrays import infer_channels, to_model_rate
from tasks.base import AudioModel, Config, InferOptions
from tasks.job import Job


class SeparatorConfig(Config, Protocol):
    @property
    def audio_channels(self) -> int: ...

    @property
    def sources(self) -> tuple[str, ...]:
        """The stems' names. Training sets them from the data."""


class Separator(AudioModel, Protocol):
    """What separation asks of a network. Axes: B batch, S sources, C channels, T samples."""

    @property
    def config(self) -> SeparatorConfig: ...

    @property
    def audio_channels(self) -> int:
        """The number of channels that `infer` takes at once."""

    def infer(self, wave: Tensor) -> Tensor:
        """A mixture (B, C, T), at about unit RMS, to its stems (B, S, C, T)."""

    def source_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per source, and the axis."""


def check_separation(shifts: int, overlap: float, batch_size: int = 1) -> None:
    require(shifts >= 1 and batch_size >= 1, "--shifts and --batch_size must be at least 1")
    require(0 <= overlap <= 0.9, "--overlap must be between 0 and 0.9")


def separate(model: Any, sound: Sound, shifts: int = 1, overlap: float = 0.25, batch_size: int = 4) -> Sound:
    """The stems, one after another along the channel axis. They sum to the input.

    `shifts` averages that many passes, delayed by fixed steps of up to half a second.
    """
    model_rate, stats = model.config.sample_rate, sound.stats
    level = max(stats.level, SILENCE_RMS)

    def delayed(mixture: np.ndarray, delay: int) -> np.ndarray:
        return infer_channels(model, np.pad(mixture, ((0, 0), (0, 0), (delay, 0))))[..., delay:]

    def process(chunks: np.ndarray) -> np.ndarray:
        mixture = to_model_rate(model, (chunks - stats.mean) / level, sound.rate)
        stems = reduce(np.add, (delayed(mixture, index * (model_rate // 2) // shifts) for index in range(shifts)))
        stems = pad_or_trim(resample(stems, model_rate, sound.rate), chunks.shape[-1]) * (
            level / shifts if stats.level else 0
        )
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


def separate_job(model: Any, args: InferOptions) -> Job:
    sources, chosen = model.config.sources, args.two_stems
    require(all(Path(name).name == name for name in sources), f"the model's sources are not file names: {sources}")
    check_separation(args.shifts, args.overlap, args.batch_size)
    split = partial(separate, model, shifts=args.shifts, overlap=args.overlap, batch_size=args.batch_size)
    if chosen is None:
        return Job(split, sources)
    require(chosen in sources, f"--two_stems must be one of {', '.join(sources)}, not {chosen!r}")
    return Job(lambda sound: two_stems(split(sound), len(sources), sources.index(chosen)), [chosen, f"no_{chosen}"])
