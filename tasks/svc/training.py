"""How a singing run starts, from the weights of a base model and facts about each singer, and when it stops."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from common import checkpoint
from common.args import TrainArgs
from common.data import Item
from common.errors import print_in_main_process, require
from common.run import Run
from tasks.svc.data import FeatureCache, Phrase
from tasks.svc.features import median_f0

# The settings that give a base model's weights their shape and meaning.
BASE_SETTINGS = ("sample_rate", "content_digest", "content_layer", "width", "depth", "bottleneck", "points")
MIN_GAP_SECONDS = 0.07  # between a singer's stored frames; closer ones can be chained back into phrases by likeness


def base_model_for(args: TrainArgs) -> str | None:
    """The network's `base_model`, if it names one, the run is new, and the settings fit it."""
    name = getattr(args.network, "base_model", None)
    if not name or args.resumes:
        return None
    base = checkpoint.read_config(name)["settings"]
    different = [setting for setting in BASE_SETTINGS if getattr(args.model, setting) != base[setting]]
    if not different:
        return name
    if {"content_layer", "content_digest"} <= set(different):  # the digest depends on the layer too
        different.remove("content_digest")
    flags = ", ".join(f"--{setting}" for setting in different).replace("content_digest", "content_model")
    print_in_main_process(f"Training from scratch, since the base model {name} has another {flags}.")
    return None


def load_initial_weights(model: Any, name: str) -> None:
    """Loads a model's shared weights, and those singers that it knows. A base model knows none."""
    if checkpoint.read_config(name)["settings"]["singers"]:
        print_in_main_process(checkpoint.transfer(model, name, "singers", model.singer_axes()))
        return
    shared = {key: tensor for key, tensor in checkpoint.read_weights(name).items() if key not in model.singer_axes()}
    # The singers, and any layers that a subclass adds, keep their initial values.
    checkpoint.load_weights(model, model.state_dict() | shared, f"the base model {name} (--from_scratch leaves it out)")
    print_in_main_process(
        f"Starting from the base model {name}, at --base_rate times the learning rate. --from_scratch would not."
    )


def began_from_base(run: Run) -> bool:
    """Whether the run's first weights were those of a model without singers."""
    return run.history.init_settings.get("singers") == []


def stop_if_stale(run: Run, validations: int) -> None:
    """Ends a fine-tune once so many validations in a row have not improved on best/. With 0 it never does."""
    if not validations or not run.history.init_settings:  # from random weights, a run still gains as its rate decays
        return
    (best,) = gather_object([run.models.best] if run.is_main else [])  # only the main process knows best/
    if not run.done and run.step - best["step"] >= validations * run.args.eval_every:
        remedy = "to carry on, give --stop_after 0 and another --max_steps"
        run.stop(f"{validations} validations brought no better {best['by']} ({remedy})")


def _phrases_by_singer(model: Any, items: list[Item], features: FeatureCache) -> dict[int, list[Phrase]]:
    phrases: dict[int, list[Phrase]] = {}
    for item in items:
        phrases.setdefault(model.config.singers.index(item.group), []).append(features[item])
    return phrases


def store_singers(model: Any, items: list[Item], features: FeatureCache) -> None:
    """Stores each singer's median F0, for --transpose auto, and a sample of their content frames, for --blend."""
    min_gap = round(MIN_GAP_SECONDS * model.config.sample_rate / model.hop)
    for singer, phrases in _phrases_by_singer(model, items, features).items():
        tracks = {name: np.concatenate([phrase.tracks[name] for phrase in phrases]) for name in ("f0", "voicing")}
        content = _matching_set(phrases, model.config.kept_frames, min_gap)
        model.voices.remember(singer, torch.from_numpy(content), median_f0(tracks))
        if hasattr(model, "fit_timbre"):
            envelopes = (torch.tensor(phrase.spectra()[0]) for phrase in phrases)
            loudnesses = (torch.tensor(phrase.tracks["loudness"]) for phrase in phrases)
            model.fit_timbre(singer, zip(envelopes, loudnesses, strict=True))


def check_restored_singers(run: Run, features: FeatureCache) -> None:
    """Refuses to resume with another encoder. If the audio has been corrected since, the singers are stored again."""
    if run.audio_changed:
        store_singers(run.model, run.data.train, features)
        return
    if hasattr(run.model.config, "content_digest"):  # which `Run` has compared already
        return
    for singer, phrases in _phrases_by_singer(run.model, run.data.train, features).items():
        first_frame = torch.tensor(phrases[0].content(0, slice(1))).float()  # every matching set has it somewhere
        distance = (run.model.voices.kept[singer].cpu() - first_frame).norm(dim=1).min()
        is_same = distance <= 0.1 * first_frame.norm()  # another processor or precision changes it by 2% at most
        require(is_same, "--content_model is not the encoder that this run began with: restore it, or start a new run")


def _matching_set(phrases: list[Phrase], count: int, min_gap: int) -> np.ndarray:
    """Picks unperturbed content frames (count, width), evenly spaced through the phrases, as a kNN-VC matching set.

    They lie at least `min_gap` frames apart. If too few do, the rest are means of two that sound alike.
    """
    lengths = np.array([phrase.frames for phrase in phrases])
    ends = np.cumsum(lengths)
    starts = ends - lengths
    picks = np.clip(ends[-1] // min_gap, 1, count)
    positions = np.arange(picks) * ends[-1] // picks  # frame numbers, with the phrases laid end to end
    phrase_indices = np.searchsorted(ends, positions, side="right")

    picked = []
    for index in np.unique(phrase_indices):
        frame_indices = positions[phrase_indices == index] - starts[index]
        picked.append(phrases[index].content(0)[frame_indices])
    frames = np.concatenate(picked)
    return frames if picks == count else _fill_with_means(frames.astype(np.float32), count).astype(frames.dtype)


def _fill_with_means(frames: np.ndarray, count: int) -> np.ndarray:
    """Extends frames (N, width) to `count`: each one itself, then its mean with its nearest neighbour, and so on."""
    standardised = (frames - frames.mean(0)) / (frames.std(0) + 1e-6)
    directions = standardised / (np.linalg.norm(standardised, axis=1, keepdims=True) + 1e-6)
    neighbours = np.argsort(-directions @ directions.T, kind="stable")  # (N, N), nearest first
    rank, index = np.divmod(np.arange(count), len(frames))
    return (frames[index] + frames[neighbours[index, rank % len(frames)]]) / 2
