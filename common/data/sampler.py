"""From items to excerpts and batches. An example from the cache depends only on the seed and its sample number."""

import atexit
import itertools
import math
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from ..args import TrainArgs
from ..errors import UserError, require, warn
from .cache import Clip
from .folders import Item, Row
from .sources import Shard

MAX_REPEATS = 10  # the largest factor by which --balance oversamples a group
INTERLEAVED_SHARDS = 4  # how many shards a loader reads at once, since each may hold only a few speakers
MIN_BUFFERED_ITEMS = 8  # so that a few long recordings never fill a shuffle buffer
Example = dict[str, Any]  # arrays and numbers, by name
Batch = dict[str, torch.Tensor]  # examples stacked along a new first axis


def clips(items: Iterable[Item[Clip]]) -> list[Clip]:
    """The parts of all the items, in one flat list."""
    return [clip for item in items for clip in item.parts.values()]


def length(item: Item[Clip]) -> int:
    """The number of samples in the item's shortest part."""
    return min(clip.samples for clip in item.parts.values())


def part(item: Item[Clip], start: int, samples: int) -> Item[Clip]:
    """A copy of the item with every clip cut to the same excerpt."""
    return replace(item, parts={role: clip.part(start, samples) for role, clip in item.parts.items()})


def first_seconds(items: list[Item[Clip]], seconds: float) -> list[Item[Clip]]:
    """Cuts each item to its first `seconds`, which bounds the time and memory that validation takes."""
    return [part(item, 0, round(seconds * clips([item])[0].rate)) for item in items]


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    """The permutation of `range(count)` that shuffles one epoch."""
    return np.random.default_rng([seed, epoch, 0]).permutation(count)


class Examples(Dataset[Example]):
    """An endless dataset, indexed by sample number. `make(item, rng)` builds each example, with a generator of its own.

    An epoch visits each item once per training segment that fits in it, and at least once, in a new random order.
    With --balance, the items of small groups (by `group_of`) are visited up to `MAX_REPEATS` times as often.
    """

    def __init__(
        self,
        items: list[Item[Clip]],
        make: Callable[[Item[Clip], np.random.Generator], Example],
        args: TrainArgs,
        group_of: Callable[[Item[Clip]], str] = lambda item: item.group,
    ) -> None:
        self.items = items
        self.make = make
        self.seed = args.seed

        segments = np.array([length(item) for item in items]) / args.segment_samples
        _, group_indices = np.unique([group_of(item) for item in items], return_inverse=True)
        group_sizes = np.bincount(group_indices, weights=segments)
        group_repeats = np.minimum((group_sizes.max() / group_sizes) ** args.balance, MAX_REPEATS)
        visits = np.maximum(1, np.rint(segments * group_repeats[group_indices])).astype(int)
        self.ends = np.cumsum(visits)  # item i owns the slots of an epoch from ends[i - 1] up to ends[i]
        self.per_epoch = int(self.ends[-1])  # number of examples in an epoch

    def __getitem__(self, number: int) -> Example:
        epoch, position = divmod(number, self.per_epoch)
        slot = epoch_order(self.seed, epoch, self.per_epoch)[position]
        item = self.items[np.searchsorted(self.ends, slot, side="right")]
        rng = np.random.default_rng([self.seed, number, 1])  # the 1 sets it apart from the seeds of `epoch_order`
        return self.make(item, rng)


@dataclass
class Position:
    """How far one loader has read a stream."""

    group: int = 0  # index of the current group of interleaved shards, counted on through the epochs
    rows: int = 0  # how many rows of that group have been read
    skipped: int = 0  # unusable rows in all groups


class Stream(list[Item[Clip]]):
    """Audio that is decoded as it is read from shards. The list holds the shuffle buffer, or before that a sample.

    `decode` gives a row's item, or the reason to skip it, or None if it is held out.
    """

    def __init__(self, shards: list[Shard], decode: Callable[[Row], Item[Clip] | str | None]) -> None:
        self.shards = shards
        self.decode = decode
        self.clips: list[Clip] = []  # a clip for each item in the list, from which babble is drawn
        self.used = self.failed = 0  # numbers of rows since the loader began

    def add(self, item: Item[Clip]) -> None:
        self.append(item)
        self.clips.append(clips([item])[0])

    def read(self, shards: list[Shard], position: Position, offset: int = 0, stride: int = 1) -> Iterator[Item[Clip]]:
        """The usable items of each shard in turn, from `position` on. Of each it takes the rows [offset::stride]."""
        turns = itertools.zip_longest(*(shard.rows(offset, stride) for shard in shards))
        rows = filter(None, itertools.chain.from_iterable(turns))
        for row in itertools.islice(rows, position.rows, None):
            position.rows += 1
            item = row if isinstance(row, str) else self.decode(row)
            if isinstance(item, str):
                position.skipped += 1
                self.failed += 1
                problem = row if isinstance(row, str) else f"{row.source} row {row.row}: {item}"
                share = f"only {self.used} of {self.used + self.failed} streamed rows are usable"
                require(self.failed < 200 + 20 * self.used, f"{share}, and the last was {problem}")
                if position.skipped.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                    warn(f"skipped {problem} ({position.skipped} so far)")
            elif item:
                self.used += 1
                yield item


@dataclass
class _StreamedExamples(IterableDataset[Example]):
    """The endless examples of one process. Each loader, which is a worker or else the process, has its own rows."""

    stream: Stream
    make: Callable[[Item[Clip], np.random.Generator], Example]
    args: TrainArgs
    rank: int
    processes: int
    first: int  # the number of examples that the run has drawn
    positions: dict[str, list[int]]  # by the loader's name

    def _items(self, loader: int, loaders: int, position: Position) -> Iterator[Item[Clip]]:
        has_own_shards = len(self.stream.shards) >= loaders
        shards = self.stream.shards[loader::loaders] if has_own_shards else self.stream.shards
        offset, stride = (0, 1) if has_own_shards else (loader, loaders)
        groups = math.ceil(len(shards) / INTERLEAVED_SHARDS)
        self.stream.used = self.stream.failed = 0
        for count in itertools.count():
            problem = f"{shards[0].file} and the other shards of its loader have no row to train on"
            remedy = "lower --num_workers, or start a new run without them"
            require(self.stream.used or count <= groups, f"{problem}: {remedy}")
            epoch, group = divmod(position.group, groups)
            order = epoch_order(self.args.seed, epoch, len(shards))
            yield from self.stream.read([shards[index] for index in order[group::groups]], position, offset, stride)
            position.group += 1
            position.rows = 0

    def __iter__(self) -> Iterator[Example]:
        worker = get_worker_info()
        workers = worker.num_workers if worker else 1
        loader = self.rank * workers + (worker.id if worker else 0)
        name = f"{loader} of {self.processes * workers}"
        position = Position(*self.positions.get(name, [self.first]))  # a new name starts at a new shuffle
        items = self._items(loader, self.processes * workers, position)
        rng = np.random.default_rng([self.args.seed, self.first, 3, loader])
        buffer = self.stream
        del buffer[:], buffer.clips[:]
        while True:
            while len(buffer) < self.args.shuffle_buffer:
                item = next(items)
                segments = round(length(item) / self.args.segment_samples)  # an item's share, as in `Examples`
                for _ in range(max(1, min(segments, self.args.shuffle_buffer // MIN_BUFFERED_ITEMS))):
                    buffer.add(item)
            index = rng.integers(len(buffer))
            yield self.make(buffer[index], rng) | {"host_position": np.array(astuple(position)), "host_loader": name}
            del buffer[index], buffer.clips[index]


def sample_numbers(first: int, batch_size: int, rank: int, processes: int) -> Iterator[list[int]]:
    """Yields the sample numbers of one process's batches for ever. The processes take turns, from `first` on."""
    for start in itertools.count(first + rank * batch_size, processes * batch_size):
        yield list(range(start, start + batch_size))


def ignore_signals(_: int) -> None:
    """Makes a loader worker ignore stop requests. They reach it too, and its death would interrupt the last save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _collate_in_worker(examples: list[Example]) -> Any:
    """Stacks examples in shared memory. Left to the queue's own thread, a lack of it would silently drop the batch."""
    return recursively_apply(torch.Tensor.share_memory_, default_collate(examples))


@contextmanager
def _running_workers(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """Iterates over a loader with worker processes, explains their failures, and always ends them.

    They ignore SIGTERM, which is how Python ends them at exit. Any that was left would hang the process for ever.
    """
    iterator: Any = iter(loader)

    def end_workers() -> None:
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()

    atexit.register(end_workers)  # in case the loop fails while a variable still refers to its batches
    try:
        yield iterator
    except UserError as error:  # torch has put the worker's traceback before the message
        raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
    except Exception as error:
        if re.search("shared memory|</torch_|DataLoader worker .* (killed|exited)", str(error)):
            cause = str(error).strip().splitlines()[-1]
            raise UserError(
                f"a data loader worker ran out of shared memory, or was killed ({cause}). "
                "Enlarge /dev/shm, as with `docker run --shm-size 8g`, or use --num_workers 0"
            ) from None
        error.add_note("This happened in a data loader worker. With --num_workers 0, a debugger can reach it.")
        raise
    finally:
        atexit.unregister(end_workers)
        end_workers()


def batches(
    examples: Examples, args: TrainArgs, accelerator: Accelerator, first: int, positions: dict[str, list[int]]
) -> Iterator[Batch]:
    """Yields this process's batches on its device, from sample number `first` or from a stream's `positions` on.

    Values whose names start with `host_` stay on the CPU, so that the loop can read them without waiting for a GPU.
    """
    on_gpu = accelerator.device.type == "cuda"
    num_workers = args.num_workers
    if num_workers is None:
        num_workers = 4 if on_gpu else 1 if args.streaming else 0
    rank = accelerator.process_index
    processes = accelerator.num_processes
    source: dict[str, Any]
    if args.streaming:
        if not isinstance(examples.items, Stream):
            raise UserError("with --streaming, `Examples` must get the training items just as `load` returned them")
        streamed = _StreamedExamples(examples.items, examples.make, args, rank, processes, first, positions)
        # A deep queue hides the wait for a shard's next rows.
        source = {"dataset": streamed, "batch_size": args.batch_size, "prefetch_factor": 8 if num_workers else None}
    else:
        source = {"dataset": examples, "batch_sampler": sample_numbers(first, args.batch_size, rank, processes)}
    loader: DataLoader = DataLoader(
        **source,
        num_workers=num_workers,
        collate_fn=_collate_in_worker if num_workers else None,
        pin_memory=on_gpu,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # or the loader would advance torch's global random generator
    )
    with _running_workers(loader) if num_workers else nullcontext(loader) as stream:
        for batch in stream:
            host_keys = [name for name in batch if name.startswith("host_")] if isinstance(batch, dict) else None
            yield send_to_device(batch, accelerator.device, non_blocking=on_gpu, skip_keys=host_keys)
