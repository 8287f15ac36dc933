"""Loading a checkpoint whose network is one of the project's, or is defined in a file that the user names."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

import models
from common.checkpoint import load_model
from common.errors import as_user_error, require
from tasks.released import resolve_checkpoint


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


def load_checkpoint(checkpoint: str, device: str | None = None, network_file: Path | None = None) -> tuple[Any, str]:
    """The model, ready for inference, and its task. Classes in `network_file` go before the project's own."""
    networks = models.networks()
    if network_file:
        file = network_file.expanduser().resolve()
        require(file.is_file() and file.suffix == ".py", f"--network_file {network_file} is not a Python file")
        networks |= _networks_in(file)
    return load_model(resolve_checkpoint(checkpoint), networks, device)
