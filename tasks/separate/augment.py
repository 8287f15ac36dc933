"""Augmentation of stems on their own device. Axes: B batch, S sources, C channels, T samples.

Choices are drawn on the CPU, so nothing waits for the device.
"""

import math
from dataclasses import dataclass

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import require
from common.flags import TrainArgs


def uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def time_stretch(wave: Tensor, speed: float, samples: int, size: int = 2048) -> Tensor:
    """Plays (..., C, T) faster at the same pitch: a phase vocoder that turns all channels alike, to keep the image."""
    hop, window = size // 4, torch.hann_window(size, device=wave.device)
    frames = samples // hop + 2
    starts = (torch.arange(frames, device=wave.device) * hop * speed).long()
    padded = F.pad(wave, (size // 2, max(0, math.ceil(frames * hop * speed) + size - wave.shape[-1])))
    now, following = (torch.fft.rfft(padded.unfold(-1, size, 1)[..., starts + lag, :] * window) for lag in (0, hop))
    turns = (following[..., :-1, :] * now[..., 1:, :].conj()).sum(-3, keepdim=True).angle()
    turned = now * torch.exp(1j * F.pad(turns, (0, 0, 1, 0)).cumsum(-2))

    def overlap_add(pieces: Tensor) -> Tensor:
        """In place of torch.istft, which waits for the device to check its window."""
        parts = enumerate(pieces.split(hop, -1))
        total = torch.stack([F.pad(part, (0, 0, place, 3 - place)) for place, part in parts]).sum(0)
        return total.flatten(-2)[..., size // 2 : size // 2 + samples]

    return overlap_add(torch.fft.irfft(turned) * window) / overlap_add(window.square().expand(frames, size))


def change_speed(wave: Tensor, speed: float, samples: int, gains: Tensor | None = None, rough: bool = False) -> Tensor:
    """Plays the start of `wave` faster and higher, without aliasing. `gains` multiplies the result's bins."""
    towards_one = scipy.fft.next_fast_len if speed < 1 else scipy.fft.prev_fast_len
    used = towards_one(round(samples * speed), real=rough)  # a rough speed allows a faster FFT
    spectrum = torch.fft.rfft(wave[..., :used], used, norm="forward")[..., : samples // 2 + 1]
    return torch.fft.irfft(
        spectrum if gains is None else spectrum * gains[: spectrum.shape[-1]], samples, norm="forward"
    )


def repitch(wave: Tensor, semitones: float, tempo: float, samples: int) -> Tensor:
    """Changes pitch and tempo apart."""
    ratio = 2 ** (semitones / 12)
    return change_speed(time_stretch(wave, tempo / ratio, round(samples * ratio)), ratio, samples)


def random_eq(count: int, decibels: float, samples: int, rate: int, device: torch.device) -> Tensor:
    """(count, bins) smooth random gains, through knots an octave apart."""
    place = (torch.fft.rfftfreq(samples, 1 / rate, device=device) / 31.25).clamp(min=1).log2()
    weights = (1 - (place - torch.arange(14, device=device)[:, None]).abs()).relu()
    return (torch.randn(count, 14).to(device, non_blocking=True) * (decibels * math.log(10) / 20) @ weights).exp()


def widen_stereo(stem: Tensor, rate: int) -> Tensor:
    """Gives (2, T) a new stereo image around the same mono sum: part of its own side, and an echo of its mid."""
    mid, side = (stem[0] + stem[1]) / 2, (stem[0] - stem[1]) / 2
    echo = F.pad(mid, (round(uniform(0.003, 0.03) * rate), 0))[: len(mid)]
    side = uniform(0, 1) ** 2 * side + 0.8 * uniform(0, 1) ** 2 * echo
    return torch.stack([mid + side, mid - side])


@dataclass
class AugmentArgs(TrainArgs):
    """The flags of `augment`, in the order in which they apply."""

    repitch_share: float = 0.2  # of the examples, whose pitch and tempo change (alike in all stems)
    max_semitones: int = 2
    max_tempo: float = 0.12  # largest relative change of tempo; the deviation is 5%
    shift_seconds: float = 1.0  # largest random offset of a stem
    shift_together: bool = False  # one offset for all stems of an example
    stem_speed: float = 0.0  # each stem plays up to 1 + this times faster or slower
    stem_eq_db: float = 0.0  # deviation of each stem's random equaliser
    widen_share: float = 0.0  # of the stereo stems, which get a random width
    even_stems: float = 0.0  # from 0 (as mixed) to 1 (all stems at one level, raised by at most 20 dB)
    flip: bool = True  # swap channels and flip signs, each stem by itself
    gain: tuple[float, float] = (0.25, 1.25)  # range of each stem's gain
    remix_group: int = 4  # stems are shuffled among this many examples; 1 keeps songs whole

    def check(self) -> None:
        super().check()
        require(self.max_tempo < 1 and self.remix_group >= 1, "--max_tempo must be under 1, --remix_group at least 1")

    @property
    def shifted_samples(self) -> int:
        return math.ceil(self.segment_samples * (1 + self.stem_speed))

    @property
    def repitched_samples(self) -> int:
        return self.shifted_samples + round(self.shift_seconds * self.model.sample_rate)

    @property
    def loaded_samples(self) -> int:
        """What an example must hold for a whole segment to be left after augmentation."""
        return math.ceil(self.repitched_samples * (1 + self.max_tempo * (self.repitch_share > 0)))


def augment(stems: Tensor, args: AugmentArgs) -> Tensor:
    """(B, S, C, loaded_samples) to (B, S, C, segment_samples). The mixture is then the stems' sum."""
    batch, sources, _, _ = stems.shape
    samples = args.segment_samples
    rows: list[Tensor] = []
    gains = (
        random_eq(batch * sources, args.stem_eq_db, samples, args.model.sample_rate, stems.device)
        if args.stem_eq_db
        else None
    )
    for song in stems:
        if uniform(0, 1) < args.repitch_share:
            semitones = int(torch.randint(-args.max_semitones, args.max_semitones + 1, ()))
            tempo = 1 + (0.05 * torch.randn(())).clamp(-args.max_tempo, args.max_tempo).item()
            song = repitch(song, semitones, tempo, args.repitched_samples)
        offsets = torch.randint(args.repitched_samples - args.shifted_samples + 1, (sources,)).tolist()
        for stem, offset in zip(song, offsets[:1] * sources if args.shift_together else offsets, strict=True):
            stem = stem[:, offset : offset + args.shifted_samples]
            if args.stem_speed or args.stem_eq_db:
                stem = change_speed(
                    stem,
                    (1 + args.stem_speed) ** uniform(-1, 1),
                    samples,
                    None if gains is None else gains[len(rows)],
                    rough=True,
                )
            if args.widen_share and len(stem) == 2 and uniform(0, 1) < args.widen_share:
                stem = widen_stereo(stem, args.model.sample_rate)
            if args.even_stems:  # a song has about unit level
                stem = stem * (sources**0.5 * stem[:, ::16].square().mean().sqrt()).clamp(min=0.1) ** -args.even_stems
            swap, negate = (args.flip and uniform(0, 1) < 0.5 for _ in range(2))
            rows.append((stem.flip(0) if swap else stem) * (uniform(*args.gain) * (-1 if negate else 1)))
    groups = torch.arange(batch)[:, None] // args.remix_group
    donors = (groups + torch.rand(batch, sources)).argsort(0)  # for each source, a shuffle within each group
    order = (donors * sources + torch.arange(sources)).flatten().tolist()
    return torch.stack([rows[index] for index in order]).unflatten(0, (batch, sources))
