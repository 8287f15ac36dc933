"""From a folder, a Hub dataset or `demo` to training batches.

sources.py   finds audio files (`Recording`) and groups those that belong together (`Item`)
cache.py     decodes each recording once, into a memory-mapped `Clip`
items.py     measures, cuts and checks cached items
splits.py    holds out validation audio
loading.py   `load`, which does all of the above for a training script
sampler.py   samples training examples from the items, and batches them
"""

from .cache import Clip
from .items import clips, first_seconds, length, part, reject_unequal_lengths
from .loading import Data, cache_items, load, speaker_names
from .sampler import Batch, Example, Examples
from .sources import Item, find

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
