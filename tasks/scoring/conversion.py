"""What the scoring of speech conversion and of singing conversion share."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from common.audio import Sound
from common.data import Item
from common.errors import listing, require, warn
from common.metrics import Scores
from tasks.scoring.neural import MissingExtraError, SpeakerSimilarity
from tasks.scoring.streams import spooled
from tasks.scoring.systems import OutputFolder
from tasks.scoring.voice import SCORING_RATE

Similarity = Callable[[np.ndarray, np.ndarray, str], Scores]  # takes the source, its conversion and the target's name


def read_for_scoring(sound: Sound) -> np.ndarray:
    """The mono 16 kHz samples that recognisers and speaker models read."""
    return sound.to(SCORING_RATE, 1).read()[0]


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
