"""Lists of effects: `Compose` applies one to a batch, and `Chain` goes from a clip of speech to a training pair."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.audio import pad_or_trim
from common.data import Batch, Example, Item
from tasks.degrade import spectra
from tasks.degrade.bandwidth import clip_bandwidth
from tasks.degrade.effects import Effect, Pair, Segment


class Compose:
    """Effects in order: all on spectra, or all on waveforms. `draw` runs in the loader, and `apply` on the device."""

    def __init__(self, *effects: Effect) -> None:
        self.effects = {f"{type(effect).__name__}{index}": effect for index, effect in enumerate(effects)}
        # For an example that does not get an effect. Collating needs these parameters, but they are never read.
        self._placeholders: dict[tuple[str, Segment], Example] = {}

    def draw(self, segment: Segment, rng: np.random.Generator, skip_all: bool = False) -> Example:
        """Which effects one example gets, and their parameters, under keys such as `Reverb0.responses`."""
        example = {}
        for name, effect in self.effects.items():
            is_on = rng.random() < effect.p and not skip_all
            example[f"host_{name}_is_on"] = is_on
            if not is_on and (name, segment) not in self._placeholders:
                self._placeholders[name, segment] = effect.draw(segment, np.random.default_rng(0))
            params = effect.draw(segment, rng) if is_on else self._placeholders[name, segment]
            for key, value in params.items():
                # The loader leaves a value on the CPU only if its whole key begins with host_.
                example[f"host_{name}.{key}" if key.startswith("host_") else f"{name}.{key}"] = value
        return example

    def apply(self, degraded: Tensor, target: Tensor, batch: Batch, segment: Segment) -> Pair:
        """Applies each effect to those rows of the batch that drew it."""
        for name, effect in self.effects.items():
            params = {}
            for key, value in batch.items():
                owner, _, parameter = key.removeprefix("host_").partition(".")
                if owner == name:
                    params[parameter] = value
            rows = batch[f"host_{name}_is_on"].nonzero()[:, 0]
            if effect.p == 1 and len(rows) == len(degraded):  # which saves copying the batch
                degraded, target = effect.apply(degraded, target, params, segment)
            elif len(rows):
                # Each use of a CPU index on a GPU's tensor would wait for the GPU.
                host_rows = rows
                rows = host_rows.to(degraded.device, non_blocking=degraded.is_cuda)
                params = {key: value[host_rows if key.startswith("host_") else rows] for key, value in params.items()}
                new_degraded, new_target = effect.apply(degraded[rows], target[rows], params, segment)
                degraded = degraded.index_put((rows,), new_degraded)
                target = target.index_put((rows,), new_target)
        return degraded, target


@dataclass(kw_only=True)
class Chain:
    """Crops speech, varies its speed and timbre, and degrades it. `draw` and `apply` are used as those of `Compose`."""

    rate: int
    on_spectra: Compose  # effects on the spectrum of the whole example, which come first
    on_waves: Compose = field(default_factory=Compose)
    on_level: Compose = field(default_factory=Compose)  # changes of gain, which come last and are told to the loss
    speed: float = 0.0  # largest relative change in the speech's speed and pitch
    eq_db: float = 3.0  # standard deviation of the speech's random equaliser
    overhang: float = 0.0  # largest fraction of a crop that may lie beyond an end of its clip, and so be a pause
    clean_p: float = 0.0  # probability that an example gets no effect but those on its level
    # Whether noise stops where the recording of the speech does. Otherwise a corpus of MP3 files, which end at 16 kHz,
    # would teach a full-band model that everything above is noise.
    match_bandwidth: bool = False

    def draw(self, item: Item, rng: np.random.Generator, samples: int) -> Example:
        """One example's crop of speech, and all its random parameters."""
        clip = item.parts["audio"]
        # The crop is later resampled to `samples`, so its own length sets its speed.
        length = longest = samples
        if self.speed:
            length = spectra.fast_fft_size(samples * (1 + rng.uniform(-self.speed, self.speed)))
            longest = spectra.fast_fft_size(samples * (1 + self.speed))
        overhang = round(self.overhang * min(length, clip.samples))
        # The crop may pass either end of the clip by `overhang`. A clip that is shorter than it lies anywhere within.
        spare = clip.samples - length
        start = int(rng.integers(min(-overhang, spare), max(spare + overhang, 0), endpoint=True))
        bandwidth = clip_bandwidth(clip) * length / samples if self.match_bandwidth else np.inf
        example = {
            "host_samples": samples,
            "speech": pad_or_trim(clip.read(start, length)[0] / clip.std, longest),
            "host_speech_length": length,
            "speech_eq": spectra.sample_eq(rng, ripple=self.eq_db, tilt=(-self.eq_db / 2, self.eq_db / 2)),
            "speech_bandwidth": np.float32(bandwidth),
        }
        segment = Segment(samples, self.rate)
        stays_clean = rng.random() < self.clean_p
        example |= self.on_spectra.draw(segment, rng, skip_all=stays_clean)
        example |= self.on_waves.draw(segment, rng, skip_all=stays_clean)
        return example | self.on_level.draw(segment, rng)

    def apply(self, batch: Batch) -> Batch:
        """`noisy` and `clean` speech (B, T), at the scale that gives a whole clip unit RMS, and their `samples` (B,).

        With `on_level`, `level` (B, T) is its gain. A loss that divides by it weights a quiet passage as a loud one.
        """
        samples = int(batch["host_samples"][0])
        segment = Segment(samples, self.rate)
        speech = spectra.speed_perturb(samples, batch["speech"], batch["host_speech_length"])  # (B, F)
        speech[:, 0] = 0  # removes any DC offset
        equalised = speech * spectra.eq_response(batch["speech_eq"], *segment)
        speech = spectra.normalise_rms(equalised, spectra.spectrum_rms(speech))

        noisy, clean = self.on_spectra.apply(speech, speech, batch, segment)
        if self.match_bandwidth:
            in_band = segment.hertz(speech.device) <= batch["speech_bandwidth"][:, None]
            noisy = noisy * in_band
            clean = clean * in_band
        noisy = spectra.to_waveform(noisy, samples)
        clean = spectra.to_waveform(clean, samples)
        noisy, clean = self.on_waves.apply(noisy, clean, batch, segment)
        pair = {"noisy": noisy, "clean": clean, "samples": torch.full((len(noisy),), samples, device=noisy.device)}
        if not self.on_level.effects:
            return pair

        ones = torch.ones_like(noisy)
        gain, _ = self.on_level.apply(ones, ones, batch, segment)
        # A frame that reaches into the louder side has errors of that size, so the louder gain holds for 30 ms more.
        reach = round(0.03 * self.rate)
        padded = F.pad(gain, (reach, reach), mode="replicate")
        level = torch.maximum(padded[:, :samples], padded[:, -samples:])
        return pair | {"noisy": noisy * gain, "clean": clean * gain, "level": level}
