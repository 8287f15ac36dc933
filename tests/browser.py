"""Starts app.py, and drives its page in Chromium. Neither may reach beyond the loopback interface."""

import io
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from importlib.util import find_spec
from urllib.request import ProxyHandler, build_opener

import pytest
import soundfile
from processes import TIMEOUT_SECONDS, free_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]  # which beeps
# Python runs this as it starts. It notes and stops any use of the network beyond the loopback interface.
GUARD = """
import sys

def guard(event, values):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = values[0]
    elif event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(values[1], tuple):
        host = values[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "::1"):
        print("OUTSIDE", event, host, flush=True)
        raise OSError(f"{host} is outside")

sys.addaudithook(guard)
"""
fetch = build_opener(ProxyHandler({})).open
needs_page = pytest.mark.skipif(
    not (CHROMIUM and find_spec("gradio") and find_spec("playwright")) and "FIVEFOLD_TEST_PAGE" not in os.environ,
    reason="needs chromium on PATH, and the packages of requirements-app.txt and requirements-dev.txt",
)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def serving(command, folder, cwd, **variables):
    """Yields the page's URL. The server's temporary files go in folder/tmp, and must be gone once it has stopped."""
    port = free_port()
    log = folder / "log.txt"
    (folder / "tmp").mkdir()
    (folder / "sitecustomize.py").write_text(GUARD)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": paths}
    environment.pop("ORT_DISABLE_TELEMETRY", None)  # left on, that telemetry writes a file in TMPDIR
    with log.open("w") as file:
        words = [*map(str, command), "--port", str(port)]
        server = subprocess.Popen(words, cwd=cwd, env=environment, stdout=file, stderr=file)
    try:
        wait_for(lambda: "The page is at" in log.read_text() or server.poll() is not None)
        assert f"The page is at http://127.0.0.1:{port}/" in log.read_text(), log.read_text()
        yield f"http://127.0.0.1:{port}/"
    finally:
        server.terminate()
        server.wait(TIMEOUT_SECONDS)
    said = log.read_text()
    assert server.returncode == 0 and "OUTSIDE" not in said and "Traceback" not in said, said
    assert not [path for path in (folder / "tmp").rglob("*") if path.is_file()]


@contextmanager
def browsing(url):
    """Yields the open page, which must ask no other server for anything."""
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "chromium is not on PATH"
    requested = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET + MICROPHONE)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert url in requested
    assert not [other for other in requested if not other.startswith((url, f"blob:{url}", "data:"))]


def open_tab(page, title):
    page.get_by_role("tab", name=title).click()
    return page.get_by_role("tabpanel").filter(visible=True)


def upload(tab, label, file):
    """Returns the status that the upload brings, before Run is pressed."""
    status = tab.get_by_label("Status")
    before = status.input_value()
    box = tab.locator(".block").filter(has=tab.page.get_by_test_id("block-label").get_by_text(label))
    box.get_by_label("Upload file").click()  # which also clears the box
    box.locator("input[type=file]").first.set_input_files(file)
    box.get_by_label("Clear").wait_for()
    wait_for(lambda: status.input_value() not in (before, ""))
    return status.input_value()


def run(tab):
    """Presses the button, and returns the status once it has changed."""
    status = tab.get_by_label("Status")
    before = status.input_value()
    tab.get_by_role("button", name="Run", exact=True).click()
    wait_for(lambda: status.input_value() not in (before, ""))
    return status.input_value()


def results(tab, count):
    """The samples and rate of each download, by file name. Each must have a spectrogram."""
    pictures = tab.locator("img[src*='file=']")
    wait_for(lambda: pictures.evaluate_all("all => all.filter(image => image.naturalWidth).length") == count)
    links = tab.locator("a[download][href*='file=']")
    wait_for(lambda: links.count() == count)
    files = {link.get_attribute("download"): fetch(link.get_attribute("href")).read() for link in links.all()}
    return {name: soundfile.read(io.BytesIO(content)) for name, content in files.items()}


def durations(sounds):
    return {name: (round(len(audio) / rate, 3), rate) for name, (audio, rate) in sounds.items()}
