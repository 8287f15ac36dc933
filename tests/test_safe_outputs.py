"""infer.py, score.py and export.py replace only their own earlier results, and never an input."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import av
import pandas
import pytest
import soundfile
from support import ENCODER, ROOT, hiss, infer, load, save, score

import export
import infer as infer_script
from common.errors import UserError
from common.files import atomic_write, remove_unfinished

FIXTURES = ROOT / "tests/fixtures"
ENHANCER = FIXTURES / "band_split"
SEPARATOR = FIXTURES / "htdemucs"
UNITS = FIXTURES / "fsq_units"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(folder, message, *flags):
    before = contents(folder)
    with pytest.raises(UserError, match=message):
        infer(*flags)
    assert contents(folder) == before


@pytest.mark.parametrize("samples", [10, 4000])
@pytest.mark.parametrize("kind", ["wav", "wav16", "wav24", "flac", "mp3", "ogg"])
def test_a_command_runs_twice_but_replaces_a_recording_only_when_told(tmp_path, kind, samples):
    flags = [ENHANCER, save(tmp_path / "a.aiff", hiss(samples)), "--output_dir", tmp_path / "out", "--format", kind]
    infer(*flags)
    ((result, first),) = contents(tmp_path / "out").items()
    infer(*flags)
    if kind != "ogg":  # libsndfile gives it a random serial number
        assert result.read_bytes() == first

    soundfile.write(result, hiss(5000), 16000)
    assert_refused(tmp_path, "not marked as a result.*--overwrite", *flags)
    infer(*flags, "--overwrite")
    assert load(result)[0].shape == (1, samples)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "m4a", "opus"])
def test_a_result_that_an_editor_saved_with_its_tags_is_the_users(tmp_path, kind):
    flags = [ENHANCER, save(tmp_path / "a.aiff", hiss(8000)), "--output_dir", tmp_path, "--format", kind]
    infer(*flags)
    with av.open(tmp_path / f"a.{kind}") as result, av.open(tmp_path / f"edited.{kind}", "w") as edited:
        stream = edited.add_stream_from_template(result.streams.audio[0], opaque=True)
        edited.metadata.update(result.metadata | result.streams.audio[0].metadata)
        for packet in result.demux():
            if packet.size:
                packet.stream = stream
                edited.mux(packet)
    (tmp_path / f"edited.{kind}").replace(tmp_path / f"a.{kind}")
    assert_refused(tmp_path, "not marked as a result", *flags)


@pytest.mark.parametrize("way", ["table", "link", "hard link", "linked folder", "spelling", "earlier result"])
def test_an_input_is_never_replaced(tmp_path, way):
    given = take = save(tmp_path / "rec/a.wav", hiss(800))
    out = tmp_path / "out"
    out.mkdir()
    if way == "table":
        given, out = tmp_path / "rec/list.csv", tmp_path / "rec"
        given.write_text("audio\na.wav\n")
    elif way == "link":
        (out / "a.wav").symlink_to(take)
    elif way == "hard link":
        os.link(take, out / "a.wav")
    elif way == "linked folder":
        out.rmdir()
        out.symlink_to(take.parent)
    elif way == "spelling":
        out = out / "../rec"
    else:
        infer(ENHANCER, take, "--output_dir", out)
        given = out
    assert_refused(tmp_path, "is an input", ENHANCER, given, "--output_dir", out, "--overwrite")


@pytest.mark.parametrize("model", [ENHANCER, SEPARATOR])
def test_results_beside_their_inputs_do_not_become_inputs(tmp_path, model):
    save(tmp_path / "a.aiff", hiss(800))
    infer(model, tmp_path, "--output_dir", tmp_path)
    first = contents(tmp_path).keys()
    infer(model, tmp_path, "--output_dir", tmp_path)
    assert contents(tmp_path).keys() == first


def test_true_stems_and_a_covers_parts_are_kept_and_nothing_is_written_first(tmp_path):
    songs = [save(tmp_path / f"{name}.wav", hiss(800)) for name in ("first", "song")]
    for stem in ("b", "vocals"):
        save(tmp_path / f"song/{stem}.wav", hiss(800))
    assert_refused(tmp_path, r"b\.wav is not marked", SEPARATOR, *songs, "--output_dir", tmp_path)
    cover = ["--separator", SEPARATOR, "--two_stems", "a", "--keep_parts"]
    cover += ["--content_model", ENCODER, "--speaker", "alto"]
    assert_refused(
        tmp_path, r"vocals\.wav is not marked", FIXTURES / "singer", *songs, *cover, "--output_dir", tmp_path
    )


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_table_of_units_is_replaced_until_the_user_adds_to_it(tmp_path, kind):
    flags = [UNITS, save(tmp_path / 'a "b".wav', hiss(4000)), "--units", "--format", kind, "--output_dir", tmp_path]
    infer(*flags)
    infer(*flags)
    table = tmp_path / f"units.{kind}"
    if kind == "parquet":
        pandas.read_parquet(table).assign(text="hello").to_parquet(table)
    else:
        table.write_text(table.read_text().replace("]}", '], "text": "hello"}'))
    assert_refused(tmp_path, "not marked as a result", *flags)
    infer(*flags, "--overwrite")
    assert b"hello" not in table.read_bytes()


def test_scores_replace_only_earlier_scores(tmp_path):
    pairs = tmp_path / "set"
    clean = save(pairs / "clean/a.wav", hiss(800))
    save(pairs / "noisy/a.wav", hiss(800) + hiss(800, seed=1))
    (tmp_path / "scores.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="not marked as a result"):
        score(ENHANCER, pairs, tmp_path)
    assert (tmp_path / "scores.json").read_text() == '{"mine": 1}'
    assert score(ENHANCER, pairs, tmp_path, "--overwrite") == score(ENHANCER, pairs, tmp_path)
    with pytest.raises(UserError, match="is an input"):
        score(ENHANCER, pairs, tmp_path, "--overwrite", "--json", clean)


@pytest.mark.slow
def test_an_export_replaces_only_an_earlier_export(tmp_path):
    file = tmp_path / "a.onnx"
    flags = [str(FIXTURES / "live_enhancer"), "--output", str(file)]
    file.write_text("mine")
    with pytest.raises(UserError, match="not marked as a result"):
        export.main(export.parse_args(flags))
    assert file.read_text() == "mine"
    export.main(export.parse_args([*flags, "--overwrite"]))
    export.main(export.parse_args(flags))


def test_two_writers_of_one_name_each_leave_a_whole_file(tmp_path):
    both_have_written = Barrier(2)

    def write(text):
        with atomic_write(tmp_path / "a") as temporary:
            temporary.write_text(text)
            both_have_written.wait(60)
            return temporary.read_text()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(write, ["one", "two"])) == ["one", "two"]
    assert os.listdir(tmp_path) == ["a"]


def test_another_programs_partial_file_is_not_cleaned_up(tmp_path):
    for name in (".song.wav.part", ".0123456789abcdef.part"):
        (tmp_path / name).touch()
    remove_unfinished(tmp_path)
    assert os.listdir(tmp_path) == [".song.wav.part"]


def test_numbering_inputs_of_one_name_tries_each_number_once(tmp_path, monkeypatch):
    tried = []
    numbers = infer_script.itertools.count
    with monkeypatch.context() as patch:
        patch.setattr(infer_script.itertools, "count", lambda start: (tried.append(n) or n for n in numbers(start)))
        takes = [str(save(tmp_path / f"{index}/a.wav", hiss(10))) for index in range(20)]
        args, _ = infer_script.parse_args([str(ENHANCER), *takes, "--output_dir", str(tmp_path)])
        assert len(set(infer_script.plan_outputs(args, False).values())) == 20
    assert tried == list(range(2, 21))
