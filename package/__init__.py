"""`load` gives an audio model as a function, and the `fivefold` command runs the scripts that train and score one.

denoise = fivefold.load("pretrained/enhance")
fivefold.save("clean.mp3", *denoise("noisy.m4a"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import UserError, load, open_audio, save

__all__ = ["UserError", "load", "open_audio", "save"]


def __getattr__(name: str) -> Any:
    """Imports the API on first use, since `fivefold --help` need not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".api", __name__), name)
