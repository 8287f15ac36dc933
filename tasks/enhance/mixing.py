"""Noisy speech mixed on the fly from recorded noise, babble or coloured noise, with speed perturbation and random EQ.

Mixing has two stages. In the loader, `Mixer.draw` crops the audio and draws an example's random parameters. On the
training device, `mix_batch` applies them to a whole batch, in the frequency domain. Parameters whose keys begin with
`host_` stay on the CPU.

Axes: B batch, T samples, F frequency bins (T // 2 + 1).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.audio import pad_or_trim
from common.data import Clip
from tasks.degrade import (
    NOISE_OFFSETS,
    apply_to_one,
    crop_for_speed,
    eq_response,
    fast_fft_size,
    normalise_rms,
    sample_eq,
    spectrum_rms,
    speed_perturb,
    to_waveform,
    white_noise_spectrum,
    white_noise_table,
)
from tasks.degrade.noises import looped_crop

_MIN_NOISE_SPEED = 0.6  # slowest playback of recorded noise
_MAX_NOISE_SPEED = 1.3  # fastest playback of recorded noise
_NEARLY_CLEAN_DB = 30  # added to the SNR of an example that is left nearly clean


@dataclass
class Mixer:
    """Draws the audio crops and the random parameters from which `mix_batch` makes pairs of noisy and clean speech."""

    noises: list[Clip]  # recorded noise
    talkers: list[Clip]  # speech that is summed into babble
    snr: tuple[float, float]  # range of the signal-to-noise ratio in dB
    speed: float  # largest relative change of speed in the speech's speed perturbation
    babble_share: float  # probability that the noise is babble
    coloured_share: float  # probability that the noise is synthetic coloured noise
    clean_share: float  # probability of leaving an example nearly clean, so that the model learns to do no harm

    def draw(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        """Draws all that `mix_batch` needs for one example of `samples` samples, with speech from `clip`."""
        return self.draw_speech(clip, samples, rng) | self.draw_noise(samples, rng)

    def draw_speech(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        """Draws a crop of speech, its speed and EQ, and the noise's level relative to it."""
        speech, speech_samples = crop_for_speed(clip, samples, self.speed, rng)
        speech_eq = sample_eq(rng, 3, (-1, 1))
        snr_db = rng.uniform(*self.snr)
        if rng.random() < self.clean_share:
            snr_db += _NEARLY_CLEAN_DB
        return {
            "speech": speech / clip.std,
            "host_speech_samples": speech_samples,
            "speech_eq": speech_eq,
            "samples": samples,
            "noise_level": np.float32(10 ** (-snr_db / 20)),
        }

    def draw_noise(self, samples: int, rng: np.random.Generator, fresh: bool = False) -> dict[str, Any]:
        """Draws a noise waveform and its EQ, and the low-frequency rumble that `noise_spectra` adds to it.

        White noise normally comes from a precomputed table. With `fresh`, it is drawn from `rng`: see `mix`.
        """
        choice = rng.random()
        if choice < self.babble_share:
            noise = _babble(self.talkers, samples, rng)
        elif choice < self.babble_share + self.coloured_share:
            noise = _modulated_white_noise(samples, rng, fresh)  # its EQ gives it a colour
        else:
            noise = _recorded_noise(self.noises, samples, rng)
        noise_eq = sample_eq(rng, 4, (-5, 0))

        rumble = _fresh_white_spectrum(samples, rng) if fresh else rng.integers(NOISE_OFFSETS)
        rumble_eq = sample_eq(rng, 4, (-13, -4))
        rumble_level = np.float32(10 ** rng.uniform(-0.8, 1))  # from -16 to +20 dB, relative to the noise
        return {
            "noise": pad_or_trim(noise, fast_fft_size(samples * _MAX_NOISE_SPEED)),  # one length, for collating
            "host_noise_samples": len(noise),
            "noise_eq": noise_eq,
            "rumble": rumble,
            "rumble_eq": rumble_eq,
            "rumble_level": rumble_level,
        }

    # The two methods below make one finished example at a time. Only validation needs them.

    def mix(self, clip: Clip, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Mixes one pair on the CPU, for validation, and returns the noisy and the clean speech, each (T,).

        It differs from `draw` followed by `mix_batch` in drawing its white noise from `rng` rather than from the table.
        That must not change: a resumed run makes its validation audio again from the seed, and compares its new scores
        with the stored best one.
        """
        speech_params = self.draw_speech(clip, samples, rng)
        noise = torch.tensor(self.noise(samples, clip.rate, rng))
        pair = apply_to_one(partial(mix_batch, samples=samples, rate=clip.rate, noise=noise), speech_params)
        return pair["noisy"], pair["clean"]

    def noise(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """Makes the noise for `mix`: one spectrum (F,) of unit RMS."""
        batch_of_one = default_collate([self.draw_noise(samples, rng, fresh=True)])
        return noise_spectra(batch_of_one, samples, rate).numpy()[0]


def mix_batch(params: dict[str, Tensor], samples: int, rate: int, noise: Tensor | None = None) -> dict[str, Tensor]:
    """Makes noisy and clean speech, each (B, T), from a collated batch of `Mixer.draw`.

    Both are scaled so that the whole noisy utterance, rather than this crop, would have about unit RMS.
    `noise` is a ready spectrum of unit RMS, which replaces the noise that `params` would describe.
    """
    noise_level = params["noise_level"][:, None]
    mixture_gain = (1 + noise_level.square()).rsqrt()  # the powers of speech and noise add

    speech = speed_perturb(samples, params["speech"], params["host_speech_samples"])  # (B, F)
    speech[:, 0] = 0  # removes any DC offset
    equalised = speech * eq_response(params["speech_eq"], samples, rate)
    clean = normalise_rms(equalised, spectrum_rms(speech) * mixture_gain)  # the EQ does not change the level

    if noise is None:
        noise = noise_spectra(params, samples, rate)
    noisy = clean + noise * (noise_level * mixture_gain)
    return {"noisy": to_waveform(noisy, samples), "clean": to_waveform(clean, samples), "samples": params["samples"]}


def noise_spectra(params: dict[str, Tensor], samples: int, rate: int) -> Tensor:
    """Makes noise spectra (B, F) of unit RMS from a collated batch of `Mixer.draw_noise`."""
    noise = speed_perturb(samples, params["noise"], params["host_noise_samples"])
    noise = noise * eq_response(params["noise_eq"], samples, rate)
    # Rooms and vehicles add low-frequency rumble to any other noise, but noise corpora mostly filter it out.
    rumble = white_noise_spectrum(params["rumble"], samples) * eq_response(params["rumble_eq"], samples, rate)
    return normalise_rms(normalise_rms(noise) + normalise_rms(rumble, params["rumble_level"][:, None]))


def _recorded_noise(noises: list[Clip], samples: int, rng: np.random.Generator) -> np.ndarray:
    """A crop of a random noise recording. Its length sets its speed, since it is later resampled to `samples`."""
    speed = rng.uniform(_MIN_NOISE_SPEED, _MAX_NOISE_SPEED)
    clip = noises[rng.integers(len(noises))]
    return looped_crop(clip, fast_fft_size(samples * speed), rng)


def _babble(talkers: list[Clip], samples: int, rng: np.random.Generator) -> np.ndarray:
    """The sum (T,) of crops of 4 to 10 random utterances, each with a random gain."""
    count = rng.integers(4, 11)
    crops = []
    for index in rng.integers(len(talkers), size=count):
        crop = looped_crop(talkers[index], samples, rng)
        crops.append(crop * rng.uniform(0.4, 1))
    return np.sum(crops, axis=0)


def _modulated_white_noise(samples: int, rng: np.random.Generator, fresh: bool) -> np.ndarray:
    """White noise (T,) whose log amplitude drifts linearly between six random values."""
    depth = rng.uniform(0, 0.4)
    log_envelope = np.interp(np.linspace(0, 5, samples), range(6), rng.normal(0, depth, 6))
    white = rng.standard_normal(samples) if fresh else white_noise_table(samples)[rng.integers(NOISE_OFFSETS)].numpy()
    return np.multiply(white, np.exp(log_envelope), dtype=np.float32)


def _fresh_white_spectrum(samples: int, rng: np.random.Generator) -> np.ndarray:
    """A complex white noise spectrum (F,), drawn value by value."""
    bins = samples // 2 + 1
    return rng.standard_normal(2 * bins, np.float32).view(np.complex64)
