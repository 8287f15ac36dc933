"""A checkpoint as a function of arrays. The work is done by infer.py's own code."""

import builtins
import importlib.util
import sys
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch


def import_script(name: str) -> Any:
    """A script says `import common`. In this one module that means fivefold.common, whatever else is installed."""

    def nested(wanted: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        return __import__(wanted, scope, local, names, 1 if wanted.split(".")[0] in ("common", "models") else level)

    spec: Any = importlib.util.find_spec(f"{__package__}.{name}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": nested}
    spec.loader.exec_module(module)
    return module


infer, sounds = import_script("infer"), importlib.import_module(".common.audio", __package__)
require = infer.require
Audio = np.ndarray | torch.Tensor
OPTIONS = sorted({name for names in infer.TASK_FLAGS.values() for name in names})
PCM = {"int16": (0, 2**15), "int32": (0, 2**31), "uint8": (128, 128)}  # the value of silence, and of full scale


def as_array(values: Audio) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def like(given: Audio, result: np.ndarray) -> Audio:
    result = np.ascontiguousarray(result)
    return torch.from_numpy(result).to(given.device) if isinstance(given, torch.Tensor) else result


def as_sound(samples: np.ndarray, rate: int) -> Any:
    """Gives (channels, samples) the checks that a file gets."""
    kind, rates = samples.dtype.name, f"a whole number from {sounds.MIN_RATE} to {sounds.MAX_RATE}"
    require(
        sounds.MIN_RATE <= rate <= sounds.MAX_RATE and rate % 1 == 0, f"the sample rate must be {rates}, not {rate}"
    )
    require(samples.dtype.kind == "f" or kind in PCM, f"audio must be floating point, {', '.join(PCM)}, not {kind}")
    require(len(samples) <= sounds.MAX_CHANNELS, f"audio has {len(samples)} channels, of at most {sounds.MAX_CHANNELS}")
    silence, full = PCM.get(kind, (0, 1))
    floats = (samples.astype(np.float32) - silence) / full
    require(np.isfinite(floats).all(), "audio holds NaN or infinite samples")
    return sounds.Sound.of(floats, int(rate))


def as_flags(options: dict[str, Any]) -> dict[str, Any]:
    unknown = sorted(options.keys() - set(OPTIONS))
    require(not unknown, f"{', '.join(unknown)}: the options are {', '.join(OPTIONS)}")
    texts = (name for name in ("transpose", "content_model") if options.get(name) is not None)
    return options | {name: str(options[name]) for name in texts}


class Model:
    """What `fivefold.load` returns. `task` names its task, and `network` is the torch module, with its `config`."""

    def __init__(self, checkpoint: str | PathLike[str], device: str | None = None, **options: Any) -> None:
        self.checkpoint, self.options = fspath(checkpoint), as_flags(options)
        self.network, self.task = infer.load_model(self.checkpoint, infer.models.networks(), device)

    def job(self, options: dict[str, Any]) -> Any:
        flags = self.options | as_flags(options)
        if flags.get("units") and "speaker" not in options:  # the speaker given to `load` is then for `decode`
            flags.pop("speaker", None)
        return infer.make_job(self.network, self.task, infer.Args(self.checkpoint, [], Path(), quiet=True, **flags))

    def __call__(self, audio: Audio, sample_rate: int, **options: Any) -> tuple[Any, float]:
        """The result and its rate. The result is float32, and an array or a tensor laid out as `audio` is.

        `audio` is (samples,), or has two axes, of which the shorter is the channels.
        Separation gives a dictionary of stems. `units=True` gives the unit ids, and how many there are a second.
        """
        job, given = self.job(options), as_array(audio)
        require(given.ndim in (1, 2) and given.size, f"audio needs samples along one or two axes, not {given.shape}")
        flipped = given.ndim == 2 and given.shape[0] > given.shape[1]
        sound = as_sound(np.atleast_2d(given.T if flipped else given), sample_rate)
        if job.to_units:
            return like(audio, job.to_units(sound)), self.network.config.sample_rate / self.network.unit_samples
        result = job.process(sound)
        samples = result.read()
        require(np.isfinite(samples).all(), "the model gave NaN or infinite samples")
        pieces = np.split(samples, len(job.stems) or 1)
        parts = [like(audio, piece[0] if given.ndim == 1 else piece.T if flipped else piece) for piece in pieces]
        return dict(zip(job.stems, parts, strict=True)) if job.stems else parts[0], result.rate

    def decode(self, units: Audio, speaker: str | None = None) -> tuple[Audio, int]:
        """Speaks the ids that `units=True` gave. Returns mono audio and its rate."""
        require(self.task == "vqvae", f"{self.checkpoint} is a model for {self.task}, which has no units")
        ids, codes = as_array(units), self.network.codes
        sound = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < codes
        require(sound, f"units must be one row of whole numbers from 0 to {codes - 1}")
        index = infer.units.speaker_index(self.network.config.speakers, speaker or self.options.get("speaker"))
        speech = infer.units.decode(self.network, ids, index)
        return like(units, speech.read()[0]), speech.rate
