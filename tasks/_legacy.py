"""Released names that today's code has no use for. Only common/_compat.py refers to this file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch

from common.audio import Sound
from common.data import Example, Item
from common.degrade import (
    apply_lowpass,
    apply_to_one,
    eq_response,
    sample_eq,
    sample_lowpass,
    spectrum_rms,
    speed_perturb,
)
from common.errors import as_user_error, require
from common.metrics import Scores, voice
from common.metrics.comparison import Summary
from common.metrics.tables import print_means
from common.run import summary
from tasks import TASKS
from tasks.arrays import device_of
from tasks.base import ScoreOptions
from tasks.svc.features import FeatureExtractors
from tasks.svc.inference import AnalysedVocal


def colour(samples: int, rate: int, rng: np.random.Generator, ripple: float, tilt: tuple[float, float]) -> np.ndarray:
    """The gains of one random equaliser."""
    return eq_response(torch.from_numpy(sample_eq(rng, ripple, tilt)), samples, rate).numpy()


def rms(spectrum: np.ndarray) -> float:
    return spectrum_rms(torch.from_numpy(spectrum + 0j)).item()


def unit(spectrum: np.ndarray) -> np.ndarray:
    return spectrum / rms(spectrum)


def respeed(audio: np.ndarray, samples: int) -> np.ndarray:
    return speed_perturb(samples, torch.from_numpy(audio + np.float32(0))[None], torch.tensor([len(audio)]))[0].numpy()


def low_pass(spectrum: np.ndarray, hertz: np.ndarray, bandwidth: float, rng: np.random.Generator) -> np.ndarray:
    """One spectrum through a random filter."""
    spectra, filters = torch.tensor(spectrum.copy())[None], torch.tensor(sample_lowpass(bandwidth, rng))[None]
    return apply_lowpass(spectra, torch.tensor(hertz).float(), filters)[0].numpy().astype(np.complex64)


JOBS = {name: task.make_job for name, task in TASKS.items()}
TASK_FLAGS = {name: list(task.infer_flags) for name, task in TASKS.items() if task.infer_flags}


@dataclass
class Test:
    """A task's items, and a function from one item's sounds to one model's and the baseline's scores."""

    items: list[Item]
    score: Callable[[Item, dict[str, Sound]], tuple[Scores, Scores]]
    overall: Callable[[list[Scores]], Scores] = lambda rows: {}
    of_model: Callable[[], Scores] = dict


def _one_model_test(task: str, model: Any, args: ScoreOptions) -> Test:
    test = TASKS[task].make_test([model], args)
    system = test.systems[0]
    baseline = next(iter(test.baselines.values()))

    def score(item: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        sounds = test.prepare(sounds)
        model_scores = system.score(item, sounds, system.output(item, sounds))
        return model_scores, baseline.score(item, sounds, baseline.output(item, sounds))

    return Test(test.items, score, test.overall, system.pooled)


TESTS = {name: partial(_one_model_test, name) for name in TASKS}
enhance_test = TESTS["enhance"]
separate_test = TESTS["separate"]
bwe_test = TESTS["bwe"]
vqvae_test = TESTS["vqvae"]
svc_test = TESTS["svc"]


def print_table(task: str, ours: Summary, baseline: Summary) -> None:
    print(f"Mean +- 95% interval over files. Baseline: {summary.TASKS[task][2]}.")
    print_means({"model": ours, "baseline": baseline})


class Recogniser(voice.Recogniser):
    @property
    def writes(self) -> bool:
        return self.is_seq2seq


class Listening(voice.CharacterErrorRate):
    @property
    def said(self) -> list[str]:
        return self.references

    @property
    def heard(self) -> list[str]:
        return self.hypotheses


class Ears(FeatureExtractors):
    """Its constructors were given the module that holds the extractors."""

    @classmethod
    def load(cls, features: Any, name: str, layer: int, device: torch.device) -> "Ears":  # type: ignore[override]
        with as_user_error(f"the content model {name} could not be loaded: check --content_model"):
            return cls(features.pitch, features.ContentEncoder(name, layer, device))

    @classmethod
    def of(cls, features: Any, model: Any, name: str | None = None) -> "Ears":  # type: ignore[override]
        config = model.config
        ears = cls.load(features, name or config.content_model, config.content_layer, device_of(model))
        require(ears.content.width == config.content_width, f"--content_model must be like {config.content_model}")
        return ears


class Vocal(AnalysedVocal):
    def __init__(self, model: Any, ears: FeatureExtractors, sound: Sound) -> None:
        super().__init__(model, ears, sound)
        self.ears = ears


def band_example(item: Item, rng: np.random.Generator, args: Any) -> Example:
    script = import_script("train_bwe")
    return apply_to_one(partial(script.make_pairs, args=args), script.sample_example(item, rng, args))


def import_script(name: str) -> ModuleType:
    return import_module(__name__.replace("tasks._legacy", name))
