"""A causal speech enhancer for live use, with 45 ms of latency at any sample rate.

Frames are 30 ms long and 15 ms apart, so bins are 33 Hz apart at every rate, and no audio is resampled. The network
reads the level at 192 frequency points: the 128 lowest bins, and 64 log-spaced averages of the rest. A band-split
network predicts a real mask for them, one frame late. In the low bins, where harmonics are resolved, a small network
that all bins share adds a complex filter over three frames (deep filtering).

Axes: B batch, T frames, F bins, P frequency points, K bands, W width. Spectra are (2, B, T, F), with the real and the
imaginary part on the first axis. Within `step`, each channel counts as an example of the batch.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .bandsplit import BandLinear
from .layers import check_sizes, fp32, triangular_weights
from .live_parts import CausalBlock, CausalConv, Fourier, FullBandLSTM, State, complex_product, running_sum, with_past

HOP_MS = 15
LOW_BINS = 128  # bins that are each a frequency point, and get the complex filter: up to 4.3 kHz
HIGH_POINTS = 64  # frequency points into which the higher bins are averaged
POINTS = LOW_BINS + HIGH_POINTS
MEAN_DECAY = 0.98  # decay per frame of the running mean level, which so spans about 0.75 s
QUIET_FRAMES = 48  # a drop in level is measured from the quietest of this many frames, or 0.72 s
DROP_FRAMES = 3  # the latest frames are not among those, since they may overlap the drop


@dataclass
class LiveEnhancerConfig:
    """Settings of the live enhancer."""

    sample_rate: int = 48000  # sample rate in Hz at which the model is trained and exported; it runs at any
    bands: int = 6  # number of frequency bands, each with its own input and output projection: 3, 6, 12 or 24
    width: int = 128  # size of each band's embedding
    depth: int = 5  # number of blocks; the middle one has an LSTM over time, and the others a convolution
    lstm_width: int = 224  # hidden size of the LSTM
    local_width: int = 16  # channels of the network that predicts each low bin's complex filter
    # a sudden drop by this many dB restarts the running mean level, so that quieter speech is kept; 0 never does
    drop_db: float = 0.0


class LocalFilter(nn.Module):
    """Predicts each low bin's filter from the bins and frames next to it, and from its band's embedding."""

    def __init__(self, config: LiveEnhancerConfig) -> None:
        super().__init__()
        width = config.local_width
        band_points = POINTS // config.bands
        self.low_bands = LOW_BINS // band_points
        self.context = BandLinear(self.low_bands, config.width, band_points * width, gain=0.5)
        self.neighbours = nn.Conv2d(4, width, kernel_size=(3, 5), padding=(0, 2))
        self.hidden = nn.Linear(width, 2 * width)
        self.out = nn.Linear(2 * width, 7)
        nn.init.normal_(self.out.weight, std=0.005)  # the filter starts near the identity
        nn.init.zeros_(self.out.bias)

    def forward(self, features: Tensor, bands: Tensor) -> tuple[Tensor, Tensor]:
        """Maps features (B, 2 + T, LOW_BINS, 4) and embeddings (K, T, B, W) to mask logits and complex taps.

        The logits are (B, T, LOW_BINS). The taps are (2, 3, B, T, LOW_BINS): real and imaginary parts, for the
        previous, this and the next frame.
        """
        _, frames, batch, _ = bands.shape
        x = self.neighbours(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # (B, T, LOW_BINS, local_width)
        context = self.context(bands[: self.low_bands].flatten(1, 2))
        context = context.view(self.low_bands, frames, batch, -1).permute(2, 1, 0, 3).reshape(x.shape)
        x = self.out(F.relu(self.hidden(F.relu(x + context))))
        logits, taps = x.permute(3, 0, 1, 2).contiguous().float().split([1, 6])
        taps = taps.view(3, 2, batch, frames, LOW_BINS)  # the order in which stored weights give them
        return logits[0], taps.transpose(0, 1)


class LiveEnhancer(nn.Module):
    """Removes noise and reverberation from speech, whatever its level.

    Each channel gets its own filter. That does not depend on its level or polarity, so a panned voice keeps its place.
    """

    audio_channels = 1  # in training; `step` takes any number
    chunk_seconds = 4.0  # the most audio that inference gives to `step` at once
    delay_hops = 2  # the output of `step` lags by one hop for the overlap-add, and by one of look-ahead

    spread: Tensor  # interpolates from the high points to the high bins, (HIGH_POINTS, F - LOW_BINS)
    pool: Tensor  # averages the high bins into points, (F - LOW_BINS, HIGH_POINTS)
    phase_correction: Tensor  # undoes a hop's phase advance at each low bin's centre frequency: 1, -1, 1 ...

    def __init__(self, config: LiveEnhancerConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(16000, 96000),
            width=(1, 4096),
            depth=(1, 128),
            lstm_width=(1, 4096),
            local_width=(1, 512),
            drop_db=(0, 100),
        )
        if config.bands not in (3, 6, 12, 24):
            raise ValueError(f"--bands must be 3, 6, 12 or 24, not {config.bands}")
        self.config = config
        self.bins = self.hop_samples(config.sample_rate) + 1
        self.fourier = Fourier()

        octaves = (torch.arange(LOW_BINS, self.bins) / LOW_BINS).log2()
        spread = triangular_weights(octaves / octaves[-1] * (HIGH_POINTS - 1), HIGH_POINTS)
        pool = spread / spread.sum(1, keepdim=True)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("pool", pool.T.contiguous(), persistent=False)
        self.register_buffer("phase_correction", (-1.0) ** torch.arange(LOW_BINS), persistent=False)

        # Each point has four inputs (two levels, in two frames) and two outputs (the offset and slope of its logit).
        band_points = POINTS // config.bands
        self.split = BandLinear(config.bands, 4 * band_points, config.width)
        self.blocks = nn.ModuleList()
        for index in range(config.depth):
            time: CausalConv | FullBandLSTM
            if index == config.depth // 2:
                time = FullBandLSTM(config.bands, config.width, config.lstm_width)
            else:
                time = CausalConv(config.width, spacing=2 ** (index % 3))
            self.blocks.append(CausalBlock(config.bands, config.width, time))
        self.norm = nn.LayerNorm(config.width)
        self.head = BandLinear(config.bands, config.width, 2 * band_points, gain=0.01)
        self.local = LocalFilter(config)

    def hop_samples(self, rate: int) -> int:
        """The number of samples between frames, at a sample rate of `rate` Hz."""
        return rate * HOP_MS // 1000

    def has_dropped(self, level: Tensor, state: State) -> Tensor:
        """Whether each frame's compressed `level` (B, T, 1) lies `drop_db` under the quietest recent frame's."""
        past = with_past(level, QUIET_FRAMES + DROP_FRAMES, 1, state, "frame_levels")[:, : -DROP_FRAMES - 1]
        quietest = past.unfold(1, QUIET_FRAMES, 1).amin(-1)
        ratio = 10 ** (-0.3 * self.config.drop_db / 20) if self.config.drop_db else 0  # levels are magnitude ** 0.3
        return level < ratio * quietest

    def features(self, spectrum: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """What the network reads of a spectrum (2, B, 1 + T, F). None of it depends on the recording's gain.

        Returns two levels for each point, (B, T, P, 2), and each low bin's phase advance, (B, T, LOW_BINS, 2).
        """
        bin_power = spectrum.square().sum(0)  # (B, 1 + T, F)
        frame_power = bin_power[:, 1:].mean(-1, keepdim=True)
        point_power = torch.cat([bin_power[:, 1:, :LOW_BINS], bin_power[:, 1:, LOW_BINS:] @ self.pool], -1)
        # The floor hides the window's leakage, so an empty band looks the same as one that a low sample rate lacks.
        # Tiny constants are clamps here, since the ONNX exporter would drop their addition as one of zero.
        compressed = (0.15 * (point_power + 1e-7 * frame_power).clamp(min=1e-30).log()).exp()

        # Digital silence does not count towards the running mean.
        is_sound = frame_power > 1e-14
        restarts = is_sound & self.has_dropped(compressed.mean(-1, keepdim=True), state)
        terms = F.pad(compressed, (0, 1), value=1) * is_sound  # the last column counts the frames
        sums = running_sum(terms, MEAN_DECAY, restarts, state, "level_sums")
        point_mean = (sums[..., :-1] + 1e-6) / (sums[..., -1:] + 1e-4)
        overall_mean = point_mean.mean(-1, keepdim=True)
        level = (compressed / overall_mean).clamp(max=8)
        # Dividing by each point's own mean removes the microphone's frequency response, and shows steady noise.
        relative = ((compressed + 0.1 * overall_mean) / (point_mean + 0.1 * overall_mean)).log()
        levels = torch.stack([level - 1, 2 * relative.clamp(-3, 3)], -1)

        # The phase advance since the previous frame tells how far a harmonic lies from the bin's centre.
        real, imaginary = spectrum[..., :-1, :LOW_BINS].chunk(2)
        advance = complex_product(spectrum[..., 1:, :LOW_BINS], torch.cat([real, -imaginary]))
        magnitude = bin_power[..., :LOW_BINS].sqrt()
        scale = level[..., :LOW_BINS].clamp(max=2) / (magnitude[:, 1:] * magnitude[:, :-1]).clamp(min=1e-20)
        return levels, (advance * scale * self.phase_correction).permute(1, 2, 3, 0)

    def filters(self, levels: Tensor, advance: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """The network itself. From `features`, it predicts the mask (B, T, P) and the taps of the frame before."""
        batch, frames, _, _ = levels.shape
        bands = self.config.bands
        local_features = torch.cat([levels[:, :, :LOW_BINS], advance], -1)
        local_features = with_past(local_features, 2, 1, state, "local_features")
        levels = with_past(levels, 1, 1, state, "levels")

        x = torch.cat([levels[:, :-1], levels[:, 1:]], -1)  # (B, T, P, 4): the frame to filter, and the look-ahead
        x = x.view(batch, frames, bands, -1).permute(2, 1, 0, 3)
        x = self.split(x.flatten(1, 2)).view(bands, frames, batch, -1)  # (K, T, B, W)
        for index, block in enumerate(self.blocks):
            x = block(x, state, f"block_{index}")
        embeddings = self.norm(x)

        x = self.head(embeddings.flatten(1, 2)).view(bands, frames, batch, 2, -1)
        offset, slope = x.permute(3, 2, 1, 0, 4).flatten(3).float()  # (B, T, P) each
        local_logits, taps = self.local(local_features, embeddings)
        # The slope lets the mask at each point follow that point's own peaks in level.
        relative = levels[:, :-1, :, 1]
        logits = offset + slope * relative + F.pad(local_logits, (0, HIGH_POINTS))
        return 1.1 * logits.sigmoid(), taps

    def apply_filters(self, spectrum: Tensor, mask: Tensor, taps: Tensor) -> Tensor:
        """Filters all but the first and the last frame of a spectrum (2, B, 2 + T, any number of bins)."""
        low = spectrum[..., :LOW_BINS]
        present = low[..., 1:-1, :]
        previous = low[..., :-2, :] * self.phase_correction
        following = low[..., 2:, :] * self.phase_correction
        neighbours = torch.stack([previous, present, following], 1)  # (2, 3, B, T, LOW_BINS)
        filtered = present + complex_product(taps, neighbours).sum(1)
        low_mask, high_points = mask.split([LOW_BINS, HIGH_POINTS], -1)

        high_mask = high_points @ self.spread
        if extra_bins := spectrum.shape[-1] - self.bins:  # above the model's Nyquist frequency, its top gain holds
            high_mask = F.pad(high_mask, (0, extra_bins), mode="replicate")
        return torch.cat([filtered * low_mask, spectrum[..., 1:-1, LOW_BINS:] * high_mask], -1)

    def step(self, wave: Tensor, rate: int, state: State) -> Tensor:
        """Enhances the next whole hops of a stream (B, channels, samples). The result lags by `delay_hops`.

        A stream begins with an empty `state`. How it is cut into steps makes no difference.
        """
        hop = self.hop_samples(rate)
        window = (torch.arange(2 * hop, device=wave.device) * math.pi / (2 * hop)).sin()  # the root of Hann's

        with fp32(wave):
            hops = wave.float().reshape(-1, wave.shape[-1] // hop, hop)  # the channels join the batch
            hops = with_past(hops, 1, 1, state, "input")  # (B, 1 + T, hop)
            frames = torch.cat([hops[:, :-1], hops[:, 1:]], -1)
            dc_offset = frames @ window.square()[:, None] / hop
            spectrum = self.fourier((frames - dc_offset) * window)
            if missing_bins := max(self.bins - (hop + 1), 0):
                spectrum = F.pad(spectrum, (0, missing_bins))
            spectrum = with_past(spectrum, 2, 2, state, "spectrum")
            levels, advance = self.features(spectrum[..., 1:, : self.bins], state)

        mask, taps = self.filters(levels, advance, state)

        with fp32(wave):
            filtered = self.apply_filters(spectrum, mask, taps)
            first_halves, second_halves = (self.fourier.inverse(filtered[..., : hop + 1]) * window).chunk(2, -1)
            second_halves = with_past(second_halves, 1, 1, state, "output")[:, :-1]
            return (first_halves + second_halves).reshape(wave.shape)

    def forward(self, wave: Tensor) -> Tensor:
        """Enhances whole recordings (B, channels, samples) to (B, 1, channels, samples), aligned with the input."""
        samples = wave.shape[-1]
        hop = self.hop_samples(self.config.sample_rate)
        delay = self.delay_hops * hop
        padded = F.pad(wave, (0, delay + -samples % hop))
        return self.step(padded, self.config.sample_rate, {})[:, None, :, delay : delay + samples]

    def infer(self, wave: Tensor) -> Tensor:
        """Enhances one chunk (B, channels, samples) to (B, 1, channels, samples), exactly as in training."""
        return self(wave)
