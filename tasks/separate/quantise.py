"""Quantisation-aware training: DiffQ, or a fixed bit width. packing.py defines how the result is stored."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint import GROUP, MAX_BITS
from tasks.separate.packing import dequantise, from_groups, pack, quantise, to_groups
from tasks.separate.svd import MEGABYTE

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
        self.large = {
            name: weight for name, weight in network.named_parameters() if _fp32_bytes(weight) > min_mb * MEGABYTE
        }

        # DiffQ's parameters: for each of those weights, a logit per group, which sets the group's bit width.
        self.logits = nn.ParameterList()
        if not bits:
            initial_logit = math.log((INITIAL_BITS - MIN_BITS) / (MAX_BITS - INITIAL_BITS))
            for weight in self.large.values():
                self.logits.append(torch.full((_count_groups(weight),), initial_logit))

    def forward(self, *inputs: Any) -> Any:
        """Calls the network with the weights of `disturbed` in place of its own."""
        return torch.func.functional_call(self.network, self.disturbed(), inputs)

    def bits(self) -> dict[str, Tensor]:
        """The bit widths (groups,) of each quantised weight. DiffQ's are fractional and differentiable."""
        if self.fixed_bits:
            return {
                name: weight.new_full((_count_groups(weight),), self.fixed_bits) for name, weight in self.large.items()
            }
        return {
            name: MIN_BITS + (MAX_BITS - MIN_BITS) * logits.sigmoid()
            for name, logits in zip(self.large, self.logits, strict=True)
        }

    def megabytes(self) -> Tensor:
        """The size of the network once packed, differentiable in the bit widths: DiffQ's model size penalty."""
        unquantised_bytes = sum(
            _fp32_bytes(weight) for name, weight in self.network.named_parameters() if name not in self.large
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
            noise = noise_std * torch.randn_like(to_groups(weight))  # (groups, GROUP)
            weights[name] = weight + from_groups(noise, weight.shape)
        return weights

    @torch.no_grad()
    def rounded(self) -> dict[str, Tensor]:
        """The quantised weights as they will be after packing and unpacking."""
        weights = {}
        for name, bits in self.bits().items():
            weight = self.large[name]
            whole_bits = bits.round()
            codes, value_range = quantise(weight, whole_bits)
            weights[name] = dequantise(codes, value_range, whole_bits, weight.shape)
        return weights

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        """The network's state dict, with each quantised weight replaced by its bit-packed tensors."""
        tensors = self.network.state_dict()
        for name, bits in self.bits().items():
            weight = tensors.pop(name)
            tensors |= pack(name, weight, bits.round().cpu())
        return tensors


def _fp32_bytes(weight: Tensor) -> int:
    return 4 * weight.numel()


def _count_groups(weight: Tensor) -> int:
    return math.ceil(weight.numel() / GROUP)
