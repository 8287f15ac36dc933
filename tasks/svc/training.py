"""What train_svc.py does with a model outside its loop: storing the singers in it, and making validation audio."""

import numpy as np
import torch

from common.audio import Sound
from common.data import Item
from common.run import MAX_SAMPLE_VOICES
from tasks.svc.dataset import CachedFeatures, feature_key, sample_content_frames
from tasks.svc.features import FeatureExtractors, Tracks, median_f0
from tasks.svc.inference import AnalysedVocal, VoiceConverter


def store_singers(model: VoiceConverter, items: list[Item], cached: dict[str, CachedFeatures]) -> None:
    """Stores each singer's median F0, for --transpose auto, and a sample of their content frames, for --blend."""
    for singer in {item.group for item in items}:
        phrases = [cached[feature_key(item)] for item in items if item.group == singer]
        tracks = {name: np.concatenate([phrase.tracks[name] for phrase in phrases]) for name in ("f0", "voicing")}
        content = torch.from_numpy(sample_content_frames(phrases, model.config.kept_frames))
        model.voices.remember(model.config.singers.index(singer), content, median_f0(tracks))


def resynthesise(
    model: VoiceConverter, extractors: FeatureExtractors, item: Item
) -> tuple[dict[str, Sound], dict[str, Tracks]]:
    """Converts a phrase to its own singer's voice, as infer.py would.

    Returns the source, the output and its two parts, and the F0 tracks of the source and the output.
    """
    rate = model.config.sample_rate
    source = Sound.of(item.parts["audio"].read(), rate)
    vocal = AnalysedVocal(model, extractors, source)
    output, harmonic, noise = vocal.convert(model.config.singers.index(item.group), parts=True).read()
    sounds = {
        "source": source,
        "output": Sound.of(output, rate),
        "harmonic": Sound.of(harmonic, rate),
        "noise": Sound.of(noise, rate),
    }
    tracks = {"source": vocal.tracks, "output": AnalysedVocal(model, extractors, sounds["output"]).tracks}
    return sounds, tracks


def convert_to_voices(model: VoiceConverter, extractors: FeatureExtractors, source: Sound) -> dict[str, Sound]:
    """The vocal in each of the model's voices, as with --transpose auto, for the report."""
    vocal = AnalysedVocal(model, extractors, source)
    conversions = {}
    for index, singer in enumerate(model.config.singers[:MAX_SAMPLE_VOICES]):
        semitones = vocal.octaves_to(index)
        name = f"converted to {singer}, {semitones:+} semitones" if semitones else f"converted to {singer}"
        conversions[name] = Sound.of(vocal.convert(index, semitones).read(), model.config.sample_rate)
    return conversions
