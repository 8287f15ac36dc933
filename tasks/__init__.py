"""How audio gets into and out of each task's network, and how it is scored. The training recipes are the scripts.

Each task's folder has data.py, inference.py and scoring.py. Its inference.py begins with the contract that a network
must meet.

    registry.py    the tasks' names, and their modules and flags, which are imported only when asked for
    contract.py    what every network must have, and the check before training
    loading.py     loading a checkpoint: your own, or the released weights of a paper
    inference.py   what infer.py and `fivefold.load` do to one input
    loudness.py    the loudness meter and the limiter
    unit_files.py  unit ids as text files and tables
    scoring/       what score.py shares among the tasks
    degrade/       effects that make training pairs from clean speech
"""

from typing import TypeVar

from common import flags
from common.errors import UserError
from models import retired
from tasks.contract import check_config, check_network
from tasks.loading import resolve_checkpoint

Args = TypeVar("Args", bound=flags.TrainArgs)
_WHY_NOT_STREAMED = {
    "separate": "separation remixes the stems of whole songs from all over the corpus",
    "vqvae": "the model must know every speaker before its first step",
    "svc": "each singer's audio is analysed as a whole before the first step",
}


def parse(task: str, presets: dict[str, Args], description: str | None, words: list[str] | None = None) -> Args:
    """Reads a training script's flags, and checks that its network meets the task's contract.

    --init_from may also name a paper's released weights.
    """
    for preset in presets.values():  # first, because the checks of the flags read the config
        check_config(task, preset.network, preset.model)
    args = flags.parse(task, presets, description, words, resolve_checkpoint, retired.PRESETS.get(task))
    if args.streaming and task in _WHY_NOT_STREAMED:
        raise UserError(f"--streaming is only for enhancement and extension: {_WHY_NOT_STREAMED[task]}")
    check_network(task, args.network, args.model, fine_tunes=bool(args.init_from))
    return args
