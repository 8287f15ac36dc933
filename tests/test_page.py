"""app.py with its default tabs, in a real browser. The audio is synthetic, and the singing model is a tiny stand-in."""

import json
import os
import shutil
import sys
import time
from urllib.error import HTTPError
from urllib.request import Request

import numpy as np
import psutil
import pytest
from browser import browsing, durations, fetch, needs_page, open_tab, results, run, serving, upload, wait_for
from support import ROOT, buzz, hiss, infer, load, save
from test_voice_clips import base  # noqa: F401

pytestmark = [needs_page, pytest.mark.slow]
# app.py with a smaller size limit, which looks for old files more often.
LAUNCHER = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import app

app.MAX_MEGABYTES = 2
app.SWEEP_SECONDS = 0.3
app.main()
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, base):  # noqa: F811
    """The server's working folder, whose own pretrained/svc goes before the shipped one."""
    folder = tmp_path_factory.mktemp("page")
    shutil.copytree(base, folder / "pretrained/svc")
    return folder


@pytest.fixture(scope="module")
def url(home):
    """All the while, Gradio's variables ask for what the page must not do."""
    variables = {"GRADIO_SERVER_NAME": "127.0.0.2", "GRADIO_SHARE": "True", "GRADIO_ANALYTICS_ENABLED": "True"}
    variables |= {"GRADIO_ALLOWED_PATHS": str(home), "GRADIO_TEMP_DIR": str(home), "GRADIO_VIBE_MODE": "1"}
    with serving([sys.executable, "-c", LAUNCHER], home, cwd=home, **variables) as url:
        yield url


@pytest.fixture(scope="module")
def page(url):
    with browsing(url) as page:
        yield page


def stored(home):
    return [path for path in home.glob("tmp/fivefold-page-*/**/*") if path.is_file()]


def refusal(request):
    with pytest.raises(HTTPError) as error:
        fetch(request)
    return error.value.code, error.value.read().decode()


def test_a_bad_file_gets_the_message_of_infer_and_then_a_good_one_its_samples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.wav").write_text("not audio")
    save(tmp_path / "noisy.wav", hiss(2, 16000) + buzz(220, 1)[::3])
    with pytest.raises(SystemExit):
        infer("pretrained/enhance", "notes.wav", "noisy.wav", "--output_dir", "out")

    tab = open_tab(page, "Clean a recording")
    assert upload(tab, "Recording", tmp_path / "notes.wav") in capsys.readouterr().err.splitlines()
    upload(tab, "Recording", tmp_path / "noisy.wav")
    assert run(tab).startswith("Done")
    found = results(tab, 2)
    np.testing.assert_array_equal(found["noisy_before.wav"][0].T, load("noisy.wav")[0])
    np.testing.assert_allclose(found["noisy_enhance.wav"][0].T, load("out/noisy.wav")[0], atol=1e-6)
    assert not tab.get_by_label("Share").count()


def test_a_call_is_extended_and_long_or_large_files_are_refused(page, tmp_path):
    tab = open_tab(page, "Extend a call")
    for channels, seconds, limit in [(1, 601, 600), (40, 31, 30)]:
        long = save(tmp_path / "long.wav", np.zeros((channels, seconds * 1000)), 1000, "PCM_U8")
        assert upload(tab, "Recording", long).startswith(f"error: long.wav: it is longer than {limit} s")
    upload(tab, "Recording", save(tmp_path / "call.wav", buzz(110, 1)[::6], 8000))
    assert run(tab).startswith("Done")
    assert durations(results(tab, 2)) == {"call_before.wav": (1, 8000), "call_bwe.wav": (1, 48000)}

    tab.get_by_label("Clear").click()
    tab.locator("input[type=file]").first.set_input_files(save(tmp_path / "large.wav", hiss(600_000)))
    page.get_by_text("maximum allowed size").wait_for()


def test_a_vocal_is_sung_in_the_voice_of_a_clip(page, tmp_path):
    tab = open_tab(page, "Sing in a voice")
    tab.get_by_text("only with its owner's consent").wait_for()
    upload(tab, "Solo vocal", save(tmp_path / "vocal.wav", buzz(220), 48000))
    assert run(tab) == "error: upload or record audio in each box first"
    upload(tab, "Voice: 20 s", save(tmp_path / "me.wav", buzz(110, 5), 48000))
    assert run(tab).startswith("Done")
    found = results(tab, 2)
    assert durations(found) == {"vocal_before.wav": (0.6, 48000), "vocal_svc.wav": (0.6, 44100)}
    sung, rate = found["vocal_svc.wav"]
    assert np.abs(np.fft.rfft(sung, rate)).argmax() == pytest.approx(110, abs=8)  # an octave down, as the clip is


def test_a_playlist_does_not_bring_out_another_file(page, tmp_path):
    private = save(tmp_path / "private.flac", hiss(16000), subtype="PCM_16")
    playlist = tmp_path / "list.m3u8"
    playlist.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private}\n#EXT-X-ENDLIST\n")
    tab = open_tab(page, "Sing in a voice")
    assert upload(tab, "Solo vocal", playlist).startswith("error: list.m3u8: it is a playlist")
    assert upload(tab, "Voice: 20 s", private) == "private.flac is ready."
    assert run(tab).startswith("error: list.m3u8: it is a playlist")


def test_it_listens_only_on_127_0_0_1_and_shares_nothing(url, home):
    (server,) = [child for child in psutil.Process().children() if LAUNCHER in child.cmdline()]
    listening = [f"http://{s.laddr.ip}:{s.laddr.port}/" for s in server.net_connections() if s.status == "LISTEN"]
    assert listening == [url]
    config = json.load(fetch(f"{url}config"))
    assert not config["analytics_enabled"] and not config["vibe_mode"]
    assert "OUTSIDE" not in (home / "log.txt").read_text()


def test_it_serves_no_other_file_and_fetches_no_url(url, home, hub):
    for name in ("mine.wav", "tmp/mine.wav", ".gradio/cached_examples/mine.wav"):
        file = save(home / name, hiss(99))
        assert refusal(f"{url}gradio_api/file={file}")[0] == 403
        file.unlink()
    assert "not URLs" in refusal(f"{url}gradio_api/file={hub.url}/a.wav")[1]
    body = {"fn_index": 0, "data": [{"path": f"{hub.url}/a.wav", "meta": {"_type": "gradio.FileData"}}]}
    request = Request(f"{url}gradio_api/queue/join", json.dumps(body).encode(), {"Content-Type": "application/json"})
    assert "not URLs" in refusal(request)[1]


def test_the_server_too_refuses_a_large_upload_and_keeps_none_of_it(url, home):
    before = stored(home)
    head = b'--end\r\nContent-Disposition: form-data; name="files"; filename="large.wav"\r\n\r\n'
    body = head + bytes(2**21 + 1) + b"\r\n--end--\r\n"
    request = Request(f"{url}gradio_api/upload", body, {"Content-Type": "multipart/form-data; boundary=end"})
    assert refusal(request)[0] == 413
    assert stored(home) == before


def test_a_recording_from_the_microphone_is_cleaned_and_all_is_deleted_after_an_hour(page, home):
    page.reload()
    tab = open_tab(page, "Clean a recording")
    tab.get_by_label("Record audio").click()
    tab.get_by_role("button", name="Record", exact=True).click()
    tab.get_by_text("0:01").first.wait_for()
    with page.expect_response(lambda response: "/upload" in response.url):
        tab.get_by_role("button", name="Stop", exact=True).first.click()
    tab.get_by_label("Play", exact=True).first.wait_for()
    assert run(tab).startswith("Done")
    before, after = durations(results(tab, 2)).values()
    assert before == after and before[0] > 0.5

    assert {path.suffix for path in stored(home)} >= {".wav", ".png"}
    interrupted_upload = next(home.glob("tmp/fivefold-page-*")) / "tmpupload"
    interrupted_upload.write_bytes(b"RIFF")
    recent = next(file for file in stored(home) if file.suffix == ".png")
    others = set(stored(home)) - {recent}
    for file in stored(home):
        seconds = time.time() - 60 * (59 if file == recent else 61)
        os.utime(file, (seconds, seconds))
    wait_for(lambda: not any(file.exists() for file in others))
    assert recent.exists()
