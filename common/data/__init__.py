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

from .cache import Arrays, Clip, Entry, cached
from .files import EXTENSIONS, all_files, audio_files, report_other_files
from .folders import folder_items
from .items import SLACK_SECONDS, clips, files_of, first_seconds, length, part
from .layouts import ROLE
from .loading import Data, cache_items, load, speaker_names
from .recordings import Item, Recording, match_name, match_speakers, normalise_name
from .request import split_source
from .sampler import Batch, Example, Examples
from .sources import find, is_hub_id
from .splits import hold_out
from .tables import SHARD_EXTENSIONS, TABLE_FORMATS

__all__ = [
    "EXTENSIONS",
    "ROLE",
    "SHARD_EXTENSIONS",
    "SLACK_SECONDS",
    "TABLE_FORMATS",
    "Arrays",
    "Batch",
    "Clip",
    "Data",
    "Entry",
    "Example",
    "Examples",
    "Item",
    "Recording",
    "all_files",
    "audio_files",
    "cache_items",
    "cached",
    "clips",
    "files_of",
    "find",
    "first_seconds",
    "folder_items",
    "hold_out",
    "is_hub_id",
    "length",
    "load",
    "match_name",
    "match_speakers",
    "normalise_name",
    "part",
    "report_other_files",
    "speaker_names",
    "split_source",
]
