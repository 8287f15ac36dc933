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
VERSION = 2  # raise it when decoding or a check of the data changes
PIECE = 2**18  # samples a row
FEATURES = {
    "audio": "large_binary",  # int16, interleaved
    "scale": "float32",
    "summary": "string",  # JSON, in a row of its own after each file's pieces
}


@dataclass
class Clip:
    """A cached recording, or a stretch of one."""

    table: "datasets.Dataset"
    scales: np.ndarray  # of the whole table's rows
    first_row: int
    label: str
    rate: int
    channels: int
    samples: int
    native_rate: int
    std: float  # of the whole recording
    peak: float
    digest: str
    offset: int = 0

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def part(self, start: int, samples: int) -> "Clip":
        return replace(self, offset=self.offset + start, samples=max(0, min(samples, self.samples - start)))

    def read(self, start: int = 0, samples: int | None = None) -> np.ndarray:
        """(channels, samples), with zeros before the start and past the end."""
        samples = self.samples - start if samples is None else samples
        audio = np.zeros((self.channels, samples), np.float32)
        position, end = max(start, 0), min(start + samples, self.samples)
        while position < end:
            row, within = divmod(self.offset + position, PIECE)
            row += self.first_row
            piece = np.frombuffer(self.table.data.column("audio")[row].as_buffer(), np.int16)
            piece = piece.reshape(-1, self.channels)[within : within + end - position]
            np.multiply(piece.T, self.scales[row], out=audio[:, position - start : position - start + len(piece)])
            position += len(piece)
        return audio

    def random_start(self, samples: int, rng: np.random.Generator) -> int:
        return int(rng.integers(max(self.samples - samples, 0) + 1))

    def crop(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        return self.read(self.random_start(samples, rng), samples)

    def sound(self) -> Sound:
        starts = range(0, self.samples, PIECE)
        return Sound(self.rate, self.channels, lambda: (self.part(start, PIECE).read() for start in starts))


def decoded_rows(recording: Recording, rate: int, channels: int) -> Iterator[dict[str, Any]]:
    summary: dict[str, Any]
    try:
        sound, stats = recording.open(), Stats(channels)
        native = Stats(sound.channels)
        heard = replace(sound, blocks=lambda: map(native.add, sound.blocks()))
        for piece, context in windows(heard.to(rate, channels).blocks(), PIECE, PIECE, 1):
            piece = stats.add(piece[:, context:])
            # A power of two for each piece keeps 16-bit sources exact, and quiet or loud ones precise.
            scale = 2.0 ** (math.ceil(math.log2(max(np.abs(piece).max(), 1e-20))) - 15)
            whole = np.rint(piece.T / scale).clip(-32768, 32767).astype(np.int16)
            yield {"audio": whole.tobytes(), "scale": scale, "summary": None}
        require(stats.samples, "it holds no samples")
        summary = {"samples": stats.samples, "std": stats.level, "peak": stats.peak}
        summary |= {"native_rate": sound.rate, "digest": native.digest}
    except UserError as error:
        summary = {"problem": str(error)}
    yield {"audio": b"", "scale": 0, "summary": json.dumps(summary)}


def cached_table(
    make_rows: Callable[[], Iterator[Any]], features: dict[str, Any], key: list[Any], rows_at_once: int = 100
) -> "datasets.Dataset":
    """The table of this `key`, built if it is new. One process builds it, and the others wait on its lock.

    `features` gives each column's feature, or just the name of its type.
    """
    import datasets  # slow, and --help has no use for it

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
        raise error.__cause__ or error from None


def cache_recordings(recordings: list[Recording], rate: int, channels: int) -> list[Clip | str]:
    """A clip for each recording, or the reason why it is unusable."""

    def all_rows() -> Iterator[dict[str, Any]]:
        for recording in progress(recordings, "Decoding", unit="file", leave=False):
            yield from decoded_rows(recording, rate, channels)

    table = cached_table(all_rows, FEATURES, [VERSION, rate, channels, [recording.version for recording in recordings]])
    scales = table.data.column("scale").to_numpy()
    ends = [(row, text) for row, text in enumerate(table.data.column("summary").to_pylist()) if text]
    clips, first_row = [], 0
    for recording, (row, text) in zip(recordings, ends, strict=True):
        summary = json.loads(text)
        clips.append(
            summary.get("problem") or Clip(table, scales, first_row, recording.label, rate, channels, **summary)
        )
        first_row = row + 1
    return clips
