"""A checkpoint as a function of arrays and files. The work is done by the code that infer.py runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.audio import FORMATS, MAX_CHANNELS, MAX_RATE, MIN_RATE, Sound, is_marked, open_sound, write
from common.errors import UserError, require, warn
from common.files import require_replaceable
from tasks.enhance.inference import check_strength
from tasks.enhance.streaming import CausalEnhancer, Stream, require_causal, stream_delay
from tasks.inference import Job, VoiceOptions, build_job
from tasks.loading import load_checkpoint
from tasks.registry import Flags, default_flags, task_module
from tasks.unit_files import TABLE_FORMATS, is_unit_file, is_unit_table, write_unit_table, write_units

Audio = np.ndarray | torch.Tensor
Place = str | PathLike[str]
OPTIONS = sorted(default_flags("inference").keys() - {"quiet", "network_file"})
PCM = {"int16": (0, 2**15), "int32": (0, 2**31), "uint8": (128, 128)}  # each type's value of silence, and full scale


def as_array(values: Audio) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        try:
            return np.asarray(values)
        except ValueError:
            raise UserError("the rows of the list differ in length: call the model once for each recording") from None
    if values.is_floating_point():
        values = values.float()  # NumPy has no bf16
    return values.numpy(force=True)


def like(given: Audio, result: np.ndarray) -> Audio:
    """`result` as an array, or as a tensor on the same device if `given` is a tensor."""
    result = np.ascontiguousarray(result)
    return torch.from_numpy(result).to(given.device) if isinstance(given, torch.Tensor) else result


def check_rate(rate: int) -> None:
    is_valid_rate = MIN_RATE <= rate <= MAX_RATE and rate % 1 == 0
    require(is_valid_rate, f"the sample rate must be a whole number from {MIN_RATE} to {MAX_RATE}, not {rate}")


@dataclass
class Layout:
    """How the caller's audio is arranged, which its results follow. The shorter of two axes is the channels."""

    example: Audio
    shape: tuple[int, ...]

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 2 and self.shape[0] > self.shape[1]

    def read(self, given: np.ndarray) -> np.ndarray:
        """Float32 (channels, samples), checked as a file would be, and scaled if it was integer PCM."""
        samples = np.atleast_2d(given.T if self.channels_last else given)
        dtype = samples.dtype.name
        require(samples.dtype.kind == "f" or dtype in PCM, f"audio must be floats or {', '.join(PCM)}, not {dtype}")
        require(len(samples) <= MAX_CHANNELS, f"audio has {len(samples)} channels, of at most {MAX_CHANNELS}")
        silence, full_scale = PCM.get(dtype, (0, 1))
        floats = (samples.astype(np.float32) - silence) / full_scale
        require(np.isfinite(floats).all(), "audio holds NaN or infinite samples")
        return floats

    def restore(self, samples: np.ndarray) -> Audio:
        if len(self.shape) == 1 and len(samples) == 1:  # a mono vocal's cover may be stereo
            return like(self.example, samples[0])
        return like(self.example, samples.T if self.channels_last else samples)


FILE_LAYOUT = Layout(np.zeros(0), shape=(1, 2))  # a file's result is a NumPy array, with the channels first


def as_sound(audio: Audio, rate: int) -> tuple[Sound, Layout]:
    given = as_array(audio)
    require(given.ndim in (1, 2) and given.size, f"audio needs samples along one or two axes, not {given.shape}")
    check_rate(rate)
    layout = Layout(audio, given.shape)
    return Sound.of(layout.read(given), int(rate)), layout


@contextmanager
def open_audio(path: Place) -> Iterator[Sound]:
    """A file's `rate`, `channels` and `blocks()`. Within the `with`, errors begin with its name, as in infer.py."""
    try:
        yield open_sound(Path(path).expanduser())
    except UserError as error:
        raise UserError(f"{fspath(path)}: {error}") from None


def save(
    path: Place, result: Any, sample_rate: int, *, format: str = "", bitrate: int | None = None, overwrite: bool = False
) -> None:
    """Writes what a model returned, as infer.py would. Without `overwrite`, only results are replaced.

    The extension sets the format. Stems saved as "song.flac" become song/STEM.flac. Unit ids go in a .txt file, or in a
    .parquet or .jsonl table of one row.
    """
    path = Path(path).expanduser()
    extension = path.suffix[1:].lower()
    if extension in ("txt", *TABLE_FORMATS):
        units = as_array(result)
        require(units.ndim == 1 and units.dtype == np.int64, f"{path} takes only the ids that units=True gives")
        require_replaceable([path], is_unit_file if extension == "txt" else is_unit_table, overwrite)
        return write_units(path, units) if extension == "txt" else write_unit_table(path, [(path.stem, units)])

    kind = format or extension
    require(not format or format in FORMATS, f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    extensions = ", ".join(dict.fromkeys(own for own, *_ in FORMATS.values()))
    is_known = kind in FORMATS and FORMATS[kind][0] == extension
    require(is_known, f"{path} needs the extension of its format, which is one of {extensions}")
    require(bitrate is None or kind == "mp3", "bitrate is for mp3")
    stems = result if isinstance(result, dict) else {}
    paths = [path.with_suffix("") / f"{name}{path.suffix}" for name in stems] or [path]
    parts = [as_sound(part, sample_rate)[0].read() for part in stems.values() or [result]]
    require(len({part.shape for part in parts}) == 1, "the stems differ in length or in channels")
    require_replaceable(paths, is_marked, overwrite)
    gain = write(paths, Sound.of(np.concatenate(parts), int(sample_rate)), kind, bitrate=bitrate, marked=True)
    if gain < 1:
        warn(f"{path}: the result was scaled by {gain:.2f} to fit {kind}; wav needs no scaling")


def check_mix_to_mono(samples: np.ndarray, layout: Layout) -> None:
    """Refuses rows that may be a batch. Their mean loses much of their energy, as that of different recordings does."""
    if np.square(samples.mean(0)).mean() < 0.7 * np.square(samples).mean():
        remedy = "for a batch, call once for each recording"
        problem = f"{len(samples)} unrelated rows may be a batch or channels"
        require(len(samples) == 2 or layout.channels_last, f"{problem}: {remedy}; give channels as (samples, channels)")
        warn(f"{len(samples)} channels that differ much are mixed to mono: {remedy}")


def as_flags(options: Flags) -> Flags:
    """Refuses unknown options, and turns those that infer.py reads as text into text."""
    unknown = sorted(options.keys() - set(OPTIONS))
    require(not unknown, f"{', '.join(unknown)}: the options are {', '.join(OPTIONS)}")
    texts = [name for name in ("speaker", "transpose", "content_model") if options.get(name) is not None]
    return options | {name: str(options[name]) for name in texts}


class LiveStream:
    """What `Model.stream` returns. Its output lags its input by `delay_samples`.

    With that many samples dropped from the start, the results of every `push` and of `flush` are the model's result
    for the whole recording.
    """

    def __init__(self, network: CausalEnhancer, rate: int, strength: float) -> None:
        check_rate(rate)
        check_strength(strength)
        self.network = network
        self.rate = int(rate)
        self.strength = strength
        self.delay_samples = stream_delay(network, self.rate)
        self._stream: Stream | None = None  # made by the first block, which sets the channel count and the layout
        self._layout = Layout(np.zeros(0), (0,))

    def push(self, block: Audio) -> Audio:
        """Takes the next block, and returns as many samples, as float32 and laid out alike.

        A block is (samples,), or has two axes. The shorter axis of the first block is the channels.
        """
        given = as_array(block)
        require(given.ndim in (1, 2), f"a block needs samples along one or two axes, not {given.shape}")
        if not given.size:
            return like(block, given.astype(np.float32))
        if self._stream is None:
            self._layout = Layout(block, given.shape)
        samples = self._layout.read(given)
        self._stream = self._stream or Stream(self.network, self.rate, len(samples), self.strength)
        is_alike = given.ndim == len(self._layout.shape) and len(samples) == self._stream.channels
        require(is_alike, f"a block of shape {given.shape} cannot follow one of {self._layout.shape}")
        return self._layout.restore(self._stream.push(samples))

    def flush(self) -> Audio:
        """Returns the last `delay_samples`. The next `push` starts a new recording."""
        stream = self._stream or Stream(self.network, self.rate, channels=1)
        self._stream = None
        return self._layout.restore(stream.flush())


class Model:
    """Loads a run folder, a model folder, a Hub id, or a starter model such as "pretrained/enhance".

    `network_file` is the Python file that defines the network, if that is your own. `options` are infer.py's task
    flags, such as `speaker`, and a call may override them. `task` names the task, and `network` is the torch module.
    """

    def __init__(
        self, checkpoint: Place, device: str | None = None, network_file: Place | None = None, **options: Any
    ) -> None:
        self.checkpoint = fspath(checkpoint)
        self.options = as_flags(options)
        self.network_file = Path(network_file) if network_file else None
        self.network, self.task = load_checkpoint(self.checkpoint, device, self.network_file)

    def __call__(self, audio: Audio | Place, sample_rate: int | None = None, **options: Any) -> tuple[Any, Any]:
        """The result and its sample rate. The result is float32, and an array or a tensor laid out as `audio` is.

        `audio` is (samples,), or has two axes, of which the shorter is the channels. A file's path needs no
        `sample_rate`, and gives (channels, samples). The option `progress` is called with the seconds done so far.
        Separation gives a dictionary of stems. `units=True` gives the unit ids, and how many there are a second.
        """
        progress = options.pop("progress", None) or (lambda seconds: None)
        flags = self.options | as_flags(options) | {"quiet": True, "network_file": self.network_file}
        if flags.get("units") and "speaker" not in options:  # the speaker given to `load` is then for `decode`
            flags.pop("speaker", None)
        job = build_job([(self.network, self.task)], flags)

        if isinstance(audio, str | PathLike):
            require(sample_rate is None, "a file has its own sample rate: give only its path")
            with open_audio(audio) as sound:
                return self._run(job, sound, FILE_LAYOUT, progress)
        if sample_rate is None:
            raise UserError("an array needs its sample rate, as in model(audio, 16000)")
        sound, layout = as_sound(audio, sample_rate)
        converts_voices = issubclass(task_module(self.task, "inference").Options, VoiceOptions)
        if converts_voices and not (flags.get("separator") or flags.get("accompaniment")):  # a cover keeps the channels
            check_mix_to_mono(sound.read(), layout)
        return self._run(job, sound, layout, progress)

    def _run(self, job: Job, sound: Sound, layout: Layout, progress: Callable[[float], object]) -> tuple[Any, Any]:
        if job.to_units:
            units_per_second = self.network.config.sample_rate / self.network.unit_samples
            return like(layout.example, job.to_units(sound)), units_per_second

        result = job.process(sound)
        blocks = [np.zeros((result.channels, 0), np.float32)]
        done_samples = 0
        for block in result.blocks():
            blocks.append(block)
            done_samples += block.shape[1]
            progress(done_samples / result.rate)
        samples = np.concatenate(blocks, axis=1)
        require(np.isfinite(samples).all(), "the model gave NaN or infinite samples")
        if not job.stems:
            return layout.restore(samples), result.rate
        stems = np.split(samples, len(job.stems))
        return {name: layout.restore(stem) for name, stem in zip(job.stems, stems, strict=True)}, result.rate

    def stream(self, sample_rate: int, strength: float | None = None) -> LiveStream:
        """Starts denoising audio as it arrives. The model must be a causal enhancer."""
        network = require_causal(self.network, "stream")
        require(self.options.get("loudness") is None, "loudness needs the whole recording, so a stream cannot set it")
        return LiveStream(network, sample_rate, self.options.get("strength", 1.0) if strength is None else strength)

    def decode(self, units: Audio, speaker: str | None = None) -> tuple[Audio, int]:
        """Decodes the ids that `units=True` gave. Returns mono speech and its sample rate."""
        require(hasattr(self.network, "codes"), f"{self.checkpoint} is a model for {self.task}, which has no units")
        flags = self.options | {"units": False}
        if speaker is not None:
            flags["speaker"] = str(speaker)
        from_units = build_job([(self.network, self.task)], flags).from_units
        assert from_units
        speech = from_units(as_array(units))
        return like(units, speech.read()[0]), speech.rate


load = Model
