"""Interrupted training, in all five scripts. FIVEFOLD_KILLS sets the number of random kills for each."""

import os
import random
import resource
import signal
import subprocess

import pytest
from linear_run import train_linear
from processes import started, wait_until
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
FLAGS = "--max_steps 24 --save_every 2 --eval_every 9 --log_every 3"
ENDLESS = "--max_steps 100000 --save_every 100000 --eval_every 100000 --log_every 1"


def kill_once(task, folder, rng, seconds, in_save):
    """Whether the run was still going. It is killed at a random time, or in the first write after that."""
    with started(f"train_{task}.py", words(task, folder, f"{FLAGS} --report true")) as job:
        job.ranks[0].join(rng.uniform(0, seconds))
        if in_save:
            wait_until(lambda: any(folder.glob("*/.*.part")), job.is_alive)
        job.kill()
        assert job.wait() in ([0], [-signal.SIGKILL]), job.output()
        return job.wait() != [0]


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
        assert_alike(train(task, folder, f"{FLAGS} --report true"), whole)


def test_a_kill_between_the_best_weights_and_their_card_is_mended(tmp_path):
    flags = "--max_steps 4 --save_every 2 --eval_every 4"
    run = train_linear(tmp_path, flags)
    card = (run / "best/README.md").read_text()
    state.checkpoint_path(run, 4).unlink()
    (run / "best/README.md").rename(run / "best/.0123456789abcdef.part")

    train_linear(run, flags)  # step 4 scores the same again, so best/ is not saved anew
    assert {path.name for path in (run / "best").iterdir()} == set(checkpoint.FILES)
    assert (run / "best/README.md").read_text() == card


def has_logged(run):
    log = run / "metrics.jsonl"
    return log.exists() and log.stat().st_size > 0


def assert_saved_its_last_step(run, output, processes):
    step = state.read_newest(run)["progress"]["step"]
    assert f"Processes: {processes}," in output
    assert f"Saved step {step}." in output
    assert step == rows(run)[-1]["step"]


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_exits(tmp_path, number, processes):
    with started("train_enhance.py", words("enhance", tmp_path, ENDLESS), processes) as job:
        wait_until(lambda: has_logged(tmp_path), job.is_alive)
        job.send(number)
        assert job.wait() == [128 + number] * processes, job.output()
        assert_saved_its_last_step(tmp_path, job.output(), processes)


@pytest.mark.slow
def test_a_signal_through_the_launcher_saves_and_exits(tmp_path):
    command = launch_command("train_enhance.py", words("enhance", tmp_path, f"{ENDLESS} --num_workers 1"), processes=2)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=launch_environment(), **options) as process:
        wait_until(lambda: has_logged(tmp_path), lambda: process.poll() is None)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=120)[0]
    assert_saved_its_last_step(tmp_path, output, processes=2)


def test_two_processes_resume_bit_for_bit(tmp_path):
    flags = "--save_every 2 --ema 0.9 --slow_ema 0.5 --slow_ema_every 1 --gradient_accumulation_steps 2"
    run = train_in_two("separate", tmp_path, flags)
    whole = parts(run)
    state.checkpoint_path(run, 4).unlink()
    assert_same(parts(train_in_two("separate", run, flags)), whole)


def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(tmp_path):
    flags = "--save_every 2 --decay_share 0"
    run = train_linear(tmp_path / "run", f"{flags} --max_steps 2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # a write past it fails as one on a full disk does
    resource.setrlimit(resource.RLIMIT_FSIZE, (state.checkpoint_path(run, 2).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"step 4 could not be saved.*Earlier checkpoints are intact"):
            train_linear(run, f"{flags} --max_steps 6")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((run / "checkpoints").iterdir()) == [state.checkpoint_path(run, 2)]
    resumed, whole = (train_linear(tmp_path / name, f"{flags} --max_steps 6") for name in ("run", "whole"))
    assert_same(parts(resumed), parts(whole))
