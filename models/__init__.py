"""The networks. Importing a class here makes it known to infer.py and score.py."""

from torch import nn

from .bandsplit import BandSplit
from .dbaiat import DBAIAT
from .extender import Extender
from .fsq import FsqUnits
from .hdemucs import HybridDemucs
from .mdctgan import MdctGAN
from .source_filter import SourceFilter
from .sovits import SoVits
from .vqvae import VQVAE


def networks() -> dict[str, type[nn.Module]]:
    return {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, nn.Module)}
