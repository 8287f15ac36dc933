"""GAN discriminators for waveforms and spectrograms.

Each one is an ensemble of sub-discriminators. For each of them it returns a list of feature maps, with the logits last.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from .layers import downsample_image, fp32, init_gan_weights, instance_norm, power, stft
from .mdctgan import with_magnitude

DiscriminatorOutputs = list[list[Tensor]]  # indexed by sub-discriminator and then by layer, with the logits last
NamedOutputs = dict[str, DiscriminatorOutputs]  # those of several discriminators, by name


class Stack(nn.Module):
    """One sub-discriminator: layers with LeakyReLU between them. It returns every layer's output, logits last."""

    def __init__(self, layers: Iterable[nn.Module], slope: float = 0.1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.slope = slope

    def forward(self, x: Tensor) -> list[Tensor]:
        feature_maps = []
        for layer in self.layers[:-1]:
            x = F.leaky_relu(layer(x), self.slope)
            feature_maps.append(x)
        logits = self.layers[-1](x)
        return [*feature_maps, logits]


def _patch_discriminator(width: int) -> Stack:
    """Builds a PatchGAN discriminator for (B, 3, frames, bins)."""
    layers: list[nn.Module] = [nn.Conv2d(3, width, 4, stride=2, padding=2)]
    for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
        conv = nn.Conv2d(channels, 2 * channels, 4, stride=stride, padding=2)
        layers.append(nn.Sequential(conv, instance_norm(2 * channels)))
    layers.append(nn.Conv2d(8 * width, 1, 4, stride=1, padding=2))
    return Stack(layers, slope=0.2)


class MultiScalePatchDiscriminator(nn.Module):
    """mdctGAN's three PatchGAN discriminators, on MDCT images (B, 3, frames, bins) at full, half and quarter size."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.members = nn.ModuleList(_patch_discriminator(width) for _ in range(3))
        self.apply(init_gan_weights)

    def forward(self, image: Tensor) -> DiscriminatorOutputs:
        half_size = downsample_image(image)
        quarter_size = downsample_image(downsample_image(image))
        scales = [image, half_size, quarter_size]
        return [member(x) for member, x in zip(self.members, scales, strict=True)]


class PeriodConv(nn.Conv2d):
    """A convolution with kernel (size, 1) over the rows of a folded waveform (B, channels, rows, period).

    It works on the transpose, with the long axis innermost in memory, because CPUs are slow on rows of 2 or 3 values.
    """

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__(inputs, outputs, kernel_size=(size, 1), stride=(stride, 1), padding=(size // 2, 0))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.squeeze(3).unsqueeze(2)  # (outputs, inputs, 1, size)
        padding = weight.shape[3] // 2
        return F.conv2d(x.mT.contiguous(), weight, self.bias, stride=(1, self.stride[0]), padding=(0, padding)).mT


def _normalised(layer: nn.Module, spectral: bool) -> nn.Module:
    """Applies spectral normalisation to a layer's weight if `spectral` is set, and otherwise weight normalisation."""
    return spectral_norm(layer) if spectral else weight_norm(layer)


def _scale_discriminator(width: int, spectral: bool) -> Stack:
    """Builds a discriminator of grouped, strided convolutions on the raw waveform (B, 1, samples)."""
    layers = []
    in_channels = 1
    for out_channels, kernel_size, stride in (
        (width // 4, 15, 1),
        (width, 41, 4),
        (4 * width, 41, 4),
        (16 * width, 41, 4),
        (16 * width, 41, 4),
        (16 * width, 5, 1),
        (1, 3, 1),
    ):
        groups = max(in_channels // 4, 1) if stride > 1 else 1
        conv = nn.Conv1d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, groups=groups)
        layers.append(_normalised(conv, spectral))
        in_channels = out_channels
    return Stack(layers)


def _period_discriminator(width: int, spectral: bool) -> Stack:
    """Builds a discriminator for a waveform folded by one period, (B, 1, samples / period, period)."""
    layers = []
    in_channels = 1
    for out_channels, kernel_size, stride in (
        (width // 2, 5, 3),
        (2 * width, 5, 3),
        (8 * width, 5, 3),
        (16 * width, 5, 3),
        (16 * width, 5, 1),
        (1, 3, 1),
    ):
        conv = PeriodConv(in_channels, out_channels, kernel_size, stride)
        layers.append(_normalised(conv, spectral))
        in_channels = out_channels
    return Stack(layers)


class MultiPeriodDiscriminator(nn.Module):
    """HiFi-GAN's five period discriminators on (B, samples), after one on the raw waveform, as in VITS.

    A `width` of 64 is the published size. `spectral` uses spectral normalisation in place of weight normalisation.
    """

    PERIODS = (2, 3, 5, 7, 11)

    def __init__(self, width: int = 64, spectral: bool = False) -> None:
        super().__init__()
        self.waveform = _scale_discriminator(width, spectral)
        self.periods = nn.ModuleList(_period_discriminator(width, spectral) for _ in self.PERIODS)

    def forward(self, wave: Tensor) -> DiscriminatorOutputs:
        wave = wave[:, None]
        outputs = [self.waveform(wave)]
        for period, discriminator in zip(self.PERIODS, self.periods, strict=True):
            padded = F.pad(wave, (0, -wave.shape[-1] % period), "reflect")
            folded = padded.unflatten(-1, (-1, period))  # (B, 1, samples / period, period)
            outputs.append(discriminator(folded))
        return outputs


def _spectrogram_discriminator(width: int) -> Stack:
    """Builds a discriminator for one spectrogram (B, 1, frames, bins), which strides over frequency only."""
    channels = width // 2
    layers = []
    for in_channels in (1, channels, channels, channels):
        layers.append(weight_norm(nn.Conv2d(in_channels, channels, (3, 9), stride=(1, 2), padding=(1, 4))))
    layers.append(weight_norm(nn.Conv2d(channels, 1, 3, padding=1)))
    return Stack(layers)


class MultiResolutionDiscriminator(nn.Module):
    """Three discriminators on the compressed STFT magnitude of (B, samples), each at its own resolution."""

    SIZES = (512, 1024, 2048)  # n_fft of each resolution

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.members = nn.ModuleList(_spectrogram_discriminator(width) for _ in self.SIZES)

    def forward(self, wave: Tensor) -> DiscriminatorOutputs:
        spectrograms = []
        with fp32(wave):
            for n_fft in self.SIZES:
                spectrum = stft(wave, torch.hann_window(n_fft, device=wave.device), hop=n_fft // 4)
                spectrograms.append((power(spectrum)[:, None] + 1e-8) ** 0.15)  # the magnitude to the power 0.3
        return [member(x) for member, x in zip(self.members, spectrograms, strict=True)]


class WaveAndMdct(NamedTuple):
    """Audio in both forms. mdctGAN is judged on the MDCT that it predicts, which differs from that of its waveform."""

    wave: Tensor  # (B, samples)
    mdct: Tensor  # (B, frames, bins), compressed

    def detach(self) -> "WaveAndMdct":
        return WaveAndMdct(self.wave.detach(), self.mdct.detach())


class BandwidthDiscriminator(nn.ModuleDict):
    """Any of the three discriminators as one module: "mdct" (multi-scale patch), "wave" (multi-period) and "stft"."""

    def __init__(self, names: Collection[str], width: int = 64) -> None:
        classes = {
            "mdct": MultiScalePatchDiscriminator,
            "wave": MultiPeriodDiscriminator,
            "stft": MultiResolutionDiscriminator,
        }
        super().__init__({name: classes[name](width) for name in names})

    def forward(self, narrow_mdct: Tensor, *batches: WaveAndMdct) -> list[NamedOutputs]:
        """The outputs for each batch, from one pass. mdctGAN's discriminator is conditioned on the input's MDCT."""
        wave = torch.cat([batch.wave for batch in batches])
        mdct = torch.cat([batch.mdct for batch in batches])
        image = torch.cat([narrow_mdct.repeat(len(batches), 1, 1)[:, None], with_magnitude(mdct)], 1)
        outputs: list[NamedOutputs] = [{} for _ in batches]
        for name, discriminator in self.items():
            joined = discriminator(image if name == "mdct" else wave)
            for index, output in enumerate(outputs):
                output[name] = [[x.chunk(len(batches))[index] for x in feature_maps] for feature_maps in joined]
        return outputs
