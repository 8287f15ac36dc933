"""Data augmentation for source separation, applied to a batch of stems on the training device.

Random choices are drawn on the CPU, so the host never waits for the device.

Axes: B batch, S sources, C channels, T samples, N STFT frames, F frequency bins.
"""

import math
from dataclasses import dataclass

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from common.args import TrainArgs, require_positive
from common.errors import require
from models.layers import istft

_TEMPO_STD = 0.05  # standard deviation of the relative change of tempo, before it is clamped to --max_tempo
_EQ_POINTS = 14  # number of control points of the random EQ, which lie an octave apart
_EQ_LOWEST_HZ = 31.25  # frequency of the first control point


@dataclass(kw_only=True)
class AugmentArgs(TrainArgs):
    """The flags of `augment_stems`, in the order in which they apply."""

    repitch_share: float = 0.2  # probability of changing an example's pitch and tempo, alike in all its stems
    max_semitones: int = 2  # largest pitch shift of a repitched example, in semitones up or down
    # largest relative change of a repitched example's tempo, which is drawn with a standard deviation of 0.05
    max_tempo: float = 0.12
    shift_seconds: float = 1.0  # largest random time offset of a stem, in seconds
    shift_together: bool = False  # give all stems of an example the same time offset, which keeps them in sync
    # speed perturbation of each stem: it plays faster or slower by a factor of up to 1 plus this; 0 turns it off
    stem_speed: float = 0.0
    stem_eq_db: float = 0.0  # standard deviation in dB of each stem's random equaliser; 0 turns it off
    widen_share: float = 0.0  # probability of giving a stereo stem a new, random stereo width
    # how far to even out the stems' levels, from 0 (as mixed) to 1 (all at one level, raised by at most 20 dB)
    even_stems: float = 0.0
    flip: bool = True  # randomly swap the channels and invert the polarity of each stem
    gain: tuple[float, float] = (0.25, 1.25)  # range of the random linear gain of each stem
    remix_group: int = 4  # number of examples among which stems are shuffled into new mixtures; 1 keeps songs whole

    def check(self) -> None:
        super().check()
        require_positive(self, "remix_group")
        require(self.max_tempo < 1, "--max_tempo must be under 1")
        require(self.max_semitones <= 24, "--max_semitones must be at most 24")
        require(self.stem_speed <= 3, "--stem_speed must be at most 3, which is two octaves")

    # Several augmentations shorten the audio. These lengths work backwards from the segment that must be left.

    @property
    def shifted_samples(self) -> int:
        """The length of a stem after its time offset, which leaves room for speed perturbation."""
        return math.ceil(self.segment_samples * (1 + self.stem_speed))

    @property
    def repitched_samples(self) -> int:
        """The length of an example after its change of pitch and tempo, which leaves room for the time offsets."""
        return self.shifted_samples + round(self.shift_seconds * self.model.sample_rate)

    @property
    def loaded_samples(self) -> int:
        """The length at which examples are loaded, which leaves room for the fastest tempo."""
        if self.repitch_share > 0:
            return math.ceil(self.repitched_samples * (1 + self.max_tempo))
        return self.repitched_samples


def augment_stems(stems: Tensor, args: AugmentArgs) -> Tensor:
    """Augments (B, S, C, loaded_samples) to (B, S, C, segment_samples). The new mixture is the sum of the stems."""
    batch, sources, _, _ = stems.shape
    eq_gains = None
    if args.stem_eq_db:
        rate = args.model.sample_rate
        eq_gains = random_eq(batch * sources, args.stem_eq_db, args.segment_samples, rate, stems.device)

    augmented = []  # B * S stems, each (C, segment_samples)
    for song_index, song in enumerate(stems):
        if uniform(0, 1) < args.repitch_share:
            song = _random_repitch(song, args)
        for source_index, stem in enumerate(_random_shift(song, args)):
            eq = None if eq_gains is None else eq_gains[song_index * sources + source_index]
            augmented.append(_augment_stem(stem, eq, sources, args))

    order = _remix_order(batch, sources, args.remix_group)
    return torch.stack([augmented[index] for index in order]).unflatten(0, (batch, sources))


def _random_repitch(song: Tensor, args: AugmentArgs) -> Tensor:
    """Gives all stems of (S, C, loaded_samples) one random pitch and tempo, and returns (S, C, repitched_samples)."""
    semitones = int(torch.randint(-args.max_semitones, args.max_semitones + 1, ()))
    tempo_change = (_TEMPO_STD * torch.randn(())).clamp(-args.max_tempo, args.max_tempo).item()
    return repitch(song, semitones, 1 + tempo_change, args.repitched_samples)


def _random_shift(song: Tensor, args: AugmentArgs) -> list[Tensor]:
    """Crops each stem of (S, C, T) at a random offset, to (C, shifted_samples)."""
    sources = len(song)
    max_offset = args.repitched_samples - args.shifted_samples
    offsets = torch.randint(max_offset + 1, (sources,)).tolist()
    if args.shift_together:
        offsets = [offsets[0]] * sources
    return [stem[:, offset : offset + args.shifted_samples] for stem, offset in zip(song, offsets, strict=True)]


def _augment_stem(stem: Tensor, eq: Tensor | None, sources: int, args: AugmentArgs) -> Tensor:
    """Applies the augmentations that each stem gets by itself: (C, shifted_samples) to (C, segment_samples)."""
    if args.stem_speed or args.stem_eq_db:  # the two share one FFT
        speed = (1 + args.stem_speed) ** uniform(-1, 1)
        stem = change_speed(stem, speed, args.segment_samples, eq, rough=True)

    is_stereo = len(stem) == 2
    if args.widen_share and is_stereo and uniform(0, 1) < args.widen_share:
        stem = widen_stereo(stem, args.model.sample_rate)

    if args.even_stems:
        # A song has about unit RMS, so if all stems were equally loud, each would have an RMS of 1 / sqrt(S).
        rms = stem[:, ::16].square().mean().sqrt()  # estimated from every 16th sample
        relative_level = (sources**0.5 * rms).clamp(min=0.1)
        stem = stem * relative_level**-args.even_stems

    swap_channels = args.flip and uniform(0, 1) < 0.5
    invert_polarity = args.flip and uniform(0, 1) < 0.5
    gain = uniform(*args.gain)
    if swap_channels:
        stem = stem.flip(0)
    if invert_polarity:
        gain = -gain
    return stem * gain


def _remix_order(batch: int, sources: int, group_size: int) -> list[int]:
    """A permutation of the B * S stems that shuffles each source within every `group_size` consecutive examples."""
    group_index = torch.arange(batch)[:, None] // group_size  # (B, 1)
    # Sorting by the group's index plus a random fraction shuffles within groups, and never across them.
    song_index = (group_index + torch.rand(batch, sources)).argsort(0)  # (B, S)
    return (song_index * sources + torch.arange(sources)).flatten().tolist()


def uniform(low: float, high: float) -> float:
    """A uniform random number from torch's global CPU generator."""
    return low + (high - low) * torch.rand(()).item()


def repitch(wave: Tensor, semitones: float, tempo: float, samples: int) -> Tensor:
    """Shifts the pitch of (..., C, T), multiplies its tempo independently, and returns (..., C, samples)."""
    pitch_ratio = 2 ** (semitones / 12)
    stretched = time_stretch(wave, tempo / pitch_ratio, round(samples * pitch_ratio))
    return change_speed(stretched, pitch_ratio, samples)


def time_stretch(wave: Tensor, speed: float, samples: int, n_fft: int = 2048) -> Tensor:
    """Plays (..., C, T) `speed` times as fast at the same pitch with a phase vocoder, and returns (..., C, samples).

    All channels get the same phase correction, which preserves the stereo image.
    """
    hop = n_fft // 4
    window = torch.hann_window(n_fft, device=wave.device)
    frames = samples // hop + 2

    # Analysis: frames are read every `hop * speed` samples, and will be written every `hop`.
    end_padding = max(0, math.ceil(frames * hop * speed) + n_fft - wave.shape[-1])
    all_frames = F.pad(wave, (n_fft // 2, end_padding)).unfold(-1, n_fft, 1)  # a view, with a frame at every sample
    starts = (torch.arange(frames, device=wave.device) * hop * speed).long()
    spectra = torch.fft.rfft(all_frames[..., starts, :] * window)  # (..., C, N, F)
    one_hop_later = torch.fft.rfft(all_frames[..., starts + hop, :] * window)

    # Each frame is rotated to the phase that the frame before it would have reached one hop later.
    cross_spectra = one_hop_later[..., :-1, :] * spectra[..., 1:, :].conj()
    phase_steps = cross_spectra.sum(-3, keepdim=True).angle()  # (..., 1, N - 1, F)
    phase_correction = F.pad(phase_steps, (0, 0, 1, 0)).cumsum(-2)  # (..., 1, N, F)
    return istft(spectra * torch.exp(1j * phase_correction), window, hop, samples)


def change_speed(wave: Tensor, speed: float, samples: int, gains: Tensor | None = None, rough: bool = False) -> Tensor:
    """Plays the start of (..., T) `speed` times as fast, which scales its pitch too, and returns (..., samples).

    It resamples by FFT, so nothing aliases. `gains` (F,) is a frequency response to apply to the result.
    The speed is rounded towards 1 to give a fast FFT length. `rough` allows coarser rounding, for a faster one still.
    """
    round_to_fast_length = scipy.fft.next_fast_len if speed < 1 else scipy.fft.prev_fast_len
    input_samples = round_to_fast_length(round(samples * speed), real=rough)
    spectrum = torch.fft.rfft(wave[..., :input_samples], input_samples, norm="forward")
    spectrum = spectrum[..., : samples // 2 + 1]
    if gains is not None:
        spectrum = spectrum * gains[: spectrum.shape[-1]]
    return torch.fft.irfft(spectrum, samples, norm="forward")


def random_eq(count: int, decibels: float, samples: int, rate: int, device: torch.device) -> Tensor:
    """Draws smooth frequency responses (count, F), as linear gains, for signals of `samples` samples.

    The gain at each control point is normal with a standard deviation of `decibels`. Between points, it is
    interpolated linearly in dB over log frequency.
    """
    frequencies = torch.fft.rfftfreq(samples, 1 / rate, device=device)
    octaves = (frequencies / _EQ_LOWEST_HZ).clamp(min=1).log2()  # (F,)
    points = torch.arange(_EQ_POINTS, device=device)[:, None]
    weights = (1 - (octaves - points).abs()).relu()  # (points, F)

    log_gain_std = decibels * math.log(10) / 20
    log_gains = torch.randn(count, _EQ_POINTS).to(device, non_blocking=True) * log_gain_std
    return (log_gains @ weights).exp()


def widen_stereo(stem: Tensor, rate: int) -> Tensor:
    """Gives (2, T) a random stereo image with the same mono sum.

    The new side signal is a part of the old one, plus a part of the mid signal delayed by 3 to 30 ms.
    """
    mid = (stem[0] + stem[1]) / 2
    side = (stem[0] - stem[1]) / 2
    delay = round(uniform(0.003, 0.03) * rate)
    delayed_mid = F.pad(mid, (delay, 0))[: len(mid)]

    side_gain = uniform(0, 1) ** 2
    delayed_gain = 0.8 * uniform(0, 1) ** 2
    new_side = side_gain * side + delayed_gain * delayed_mid
    return torch.stack([mid + new_side, mid - new_side])
