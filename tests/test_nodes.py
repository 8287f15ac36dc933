"""Several processes. Two nodes are two launchers that meet on loopback."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest
import torch
from linear_run import train_linear
from processes import run_forked, started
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

from common.checkpoint import without_time_order
from common.run import state

WATCHED = """
import os
import torch
import train_enhance
from common import flags
from common.data import cache

rank, decode, steps = int(os.environ["RANK"]), cache._decode, []
args = flags.parse("enhance", train_enhance.PRESETS, None)
loss = args.objective


def rows(rate, channels, recording):
    print("decoding", recording.label)
    return decode(rate, channels, recording)


def spoiled(model, batch, args):
    steps.append(model)
    factor = torch.nan if rank == 1 and len(steps) == 2 else 1
    return {name: value * factor for name, value in loss(model, batch, args).items()}


cache._decode, args.objective = rows, spoiled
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


def run_linear_in_two(tmp_path, code):
    """Runs `code` in two processes, with `rank` set. Returns their exit codes and their output."""
    header = "import os\nimport linear_run\nrank = int(os.environ['RANK'])\n"
    (tmp_path / "script.py").write_text(header + code)
    with started(tmp_path / "script.py", [], processes=2) as job:
        return job.wait(), job.output()


def test_processes_that_find_different_checkpoints_are_refused(tmp_path):
    run = train_linear(tmp_path / "machine_0", "--save_every 2")
    state.checkpoint_path(shutil.copytree(run, tmp_path / "machine_1"), 4).unlink()
    code = f"linear_run.train_linear(f'{tmp_path}/machine_{{rank}}', '--max_steps 6')"
    codes, output = run_linear_in_two(tmp_path, code)
    assert 1 in codes and "would resume at different steps (4, 2)" in output


@pytest.mark.parametrize(
    ("flags", "handlers", "seconds"),
    [("ddp_timeout_minutes=300", "", 18_000), ("", "InitProcessGroupKwargs(timeout=timedelta(hours=9))", 32_400)],
)
def test_the_process_groups_time_out_can_be_raised(tmp_path, flags, handlers, seconds):
    code = f"""
from datetime import timedelta
import torch
from accelerate import InitProcessGroupKwargs
from common import flags, launch

accelerator = launch.start(flags.TrainArgs({flags}), {handlers})
backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
print(f"waits {{backend.options._timeout.total_seconds():.0f}} s")
accelerator.wait_for_everyone()
"""
    codes, output = run_linear_in_two(tmp_path, code)
    assert codes == [0, 0] and output.count(f"waits {seconds} s") == 2, output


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
    assert_same(without_time_order(first["model"]), weights(run))
    assert (run / "report.html").exists()
