"""Public corpora as they unpack, metadata files, and songs whose files do not add up."""

import os
import re
import shlex
import unicodedata
from collections import Counter

import av
import numpy as np
import pytest
from support import ROOT, arguments, hiss, load, reset_accelerate, save, score, train
from test_damaged_files import packets, pitch, sweep, tone

from common import data
from common.args import DataArgs
from common.errors import UserError
from tasks.separate import load_songs
from tasks.separate.data import choose_sources

STEMS = ["bass", "drums", "other", "vocals"]
# For each corpus in docs/data.md: some of its files, and what its command must find in them.
CORPORA = {
    "VCTK": (
        [
            f"wav48_silence_trimmed/{speaker}/{speaker}_001_mic{mic}.flac"
            for speaker in ("p225", "s5")
            for mic in (1, 2)
        ],
        "2 speakers in VCTK: p225 (1), s5 (1).",
    ),
    "LIBRISPEECH": (
        [
            "LibriSpeech/train-clean-100/19/198/19-198-0000.flac",
            "LibriSpeech/train-clean-100/26/495/26-495-0000.flac",
            "LibriSpeech/dev-clean/84/121123/84-121123-0000.flac",
            "LibriSpeech/test-clean/61/70968/61-70968-0000.flac",
        ],
        "2 speakers in LIBRISPEECH: 19 (1), 26 (1).",
    ),
    "ZEROSPEECH": (
        [
            "english/train/unit/S015_0361841101.wav",
            "english/train/voice/V001_0000000001.wav",
            "english/train/parallel/voice/V002_0000000002.wav",
            "english/test/S002_0000000003.wav",
        ],
        "3 speakers in ZEROSPEECH: S015 (1), V001 (1), V002 (1).",
    ),
    "ARCTIC": (
        ["cmu_us_bdl_arctic/wav/arctic_a0001.wav", "cmu_us_slt_arctic/wav/arctic_a0001.wav"],
        "2 speakers in ARCTIC: bdl (1), slt (1).",
    ),
    "OPENSINGER": (
        ["ManRaw/0_one/0_one_0.wav", "ManRaw/0_two/0_two_0.wav", "ManRaw/1_one/1_one_0.wav", "WomanRaw/0_x/0_x_0.wav"],
        "3 speakers in OPENSINGER: Man_0 (2), Man_1 (1), Woman_0 (1).",
    ),
    "NUS48E": (
        [f"nus-smc-corpus_48/{singer}/{kind}/01.wav" for singer in ("ADIZ", "JLEE") for kind in ("read", "sing")],
        "2 speakers in NUS48E: ADIZ (1), JLEE (1).",
    ),
    "VOCALSET": (
        ["FULL/female1/scales/belt/f1_a.wav", "FULL/male1/scales/belt/m1_a.wav", "data_by_vowel/a/f1_a.wav"],
        "2 speakers in VOCALSET: female1 (1), male1 (1).",
    ),
    "VOICEBANK": (
        [
            f"DS_10283_2791/{role}_{folder}_wav/{name}_001.wav"
            for role in ("clean", "noisy")
            for folder, name in (("trainset_28spk", "p226"), ("trainset_28spk", "p227"), ("testset", "p232"))
        ],
        "2 speakers in VOICEBANK: p226 (1), p227 (1).",
    ),
    "MUSDB_HQ": (
        [f"musdb18hq/{song}/{stem}.wav" for song in ("train/A", "train/B", "test/C") for stem in [*STEMS, "mixture"]],
        "2 songs in MUSDB_HQ, with the sources bass, drums, other, vocals.",
    ),
    "MUSDB": (
        ["train/A - One.stem.mp4", "train/B - Two.stem.mp4", "test/C - Three.stem.mp4"],
        "2 songs in MUSDB, with the sources bass, drums, other, vocals.",
    ),
}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def find(source, layout="speech", split="train", **flags):
    return data.find([str(source)], layout, DataArgs([str(source)], **flags), split)


def speakers(source, **flags):
    return dict(Counter(item.group for item in find(source, **flags)))


@pytest.mark.parametrize("corpus", CORPORA)
def test_the_manuals_command_finds_what_the_corpus_holds(corpus, tmp_path, monkeypatch, capsys):
    """The files are empty, so nothing can have been decoded."""
    files, found = CORPORA[corpus]
    touch(tmp_path / corpus, *files)
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/data.md").read_text("utf-8")
    task, flags = re.search(rf"train_(\w+)\.py (--dataset {corpus} .*)", manual).groups()
    with pytest.raises(SystemExit, match="0"):
        train(task, tmp_path / "run", f"{shlex.join(shlex.split(flags))} --dry_run")
    assert f"Found {found}" in capsys.readouterr().out
    assert os.listdir(tmp_path) == [corpus]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a/b/ann/1.wav", "a/b/bob/x/1.wav"], {"ann": 1, "bob": 1}),
        (["ann/wav/1.wav", "ann/wav/2.wav"], {"ann": 2}),
        (["ann/1.wav", "ann/old/1.wav", "ann/new/1.wav"], {"ann": 3}),
        (["ann/train/1.wav", "ann/test/2.wav"], {"ann": 1}),
        (["train/wav/ann/1.wav", "train/wav/bob/1.wav", "test/wav/cy/1.wav"], {"ann": 1, "bob": 1}),
        (["x/dev-clean/84/a/1.wav", "x/dev-clean/174/a/1.wav", "x/test-clean/61/a/1.wav"], {"84": 1, "174": 1}),
        (["dev/1.wav", "test/1.wav", "ann/1.wav"], {"ann": 1, "dev": 1}),
    ],
)
def test_wrapper_folders_are_passed_and_a_speakers_own_are_not(tmp_path, files, expected):
    assert speakers(touch(tmp_path, *files)) == expected


@pytest.mark.parametrize(
    ("flags", "known", "found"),
    [
        ("", [], "one (1), two (1). These are folders within ann. If that is one speaker, give --speaker_pattern"),
        ("--speaker_pattern /(ann)/", [], "ann (2).\n"),
        ("", ["ann"], "ann (2).\n"),
        ("--valid_dataset valid", [], "ann (2).\n"),
    ],
)
def test_a_wrapper_may_be_one_speakers_folder_of_albums(tmp_path, monkeypatch, capsys, flags, known, found):
    monkeypatch.chdir(touch(tmp_path, "set/ann/one/1.wav", "set/ann/two/1.wav", "valid/ann/1.wav"))
    with pytest.raises(SystemExit, match="0"):
        data.load(arguments("vqvae", "run", f"--dataset set --dry_run {flags}"), "speech", 16000, known_speakers=known)
    assert f"in set: {found}" in capsys.readouterr().out


def test_a_pattern_that_is_wrong_is_named(tmp_path):
    touch(tmp_path, "a/1.wav")
    for pattern, message in (("(p", "not a regular expression"), ("(p9)_", "matches no path .* such as .*/a/1.wav")):
        with pytest.raises(UserError, match=message):
            find(tmp_path, speaker_pattern=pattern)


def test_a_folders_splits_can_be_asked_for(tmp_path):
    touch(tmp_path, "train-clean-100/a/1.wav", "train-clean-360/b/1.wav", "dev/c/1.wav")
    assert speakers(tmp_path, dataset_split="train-clean-100+validation") == {"a": 1, "c": 1}
    assert speakers(tmp_path / "dev", dataset_split="train") == {"c": 1}


def test_what_is_left_out_is_counted(tmp_path, monkeypatch, capsys):
    touch(tmp_path, "a.wav", "b.3gp", "c.M4B", "a.txt", "b.txt", "d.xyz", ".DS_Store", "locked/e.wav")
    scandir = os.scandir

    def refusing(path):  # permissions would not stop the root user
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert [item.name for item in find(tmp_path)] == ["a.wav", "b.3gp", "c.M4B"]
    said = capsys.readouterr().err
    assert "3 files are left out as not audio (2 .txt, 1 .xyz)" in said
    assert "locked is left out, because it cannot be read" in said


@pytest.mark.parametrize("run", ["runs/first", "."])
def test_a_run_folder_within_the_data_is_not_data(tmp_path, run):
    written = ["run.json", "checkpoints/step_1.pt", "samples/a.wav", "snapshots/step_1/samples/a.wav"]
    touch(tmp_path / run, *written)
    assert speakers(touch(tmp_path, "ann/1.wav", "samples2/1.wav")) == {"ann": 1, "samples2": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,speaker\ndata/1.wav,Zoë\ndata/2.wav,19\ndata/4.wav,x\n".encode()),
        ("metadata.csv", "speaker;file_name\r\nZoë;data\\1.wav\r\n19;./data/2.wav\r\n".encode()),
        ("metadata.csv", "file_name\tspeaker_id\ndata/1.wav\tZoë\ndata/2.wav\t19\n".encode("utf-8-sig")),
        (
            "data/metadata.jsonl",
            b'{"file_name": "1.wav", "speaker": "Zo\\u00eb"}\n\n{"file_name": "2.wav", "speaker": 19}',
        ),
    ],
)
def test_a_metadata_file_names_the_speakers(tmp_path, capsys, name, content):
    touch(tmp_path, "data/1.wav", "data/2.wav", "data/3.wav")
    (tmp_path / name).write_bytes(content)
    assert speakers(tmp_path) == {"Zoë": 1, "19": 1}
    said = capsys.readouterr().err
    assert "its metadata omits them: data/3.wav" in said
    assert ("lacks 1 files" in said) == (b"4.wav" in content)


def test_a_metadata_file_may_have_absolute_paths_and_several_test_splits(tmp_path):
    touch(tmp_path, "1.wav", "2.wav")
    rows = ["file_name,speaker,split", f"{tmp_path / '1.wav'},ann,train", "2.wav,bob,test_unseen"]
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    assert speakers(tmp_path) == {"ann": 1}


def test_a_metadata_file_gives_pairs_and_splits(tmp_path):
    touch(tmp_path, "c1.wav", "n1.wav", "n2.wav", "n3.wav", "c2.wav")
    rows = ["c1.wav,n1.wav,ann,train", "c1.wav,n2.wav,ann,train", "c2.wav,n3.wav,bob,test"]
    (tmp_path / "metadata.csv").write_text("\n".join(["target_file_name,input_file_name,who,split", *rows]))
    found = find(tmp_path, "pairs", columns=["clean=target", "noisy=input", "speaker=who"])
    assert [(item.group, item.parts["clean"].file.name, item.parts["noisy"].file.name) for item in found] == [
        ("ann", "c1.wav", "n1.wav"),
        ("ann", "c1.wav", "n2.wav"),
    ]


def test_transcripts_called_metadata_change_nothing(tmp_path):
    touch(tmp_path, "wavs/LJ001.wav", "wavs/LJ002.wav")
    (tmp_path / "metadata.csv").write_text('LJ001|Printing, "in|Printing\nLJ002|the only|the only\n')
    assert speakers(tmp_path) == {"wavs": 2}


def test_names_are_the_same_however_they_are_stored(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Zoë")
    touch(tmp_path / "a", f"{decomposed}/1.wav", os.fsdecode("Renée/1.wav".encode("latin-1")))
    assert speakers(tmp_path / "a") == {"Renée": 1, "Zoë": 1}
    (pair,) = find(touch(tmp_path / "b", f"clean/{decomposed}.wav", "noisy/Zoë.wav"), "pairs")
    assert pair.parts.keys() == {"clean", "noisy"}


def test_new_validation_speakers_are_refused_before_decoding(tmp_path):
    touch(tmp_path, "a/ann/1.wav", "b/bob/1.wav")
    with pytest.raises(UserError, match="cannot validate on bob"):
        train("vqvae", tmp_path / "run", f"--dataset {tmp_path / 'a'} --valid_dataset {tmp_path / 'b'}")


def test_the_held_out_end_of_a_file_is_not_training_audio(tmp_path, capsys):
    save(tmp_path / "a.wav", np.tile(sweep(1) * np.linspace(0, 1, 16000), 4))
    assert data.load(arguments("vqvae", "run", f"--dataset {tmp_path}"), "speech", 16000).valid[0].parts["audio"].offset
    assert not capsys.readouterr().err


def test_a_stem_file_gives_its_five_tracks(tmp_path):
    pitches = {"mixture": 300, "drums": 400, "bass": 500, "other": 600, "vocals": 700}
    with av.open(tmp_path / "A - One.stem.mp4", "w") as container:
        streams = [container.add_stream("aac", rate=16000, layout="mono") for _ in pitches]
        for stream, hertz in zip(streams, pitches.values(), strict=True):
            container.mux(packets(stream, tone(hertz, 1, 16000)))
    (song,) = data.cache_items(find(tmp_path, "songs"), "Data", 16000)
    assert song.name == "A - One"
    assert {name: round(pitch(clip.read(0, 16000)[0], 16000)) for name, clip in song.parts.items()} == pitches


@pytest.mark.parametrize(
    ("files", "wanted", "parts"),
    [
        ([*STEMS, "accompaniment", "mixture"], [], [*STEMS, "mixture"]),
        ([*STEMS, "mix"], [], [*STEMS, "mixture"]),
        (["vocals", "accompaniment", "mix"], [], ["vocals", "accompaniment", "mixture"]),
        ([*STEMS, "accompaniment"], ["vocals", "Accompaniment"], ["vocals", "accompaniment"]),
    ],
)
def test_a_sum_of_stems_is_not_a_source(tmp_path, files, wanted, parts):
    songs = find(touch(tmp_path, *(f"song/{name}.wav" for name in files)), "songs")
    assert set(choose_sources(songs, wanted)) == set(parts) - {"mixture"}
    assert set(songs[0].parts) == set(parts)


def write_song(folder, mixture=None, vocal_samples=16000):
    other = hiss(16000)
    vocals = hiss(16000, seed=1) * (np.arange(16000) < vocal_samples)
    save(folder / "set/song/other.wav", other)
    save(folder / "set/song/vocals.wav", vocals[:vocal_samples])
    if mixture:
        save(folder / "set/song/mixture.wav", mixture(other + vocals))
    for name, stem in (("other", other), ("vocals", vocals)):  # a system's outputs, each at 20 dB
        save(folder / f"out/song/{name}.wav", 0.9 * stem)
    return folder / "set"


def load_song(folder, flags=""):
    reset_accelerate()
    args = arguments("separate", folder / "run", f"--dataset {folder / 'set'} --sample_rate 16000 {flags}")
    return load_songs(args)[0].train[0]


def score_song(folder):
    return score(folder / "out", folder / "set", folder, "--task", "separate")


def test_a_stem_that_ends_early_is_padded(tmp_path):
    write_song(tmp_path, vocal_samples=9000)
    song = load_song(tmp_path)
    expected = np.pad(load(tmp_path / "set/song/vocals.wav")[0][0], (0, 7000))
    assert data.length(song) == 16000
    np.testing.assert_allclose(data.part(song, 8000, 8000).parts["vocals"].read()[0], expected[8000:], atol=1e-4)
    assert score_song(tmp_path)["model"]["nsdr"] == pytest.approx(20, abs=0.01)


def test_a_shifted_mixture_is_replaced_in_training_and_named_in_scoring(tmp_path, capsys):
    write_song(tmp_path, lambda total: np.pad(total, (400, 0)))
    assert load_song(tmp_path).parts.keys() == {"other", "vocals"}
    with pytest.raises(UserError, match="no file could be scored"):
        score_song(tmp_path)
    assert capsys.readouterr().err.count("not aligned with the stems: it is 25.0 ms late") == 2


@pytest.mark.parametrize(("extra_gain", "warnings"), [(0.05, 0), (1, 2)])
def test_a_mixture_with_more_than_its_stems_is_named(tmp_path, capsys, extra_gain, warnings):
    write_song(tmp_path, lambda total: total + extra_gain * hiss(16000, seed=2))
    assert ("mixture" in load_song(tmp_path).parts) == (not warnings)
    score_song(tmp_path)
    assert capsys.readouterr().err.count("song: the stems do not add up to the mixture") == warnings
