"""Training on a CPU whose cores other programs use too.

OpenMP's threads spin for milliseconds while they wait for each other. That is fastest on an idle machine. On a busy
one, they spin away the time of the very thread that they are waiting for.
"""

import atexit
import functools
import os
import sys
import threading
import time

import psutil
import torch

_INTERVAL_SECONDS = 0.5  # between two measurements of the load
_TOLERANCE = 0.4  # the share of one core that other programs may take without being noticed


def usable_cores() -> list[int]:
    """The numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # Linux only
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _available_seconds() -> float:
    """The processor time that this process has had or could have had: its own, and its cores' idle time."""
    times = psutil.cpu_times(percpu=True)
    return time.process_time() + sum(times[core].idle for core in usable_cores() if core < len(times))


class SpinLimit:
    """Cuts OpenMP's spinning short while it is on. The results stay the same, bit for bit.

    GNU OpenMP reads GOMP_SPINCOUNT only as torch is imported. But it also spins only briefly whenever it has more
    threads than there are cores, so this keeps a second team of threads asleep.
    """

    def __init__(self) -> None:
        self.release: threading.Event | None = None

    def switch(self, on: bool) -> None:
        if on and not self.release:
            self.release = threading.Event()
            ready = threading.Event()
            threading.Thread(target=self._keep_team, args=(ready, self.release), daemon=True).start()
            ready.wait()
        elif self.release and not on:
            self.release.set()
            self.release = None

    @staticmethod
    def _keep_team(ready: threading.Event, release: threading.Event) -> None:
        torch.ones(2**17)  # large enough to be filled in parallel, by a team that lives as long as this thread
        ready.set()
        release.wait()


class LoadMonitor:
    """Measures in the background how many of `threads` cores other programs leave free, and limits spinning to suit."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.free_cores = threads
        self.spin_limit = SpinLimit()
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=self._watch, daemon=True)

    def update(self, available_cores: float) -> None:
        self.free_cores = max(1, min(self.threads, int(available_cores + _TOLERANCE)))
        if sys.platform == "linux":  # torch uses other OpenMP libraries elsewhere
            self.spin_limit.switch(on=self.free_cores < self.threads)

    def stop(self) -> None:
        self.stopped.set()
        self.thread.join()

    def _watch(self) -> None:
        while True:
            started = time.monotonic()
            before = _available_seconds()
            if self.stopped.wait(_INTERVAL_SECONDS):
                return
            self.update((_available_seconds() - before) / (time.monotonic() - started))


@functools.cache
def load_monitor(threads: int) -> LoadMonitor:
    """The process's monitor for this many threads, which starts at the first call."""
    monitor = LoadMonitor(threads)
    if threads > 1:
        monitor.thread.start()
        atexit.register(monitor.stop)  # a thread that is inside torch as Python exits would abort the process
    return monitor
