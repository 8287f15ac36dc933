"""What the converters share: their result, reading a pickle without running it, and renaming layers."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


@dataclass
class Converted:
    """A released checkpoint in this project's terms."""

    task: str
    network: type[nn.Module]
    config: Any
    weights: Weights
    licence: str  # a sentence that says whose weights they are, and on what terms
    # Other networks that fine-tuning starts from, by the names under which the training script saves them.
    parts: dict[str, Weights] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)  # what the files do not say, and the user should check


class Placeholder:
    """Stands for a class or function that a pickle names. It takes any arguments, and does nothing."""

    dotted_name = ""  # what the pickle named, such as demucs.htdemucs.HTDemucs

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_pickle(file: Path) -> dict[Any, Any]:
    """Reads a dictionary that `torch.save` wrote. No class or function that it names is imported."""
    try:
        # torch can list the names only in its zip format. In the older one, it refuses any that it does not know.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
        allowed: list[Any] = [Fraction]  # Demucs stores its segment length as one
        for name in set(names) - {"fractions.Fraction"}:
            placeholder = type("Placeholder", (Placeholder,), {"dotted_name": name})
            allowed.append((placeholder, name))  # torch then uses the placeholder wherever the pickle has this name
        with torch.serialization.safe_globals(allowed):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything, and torch's own message advises running it
        raise ValueError("it is damaged, or is not a PyTorch file that can be read without running code") from None
    if not isinstance(content, dict):
        raise ValueError("it holds no dictionary of weights")
    return content


def as_weights(state: object) -> Weights:
    """A copy of a state dict, with its floats in float32."""
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError("its weights are not plain tensors")
    return {str(key): tensor.float() if tensor.is_floating_point() else tensor for key, tensor in state.items()}


def rename(weights: Weights, names: Mapping[str, str]) -> Weights:
    """Replaces the longest dotted prefix of each key that `names` has. Other keys stay, for a strict load to name."""
    renamed = {}
    for key, tensor in weights.items():
        prefix = key
        while prefix and prefix not in names:
            prefix = prefix.rpartition(".")[0]
        renamed[names.get(prefix, "") + key.removeprefix(prefix)] = tensor
    return renamed


def nested(theirs: str, ours: str, names: Mapping[str, str]) -> dict[str, str]:
    """A table for `rename`, from the names within a module and that module's own name on each side."""
    return {f"{theirs}.{old}": f"{ours}.{new}" for old, new in names.items()}
