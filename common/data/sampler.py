"""Training batches. An example depends only on the seed and its sample number, so resuming replays nothing."""

import itertools
import signal
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset

from ..flags import TrainArgs
from .items import length
from .sources import Item

MAX_REPEATS = 10
Example = dict[str, Any]
Batch = dict[str, torch.Tensor]


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(count)


class Examples(Dataset[Example]):
    """An endless sequence. An epoch visits each item once per segment that it holds, in a fresh order.

    With --balance, the items of small groups are visited up to `MOST_REPEATS` times as often.
    """

    def __init__(
        self,
        items: list[Item],
        make: Callable[[Item, np.random.Generator], Example],
        args: TrainArgs,
        group_of: Callable[[Item], str] = lambda item: item.group,
    ) -> None:
        self.items, self.make, self.seed = items, make, args.seed
        segments = np.array([length(item) for item in items]) / args.segment_samples
        _, groups = np.unique([group_of(item) for item in items], return_inverse=True)
        sizes = np.bincount(groups, segments)
        repeats = np.minimum((sizes.max() / sizes) ** args.balance, MAX_REPEATS)[groups]
        self.ends = np.cumsum(np.maximum(1, np.rint(segments * repeats)).astype(int))
        self.per_epoch = int(self.ends[-1])

    def __getitem__(self, number: int) -> Example:
        epoch, position = divmod(number, self.per_epoch)
        index = np.searchsorted(self.ends, epoch_order(self.seed, epoch, self.per_epoch)[position], side="right")
        return self.make(self.items[index], np.random.default_rng([self.seed, number, 1]))


def sample_numbers(first: int, batch_size: int, rank: int, processes: int) -> Iterator[list[int]]:
    for start in itertools.count(first + rank * batch_size, processes * batch_size):
        yield list(range(start, start + batch_size))


def ignore_signals(_: int) -> None:
    """A stop request reaches loader workers too, and their death would interrupt the last save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def batches(examples: Examples, args: TrainArgs, accelerator: Accelerator, first: int) -> Iterator[Batch]:
    """This process's batches on its device, from sample number `first` on.

    Values whose names start with `host_` stay on the CPU, so that the loop can read them without waiting for a GPU.
    """
    on_gpu = accelerator.device.type == "cuda"
    loader = DataLoader(
        examples,
        batch_sampler=sample_numbers(first, args.batch_size, accelerator.process_index, accelerator.num_processes),
        num_workers=4 * on_gpu if args.num_workers is None else args.num_workers,
        pin_memory=on_gpu,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    for batch in loader:
        staying = [name for name in batch if name.startswith("host_")] if isinstance(batch, dict) else None
        yield send_to_device(batch, accelerator.device, non_blocking=on_gpu, skip_keys=staying)
