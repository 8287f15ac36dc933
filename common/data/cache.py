"""The cache: a safetensors file for each result, named by a hash of all that it depends on. It is safe to delete.

`cached` serves decoded audio, checks of it and features. Each `Recording` is decoded once, into a `Clip`.
"""

import hashlib
import json
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import safetensors.numpy
import torch
from torch.utils.data import DataLoader

from ..audio import Blocks, Sound, Stats, open_sound, windows
from ..errors import UserError, progress, require

VERSION = 5  # part of every key; raise it when decoding or a check of the data changes
PIECE = 2**18  # samples that share a scale factor
SAMPLED_ENTRIES = 24  # the cache's size is estimated from this many entries, before the others are computed
_REMEDY = "make room, or set HF_DATASETS_CACHE to another folder"
Arrays = dict[str, np.ndarray]
Compute = Callable[[Any], tuple[Arrays, dict[str, Any]]]  # an input to its arrays, and a description that JSON can hold


def cache_root() -> Path:
    import datasets  # slow to import, and --help does not need it

    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "fivefold"


def short_hash(value: Any) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class Entry(NamedTuple):
    """One cached result."""

    path: str
    description: dict[str, Any]

    def read(self, name: str, index: Any = slice(None)) -> np.ndarray:
        """Reads only `array[index]` of the array with this name. The index holds integers and slices."""
        with safetensors.safe_open(self.path, "np") as file:
            return file.get_slice(name)[index]


class _InMemory(Arrays):
    """Stands for an entry that is never written."""

    def read(self, name: str, index: Any) -> np.ndarray:
        return self[name][index]


def _open_entry(path: str) -> Entry | None:
    """The entry in a file, or None if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return Entry(path, json.loads(file.metadata()["description"]))
    except (OSError, safetensors.SafetensorError):
        return None


def _write_entries(compute: Compute, lock: Path, jobs: list[tuple[str, Any]]) -> list[int] | str:
    """Computes and saves each (path, input). Returns the files' sizes, or the reason why one could not be written."""
    sizes = []
    try:
        for path, value in jobs:
            arrays, description = compute(value)
            safetensors.numpy.save_file(arrays, path, {"description": json.dumps(description)})
            shutil.copymode(lock, path)  # safetensors would hide it from others who share the cache
            sizes.append(os.path.getsize(path))
    except (OSError, safetensors.SafetensorError) as error:  # a worker would wrap it in a traceback
        return str(error)
    return sizes


def _build(title: str, lock: Path, jobs: list[tuple[str, Any]], compute: Compute, parallel: bool) -> None:
    """Writes an entry for each (path, input). It stops early if they would not fit on the disk."""
    jobs = sorted(jobs, key=lambda job: job[0])  # by hash, so that the first ones are a random sample
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, len(jobs) // 16) if parallel else 0
    loader: DataLoader = DataLoader(
        jobs,  # type: ignore[arg-type]
        batch_size=8 if workers > 1 else 1,
        num_workers=workers if workers > 1 else 0,
        collate_fn=partial(_write_entries, compute, lock),
        generator=torch.Generator(),  # or the loader would advance torch's global one
    )
    sizes: list[int] = []
    with progress(desc=title, total=len(jobs), unit="file", leave=False, delay=2) as bar:
        for written in loader:
            require(isinstance(written, list), f"the cache in {cache_root()} cannot be written ({written}): {_REMEDY}")
            sizes += written
            bar.update(len(written))
            if len(sizes) == SAMPLED_ENTRIES:
                needed_mb = statistics.median(sizes) * (len(jobs) - len(sizes)) / 1e6
                free_mb = shutil.disk_usage(lock.parent).free / 1e6
                problem = f"{title} needs about {needed_mb:,.0f} MB more in {cache_root()}"
                require(needed_mb <= free_mb, f"{problem}, which has only {free_mb:,.0f} MB free: {_REMEDY}")


def cached(
    title: str, settings: Any, inputs: Sequence[tuple[Any, Any]], compute: Compute, parallel: bool = True
) -> list[Entry]:
    """The entry for each (key, input), computed only if the cache lacks it. One process computes, and others wait.

    The keys and `settings` are hashed as JSON, and together must cover all that `compute` depends on.
    `title` names the work, as in "Decoding". With `parallel`, `compute` must be a function that can be pickled.
    """
    folder = f"{cache_root()}/{title.lower()}_{short_hash([VERSION, settings])}"
    paths = [f"{folder}/{name[:2]}/{name}.safetensors" for name in (short_hash(key) for key, _ in inputs)]
    entries = {path: _open_entry(path) for path in paths}
    missing = {path: value for path, (_, value) in zip(paths, inputs, strict=True) if not entries[path]}
    if missing:
        try:
            for subfolder in set(map(os.path.dirname, missing)):
                os.makedirs(subfolder, exist_ok=True)
            lock = filelock.FileLock(Path(folder, "lock")).acquire()
        except OSError as error:
            raise UserError(f"the cache in {cache_root()} cannot be written ({error}): {_REMEDY}") from None
        with lock:
            jobs = [(path, value) for path, value in missing.items() if not _open_entry(path)]
            _build(title, Path(folder, "lock"), jobs, compute, parallel)
        entries |= {path: _open_entry(path) for path in missing}
    return [entries[path] for path in paths]  # type: ignore[misc]


@dataclass
class Recording:
    """Audio that has been found, but not decoded."""

    label: str  # names it in messages
    version: str  # its cache key, which changes when the content does
    file: Path | None  # None for audio that a table itself holds
    track: int | None = field(default=None, kw_only=True)  # index of the audio track, in place of the default one

    @classmethod
    def of(cls, path: Path, track: int | None = None) -> "Recording":
        """A file's audio. Its cache key is the path, the size and the timestamps."""
        try:
            status = path.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except OSError:  # a missing file or a dangling link is reported when it is decoded
            stamp = "missing"
        label = str(path) if track is None else f"{path}, track {track + 1}"
        return cls(label, f"{path.absolute()} {track} {stamp}", path, track=track)

    def __str__(self) -> str:
        return self.label

    def __hash__(self) -> int:
        return hash(self.label)

    def open(self, on_warning: Callable[[str], None] | None = None) -> Sound:
        """Opens the audio for streaming. Raises `UserError` if it is missing or damaged."""
        assert self.file
        return open_sound(self.file, self.track, on_warning)


def files_of(inputs: Iterable[Path | Recording]) -> list[Path]:
    """The files that these inputs are read from."""
    return list(filter(None, (given if isinstance(given, Path) else given.file for given in inputs)))


@dataclass
class Clip:
    """A cached recording, or an excerpt of one. It holds no samples itself, and reads them on demand."""

    entry: Entry | _InMemory  # holds "pcm": int16 samples, (samples, channels)
    label: str  # names the file in messages
    rate: int  # sample rate of the cached audio
    channels: int
    samples: int  # length of this excerpt
    stored_samples: int  # length of the recording, past which it reads as silence
    scales: list[float]  # for each `PIECE` of the recording, the factor that restores its level
    native_rate: int  # sample rate of the original file
    std: float  # standard deviation of the whole recording, even in an excerpt
    peak: float  # largest absolute sample of the whole recording
    digest: str  # hash of the file's decoded samples, before resampling or remixing
    warnings: list[str]  # the flaws that decoding it revealed
    offset: int = 0  # the sample of the recording at which this excerpt starts
    bandwidth: float | None = field(default=None, init=False, compare=False)  # in Hz, once a task has measured it

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def key(self) -> tuple:
        """Identifies this audio whatever its file is called, for caching what is computed from it."""
        return self.digest, self.native_rate, self.rate, self.channels, self.offset, self.samples

    def part(self, start: int, samples: int) -> "Clip":
        """An excerpt of this clip, shortened if it would run past the end. Nothing is read."""
        available = max(0, min(samples, self.samples - start))
        return replace(self, offset=self.offset + start, samples=available)

    def read(self, start: int = 0, samples: int | None = None) -> np.ndarray:
        """Reads float32 audio, (channels, samples), with zeros before the clip's start and past its end."""
        if samples is None:
            samples = self.samples - start
        audio = np.zeros((self.channels, samples), np.float32)
        # These are positions in the recording.
        first = self.offset + start
        position = max(first, self.offset)
        end = min(first + samples, self.offset + self.samples, self.stored_samples)
        while position < end:
            piece = position // PIECE
            stop = min((piece + 1) * PIECE, end)
            pcm = self.entry.read("pcm", slice(position, stop))
            np.multiply(pcm.T, np.float32(self.scales[piece]), out=audio[:, position - first : stop - first])
            position = stop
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


def _decode(rate: int, channels: int, recording: Recording) -> tuple[Arrays, dict[str, Any]]:
    """A recording's samples, and fields of its `Clip`. An unusable one gets only a "problem"."""
    warnings: list[str] = []
    scales = []
    stats = Stats(channels, hashed=False)
    digest = hashlib.blake2b(digest_size=8)

    def hashed_blocks() -> Blocks:
        """Takes the hash of `Stats.digest` on the way, so that the file is decoded only once."""
        for block in original.blocks():
            digest.update(np.ascontiguousarray(block.T).data)
            yield block

    # A recording may be larger than the memory, so one of several pieces goes through a file.
    with tempfile.SpooledTemporaryFile(2 * PIECE * channels, dir=str(cache_root())) as spool:
        try:
            original = recording.open(warnings.append)
            sound = replace(original, blocks=hashed_blocks).to(rate, channels)
            for chunk, context in windows(sound.blocks(), size=PIECE, hop=PIECE, align=1):
                piece = stats.add(chunk[:, context:])
                # A power-of-two scale keeps 16-bit sources exact, and very quiet or loud ones precise.
                peak = max(np.abs(piece).max(), 1e-20)
                scales.append(2.0 ** (math.ceil(math.log2(peak)) - 15))
                pcm = np.rint(piece.T / scales[-1]).clip(-32768, 32767).astype(np.int16, order="C")
                spool.write(pcm.data)
            require(stats.samples, "it holds no samples")
        except UserError as error:
            return {}, {"problem": str(error)}
        if len(scales) > 1:
            spool.flush()
            pcm = np.memmap(spool, np.int16, "r", shape=(stats.samples, channels))
    description = {
        "samples": stats.samples,
        "stored_samples": stats.samples,
        "scales": scales,
        "native_rate": original.rate,
        "std": stats.level,
        "peak": stats.peak,
        "digest": digest.hexdigest(),
        "warnings": warnings,
    }
    return {"pcm": pcm}, description


def decode_in_memory(recording: Recording, rate: int, channels: int) -> Clip | str:
    """A recording's clip, or the reason why it is unusable. Nothing is cached."""
    arrays, description = _decode(rate, channels, recording)
    entry = _InMemory({name: np.array(array) for name, array in arrays.items()})  # a copy frees the temporary file
    return description.get("problem") or Clip(entry, recording.label, rate, channels, **description)


def cache_recordings(recordings: Sequence[Recording], rate: int, channels: int) -> list[Clip | str]:
    """For each recording its clip, or the reason why it is unusable. Only new and changed ones are decoded."""
    inputs = [(recording.version, recording) for recording in recordings]
    entries = cached("Decoding", [rate, channels], inputs, partial(_decode, rate, channels))
    return [
        entry.description.get("problem") or Clip(entry, recording.label, rate, channels, **entry.description)
        for recording, entry in zip(recordings, entries, strict=True)
    ]
