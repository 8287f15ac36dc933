"""What inference shares among the tasks: calling a network on arrays, and the `Job` that is applied to each input.

Axes: B batch, S sources, C channels, T samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.audio import Blocks, Sound, pad_or_trim, resample
from common.data import match_name
from common.errors import UserError, progress, require
from tasks.contract import AudioModel
from tasks.loudness import with_loudness
from tasks.registry import Flags, select, task_module, unread_flags
from tasks.scoring.streams import spooled


@dataclass(kw_only=True)
class InferOptions:
    """Inference, for every task."""

    # loudness of each result in LUFS, such as -16, with true peaks limited to -1 dB (default: the level is left)
    loudness: float | None = None
    quiet: bool = False  # do not print the detected bandwidth or the chosen transposition
    # Python file that defines a checkpoint's network, if that is your own; the file is imported, so it runs code
    network_file: Path | None = None
    all_flags: Flags = field(default_factory=dict, metadata={"cmd": False})  # for the models of `helper_tasks`

    def helper_tasks(self) -> list[str]:
        """The tasks of any other models that the job runs. Their flags apply too."""
        return []


@dataclass(kw_only=True)
class VoiceOptions(InferOptions):
    """Voice conversion, of speech and of singing."""

    speaker: str | None = None  # name of the voice to convert to


@dataclass
class Job:
    """A model and its options, bound into functions that infer.py and `fivefold.load` apply to each input."""

    process: Callable[[Sound], Sound]  # maps the input audio to the output audio
    # Names of the output files, which share the result's channels equally. With these, the output is a folder.
    stems: Sequence[str] = ()
    to_units: Callable[[Sound], np.ndarray] | None = None  # if set, replaces `process`, and unit ids are written
    from_units: Callable[[np.ndarray], Sound] | None = None  # if set, decodes the inputs that are unit ids
    # If set, it is shown every input before any is processed, for a decision that all of them share.
    survey: Callable[[Sound], None] | None = None
    reads: Sequence[Path] = ()  # audio files that flags name, which no output may replace


def build_job(stages: Sequence[tuple[AudioModel, str]], flags: Flags, for_files: bool = False) -> Job:
    """The job that runs each (model, task) on the result of the one before. Another task's flags are refused.

    With `for_files`, --loudness is left to the caller, who knows each file's codec.
    """
    tasks = [task for _, task in stages]
    options = [select(task_module(task, "inference").Options, flags, all_flags=flags) for task in tasks]
    helpers = [task for each in options for task in each.helper_tasks()]
    readers = [task_module(task, "inference").Options for task in tasks + helpers]
    unread = [f"--{name}" for name in unread_flags(flags, readers, "inference")]
    require(not unread, f"{' or '.join(unread)} does not apply to a model for {' or '.join(tasks)}")

    job, *later_jobs = [
        task_module(task, "inference").make_job(model, each)
        for (model, task), each in zip(stages, options, strict=True)
    ]
    lufs = flags.get("loudness")
    if later_jobs or lufs is not None:
        job = _run_once(job)
    for later_job in later_jobs:
        job = _chain(job, _run_once(later_job))
    if lufs is None:
        return job
    require(-60 <= lufs <= 0, f"--loudness is in LUFS, from -60 to 0 (-16 is usual for podcasts), not {lufs:g}")
    require(not job.stems and not job.to_units, "--loudness does not apply to stems or to --units")
    return job if for_files else _followed_by(job, partial(with_loudness, lufs=lufs))


def _followed_by(job: Job, process: Callable[[Sound], Sound]) -> Job:
    """The job, with `process` applied to its result, whether that comes from audio or from units."""
    from_units = job.from_units
    return replace(
        job,
        process=lambda sound: process(job.process(sound)),
        from_units=(lambda units: process(from_units(units))) if from_units else None,
    )


def _run_once(job: Job) -> Job:
    """The job, with its result kept in a temporary file, so that reading it twice does not run the model twice."""

    def process(sound: Sound) -> Sound:
        seconds = sound.stats.samples / sound.rate
        return spooled(with_progress_bar(job.process(sound), seconds, "Running the model"))

    return replace(_followed_by(job, spooled), process=process)


def _chain(first: Job, second: Job) -> Job:
    require(not first.stems and not first.to_units, "--then cannot follow stems or --units: put that model last")
    first = replace(first, reads=[*first.reads, *second.reads])
    if to_units := second.to_units:
        return replace(first, to_units=lambda sound: to_units(first.process(sound)), from_units=None)
    joined = replace(_followed_by(first, second.process), stems=second.stems)
    if survey := second.survey:
        require(not first.survey, "--transpose auto_all decides for one singing model: run the next by itself")
        return replace(joined, survey=lambda sound: survey(first.process(sound)))
    return joined


def with_progress_bar(sound: Sound, seconds: float, name: str) -> Sound:
    """The same sound, which shows a progress bar labelled `name` if reading it takes over two seconds."""
    samples = round(seconds * sound.rate)

    def blocks() -> Blocks:
        with progress(desc=name, total=samples, unit="sample", unit_scale=True, delay=2, leave=False) as bar:
            for block in sound.blocks():
                bar.update(block.shape[1])
                yield block

    return Sound(sound.rate, sound.channels, blocks)


def speaker_index(speakers: Sequence[str], name: str | None) -> int:
    """The index of the --speaker `name`. A model with one speaker needs no name."""
    if name is None and len(speakers) == 1:
        return 0
    name = name and match_name(name, speakers)
    if name not in speakers:
        given = f", not {name!r}" if name else ""
        raise UserError(f"--speaker must be one of {', '.join(speakers)}{given}")
    return speakers.index(name)


def device_of(model: AudioModel) -> torch.device:
    """The device that holds the model's parameters."""
    return next(model.parameters()).device


def infer_array(model: Any, audio: np.ndarray, **options: object) -> np.ndarray:
    """Runs `model.infer(audio, **options)` on the model's device, without gradients, and returns a float32 array."""
    with torch.no_grad():
        wave = torch.from_numpy(np.ascontiguousarray(audio, np.float32)).to(device_of(model))
        return model.infer(wave, **options).float().cpu().numpy()


def infer_channels(model: Any, chunks: np.ndarray) -> np.ndarray:
    """Maps (B, C, T) to (B, S, C, T) for any C, by feeding the model groups of as many channels as it takes."""
    batch, channels, samples = chunks.shape

    # The last channel is repeated to fill the last group.
    repeats = -channels % model.audio_channels
    padded = np.pad(chunks, ((0, 0), (0, repeats), (0, 0)), mode="edge")
    groups = padded.reshape(-1, model.audio_channels, samples)  # (B * groups, audio_channels, T)

    output = infer_array(model, groups)  # (B * groups, S, audio_channels, T)
    sources = output.shape[1]
    output = output.reshape(batch, -1, *output.shape[1:])  # (B, groups, S, audio_channels, T)
    output = output.swapaxes(1, 2).reshape(batch, sources, -1, samples)  # (B, S, C + repeats, T)

    # The repeated channel gets the mean of its copies' results.
    last = channels - 1
    output[:, :, last] = output[:, :, last:].mean(2)
    return output[:, :, :channels]


def to_model_rate(model: AudioModel, chunks: np.ndarray, rate: int) -> np.ndarray:
    """Resamples (..., T) from `rate` to the model's sample rate, if they differ.

    10 ms of silence is appended first, so that resampling back cannot come out short, and a tiny clip is not lost.
    """
    if rate == model.config.sample_rate:
        return chunks
    padded = pad_or_trim(chunks, chunks.shape[-1] + rate // 100)
    return resample(padded, rate, model.config.sample_rate)
