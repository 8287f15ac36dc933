"""What --call_share does to an input besides its low-pass filter: the damage of a real call, which the target lacks."""

import numpy as np
import torch
from torch import Tensor

from tasks.degrade import spectra
from tasks.degrade.chain import Effects
from tasks.degrade.effects import Drawn, HighPass, MuLaw, Noise, Params, Segment, TransformCodec
from tasks.degrade.noises import Clicks, Hiss, Hum, Notes

TELEPHONE_RATE = 8000
TELEPHONE_SHARE = 0.65  # fraction of calls that have the telephone's bandwidth

# The first argument of each effect is its probability in a call.
EFFECTS = Effects(
    on_spectra={
        "noise": Noise(0.35, [(7, Hiss()), (1, Hum()), (1, Clicks()), (1, Notes())], snr=(15, 45)),
        "high_pass": HighPass(0.8, cutoffs=(120, 400), undo=True),
    },
    on_waves={
        "codec": TransformCodec(0.25, steps=(0.3, 1.5)),
        "mu_law": MuLaw(0.3, bits=(5.5, 7)),  # as noisy in the band as 7 to 8 bits at the telephone's rate
    },
)


def draw_call(is_call: bool, bandwidth: float, rms: float, segment: Segment, rng: np.random.Generator) -> Drawn:
    """One example's parameters for `degrade_calls`. `rms` is the level of its speech, and `bandwidth` is in Hz."""
    # A line's filter already attenuates well below the Nyquist frequency.
    rolls_off = is_call and rng.random() < 0.7
    return EFFECTS.draw(segment, rng, skip_all=not is_call) | {
        "rms": np.float32(rms),
        "roll_off": np.float32(bandwidth * rng.uniform(0.78, 0.95) if rolls_off else np.inf),
        "roll_off_order": np.float32(rng.uniform(3, 12)),
    }


def degrade_calls(speech: Tensor, params: Params, segment: Segment) -> Tensor:
    """Gives spectra (B, F) the damage that each has drawn."""
    rms = params["rms"][:, None]
    ratio = segment.hertz(speech.device) / params["roll_off"][:, None]
    degraded, _ = EFFECTS.apply(speech / rms, params, segment)
    gain = spectra.butterworth_gain(ratio, params["roll_off_order"][:, None])
    return torch.fft.rfft(degraded, norm="forward") * (gain * rms)
