"""Uniform quantisation with a bit width for each group of eight weights. `common.checkpoint.unpack` has the format."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoint import GROUP, MAX_BITS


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
        f"{name}:codes": torch.stack(planes, 1)[torch.arange(MAX_BITS) < bits[:, None]],
        f"{name}:bits": widths[0::2] | (widths[1::2] << 4),
        f"{name}:range": span,
        f"{name}:shape": torch.tensor(weight.shape),
    }
