"""The layers of Hybrid Transformer Demucs: the levels of its two U-Nets, and the cross-domain transformer.

Axes: B batch, F frequency bins, T frames, C feature channels, N tokens. Features are (B, F, T, C), with F = 1 in the
waveform branch. Convolution modules only hold weights, in the shapes of the authors' checkpoints. They expect the
channels first, so they are never called: `pointwise` and `_convolve` apply their weights instead.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import fp32

LEVELS = 4  # number of levels in each U-Net
HEADS = 8  # number of attention heads
STRIDE = 4  # downsampling by each level, over frequency in the spectral branch and over time in the other
_KERNEL = 2 * STRIDE  # kernel size of the strided convolutions
_CACHE_VALUES = 2**20  # tensor elements that stay in a CPU's cache through a chain of element-wise steps
_MIN_ONEDNN_VALUES = 20_480  # PyTorch uses oneDNN only for a convolution's input of more values than this


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Computes `F.linear(x, weight, bias)`, on a CPU as a 1x1 convolution, which runs on oneDNN instead of MKL.

    The dilation changes no result. Without it, PyTorch would send a 1x1 convolution on one thread back to MKL.
    """
    if not x.is_cpu or x.numel() <= _MIN_ONEDNN_VALUES:
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    output = F.conv2d(image, weight[:, :, None, None], bias, dilation=(2, 1))
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def pointwise(layer: Any, x: Tensor) -> Tensor:
    """Applies a linear layer, or a convolution with a kernel of one, to the last axis."""
    return _linear(x, layer.weight.flatten(1), layer.bias)


def _convolve(layer: Any, x: Tensor) -> Tensor:
    """Applies a convolution, transposed or not, to (B, F, T, C). A 1-D one runs along time, in each bin by itself."""
    function: Any = F.conv_transpose2d if layer.transposed else F.conv2d
    image = x.permute(0, 3, 1, 2)  # (B, C, F, T)
    if layer.weight.ndim == 4:  # a 2-D convolution
        output = function(image, layer.weight, layer.bias, stride=layer.stride, padding=layer.padding)
    elif layer.stride[0] > 1 and x.is_cpu and torch.is_autocast_enabled("cpu"):
        # With a stride along the last axis, oneDNN's bf16 kernels for AMX give wrong results at some channel counts,
        # such as 8 and 12. So time and frequency swap places here, which is slower, but right.
        options = {"stride": (*layer.stride, 1), "padding": (*layer.padding, 0)}
        output = function(x.permute(0, 3, 2, 1), layer.weight[..., None], layer.bias, **options).mT
    else:
        options = {"stride": (1, *layer.stride), "padding": (0, *layer.padding), "dilation": (1, *layer.dilation)}
        output = function(image, layer.weight[:, :, None], layer.bias, **options)
    return output.permute(0, 2, 3, 1)


def _in_pieces(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function that treats each bin of (B, F, T, C) by itself.

    Inference on a CPU gives it a few bins at a time, so that its intermediate results stay in the cache.
    """
    bins_per_piece = max(_CACHE_VALUES // x[:, 0].numel(), 1)
    if not x.is_cpu or torch.is_grad_enabled() or bins_per_piece >= x.shape[1]:
        return function(x)
    return torch.cat([function(piece) for piece in x.split(bins_per_piece, 1)], 1)


class GroupNorm(nn.LayerNorm):
    """Group normalisation of (..., T, C) with a single group: over both axes, with a gain and bias for each channel."""

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[-2:]
        return F.layer_norm(x, shape, self.weight.expand(shape), self.bias.expand(shape))


class LayerScale(nn.Module):
    """A learned scale for each channel of a residual branch, which starts out small."""

    def __init__(self, width: int, initial: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), initial))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        """Adds the scaled branch to `x`."""
        return torch.addcmul(x, branch, self.scale.to(x.dtype))


def _fold_norm(x: Tensor, layer: Any, norm: GroupNorm) -> tuple[Tensor, Tensor]:
    """Returns `inputs` and `weight` for which `F.linear(inputs, weight, norm.bias)` is `norm(pointwise(layer, x))`.

    The layer widens (B, F, T, C) sixteen-fold. It is linear, so the mean and variance of its output follow from the
    mean and the Gram matrix of its narrow input, and the wide output needs no pass of its own.
    """
    with fp32(x):
        inputs = F.pad(x.float(), (0, 1), value=1)  # the bias becomes the weight of a constant channel
        weight = torch.cat([layer.weight.flatten(1), layer.bias[:, None]], 1)
        count = x.shape[2] * len(weight)  # number of output values that are normalised together
        mean = inputs.mean(2, keepdim=True) @ weight.mean(0)[:, None]  # (B, F, 1, 1)
        gram = inputs.mT @ inputs  # (B, F, C + 1, C + 1)
        mean_square = (gram * (weight.T @ weight)).sum((2, 3), keepdim=True) / count
        variance = (mean_square - mean.square()).clamp(min=0)

        # One more channel holds the mean, which a weight of -1 subtracts.
        inputs = torch.cat([inputs, mean.expand(*x.shape[:3], 1)], -1)
        weight = F.pad(weight, (0, 1), value=-1)
        return inputs * (variance + 1e-5).rsqrt(), weight * norm.weight[:, None]


class ResidualUnit(nn.Sequential):
    """A dilated convolution along time through an eighth of the channels, added to its input (B, F, T, C)."""

    def __init__(self, width: int, dilation: int) -> None:
        hidden = max(width // 8, 1)
        super().__init__(
            nn.Conv1d(width, hidden, 3, padding=dilation, dilation=dilation),
            GroupNorm(hidden),
            nn.GELU(),
            nn.Conv1d(hidden, 2 * width, 1),
            GroupNorm(2 * width),
            nn.GLU(),
            LayerScale(width, 1e-3),
        )

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        compress, first_norm, gelu, expand, second_norm, _, layer_scale = layers
        hidden = gelu(first_norm(_convolve(compress, x)))

        # `expand`, `second_norm` and `layer_scale` are folded into one matmul for each half of the GLU.
        inputs, weight = _fold_norm(hidden, expand, second_norm)
        value_weight, gate_weight = weight.chunk(2)
        value_bias, gate_bias = second_norm.bias.chunk(2)
        value = _linear(inputs, layer_scale.scale[:, None] * value_weight, layer_scale.scale * value_bias)
        gate = _linear(inputs, gate_weight, gate_bias)
        return torch.addcmul(x, value, gate.sigmoid())


def _dconv(width: int) -> nn.Sequential:
    """Builds Demucs' compressed residual branch on (B, F, T, C), in which each bin is an example of its own."""
    units = nn.Sequential(ResidualUnit(width, dilation=1), ResidualUnit(width, dilation=2))
    return nn.Sequential(OrderedDict(layers=units))


class EncoderLevel(nn.Module):
    """Downsamples (B, F, T, inputs) by four, over frequency if it is `spectral` and else over time."""

    def __init__(self, inputs: int, outputs: int, spectral: bool) -> None:
        super().__init__()
        self.spectral = spectral
        self.conv: nn.Module
        self.rewrite: nn.Module
        if spectral:
            self.conv = nn.Conv2d(inputs, outputs, (_KERNEL, 1), (STRIDE, 1), padding=(STRIDE // 2, 0))
            self.rewrite = nn.Conv2d(outputs, 2 * outputs, 1)
        else:
            self.conv = nn.Conv1d(inputs, outputs, _KERNEL, STRIDE, padding=STRIDE // 2)
            self.rewrite = nn.Conv1d(outputs, 2 * outputs, 1)
        self.dconv = _dconv(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if not self.spectral:
            x = F.pad(x, (0, 0, 0, -x.shape[2] % STRIDE))
        return _in_pieces(self._refine, _convolve(self.conv, x))

    def _refine(self, x: Tensor) -> Tensor:
        x = self.dconv(F.gelu(x))
        return F.glu(pointwise(self.rewrite, x))


class DecoderLevel(nn.Module):
    """Upsamples (B, F, T, inputs) by four, over frequency if it is `spectral` and else over time."""

    def __init__(self, inputs: int, outputs: int, spectral: bool) -> None:
        super().__init__()
        self.conv_tr: nn.Module
        self.rewrite: nn.Module
        if spectral:
            self.conv_tr = nn.ConvTranspose2d(inputs, outputs, (_KERNEL, 1), (STRIDE, 1), padding=(STRIDE // 2, 0))
            self.rewrite = nn.Conv2d(inputs, 2 * inputs, 3, padding=1)
        else:
            self.conv_tr = nn.ConvTranspose1d(inputs, outputs, _KERNEL, STRIDE, padding=STRIDE // 2)
            self.rewrite = nn.Conv1d(inputs, 2 * inputs, 3, padding=1)
        self.dconv = _dconv(inputs)

    def forward(self, x: Tensor) -> Tensor:
        x = _in_pieces(lambda bins: self.dconv(F.glu(bins)), _convolve(self.rewrite, x))
        return _convolve(self.conv_tr, x)


class Attention(nn.Module):
    """Fused multi-head attention, with the parameters of nn.MultiheadAttention."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        """Takes the queries from `x` (B, N, C), and the keys and values from `context` (B, any length, C)."""
        heads = []
        projections = zip(self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        for tokens, (weight, bias) in zip((x, context, context), projections, strict=True):
            projected = _linear(tokens, weight, bias).unflatten(-1, (HEADS, -1))
            heads.append(projected.transpose(1, 2).contiguous())  # (B, HEADS, N, C / HEADS)
        query, key, value = heads
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout if self.training else 0)
        return pointwise(self.out_proj, attended.transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer with LayerScale, which attends to its own branch or with `cross` to the other."""

    def __init__(self, width: int, dropout: float, cross: bool) -> None:
        super().__init__()
        self.cross = cross
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        if cross:
            self.cross_attn = Attention(width, dropout)
            self.norm3 = nn.LayerNorm(width)
        else:
            self.self_attn = Attention(width, dropout)
        self.linear1 = nn.Linear(width, 4 * width)
        self.linear2 = nn.Linear(4 * width, width)
        self.gamma_1 = LayerScale(width, 1e-4)  # adds the attention's output to the residual stream
        self.gamma_2 = LayerScale(width, 1e-4)  # adds the feed-forward network's output
        self.norm_out = GroupNorm(width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        """Updates one branch's tokens (B, N, C), given those of the other."""
        queries = self.norm1(x)
        attended = self.cross_attn(queries, self.norm2(other)) if self.cross else self.self_attn(queries, queries)
        x = self.gamma_1(x, self.drop(attended))

        feed_forward_norm = self.norm3 if self.cross else self.norm2
        hidden = F.gelu(pointwise(self.linear1, feed_forward_norm(x)))
        x = self.gamma_2(x, self.drop(pointwise(self.linear2, self.drop(hidden))))
        return self.norm_out(x)


def _angles(positions: int, frequencies: int, divisor: int, device: torch.device) -> Tensor:
    """The angles (positions, frequencies) of a sinusoidal position code: position * 10000 ** (-k / divisor)."""
    rates = 10_000 ** (-torch.arange(frequencies, device=device) / divisor)
    return torch.arange(positions, device=device)[:, None] * rates


def _spectral_positions(bins: int, frames: int, width: int, device: torch.device) -> Tensor:
    """A position code (F, T, C) whose first half is for the frame, and whose second is for the bin."""

    def code(positions: int) -> Tensor:
        angles = _angles(positions, width // 4, width // 4, device)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)  # (positions, C / 2)

    return torch.cat(torch.broadcast_tensors(code(frames)[None], code(bins)[:, None]), -1)


def _temporal_positions(frames: int, width: int, device: torch.device) -> Tensor:
    """A position code (T, C) of cosines and then sines."""
    angles = _angles(frames, width // 2, width // 2 - 1, device)
    return torch.cat([angles.cos(), angles.sin()], -1)


class CrossTransformer(nn.Module):
    """A transformer for each branch. In every second layer, each attends to the other."""

    def __init__(self, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.norm_in = nn.LayerNorm(width)
        self.norm_in_t = nn.LayerNorm(width)
        self.layers = nn.ModuleList(TransformerLayer(width, dropout, cross=index % 2 == 1) for index in range(depth))
        self.layers_t = nn.ModuleList(TransformerLayer(width, dropout, cross=index % 2 == 1) for index in range(depth))

    def forward(self, spectral: Tensor, temporal: Tensor) -> tuple[Tensor, Tensor]:
        """Maps the features (B, F, T, C) of both branches to the same shapes. Each (bin, frame) pair is a token."""
        _, bins, frames, width = spectral.shape
        spectral = self.norm_in(spectral) + _spectral_positions(bins, frames, width, spectral.device)
        temporal = self.norm_in_t(temporal) + _temporal_positions(temporal.shape[2], width, temporal.device)

        spectral = spectral.flatten(1, 2)  # (B, N, C)
        temporal = temporal.flatten(1, 2)
        for spectral_layer, temporal_layer in zip(self.layers, self.layers_t, strict=True):
            # Each branch attends to the other as it was before this layer.
            spectral, temporal = spectral_layer(spectral, temporal), temporal_layer(temporal, spectral)
        return spectral.unflatten(1, (bins, frames)), temporal[:, None]
