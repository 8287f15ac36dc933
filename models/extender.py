"""A small bandwidth extender: ConvNeXt blocks on STFT frames predict the spectral envelope of the missing band.

The phase of that band is copied up from lower frequencies, as in spectral band replication, and refined by Griffin-Lim.

Axes: B batch, T frames, F bins. `narrow` is band-limited audio that is already at the output sample rate.
`keep` (B,) is the cut-off frequency in Hz, below which the input passes unchanged.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvNeXt, check_sizes, fp32, griffin_lim, istft, power, stft, triangular_weights

FFT = 2048  # n_fft and window length, in samples
HOP = 512  # STFT hop length, in samples
POINTS = 96  # number of frequency points in the input features, and in the predicted envelope
CHIRP = 200  # difference in group delay between the lowest and the highest bin, in samples
TELEPHONE_HZ = 4500  # a cut-off below this means a telephone's band
FLOOR = 1e-8  # smallest STFT power, the same as in the log-spectral distance (LSD) metric


@dataclass
class ExtenderConfig:
    """Settings of the small bandwidth extender."""

    sample_rate: int = 48000  # sample rate of the output in Hz
    input_rate: int = 0  # train for this one input sample rate in Hz; 0 trains for the range of --input_rates
    width: int = 128  # number of channels in the ConvNeXt blocks
    depth: int = 4  # number of ConvNeXt blocks
    phase_iterations: int = 6  # Griffin-Lim iterations that refine the phase of the new band at inference
    # at inference, the gain in dB of "s" sounds that are restored from a telephone's band; regression leaves them dull
    sibilant_db: float = 0.0


def triangles(places: Tensor, points: int) -> Tensor:
    """Returns weights (points, F) that interpolate from evenly spaced points on a frequency scale to STFT bins.

    `places` (F,) holds each bin's position on that scale, rising from 0.
    """
    return triangular_weights(places / places[-1] * (points - 1), points)


def log10_power(spectrum: Tensor) -> Tensor:
    """Returns log10 of a complex spectrum's power, floored at `FLOOR`."""
    return power(spectrum).clamp(min=FLOOR).log10()


def log_spectrogram(wave: Tensor) -> Tensor:
    """Maps (B, samples) to log10 power (B, T, F), as the log-spectral distance defines it."""
    with fp32(wave):
        return log10_power(stft(wave, torch.hann_window(FFT, device=wave.device), HOP))


class Extender(nn.Module):
    """Extends the bandwidth of mono audio. `levels` predicts a log power spectrogram, and `render` its waveform."""

    audio_channels = 1
    chunk_seconds = 8.0  # length of the chunks that inference feeds the model
    hop = HOP

    window: Tensor  # the STFT window, (FFT,)
    pool: Tensor  # averages bins into points on a mel-like scale, (F, POINTS)
    spread: Tensor  # interpolates from linearly spaced points to bins, (POINTS, F)
    hertz: Tensor  # the frequency of each bin, (F,)

    def __init__(self, config: ExtenderConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(16000, 96000), width=(1, 4096), depth=(1, 128), phase_iterations=(0, 1000))
        check_sizes(config, sibilant_db=(0, 20))
        self.config = config

        hertz = torch.fft.rfftfreq(FFT, 1 / config.sample_rate)
        filterbank = triangles((hertz / 2000).log1p(), POINTS)
        filterbank = filterbank / filterbank.sum(1, keepdim=True)
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("hertz", hertz, persistent=False)
        self.register_buffer("pool", filterbank.T.contiguous(), persistent=False)
        self.register_buffer("spread", triangles(hertz, POINTS), persistent=False)

        self.read = nn.Linear(2 * POINTS + 1, config.width)  # the input projection
        blocks = [ConvNeXt(config.width, spacing=2 ** (i % 3)) for i in range(config.depth)]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, POINTS))

    def forward(self, narrow: Tensor, keep: Tensor, synthesise: bool = False) -> tuple[Tensor, Tensor | None]:
        """Maps (B, samples) to the extended log10 power (B, T, F) and, with `synthesise`, to its waveform."""
        level = self.levels(narrow, keep)
        with fp32(narrow):
            return level, self.render(narrow, keep, level) if synthesise else None

    def levels(self, narrow: Tensor, keep: Tensor) -> Tensor:
        """Maps (B, samples) to log10 power (B, T, F), which is the input's below the cut-off and predicted above it.

        No bin above the cut-off is read, so the roll-off of the filter that band-limited the input does not matter.
        """
        level, _ = self.predict(log_spectrogram(narrow), keep)
        return level

    def predict(self, log_power: Tensor, keep: Tensor, extra_input: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`levels` from the input's log10 power. It also returns the last block's output, (B, T, width).

        `extra_input`, of that shape too, is added to the first block's input.
        """
        with fp32(log_power):
            low_band = (self.hertz < keep[:, None])[:, None].float()  # (B, 1, F)

            # The input and the prediction are both relative to the mean level just below the cut-off.
            edge_band = torch.where(self.hertz > 0.75 * keep[:, None, None], low_band, 0.0)
            edge_level = log_power @ (edge_band / edge_band.sum(-1, keepdim=True)).mT  # (B, T, 1)
            envelope = ((log_power - edge_level) * low_band) @ self.pool  # (B, T, POINTS)
            coverage = (low_band @ self.pool).expand_as(envelope)  # how much of each point lies below the cut-off
            features = torch.cat([envelope / 2, coverage, edge_level / 2 + 1], -1)

        x = self.read(features)
        x = self.blocks(x if extra_input is None else x + extra_input)
        offsets = self.head(x)  # (B, T, POINTS)
        with fp32(log_power):
            predicted = edge_level - 1 + offsets.float() @ self.spread
            return torch.where(low_band > 0, log_power, predicted), x

    def new_bins(self, narrow: Tensor, spectrum: Tensor, keep: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Which bins of the input's `spectrum` (B, T, F) `render` replaces, and a spectrum with phases for them."""
        bins = torch.arange(len(self.hertz), device=narrow.device)
        high_band = (self.hertz >= keep[:, None])[:, None]  # (B, 1, F)

        # Tile the upper half of the low band over the high band. The shift is a multiple of FFT / HOP = 4 bins,
        # which keeps successive frames in phase.
        cutoff_bin = (~high_band).sum(-1, keepdim=True)
        patch_bins = cutoff_bin // 8 * 4
        source_bins = cutoff_bin - patch_bins + (bins - cutoff_bin) % patch_bins
        index = source_bins.expand(spectrum.shape)
        # In two parts, because MPS cannot gather complex tensors.
        copied = torch.complex(spectrum.real.gather(-1, index), spectrum.imag.gather(-1, index))
        # Without a gentle chirp, the peaks of the copies would coincide in time and crackle.
        return high_band, copied * torch.exp(-2j * torch.pi * CHIRP * (bins / FFT - 0.3) ** 2)

    def render(self, narrow: Tensor, keep: Tensor, level: Tensor, iterations: int = 0) -> Tensor:
        """Synthesises the waveform (B, samples) for the log10 power `level` (B, T, F) that `levels` returned.

        The new band takes its phase, and so its timing, from the bins below the cut-off. Then `iterations` of
        Griffin-Lim refine it.
        """
        samples = narrow.shape[-1]
        spectrum = stft(narrow, self.window, HOP)
        is_new, phases = self.new_bins(narrow, spectrum, keep, level)
        magnitude = 10 ** (level / 2)
        extended = torch.where(is_new, magnitude * torch.sgn(phases), spectrum)  # sgn(0) is 0, so silence is kept
        if not iterations:
            return istft(extended, self.window, HOP, samples)

        frame_power = power(spectrum).sum(-1, keepdim=True)
        silence_gate = F.threshold(frame_power, FLOOR, 0).sign()  # 0 for silent frames, and 1 for the others
        return griffin_lim(magnitude * silence_gate, extended, self.window, HOP, samples, iterations, free=is_new)

    def lift_sibilants(self, level: Tensor, keep: float) -> Tensor:
        """Raises the new treble of the log10 power `level` (B, T, F), in frames where it rivals the input's band."""
        is_new = self.hertz >= keep
        bin_power = 10**level
        treble_db = 10 * (bin_power[..., is_new].sum(-1) / bin_power[..., ~is_new].sum(-1)).log10()  # (B, T)
        frame_share = (1 + treble_db / 12).clamp(0, 1)  # a vowel's treble lies far more than 12 dB down
        bin_share = is_new * ((14_000 - self.hertz) / 6000).clamp(0, 1)  # fades out from 8 to 14 kHz
        return level + self.config.sibilant_db / 10 * frame_share[..., None] * bin_share

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """Fills in the frequencies above `keep` Hz. The input and the output are (B, 1, samples)."""
        narrow = wave[:, 0]
        cutoffs = wave.new_full((len(wave),), keep)
        log_power, _ = self(narrow, cutoffs)
        if self.config.sibilant_db and keep < TELEPHONE_HZ:  # a wider input shows enough of each "s"
            log_power = self.lift_sibilants(log_power, keep)
        return self.render(narrow, cutoffs, log_power, self.config.phase_iterations)[:, None]
