"""Several processes. Two nodes are two launchers that meet on loopback."""

import shlex
import subprocess
from contextlib import ExitStack

import pytest
import torch
from support import (
    COMMON,
    ROOT,
    TINY_PAPER,
    assert_same,
    hiss,
    launch,
    launch_command,
    launch_environment,
    rendezvous,
    save,
    words,
)

from common.run import state

WATCHED = """
import os
import torch
import train_enhance
from common import cache, flags

rank, decode, steps = int(os.environ["RANK"]), cache.rows, []
args = flags.parse("enhance", train_enhance.PRESETS, None)
loss = args.objective


def rows(recording, *shape):
    print("decoding", recording.label)
    return decode(recording, *shape)


def spoiled(model, network, batch):
    steps.append(network)
    return loss(model, network, batch) * (torch.nan if rank == 1 and len(steps) == 2 else 1)


cache.rows, args.objective = rows, spoiled
train_enhance.main(args)
torch.save(steps[0].state_dict(), args.output_dir.parent / f"rank_{rank}.pt")
"""


def test_two_nodes_build_one_cache_and_skip_one_nodes_bad_step_together(tmp_path):
    (tmp_path / "watched.py").write_text(WATCHED)
    files = [save(tmp_path / "set" / f"{index}.wav", hiss(16000, seed=index)) for index in range(20)]
    flags = words("enhance", tmp_path / "run", f"--dataset {tmp_path / 'set'} --noise_dataset {tmp_path / 'set'}")
    options = [*rendezvous(), "--num_machines", "2", "--machine_rank"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        nodes = []
        for rank in "01":
            command = launch_command(tmp_path / "watched.py", flags, 2, [*options, rank])
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=launch_environment(), **pipes)))
            stack.callback(nodes[-1].terminate)
        said = "".join(node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], said
    assert said.count("Processes: 2,") == 2  # once on each node
    assert said.count("step 2 is skipped") == 1
    assert [said.count(f"decoding {file}") for file in files] == [1] * len(files)
    assert_same(*(torch.load(tmp_path / f"rank_{rank}.pt") for rank in "01"))
    assert state.read_newest(tmp_path / "run")["progress"]["samples"] == 4 * 2 * 2


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("enhance", TINY_PAPER["enhance"]),
        ("separate", "--width 4 --segment_seconds 0.3 --valid_seconds 0.3 --ema --slow_ema --svd_min_mb 0.01"),
        ("svc", TINY_PAPER["svc"]),
    ],
    ids=["enhance", "separate", "svc"],
)
def test_paper_takes_a_second_step_in_two_processes(tmp_path, task, flags):
    """A parameter that gets no gradient stops the second step. The other two tasks' own tests take as many."""
    flags = f"{COMMON} --preset paper --max_steps 2 --batch_size 1 --max_eval_files 1 {flags}"
    launch(f"train_{task}.py", [*shlex.split(flags), "--output_dir", str(tmp_path)], processes=2)
    assert state.read_newest(tmp_path)["progress"]["samples"] == 2 * 2
