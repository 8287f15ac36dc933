"""What the scoring of speech conversion and of singing conversion share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from common.audio import Sound
from common.data import Item, match_name, match_speakers
from common.errors import listing, require, warn
from common.metrics import Scores
from tasks.scoring.neural import MissingExtraError, SpeakerSimilarity
from tasks.scoring.streams import spooled
from tasks.scoring.systems import OutputFolder, ScoreOptions

Similarity = Callable[[np.ndarray, np.ndarray, str], Scores]  # takes the source, its conversion and the target's name


@dataclass(kw_only=True)
class ConversionOptions(ScoreOptions):
    """Voice conversion, of speech and of singing."""

    speaker: str | None = None  # convert every file to this one voice, as infer.py does
    speakers: list[str] = field(default_factory=list)  # convert only among these speakers
    # real audio of the target speakers, for speaker similarity (default: the first half of each test file)
    judge_dataset: list[str] = field(default_factory=list)
    # a CTC or Whisper ASR model, or none
    # (default: facebook/wav2vec2-base-960h for speech, openai/whisper-base for singing)
    recogniser: str | None = None


def match_spellings(items: Sequence[Item], args: ConversionOptions, voices: Sequence[str]) -> None:
    """Spells accents in the items' speakers and in the flags as the networks' `voices` do, in place."""
    match_speakers(items, voices)
    names = [*voices, *{item.group for item in items}]
    args.speaker = match_name(args.speaker, names) if args.speaker else None
    args.speakers = [match_name(name, names) for name in args.speakers]


def shared_voices(voices_of_networks: Sequence[Sequence[str]]) -> list[str]:
    """The voices that every network can convert to, in the first network's order."""
    first, *others = voices_of_networks
    shared = [name for name in first if all(name in voices for voices in others)]
    require(shared, f"the checkpoints have no voice in common: the first has {listing(first)}")
    return shared


def open_conversion(folder: OutputFolder, item: Item, source: Sound, target: str, is_only_target: bool) -> Sound:
    """A folder has a sub-folder for each target voice. With only one target, that level may be left out."""
    patterns = [f"{target}/{{name}}"]
    if is_only_target:
        patterns.append("{name}")
    sound = folder.open(item, source, patterns)
    return spooled(sound.to(sound.rate, 1))  # channels that cancel are refused here, before any score is pooled


def load_similarity(recordings: Mapping[str, Sequence[np.ndarray]], device: torch.device) -> Similarity:
    """Neural speaker similarity. Without the optional extra, a warning and a function that adds no score."""
    try:
        return SpeakerSimilarity(recordings, device)
    except MissingExtraError as error:
        warn(str(error))
        return lambda source, converted, target: {}
