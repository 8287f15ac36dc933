"""Audio and scores that cannot be right are mended or refused."""

import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
from support import ROOT, buzz, hiss, infer, load, rows, save, score, train, train_preset, weights

from common import data, demo
from common.args import DataArgs
from common.errors import UserError
from package.api import Model
from tasks.degrade.bandwidth import clip_bandwidth

FIXTURES = ROOT / "tests/fixtures"
ENHANCER = FIXTURES / "band_split"
UNITS = FIXTURES / "fsq_units"
VOICE = demo.voice(np.random.default_rng(0), "alto", 1.5).astype(np.float32)[:: demo.RATE // 16000]


def encode(path, codec, picture_seconds=0, **options):
    """Three seconds of noise, in the container that the extension names."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=16000, layout="mono")
        stream.bit_rate = 32000
        if picture_seconds:
            video = container.add_stream("mjpeg", rate=1, width=16, height=16, pix_fmt="yuvj420p")
            for second in range(picture_seconds):
                picture = av.VideoFrame(16, 16, "yuvj420p")
                picture.pts = second
                container.mux(video.encode(picture))
        frame = av.AudioFrame.from_ndarray(hiss(1, 48000), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


WRITERS = {
    **dict.fromkeys(
        ["a.ogg", "a.w64", "a.caf", "a.au", "a.rf64", "a.aiff", "a.voc"],
        lambda path: soundfile.write(path, hiss(48000), 16000),
    ),
    "a.sph": lambda path: soundfile.write(path, hiss(48000), 16000, format="NIST"),
    "a.opus": lambda path: encode(path, "libopus"),
    "a.webm": lambda path: encode(path, "libopus"),
    "a.mka": lambda path: encode(path, "flac"),
    "a.wma": lambda path: encode(path, "wmav2"),
    "a.aac": lambda path: encode(path, "aac"),
    "a.tta": lambda path: encode(path, "tta"),
    "fragments.m4a": lambda path: encode(path, "aac", movflags="empty_moov", frag_duration="500000"),
    "longer picture.mkv": lambda path: encode(path, "flac", picture_seconds=9),
}


def result_seconds(path):
    infer(ENHANCER, path, "--output_dir", path.parent / "out")
    return soundfile.info(path.parent / "out" / f"{path.stem}.wav").duration


@pytest.mark.parametrize("name", WRITERS)
def test_a_whole_file_is_read_and_a_cut_one_refused(tmp_path, capsys, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert result_seconds(path) == pytest.approx(3, abs=0.15)
    assert "warning" not in capsys.readouterr().err
    content = path.read_bytes()
    for share in (0.5, 0.93):
        path.write_bytes(content[: round(share * len(content))])
        with pytest.raises(SystemExit, match="1"):
            result_seconds(path)
        assert f"{name}: it is truncated" in capsys.readouterr().err


def test_a_browsers_recording_states_no_size_and_is_read(tmp_path):
    encode(tmp_path / "a.webm", "libopus", live="1")
    assert result_seconds(tmp_path / "a.webm") == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("kind", ["caf", "au"])
def test_a_file_that_was_written_to_a_pipe_is_read(tmp_path, kind):
    with open(tmp_path / f"a.{kind}", "wb") as file:
        encode(SimpleNamespace(write=file.write, name=file.name), "pcm_s16be")
    assert result_seconds(tmp_path / f"a.{kind}") == 3


def test_two_wav_files_in_one_are_refused(tmp_path, capsys):
    path = save(tmp_path / "a.wav", hiss(8000))
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(SystemExit, match="1"):
        result_seconds(path)
    assert "a second WAV file is appended" in capsys.readouterr().err


@pytest.mark.parametrize("offset", [0, 0.2])
def test_channels_that_cancel_are_refused_by_a_mono_task(tmp_path, capsys, offset):
    stereo = np.stack([VOICE, -VOICE]) + offset
    bad = save(tmp_path / "set/bad.wav", stereo)
    save(tmp_path / "set/one side.wav", [VOICE, 0 * VOICE])
    with pytest.raises(SystemExit, match="1"):
        infer(UNITS, bad.parent, "--units", "--output_dir", tmp_path / "out")
    assert "bad.wav: the channels cancel" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["one side.txt"]
    with pytest.raises(UserError, match="the channels cancel"):
        Model(UNITS)(stereo, 16000, units=True)
    train("enhance", tmp_path / "run", f"--dataset {bad.parent} --noise_dataset demo --max_steps 1")
    assert f"skipped {bad}: the channels cancel" in capsys.readouterr().out
    files = score(FIXTURES / "extender", bad.parent, tmp_path, "--input_rate", 8000)["files"]
    assert ["the channels cancel" in file.get("error", "") for file in files] == [True, False]


@pytest.mark.parametrize("channels", [3, 5, 6, 8])
def test_a_voice_in_the_centre_channel_reaches_a_stereo_model(tmp_path, channels):
    surround = np.zeros((channels, len(VOICE)))
    surround[2] = VOICE
    save(tmp_path / "a.wav", surround)
    (item,) = data.cache_items(data.find([str(tmp_path)], "speech", DataArgs(), "train"), "Data", 16000, 2)
    np.testing.assert_allclose(item.parts["audio"].read(), np.stack([VOICE, VOICE]) / 2**0.5, atol=1e-4)


def write_pairs(folder, names, clean_gain=1, noisy_gain=1):
    for seed, name in enumerate(names):
        save(folder / f"clean/{name}.wav", clean_gain * VOICE)
        save(folder / f"noisy/{name}.wav", noisy_gain * (VOICE + 0.3 * hiss(len(VOICE), seed=seed)))
    return folder


@pytest.mark.parametrize(
    ("gains", "cause"),
    [
        ((-1, 1), "opposite polarity"),
        ((1, 0), "noisy half is silent"),
        ((1, 1e-4), "noisy half is silent"),
        ((0, 1), "clean half is silent"),
    ],
)
def test_a_broken_pair_is_named_and_left_out(tmp_path, capsys, gains, cause):
    pairs = write_pairs(write_pairs(tmp_path / "set", ["good"]), ["bad"], *gains)
    run = train("enhance", tmp_path / "run", f"--dataset {pairs}")
    (skipped,) = [line for line in capsys.readouterr().out.splitlines() if "skipped" in line]
    assert "bad.wav" in skipped and cause in skipped
    assert rows(run, "loss")[-1]["loss"] < 1
    assert cause in score(run, pairs, tmp_path)["files"][0]["error"]


def test_a_silent_estimate_of_speech_gets_the_worst_scores(tmp_path):
    pairs = write_pairs(tmp_path / "set", ["a", "b"])
    muted = shutil.copytree(pairs / "noisy", tmp_path / "muted")
    save(muted / "a.wav", 0 * VOICE)
    found = score(muted, pairs, tmp_path, "--task", "enhance")
    worst = {"pesq": 1, "si_sdr": -150, "stoi": 0, "ssnr": -10, "csig": 1, "cbak": 1, "covl": 1}
    assert found["files"][0]["model"] == pytest.approx(worst)
    assert {summary["scored"] for summary in found["summaries"][str(muted)].values()} == {2}


def test_a_silent_model_gets_the_worst_scores_in_validation(tmp_path, monkeypatch):
    monkeypatch.setattr("models.bandsplit.BandSplit.infer", lambda model, wave: 0 * wave[:, None])
    (row,) = rows(train("enhance", tmp_path, "--max_steps 1"), "valid/pesq")
    assert (row["valid/pesq"], row["valid/si_sdr"]) == (1, -150)


@pytest.mark.parametrize("task", ["bwe", "separate", "vqvae", "svc"])
def test_silence_has_every_score_that_a_copy_has(tmp_path, short_sets, task):
    dataset = short_sets / ("songs" if task == "separate" else "speech")
    flags = {"separate": ["--museval"], "bwe": []}.get(task, ["--speaker", "bass", "--recogniser", "none"])
    copies = shutil.copytree(dataset, tmp_path / "copies")
    for path in copies.rglob("*.wav"):
        save(tmp_path / "muted" / path.relative_to(copies), 0 * load(path)[0], 48000)
    found = [score(tmp_path / name, dataset, tmp_path, "--task", task, *flags) for name in ("copies", "muted")]
    for copy, muted in zip(found[0]["files"], found[1]["files"], strict=True):
        lacking = [{name for name, value in file["model"].items() if value is None} for file in (copy, muted)]
        assert lacking[0] == lacking[1]
    assert not found[1]["model"].get("in_tune")


@pytest.mark.parametrize(("task", "layout"), [("enhance", "pairs"), ("bwe", "speech"), ("separate", "songs")])
def test_a_delayed_output_is_not_scored(tmp_path, short_sets, capsys, task, layout):
    late = shutil.copytree(short_sets / layout / ("noisy" if task == "enhance" else ""), tmp_path / "late")
    for path in late.rglob("*.wav"):
        save(path, np.pad(load(path)[0][0], (480, 0)), 48000)
    with pytest.raises(UserError, match="no file could be scored"):
        score(late, short_sets / layout, tmp_path, "--task", task)
    assert "10.0 ms" in capsys.readouterr().err


def test_a_model_for_one_bandwidth_takes_another_only_when_told(tmp_path, short_sets, capsys):
    flags = [FIXTURES / "mdctgan", save(tmp_path / "a.wav", hiss(800), 8000), "--output_dir", tmp_path / "out"]
    with pytest.raises(SystemExit, match="1"):
        infer(*flags)
    assert "trained only for 8000 Hz" in capsys.readouterr().err
    infer(*flags, "--input_rate", 16000)
    with pytest.raises(UserError, match="trained only for --input_rate 16000"):
        score(flags[0], short_sets / "speech", tmp_path, "--input_rate", 8000)


def test_each_excerpt_of_a_file_has_its_own_bandwidth(tmp_path):
    narrow = np.fft.irfft(np.fft.rfft(hiss(48000))[:4000], 48000)
    save(tmp_path / "a.wav", np.concatenate([hiss(48000), narrow]), 48000)
    (item,) = data.cache_items(data.find([str(tmp_path)], "speech", DataArgs(), "train"), "Data", 48000)
    assert [clip_bandwidth(item.parts["audio"].part(start, 48000)) for start in (48000, 0)] == [4000, 24000]


def test_calls_are_damaged_with_torchaudios_resampler_too(tmp_path, monkeypatch):
    save(tmp_path / "set/a.wav", buzz(220) + hiss(28800), 48000)
    flags = f"--dataset {tmp_path / 'set'} --resampler torchaudio --call_share 1 --max_steps 2"
    damaged = weights(train_preset("bwe", "paper", tmp_path / "damaged", flags))
    monkeypatch.setattr("tasks.bwe.data.degrade_calls", lambda wide, *rest: wide)
    intact = weights(train_preset("bwe", "paper", tmp_path / "intact", flags))
    assert any(not damaged[name].equal(intact[name]) for name in damaged)


@pytest.mark.parametrize("flag", ["--shifts", "--batch_size"])
def test_absurd_sizes_are_refused(tmp_path, short_sets, flag):
    with pytest.raises(UserError, match=f"{flag} must be .* at most"):
        infer(FIXTURES / "htdemucs", short_sets / "input.wav", "--output_dir", tmp_path, flag, 10**9)
    with pytest.raises(UserError, match=r"--shifts must be .* at most"):
        score(FIXTURES / "htdemucs", short_sets / "songs", tmp_path, "--shifts", 10**9)
