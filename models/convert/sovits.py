"""so-vits-svc's checkpoints, which do not load. This says what such a file is, and why."""

from typing import Any

_REMEDY = "Train a voice with train_svc.py instead; docs/svc.md has the details"


def refuse(content: dict[Any, Any]) -> None:
    """Raises ValueError if `content` was saved by so-vits-svc."""
    state = content.get("model", content)
    if not isinstance(state, dict):
        return
    if "dec_harm.postnet.weight" in state:
        raise ValueError(
            "it is a so-vits-svc 4.0-v2 generator, which would sound wrong here: this project's decoder pads, draws "
            f"its noise and interpolates pitch differently, and reads other content features. {_REMEDY}"
        )
    if any(str(key).startswith("discriminators.") for key in state):
        raise ValueError(f"it holds the discriminators of so-vits-svc or another VITS, and no voice. {_REMEDY}")
    if {"model", "iteration", "learning_rate"} <= content.keys():
        raise ValueError(
            "it was saved by so-vits-svc 4.0 or 4.1, or another VITS. "
            f"That is a different network from the 4.0-v2 that is built here. {_REMEDY}"
        )
