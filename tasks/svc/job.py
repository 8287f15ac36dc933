"""infer.py's job for singing voice conversion: its flags, and what it does with each input."""

import math
from functools import cached_property, lru_cache

import numpy as np
from tqdm import tqdm

from common.audio import Sound
from common.errors import require
from tasks.arrays import device_of
from tasks.base import InferOptions, speaker_index
from tasks.job import Job
from tasks.svc.cover import cover_job, load_vocal_separator
from tasks.svc.features import FeatureExtractors, median_f0
from tasks.svc.gate import gated
from tasks.svc.inference import AnalysedVocal, PredictsPitch, VoiceConverter

MAX_SEMITONES = 36  # largest --transpose, up or down


def parse_conversion_flags(text: str, blend: float | None) -> float | None:
    """Checks --transpose (`text`) and --blend, and returns the transposition in semitones, or None for `auto`."""
    require(blend is None or 0 <= blend <= 1, "--blend must be between 0 and 1")
    if text == "auto":
        return None
    try:
        semitones = float(text)
    except ValueError:
        semitones = math.nan  # which fails the check below
    limits = f"a number of semitones from -{MAX_SEMITONES} to {MAX_SEMITONES}"
    require(
        abs(semitones) <= MAX_SEMITONES, f"--transpose takes auto or {limits} (infer.py also auto_all), not {text!r}"
    )
    return semitones


@lru_cache(maxsize=1)
def cached_extractors(model: VoiceConverter, content_model: str | None) -> FeatureExtractors:
    """Loads a model's feature extractors only once, for programs that make a job for each singer or transposition."""
    return FeatureExtractors.of(model, content_model)


def require_singers(model: VoiceConverter) -> None:
    """Refuses a base model, which cannot sing."""
    require(model.config.singers, "a base model holds no voice: train_svc.py --dataset SINGERS teaches it one")


class _OctaveChooser:
    """Chooses the whole octaves that bring a median F0 nearest to the singer's.

    The median is that of all the vocals that it has surveyed, or without any, that of each vocal by itself.
    """

    def __init__(self, singer_f0: float, quiet: bool) -> None:
        self.singer_f0 = singer_f0
        self.quiet = quiet
        self.surveyed_f0: list[np.ndarray] = []  # the F0 of each vocal's voiced frames

    def survey(self, vocal: AnalysedVocal) -> None:
        voiced_f0 = vocal.tracks["f0"][vocal.tracks["voicing"] >= 0.5]
        if len(voiced_f0):
            self.surveyed_f0.append(voiced_f0)

    def semitones_for(self, vocal: AnalysedVocal) -> int:
        return self._shared_semitones if self.surveyed_f0 else self._choose(median_f0(vocal.tracks))

    @cached_property
    def _shared_semitones(self) -> int:
        return self._choose(float(np.median(np.concatenate(self.surveyed_f0))))

    def _choose(self, source_f0: float) -> int:
        shift = 12 * round(math.log2(self.singer_f0 / source_f0))
        if not self.quiet:
            pitches = f"Median pitch {source_f0:.0f} Hz, and {self.singer_f0:.0f} Hz in the singer"
            tqdm.write(f"{pitches}: transposing by {shift:+}.")
        return shift


def _check_cover_flags(semitones: float | None, args: InferOptions) -> None:
    """Refuses what would put the new vocal out of tune with the accompaniment, which is left as it is."""
    problem = f"--transpose {args.transpose} would take the vocal out of the song's key"
    require(semitones is None or semitones % 12 == 0, f"{problem}: with --separator, give auto or a multiple of 12")
    require(not args.auto_f0, "--auto_f0 would take the vocal out of the song's key: drop it, or --separator")
    require(args.transpose != "auto_all", "with --separator, use --transpose auto, which decides once for each song")


def svc_job(model: VoiceConverter, args: InferOptions) -> Job:
    """Checks the singing flags, and builds the job that converts each input to the voice of --speaker."""
    decides_once = args.transpose == "auto_all"
    semitones = parse_conversion_flags("auto" if decides_once else args.transpose, args.blend)  # None for auto
    require_singers(model)
    singer = speaker_index(model.config.singers, args.speaker)
    if args.auto_f0 or args.noise_scale is not None:
        require(isinstance(model, PredictsPitch), "--auto_f0 and --noise_scale need a paper model")
    options = {}
    if args.noise_scale is not None:
        require(0 <= args.noise_scale <= 2, "--noise_scale must be between 0 and 2")
        options["noise_scale"] = args.noise_scale
    if args.auto_f0:
        require(semitones is not None, "--auto_f0 already moves into the singer's range: drop auto")
    if args.gate is not None:
        require(0 <= args.gate <= 120, f"--gate is in dB below the singing, from 0 to 120, not {args.gate:g}")
    require(args.separator or not args.keep_parts, "--keep_parts keeps the parts of a cover: add --separator")

    separate_vocal = None
    if args.separator:
        _check_cover_flags(semitones, args)
        separate_vocal = load_vocal_separator(args.separator, str(device_of(model)), args)
    extractors = cached_extractors(model, args.content_model)  # type: ignore[arg-type]  # any nn.Module is hashable
    octaves = _OctaveChooser(model.voices.median_f0[singer].item(), args.quiet)

    def convert(sound: Sound) -> Sound:
        vocal = AnalysedVocal(model, extractors, sound)
        shift = octaves.semitones_for(vocal) if semitones is None else semitones
        return vocal.convert(singer, shift, args.blend, args.auto_f0, parts=False, **options)

    if separate_vocal:
        return cover_job(separate_vocal, convert, args)

    def gate(sound: Sound) -> Sound:
        return gated(sound, args.gate) if args.gate else sound

    def survey(sound: Sound) -> None:
        octaves.survey(AnalysedVocal(model, extractors, gate(sound)))

    return Job(lambda sound: convert(gate(sound)), survey=survey if decides_once else None)
