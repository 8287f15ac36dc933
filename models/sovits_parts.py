"""The building blocks of so-vits-svc. Features are (B, width, T), and `mask` (B, 1, T) is 0 on padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

HEADS, REACH = 2, 4
STRIDES = (8, 8, 4, 2)


def conv(inputs: int, outputs: int, size: int = 1, dilation: int = 1, bias: bool = True) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation, bias=bias)


def zero_conv(inputs: int, outputs: int) -> nn.Conv1d:
    layer = conv(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Dropout(nn.Dropout):
    """On a CPU, where drawing is the slow part, each 64 random bits decide four values."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        draws = torch.randint(-(2**63), 2**63 - 1, (x.numel() // 4 + 1,)).view(torch.int16)[: x.numel()]
        return x * (draws.view(x.shape) >= int((self.p - 0.5) * 2**16)).to(x.dtype) / (1 - self.p)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


class Attention(nn.Module):
    """Either causal, or two-way with learned keys and values for the `REACH` nearest positions on each side."""

    def __init__(self, width: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.causal, self.drop, depth = causal, Dropout(dropout), width // HEADS
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        if not causal:
            self.near_keys, self.near_values = (
                nn.Parameter(torch.randn(2 * REACH + 1, depth) * depth**-0.5) for _ in range(2)
            )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.inputs(x.mT).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        frames, dropout = x.shape[-1], self.drop.p * self.training
        if self.causal and dropout and x.is_cpu:  # where torch has no fused kernel, and would leave bf16
            future = query.new_full((frames, frames), -torch.inf).triu(1)
            mixed = self.drop((query * query.shape[-1] ** -0.5 @ key.mT + future).softmax(-1)) @ value
        elif self.causal:  # padding comes last, so no real frame sees it
            mixed = F.scaled_dot_product_attention(query, key, value, None, dropout, True)
        else:
            query = query * query.shape[-1] ** -0.5
            near = torch.arange(frames, device=x.device)[:, None] + torch.arange(-REACH, REACH + 1, device=x.device)
            inside, near = (near >= 0) & (near < frames), near.clamp(0, frames - 1).expand(len(x), HEADS, -1, -1)
            logits = (query @ key.mT).scatter_add(-1, near, query @ self.near_keys.T * inside)
            weights = self.drop(logits.masked_fill(mask[:, None] == 0, -1e4).softmax(-1))
            mixed = weights @ value + (weights.gather(-1, near) * inside) @ self.near_values
        return self.output(mixed.transpose(1, 2).flatten(2)).mT


class TransformerLayer(nn.Module):
    def __init__(self, width: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.attention, self.drop = Attention(width, causal, dropout), Dropout(dropout)
        self.first_norm, self.second_norm = ChannelNorm(width), ChannelNorm(width)
        self.expand, self.shrink = nn.Conv1d(width, 4 * width, 3), nn.Conv1d(4 * width, width, 3)
        self.padding = (2, 0) if causal else (1, 1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.first_norm(x + self.drop(self.attention(x, mask)))
        hidden = self.drop(self.expand(F.pad(x * mask, self.padding)).relu())
        return self.second_norm(x + self.drop(self.shrink(F.pad(hidden * mask, self.padding))))


class Transformer(nn.Module):
    """With a final 1x1 convolution to `outputs`."""

    def __init__(self, width: int, outputs: int, depth: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(width, causal, dropout) for _ in range(depth))
        self.head = conv(width, outputs)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x) * mask


class Predictor(nn.Module):
    """A causal transformer that knows the singer."""

    def __init__(self, width: int, outputs: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.start, self.singer = conv(width, width, 3), conv(width, width)
        self.transformer = Transformer(width, outputs, depth, True, dropout)

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor) -> Tensor:
        return self.transformer(self.start(x * mask) + self.singer(singer), mask).float()


class WaveNet(nn.Module):
    def __init__(self, width: int, depth: int, size: int) -> None:
        super().__init__()
        self.singer = weight_norm(conv(width, 2 * width * depth))
        self.gates = nn.ModuleList(weight_norm(conv(width, 2 * width, size)) for _ in range(depth))
        self.outputs = nn.ModuleList(weight_norm(conv(width, width * (1 + (i < depth - 1)))) for i in range(depth))

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor) -> Tensor:
        skips, width, terms = torch.zeros_like(x), x.shape[1], self.singer(singer).chunk(len(self.gates), 1)
        for gate, output, term in zip(self.gates, self.outputs, terms, strict=True):
            signal, opening = (gate(x * mask) + term).chunk(2, 1)
            both = output(signal.tanh() * opening.sigmoid())
            x, skips = x + both[:, :width], skips + both[:, -width:]
        return skips * mask


class Coupling(nn.Module):
    """Shifts the second half of the channels by a function of the first. A `sign` of -1 undoes it."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.start, self.net, self.end = conv(width // 2, width), WaveNet(width, depth, 5), zero_conv(width, width // 2)

    def forward(self, x: Tensor, singer: Tensor, mask: Tensor, sign: int) -> Tensor:
        first, second = x.chunk(2, 1)
        return torch.cat([first, second + sign * self.end(self.net(self.start(first), singer, mask))], 1) * mask


class Synthesiser(nn.Module):
    """From z to the controls of a harmonic or a noise source."""

    def __init__(self, width: int, depth: int, head: nn.Conv1d, dropout: float) -> None:
        super().__init__()
        self.start, self.end, self.head = conv(width, width, 3), zero_conv(width, width), head
        self.layers = nn.ModuleList(
            nn.Sequential(conv(width, width, 3), ChannelNorm(width), nn.ReLU(), Dropout(dropout)) for _ in range(depth)
        )

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        x = self.start(z * mask)
        for index, layer in enumerate(self.layers):
            x = (x + layer(x * mask)) / 2 if index else layer(x * mask)
        return self.head(self.end(x) * mask).float()


class Residual(nn.Sequential):
    """LeakyReLU and a convolution for each dilation, added to the input."""

    def __init__(self, width: int, size: int, *dilations: int) -> None:
        pairs = [(nn.LeakyReLU(0.1), weight_norm(conv(width, width, size, dilation))) for dilation in dilations]
        super().__init__(*(layer for pair in pairs for layer in pair))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Stage(nn.Module):
    def __init__(self, width: int, conditions: int, stride: int) -> None:
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2))
        self.join = conv(width + conditions, width, 3, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(Residual(width, size, dilation, 1) for dilation in (1, 3, 5))) for size in (3, 7, 11)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.join(torch.cat([self.up(F.leaky_relu(x, 0.1)), condition], 1))
        first, second, third = (block(x) for block in self.blocks)
        return (first + second + third) / 3


class Decoder(nn.Module):
    """HiFi-GAN, told at each of its five rates what the synthesisers made."""

    def __init__(self, inputs: int, width: int, conditions: int) -> None:
        super().__init__()
        self.downs = nn.ModuleList(
            nn.Sequential(weight_norm(nn.Conv1d(conditions, conditions, 2 * s, s, s // 2)), Residual(conditions, 3, 1))
            for s in reversed(STRIDES)
        )
        self.start, self.singer = conv(inputs, width, 7), conv(inputs, width)
        self.join = conv(width + conditions, width, 3)
        self.stages = nn.ModuleList(Stage(width // 2 ** (i + 1), conditions, s) for i, s in enumerate(STRIDES))
        self.end = conv(width // 16, 1, 7, bias=False)

    def forward(self, z: Tensor, condition: Tensor, singer: Tensor) -> Tensor:
        """(B, inputs, T) and (B, conditions, 512 T) to (B, 512 T)."""
        conditions = [condition]
        for down in self.downs:
            conditions.append(down(conditions[-1]))
        x = self.join(torch.cat([self.start(z) + self.singer(singer), conditions.pop()], 1))
        for stage in self.stages:
            x = stage(x, conditions.pop())
        return self.end(F.leaky_relu(x))[:, 0].float().tanh()
