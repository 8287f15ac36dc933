"""What both singing models share: their settings, what they store about each singer, and the pitch oscillator.

A model reads `Frames`, one every `HOP` samples, the first centred on sample 0. Axes: B batch, T frames.

    content (B, T, content_width)   f0 (B, T) in Hz        voicing (B, T) from 0 to 1    loudness (B, T) as RMS
    phase (B, T) in cycles          noise (B, T * HOP), white                            singer (B,)
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import check_sizes, fp32

HOP = 512
NEIGHBOURS = 4
Frames = dict[str, Tensor]


@dataclass
class VoiceConfig:
    sample_rate: int = 44100
    content_model: str = "facebook/wav2vec2-base-960h"  # a transformers speech encoder: Hub id or folder
    content_layer: int = 5  # counted from 1
    kept_frames: int = 2048  # of each singer's own content, stored in the model for --blend
    blend: float = 0.0  # the default of infer.py's --blend
    content_width: int = field(default=768, metadata={"cmd": False})
    singers: tuple[str, ...] = field(default=("singer",), metadata={"cmd": False})


class Voices(nn.Module):
    """Each singer's median pitch and a sample of their content, and the scale of all content. None of it is learned."""

    mean: Tensor
    deviation: Tensor
    kept: Tensor
    median_f0: Tensor

    def __init__(self, config: VoiceConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(16000, 96000), content_width=(1, 8192), blend=(0, 1))
        check_sizes(config, kept_frames=(NEIGHBOURS, 100_000))
        singers, width = len(config.singers), config.content_width
        if singers * config.kept_frames * width > 2**31:
            raise ValueError(f"{singers} singers would store over 4 GB of content: lower --kept_frames")
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.register_buffer("kept", torch.zeros(singers, config.kept_frames, width, dtype=torch.float16))
        self.register_buffer("median_f0", torch.ones(singers))

    def remember(self, singer: int, content: Tensor, median_f0: float) -> None:
        self.kept[singer], self.median_f0[singer] = content, median_f0

    def fit_scale(self) -> None:
        """A few dimensions of a speech encoder are far larger than the rest, and would decide every distance."""
        moments = [(kept.float().mean(0), kept.float().square().mean(0)) for kept in self.kept]
        self.mean, squares = (torch.stack(values).mean(0) for values in zip(*moments, strict=True))
        self.deviation = (squares - self.mean.square()).clamp(min=1e-6).sqrt()

    def forward(self, content: Tensor) -> Tensor:
        return (content.float() - self.mean) / self.deviation

    def blend(self, content: Tensor, singer: int, share: float) -> Tensor:
        """Moves each frame of (..., content_width) towards the mean of the singer's most similar frames."""
        if not share:
            return content
        with fp32(content):
            kept = self.kept[singer].float()
            nearest = (self(content) @ F.normalize(self(kept), dim=1).T).topk(NEIGHBOURS).indices
            return content.lerp(kept[nearest].mean(-2), share)

    def blend_each(self, content: Tensor, singers: Tensor, shares: Tensor) -> Tensor:
        """`blend` for (B, T, content_width), with a singer and a share for each example. It never waits for a GPU."""
        kept, rows = self.kept[singers].float(), torch.arange(len(content), device=content.device)[:, None, None]
        nearest = (self(content) @ F.normalize(self(kept), dim=2).mT).topk(NEIGHBOURS).indices
        return content.lerp(kept[rows, nearest].mean(-2), shares[:, None, None])


def oscillator(f0: Tensor, phase: Tensor, rate: int) -> tuple[Tensor, Tensor]:
    """The pitch and the phase in cycles of every sample, (B, T * HOP) each. The pitch glides from frame to frame.

    Each frame starts from its own wrapped phase, so float32 is as precise after an hour as at the start.
    """
    steps = torch.arange(HOP, device=f0.device)
    slope = f0.diff(append=f0[:, -1:])[..., None] / HOP
    cycles = phase[..., None] + (f0[..., None] + slope * steps / 2) * steps / rate
    return (f0[..., None] + slope * steps).flatten(1), (cycles - cycles.round()).flatten(1)
