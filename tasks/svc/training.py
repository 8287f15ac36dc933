"""What train_svc.py does with a model outside its loop: loading its encoder, storing singers, and validating."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from common import checkpoint
from common.audio import Sound
from common.data import Item
from common.errors import require
from common.metrics import Scores
from common.run import MAX_SAMPLE_VOICES
from models.singer import Singer, SingerConfig, log_level
from models.voices import VoiceConfig
from tasks.inference import device_of
from tasks.svc.data import MIN_GAP_SECONDS, CachedFeatures, feature_key, read_normalised, sample_content_frames
from tasks.svc.features import FeatureExtractors, Tracks, frame_phases, median_f0
from tasks.svc.inference import AnalysedVocal, VoiceConverter, match_loudness, noise_at
from tasks.svc.losses import audibility
from tasks.svc.scoring import mel_distance


def load_extractors(
    config: VoiceConfig, init_from: str | None, accelerator: Accelerator
) -> tuple[FeatureExtractors, VoiceConfig]:
    """Loads the F0 tracker and the content encoder, and returns them with a config that describes the encoder."""
    encoder = config.content_model
    if Path(encoder).expanduser().is_dir():  # stored as an absolute path, so that the model loads from any folder
        encoder = str(Path(encoder).expanduser().resolve())
    if init_from:
        stored = checkpoint.read_config(init_from)["settings"]
        layer = stored["content_layer"]
        require(layer == config.content_layer, f"{init_from} has learned from --content_layer {layer}")

    bf16 = isinstance(config, SingerConfig) and accelerator.mixed_precision == "bf16"
    extractors = FeatureExtractors.load(encoder, config.content_layer, accelerator.device, bf16)
    if init_from:
        extractors.require_same_encoder(replace(config, content_model=stored["content_model"]))
    if isinstance(config, SingerConfig):
        config = replace(config, content_digest=extractors.content.digest)
    return extractors, replace(config, content_model=encoder, content_width=extractors.content.width)


def require_same_content(extracted: Tensor, stored: Tensor) -> None:
    """Refuses to resume a run if frames of its training audio now have other content features than those it stored.

    Both are (singers, frames, width). The stored frames may be in any order.
    """
    pairs = zip(extracted, stored, strict=True)
    distances = [torch.cdist(frames.float(), kept.float()).amin(1) for frames, kept in pairs]  # to the nearest
    difference = torch.cat(distances).norm()
    is_same = difference <= 0.1 * extracted.float().norm()  # another processor or precision changes them by 2% at most
    require(is_same, "--content_model is not the encoder that this run began with: restore it, or start a new run")


def store_singers(model: VoiceConverter, items: list[Item], cached: dict[tuple, CachedFeatures]) -> None:
    """Stores each singer's median F0, for --transpose auto, and a sample of their content frames, for --blend."""
    min_gap = round(MIN_GAP_SECONDS * model.config.sample_rate / model.hop)
    for singer in {item.group for item in items}:
        phrases = [cached[feature_key(item)] for item in items if item.group == singer]
        tracks = {name: np.concatenate([phrase.tracks[name] for phrase in phrases]) for name in ("f0", "voicing")}
        content = torch.from_numpy(sample_content_frames(phrases, model.config.kept_frames, min_gap))
        model.voices.remember(model.config.singers.index(singer), content, median_f0(tracks))
        if isinstance(model, Singer):
            model.timbres[model.config.singers.index(singer)] = _mean_envelope(phrases)


def _mean_envelope(phrases: list[CachedFeatures]) -> Tensor:
    """The mean envelope (P,) relative to the frame's level, with the frames weighted as in the loss."""
    sums = []
    total_weight = 1e-6
    for phrase in phrases:
        loudness = torch.tensor(phrase.tracks["loudness"])
        weights = audibility(loudness)
        sums.append(weights @ (torch.tensor(phrase.spectra()[0]).float() - log_level(loudness)))
        total_weight += weights.sum().item()
    return torch.stack(sums).sum(0) / total_weight


@torch.no_grad()
def stranger_distance(model: VoiceConverter, cached: dict[tuple, CachedFeatures], item: Item) -> Scores:
    """The mel distance of a phrase from its resynthesis out of a stranger's content features.

    From its own features a model could rebuild the voice by copying, which is of no use in conversion.
    """
    clip = item.parts["audio"]
    features = cached[feature_key(item)]
    singer = model.config.singers.index(item.group)
    f0 = features.tracks["f0"]
    arrays = features.tracks | {
        "content": features.content(features.views - 1),
        "envelope": features.spectra()[0],
        "phase": frame_phases(f0, 0, model.hop / clip.rate),
        "noise": noise_at(0, len(f0), model.hop),
    }
    device = device_of(model)
    frames = {name: torch.tensor(array, dtype=torch.float32, device=device)[None] for name, array in arrays.items()}
    frames["singer"] = torch.tensor([singer], device=device)
    frames["content"] = model.voices.blend(frames["content"], singer, model.config.blend)
    output = model.infer(frames)[0, :1].float().cpu().numpy()
    output = match_loudness(output, features.tracks["loudness"], model.hop)
    return {"stranger_distance": mel_distance(Sound.of(read_normalised(clip), clip.rate), Sound.of(output, clip.rate))}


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
