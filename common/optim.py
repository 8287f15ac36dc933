"""The optimisers that --optimizer chooses from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .flags import TrainArgs
from .launch import has_bf16

SMALLEST_MATRIX = 16


def orthogonalise(matrices: Tensor) -> Tensor:
    """Drives the singular values of each matrix in (N, rows, columns) close to one, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT.contiguous()).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if has_bf16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for matrices, and AdamW for everything else and for groups with `plain` set.

    torch.optim.Muon takes neither stacks of matrices nor the other parameters. Updates have AdamW's size.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # equal shapes share one batched iteration
            for p in [] if group.get("plain") else group["params"]:
                if p.grad is not None and p.ndim in (2, 3) and min(p.shape[-2:]) >= SMALLEST_MATRIX:
                    alike[p.shape].append(p)
            for shape, params in alike.items():
                updates = orthogonalise(torch.stack([self.look_ahead(p, group) for p in params]).flatten(0, -3))
                for p, update in zip(params, updates.reshape(-1, *shape), strict=True):
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.add_(update, alpha=-group["lr"] * 0.2 * max(shape[-2:]) ** 0.5)
                    p.grad = None  # so that AdamW passes over it
        super().step()

    def look_ahead(self, p: Any, group: dict[str, Any]) -> Tensor:
        """Nesterov momentum."""
        if not self.state[p]:
            self.state[p].update(step=torch.zeros(()), momentum=torch.zeros_like(p))  # AdamW's loader wants a step
        beta = group["betas"][0]
        return p.grad.lerp(self.state[p]["momentum"].lerp_(p.grad, 1 - beta), beta)


def make_optimizer(args: TrainArgs, *groups: dict[str, Any]) -> torch.optim.Optimizer:
    """One optimiser, with a parameter group for each network. Their states are as separate as with two.

    Two optimisers would share fp16's one loss scaler, which then unscales some gradients twice.
    """
    settings: dict[str, Any] = {"lr": args.learning_rate, "betas": args.betas, "weight_decay": args.weight_decay}
    if args.optimizer == "muon":
        return Muon(groups, **settings, foreach=True)
    return (torch.optim.Adam if args.optimizer == "adam" else torch.optim.AdamW)(groups, **settings, fused=True)


@contextmanager
def using_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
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


class EMA:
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
