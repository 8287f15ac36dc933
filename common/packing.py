"""Uniform quantisation of weights with a bit width for each group of eight, and their packed form in a weights file.

A packed tensor NAME is stored as four tensors, for G groups:

    NAME:codes   uint8, one byte per bit of each group's width. Byte j of a group holds bit j of its eight codes
    NAME:bits    uint8, the G bit widths, two to a byte with the first in the low four bits
    NAME:range   the minimum and the maximum weight
    NAME:shape   the original shape
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 8  # weights that share a bit width, so a group of b bits packs into b bytes
MAX_BITS = 15  # the largest bit width, since a width is stored in four bits


def to_groups(weight: Tensor) -> Tensor:
    """Flattens a tensor into (G, GROUP), zero-padding the last group."""
    padding = -weight.numel() % GROUP
    return F.pad(weight.flatten(), (0, padding)).view(-1, GROUP)


def from_groups(groups: Tensor, shape: torch.Size) -> Tensor:
    """Reshapes (G, GROUP) back to `shape`, dropping the padding."""
    return groups.flatten()[: shape.numel()].view(shape)


def quantise(weight: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each group to 2**bits evenly spaced levels between the tensor's minimum and maximum. `bits` is (G,).

    Returns the codes as whole-numbered floats, (G, GROUP), and the minimum and maximum, (2,).
    """
    low, high = weight.aminmax()
    normalised = (to_groups(weight) - low) / (high - low).clamp(min=1e-30)
    max_code = 2.0 ** bits[:, None] - 1
    codes = (normalised.clamp(0, 1) * max_code).round()
    return codes, torch.stack([low, high])


def dequantise(codes: Tensor, span: Tensor, bits: Tensor, shape: torch.Size) -> Tensor:
    """Turns the codes (G, GROUP) and the range (2,) from `quantise` back into weights of this shape."""
    max_code = 2.0 ** bits[:, None] - 1
    return from_groups(torch.lerp(span[0], span[1], codes / max_code), shape)


def _stored_planes(bits: Tensor) -> Tensor:
    """A (G, MAX_BITS) mask of the bit planes that lie within each group's width."""
    return torch.arange(MAX_BITS) < bits[:, None]


def pack(name: str, weight: Tensor, bits: Tensor) -> dict[str, Tensor]:
    """Quantises a tensor at the bit widths (G,), and returns the four tensors that stand for it in a weights file."""
    codes, span = quantise(weight.cpu(), bits)
    codes = codes.to(torch.int16)
    positions = torch.arange(GROUP, dtype=torch.int16)
    planes = []
    for bit in range(MAX_BITS):
        code_bits = (codes >> bit) & 1  # (G, GROUP)
        planes.append((code_bits << positions).sum(1).byte())  # (G,)
    widths = F.pad(bits.byte(), (0, len(bits) % 2))  # to an even count
    return {
        f"{name}:codes": torch.stack(planes, 1)[_stored_planes(bits)],
        f"{name}:bits": widths[0::2] | (widths[1::2] << 4),
        f"{name}:range": span,
        f"{name}:shape": torch.tensor(weight.shape),
    }


def _unpack_tensor(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Restores one tensor from the four that `pack` made of it."""
    shape = torch.Size(tensors[f"{name}:shape"].tolist())
    groups = math.ceil(shape.numel() / GROUP)
    width_pairs = tensors[f"{name}:bits"]
    bits = torch.stack([width_pairs & 15, width_pairs >> 4], 1).flatten()[:groups]

    planes = torch.zeros(len(bits), MAX_BITS, dtype=torch.int16)
    planes[_stored_planes(bits)] = tensors[f"{name}:codes"].to(torch.int16)
    positions = torch.arange(GROUP, dtype=torch.int16)
    codes = torch.zeros(len(bits), GROUP, dtype=torch.int16)
    for bit in range(MAX_BITS):
        code_bits = (planes[:, bit, None] >> positions) & 1  # (G, GROUP)
        codes |= code_bits << bit
    return dequantise(codes.float(), tensors[f"{name}:range"], bits.float(), shape)


def unpack(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Restores the packed tensors of a weights file, and passes the others through."""
    weights = {name: tensor for name, tensor in tensors.items() if ":" not in name}
    for key in tensors:
        if key.endswith(":codes"):
            name = key.removesuffix(":codes")
            weights[name] = _unpack_tensor(name, tensors)
    return weights
