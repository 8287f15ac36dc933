"""Degrading clean speech, to make training pairs for enhancement and bandwidth extension.

The data loader only crops audio and draws each example's random parameters. They are applied to whole batches, on the
training device.

chain.py       `Effects`, which runs a list of effects, and `Chain`, which also draws the crop of speech
effects.py     one class for each effect: rooms, noise, band limits, level changes, silence, clipping and codecs
noises.py      one class for each kind of noise: recordings, music, babble, coloured noise, hum, clicks and notes
spectra.py     their building blocks: speed perturbation, equalisers and filters on a whole example's spectrum
bandwidth.py   detecting a recording's bandwidth from its average spectrum
"""

from tasks.degrade.spectra import (
    EQ_POINTS,
    NOISE_OFFSETS,
    apply_lowpass,
    apply_to_one,
    crop_for_speed,
    eq_response,
    eq_weights,
    eq_weights_on,
    fast_fft_size,
    normalise_rms,
    sample_eq,
    sample_lowpass,
    spectrum_rms,
    speed_perturb,
    to_waveform,
    white_noise_spectrum,
    white_noise_table,
)

__all__ = [
    "EQ_POINTS",
    "NOISE_OFFSETS",
    "apply_lowpass",
    "apply_to_one",
    "crop_for_speed",
    "eq_response",
    "eq_weights",
    "eq_weights_on",
    "fast_fft_size",
    "normalise_rms",
    "sample_eq",
    "sample_lowpass",
    "spectrum_rms",
    "speed_perturb",
    "to_waveform",
    "white_noise_spectrum",
    "white_noise_table",
]
