"""DB-AIAT (Yu et al., ICASSP 2022): a dual-branch attention-in-attention transformer for speech enhancement.

One branch masks the magnitude of the compressed noisy spectrum, and the other adds a complex residual.

Axes: B batch, C feature channels, T frames, F bins (161, or 80 between the encoders and the decoders).
`valid` is a boolean padding mask (B, T), true for the frames that are not padding.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Fp32GRU, check_sizes, power
from .recurrent import states_of

FFT = 320  # n_fft and window length, in samples
HOP = 160  # STFT hop length, in samples
BINS = FFT // 2 + 1
HEADS = 4  # number of attention heads
POWERS = {"sqrt": 0.5, "cubic": 0.3, "none": 1.0}  # the exponent of each power-law compression


@dataclass
class DBAIATConfig:
    """Settings of DB-AIAT."""

    sample_rate: int = 16000  # sample rate of the model in Hz; audio is resampled to it
    width: int = 64  # number of feature channels in the encoders, transformers and decoders; a multiple of 4
    depth: int = 4  # number of blocks, each with a frequency transformer and a time transformer
    # Compression of the STFT magnitude m: sqrt is m^0.5, cubic is m^0.3, none is m, and log1p is log(1 + m).
    compression: Literal["sqrt", "cubic", "none", "log1p"] = "sqrt"
    # length of the chunks that inference feeds the model, in seconds; a shorter file goes through whole
    chunk_seconds: float | None = None


def compress(spectrum: Tensor, kind: str, inverse: bool = False) -> Tensor:
    """Compresses the magnitude of a complex spectrum, or with `inverse` expands it again. The phase is kept."""
    magnitude = (power(spectrum) + 1e-12).sqrt()
    if kind == "log1p":
        new_magnitude = magnitude.expm1() if inverse else magnitude.log1p()
    else:
        exponent = 1 / POWERS[kind] if inverse else POWERS[kind]
        new_magnitude = magnitude**exponent
    return spectrum * (new_magnitude / magnitude)


def analyse(wave: Tensor, compression: str) -> Tensor:
    """Returns the compressed STFT (B, T, F, 2) of waveforms (B, samples), as real and imaginary parts."""
    samples = wave.shape[-1]
    padding = max(FFT - samples, -samples % HOP)  # to at least one window, and a whole number of hops
    wave = F.pad(wave.float(), (0, padding))
    spectrum = torch.stft(wave, FFT, HOP, window=torch.hann_window(FFT, device=wave.device), return_complex=True)
    return torch.view_as_real(compress(spectrum.mT, compression))


def valid_frames(samples: Tensor, frames: int) -> Tensor:
    """Returns the padding mask (B, frames) for examples whose real lengths are `samples` (B,)."""
    last_frame = samples[:, None] // HOP
    return torch.arange(frames, device=samples.device) <= last_frame


def norm_act(width: int, bins: int) -> nn.Sequential:
    """Builds a LayerNorm over frequency followed by a per-channel PReLU, for (B, C, T, F)."""
    return nn.Sequential(nn.LayerNorm(bins), nn.PReLU(width))


class DenseBlock(nn.Module):
    """Four densely connected convolutions on (B, C, T, F), with time dilations of 1, 2, 4 and 8.

    They are causal in time, so padding at the end of an example cannot reach its real frames.
    """

    def __init__(self, width: int, bins: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for index in range(4):
            dilation = 2**index
            layer = nn.Sequential(
                nn.ZeroPad2d((0, 0, dilation, 0)),
                nn.Conv2d(width * (index + 1), width, (2, 3), padding=(0, 1), dilation=(dilation, 1)),
                norm_act(width, bins),
            )
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        feature_maps = [x]
        for layer in self.layers:
            feature_maps.append(layer(torch.cat(feature_maps, 1)))
        return feature_maps[-1]


def encoder(inputs: int, width: int) -> nn.Sequential:
    """Builds a dense encoder that halves the frequency axis, from (B, inputs, T, 161) to (B, C, T, 80)."""
    return nn.Sequential(
        nn.Conv2d(inputs, width, 1),
        norm_act(width, BINS),
        DenseBlock(width, BINS),
        nn.Conv2d(width, width, (1, 3), stride=(1, 2)),
        norm_act(width, BINS // 2),
    )


class Decoder(nn.Module):
    """A dense decoder with sub-pixel upsampling over frequency, from (B, C, T, 80) to (B, T, 161)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Sequential(DenseBlock(width, BINS // 2), nn.Conv2d(width, 2 * width, (1, 3), padding=(0, 1)))
        self.out = nn.Sequential(norm_act(width, BINS), nn.Conv2d(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        # The two halves of the channels become the even and the odd bins.
        x = torch.stack(self.up(x).chunk(2, 1), -1).flatten(-2)  # (B, C, T, 160)
        x = F.pad(x, (1, 0))  # (B, C, T, 161)
        return self.out(x)[:, 0].float()


def _reverse_sequences(x: Tensor, valid: Tensor | None) -> Tensor:
    """Reverses each sequence of (N, length, C) within its own length, so that its padding stays at the end."""
    if valid is None:
        return x.flip(1)
    length = x.shape[1]
    last_valid = valid.sum(1, keepdim=True) - 1
    order = (last_valid - torch.arange(length, device=x.device)) % length
    return x.gather(1, order[..., None].expand_as(x))


class Transformer(nn.Module):
    """A transformer layer on N sequences (N, length, C), whose first feed-forward layer is a bidirectional GRU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)  # the attention's output projection
        nn.init.xavier_uniform_(self.qkv.weight)  # these three as in nn.MultiheadAttention, which the authors use
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.mix.bias)
        # The two directions are separate GRUs, so that the backward one can start at the last real frame.
        self.ahead = Fp32GRU(width, 2 * width, batch_first=True)
        self.back = Fp32GRU(width, 2 * width, batch_first=True)
        self.out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        input_norm, attention_norm, output_norm = self.norms

        qkv = self.qkv(input_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # (N, HEADS, length, C / HEADS) each
        key_mask = None if valid is None else valid[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=key_mask)
        x = attention_norm(x + self.mix(attended.transpose(1, 2).flatten(2)))

        forward_states = states_of(self.ahead, x)
        backward_states = states_of(self.back, _reverse_sequences(x, valid))
        states = torch.cat([forward_states, _reverse_sequences(backward_states, valid)], -1)
        return output_norm(x + self.out(states.relu()))


def valid_mean(x: Tensor, valid: Tensor) -> Tensor:
    """Averages (B, T, F, C) over frequency and over the frames that are not padding, to (B, 1, 1, C)."""
    frame_weights = valid / valid.sum(1, keepdim=True)
    mean = (x.mean(2) * frame_weights[..., None]).sum(1)
    return mean[:, None, None]


class GroupNorm(nn.LayerNorm):
    """Group normalisation of (B, T, F, C) with a single group, whose statistics leave out the padding."""

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:  # type: ignore[override]
        mean = valid_mean(x.float(), valid).mean(-1, keepdim=True)
        centred = x.float() - mean
        variance = valid_mean(centred.square(), valid).mean(-1, keepdim=True)
        scale = (variance + 1e-8).rsqrt() * self.weight
        return torch.addcmul(self.bias, centred, scale)


class Block(nn.Module):
    """Adaptive time-frequency attention (ATFA): a transformer along frequency, beside another along time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequency = Transformer(width)
        self.time = Transformer(width)
        self.frequency_norm = GroupNorm(width)
        self.time_norm = GroupNorm(width)

    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs of the frequency and the time transformer, each (B, T, F, C) like the input."""
        batch, _, bins, _ = x.shape
        frequency_output = self.frequency(x.flatten(0, 1)).view(x.shape)

        time_sequences = x.transpose(1, 2).flatten(0, 1)  # (B * F, T, C)
        time_output = self.time(time_sequences, valid.repeat_interleave(bins, 0))
        time_output = time_output.unflatten(0, (batch, bins)).transpose(1, 2)
        return self.frequency_norm(frequency_output, valid), self.time_norm(time_output, valid)


class Pooler(nn.Module):
    """Adaptive hierarchical attention (AHA): adds a softmax-weighted sum of all blocks' outputs to the last one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)  # the softmax would cancel a bias

    def forward(self, outputs: list[Tensor], valid: Tensor) -> Tensor:
        """Maps one (B, T, F, C) tensor for each block to (B, C, T, F)."""
        scores = torch.stack([self.score(valid_mean(output, valid)) for output in outputs])  # (blocks, B, 1, 1, 1)
        weighted_sum = (scores.softmax(0) * torch.stack(outputs)).sum(0)
        return (outputs[-1] + weighted_sum).permute(0, 3, 1, 2)


class DBAIAT(nn.Module):
    """The DB-AIAT speech enhancer. `forward` works on compressed spectra, and `infer` on waveforms."""

    audio_channels = 1
    chunk_seconds = 4.0  # length of the chunks that inference feeds the model, unless the config gives another

    window: Tensor  # the STFT window, (FFT,)

    def __init__(self, config: DBAIATConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(8000, 192_000), width=(HEADS, 1024), depth=(1, 64))
        if config.width % HEADS:
            raise ValueError(f"--width must be a multiple of {HEADS}")
        self.config = config
        if config.chunk_seconds is not None:
            check_sizes(config, chunk_seconds=(1, 120))
            self.chunk_seconds = config.chunk_seconds
        width = config.width
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)

        self.complex_encoder = encoder(2, width)
        self.magnitude_encoder = encoder(1, width)
        self.merge = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.PReLU())

        self.blocks = nn.ModuleList(Block(width) for _ in range(config.depth))
        self.alpha = nn.Parameter(torch.ones(1))  # weight of the frequency transformers' outputs
        self.beta = nn.Parameter(torch.ones(1))  # weight of the time transformers' outputs
        self.output_map = nn.Sequential(nn.PReLU(), nn.Linear(width, width))

        self.mask_pooler = Pooler(width)
        self.complex_pooler = Pooler(width)
        self.mask_decoder = Decoder(width)
        self.real_decoder = Decoder(width)
        self.imag_decoder = Decoder(width)
        # One (scale, bias) pair for each of the three affine maps in the mask's gated activation.
        self.gates = nn.Parameter(torch.empty(3, 2).uniform_(-1, 1))

    def forward(self, noisy: Tensor, valid: Tensor) -> Tensor:
        """Estimates the clean compressed spectrum from the noisy one. Both are (B, T, F, 2): real and imaginary."""
        real_imag = noisy.permute(0, 3, 1, 2)  # (B, 2, T, F)
        magnitude = real_imag.square().sum(1, keepdim=True).sqrt()
        encoded = torch.cat([self.complex_encoder(real_imag), self.magnitude_encoder(magnitude)], 1)
        merged = self.merge(encoded).permute(0, 2, 3, 1).contiguous()  # (B, T, 80, C)

        x = merged
        outputs = []
        for block in self.blocks:
            frequency_output, time_output = block(x, valid)
            output = self.output_map(merged + self.alpha * frequency_output + self.beta * time_output)
            outputs.append(output)
            x = 2 * output  # the authors' code computes two identical branches and adds them

        # Magnitude branch: a mask between 0 and 1.
        mask_logits = self.mask_decoder(self.mask_pooler(outputs, valid))
        (gate_scale, gate_bias), (value_scale, value_bias), (output_scale, output_bias) = self.gates
        gate = (gate_scale * mask_logits + gate_bias).sigmoid()
        value = (value_scale * mask_logits + value_bias).tanh()
        mask = (output_scale * gate * value + output_bias).sigmoid()
        masked = mask[..., None] * noisy

        # Complex branch: a residual, which can also correct the phase.
        pooled = self.complex_pooler(outputs, valid)
        residual = torch.stack([self.real_decoder(pooled), self.imag_decoder(pooled)], -1)
        return masked + residual

    def infer(self, wave: Tensor) -> Tensor:
        """Enhances speech at about unit RMS, (B, 1, samples), and returns it as one source, (B, 1, 1, samples)."""
        noisy = analyse(wave[:, 0], self.config.compression)
        valid = noisy.new_ones(noisy.shape[:2], dtype=torch.bool)
        estimate = torch.view_as_complex(self(noisy, valid).contiguous())
        spectrum = compress(estimate, self.config.compression, inverse=True)
        enhanced = torch.istft(spectrum.mT, FFT, HOP, window=self.window)
        return enhanced[:, None, None, : wave.shape[-1]]
