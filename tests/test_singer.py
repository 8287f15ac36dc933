"""The `small` singing model: its analysis and synthesis, its strangers, and its base model. All audio is synthetic."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import ENCODER, arguments, assert_same, band, hiss, infer, load, rows, save, save_tiny_base, train, weights

import train_svc
from common import checkpoint, demo, metrics
from common.audio import Sound
from common.errors import UserError
from models import features
from models.analysis import analyse, split_envelope
from models.singer import Singer, SingerConfig
from models.synthesiser import Synthesiser, gate_by_voicing, point_frequencies
from tasks.loading import load_checkpoint
from tasks.svc import base_model
from tasks.svc.augment import perturbed_content
from tasks.svc.features import frame_phases
from tasks.svc.inference import AnalysedVocal, encoder_of
from tasks.svc.scoring import buzz, content_distance

RATE, HOP, POINTS, FRAMES = 44100, 512, 128, 60
HERTZ = point_frequencies(POINTS, RATE)
FORMANT = -3 + 2 * torch.exp(-(((HERTZ - 2000) / 600) ** 2))  # a log magnitude


def sung(f0, aperiodicity, voicing=1.0):
    """A steady note of the envelope FORMANT, and its F0 and voicing."""
    f0, voicing = np.full(FRAMES, f0, np.float32), np.full(FRAMES, voicing, np.float32)
    envelopes = split_envelope(FORMANT, torch.full((POINTS,), aperiodicity)).expand(1, FRAMES, 2, POINTS)
    envelopes = gate_by_voicing(envelopes, torch.tensor(voicing)[None])
    phase = torch.tensor(frame_phases(f0, 0, HOP / RATE)).float()
    noise = torch.randn(1, FRAMES * HOP)
    parts = Synthesiser(RATE, HOP, POINTS).synthesise(envelopes, torch.tensor(f0)[None], phase[None], noise)
    return parts[0].numpy(), f0, voicing


@pytest.mark.parametrize("hertz", [110, 330])
@pytest.mark.parametrize("aperiodicity", [0.02, 0.3])
def test_analysis_finds_the_envelope_and_the_noise_that_were_synthesised(hertz, aperiodicity):
    parts, f0, voicing = sung(hertz, aperiodicity)
    envelope, found = (x[5:-5] for x in analyse(parts.sum(0), f0, voicing, RATE, HOP, POINTS))
    speech_band = HERTZ < 6000
    assert (envelope.mean(0) - FORMANT)[speech_band].abs().max() < 0.2  # 1.7 dB
    assert found[:, speech_band].median() == pytest.approx(aperiodicity, rel=0.35)


def test_the_gate_turns_harmonics_into_noise_of_the_same_power():
    voiced, unvoiced = (sung(200, 0.01, voicing)[0].var(1) for voicing in (1, 0))
    assert voiced[0] > 50 * voiced[1]
    assert unvoiced[0] < 1e-6 * unvoiced[1]
    assert unvoiced.sum() == pytest.approx(voiced.sum(), rel=0.15)


@pytest.mark.parametrize(("name", "module"), [("source_filter", "retired"), ("singer", "singer")])
def test_a_stored_model_does_not_buzz_on_an_s(name, module, tmp_path, monkeypatch):
    vowel = sung(200, 0.01)[0].sum(0)
    source = np.concatenate([vowel, band(hiss(RATE // 2), RATE, 4000, 9000), vowel])
    flags = ["--speaker", "bass", "--content_model", ENCODER, "--output_dir", tmp_path / "out"]

    def added_periodicity():
        infer(ENCODER.parent / name, save(tmp_path / "in.wav", source, RATE), *flags)
        return buzz(Sound.of(source, RATE), Sound.of(load(tmp_path / "out/in.wav")[0], RATE))

    assert added_periodicity() < 0.08
    monkeypatch.setattr(f"models.{module}.gate_by_voicing", lambda envelopes, voicing: envelopes)
    assert added_periodicity() > 0.2


def test_a_stranger_sings_other_notes_for_longer_and_stays_on_the_frames():
    parts, f0, voicing = sung(200, 0.01)
    wave = parts.sum(0) * (np.arange(FRAMES * HOP) >= 30 * HOP)  # it begins at frame 30
    spectra = np.stack(analyse(wave, f0, voicing, RATE, HOP, POINTS))
    heard = []

    def level_at_times(audio, times):
        heard.append(audio)
        return np.array([audio[int(time * 16000) :][:160].std() for time in times])

    for seed in range(4):
        levels = perturbed_content(voicing, spectra, RATE, HOP, level_at_times, np.random.default_rng(seed))
        assert len(levels) == FRAMES
        assert abs((levels > 0.3).argmax() - 30) <= 1
    assert np.mean([len(audio) for audio in heard]) > 1.2 * len(wave) * 16000 / RATE
    notes = [features.pitch([audio / 10], np.array([len(audio) / 16000 - 0.15]))[0][0] for audio in heard]
    assert max(notes) > 1.5 * min(notes)


@pytest.mark.parametrize("width", [16, 512])
def test_bf16_features_are_close_to_fp32s(tmp_path, width):
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sizes |= {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    audio, times = 10 * hiss(10240), np.arange(20) / 50
    exact, rough = (features.ContentEncoder(str(tmp_path), 1, torch.device("cpu"), x)(audio, times) for x in (0, 1))
    assert np.std(rough - exact) < 0.05 * exact.std()
    assert np.array_equal(rough, exact) == (width == 16)


@pytest.fixture(scope="module")
def soloist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soloist")
    save(folder / "alto/take.wav", demo.voice(np.random.default_rng(0), "alto", 3), demo.RATE)
    return f"--dataset {folder} --strangers 1"


@pytest.fixture(scope="module")
def tiny_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    for seed, name in enumerate(("bass", "soprano")):
        save(folder / "data" / name / "take.wav", demo.voice(np.random.default_rng(seed), name, 3), demo.RATE)
    flags = f"--dataset {folder / 'data'} --strangers 1 --max_steps 40 --warmup_steps 2 --learning_rate 2e-2"
    base_model.save_without_singers(str(train("svc", folder / "run", flags)), folder / "model")
    return folder / "model"


@pytest.fixture
def shipped(tiny_base, monkeypatch):
    monkeypatch.setattr(Singer, "base_model", str(tiny_base))


def test_a_base_model_holds_no_singer(tiny_base):
    for folder in (str(tiny_base), "pretrained/svc"):
        tensors = checkpoint.read_weights(folder)
        assert checkpoint.read_config(folder)["settings"]["singers"] == []
        assert [len(tensors[name]) for name in ("embeddings", "timbres", "voices.kept", "voices.median_f0")] == [0] * 4
    with pytest.raises(UserError, match="already holds a model"):
        base_model.save_without_singers(str(tiny_base.parent / "run"), tiny_base)


def test_a_base_model_says_that_it_cannot_sing(tiny_base, tmp_path):
    with pytest.raises(UserError, match=r"holds no voice.*--voice.*train_svc.py"):
        infer(tiny_base, save(tmp_path / "in.wav", hiss(3000), RATE), "--output_dir", tmp_path / "out")


def test_a_run_starts_from_the_base_unless_told_not_to(shipped, tiny_base, soloist, tmp_path, capsys):
    flags = f"{soloist} --max_steps 1 --warmup_steps 0 --learning_rate 1e-9"
    tuned = train("svc", tmp_path / "tuned", flags)
    assert f"Starting from the base model {tiny_base}" in capsys.readouterr().out
    shared = {name: tensor for name, tensor in checkpoint.read_weights(str(tiny_base)).items() if len(tensor)}
    assert_same({name: weights(tuned)[name] for name in shared}, shared, atol=1e-6)
    assert checkpoint.trained_on(str(tiny_base)) < checkpoint.trained_on(str(tuned))

    scratch = train("svc", tmp_path / "scratch", f"{flags} --from_scratch true")
    assert "base model" not in capsys.readouterr().out
    assert rows(tuned, "loss")[0]["loss"] < rows(scratch, "loss")[0]["loss"]
    rates = [rows(run, "loss")[0]["learning_rate"] for run in (tuned, scratch)]
    assert rates[0] == pytest.approx(arguments("svc", tmp_path).base_rate * rates[1], rel=1e-6, abs=0)


class WithGain(Singer):
    def __init__(self, config: SingerConfig):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, frames):
        envelope, log_aperiodicity = super().forward(frames)
        return self.gain * envelope, log_aperiodicity


def test_a_subclass_starts_from_the_base_too(shipped, tiny_base, soloist, tmp_path, monkeypatch):
    monkeypatch.setattr(train_svc.PRESETS["small"], "network", WithGain)
    tuned = weights(train("svc", tmp_path, f"{soloist} --max_steps 1 --learning_rate 1e-9"))
    assert_same(tuned["head.weight"], checkpoint.read_weights(str(tiny_base))["head.weight"], atol=1e-6)
    assert tuned["gain"] == 1
    assert tuned["timbres"].any()


def test_a_run_from_the_base_resumes_exactly(shipped, soloist, tmp_path):
    flags = f"{soloist} --decay_share 0 --eval_every 2"
    train("svc", tmp_path / "resumed", f"{flags} --max_steps 2")
    assert_same(*(weights(train("svc", tmp_path / name, flags)) for name in ("resumed", "whole")))


def test_a_model_that_does_not_fit_the_base_says_why(shipped, soloist, tmp_path, capsys):
    train("svc", tmp_path, f"{soloist} --max_steps 1 --width 8")
    assert "Training from scratch, since the base model" in (output := capsys.readouterr().out)
    assert "has another --width." in output


def test_the_best_model_is_chosen_by_the_voice_and_the_words(tiny_base):
    record = checkpoint.read_record(tiny_base.parent / "run/best")
    scores = record["scores"]
    assert record["by"] == "conversion_error"
    assert scores["conversion_error"] == scores["stranger_distance"] * scores["content_distance"]
    assert scores["stranger_distance"] != scores["mel_distance"]
    assert all(metrics.variant(name) for name in scores)


def test_content_distance_is_zero_for_a_copy_and_not_for_other_sounds(tiny_base, monkeypatch):
    model, _ = load_checkpoint(str(tiny_base.parent / "run"))
    wave = demo.voice(np.random.default_rng(5), "alto", 1)
    vocal = AnalysedVocal(model, encoder_of(model), Sound.of(0.1 * wave, demo.RATE))
    monkeypatch.setattr(vocal, "convert", lambda *_: vocal.source)
    assert content_distance(vocal, 0) < 1e-3
    monkeypatch.setattr(vocal, "convert", lambda *_: Sound.of(vocal.source.read()[:, ::-1].copy(), RATE))
    assert content_distance(vocal, 0) > 0.1


def test_a_run_stops_when_the_words_outweigh_the_voice_and_reports_it(soloist, tmp_path, monkeypatch, capsys):
    voice, words = iter([1, 4, 3.5, 3.4, 3.3, 3.2]), iter([0.2, 0.2, 0.2, 0.25, 0.3, 0.35])
    monkeypatch.setattr(train_svc.svc, "perturbed_mel_distance", lambda *_: next(voice))
    monkeypatch.setattr(train_svc.svc, "content_distance", lambda *_: next(words))
    flags = f"{soloist} --max_steps 50 --eval_every 1 --stop_after 2 --keep_snapshots 0"
    flags += f" --init_from {save_tiny_base(tmp_path / 'base')}"
    run = train("svc", tmp_path / "run", f"{flags} --max_steps 3")
    train("svc", run, f"{flags} --report true")  # the count goes on across a resume
    assert [checkpoint.read_record(run / name)["step"] for name in ("best", "last")] == [2, 4]
    assert "Stopped early: 2 validations brought no better conversion_error" in capsys.readouterr().out
    report = (run / "report.html").read_text()
    assert "Use best/, from step 2 of 4" in report
    assert "But it is no better than the model that the run began with" in report


def test_a_run_from_random_weights_is_not_stopped_early():
    run = SimpleNamespace(history=SimpleNamespace(init_settings={}), stop=pytest.fail, done=False, step=1000)
    vars(run).update(is_main=True, models=SimpleNamespace(best={"step": 1}), args=SimpleNamespace(eval_every=1))
    assert train_svc.svc.stop_if_stale(run, 3) is None


@pytest.mark.parametrize("hertz", [1250, 2000])
def test_a_note_above_the_singers_formants_is_no_hiss(hertz):
    def harmonic_share(config):
        model = Singer(replace(config, width=8, depth=1, content_width=4)).eval()
        model.timbres[0] = torch.where(HERTZ < 900, 2.0, -2.0)
        model.head.bias.data = torch.cat([torch.zeros(POINTS), torch.full((POINTS,), -2.0)])  # 2% is noise
        f0 = np.full(FRAMES, hertz, np.float32)
        frames = {
            "f0": f0,
            "phase": frame_phases(f0, 0, HOP / RATE),
            "voicing": f0 / hertz,
            "noise": hiss(FRAMES * HOP),
        }
        frames |= {"loudness": np.full(FRAMES, 0.1), "content": hiss(FRAMES, 4), "envelope": hiss(FRAMES, POINTS)}
        frames["noise"] = 10 * frames["noise"]
        batch = {name: torch.tensor(array).float()[None] for name, array in frames.items()}
        output = model.infer(batch | {"singer": torch.tensor([0])})[0, 0, 2 * HOP : -2 * HOP].detach().numpy()
        power = np.abs(np.fft.rfft(output * np.hanning(len(output)))) ** 2
        harmonics = np.fft.rfftfreq(len(output), 1 / RATE) / hertz
        return power[(harmonics > 0.5) & (np.abs(harmonics - harmonics.round()) < 0.03)].sum() / power.sum()

    preset = train_svc.PRESETS["small"].model
    assert harmonic_share(preset) > 0.9
    assert harmonic_share(replace(preset, pure_fundamental=False)) < 0.5
    assert checkpoint.read_config("pretrained/svc")["settings"]["pure_fundamental"]


@pytest.mark.parametrize("preset", ["small", "paper --width 8 --decoder_width 16 --harmonics 4 --wave_critic 0"])
def test_another_encoder_of_the_same_width_is_refused(soloist, tmp_path, preset):
    encoder = shutil.copytree(ENCODER, tmp_path / "encoder")
    flags = f"{soloist} --preset {preset} --content_model {encoder}"
    run = train("svc", tmp_path / "run", f"{flags} --max_steps 1")
    tensors = safetensors.torch.load_file(encoder / "model.safetensors")
    others = {name: tensor.flip(0).contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(others, encoder / "model.safetensors", {"format": "pt"})

    with pytest.raises(UserError, match=r"content_(model|digest)"):
        train("svc", run, flags)
    if preset == "small":
        with pytest.raises(UserError, match="--content_model must be like"):
            infer(run, save(tmp_path / "in.wav", hiss(3000), RATE), "--output_dir", tmp_path / "out")


@pytest.mark.parametrize("flags", ["", "--preset small"])
def test_a_model_of_the_earlier_network_is_fine_tuned_with_its_own_loss(tmp_path, flags):
    args = arguments("svc", tmp_path, f"--init_from {ENCODER.parent / 'source_filter'} {flags}")
    assert (args.network.__name__, args.objective.__name__, args.speeds) == (
        "SourceFilter",
        "source_filter_losses",
        (0.8, 1.25),
    )
