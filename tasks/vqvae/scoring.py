"""Scores of speech units and of the speech that is converted through them, for validation and for score.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.audio import Sound
from common.data import Item, find, first_seconds, length
from common.errors import listing, require
from common.metrics import Scores, mean
from common.run.outputs import MAX_SAMPLE_VOICES, SAMPLE_SECONDS
from models.vqvae import CLASSES, mu_law
from tasks.scoring.conversion import ConversionOptions, load_similarity, match_spellings, open_conversion, shared_voices
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.systems import OutputFolder, Scorer, Sounds, Test, networks_among, scoring_device
from tasks.scoring.voice import SCORING_RATE, CharacterErrorRate, load_recogniser, read_for_scoring, reference_audio
from tasks.scoring.waveform import worst_if_silent
from tasks.vqvae.abx import abx_test
from tasks.vqvae.data import read_wave
from tasks.vqvae.inference import UnitModel, convert, encode, unit_statistics, with_fold_frames


@dataclass(kw_only=True)
class Options(ConversionOptions):
    """Speech units."""

    abx: str | None = None  # score the units by their ABX error on this ZeroSpeech item file, and convert nothing
    # paper preset: 10 ms frames in each fold that is sampled in parallel; 0 samples in one pass, slowly but without
    # jumps in pitch (default: the model's own setting)
    fold_frames: int | None = None


def perplexity(ids: Tensor, codes: int) -> Tensor:
    """The codebook perplexity of a batch of unit ids. It avoids `bincount`, which would synchronise a GPU."""
    ids = ids.flatten()
    counts = torch.zeros(codes, device=ids.device).index_add_(0, ids, torch.ones_like(ids).float())
    return torch.special.entr(counts / len(ids)).sum().exp()


def bigram_baseline(model: UnitModel, train: list[Item], valid: list[Item]) -> Scores:
    """The cross-entropy of a bigram model of mu-law samples, for a network that is `teacher_forced` on such samples."""
    if not hasattr(model, "teacher_forced"):
        return {}

    def bigrams(item: Item) -> Tensor:
        samples = length(item) + -length(item) % model.unit_samples
        wave = read_wave(model, item, 0, samples)[model.margin - 1 : -model.margin]
        classes = mu_law(torch.from_numpy(wave))
        return classes[:-1] * CLASSES + classes[1:]

    counts = torch.full((CLASSES**2,), 0.1, dtype=torch.float64)  # additive smoothing
    for item in first_seconds(train[:: len(train) // 500 + 1], 30):  # at most 500 files
        counts += bigrams(item).bincount(minlength=CLASSES**2)
    log_probabilities = F.normalize(counts.view(CLASSES, CLASSES), p=1).log().flatten()
    return {"cross_entropy": mean(-log_probabilities[bigrams(item)].mean().item() for item in valid)}


def convert_to_voices(model: UnitModel, speech: Sound) -> dict[str, Sound]:
    """The speech in each of the model's voices, for the report."""
    speakers = model.config.speakers[:MAX_SAMPLE_VOICES]
    return {f"converted to {name}": convert(model, speech, index) for index, name in enumerate(speakers)}


def report_samples(model: UnitModel, item: Item, seconds: float) -> dict[str, Sound]:
    """At most the first `seconds` of an item, and their conversions."""
    (start,) = first_seconds([item], min(seconds, SAMPLE_SECONDS))
    source = start.parts["audio"].sound()
    return {f"source, spoken by {item.group}": source} | convert_to_voices(model, source)


class UnitSpeakerClassifier:
    """Identifies the speaker from the units alone, by how often each speaker uses each code (naive Bayes)."""

    def __init__(self, sequences: Mapping[str, Sequence[np.ndarray]], codes: int) -> None:
        self.log_shares = {}
        for name, speaker_sequences in sequences.items():
            counts = np.bincount(np.concatenate(speaker_sequences), minlength=codes) + 0.5
            self.log_shares[name] = np.log(counts / counts.sum())

    def __call__(self, units: np.ndarray) -> str:
        return max(self.log_shares, key=lambda name: self.log_shares[name][units].sum())


class _ConversionScorer:
    """Chooses each file's target speaker, and scores its conversion. All systems share one of these."""

    def __init__(self, items: list[Item], speakers: list[str], args: Options) -> None:
        self.args = args
        self.speakers = speakers
        device = scoring_device(args.device)
        self.quality = QualityEstimators(args.metrics, device)
        reference_items = find(args.judge_dataset, "speech", args, "train") or items
        self.references = reference_audio(reference_items, speakers, first_halves=not args.judge_dataset)
        self.similarity = load_similarity(self.references, device)

    def target_of(self, item: Item) -> str:
        """The next of the speakers after the item's own, or the first for a new speaker, unless --speaker is given."""
        if self.args.speaker:
            return self.args.speaker
        if item.group not in self.speakers:
            return self.speakers[0]
        return self.speakers[(self.speakers.index(item.group) + 1) % len(self.speakers)]

    def output(self, system: UnitModel | OutputFolder, item: Item, sounds: Sounds) -> Sound:
        target = self.target_of(item)
        if isinstance(system, OutputFolder):
            is_only_target = bool(self.args.speaker) or len(self.speakers) == 1
            return open_conversion(system, item, sounds["audio"], target, is_only_target)
        return convert(system, sounds["audio"], system.config.speakers.index(target))

    def score(self, cer: CharacterErrorRate, item: Item, sounds: Sounds, output: Sound) -> Scores:
        source = read_for_scoring(sounds["audio"])
        converted = read_for_scoring(output)
        scores = self.similarity(source, converted, self.target_of(item)) | cer.score(source, converted)
        return worst_if_silent(scores, sounds["audio"], output) | self.quality(output)

    def score_unconverted(self, item: Item, sounds: Sounds, unconverted: Sound) -> Scores:
        """The baseline: the source, offered as the target speaker."""
        source = read_for_scoring(unconverted)
        scores = self.similarity(source, source, self.target_of(item))
        if item.group in self.speakers:
            scores["speaker_from_units"] = 1 / len(self.speakers)  # chance
        return scores | self.quality(unconverted)


def _network_scorer(model: UnitModel, conversion: _ConversionScorer, cer: CharacterErrorRate) -> Scorer:
    """Scores a network's conversions, and also its units, which a folder of audio does not have."""

    def units_of(audio: np.ndarray) -> np.ndarray:
        return encode(model, Sound.of(audio, SCORING_RATE))

    reference_units = {name: [units_of(clip) for clip in clips] for name, clips in conversion.references.items()}
    unit_classifier = UnitSpeakerClassifier(reference_units, model.codes)
    sequences = []
    durations = []

    def score(item: Item, sounds: Sounds, output: Sound) -> Scores:
        source = read_for_scoring(sounds["audio"])
        sequences.append(encode(model, sounds["audio"]))
        durations.append(len(source) / SCORING_RATE)
        scores = conversion.score(cer, item, sounds, output)
        if item.group in conversion.speakers:
            held_out = source if conversion.args.judge_dataset else source[len(source) // 2 :]  # not a reference
            identified = unit_classifier(units_of(held_out))
            scores["speaker_from_units"] = float(identified == item.group)
        return scores

    def pooled() -> Scores:
        return cer.pooled() | unit_statistics(model, sequences, sum(durations))

    return Scorer(partial(conversion.output, model), score, pooled)


def make_test(systems: Sequence[UnitModel | OutputFolder], args: Options) -> Test:
    """Converts each file to another speaker. With --abx, it scores the units in place of that."""
    if args.abx:
        return abx_test(systems, Path(args.abx).expanduser(), args)

    systems = [
        system if isinstance(system, OutputFolder) else with_fold_frames(system, args.fold_frames) for system in systems
    ]
    items = find(args.dataset, "speech", args, "test")
    networks = networks_among(systems)
    match_spellings(items, args, [name for network in networks for name in network.config.speakers])
    present = {item.group for item in items}
    if args.speaker:
        present.add(args.speaker)
    if networks:
        known = shared_voices([network.config.speakers for network in networks])
    else:
        known = args.speakers or sorted(present)
    speakers = args.speakers or sorted(present & set(known))
    require(args.speaker in (None, *speakers), f"--speaker must be one of {listing(args.speakers or known, 200)}")
    are_known = speakers and set(speakers) <= set(known)
    require(are_known, f"--speakers, or the set's folders, must name {listing(known, 200)}")
    items = [item for item in items if item.group in speakers or item.group not in known]
    sources = [item for item in items if item.group != args.speaker]  # the target's own files are only references
    require(sources, "the test set has no file to convert: change --speakers or --speaker")

    conversion = _ConversionScorer(items, speakers, args)
    recogniser = load_recogniser(args.recogniser or "facebook/wav2vec2-base-960h", scoring_device(args.device))
    scorers = []
    for system in systems:
        cer = CharacterErrorRate(recogniser)
        if isinstance(system, OutputFolder):
            scorers.append(Scorer(partial(conversion.output, system), partial(conversion.score, cer), cer.pooled))
        else:
            scorers.append(_network_scorer(system, conversion, cer))
    unconverted = Scorer(lambda item, sounds: sounds["audio"], conversion.score_unconverted)
    return Test(sources, scorers, {"unconverted source": unconverted})
