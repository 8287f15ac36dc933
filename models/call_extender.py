"""The small bandwidth extender for calls: it also restores the bass that a telephone's high-pass filter has removed.

Rectifying the input makes its harmonics beat, which brings back the missing fundamental. The network predicts the level
of each low bin, and the rectified input gives it its phase. Axes: B batch, T frames, F bins.
"""

import math

import torch
from torch import Tensor, nn

from .extender import HOP, Extender, ExtenderConfig, log10_power, log_spectrogram
from .layers import fp32, stft

BASS_BINS = 20  # number of lowest bins in which bass can be restored: up to 470 Hz at 48 kHz
READ_BINS = 2 * BASS_BINS  # number of lowest bins that the network reads one by one
MIN_GAIN_DB = 6  # a bass bin is replaced only where it is to gain this much, so that intact bass passes unchanged


class CallExtender(Extender):
    """An `Extender` whose lowest bins may come out with more power than they went in with."""

    def __init__(self, config: ExtenderConfig) -> None:
        super().__init__(config)
        self.read_bass = nn.Linear(2 * READ_BINS, config.width)
        self.bass_head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, BASS_BINS))

    def levels(self, narrow: Tensor, keep: Tensor) -> Tensor:
        """Maps (B, samples) to log10 power (B, T, F), with treble above the cut-off and any missing bass."""
        log_power = log_spectrogram(narrow)
        with fp32(narrow):
            rectified = log10_power(stft(narrow.abs(), self.window, HOP)[..., :READ_BINS])
        # Single bins resolve the harmonics, and so show which of them the input lacks.
        low_bins = torch.cat([log_power[..., :READ_BINS], rectified], -1) - rectified.mean(-1, keepdim=True)
        level, embeddings = self.predict(log_power, keep, self.read_bass(low_bins / 2))

        # The new bass starts 10 dB under the rectified input. The factor lets training turn it far down in few steps.
        new_bass = rectified[..., :BASS_BINS] - 1 + 2 * self.bass_head(embeddings).float()
        ln_10 = math.log(10)
        summed_power = torch.logaddexp(log_power[..., :BASS_BINS] * ln_10, new_bass * ln_10) / ln_10
        return torch.cat([summed_power, level[..., BASS_BINS:]], -1)

    def new_bins(self, narrow: Tensor, spectrum: Tensor, keep: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        high_band, phases = super().new_bins(narrow, spectrum, keep, level)
        is_bass = torch.arange(len(self.hertz), device=narrow.device) < BASS_BINS
        lacks_bass = is_bass & (10 * (level - log10_power(spectrum)) > MIN_GAIN_DB)
        return high_band | lacks_bass, torch.where(lacks_bass, stft(narrow.abs(), self.window, HOP), phases)
