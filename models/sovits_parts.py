"""The building blocks of so-vits-svc, which come from VITS, VISinger 2 and HiFi-GAN.

Axes: B batch, T frames. Hidden features are (B, width, T), `singer` is an embedding (B, width, 1), and `mask` (B, 1, T)
is 0 on padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from .layers import fp32

HEADS = 2  # number of attention heads
REACH = 4  # relative position embeddings cover this many frames on each side
STRIDES = (8, 8, 4, 2)  # the decoder's upsampling factors, whose product is the hop length


def conv(inputs: int, outputs: int, size: int = 1, dilation: int = 1, bias: bool = True) -> nn.Conv1d:
    """Builds a 1-D convolution with an odd kernel `size`, padded so that it keeps the length."""
    return nn.Conv1d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation, bias=bias)


def zero_conv(inputs: int, outputs: int) -> nn.Conv1d:
    """Builds a 1x1 convolution whose weight and bias start at zero."""
    layer = conv(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Dropout(nn.Dropout):
    """Dropout that is faster on a CPU, where random numbers are the slow part: each 64-bit draw decides four values."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        random_int64 = torch.randint(-(2**63), 2**63 - 1, (x.numel() // 4 + 1,))
        random_int16 = random_int64.view(torch.int16)[: x.numel()].view(x.shape)
        threshold = int((self.p - 0.5) * 2**16)  # a uniform int16 falls below this with probability p
        keep_mask = (random_int16 >= threshold).to(x.dtype)
        return x * keep_mask / (1 - self.p)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of (B, width, T)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


class Attention(nn.Module):
    """Multi-head self-attention on (B, width, T).

    It is either causal, with no position encoding, or bidirectional, with relative position embeddings for the keys and
    values within `REACH` frames (Shaw et al., 2018).
    """

    def __init__(self, width: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.causal = causal
        self.drop = Dropout(dropout)
        self.inputs = nn.Linear(width, 3 * width)  # the query, key and value projections
        self.output = nn.Linear(width, width)
        self.inputs.weight.detach().mul_(3**0.5)  # from PyTorch's default range to Xavier's for each projection
        if causal:  # the keys start as copies of the queries, so that each frame first attends to itself
            for parameter in self.inputs.parameters():
                query, key, _ = parameter.detach().chunk(3)
                key.copy_(query)
        else:
            head_width = width // HEADS
            self.near_keys = nn.Parameter(torch.randn(2 * REACH + 1, head_width) * head_width**-0.5)
            self.near_values = nn.Parameter(torch.randn(2 * REACH + 1, head_width) * head_width**-0.5)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        qkv = self.inputs(x.mT).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # (B, HEADS, T, head_width) each
        if self.causal:
            attended = self._causal_attention(query, key, value)
        else:
            attended = self._relative_attention(query, key, value, mask)
        return self.output(attended.transpose(1, 2).flatten(2)).mT

    def _causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends to the past, on (B, HEADS, T, head_width). Padding comes last, so it needs no padding mask."""
        dropout = self.drop.p if self.training else 0.0
        if not (dropout and query.is_cpu):
            return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)

        # PyTorch has no fused CPU kernel with dropout, and its fallback would compute in fp32 rather than bf16.
        _, _, frames, head_width = query.shape
        causal_mask = query.new_full((frames, frames), -torch.inf).triu(1)
        logits = query * head_width**-0.5 @ key.mT + causal_mask
        return self.drop(logits.softmax(-1)) @ value

    def _relative_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attends to every real frame, with relative position embeddings, on (B, HEADS, T, head_width)."""
        batch, _, frames, head_width = query.shape
        query = query * head_width**-0.5

        # For each frame, the indices of its neighbours, and a mask of those that lie inside the sequence.
        offsets = torch.arange(-REACH, REACH + 1, device=query.device)
        neighbours = torch.arange(frames, device=query.device)[:, None] + offsets  # (T, 2 * REACH + 1)
        neighbour_mask = ((neighbours >= 0) & (neighbours < frames)).to(query.dtype)
        neighbours = neighbours.clamp(0, frames - 1).expand(batch, HEADS, -1, -1)

        logits = query @ key.mT  # (B, HEADS, T, T)
        relative_logits = query @ self.near_keys.T * neighbour_mask
        logits = logits.scatter_add(-1, neighbours, relative_logits)
        weights = self.drop(logits.masked_fill(mask[:, None] == 0, -1e4).softmax(-1))

        attended = weights @ value
        neighbour_weights = weights.gather(-1, neighbours) * neighbour_mask
        return attended + neighbour_weights @ self.near_values


class TransformerLayer(nn.Module):
    """A post-norm transformer layer on (B, width, T), whose feed-forward layers are convolutions of size 3."""

    def __init__(self, width: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, causal, dropout)
        self.drop = Dropout(dropout)
        self.first_norm = ChannelNorm(width)
        self.second_norm = ChannelNorm(width)
        self.expand = nn.Conv1d(width, 4 * width, 3)
        self.shrink = nn.Conv1d(4 * width, width, 3)
        self.padding = (2, 0) if causal else (1, 1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.first_norm(x + self.drop(self.attention(x, mask)))
        hidden = self.expand(F.pad(x * mask, self.padding))
        hidden = self.drop(hidden.relu())
        hidden = self.shrink(F.pad(hidden * mask, self.padding))
        return self.second_norm(x + self.drop(hidden))


class Transformer(nn.Module):
    """A stack of transformer layers and a final 1x1 convolution, from (B, width, T) to (B, outputs, T)."""

    def __init__(self, width: int, outputs: int, depth: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(width, causal, dropout) for _ in range(depth))
        self.head = conv(width, outputs)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x) * mask


class Predictor(nn.Module):
    """A causal transformer conditioned on the singer, from (B, width, T) to (B, outputs, T)."""

    def __init__(self, width: int, outputs: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.start = conv(width, width, 3)
        self.singer = conv(width, width)
        self.transformer = Transformer(width, outputs, depth, causal=True, dropout=dropout)

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor) -> Tensor:
        x = self.start(x * mask) + self.singer(singer)
        return self.transformer(x, mask).float()


class WaveNet(nn.Module):
    """A non-causal, undilated WaveNet on (B, width, T), conditioned on the singer. It returns the sum of its skips."""

    def __init__(self, width: int, depth: int, size: int) -> None:
        super().__init__()
        self.singer = weight_norm(conv(width, 2 * width * depth))  # the conditioning of all layers at once
        self.gates = nn.ModuleList(weight_norm(conv(width, 2 * width, size)) for _ in range(depth))
        # Each layer outputs a residual and a skip connection, except the last, which needs only the skip.
        self.outputs = nn.ModuleList()
        for index in range(depth):
            channels = 2 * width if index < depth - 1 else width
            self.outputs.append(weight_norm(conv(width, channels)))

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor) -> Tensor:
        width = x.shape[1]
        skip_sum = torch.zeros_like(x)
        conditions = self.singer(singer).chunk(len(self.gates), 1)
        for gate_conv, output_conv, condition in zip(self.gates, self.outputs, conditions, strict=True):
            signal, gate = (gate_conv(x * mask) + condition).chunk(2, 1)
            residual_and_skip = output_conv(signal.tanh() * gate.sigmoid())
            x = x + residual_and_skip[:, :width]
            skip_sum = skip_sum + residual_and_skip[:, -width:]
        return skip_sum * mask


class Coupling(nn.Module):
    """An additive coupling layer of the flow, which shifts half the channels by a function of the other half."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.start = conv(width // 2, width)
        self.net = WaveNet(width, depth, size=5)
        self.end = zero_conv(width, width // 2)  # so that the flow starts as the identity

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor, sign: int) -> Tensor:
        """Applies the layer to (B, width, T) if `sign` is 1, and inverts it if `sign` is -1."""
        first_half, second_half = x.chunk(2, 1)
        shift = self.end(self.net(self.start(first_half), singer, mask))
        return torch.cat([first_half, second_half + sign * shift], 1) * mask


class Synthesiser(nn.Module):
    """Predicts the controls of a DSP synthesiser from z (B, width, T). The layer `head` sets how many there are."""

    def __init__(self, width: int, depth: int, head: nn.Conv1d, dropout: float) -> None:
        super().__init__()
        self.start = conv(width, width, 3)
        self.end = zero_conv(width, width)
        self.head = head
        self.layers = nn.ModuleList(
            nn.Sequential(conv(width, width, 3), ChannelNorm(width), nn.ReLU(), Dropout(dropout)) for _ in range(depth)
        )

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        x = self.start(z * mask)
        for index, layer in enumerate(self.layers):
            output = layer(x * mask)
            x = output if index == 0 else (x + output) / 2  # every layer but the first is averaged with its input
        return self.head(self.end(x) * mask).float()


class Residual(nn.Sequential):
    """A residual unit on (B, width, length): a LeakyReLU and a convolution for each dilation, added to the input."""

    def __init__(self, width: int, size: int, *dilations: int) -> None:
        layers: list[nn.Module] = []
        for dilation in dilations:
            layers.append(nn.LeakyReLU(0.1))
            layers.append(weight_norm(conv(width, width, size, dilation)))
        super().__init__(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Stage(nn.Module):
    """One upsampling stage of HiFi-GAN: a transposed convolution, then multi-receptive-field fusion (MRF)."""

    def __init__(self, width: int, conditions: int, stride: int) -> None:
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(2 * width, width, 2 * stride, stride=stride, padding=stride // 2))
        self.join = conv(width + conditions, width, 3, bias=False)  # merges in the DSP signals
        self.blocks = nn.ModuleList()
        for kernel_size in (3, 7, 11):
            units = [Residual(width, kernel_size, dilation, 1) for dilation in (1, 3, 5)]
            self.blocks.append(nn.Sequential(*units))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """Maps (B, 2 * width, length) and DSP signals at the higher rate to (B, width, length * stride)."""
        x = self.up(F.leaky_relu(x, 0.1))
        x = self.join(torch.cat([x, condition], 1))
        small_kernels, medium_kernels, large_kernels = self.blocks
        return (small_kernels(x) + medium_kernels(x) + large_kernels(x)) / 3


class Decoder(nn.Module):
    """A HiFi-GAN generator that is conditioned on the DSP synthesisers' signals at each of its five resolutions."""

    def __init__(self, inputs: int, width: int, conditions: int) -> None:
        super().__init__()
        self.is_narrow = width < 128 or conditions < 32
        self.downs = nn.ModuleList()  # these take the DSP signals from the sample rate down to the frame rate
        for stride in reversed(STRIDES):
            downsample = weight_norm(nn.Conv1d(conditions, conditions, 2 * stride, stride=stride, padding=stride // 2))
            self.downs.append(nn.Sequential(downsample, Residual(conditions, 3, 1)))

        self.start = conv(inputs, width, 7)
        self.singer = conv(inputs, width)
        self.join = conv(width + conditions, width, 3)
        self.stages = nn.ModuleList()
        for stride in STRIDES:
            width //= 2
            self.stages.append(Stage(width, conditions, stride))
        self.end = conv(width, 1, 7, bias=False)

    def forward(self, z: Tensor, condition: Tensor, singer: Tensor) -> Tensor:
        """Maps z (B, inputs, T) and the DSP signals (B, conditions, 512 * T) to a waveform (B, 512 * T)."""
        # oneDNN's bf16 kernels for AMX give wrong results for strided convolutions of a few channels.
        if self.is_narrow and z.is_cpu:
            with fp32(z):
                return self._decode(z.float(), condition.float(), singer.float())
        return self._decode(z, condition, singer)

    def _decode(self, z: Tensor, condition: Tensor, singer: Tensor) -> Tensor:
        pyramid = [condition]  # from the highest resolution to the lowest, and popped in the opposite order
        for down in self.downs:
            pyramid.append(down(pyramid[-1]))

        x = self.start(z) + self.singer(singer)
        x = self.join(torch.cat([x, pyramid.pop()], 1))
        for stage in self.stages:
            x = stage(x, pyramid.pop())
        return self.end(F.leaky_relu(x))[:, 0].float().tanh()
