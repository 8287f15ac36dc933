"""From a folder, a table, a Hub dataset or `demo` to training batches.

cache.py    decodes each `Recording` once, into a `Clip`
folders.py  what a path says of its file, as a row; rows are joined into an `Item`: an utterance, a pair or a song
tables.py   the rows of a table, and metadata that amends those of a folder
sources.py  `find`, which gives the items of any source, in the splits that were asked for; shards to stream
sampler.py  excerpts of items, training examples and batches, from the cache or from a `Stream`
loading.py  `load`, which finds and caches a run's audio, and holds some out
"""

from .cache import Arrays, Clip, Entry, Recording, cached, files_of
from .folders import EXTENSIONS, ROLE, Item, all_files, audio_files, normalise_name, report_other_files
from .loading import SLACK_SECONDS, Data, cache_items, hold_out, load, speaker_names
from .sampler import Batch, Example, Examples, Stream, batches, clips, first_seconds, length, part
from .sources import find, folder_items, is_hub_id, match_name, match_speakers, split_source
from .tables import SHARD_EXTENSIONS, TABLE_FORMATS
