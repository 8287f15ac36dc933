"""The optimisers that --optimizer chooses from, and the exponential moving average (EMA) of a model's weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .args import TrainArgs
from .launch import has_bf16

SMALLEST_MATRIX = 16  # Muon leaves matrices with fewer rows or columns than this to AdamW


def orthogonalise(matrices: Tensor) -> Tensor:
    """Drives the singular values of each matrix in (N, rows, columns) close to one, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # the transpose has the smaller Gram matrix
        return orthogonalise(matrices.mT.contiguous()).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if has_bf16(x.device):
        x = x.bfloat16()
    a, b, c = 3.4445, -4.775, 2.0315  # the coefficients of Muon's quintic polynomial
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a * x + polynomial @ x
    return x


class Muon(torch.optim.AdamW):
    """Muon (orthogonalised momentum) for matrices, and AdamW for all other parameters.

    A parameter group with `"plain": True` uses AdamW throughout. Muon's updates are scaled to the RMS of AdamW's, so
    one learning rate serves both. torch.optim.Muon takes neither stacks of matrices nor the other parameters.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not group.get("plain"):
                self._update_matrices(group)
        super().step()

    def _update_matrices(self, group: dict[str, Any]) -> None:
        """Applies Muon to a group's matrices and stacks of matrices, and clears their gradients so AdamW skips them."""
        by_shape = defaultdict(list)  # parameters of equal shape share one batched Newton-Schulz iteration
        for param in group["params"]:
            is_matrix = param.ndim in (2, 3) and min(param.shape[-2:]) >= SMALLEST_MATRIX
            if is_matrix and param.grad is not None:
                by_shape[param.shape].append(param)

        lr = group["lr"]
        for shape, params in by_shape.items():
            momenta = torch.stack([self._nesterov_momentum(param, group) for param in params])
            updates = orthogonalise(momenta.flatten(0, -3)).reshape(-1, *shape)
            step_size = lr * 0.2 * max(shape[-2:]) ** 0.5  # gives the update an RMS of 0.2 * lr, about AdamW's
            for param, update in zip(params, updates, strict=True):
                param.mul_(1 - lr * group["weight_decay"])
                param.add_(update, alpha=-step_size)
                param.grad = None

    def _nesterov_momentum(self, param: Tensor, group: dict[str, Any]) -> Tensor:
        """Updates a parameter's momentum buffer, and returns its gradient with Nesterov momentum."""
        assert param.grad is not None
        state = self.state[param]
        if not state:
            state["step"] = torch.zeros(())  # unused, but AdamW needs it to load a state dict
            state["momentum"] = torch.zeros_like(param)
        beta = group["betas"][0]
        state["momentum"].lerp_(param.grad, 1 - beta)
        return param.grad.lerp(state["momentum"], beta)


def make_optimizer(args: TrainArgs, *groups: dict[str, Any]) -> torch.optim.Optimizer:
    """Builds the optimiser that --optimizer names, with a parameter group for each network.

    A generator and a discriminator share it, and their states stay as separate as with one optimiser each. Two
    optimisers would share fp16's one loss scaler, which then unscales some gradients twice.
    """
    settings: dict[str, Any] = {"lr": args.learning_rate, "betas": args.betas, "weight_decay": args.weight_decay}
    if args.optimizer == "muon":
        return Muon(groups, **settings, foreach=True)
    if args.optimizer == "adam":
        return torch.optim.Adam(groups, **settings, fused=True)
    return torch.optim.AdamW(groups, **settings, fused=True)


@contextmanager
def using_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Copies some or all of a state dict, such as an EMA, into the model, and restores the originals afterwards."""
    state = model.state_dict()  # shares its memory with the model
    originals = {name: state[name].clone() for name in weights}
    for name, tensor in weights.items():
        state[name].copy_(tensor)
    try:
        yield
    finally:
        state = model.state_dict()  # cuDNN may have moved an RNN's weights meanwhile
        for name, tensor in originals.items():
            state[name].copy_(tensor)


class EMA:
    """An exponential moving average of a model's floating-point parameters and buffers.

    It is bias-corrected, so the initial weights have no part in it. It is updated once in `every` steps, with `decay`
    applied per update, and is stored on `device`, which defaults to the model's.
    """

    def __init__(self, model: nn.Module, decay: float, every: int = 1, device: str | None = None) -> None:
        self.model = model
        self.decay = decay
        self.every = every
        self.count = 0.0  # decayed number of updates so far, which tends to 1 / (1 - decay)
        self.weights: dict[str, Tensor] = {}
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                self.weights[name] = tensor.to(device or tensor.device, copy=True)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Moves the average towards the model's weights, if `step` is a multiple of `every`."""
        if step % self.every != 0:
            return
        self.count = self.decay * self.count + 1
        corrected_decay = 1 - 1 / self.count
        state = self.model.state_dict()
        latest = [state[name].to(average.device) for name, average in self.weights.items()]
        update_all = get_ema_multi_avg_fn(corrected_decay)  # one call for all tensors
        update_all(list(self.weights.values()), latest, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, average in self.weights.items():
            average.copy_(state["weights"][name])
