"""The live enhancer: causality, streams, export, and the flags that came with it. Most audio is synthetic."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from support import (
    ROOT,
    arguments,
    assert_infers_and_scores,
    assert_resumes_exactly,
    hiss,
    infer,
    load,
    rows,
    save,
    snr,
    train,
)

import export
from benchmarks.check_denoisers import denoise, exported
from common import checkpoint, demo
from common.audio import Sound, resample
from common.errors import UserError
from models.live import LiveEnhancer, LiveEnhancerConfig
from models.live_parts import Fourier, running_sum
from tasks.enhance import disturbance, load_data, speech_scores
from tasks.enhance.export import MatrixFourier, is_exported
from tasks.enhance.inference import enhance
from tasks.enhance.streaming import Stream
from tasks.loading import load_checkpoint

BAND_SPLIT = str(ROOT / "tests/fixtures/band_split")
LIVE = "--preset live --depth 3 --lstm_width 8 --local_width 4 --segment_seconds 0.2"


@pytest.fixture(scope="module")
def starter():
    return load_checkpoint("pretrained/enhance", "cpu")[0]


@pytest.fixture(scope="module")
def pair():
    """Clean and noisy speech at 48 kHz."""
    rng = np.random.default_rng(0)
    clean = demo.voice(rng, "alto", 3).astype(np.float32)
    return clean, clean + 0.5 * demo.noise(rng, 3).astype(np.float32)


def denoised(model, audio, rate=48000, **options):
    return enhance(model, Sound.of(audio, rate), **options).read()


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000, 96000])
def test_no_output_waits_for_more_than_45_ms_of_input(starter, rate):
    audio = hiss(rate // 2)
    changed = audio.copy()
    changed[rate // 4 :] *= 10
    first_change = np.flatnonzero(denoised(starter, audio, rate) != denoised(starter, changed, rate))[0]
    delay = Stream(starter, rate, 1).delay_samples
    assert 0.025 * rate < rate // 4 - first_change <= delay <= 0.045 * rate


@pytest.mark.parametrize("rate", [1000, 16000, 44100, 192_000])
def test_an_open_mask_gives_back_the_input_at_any_rate(rate):
    model = LiveEnhancer(LiveEnhancerConfig(width=8, depth=1, lstm_width=8))
    for tensor in (model.head.weight, model.local.out.weight):
        torch.nn.init.zeros_(tensor)
    time = np.arange(rate // 2) / rate
    tones = (np.sin(2 * np.pi * 0.31 * rate * time) + np.sin(2 * np.pi * 0.47 * rate * time)) * np.hanning(len(time))
    assert snr(0.55 * tones, denoised(model, tones, rate)[0]) > 50  # 0.55 is the mask of a logit of zero


@pytest.mark.parametrize(("rate", "channels"), [(48000, 1), (44100, 2), (8000, 1)])
def test_a_stream_gives_the_result_of_infer_however_it_is_cut(starter, pair, tmp_path, rate, channels):
    audio = resample(np.stack([pair[1], pair[0]])[:channels, :60_000], 48000, rate)
    infer("pretrained/enhance", save(tmp_path / "a.wav", audio, rate), "--output_dir", tmp_path / "out")
    stream = Stream(starter, rate, channels)
    blocks = np.hsplit(audio, np.cumsum([1, 0, 7, 719, 720, 1, 2000, 333]))
    outputs = [stream.push(block) for block in blocks]
    assert [output.shape for output in outputs] == [block.shape for block in blocks]
    joined = np.concatenate([*outputs, stream.flush()], axis=1)[:, stream.delay_samples :]
    np.testing.assert_allclose(joined, load(tmp_path / "out/a.wav")[0], atol=1e-5)


def test_inference_is_the_forward_pass_of_training(starter, pair):
    with torch.no_grad():
        trained = starter(torch.from_numpy(pair[1])[None, None])[0, 0]
    np.testing.assert_allclose(denoised(starter, pair[1]), trained, atol=1e-5)


@pytest.mark.parametrize("restart_frames", [[], [2], [4], [1, 6, 7]])
def test_the_running_sum_follows_its_recurrence_across_calls(restart_frames):
    x = torch.rand(2, 9, 2)
    restarts = torch.zeros(2, 9, 1, dtype=torch.bool)
    restarts[0, restart_frames] = True
    state = {}
    pieces = zip(x.split([4, 1, 4], 1), restarts.split([4, 1, 4], 1), strict=True)
    found = torch.cat([running_sum(piece, 0.5, flags, state, "sum") for piece, flags in pieces], 1)
    total = 0
    for index in range(9):
        total = x[:, index] + 0.5 * total * ~restarts[:, index]
        torch.testing.assert_close(found[:, index], total)


@pytest.mark.parametrize(("drop_db", "fall_db", "expected"), [(13, 30, [60, 61, 62, 63]), (13, 10, []), (0, 90, [])])
def test_only_a_large_drop_restarts_the_mean_level_and_only_briefly(drop_db, fall_db, expected):
    model = LiveEnhancer(LiveEnhancerConfig(width=8, depth=1, lstm_width=8, drop_db=drop_db))
    amplitudes = torch.tensor([1.0] * 60 + [10 ** (-fall_db / 20)] * 60)
    dropped = model.has_dropped(amplitudes[None, :, None] ** 0.3, {})
    assert dropped.flatten().nonzero().flatten().tolist() == expected


@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_disturbance_ranks_faults_as_pesq_does(pair, rate):
    clean = resample(pair[0] / pair[0].std(), 48000, rate)
    noise = resample(hiss(len(pair[0])), 48000, rate)
    gap = np.r_[np.ones(rate), np.zeros(rate // 2), np.ones(len(clean) - rate - rate // 2)]
    estimates = [clean, clean + 0.003 * noise / noise.std(), clean + 0.1 * noise / noise.std(), clean * gap]
    losses = [disturbance(torch.tensor(x[None]).float(), torch.tensor(clean[None]), rate).item() for x in estimates]
    assert losses[0] < 0.02 < losses[1] < min(losses[2:])
    scores = [speech_scores(clean, np.float32(x), rate, full=False)["pesq"] for x in estimates]
    assert np.corrcoef(losses, scores)[0, 1] < -0.8


@pytest.mark.parametrize("silent", ["estimate", "clean", "both"])
def test_the_disturbance_has_a_gradient_in_digital_silence(silent):
    estimate = (torch.randn(2, 800) * (silent == "clean")).requires_grad_()
    disturbance(estimate, torch.randn(2, 800) * (silent == "estimate"), 16000).backward()
    assert estimate.grad.isfinite().all()


@pytest.mark.parametrize("gain", [1e-4, 32768])
def test_the_level_makes_no_difference(starter, pair, gain):
    assert snr(denoised(starter, pair[1]), denoised(starter, gain * pair[1]) / gain) > 60


@pytest.mark.parametrize(
    ("samples", "floor", "offset"), [(48000, 0, 0), (48361, 3e-5, 0), (500_000, 0, 0), (7, 0, 0.3)]
)
def test_silence_before_a_recording_or_a_dc_offset_costs_under_1_db(starter, pair, samples, floor, offset):
    clean, noisy = pair
    alone = snr(clean, denoised(starter, noisy)[0])
    assert alone > snr(clean, noisy) + 3
    padded = np.concatenate([floor * 10 * hiss(samples), noisy]) + offset
    assert snr(clean, denoised(starter, padded)[0, samples:]) > alone - 1


@pytest.fixture
def real_pair(real):
    """Twelve seconds of real speech at 48 kHz, clean and in white noise at 10 dB."""
    clean = np.concatenate([load(path)[0][0] for path in sorted(real.glob("speech48k/test/*/*.flac"))])[: 12 * 48000]
    return clean, clean + hiss(len(clean)) * clean.std() * 10**0.5


@pytest.mark.parametrize("audio", ["real_pair", "pair"])
def test_a_passage_30_db_under_its_neighbours_costs_under_1_db(starter, request, audio):
    clean, noisy = request.getfixturevalue(audio)
    scores = []
    for gain in (1, 10**-1.5):
        _, passage, after = np.split(denoised(starter, np.concatenate([noisy, gain * noisy, noisy]))[0], 3)
        inner = slice(1440, -1440)  # frames on the borders hold both levels
        scores.append(np.array([snr(clean[inner], passage[inner] / gain), snr(clean, after)]))
    assert (scores[1] > scores[0] - 1).all()


@pytest.mark.parametrize("speed", [1, 2], ids=["as sung", "an octave up"])
def test_a_clean_singer_keeps_their_level(starter, real, speed):
    paths = sorted(real.glob("singing/unseen/*/*.flac"))
    assert len(paths) == 5
    for path in paths:
        audio, rate = load(path)
        singing = resample(audio[0, : 8 * rate], speed * rate, rate)
        assert 20 * np.log10(denoised(starter, singing, rate).std() / singing.std()) > -2, path.name


def test_digital_silence_stays_silent(starter):
    assert not denoised(starter, np.zeros((2, 5000))).any()


def test_stereo_keeps_its_image_even_out_of_phase(starter, pair):
    left, right = denoised(starter, np.stack([pair[1], -0.3 * pair[1]]))
    assert snr(-0.3 * left, right) > 80
    assert snr(denoised(starter, pair[1])[0], left) > 60


def test_each_channel_comes_out_as_it_would_alone(starter, pair):
    channels = np.stack([pair[0], 3 * hiss(len(pair[0]))])
    for channel, found in zip(channels, denoised(starter, channels), strict=True):
        assert snr(denoised(starter, channel)[0], found) > 60


@pytest.mark.parametrize("name", ["pretrained/enhance", BAND_SPLIT], ids=["causal", "in chunks"])
def test_strength_mixes_the_result_with_the_input(pair, tmp_path, name):
    noisy = pair[1][:30_000]
    source = save(tmp_path / "a.wav", noisy, 48000)
    results = {}
    for strength in (0, 0.25, 1):
        infer(name, source, "--output_dir", tmp_path / "out", "--strength", strength)
        results[strength] = load(tmp_path / "out/a.wav")[0][0]
    np.testing.assert_allclose(results[0], noisy, rtol=1e-6)
    np.testing.assert_allclose(results[0.25], 0.25 * results[1] + 0.75 * noisy, atol=1e-6)
    assert snr(noisy, results[1]) < 20
    with pytest.raises(UserError, match="between 0 and 1"):
        infer(name, source, "--output_dir", tmp_path / "out", "--strength", 1.5)


@pytest.mark.parametrize("size", [1440, 480, 1322])
def test_the_exported_transform_is_the_fft(size):
    frames = torch.randn(1, 1, 1, size)
    spectrum = Fourier()(frames)
    torch.testing.assert_close(MatrixFourier(size)(frames), spectrum, atol=1e-3, rtol=0)
    torch.testing.assert_close(MatrixFourier(size).inverse(spectrum), frames, atol=1e-4, rtol=0)


ALONE = "import runpy, sys; sys.modules.update(torch=None, scipy=None); runpy.run_path('denoise.py')"


@pytest.mark.slow
def test_the_manuals_program_gives_the_result_of_infer_from_the_exported_file(pair, tmp_path):
    file = tmp_path / "enhance.onnx"
    export.main(export.parse_args(["pretrained/enhance", "--output", str(file)]))
    session = onnxruntime.InferenceSession(file)
    frame, state = session.get_inputs()
    assert [item.name for item in (frame, state, *session.get_outputs())] == ["frame", "state", "output", "next_state"]
    assert frame.shape == [1, 720] and len(state.shape) == 1 and isinstance(state.shape[0], int)
    assert session.get_modelmeta().custom_metadata_map == {"sample_rate": "48000", "delay_samples": "1440"}
    assert str(ROOT).encode() not in file.read_bytes()

    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/inference.md").read_text(), re.DOTALL)[-1]
    assert len([line for line in program.splitlines() if line]) <= 20
    (tmp_path / "denoise.py").write_text(program)
    save(tmp_path / "noisy.wav", np.pad(pair[1][:100_001], (5000, 0)), 48000, "PCM_16")
    subprocess.run([sys.executable, "-c", ALONE, file, "noisy.wav", "clean.wav"], cwd=tmp_path, check=True)
    infer("pretrained/enhance", tmp_path / "noisy.wav", "--output_dir", tmp_path / "out")
    np.testing.assert_allclose(load(tmp_path / "clean.wav")[0], load(tmp_path / "out/noisy.wav")[0], atol=1e-4)
    assert soundfile.info(tmp_path / "clean.wav").samplerate == 48000


@pytest.mark.slow
def test_an_int8_file_is_small_and_close_to_the_model(pair, tmp_path):
    file = tmp_path / "enhance.onnx"
    export.main(export.parse_args(["pretrained/enhance", "--output", str(file), "--int8"]))
    assert is_exported(file)
    assert file.stat().st_size < 0.45 * (ROOT / "pretrained/enhance/model.safetensors").stat().st_size
    noisy = pair[1][:96_000].astype(np.float32)
    infer("pretrained/enhance", save(tmp_path / "noisy.wav", noisy, 48000), "--output_dir", tmp_path / "out")
    assert snr(load(tmp_path / "out/noisy.wav")[0][0], denoise(exported(file), noisy)) > 35


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [
        (BAND_SPLIT, "a.onnx", "needs a causal enhancer.* is BandSplit"),
        ("pretrained/bwe", "a.onnx", "needs a causal enhancer.* is CallExtender"),
        ("pretrained/enhance", "a.safetensors", "must name a .onnx file"),
    ],
)
def test_export_refuses_what_it_cannot_do(tmp_path, name, output, message):
    with pytest.raises(UserError, match=message):
        export.main(export.parse_args([name, "--output", str(tmp_path / output)]))
    assert not list(tmp_path.iterdir())


def test_it_trains_with_rooms_and_music_and_resumes_exactly(short_sets, tmp_path):
    save(tmp_path / "rooms/hall.wav", hiss(4000) * np.exp(-np.arange(4000) / 500))
    flags = f"{LIVE} --dataset {short_sets}/speech --noise_dataset {short_sets}/noise --valid_seconds 0.3"
    flags += f" --room_dataset {tmp_path}/rooms --music_dataset {short_sets}/songs --best_by loss"
    run = assert_resumes_exactly("enhance", tmp_path, flags, steps=4)
    assert checkpoint.read_config(str(run))["model"] == "LiveEnhancer"
    _, chain = load_data(arguments("enhance", tmp_path / "whole", flags))
    reverb, noise, *_ = chain.on_spectra.effects.values()
    noises = [clip for _, source in noise.sources for clip in getattr(source, "clips", [])]
    assert [Path(clip.label).name for clip in reverb.responses] == ["hall.wav"]
    assert {"drums.wav", "hiss.wav"} <= {Path(clip.label).name for clip in noises}
    assert_infers_and_scores("enhance", run, short_sets, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--mixed_precision bf16", "--sample_rate 16000"])
def test_it_learns_from_pairs(tmp_path, more):
    flags = f"{LIVE} {more} --max_steps 40 --eval_every 5 --warmup_steps 2 --learning_rate 1e-2 --best_by loss"
    losses = [row["valid/loss"] for row in rows(train("enhance", tmp_path, flags), "valid/loss")]
    assert losses[-1] < 0.9 * losses[0]


def test_rooms_without_degradations_are_refused(tmp_path):
    with pytest.raises(UserError, match="--degrade true"):
        train("enhance", tmp_path, "--noise_dataset demo --room_dataset demo")
