"""Scores of speech units, and of speech converted through them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from common.audio import Sound
from common.data import Item, find
from common.data.sources import listing
from common.errors import require
from common.metrics import Scores
from common.metrics.voice import SCORING_RATE, CharacterErrorRate, GmmSpeakerClassifier, reference_audio
from tasks.arrays import device_of
from tasks.base import ScoreOptions, Test
from tasks.vqvae.inference import convert, encode


class UnitSpeakerClassifier:
    """Says who spoke from the units alone, by how often each speaker uses each code (naive Bayes)."""

    def __init__(self, sequences: Mapping[str, Sequence[np.ndarray]], codes: int) -> None:
        counts = {name: np.bincount(np.concatenate(found), minlength=codes) + 0.5 for name, found in sequences.items()}
        self.log_shares = {name: np.log(count / count.sum()) for name, count in counts.items()}

    def __call__(self, units: np.ndarray) -> str:
        return max(self.log_shares, key=lambda name: self.log_shares[name][units].sum())


def unit_statistics(sequences: Sequence[np.ndarray], codes: int, seconds: float) -> Scores:
    counts = np.bincount(np.concatenate(sequences))
    shares = counts[counts > 0] / counts.sum()
    bits = float(-(shares * np.log2(shares)).sum())
    return {"bitrate": float(counts.sum()) * bits / seconds, "perplexity": 2**bits, "code_usage": len(shares) / codes}


def vqvae_test(model: Any, args: ScoreOptions) -> Test:
    """Converts each file to the next of the speakers."""
    items, known = find(args.dataset, "speech", args, "test"), model.config.speakers
    speakers = args.speakers or sorted({item.group for item in items} & set(known))
    require(
        speakers and set(speakers) <= set(known), f"--speakers, or the set's folders, must name {listing(known, 200)}"
    )
    items = [item for item in items if item.group in speakers or item.group not in known]
    real = reference_audio(find(args.judge_dataset, "speech", args, "train") or items, speakers, not args.judge_dataset)
    voice_judge = GmmSpeakerClassifier(real)

    def units_of(audio: np.ndarray) -> np.ndarray:
        return encode(model, Sound.of(audio, SCORING_RATE))

    unit_judge = UnitSpeakerClassifier({name: list(map(units_of, clips)) for name, clips in real.items()}, model.codes)
    words = CharacterErrorRate(args.recogniser or "facebook/wav2vec2-base-960h", device_of(model))
    sequences, seconds = [], []

    def score(item: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        target = speakers[(speakers.index(item.group) + 1) % len(speakers) if item.group in speakers else 0]
        converted = convert(model, sounds["audio"], known.index(target))
        source, result = (sound.to(SCORING_RATE, 1).read()[0] for sound in (sounds["audio"], converted))
        sequences.append(encode(model, sounds["audio"]))
        seconds.append(len(source) / SCORING_RATE)
        unheard = source if args.judge_dataset else source[len(source) // 2 :]
        ours, baseline = ({"heard_as_target": float(voice_judge(x) == target)} for x in (result, unheard))
        if item.group in speakers:
            ours["judge_accuracy"] = float(voice_judge(unheard) == item.group)
            ours["speaker_from_units"] = float(unit_judge(units_of(unheard)) == item.group)
            baseline["speaker_from_units"] = 1 / len(speakers)
        return ours | words.score(source, result), baseline

    return Test(items, score, of_model=lambda: words.pooled() | unit_statistics(sequences, model.codes, sum(seconds)))
