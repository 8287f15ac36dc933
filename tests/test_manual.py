"""The manual's worked example is carried out, and its links and flags must exist."""

import importlib
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, buzz, copy_of_source, hiss, rows, save, save_tiny_base, train
from support import infer as run_infer

import infer
import package
import score
from common import checkpoint
from common.audio import Sound, open_sound, write
from common.flags import parse
from common.run import Run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("pretrained/*/README.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def edited(text, diff):
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


@pytest.mark.slow
def test_the_copied_and_changed_script_trains_resumes_and_scores(tmp_path):
    tree, said = copy_of_source(tmp_path / "tree"), ""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for kind, text in blocks(ROOT / "docs/modify.md"):
        if kind == "python":
            (tree / "gru_masker.py").write_text(text)
        elif kind == "diff":
            (tree / "train_mine.py").write_text(edited((tree / "train_mine.py").read_text(), text))
        else:
            quick = "--num_threads 1 --max_eval_files 1 --report false"
            text = text.replace("train_mine.py --dataset", f"train_mine.py {quick} --dataset")
            result = subprocess.run(["bash", "-ec", text], cwd=tree, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
            said += result.stdout
    run = tree / "runs/gru"
    assert "Resuming runs/gru at step 30" in said
    assert checkpoint.read_config(str(run))["model"] == "GruMasker"
    assert (
        rows(run, "loss")[-1]["step"] == 60 and rows(run, "loss")[-1]["loss"] < 0
    )  # only the new loss can be negative
    assert rows(run, "loss")[-1]["learning_rate"] == pytest.approx(6e-3 / 2) and rows(run, "input_peak")
    assert checkpoint.read_record(run / "best")["by"] == "l1_error"
    assert {path.name for path in run.glob("*.py")} == {"train_mine.py", "gru_masker.py"}
    scores = json.loads((run / "scores.json").read_text())
    assert scores["model"]["si_sdr"] > scores["baseline"]["si_sdr"] + 1


def test_the_examples_of_the_readme_run(tmp_path, monkeypatch):
    """Inference runs as written, but with a stand-in for the singing base. Training has a tiny size and four steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fivefold", package)
    save_tiny_base(tmp_path / "pretrained/svc")
    write([tmp_path / "noisy.m4a"], Sound.of(buzz(150, 2) + 0.1 * hiss(96000), 48000), "m4a")
    save(tmp_path / "call.wav", buzz(150, 2)[::6], 8000)
    save(tmp_path / "vocal.wav", buzz(220, 2), 48000)
    save(tmp_path / "me.wav", buzz(110, 5), 48000)

    _, (_, jobs), (_, program) = blocks(ROOT / "README.md")
    for line in jobs.splitlines():
        _, script, *words = shlex.split(line, comments=True)
        if script == "infer.py":
            run_infer(*words)
        else:
            train(Path(script).stem.removeprefix("train_"), "unused", shlex.join(words))
    exec(program, {})

    for name in ("out/noisy.m4a", "out/call.wav", "out/vocal.wav", "clean.mp3"):
        sound = open_sound(tmp_path / name)
        assert sound.stats.samples / sound.rate == pytest.approx(2, abs=0.05)
    assert [checkpoint.read_config(run)["task"] for run in ("runs/stems", "runs/units")] == ["separate", "vqvae"]


def test_the_calls_of_run_that_the_manual_lists_exist():
    table = (ROOT / "docs/modify.md").read_text().partition("| Call | Does |")[2].partition("\n\n")[0]
    calls = re.findall(r"`(\w+)\((.*?)\)`", table)
    assert len(calls) > 10
    for name, arguments in calls:
        parameters = list(inspect.signature(getattr(Run, name)).parameters)[1:]
        assert len(re.findall(r"[\w=]+", arguments)) <= len(parameters)


@each_page
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"]\((?!http)(.*?)\)", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands():
    lines = (line for page in PAGES for kind, text in blocks(page) if kind == "bash" for line in joined(text))
    training = r"(?:train_|fivefold train )(enhance|separate|bwe|vqvae|svc)(?:\.py)? (-.*)"
    pattern = rf"{training}|(?:python|fivefold) (infer|score)\S* (.*)"
    return [(match[1] or match[3], match[2] or match[4]) for line in lines if (match := re.search(pattern, line))]


def joined(text):
    return text.replace("\\\n", " ").splitlines()


def test_every_command_has_flags_that_its_script_accepts():
    found = commands()
    assert len(found) > 40
    for name, flags in found:
        # Runs and bundles that the reader would have are not here, and the launcher's options are not the script's.
        flags = re.sub(r"--init_from (?!pretrained/)\S+|--multi_gpu|--num_processes \d+|'$", "", flags)
        words = shlex.split(flags, comments=True)
        if name in ("infer", "score"):
            {"infer": infer, "score": score}[name].parse_args(words)
        else:
            parse(name, importlib.import_module(f"train_{name}").PRESETS, None, words)
