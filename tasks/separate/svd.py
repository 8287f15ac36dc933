"""The SVD penalty of Hybrid Demucs, which regularises the top singular value of each large weight."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEGABYTE = 2**20  # in bytes
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, *_TRANSPOSED_CONVOLUTIONS)
# Ways to find the top singular vector: randomised SVD, power iteration, or a full eigendecomposition.
SvdMethod = Literal["lowrank", "power", "exact"]


def svd_penalty(
    model: nn.Module, method: SvdMethod, min_mb: float, convolutions_only: bool, bf16: bool = False
) -> Tensor:
    """The sum of the squared top singular values of the weights of at least `min_mb`.

    Each is flattened to a matrix with a row for each output channel.
    """
    total = torch.zeros((), device=next(model.parameters()).device)
    for module in model.modules():
        if convolutions_only and not isinstance(module, CONVOLUTIONS):
            continue
        for weight in module.parameters(recurse=False):
            fp32_bytes = 4 * weight.numel()
            if weight.ndim > 1 and fp32_bytes >= min_mb * MEGABYTE:
                outputs_first = weight.transpose(0, 1) if isinstance(module, _TRANSPOSED_CONVOLUTIONS) else weight
                total = total + top_singular_value(outputs_first.flatten(1), method, bf16) ** 2
    return total


def top_singular_value(matrix: Tensor, method: SvdMethod, bf16: bool = False) -> Tensor:
    """The spectral norm of a matrix, as a differentiable scalar.

    The top singular vectors u and v are found without autograd. The value is then u @ matrix @ v, whose gradient with
    u and v held constant is the exact one.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.detach().T if is_tall else matrix.detach()  # the left singular vector is then the shorter one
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

    # The vectors are swapped rather than the matrix transposed, so that the gradient has the weight's memory layout.
    if is_tall:
        return right @ matrix @ left
    return left @ matrix @ right


def randomised_singular_vector(matrix: Tensor, bf16: bool) -> Tensor:
    """The top left singular vector (rows,), not normalised, as torch.svd_lowrank finds it with q=100 and niter=4.

    `bf16` applies to the large products only. That is safe, because an error in the vector's direction reaches the
    singular value only as its square.
    """
    working = matrix.bfloat16() if bf16 else matrix

    # Subspace iteration from a random start gives a basis that nearly contains the top singular vectors.
    rank = min(100, *matrix.shape)
    sketch = working @ torch.randn(matrix.shape[1], rank, device=matrix.device).to(working.dtype)
    for _ in range(4):
        sketch = working @ F.normalize(working.T @ sketch, dim=0)
    basis = torch.linalg.qr(sketch.to(matrix.dtype)).Q  # (rows, rank)
    projected = (basis.T.to(working.dtype) @ working).to(matrix.dtype)  # (rank, columns)

    # Repeated squaring leaves only the Gram matrix's top eigenvector. It takes the place of svd_lowrank's final SVD,
    # which would make the host wait for a GPU.
    gram = projected @ projected.T  # (rank, rank)
    for _ in range(12):
        gram = F.normalize(gram, dim=(0, 1), eps=1e-30)  # type: ignore[arg-type]
        gram = gram @ gram
    return basis @ gram @ torch.randn(len(gram), device=matrix.device)
