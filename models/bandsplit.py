"""A small band-split masking network for enhancement and separation, at any sample rate and channel count.

The STFT's power is pooled to roughly log-spaced frequency points, which are split into bands. Blocks mix the bands'
embeddings over time and across bands. A head predicts a real mask for each source at each point, and the masks are
interpolated back to the STFT's bins.

Axes: B batch, S sources, C audio channels, T frames, F bins, K bands, P frequency points per band, W width.
"""

from dataclasses import dataclass, field

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import TimeConv, check_sizes, fp32, istft, power, stft

_SILENCE_DB = 60  # at inference, a frame this far under its chunk's mean power counts as silence


@dataclass
class BandSplitConfig:
    """Settings of the band-split masking network."""

    sample_rate: int = 16000  # sample rate of the model in Hz; audio is resampled to it
    audio_channels: int = 1  # number of audio channels that the model reads and writes
    frame_ms: float = 32.0  # STFT window length in milliseconds; n_fft is the nearest power of two
    hops_per_frame: int = 2  # n_fft divided by the STFT hop length; a power of two
    bands: int = 4  # number of frequency bands, each with its own input and output projection
    points: int = 32  # number of frequency points per band at which power is read and the mask is predicted
    width: int = 128  # size of each band's embedding
    depth: int = 4  # number of blocks, each mixing over time and then across bands
    local_width: int = 0  # channels of the 2-D convolutions that refine the mask; 0 leaves them out
    # Names of the sources that the model outputs, in order.
    sources: tuple[str, ...] = field(default=("speech",), metadata={"cmd": False})


def interpolation(bins: int, points: int) -> Tensor:
    """Returns triangular weights (points, bins) that interpolate from frequency points to STFT bins.

    The lowest points lie one bin apart. The rest lie a constant ratio apart, and the last is on the highest bin.
    """

    def centres_for(ratio: float) -> list[float]:
        centres = [0.0]
        for _ in range(points - 1):
            following = max(centres[-1] + 1, centres[-1] * ratio)
            centres.append(min(following, 1e9))  # the cap prevents overflow while the solver tries large ratios
        return centres

    def overshoot(ratio: float) -> float:
        return centres_for(ratio)[-1] - (bins - 1)

    ratio = scipy.optimize.brentq(overshoot, 1, bins)
    centres = torch.tensor(centres_for(ratio))

    # Each bin is shared between the points on its left and on its right.
    bin_index = torch.arange(bins)
    left = torch.searchsorted(centres, bin_index.float(), right=True) - 1
    left = left.clamp(max=points - 2)
    right = left + 1
    fraction = ((bin_index - centres[left]) / (centres[right] - centres[left])).clamp(0, 1)
    weights = torch.zeros(points, bins)
    weights[left, bin_index] = 1 - fraction
    weights[right, bin_index] = fraction
    return weights


class BandLinear(nn.Module):
    """A separate linear layer for each band, from (K, N, inputs) to (K, N, outputs).

    `gain` scales the initial weights.
    """

    def __init__(self, bands: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(bands, inputs, outputs) * gain * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(bands, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Block(nn.Module):
    """A residual block on (K, B, T, W): a depthwise convolution over time, then gated mixing across bands.

    With the bands on the first axis, neither step needs a copy.
    """

    def __init__(self, bands: int, width: int, dilation: int) -> None:
        super().__init__()
        self.time_norm = nn.LayerNorm(width)
        self.band_norm = nn.LayerNorm(width)
        self.time = TimeConv(width, dilation)
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.across = nn.Parameter(torch.randn(bands, bands) * bands**-0.5)  # the matrix that mixes the bands

    def forward(self, x: Tensor, active: Tensor | None = None) -> Tensor:
        """Frames where `active`, (B, T), is false look to the convolution like the zero padding at a chunk's ends."""
        normed = self.time_norm(x)
        if active is not None:
            normed = normed * active[..., None]
        sequences = normed.flatten(0, 1)  # (K * B, T, W)
        x = x + self.time(sequences).unflatten(0, x.shape[:2])

        normed = self.band_norm(x)
        mixed = self.across @ self.value(normed).flatten(1)  # (K, B * T * W)
        return x + self.out(F.silu(self.gate(normed)) * mixed.view(x.shape))


class Local(nn.Module):
    """2-D convolutions over time and frequency that refine the mask, conditioned on the band embeddings by FiLM.

    All frequencies share their weights, so they need little data to learn held notes, vibrato and onsets.
    """

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        width = config.local_width
        channels = config.audio_channels
        self.first = nn.Conv2d(2 * channels, width, (3, 5), padding=(1, 2))
        self.second = nn.Conv2d(width, width, (5, 3), padding=(2, 1))
        self.context = BandLinear(config.bands, config.width, 2 * width, gain=0.3)
        self.out = nn.Linear(width, len(config.sources) * channels, bias=False)

    def forward(self, levels: Tensor, bands: Tensor) -> Tensor:
        """Maps features (B, 2 * C, T, K * P) and band embeddings (K, B, T, W) to mask logits (B, S * C, T, K * P)."""
        num_bands, batch, frames, _ = bands.shape
        x = F.silu(self.first(levels.contiguous(memory_format=torch.channels_last)))
        x = x + self.second(x)
        x = x.permute(0, 2, 3, 1).unflatten(2, (num_bands, -1))  # (B, T, K, P, local_width)

        film = self.context(bands.flatten(1, 2)).unflatten(1, (batch, frames))
        film = film.permute(1, 2, 0, 3)[:, :, :, None]  # (B, T, K, 1, 2 * local_width)
        shift, scale = film.chunk(2, -1)
        logits = self.out(F.silu(x + shift) * (1 + scale))  # (B, T, K, P, S * C)
        return logits.flatten(2, 3).permute(0, 3, 1, 2)


def mid_side(wave: Tensor) -> Tensor:
    """Converts stereo (..., 2, samples) from left/right to mid/side, or back. Other channel counts pass unchanged.

    Masks on mid and side can separate a centred source from a wide one at the same frequency.
    """
    if wave.shape[-2] != 2:
        return wave
    left, right = (wave * 0.5**0.5).unbind(-2)
    return torch.stack([left + right, left - right], -2)


def _active_frames(bin_power: Tensor) -> Tensor:
    """From power (B, C, T, F) to (B, T): false in runs of frames that are `_SILENCE_DB` under their chunk's mean."""
    first_bin = min(8, bin_power.shape[-1] // 2)  # a DC offset leaks into the lowest bins
    frame_power = bin_power[..., first_bin:].mean((1, 3))
    is_loud = frame_power >= 10 ** (-_SILENCE_DB / 10) * frame_power.mean(1, keepdim=True)
    # Dilation and then erosion close the gaps of under five frames, which are part of ordinary audio.
    dilated = F.max_pool1d(is_loud.float(), kernel_size=5, stride=1, padding=2)
    return F.max_pool1d(1 - dilated, kernel_size=5, stride=1, padding=2) == 0


def _mean_over_frames(x: Tensor, active: Tensor | None, dims: tuple[int, ...]) -> Tensor:
    """The mean of (B, C, T, any) over `dims`, which include T. With `active`, (B, T), only those frames count."""
    if active is None:
        return x.mean(dims, keepdim=True)
    weights = active[:, None, :, None].to(x.dtype)
    return (x * weights).mean(dims, keepdim=True) / weights.mean(2, keepdim=True)


class BandSplit(nn.Module):
    """Estimates each source by masking the mixture's STFT.

    The masks do not depend on the input's level. With two or more sources, the estimates sum to the input.
    """

    chunk_seconds = 6.0  # length of the chunks that inference feeds the model

    window: Tensor  # the STFT window, (n_fft,)
    spread: Tensor  # interpolates from frequency points to bins, (K * P, F)
    pool: Tensor  # averages bins into frequency points, (F, K * P)

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(4000, 192_000),
            audio_channels=(1, 8),
            frame_ms=(2, 400),
            hops_per_frame=(2, 16),
            bands=(1, 256),
            points=(4, 1024),
            width=(1, 4096),
            depth=(1, 128),
            local_width=(0, 512),
        )
        self.config = config
        self.audio_channels = config.audio_channels

        frame_samples = config.frame_ms * config.sample_rate / 1000
        n_fft = 2 ** int(torch.tensor(frame_samples).log2().round())
        if config.bands * config.points > n_fft // 2:
            raise ValueError(f"--bands times --points must be at most {n_fft // 2}, or --frame_ms longer")
        if n_fft % config.hops_per_frame:
            raise ValueError("--hops_per_frame must be a power of two")
        self.hop = n_fft // config.hops_per_frame

        spread = interpolation(n_fft // 2 + 1, config.bands * config.points)
        pool = spread / spread.sum(1, keepdim=True)
        self.register_buffer("window", torch.hann_window(n_fft).sqrt(), persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("pool", pool.T.contiguous(), persistent=False)

        # Each point of each channel has two inputs (absolute and relative level) and two outputs (offset and slope).
        band_features = 2 * config.audio_channels * config.points
        self.split = BandLinear(config.bands, band_features, config.width)
        blocks = [Block(config.bands, config.width, dilation=2 ** (i % 4)) for i in range(config.depth)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(config.width)
        self.head = BandLinear(config.bands, config.width, len(config.sources) * band_features, gain=0.01)
        self.local = Local(config) if config.local_width else None

    def masks(self, spectrum: Tensor) -> Tensor:
        """Predicts real masks (B, S, C, T, F) from the mixture's complex STFT (B, C, T, F)."""
        batch, channels, frames, _ = spectrum.shape
        bands = self.config.bands
        sources = len(self.config.sources)

        with fp32(spectrum):
            bin_power = power(spectrum)
            # Silence would drag both means down, and make all else look like speech. Training takes crops as they come.
            active = None if self.training else _active_frames(bin_power)
            mean_power = _mean_over_frames(bin_power, active, dims=(1, 2, 3)) + 1e-20
            log_power = (bin_power @ self.pool / mean_power + 1e-8).log()  # (B, C, T, K * P)
            # Subtracting the mean over time removes the microphone's frequency response.
            relative = log_power - _mean_over_frames(log_power, active, dims=(2,))
            # The constants bring both features near unit scale.
            compressed = (0.15 * log_power).exp() * 1.8 - 0.7
            features = torch.cat([compressed, 0.3 * relative], 1)  # (B, 2 * C, T, K * P)

        x = features.unflatten(-1, (bands, -1)).permute(3, 0, 2, 1, 4)  # (K, B, T, 2 * C, P)
        x = self.split(x.reshape(bands, batch * frames, -1))
        x = x.unflatten(1, (batch, frames))  # (K, B, T, W)
        for block in self.blocks:
            x = block(x, active)
        embeddings = self.norm(x)

        x = self.head(embeddings.flatten(1, 2))
        x = x.view(bands, batch, frames, sources, 2, channels, -1)  # (K, B, T, S, 2, C, P)
        offset, slope = x.permute(4, 1, 3, 5, 2, 0, 6).flatten(-2).float()  # (B, S, C, T, K * P) each
        if self.local is not None:
            offset = offset + self.local(features, embeddings).unflatten(1, (sources, channels))

        with fp32(spectrum):
            # The slope lets the mask at each point follow that point's own peaks in level.
            logits = offset + slope * 0.4 * relative[:, None]
            point_masks = logits.softmax(1) if sources > 1 else 1.1 * logits.sigmoid()
            return point_masks @ self.spread

    def forward(self, wave: Tensor) -> Tensor:
        """Separates a mixture (B, C, samples) into sources (B, S, C, samples)."""
        spectrum = stft(mid_side(wave), self.window, self.hop)
        masked = self.masks(spectrum) * spectrum[:, None]
        return mid_side(istft(masked, self.window, self.hop, wave.shape[-1]))

    def infer(self, wave: Tensor) -> Tensor:
        """Separates one chunk (B, C, samples) into sources (B, S, C, samples), exactly as in training."""
        return self(wave)

    def source_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds an equal slice per source, with the axis of those slices."""
        axes = {"head.weight": 2, "head.bias": 2}
        if self.local is not None:
            axes["local.out.weight"] = 0
        return axes
