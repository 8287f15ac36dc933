"""The cache decodes each file once, keeps what an interrupted build made, and removes what is superseded."""

import errno
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from support import arguments, hiss, load, save

from common import data
from common.data import cache, store
from common.errors import UserError
from common.flags import DataArgs
from models.voices import VoiceConfig
from tasks.svc.data import cache_features, feature_key

CLIP_BYTES = 32000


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
    decode = cache.decoded_rows

    def watched(recording, *shape):
        names.append(Path(recording.label).name)
        return decode(recording, *shape)

    monkeypatch.setattr(cache, "decoded_rows", watched)
    return names


def write_clip(path, seed):
    save(path, hiss(16000, seed=seed), subtype="PCM_16")


def cached(folder, split="train", **options):
    """The items, which must hold what their files hold now."""
    items = data.cache_items(data.find([str(folder)], "speech", DataArgs(), split), "Data", 16000, **options)
    for clip in data.clips(items):
        np.testing.assert_array_equal(clip.read(), load(clip.label)[0])
    return items


def stored_clips(root):
    return sum(shard.stat().st_size for shard in root.rglob("*.arrow")) // CLIP_BYTES


def test_only_new_and_changed_files_are_decoded(folder, decoded, root):
    cached(folder)
    decoded.clear()
    write_clip(folder / "new.wav", 10)
    write_clip(folder / "2.wav", 11)
    (folder / "4.wav").unlink()
    gc.collect()
    assert len(cached(folder)) == 6
    assert decoded == ["2.wav", "new.wav"]
    assert stored_clips(root) == 6


def test_chmod_and_touch_cost_one_reading_and_no_decoding(folder, decoded, monkeypatch):
    cached(folder)
    (folder / "0.wav").chmod(0o400)
    os.utime(folder / "1.wav", (1, 1))
    cached(folder)
    monkeypatch.setattr(cache, "_file_checksum", None)
    cached(folder)
    assert len(decoded) == 6


def test_a_change_that_keeps_the_size_and_the_date_is_noticed(folder, decoded):
    cached(folder)
    status = (folder / "3.wav").stat()
    write_clip(folder / "3.wav", 12)
    os.utime(folder / "3.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    cached(folder)
    assert decoded[6:] == ["3.wav"]


def test_only_new_items_are_checked(folder, monkeypatch):
    checked = []
    monkeypatch.setattr("common.data.items.describe_unequal_lengths", checked.append)
    cached(folder, check=data.reject_unequal_lengths)
    write_clip(folder / "new.wav", 10)
    cached(folder, check=data.reject_unequal_lengths)
    assert len(checked) == 7


def test_the_splits_of_a_source_do_not_push_each_other_out(tmp_path, decoded):
    for seed, split in enumerate(["train", "test"]):
        write_clip(tmp_path / "set" / split / f"{split}.wav", seed)
    for split in ("train", "test", "train"):
        cached(tmp_path / "set", split)
    assert decoded == ["train.wav", "test.wav"]


def test_an_interrupted_build_carries_on(folder, decoded, monkeypatch, root):
    monkeypatch.setattr(store, "_MAX_SHARD_ENTRIES", 2)
    decode = cache.decoded_rows

    def interrupted(recording, *shape):
        if recording.label.endswith("5.wav"):
            raise KeyboardInterrupt
        return decode(recording, *shape)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_usable_cores", lambda: 1)
        with patch.context() as inner, pytest.raises(KeyboardInterrupt):
            inner.setattr(cache, "decoded_rows", interrupted)
            cached(folder)
        (next(root.glob("stores/*")) / ".0123456789abcdef.part").touch()
        decoded.clear()
        assert len(cached(folder)) == 6
    assert decoded == ["4.wav", "5.wav"]
    assert not list(root.rglob("*.part"))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")  # on a machine with one core
def test_workers_give_the_same_clips_and_leave_torchs_generator_alone(folder, decoded, monkeypatch, root):
    monkeypatch.setattr(store, "_MAX_SHARD_ENTRIES", 2)
    monkeypatch.setattr(store, "_usable_cores", lambda: 2)
    state = torch.get_rng_state()
    assert [item.name for item in cached(folder)] == [f"{seed}.wav" for seed in range(6)]
    assert (decoded, len(list(root.rglob("*.arrow")))) == ([], 3)  # none was decoded in this process
    assert torch.equal(state, torch.get_rng_state())


def test_a_superseded_shard_stays_while_this_process_reads_it(folder, root):
    held = cached(folder)
    write_clip(folder / "0.wav", 10)
    cached(folder)
    assert stored_clips(root) == 7
    del held
    gc.collect()
    cached(folder)
    assert stored_clips(root) == 6


def test_a_superseded_shard_stays_until_another_run_ends(folder, root):
    cached(folder)
    gc.collect()
    (shard,) = root.rglob("*.arrow")
    (root / "leases" / "other.txt").write_text(shard.name)
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); sys.stdin.read()"
    command = [sys.executable, "-uc", hold, root / "leases" / "other.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        write_clip(folder / "0.wav", 10)
        cached(folder)
        assert shard.exists()
    gc.collect()
    cached(folder)
    assert (shard.exists(), stored_clips(root)) == (False, 6)


def test_a_run_lists_the_shards_that_it_reads(folder, root):
    cached(folder)
    (lease,) = root.glob("leases/*.txt")
    assert lease.read_text().split() == [shard.name for shard in root.rglob("*.arrow")]


def test_a_renamed_source_leaves_no_copy_behind(folder, root):
    cached(folder)
    gc.collect()
    cached(folder.rename(folder.with_name("moved")))
    assert stored_clips(root) == 6


def test_a_damaged_shard_is_made_again(folder, root):
    cached(folder)
    gc.collect()
    (shard,) = root.rglob("*.arrow")
    os.truncate(shard, 50_000)
    assert len(cached(folder)) == stored_clips(root) == 6


def test_a_read_only_cache_works_if_it_is_complete(folder, root, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    def contents():
        return {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    cached(folder)
    before = contents()
    (folder / "0.wav").chmod(0o400)
    monkeypatch.setattr(store, "take_lease", refuse)  # permissions would not stop the root user
    assert len(cached(folder)) == 6
    write_clip(folder / "new.wav", 10)
    with pytest.raises(UserError, match=r"lacks 1 recordings.*Read-only.*HF_DATASETS_CACHE"):
        cached(folder)
    assert contents() == before


def test_the_size_is_told_first_and_a_full_disk_is_refused(tmp_path, decoded, monkeypatch, capsys):
    for seed in range(20):  # 100 s, which are 3.2 MB at 16 kHz
        save(tmp_path / "set" / f"{seed}.{['wav', 'flac'][seed % 2]}", hiss(2, 40_000, seed=seed), 8000, "PCM_16")
    items = data.find([str(tmp_path / "set")], "speech", DataArgs(), "train")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"about 3\.2 MB, but .* only 3\.0 MB free"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3e6))
        data.cache_items(items, "Data", 16000)
    assert not decoded
    data.cache_items(items, "Data", 16000)
    assert "takes about 3.2 MB" in capsys.readouterr().out


def test_sources_that_fit_only_one_by_one_are_refused_before_any_is_decoded(tmp_path, folder, decoded, monkeypatch):
    other = tmp_path / "other"
    for seed in range(6, 12):
        write_clip(other / f"{seed}.wav", seed)
    args = arguments("vqvae", tmp_path / "run", f"--dataset {folder} --valid_dataset {other}")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9 * CLIP_BYTES))
    with pytest.raises(UserError, match=r"all 2 sources takes about 0\.4 MB"):
        data.load(args, "speech", 16000)
    assert not decoded
    cached(folder)  # what is already cached needs no more room
    assert len(data.load(args, "speech", 16000).train) == 6


def test_a_warning_is_repeated_from_the_cache(tmp_path, capsys):
    path = save(tmp_path / "set" / "a.wav", hiss(9000), subtype="PCM_16")
    content = path.read_bytes()
    path.write_bytes(content[:40] + bytes(4) + content[44:])  # the stated size of the samples
    for _ in range(2):
        data.cache_items(data.find([str(tmp_path / "set")], "speech", DataArgs(), "train"), "Data", 16000)
        assert capsys.readouterr().err.count("a.wav: its header states too small a size") == 1


def test_only_new_phrases_have_their_features_extracted(folder, monkeypatch):
    extracted = []

    def extract(clip, *settings):
        extracted.append(Path(clip.label).name)
        return {"tracks": clip.read(0, 3).tobytes(), "content": b""}

    monkeypatch.setattr("tasks.svc.data._extract_row", extract)
    extractors = SimpleNamespace(content=SimpleNamespace(width=4))
    cache_features(cached(folder), extractors, VoiceConfig(), 512, ())
    write_clip(folder / "00.wav", 10)
    items = cached(folder)
    features = cache_features(items, extractors, VoiceConfig(), 512, ())
    assert extracted[6:] == ["00.wav"]
    for item in items:
        assert features[feature_key(item)].tracks["f0"] == item.parts["audio"].read(0, 1)
