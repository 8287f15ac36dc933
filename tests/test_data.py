import itertools
import pickle
from collections import Counter
from dataclasses import replace

import datasets
import numpy as np
import pytest
from support import arguments, hiss, load, save

from common import data
from common.args import DataArgs
from common.data import Examples, find, hold_out
from common.data.cache import PIECE, _decode
from common.errors import UserError
from tasks.enhance.data import reject_bad_pair, require_pairs


def items(folder, layout="speech", split="train", **flags):
    return find([str(folder)], layout, DataArgs([str(folder)], **flags), split)


def cached(folder, layout="speech", **options):
    return data.cache_items(items(folder, layout), "Data", 16000, **options)


def speakers(folder, count, files, samples=16000):
    for seed, (speaker, index) in enumerate(itertools.product(range(count), range(files))):
        save(folder / f"s{speaker}" / f"{index}.wav", hiss(samples, seed=seed))
    return cached(folder)


def test_crops_of_16_bit_audio_are_exact_across_pieces(tmp_path):
    audio, _ = load(save(tmp_path / "a.flac", hiss(2, 2 * PIECE + 99), subtype="PCM_16"))
    clip = pickle.loads(pickle.dumps(cached(tmp_path, channels=2)[0].parts["audio"]))  # as a spawned worker gets it
    np.testing.assert_array_equal(clip.read(), audio)
    np.testing.assert_array_equal(clip.part(5, PIECE).read(PIECE - 9, 9), audio[:, PIECE - 4 :][:, :9])
    np.testing.assert_array_equal(clip.read(clip.samples - 2, 4), np.pad(audio[:, -2:], ((0, 0), (0, 2))))
    assert clip.std == pytest.approx(audio.std(), rel=1e-4)


def test_the_cache_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    decoded, rows = [], _decode
    monkeypatch.setattr("common.data.cache._decode", lambda *args: decoded.append(1) or rows(*args))
    save(tmp_path / "a.wav", hiss(900))
    cached(tmp_path), cached(tmp_path)
    assert len(decoded) == 1
    save(tmp_path / "a.wav", hiss(900, seed=1) * 1e-5)
    np.testing.assert_allclose(cached(tmp_path)[0].parts["audio"].read()[0], hiss(900, seed=1) * 1e-5, atol=1e-9)


def test_bad_files_are_listed_and_clutter_is_ignored(tmp_path, capsys):
    for name in ("mic_test_1.WAV", "album [2020]/train.wav"):
        save(tmp_path / name, hiss(900))
    save(tmp_path / "nan.wav", [0.1, np.nan])
    save(tmp_path / "silent.wav", np.zeros(900))
    for name in ("empty.wav", "._x.wav", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert {item.name for item in cached(tmp_path)} == {"mic_test_1.WAV", "album [2020]/train.wav"}
    skipped = [line for line in capsys.readouterr().out.splitlines() if "skipped" in line]
    assert [line.split("/")[-1].split(":")[0] for line in skipped] == ["empty.wav", "nan.wav", "silent.wav"]


def test_voicebank_as_downloaded_keeps_its_test_set_apart(tmp_path):
    for role, (folder, name) in itertools.product(
        ["clean", "noisy"], [("trainset_28spk", "p226"), ("testset", "p232")]
    ):
        save(tmp_path / f"{role}_{folder}_wav" / f"{name}_001.wav", hiss(900))
    for split, speaker in (("train", "p226"), ("valid", "p226"), ("test", "p232")):
        assert [(item.group, set(item.parts)) for item in items(tmp_path, "pairs", split)] == [
            (speaker, {"clean", "noisy"})
        ]
    with pytest.raises(UserError, match="only a test split"):
        items(tmp_path / "clean_testset_wav")


def test_pairs_are_checked_for_names_lengths_and_alignment(tmp_path, capsys):
    clean = hiss(16000)
    noisy = clean + 3 * hiss(16000, seed=1)
    for name, audio in {"good": noisy[:-3], "late": np.roll(noisy, 80), "short": noisy[:8000]}.items():
        save(tmp_path / "clean" / f"{name}.wav", clean)
        save(tmp_path / "noisy" / f"{name}.flac", audio / 2, subtype="PCM_16")
    assert [item.name for item in cached(tmp_path, "pairs", check=reject_bad_pair)] == ["good"]
    said = capsys.readouterr().out
    assert "noisy is 5.0 ms late" in said
    assert "clean 1.00 s, noisy 0.50 s" in said
    save(tmp_path / "clean" / "alone.wav", clean)
    with pytest.raises(UserError, match="no noisy for alone"):
        require_pairs(items(tmp_path, "pairs"))


def test_a_check_runs_once_for_the_same_audio(tmp_path, monkeypatch):
    heard = []
    monkeypatch.setattr("tasks.enhance.data.describe_misalignment", lambda *pair: heard.append(pair))
    for seed in (41, 41, 42):
        for role in ("clean", "noisy"):
            save(tmp_path / role / "a.wav", hiss(8000, seed=seed))
        assert len(cached(tmp_path, "pairs", check=reject_bad_pair)) == 1
    assert len(heard) == 2


def test_parquet_gives_what_a_folder_gives(tmp_path):
    files = [save(tmp_path / "audio" / f"{seed}.wav", hiss(900, seed=seed)) for seed in range(2)]
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = datasets.Dataset.from_dict({"target": cells, "input": cells[::-1], "who": ["ann", "bob"]})
    table.cast_column("target", datasets.Audio(decode=False)).to_parquet(tmp_path / "rows.parquet")
    found = items(tmp_path / "rows.parquet", "pairs", columns=["clean=target", "noisy=input", "speaker=who"])
    first, second = data.cache_items(found, "Data", 16000)
    assert (first.group, second.group) == ("ann", "bob")
    assert [first.parts[role].digest for role in ("clean", "noisy")] == [
        c.digest for c in data.clips(cached(tmp_path / "audio"))
    ]
    with pytest.raises(UserError, match="--columns clean=COLUMN noisy=COLUMN"):
        items(tmp_path / "rows.parquet", "pairs")


def test_hold_out_takes_speakers_or_else_files_or_else_ends(tmp_path):
    many = speakers(tmp_path / "many", 10, 2)
    train, valid = hold_out(many, 0.1, new_groups=True)
    assert len(valid) == 2
    assert not {item.group for item in train} & {item.group for item in valid}
    train, valid = hold_out(many, 0.4, new_groups=False)
    assert (len(valid), len({item.group for item in train})) == (8, 10)
    (whole,) = speakers(tmp_path / "one", 1, 1, 80_000)
    (train,), (valid,) = hold_out([whole], 0.05, new_groups=True)
    joined = np.concatenate([item.parts["audio"].read() for item in (train, valid)], axis=1)
    np.testing.assert_array_equal(joined, whole.parts["audio"].read())


def test_hold_out_spares_a_source_of_few_speakers(tmp_path):
    few, many = speakers(tmp_path / "few", 7, 1), speakers(tmp_path / "many", 8, 1)
    items = [replace(item, group=f"few {item.group}") for item in few] + many
    assert {item.source for item in hold_out(items, 0.4, new_groups=True)[1]} == {many[0].source}


@pytest.mark.parametrize(("balance", "expected"), [(0, [4, 1]), (1, [4, 4])])
def test_balance_evens_out_speakers(tmp_path, balance, expected):
    args = arguments("enhance", "run", f"--balance {balance}")
    examples = Examples(speakers(tmp_path, 2, 4, 8000)[:5], lambda item, _: item.group, args)
    assert [count for _, count in sorted(Counter(examples[n] for n in range(examples.per_epoch)).items())] == expected
