"""Pairs of narrow-band and wide-band speech, made on the fly. Axes: B batch, T samples, F frequency bins.

In the loader, `draw_example` crops a recording and draws its random parameters. On the training device, `make_pairs`
applies them to a whole batch.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import resample

from common.args import TrainArgs, require_positive
from common.audio import Blocks, Sound
from common.data import Batch, Example, Item, first_seconds
from common.errors import require
from models.layers import without_tf32
from tasks.bwe.sinc import down_and_up, uses_sinc
from tasks.degrade import noises, spectra
from tasks.degrade.bandwidth import MIN_BANDWIDTH, PASSBAND_SHARE, clip_bandwidth, find_bandwidth
from tasks.degrade.chain import Compose
from tasks.degrade.effects import HighPass, MuLaw, Noise, Segment, TransformCodec
from tasks.scoring.streams import frames, stacked

TELEPHONE_RATE = 8000
TELEPHONE_SHARE = 0.65  # fraction of calls that have the telephone's bandwidth
# What a real call does to an input besides its low-pass filter. The target has none of it.
CALL_ON_SPECTRA = Compose(
    Noise([(7, noises.hiss), (1, noises.hum), (1, noises.clicks), (1, noises.notes)], snr=(15, 45), p=0.35),
    HighPass(cutoffs=(120, 400), undo=True, p=0.8),
)
CALL_ON_WAVES = Compose(
    TransformCodec(steps=(0.3, 1.5), p=0.25),
    MuLaw(bits=(5.5, 7), p=0.3),  # as noisy in the band as 7 to 8 bits at the telephone's rate
)


@dataclass(kw_only=True)
class PairArgs(TrainArgs):
    """Training, with the flags that shape the pairs."""

    # lowest and highest input sample rate to train for, unless --input_rate fixes one
    input_rates: tuple[int, int] = (6800, 34_000)
    speed: float = 0.0  # largest relative speed perturbation of an example
    eq_db: float = 0.0  # standard deviation of an example's random equaliser, in dB
    gain_db: float = 0.0  # standard deviation of an example's random gain, in dB
    hiss_share: float = 0.0  # probability of adding a faint coloured noise floor to an example
    call_share: float = 0.0  # probability that an input is damaged as in a call: band-pass, codec and residual noise
    # measure where each target's treble ends, as for MP3 files, instead of going by its sample rate
    measure_bandwidth: bool = False
    valid_seconds: float = 10  # validate on this many seconds from the start of each file
    resample_valid: bool = False  # with --resampler torchaudio, make the validation inputs with it too, not with soxr

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.speed < 0.5, "--speed must be under 0.5")
        rates = [self.model.input_rate] if self.model.input_rate else self.input_rates
        limits = f"between {2 * MIN_BANDWIDTH} and the model's {self.model.sample_rate} Hz"
        is_in_range = 2 * MIN_BANDWIDTH <= rates[0] <= rates[-1] < self.model.sample_rate
        require(is_in_range, f"--input_rate and --input_rates must lie {limits}")


def reject_narrow_band(item: Item) -> str | None:
    """The reason to skip a recording that has no high band to learn from, or None to keep it."""
    clip = item.parts["audio"]
    bandwidth = find_bandwidth(clip.part(0, 5 * clip.rate).sound())
    if bandwidth < 0.3 * clip.rate:
        return f"it has no treble to learn from: it ends at {bandwidth / 1000:.1f} kHz"
    return None


def draw_example(item: Item, rng: np.random.Generator, args: PairArgs) -> Example:
    """A random crop, and the random parameters with which `make_pairs` augments and low-passes it."""
    clip = item.parts["audio"]
    crop, crop_samples = spectra.crop_for_speed(clip, args.segment_samples, args.speed, rng)
    gain = 10 ** (rng.normal(0, args.gain_db) / 20)

    hiss_offset = rng.integers(spectra.NOISE_OFFSETS)
    hiss_eq = spectra.sample_eq(rng, ripple=1.5, tilt=(-6, 0))
    hiss_rms = clip.std * 10 ** rng.uniform(-3, -1.5)
    if rng.random() >= args.hiss_share:
        hiss_rms = 0
    eq = spectra.sample_eq(rng, ripple=args.eq_db, tilt=(-args.eq_db / 2, args.eq_db / 2))

    input_rate = args.model.input_rate or math.exp(rng.uniform(*np.log(args.input_rates)))  # log-uniform
    is_call = args.call_share > 0 and rng.random() < args.call_share
    if is_call and not args.model.input_rate and rng.random() < TELEPHONE_SHARE:
        input_rate = np.clip(TELEPHONE_RATE * rng.uniform(0.88, 1.03), *args.input_rates)
    bandwidth = input_rate / 2
    # The target itself is band-limited if it was recorded at a lower sample rate or as MP3, or is slowed down here.
    recorded_rate = 2 * clip_bandwidth(clip) if args.measure_bandwidth else min(clip.rate, clip.native_rate)
    target_rate = recorded_rate * crop_samples / args.segment_samples
    example = {
        "crop": crop,
        "host_samples": crop_samples,
        "hiss": hiss_offset,
        "hiss_eq": hiss_eq,
        "hiss_level": np.float32(hiss_rms),
        "eq": eq + np.float32(math.log(gain)),  # log gains
        "filter": spectra.sample_lowpass(bandwidth, rng),
        "keep": np.float32(PASSBAND_SHARE * bandwidth),
        "top": np.float32(min(clip.rate, target_rate) / 2),
    }
    if args.call_share:
        segment = Segment(args.segment_samples, clip.rate)
        rolls_off = is_call and rng.random() < 0.7  # a line's filter attenuates well below the Nyquist frequency
        example |= CALL_ON_SPECTRA.draw(segment, rng, skip_all=not is_call)
        example |= CALL_ON_WAVES.draw(segment, rng, skip_all=not is_call)
        example["roll_off"] = np.float32(bandwidth * rng.uniform(0.78, 0.95) if rolls_off else np.inf)
        example["roll_off_order"] = np.float32(rng.uniform(3, 12))
        example["rms"] = np.float32(clip.std * gain)
    return example


def degrade_calls(speech: Tensor, params: Batch, segment: Segment) -> Tensor:
    """Gives spectra (B, F) the damage of a call, where they have drawn it."""
    rms = params["rms"][:, None]
    normalised = speech / rms  # effects take speech of about unit RMS
    degraded, _ = CALL_ON_SPECTRA.apply(normalised, normalised, params, segment)
    wave = spectra.to_waveform(degraded, segment.samples)
    wave, _ = CALL_ON_WAVES.apply(wave, wave, params, segment)
    ratio = segment.hertz(speech.device) / params["roll_off"][:, None]
    gain = spectra.butterworth_gain(ratio, params["roll_off_order"][:, None])
    return torch.fft.rfft(wave, norm="forward") * (gain * rms)


def make_pairs(params: Batch, args: PairArgs) -> Batch:
    """Turns a batch of `draw_example` into `narrow` inputs and `wide` targets, each (B, T) at the model's rate.

    Below `keep` Hz, (B,), a generator passes its input through. Above `top` Hz, (B,), the target has nothing to learn.
    """
    samples = args.segment_samples
    segment = Segment(samples, args.model.sample_rate)
    hiss = spectra.white_noise_spectrum(params["hiss"], samples) * spectra.eq_response(params["hiss_eq"], *segment)
    hiss = spectra.normalise_rms(hiss, params["hiss_level"][:, None])
    speech = spectra.speed_perturb(samples, params["crop"], params["host_samples"])
    wide = (speech + hiss) * spectra.eq_response(params["eq"], *segment)  # (B, F)
    damaged = degrade_calls(wide, params, segment) if args.call_share else wide
    if uses_sinc(args.model):  # one fixed resampler takes the place of the random filters
        wave = without_tf32(spectra.to_waveform(damaged, samples))
        narrow = down_and_up(wave, segment.rate, args.model.input_rate).float()
        keep = torch.full_like(params["keep"], args.model.input_rate / 2)
    else:
        filtered = spectra.apply_lowpass(damaged, segment.hertz(wide.device), params["filter"])
        narrow = spectra.to_waveform(filtered, samples)
        keep = params["keep"]
    return {"narrow": narrow, "wide": spectra.to_waveform(wide, samples), "keep": keep, "top": params["top"]}


def sinc_downsample(wide: Sound, rate: int) -> Sound:
    """Downsamples with torchaudio's resampler, aliasing included, as `make_pairs` does. It streams second by second."""

    def blocks() -> Blocks:
        for batch in frames(wide, size=4 * wide.rate, hop=wide.rate, centred=True):  # (channels, frames, samples)
            narrow = resample(torch.tensor(batch), wide.rate, rate)
            yield narrow[..., 2 * rate : 3 * rate].flatten(1).numpy()  # the second that begins at each frame's centre

    return stacked([Sound(rate, wide.channels, blocks)], round(wide.stats.samples * rate / wide.rate))


def validation_pairs(items: list[Item], args: PairArgs) -> list[tuple[Sound, Sound]]:
    """(narrow, wide) for each item, from 16, 8 and 24 kHz in turn, as far as the model is trained for those rates."""
    lowest, highest = args.input_rates
    rates = [args.model.input_rate or min(max(rate, lowest), highest) for rate in (16000, 8000, 24000)]
    originals = [item.parts["audio"].sound() for item in first_seconds(items, args.valid_seconds)]
    if uses_sinc(args.model) and args.resample_valid:
        return [(sinc_downsample(wide, args.model.input_rate), wide) for wide in originals]
    return [(wide.to(rates[index % 3], channels=1), wide) for index, wide in enumerate(originals)]
