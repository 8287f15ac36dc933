"""Noisy speech that is mixed on the fly from clean speech, for --noise_dataset: its flags, and its lists of effects."""

from dataclasses import dataclass, field

from common.args import TrainArgs, require_positive, warn_if_set
from common.data import Clip
from common.errors import require
from tasks.degrade import effects, noises
from tasks.degrade.chain import Chain, Compose
from tasks.degrade.noises import NoiseSource, Recordings


@dataclass(kw_only=True)
class MixingArgs(TrainArgs):
    """Training, with the flags that shape the pairs."""

    # noise to mix with --dataset on the fly; --dataset is then clean speech instead of clean and noisy pairs
    noise_dataset: list[str] = field(default_factory=list)
    # lowest and highest signal-to-noise ratio of a mixture, in dB
    snr: tuple[float, float] = field(default=(-3.0, 20.0), metadata={"signed": True})
    speed: float = 0.12  # largest relative speed perturbation of the speech in a mixture
    babble_share: float = 0.3  # probability that a mixture's noise is babble, summed from the training speech
    coloured_share: float = 0.3  # probability that a mixture's noise is synthetic coloured noise
    clean_share: float = 0.06  # probability that a mixture has 30 dB less noise; --degrade leaves it wholly clean
    # with --noise_dataset, also add rooms, music, hum, clicks, clipping, band limits, codecs, level changes and gaps
    degrade: bool = False
    room_dataset: list[str] = field(default_factory=list)  # measured room impulse responses, for --degrade
    room_share: float = 0.3  # with --degrade, probability that the speech is put in a measured or synthetic room
    music_dataset: list[str] = field(default_factory=list)  # recorded music to use as noise, for --degrade
    music_share: float = 0.23  # with --degrade, probability that a noise other than babble or coloured noise is music
    valid_seconds: float = 15  # validate on this many seconds from the start of each file

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.snr[0] <= self.snr[1], "--snr takes the lowest value first")
        require(self.speed < 0.5, "--speed must be under 0.5")
        require(self.babble_share + self.coloured_share <= 1, "--babble_share and --coloured_share add up to over 1")
        require(max(self.room_share, self.music_share) <= 1, "--room_share and --music_share must be at most 1")
        if not (self.noise_dataset and self.degrade):
            needs = "--room_dataset and --music_dataset need --noise_dataset, and --degrade true or --preset live"
            require(not self.room_dataset and not self.music_dataset, needs)
            warn_if_set(self, "without --noise_dataset and --degrade true", "room_share", "music_share")
        is_mono = getattr(self.model, "audio_channels", 1) == 1
        require(is_mono, "--audio_channels must be 1: an enhancer learns from mono speech, and runs on each channel")


def noise_chain(args: MixingArgs, speech: list[Clip], noise: list[Clip]) -> Chain:
    """Speech in one noise: babble, coloured noise or a recording, over a rumble."""
    sources: list[tuple[float, NoiseSource]] = [
        (args.babble_share, Recordings(speech, count=(4, 10))),
        (args.coloured_share, noises.hiss),
        (max(1 - args.babble_share - args.coloured_share, 0), Recordings(noise)),
    ]
    add_noise = effects.Noise(
        sources, args.snr, tilt=(-5, 0), rumble_db=(-16, 20), faint_p=args.clean_share, keep_level=True
    )
    return Chain(rate=args.model.sample_rate, on_spectra=Compose(add_noise), speed=args.speed)


def full_chain(args: MixingArgs, speech: list[Clip], noise: list[Clip], music: list[Clip], rooms: list[Clip]) -> Chain:
    """All that --degrade does, in order."""
    remaining_share = max(1 - args.babble_share - args.coloured_share, 0)
    music_share = remaining_share * args.music_share
    other_share = remaining_share - music_share
    sources: list[tuple[float, NoiseSource]] = [
        (args.babble_share, Recordings(speech, count=(4, 9))),
        (args.coloured_share, noises.hiss),
        (0.75 * music_share, Recordings(music, count=(1, 2)) if music else noises.notes),
        (0.25 * music_share, noises.notes),
        (0.78 * other_share, Recordings(noise)),
        (0.13 * other_share, noises.clicks),
        (0.09 * other_share, noises.hum),
    ]
    lowest_snr, highest_snr = args.snr
    return Chain(
        rate=args.model.sample_rate,
        on_spectra=Compose(
            effects.Reverb(rooms, p=args.room_share),
            effects.Noise(sources, args.snr, p=0.97),
            effects.Noise(sources, (lowest_snr + 8, highest_snr + 10), p=0.4),
            effects.Noise([(1, noises.hiss)], (lowest_snr, 15), tilt=effects.RUMBLE_TILT, speed=(1, 1), p=0.25),
            # Even a studio has a faint rumble. The target keeps it, so that clean speech keeps its pauses.
            effects.Noise([(1, noises.hiss)], (18, 40), tilt=(-18, -8), speed=(1, 1), undo=False, p=0.5),
            # The target loses the same bands. Restoring them is bandwidth extension's job.
            effects.LowPass(bandwidths=(3400, 16000), p=0.12),
            effects.HighPass(p=0.12),
        ),
        on_waves=Compose(effects.Clipping(p=0.04), effects.TransformCodec(p=0.08), effects.Silence(p=0.1)),
        on_level=Compose(effects.LevelChange(max_db=40, p=0.2)),
        speed=args.speed,
        overhang=0.3,
        clean_p=args.clean_share,
        match_bandwidth=True,
    )
