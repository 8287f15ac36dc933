"""Discriminators. Each family returns, for each member, all its feature maps with the scores last."""

import itertools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from .layers import fp32, power, stft
from .mdctgan import initialise, norm, pool

Verdicts = list[list[Tensor]]


class Stack(nn.Module):
    def __init__(self, layers: Iterable[nn.Module], slope: float = 0.1) -> None:
        super().__init__()
        self.layers, self.slope = nn.ModuleList(layers), slope

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer in self.layers[:-1]:
            x = F.leaky_relu(layer(x), self.slope)
            maps.append(x)
        return [*maps, self.layers[-1](x)]


class ImageCritics(nn.Module):
    """mdctGAN's three patch discriminators, on (B, 3, frames, bins) pooled zero, one and two times."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()

        def member() -> Stack:
            layers: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 2)]
            for inputs, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
                layers.append(nn.Sequential(nn.Conv2d(inputs, 2 * inputs, 4, stride, 2), norm(2 * inputs)))
            return Stack([*layers, nn.Conv2d(8 * width, 1, 4, 1, 2)], slope=0.2)

        self.members = nn.ModuleList(member() for _ in range(3))
        self.apply(initialise)

    def forward(self, image: Tensor) -> Verdicts:
        images = [image, pool(image), pool(pool(image))]
        return [member(x) for member, x in zip(self.members, images, strict=True)]


class PeriodConv(nn.Conv2d):
    """Convolves (B, C, T, period) over T, which it keeps innermost in memory: CPUs are slow on rows of 2 or 3."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__(inputs, outputs, (size, 1), (stride, 1), (size // 2, 0))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.squeeze(3).unsqueeze(2)
        return F.conv2d(x.mT.contiguous(), weight, self.bias, (1, self.stride[0]), (0, weight.shape[3] // 2)).mT


class WaveCritics(nn.Module):
    """One waveform and five period discriminators, on (B, samples). `width` 64 is the published size."""

    PERIODS = (2, 3, 5, 7, 11)

    def __init__(self, width: int = 64, spectral: bool = False) -> None:
        super().__init__()
        normed: Callable[[nn.Module], nn.Module] = spectral_norm if spectral else weight_norm  # type: ignore[assignment]
        top = 16 * width
        widths = itertools.pairwise([1, width // 4, width, 4 * width, top, top, top, 1])
        self.waveform = Stack(
            normed(nn.Conv1d(a, b, size, stride, size // 2, groups=max(a // 4, 1) if stride > 1 else 1))
            for (a, b), size, stride in zip(widths, (15, 41, 41, 41, 41, 5, 3), (1, 4, 4, 4, 4, 1, 1), strict=True)
        )

        def period() -> Stack:
            widths = itertools.pairwise([1, width // 2, 2 * width, 8 * width, top, top, 1])
            return Stack(
                normed(PeriodConv(a, b, size, stride))
                for (a, b), size, stride in zip(widths, (5, 5, 5, 5, 5, 3), (3, 3, 3, 3, 1, 1), strict=True)
            )

        self.periods = nn.ModuleList(period() for _ in self.PERIODS)

    def forward(self, wave: Tensor) -> Verdicts:
        wave = wave[:, None]
        folded = (F.pad(wave, (0, -wave.shape[-1] % p), "reflect").unflatten(-1, (-1, p)) for p in self.PERIODS)
        return [self.waveform(wave), *(member(x) for member, x in zip(self.periods, folded, strict=True))]


class SpectrumCritics(nn.Module):
    """Discriminators on the compressed STFT magnitude of (B, samples), at three resolutions."""

    SIZES = (512, 1024, 2048)

    def __init__(self, width: int = 64) -> None:
        super().__init__()

        def member() -> Stack:
            layers = [nn.Conv2d(a, width // 2, (3, 9), (1, 2), (1, 4)) for a in (1, *[width // 2] * 3)]
            return Stack(map(weight_norm, [*layers, nn.Conv2d(width // 2, 1, 3, padding=1)]))

        self.members = nn.ModuleList(member() for _ in self.SIZES)

    def forward(self, wave: Tensor) -> Verdicts:
        with fp32(wave):
            spectra = (stft(wave, torch.hann_window(size, device=wave.device), size // 4) for size in self.SIZES)
            images = [(power(spectrum)[:, None] + 1e-8) ** 0.15 for spectrum in spectra]
        return [member(image) for member, image in zip(self.members, images, strict=True)]


class Panel(nn.ModuleDict):
    """Several families as one network, each given its own input by name."""

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Verdicts]:
        return {name: family(inputs[name]) for name, family in self.items()}
