"""Demucs' SVD penalty on the top singular value of each large weight."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEGABYTE = 2**20
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
SvdMethod = Literal["lowrank", "power", "exact"]


def randomised_singular_vector(matrix: Tensor, bf16: bool) -> Tensor:
    """The top left singular vector within a random subspace, as torch.svd_lowrank finds it with q=100 and niter=4.

    Squaring takes the place of its last SVD, for which a GPU would have to be waited for. `bf16` applies to the
    large products: an error in the direction reaches the singular value only as its square.
    """
    rough = matrix.bfloat16() if bf16 else matrix
    sketch = rough @ torch.randn(matrix.shape[1], min(100, *matrix.shape), device=matrix.device).to(rough.dtype)
    for _ in range(4):
        sketch = rough @ F.normalize(rough.T @ sketch, dim=0)
    basis = torch.linalg.qr(sketch.to(matrix.dtype)).Q
    within = (basis.T.to(rough.dtype) @ rough).to(matrix.dtype)
    gram = within @ within.T
    for _ in range(12):
        gram = F.normalize(gram, dim=(0, 1), eps=1e-30)  # type: ignore[arg-type]
        gram = gram @ gram
    return basis @ gram @ torch.randn(len(gram), device=matrix.device)


def top_singular_value(matrix: Tensor, method: SvdMethod, bf16: bool = False) -> Tensor:
    """Finds the top singular vectors without a graph; through them the value has its exact gradient."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.detach().T if tall else matrix.detach()
    if method == "power":
        left = torch.randn(len(wide), device=wide.device)
        for _ in range(30):
            left = wide @ F.normalize(left @ wide, dim=0)
    elif method == "lowrank":
        left = randomised_singular_vector(wide, bf16)
    else:
        left = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -1]  # several times as fast as an SVD
    left = F.normalize(left, dim=0)
    right = F.normalize(left @ wide, dim=0)
    return right @ matrix @ left if tall else left @ matrix @ right  # so the gradient has the weight's layout


def svd_penalty(
    model: nn.Module, method: SvdMethod, min_mb: float, convolutions_only: bool, bf16: bool = False
) -> Tensor:
    """The sum of the squared top singular values of the large weights, each flattened to a matrix."""
    total = torch.zeros((), device=next(model.parameters()).device)
    for module in model.modules():
        if isinstance(module, CONVOLUTIONS) or not convolutions_only:
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and 4 * weight.numel() >= min_mb * MEGABYTE:
                    total = total + top_singular_value(weight.flatten(1), method, bf16) ** 2
    return total
