"""Building a network from settings that may ask for anything."""

import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from support import ROOT, arguments
from torch.utils._python_dispatch import TorchDispatchMode

from common import checkpoint, gan
from common.errors import UserError
from tasks.loading import load_checkpoint


class MemoryCap(TorchDispatchMode):
    """Fails the test before new tensors have taken 200 MB."""

    remaining = 50_000_000

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "device" in kwargs and str(kwargs["device"]) != "meta":
            self.remaining -= function(*args, **(kwargs | {"device": "meta"})).numel()
            if self.remaining < 0:
                pytest.fail("the memory was allocated")
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("enhance", "--width 4096 --depth 128"),
        ("bwe", "--width 4096 --depth 128"),
        ("bwe", "--preset paper --width 256 --depth 64"),
        ("separate", "--preset htdemucs --width 256 --transformer_width 4096 --depth 64"),
    ],
)
def test_sizes_that_are_too_large_together_are_refused_before_allocating(task, flags, tmp_path):
    with MemoryCap(), pytest.raises(UserError, match="need over 2,000,000,000 parameters"):
        arguments(task, tmp_path, flags)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("source_filter", {"kept_frames": 100_000, "content_width": 8192, "singers": ["a", "b"]}),
        ("band_split", {"sample_rate": 192_000, "frame_ms": 400, "bands": 32, "points": 1024}),
    ],
)
def test_a_small_config_that_asks_for_a_huge_buffer_is_refused_before_allocating(name, settings, tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name) / "config.json"
    config = json.loads(path.read_text())
    config["settings"] |= settings
    path.write_text(json.dumps(config))
    with MemoryCap(), pytest.raises(UserError, match="as large a buffer"):
        load_checkpoint(str(path.parent), "cpu")


def test_a_huge_discriminator_is_refused(tmp_path):
    with pytest.raises(UserError, match="up to 512"):
        arguments("bwe", tmp_path, "--wave_critic 1 --critic_width 4096")


def test_the_limit_leaves_other_threads_alone():
    built = []

    class Patient(torch.nn.Linear):
        def __init__(self, config):
            super().__init__(2, 2)
            other = threading.Thread(target=lambda: built.append(torch.nn.Linear(400, 400)))
            other.start()
            other.join()

    checkpoint.build(Patient, None, most=10)
    assert [layer.weight.device.type for layer in built] == ["cpu"]


def test_the_dry_run_leaves_a_seeds_weights_as_they_were(tmp_path):
    args = arguments("enhance", tmp_path)
    config = replace(args.model, width=256)  # some tensors are large enough for the meta device
    torch.manual_seed(1)
    expected = args.network(config).state_dict()
    torch.manual_seed(1)
    torch.testing.assert_close(checkpoint.build(args.network, config).state_dict(), expected, rtol=0, atol=0)


def test_a_constructor_may_read_a_large_tensors_values():
    class Reading(torch.nn.Linear):
        def __init__(self, config):
            super().__init__(400, 400)
            self.peak = self.weight.abs().max().item()

    assert 0 < checkpoint.build(Reading, None).peak <= 0.05


def test_a_parameter_that_was_frozen_stays_so_after_the_generators_pass():
    layer = torch.nn.Linear(2, 2)
    layer.bias.requires_grad_(False)
    with gan.frozen(layer):
        assert not layer.weight.requires_grad
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)
