"""Constraints on weights: the SVD penalty, quantisation-aware training, and the packed form of quantised weights."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 8  # weights that share a bit width, so a group of b bits packs into b bytes
MAX_BITS = 15


def to_groups(weight: Tensor) -> Tensor:
    return F.pad(weight.flatten(), (0, -weight.numel() % GROUP)).view(-1, GROUP)


def from_groups(groups: Tensor, shape: torch.Size) -> Tensor:
    return groups.flatten()[: shape.numel()].view(shape)


def quantise(weight: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Whole-number codes, (groups, GROUP), on even levels over the tensor's range; and that range."""
    low, high = weight.aminmax()
    codes = ((to_groups(weight) - low) / (high - low).clamp(min=1e-30)).clamp(0, 1) * (2.0 ** bits[:, None] - 1)
    return codes.round(), torch.stack([low, high])


def dequantise(codes: Tensor, span: Tensor, bits: Tensor, shape: torch.Size) -> Tensor:
    return from_groups(torch.lerp(span[0], span[1], codes / (2.0 ** bits[:, None] - 1)), shape)


def pack(name: str, weight: Tensor, bits: Tensor) -> dict[str, Tensor]:
    """Byte j of a group holds bit j of its eight codes. The bit widths go two to a byte."""
    codes, span = quantise(weight.cpu(), bits)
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
        weights[name] = dequantise(codes.float(), tensors[f"{name}:range"], bits.float(), shape)
    return weights
