"""Files as people have them, and data sets at their smallest."""

import math

import av
import numpy as np
import pytest
from huggingface_hub import ModelCard
from support import TINY, assert_same, hiss, infer, load, rows, save, score, snr, train, voice_flags, weights

from common import demo
from common.audio import open_sound, resample
from common.errors import UserError

VOICE = demo.voice(np.random.default_rng(0), "alto", 1.5).astype(np.float32)
STEMS = ("drums", "vocals")


def encode(path, codec, audio=VOICE, picture=None, **options):
    """`picture` is the codec of a cover or a video, which comes before the audio."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options, metadata_encoding="latin-1") as container:
        container.metadata["title"] = "Café"
        if picture:
            video = container.add_stream(picture, width=16, height=16, pix_fmt="yuvj420p")
        stream = container.add_stream(codec, rate=demo.RATE, layout="mono")
        stream.codec_context.qscale = codec == "libmp3lame"  # a variable bit rate
        if picture:
            container.mux([*video.encode(av.VideoFrame(16, 16, "yuvj420p")), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = demo.RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def piped(path):
    """A WAV file whose writer could not go back to fill in the sizes."""
    content = bytearray(save(path, VOICE, demo.RATE, "PCM_16").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    return path


WRITERS = {
    "header.mp3": lambda path: encode(path, "libmp3lame"),
    "no header.MP3": lambda path: encode(path, "libmp3lame", write_xing="0"),
    "cover.mp3": lambda path: encode(path, "libmp3lame", picture="mjpeg"),
    "test take [1].m4a": lambda path: encode(path, "aac"),
    "video.mp4": lambda path: encode(path, "aac", picture="mjpeg"),
    "голос.opus": lambda path: encode(path, "libopus"),
    "latin tag é.wav": lambda path: encode(path, "pcm_s24le"),
    "tagged.flac": lambda path: encode(path, "flac"),
    "piped.wav": piped,
    "vorbis.ogg": lambda path: save(path, VOICE, demo.RATE, "VORBIS"),
    "phone.wav": lambda path: save(path, resample(VOICE, demo.RATE, 8000), 8000, "ULAW"),
    "8 bit.wav": lambda path: save(path, VOICE, 44_101, "PCM_U8"),
    "six.rf64": lambda path: save(path, np.tile(VOICE, (6, 1)), 192_000, "PCM_32"),
    "stereo.aiff": lambda path: save(path, [VOICE, VOICE / 2], demo.RATE, "PCM_16"),
    "quiet.wav": lambda path: save(path, VOICE * 1e-5, demo.RATE),
    "clipped.wav": lambda path: save(path, (VOICE * 30).clip(-1, 1), demo.RATE, "PCM_16"),
    "offset.wav": lambda path: save(path, VOICE + 0.3, demo.RATE),
    "10 ms.wav": lambda path: save(path, hiss(480), demo.RATE),
    "silence.wav": lambda path: save(path, np.zeros(4800), demo.RATE),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """`odd` holds every kind of file, and `plain` a float WAV of what each decodes to."""
    folder = tmp_path_factory.mktemp("zoo")
    for name, write in WRITERS.items():
        sound = open_sound(write(folder / "odd" / "alto" / name))
        save((folder / "plain" / "alto" / name).with_suffix(".wav"), sound.read(), sound.rate)
    for name in ("._x.wav", ".DS_Store", "notes.txt"):
        (folder / "odd" / "alto" / name).write_text("clutter")
    return folder


def laid_out(task, files, folder):
    """Flags for a data set of links to the files, in the task's layout."""
    for file in files:
        for name in [f"{file.stem}/{stem}{file.suffix}" for stem in STEMS] if task == "separate" else [file.name]:
            (folder / "alto" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "alto" / name).symlink_to(file)
    return f"--dataset {folder}" + " --noise_dataset demo" * (task == "enhance")


@pytest.mark.parametrize("name", list(WRITERS)[:10])
def test_the_whole_sound_is_decoded(zoo, name):
    audio = open_sound(zoo / "odd" / "alto" / name).read()[0]
    delay = 1105 * (name == "no header.MP3")  # the encoder's, which only a header tells
    assert 0 <= len(audio) - len(VOICE) < 2400
    assert snr(VOICE, audio[delay : delay + len(VOICE)]) > 10


@pytest.mark.slow
@pytest.mark.parametrize("task", TINY)
def test_any_file_gives_what_a_plain_wav_gives(zoo, tmp_path, task):
    runs = []
    for kind in ("odd", "plain"):
        files = [path for path in (zoo / kind / "alto").glob("[!.]*") if path.suffix != ".txt"]
        runs.append(train(task, tmp_path / kind, f"{laid_out(task, files, tmp_path / f'{kind}_set')} --batch_size 8"))
        infer(runs[0], zoo / kind, "--output_dir", tmp_path / f"{kind}_out")
    assert_same(*map(weights, runs))
    odd, plain = (sorted((tmp_path / f"{kind}_out").rglob("*.wav")) for kind in ("odd", "plain"))
    assert len(odd) == len(WRITERS) * (len(STEMS) if task == "separate" else 1)
    for first, second in zip(odd, plain, strict=True):
        np.testing.assert_array_equal(load(first)[0], load(second)[0])
        assert load(first)[0].any() == ("silence" not in str(first))
    flags = ["--recogniser", "none"] * bool(voice_flags(task))
    if task == "enhance":
        for kind in ("odd", "plain"):
            for role in ("clean", "noisy"):
                laid_out(task, list((tmp_path / f"{kind}_set" / "alto").iterdir()), tmp_path / f"{kind}_pairs" / role)
    sets = (tmp_path / f"{kind}_{'pairs' if task == 'enhance' else 'set'}" for kind in ("odd", "plain"))
    first, second = (score(runs[0], folder, tmp_path, *flags)["model"] for folder in sets)
    assert first == pytest.approx(second)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), [*((task, "10 ms.wav") for task in TINY), ("svc", "piped.wav")])
def test_one_file_is_a_data_set(zoo, tmp_path, task, name):
    flags = laid_out(task, [zoo / "odd" / "alto" / name], tmp_path / "set")
    run = train(task, tmp_path / "run", f"{flags} --report true")
    assert math.isfinite(rows(run, "loss")[-1]["loss"])
    assert (run / "best" / "model.safetensors").exists()
    assert (run / "report.html").exists()


@pytest.mark.parametrize("task", TINY)
def test_nothing_but_silence_is_refused(zoo, tmp_path, task):
    with pytest.raises(UserError, match="no usable audio"):
        train(task, tmp_path / "run", laid_out(task, [zoo / "odd" / "alto" / "silence.wav"], tmp_path / "set"))


@pytest.mark.parametrize(
    "name", ["latin tag é.wav", "six.rf64", "stereo.aiff", "tagged.flac", "header.mp3", "test take [1].m4a"]
)
def test_a_truncated_file_is_named(zoo, enhancer, tmp_path, capsys, name):
    content = (zoo / "odd" / "alto" / name).read_bytes()
    save(tmp_path / "in" / "whole.wav", VOICE)
    (tmp_path / "in" / name).write_bytes(content[: len(content) * 6 // 10])
    with pytest.raises(SystemExit, match="1"):
        infer(enhancer, tmp_path / "in", "--output_dir", tmp_path / "out")
    assert f"{name}: it " in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["whole.wav"]
    train("enhance", tmp_path / "run", f"--dataset {tmp_path / 'in'} --noise_dataset demo --max_steps 1")
    assert f"skipped {tmp_path / 'in' / name}: it " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rate", "channels", "message"), [(999, 1, "outside 1000"), (800_000, 1, "outside 1000"), (8000, 65, "")]
)
def test_unreal_rates_and_channel_counts_are_refused(tmp_path, rate, channels, message):
    with pytest.raises(UserError, match=message or r"limit is 64|cannot be decoded"):
        open_sound(save(tmp_path / "a.wav", hiss(channels, 100), rate))


def test_names_stay_text_in_the_report_and_the_card(tmp_path):
    name = "<img src=x>[a](b)"
    for stem in (name, "vocals"):
        save(tmp_path / "<b>songs" / "song" / f"{stem}.wav", VOICE)
    run = train("separate", tmp_path / "<i>run", f"--dataset {tmp_path / '<b>songs'} --max_steps 1 --report true")
    page = (run / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    prose = [line for line in ModelCard.load(run / "best" / "README.md").text.splitlines() if line[:4] != "    "]
    assert not any(markup in "\n".join([page, *prose]) for markup in ("<img src=x", "<b>", "<i>"))
    assert "[a](b)" not in "\n".join(prose)
