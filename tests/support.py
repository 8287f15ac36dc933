"""Ways to run the real scripts at tiny sizes."""

import importlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

import infer as infer_script
import score as score_script
import train_bwe
import train_enhance
from common import data
from common.flags import parse
from common.run import state
from tasks.enhance.mixing import mix_batch

ROOT = Path(__file__).parents[1]
ENCODER = ROOT / "tests/fixtures/encoder"  # a tiny wav2vec 2.0 with random weights
COMMON = "--dataset demo --max_steps 4 --batch_size 2 --max_eval_files 2 --num_threads 1 --mixed_precision no"
TINY = {
    "enhance": "--width 16 --depth 1 --segment_seconds 0.5",
    "separate": "--width 16 --depth 1 --segment_seconds 0.3 --valid_seconds 1",
    "bwe": "--width 16 --depth 1 --segment_seconds 0.16",
    "vqvae": "--width 16 --depth 1 --segment_seconds 0.16",
    "svc": "--width 16 --depth 1 --segment_seconds 0.3 --kept_frames 16 "
    f"--content_model {shlex.quote(str(ENCODER))} --content_layer 1",
}
TINY_PAPER = {
    "enhance": "--width 4 --depth 1 --segment_seconds 0.1 --best_by loss",
    "separate": "--width 4 --segment_seconds 0.3 --valid_seconds 0.3 --svd_min_mb 0.01",
    "bwe": f"{TINY['bwe']} --width 2 --fine_depth 1 --attention_blocks 1 --head_width 8 --critic_width 4",
    "vqvae": f"{TINY['vqvae']} --context_width 4 --sample_width 8 --decoder_width 8 --valid_seconds 0.2",
    "svc": f"{TINY['svc']} --width 8 --decoder_width 16 --harmonics 4 --critic_width 4",
}


def preset_words(task, preset, folder, flags=""):
    sizes = {"small": TINY, "paper": TINY_PAPER}[preset][task]
    return shlex.split(f"{COMMON} --preset {preset} {sizes} --output_dir {shlex.quote(str(folder))} {flags}")


def words(task, folder, flags):
    return shlex.split(f"{COMMON} {TINY[task]} --output_dir {shlex.quote(str(folder))} {flags}")


def arguments(task, folder, flags=""):
    script = importlib.import_module(f"train_{task}")
    return parse(task, script.PRESETS, None, words(task, folder, flags), getattr(script, "import_bundle", str))


def run_main(task, args):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    importlib.import_module(f"train_{task}").main(args)
    return args.output_dir


def train(task, folder, flags=""):
    return run_main(task, arguments(task, folder, flags))


def train_preset(task, preset, folder, flags=""):
    presets = importlib.import_module(f"train_{task}").PRESETS
    return run_main(task, parse(task, presets, None, preset_words(task, preset, folder, flags)))


def drawn_examples(tmp_path):
    """For enhancement and for extension: what the loader gives, and the function that finishes a batch of it."""
    noisy, narrow = arguments("enhance", tmp_path, "--noise_dataset demo"), arguments("bwe", tmp_path)
    (speech, mix), wide = train_enhance.load_data(noisy), data.load(narrow, "speech", 48000)
    ways = [
        (speech, lambda *x: mix(*x, 8000, finish=False), lambda drawn: mix_batch(drawn, 8000, 16000)),
        (wide, lambda *x: train_bwe.draw_example(*x, narrow), lambda drawn: train_bwe.band_pairs(drawn, narrow)),
    ]
    for audio, draw, finish in ways:
        yield [draw(audio.train[index], np.random.default_rng(index)) for index in range(12)], finish


def copy_of_source(folder):
    """The checkout without its environment, its tests or anything that was made in it."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "runs", "out", "dist", "venv")
    return shutil.copytree(ROOT, folder, ignore=ignored)


def rendezvous():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--multi_gpu --main_process_ip 127.0.0.1 --main_process_port {probe.getsockname()[1]}".split()


def launch_command(script, flags, processes=1, options=()):
    many = options or (rendezvous() if processes > 1 else ["--cpu"])
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", str(processes), *many]
    return [*launcher, str(script), *flags]


def launch_environment():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(ROOT)}


def launch(script, flags, processes=1):
    """Runs a script through `accelerate launch`, and checks that so many connected processes really ran."""
    command = launch_command(script, flags, processes)
    result = subprocess.run(command, cwd=ROOT, env=launch_environment(), capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(f"Processes: {processes},") == 1
    return result.stdout


def train_in_two(task, folder, flags=""):
    launch(f"train_{task}.py", words(task, folder, flags), processes=2)
    return folder


def voice_flags(task):
    return ["--speaker", "alto"] * (task in ("vqvae", "svc"))


def infer(*flags):
    infer_script.main(infer_script.parse_args(list(map(str, flags))))


def score(checkpoint, dataset, folder, *flags):
    flags = [checkpoint, "--dataset", dataset, "--json", folder / "scores.json", *flags]
    score_script.main(score_script.parse_args(list(map(str, flags))))
    return json.loads((folder / "scores.json").read_text())


def weights(run, which="last"):
    return load_file(run / which / "model.safetensors")


def parts(run):
    """All that the newest checkpoint holds: networks, optimiser, averages."""
    return state.read_newest(run)["parts"]


def assert_same(first, second, **tolerance):
    def tensors(tree):
        if isinstance(tree, dict):
            return {key: tensors(value) for key, value in tree.items() if key != "param_groups"}
        return tree

    torch.testing.assert_close(tensors(first), tensors(second), **({"rtol": 0, "atol": 0} | tolerance))


def assert_resumes_exactly(task, folder, flags=""):
    """Goes back to the middle of a finished run, in another folder, and must arrive at the same state."""
    flags = f"--max_steps 6 --save_every 3 --eval_every 2 --keep_checkpoints 9 {flags}"
    whole = train(task, folder / "whole", flags)
    resumed = train(task, folder / "resumed", f"{flags} --resume_from {state.checkpoint_path(whole, 3)}")
    assert min(row["step"] for row in rows(resumed)) > 3
    assert_same(parts(whole), parts(resumed))
    assert_same(weights(whole), weights(resumed))
    return whole


def rows(run, key="step"):
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in row]


def save(path, audio, rate=16000, subtype="FLOAT"):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.asarray(audio).T, rate, subtype)
    return path


def load(path):
    audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return audio.T, rate


def hiss(*shape, seed=0):
    return (0.1 * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def snr(reference, estimate):
    return 10 * np.log10(np.square(reference).sum() / (np.square(reference - estimate).sum() + 1e-20))


def band(audio, rate, low, high):
    spectrum, hertz = np.fft.rfft(audio), np.fft.rfftfreq(audio.shape[-1], 1 / rate)
    return np.fft.irfft(spectrum * ((hertz >= low) & (hertz < high)), audio.shape[-1])


def count(module):
    return sum(p.numel() for p in module.parameters())
