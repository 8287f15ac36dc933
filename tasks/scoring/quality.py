"""Scoring folders of recordings that belong to no task, by the estimates that need no reference."""

from collections.abc import Sequence
from functools import partial

from common.audio import Sound
from common.data import Item, folder_items
from common.errors import require
from common.metrics import Scores
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Sounds, Test, scoring_device


def _open(folder: OutputFolder, item: Item, sounds: Sounds) -> Sound:
    return folder.open(item, sounds["audio"])


def quality_test(folders: Sequence[OutputFolder], args: ScoreOptions) -> Test:
    """The first folder's files are the test set. Any other folder holds another version of each."""
    root = folders[0].path
    items = folder_items(root, "speech")
    require(items, f"{root} holds no audio files")
    for item in items:
        item.source = str(root)
    quality = QualityEstimators(args.metrics, scoring_device(args.device))

    def score(item: Item, sounds: Sounds, recording: Sound) -> Scores:
        return quality(recording)

    return Test(items, [Scorer(partial(_open, folder), score) for folder in folders], baselines={})
