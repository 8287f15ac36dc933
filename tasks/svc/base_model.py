"""Base models: a `Singer` that has learned from many voices, and holds none of them.

    python -m tasks.svc.base_model RUN FOLDER

saves the model of RUN without its singers, for `train_svc.py --init_from FOLDER`.
"""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from common import checkpoint
from common.errors import plain_errors, require
from common.files import write_text
from models.singer import Singer, SingerConfig
from models.voices import VoiceConfig

BASE_MODEL = "pretrained/svc"
# The settings that give the shared weights their shape and meaning.
_SHARED_SETTINGS = ("sample_rate", "content_digest", "content_layer", "width", "depth", "bottleneck", "points")
_KEPT_SETTINGS = (*_SHARED_SETTINGS, "content_model", "content_width")


def choose_base(config: VoiceConfig, say: Callable[[str], None]) -> str | None:
    """The shipped base model, if its shape and encoder fit. If not, `say` is told why."""
    base = checkpoint.read_config(BASE_MODEL)["settings"]
    different = [name for name in _SHARED_SETTINGS if asdict(config)[name] != base[name]]
    if not different:
        return BASE_MODEL
    if {"content_layer", "content_digest"} <= set(different):  # the digest depends on the layer too
        different.remove("content_digest")
    flags = ", ".join("--content_model" if name == "content_digest" else f"--{name}" for name in different)
    say(f"Training from scratch, since the base model {BASE_MODEL} has another {flags}.")
    return None


def is_base(name: str) -> bool:
    """Whether a checkpoint holds no singer."""
    return not checkpoint.read_config(name)["settings"]["singers"]


def load_initial_weights(model: Any, name: str) -> str:
    """Loads a checkpoint's shared weights, and those singers that it knows. Returns a line that says so."""
    if not is_base(name):
        return checkpoint.transfer(model, name, "singers", model.singer_axes())
    new_singers = {key: model.state_dict()[key] for key in model.singer_axes()}
    checkpoint.load_weights(model, checkpoint.read_weights(name) | new_singers, name)
    return f"Starting from the base model {name}, at --base_rate times the learning rate. --from_scratch would not."


def save_without_singers(run: str, folder: Path) -> None:
    """Saves a model folder with only the shared weights: no embedding, timbre, pitch or content of any singer."""
    stored = checkpoint.read_config(run, "svc")
    require(stored["model"] == Singer.__name__, f"{run} holds a {stored['model']}: only --preset small makes a base")
    for name in (checkpoint.WEIGHTS, checkpoint.CONFIG, checkpoint.TRAINED_ON):
        require(not (folder / name).exists(), f"{folder} already holds a model's {name}: choose another folder")
    config = checkpoint.config_from(Singer, stored["settings"])
    # Settings that suited many voices would otherwise pass to every run that names this model as --init_from.
    base = Singer(SingerConfig(singers=(), **{name: getattr(config, name) for name in _KEPT_SETTINGS}))
    empty = {name: base.state_dict()[name] for name in base.singer_axes()}
    checkpoint.load_weights(base, checkpoint.read_weights(run) | empty, run)

    checkpoint.save_model(folder, checkpoint.describe("svc", Singer, base.config), base.state_dict(), record={})
    write_text(folder / checkpoint.TRAINED_ON, "".join(f"{line}\n" for line in sorted(checkpoint.trained_on(run))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Saves a singing model without its singers, as a base for others.")
    parser.add_argument("run", help="run folder or model folder of train_svc.py --preset small")
    parser.add_argument("folder", type=Path, help="model folder to write")
    args = parser.parse_args()
    with plain_errors():
        save_without_singers(args.run, args.folder)
