"""Quantisation-aware training: DiffQ, or a fixed bit width."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from common.packing import GROUP, MAX_BITS, dequantise, from_groups, pack, quantise, to_groups
from tasks.separate.svd import MEGABYTE

MIN_BITS = 2
INITIAL_BITS = 8


class Quantiser(nn.Module):
    """Runs a network with its large weights disturbed as quantisation will disturb them.

    With `bits`, they are rounded and gradients pass straight through. With 0 it is DiffQ (Défossez, Adi and
    Synnaeve, 2021): each group learns its own width, and Gaussian noise stands in for the rounding.
    """

    def __init__(self, network: nn.Module, bits: int, min_mb: float) -> None:
        super().__init__()
        self.network, self.fixed_bits = network, bits
        self.large = {name: p for name, p in network.named_parameters() if 4 * p.numel() > min_mb * MEGABYTE}
        first = math.log((INITIAL_BITS - MIN_BITS) / (MAX_BITS - INITIAL_BITS))
        sizes = [] if bits else [len(to_groups(weight)) for weight in self.large.values()]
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
        return {name: dequantise(*quantise(p, widths[name]), widths[name], p.shape) for name, p in self.large.items()}

    def disturbed(self) -> dict[str, Tensor]:
        if self.fixed_bits:
            return {name: self.large[name] + (p - self.large[name].detach()) for name, p in self.rounded().items()}
        noisy = {}
        for (name, weight), bits in zip(self.large.items(), self.bits().values(), strict=True):
            deviation = (weight.max() - weight.min()).detach() / (2 * (2 ** bits[:, None] - 1))
            noisy[name] = weight + from_groups(deviation * torch.randn_like(to_groups(weight)), weight.shape)
        return noisy

    def forward(self, *inputs: Any) -> Any:
        return torch.func.functional_call(self.network, self.disturbed(), inputs)

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        tensors = self.network.state_dict()
        for name, bits in self.bits().items():
            tensors |= pack(name, tensors.pop(name), bits.round().cpu())
        return tensors
