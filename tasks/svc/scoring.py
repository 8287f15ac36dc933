"""Scores of a converted vocal against its source, and the pictures that validation logs."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torchaudio

from common import metrics
from common.audio import Sound, pad_or_trim
from common.data import Item, find
from common.data.sources import listing
from common.errors import require, warn
from common.metrics import Scores
from common.metrics.voice import SCORING_RATE, CharacterErrorRate, GmmSpeakerClassifier, reference_audio
from common.run.figures import new_axes
from tasks.arrays import device_of
from tasks.base import ScoreOptions, Test
from tasks.svc.features import FEATURE_RATE, FeatureExtractors, Tracks
from tasks.svc.inference import AnalysedVocal, parse_conversion_flags


def pitch_scores(source: Tracks, sung: Tracks, semitones: float = 0) -> Scores:
    """A frame that is voiced in the source and not in the result counts as out of tune."""
    wanted, found = source["voicing"] >= 0.5, sung["voicing"] >= 0.5
    cents = np.abs(1200 * np.log2(sung["f0"] / source["f0"]) - 100 * semitones)
    return {
        "pitch_cents": float(cents[wanted & found].mean()) if (wanted & found).any() else math.nan,
        "in_tune": float((found & (cents < 50))[wanted].mean()) if wanted.any() else math.nan,
        "voicing": float((wanted == found).mean()),
    }


def mel_decibels(sound: Sound) -> np.ndarray:
    """(80, frames), up to 8 kHz."""
    audio = sound.to(FEATURE_RATE, 1).read()[0]
    mel = torchaudio.transforms.MelSpectrogram(
        FEATURE_RATE, 1024, hop_length=256, n_mels=80, norm="slaney", mel_scale="slaney", pad_mode="constant"
    )
    return 10 * np.log10(mel(torch.from_numpy(pad_or_trim(audio, max(len(audio), 1)))).numpy() + 1e-12)


def mel_distance(source: Sound, sung: Sound) -> float:
    first, second = mel_decibels(source), mel_decibels(sung)
    floor, frames = first.max() - 60, min(first.shape[1], second.shape[1])
    return float(np.abs(np.maximum(first[:, :frames], floor) - np.maximum(second[:, :frames], floor)).mean())


def validation_figures(sounds: dict[str, Sound], tracks: dict[str, Tracks], frame_seconds: float) -> dict[str, Any]:
    """A figure of each sound's mel spectrum, and one of all pitch curves."""
    figures, mels = {}, {name: mel_decibels(sound) for name, sound in sounds.items()}
    top = max(mel.max() for mel in mels.values())
    for name, mel in mels.items():
        axes, extent = new_axes(), (0, mel.shape[1] * 256 / FEATURE_RATE, 0, 80)
        axes.imshow(mel, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=top - 70, vmax=top)
        axes.set(xlabel="seconds", ylabel="mel band")
        figures[f"mel/{name}"] = axes.figure
    axes = new_axes()
    for name, track in tracks.items():
        voiced = np.where(track["voicing"] >= 0.5, track["f0"], np.nan)
        axes.plot(np.arange(len(voiced)) * frame_seconds, voiced, label=name)
    axes.set(xlabel="seconds", ylabel="Hz")
    axes.legend(fontsize=7)
    return figures | {"pitch": axes.figure}


def svc_test(model: Any, args: ScoreOptions) -> Test:
    """Converts each file to each of the singers but its own, and rebuilds it if the model knows its singer."""
    items, known = find(args.dataset, "speech", args, "test"), model.config.singers
    singers, semitones = args.speakers or list(known), parse_conversion_flags(args.transpose, args.blend)
    require(set(singers) <= set(known), f"--speakers must name {listing(known, 200)}")
    items = [item for item in items if item.group in singers or item.group not in known]
    real = reference_audio(items, sorted({item.group for item in items}), first_halves=True)
    if args.judge_dataset:
        real |= reference_audio(find(args.judge_dataset, "speech", args, "train"), singers, first_halves=False)
    if unjudged := [name for name in singers if name not in real]:
        warn(f"likeness to {listing(unjudged)} is not scored: give their real audio as --judge_dataset")
    judge, extractors = GmmSpeakerClassifier(real), FeatureExtractors.of(model, args.content_model)
    words = CharacterErrorRate(args.recogniser or "openai/whisper-base", device_of(model))

    def voice_scores(audio: np.ndarray, target: str, source: str) -> Scores:
        audio = audio if args.judge_dataset and source in singers else audio[len(audio) // 2 :]  # new to the judge
        if target not in real:
            return {}
        pieces = np.array_split(audio, max(len(audio) // (3 * SCORING_RATE), 1))
        rivals = {*singers, source} - set(unjudged)
        heard = [max(sorted(rivals), key=partial(judge.likeness, piece)) == target for piece in pieces]
        likeness = {"likeness_target": judge.likeness(audio, target), "likeness_source": judge.likeness(audio, source)}
        return {"heard_as_target": float(np.mean(heard))} | likeness

    def score(item: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        vocal, source = AnalysedVocal(model, extractors, sounds["audio"]), sounds["audio"].to(SCORING_RATE, 1).read()[0]
        ours, baseline = [], []
        for name in singers:
            own, singer = name == item.group, known.index(name)
            shift = 0 if own else vocal.octaves_to(singer) if semitones is None else semitones
            sung = Sound.of(vocal.convert(singer, shift, args.blend).read(), model.config.sample_rate)
            row = pitch_scores(vocal.tracks, AnalysedVocal(model, extractors, sung).tracks, shift)
            if own:
                row["mel_distance"] = mel_distance(sounds["audio"], sung)
            else:
                result = sung.to(SCORING_RATE, 1).read()[0]
                row |= voice_scores(result, name, item.group) | words.score(source, result)
                baseline.append(voice_scores(source, name, item.group))
            ours.append(row)
        return metrics.mean_scores(ours), metrics.mean_scores(baseline)

    return Test(items, score, of_model=words.pooled)
