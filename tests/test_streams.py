"""--streaming and @REVISION, on parquet and WebDataset shards of synthetic audio in folders and on the stand-in Hub."""

import gc
import io
import itertools
import json
import os
import pickle
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
from processes import started, wait_until
from support import ROOT, arguments, buzz, hiss, rows, save, train, words
from test_hub_datasets import AUDIO_REPOSITORY, find, go_offline, publish, seeds, shard, write_files  # noqa: F401

from common import data
from common.data import cache
from common.errors import UserError
from common.run import state
from tasks import enhance

# ruff: noqa: F811
STREAM = "--streaming true --shuffle_buffer 8 --segment_seconds 0.1 --num_workers 0 --best_by loss"


def encoded(samples, rate=16000, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind)
    return file.getvalue()


def take(number):
    """A recording whose length tells its number."""
    return hiss(1600 + number, seed=number)


def number_of(item):
    return data.length(item) - 1600


def pair(number, **others):
    noisy = take(number) + 0.3 * hiss(1600 + number, seed=9999)
    return {"clean": encoded(take(number)), "noisy": encoded(noisy)} | others


def parquet(records, **options):
    cells = [
        {key: {"bytes": cell} if isinstance(cell, bytes) else cell for key, cell in row.items()} for row in records
    ]
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), file, **{"row_group_size": 7} | options)
    return file.getvalue()


def tar(records):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for index, record in enumerate(records):
            members = {f"{role}.wav": cell for role, cell in record.items() if isinstance(cell, bytes)}
            members["json"] = json.dumps({key: cell for key, cell in record.items() if isinstance(cell, str)}).encode()
            for name, content in members.items():
                member = tarfile.TarInfo(f"{record.get('key', index)}.{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


each_format = pytest.mark.parametrize("write", [parquet, tar])


def corpus(write, shards, size, record=pair):
    """Shard s holds the numbers from s * size on."""
    return {
        f"train-{index:03}.{write.__name__}": write([record(index * size + row) for row in range(size)])
        for index in range(shards)
    }


def load(source, tmp_path, flags=""):
    args = arguments("enhance", tmp_path / "run", f"--dataset {source} {STREAM} {flags}")
    return enhance.load_data(args), args


def tell_number(item, rng):
    return {"number": number_of(item)}


def drawn(audio, args, count, rank=0, processes=1, positions=None, make=tell_number):
    """The numbers of one process's first examples, and the batch that held the last."""
    accelerator = SimpleNamespace(device=torch.device("cpu"), process_index=rank, num_processes=processes)
    stream = data.batches(data.Examples(audio.train, make, args), args, accelerator, 0, positions or {})
    batches = list(itertools.islice(stream, count // args.batch_size))
    stream.close()
    return [number for batch in batches for number in batch["number"].tolist()], batches[-1]


def trained_on(source, tmp_path, flags="", count=120):
    (audio, _), args = load(source, tmp_path, flags)
    return set(drawn(audio, args, count)[0]), set(map(number_of, audio.valid))


@each_format
def test_all_rows_but_the_validation_audio_are_trained_on(write, tmp_path):
    folder = write_files(tmp_path / "set", corpus(write, 6, 5))
    trained, valid = trained_on(folder, tmp_path, "--max_eval_files 3")
    assert valid == {0, 5, 10}
    assert trained == set(range(30)) - valid


@pytest.mark.parametrize(("shards", "workers"), [(1, 0), (5, 2)])
def test_processes_and_workers_share_the_rows_out(shards, workers, tmp_path):
    folder = write_files(tmp_path / "set", corpus(parquet, shards, 20 // shards))
    (audio, _), args = load(folder, tmp_path, f"--num_workers {workers}")
    first, second = (set(drawn(pickle.loads(pickle.dumps(audio)), args, 100, rank, 2)[0]) for rank in (0, 1))
    assert not first & second
    assert first | second == set(range(1, 20))


@each_format
def test_held_out_splits_are_not_trained_on(write, tmp_path):
    kind = write.__name__
    splits = ["train", "train", "Test", "dev", "train"]
    files = {
        f"train/0.{kind}": write([pair(number, split=split) for number, split in enumerate(splits)]),
        f"train/holdout/0.{kind}": write([pair(5, split="train")]),
        f"test/0.{kind}": write([pair(6, split="test")]),
        f"validation/0.{kind}": write([pair(4, split="validation")]),
    }
    assert trained_on(write_files(tmp_path / "set", files), tmp_path, count=30) == ({0, 1}, {4})


def test_a_folder_within_a_tar_names_the_split(tmp_path):
    records = [pair(number, key=f"{folder}/{number}") for number, folder in enumerate(["train", "test", "train"])]
    records.append(pair(3, key="train/3", split="test"))
    assert trained_on(write_files(tmp_path / "set", {"0.tar": tar(records)}), tmp_path, count=20) == ({2}, {0})


def test_any_test_folder_within_a_tar_is_held_out(tmp_path):
    records = [pair(number, key=f"{folder}/{number}") for number, folder in enumerate(["a", "test_reverb", "a"])]
    assert trained_on(write_files(tmp_path / "set", {"0.tar": tar(records)}), tmp_path, count=20) == ({2}, {0})


def test_a_validation_shard_in_a_folder_for_training_is_not_trained_on(tmp_path):
    files = {"training_data/train-0.tar": tar([pair(0), pair(1)]), "training_data/val-0.tar": tar([pair(2), pair(3)])}
    assert trained_on(write_files(tmp_path / "set", files), tmp_path, count=20)[0] == {1}


def test_the_test_split_of_a_valid_dataset_is_held_out(tmp_path):
    folder = write_files(tmp_path / "set", corpus(parquet, 1, 4))
    valid = write_files(tmp_path / "bench", {"0.parquet": parquet([pair(1, split="dev"), pair(3, split="test")])})
    assert trained_on(folder, tmp_path, f"--valid_dataset {valid}", count=30) == ({0, 2}, {1})


def test_noisy_speech_in_a_tar_is_not_taken_for_clean(tmp_path):
    records = [{"key": f"{role}/1", "audio": encoded(take(index))} for index, role in enumerate(["clean", "noisy"])]
    noise = save(tmp_path / "noise/hiss.wav", hiss(4000)).parent
    with pytest.raises(UserError, match="lies in a folder of noisy speech"):
        load(write_files(tmp_path / "set", {"0.tar": tar(records)}), tmp_path, f"--noise_dataset {noise}")


@pytest.mark.parametrize("damage", [lambda tar: tar[:2000], lambda tar: tar.replace(b"{}", b"{{")], ids=["cut", "json"])
def test_a_damaged_shard_is_named_and_the_others_are_trained_on(damage, tmp_path, capsys):
    files = corpus(tar, 3, 3)
    files["train-001.tar"] = damage(files["train-001.tar"])
    assert trained_on(write_files(tmp_path / "set", files), tmp_path, count=30) == ({1, 2, 6, 7, 8}, {0})
    assert "train-001.tar, which is damaged" in capsys.readouterr().err


def test_long_rows_do_not_fill_the_shuffle_buffer(tmp_path):
    folder = write_files(tmp_path / "set", corpus(parquet, 1, 12, lambda number: pair(100_000 + number)))
    assert len(trained_on(folder, tmp_path, count=16)[0]) > 5


def test_all_of_a_valid_dataset_is_held_out(tmp_path):
    folder = write_files(tmp_path / "set", corpus(parquet, 1, 5))
    valid = write_files(tmp_path / "valid", {"0.parquet": parquet([pair(1), pair(3)])})
    assert trained_on(folder, tmp_path, f"--valid_dataset {valid}", count=30) == ({0, 2, 4}, {1})


def test_another_microphone_of_a_validation_take_is_not_trained_on(tmp_path):
    speech = hiss(20000) * np.sin(np.arange(20000) / 900) ** 2
    takes = [speech, 0.5 * speech[:-1], take(2)]
    files = {"0.parquet": parquet([{"clean": encoded(wave), "noisy": encoded(wave)} for wave in takes])}
    assert trained_on(write_files(tmp_path / "set", files), tmp_path, count=20)[0] == {2}


@each_format
@pytest.mark.parametrize(
    ("labels", "message", "remedy"),
    [
        ({"split": "extra"}, "unknown split extra", "--dataset_split train"),
        ({"subset": "test"}, "its splits in 'subset'", "--columns clean=clean noisy=noisy split=subset"),
    ],
)
def test_doubtful_splits_are_refused_even_in_a_shard_of_their_own(write, labels, message, remedy, tmp_path):
    files = corpus(
        write, 2, 2, lambda number: pair(number, **(labels if number > 1 else dict.fromkeys(labels, "train")))
    )
    folder = write_files(tmp_path / "set", files)
    with pytest.raises(UserError, match=message):
        load(folder, tmp_path)
    assert trained_on(folder, tmp_path, remedy, count=10) == ({1}, {0})


@each_format
def test_broken_rows_are_skipped_and_counted(write, tmp_path, capsys):
    inverted = pair(3, noisy=encoded(-take(3)))
    silent = dict.fromkeys(("clean", "noisy"), encoded(np.zeros(1604)))
    records = [pair(0), pair(1, clean=b"junk"), pair(2, noisy=None), inverted, silent, *map(pair, range(5, 40))]
    folder = write_files(tmp_path / "set", {f"0.{write.__name__}": write(records)})
    assert trained_on(folder, tmp_path)[0] == set(range(5, 40))
    assert "row 1: clean: it cannot be decoded" in capsys.readouterr().err
    run = train("enhance", tmp_path / "run", f"--dataset {folder} {STREAM}")
    assert rows(run, "stream/skipped_rows") == [{"step": 4, "stream/skipped_rows": 4}]


def test_a_stream_of_nearly_nothing_but_junk_stops_with_the_cause(tmp_path):
    records = [pair(0), pair(1), *[pair(2, clean=b"junk")] * 30]
    (audio, _), args = load(write_files(tmp_path / "set", {"0.parquet": parquet(records)}), tmp_path)
    with pytest.raises(UserError, match=r"rows are usable, and the last was .* cannot be decoded"):
        drawn(audio, args, 100)


def test_a_loader_with_no_row_stops(tmp_path):
    files = corpus(parquet, 2, 2, lambda number: pair(number, split="test" if number > 1 else "train"))
    (audio, _), args = load(write_files(tmp_path / "set", files), tmp_path)
    with pytest.raises(UserError, match=r"train-001.parquet .* no row to train on"):
        drawn(audio, args, 2, rank=1, processes=2)


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"test-0.parquet": parquet([pair(0)])}, "", "only a test split"),
        ({"0.parquet": parquet([pair(0)])}, "--dataset_split train[:1]", "no slice"),
        ({"0.parquet": parquet([pair(0)])}, "", "lower --max_eval_files"),
        ({"0.parquet": parquet([pair(0), pair(1)])[:-9]}, "", "cannot be streamed"),
        ({"0.tar": tar([pair(0), pair(1)])[:2000]}, "", "no usable audio"),
        ({"a.wav": encoded(take(0))}, "", "no parquet or WebDataset shards"),
    ],
    ids=["test", "slice", "one row", "cut parquet", "cut tar", "audio files"],
)
def test_what_cannot_be_streamed_is_refused(files, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(write_files(tmp_path / "set", files), tmp_path, flags)


@pytest.mark.parametrize("task", ["separate", "vqvae", "svc"])
def test_the_other_scripts_refuse_to_stream(task, tmp_path):
    with pytest.raises(UserError, match="only for enhancement and extension: "):
        arguments(task, tmp_path, "--streaming true")


def test_a_script_that_copies_the_items_does_not_train_on_the_sample_alone(tmp_path):
    (audio, _), args = load(write_files(tmp_path / "set", corpus(parquet, 1, 3)), tmp_path)
    audio.train = list(audio.train)
    with pytest.raises(UserError, match="just as `load` returned them"):
        drawn(audio, args, 2)


def test_babble_follows_the_stream(tmp_path):
    folder = write_files(tmp_path / "set", corpus(tar, 1, 60, lambda number: {"audio": encoded(take(number))}))
    noise = save(tmp_path / "noise/hiss.wav", hiss(4000)).parent
    (audio, chain), args = load(folder, tmp_path, f"--noise_dataset {noise}")
    babble = next(iter(chain.on_spectra.effects.values())).sources[0][1]
    talkers = set()

    def make(item, rng):
        talkers.update(clip.samples - 1600 for clip in babble.clips)
        return chain.draw(item, rng, 1600) | tell_number(item, rng)

    drawn(audio, args, 60, make=make)
    assert talkers == set(range(1, 60))


def test_extension_streams_and_skips_narrow_band_rows(tmp_path):
    records = [{"audio": encoded(buzz(100 + 10 * number), 48000, "FLAC")} for number in range(4)]
    records.insert(2, {"audio": encoded(hiss(8000), 8000)})
    folder = write_files(tmp_path / "set", {"0.parquet": parquet(records)})
    run = train("bwe", tmp_path / "run", f"--dataset {folder} --streaming true --shuffle_buffer 4 --max_steps 2")
    assert rows(run, "valid/lsd") and rows(run, "stream/skipped_rows")


def test_memory_stays_flat_within_a_large_shard(tmp_path):
    padding = np.random.default_rng(0).bytes(100_000)
    records = [pair(number, notes=[padding]) for number in range(300)]
    folder = write_files(tmp_path / "set", {"0.parquet": parquet(records, use_dictionary=False, compression="none")})
    before = pyarrow.total_allocated_bytes()
    (audio, _), args = load(folder, tmp_path)
    held = []

    def make(item, rng):
        held.append(pyarrow.total_allocated_bytes() - before)
        return tell_number(item, rng)

    drawn(audio, args, 280, make=make)
    assert max(held) < 300 * len(padding) / 2
    assert sum(type(thing) is data.Clip and isinstance(thing.entry, dict) for thing in gc.get_objects()) < 100


WATCHED = """
import os, sys
sys.path.insert(0, {root!r})
import train_enhance as script
make = script.paired_example

def watched(item, rng, samples):
    if script.data.length(item) > 1600:  # all but the validation audio
        with open(f"{log}{{os.environ['RANK']}}", "a") as file:
            print(script.data.length(item) - 1600, file=file)
    return make(item, rng, samples)

script.paired_example = watched
script.main(script.parse("enhance", script.PRESETS, None))
"""


def test_two_processes_stream_from_the_hub_and_resume_after_a_kill_on_their_commit(publish, hub, tmp_path):
    """The corpus has 200 rows, which is 25 times the shuffle buffer."""
    name = publish(corpus(parquet, 10, 20))
    run = tmp_path / "run"
    script = tmp_path / "watched.py"
    flags = words("enhance", run, f"--dataset {name} {STREAM} --batch_size 4 --max_steps 18 --save_every 6")
    cached_before = set(cache.cache_root().rglob("*.safetensors"))

    def seen(log):
        return [list(map(int, (tmp_path / f"{log}{rank}").read_text().split())) for rank in (0, 1)]

    script.write_text(WATCHED.format(root=str(ROOT), log=tmp_path / "before"))
    with started(script, flags, processes=2) as job:
        wait_until(lambda: state.list_checkpoints(run), job.is_alive)
        job.send(signal.SIGKILL)
        assert job.wait() == [-signal.SIGKILL] * 2, job.output()
    step = state.read_newest(run)["progress"]["step"]
    hub.datasets[f"{name}@old"] = hub.datasets[name]
    hub.datasets[name] = corpus(parquet, 2, 2)
    script.write_text(WATCHED.format(root=str(ROOT), log=tmp_path / "after"))
    with started(script, flags, processes=2) as job:
        assert job.wait() == [0, 0], job.output()
        assert f"at step {step}." in job.output()

    first, second = (before[: 4 * step] + after for before, after in zip(seen("before"), seen("after"), strict=True))
    assert len(set(first)) == len(set(second)) == len(first) == 72  # so the resumed run repeats no row
    assert not {number // 20 for number in first} & {number // 20 for number in second}
    assert set(cache.cache_root().rglob("*.safetensors")) == cached_before
    assert not list(Path(os.environ["HF_HOME"]).glob(f"hub/*{name.partition('/')[2]}/blobs/*"))


def test_webdataset_shards_stream_from_a_revision_on_the_hub(publish, hub, tmp_path):
    name = publish({"README.md": b""})
    hub.datasets[f"{name}@refs/convert/tar"] = corpus(tar, 2, 3)
    assert trained_on(f"{name}@refs/convert/tar", tmp_path, "--num_workers 1", 30) == ({1, 2, 3, 4, 5}, {0})


def test_a_hub_dataset_takes_a_revision_also_without_a_connection(publish, hub, monkeypatch):
    name = publish({"train.parquet": shard(1)})
    hub.datasets[f"{name}@refs/convert/parquet"] = {"train.parquet": shard(2, 3)}
    hub.datasets[f"{name}@v1.0"] = AUDIO_REPOSITORY
    expected = {name: [1], f"{name}@refs/convert/parquet::train[1:]": [3], f"{name}@v1.0": [2, 3, 1]}
    assert {source: seeds(find(source)) for source in expected} == expected
    with pytest.raises(UserError, match=r"@v2 .*Revision not found"):
        find(f"{name}@v2")
    go_offline(monkeypatch)
    assert {source: seeds(find(source)) for source in expected} == expected


def test_a_cached_run_resumes_on_its_commit_and_its_card_names_the_dataset(publish, hub, tmp_path):
    name = publish({"train.parquet": parquet([pair(0), pair(1)])})
    flags = f"--dataset {name}@main --segment_seconds 0.1"
    train("enhance", tmp_path, f"{flags} --max_steps 1")
    hub.datasets[f"{name}@old"] = hub.datasets[name]
    hub.datasets[name] = {"train.parquet": parquet([pair(2)])}
    train("enhance", tmp_path, f"{flags} --max_steps 2")
    assert state.read_newest(tmp_path)["progress"]["step"] == 2
    assert f"datasets:\n- {name}\n" in (tmp_path / "best/README.md").read_text()


@pytest.mark.parametrize("archive", ["audio.zip", "data/train-0.tar.gz"])
def test_archives_are_refused_before_any_download(publish, hub, archive):
    with pytest.raises(UserError, match="unpack them"):
        find(publish({archive: b"", "metadata.csv": b""}))
    assert not hub.fetched


def test_a_damaged_shard_is_refused_with_the_reason(tmp_path):
    with pytest.raises(UserError, match="magic bytes"):
        find(write_files(tmp_path, {"0.parquet": shard(1), "1.parquet": shard(2)[:-9]}))


def test_a_failed_listing_is_reported_as_such(publish, hub):
    hub.failures.append(503)
    with pytest.raises(UserError, match="503"):
        find(publish(AUDIO_REPOSITORY))


def test_two_readers_ask_for_each_file_once(publish, hub):
    name = publish(AUDIO_REPOSITORY)
    hub.asked.clear()
    with ThreadPoolExecutor() as pool:
        list(pool.map(find, [name, name]))
    assert len(hub.asked) == len(set(hub.asked)) == 3
