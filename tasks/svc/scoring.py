"""Scores of a converted vocal against its source, and the figures that validation logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torchaudio

from common.audio import Sound, pad_or_trim
from common.data import Item, find
from common.errors import listing, require, warn
from common.metrics import Scores, mean_scores
from common.run.report import new_axes
from models import features
from tasks.scoring.conversion import (
    ConversionOptions,
    load_similarity,
    match_spellings,
    open_conversion,
    read_for_scoring,
    shared_voices,
)
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.streams import spooled, stacked
from tasks.scoring.systems import OutputFolder, Scorer, Sounds, Test, networks_among, scoring_device
from tasks.scoring.voice import SCORING_RATE, CharacterErrorRate, GmmSpeakerClassifier, reference_audio
from tasks.scoring.waveform import worst_if_silent
from tasks.svc.buzz import buzz
from tasks.svc.features import (
    FEATURE_RATE,
    FeatureExtractors,
    Tracks,
    median_f0,
    normalising_gain,
    track_f0_and_loudness,
    with_gain,
)
from tasks.svc.inference import AnalysedVocal, VoiceConverter, parse_conversion_flags, require_singers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEL_HOP = 256
_MEL_BANDS = 80
_FOLDER_RATE = 44100  # a folder's pitch is tracked at the rate and hop that both presets use
_FOLDER_HOP = 512
_CLASSIFIED_SECONDS = 3  # the speaker classifier votes on pieces of about this length


@dataclass(kw_only=True)
class Options(ConversionOptions):
    """Singing voice conversion."""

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
    audio = sound.to(FEATURE_RATE, 1).read()[0]
    wave = torch.from_numpy(pad_or_trim(audio, max(len(audio), 1)))
    mel = torchaudio.transforms.MelSpectrogram(
        FEATURE_RATE,
        1024,
        hop_length=_MEL_HOP,
        n_mels=_MEL_BANDS,
        norm="slaney",
        mel_scale="slaney",
        pad_mode="constant",
    )
    return 10 * np.log10(mel(wave).numpy() + 1e-12)


def mel_distance(source: Sound, converted: Sound) -> float:
    """The mean absolute difference of the mel spectrograms in dB, floored 60 dB under the source's peak."""
    source_mel = mel_decibels(source)
    converted_mel = mel_decibels(converted)
    floor = source_mel.max() - 60
    frames = min(source_mel.shape[1], converted_mel.shape[1])
    difference = np.maximum(source_mel[:, :frames], floor) - np.maximum(converted_mel[:, :frames], floor)
    return float(np.abs(difference).mean())


def validation_figures(
    sounds: dict[str, Sound], tracks: dict[str, Tracks], frame_seconds: float
) -> dict[str, "Figure"]:
    """A figure of each sound's mel spectrogram, and one of all F0 curves."""
    figures = {}
    mels = {name: mel_decibels(sound) for name, sound in sounds.items()}
    peak = max(mel.max() for mel in mels.values())
    for name, mel in mels.items():
        axes = new_axes()
        extent = (0, mel.shape[1] * _MEL_HOP / FEATURE_RATE, 0, _MEL_BANDS)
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


def _track_pitch(mono: Sound, hop: int) -> Tracks:
    """Tracks F0 as conversion does, at a normalised level, but with no need for a network."""
    gain = normalising_gain(mono.stats.level, mono.stats.peak)
    normalised = with_gain(mono, gain, mono.stats.mean.item())
    return track_f0_and_loudness(normalised, hop, features.pitch)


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
        self.singers = singers
        self.targets = [args.speaker] if args.speaker else singers
        self.semitones = parse_conversion_flags(args.transpose, args.blend)  # None for --transpose auto
        device = scoring_device(args.device)
        self.quality = QualityEstimators(args.metrics, device)

        references = reference_audio(items, sorted({item.group for item in items}), first_halves=True)
        if args.judge_dataset:
            reference_items = find(args.judge_dataset, "speech", args, "train")
            references |= reference_audio(reference_items, singers, first_halves=False)
        if missing := [name for name in self.targets if name not in references]:
            warn(f"likeness to {listing(missing)} is not scored: give their real audio as --judge_dataset")
        self.classifier = GmmSpeakerClassifier(references)
        self.similarity = load_similarity({name: references.get(name, []) for name in self.targets}, device)

    def convert(
        self, model: VoiceConverter, extractors: FeatureExtractors, item: Item, sounds: Sounds
    ) -> list[_Conversion]:
        vocal = AnalysedVocal(model, extractors, sounds["audio"])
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
        source = sounds["audio"].to(_FOLDER_RATE, 1)
        require(source.stats.samples, f"it is shorter than one sample at {_FOLDER_RATE} Hz")
        source_tracks = _track_pitch(source, _FOLDER_HOP)
        conversions = []
        for singer in self.targets:
            output = open_conversion(folder, item, source, singer, is_only_target=len(self.targets) == 1)
            sound = stacked([output.to(_FOLDER_RATE, 1)], source.stats.samples)
            tracks = _track_pitch(sound, _FOLDER_HOP)
            measured = 12 * math.log2(median_f0(tracks) / median_f0(source_tracks))
            semitones = self.semitones
            if semitones is None:  # the tool chose some whole octaves, and only its output tells how many
                semitones = 12 * round(measured / 12)
            elif singer == item.group and abs(measured) < abs(measured - semitones):
                semitones = 0  # left at its own pitch, as a checkpoint's reconstruction is
            conversions.append(_Conversion(singer, sound, semitones, source_tracks, tracks))
        return conversions

    def _classifier_scores(self, audio: np.ndarray, target: str, source_singer: str) -> Scores:
        if target not in self.classifier.mixtures:
            return {}
        if not self.args.judge_dataset or source_singer not in self.singers:
            audio = audio[len(audio) // 2 :]  # the classifier was fitted on the source's first half
        candidates = sorted({*self.singers, source_singer} & set(self.classifier.mixtures))
        pieces = np.array_split(audio, max(len(audio) // (_CLASSIFIED_SECONDS * SCORING_RATE), 1))
        votes = [max(candidates, key=partial(self.classifier.likeness, piece)) for piece in pieces]
        return {
            "heard_as_target": votes.count(target) / len(votes),
            "likeness_target": self.classifier.likeness(audio, target),
            "likeness_source": self.classifier.likeness(audio, source_singer),
        }

    def score(self, cer: CharacterErrorRate, item: Item, sounds: Sounds, conversions: list[_Conversion]) -> Scores:
        """The mean over the target singers. A reconstruction in the source's own voice has no identity scores."""
        source = read_for_scoring(sounds["audio"])
        rows = []
        for conversion in conversions:
            row = pitch_scores(conversion.source_tracks, conversion.tracks, conversion.semitones)
            row["buzz"] = buzz(sounds["audio"], conversion.sound)
            if conversion.singer != item.group:
                converted = read_for_scoring(conversion.sound)
                row |= self._classifier_scores(converted, conversion.singer, item.group)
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
        rows = []
        for singer in self.targets:
            if singer != item.group:
                row = self._classifier_scores(source, singer, item.group)
                rows.append(row | self.similarity(source, source, singer))
        return mean_scores(rows) | {"buzz": buzz(unconverted, unconverted)} | self.quality(unconverted)


def make_test(systems: Sequence[VoiceConverter | OutputFolder], args: Options) -> Test:
    """Converts each file to every singer, or to --speaker. The conversion to its own singer is a reconstruction."""
    items = find(args.dataset, "speech", args, "test")
    networks = networks_among(systems)
    for network in networks:
        require_singers(network)
    args = match_spellings(items, args, [name for network in networks for name in network.config.singers])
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
    shared_cer = CharacterErrorRate(args.recogniser or "openai/whisper-base", scoring_device(args.device))
    scorers = []
    for system in systems:
        cer = shared_cer.empty_copy()
        if isinstance(system, OutputFolder):
            output = partial(singing.open, system)
        else:
            output = partial(singing.convert, system, FeatureExtractors.of(system, args.content_model))
        scorers.append(Scorer(output, partial(singing.score, cer), cer.pooled))
    unconverted = Scorer(lambda item, sounds: sounds["audio"], singing.score_unconverted)
    return Test(items, scorers, {"unconverted source": unconverted})
