"""The check before training, which tells the author of a new network what it lacks."""

import importlib
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ROOT, words

from common.errors import UserError
from models.bandsplit import BandSplit
from tasks import parse

OWN_EXTENDER = """
import dataclasses, torch

@dataclasses.dataclass
class MineConfig:
    sample_rate: int = 48000
    {setting}

class Mine(torch.nn.Module):
    hop = 256
    chunk_seconds = 4.0

    def __init__(self, config: MineConfig):
        super().__init__()
        self.config = config

    def infer(self, wave, keep):
        return {output}

PRESETS["mine"] = dataclasses.replace(PRESETS["small"], network=Mine, model=MineConfig())

if __name__ =="""


@pytest.mark.parametrize(
    ("setting", "output", "message"),
    [
        ("", "wave", "lacks config.input_rate, which this task needs"),
        ("input_rate: int = 0", "wave.view(-1, self.hop)", r"must take any length .* raised at .*train_mine.py:\d+"),
        ("input_rate: int = 0", "wave[..., :1024]", r"must take any length .* gave the shape \(1, 1, 1024\)"),
    ],
)
def test_a_copied_script_gets_the_contracts_message(setting, output, message, tmp_path, monkeypatch):
    script = tmp_path / "train_mine.py"
    network = OWN_EXTENDER.format(setting=setting, output=output)
    script.write_text((ROOT / "train_bwe.py").read_text().replace("\nif __name__ ==", network))
    monkeypatch.setattr(sys, "argv", ["", "--preset", "mine", "--dataset", "demo", "--output_dir", f"{tmp_path}/run"])
    with pytest.raises(SystemExit, match=f"^error: Mine {message}.*tasks.bwe.inference.BandwidthExtender$"):
        runpy.run_path(str(script), run_name="__main__")
    assert not (tmp_path / "run").exists()


def parse_with(task, network=None):
    preset = importlib.import_module(f"train_{task}").PRESETS["small"]
    return parse(task, {"small": replace(preset, network=network or preset.network)}, None, words(task, "run", ""))


@pytest.mark.parametrize(
    ("task", "member"),
    [("enhance", "chunk_seconds"), ("separate", "audio_channels"), ("vqvae", "codes"), ("svc", "infer")],
)
def test_a_missing_member_is_named(task, member):
    args = parse_with(task)

    class Mine(args.network):
        def __getattribute__(self, name):
            if name == member and "built" in vars(self):
                raise AttributeError(name)
            return super().__getattribute__(name)

        def __init__(self, config: type(args.model)):
            super().__init__(config)
            self.built = True

    with pytest.raises(UserError, match=f"^Mine lacks {member}, which"):
        parse_with(task, Mine)


def test_a_network_whose_checkpoints_could_not_be_loaded_is_refused():
    class Mine(BandSplit):
        def __init__(self, config):
            super().__init__(config)

    with pytest.raises(UserError, match="must take `config`, annotated"):
        parse_with("separate", Mine)


def test_the_trial_leaves_the_random_numbers_to_the_real_network():
    before = torch.get_rng_state()
    parse_with("separate")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_a_training_script_loads_no_other_task():
    """One interpreter serves all five, since it spends most of its time importing torch."""
    program = """
import importlib, sys
from tasks.registry import TASKS
for task in TASKS:
    for name in [name for name in sys.modules if name.startswith("tasks")]:
        del sys.modules[name]
    importlib.import_module(f"train_{task}")
    print(*[other for other in TASKS if f"tasks.{other}" in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["enhance", "separate", "bwe", "vqvae", "svc"]
