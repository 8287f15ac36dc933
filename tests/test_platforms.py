"""What Apple's MPS and Windows lack, imitated on this platform."""

import sys

import pytest
import torch
from support import train
from torch.utils._python_dispatch import TorchDispatchMode

from common import checkpoint, metrics


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.gather and args[0].is_complex():
            pytest.fail("MPS cannot gather complex tensors")
        return function(*args, **(kwargs or {}))


def test_extension_trains_and_validates_without_a_complex_gather(short_sets, tmp_path):
    with LikeMps():
        train("bwe", tmp_path, f"--dataset {short_sets / 'speech'} --max_steps 1")
    assert checkpoint.read_record(tmp_path / "best")["step"] == 1


def test_enhancement_trains_without_pesq(short_sets, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pesq", None)
    monkeypatch.setattr(metrics, "_pesq_library", metrics._pesq_library.__wrapped__)
    train("enhance", tmp_path, f"--dataset {short_sets / 'pairs'} --max_steps 1")
    assert checkpoint.read_record(tmp_path / "best")["by"] == "loss"
    assert "pip install pesq" in capsys.readouterr().err
