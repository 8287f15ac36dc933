"""Runs scripts in processes of their own, forked from a server that has already imported the libraries.

A new interpreter spends far longer on its imports than a tiny run spends on training.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 400
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(path.stem for path in ROOT.glob("train_*.py")),
        "datasets",
        "matplotlib.figure",
        "pytest",
        "scipy.signal",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "transformers.models.wav2vec2.modeling_wav2vec2",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(processes):
    """The variables that a launcher sets for each process on one machine."""
    if processes == 1:
        return [{}]
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def run_as_main(script, flags, environment, log):
    os.setsid()  # so that a signal to the group also reaches the data loader's workers, as Ctrl-C does
    multiprocessing.set_start_method(None, force=True)  # those workers start as in any other program
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")


class Job:
    """The processes of one script, one for each rank."""

    def __init__(self, log):
        self.log = log
        self.ranks = []

    def is_alive(self):
        return all(rank.is_alive() for rank in self.ranks)

    def send(self, number):
        for rank in self.ranks:
            if rank.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(rank.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        for rank in self.ranks:
            rank.kill()  # in case it has no group yet
            rank.join()

    def wait(self):
        """The exit codes. After a crash the other ranks would wait for ever, so they are killed."""
        while running := [rank.sentinel for rank in self.ranks if rank.is_alive()]:
            crashed = any(rank.exitcode == 1 for rank in self.ranks)
            if crashed or not multiprocessing.connection.wait(running, TIMEOUT_SECONDS):
                self.kill()
        return [rank.exitcode for rank in self.ranks]

    def output(self):
        return self.log.read_text()


@contextmanager
def started(script, flags, processes=1):
    """Starts a script, and leaves none of its processes behind."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder) / "output.txt")
        job.log.touch()
        try:
            for variables in rank_environments(processes):
                rank = FORKS.Process(target=run_as_main, args=(str(script), flags, os.environ | variables, job.log))
                rank.start()
                job.ranks.append(rank)
            yield job
        finally:
            job.kill()


def run_forked(script, flags, processes=1):
    """Runs a script to its end, checks that so many connected processes really ran, and returns their output."""
    with started(script, flags, processes) as job:
        assert job.wait() == [0] * processes, job.output()
        assert job.output().count(f"Processes: {processes},") == 1
        return job.output()


def wait_until(condition, is_alive):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while is_alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
