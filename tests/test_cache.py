"""The cache decodes each file once, and keeps what an interrupted build made."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from support import hiss, load, save

from common import data
from common.args import DataArgs
from common.data import cache
from common.errors import UserError
from models.voices import VoiceConfig
from tasks.alignment import reject_unequal_lengths
from tasks.svc.data import FeatureCache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "fivefold"


@pytest.fixture
def folder(tmp_path):
    for seed in range(6):
        write_clip(tmp_path / "set" / f"{seed}.wav", seed)
    return tmp_path / "set"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names = []
    decode = cache._decode

    def watched(rate, channels, recording):
        names.append(Path(recording.label).name)
        return decode(rate, channels, recording)

    monkeypatch.setattr(cache, "_decode", watched)
    return names


def write_clip(path, seed):
    save(path, hiss(16000, seed=seed), subtype="PCM_16")


def cached(folder, split="train", **options):
    """The items, which must hold what their files hold now."""
    items = data.cache_items(data.find([str(folder)], "speech", DataArgs(), split), "Data", 16000, **options)
    for clip in data.clips(items):
        np.testing.assert_array_equal(clip.read(), load(clip.label)[0])
    return items


def test_only_new_and_changed_files_are_decoded(folder, decoded):
    earlier = cached(folder)
    before = load(folder / "2.wav")[0]
    decoded.clear()
    write_clip(folder / "new.wav", 10)
    write_clip(folder / "2.wav", 11)
    (folder / "4.wav").unlink()
    assert len(cached(folder)) == 6
    assert sorted(decoded) == ["2.wav", "new.wav"]
    np.testing.assert_array_equal(earlier[2].parts["audio"].read(), before)  # a run under way keeps its audio


def test_a_change_that_keeps_the_size_and_the_date_is_noticed(folder, decoded):
    cached(folder)
    status = (folder / "3.wav").stat()
    write_clip(folder / "3.wav", 12)
    os.utime(folder / "3.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    cached(folder)
    assert decoded[6:] == ["3.wav"]


def test_only_new_items_are_checked(folder, monkeypatch):
    checked = []
    monkeypatch.setattr("tasks.alignment.describe_unequal_lengths", checked.append)
    cached(folder, check=reject_unequal_lengths)
    write_clip(folder / "new.wav", 10)
    cached(folder, check=reject_unequal_lengths)
    assert len(checked) == 7


def test_the_splits_of_a_source_do_not_push_each_other_out(tmp_path, decoded):
    for seed, split in enumerate(["train", "test"]):
        write_clip(tmp_path / "set" / split / f"{split}.wav", seed)
    for split in ("train", "test", "train"):
        cached(tmp_path / "set", split)
    assert decoded == ["train.wav", "test.wav"]


def test_an_interrupted_build_carries_on(folder, decoded, monkeypatch):
    decode = cache._decode

    def interrupted(*arguments):
        if len(decoded) == 4:
            raise KeyboardInterrupt
        return decode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_decode", interrupted)
        cached(folder)
    assert len(cached(folder)) == 6
    assert sorted(decoded) == [f"{seed}.wav" for seed in range(6)]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")  # on a machine with one core
def test_workers_give_the_same_clips_and_leave_torchs_generator_alone(tmp_path, decoded, monkeypatch):
    for seed in range(32):
        write_clip(tmp_path / "set" / f"{seed:02d}.wav", seed)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    state = torch.get_rng_state()
    assert [item.name for item in cached(tmp_path / "set")] == [f"{seed:02d}.wav" for seed in range(32)]
    assert not decoded  # in this process
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_damaged_entry_is_made_again(folder, decoded, root, size):
    cached(folder)
    os.truncate(next(root.rglob("*.safetensors")), size)
    assert len(cached(folder)) == 6
    assert len(decoded) == 7


def test_others_may_read_the_entries_as_they_may_any_new_file(folder, root):
    cached(folder)
    assert {path.stat().st_mode for path in root.rglob("*.safetensors")} == {(folder / "0.wav").stat().st_mode}


def test_a_read_only_cache_works_if_it_is_complete(folder, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    cached(folder)
    monkeypatch.setattr(os, "makedirs", refuse)  # permissions would not stop the root user
    assert len(cached(folder)) == 6
    write_clip(folder / "new.wav", 10)
    with pytest.raises(UserError, match=r"cannot be written.*Read-only.*HF_DATASETS_CACHE"):
        cached(folder)


def test_audio_that_will_not_fit_is_refused_after_a_sample_of_it(tmp_path, decoded, monkeypatch):
    for seed in range(cache.SAMPLED_ENTRIES + 7):  # each takes 0.3 MB at 16 kHz
        save(tmp_path / "set" / f"{seed}.wav", hiss(75_000, seed=seed), 8000, "PCM_16")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))
    with pytest.raises(UserError, match=r"about 2 MB more .* only 1 MB free"):
        cached(tmp_path / "set")
    assert len(decoded) == cache.SAMPLED_ENTRIES


def test_a_warning_is_repeated_from_the_cache(tmp_path, capsys):
    path = save(tmp_path / "set" / "a.wav", hiss(9000), subtype="PCM_16")
    content = path.read_bytes()
    path.write_bytes(content[:40] + bytes(4) + content[44:])  # the stated size of the samples
    for _ in range(2):
        data.cache_items(data.find([str(tmp_path / "set")], "speech", DataArgs(), "train"), "Data", 16000)
        assert capsys.readouterr().err.count("a.wav: its header states too small a size") == 1


def test_only_new_phrases_have_their_features_extracted(folder, monkeypatch):
    extracted = []

    def extract(clip, **settings):
        extracted.append(Path(clip.label).name)
        return dict.fromkeys(["f0", "voicing", "loudness"], clip.read(0, 1)[0]), {}

    monkeypatch.setattr("tasks.svc.data._extract", extract)
    encoder = SimpleNamespace(digest="", dtype="")
    FeatureCache(cached(folder), encoder, VoiceConfig(), strangers=0)
    write_clip(folder / "00.wav", 10)
    items = cached(folder)
    features = FeatureCache(items, encoder, VoiceConfig(), strangers=0)
    assert extracted[6:] == ["00.wav"]
    for item in items:
        assert features[item].tracks["f0"] == item.parts["audio"].read(0, 1)
