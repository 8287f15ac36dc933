"""The flags of the training scripts.

args.py      the flags that all scripts take, and their checks
parser.py    reading a command line and a config file
defaults.py  `parse`, which takes the defaults from a preset, the --init_from model or the run that is resumed
recorded.py  the settings that a run has recorded, as defaults
"""

from .args import (
    TRACKERS,
    Args,
    DataArgs,
    TrainArgs,
    as_flags,
    format_flag,
    own_flags,
    require_positive,
    warn_if_set,
    without_flag,
)
from .defaults import parse
from .parser import Parser, expand_home, peek_flag, read_config_file

__all__ = [
    "TRACKERS",
    "Args",
    "DataArgs",
    "Parser",
    "TrainArgs",
    "as_flags",
    "expand_home",
    "format_flag",
    "own_flags",
    "parse",
    "peek_flag",
    "read_config_file",
    "require_positive",
    "warn_if_set",
    "without_flag",
]
