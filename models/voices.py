"""What both singing models share: their settings, what they store about each singer, and the F0 oscillator.

A model reads `Frames`, a dict of features with one frame every `HOP` samples. The first is centred on sample 0.
With B for the batch and T for the frames, it holds:

    content    (B, T, content_width)   features from a pretrained speech encoder
    f0         (B, T)                  fundamental frequency in Hz, interpolated across unvoiced frames
    voicing    (B, T)                  confidence that the frame is voiced, from 0 to 1
    loudness   (B, T)                  RMS amplitude
    phase      (B, T)                  phase of the fundamental, in cycles
    noise      (B, T * HOP)            white Gaussian noise
    singer     (B,)                    index of the target singer
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import check_sizes, fp32

HOP = 512  # samples between frames
NEIGHBOURS = 4  # number of nearest neighbours that kNN-VC matching averages
Frames = dict[str, Tensor]


@dataclass
class VoiceConfig:
    """Settings that all singing models have."""

    sample_rate: int = 44100  # sample rate of the model in Hz; audio is resampled to it
    # Hub id or folder of the transformers speech encoder that extracts the content features.
    content_model: str = field(default="facebook/wav2vec2-base-960h", metadata={"may_move": True})
    content_layer: int = 5  # layer of the speech encoder that gives the content features, counted from 1
    kept_frames: int = 2048  # content frames per singer that the model stores for kNN-VC matching (--blend)
    blend: float = 0.0  # default for --blend at inference: the weight, from 0 to 1, of kNN-VC matching to the singer
    # Size of the content features, which the speech encoder decides.
    content_width: int = field(default=768, metadata={"cmd": False})
    # Names of the training singers, in the order of their embeddings.
    singers: tuple[str, ...] = field(default=("singer",), metadata={"cmd": False})

    allows_bf16_content = False  # whether the speech encoder may run in bfloat16

    @property
    def envelope_points(self) -> int:
        """The points in the source's `envelope` and `aperiodicity` (analysis.py), or 0 if the model reads neither."""
        return 0


class Voices(nn.Module):
    """Stores each singer's median F0 and kNN-VC matching set, and the statistics that standardise content features.

    All of these are buffers, filled from the training data rather than learned.
    """

    mean: Tensor  # the mean of the content features, (content_width,)
    deviation: Tensor  # the standard deviation of the content features, (content_width,)
    # `common.checkpoint` sorts this tensor as it saves a model, so nothing may depend on the order of the frames.
    kept: Tensor  # the matching sets: a sample of each singer's content frames, (singers, kept_frames, content_width)
    median_f0: Tensor  # each singer's median F0 in Hz, (singers,)

    def __init__(self, config: VoiceConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(16000, 96000),
            content_width=(1, 8192),
            blend=(0, 1),
            kept_frames=(NEIGHBOURS, 100_000),
        )
        singers = len(config.singers)
        width = config.content_width
        if singers * config.kept_frames * width > 2**31:
            raise ValueError(f"{singers} singers would store over 4 GB of content: lower --kept_frames")
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.register_buffer("kept", torch.zeros(singers, config.kept_frames, width, dtype=torch.float16))
        self.register_buffer("median_f0", torch.ones(singers))

    def remember(self, singer: int, content: Tensor, median_f0: float) -> None:
        """Stores one singer's matching set (kept_frames, content_width) and median F0 in Hz."""
        self.kept[singer] = content
        self.median_f0[singer] = median_f0

    def fit_scale(self) -> None:
        """Estimates the mean and standard deviation of each content dimension from the stored matching sets.

        A few dimensions of a speech encoder are far larger than the rest. Unscaled, they would decide every distance.
        """
        # Going singer by singer avoids an fp32 copy of all the matching sets at once.
        singer_means = [frames.float().mean(0) for frames in self.kept]
        singer_mean_squares = [frames.float().square().mean(0) for frames in self.kept]
        self.mean = torch.stack(singer_means).mean(0)
        variance = torch.stack(singer_mean_squares).mean(0) - self.mean.square()
        self.deviation = variance.clamp(min=1e-6).sqrt()

    def forward(self, content: Tensor) -> Tensor:
        """Standardises content features (..., content_width)."""
        return (content.float() - self.mean) / self.deviation

    def blend(self, content: Tensor, singer: int, share: float) -> Tensor:
        """Applies kNN-VC matching (Baas et al., 2023) to content features (..., content_width).

        Each frame moves towards the mean of the singer's stored frames that are nearest by cosine similarity.
        A `share` of 0 leaves the frame unchanged, and 1 replaces it.
        """
        if not share:
            return content
        with fp32(content):
            matching_set = self.kept[singer].float()
            # A query's own norm does not change its ranking, so only the matching set is normalised.
            similarity = self(content) @ F.normalize(self(matching_set), dim=1).T
            nearest = similarity.topk(NEIGHBOURS).indices
            return content.lerp(matching_set[nearest].mean(-2), share)

    def blend_each(self, content: Tensor, singers: Tensor, shares: Tensor) -> Tensor:
        """Applies `blend` to each example of (B, T, content_width), with its own of `singers` and `shares` (B,)."""
        content = content.float()
        if not content.is_cpu:  # the loop below skips unblended examples, but would make the host wait for a GPU
            return self._blend_at_once(content, singers, shares)
        matched = content.clone()
        is_blended = shares > 0
        for singer in singers[is_blended].unique().tolist():
            rows = is_blended & (singers == singer)
            matched[rows] = self.blend(content[rows], singer, share=1)
        return content.lerp(matched, shares[:, None, None])

    def _blend_at_once(self, content: Tensor, singers: Tensor, shares: Tensor) -> Tensor:
        matching_sets = self.kept[singers].float()  # (B, kept_frames, content_width)
        similarity = self(content) @ F.normalize(self(matching_sets), dim=2).mT
        nearest = similarity.topk(NEIGHBOURS).indices  # (B, T, NEIGHBOURS)
        example_index = torch.arange(len(content), device=content.device)[:, None, None]
        matched = matching_sets[example_index, nearest].mean(-2)
        return content.lerp(matched, shares[:, None, None])


def oscillator(f0: Tensor, phase: Tensor, rate: int, hop: int = HOP) -> tuple[Tensor, Tensor]:
    """Upsamples F0 in Hz and phase in cycles from frames (B, T) to samples (B, T * hop), and returns both.

    F0 is interpolated linearly, and the phase is its integral, wrapped to between -0.5 and 0.5. Each frame starts from
    its own wrapped phase, so float32 is as precise after an hour as at the start.
    """
    offsets = torch.arange(hop, device=f0.device)  # samples since the start of the frame
    slope = f0.diff(append=f0[:, -1:])[..., None] / hop  # Hz per sample
    sample_f0 = f0[..., None] + slope * offsets  # (B, T, hop)
    mean_f0_so_far = f0[..., None] + slope * offsets / 2
    cycles = phase[..., None] + mean_f0_so_far * offsets / rate
    return sample_f0.flatten(1), (cycles - cycles.round()).flatten(1)
