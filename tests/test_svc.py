import json
import math
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import (
    ENCODER,
    arguments,
    assert_gradients_match,
    assert_infers_and_scores,
    assert_resumes_exactly,
    assert_same,
    band,
    count,
    gradients,
    hiss,
    infer,
    load,
    parts,
    rows,
    save,
    score,
    snr,
    train,
    train_in_two,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_svc
from common import checkpoint, data, demo
from common.audio import Sound, resample
from common.data import folder_items
from common.errors import UserError
from models import features
from models.layers import slice_segments
from models.sovits import SoVits, SoVitsConfig
from models.sovits_parts import Attention
from models.synthesiser import pulses
from models.voices import HOP, VoiceConfig, Voices, oscillator
from tasks.loading import load_checkpoint
from tasks.svc.data import split_on_silence
from tasks.svc.features import (
    TARGET_RMS,
    extract_content,
    extract_tracks,
    frame_phases,
    frame_rms,
)
from tasks.svc.inference import AnalysedVocal, encoder_of
from tasks.svc.scoring import mel_decibels, mel_distance, pitch_scores

RATE = 44100
PAPER = "--preset paper --width 8 --decoder_width 16 --harmonics 4 --critic_width 4"
CPU = torch.device("cpu")


def note(hertz, seconds, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return (0.1 * sum(np.sin(2 * np.pi * hertz * n * time) / n for n in range(1, 5))).astype(np.float32)


def heard_pitch(audio):
    f0, voicing = features.pitch([resample(audio, RATE, 16000)], np.arange(0.1, len(audio) / RATE - 0.1, 0.05))
    assert voicing.mean() > 0.5
    return np.median(f0)


@pytest.fixture(scope="module")
def choir(tmp_path_factory):
    """Two synthetic voices, and little enough of them to extract at once."""
    folder = tmp_path_factory.mktemp("choir")
    for seed, name in enumerate(("bass", "soprano")):
        save(folder / name / "take.wav", demo.voice(np.random.default_rng(seed), name, 5), demo.RATE)
    return f"--dataset {folder}"


@pytest.fixture(scope="module")
def singer(tmp_path_factory, choir):
    flags = f"{choir} --strangers 1 --max_steps 80 --batch_size 4 --warmup_steps 5 --learning_rate 2e-2"
    return train("svc", tmp_path_factory.mktemp("singer"), flags)


@pytest.fixture(scope="module")
def paper(tmp_path_factory, choir):
    flags = f"{choir} {PAPER} --max_steps 2 --spectral_norm --log_every 1 --max_eval_files 2 --report true"
    return train("svc", tmp_path_factory.mktemp("paper"), flags)


def convert(run, folder, audio, *flags, speaker="bass"):
    infer(run, save(folder / "in.wav", audio, RATE), "--speaker", speaker, "--output_dir", folder / "out", *flags)
    (result,), rate = load(folder / "out" / "in.wav")
    assert rate == RATE
    return result


def vocal_of(run, audio):
    model, _ = load_checkpoint(str(run), "cpu")
    return AnalysedVocal(model, encoder_of(model), audio)


def tiny_sovits(frames=40):
    """With no zero weights, so that every path carries a signal."""
    torch.manual_seed(0)
    model = SoVits(SoVitsConfig(content_width=6, kept_frames=4, width=8, depth=1, decoder_width=16, dropout=0))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    f0 = 200 + 20 * torch.rand(1, frames)
    batch = {"content": torch.randn(1, frames, 6), "f0": f0, "voicing": torch.ones(1, frames)}
    batch |= {"phase": torch.tensor(frame_phases(f0[0].numpy(), 0, HOP / RATE)).float()[None]}
    batch |= {"noise": torch.randn(1, frames * HOP), "wave": 0.1 * torch.randn(1, frames * HOP)}
    return model, batch | {"singer": torch.tensor([0]), "mask": torch.ones(1, frames), "contour_scale": torch.ones(1)}


def test_paper_has_the_published_sizes():
    model = SoVits(SoVitsConfig(content_width=256, kept_frames=4, singers=tuple(map(str, range(200)))))
    assert (count(model), count(train_svc.MultiPeriodDiscriminator())) == (35_316_339, 46_747_132)


def test_relative_attention_against_its_definition():
    attention, x = Attention(6, causal=False, dropout=0), torch.randn(1, 6, 11)
    query, key, value = attention.inputs(x[0].T).view(11, 3, 2, 3).unbind(1)

    def shifted(vectors, table, i):
        return torch.stack([vectors[j] + (table[j - i + 4] if abs(j - i) <= 4 else 0) for j in range(11)])

    mixed = []
    for i in range(11):
        shares = ((shifted(key, attention.near_keys, i) * query[i]).sum(-1) / 3**0.5).softmax(0)
        mixed.append((shares[..., None] * shifted(value, attention.near_values, i)).sum(0).flatten())
    torch.testing.assert_close(attention(x, torch.ones(1, 1, 11))[0].T, attention.output(torch.stack(mixed)))


def test_the_flow_inverts():
    model, _ = tiny_sovits()
    z, singer, mask = torch.randn(1, 8, 9), torch.randn(1, 8, 1), torch.ones(1, 1, 9)
    assert not torch.allclose(model.flow(z, singer, mask), z, atol=1e-3)
    torch.testing.assert_close(model.flow(model.flow(z, singer, mask), singer, mask, inverse=True), z)


def test_synthesising_a_stretch_gives_the_harmonics_of_the_whole():
    model, batch = tiny_sovits()
    whole = model(batch, torch.tensor([0]), 40).harmonics
    for start in (0, 13, 20):
        stretch = model(batch, torch.tensor([start]), 20).harmonics[:, :-HOP]  # the last frame has no pitch to glide to
        torch.testing.assert_close(stretch, slice_segments(whole, torch.tensor([start * HOP]), 19 * HOP))


def test_padding_changes_no_loss():
    model, batch = tiny_sovits()
    batch["wave"][:, 25 * HOP :] = 0
    short = {name: x[:, : x.shape[1] * 25 // 40] if x.ndim > 1 else x for name, x in batch.items()}
    batch["mask"][:, 25:] = 0
    assert_same(*(model(x, torch.tensor([2]), 20)[3:] for x in (batch, short)), rtol=1e-4)


@pytest.mark.parametrize("term", ["predicted_f0", "predicted_mel"])
def test_the_predictors_leave_the_encoder_alone(term):
    model, batch = tiny_sovits()
    model(batch, torch.tensor([0]), 20)._asdict()[f"{term}_error"].backward()
    reached = {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None}
    assert reached == {"singers", *(["f0_predictor", "contour_in"] if term == "predicted_f0" else ["mel_predictor"])}


def test_the_prior_does_not_hear_the_f0_predictor():
    model, batch = tiny_sovits()
    first, second = (model(batch | {"contour_scale": torch.tensor([x])}, torch.tensor([0]), 20) for x in (1.0, 50.0))
    assert first.kl == second.kl
    assert first.predicted_f0_error != second.predicted_f0_error


def test_harmonic_64_is_still_pure_after_an_hour():
    frames = 3600 * RATE // HOP
    phase = frame_phases(np.full(frames, 440, np.float32), 0, HOP / RATE)[-8:]
    cycles = oscillator(torch.full((1, 8), 440.0), torch.tensor(phase).float()[None], RATE)[1][0].numpy()
    exact = np.arange((frames - 8) * HOP, frames * HOP) * 440 % RATE / RATE
    assert snr(np.sin(128 * np.pi * exact), np.sin(128 * np.pi * cycles)) > 60


@pytest.mark.parametrize("hertz", [70, 1400])
def test_pulses_have_unit_power_and_nothing_between_their_harmonics(hertz):
    cycles = torch.arange(RATE) * hertz % RATE / RATE
    wave = pulses(torch.full((RATE,), float(hertz)), cycles - cycles.round(), RATE).numpy()
    energy = np.abs(np.fft.rfft(wave)) ** 2
    assert wave.var() == pytest.approx(1, abs=0.1)
    assert energy[hertz::hertz].sum() / energy.sum() > 1 - 1e-6


@pytest.mark.parametrize("hertz", [70, 440, 1400])
def test_pitch_is_followed_from_bass_to_whistle(hertz):
    assert abs(1200 * math.log2(heard_pitch(note(hertz, 1)) / hertz)) < 25


def test_pitch_agrees_with_a_real_annotation(real):
    folder = real / "singing/unseen/vocadito_S1"
    times, hertz = np.loadtxt(folder / "vocadito_1_f0.csv", delimiter=",").T
    (audio,), rate = load(folder / "vocadito_1.flac")
    f0, _ = features.pitch([resample(audio / audio.std() / 10, rate, 16000)], times[hertz > 0])
    assert np.mean(np.abs(1200 * np.log2(f0 / hertz[hertz > 0])) < 50) > 0.95


def test_pitch_agrees_with_a_synthetic_melody():
    """An octave's glide with vibrato, under noise."""
    time = np.arange(2 * 16000) / 16000
    hertz = 150 * 2 ** (time / 2 + 0.04 * np.sin(2 * np.pi * 5 * time))
    phase = 2 * np.pi * np.cumsum(hertz) / 16000
    audio = 0.1 * sum(np.sin(n * phase) / n for n in range(1, 9)) + hiss(len(time)) / 10
    frames = slice(1600, -1600, 160)
    f0, _ = features.pitch([audio.astype(np.float32)], time[frames])
    assert np.mean(np.abs(1200 * np.log2(f0 / hertz[frames])) < 50) > 0.95


def test_loudness_is_centred_and_in_rms():
    audio = np.concatenate([np.zeros(300 * HOP), np.ones(20 * HOP + 1)]).astype(np.float32)
    level = frame_rms(Sound.of(audio, RATE).blocks(), HOP)
    assert len(level) == 321
    np.testing.assert_allclose(level[[297, 300, 303]], [0, 0.5**0.5, 1], atol=1e-6)


def test_content_stays_on_its_frames_at_any_speed():
    def encoder(audio, times):
        return audio[(times * 16000).astype(int)]

    step = np.repeat(np.float32([0, TARGET_RMS]), 50 * HOP + HOP // 2)
    for speed in (0.8, 1, 1.25):
        assert (extract_content(step, RATE, HOP, encoder, speed) > 0.5).argmax() == 51


def test_blend_moves_towards_the_singers_nearest_frames():
    voices = Voices(VoiceConfig(content_width=2, kept_frames=8, singers=("a", "b")))
    voices.remember(1, torch.tensor([[4.0, 1]] * 4 + [[-1.0, 4]] * 4), 100)
    assert voices.blend(torch.tensor([[2.0, 0], [0, 2]]), 1, 0.5).tolist() == [[3, 0.5], [-0.5, 3]]


def test_a_take_is_cut_at_its_silences_and_loses_no_sound(tmp_path):
    take = np.concatenate([note(200, 7), np.zeros(RATE // 5), note(200, 6), np.zeros(20 * RATE), note(300, 23)])
    items = folder_items(save(tmp_path / "take.wav", take, RATE), "speech")
    clips = data.clips(split_on_silence(data.cache_items(items, "Data", RATE)[0]))
    assert 7 < clips[0].seconds < 7.2
    assert max(clip.seconds for clip in clips) <= 10.01
    assert sum(clip.seconds for clip in clips) < 37.5
    assert sum(np.square(clip.read(), dtype=float).sum() for clip in clips) == pytest.approx(take @ take, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Hubert", "WavLM"])
def test_other_encoders_train_and_convert(tmp_path, choir, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 1, "intermediate_size": 8}
    whole = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(conv_dim=[4] * 7, **sizes))
    whole.eval().save_pretrained(tmp_path / "encoder")
    audio = hiss(3200)
    wanted = whole(torch.from_numpy(np.pad(audio, 40))[None], output_hidden_states=True).hidden_states[2][0]
    found = features.ContentEncoder(str(tmp_path / "encoder"), 2, CPU)(audio, (np.arange(10) + 0.5) / 50)
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-5)

    run = train(
        "svc",
        tmp_path / "run",
        f"{choir} --content_model {tmp_path / 'encoder'} --content_layer 2 --strangers 0 --max_steps 1",
    )
    before = convert(run, tmp_path, note(200, 0.5))
    moved = (tmp_path / "encoder").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="check --content_model"):
        convert(run, tmp_path, note(200, 0.5))
    assert np.array_equal(convert(run, tmp_path, note(200, 0.5), "--content_model", moved), before)
    with pytest.raises(UserError, match="--content_model must be like"):
        convert(run, tmp_path, note(200, 0.5), "--content_model", ENCODER)


def test_an_unfit_encoder_is_named(tmp_path, choir):
    transformers.BertConfig().save_pretrained(tmp_path / "text")
    with pytest.raises(UserError, match="does not encode waveforms"):
        train("svc", tmp_path / "run", f"{choir} --content_model {tmp_path / 'text'}")
    with pytest.raises(UserError, match="--content_layer must be between 1 and 2"):
        train("svc", tmp_path / "run", f"{choir} --content_layer 3")


def test_features_are_extracted_once_and_again_for_a_changed_encoder(tmp_path, choir, monkeypatch):
    encoder, calls = shutil.copytree(ENCODER, tmp_path / "encoder"), []
    monkeypatch.setattr("tasks.svc.data.extract_tracks", lambda *values: calls.append(1) or extract_tracks(*values))
    counts = []
    for name in ("first", "second", "changed"):
        if name == "changed":
            os.utime(encoder / "model.safetensors", (1, 1))
        train("svc", tmp_path / name, f"{choir} --content_model {encoder} --strangers 0 --max_steps 1")
        counts.append(len(calls))
    assert counts == [3, 3, 6]  # two phrases for training, and one for validation


def test_small_learns_and_is_scored(singer, choir, tmp_path):
    untrained = rows(train("svc", tmp_path / "run", f"{choir} --strangers 1 --max_steps 1"), "valid/mel_distance")[0]
    assert rows(singer, "valid/mel_distance")[-1]["valid/mel_distance"] < 0.8 * untrained["valid/mel_distance"]
    scores = score(singer, choir.split()[1], tmp_path, "--recogniser", "none", "--judge_dataset", choir.split()[1])
    assert scores["model"]["in_tune"] > 0.8
    assert {"mel_distance", "pitch_cents", "voicing", "buzz"} <= scores["model"].keys()


def test_the_singer_id_decides_the_voice(singer, choir, tmp_path):
    def timbre(audio):
        mel = mel_decibels(Sound.of(audio, RATE))[20:]  # from 750 Hz up, as the model sings no noise around F0
        return mel.mean(1) - mel.mean()

    takes = {name: load(Path(choir.split()[1]) / name / "take.wav") for name in ("bass", "soprano")}
    real = {name: resample(audio[0], rate, RATE) for name, (audio, rate) in takes.items()}
    distances = {}
    for name in real:  # both at the soprano's pitch, so that only the id differs
        sung = convert(singer, tmp_path, real["bass"], "--transpose", 24, speaker=name)
        distances[name] = np.abs(timbre(sung) - timbre(real["soprano"])).mean()
    assert distances["soprano"] < distances["bass"]


def test_scores_against_known_values():
    source = {"f0": np.full(4, 100.0), "voicing": np.array([1, 1, 1, 0])}
    sung = {"f0": 200 * 2 ** (np.array([20, -80, 0, 0]) / 1200), "voicing": np.array([1, 1, 0, 0])}
    wanted = {"pitch_cents": 50, "in_tune": 1 / 3, "voicing": 0.75}
    assert pitch_scores(source, sung, 12) == pytest.approx(wanted)
    loud, quiet = (Sound.of(gain * hiss(16000), 16000) for gain in (1, 0.1))
    assert mel_distance(loud, quiet) == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(
    ("hertz", "speaker", "flag", "semitones"),
    [(220, "bass", "0", 0), (220, "bass", "-5", -5), (440, "bass", "auto", -24), (130, "soprano", "auto", 12)],
)
def test_transposition(singer, tmp_path, capsys, hertz, speaker, flag, semitones):
    result = convert(singer, tmp_path, note(hertz, 1), "--transpose", flag, speaker=speaker)
    assert 12 * math.log2(heard_pitch(result) / hertz) == pytest.approx(semitones, abs=0.3)
    assert (f"transposing by {semitones:+}" in capsys.readouterr().out) == (flag == "auto")


@pytest.mark.parametrize("run", ["singer", "paper"])
def test_dynamics_and_length_are_the_sources(request, tmp_path, run):
    source = np.concatenate([note(200, 0.5) * gain for gain in (0.02, 0.5, 0.1)])[:-7]
    result = convert(request.getfixturevalue(run), tmp_path, source)
    assert len(result) == len(source)
    for start in (5000, 27000, 49000):
        levels = [np.square(x[start : start + 12000]).mean() for x in (source, result)]
        assert 10 * math.log10(levels[1] / levels[0]) == pytest.approx(0, abs=1)


@pytest.mark.parametrize("run", ["singer", "paper"])
def test_silence_and_tiny_clips_convert(request, tmp_path, run):
    assert not convert(request.getfixturevalue(run), tmp_path, np.zeros(3000)).any()
    assert len(convert(request.getfixturevalue(run), tmp_path, hiss(3))) == 3


def test_chunks_join_without_a_click_or_a_phase_jump(singer):
    time = np.arange(9 * RATE + 100) / RATE
    vocal = vocal_of(singer, Sound.of(0.1 * np.sin(2 * np.pi * (180 * time + 4 * time**2)), RATE))
    vocal.encoder = lambda audio, times: np.zeros((len(times), 16), np.float32)  # alike in any chunk
    whole = vocal.convert(0, 3).read()[0]
    vocal.model.chunk_seconds = 3.1
    assert np.abs(vocal.convert(0, 3).read()[0] - whole).max() < 0.01 * whole.std()


@pytest.mark.slow
def test_memory_does_not_grow_with_a_vocal(singer):
    peaks = []
    for seconds in (25, 75):
        tracemalloc.start()
        vocal = vocal_of(singer, Sound(RATE, 1, lambda n=seconds: (note(200, 1)[None] for _ in range(n))))
        assert sum(block.shape[1] for block in vocal.convert(0).blocks()) == seconds * RATE
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.15 * peaks[0]


def test_each_flag_changes_the_voice_and_nothing_else_does(paper, tmp_path):
    source = note(200, 0.5) + hiss(RATE // 2) / 10
    trained = shutil.copytree(paper / "best", tmp_path / "model")
    config, tensors = checkpoint.read_config(str(trained)), weights(paper, "best")
    plain = convert(trained, tmp_path, source)
    assert np.array_equal(convert(trained, tmp_path, source, "--noise_scale", 0.4, "--blend", 0), plain)
    for flags in (["--blend", 1], ["--noise_scale", 0], ["--auto_f0"]):
        first, second = (convert(trained, tmp_path, source, *flags) for _ in range(2))
        assert np.array_equal(first, second)
        assert not np.array_equal(first, plain)
    assert tensors["voices.kept"].shape == (2, config["settings"]["kept_frames"], 16)


def test_automatic_f0_is_what_is_sung(paper):
    vocal = vocal_of(paper, Sound.of(note(200, 8), RATE))
    vocal.model.own_f0 = lambda frames: torch.full_like(frames["f0"], 150)
    harmonic = vocal.convert(0, 12, auto_f0=True, parts=True).read()[1]
    assert band(harmonic, RATE, 295, 305).std() > 10 * max(band(harmonic, RATE, x - 5, x + 5).std() for x in (150, 400))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speaker", "tenor"], "one of bass, soprano"),
        (["--transpose", "up"], "--transpose takes auto"),
        (["--transpose", "nan"], "--transpose takes auto"),
        (["--blend", "2"], "--blend must"),
        (["--auto_f0"], "need a paper model"),
        (["--units"], "does not apply"),
    ],
)
def test_bad_flags_are_named(singer, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        convert(singer, tmp_path, note(200, 0.1), *flags)


def test_paper_logs_all_its_terms_audio_and_pictures(paper):
    terms = {"mel", "dsp_mel", "dsp_stft", "adversarial", "features", "kl", "predicted_mel", "predicted_f0"}
    row = rows(paper, "loss")[0]
    assert {name[5:] for name in row if name.startswith("loss_")} == terms | {"discriminator"}
    assert row["loss"] == pytest.approx(sum(row[f"loss_{name}"] for name in terms))
    tags = EventAccumulator(str(paper / "tensorboard")).Reload().Tags()
    assert set(tags["audio"]) == {
        "source, sung by bass",
        "converted to bass",
        "converted to soprano, +12 semitones",
        "harmonic part of the resynthesis",
        "noise part of the resynthesis",
    }
    assert {"pitch", "mel/source", "mel/output"} <= set(tags["images"])


def test_the_rate_falls_each_epoch(tmp_path):
    save(tmp_path / "data" / "a.wav", note(200, 1.2), RATE)  # four segments
    flags = f"--dataset {tmp_path / 'data'} {PAPER} --epoch_decay 0.5 --log_every 1 --max_steps 5 --learning_rate 1e-3"
    flags += " --judged_frames 4"
    rates = [row["learning_rate"] for row in rows(train("svc", tmp_path / "run", flags), "loss")]
    assert rates == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("--wave_critic 1 --critic_width 4 --strangers 1", 4), (f"{PAPER} --gradient_accumulation_steps 2", 4)],
)
def test_both_networks_resume_exactly(short_sets, tmp_path, flags, steps):
    run = assert_resumes_exactly("svc", tmp_path, f"--dataset {short_sets / 'speech'} {flags}", steps)
    assert_infers_and_scores("svc", run, short_sets, tmp_path)
    assert len(parts(run)["optimizer"]["param_groups"]) == 2


@pytest.mark.slow
def test_two_processes_with_accumulation_match_one_large_batch(tmp_path):
    for name, hertz in (("low", 120), ("high", 300)):  # whole segments, so that every batch has as many frames
        save(tmp_path / "data" / name / "a.wav", note(hertz, 1) + hiss(RATE) / 10, RATE)
    flags = f"--dataset {tmp_path / 'data'} {PAPER} --dropout 0 --max_steps 1"
    one = train("svc", tmp_path / "one", f"{flags} --batch_size 4")
    two = train_in_two("svc", tmp_path / "two", f"{flags} --batch_size 1 --gradient_accumulation_steps 2")
    assert_gradients_match(two, one, 1e-3)


def test_new_singers_join_the_known_ones(singer, tmp_path):
    save(tmp_path / "data" / "alto" / "a.wav", note(260, 1), RATE)
    flags = f"--dataset {tmp_path / 'data'} --init_from {singer} --max_steps 1 --learning_rate 1e-9"
    run = train("svc", tmp_path / "run", flags)
    assert json.loads((run / "best/config.json").read_text())["settings"]["singers"] == ["bass", "soprano", "alto"]
    old, new = weights(singer, "best"), weights(run)
    assert new["voices.median_f0"][2] == pytest.approx(260, rel=0.01)
    assert_same(old, {name: new[name][: len(tensor)] for name, tensor in old.items()}, atol=1e-6)
    with pytest.raises(UserError, match="has learned from --content_layer 1"):
        train("svc", tmp_path / "other", f"{flags} --content_layer 2")


def test_a_copied_loss_makes_no_audio_either(tmp_path, choir, monkeypatch):
    """Synthesis would double the time of a step."""
    results = []

    def my_losses(model, batch, args):
        results.append(train_svc.small_losses(model, batch, args))
        assert batch["wave"].shape == batch["noise"].shape == (2, args.frames * HOP)
        return results[-1]

    monkeypatch.setattr(train_svc.PRESETS["small"], "objective", my_losses)
    train("svc", tmp_path, f"{choir} --strangers 1 --max_steps 1")
    assert [wave for _, wave in results] == [None]


@pytest.mark.parametrize("flags", ["--speeds 3", "--judged_frames 999", "--swap_share 2"])
def test_bad_training_flags_are_named(tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        arguments("svc", tmp_path, flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [("--wave_critic 1 --critic_width 4 --strangers 0 --optimizer adamw", 0.02), (f"{PAPER} --dropout 0", 0.4)],
)
def test_bf16_gives_the_gradients_of_fp32(short_sets, tmp_path, flags, tolerance):
    """The measured errors are under 0.004, but 0.27 for paper's generator, mostly in its decoder's last stages."""
    flags = f"--dataset {short_sets / 'speech'} {flags} --max_steps 1 --clip_norm 0"
    fp32 = train("svc", tmp_path / "fp32", flags)
    bf16 = train("svc", tmp_path / "bf16", f"{flags} --mixed_precision bf16")
    assert math.isfinite(rows(bf16, "loss")[0]["grad_norm"])
    generator_error, discriminator_error = (
        (found - expected).norm() / expected.norm()
        for found, expected in zip(gradients(bf16), gradients(fp32), strict=True)
    )
    assert 0 < generator_error < tolerance
    assert 0 < discriminator_error < 0.02
