"""The decoded-audio cache: each file is decoded once, into a memory-mapped `datasets` table, and cropped from it."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..audio import Sound, Stats
from ..chunks import windows
from ..errors import UserError, progress, require
from .sources import Recording

if TYPE_CHECKING:
    import datasets
VERSION = 2  # part of the cache keys; raise it when decoding or a check of the data changes
PIECE = 2**18  # samples per table row
FEATURES = {  # the table's columns
    "audio": "large_binary",  # int16 samples, with the channels interleaved
    "scale": "float32",  # multiplies the row's int16 samples to restore their level
    "summary": "string",  # a file's statistics or error as JSON, in a row of its own after the file's audio
}


@dataclass
class Clip:
    """A cached recording, or an excerpt of one. It holds no samples itself, and reads them on demand."""

    table: "datasets.Dataset"  # shared by all the recordings of a source
    scales: np.ndarray  # the whole table's "scale" column
    first_row: int  # the row in which the recording starts
    label: str  # names the file in messages
    rate: int  # sample rate of the cached audio
    channels: int
    samples: int  # length of this excerpt
    native_rate: int  # sample rate of the original file
    std: float  # standard deviation of the whole recording, even in an excerpt
    peak: float  # largest absolute sample of the whole recording
    digest: str  # hash of the file's decoded samples, before resampling or remixing
    offset: int = 0  # the sample of the recording at which this excerpt starts

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def part(self, start: int, samples: int) -> "Clip":
        """An excerpt of this clip, shortened if it would run past the end. Nothing is read."""
        available = max(0, min(samples, self.samples - start))
        return replace(self, offset=self.offset + start, samples=available)

    def read(self, start: int = 0, samples: int | None = None) -> np.ndarray:
        """Reads float32 audio, (channels, samples), with zeros before the clip's start and past its end."""
        if samples is None:
            samples = self.samples - start
        audio = np.zeros((self.channels, samples), np.float32)
        position = max(start, 0)
        end = min(start + samples, self.samples)
        while position < end:
            piece_index, start_in_piece = divmod(self.offset + position, PIECE)
            row = self.first_row + piece_index
            buffer = self.table.data.column("audio")[row].as_buffer()
            piece = np.frombuffer(buffer, np.int16).reshape(-1, self.channels)
            piece = piece[start_in_piece : start_in_piece + end - position]
            written = position - start
            np.multiply(piece.T, self.scales[row], out=audio[:, written : written + len(piece)])
            position += len(piece)
        return audio

    def random_start(self, samples: int, rng: np.random.Generator) -> int:
        """A uniformly random position at which a crop of this length fits, or 0 if the clip is too short."""
        last_start = max(self.samples - samples, 0)
        return int(rng.integers(last_start + 1))

    def crop(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        """A random crop, (channels, samples), zero-padded if the clip is too short."""
        return self.read(self.random_start(samples, rng), samples)

    def sound(self) -> Sound:
        """The clip as a stream of blocks."""
        starts = range(0, self.samples, PIECE)
        return Sound(self.rate, self.channels, lambda: (self.part(start, PIECE).read() for start in starts))


def _audio_row(piece: np.ndarray) -> dict[str, Any]:
    """Encodes (channels, samples) as a table row of int16 samples and their scale."""
    # A power-of-two scale for each piece keeps 16-bit sources exact, and very quiet or loud ones precise.
    peak = max(np.abs(piece).max(), 1e-20)
    scale = 2.0 ** (math.ceil(math.log2(peak)) - 15)
    pcm = np.rint(piece.T / scale).clip(-32768, 32767).astype(np.int16)
    return {"audio": pcm.tobytes(), "scale": scale, "summary": None}


def decoded_rows(recording: Recording, rate: int, channels: int) -> Iterator[dict[str, Any]]:
    """Decodes a recording into table rows: its audio piece by piece, and then one summary row.

    The summary holds fields of `Clip`, or only "problem" if the file is unusable.
    """
    summary: dict[str, Any]
    try:
        original = recording.open()
        original_stats = Stats(original.channels)
        stats = Stats(channels)
        # The original's statistics are gathered on the way, so that the file is decoded only once.
        source = replace(original, blocks=lambda: map(original_stats.add, original.blocks()))
        for chunk, context in windows(source.to(rate, channels).blocks(), size=PIECE, hop=PIECE, align=1):
            piece = chunk[:, context:]
            stats.add(piece)
            yield _audio_row(piece)
        require(stats.samples, "it holds no samples")
        summary = {
            "samples": stats.samples,
            "std": stats.level,
            "peak": stats.peak,
            "native_rate": original.rate,
            "digest": original_stats.digest,
        }
    except UserError as error:
        summary = {"problem": str(error)}
    yield {"audio": b"", "scale": 0, "summary": json.dumps(summary)}


def cached_table(
    make_rows: Callable[[], Iterator[dict[str, Any]]], features: dict[str, Any], key: list[Any], rows_at_once: int = 100
) -> "datasets.Dataset":
    """Returns the on-disk table for `key`, and builds it from `make_rows` if there is none yet.

    One process builds it, while the others wait on its lock. `key` is hashed as JSON, and must cover all that the rows
    depend on. `features` gives each column's `datasets` feature, or just the name of its type. `rows_at_once` rows are
    held in memory between writes.
    """
    import datasets  # slow to import, and --help does not need it

    columns = {name: datasets.Value(kind) if isinstance(kind, str) else kind for name, kind in features.items()}
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_generator(
            make_rows,
            datasets.Features(columns),
            cache_dir=str(datasets.config.HF_DATASETS_CACHE / "fivefold"),
            fingerprint=hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32],
            writer_batch_size=rows_at_once,
        )
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None  # what `make_rows` raised, without the wrapper


def cache_recordings(recordings: list[Recording], rate: int, channels: int) -> list[Clip | str]:
    """Caches recordings in one table. Returns for each one its clip, or the reason why it is unusable."""

    def all_rows() -> Iterator[dict[str, Any]]:
        for recording in progress(recordings, "Decoding", unit="file", leave=False):
            yield from decoded_rows(recording, rate, channels)

    key = [VERSION, rate, channels, [recording.version for recording in recordings]]
    table = cached_table(all_rows, FEATURES, key)
    scales = table.data.column("scale").to_numpy()
    summaries = table.data.column("summary").to_pylist()
    summary_rows = [row for row, text in enumerate(summaries) if text]

    results: list[Clip | str] = []
    first_row = 0
    for recording, summary_row in zip(recordings, summary_rows, strict=True):
        summary = json.loads(summaries[summary_row])
        if "problem" in summary:
            results.append(summary["problem"])
        else:
            results.append(Clip(table, scales, first_row, recording.label, rate, channels, **summary))
        first_row = summary_row + 1
    return results
