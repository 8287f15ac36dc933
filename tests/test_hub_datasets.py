"""Hub datasets and local tables of every form, read by the real clients from the stand-in on loopback."""

import io
import uuid

import datasets
import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from support import ROOT, arguments, hiss, infer, load, save

from common import data
from common.args import DataArgs
from common.errors import UserError

CARD = b"""---
configs:
- config_name: clean
  default: true
  data_files:
  - {split: train.100, path: clean/train.100/*}
  - {split: train.360, path: clean/train.360/*}
  - {split: test, path: clean/test/*}
- config_name: other
  data_files:
  - {split: train, path: other/*}
---
"""


@pytest.fixture
def publish(hub, monkeypatch):
    """Puts files into a new dataset repository, and returns its id."""
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # or it would ask a second host for features
    hub.fetched.clear()

    def publish(files):
        name = f"tester/set{uuid.uuid4().hex[:8]}"
        hub.datasets[name] = files
        return name

    return publish


def wav(seed):
    file = io.BytesIO()
    soundfile.write(file, hiss(900, seed=seed), 16000, "FLOAT", format="WAV")
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def shard(*seeds):
    return parquet(audio=[{"bytes": wav(seed), "path": None} for seed in seeds], id=list(seeds))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def find(source, layout="speech", split="train", **flags):
    return data.find([str(source)], layout, DataArgs([str(source)], **flags), split)


def seeds(items):
    """Which `hiss` each cached clip holds."""
    clips = data.clips(data.cache_items(items, "Data", 16000))
    return [next(n for n in range(20) if np.allclose(clip.read(), hiss(900, seed=n), atol=1e-4)) for clip in clips]


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


AUDIO_REPOSITORY = {
    "train/bob/b.wav": wav(1),
    "train/ann/z.wav": wav(2),
    "train/ann/take [1]/mic_test_1.wav": wav(3),
    "test/cy/c.wav": wav(4),
    ".gitattributes": b"*.wav filter=lfs",
    "statistics.parquet": parquet(seconds=[0.05]),
}


def test_a_repository_of_audio_files_loads_as_the_same_folder(publish, hub, tmp_path):
    name = publish(AUDIO_REPOSITORY)
    folder = write_files(tmp_path, AUDIO_REPOSITORY)
    for split, expected in (("train", [2, 3, 1]), ("test", [4])):
        assert "test/cy/c.wav" not in hub.fetched
        remote, local = find(name, split=split), find(folder, split=split)
        assert [(item.name, item.group) for item in remote] == [(item.name, item.group) for item in local]
        assert seeds(remote) == seeds(local) == expected


def test_a_repository_has_metadata_configurations_and_slices(publish, hub):
    table = b"file_name,speaker\na.wav,ann\nb.wav,bob\n"
    name = publish({"en/metadata.csv": table, "en/a.wav": wav(1), "en/b.wav": wav(2), "de/c.wav": wav(3)})
    found = find(f"{name}:en:train[1:]")
    assert ([item.group for item in found], seeds(found)) == (["bob"], [2])
    assert hub.fetched == ["en/metadata.csv", "en/b.wav"]


def test_a_dry_run_fetches_no_audio_file(publish, hub, tmp_path, capsys):
    args = arguments("vqvae", tmp_path, f"--dataset {publish(AUDIO_REPOSITORY)} --dry_run")
    with pytest.raises(SystemExit, match="0"):
        data.load(args, "speech", 16000)
    assert "ann (2), bob (1)" in capsys.readouterr().out
    assert not hub.fetched


def test_a_new_commit_costs_only_its_new_file(publish, hub):
    name = publish(dict(AUDIO_REPOSITORY))
    cache_keys = [item.parts["audio"].version for item in find(name)]
    hub.fetched.clear()
    hub.datasets[name]["train/bob/new.wav"] = wav(5)
    found = find(name)
    assert seeds(found) == [2, 3, 1, 5]
    assert [item.parts["audio"].version for item in found[:3]] == cache_keys
    assert hub.fetched == ["train/bob/new.wav"]


def test_only_the_chosen_files_are_fetched_whatever_they_are_called(publish, hub):
    name = publish(
        {"a [1].wav": wav(1), "a 1.wav": wav(2), "[x]/b.wav": wav(3), "x/b.wav": wav(4), "x/y/c.wav": wav(5)}
    )
    assert seeds(find(name, speaker_pattern=r"\[.\]|x/b")) == [1, 3, 4]
    assert sorted(hub.fetched) == ["[x]/b.wav", "a [1].wav", "x/b.wav"]


@pytest.fixture
def libri(publish):
    shards = {"clean/train.100": (0, 1, 2, 3), "clean/train.360": (4, 5), "clean/test": (6,), "other": (7,)}
    files = {f"{folder}/0.parquet": shard(*rows) for folder, rows in shards.items()}
    return publish(files | {"README.md": CARD, "other/test-00000-of-00001.parquet": shard(8)})


def fetched_shards(hub):
    return sorted(path.removesuffix("/0.parquet") for path in hub.fetched if path.endswith(".parquet"))


@pytest.mark.parametrize(
    ("suffix", "flags", "rows", "fetched"),
    [
        ("", {"dataset_split": "train.100"}, [0, 1, 2, 3], ["clean/train.100"]),
        ("", {"dataset_split": "train.360+train.100[:50%]"}, [4, 5, 0, 1], ["clean/train.100", "clean/train.360"]),
        ("::train.360[-1:]", {"dataset_split": "train.100"}, [5], ["clean/train.360"]),
        (":other", {}, [7], ["other"]),
    ],
)
def test_only_the_splits_asked_for_are_fetched(libri, hub, suffix, flags, rows, fetched):
    assert seeds(find(libri + suffix, **flags)) == rows
    assert fetched_shards(hub) == fetched


def test_slices_and_splits_of_one_dataset_keep_their_own_audio(libri):
    assert seeds(find(f"{libri}::train.100[:2]")) == [0, 1]
    assert seeds(find(f"{libri}::train.100[2:]")) == [2, 3]
    assert seeds(find(libri, split="test")) == [6]


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("", "choose one with --dataset_split"), ("::dev", "no split dev"), ("::train.100+test", "only scored")],
)
def test_a_wrong_split_is_refused_before_any_shard_is_fetched(libri, hub, suffix, message):
    with pytest.raises(UserError, match=message):
        find(libri + suffix)
    assert not fetched_shards(hub)


def test_what_was_fetched_works_without_a_connection(libri, publish, monkeypatch):
    files = publish(AUDIO_REPOSITORY)
    sources = [f"{libri}:clean:train.360", files]
    online = [seeds(find(source)) for source in sources]
    go_offline(monkeypatch)
    assert [seeds(find(source)) for source in sources] == online


def test_a_missing_repository_is_named(publish):
    with pytest.raises(UserError, match="tester/absent is neither a folder here nor a dataset"):
        find("tester/absent")


def test_a_test_shard_is_only_scored(tmp_path):
    write_files(tmp_path, {"data/train-00000-of-00001.parquet": shard(1), "data/test-00000-of-00001.parquet": shard(2)})
    test_shard = tmp_path / "data/test-00000-of-00001.parquet"
    assert (seeds(find(tmp_path)), seeds(find(test_shard, split="test"))) == ([1], [2])
    for split in ("train", "valid"):
        with pytest.raises(UserError, match="only scored"):
            find(test_shard, split=split)


def test_a_changed_shard_in_a_folder_is_noticed(tmp_path):
    for seed in (1, 2):
        assert seeds(find(write_files(tmp_path, {"rows.parquet": shard(seed)}))) == [seed]


def test_a_saved_dataset_loads_from_a_folder_and_from_the_hub(publish, tmp_path):
    def table(seed):
        rows = datasets.Dataset.from_dict({"audio": [{"bytes": wav(seed), "path": None}], "speaker": ["ann"]})
        return rows.cast_column("audio", datasets.Audio(decode=False))

    datasets.DatasetDict(train=table(1), test=table(2)).save_to_disk(tmp_path)
    files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in tmp_path.rglob("*.*")}
    for source in (tmp_path, publish(files)):
        assert (seeds(find(source)), seeds(find(source, split="test"))) == ([1], [2])
    assert [item.group for item in find(tmp_path / "train")] == ["ann"]
    with pytest.raises(UserError, match="only scored"):
        find(tmp_path / "test")


@pytest.mark.parametrize(
    "columns",
    [
        {"audio": [{"array": hiss(900, seed=3).tolist(), "sampling_rate": 16000}]},
        {"speech": [{"path": "a.wav", "array": [hiss(900, seed=3).tolist()] * 2, "sampling_rate": 16000}]},
        {"audio": [hiss(900, seed=3).tolist()], "sample_rate": [16000]},
        {"audio": [(hiss(900, seed=3) * 2**15).round().astype(int).tolist()], "sampling_rate": [16000]},
        {"text": ["hello"], "path": ["clips/a.wav"]},
    ],
    ids=["array", "stereo", "list", "integers", "path"],
)
def test_a_cell_may_hold_samples_or_a_path(tmp_path, columns):
    files = {"rows.parquet": parquet(**columns), "clips/a.wav": wav(3), "clips/b.wav": wav(4)}
    assert seeds(find(write_files(tmp_path, files) / "rows.parquet")) == [3]


def test_a_table_of_paths_on_the_hub_fetches_its_files(publish, hub):
    table = parquet(path=["clips/a.wav"])
    assert seeds(find(publish({"train.parquet": table, "clips/a.wav": wav(3), "clips/b.wav": wav(4)}))) == [3]
    assert "clips/b.wav" not in hub.fetched


def test_samples_without_a_rate_are_named(tmp_path, capsys):
    write_files(tmp_path, {"rows.parquet": parquet(audio=[hiss(900).tolist()])})
    with pytest.raises(UserError, match="no usable audio"):
        seeds(find(tmp_path))
    assert "add a sampling_rate column" in capsys.readouterr().out


def test_a_csv_of_paths_follows_its_files(tmp_path):
    (tmp_path / "list.csv").write_text("wav,speaker_id\nclips/a.wav,19\n")
    for seed in (1, 2):
        save(tmp_path / "clips/a.wav", hiss(900, seed=seed))
        found = find(tmp_path / "list.csv")
        assert (found[0].group, seeds(found)) == ("19", [seed])


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"title": ["One", "Two"] * 2, "instrument": ["Drums", "drums", "vocals", "vocals"]}, []),
        ({"path": ["x/One/drums.wav", "x/Two/drums.wav", "x/One/vocals.wav", "x/Two/vocals.wav"]}, []),
        ({"a": ["One", "Two"] * 2, "b": ["drums", "drums", "vocals", "vocals"]}, ["song=a", "stem=b"]),
    ],
)
def test_a_row_for_each_stem_gives_songs(publish, columns, flags):
    table = parquet(audio=[{"bytes": wav(seed), "path": None} for seed in range(4)], **columns)
    songs = find(publish({"train.parquet": table}), "songs", columns=flags)
    assert [(song.name, list(song.parts)) for song in songs] == [(name, ["drums", "vocals"]) for name in ("One", "Two")]
    assert seeds(songs) == [0, 2, 1, 3]


def test_infer_takes_a_split_of_a_repository(publish, tmp_path):
    infer(ROOT / "tests/fixtures/band_split", f"{publish(AUDIO_REPOSITORY)}::train[-1:]", "--output_dir", tmp_path)
    assert [load(path)[0].shape for path in tmp_path.rglob("*.wav")] == [(1, 900)]
    assert (tmp_path / "bob/b.wav").exists()
