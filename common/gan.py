"""Least-squares GAN (LSGAN) and feature-matching losses, summed over several discriminators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from .errors import UserError, print_in_main_process, require
from .run.state import stored_part

# For each discriminator, its feature maps in order with the logits last. Each is (batch, ...).
DiscriminatorOutputs = list[list[Tensor]]


def check_width(width: int) -> None:
    """Raises `UserError` unless the discriminators' width is a power of two, from 4 to 512."""
    require(4 <= width <= 512 and width.bit_count() == 1, "--critic_width is 4, 8, 16, 32 and so on, up to 512")


def split_real_fake(outputs: DiscriminatorOutputs) -> tuple[DiscriminatorOutputs, DiscriminatorOutputs]:
    """Splits the discriminators' outputs for the batch `torch.cat([real, fake])` into the real and the fake half."""
    real_outputs = [[x.chunk(2)[0] for x in feature_maps] for feature_maps in outputs]
    fake_outputs = [[x.chunk(2)[1] for x in feature_maps] for feature_maps in outputs]
    return real_outputs, fake_outputs


def real_and_fake_losses(on_real: DiscriminatorOutputs, on_fake: DiscriminatorOutputs) -> Tensor:
    """The two terms (2,) of the discriminators' LSGAN loss: the one on real audio, and the one on generated audio."""
    losses = []
    for real_maps, fake_maps in zip(on_real, on_fake, strict=True):
        real_loss = (real_maps[-1] - 1).square().mean()
        fake_loss = fake_maps[-1].square().mean()
        losses.append(torch.stack([real_loss, fake_loss]))
    return torch.stack(losses).sum(0)


def discriminator_loss(on_real: DiscriminatorOutputs, on_fake: DiscriminatorOutputs) -> Tensor:
    """The discriminators' LSGAN loss, which pulls their logits to 1 on real audio and to 0 on generated audio."""
    return real_and_fake_losses(on_real, on_fake).sum()


def generator_loss(on_fake: DiscriminatorOutputs) -> Tensor:
    """The generator's LSGAN loss, which pulls the logits on generated audio to 1."""
    losses = [(fake_maps[-1] - 1).square().mean() for fake_maps in on_fake]
    return torch.stack(losses).sum()


def feature_loss(on_real: DiscriminatorOutputs, on_fake: DiscriminatorOutputs, with_scores: bool) -> Tensor:
    """Feature matching: the L1 distance between the feature maps of generated and real audio, summed over layers.

    With `with_scores`, the logits count as one more layer. No gradient flows through the real side.
    """
    losses = []
    for real_maps, fake_maps in zip(on_real, on_fake, strict=True):
        layers = list(zip(real_maps, fake_maps, strict=True))
        if not with_scores:
            layers = layers[:-1]
        for real, fake in layers:
            losses.append(F.l1_loss(fake, real.detach()))
    return torch.stack(losses).sum()


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Freezes a module's trainable parameters within the block. Its input still gets gradients."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def clip_each(accelerator: Accelerator, networks: Sequence[nn.Module | None], max_norm: float) -> Tensor:
    """Clips each network's gradient on its own, and returns their joint norm before clipping. None is skipped."""
    first, *others = [network for network in networks if network is not None]
    # Accelerate's clipping also undoes fp16's loss scale for the whole optimiser, so it may be called only once.
    norm = accelerator.clip_grad_norm_(first.parameters(), max_norm)
    for network in others:
        norm = norm.hypot(nn.utils.clip_grad_norm_(network.parameters(), max_norm))
    return norm


def warm_start(discriminator: nn.Module, init_from: str | None) -> None:
    """Loads the discriminator that was trained with the --init_from model, if there is one of this shape."""
    if not init_from:
        return
    try:
        saved = stored_part(init_from, "critic") or {}
    except UserError:  # every checkpoint is damaged, and --init_from is the way to rescue the model
        saved = {}
    saved_shapes = {key: tensor.shape for key, tensor in saved.items()}
    own_shapes = {key: tensor.shape for key, tensor in discriminator.state_dict().items()}
    if saved_shapes == own_shapes:
        discriminator.load_state_dict(saved)
        print_in_main_process(f"The critic also starts from {init_from}.")
    else:
        print_in_main_process(f"{init_from} has no such critic, so a new one is trained.")
