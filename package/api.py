"""A checkpoint as a function of arrays. The work is done by the code that infer.py runs."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.audio import MAX_CHANNELS, MAX_RATE, MIN_RATE, Sound
from common.errors import UserError, require, warn
from tasks.enhance.inference import check_strength
from tasks.enhance.streaming import CausalEnhancer, Stream, require_causal, stream_delay
from tasks.inference import Job, build_job, speaker_index
from tasks.loading import load_checkpoint
from tasks.registry import default_flags
from tasks.vqvae.inference import decode, with_fold_frames

Audio = np.ndarray | torch.Tensor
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


def as_sound(samples: np.ndarray, rate: int) -> Sound:
    """Checks (channels, samples) as a file would be checked, and scales integer PCM to floats."""
    check_rate(rate)
    dtype = samples.dtype.name
    require(samples.dtype.kind == "f" or dtype in PCM, f"audio must be floating point, {', '.join(PCM)}, not {dtype}")
    require(len(samples) <= MAX_CHANNELS, f"audio has {len(samples)} channels, of at most {MAX_CHANNELS}")
    silence, full_scale = PCM.get(dtype, (0, 1))
    floats = (samples.astype(np.float32) - silence) / full_scale
    require(np.isfinite(floats).all(), "audio holds NaN or infinite samples")
    return Sound.of(floats, int(rate))


def has_unrelated_channels(sound: Sound) -> bool:
    """Whether the mean of the channels loses much of their energy, as that of different recordings does."""
    samples = sound.read()
    return bool(np.square(samples.mean(0)).mean() < 0.7 * np.square(samples).mean())


def as_flags(options: dict[str, Any]) -> dict[str, Any]:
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
        self._first_block: Audio = np.zeros(0)
        self._channels_last = False

    def push(self, block: Audio) -> Audio:
        """Takes the next block, and returns as many samples, as float32 and laid out alike.

        A block is (samples,), or has two axes. The shorter axis of the first block is the channels.
        """
        given = as_array(block)
        require(given.ndim in (1, 2), f"a block needs samples along one or two axes, not {given.shape}")
        if not given.size:
            return like(block, given.astype(np.float32))
        if self._stream is None:
            self._first_block = block
            self._channels_last = given.ndim == 2 and given.shape[0] > given.shape[1]
        samples = as_sound(np.atleast_2d(given.T if self._channels_last else given), self.rate).read()
        self._stream = self._stream or Stream(self.network, self.rate, len(samples), self.strength)
        is_alike = given.ndim == np.ndim(self._first_block) and len(samples) == self._stream.channels
        require(is_alike, f"a block of shape {given.shape} cannot follow one of {tuple(np.shape(self._first_block))}")
        return self._like_first_block(self._stream.push(samples))

    def flush(self) -> Audio:
        """Returns the last `delay_samples`. The next `push` starts a new recording."""
        stream = self._stream or Stream(self.network, self.rate, channels=1)
        tail = self._like_first_block(stream.flush())
        self._stream = None
        return tail

    def _like_first_block(self, samples: np.ndarray) -> Audio:
        if np.ndim(self._first_block) == 1:
            return like(self._first_block, samples[0])
        return like(self._first_block, samples.T if self._channels_last else samples)


class Model:
    """What `fivefold.load` returns. `task` names its task, and `network` is the torch module, with its `config`."""

    def __init__(
        self,
        checkpoint: str | PathLike[str],
        device: str | None = None,
        *,
        network_file: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self.checkpoint = fspath(checkpoint)
        self.options = as_flags(options)
        self.network_file = Path(network_file) if network_file else None
        self.network, self.task = load_checkpoint(self.checkpoint, device, self.network_file)

    def job(self, options: dict[str, Any]) -> Job:
        """The task's processing, with a call's `options` in place of those given to `load`."""
        flags = self.options | as_flags(options)
        if flags.get("units") and "speaker" not in options:  # the speaker given to `load` is then for `decode`
            flags.pop("speaker", None)
        return build_job([(self.network, self.task)], flags | {"quiet": True, "network_file": self.network_file})

    def __call__(self, audio: Audio, sample_rate: int, **options: Any) -> tuple[Any, float]:
        """The result and its sample rate. The result is float32, and an array or a tensor laid out as `audio` is.

        `audio` is (samples,), or has two axes, of which the shorter is the channels.
        Separation gives a dictionary of stems. `units=True` gives the unit ids, and how many there are a second.
        """
        job = self.job(options)
        given = as_array(audio)
        require(given.ndim in (1, 2) and given.size, f"audio needs samples along one or two axes, not {given.shape}")
        channels_last = given.ndim == 2 and given.shape[0] > given.shape[1]
        sound = as_sound(np.atleast_2d(given.T if channels_last else given), sample_rate)
        is_cover = (self.options | options).get("separator")  # which keeps the channels
        if self.task in ("vqvae", "svc") and not is_cover and has_unrelated_channels(sound):
            remedy = "for a batch, call once for each recording"
            problem = f"{sound.channels} unrelated rows may be a batch or channels"
            require(sound.channels == 2 or channels_last, f"{problem}: {remedy}; give channels as (samples, channels)")
            warn(f"{sound.channels} channels that differ much are mixed to mono: {remedy}")
        if job.to_units:
            return like(audio, job.to_units(sound)), self.network.config.sample_rate / self.network.unit_samples

        def like_input(samples: np.ndarray) -> Audio:
            if given.ndim == 1:
                return like(audio, samples[0])
            return like(audio, samples.T if channels_last else samples)

        result = job.process(sound)
        samples = result.read()
        require(np.isfinite(samples).all(), "the model gave NaN or infinite samples")
        if not job.stems:
            return like_input(samples), result.rate
        stems = np.split(samples, len(job.stems))
        return {name: like_input(stem) for name, stem in zip(job.stems, stems, strict=True)}, result.rate

    def stream(self, sample_rate: int, strength: float | None = None) -> LiveStream:
        """Starts denoising audio as it arrives. The model must be a causal enhancer."""
        network = require_causal(self.network, "stream")
        require(self.options.get("loudness") is None, "loudness needs the whole recording, so a stream cannot set it")
        return LiveStream(network, sample_rate, self.options.get("strength", 1.0) if strength is None else strength)

    def decode(self, units: Audio, speaker: str | None = None) -> tuple[Audio, int]:
        """Decodes the ids that `units=True` gave. Returns mono speech and its sample rate."""
        require(self.task == "vqvae", f"{self.checkpoint} is a model for {self.task}, which has no units")
        ids = as_array(units)
        codes = self.network.codes
        are_valid = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < codes
        require(are_valid, f"units must be one row of whole numbers from 0 to {codes - 1}")
        index = speaker_index(
            self.network.config.speakers, self.options.get("speaker") if speaker is None else str(speaker)
        )
        speech = decode(with_fold_frames(self.network, self.options.get("fold_frames")), ids, index)
        return like(units, speech.read()[0]), speech.rate
