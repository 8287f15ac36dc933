"""Scores of a converted vocal against its source, and the figures that validation logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
import torchaudio

from common.audio import Sound, pad_or_trim
from common.data import Item, find
from common.errors import listing, require, warn
from common.metrics import Scores, mean_scores
from common.run.outputs import MAX_SAMPLE_VOICES
from common.run.report import new_axes
from models.features import RATE, ContentEncoder
from models.singer import audibility
from models.voices import HOP
from tasks.inference import device_of
from tasks.scoring.conversion import ConversionOptions, load_similarity, match_spellings, open_conversion, shared_voices
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.streams import frames, spooled, stacked
from tasks.scoring.systems import OutputFolder, Scorer, Sounds, Test, networks_among, scoring_device
from tasks.scoring.voice import CharacterErrorRate, load_recogniser, read_for_scoring, reference_audio
from tasks.scoring.waveform import worst_if_silent
from tasks.svc.data import Phrase, read_normalised
from tasks.svc.features import Tracks, extract_content, extract_tracks, frame_phases, median_f0, normalise
from tasks.svc.inference import (
    NO_VOICE,
    AnalysedVocal,
    VoiceConverter,
    encoder_of,
    match_loudness,
    noise_at,
    parse_conversion_flags,
)
from tasks.svc.voice import voice_files, with_voice

_MEL_HOP = 256
_MEL_BANDS = 80
_TRACKING_RATE = 44100  # at which buzz, and the pitch of a folder's files, are measured
_BUZZ_FRAME = 1536
_BUZZ_FFT = 4096  # over twice the frame, so that the autocorrelation does not wrap around
_HIGH_BAND_HZ = 4000
_PITCH_LAGS = slice(44, 600)  # the periods, in samples, of an F0 from 1,000 Hz down to 74 Hz


@dataclass(kw_only=True)
class Options(ConversionOptions):
    """Singing voice conversion."""

    voice: list[str] = field(default_factory=list)  # clips of --speaker, in whose voice each base model sings
    transpose: str = "0"  # pitch shift in semitones, or auto for whole octaves into the singer's range
    blend: float | None = None  # weight of kNN-VC matching, from 0 to 1 (default: the model's own setting)
    content_model: str | None = None  # Hub id or folder of the model's content encoder, if it has moved


def pitch_scores(source: Tracks, converted: Tracks, semitones: float = 0) -> Scores:
    """F0 and voicing errors. A frame that is voiced in the source and not in the result counts as out of tune."""
    source_voiced = source["voicing"] >= 0.5
    converted_voiced = converted["voicing"] >= 0.5
    both_voiced = source_voiced & converted_voiced
    cents = np.abs(1200 * np.log2(converted["f0"] / source["f0"]) - 100 * semitones)
    cents_if_unvoiced = 1200.0 if source_voiced.any() else math.nan  # a result with no pitch counts as an octave off
    in_tune = converted_voiced & (cents < 50)
    return {
        "pitch_cents": float(cents[both_voiced].mean()) if both_voiced.any() else cents_if_unvoiced,
        "in_tune": float(in_tune[source_voiced].mean()) if source_voiced.any() else math.nan,
        "voicing": float((source_voiced == converted_voiced).mean()),
    }


def mel_decibels(sound: Sound) -> np.ndarray:
    """The mel spectrogram up to 8 kHz in dB, (80, frames)."""
    audio = sound.to(RATE, 1).read()[0]
    wave = torch.from_numpy(pad_or_trim(audio, max(len(audio), 1)))
    settings = {"n_mels": _MEL_BANDS, "norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}
    mel = torchaudio.transforms.MelSpectrogram(RATE, 1024, hop_length=_MEL_HOP, **settings)
    return 10 * np.log10(mel(wave).numpy() + 1e-12)


def mel_distance(source: Sound, converted: Sound) -> float:
    """The mean absolute difference of the mel spectrograms in dB, floored 60 dB under the source's peak."""
    source_mel = mel_decibels(source)
    converted_mel = mel_decibels(converted)
    floor = source_mel.max() - 60
    length = min(source_mel.shape[1], converted_mel.shape[1])
    difference = np.maximum(source_mel[:, :length], floor) - np.maximum(converted_mel[:, :length], floor)
    return float(np.abs(difference).mean())


def unvoiced_periodicity(source: Sound, converted: Sound) -> tuple[float, float]:
    """How periodic the source and its conversion are above 4 kHz, from 0 to 1, in the source's unvoiced frames.

    A frame is unvoiced if most of the source's power lies above 4 kHz. Its periodicity is the peak of that band's
    normalised autocorrelation. Frames are weighted by the source's amplitude in the band. Without any, both are NaN.
    """
    source = source.to(_TRACKING_RATE, 1)
    pair = stacked([source, converted.to(_TRACKING_RATE, 1)], source.stats.samples)
    in_high_band = scipy.fft.rfftfreq(_BUZZ_FFT, 1 / _TRACKING_RATE) > _HIGH_BAND_HZ
    weighted_sums = np.zeros(2)
    total_weight = 0.0
    for batch in frames(pair, _BUZZ_FRAME, HOP):
        power = np.abs(scipy.fft.rfft(batch.astype(np.float64), _BUZZ_FFT)) ** 2  # (2, frames, bins)
        high_power = power * in_high_band
        is_unvoiced = high_power[0].sum(1) > power[0].sum(1) / 2
        autocorrelation = scipy.fft.irfft(high_power[:, is_unvoiced])  # (2, unvoiced frames, lags)
        band_energy = autocorrelation[..., 0]
        periodicity = autocorrelation[..., _PITCH_LAGS].max(-1) / (band_energy + 1e-20)
        weights = np.sqrt(band_energy[0])
        weighted_sums += periodicity @ weights
        total_weight += weights.sum()
    if not total_weight:
        return math.nan, math.nan
    source_periodicity, converted_periodicity = weighted_sums / total_weight
    return float(source_periodicity), float(converted_periodicity)


def buzz(source: Sound, converted: Sound) -> float:
    """The periodicity that conversion added to the unvoiced frames. It is 0 for a perfect copy."""
    before, after = unvoiced_periodicity(source, converted)
    return after - before


def _track_pitch(mono: Sound, hop: int) -> Tracks:
    """Tracks F0 as conversion does, at a normalised level, but with no need for a network."""
    normalised, _ = normalise(mono)
    return extract_tracks(normalised, hop)


def reconstruction_scores(vocal: AnalysedVocal, singer: int) -> Scores:
    """The mel distance and the pitch errors of a vocal that is converted to its own singer's voice."""
    output = Sound.of(vocal.convert(singer).read(), vocal.source.rate)
    output_tracks = _track_pitch(output, vocal.model.hop)
    return {"mel_distance": mel_distance(vocal.source, output)} | pitch_scores(vocal.tracks, output_tracks)


@torch.no_grad()
def perturbed_mel_distance(model: VoiceConverter, phrase: Phrase, singer: int) -> float:
    """The mel distance of a phrase from its resynthesis out of the last of its perturbed copies."""
    rate = phrase.clip.rate
    arrays = phrase.tracks | {
        "content": phrase.content(phrase.copies - 1),
        "envelope": phrase.spectra()[0],
        "phase": frame_phases(phrase.tracks["f0"], 0, model.hop / rate),
        "noise": noise_at(0, phrase.frames, model.hop),
    }
    device = device_of(model)
    batch = {name: torch.tensor(array, dtype=torch.float32, device=device)[None] for name, array in arrays.items()}
    batch["singer"] = torch.tensor([singer], device=device)
    batch["content"] = model.voices.blend(batch["content"], singer, model.config.blend)
    output = match_loudness(model.infer(batch)[0, :1].float().cpu().numpy(), phrase.tracks["loudness"], model.hop)
    return mel_distance(Sound.of(read_normalised(phrase.clip), rate), Sound.of(output, rate))


def content_distance(vocal: AnalysedVocal, singer: int) -> float:
    """The mean cosine distance between the content features of a vocal and of its conversion to `singer`."""
    model = vocal.model
    converted = vocal.convert(singer, vocal.octaves_to(singer)).read()[0] * vocal.gain
    features = []
    for wave in (vocal.sound.read()[0], converted):
        content = extract_content(wave, vocal.sound.rate, model.hop, vocal.encoder)
        features.append(model.voices(torch.from_numpy(content).to(device_of(model))).cpu())
    distances = 1 - F.cosine_similarity(*features)
    weights = audibility(torch.from_numpy(vocal.tracks["loudness"]))
    return float(weights @ distances / weights.sum())


def convert_to_voices(model: VoiceConverter, encoder: ContentEncoder, source: Sound) -> dict[str, Sound]:
    """The vocal in each of the model's voices, as with --transpose auto, for the report."""
    vocal = AnalysedVocal(model, encoder, source)
    conversions = {}
    for index, singer in enumerate(model.config.singers[:MAX_SAMPLE_VOICES]):
        semitones = vocal.octaves_to(index)
        name = f"converted to {singer}, {semitones:+} semitones" if semitones else f"converted to {singer}"
        conversions[name] = Sound.of(vocal.convert(index, semitones).read(), model.config.sample_rate)
    return conversions


def report_samples(model: VoiceConverter, encoder: ContentEncoder, item: Item) -> tuple[dict[str, Sound], dict]:
    """One phrase's conversions and the parts of its resynthesis, for the report, and figures of that resynthesis."""
    vocal = AnalysedVocal(model, encoder, item.parts["audio"].sound())
    source = vocal.source
    waves = vocal.convert(model.config.singers.index(item.group), parts=True).read()
    output, harmonic, noise = (Sound.of(wave, source.rate) for wave in waves)
    samples = {f"source, sung by {item.group}": source} | convert_to_voices(model, encoder, source)
    samples |= {"harmonic part of the resynthesis": harmonic, "noise part of the resynthesis": noise}
    sounds = {"source": source, "output": output, "harmonic": harmonic, "noise": noise}
    tracks = {"source": vocal.tracks, "output": _track_pitch(output, model.hop)}
    return samples, _figures(sounds, tracks, model.hop / source.rate)


def _figures(sounds: dict[str, Sound], tracks: dict[str, Tracks], frame_seconds: float) -> dict[str, Any]:
    """A figure of each sound's mel spectrogram, and one of all F0 curves."""
    figures = {}
    mels = {name: mel_decibels(sound) for name, sound in sounds.items()}
    peak = max(mel.max() for mel in mels.values())
    for name, mel in mels.items():
        axes = new_axes()
        extent = (0, mel.shape[1] * _MEL_HOP / RATE, 0, _MEL_BANDS)
        axes.imshow(mel, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=peak - 70, vmax=peak)
        axes.set(xlabel="seconds", ylabel="mel band")
        figures[f"mel/{name}"] = axes.figure

    axes = new_axes()
    for name, track in tracks.items():
        voiced_f0 = np.where(track["voicing"] >= 0.5, track["f0"], np.nan)
        axes.plot(np.arange(len(voiced_f0)) * frame_seconds, voiced_f0, label=name)
    axes.set(xlabel="seconds", ylabel="Hz")
    axes.legend(fontsize=7)
    figures["pitch"] = axes.figure
    return figures


@dataclass
class _Conversion:
    """One source in one singer's voice."""

    singer: str
    sound: Sound
    semitones: float  # the transposition that was asked for
    source_tracks: Tracks
    tracks: Tracks


class _SingingScorer:
    """Makes or opens the conversions of each file, and scores them. All systems share one of these."""

    def __init__(self, items: list[Item], singers: list[str], args: Options) -> None:
        self.args = args
        self.targets = [args.speaker] if args.speaker else singers
        self.semitones = parse_conversion_flags(args.transpose, args.blend)  # None for --transpose auto
        device = scoring_device(args.device)
        self.quality = QualityEstimators(args.metrics, device)

        if args.judge_dataset:
            real_items = find(args.judge_dataset, "speech", args, "train")
            references = reference_audio(real_items, self.targets, first_halves=False)
        else:
            present = {item.group for item in items}
            references = reference_audio(items, [name for name in self.targets if name in present], first_halves=True)
        if missing := [name for name in self.targets if name not in references]:
            warn(f"similarity to {listing(missing)} is not scored: give their real audio as --judge_dataset")
        self.similarity = load_similarity(references, device)

    def convert(self, model: VoiceConverter, encoder: ContentEncoder, item: Item, sounds: Sounds) -> list[_Conversion]:
        vocal = AnalysedVocal(model, encoder, sounds["audio"])
        conversions = []
        for singer in self.targets:
            index = model.config.singers.index(singer)
            if singer == item.group:
                semitones = 0.0
            elif self.semitones is None:
                semitones = vocal.octaves_to(index)
            else:
                semitones = self.semitones
            sound = spooled(vocal.convert(index, semitones, self.args.blend))
            conversions.append(_Conversion(singer, sound, semitones, vocal.tracks, _track_pitch(sound, model.hop)))
        return conversions

    def open(self, folder: OutputFolder, item: Item, sounds: Sounds) -> list[_Conversion]:
        source = sounds["audio"].to(_TRACKING_RATE, 1)
        require(source.stats.samples, f"it is shorter than one sample at {_TRACKING_RATE} Hz")
        source_tracks = _track_pitch(source, HOP)
        conversions = []
        for singer in self.targets:
            output = open_conversion(folder, item, source, singer, is_only_target=len(self.targets) == 1)
            sound = stacked([output.to(_TRACKING_RATE, 1)], source.stats.samples)
            tracks = _track_pitch(sound, HOP)
            measured = 12 * math.log2(median_f0(tracks) / median_f0(source_tracks))
            semitones = self.semitones
            if semitones is None:  # the tool chose some whole octaves, and only its output tells how many
                semitones = 12 * round(measured / 12)
            elif singer == item.group and abs(measured) < abs(measured - semitones):
                semitones = 0  # left at its own pitch, as a checkpoint's reconstruction is
            conversions.append(_Conversion(singer, sound, semitones, source_tracks, tracks))
        return conversions

    def score(self, cer: CharacterErrorRate, item: Item, sounds: Sounds, conversions: list[_Conversion]) -> Scores:
        """The mean over the target singers. A reconstruction in the source's own voice has no identity scores."""
        source = read_for_scoring(sounds["audio"])
        rows = []
        for conversion in conversions:
            row = pitch_scores(conversion.source_tracks, conversion.tracks, conversion.semitones)
            row["buzz"] = buzz(sounds["audio"], conversion.sound)
            if conversion.singer != item.group:
                converted = read_for_scoring(conversion.sound)
                row |= self.similarity(source, converted, conversion.singer)
                row |= cer.score(source, converted)
            elif conversion.semitones == 0:
                row["mel_distance"] = mel_distance(sounds["audio"], conversion.sound)
            # Reconstructions would flatter the quality of conversions, so they count only where there is nothing else.
            if conversion.singer != item.group or len(conversions) == 1:
                row |= self.quality(conversion.sound)
            rows.append(worst_if_silent(row, sounds["audio"], conversion.sound))
        return mean_scores(rows)

    def score_unconverted(self, item: Item, sounds: Sounds, unconverted: Sound) -> Scores:
        """The baseline: the source, offered as each of the other singers."""
        source = read_for_scoring(unconverted)
        rows = [self.similarity(source, source, singer) for singer in self.targets if singer != item.group]
        return mean_scores(rows) | {"buzz": buzz(unconverted, unconverted)} | self.quality(unconverted)


def make_test(systems: Sequence[VoiceConverter | OutputFolder], args: Options) -> Test:
    """Converts each file to every singer, or to --speaker. The conversion to its own singer is a reconstruction."""
    items = find(args.dataset, "speech", args, "test")
    bases = [network for network in networks_among(systems) if not network.config.singers]
    require(args.voice or not bases, NO_VOICE)
    require(bases or not args.voice, "--voice needs a base model, such as pretrained/svc, among the systems")
    for base in bases:
        copy = with_voice(base, encoder_of(base, args.content_model), voice_files(args.voice), args.speaker or "voice")
        systems = [copy if system is base else system for system in systems]
    networks = networks_among(systems)
    match_spellings(items, args, [name for network in networks for name in network.config.singers])
    named = [*args.speakers, args.speaker] if args.speaker else args.speakers
    if networks:
        known = shared_voices([network.config.singers for network in networks])
        require(set(args.speakers) <= set(known), f"--speakers must name {listing(known, 200)}")
    else:
        known = sorted(set(named) or {item.group for item in items})
    singers = args.speakers or known
    require(args.speaker in (None, *singers), f"--speaker must be one of {listing(singers, 200)}")
    items = [item for item in items if item.group in singers or item.group not in known]
    require(items, f"the test set has no file by {listing(singers)}, nor by a new singer: change --speakers")

    singing = _SingingScorer(items, singers, args)
    recogniser = load_recogniser(args.recogniser or "openai/whisper-base", scoring_device(args.device))
    scorers = []
    for system in systems:
        cer = CharacterErrorRate(recogniser)
        if isinstance(system, OutputFolder):
            output = partial(singing.open, system)
        else:
            output = partial(singing.convert, system, encoder_of(system, args.content_model))
        scorers.append(Scorer(output, partial(singing.score, cer), cer.pooled))
    unconverted = Scorer(lambda item, sounds: sounds["audio"], singing.score_unconverted)
    return Test(items, scorers, {"unconverted source": unconverted})
