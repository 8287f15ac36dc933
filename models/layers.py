"""Layers and signal-processing functions that several networks share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_CUDNN_STEPS = 65_535  # cuDNN's RNNs refuse a longer sequence


def fp32(tensor: Tensor) -> torch.autocast:
    """Returns a context manager that turns autocast off on the device of `tensor`.

    Spectra need full precision: some transforms fail in bf16, and others silently lose accuracy.
    """
    return torch.autocast(tensor.device.type, enabled=False)


def without_tf32(tensor: Tensor) -> Tensor:
    """Converts a tensor to float64 on CUDA, where TF32 would round the inputs of a float32 product to 10 bits."""
    return tensor.double() if tensor.is_cuda else tensor


def check_sizes(config: object, **limits: tuple[float, float]) -> None:
    """Raises ValueError if a config field lies outside its inclusive (low, high) limits.

    Networks call it before they build any layer, so that a mistyped size cannot exhaust memory.
    """
    for name, (low, high) in limits.items():
        value = getattr(config, name)
        if not low <= value <= high:
            raise ValueError(f"--{name} must be between {low} and {high}, not {value}")


def stft(wave: Tensor, window: Tensor, hop: int) -> Tensor:
    """Short-time Fourier transform, from (..., samples) to complex (..., frames, bins), with n_fft = len(window).

    Frames are centred. The padding is zeros rather than a reflection, so a signal of any length works.
    """
    n_fft = len(window)
    to_whole_hop = -wave.shape[-1] % hop
    padded = F.pad(wave.float(), (n_fft // 2, n_fft // 2 + to_whole_hop))
    return torch.fft.rfft(padded.unfold(-1, n_fft, hop) * window)


def istft(spectrum: Tensor, window: Tensor, hop: int, samples: int) -> Tensor:
    """Inverts `stft`, from complex (..., frames, bins) to (..., samples). The hop must divide the window's length.

    Unlike torch.istft, it never makes the host wait for a GPU.
    """
    n_fft = len(window)
    num_frames = spectrum.shape[-2]

    def overlap_add(frames: Tensor) -> Tensor:
        """Sums overlapping frames (..., frames, n_fft) into (..., samples), without the centring padding."""
        parts = frames.split(hop, -1)
        total = frames.new_zeros(*frames.shape[:-2], num_frames + len(parts) - 1, hop)
        for index, part in enumerate(parts):
            total[..., index : index + num_frames, :] += part
        return total.flatten(-2)[..., n_fft // 2 : n_fft // 2 + samples]

    window_envelope = overlap_add(window.square().expand(num_frames, n_fft))
    return overlap_add(torch.fft.irfft(spectrum, n_fft) * window) / window_envelope


def power(spectrum: Tensor) -> Tensor:
    """Returns the squared magnitude of a complex tensor."""
    return spectrum.real.square() + spectrum.imag.square()


def griffin_lim(
    magnitude: Tensor,
    start: Tensor,
    window: Tensor,
    hop: int,
    samples: int,
    iterations: int,
    free: Tensor | None = None,
) -> Tensor:
    """Finds a waveform (..., samples) for an STFT magnitude by fast Griffin-Lim (Perraudin et al., 2013).

    Args:
        magnitude: the target, (..., frames, bins).
        start: the complex spectrum to start from, of the same shape.
        free: a boolean mask of the bins that may change, while the others stay as in `start`. By default all may.
    """
    momentum = 0.49
    spectrum = start
    previous = None
    for _ in range(iterations):
        consistent = stft(istft(spectrum, window, hop, samples), window, hop)
        accelerated = consistent if previous is None else consistent - momentum * previous
        previous = consistent
        # Keep the phase, and impose the target magnitude.
        spectrum = accelerated * (magnitude * (power(accelerated) + 1e-30).rsqrt())
        if free is not None:
            spectrum = torch.where(free, spectrum, start)
    return istft(spectrum, window, hop, samples)


def triangular_weights(positions: Tensor, points: int) -> Tensor:
    """Returns weights for linear interpolation: `values @ weights` reads (..., points) values at `positions`.

    Positions are fractional indices from 0 to `points - 1`. A shape of (N,) gives weights (points, N), and
    (B, 1, N) gives (B, points, N).
    """
    indices = torch.arange(points, device=positions.device)[:, None]
    return (1 - (positions - indices).abs()).relu()


def slice_segments(x: Tensor, starts: Tensor, length: int, margin: int = 0) -> Tensor:
    """Cuts one segment out of each example, from (B, ..., T) to (B, ..., length + 2 * margin).

    The segments begin at `starts` (B,). Each gains `margin` steps of context on both sides, which are zeros where
    they pass the ends of `x`.
    """
    offsets = torch.arange(length + 2 * margin, device=x.device)
    other_axes = [1] * (x.ndim - 1)
    index = starts.view(-1, *other_axes) + offsets
    return F.pad(x, (margin, margin)).gather(-1, index.expand(*x.shape[:-1], -1))


def downsample_image(x: Tensor) -> Tensor:
    """Halves the height and width of (B, channels, height, width), rounding up, by 3x3 average pooling."""
    return F.avg_pool2d(x, kernel_size=3, stride=2, padding=1, count_include_pad=False)


def instance_norm(width: int) -> nn.Module:
    """Builds instance normalisation for `width` channels, as a GroupNorm with one group each, which is faster."""
    return nn.GroupNorm(width, width, affine=False)


def init_gan_weights(module: nn.Module) -> None:
    """Initialises one layer as DCGAN and pix2pixHD do. Pass it to `nn.Module.apply`."""
    if isinstance(module, nn.Conv2d):
        nn.init.normal_(module.weight, mean=0, std=0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight, mean=1, std=0.02)


class _Fp32OnCuda(nn.RNNBase):
    """Runs an RNN in fp32 on CUDA, and a unidirectional one in pieces if the sequence is too long for cuDNN.

    Under autocast, cuDNN's RNNs use fp16 even when bf16 was asked for. bf16 training has no loss scale, so small
    gradients would underflow to zero.
    """

    def forward(self, input: Any, hx: Any = None) -> Any:
        if not input.is_cuda:
            return super().forward(input, hx)
        time_axis = 1 if self.batch_first else 0
        with fp32(input):
            if self.bidirectional or input.shape[time_axis] <= MAX_CUDNN_STEPS:
                return super().forward(input.float(), hx)
            outputs = []
            for piece in input.float().split(MAX_CUDNN_STEPS, time_axis):
                output, hx = super().forward(piece, hx)
                outputs.append(output)
            return torch.cat(outputs, time_axis), hx


class Fp32GRU(_Fp32OnCuda, nn.GRU):
    """An nn.GRU that ignores autocast on CUDA."""


class Fp32LSTM(_Fp32OnCuda, nn.LSTM):
    """An nn.LSTM that ignores autocast on CUDA."""


class TimeConv(nn.Conv2d):
    """A depthwise convolution over the frames of (B, frames, width), with 7 taps and a dilation of `spacing`.

    CPUs have no fast kernel for dilation, so the frames are folded into `spacing` columns and convolved undilated.
    """

    def __init__(self, width: int, spacing: int = 1) -> None:
        super().__init__(width, width, kernel_size=(7, 1), padding=(3, 0), groups=width)
        self.spacing = spacing

    def forward(self, x: Tensor) -> Tensor:
        frames = x.shape[1]
        x = F.pad(x, (0, 0, 0, -frames % self.spacing))
        x = x.unflatten(1, (-1, self.spacing)).permute(0, 3, 1, 2)  # (B, width, frames / spacing, spacing)
        x = super().forward(x)
        return x.permute(0, 2, 3, 1).flatten(1, 2)[:, :frames]


class ConvNeXt(nn.Module):
    """A 1-D ConvNeXt block on (B, frames, width): depthwise convolution, LayerNorm and MLP, added to the input.

    `spacing` is the dilation of the convolution.
    """

    def __init__(self, width: int, spacing: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.time = TimeConv(width, spacing)
        self.norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)
        self.feed = nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(self.time(x))
        return x + self.feed(self.drop(hidden))
