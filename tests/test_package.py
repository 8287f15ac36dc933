"""The package as users get it: built, installed into an environment of its own, and used from another folder."""

import html
import importlib.util
import json
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from importlib.metadata import Distribution

import numpy as np
import pytest
import torch
from browser import browsing, durations, needs_page, open_tab, results, serving, upload
from browser import run as press_run
from packaging.requirements import Requirement
from support import ENCODER, ROOT, copy_of_source, hiss, infer, load, rendezvous, rows, save, voice_flags
from test_python_files import write_m4a

from common import checkpoint

FIXTURES = ROOT / "tests/fixtures"
SOURCE = FIXTURES / "input.wav"
pytestmark = pytest.mark.slow
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def run(*words, cwd, status=0):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, timeout=400)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def install(source, folder):
    """Into a new environment that borrows this one's libraries. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--ignore-installed",
        "--no-compile",
        source,
        cwd=folder,
    )
    return packages


def files_in(packages):
    return {str(path.relative_to(packages)): path.read_bytes() for path in packages.glob("fivefold/**/*.*")}


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A user's repository, with the package in its .venv, and a `common`, `models` and `tasks` of its own."""
    folder = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=folder)
    install(next(folder.glob("*.whl")), folder / ".venv")
    for name in ("common", "models", "tasks"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the wrong {name} was imported')")
    commit(folder, "common.py")
    return folder


def commit(folder, what):
    run("git", "init", cwd=folder)
    run("git", "add", what, cwd=folder)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "-m", "All", cwd=folder)


@pytest.fixture(scope="session")
def fivefold(home):
    (path,) = home.glob(".venv/lib/*/site-packages/fivefold/__init__.py")
    spec = importlib.util.spec_from_file_location("fivefold", path)
    sys.modules["fivefold"] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    spec.loader.exec_module(sys.modules["fivefold"])
    yield sys.modules["fivefold"]
    sys.dont_write_bytecode = before


def test_a_wheel_and_a_git_url_install_the_same_and_only_fivefold(home, tmp_path):
    tree = copy_of_source(tmp_path / "tree")
    commit(tree, ".")
    from_git, (from_wheel,) = install(f"git+{tree.as_uri()}", tmp_path / "env"), home.glob(".venv/lib/*/site-packages")
    for packages in (from_git, from_wheel):
        assert {path.name.split("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "fivefold"}
    found = files_in(from_git)
    assert found == {name: content for name, content in files_in(from_wheel).items() if "__pycache__" not in name}
    patterns = ["*.py", "common/**/*.py", "models/**/*.py", "tasks/**/*.py", "pretrained/*/*"]
    wanted = [path for pattern in patterns for path in ROOT.glob(pattern)]
    entry_points = {"fivefold/__init__.py", "fivefold/__main__.py", "fivefold/api.py"}
    assert found.keys() == {f"fivefold/{path.relative_to(ROOT)}" for path in wanted} | entry_points
    required = map(Requirement, Distribution.at(next(from_git.glob("*.dist-info"))).requires)
    listed = map(Requirement, (ROOT / "requirements.txt").read_text().split())
    assert {item for item in required if "extra" not in str(item.marker)} == set(listed)


def test_the_commands_work_from_another_folder(home, tmp_path):
    command, out = home / ".venv/bin/fivefold", tmp_path / "out"
    run(command, "infer", "pretrained/enhance", SOURCE, "--output_dir", out, cwd=home)
    infer(ROOT / "pretrained/enhance", SOURCE, "--output_dir", tmp_path)
    np.testing.assert_allclose(load(out / "input.wav")[0], load(tmp_path / "input.wav")[0], atol=1e-6)

    flags = "--dataset demo --init_from pretrained/enhance --snr -5 5 --max_steps 2 --batch_size 1 --max_eval_files 1"
    flags += " --valid_seconds 0.5 --report false"
    launcher = [*rendezvous(), "--num-processes=2"]
    said = run(
        command, "train", "enhance", *flags.split(), *launcher, "--output_dir", out, "--num_threads", 1, cwd=home
    )
    assert "Processes: 2," in said.stdout and rows(out, "loss")[-1]["step"] == 2
    about = json.loads((out / "run.json").read_text())
    assert about["command"].startswith(f"fivefold train enhance {flags}") and "fivefold" in about["versions"]
    assert about["git_commit"] is None  # not that of the user's repository

    save(tmp_path / "speech/a.wav", hiss(24000), 48000)
    assert "lsd" in run(command, "score", "pretrained/bwe", "--dataset", tmp_path / "speech", cwd=home).stdout


def test_the_python_example_runs_outside_the_checkout(home, tmp_path):
    (example,) = re.findall(r"```python\n([^`]*fivefold\.save[^`]*)```", (ROOT / "docs/inference.md").read_text())
    write_m4a(tmp_path / "noisy.m4a", hiss(16000))
    run(home / ".venv/bin/python", "-c", example, cwd=tmp_path)
    clean, rate = load(tmp_path / "clean.mp3")
    assert clean.shape[1] / rate == pytest.approx(1, abs=0.1) and clean.std() < 0.03


@needs_page
def test_the_page_gives_each_checkpoint_a_tab_with_its_stems_or_speakers(home, fivefold, tmp_path):
    command = [home / ".venv/bin/fivefold", "app", FIXTURES / "hybrid_demucs", FIXTURES / "fsq_units"]
    audio, rate = load(SOURCE)
    seconds = round(audio.shape[1] / rate, 3)
    with serving(command, tmp_path, cwd=home) as url, browsing(url) as page:
        tab = open_tab(page, "Split a song")
        upload(tab, "Recording", SOURCE)
        assert press_run(tab).startswith("Done")
        assert durations(results(tab, 3)) == {f"input_{name}.wav": (seconds, rate) for name in ("before", "a", "b")}

        tab = open_tab(page, "Speak in a voice")
        upload(tab, "Recording", SOURCE)
        tab.get_by_label("Voice", exact=True).click()
        page.get_by_role("option", name="tenor").click()
        assert press_run(tab).startswith("Done")
        expected, _ = fivefold.load(FIXTURES / "fsq_units")(SOURCE, speaker="tenor")
        np.testing.assert_allclose(results(tab, 2)["input_vqvae.wav"][0], expected[0], atol=1e-6)


def test_the_command_explains_itself_and_its_errors(home):
    command = home / ".venv/bin/fivefold"
    assert all("fivefold train TASK" in run(command, *words, cwd=home).stdout for words in ([], ["train", "--help"]))
    assert "train, infer and score" in run(command, "denoise", cwd=home, status=1).stderr
    assert "causal" in run(command, "export", "pretrained/bwe", "--output", "a.onnx", cwd=home, status=1).stderr
    assert "bwe, enhance, separate" in run(command, "train", "--dataset", "demo", cwd=home, status=1).stderr
    said = run(command, "train", "bwe", "--dataset", "demo", cwd=home, status=1).stderr
    assert "--output_dir is required" in said and "Traceback" not in said


def test_a_copied_script_with_its_own_network_trains_resumes_and_loads(home, fivefold, tmp_path):
    command, script, out = home / ".venv/bin/fivefold", home / "train_mine.py", tmp_path / "run"
    run(command, "copy", "enhance", script.name, cwd=home)
    network = (
        "class Inverter(bandsplit.BandSplit):\n    def infer(self, wave):\n        return -self(wave)\n\n\nPRESETS = {"
    )
    edited = (
        script.read_text().replace("network=bandsplit.BandSplit", "network=Inverter").replace("PRESETS = {", network)
    )
    script.write_text(edited)
    assert "File exists" in run(command, "copy", "enhance", script.name, cwd=home, status=1).stderr
    assert script.read_text() == edited

    flags = ["--dataset", SOURCE, "--noise_dataset", SOURCE, "--width", 8, "--num_threads", 1, "--output_dir", out]
    run(home / ".venv/bin/python", script.name, *flags, "--max_steps", 2, "--report", "false", cwd=home)
    assert "at step 2" in run(home / ".venv/bin/python", script.name, *flags, "--max_steps", 3, cwd=home).stdout
    with pytest.raises(fivefold.UserError, match=r"\(train_mine.py\) as --network_file"):
        fivefold.load(out)

    # The report's last line is the command for this model, which names the run's own copy of the script.
    last_command = html.unescape(re.findall(r"<pre>(.*?)</pre>", (out / "report.html").read_text(), re.DOTALL)[-1])
    assert last_command.startswith("fivefold infer") and str(out / script.name) in last_command
    shutil.copy(SOURCE, tmp_path / "input.wav")
    run(command, *shlex.split(last_command)[1:], cwd=tmp_path)
    audio, rate = load(SOURCE)
    result, _ = fivefold.load(out, network_file=out / script.name)(audio, rate)
    np.testing.assert_allclose(result, load(tmp_path / "out/input.wav")[0], atol=1e-6)
    assert np.corrcoef(result[0], audio[0])[0, 1] < -0.5


@pytest.mark.parametrize("words", [["copy"], ["copy", "bwe"], ["copy", "bwe", "mine"], ["copy", "mine.py"]])
def test_copy_needs_a_task_and_a_python_file(home, words):
    said = run(home / ".venv/bin/fivefold", *words, cwd=home, status=1).stderr
    assert said.startswith("error: ") and len(said.splitlines()) == 1


def test_launcher_options_may_stand_anywhere(fivefold):
    from fivefold.__main__ import split_arguments

    words = "--snr -3 5 --num_processes 2 --dataset a b -q --mixed_precision bf16 --gpu-ids=0,1 --seed 1".split()  # noqa: SIM905
    launcher, script = split_arguments(words, {"--num_processes", "-q", "--mixed_precision", "--gpu_ids"})
    assert " ".join(launcher) == "--num_processes 2 -q --gpu-ids=0,1"
    assert " ".join(script) == "--snr -3 5 --dataset a b --mixed_precision bf16 --seed 1"


def test_the_package_installs_no_import_hook_and_leaves_the_users_own_modules_alone(home):
    code = """
import sys
hooks = list(sys.meta_path), list(sys.path_hooks)
import fivefold
assert (sys.meta_path, sys.path_hooks) == hooks
print(fivefold.load('pretrained/bwe')([1.0] * 800, 8000)[1])
import models
"""
    result = run(home / ".venv/bin/python", "-c", code, cwd=home, status=1)
    assert result.stdout == "48000\n" and "the wrong models was imported" in result.stderr


@pytest.mark.parametrize("name", ["band_split", "hybrid_demucs", "extender", "fsq_units", "source_filter"])
def test_load_gives_the_samples_of_infer(fivefold, name, tmp_path):
    task = checkpoint.read_config(str(FIXTURES / name))["task"]
    flags = voice_flags(task) + ["--content_model", ENCODER, "--transpose", -2] * (task == "svc")
    infer(FIXTURES / name, SOURCE, "--output_dir", tmp_path, *flags)
    options = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    model = fivefold.load(FIXTURES / name, **options)
    result, rate = model(*load(SOURCE))
    results = result if task == "separate" else {"input": result}
    written = {path.stem: load(path) for path in tmp_path.rglob("*.wav")}
    assert model.task == task and results.keys() == written.keys()
    for key, (samples, written_rate) in written.items():
        assert rate == written_rate
        np.testing.assert_allclose(results[key], samples, atol=1e-6, strict=True)


def test_arrays_and_tensors_come_back_as_they_went_in(fivefold):
    model, pcm = fivefold.load("pretrained/enhance"), (hiss(2, 4000) * 2**15).astype(np.int16)
    audio = pcm / 2**15
    expected, rate = model(audio.astype(np.float32), 22050)
    assert rate == 22050 and expected.shape == (2, 4000)
    left = model(audio[:1], 22050)[0][0]
    for given, wanted in [(audio, expected), (audio.T, expected.T), (pcm.T, expected.T), (audio[0], left)]:
        np.testing.assert_allclose(model(given, 22050.0)[0], wanted, atol=1e-5, strict=True)
    tensor = torch.tensor(audio, dtype=torch.float32, requires_grad=True)
    torch.testing.assert_close(model(tensor, 22050)[0], torch.from_numpy(expected))
    assert model(tensor.bfloat16(), 22050)[0].dtype == torch.float32
    np.testing.assert_array_equal(tensor.detach(), audio)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[0], lambda x: x.T, torch.from_numpy])
def test_a_stream_gives_the_result_of_a_call_in_the_same_layout_and_can_be_used_again(fivefold, layout):
    model = fivefold.load("pretrained/enhance", strength=0.9)
    audio = hiss(2, 3000)
    expected, _ = model(layout(audio), 16000)
    time_axis = list(expected.shape).index(3000)
    stream = model.stream(16000)
    for _ in range(2):
        outputs = [stream.push(layout(block)) for block in np.hsplit(audio, [160, 161, 161, 2000])]
        outputs.append(stream.flush())
        assert {type(output) for output in outputs} == {type(expected)}
        joined = np.concatenate([np.asarray(output) for output in outputs], time_axis)
        np.testing.assert_allclose(np.delete(joined, range(stream.delay_samples), time_axis), expected, atol=1e-5)


def test_a_stream_names_bad_input_and_carries_on(fivefold):
    stream = fivefold.load("pretrained/enhance").stream(16000)
    stream.push(hiss(2, 100))
    for block, message in [(hiss(100), "cannot follow"), (np.full((2, 9), np.nan), "NaN")]:
        with pytest.raises(fivefold.UserError, match=message):
            stream.push(block)
    assert np.isfinite(stream.flush()).all()
    with pytest.raises(fivefold.UserError, match="needs a causal enhancer"):
        fivefold.load("pretrained/bwe").stream(16000)
    with pytest.raises(fivefold.UserError, match="needs the whole recording"):
        fivefold.load("pretrained/enhance", loudness=-16).stream(16000)


def test_units_go_out_and_come_back_and_a_call_overrides_options(fivefold, tmp_path):
    model, (audio, rate) = fivefold.load(FIXTURES / "fsq_units"), load(SOURCE)
    ids, per_second = model(audio, rate, units=True)
    infer(FIXTURES / "fsq_units", SOURCE, "--output_dir", tmp_path, "--units")
    infer(FIXTURES / "fsq_units", tmp_path / "input.txt", "--output_dir", tmp_path, "--speaker", "alto")
    assert per_second == 50 and ids.tolist() == list(map(int, (tmp_path / "input.txt").read_text().split()))
    np.testing.assert_allclose(model.decode(ids, "alto")[0], load(tmp_path / "input.wav")[0][0], atol=1e-6)
    alto = fivefold.load(FIXTURES / "fsq_units", speaker="alto")
    np.testing.assert_array_equal(alto(audio, rate, speaker="bass")[0], model(audio, rate, speaker="bass")[0])
    np.testing.assert_array_equal(alto.decode(alto(audio, rate, units=True)[0])[0], model.decode(ids, "alto")[0])
    assert not np.array_equal(alto(audio, rate)[0], model(audio, rate, speaker="bass")[0])
    with pytest.raises(fivefold.UserError, match="from 0 to"):
        model.decode([3, -1], "alto")
    soft, loud = (fivefold.load(FIXTURES / "fsq_units", loudness=lufs).decode([3] * 50, "alto") for lufs in (-50, -30))
    assert loud[0].std() == pytest.approx(10 * soft[0].std(), rel=1e-3)


@pytest.mark.parametrize(
    ("audio", "rate", "options", "message"),
    [
        (np.zeros((2, 2, 99)), 16000, {}, "one or two axes"),
        (np.zeros(0), 16000, {}, "one or two axes"),
        (np.zeros((99, 999)), 16000, {}, "99 channels"),
        (np.full(99, np.nan), 16000, {}, "NaN"),
        (np.zeros(99, np.int64), 16000, {}, "not int64"),
        (np.zeros(99), 44.1, {}, "sample rate"),
        ("noisy.wav", 16000, {}, "give only its path"),
        (np.zeros(99), None, {}, "needs its sample rate"),
        (np.zeros(99), 16000, {"speaker": "alto"}, "speaker does not apply"),
        (np.zeros(99), 16000, {"spekaer": "alto"}, "spekaer: the options are"),
    ],
)
def test_bad_input_is_named(fivefold, audio, rate, options, message):
    with pytest.raises(fivefold.UserError, match=message):
        fivefold.load("pretrained/enhance")(audio, rate, **options)
