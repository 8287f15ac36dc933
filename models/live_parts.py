"""The layers of the live enhancer. All are causal, and keep what they need of the past in a `State`.

Axes: B batch, T frames, F bins, K bands, W width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Fp32LSTM

# What a stream has to remember between calls, by name. Calls update it in place. A missing entry stands for zeros.
State = dict[str, Tensor]


def with_past(x: Tensor, frames: int, axis: int, state: State, name: str) -> Tensor:
    """Prepends to `x` the `frames` steps that came before it along `axis`, and remembers its last ones as `name`."""
    shape = list(x.shape)
    shape[axis] = frames
    past = state[name] if name in state else x.new_zeros(shape)
    joined = torch.cat([past, x], axis)
    state[name] = joined.narrow(axis, x.shape[axis], frames)
    return joined


def running_sum(x: Tensor, decay: float, restarts: Tensor, state: State, name: str) -> Tensor:
    """Computes `y[t] = x[t] + decay * y[t - 1]` over the frames of (B, T, any), as one matrix product.

    Where `restarts` (B, T, 1) is true, the frames before are forgotten.
    """
    steps = torch.arange(x.shape[1], device=x.device)
    weights = (decay ** (steps[:, None] - steps).abs()).tril()  # (T, T)
    restarts_so_far = restarts.float().cumsum(1)
    total = (weights * (restarts_so_far == restarts_so_far.mT)) @ x
    if name in state:
        total = total + decay * weights[:, :1] * (restarts_so_far == 0) * state[name]
    state[name] = total[:, -1:]
    return total


class Fourier(nn.Module):
    """The real FFT and its inverse. A spectrum is a real tensor (2, ..., F), of real and then imaginary parts.

    ONNX has no complex numbers, and export swaps this module for one that its runtime is fast at.
    """

    def forward(self, frames: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(frames)
        return torch.stack([spectrum.real, spectrum.imag])

    def inverse(self, spectrum: Tensor) -> Tensor:
        real, imaginary = spectrum
        # The first and last bins of a real signal are real. The CPU's FFT assumes so, but cuFFT does not promise to.
        imaginary = F.pad(imaginary[..., 1:-1], (1, 1))
        return torch.fft.irfft(torch.complex(real, imaginary))


def complex_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies complex numbers that are held as (2, ...)."""
    a_real, a_imaginary = a.chunk(2)  # exports to fewer ONNX nodes than `unbind`
    b_real, b_imaginary = b.chunk(2)
    return torch.cat([a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real])


class CausalConv(nn.Conv2d):
    """A depthwise convolution over the frames of (K, T, B, W), with five taps that lie `spacing` frames apart."""

    def __init__(self, width: int, spacing: int) -> None:
        super().__init__(width, width, kernel_size=(5, 1), groups=width)
        self.spacing = spacing

    def forward(self, x: Tensor, state: State, name: str) -> Tensor:  # type: ignore[override]
        bands, frames, batch, width = x.shape
        x = with_past(x, 4 * self.spacing, 1, state, name)
        if frames == 1:  # as in an exported step, which so avoids a convolution's set-up and copies
            assert self.bias is not None
            taps = self.weight.view(width, 5).T[:, None]
            return (x[:, :: self.spacing] * taps).sum(1, keepdim=True) + self.bias
        # CPUs have no fast kernel for dilation, so the frames are folded into `spacing` columns.
        x = F.pad(x, (0, 0, 0, 0, 0, -frames % self.spacing))
        x = x.reshape(bands, -1, self.spacing * batch, width).permute(0, 3, 1, 2)
        x = super().forward(x)
        return x.permute(0, 2, 3, 1).reshape(bands, -1, batch, width)[:, :frames]


class FullBandLSTM(nn.Module):
    """An LSTM over the frames of (K, T, B, W) that reads and writes all bands at once."""

    def __init__(self, bands: int, width: int, hidden: int) -> None:
        super().__init__()
        self.merge = nn.Linear(bands * width, hidden)
        self.lstm = Fp32LSTM(hidden, hidden)
        self.split = nn.Linear(hidden, bands * width)

    def forward(self, x: Tensor, state: State, name: str) -> Tensor:
        merged = self.merge(x.permute(1, 2, 0, 3).flatten(2))  # (T, B, hidden)
        memory = state[name].unbind() if name in state else None
        hidden, memory = self.lstm(merged, memory)
        state[name] = torch.stack(memory)
        return self.split(hidden).unflatten(2, (len(x), -1)).permute(2, 0, 1, 3)


class CausalBlock(nn.Module):
    """A residual block on (K, T, B, W): the layer `time` over frames, and then gated mixing across bands."""

    def __init__(self, bands: int, width: int, time: CausalConv | FullBandLSTM) -> None:
        super().__init__()
        self.time_norm = nn.LayerNorm(width)
        self.time = time
        self.band_norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        # The matrix that mixes the bands.
        self.across = nn.Parameter(0.7 * (torch.eye(bands) + torch.randn(bands, bands) * bands**-0.5))

    def forward(self, x: Tensor, state: State, name: str) -> Tensor:
        x = x + self.time(self.time_norm(x), state, name)
        normed = self.band_norm(x)
        mixed = self.across @ self.value(normed).flatten(1)  # (K, T * B * W)
        return x + self.out(F.silu(self.gate(normed)) * mixed.view(x.shape))
