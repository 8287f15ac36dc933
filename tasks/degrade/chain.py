"""Lists of effects: `Effects` applies one to a batch, and `Chain` goes from a clip of speech to a training pair."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from common.audio import pad_or_trim
from common.data import Clip
from tasks.degrade import spectra
from tasks.degrade.bandwidth import clip_bandwidth
from tasks.degrade.effects import Drawn, Effect, Pair, Params, Segment


@dataclass
class Effects:
    """Effects in order, by name. Call `draw` in the data loader, and `apply` on the collated batch, on its device."""

    on_spectra: dict[str, Effect]  # effects on the spectrum of the whole example, which come first
    on_waves: dict[str, Effect]  # effects on the waveform
    _placeholders: dict[tuple[str, Segment], Drawn] = field(default_factory=dict, repr=False)

    def draw(self, segment: Segment, rng: np.random.Generator, skip_all: bool = False) -> Drawn:
        """Which effects one example gets, and their parameters, under keys such as `room.responses`."""
        example = {}
        for name, effect in (self.on_spectra | self.on_waves).items():
            is_on = rng.random() < effect.share and not skip_all
            example[f"host_{name}_is_on"] = is_on
            drawn = effect.draw(segment, rng) if is_on else self._placeholder(name, effect, segment)
            for key, value in drawn.items():
                # The loader leaves a value on the CPU only if its whole key begins with host_.
                example[f"host_{name}.{key}" if key.startswith("host_") else f"{name}.{key}"] = value
        return example

    def _placeholder(self, name: str, effect: Effect, segment: Segment) -> Drawn:
        """Parameters for an example that does not get the effect. Collating needs them, but they are never read."""
        if (name, segment) not in self._placeholders:
            self._placeholders[name, segment] = effect.draw(segment, np.random.default_rng(0))
        return self._placeholders[name, segment]

    def apply(self, speech: Tensor, batch: Params, segment: Segment, in_band: Tensor | float = 1.0) -> Pair:
        """From spectra (B, F) of about unit RMS to the degraded speech and its target, each (B, T).

        Both are multiplied by `in_band`, (B, F), after the effects on spectra.
        """
        degraded, target = _run(self.on_spectra, speech.clone(), speech.clone(), batch, segment)
        degraded = spectra.to_waveform(degraded * in_band, segment.samples)
        target = spectra.to_waveform(target * in_band, segment.samples)
        return self.apply_to_waves(degraded, target, batch, segment)

    def apply_to_waves(self, degraded: Tensor, target: Tensor, batch: Params, segment: Segment) -> Pair:
        """Applies only the effects on waveforms, in place."""
        return _run(self.on_waves, degraded, target, batch, segment)


@torch.no_grad()
def _run(effects: dict[str, Effect], degraded: Tensor, target: Tensor, batch: Params, segment: Segment) -> Pair:
    """Applies each effect, in place, to those rows of the batch that drew it."""
    for name, effect in effects.items():
        rows = batch[f"host_{name}_is_on"].nonzero()[:, 0]
        if not len(rows):
            continue
        params = {}
        for key, value in batch.items():
            owner, _, parameter = key.removeprefix("host_").partition(".")
            if owner == name:
                params[parameter] = value[rows]
        degraded[rows], target[rows] = effect.apply(degraded[rows], target[rows], params, segment)
    return degraded, target


@dataclass
class Chain:
    """Crops speech, varies its speed and timbre, and degrades it. `draw` and `apply` are used as those of `Effects`."""

    effects: Effects
    speed: float = 0.0  # largest relative change in the speech's speed and pitch
    eq_db: float = 0.0  # standard deviation of the speech's random equaliser
    overhang: float = 0.0  # largest fraction of a crop that may lie beyond an end of its clip, and so be a pause
    clean_share: float = 0.0  # probability that an example gets no effect at all

    def draw(self, clip: Clip, samples: int, rng: np.random.Generator) -> Drawn:
        """One example's crop of speech, and all its random parameters."""
        # The crop is later resampled to `samples`, so its own length sets its speed.
        length = longest = samples
        if self.speed:
            length = spectra.fast_fft_size(samples * (1 + rng.uniform(-self.speed, self.speed)))
            longest = spectra.fast_fft_size(samples * (1 + self.speed))
        overhang = round(self.overhang * min(length, clip.samples))
        # The crop may pass either end of the clip by `overhang`. A clip that is shorter than it lies anywhere within.
        spare = clip.samples - length
        earliest = min(-overhang, spare)
        latest = max(spare + overhang, 0)
        start = int(rng.integers(earliest, latest, endpoint=True))
        speech = {
            "speech": pad_or_trim(clip.read(start, length)[0] / clip.std, longest),
            "host_speech_length": length,
            "speech_eq": spectra.sample_eq(rng, ripple=self.eq_db, tilt=(-self.eq_db / 2, self.eq_db / 2)),
            "speech_bandwidth": np.float32(clip_bandwidth(clip) * length / samples),
        }
        stays_clean = rng.random() < self.clean_share
        return speech | self.effects.draw(Segment(samples, clip.rate), rng, skip_all=stays_clean)

    def apply(self, batch: Params, samples: int, rate: int) -> Pair:
        """The degraded speech and its target, each (B, T), at the scale that gives a whole clip unit RMS."""
        segment = Segment(samples, rate)
        speech = spectra.speed_perturb(samples, batch["speech"], batch["host_speech_length"])
        speech[:, 0] = 0  # removes any DC offset
        equalised = speech * spectra.eq_response(batch["speech_eq"], samples, rate)
        speech = spectra.normalise_rms(equalised, spectra.spectrum_rms(speech))
        # Noise stops where the recording of the speech does. Otherwise a corpus of MP3 files, which end at 16 kHz,
        # would teach that everything above is noise.
        in_band = segment.hertz(speech.device) <= batch["speech_bandwidth"][:, None]
        return self.effects.apply(speech, batch, segment, in_band)
