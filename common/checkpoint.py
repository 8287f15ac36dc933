"""Model folders: model.safetensors beside config.json, found on disk or on the Hub and loaded strictly."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import huggingface_hub
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .errors import UserError, as_user_error, first_line, require
from .files import write_bytes, write_text

FORMAT_VERSION = 1
RELEASE = "0.3.0"  # which runs record, since another release may read the same audio differently
MAX_PARAMETERS = 2_000_000_000
_SPARE_VALUES = 100_000_000  # what a network may allocate besides its parameters, such as filterbanks
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
TRAINED_ON = "trained_on.txt"  # a digest of each training recording
FILES = [WEIGHTS, CONFIG, CARD, TRAINED_ON]  # all that a model folder holds, here and on the Hub
LICENCE = "weights_licence"  # the key in config.json of a model that is, or was fine-tuned from, released weights
CONVERTED_FROM = "converted_from"  # the key in config.json for the Hub id of released weights
ROOT = Path(__file__).parents[1]  # the checkout, or the installed package
STARTERS = ", ".join(f"pretrained/{file.parent.name}" for file in sorted(ROOT.glob(f"pretrained/*/{CONFIG}")))
PATH_ALIAS = "<a local folder on the machine that trained this model"  # how config.json begins a hidden path
CONTENT_FRAMES = "voices.kept"  # a singing model's frames of its training audio, (singers, frames, width)
SEAL = "<!-- fivefold wrote this card, with the checksum "  # begins its last line, by which an edit is noticed
GROUP = 8  # quantised weights that share a bit width, so a group of b bits packs into b bytes
MAX_BITS = 15  # the largest bit width, since a width is stored in four bits


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _alias_file(alias: str) -> Path:
    """Where this machine notes the path that an alias stands for."""
    return Path(huggingface_hub.constants.HF_HOME) / "fivefold" / "paths" / short_hash(alias)


def hide_path(value: Any) -> Any:
    """For an absolute path, an alias that only this machine can resolve. Any other value is returned as it is."""
    if not (isinstance(value, str) and os.path.isabs(value)):
        return value
    alias = f"{PATH_ALIAS}, id {short_hash(value)}>"
    with suppress(OSError):  # with a read-only cache, the path must be given as a flag
        write_text(_alias_file(alias), json.dumps(value))
    return alias


def hide_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: hide_path(value) for name, value in settings.items()}


def without_time_order(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sorts each singer's frames by their bytes. Matching ignores their order, which would spell out the lyrics."""
    if CONTENT_FRAMES not in weights:
        return dict(weights)
    frames = weights[CONTENT_FRAMES].cpu().contiguous().numpy()
    rows = frames.view(f"V{frames.shape[-1] * frames.itemsize}")  # one item for each frame
    return {**weights, CONTENT_FRAMES: torch.from_numpy(np.sort(rows, axis=1).view(frames.dtype))}


def seal(card: str) -> str:
    return f"{card}{SEAL}{short_hash(card)} -->\n"


def is_unedited(card: str) -> bool:
    """Whether fivefold wrote this card, and nobody has changed it since."""
    return card == seal(card.partition(SEAL)[0])


def read_card(folder: Path) -> str:
    return (folder / CARD).read_text("utf-8", errors="replace") if (folder / CARD).is_file() else ""


def download(model_id: str, files: list[str]) -> Path:
    """Fetches these files of the model ID or ID@REVISION into the Hub's cache, and returns their folder."""
    repository, _, revision = model_id.partition("@")
    problem = f"{model_id} is neither a folder here, one of {STARTERS}, nor a model that could be fetched from the Hub"
    with as_user_error(problem):
        return Path(huggingface_hub.snapshot_download(repository, revision=revision or None, allow_patterns=files))


@cache
def download_once(model_id: str) -> Path:
    """Downloads a Hub model only once in a process, so that its config and weights are of one revision."""
    return download(model_id, FILES)


def _is_hub_id(checkpoint: str) -> bool:
    """Whether this is USER/NAME or USER/NAME@REVISION. "runs/typo" is not, when "runs" is a folder here."""
    path = Path(checkpoint.partition("@")[0]).expanduser()
    is_local = path.parent == Path("pretrained") or path.parent.exists() or Path(checkpoint).exists()
    return len(path.parts) == 2 and not is_local


def hub_origin(checkpoint: str) -> str | None:
    """The Hub repository that a model was fetched or converted from, if any."""
    return checkpoint.partition("@")[0] if _is_hub_id(checkpoint) else read_config(checkpoint).get(CONVERTED_FROM)


def locate(checkpoint: str) -> Path:
    """The model folder that a run folder, a model folder, a starter model's name or a Hub id stands for."""
    path = Path(checkpoint).expanduser()
    if not path.exists() and path.parent == Path("pretrained") and (ROOT / path).is_dir():
        return ROOT / path
    if _is_hub_id(checkpoint):
        path = download_once(checkpoint)
    for folder in (path / "best", path, path / "last"):
        if (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file():
            return folder
    choices = f"a run folder, a folder with {CONFIG} and {WEIGHTS}, a Hub id, or one of {STARTERS}"
    raise UserError(f"no model at {checkpoint}: give {choices}")


def read_config(checkpoint: str, task: str | None = None) -> dict[str, Any]:
    """A checkpoint's config.json. With `task`, a model for any other task is refused."""
    path = locate(checkpoint) / CONFIG
    try:
        config = json.loads(path.read_bytes())
        version = int(config["format_version"])
        stored_task = config["task"]
        config.update(model=str(config["model"]), settings=dict(config["settings"]))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a fivefold model's config ({error!r})") from None
    require(version <= FORMAT_VERSION, f"{path} has format_version {version}: update fivefold to read it")
    require(task in (None, stored_task), f"{checkpoint} is a model for {stored_task}, not for {task}")
    for name, value in config["settings"].items():
        if str(value).startswith(PATH_ALIAS) and _alias_file(value).is_file():
            config["settings"][name] = json.loads(_alias_file(value).read_bytes())
    return config


def config_from(network: type[nn.Module], settings: dict[str, Any]) -> Any:
    """Builds the dataclass that the network's `config` argument is annotated with."""
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
    return get_type_hints(network.__init__)["config"](**values)


class _SizeLimit(TorchFunctionMode):
    """Counts the values that this thread allocates, and raises `UserError` before they would pass `most`.

    With `dry_run`, large tensors go to the meta device, where they take no memory. Small ones stay real, since a
    network may read or cache them.
    """

    FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
    LARGE = 100_000  # values in a tensor

    def __init__(self, most: int, message: str, dry_run: bool = False) -> None:
        super().__init__()
        self.remaining = most
        self.message = message
        self.dry_run = dry_run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self.FACTORIES:
            placeholder = function(*args, **(kwargs | {"device": "meta"}))
            self.remaining -= placeholder.numel()
            require(self.remaining >= 0, self.message)
            if self.dry_run and placeholder.numel() >= self.LARGE:
                return placeholder
        if self.dry_run and any(isinstance(value, Tensor) and value.is_meta for value in args):
            args = [value.to("meta") if isinstance(value, Tensor) else value for value in args]  # devices cannot mix
        return function(*args, **kwargs)


def build(network: type[nn.Module], config: Any, most: int = MAX_PARAMETERS) -> Any:
    """Makes a network, and reports settings that it refuses as the user's mistake.

    `most` is the maximum parameter count: sizes that are each allowed could exhaust memory together.
    """
    message = (
        f"these settings need over {most:,} parameters, or as large a buffer: check the {network.__name__}'s sizes"
    )
    try:
        if most > _SPARE_VALUES:  # too much to allocate before refusing, so the sizes are added up first
            dry_run = _SizeLimit(most + _SPARE_VALUES, message, dry_run=True)
            # A constructor that reads a large tensor's values fails here. Then only the real build's limit applies.
            with suppress(RuntimeError, TypeError), torch.random.fork_rng(devices=[]), dry_run:
                network(config)
        with _SizeLimit(most + _SPARE_VALUES, message):
            model = network(config)
    except ValueError as error:
        raise UserError(f"{network.__name__}: {error}") from None
    require(sum(parameter.numel() for parameter in model.parameters()) <= most, message)
    return model


def unpack(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Restores the quantised tensors of a weights file. Each is stored as four, for G groups of weights:

    NAME:codes   uint8, one byte per bit of each group's width. Byte j of a group holds bit j of its eight codes
    NAME:bits    uint8, the G bit widths, two to a byte with the first in the low four bits
    NAME:range   the minimum and the maximum weight, between which the codes are evenly spaced
    NAME:shape   the original shape
    """
    weights = {name: tensor for name, tensor in tensors.items() if ":" not in name}
    for name in [key.removesuffix(":codes") for key in tensors if key.endswith(":codes")]:
        shape = torch.Size(tensors[f"{name}:shape"].tolist())
        pairs = tensors[f"{name}:bits"]
        bits = torch.stack([pairs & 15, pairs >> 4], 1).view(-1, 1)  # (G, 1)
        planes = torch.zeros(len(bits), MAX_BITS, dtype=torch.int16)
        planes[torch.arange(MAX_BITS) < bits] = tensors[f"{name}:codes"].short()
        codes = torch.zeros(len(bits), GROUP, dtype=torch.int16)
        for bit in range(MAX_BITS):
            codes |= ((planes[:, bit, None] >> torch.arange(GROUP).short()) & 1) << bit
        low, high = tensors[f"{name}:range"]
        groups = torch.lerp(low, high, codes.float() / (2.0 ** bits.float() - 1))
        weights[name] = groups.flatten()[: shape.numel()].view(shape)
    return weights


def read_weights(checkpoint: str) -> dict[str, Tensor]:
    path = locate(checkpoint) / WEIGHTS
    try:
        return unpack(safetensors.torch.load_file(path))
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({first_line(error)})") from None


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Loads strictly, and names the first tensor that does not fit. `source` names the checkpoint in that message."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(wanted | found):
        difference = f"{name} is {found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        require(wanted.get(name) == found.get(name), f"the weights of {source} do not fit the model: {difference}")
    model.load_state_dict(weights)


def transfer(
    model: Any, checkpoint: str, names: str, axes: dict[str, int], sums: Mapping[str, Sequence[str]] | None = None
) -> str:
    """Loads a checkpoint whose list of sources or speakers may differ from the model's.

    `names` is the config field that holds the list, such as "speakers".
    `axes` gives the tensors that hold a slice for each name. Slices move by name, and new names keep their
    initial values, unless `sums` lists the checkpoint's names whose slices they add up.
    Returns a line that says which names were reused, are new or were dropped.
    """
    sums = sums or {}
    weights = read_weights(checkpoint)
    initial_weights = model.state_dict()
    old_names = read_config(checkpoint)["settings"][names]
    new_names = getattr(model.config, names)
    for key, axis in axes.items():
        trained = dict(zip(old_names, weights[key].chunk(len(old_names), axis), strict=True))
        trained |= {name: torch.stack([trained[part] for part in parts]).sum(0) for name, parts in sums.items()}
        initial = dict(zip(new_names, initial_weights[key].chunk(len(new_names), axis), strict=True))
        if trained[old_names[0]].shape == initial[new_names[0]].shape:  # otherwise the strict load names the difference
            weights[key] = torch.cat([trained[name] if name in trained else initial[name] for name in new_names], axis)
    load_weights(model, weights, checkpoint)

    kinds = {
        "reused": set(new_names) & set(old_names),
        "summed": set(sums),
        "new": set(new_names) - set(old_names) - set(sums),
        "dropped": set(old_names).difference(new_names, *sums.values()),
    }
    changes = "; ".join(f"{kind}: {', '.join(sorted(found))}" for kind, found in kinds.items() if found)
    return f"Starting from {checkpoint}, with its {names} {changes}."


def source_file(kind: type) -> Path | None:
    """The file that defines a class. One from a notebook has none."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file) if file else None


def own_network_file(network: type) -> Path | None:
    """The user's file that defines a network, or None for a network in the project's models/ folder."""
    file = source_file(network)
    return file if file and not file.resolve().is_relative_to(ROOT.resolve() / "models") else None


def require_own_network(checkpoint: str, network: type) -> None:
    """Refuses one of fivefold's networks in place of the user's own class of that name."""
    file = read_config(checkpoint).get("network_file")
    require(
        not file or "is_built_in" not in vars(network),  # a subclass inherits the attribute, but is the user's
        f"{checkpoint} was trained with a {network.__name__} of its own: give {file} as --network_file, or train with "
        f'the script that uses it. If the one in models/ is that class, delete "network_file" from its {CONFIG}',
    )


def describe(task: str, network: type, config: Any) -> dict[str, Any]:
    """The content of config.json."""
    settings = json.loads(json.dumps(asdict(config)))  # with lists for tuples, as it will be read back
    described = {"format_version": FORMAT_VERSION, "task": task, "model": network.__name__, "settings": settings}
    if file := own_network_file(network):
        described["network_file"] = file.name  # which is never imported unless the user names it
    return described


def serialise(weights: Mapping[str, Tensor], header: dict[str, str] | None = None) -> bytes:
    """The content of a .safetensors file."""
    # Copies, because cuDNN keeps an RNN's weights as views of one buffer, which safetensors refuses.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}
    return safetensors.torch.save(copies, header)


def save_weights(path: Path, weights: Mapping[str, Tensor], header: dict[str, str] | None = None) -> None:
    write_bytes(path, serialise(weights, header))


def save_model(folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor], record: dict[str, Any]) -> None:
    """Writes config.json and the weights, fit to be shared: with no local path, and no frames in time order.

    `record` (step and scores) goes into the weights' header, so it cannot go stale.
    """
    write_text(folder / CONFIG, json.dumps(config | {"settings": hide_paths(config["settings"])}, indent=2) + "\n")
    save_weights(folder / WEIGHTS, without_time_order(weights), {"record": json.dumps(record)})


def read_record(folder: Path) -> dict[str, Any]:
    """The record saved with a folder's weights; empty if there are no readable weights."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            return json.loads((file.metadata() or {}).get("record", "{}"))
    except (FileNotFoundError, safetensors.SafetensorError):
        return {}


def read_digests(folder: Path) -> set[str]:
    return set((folder / TRAINED_ON).read_text("utf-8").split()) if (folder / TRAINED_ON).exists() else set()


def trained_on(checkpoint: str) -> set[str]:
    """Digests of the recordings that the model, or one that it was fine-tuned from, was trained on."""
    return read_digests(locate(checkpoint))
