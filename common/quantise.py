"""Constraints on weights: the SVD penalty, quantisation-aware training, and the packed form of quantised weights."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 8  # weights that share a bit width, so a group of b bits packs into b bytes
MIN_BITS, FIRST_BITS, MAX_BITS = 2, 8, 15
MEGABYTE = 2**20
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
Method = Literal["lowrank", "power", "exact"]


def sketched_direction(matrix: Tensor, bf16: bool) -> Tensor:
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


def top_singular_value(matrix: Tensor, method: Method, bf16: bool = False) -> Tensor:
    """Finds the top singular vectors without a graph; through them the value has its exact gradient."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.detach().T if tall else matrix.detach()
    if method == "power":
        left = torch.randn(len(wide), device=wide.device)
        for _ in range(30):
            left = wide @ F.normalize(left @ wide, dim=0)
    elif method == "lowrank":
        left = sketched_direction(wide, bf16)
    else:
        left = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -1]  # several times as fast as an SVD
    left = F.normalize(left, dim=0)
    right = F.normalize(left @ wide, dim=0)
    return right @ matrix @ left if tall else left @ matrix @ right  # so the gradient has the weight's layout


def svd_penalty(model: nn.Module, method: Method, min_mb: float, convolutions_only: bool, bf16: bool = False) -> Tensor:
    """The sum of the squared top singular values of the large weights, each flattened to a matrix."""
    total = torch.zeros((), device=next(model.parameters()).device)
    for module in model.modules():
        if isinstance(module, CONVOLUTIONS) or not convolutions_only:
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and 4 * weight.numel() >= min_mb * MEGABYTE:
                    total = total + top_singular_value(weight.flatten(1), method, bf16) ** 2
    return total


def grouped(weight: Tensor) -> Tensor:
    return F.pad(weight.flatten(), (0, -weight.numel() % GROUP)).view(-1, GROUP)


def ungrouped(groups: Tensor, shape: torch.Size) -> Tensor:
    return groups.flatten()[: shape.numel()].view(shape)


def encode(weight: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Whole-number codes, (groups, GROUP), on even levels over the tensor's range; and that range."""
    low, high = weight.aminmax()
    codes = ((grouped(weight) - low) / (high - low).clamp(min=1e-30)).clamp(0, 1) * (2.0 ** bits[:, None] - 1)
    return codes.round(), torch.stack([low, high])


def decode(codes: Tensor, span: Tensor, bits: Tensor, shape: torch.Size) -> Tensor:
    return ungrouped(torch.lerp(span[0], span[1], codes / (2.0 ** bits[:, None] - 1)), shape)


def pack(name: str, weight: Tensor, bits: Tensor) -> dict[str, Tensor]:
    """Byte j of a group holds bit j of its eight codes. The bit widths go two to a byte."""
    codes, span = encode(weight.cpu(), bits)
    codes, places = codes.to(torch.int16), torch.arange(GROUP, dtype=torch.int16)
    planes = torch.stack([(((codes >> j) & 1) << places).sum(1).byte() for j in range(MAX_BITS)], 1)
    widths = F.pad(bits.byte(), (0, len(bits) % 2))
    return {
        f"{name}:codes": planes[torch.arange(MAX_BITS) < bits[:, None]],
        f"{name}:bits": widths[0::2] | widths[1::2] << 4,
        f"{name}:range": span,
        f"{name}:shape": torch.tensor(weight.shape),
    }


def unpack(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Restores the packed tensors of a weights file, and passes the others through."""
    weights = {name: tensor for name, tensor in tensors.items() if ":" not in name}
    for name in (key.removesuffix(":codes") for key in tensors if key.endswith(":codes")):
        shape, widths = torch.Size(tensors[f"{name}:shape"].tolist()), tensors[f"{name}:bits"]
        bits = torch.stack([widths & 15, widths >> 4], 1).flatten()[: math.ceil(shape.numel() / GROUP)]
        planes = torch.zeros(len(bits), MAX_BITS, dtype=torch.int16)
        planes[torch.arange(MAX_BITS) < bits[:, None]] = tensors[f"{name}:codes"].to(torch.int16)
        codes = torch.zeros(len(bits), GROUP, dtype=torch.int16)
        for j in range(MAX_BITS):
            codes |= ((planes[:, j, None] >> torch.arange(GROUP, dtype=torch.int16)) & 1) << j
        weights[name] = decode(codes.float(), tensors[f"{name}:range"], bits.float(), shape)
    return weights


class Quantiser(nn.Module):
    """Runs a network with its large weights disturbed as quantisation will disturb them.

    With `bits`, they are rounded and gradients pass straight through. With 0 it is DiffQ (Défossez, Adi and
    Synnaeve, 2021): each group learns its own width, and Gaussian noise stands in for the rounding.
    """

    def __init__(self, network: nn.Module, bits: int, min_mb: float) -> None:
        super().__init__()
        self.network, self.fixed_bits = network, bits
        self.large = {name: p for name, p in network.named_parameters() if 4 * p.numel() > min_mb * MEGABYTE}
        first = math.log((FIRST_BITS - MIN_BITS) / (MAX_BITS - FIRST_BITS))
        sizes = [] if bits else [len(grouped(weight)) for weight in self.large.values()]
        self.logits = nn.ParameterList(torch.full((size,), first) for size in sizes)

    def bits(self) -> dict[str, Tensor]:
        if self.fixed_bits:
            return {
                name: p.new_full((math.ceil(p.numel() / GROUP),), self.fixed_bits) for name, p in self.large.items()
            }
        widths = (MIN_BITS + (MAX_BITS - MIN_BITS) * logits.sigmoid() for logits in self.logits)
        return dict(zip(self.large, widths, strict=True))

    def megabytes(self) -> Tensor:
        """The size of the packed weights, differentiable in the bit widths."""
        plain = sum(4 * p.numel() for name, p in self.network.named_parameters() if name not in self.large)
        return (plain + torch.stack([(bits + 0.5).sum() for bits in self.bits().values()]).sum()) / MEGABYTE

    @torch.no_grad()
    def rounded(self) -> dict[str, Tensor]:
        widths = {name: bits.round() for name, bits in self.bits().items()}
        return {name: decode(*encode(p, widths[name]), widths[name], p.shape) for name, p in self.large.items()}

    def disturbed(self) -> dict[str, Tensor]:
        if self.fixed_bits:
            return {name: self.large[name] + (p - self.large[name].detach()) for name, p in self.rounded().items()}
        noisy = {}
        for (name, weight), bits in zip(self.large.items(), self.bits().values(), strict=True):
            deviation = (weight.max() - weight.min()).detach() / (2 * (2 ** bits[:, None] - 1))
            noisy[name] = weight + ungrouped(deviation * torch.randn_like(grouped(weight)), weight.shape)
        return noisy

    def forward(self, *inputs: Any) -> Any:
        return torch.func.functional_call(self.network, self.disturbed(), inputs)

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        tensors = self.network.state_dict()
        for name, bits in self.bits().items():
            tensors |= pack(name, tensors.pop(name), bits.round().cpu())
        return tensors
