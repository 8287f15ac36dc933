"""Programs written for an earlier release must still run. The released trees come from git's history."""

import ast
import importlib.util
import json
import math
import pkgutil
import sys
from pathlib import Path

import numpy as np
import pytest
import released
from support import LAYOUT_OF, ROOT, SCORE_OF, load, preset_words, reset_accelerate, rows, voice_flags

import common.flags
from common import checkpoint
from common.run import Run

TASKS = ["enhance", "separate", "bwe", "vqvae", "svc"]


@pytest.fixture(scope="module", params=released.RELEASES)
def tree(request, tmp_path_factory):
    return released.extract(request.param, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def scripts(tree):
    """The released scripts, as modules under other names. Their imports find today's tree."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        for path in tree.glob("*.py"):
            spec = importlib.util.spec_from_file_location(f"released_{path.stem}", path)
            found[path.stem] = importlib.util.module_from_spec(spec)
            patch.setitem(sys.modules, spec.name, found[path.stem])
            spec.loader.exec_module(found[path.stem])
        yield found


def train(script, preset, folder, *flags):
    """As the script's last line does."""
    words = preset_words(script.TASK, preset, folder, "--max_steps 2") + list(map(str, flags))
    reset_accelerate()
    script.main(script.parse(script.TASK, script.PRESETS, script.__doc__, words))
    steps = rows(folder, "loss")
    assert [row["step"] for row in steps] == [1, 2]
    assert all(math.isfinite(row["loss"]) and row["grad_norm"] > 0 for row in steps)
    assert checkpoint.read_config(str(folder / "best"))["model"] == script.PRESETS[preset].network.__name__
    return folder


def run(script, *words):
    script.main(script.parse_args(list(map(str, words))))


def test_the_released_scripts_import_todays_modules(tree, scripts):
    assert scripts.keys() >= {"infer", "score", *(f"train_{task}" for task in TASKS)}
    for script in scripts.values():
        assert Path(script.__file__).parent == tree
    for task in TASKS:
        assert scripts[f"train_{task}"].Run is Run
        assert scripts[f"train_{task}"].parse is common.flags.parse
    for name in ("infer", "score"):
        assert scripts[name].load_model is checkpoint.load_model
        assert Path(scripts[name].models.__file__).parent == ROOT / "models"
    assert Path(common.__file__).parent == ROOT / "common"
    files = {name: getattr(module, "__file__", None) for name, module in sys.modules.copy().items()}
    from_release = {name for name, file in files.items() if str(file).startswith(str(tree))}
    assert from_release == {script.__name__ for script in scripts.values()}


@pytest.mark.parametrize("preset", ["small", pytest.param("paper", marks=pytest.mark.slow)])
@pytest.mark.parametrize("task", TASKS)
def test_the_released_scripts_train_infer_and_score(scripts, short_sets, tmp_path, task, preset):
    dataset = short_sets / LAYOUT_OF[task]
    folder = train(scripts[f"train_{task}"], preset, tmp_path / "run", "--dataset", dataset)

    run(scripts["infer"], folder, short_sets / "input.wav", "--output_dir", tmp_path / "out", *voice_flags(task))
    outputs = sorted((tmp_path / "out").rglob("*.wav"))
    assert [path.stem for path in outputs] == (["drums", "vocals"] if task == "separate" else ["input"])
    for path in outputs:
        samples, rate = load(path)
        assert samples.shape[1] / rate == pytest.approx(0.25, abs=0.001)
        assert np.isfinite(samples).all()
        assert samples.std() > 0

    flags = ["--recogniser", "none", "--speakers", "alto"] if task in ("vqvae", "svc") else []
    run(scripts["score"], folder, "--dataset", dataset, "--json", tmp_path / "scores.json", *flags)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert math.isfinite(scores["model"][SCORE_OF[task]])
    assert {file.get("error") for file in scores["files"]} == {None}
    assert {file["trained_on"] for file in scores["files"]} == {True}


def test_the_released_script_mixes_speech_with_noise(scripts, short_sets, tmp_path):
    flags = ["--dataset", short_sets / "speech", "--noise_dataset", short_sets / "noise", "--batch_size", 8]
    folder = train(scripts["train_enhance"], "small", tmp_path, *flags)
    assert len(checkpoint.trained_on(str(folder))) == 2  # the two speakers' files
    assert math.isfinite(rows(folder, "valid/si_sdr")[-1]["valid/si_sdr"])


def names_used(path, packages):
    """The dotted names that a program imports from these packages, and the attributes that it reads from them."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            names.add(f"{imported[node.value.id]}.{node.attr}")
    return {name for name in names if name.split(".")[0] in packages}


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_the_imports_of_the_released_programs_resolve(tree):
    """They need real recordings or minutes of timing, so they are read and not run."""
    programs = [*tree.glob("docs/*.py"), *tree.glob("benchmarks/*.py")]
    names = {name for path in programs for name in names_used(path, {"common", "models", "infer", "score"})}
    assert {"common.run.Run", "models.networks", "infer.make_job"} <= names
    assert [name for name in sorted(names) if not resolves(name)] == []


@pytest.mark.slow
def test_every_released_name_member_parameter_and_flag_still_exists(tree):
    listing = released.offered(tree, released.modules_of(tree))
    assert {"resume", "step", "folder"} <= listing["common.run"]["names"]["Run"]["members"].keys()
    assert {"--max_steps", "--max-steps", "--fine_depth"} <= set(listing["train_bwe"]["flags"]["--preset paper --help"])
    assert {"checkpoint", "--two_stems"} <= set(listing["infer"]["flags"]["--help"])
    assert "--museval" in listing["score"]["flags"]["--help"]
    assert "--cases" in listing["benchmarks.__main__"]["flags"]["--help"]

    deleted = ["common.audio.promised_seconds", "common.audio.require_whole_wav", "common.cache.table_of"]
    problems = sorted(set(released.missing(listing, ROOT)) - {f"{name} is gone" for name in deleted})
    assert not problems, "Released programs may use these:\n" + "\n".join(problems)


BEFORE = """
from argparse import ArgumentParser as Parser
from dataclasses import dataclass
from math import pi

LIMIT, SPARE = 1, 2

def moved(a, b=1): ...
def renamed(a, b): ...
def reordered(a, b): ...
def stricter(a, b=1): ...
def longer(a): ...

@dataclass
class Config:
    width: int
    depth: int = 1

class Network:
    def __init__(self):
        self.inherited, self.computed, self.dropped = 1, 2, 3
    def forward(self, x): ...
    def infer(self, x): ...

if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--kept")
    parser.add_argument("--dropped")
    parser.parse_args()
"""
AFTER = """
from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass

LIMIT = 1

def new_home(a, b=1, c=2): ...
def renamed(a, c=1): ...
def reordered(b, a): ...
def stricter(a, b): ...
def longer(a, b): ...

def __getattr__(name):
    if name == "moved":
        return new_home
    raise AttributeError(name)

@dataclass
class Config:
    width: int

class Base:
    def __init__(self):
        self.inherited = 1

class Network(Base):
    @property
    def computed(self): ...
    def forward(self, wave): ...

if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("--kept", help=SUPPRESS)
    parser.parse_args()
"""


def write_tree(folder, **sources):
    folder.mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return folder


def test_the_check_reports_each_kind_of_break_and_no_harmless_change(tmp_path):
    before = write_tree(tmp_path / "before", tool=BEFORE, deleted="")
    after = write_tree(tmp_path / "after", tool=AFTER)
    assert set(released.missing(released.offered(before, ["tool", "deleted"]), after)) == {
        "deleted cannot be imported: No module named 'deleted'",
        "tool.SPARE is gone",
        "tool.renamed() lost the parameter b",
        "tool.reordered() no longer takes a in position 1",
        "tool.stricter() lost the default of b",
        "tool.longer() has the new parameter b without a default",
        "tool.Config() lost the parameter depth",
        "tool.Config.depth is gone",
        "tool.Network.dropped is gone",
        "tool.Network.forward() lost the parameter x",
        "tool.Network.forward() has the new parameter wave without a default",
        "tool.Network.infer is gone",
        "tool --help lacks --dropped",
    }


def test_the_check_reports_a_name_that_exists_only_after_another_import(tmp_path):
    before = write_tree(tmp_path / "before", first="", second="OLD = 1")
    after = write_tree(tmp_path / "after", first="import second; second.OLD = 1", second="")
    problems = released.missing(released.offered(before, ["first", "second"]), after)
    assert problems == ["second.OLD is gone, when the script is imported first"]


def test_the_released_helpers_for_one_example_serve_copied_scripts():
    from common.bandwidth import low_pass
    from common.mixing import colour, respeed, unit

    rng, hertz = np.random.default_rng(0), np.fft.rfftfreq(4000, 1 / 16000)
    spectrum = unit(respeed(rng.standard_normal(4400), 4000) * colour(4000, 16000, rng, 3, (-1, 1)))
    assert np.square(np.fft.irfft(spectrum, norm="forward")).mean() == pytest.approx(1, abs=0.01)
    passed = low_pass(spectrum, hertz, 4000, rng)
    np.testing.assert_allclose(passed[hertz < 3400], spectrum[hertz < 3400], atol=1e-6)
    assert np.abs(passed[hertz > 4600]).max() < 1e-6
