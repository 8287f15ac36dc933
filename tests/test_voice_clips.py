"""--voice, in infer.py, score.py and the Python API. The audio is synthetic, and the base model is tiny."""

import numpy as np
import pytest
import torch
from support import ENCODER, ROOT, buzz, hiss, infer, load, save, save_tiny_base, score

from common import demo
from common.errors import UserError
from models.singer import Singer, SingerConfig
from package.api import Model
from tasks.loading import load_checkpoint
from tasks.svc import voice
from tasks.svc.inference import encoder_of

RATE = 48000


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def vocal(tmp_path):
    return save(tmp_path / "vocal.wav", buzz(220), RATE)


@pytest.fixture
def clip(tmp_path):
    return save(tmp_path / "clips/me.wav", buzz(110, 5), RATE)


def treble_share(audio, rate):
    power = np.abs(np.fft.rfft(audio)) ** 2
    return power[np.fft.rfftfreq(len(audio), 1 / rate) > 1500].sum() / power.sum()


def test_the_result_takes_the_clips_timbre_and_octave(base, vocal, clip, tmp_path, capsys):
    dull = save(tmp_path / "dull.wav", np.convolve(buzz(110, 5), np.hanning(64) / 32, "same"), RATE)
    shares = []
    for file in (clip, dull):
        infer(base, vocal, "--voice", file, "--transpose", "auto", "--output_dir", tmp_path / file.stem)
        assert "transposing by -12" in capsys.readouterr().out
        (result,), rate = load(tmp_path / file.stem / "vocal.wav")
        assert len(result) == round(0.6 * rate)
        shares.append(treble_share(result, rate))
    assert shares[0] == pytest.approx(treble_share(buzz(110, 5), RATE), rel=0.5)
    assert shares[1] < shares[0] / 10


def test_the_cover_of_a_mono_array_keeps_both_channels_of_the_accompaniment(base, clip, tmp_path):
    backing = save(tmp_path / "band.wav", hiss(2, RATE), RATE)
    cover, _ = Model(base)(buzz(220), RATE, voice=clip, accompaniment=backing)
    assert cover.shape == (2, RATE)


def test_the_last_layer_learns_what_the_hidden_features_tell(base):
    model = Singer(SingerConfig(width=16, depth=1, content_width=8)).eval()
    frames = {"content": torch.randn(1, 500, 8), "singer": torch.tensor([0])}
    frames |= {"loudness": torch.full((1, 500), 0.1), "voicing": torch.ones(1, 500)}
    with torch.no_grad():
        before, _ = model(frames)
        target = before[0] + 1 + model._hidden(frames)[0] @ torch.randn(16, 128)
        model.fit_head(frames, target, torch.full((500, 128), 0.05))
        after, log_aperiodicity = model(frames)
    assert (after - target).square().mean() < 0.1 * (before - target).square().mean()
    assert log_aperiodicity.exp().median() == pytest.approx(0.05, rel=0.2)


def test_python_gives_the_commands_samples_and_fits_a_voice_once(base, vocal, clip, tmp_path, monkeypatch):
    infer(base, vocal, "--voice", clip.parent, "--output_dir", tmp_path / "out")
    analysed = []
    analyse = voice._analyse
    monkeypatch.setattr(voice, "_analyse", lambda *values: analysed.append(1) or analyse(*values))
    sing = Model(base, "cpu", voice=str(clip))
    for _ in range(2):
        np.testing.assert_array_equal(sing(load(vocal)[0], RATE)[0], load(tmp_path / "out/vocal.wav")[0])
    assert len(analysed) == 1

    save(clip, buzz(330, 5.5), RATE)
    assert not np.array_equal(sing(load(vocal)[0], RATE)[0], load(tmp_path / "out/vocal.wav")[0])
    assert sing.network.config.singers == ()


def test_short_files_add_up_and_a_silent_one_is_left_out(base, tmp_path):
    files = [save(tmp_path / f"{hertz}.wav", buzz(hertz, 2.6), RATE) for hertz in (200, 202)]
    files.append(save(tmp_path / "rest.wav", np.zeros(RATE), RATE))
    model, _ = load_checkpoint(str(base))
    assert voice.with_voice(model, encoder_of(model), files).voices.median_f0.item() == pytest.approx(201, rel=0.03)


@pytest.mark.parametrize(
    ("audio", "message"),
    [(buzz(110, 3), "too short, at 3.00 s"), (np.zeros(6 * RATE), "is silent"), (hiss(6 * RATE), "is unvoiced")],
    ids=["short", "silent", "unvoiced"],
)
def test_a_useless_clip_is_refused_with_the_cause(base, vocal, tmp_path, audio, message):
    with pytest.raises(UserError, match=message):
        infer(base, vocal, "--voice", save(tmp_path / "me.wav", audio, RATE), "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_flags_that_cannot_work_are_refused(base, vocal, clip, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.wav").write_text("not audio")
    for model, flags, message in [
        (base, [tmp_path / "absent.wav"], "--voice .* does not exist"),
        (base, [tmp_path / "empty"], "holds no audio files"),
        (base, [tmp_path / "text.wav"], r"--voice .*text\.wav cannot be read"),
        (base, [clip, "--speaker", "alto"], "give only one"),
        (ROOT / "tests/fixtures/singer", [clip, "--content_model", ENCODER], "needs a base model"),
    ]:
        with pytest.raises(UserError, match=message):
            infer(model, vocal, "--output_dir", tmp_path / "out", "--voice", *flags)


@pytest.mark.parametrize("flag", ["--voice", "--accompaniment"])
def test_no_result_replaces_the_clip_or_the_accompaniment(base, vocal, clip, tmp_path, flag):
    precious = save(tmp_path / "out/vocal.wav", buzz(110, 5), RATE)
    with pytest.raises(UserError, match="is an input"):
        infer(base, vocal, "--voice", clip, flag, precious, "--output_dir", precious.parent, "--overwrite")


def test_score_gives_a_base_model_the_voice(base, clip, tmp_path):
    save(tmp_path / "test/alto/take.wav", demo.voice(np.random.default_rng(0), "alto", 1), demo.RATE)
    flags = ["--voice", clip, "--speaker", "me", "--recogniser", "none", "--transpose", "auto"]
    assert score(base, tmp_path / "test", tmp_path, *flags)["model"]["in_tune"] > 0.7
