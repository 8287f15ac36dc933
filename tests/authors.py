"""Files in the forms in which the papers' authors save their checkpoints, and a way to run a script as a user does."""

import json
import runpy
import shlex
import sys
from fractions import Fraction
from types import ModuleType
from unittest.mock import patch

import safetensors.torch
import torch
from support import COMMON, ROOT, reset_accelerate

from common.run import Run

SOURCES = ["drums", "bass", "other", "vocals"]
HYBRID = "demucs.hdemucs.HDemucs"
TRANSFORMER = "demucs.htdemucs.HTDemucs"


def demucs_safetensors(weights, klass, header=None, **kwargs):
    """The bytes of a file as on the Hub."""

    def encode(fraction):
        return {"_type": "fraction", "numerator": fraction.numerator, "denominator": fraction.denominator}

    metadata = {"klass": klass, "args": "[]", "kwargs": json.dumps({"sources": SOURCES} | kwargs, default=encode)}
    return safetensors.torch.save(weights, metadata | (header or {}))


def save_demucs_pickle(path, weights, klass, **kwargs):
    """An older .th file. It names the authors' class, and one more, from modules that do not exist afterwards."""
    module_name, _, class_name = klass.rpartition(".")
    module = ModuleType(module_name)
    for name in (class_name, "Options"):
        setattr(module, name, type(name, (), {"__module__": module_name}))
    options = module.Options()
    options.epochs = 360
    content = {"klass": getattr(module, class_name), "args": (), "kwargs": {"sources": SOURCES} | kwargs}
    with patch.dict(sys.modules, {"demucs": ModuleType("demucs"), module_name: module}):
        torch.save(content | {"state": weights, "training_args": options}, path)
    return path


def segment(samples):
    return Fraction(samples, 44100)


def run_script(task, folder, flags):
    """Runs a training script's `__main__` block in this process."""
    script = str(ROOT / f"train_{task}.py")
    reset_accelerate()
    words = shlex.split(f"{COMMON} --output_dir {folder} --keep_snapshots 0 {flags}")
    with patch.object(sys, "argv", [script, *words]), patch.object(Run, "show"):
        runpy.run_path(script, run_name="__main__")
    return folder
