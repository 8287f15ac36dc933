"""`Loop`: the steps of a training run, its budget, its learning rate and its share of the CPU. It touches no file."""

import atexit
import functools
import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from accelerate import Accelerator
from torch import Tensor

from ..args import TrainArgs
from ..data import Batch, Examples, sampler
from ..errors import progress, require, warn_in_main_process

MAX_BAD_STEPS = 30  # non-finite steps in a row that end a run; fp16 needs up to 16 to find its loss scale


@dataclass
class Progress:
    """A run's counters, as each checkpoint stores them."""

    step: int = 0  # optimiser steps taken
    samples: int = 0  # examples drawn so far, by all processes
    seconds: float = 0.0  # time spent in the loop
    bad_steps: int = 0  # steps in a row whose gradient was not finite
    stopped: str = ""  # why the script ended the run before its budget did
    branch: str = ""  # the --resume_from that led here
    positions: dict[str, list[int]] = field(default_factory=dict)  # each loader's `Position` in a stream


class Loop:
    """Draws batches and counts steps. All processes get the same answers from it."""

    def __init__(self, accelerator: Accelerator, args: TrainArgs) -> None:
        self.accelerator = accelerator
        self.args: Any = args  # the script's own subclass of TrainArgs
        self.is_main = accelerator.is_main_process
        self.progress = Progress()
        self.interrupted = 0  # the stop signal that all processes have agreed on
        self._signal = 0  # the one that this process received
        self._gradients_checked = False
        self._positions: dict[str, list[int]] = {}  # how far each of this process's loaders has streamed

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def fraction(self) -> float:
        """How much of the budget is used, in steps or in time, whichever runs out first."""
        by_steps = self.step / (self.args.max_steps or math.inf)
        by_time = self.progress.seconds / 60 / (self.args.max_minutes or math.inf)
        return min(1.0, max(by_steps, by_time))

    @property
    def done(self) -> bool:
        return self.fraction >= 1 or bool(self.progress.stopped)

    def due(self, every: int) -> bool:
        """True every so many steps, and at the last one."""
        return self.step % every == 0 or self.done

    def stop(self, reason: str) -> None:
        """Ends the run early. Every process must call it."""
        self.progress.stopped = reason

    def batches(self, examples: Examples, repeat: bool = False) -> Iterator[Batch]:
        """Batches on the device, until the budget is spent or a signal comes. `repeat` repeats the first.

        Torch is reseeded for each batch, so a resumed run draws the same dropout masks.
        """
        handlers = {number: signal.signal(number, self._on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"
        self.bar = progress(total=1, initial=self.fraction, bar_format=layout, smoothing=0, disable=not self.is_main)
        self._started = time.monotonic() - self.progress.seconds
        first = 0 if repeat else self.progress.samples
        stream = sampler.batches(examples, self.args, self.accelerator, first, self.progress.positions)
        if repeat:
            stream = itertools.repeat(next(stream))
        on_cpu = self.accelerator.device.type == "cpu"
        # `torch.manual_seed` takes milliseconds to seed the kinds of device that are absent.
        reseed = torch.default_generator.manual_seed if on_cpu else torch.manual_seed
        offset = self.accelerator.process_index * self.args.batch_size
        # Another thread count rounds differently, so only a --max_minutes run, which is unrepeatable anyway, adapts it.
        adapts_threads = on_cpu and self.args.max_minutes and not self.args.num_threads
        monitor = load_monitor(torch.get_num_threads()) if adapts_threads else None
        try:
            while not self.done and not self.interrupted:
                if monitor and monitor.free_cores != torch.get_num_threads():
                    torch.set_num_threads(monitor.free_cores)
                batch = next(stream)
                if self.args.streaming:
                    self._positions[str(batch["host_loader"][-1])] = batch["host_position"][-1].tolist()
                first_example = offset if repeat else self.progress.samples + offset
                reseed(int(np.random.default_rng([self.args.seed, first_example, 2]).integers(2**62)))
                self.progress.samples += self.args.batch_size * self.accelerator.num_processes
                yield batch
                self.bar.update(max(self.fraction - self.bar.n, 0))
        finally:
            del stream  # ends the loader's workers
            self.bar.close()
            if monitor:
                torch.set_num_threads(monitor.threads)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = number

    def set_rate(self, optimizer: torch.optim.Optimizer, factor: float = 1.0) -> None:
        """Sets the learning rate: linear warm-up, a stable phase, then linear decay to zero, all times `factor`."""
        warmup = (self.step + 1) / max(self.args.warmup_steps, 1)
        decay = (1 - self.fraction) / self.args.decay_share if self.args.decay_share else 1
        learning_rate = self.args.learning_rate * min(1, warmup, decay) * factor
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("rate_factor", 1)

    def advance(self, grad_norm: Tensor) -> bool:
        """Counts a step, and says whether the optimiser should take it. Processes agree here on time and signals."""
        shared = torch.tensor([0, time.monotonic() - self._started, self._signal], device=self.accelerator.device)
        shared[0] = grad_norm.detach()
        norms, clocks, signals = self.accelerator.gather(shared[None]).T.tolist()
        is_finite = all(map(math.isfinite, norms))
        if is_finite and any(norms) and not self._gradients_checked:
            self._gradients_checked = True
            remedy = "the loss must call `model`, which accelerator.prepare returned, and not `raw_model`"
            require(min(norms) >= max(norms) * (1 - 1e-5), f"the processes' gradients differ: {remedy}")
        self.interrupted = int(max(signals))
        self.progress.seconds = clocks[0]
        self.progress.step += 1
        self.progress.bad_steps = 0 if is_finite else self.progress.bad_steps + 1
        problem = f"the gradient was not finite for {MAX_BAD_STEPS} steps in a row: lower --learning_rate"
        require(self.progress.bad_steps < MAX_BAD_STEPS, problem)

        # fp16's loss scaler skips an overflowing step by itself, and must see it to lower the scale.
        if is_finite or self.accelerator.scaler:
            return True
        warn_in_main_process(f"step {self.step} is skipped: its gradient is not finite")
        return False


def usable_cores() -> list[int]:
    """The numbers of the cores that this process may run on. Only Linux tells."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _available_seconds() -> float:
    """The processor time that this process has had or could have had: its own, and its cores' idle time."""
    times = psutil.cpu_times(percpu=True)
    return time.process_time() + sum(times[core].idle for core in usable_cores() if core < len(times))


class LoadMonitor:
    """Measures in the background how many of `threads` cores other programs leave free.

    OpenMP's threads spin while they wait, which on a busy machine takes the time of the thread that they wait for.
    GNU OpenMP spins only briefly when it has more threads than cores, so a second team sleeps while cores are taken.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.free_cores = threads
        self._release_team: threading.Event | None = None
        self._stopped = threading.Event()
        if threads > 1:
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
            atexit.register(self.stop)  # a thread that is inside torch as Python exits would abort the process

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            started = time.monotonic()
            before = _available_seconds()
            if self._stopped.wait(0.5):
                return
            self.update((_available_seconds() - before) / (time.monotonic() - started))

    def update(self, available_cores: float) -> None:
        self.free_cores = max(1, min(self.threads, int(available_cores + 0.4)))  # 0.4 of a core goes unnoticed
        is_busy = self.free_cores < self.threads and sys.platform == "linux"  # elsewhere torch has another OpenMP
        if is_busy and not self._release_team:
            self._release_team = threading.Event()
            ready = threading.Event()
            threading.Thread(target=self._keep_team, args=(ready, self._release_team), daemon=True).start()
            ready.wait()
        elif self._release_team and not is_busy:
            self._release_team.set()
            self._release_team = None

    @staticmethod
    def _keep_team(ready: threading.Event, release: threading.Event) -> None:
        torch.ones(2**17)  # large enough to be filled in parallel, by a team that lives as long as this thread
        ready.set()
        release.wait()


load_monitor = functools.cache(LoadMonitor)  # one for the process
