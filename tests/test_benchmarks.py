"""What the benchmark counts and prints. Nothing here depends on how fast the machine is."""

import json
import subprocess
import sys

import pytest
import torch
from support import ROOT, arguments
from torch import nn

from benchmarks import __main__ as benchmark
from benchmarks import clocks, scripts
from common.errors import UserError


@pytest.mark.parametrize(
    ("layer", "shape", "products"),
    [
        (nn.Linear(5, 7), (3, 5), 3 * 5 * 7),
        (nn.Conv1d(8, 8, 3, padding=1, groups=8), (2, 8, 10), 2 * 10 * 8 * 3),
        (nn.ConvTranspose2d(4, 6, 4, 2), (2, 4, 3, 5), 2 * 15 * 4 * 6 * 16),
    ],
)
def test_a_step_counts_as_three_passes(layer, shape, products):
    with clocks.counting() as counter:
        layer(torch.randn(shape, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * products


def test_fused_kernels_are_counted_too():
    x = torch.randn(2, 3, 10, 4)
    with clocks.counting() as attention:
        nn.functional.scaled_dot_product_attention(x, x, x)
    with clocks.counting() as lstm:
        nn.LSTM(4, 6)(x[0])
    assert attention.get_total_flops() == 2 * (2 * 3) * 2 * 10 * 10 * 4
    assert lstm.get_total_flops() == 2 * (3 * 10) * 4 * 6 * (4 + 6)


def test_only_decoded_audio_counts_as_trained(tmp_path):
    assert scripts.example_seconds(arguments("vqvae", tmp_path, "--preset paper")) == 0.16
    assert scripts.example_seconds(arguments("vqvae", tmp_path, "--preset paper --decoded_frames 2")) == 0.02


def test_a_peer_that_is_not_installed_is_left_out(capsys, monkeypatch):
    def absent(*_):
        raise ModuleNotFoundError("No module named 'demucs'")

    monkeypatch.setattr(benchmark, "apart", absent)
    assert not benchmark.rivals("separate/paper", {}, benchmark.Args())
    assert "benchmarks/requirements.txt" in capsys.readouterr().err


def test_the_figures_replace_no_other_file(tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(UserError, match="would be replaced"):
        benchmark.main(benchmark.Args(json=tmp_path / "mine.json"))


@pytest.mark.slow
def test_the_command_drives_the_script_with_its_flags(tmp_path):
    flags = (
        "--flags=--width 8 --depth 1 --batch_size 3 --segment_seconds 0.32 --phase_iterations 0 --mixed_precision no"
    )
    words = ["--cases", "bwe/small", flags, "--seconds", "0.01", "--json", tmp_path / "speed.json"]
    result = subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| bwe/small | fp32 | 3 x 0.32 s |" in result.stdout
    found = json.loads((tmp_path / "speed.json").read_text())["cases"]["bwe/small"]
    assert found["trained"] == pytest.approx(0.96 / found["step_seconds"]) and found["steps"] >= 3
    assert 0 < found["waiting"] < 1 and found["inferred"] > 0 and 0.1 < found["peak_gib"] < 4
    # In each of 3 x 31 frames: one product that pools 1,025 bins into 96 points, and two that spread them and go back.
    assert 1 < found["step_gflop"] * 1e9 / (3 * 2 * 93 * 1025 * 96) < 1.5
