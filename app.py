"""Serves a page, on this machine only, where you upload or record audio and compare it with a model's result.

    python app.py                       # the starter models: clean a recording, extend a call, sing in a voice
    python app.py runs/svc htdemucs     # a tab for each checkpoint

docs/inference.md tells how to publish a copy of this file as a Hugging Face Space.
"""

import argparse
import json
import os
import re
import signal
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av
import numpy as np
from matplotlib.figure import Figure

if TYPE_CHECKING or (Path(__file__).parent / "package/api.py").exists():  # a checkout, with nothing installed
    import package as fivefold
else:
    import fivefold

# Gradio's environment variables can open the page to the network, share it, or serve other folders.
for variable in [name for name in os.environ if name.startswith("GRADIO_")]:
    del os.environ[variable]
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")  # ORT is ONNX Runtime
try:
    import fastapi
    import gradio as gr
except ModuleNotFoundError:
    raise SystemExit("error: the page needs Gradio: pip install 'gradio>=6.34,<7'") from None

HOST = "127.0.0.1"  # a Space needs "0.0.0.0", which lets other machines in
MAX_MEGABYTES = 200
MAX_MINUTES = 10
KEEP_MINUTES = 60  # uploads and results are deleted after this long
SWEEP_SECONDS = 60  # interval between checks for such files
STARTERS = ["pretrained/enhance", "pretrained/bwe", "pretrained/svc"]
TITLES = {
    "enhance": "Clean a recording",
    "bwe": "Extend a call",
    "svc": "Sing in a voice",
    "separate": "Split a song",
    "vqvae": "Speak in a voice",
}


def require_acceptable(path: str) -> None:
    """Refuses what is not a whole recording within the length limit, which is lower above stereo or 48 kHz."""
    with fivefold.open_audio(path) as sound:
        with av.open(path, metadata_errors="ignore") as container:
            if container.format.name in ("hls", "dash", "concat", "imf"):  # the page would serve the files they name
                raise fivefold.UserError("it is a playlist: upload the recording itself")
        limit_seconds = 60 * MAX_MINUTES / max(sound.channels / 2, 1) / max(sound.rate / 48000, 1)
        samples = 0
        for block in sound.blocks():
            samples += block.shape[1]
            if samples > limit_seconds * sound.rate:
                raise fivefold.UserError(f"it is longer than {limit_seconds:.0f} s: cut it, or use infer.py")


def error_message(error: Exception) -> str:
    """The line that infer.py would print, with the file's own name in place of its temporary path."""
    upload_folder = re.escape(os.environ["GRADIO_TEMP_DIR"]) + r"[/\\]\w+[/\\]"
    return re.sub(upload_folder, "", f"error: {error}")


def check_upload(path: str) -> str:
    """The status line for a file that has just been uploaded."""
    try:
        require_acceptable(path)
    except (fivefold.UserError, OSError) as error:
        return error_message(error)
    return f"{Path(path).name} is ready."


def draw_spectrogram(path: Path, audio: np.ndarray, rate: int, top_hertz: float) -> None:
    """Draws (channels, samples) on a fixed scale of decibels, so that two pictures can be compared."""
    window = np.hanning(rate // 32)
    padded = np.pad(audio, [(0, 0), (len(window) // 2, len(window))])
    starts = np.linspace(0, audio.shape[1], 800, dtype=int)
    frames = padded[:, starts[:, None] + np.arange(len(window))]  # (channels, frames, window)
    power = np.square(np.abs(np.fft.rfft(frames * window / window.sum()))).mean(0)

    figure = Figure(figsize=(5, 1.9), dpi=160, layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="kHz", facecolor="black")
    extent = (0, audio.shape[1] / rate, 0, rate / 2000)
    axes.imshow(10 * np.log10(power.T + 1e-12), "magma", aspect="auto", origin="lower", extent=extent, clim=(-110, -20))
    axes.set_ylim(0, top_hertz / 1000)
    figure.savefig(path)


def process_upload(model: Any, path: str | None, options: dict[str, Any], progress: gr.Progress) -> list[Path]:
    """Runs a model from `fivefold.load` on the upload at `path`, with `options` such as speaker as its keywords.

    Returns a WAV file and a spectrogram for the input, and then for each result.
    """
    if not path or ("voice" in options and not options["voice"]):
        raise fivefold.UserError("upload or record audio in each box first")
    progress(0, desc="Analysing")
    require_acceptable(path)
    if "voice" in options:
        require_acceptable(options["voice"])
    with fivefold.open_audio(path) as sound:
        before, rate = sound.read(), sound.rate
    seconds = before.shape[1] / rate
    result, result_rate = model(path, progress=lambda done: progress(done / seconds, desc="Working"), **options)

    stems = result if isinstance(result, dict) else {model.task: result}
    sounds = [("before", before, rate), *((name, audio, result_rate) for name, audio in stems.items())]
    files = []
    for name, audio, sound_rate in sounds:
        file = Path(os.environ["GRADIO_TEMP_DIR"], uuid.uuid4().hex, f"{Path(path).stem}_{name}.wav")
        fivefold.save(file, audio, sound_rate)
        draw_spectrogram(file.with_suffix(".png"), audio, sound_rate, max(rate, result_rate) / 2)
        files += [file, file.with_suffix(".png")]
    return files


def audio_input(label: str) -> gr.Audio:
    return gr.Audio(label=label, type="filepath", min_width=300, buttons=[])  # by default, one button shares the audio


def add_tab(model: Any) -> None:
    """Lays out the inputs and results for a model from `fivefold.load`, and connects its button."""
    config = model.network.config
    speakers = list(getattr(config, "speakers", getattr(config, "singers", [])))
    controls = {}  # by the name of the model's option
    with gr.Row():
        source = audio_input("Solo vocal" if model.task == "svc" else "Recording")
        if model.task == "svc" and not speakers:
            controls["voice"] = audio_input("Voice: 20 s of one person")
    with gr.Row():
        if speakers:
            controls["speaker"] = gr.Dropdown(speakers, label="Voice")
        if model.task == "svc":
            hint = "In semitones. auto moves by whole octaves into the voice's range."
            controls["transpose"] = gr.Dropdown(["auto", *map(str, range(-12, 13))], label="Transpose", info=hint)
    if model.task == "svc":
        gr.Markdown("The first run may download a speech encoder from the Hugging Face Hub.")
    if controls:
        gr.Markdown("**Clone a voice only with its owner's consent.**")
    button = gr.Button("Run", variant="primary")
    status = gr.Textbox(label="Status", lines=2, interactive=False)  # not Markdown, so a file's name stays text

    outputs = []
    with gr.Row(visible=False) as results:
        for label in ["Before", *getattr(config, "sources", ["After"])]:
            with gr.Column(min_width=320):
                outputs.append(gr.Audio(label=label, buttons=["download"]))
                outputs.append(gr.Image(label=f"Spectrogram: {label}", show_label=False, buttons=[]))

    def run(values: dict[Any, Any], progress: gr.Progress = gr.Progress()) -> list[Any]:  # noqa: B008
        options = {name: values[control] for name, control in controls.items()}
        try:
            files = process_upload(model, values[source], options, progress)
        except (fivefold.UserError, OSError) as error:
            return [error_message(error), gr.Row(visible=False), *[None] * len(outputs)]
        return ["Done. The arrow on a player downloads its audio.", gr.Row(visible=True), *files]

    inputs = {source, *controls.values()}
    for box in inputs:
        if isinstance(box, gr.Audio):  # a bad file is refused at once, even while a model runs
            box.upload(check_upload, box, status, queue=False)
    button.click(run, inputs, [status, results, *outputs], show_progress_on=status, concurrency_id="one at a time")


async def refuse_urls(request: fastapi.Request) -> None:
    """Gradio would fetch and serve a URL that a request gives in place of a file."""
    is_upload = request.headers.get("content-type", "").startswith("multipart/")
    body = None if is_upload else json.loads(await request.body() or "null")
    if re.search('file=https?:|"path": "https?:', request.scope["path"] + json.dumps(body)):
        raise fastapi.HTTPException(403, "This page takes uploads, not URLs.")


def delete_old_files(folder: Path) -> None:
    """Deletes all files older than `KEEP_MINUTES`. Gradio's `delete_cache` would miss interrupted uploads."""
    for file in folder.rglob("*"):
        with suppress(OSError):  # it may be in use, or gone
            if file.is_file() and time.time() - file.stat().st_mtime > 60 * KEEP_MINUTES:
                file.unlink()


def serve(checkpoints: list[str], port: int | None, network_file: str | None) -> None:
    with gr.Blocks(title="fivefold", analytics_enabled=False) as page:
        limits = f"Files may have up to {MAX_MEGABYTES} MB and {MAX_MINUTES} minutes, or less above stereo or 48 kHz."
        gr.Markdown(f"# fivefold\n{limits} Uploads and results are deleted after {KEEP_MINUTES} minutes.")
        with gr.Tabs(overflow_behavior="wrap"):
            for name in checkpoints or STARTERS:
                model = fivefold.load(name, network_file=network_file)
                with gr.Tab(f"{TITLES[model.task]}: {name}" if checkpoints else TITLES[model.task]):
                    add_tab(model)
    _, url, _ = page.launch(
        server_name=HOST,
        server_port=port,
        share=False,
        max_file_size=f"{MAX_MEGABYTES}mb",
        app_kwargs={"dependencies": [fastapi.Depends(refuse_urls)]},
        run_history=False,
        enable_monitoring=False,
        footer_links=[],
        ssr_mode=False,
        quiet=True,
        prevent_thread_lock=True,
    )
    print(f"The page is at {url} (Ctrl-C stops it)", flush=True)
    while True:
        time.sleep(SWEEP_SECONDS)
        delete_old_files(Path(os.environ["GRADIO_TEMP_DIR"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="*", metavar="CHECKPOINT", help="a run folder, a model folder or a Hub id")
    parser.add_argument("--port", type=int, help="port to listen on (default: the first free one from 7860)")
    parser.add_argument("--network_file", help="Python file that defines a network of your own; it is imported")
    args = parser.parse_args()
    if args.port is not None and not 0 < args.port < 2**16:
        parser.error("--port must be from 1 to 65535")

    # Being killed, or losing the terminal, ends the page as Ctrl-C does, which deletes its files.
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="fivefold-page-") as folder, suppress(KeyboardInterrupt):
        for variable in ("GRADIO_TEMP_DIR", "GRADIO_EXAMPLES_CACHE"):  # the folders that Gradio serves
            os.environ[variable] = os.path.realpath(folder)
        try:
            serve(args.checkpoints, args.port, args.network_file)
        except (fivefold.UserError, OSError) as error:
            raise SystemExit(re.sub("You can specify a different port.*", "Give --port.", f"error: {error}")) from None
    os._exit(0)  # a normal exit crashes if a model is still running in its thread


if __name__ == "__main__":
    main()
