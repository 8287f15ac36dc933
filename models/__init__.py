"""The networks. Importing a class here lets infer.py and score.py load checkpoints that name it.

Task                        Preset `small`   Preset `paper`
speech enhancement          BandSplit        DBAIAT, and LiveEnhancer in the preset `live`
music source separation     BandSplit        HybridDemucs, and HTDemucs in the preset `htdemucs`
bandwidth extension         Extender         MdctGAN, and CallExtender in the preset `calls`
discrete speech units       PitchedUnits     VQVAE
singing voice conversion    Singer           SoVits

Each is built as `Class(config)` from a dataclass. The fields of that dataclass are command-line flags, unless marked
`"cmd": False`, and their comments are the text of --help.

convert/ turns the checkpoints that the papers' authors released into weights for these classes.
retired.py has two networks that only stored models use.
"""

from torch import nn

from .bandsplit import BandSplit
from .call_extender import CallExtender
from .dbaiat import DBAIAT
from .extender import Extender
from .hdemucs import HybridDemucs
from .htdemucs import HTDemucs, HTDemucsEnsemble
from .live import LiveEnhancer
from .mdctgan import MdctGAN
from .pitched_units import PitchedUnits
from .retired import FsqUnits, SourceFilter
from .singer import Singer
from .sovits import SoVits
from .vqvae import VQVAE

# These never stand in for a user's own class of the same name. Leave a network that you add out of this list.
for _name in (
    *("BandSplit", "CallExtender", "DBAIAT", "Extender", "FsqUnits", "HTDemucs", "HTDemucsEnsemble", "HybridDemucs"),
    *("LiveEnhancer", "MdctGAN", "PitchedUnits", "Singer", "SourceFilter", "SoVits", "VQVAE"),
):
    globals()[_name].is_built_in = True


def networks() -> dict[str, type[nn.Module]]:
    """Returns every network class in this module's namespace, by the name that a checkpoint's config.json stores."""
    return {name: cls for name, cls in globals().items() if isinstance(cls, type) and issubclass(cls, nn.Module)}
