"""Sharing a CPU with other programs."""

import sys
from types import SimpleNamespace

import pytest
import torch
from linear_run import prediction_error, train_linear
from processes import started, wait_until

from common import launch
from common.run import loop


@pytest.mark.parametrize(("available", "free"), [(3.9, 4), (3.7, 4), (3.5, 3), (2.0, 2), (0.2, 1), (16, 4)])
def test_spinning_is_limited_only_while_other_programs_take_cores(available, free, monkeypatch):
    monitor = loop.LoadMonitor(threads=1)  # which starts no measuring
    monitor.threads = 4
    monkeypatch.setattr(sys, "platform", "linux")
    monitor.update(available)
    assert (monitor.free_cores, bool(monitor._release_team)) == (free, free < 4)
    monitor.update(4)


def test_the_monitor_measures_in_the_background(monkeypatch):
    monkeypatch.setattr(loop, "_available_seconds", lambda: 0.0)  # as if other programs took every core
    monitor = loop.LoadMonitor(threads=4)
    wait_until(lambda: monitor.free_cores < 4, monitor._thread.is_alive)
    monitor.stop()
    assert monitor.free_cores == 1
    monitor.update(4)


TEAMS = """
import time
import psutil, torch
from common.run.loop import LoadMonitor


def wait_for_threads(count):
    while psutil.Process().num_threads() != count:
        time.sleep(0.01)


torch.set_num_threads(2)
x = torch.randn(2**20)
expected = x.sum()
before = psutil.Process().num_threads()
monitor = LoadMonitor(threads=1)
monitor.threads = 2
monitor.update(available_cores=1)
wait_for_threads(before + 2)  # the thread that keeps the team, and the team's other member
assert x.sum() == expected
monitor.update(available_cores=2)
wait_for_threads(before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_the_spin_limit_keeps_a_second_team_of_threads_only_while_it_is_on(tmp_path):
    (tmp_path / "teams.py").write_text(TEAMS)
    with started(tmp_path / "teams.py", []) as job:
        assert job.wait() == [0], job.output()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--max_minutes 60", [4, 2, 2, 4]), ("", [4] * 4), ("--max_minutes 60 --num_threads 3", [3] * 4)],
)
def test_only_a_run_against_the_clock_changes_its_thread_count(tmp_path, monkeypatch, flags, expected):
    monitor = SimpleNamespace(free_cores=4, threads=4)
    threads = []
    seen = []
    watched = []

    def loss(model, wave):
        seen.append(threads[-1])
        monitor.free_cores = 2 if len(seen) < 3 else 4
        return prediction_error(model, wave)

    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(launch, "usable_cores", lambda: range(4))
    monkeypatch.setattr(launch, "load_monitor", watched.append)
    monkeypatch.setattr(loop, "load_monitor", lambda _: monitor)
    monkeypatch.setattr("linear_run.COMMON", "--max_steps 4 --mixed_precision no --report false")
    train_linear(tmp_path, flags, loss)
    assert (seen, watched) == (expected, expected[:1])
