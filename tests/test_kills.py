"""Interrupted training, in all five scripts. FIVEFOLD_KILLS sets the number of random kills for each."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import time

import pytest
from support import (
    ROOT,
    TINY,
    assert_same,
    launch_command,
    launch_environment,
    parts,
    rows,
    train,
    train_in_two,
    weights,
    words,
)

from common import checkpoint
from common.errors import UserError
from common.run import state

KILLS = int(os.environ.get("FIVEFOLD_KILLS", 2))
FLAGS = "--max_steps 24 --save_every 2 --eval_every 9 --log_every 3 --max_eval_files 1"
FORKS = multiprocessing.get_context("forkserver")  # which imports once for all runs
FORKS.set_forkserver_preload(
    [*(f"train_{task}" for task in TINY), "torch._dynamo", "transformers.models.wav2vec2.modeling_wav2vec2"]
)


def wait_until(condition, alive):
    deadline = time.monotonic() + 300
    while alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_once(task, folder, rng, seconds, in_save):
    """Whether the run was still going. It is killed at a random time, or in the first write after that."""
    process = FORKS.Process(target=train, args=(task, folder, FLAGS))
    process.start()
    process.join(rng.uniform(0, seconds))
    if in_save:
        wait_until(lambda: any(folder.glob("*/.*.part")), process.is_alive)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def assert_alike(resumed, whole):
    assert_same(parts(resumed), parts(whole))
    for which in ("best", "last"):
        assert_same(weights(resumed, which), weights(whole, which))
        assert {path.name for path in (resumed / which).iterdir()} == set(checkpoint.FILES)
    assert [row["step"] for row in rows(resumed)] == [row["step"] for row in rows(whole)]
    assert (resumed / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("task", TINY)
def test_random_kills_lose_nothing(task, tmp_path):
    whole, rng, kills = train(task, tmp_path / "whole", FLAGS), random.Random(task), 0
    seconds = 2 + rows(whole, "seconds")[-1]["seconds"]
    while kills < KILLS:
        folder = tmp_path / f"from_{kills}_{rng.random()}"
        for _ in range(2):  # the second lands in a resumed run
            kills += kill_once(task, folder, rng, seconds, in_save=kills % 2)
        assert_alike(train(task, folder, FLAGS), whole)


@pytest.mark.parametrize(
    ("number", "processes", "workers"), [(signal.SIGINT, 1, 0), (signal.SIGINT, 2, 1), (signal.SIGTERM, 2, 0)]
)
def test_a_signal_through_the_launcher_saves_and_exits(tmp_path, number, processes, workers):
    flags = f"--max_steps 100000 --save_every 100000 --eval_every 100000 --log_every 1 --num_workers {workers}"
    command = launch_command("train_enhance.py", words("enhance", tmp_path, flags), processes)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=launch_environment(), **options) as process:
        log = tmp_path / "metrics.jsonl"
        wait_until(lambda: log.exists() and log.stat().st_size, lambda: process.poll() is None)
        os.killpg(process.pid, number)
        said = process.communicate(timeout=120)[0]
    step = state.read_newest(tmp_path)["progress"]["step"]
    assert f"Processes: {processes}," in said
    assert f"Saved step {step}." in said
    assert step == rows(tmp_path)[-1]["step"]


def test_two_processes_resume_bit_for_bit(tmp_path):
    flags = "--save_every 2 --ema 0.9 --slow_ema 0.5 --slow_ema_every 1 --gradient_accumulation_steps 2"
    run = train_in_two("separate", tmp_path, flags)
    whole = parts(run)
    state.checkpoint_path(run, 4).unlink()
    assert_same(parts(train_in_two("separate", run, flags)), whole)


def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(tmp_path):
    flags = "--save_every 2 --decay_share 0"
    run = train("enhance", tmp_path / "run", f"{flags} --max_steps 2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # a write past it fails as one on a full disk does
    resource.setrlimit(resource.RLIMIT_FSIZE, (state.checkpoint_path(run, 2).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"step 4 could not be saved.*Earlier checkpoints are intact"):
            train("enhance", run, f"{flags} --max_steps 6")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((run / "checkpoints").iterdir()) == [state.checkpoint_path(run, 2)]
    resumed, whole = (train("enhance", tmp_path / name, f"{flags} --max_steps 6") for name in ("run", "whole"))
    assert_same(parts(resumed), parts(whole))
