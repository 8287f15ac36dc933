"""Noisy speech made on the fly: recorded noise, babble and coloured noise, each at a random speed and colour."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.audio import pad_or_trim
from common.data import Clip
from common.degrade import (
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


def looped_crop(clip: Clip, samples: int, rng: np.random.Generator) -> np.ndarray:
    """A random stretch, at the scale that gives the whole clip unit RMS. A short clip repeats."""
    audio = clip.crop(min(samples, clip.samples), rng)[0] / clip.std
    return audio if len(audio) == samples else np.resize(audio, samples)


def noise_spectra(drawn: dict[str, Tensor], samples: int, rate: int) -> Tensor:
    """Spectra of unit RMS, from a batch of `Mixer.draw_noise`."""
    heard = speed_perturb(samples, drawn["noise"], drawn["host_noise_samples"]) * eq_response(
        drawn["noise_eq"], samples, rate
    )
    # Rooms and vehicles rumble beneath whatever else is heard, which noise collections mostly filter out.
    rumble = white_noise_spectrum(drawn["rumble"], samples) * eq_response(drawn["rumble_eq"], samples, rate)
    return normalise_rms(normalise_rms(heard) + normalise_rms(rumble, drawn["rumble_level"][:, None]))


def mix_batch(drawn: dict[str, Tensor], samples: int, rate: int, noise: Tensor | None = None) -> dict[str, Tensor]:
    """Noisy and clean speech from a batch of `Mixer.draw`. The whole noisy utterance would have about unit RMS."""
    gain = drawn["noise_level"][:, None]
    share = (1 + gain.square()).rsqrt()
    plain = speed_perturb(samples, drawn["speech"], drawn["host_speech_samples"])
    plain[:, 0] = 0
    speech = normalise_rms(plain * eq_response(drawn["speech_eq"], samples, rate), spectrum_rms(plain) * share)
    noisy = speech + (noise_spectra(drawn, samples, rate) if noise is None else noise) * (gain * share)
    return {"noisy": to_waveform(noisy, samples), "clean": to_waveform(speech, samples), "samples": drawn["samples"]}


@dataclass
class Mixer:
    noises: list[Clip]
    talkers: list[Clip]  # summed into babble
    snr: tuple[float, float]  # dB
    speed: float  # the largest relative change of the speech's speed
    babble_share: float
    coloured_share: float
    clean_share: float  # left nearly clean, so that the model learns to do no harm

    def draw_noise(self, samples: int, rng: np.random.Generator, fresh: bool = False) -> dict[str, Any]:
        """`fresh` draws white noise sample by sample. Validation does, and a resumed run needs that audio unchanged."""
        kind = rng.random()
        if kind < self.babble_share:
            voices = rng.integers(len(self.talkers), size=rng.integers(4, 11))
            audio = np.sum([looped_crop(self.talkers[i], samples, rng) * rng.uniform(0.4, 1) for i in voices], axis=0)
        elif kind < self.babble_share + self.coloured_share:
            swell = np.interp(np.linspace(0, 5, samples), range(6), rng.normal(0, rng.uniform(0, 0.4), 6))
            normal = (
                rng.standard_normal(samples)
                if fresh
                else white_noise_table(samples)[rng.integers(NOISE_OFFSETS)].numpy()
            )
            audio = np.multiply(normal, np.exp(swell), dtype=np.float32)
        else:
            source_samples = fast_fft_size(samples * rng.uniform(0.6, 1.3))
            audio = looped_crop(self.noises[rng.integers(len(self.noises))], source_samples, rng)
        drawn = {"noise": pad_or_trim(audio, fast_fft_size(samples * 1.3)), "host_noise_samples": len(audio)}
        drawn["noise_eq"] = sample_eq(rng, 4, (-5, 0))
        rumble = rng.standard_normal(samples // 2 * 2 + 2, np.float32).view(np.complex64) if fresh else None
        drawn |= {"rumble": rumble if fresh else rng.integers(NOISE_OFFSETS), "rumble_eq": sample_eq(rng, 4, (-13, -4))}
        return drawn | {"rumble_level": np.float32(10 ** rng.uniform(-0.8, 1))}

    def draw_speech(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        speech, length = crop_for_speed(clip, samples, self.speed, rng)
        drawn = {"speech": speech / clip.std, "host_speech_samples": length}
        drawn |= {"speech_eq": sample_eq(rng, 3, (-1, 1)), "samples": samples}
        level = 10 ** (-(rng.uniform(*self.snr) + 30 * (rng.random() < self.clean_share)) / 20)
        return drawn | {"noise_level": np.float32(level)}

    def draw(self, clip: Clip, samples: int, rng: np.random.Generator) -> dict[str, Any]:
        """The ingredients of one of `mixtures`."""
        return self.draw_speech(clip, samples, rng) | self.draw_noise(samples, rng)

    def noise(self, samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """One spectrum of unit RMS."""
        return noise_spectra(default_collate([self.draw_noise(samples, rng, fresh=True)]), samples, rate).numpy()[0]

    def mix(self, clip: Clip, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One pair of noisy and clean speech."""
        speech, noise = self.draw_speech(clip, samples, rng), torch.tensor(self.noise(samples, clip.rate, rng))
        pair = apply_to_one(lambda drawn: mix_batch(drawn, samples, clip.rate, noise), speech)
        return pair["noisy"], pair["clean"]
