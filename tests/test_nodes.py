"""Several processes. Two nodes are two launchers that meet on loopback."""

import subprocess
from contextlib import ExitStack

import pytest
import torch
from processes import run_forked
from support import (
    LAYOUT_OF,
    ROOT,
    assert_same,
    hiss,
    launch_command,
    launch_environment,
    preset_words,
    rendezvous,
    save,
    weights,
    words,
)

from common.run import state

WATCHED = """
import os
import torch
import train_enhance
from common import flags
from common.data import cache

rank, decode, steps = int(os.environ["RANK"]), cache.decoded_rows, []
args = flags.parse("enhance", train_enhance.PRESETS, None)
loss = args.objective


def rows(recording, *shape):
    print("decoding", recording.label)
    return decode(recording, *shape)


def spoiled(model, network, batch):
    steps.append(network)
    return loss(model, network, batch) * (torch.nan if rank == 1 and len(steps) == 2 else 1)


cache.decoded_rows, args.objective = rows, spoiled
train_enhance.main(args)
torch.save(steps[0].state_dict(), args.output_dir.parent / f"rank_{rank}.pt")
"""


@pytest.mark.slow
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


SAVING_EACH_RANK = """
import os, runpy, torch
from common.run import Run

finish = Run.finish


def save_and_finish(run):
    networks = {{name: part.state_dict() for name, part in run.parts.items() if isinstance(part, torch.nn.Module)}}
    torch.save(networks, run.folder / f"rank_{{os.environ['RANK']}}.pt")
    finish(run)


Run.finish = save_and_finish
runpy.run_path("train_{task}.py", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("task", ["enhance", "separate", "svc"])
def test_paper_takes_two_steps_to_the_same_weights_in_two_processes(short_sets, tmp_path, task):
    """A parameter that gets no gradient stops the second step. The other two tasks' own tests take as many."""
    (tmp_path / "saving.py").write_text(SAVING_EACH_RANK.format(task=task))
    run = tmp_path / "run"
    flags = f"--dataset {short_sets / LAYOUT_OF[task]} --max_steps 2 --batch_size 1 --report true"
    if task == "separate":
        flags += " --ema --slow_ema"
    run_forked(tmp_path / "saving.py", preset_words(task, "paper", run, flags), processes=2)
    assert state.read_newest(run)["progress"]["samples"] == 2 * 2
    first, second = (torch.load(run / f"rank_{rank}.pt") for rank in (0, 1))
    assert_same(first, second)
    assert_same(first["model"], weights(run))
    assert (run / "report.html").exists()
