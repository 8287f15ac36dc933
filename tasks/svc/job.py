"""infer.py's job for singing voice conversion: its flags, and what it does with each input."""

import math
from functools import lru_cache

from tqdm import tqdm

from common.audio import Sound
from common.errors import require
from tasks.base import InferOptions, speaker_index
from tasks.job import Job
from tasks.svc.features import FeatureExtractors, median_f0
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
    require(abs(semitones) <= MAX_SEMITONES, f"--transpose takes auto or {limits}, not {text!r}")
    return semitones


@lru_cache(maxsize=1)
def cached_extractors(model: VoiceConverter, content_model: str | None) -> FeatureExtractors:
    """Loads a model's feature extractors only once, for programs that make a job for each singer or transposition."""
    return FeatureExtractors.of(model, content_model)


def svc_job(model: VoiceConverter, args: InferOptions) -> Job:
    """Checks the singing flags, and builds the job that converts each input to the voice of --speaker."""
    semitones = parse_conversion_flags(args.transpose, args.blend)  # None for --transpose auto
    singer = speaker_index(model.config.singers, args.speaker)
    if args.auto_f0 or args.noise_scale is not None:
        require(isinstance(model, PredictsPitch), "--auto_f0 and --noise_scale need a paper model")
    options = {}
    if args.noise_scale is not None:
        require(0 <= args.noise_scale <= 2, "--noise_scale must be between 0 and 2")
        options["noise_scale"] = args.noise_scale
    if args.auto_f0:
        require(semitones is not None, "--auto_f0 already moves into the singer's range: drop auto")
    extractors = cached_extractors(model, args.content_model)  # type: ignore[arg-type]  # any nn.Module is hashable

    def process(sound: Sound) -> Sound:
        vocal = AnalysedVocal(model, extractors, sound)
        shift = vocal.octaves_to(singer) if semitones is None else semitones
        if semitones is None and not args.quiet:
            source_f0 = median_f0(vocal.tracks)
            singer_f0 = model.voices.median_f0[singer]
            tqdm.write(
                f"Median pitch {source_f0:.0f} Hz, and {singer_f0:.0f} Hz in the singer: transposing by {shift:+}."
            )
        return vocal.convert(singer, shift, args.blend, args.auto_f0, parts=False, **options)

    return Job(process)
