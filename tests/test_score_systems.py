"""score.py on several systems, on folders of outputs, and on bad input."""

import json
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
from support import ENCODER, ROOT, hiss, infer, load, save

import score as score_script
from common import demo
from common.audio import resample
from common.errors import UserError
from common.metrics import ratio_db
from tasks.scoring import neural
from tasks.separate.scoring import stem_scores

FIXTURES = ROOT / "tests/fixtures"
ENHANCER = FIXTURES / "band_split"


@pytest.fixture(autouse=True)
def without_extra(monkeypatch):
    """The same results, and the same speed, whether or not the extra is installed."""
    for module in ("speechmos", "speechmos.dnsmos", "distillmos", "resemblyzer"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture
def score(tmp_path):
    def run(*words):
        score_script.main(*score_script.parse_args([*map(str, words), "--json", str(tmp_path / "scores.json")]))
        return json.loads((tmp_path / "scores.json").read_text())

    return run


def voice(name, seed=0, rate=16000):
    return resample(demo.voice(np.random.default_rng(seed), name, 1.0).astype(np.float32), demo.RATE, rate)


@pytest.fixture
def pairs(tmp_path):
    for seed, (name, noise) in enumerate({"hum_0": 0.1, "hum_1": 0.1, "street_0": 0.5}.items()):
        clean = voice("alto", seed)
        save(tmp_path / "set/clean" / f"{name}.wav", clean)
        save(tmp_path / "set/noisy" / f"{name}.wav", clean + noise * hiss(len(clean), seed=seed))
    return tmp_path / "set"


@pytest.fixture
def voices(tmp_path):
    for seed, name in enumerate(["alto", "bass"]):
        save(tmp_path / "voices" / name / f"{name}_0.wav", voice(name, seed, 48000), 48000)
    return tmp_path / "voices"


def assert_scores_alike(found, ignored=(), tolerance=1e-3):
    """The second system, a folder, has every score of the first but those `ignored`."""
    network, folder = found["systems"].values()
    assert folder == pytest.approx({name: network[name] for name in network if name not in ignored}, abs=tolerance)
    assert not any("error" in file for file in found["files"])


@pytest.mark.parametrize(("given", "kind"), [("noisy", "wav"), ("", "flac")])
def test_a_folder_of_enhanced_speech_scores_as_its_checkpoint(score, pairs, tmp_path, given, kind):
    infer(ENHANCER, pairs / given, "--output_dir", tmp_path / "out", "--format", kind)
    assert_scores_alike(score(ENHANCER, tmp_path / "out", "--dataset", pairs), tolerance=0.01)


def test_a_folder_of_stems_scores_as_its_checkpoint_and_as_whole_arrays_do(score, tmp_path):
    stems = hiss(2, 2, 100_000) * np.float32([1, 0.3])[:, None, None]
    for name, audio in {"a": stems[0], "b": stems[1], "mixture": stems.sum(0)}.items():
        save(tmp_path / "set/song" / f"{name}.wav", audio, 44100)
    infer(FIXTURES / "hybrid_demucs", tmp_path / "set/song/mixture.wav", "--output_dir", tmp_path / "out/song")
    found = score(FIXTURES / "hybrid_demucs", tmp_path / "out", "--dataset", tmp_path / "set", "--museval")
    assert_scores_alike(found)
    estimates = np.stack([load(tmp_path / f"out/song/mixture/{name}.wav")[0] for name in "ab"])
    expected = stem_scores("ab", stems, estimates)
    for name, stem, estimate in zip("ab", stems, estimates, strict=True):
        seconds = [np.s_[:, :44100], np.s_[:, 44100:88200]]
        expected[f"museval_sdr_{name}"] = np.median([ratio_db(stem[at], (stem - estimate)[at]) for at in seconds])
    assert found["files"][0]["model"] == pytest.approx(expected, abs=1e-4)


def test_a_separator_that_gives_nan_is_not_scored(score, tmp_path, monkeypatch, capsys):
    for name, audio in zip("ab", hiss(2, 2, 10_000), strict=True):
        save(tmp_path / "set/song" / f"{name}.wav", audio, 44100)
    monkeypatch.setattr("models.HybridDemucs.infer", lambda self, wave: wave[:, None].repeat(1, 2, 1, 1) * np.nan)
    with pytest.raises(UserError, match="no file could be scored"):
        score(FIXTURES / "hybrid_demucs", "--dataset", tmp_path / "set")
    assert "the model gave NaN" in capsys.readouterr().err


def test_a_folder_of_extended_speech_scores_as_its_checkpoint(score, voices, tmp_path):
    for path in voices.rglob("*.wav"):
        save(tmp_path / "narrow" / path.relative_to(voices), resample(load(path)[0], 48000, 16000))
    infer(FIXTURES / "extender", tmp_path / "narrow", "--output_dir", tmp_path / "out")
    found = score(FIXTURES / "extender", tmp_path / "out", "--dataset", voices)
    assert_scores_alike(found, tolerance=0.01)
    assert found["baseline"] == found["baselines"]["plain resampling"]
    assert found["baselines"]["fixed envelope"]["lsd"] < found["baseline"]["lsd"]


@pytest.mark.parametrize("task", ["vqvae", "svc"])
@pytest.mark.parametrize("one_target", [False, True])
def test_a_folder_of_conversions_scores_as_its_checkpoint(score, voices, tmp_path, capsys, task, one_target):
    model = FIXTURES / {"vqvae": "fsq_units", "svc": "source_filter"}[task]
    encoder = ["--content_model", ENCODER] if task == "svc" else []
    folders = {"bass": "out"} if one_target else {"alto": "out/alto", "bass": "out/bass"}
    for speaker, folder in folders.items():
        infer(model, voices, "--speaker", speaker, "--output_dir", tmp_path / folder, *encoder)
    flags = ["--speakers", "alto", "bass", "--recogniser", "none", *encoder, *["--speaker", "bass"] * one_target]
    found = score(model, tmp_path / "out", "--dataset", voices, *flags)
    assert_scores_alike(found, ignored=["bitrate", "perplexity", "code_usage", "speaker_from_units"])
    assert {"vqvae": "speaker_from_units", "svc": "buzz"}[task] in found["baselines"]["unconverted source"]
    assert ("buzz" in found["model"]) == (task == "svc")
    assert "pip install -r requirements-metrics.txt" in capsys.readouterr().err

    alone = score(tmp_path / "out", "--task", task, "--dataset", voices, *flags)
    assert alone["model"] == found["systems"][str(tmp_path / "out")]


def test_differences_and_groups(score, pairs, capsys):
    clean, noisy = str(pairs / "clean"), str(pairs / "noisy")
    found = score(clean, noisy, "--task", "enhance", "--dataset", pairs, "--group_by", "prefix")
    assert found["systems"][noisy] == found["baseline"]
    assert found["differences"][noisy]["noisy input"]["si_sdr"] == {"mean": 0, "interval": 0, "scored": 3, "missing": 0}
    gain = found["model"]["ssnr"] - found["baseline"]["ssnr"]
    assert found["differences"][clean][noisy]["ssnr"]["mean"] == pytest.approx(gain)
    values = [file["baseline"]["si_sdr"] for file in found["files"]]
    by_group = {group: means["si_sdr"] for group, means in found["groups"][noisy].items()}
    assert by_group == pytest.approx({"hum": np.mean(values[:2]), "street": values[2]})
    printed = capsys.readouterr().out
    assert f"minus {noisy}" in printed
    assert "Mean si_sdr by group (higher is better)" in printed


def test_bad_outputs_are_named_counted_and_left_out_of_every_column(score, pairs, tmp_path, capsys):
    out = shutil.copytree(pairs / "noisy", tmp_path / "out")
    (out / "hum_0.wav").unlink()
    save(out / "hum_1.wav", hiss(8000))
    found = score(pairs / "noisy", out, "--task", "enhance", "--dataset", pairs)
    printed = capsys.readouterr()
    assert "1 files scored, 2 could not be" in printed.out
    assert f"2 missing or unusable in {out}: hum_0, hum_1" in printed.out
    assert "hum_0.* is missing" in found["files"][0]["errors"][str(out)]
    assert "lasts 0.50 s, not 1.00 s" in found["files"][1]["error"]
    assert found["model"] == found["files"][2]["model"]


def test_a_folder_may_leave_a_singers_own_phrase_untransposed(score, tmp_path):
    def tone(hertz):
        return sum(0.05 * np.sin(2 * np.pi * hertz * k * np.arange(32000) / 16000) / k for k in range(1, 9))

    for source in ("ann", "bob"):
        save(tmp_path / f"set/{source}/a.wav", tone(200) + 0.01 * hiss(32000))
        for target in ("ann", "bob"):
            save(tmp_path / f"out/{target}/{source}/a.wav", tone(200 if target == source else 400))
    flags = ["--task", "svc", "--dataset", tmp_path / "set", "--transpose", 12, "--recogniser", "none"]
    found = score(tmp_path / "out", *flags)["model"]
    assert found["in_tune"] > 0.95 and "mel_distance" in found


def test_recordings_without_references(score, pairs, monkeypatch):
    monkeypatch.setattr(neural, "_DistillMos", lambda device: lambda audio: {"mos": float(audio.std())})
    level = np.mean([load(path)[0].std() for path in (pairs / "noisy").iterdir()])
    plain = score(pairs / "noisy", "--metrics", "mos")
    assert (plain["model"], plain["baseline"]) == ({"mos": pytest.approx(level)}, {})
    enhanced = score(ENHANCER, "--dataset", pairs / "noisy", "--metrics", "mos")
    assert enhanced["baseline"] == plain["model"] != enhanced["model"]
    assert set(score(FIXTURES / "extender", "--dataset", pairs / "noisy", "--metrics", "mos")["model"]) == {"mos"}
    assert {"mos", "pesq"} <= set(score(ENHANCER, "--dataset", pairs, "--metrics", "mos")["model"])


@pytest.fixture
def item_file(tmp_path):
    lines = ["#file onset offset #phone prev-phone next-phone speaker"]
    for name in ("alto", "bass"):
        lines += [f"{name}_0 0.0 0.5 a l r {name}", f"{name}_0 0.5 1.0 b l r {name}"]
    (tmp_path / "test.item").write_text("\n".join(lines))
    return tmp_path / "test.item"


def test_abx_of_units_and_of_feature_files(score, voices, item_file, tmp_path):
    texts = {
        "ids": ("1 1 2 2", "1 1 1 2 2 2"),
        "swapped": ("1 1 2 2", "2 2 1 1"),
        "vectors": ("1 0\n0 1", "1 0.2\n0.3 1"),
        "one value a frame": ("-1.1\n0.9", "-0.8\n1.2"),
    }
    for folder, contents in texts.items():
        for name, text in zip(("alto", "bass"), contents, strict=True):
            (tmp_path / folder / name).mkdir(parents=True)
            (tmp_path / folder / name / f"{name}_0.txt").write_text(text)
    networks = [FIXTURES / "fsq_units", FIXTURES / "vqvae"]
    found = score(*networks, *(tmp_path / folder for folder in texts), "--dataset", voices, "--abx", item_file)
    errors = [means["abx"] for means in found["systems"].values()]
    assert errors[2:] == [0, 1, 0, 0]
    assert all(0 <= error <= 1 for error in [*errors[:2], found["baseline"]["abx"]])
    assert "bitrate" in found["model"]
    (tmp_path / "ids/alto/alto_0.txt").write_text("1 2 " * 25)
    with pytest.raises(UserError, match="another frame rate"):
        score(tmp_path / "ids", "--task", "vqvae", "--dataset", voices, "--abx", item_file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a l r alto", "a l alto", "line 2 must have seven columns"),
        ("0.0 0.5", "0.5 0.1", "line 2 must have 0 <= onset < offset"),
        ("bass_0", "tenor_0", "--dataset lacks: tenor_0"),
        ("r bass", "r alto", "no ABX triplet"),
    ],
)
def test_a_bad_item_file(score, voices, item_file, old, new, message):
    item_file.write_text(item_file.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        score(FIXTURES / "fsq_units", "--dataset", voices, "--abx", item_file)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{enhancer}", "--dataset is required"),
        ("{enhancer} --metrics mos", "--dataset is required"),
        ("{set}/noisy --dataset {set}", "give --task"),
        ("{set}/noisy --dataset {set} --task denoise", "--task must be one of"),
        ("{set}/typo --dataset {set}", "no model at"),
        ("{enhancer} {extender} --dataset {set}", "one task"),
        ("{enhancer} --task bwe --dataset {set}", "one task"),
        ("{enhancer} {voices} --dataset {set}", "neither a model nor outputs for this test set"),
        ("{enhancer} --dataset {voices}", "no clean references.*--metrics"),
        ("{enhancer} --dataset {set} --metrics utmos", "takes dnsmos and mos, not utmos"),
        ("{enhancer} --dataset {set} --metrics dnsmos", r'-r requirements-metrics.txt.*pip install "\.\[metrics\]"'),
        ("{enhancer} --dataset {set} --group_by colour", "--group_by"),
        ("{set}/noisy --task separate --dataset {set} --metrics mos", "--metrics does not apply"),
        ("{set}/noisy --task enhance --dataset {set} {set}", "several test files would have the output"),
        ("{set}/noisy --task enhance --dataset {set} --device abacus", "--device abacus"),
        ("{units} --dataset {voices} --speaker nobody", "--speaker must be one of"),
        ("{units} --dataset {voices} --abx nowhere.item", "cannot be read"),
    ],
)
def test_mistakes_end_in_one_line(score, pairs, voices, words, message):
    paths = {"enhancer": ENHANCER, "extender": FIXTURES / "extender", "units": FIXTURES / "fsq_units"}
    with pytest.raises(UserError, match=message) as caught:
        score(*(word.format(set=pairs, voices=voices, **paths) for word in words.split()))
    assert "\n" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["separate", "bwe"])
def test_memory_does_not_grow_with_length(score, tmp_path, monkeypatch, task):
    monkeypatch.setattr("tasks.scoring.streams._SPOOL_BYTES", 1)
    monkeypatch.setattr("tasks.bwe.scoring.pesq", lambda clean, estimate: 1.0)  # which would take most of the time

    def peak_bytes(seconds):
        folder = tmp_path / str(seconds)
        for name in "ab":
            save(folder / "song" / f"{name}.wav", hiss(48000 * seconds), 48000)
        tracemalloc.start()
        score(folder, "--task", task, "--dataset", folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1)  # imports
    assert peak_bytes(42) < peak_bytes(14) + 3e6  # one copy of the added audio would take 5.4 MB
