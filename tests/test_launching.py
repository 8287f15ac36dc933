"""Launchers and GPUs, imitated on a CPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import check_gpu
import numpy as np
import pytest
import torch
from accelerate.commands import launch as accelerate_launch
from linear_run import train_linear
from support import ROOT, arguments, reset_accelerate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from common import launch
from common.errors import UserError
from package import __main__ as command
from tasks.degrade import effects
from tasks.degrade.chain import Compose


def set_ancestors(monkeypatch, *commands):
    parents = [SimpleNamespace(cmdline=words.copy) for words in commands]
    monkeypatch.setattr("psutil.Process.parents", lambda _: parents)


def test_the_launcher_is_found_behind_the_python_of_a_windows_environment(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    set_ancestors(monkeypatch, ["python.exe", *sys.orig_argv[1:]], ["python.exe", "accelerate.exe", "launch", "x.py"])
    assert launch.launcher_precision() is None


@pytest.mark.parametrize(("parent", "warns"), [("accelerate launch x.py", True), ("srun fivefold train", False)])
def test_a_launcher_that_would_kill_the_last_upload_is_named(parent, warns, hub, tmp_path, monkeypatch, capsys):
    set_ancestors(monkeypatch, parent.split())
    if parent.startswith("accelerate"):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    reset_accelerate()
    launch.start(arguments("bwe", tmp_path, "--push_to_hub"))
    assert ("with `python`" in capsys.readouterr().err) == warns


@pytest.fixture
def environment(monkeypatch):
    """Undoes what `fivefold train` changes in its process."""
    monkeypatch.setattr(command, "ROOT", ROOT)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(accelerate_launch, "simple_launcher", accelerate_launch.simple_launcher)
    return os.environ


@pytest.mark.parametrize("precision", [None, "no", "fp16"])
def test_fivefold_train_leaves_no_launcher_above_one_process(precision, environment, tmp_path, monkeypatch):
    config = tmp_path / "accelerate.yaml"
    config.write_text(f"distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: '{precision}'")
    options = ["--config_file", str(config)] if precision else ["--num_processes", "1"]
    calls = []
    monkeypatch.setattr(os, "execvpe", lambda *call: calls.append(call))
    command.train(["bwe", "--dataset", "demo", *options])
    ((_, words, variables),) = calls
    assert words == [sys.executable, str(ROOT / "train_bwe.py"), "--dataset", "demo"]
    assert variables.get("ACCELERATE_MIXED_PRECISION") == precision


def test_fivefold_train_gives_several_processes_time_to_stop(environment, monkeypatch):
    configs = []
    monkeypatch.setattr("torch.distributed.run.elastic_launch", lambda config, **_: lambda *_: configs.append(config))
    command.train(["bwe", "--multi_gpu", "--num_processes", "2"])
    assert configs[0].shutdown_timeout == 1800


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch can use this machine's GPU")
@pytest.mark.parametrize(
    ("listed", "variables", "is_refused"),
    [
        ("GPU 0: Tesla T4", {}, True),
        ("Failed to initialize NVML: Driver/library version mismatch", {}, True),
        ("No devices found.", {}, False),
        ("GPU 0: Tesla T4", {"CUDA_VISIBLE_DEVICES": "-1"}, False),
        ("GPU 0: Tesla T4", {"ACCELERATE_USE_CPU": "true"}, False),
    ],
)
def test_the_cpu_never_stands_in_for_an_nvidia_gpu_unasked(listed, variables, is_refused, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name, value in {
        "PATH": tmp_path,
        "ACCELERATE_USE_CPU": "false",
        "CUDA_VISIBLE_DEVICES": 0,
        **variables,
    }.items():
        monkeypatch.setenv(name, str(value))
    if is_refused:
        with pytest.raises(UserError, match="cannot use this machine's NVIDIA GPU"):
            train_linear(tmp_path / "run")
    else:
        train_linear(tmp_path / "run", "--max_steps 1")
    assert (tmp_path / "run/best").exists() != is_refused


def test_a_gpus_process_gets_its_share_of_the_cores(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(launch, "PartialState", lambda **_: SimpleNamespace(device=torch.device("cuda")))
    monkeypatch.setattr(launch, "usable_cores", lambda: range(16))
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    args = arguments("bwe", tmp_path)
    args.num_threads = None
    reset_accelerate()
    launch.start(args)
    assert threads == [8]


class NoHostIndices(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put):
            assert {index.device for index in args[1] if index is not None} == {args[0].device}
        return function(*args, **(kwargs or {}))


class Trim(effects.Effect):
    def draw(self, segment, rng):
        return {"gain": 0.5, "host_length": 4}

    def apply(self, degraded, target, params, segment):
        assert params["host_length"].tolist() == [4] * len(degraded)
        return degraded * params["gain"].float()[:, None], target


def test_effects_index_a_devices_tensors_on_that_device():
    compose = Compose(Trim(p=0.5))
    segment = effects.Segment(8, 16000)
    rng = np.random.default_rng(0)
    drawn = default_collate([compose.draw(segment, rng) for _ in range(12)])
    assert 0 < drawn["host_Trim0_is_on"].sum() < 12
    batch = {name: value if name.startswith("host_") else value.to("meta") for name, value in drawn.items()}
    waves = torch.zeros(12, 8, device="meta")
    with NoHostIndices():
        compose.apply(waves, waves, batch, segment)


def test_the_gpu_check_fails_without_a_gpu():
    with pytest.raises(UserError, match="needs a CUDA GPU"):
        check_gpu.main()


def test_the_gpu_check_prints_its_table_though_parts_fail(monkeypatch, capsys):
    def out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    report = """<testsuites>
        <testcase name="test_gradient[bwe-calls-cuda-bf16-]"><skipped/></testcase>
        <testcase name="test_gradient[bwe-calls-cuda-fp16-]"><failure/></testcase>
        <testcase name="test_run[bwe-calls-cuda-fp16-]"><properties><property value="61 dB"/></properties></testcase>
        <testcase name="test_the_examples"><error/></testcase>
    </testsuites>"""
    monkeypatch.setattr(check_gpu, "run_tests", lambda _: (1, report))
    monkeypatch.setattr(check_gpu.benchmark, "apart", out_of_memory)
    with pytest.raises(UserError, match="not every check passed"):
        check_gpu.check("", ["bwe/paper"])
    said = capsys.readouterr().out
    assert "| bwe/calls | skipped |  | FAILED | ok, 61 dB |" in said
    assert "| bwe/paper |  |  |  |  | FAILED: CUDA out of memory |" in said
    assert "| the examples: FAILED |" in said


def test_importing_the_project_turns_off_the_telemetry_of_onnx_runtime():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    program = "import common, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True).strip() == "1"
