"""Moving averages of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


@contextmanager
def swapped(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, the model has these weights in place of its own of the same names."""
    own = model.state_dict()
    kept = {name: own[name].clone() for name in weights}
    for name, tensor in weights.items():
        own[name].copy_(tensor)
    try:
        yield
    finally:
        for name, tensor in kept.items():
            own[name].copy_(tensor)


class Average:
    """An exponential average, normalised so that it owes nothing to the initial weights."""

    def __init__(self, model: nn.Module, decay: float, every: int = 1, device: str | None = None) -> None:
        self.model, self.decay, self.every, self.count = model, decay, every, 0.0
        floats = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
        self.weights = {name: tensor.to(device or tensor.device, copy=True) for name, tensor in floats.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % self.every == 0:
            self.count = self.decay * self.count + 1
            current = self.model.state_dict()
            latest = [current[name].to(average.device) for name, average in self.weights.items()]
            get_ema_multi_avg_fn(1 - 1 / self.count)(list(self.weights.values()), latest, 0)  # all tensors at once

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, average in self.weights.items():
            average.copy_(state["weights"][name])
