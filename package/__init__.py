"""`load` gives an audio model as a function, and the `fivefold` command runs the scripts that train and score one."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from common.errors import UserError

if TYPE_CHECKING:
    from .api import Model

__all__ = ["UserError", "load"]


def load(
    checkpoint: str | PathLike[str],
    device: str | None = None,
    *,
    network_file: str | PathLike[str] | None = None,
    **options: Any,
) -> "Model":
    """Loads a run folder, a model folder, a Hub id, or "pretrained/enhance" or "pretrained/bwe".

    `network_file` is the Python file that defines the network, if that is your own.
    `options` are infer.py's task flags, such as `speaker` or `two_stems`. A call may override them.

        denoise = fivefold.load("pretrained/enhance")
        clean, rate = denoise(noisy, 16000)
    """
    from .api import Model  # imports torch, which `fivefold --help` need not wait for

    return Model(checkpoint, device, network_file, **options)
