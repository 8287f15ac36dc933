"""From a folder, a Hub dataset or `demo` to training batches.

loading.py        `load`, which does all that follows for a training script, up to the sampler
sources.py        `find`, which lists the audio of any source:
  recordings.py     a file or cell (`Recording`), and those that belong together (`Item`)
  request.py        the configuration, splits and columns that are asked of a source
  folders.py        items from files, with files.py (listing) and layouts.py (paths and splits)
  tables.py         items from rows, and metadata files
cache.py          decodes each recording once, into a memory-mapped `Clip`
items.py          measures, cuts and checks cached items
splits.py         holds out validation audio, and keeps its copies out of training
sampler.py        samples training examples from the items, and batches them
"""

from .cache import Clip
from .items import clips, first_seconds, length, part, reject_unequal_lengths
from .loading import Data, cache_items, load, speaker_names
from .recordings import Item
from .sampler import Batch, Example, Examples
from .sources import find

__all__ = [
    "Batch",
    "Clip",
    "Data",
    "Example",
    "Examples",
    "Item",
    "cache_items",
    "clips",
    "find",
    "first_seconds",
    "length",
    "load",
    "part",
    "reject_unequal_lengths",
    "speaker_names",
]
