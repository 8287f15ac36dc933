"""Scoring folders of recordings that belong to no task, by the estimates that need no reference."""

from collections.abc import Sequence

from common.data import folder_items
from common.errors import require
from tasks.scoring.neural import QualityEstimators
from tasks.scoring.systems import OutputFolder, ScoreOptions, Scorer, Test, scoring_device

Options = ScoreOptions


def make_test(folders: Sequence[OutputFolder], args: Options) -> Test:
    """The first folder's files are the test set. Any other folder holds another version of each."""
    root = folders[0].path
    items = folder_items(root, "speech")
    require(items, f"{root} holds no audio files")
    for item in items:
        item.source = str(root)
    quality = QualityEstimators(args.metrics, scoring_device(args.device))

    def scorer(folder: OutputFolder) -> Scorer:
        return Scorer(
            lambda item, sounds: folder.open(item, sounds["audio"]), lambda item, sounds, output: quality(output)
        )

    return Test(items, [scorer(folder) for folder in folders], baselines={})
