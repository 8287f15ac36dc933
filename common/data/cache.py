"""The decoded-audio cache: each file is decoded once, into a memory-mapped `datasets` table, and cropped from it."""

import hashlib
import json
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..audio import Blocks, Sound, Stats
from ..audio.chunks import windows
from ..audio.decoding import stated_seconds
from ..errors import UserError, require
from .recordings import Origin, Recording
from .store import Entry, Recipe, fetch, require_space, stored_origins

if TYPE_CHECKING:
    import datasets
VERSION = 4  # part of the cache keys; raise it when decoding or a check of the data changes
PIECE = 2**18  # samples per table row
FEATURES = {  # the table's columns
    "audio": "large_binary",  # int16 samples, with the channels interleaved
    "scale": "float32",  # multiplies the row's int16 samples to restore their level
    "summary": "string",  # a file's statistics or error as JSON, in a row of its own after the file's audio
}
_MEASURED_FILES = 9  # files measured for each extension, to estimate the duration of all


@dataclass
class Clip:
    """A cached recording, or an excerpt of one. It holds no samples itself, and reads them on demand."""

    table: "datasets.Dataset"  # the shard of the cache that holds it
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
    _: KW_ONLY
    origin: Origin = ("", "")  # where the recording lies
    warnings: tuple[str, ...] = ()  # the flaws that decoding it revealed
    padded_from: int | None = None  # the recording's own length, if the clip goes on past it with silence

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def part(self, start: int, samples: int) -> "Clip":
        """An excerpt of this clip, shortened if it would run past the end. Nothing is read."""
        available = max(0, min(samples, self.samples - start))
        return replace(self, offset=self.offset + start, samples=available)

    def padded(self, samples: int) -> "Clip":
        """This whole recording, lengthened with silence."""
        return replace(self, samples=samples, padded_from=self.padded_from or self.samples)

    def read(self, start: int = 0, samples: int | None = None) -> np.ndarray:
        """Reads float32 audio, (channels, samples), with zeros before the clip's start and past its end."""
        if samples is None:
            samples = self.samples - start
        audio = np.zeros((self.channels, samples), np.float32)
        position = max(start, 0)
        end = min(start + samples, self.samples)
        if self.padded_from is not None:
            end = min(end, self.padded_from - self.offset)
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
    warnings: list[str] = []
    original_hash = hashlib.blake2b(digest_size=8)

    def hashed_blocks(sound: Sound) -> Blocks:
        """Takes the hash of `Stats.digest` on the way, so that the file is decoded only once."""
        for block in sound.blocks():
            original_hash.update(block.T.tobytes())
            yield block

    try:
        original = recording.open(warnings.append)
        stats = Stats(channels, hashed=False)
        source = replace(original, blocks=partial(hashed_blocks, original))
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
            "digest": original_hash.hexdigest(),
            "warnings": warnings,
        }
    except UserError as error:
        summary = {"problem": str(error)}
    yield {"audio": b"", "scale": 0, "summary": json.dumps(summary)}


def _file_checksum(recording: Recording) -> str:
    """The size and CRC of a recording's file, or "" if it is not just one file that can be read."""
    if not isinstance(recording.file, Path) or not recording.size:
        return ""
    crc = 0
    try:
        with recording.file.open("rb") as file:
            while content := file.read(2**20):
                crc = zlib.crc32(content, crc)
    except OSError:
        return ""
    return f"{recording.size} {crc}"


def _duration_seconds(recording: Recording) -> float:
    """A file's duration as its header gives it. What has no such header is decoded."""
    if isinstance(recording.file, Path) and (seconds := stated_seconds(recording.file)):
        return seconds
    sound = recording.open(on_warning=lambda message: None)
    return sound.stats.samples / sound.rate


def _estimate_bytes(recordings: list[Recording], rate: int, channels: int) -> list[float]:
    """What each recording will take in the cache, from its size and the bit rate of a few files of its kind."""
    kinds = [recording.file.suffix if isinstance(recording.file, Path) else "cell" for recording in recordings]
    by_kind = defaultdict(list)
    for kind, recording in zip(kinds, recordings, strict=True):
        by_kind[kind].append(recording)

    seconds_per_byte = {}
    for kind, members in by_kind.items():
        ratios = []
        for recording in members[:: math.ceil(len(members) / _MEASURED_FILES)]:
            with suppress(UserError):  # a bad file is reported when it is decoded
                ratios.append(_duration_seconds(recording) / (recording.size or 1))  # all cells count as one size
        seconds_per_byte[kind] = statistics.median_low(ratios or [0])
    cached_bytes_per_second = 2 * rate * channels
    return [
        (recording.size or 1) * seconds_per_byte[kind] * cached_bytes_per_second
        for kind, recording in zip(kinds, recordings, strict=True)
    ]


def _rows_at(rate: int, channels: int, recording: Recording) -> Iterator[dict[str, Any]]:
    return decoded_rows(recording, rate, channels)


def _decoding_recipe(rate: int, channels: int) -> Recipe[Recording]:
    return Recipe(
        title="Decoding",
        settings=[VERSION, rate, channels],
        columns=FEATURES,
        make_rows=partial(_rows_at, rate, channels),
        estimate_bytes=partial(_estimate_bytes, rate=rate, channels=channels),
        checksum=_file_checksum,
        parallel=True,
    )


def require_cache_space(by_source: dict[str, list[Recording]], rate: int, channels: int) -> None:
    """Refuses sources whose new recordings do not fit on the disk. A changed one takes its old version's place."""
    needed_bytes = 0.0
    for source, recordings in by_source.items():
        stored = stored_origins(_decoding_recipe(rate, channels), source)
        new = [recording for recording in recordings if recording.origin not in stored]
        needed_bytes += sum(_estimate_bytes(new, rate, channels))
    if needed_bytes:
        require_space(f"Decoding all {len(by_source)} sources", needed_bytes)


def cache_recordings(recordings: list[Recording], rate: int, channels: int, source: str = "") -> list[Clip | str]:
    """Caches recordings of one source. Returns for each one its clip, or the reason why it is unusable."""
    recipe = _decoding_recipe(rate, channels)
    entries = [Entry(recording, recording.origin, recording.version) for recording in recordings]

    results: list[Clip | str] = []
    small_columns = {}  # each table's scales and summaries
    for recording, (table, rows) in zip(recordings, fetch(recipe, source, entries), strict=True):
        if id(table) not in small_columns:
            small_columns[id(table)] = table.data.column("scale").to_numpy(), table.data.column("summary").to_pylist()
        scales, summaries = small_columns[id(table)]
        summary = json.loads(summaries[rows[-1]])
        if "problem" in summary:
            results.append(summary["problem"])
        else:
            summary |= {"warnings": tuple(summary["warnings"]), "origin": recording.origin}
            results.append(Clip(table, scales, rows[0], recording.label, rate, channels, **summary))
    return results
