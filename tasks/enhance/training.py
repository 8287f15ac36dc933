"""What train_enhance.py's loss and schedule are built from. Axes: B batch, T samples, N frames, F frequency bins."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers import stft


def compressed_spectrum(wave: Tensor, rate: int, pool_treble: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The STFT of (B, T) with its magnitude raised to the power 0.3: magnitude, real and imaginary parts, and treble.

    With `pool_treble` the first two end at 8 kHz, and the treble is the compressed magnitude of each 500 Hz band above.
    Without, they have every bin, and the treble is zero.
    """
    if pool_treble:
        n_fft = 2 * round(0.016 * rate)  # 32 ms, which puts 256 bins below 8 kHz
        bins = 256
        scale = (rate / 16000) ** 0.5  # gives those bins the same level at any sample rate
    else:
        n_fft = 2 ** round(math.log2(0.032 * rate))
        bins = n_fft // 2 + 1
        scale = 1
    window = F.normalize(torch.hann_window(n_fft, device=wave.device), dim=0) * scale
    spectrum = torch.view_as_real(stft(wave, window, n_fft // 2))  # (B, N, F, 2)
    low, high = spectrum.split([bins, n_fft // 2 + 1 - bins], 2)

    real, imaginary = low.unbind(-1)
    energy = real.square() + imaginary.square() + 1e-8
    gain = (-0.35 * energy.log()).exp()  # magnitude ** -0.7
    treble = wave.new_zeros(1)
    if pool_treble:
        treble = (2 * F.avg_pool1d(high.flatten(2).square(), kernel_size=32, ceil_mode=True) + 1e-8) ** 0.15
    return energy.sqrt() * gain, torch.stack([real, imaginary]) * gain, treble


@dataclass
class Plateau:
    """Halves the learning rate when validation stops improving, and is saved with the run."""

    best: float = math.inf  # the validation error to beat: the lowest so far or, with `from_previous`, the latest
    stale: int = 0  # validations in a row that have not beaten it
    rate_factor: float = 1.0  # multiplies the learning rate

    def update(self, error: float, halve_after: int, from_previous: bool = False) -> None:
        if error < self.best:
            self.restart(error)
        elif not math.isnan(error):
            self.stale += 1
            if from_previous:
                self.best = error
            if halve_after and self.stale % halve_after == 0:
                self.rate_factor /= 2

    def restart(self, best: float = math.inf) -> None:
        self.best = best
        self.stale = 0

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
