"""The generator of mdctGAN (Shuai et al., Interspeech 2023), for speech bandwidth extension.

It treats the compressed MDCT as an image, and maps the band-limited image to the full-band one. As in pix2pixHD, a
coarse (global) path works at half resolution, inside a fine (local) path at full resolution.

Axes: B batch, C feature channels, T frames, F bins. `narrow` is band-limited audio that is already at the output
sample rate. `keep` (B,) is the cut-off frequency in Hz, below which the input passes almost unchanged.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import check_sizes, downsample_image, fp32, init_gan_weights, instance_norm, without_tf32

BINS = 256  # number of MDCT bins, which is also the hop length and half the window length
HEADS = 6  # number of attention heads
LEVELS = 3  # number of downsampling blocks in the coarse path
STRIDE = 2 ** (LEVELS + 1)  # the total downsampling from the image to the attention blocks
# An MDCT coefficient x is compressed to asinh(GAIN * x) / SCALE.
GAIN = 1000
SCALE = 5 * math.log(10)


@dataclass
class MdctGANConfig:
    """Settings of mdctGAN's generator."""

    sample_rate: int = 48000  # sample rate of the output in Hz
    input_rate: int = 16000  # train for this one input sample rate in Hz; 0 trains for the range of --input_rates
    width: int = 56  # channels of the generator's fine path; the coarse path starts at twice as many
    depth: int = 4  # number of residual blocks in the coarse path
    fine_depth: int = 3  # number of residual blocks in the fine path
    attention_blocks: int = 3  # number of self-attention blocks in the middle of the coarse path
    head_width: int = 128  # size of each of the six attention heads
    # Samples in a training example, and so in an inference chunk: instance norm needs the length that it trained at.
    chunk_samples: int = field(default=127 * BINS, metadata={"cmd": False})
    # How the input is resampled. soxr leaves nothing above the input's band. torchaudio leaves a mirror image there,
    # as in the authors' recipe. It needs an --input_rate, and all of the input's band then passes unchanged.
    resampler: Literal["soxr", "torchaudio"] = "soxr"


class Mdct(nn.Module):
    """The modified discrete cosine transform (MDCT) with a Kaiser-Bessel-derived window, and asinh compression."""

    basis: Tensor  # the windowed cosines, (2 * BINS, BINS)

    def __init__(self) -> None:
        super().__init__()
        kaiser = torch.kaiser_window(BINS + 1, periodic=False, beta=12 * math.pi, dtype=torch.float64)
        rising_half = (kaiser.cumsum(0)[:-1] / kaiser.sum()).sqrt()
        window = torch.cat([rising_half, rising_half.flip(0)])

        sample_index = torch.arange(2 * BINS, dtype=torch.float64)[:, None]
        bin_index = torch.arange(BINS, dtype=torch.float64)
        cosines = torch.cos(math.pi / BINS * (sample_index + (BINS + 1) / 2) * (bin_index + 0.5))
        self.register_buffer("basis", (window[:, None] * cosines).float(), persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        """Transforms waveforms (B, samples) to compressed MDCT images (B, T, F)."""
        with fp32(wave):
            to_whole_hop = -wave.shape[-1] % BINS
            frames = F.pad(wave, (BINS, BINS + to_whole_hop)).unfold(-1, 2 * BINS, BINS)
            amplified = without_tf32(GAIN * frames) @ without_tf32(self.basis)
            return amplified.float().asinh() / SCALE

    def inverse(self, image: Tensor, samples: int) -> Tensor:
        """Transforms compressed MDCT images (B, T, F) back to waveforms (B, samples)."""
        with fp32(image):
            coefficients = (image * SCALE).sinh() / GAIN
            frames = (without_tf32(coefficients) @ without_tf32(self.basis.T)).float() * (2 / BINS)
            # Overlap-add, which cancels the time-domain aliasing.
            first_halves, second_halves = frames.chunk(2, -1)
            return (second_halves[:, :-1] + first_halves[:, 1:]).flatten(1)[:, :samples]


def with_magnitude(image: Tensor) -> Tensor:
    """Adds a signed MDCT image's rescaled magnitude as a second channel, from (B, T, F) to (B, 2, T, F)."""
    return torch.stack([image, 2 * image.abs() - 1], 1)


def mirrored(inputs: int, outputs: int, size: int) -> nn.Conv2d:
    """Builds a convolution that keeps the image's size by reflection padding."""
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode="reflect")


def stem(width: int) -> nn.Sequential:
    """Builds the first layer of either path, from (B, 2, T, F) to (B, width, T, F)."""
    return nn.Sequential(mirrored(2, width, 7), instance_norm(width), nn.ReLU())


class Down(nn.Module):
    """Downsamples to (B, outputs, T / 2, F / 2): a strided convolution, then the sum of a 5x5 and a 3x3 one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = nn.Conv2d(inputs, inputs, 3, stride=2, padding=1)
        self.norm = instance_norm(outputs)
        self.wide = nn.Conv2d(inputs, outputs, 5, padding=2)
        self.narrow = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        # One convolution with the sum of the two kernels gives `wide(x) + narrow(x)`.
        weight = self.wide.weight + F.pad(self.narrow.weight, (1, 1, 1, 1))
        bias = self.wide.get_parameter("bias") + self.narrow.get_parameter("bias")
        x = F.conv2d(self.stride(x), weight, bias, padding=2)
        return self.norm(x).relu()


def on_doubled(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Computes `conv(F.interpolate(x, scale_factor=2))` for an image (B, C, T, F), with under half the work.

    Nearest-neighbour upsampling repeats each pixel, so the kernel taps that fall on one pixel can be summed first.
    What remains is a transposed convolution with stride 2.
    """
    size = conv.kernel_size[0]
    flip = torch.eye(size, device=x.device).flip(0)  # a transposed convolution applies its kernel mirrored
    sum_pairs = F.pad(flip, (0, 1)) + F.pad(flip, (1, 0))  # (size, size + 1): the old taps that make each new one
    weight = conv.weight.transpose(0, 1).flatten(2).contiguous() @ torch.kron(sum_pairs, sum_pairs)
    weight = weight.unflatten(2, (size + 1, -1))  # (in_channels, out_channels, size + 1, size + 1)
    return F.conv_transpose2d(x, weight, conv.bias, stride=2, padding=size - 1 - int(conv.padding[0]))


class Up(nn.Module):
    """Upsamples to (B, outputs, 2 * T, 2 * F): nearest-neighbour, then the sum of two convolutional branches."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(inputs, outputs, 5, padding=1), nn.Conv2d(outputs, outputs, 3, padding=2))
        self.narrow = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = instance_norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        first_conv, second_conv = self.wide
        wide = second_conv(on_doubled(cast(nn.Conv2d, first_conv), x))
        narrow = on_doubled(self.narrow, x)
        return self.norm(wide + narrow).relu()


class Residual(nn.Module):
    """A ResNet block on (B, C, T, F): two 3x3 convolutions with instance norm, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            mirrored(width, width, 3),
            instance_norm(width),
            nn.ReLU(),
            mirrored(width, width, 3),
            instance_norm(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Attention(nn.Module):
    """A bottleneck transformer block on (B, C, T, F): self-attention over all positions, added to the input."""

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        bottleneck = width // 4
        attention_width = HEADS * head_width
        self.qkv = nn.Sequential(
            nn.Conv2d(width, bottleneck, 1, bias=False),
            nn.BatchNorm2d(bottleneck),
            nn.ReLU(),
            nn.Conv2d(bottleneck, 3 * attention_width, 1, bias=False),
        )
        # Position embeddings for time (rows) and frequency (columns), sized for the paper's images of 128 frames.
        self.rows = nn.Parameter(torch.randn(128 // STRIDE, head_width) * head_width**-0.5)
        self.columns = nn.Parameter(torch.randn(BINS // STRIDE, head_width) * head_width**-0.5)
        self.out = nn.Sequential(
            nn.BatchNorm2d(attention_width),
            nn.ReLU(),
            nn.Conv2d(attention_width, width, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, _, frames, bins = x.shape
        qkv = self.qkv(x).flatten(2).unflatten(1, (3, HEADS, -1))
        query, key, value = qkv.mT.contiguous().unbind(1)  # (B, HEADS, T * F, head_width) each

        # The time embeddings are interpolated, so that any number of frames works.
        rows = F.interpolate(self.rows.T[None], frames, mode="linear")[0].T
        positions = (rows[:, None] + self.columns).flatten(0, 1)  # (T * F, head_width)
        attended = F.scaled_dot_product_attention(query, key + positions.to(key.dtype), value)
        return (x + self.out(attended.mT.reshape(batch, -1, frames, bins))).relu()


class MdctGAN(nn.Module):
    """mdctGAN's generator, which predicts a residual to the compressed MDCT of band-limited mono audio."""

    audio_channels = 1
    hop = BINS

    def __init__(self, config: MdctGANConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(16000, 96000),
            width=(1, 256),
            depth=(0, 64),
            fine_depth=(0, 64),
            attention_blocks=(0, 64),
            head_width=(1, 1024),
            chunk_samples=(1, 2**22),
        )
        # torchaudio's filter has about input_rate * sample_rate / gcd**2 values, so an unusual rate takes gigabytes.
        is_common = 0 < config.input_rate < config.sample_rate and math.gcd(config.input_rate, config.sample_rate) >= 25
        if config.resampler == "torchaudio" and not is_common:
            raise ValueError("give one common --input_rate, such as 8000, 11025 or 16000, or else --resampler soxr")
        self.config = config
        self.mdct = Mdct()
        shortest_chunk = (2 * STRIDE - 1) * BINS  # in samples; it leaves two frames at the lowest resolution
        self.chunk_seconds = max(config.chunk_samples, shortest_chunk) / config.sample_rate

        # The coarse path goes down, through attention blocks between two runs of residual blocks, and up again.
        *level_widths, inner_width = [2 * config.width * 2**level for level in range(LEVELS + 1)]
        blocks_before = config.depth // 2
        blocks_after = config.depth - blocks_before
        self.coarse = nn.Sequential(stem(level_widths[0]))
        self.coarse.extend(Down(width, 2 * width) for width in level_widths)
        self.coarse.extend(Residual(inner_width) for _ in range(blocks_before))
        self.coarse.extend(Attention(inner_width, config.head_width) for _ in range(config.attention_blocks))
        self.coarse.extend(Residual(inner_width) for _ in range(blocks_after))
        self.coarse.extend(Up(2 * width, width) for width in reversed(level_widths))

        # The fine path has two halves, and the coarse path's output is added between them.
        fine_width = config.width
        self.fine_in = nn.Sequential(stem(fine_width), Down(fine_width, 2 * fine_width))
        fine_blocks = [Residual(2 * fine_width) for _ in range(config.fine_depth)]
        self.fine_out = nn.Sequential(*fine_blocks, Up(2 * fine_width, fine_width), mirrored(fine_width, 1, 7))
        self.apply(init_gan_weights)

    def forward(self, narrow: Tensor, keep: Tensor) -> Tensor:
        """Predicts the compressed MDCT (B, T, F) of the full-band signal from band-limited audio (B, samples)."""
        image = self.mdct(narrow)
        frames = image.shape[1]
        padding = max(2 * STRIDE - frames, -frames % STRIDE)  # to a multiple of STRIDE, and at least two of them
        x = with_magnitude(F.pad(image, (0, 0, 0, padding)))
        x = self.fine_in(x) + self.coarse(downsample_image(x))
        residual = self.fine_out(x)[:, 0, :frames].float().tanh()

        # The residual is suppressed below the cut-off.
        cutoff_bin = keep[:, None, None] * 2 * BINS / self.config.sample_rate
        low_band = torch.arange(1, BINS + 1, device=narrow.device) <= cutoff_bin  # (B, 1, F)
        return image + residual * torch.where(low_band, 0.001, 1.0)

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """Fills in the frequencies above `keep` Hz. The input and the output are (B, 1, samples)."""
        cutoffs = wave.new_full((len(wave),), keep)
        image = self(wave[:, 0], cutoffs)
        return self.mdct.inverse(image, wave.shape[-1])[:, None]
