"""Quantisation-aware training: DiffQ, or a fixed bit width. `common.checkpoint.unpack` reads what it packs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import GROUP, MAX_BITS

MEGABYTE = 2**20  # in bytes
MIN_BITS = 2  # smallest bit width that DiffQ can learn
INITIAL_BITS = 8  # bit width at which DiffQ starts every group of weights


class Quantiser(nn.Module):
    """Wraps a network, and runs it with simulated quantisation of each weight tensor larger than `min_mb`.

    With `bits` above 0, weights are rounded to that width, and gradients use the straight-through estimator.
    With 0 it is DiffQ (Défossez, Adi and Synnaeve, 2021): each group of `GROUP` weights learns its own bit width, and
    Gaussian pseudo-quantisation noise stands in for the rounding.
    """

    def __init__(self, network: nn.Module, bits: int, min_mb: float) -> None:
        super().__init__()
        self.network = network
        self.fixed_bits = bits
        # The weights to quantise, by name.
        self.large = {name: weight for name, weight in network.named_parameters() if weight.nbytes > min_mb * MEGABYTE}

        # DiffQ's parameters: for each of those weights, a logit per group, which sets the group's bit width.
        self.logits = nn.ParameterList()
        if not bits:
            initial_logit = math.log((INITIAL_BITS - MIN_BITS) / (MAX_BITS - INITIAL_BITS))
            for weight in self.large.values():
                self.logits.append(torch.full((len(_to_groups(weight)),), initial_logit))

    def forward(self, *inputs: Any) -> Any:
        """Calls the network with the weights of `disturbed` in place of its own."""
        return torch.func.functional_call(self.network, self.disturbed(), inputs)

    def bits(self) -> dict[str, Tensor]:
        """The bit widths (groups,) of each quantised weight. DiffQ's are fractional and differentiable."""
        if self.fixed_bits:
            return {
                name: torch.full_like(_to_groups(weight)[:, 0], self.fixed_bits) for name, weight in self.large.items()
            }
        return {
            name: MIN_BITS + (MAX_BITS - MIN_BITS) * logits.sigmoid()
            for name, logits in zip(self.large, self.logits, strict=True)
        }

    def megabytes(self) -> Tensor:
        """The size of the network once packed, differentiable in the bit widths: DiffQ's model size penalty."""
        unquantised_bytes = sum(
            weight.nbytes for name, weight in self.network.named_parameters() if name not in self.large
        )
        # A group of eight weights at b bits takes b bytes, and half a byte to store b.
        quantised_bytes = torch.stack([(bits + 0.5).sum() for bits in self.bits().values()]).sum()
        return (unquantised_bytes + quantised_bytes) / MEGABYTE

    def disturbed(self) -> dict[str, Tensor]:
        """The quantised weights as training sees them: with a differentiable simulation of the quantisation error."""
        weights = {}
        if self.fixed_bits:
            for name, rounded in self.rounded().items():
                weight = self.large[name]
                weights[name] = weight + (rounded - weight.detach())  # the straight-through estimator
            return weights

        for name, bits in self.bits().items():
            weight = self.large[name]
            value_range = (weight.max() - weight.min()).detach()
            steps = 2 ** bits[:, None] - 1  # (groups, 1)
            noise_std = value_range / (2 * steps)  # half of a quantisation step
            noise = noise_std * torch.randn_like(_to_groups(weight))  # (groups, GROUP)
            weights[name] = weight + _from_groups(noise, weight.shape)
        return weights

    @torch.no_grad()
    def rounded(self) -> dict[str, Tensor]:
        """The quantised weights as they will be after packing and unpacking."""
        weights = {}
        for name, bits in self.bits().items():
            weight = self.large[name]
            codes, (low, high) = _quantise(weight, bits.round())
            max_code = 2.0 ** bits.round()[:, None] - 1
            weights[name] = _from_groups(torch.lerp(low, high, codes / max_code), weight.shape)
        return weights

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        """The network's state dict, with each quantised weight replaced by its bit-packed tensors."""
        tensors = self.network.state_dict()
        for name, bits in self.bits().items():
            weight = tensors.pop(name)
            tensors |= _pack(name, weight, bits.round().cpu())
        return tensors


def _to_groups(weight: Tensor) -> Tensor:
    """Flattens a tensor into (G, GROUP), zero-padding the last group."""
    padding = -weight.numel() % GROUP
    return F.pad(weight.flatten(), (0, padding)).view(-1, GROUP)


def _from_groups(groups: Tensor, shape: torch.Size) -> Tensor:
    """Reshapes (G, GROUP) back to `shape`, dropping the padding."""
    return groups.flatten()[: shape.numel()].view(shape)


def _quantise(weight: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each group to 2**bits evenly spaced levels between the tensor's minimum and maximum. `bits` is (G,).

    Returns the codes as whole-numbered floats, (G, GROUP), and the minimum and maximum, (2,).
    """
    low, high = weight.aminmax()
    normalised = (_to_groups(weight) - low) / (high - low).clamp(min=1e-30)
    max_code = 2.0 ** bits[:, None] - 1
    codes = (normalised.clamp(0, 1) * max_code).round()
    return codes, torch.stack([low, high])


def _pack(name: str, weight: Tensor, bits: Tensor) -> dict[str, Tensor]:
    """Quantises a tensor at the bit widths (G,), and returns the four tensors that stand for it in a weights file.

    A group of b bits is stored as b bytes, of which byte i holds bit i of its eight codes. Two widths share a byte.
    """
    codes, span = _quantise(weight.cpu(), bits)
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
