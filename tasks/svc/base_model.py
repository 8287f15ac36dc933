"""Base models: a `Singer` that has learned from many voices, and holds none of them.

    python -m tasks.svc.base_model RUN FOLDER

saves the model of RUN without its singers, for `train_svc.py --init_from FOLDER` and `infer.py FOLDER --voice CLIP`.
"""

import argparse
from pathlib import Path

from common import checkpoint
from common.errors import plain_errors, require
from common.files import write_text
from models.singer import Singer, SingerConfig
from tasks.svc.training import BASE_SETTINGS


def save_without_singers(run: str, folder: Path) -> None:
    """Saves a model folder with only the shared weights: no embedding, timbre, pitch or content of any singer."""
    stored = checkpoint.read_config(run, "svc")
    require(stored["model"] == Singer.__name__, f"{run} holds a {stored['model']}: only --preset small makes a base")
    for name in (checkpoint.WEIGHTS, checkpoint.CONFIG, checkpoint.TRAINED_ON):
        require(not (folder / name).exists(), f"{folder} already holds a model's {name}: choose another folder")
    # Settings that suited many voices would otherwise pass to every run that names this model as --init_from.
    settings = {name: stored["settings"][name] for name in (*BASE_SETTINGS, "content_model", "content_width")}
    base = Singer(SingerConfig(singers=(), pure_fundamental=True, **settings))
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
