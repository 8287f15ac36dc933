"""Loading a checkpoint. The network is the project's or the user's, and the weights may be a paper's released ones.

Released weights, by name, Hub id or file, are converted once, into a cached model folder.
"""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import huggingface_hub
import torch
from torch import nn

import models
from common import checkpoint
from common.errors import UserError, as_user_error, first_line, require, warn
from common.files import write_text
from common.run import state
from common.run.report import escape_markdown, render_card
from models import convert
from models.convert import Converted, demucs, mdctgan
from models.hdemucs import BUNDLES

VERSION = 1  # part of each cached folder's name; raise it when a converter's result changes


def load_checkpoint(name: str, device: str | None = None, network_file: Path | None = None) -> tuple[Any, str]:
    """The model, ready for inference, and its task. `device` defaults to a CUDA GPU if there is one.

    Classes in `network_file` go before the project's own.
    """
    networks = models.networks()
    if network_file:
        file = network_file.expanduser().resolve()
        require(file.is_file() and file.suffix == ".py", f"--network_file {network_file} is not a Python file")
        networks |= _networks_in(file)
    source = resolve_checkpoint(name)
    config = checkpoint.read_config(source)

    # Nothing that a checkpoint names is ever imported.
    class_name = config["model"]
    problem = f"{source} holds a {class_name}: import that class in models/__init__.py"
    remedy = f"give the Python file that defines it ({config.get('network_file', 'if you trust it')}) as --network_file"
    require(class_name in networks, f"{problem}, or {remedy}")
    network = networks[class_name]
    checkpoint.require_own_network(source, network)

    weights = checkpoint.read_weights(source)
    # A config that asks for far more than its weights hold is refused. Weight norm creates each weight twice.
    most = 10_000_000 + 3 * sum(tensor.numel() for tensor in weights.values())
    try:
        model = checkpoint.build(network, checkpoint.config_from(network, config["settings"]), most)
    except TypeError as error:
        raise UserError(f"the settings of {source} do not fit a {class_name}: {error}") from None
    checkpoint.load_weights(model, weights, source)
    with as_user_error(f"--device {device} cannot be used"):
        return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval(), config["task"]


@cache
def _networks_in(file: Path) -> dict[str, type[nn.Module]]:
    """Imports a Python file, and returns the nn.Module classes that it defines or imports.

    A training script is safe to name, since it trains only under `if __name__ == "__main__"`.
    """
    spec: Any = importlib.util.spec_from_file_location(f"network_file_{hash(file):x}", file)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # where dataclasses and type hints look for its names
    sys.path.append(str(file.parent))  # so that it can import the files beside it
    try:
        with as_user_error(f"--network_file {file} could not be imported"):
            spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(file.parent))
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return {kind.__name__: kind for kind in classes if issubclass(kind, nn.Module)}


def resolve_checkpoint(name: str) -> str:
    """The model folder for a released name or file, or for a run's step_*.pt. Any other is returned as it is.

    A local file or folder takes precedence over a released name, and only a name is ever downloaded.
    """
    path = Path(name).expanduser()
    if path.is_file() and state.step_of(path) is not None:
        return _convert_run_checkpoint(path)
    if path.exists():
        file = convert.main_file(path)
        has_own_model = any((path / folder / checkpoint.WEIGHTS).exists() for folder in (".", "best", "last"))
        if file is None or has_own_model:
            return name
        with _reporting_bad_file(name):  # an mdctGAN's conversion also depends on the factor in its folder's name
            digest = _digest(convert.files_read(file), salt=str(mdctgan.named_factor(file)))
        return _cached(f"{file.stem}-{digest}", file.name, partial(_convert_file, file, name))

    if path.parent == Path("pretrained") and name.endswith("_v1"):  # as config files of release 0.2 may have it
        raise UserError(f"{name} came only with release 0.2: give {name.removesuffix('_v1')}, or that release's folder")

    base_name, at, revision = name.partition("@")
    pin = at + revision  # empty, or @REVISION
    for short_name, hub_id in demucs.HUB_IDS.items():
        if base_name.casefold() in (short_name, hub_id.casefold()):
            fetch = partial(_fetch, hub_id + pin, [f"{short_name}.yaml", "*.safetensors"])
            return _cached(short_name + pin, hub_id + pin, fetch, hub_id)
    if name in BUNDLES:
        fetch_bundle = as_user_error(f"{name} could not be fetched")(demucs.convert_bundle)
        return _cached(name, f"torchaudio's {name}", partial(fetch_bundle, name))
    if base_name == mdctgan.HUB_ID or base_name.startswith(f"{mdctgan.HUB_ID}/"):
        choices = [f"{mdctgan.HUB_ID}/{folder}" for folder in mdctgan.HUB_FOLDERS]
        problem = "mdctGAN has a model each for 24, 16, 12 and 8 kHz input"
        require(base_name in choices, f"{problem}: give {', '.join(choices)}")
        folder = Path(base_name).name
        files = [f"{folder}/{mdctgan.GENERATOR_FILE}", f"{folder}/{mdctgan.DISCRIMINATOR_FILE}"]
        return _cached(folder + pin, name, partial(_fetch, mdctgan.HUB_ID + pin, files), mdctgan.HUB_ID)
    return name


def _cached_model(name: str, write: Callable[[Path], None]) -> str:
    """The model folder of this name in the cache. If it is not there yet, `write` fills it, with the weights last."""
    folder = Path(huggingface_hub.constants.HF_HOME) / "fivefold" / name
    if not (folder / checkpoint.WEIGHTS).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
            if not (folder / checkpoint.WEIGHTS).exists():  # another process may have written it meanwhile
                write(folder)
    return str(folder)


def _convert_run_checkpoint(file: Path) -> str:
    """The cached model folder with the raw weights of a run's checkpoint, and its discriminator if it has one."""

    def write(folder: Path) -> None:
        saved = state.read(file)
        if saved["parts"].get("critic"):
            checkpoint.save_weights(state.part_path(folder, "critic"), saved["parts"]["critic"])
        state.save_as_model(saved, folder, digests=file.parent.parent / "last" / checkpoint.TRAINED_ON)

    return _cached_model(f"{file.stem}-{_digest([file])}", write)


@contextmanager
def _reporting_bad_file(name: str) -> Iterator[None]:
    """Turns what a converter raises for an unexpected file into a `UserError` about the checkpoint `name`."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"no model at {name}: it lacks {error}") from None
    except ValueError as error:
        raise UserError(f"no model at {name}: {first_line(error)}") from None
    except (TypeError, AttributeError, IndexError, ArithmeticError, RuntimeError) as error:
        raise UserError(f"no model at {name}: it is not laid out as a released file ({first_line(error)})") from None


def _digest(files: Iterable[Path], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for path in files:
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:12]


def _convert_file(file: Path, name: str) -> Converted:
    with _reporting_bad_file(name):
        return convert.convert(file)


def _fetch(hub_id: str, files: list[str]) -> Converted:
    """Downloads these files, and converts the first."""
    file = checkpoint.download(hub_id, files) / files[0]
    require(file.is_file(), f"{hub_id} on the Hub has no {files[0]}: download its weights, and give that file")
    return _convert_file(file, hub_id)


def _cached(key: str, origin: str, fetch: Callable[[], Converted], hub_id: str | None = None) -> str:
    """The cached model folder for `key`. `fetch` is called only if there is none yet, and `origin` names its source."""
    name = f"{quote(key, safe='@')}-v{VERSION}" if hub_id else f"{key}-v{VERSION}"  # a revision may hold a slash
    return _cached_model(name, lambda folder: _save_converted(folder, fetch(), origin, hub_id))


def _save_converted(folder: Path, converted: Converted, origin: str, hub_id: str | None) -> None:
    """Checks that the weights fit their network, saves them as a model folder, and tells the user of their licence."""
    with torch.random.fork_rng(devices=[]):  # whether the cache was filled must not change any later random draw
        model = checkpoint.build(converted.network, converted.config)
    checkpoint.load_weights(model, converted.weights, origin)

    config = checkpoint.describe(converted.task, converted.network, converted.config)
    config[checkpoint.LICENCE] = converted.licence
    if hub_id:
        config[checkpoint.CONVERTED_FROM] = hub_id
    description = f"{config['model']}, converted for fivefold from {origin}."
    licence = ["## Licence", escape_markdown(converted.licence)]
    card = render_card(config, description, licence, "THIS_FOLDER", {"base_model": hub_id})
    write_text(folder / checkpoint.CARD, card)
    for name, weights in converted.parts.items():
        checkpoint.save_weights(state.part_path(folder, name), weights)
    checkpoint.save_model(folder, config, model.state_dict(), record={})

    print(f"Converted {origin} to the model folder {folder}.\n{converted.licence}", file=sys.stderr)
    for guess in converted.guesses:
        warn(guess)
