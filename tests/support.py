"""Ways to run the real scripts at tiny sizes."""

import importlib
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import scipy
import soundfile
import torch
from accelerate.state import AcceleratorState, GradientState
from processes import LOOPBACK, free_port, run_forked
from safetensors.torch import load_file

import infer as infer_script
import score as score_script
from common import checkpoint, data
from common.run import Run, state
from models.features import ContentEncoder
from models.singer import Singer, SingerConfig
from tasks import bwe, enhance, parse

ROOT = Path(__file__).parents[1]
ENCODER = ROOT / "tests/fixtures/encoder"  # a tiny wav2vec 2.0 with random weights
COMMON = (
    "--dataset demo --max_steps 4 --batch_size 2 --max_eval_files 1 --num_threads 1 --mixed_precision no --report false"
)
TINY = {
    "enhance": "--width 16 --depth 1 --segment_seconds 0.5 --valid_seconds 1",
    "separate": "--width 16 --depth 1 --segment_seconds 0.3 --valid_seconds 0.5",
    "bwe": "--width 16 --depth 1 --segment_seconds 0.16 --valid_seconds 0.5",
    "vqvae": "--width 16 --depth 1 --segment_seconds 0.16 --valid_seconds 0.5",
    "svc": "--width 16 --depth 1 --segment_seconds 0.3 --kept_frames 16 "
    f"--content_model {shlex.quote(str(ENCODER))} --content_layer 1",
}
TINY_PAPER = {
    "enhance": "--width 4 --depth 1 --segment_seconds 0.1 --valid_seconds 0.3 --best_by loss "
    "--gradient_accumulation_steps 1",
    "separate": "--width 4 --segment_seconds 0.3 --valid_seconds 0.3 --svd_min_mb 0.01 --gradient_accumulation_steps 1",
    "bwe": f"{TINY['bwe']} --width 2 --fine_depth 1 --attention_blocks 1 --head_width 8 --critic_width 4",
    "vqvae": f"{TINY['vqvae']} --context_width 4 --sample_width 8 --decoder_width 8 --valid_seconds 0.2",
    "svc": f"{TINY['svc']} --width 8 --decoder_width 16 --harmonics 4 --critic_width 4",
}
TINY_OTHERS = {
    "live": f"{TINY['enhance']} --lstm_width 8",
    "calls": TINY["bwe"],
    "htdemucs": "--width 4 --transformer_width 8 --depth 2 --segment_seconds 0.1 --valid_seconds 0.1 --batch_size 1",
}
ENHANCER = "--width 32 --max_eval_files 2"  # what the `enhancer` fixture changes that a resume must repeat
LAYOUT_OF = {"enhance": "pairs", "separate": "songs", "bwe": "speech", "vqvae": "speech", "svc": "speech"}
SCORE_OF = {"enhance": "si_sdr", "separate": "nsdr", "bwe": "lsd", "vqvae": "bitrate", "svc": "mel_distance"}


def preset_words(task, preset, folder, flags=""):
    sizes = TINY_OTHERS.get(preset) or {"small": TINY, "paper": TINY_PAPER}[preset][task]
    return shlex.split(f"{COMMON} --preset {preset} {sizes} --output_dir {shlex.quote(str(folder))} {flags}")


def preset_flags(task, short_sets):
    """What the `preset_run` fixture trains with: four steps, with a validation and a checkpoint after two."""
    return f"--dataset {short_sets / LAYOUT_OF[task]} --eval_every 2 --log_every 1"


def words(task, folder, flags):
    return shlex.split(f"{COMMON} {TINY[task]} --output_dir {shlex.quote(str(folder))} {flags}")


def arguments(task, folder, flags=""):
    script = importlib.import_module(f"train_{task}")
    return parse(task, script.PRESETS, None, words(task, folder, flags))


def reset_accelerate():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def run_main(task, args):
    """Drawing TensorBoard's figures takes longer than a tiny run, so only a run with `--report true` draws them."""
    reset_accelerate()
    with nullcontext() if args.report else patch.object(Run, "show"):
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
    (speech, chain), wide = enhance.load_data(noisy), data.load(narrow, "speech", 48000)
    ways = [
        (speech, partial(chain.draw, samples=8000), chain.apply),
        (wide, partial(bwe.draw_example, args=narrow), partial(bwe.make_pairs, args=narrow)),
    ]
    for audio, draw, finish in ways:
        yield [draw(audio.train[index], np.random.default_rng(index)) for index in range(12)], finish


def save_tiny_base(folder):
    """An untrained singing model without singers, which reads the tiny encoder."""
    encoder = ContentEncoder(str(ENCODER), 1, torch.device("cpu"))
    settings = {"content_model": str(ENCODER), "content_width": encoder.width, "content_digest": encoder.digest}
    torch.manual_seed(0)
    model = Singer(SingerConfig(singers=(), width=16, depth=1, content_layer=1, pure_fundamental=True, **settings))
    checkpoint.save_model(folder, checkpoint.describe("svc", Singer, model.config), model.state_dict(), record={})
    return folder


def copy_of_source(folder):
    """The checkout without its environment, its tests or anything that was made in it."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "runs", "out", "dist", "venv")
    return shutil.copytree(ROOT, folder, ignore=ignored)


def rendezvous():
    return f"--multi_gpu --main_process_ip 127.0.0.1 --main_process_port {free_port()}".split()


def launch_command(script, flags, processes=1, options=()):
    many = options or (rendezvous() if processes > 1 else ["--cpu"])
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", str(processes), *many]
    return [*launcher, str(script), *flags]


def launch_environment():
    return os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)}


def launch(script, flags, processes=1):
    """Runs a script through `accelerate launch`, and checks that so many connected processes really ran."""
    command = launch_command(script, flags, processes)
    result = subprocess.run(command, cwd=ROOT, env=launch_environment(), capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(f"Processes: {processes},") == 1
    return result.stdout


def train_in_two(task, folder, flags=""):
    """Each process validates on a file of its own, unless the flags say otherwise."""
    run_forked(f"train_{task}.py", words(task, folder, f"--max_eval_files 2 {flags}"), processes=2)
    return folder


def voice_flags(task):
    return ["--speaker", "alto"] * (task in ("vqvae", "svc"))


def infer(*flags):
    infer_script.main(*infer_script.parse_args(list(map(str, flags))))


def score(checkpoint, dataset, folder, *flags):
    flags = [checkpoint, "--dataset", dataset, "--json", folder / "scores.json", *flags]
    score_script.main(*score_script.parse_args(list(map(str, flags))))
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


def assert_resumes_exactly(task, folder, flags="", steps=6, preset=None):
    """Goes back to the middle of a finished run, in another folder, and must arrive at the same state."""
    middle = steps // 2
    flags = f"--max_steps {steps} --save_every {middle} --eval_every 2 --keep_checkpoints 9 {flags}"
    train_in = partial(train_preset, task, preset) if preset else partial(train, task)
    whole = train_in(folder / "whole", flags)
    resumed = train_in(folder / "resumed", f"{flags} --resume_from {state.checkpoint_path(whole, middle)}")
    assert_same_end(whole, resumed, middle)
    return whole


def assert_same_end(whole, resumed, middle):
    assert min(row["step"] for row in rows(resumed)) > middle
    assert_same(parts(whole), parts(resumed))
    assert_same(weights(whole), weights(resumed))


def assert_infers_and_scores(task, run, short_sets, folder):
    """Runs infer.py on a quarter of a second, and score.py on the short data set of the task's layout."""
    has_voices = task in ("vqvae", "svc")
    infer(run, short_sets / "input.wav", "--output_dir", folder / "out", *["--speaker", "bass"] * has_voices)
    outputs = list((folder / "out").rglob("*.wav"))
    assert outputs
    for samples, rate in map(load, outputs):
        assert abs(samples.shape[1] / rate - 0.25) < 0.001
        assert np.isfinite(samples).all()
        assert samples.std() > 0
    flags = ["--recogniser", "none", "--speakers", "bass"] * has_voices
    scores = score(run, short_sets / LAYOUT_OF[task], folder, *flags)
    assert math.isfinite(scores["model"][SCORE_OF[task]])
    assert {file.get("error") for file in scores["files"]} == {None}


def gradients(run):
    """Each network's first moment in Adam, which follows the last gradient after one step or with a first beta of 0."""
    optimizer = parts(run)["optimizer"]
    return [
        torch.cat([optimizer["state"][i]["exp_avg"].flatten() for i in group["params"]])
        for group in optimizer["param_groups"]
    ]


def assert_gradients_match(run, reference, tolerance):
    for ours, expected in zip(gradients(run), gradients(reference), strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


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


def buzz(hertz, seconds=0.6):
    """Harmonics with vibrato over faint noise at 48 kHz, which have both a pitch and treble."""
    time = np.arange(round(seconds * 48000)) / 48000
    phase = 2 * np.pi * hertz * time + 2 * np.sin(2 * np.pi * 5 * time)
    harmonics = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 30))
    return 0.1 * harmonics + 0.1 * hiss(len(time), seed=hertz)


def write_short_sets(folder):
    alto = buzz(220)
    noise = hiss(len(alto))
    files = {
        "speech/alto/take": alto,
        "speech/bass/take": buzz(110),
        "pairs/clean/take": alto,
        "pairs/noisy/take": alto + noise,
        "songs/song/vocals": alto,
        "songs/song/drums": noise,
        "noise/hiss": noise,
    }
    for name, samples in files.items():
        save(folder / f"{name}.wav", samples, 48000)
    save(folder / "input.wav", buzz(220, seconds=0.25)[::3], 16000)
    return folder


def snr(reference, estimate):
    return 10 * np.log10(np.square(reference).sum() / (np.square(reference - estimate).sum() + 1e-20))


def power_spectrum(signal, window):
    """The power spectrogram (frames, bins), with a centred frame every 512 samples."""
    return scipy.signal.ShortTimeFFT(window, 512, 1).spectrogram(signal, p0=0, p1=len(signal) // 512 + 1).T


def band(audio, rate, low, high):
    spectrum, hertz = np.fft.rfft(audio), np.fft.rfftfreq(audio.shape[-1], 1 / rate)
    return np.fft.irfft(spectrum * ((hertz >= low) & (hertz < high)), audio.shape[-1])


def count(module):
    return sum(p.numel() for p in module.parameters())
