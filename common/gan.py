"""Least-squares GAN losses. Verdicts hold, for each discriminator, its feature maps with the scores last."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import require

DiscriminatorOutputs = list[list[Tensor]]


def check_width(width: int) -> None:
    require(width >= 4 and width.bit_count() == 1, "--critic_width is 4, 8, 16, 32 and so on")


def split_real_fake(verdicts: DiscriminatorOutputs) -> tuple[DiscriminatorOutputs, DiscriminatorOutputs]:
    """Splits the verdicts on a batch of real and then generated examples."""
    first, second = ([[x.chunk(2)[half] for x in maps] for maps in verdicts] for half in (0, 1))
    return first, second


def discriminator_loss(on_real: DiscriminatorOutputs, on_fake: DiscriminatorOutputs) -> Tensor:
    pairs = zip(on_real, on_fake, strict=True)
    return torch.stack([(real[-1] - 1).square().mean() + fake[-1].square().mean() for real, fake in pairs]).sum()


def generator_loss(on_fake: DiscriminatorOutputs) -> Tensor:
    return torch.stack([(maps[-1] - 1).square().mean() for maps in on_fake]).sum()


def feature_loss(on_real: DiscriminatorOutputs, on_fake: DiscriminatorOutputs, with_scores: bool) -> Tensor:
    errors = []
    for real, fake in zip(on_real, on_fake, strict=True):
        pairs = list(zip(real, fake, strict=True))
        errors += [F.l1_loss(b, a.detach()) for a, b in (pairs if with_scores else pairs[:-1])]
    return torch.stack(errors).sum()


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Gradients pass through the module, but not into it."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)
